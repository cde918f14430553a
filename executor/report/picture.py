"""The picture of a plan: its nodes, framed by segment, name scope and fused kernel."""

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from oarlock.executor.dataflow import Node, Transform, Value
from oarlock.executor.report.memory import peak_memory
from oarlock.executor.report.outline import KernelOutline, NodeOutline, Outline, SegmentOutline
from oarlock.executor.report.text import plan_text, plan_title
from oarlock.executor.report.wording import format_tensor_bytes, reader_of
from oarlock.graph.definition import Slot
from oarlock.graph.dump.picture import (
    Arrow,
    ArrowKind,
    Box,
    BoxKind,
    Group,
    Picture,
    Port,
    describe_outputs,
    in_name_scope,
    plain,
)

if TYPE_CHECKING:
    from oarlock.executor.planner.plan import Plan

_TRANSFORM_TITLES = {"place": "copy", "dtype": "cast", "layout": "relayout"}


def plan_picture(plan: "Plan") -> Picture:
    outline = plan.outline
    picture = Picture(plan_title(outline), plan_text(outline), summary=_summary(outline))
    drawer = _PlanDrawer(picture, outline, {}, None, "")
    drawer.draw()
    for value in dict.fromkeys(plan.flow.fetches):
        source = drawer.writer_of(value, None)
        box = Box("fetch", value.variable, [], place=str(value.place), inputs=[drawer.port("X", value)])
        picture.arrows.append(Arrow(source, picture.add(box), value.name, "X"))
    return picture


def _summary(outline: Outline) -> dict[str, Any]:
    def described(transform: Transform) -> dict[str, Any]:
        fields = {name: str(value) for name, value in transform._asdict().items() if name != "meta"}
        return {**fields, "bytes": plain(outline.symbols.bytes_of(transform.meta))}

    return {
        "transforms": [described(each) for each in outline.plan.transforms],
        "avoided": [described(each) for each in outline.plan.avoided],
        "memory": {
            str(place): {
                name: plain(size) for name, size in {"peak": memory.peak, **memory._asdict()}.items()
            }
            for place, memory in peak_memory(outline).items()
        },
    }


def _main_kernel(node: Node, kernels: list[KernelOutline]) -> KernelOutline:
    """A node of several kernels is drawn in the last, but not for a write-back or a few scalars."""

    def importance(each: KernelOutline) -> tuple[bool, bool]:
        return node.type in each.kernel.ops, any(buffer.shape for buffer in each.kernel.writes)

    return max(reversed(kernels), key=importance)


def _shared_start(scopes: list[list[str]]) -> list[str]:
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*scopes, strict=False))
    return [names[0] for names in levels]


class _PlanDrawer:
    """Draws one block inside `frame`, which already stands for the `name_scope` of the block's owner."""

    def __init__(
        self,
        picture: Picture,
        outline: Outline,
        writers: dict[Value, Box],
        frame: Group | None,
        name_scope: str,
    ) -> None:
        self._picture, self._outline, self._writers = picture, outline, writers
        self._frame, self._name_scope = frame, name_scope
        self._flow = outline.plan.flow
        self._avoided = {(each.var, each.op, each.slot): each for each in self._flow.avoided}

    def port(self, slot: str, value: Value) -> Port:
        return Port(slot, value.name, self._outline.symbols.meta(value.meta))

    def writer_of(self, value: Value, group: Group | None) -> Box:
        """What no step makes gets its box when it is first read. State and literals join that reader."""
        if value not in self._writers:
            is_fed = self._flow.feeds.get(value.variable) is value
            kind: BoxKind = "feed" if is_fed else "constant" if value in self._flow.constants else "state"
            port = self.port("", value)
            box = Box(kind, value.name, [str(port.meta)], None if is_fed else group, str(value.place))
            box.outputs = [port]
            if kind == "constant":
                box.attributes = {"values": self._flow.constants[value]}
            self._writers[value] = self._picture.add(box)
        return self._writers[value]

    def draw(self) -> None:
        for step in self._outline.steps:
            if isinstance(step, SegmentOutline):
                self._draw_segment(step)
            else:
                self._draw_step(step)

    def _scope_of(self, node: Node) -> str:
        return node.name_scope.removeprefix(self._name_scope).strip("/")

    def _draw_step(self, step: NodeOutline) -> None:
        node = step.node
        group = in_name_scope(self._frame, self._scope_of(node))
        passed = [self.writer_of(value, group) for slot, value in node.reads() if slot.many]
        results = []
        for name, block in step.blocks.items():
            flow = block.plan.flow
            frame = Group("block", f"{name} of {node.type} (step {step.number})", group)
            arguments = dict(zip(flow.feeds.values(), passed, strict=True))
            inner = _PlanDrawer(self._picture, block, arguments, frame, node.name_scope)
            inner.draw()
            results += [(inner.writer_of(value, frame), value, name) for value in flow.fetches]
        box = self._draw_node(node, group, group, {"step": step.number})
        self._picture.arrows += [Arrow(source, box, value.name, name) for source, value, name in results]

    def _draw_segment(self, step: SegmentOutline) -> None:
        frame = Group("segment", f"step {step.number}: segment on {step.segment.place}", self._frame)
        computed_in: dict[Node, list[KernelOutline]] = defaultdict(list)
        inlined_in: dict[Node, list[KernelOutline]] = defaultdict(list)
        for each in step.kernels:
            for node in each.kernel.nodes:
                computed_in[node].append(each)
            for node in each.kernel.constants:
                inlined_in[node].append(each)
        members: dict[KernelOutline, list[Node]] = defaultdict(list)
        for node, kernels in computed_in.items():
            members[_main_kernel(node, kernels)].append(node)
        for node, kernels in inlined_in.items():
            if len(kernels) == 1 and node not in computed_in and not node.at_bind:
                members[kernels[0]].append(node)

        # The scope that all of a kernel's nodes share goes round it, and what they do not share goes inside.
        groups: dict[Node, tuple[Group | None, Group | None]] = {}
        for kernel, nodes in members.items():
            scopes = [self._scope_of(node).split("/") for node in nodes]
            own = [
                scope
                for node, scope in zip(nodes, scopes, strict=True)
                if node not in self._outline.transforms
            ]
            shared = _shared_start(own)
            outer = in_name_scope(frame, "/".join(shared))
            fused = Group("kernel", f"kernel {kernel.number}", outer) if len(nodes) > 1 else outer
            for node, scope in zip(nodes, scopes, strict=True):
                groups[node] = (in_name_scope(fused, "/".join(scope[len(shared) :])), outer)

        for node in step.segment.nodes:
            # Several segments may repeat the same size arithmetic.
            if node.outputs and node.outputs[0] in self._writers:
                continue
            facts = {"step": step.number}
            if node.at_bind:
                facts["runs"] = "on the host, once for each set of shapes"
            elif node in computed_in:
                facts["runs in"] = "\n".join(f"{each.number} {each.name}" for each in computed_in[node])
            elif node in inlined_in:
                facts["inlined in"] = ", ".join(each.number for each in inlined_in[node])
            else:
                facts["runs"] = "never: it needs no kernel"
            alone = in_name_scope(frame, self._scope_of(node))
            group, beside = groups.get(node, (alone, alone))
            self._draw_node(node, group, beside, facts)

    def _draw_node(self, node: Node, group: Group | None, beside: Group | None, facts: dict[str, str]) -> Box:
        """State that the node is the first to read is drawn in the group `beside`."""
        outputs = [self.port("", value) for value in node.outputs]
        box = Box("op", node.type, describe_outputs(outputs), group, str(node.place), outputs=outputs)
        box.attributes, box.facts = node.attributes, facts
        box.source = node.source if node.source.line else None
        optional = {
            "kernel key": node.key and str(node.key),
            "name scope": node.name_scope,
            "device_guard": node.device,
            "CPU fallback": node.fallback_reason,
            "writes state": ", ".join(
                value.variable for value in node.outputs if self._flow.writes.get(value.variable) is value
            ),
        }
        facts |= {name: fact for name, fact in optional.items() if fact}
        if transform := self._outline.transforms.get(node):
            size = format_tensor_bytes(self._outline.symbols.meta(transform.meta))
            title = _TRANSFORM_TITLES[transform.kind]
            box.kind, box.title = (
                "transform",
                f"{title} {transform.source} \N{RIGHTWARDS ARROW} {transform.target}",
            )
            box.lines = [f"{transform.var}, {size}"]
            facts |= {"size": size, "for": reader_of(transform), "because": transform.reason}
        elif node.uncompiled_reason and not node.blocks:
            box.warning, facts["not compiled"] = "not compiled", node.uncompiled_reason
        if node.fallback_reason:
            box.warning = "CPU fallback"

        for slot, value in node.reads():
            box.inputs.append(self.port(slot.name, value))
            # What is passed to blocks has its arrows straight to the nodes in them that read it.
            if not (slot.many and node.blocks):
                kind = self._arrow_kind(node, slot, value, facts)
                self._picture.arrows.append(
                    Arrow(self.writer_of(value, beside), box, value.name, slot.name, kind)
                )
        self._writers.update(dict.fromkeys(node.outputs, self._picture.add(box)))
        return box

    def _arrow_kind(self, node: Node, slot: Slot, value: Value, facts: dict[str, str]) -> ArrowKind:
        """Notes in `facts` why a copy was avoided."""
        if value.place is node.place or node in self._outline.transforms:
            return "metadata" if slot.use == "metadata" else "data"
        if avoided := self._avoided.get((value.variable, node.type, slot.name)):
            facts[f"no copy of {slot.name}"] = avoided.reason
        return "avoided"
