"""Converts a plan to a `DumpGraph`, with its nodes grouped by segment, role, layer and fused kernel."""

import functools
import itertools
from collections import defaultdict
from typing import Any

from oarlock.executor.dataflow import Node, Transform, Value
from oarlock.executor.planner.passes.transforms import InsertedNode
from oarlock.executor.report.memory import peak_memory
from oarlock.executor.report.summary import KernelSummary, NodeSummary, PlanSummary, SegmentSummary
from oarlock.executor.report.text import plan_text, plan_title
from oarlock.executor.report.wording import format_tensor_bytes, reader_of
from oarlock.graph.definition import Slot
from oarlock.graph.dump.model import (
    DumpGraph,
    DumpNode,
    EdgeKind,
    Group,
    Levels,
    NodeKind,
    Port,
    describe_outputs,
    levels_of,
    nested_in,
    plain,
)
from oarlock.graph.layer_paths import layer_path

_TRANSFORM_TITLES = {"place": "copy", "dtype": "cast", "layout": "relayout"}


def plan_graph(summary: PlanSummary) -> DumpGraph:
    graph = DumpGraph(plan_title(summary), plan_text(summary), extras=_extras(summary))
    converter = _BlockConverter(graph, summary, {}, None, None)
    converter.add_steps()
    for value in dict.fromkeys(summary.plan.flow.fetches):
        source = converter.writer_of(value, None)
        port = converter.port("X", value)
        fetch = graph.add(DumpNode("fetch", value.variable, [], place=str(value.place), inputs=[port]))
        graph.connect(source, fetch, port)
    shapes = {port.meta.shape for node in graph.nodes for port in node.outputs}
    graph.extras["sizes"] = summary.symbols.definitions(f"{shapes} {graph.extras}")
    return graph


def _extras(summary: PlanSummary) -> dict[str, Any]:
    def described(transform: Transform) -> dict[str, Any]:
        fields = {name: str(value) for name, value in transform._asdict().items() if name != "meta"}
        return {**fields, "bytes": plain(summary.symbols.bytes_of(transform.meta))}

    return {
        "transforms": [described(each) for each in summary.plan.transforms],
        "avoided": [described(each) for each in summary.plan.avoided],
        "memory": {
            str(place): {
                name: plain(size) for name, size in {"peak": memory.peak, **memory._asdict()}.items()
            }
            for place, memory in peak_memory(summary).items()
        },
    }


def _main_kernel(node: Node, kernels: list[KernelSummary]) -> KernelSummary:
    """The kernel in which to show a node that several compute.

    It is the last one, passing over those that only write state back or only compute scalars.
    """

    def importance(each: KernelSummary) -> tuple[bool, bool]:
        return node.type in each.kernel.ops, any(buffer.shape for buffer in each.kernel.writes)

    return max(reversed(kernels), key=importance)


def _shared_start(levels: list[Levels]) -> Levels:
    shared = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*levels, strict=False))
    return tuple(each[0] for each in shared)


def shown_role(node: Node) -> str:
    """A transform goes with the op that it was inserted for."""
    return node.serves.role if isinstance(node, InsertedNode) and isinstance(node.serves, Node) else node.role


class _BlockConverter:
    """Adds one block's nodes to the group `parent`, which already lies in the layer of its `owner`."""

    def __init__(
        self,
        graph: DumpGraph,
        summary: PlanSummary,
        writers: dict[Value, DumpNode],
        parent: Group | None,
        owner: Node | None,
    ) -> None:
        self._graph, self._summary, self._writers = graph, summary, writers
        self._parent = parent
        self._outer = (shown_role(owner), layer_path(owner)) if owner else ("forward", ())
        self._flow = summary.plan.flow
        self._restated = functools.cache(summary.symbols.meta)
        self._avoided = {(each.var, each.op, each.slot): each for each in self._flow.avoided}

    def port(self, slot: str, value: Value) -> Port:
        return Port(slot, value.name, self._restated(value.meta))

    def writer_of(self, value: Value, group: Group | None) -> DumpNode:
        """A value that no step computes gets its node when first read. State and constants join `group`."""
        if value not in self._writers:
            is_fed = self._flow.feeds.get(value.variable) is value
            kind: NodeKind = "feed" if is_fed else "constant" if value in self._flow.constants else "state"
            port = self.port("", value)
            dumped = DumpNode(kind, value.name, [str(port.meta)], None if is_fed else group, str(value.place))
            dumped.outputs = [port]
            if kind == "constant":
                dumped.attributes = {"values": self._flow.constants[value]}
            self._writers[value] = self._graph.add(dumped)
        return self._writers[value]

    def add_steps(self) -> None:
        if self._summary.part_of is not None:
            self._add_compiled(self._flow.nodes, self._summary.part_of, self._parent)
        for step in self._summary.steps:
            if isinstance(step, SegmentSummary):
                self._add_segment(step)
            else:
                self._add_step(step)

    def _levels(self, node: Node) -> Levels:
        return levels_of(shown_role(node), layer_path(node), *self._outer)

    def _add_step(self, step: NodeSummary) -> None:
        group = nested_in(self._parent, self._levels(step.node))
        self._add_with_blocks(step.node, step.blocks, group, group, {"step": step.number})

    def _add_with_blocks(
        self,
        node: Node,
        blocks: dict[str, PlanSummary],
        group: Group | None,
        beside: Group | None,
        facts: dict[str, str],
    ) -> None:
        passed = [self.writer_of(value, beside) for slot, value in node.reads() if slot.many and blocks]
        results = []
        for name, block in blocks.items():
            flow = block.plan.flow
            number = facts.get("kernel", facts["step"])
            parent = Group("block", f"{name} of {node.type} (step {number})", beside)
            arguments = dict(zip(flow.feeds.values(), node.attributes[name].taken(passed), strict=True))
            inner = _BlockConverter(self._graph, block, arguments, parent, node)
            inner.add_steps()
            results += [(inner.writer_of(value, parent), inner.port(name, value)) for value in flow.fetches]
        dumped = self._add_node(node, group, beside, facts)
        for source, port in results:
            self._graph.connect(source, dumped, port)

    def _add_segment(self, step: SegmentSummary) -> None:
        parent = Group("segment", f"step {step.number}: segment on {step.segment.place}", self._parent)
        self._add_compiled(step.segment.nodes, step, parent)

    def _add_compiled(self, compiled: list[Node], step: SegmentSummary, parent: Group | None) -> None:
        """Adds the nodes of a segment, or those of a block inside it."""
        included = set(compiled)
        computed_in: dict[Node, list[KernelSummary]] = defaultdict(list)
        inlined_in: dict[Node, list[KernelSummary]] = defaultdict(list)
        for each in step.all_kernels():
            for node in filter(included.__contains__, each.kernel.nodes):
                # A branch or a loop is shown by its own kernel, and not by those that copy its values.
                if each.bodies or not node.blocks:
                    computed_in[node].append(each)
            for node in filter(included.__contains__, each.kernel.constants):
                inlined_in[node].append(each)
        members: dict[KernelSummary, list[Node]] = defaultdict(list)
        for node, kernels in computed_in.items():
            members[_main_kernel(node, kernels)].append(node)
        for node, kernels in inlined_in.items():
            if len(kernels) == 1 and node not in computed_in and not node.at_bind:
                members[kernels[0]].append(node)

        # The layers that a kernel's nodes share enclose its group, and their deeper layers lie inside.
        groups: dict[Node, tuple[Group | None, Group | None]] = {}
        for kernel, nodes in members.items():
            levels = [self._levels(node) for node in nodes]
            shared = _shared_start(levels)
            outer = nested_in(parent, shared)
            fused = Group("kernel", f"kernel {kernel.number}", outer) if len(nodes) > 1 else outer
            for node, own in zip(nodes, levels, strict=True):
                groups[node] = (nested_in(fused, own[len(shared) :]), nested_in(parent, own))

        for node in compiled:
            # Several segments may repeat the same size arithmetic.
            if node.outputs and node.outputs[0] in self._writers:
                continue
            facts = {"step": step.number}
            if node.at_bind:
                facts["runs"] = "on the host, once for each set of shapes"
            elif node in computed_in:
                facts["kernel"] = _main_kernel(node, computed_in[node]).number
                facts["runs in"] = "\n".join(f"{each.number} {each.name}" for each in computed_in[node])
            elif node in inlined_in:
                facts["inlined in"] = ", ".join(each.number for each in inlined_in[node])
            else:
                facts["runs"] = "never: it needs no kernel"
            alone = nested_in(parent, self._levels(node))
            group, beside = groups.get(node, (alone, alone))
            blocks = {name: step.blocks[plan] for name, plan in node.blocks.items()}
            self._add_with_blocks(node, blocks, group, beside, facts)

    def _add_node(
        self, node: Node, group: Group | None, beside: Group | None, facts: dict[str, str]
    ) -> DumpNode:
        """State that the node is the first to read is put in the group `beside`."""
        outputs = [self.port("", value) for value in node.outputs]
        dumped = DumpNode("op", node.type, describe_outputs(outputs), group, str(node.place), outputs=outputs)
        dumped.op_type, dumped.attributes, dumped.facts = node.type, node.attributes, facts
        dumped.source = node.source if node.source.line else None
        optional = {
            "kernel key": node.key and str(node.key),
            "role": node not in self._summary.transforms and node.role,
            "layer": node.layer,
            "name scope": node.name_scope,
            "device_guard": node.device,
            "CPU fallback": node.fallback_reason,
            "writes state": ", ".join(
                value.variable for value in node.outputs if self._flow.writes.get(value.variable) is value
            ),
        }
        facts |= {name: fact for name, fact in optional.items() if fact}
        if transform := self._summary.transforms.get(node):
            size = format_tensor_bytes(self._summary.symbols.meta(transform.meta))
            title = _TRANSFORM_TITLES[transform.kind]
            dumped.kind, dumped.title = (
                "transform",
                f"{title} {transform.source} \N{RIGHTWARDS ARROW} {transform.target}",
            )
            dumped.lines = [f"{transform.var}, {size}"]
            facts |= {"transform": transform.kind, "from": str(transform.source), "to": str(transform.target)}
            facts |= {"size": size, "for": reader_of(transform), "because": transform.reason}
        elif node.uncompiled_reason and not node.blocks:
            dumped.warning, facts["not compiled"] = "not compiled", node.uncompiled_reason
        elif node.uncompiled_reason:
            facts["driven by the host"] = node.uncompiled_reason
        if node.fallback_reason:
            dumped.warning = "CPU fallback"

        for slot, value in node.reads():
            dumped.inputs.append(port := self.port(slot.name, value))
            self._graph.connect(
                self.writer_of(value, beside), dumped, port, self._edge_kind(node, slot, value, facts)
            )
        self._writers.update(dict.fromkeys(node.outputs, self._graph.add(dumped)))
        return dumped

    def _edge_kind(self, node: Node, slot: Slot, value: Value, facts: dict[str, str]) -> EdgeKind:
        """Notes in `facts` why a copy was avoided."""
        if slot.many and node.blocks:
            return "argument"
        if value.place is node.place or node in self._summary.transforms:
            return "metadata" if slot.use == "metadata" else "data"
        if avoided := self._avoided.get((value.variable, node.type, slot.name)):
            facts[f"no copy of {slot.name}"] = avoided.reason
        return "avoided"
