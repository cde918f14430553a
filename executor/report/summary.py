"""What every report is made from: a plan's steps, numbered, with each segment's fused kernels."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.executor.compiler.nests import PlannedKernel
from oarlock.executor.compiler.segment import Segment
from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.dataflow import Dataflow, Node, Transform, Value
from oarlock.executor.planner.plan import Plan
from oarlock.executor.report.symbols import Symbols
from oarlock.executor.report.wording import counted, format_keys
from oarlock.graph.sizes import SymbolicSize, unknown_size

_TRANSFORM_OPS = {"place": "memcpy", "dtype": "cast", "layout": "transfer_layout"}


class KernelSummary(NamedTuple):
    number: str
    name: str
    key: str
    kernel: PlannedKernel


@dataclass
class SegmentSummary:
    number: str
    segment: Segment
    specialization: Specialization
    kernels: list[KernelSummary]


@dataclass
class NodeSummary:
    number: str
    node: Node
    blocks: "dict[str, PlanSummary]" = field(default_factory=dict)


@dataclass
class PlanSummary:
    """Step 3's kernels are 3.1, 3.2 and so on, and so are the steps of the blocks that it owns."""

    plan: Plan
    symbols: Symbols
    steps: list[SegmentSummary | NodeSummary]
    # The nodes that the planner inserted, and what each is for.
    transforms: dict[Node, Transform]

    def with_blocks(self) -> Iterator["PlanSummary"]:
        yield self
        for step in self.steps:
            if isinstance(step, NodeSummary):
                for block in step.blocks.values():
                    yield from block.with_blocks()

    def numbers(self) -> dict[Node, str]:
        """Where each node runs: its step, or the last kernel that computes it."""
        numbers: dict[Node, str] = {}
        for step in self.steps:
            if isinstance(step, NodeSummary):
                numbers[step.node] = step.number
            else:
                numbers |= dict.fromkeys(step.segment.nodes, step.number)
                numbers |= {node: each.number for each in step.kernels for node in each.kernel.nodes}
        return numbers


def summarize(plan: Plan) -> PlanSummary:
    return _summarize(plan, Symbols(), "", 1)


def _summarize(plan: Plan, symbols: Symbols, prefix: str, first: int) -> PlanSummary:
    summary = PlanSummary(plan, symbols, [], _inserted_nodes(plan.flow))
    for count, step in enumerate(plan.steps, first):
        number = f"{prefix}{count}"
        if isinstance(step, Segment):
            for node in step.nodes:
                _name_new_sizes(node.outputs, symbols)
            summary.steps.append(_summarize_segment(step, number, symbols))
        else:
            summary.steps.append(_summarize_node(step, number, symbols))
    return summary


def _summarize_node(node: Node, number: str, symbols: Symbols) -> NodeSummary:
    step, first = NodeSummary(number, node), 1
    for name, plan in node.blocks.items():
        step.blocks[name] = _summarize(plan, symbols, f"{number}.", first)
        first += len(plan.steps)
    # If all branches yield the same shapes, those are the owner's. Its shape rule gives it new symbols.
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

    `symbols` remembers each size that it restates, so going in running order keeps its recursion shallow.
    """
    for value in values:
        for axis, size in enumerate(value.meta.shape):
            if isinstance(size, SymbolicSize) and size.symbol and size.symbol.name.startswith("?"):
                symbols.define(size, unknown_size(f"{value.variable}.{axis}"))
        for size in (*value.meta.shape, *(value.meta.contents or ())):
            symbols(size)


def _summarize_segment(segment: Segment, number: str, symbols: Symbols) -> SegmentSummary:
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
    once = [kernel for routine in specialization.routines_run_once for kernel in routine.kernels]
    always = [kernel for kernel in specialization.main.kernels if kernel.undoes is None]
    for count, kernel in enumerate([*once, *always], 1):
        assert isinstance(kernel, PlannedKernel)
        key = format_keys(segment.place.backend, kernel.nodes)
        name = counted(kernel.ops, " + ") + " (once for these weights)" * (count <= len(once))
        kernels.append(KernelSummary(f"{number}.{count}", name, key, kernel))
    return SegmentSummary(number, segment, specialization, kernels)


def _inserted_nodes(flow: Dataflow) -> dict[Node, Transform]:
    """Matches each inserted node with its entry in `flow.transforms`, which lists them in the same order.

    An inserted node is one whose input and output are copies of the same variable.
    """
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
