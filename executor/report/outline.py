"""A plan's steps, numbered, with each segment fused and each owned block outlined in turn."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from oarlock.executor.compiler.nests import PlannedKernel
from oarlock.executor.compiler.segment import Segment
from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.dataflow import Dataflow, Node, Transform, Value
from oarlock.executor.report.symbols import Symbols
from oarlock.executor.report.wording import counted, format_keys
from oarlock.graph.sizes import SymbolicSize, unknown_size

if TYPE_CHECKING:
    from oarlock.executor.planner.plan import Plan

_TRANSFORM_OPS = {"place": "memcpy", "dtype": "cast", "layout": "transfer_layout"}


class KernelOutline(NamedTuple):
    number: str
    name: str
    key: str
    kernel: PlannedKernel


@dataclass
class SegmentOutline:
    number: str
    segment: Segment
    specialization: Specialization
    kernels: list[KernelOutline]


@dataclass
class NodeOutline:
    number: str
    node: Node
    blocks: "dict[str, Outline]" = field(default_factory=dict)


@dataclass
class Outline:
    """Step 3's kernels are 3.1, 3.2 and so on, and so are the steps of the blocks that it owns."""

    plan: "Plan"
    symbols: Symbols
    steps: list[SegmentOutline | NodeOutline]
    # The nodes that the planner inserted, and what each is for.
    transforms: dict[Node, Transform]

    def with_blocks(self) -> Iterator["Outline"]:
        yield self
        for step in self.steps:
            if isinstance(step, NodeOutline):
                for block in step.blocks.values():
                    yield from block.with_blocks()

    def numbers(self) -> dict[Node, str]:
        """Where each node runs: its step, or the last kernel that computes it."""
        numbers: dict[Node, str] = {}
        for step in self.steps:
            if isinstance(step, NodeOutline):
                numbers[step.node] = step.number
            else:
                numbers |= dict.fromkeys(step.segment.nodes, step.number)
                numbers |= {node: each.number for each in step.kernels for node in each.kernel.nodes}
        return numbers


def outline_plan(plan: "Plan") -> Outline:
    return _outline(plan, Symbols(), "", 1)


def _outline(plan: "Plan", symbols: Symbols, prefix: str, first: int) -> Outline:
    outline = Outline(plan, symbols, [], _inserted_nodes(plan.flow))
    for count, step in enumerate(plan.steps, first):
        number = f"{prefix}{count}"
        if isinstance(step, Segment):
            for node in step.nodes:
                _name_new_sizes(node.outputs, symbols)
            outline.steps.append(_outline_segment(step, number, symbols))
        else:
            outline.steps.append(_outline_node(step, number, symbols))
    return outline


def _outline_node(node: Node, number: str, symbols: Symbols) -> NodeOutline:
    step, first = NodeOutline(number, node), 1
    for name, plan in node.blocks.items():
        step.blocks[name] = _outline(plan, symbols, f"{number}.", first)
        first += len(plan.steps)
    # Branches that all yield the same shape yield that shape, which the owner's rule does not work out.
    yields = {
        tuple(symbols.meta(value.meta).shape for value in plan.flow.fetches) for plan in node.blocks.values()
    }
    if len(node.blocks) > 1 and len(yields) == 1:
        for output, shape in zip(node.outputs, yields.pop(), strict=False):
            for size, meaning in zip(output.meta.shape, shape, strict=False):
                symbols.define(size, meaning)
    _name_new_sizes(node.outputs, symbols)
    return step


def _name_new_sizes(values: list[Value], symbols: Symbols) -> None:
    """A size that depends on data is named after the first variable that has it.

    Restating each size as it appears also keeps the recursion through derived sizes shallow.
    """
    for value in values:
        for axis, size in enumerate(value.meta.shape):
            if isinstance(size, SymbolicSize) and size.symbol and size.symbol.name.startswith("?"):
                symbols.define(size, unknown_size(f"{value.variable}.{axis}"))
        for size in (*value.meta.shape, *(value.meta.contents or ())):
            symbols(size)


def _outline_segment(segment: Segment, number: str, symbols: Symbols) -> SegmentOutline:
    specialization = segment.general()
    # A segment has symbols of its own, for the sizes of its inputs and the elements that it reads as sizes.
    for value, own in specialization.input_metas.items():
        for size, planned in zip(own.shape, value.meta.shape, strict=True):
            symbols.define(size, symbols(planned))
        for size, planned in zip(own.contents or (), value.meta.contents or (), strict=False):
            symbols.define(size, symbols(planned))
    for meta in specialization.metas.values():
        symbols.meta(meta)
    kernels = []
    once = specialization.prepacking.kernels if specialization.prepacking else []
    for count, kernel in enumerate([*once, *specialization.main.kernels], 1):
        assert isinstance(kernel, PlannedKernel)
        key = format_keys(segment.place.backend, kernel.nodes)
        name = counted(kernel.ops, " + ") + " (once for these weights)" * (count <= len(once))
        kernels.append(KernelOutline(f"{number}.{count}", name, key, kernel))
    return SegmentOutline(number, segment, specialization, kernels)


def _inserted_nodes(flow: Dataflow) -> dict[Node, Transform]:
    """Transforms are logged in the order of their nodes, each of which makes a copy of the same variable."""
    logged: dict[tuple[str, str | None], deque[Transform]] = defaultdict(deque)
    for transform in flow.transforms:
        logged[transform.var, _TRANSFORM_OPS.get(transform.kind)].append(transform)
    inserted = {}
    for node in flow.nodes:
        for source, result in zip(node.inputs.get("X", ()), node.outputs, strict=False):
            is_copy = source.variable == result.variable and source.suffix != result.suffix
            if is_copy and (pending := logged.get((result.variable, node.type))):
                inserted[node] = pending.popleft()
    return inserted
