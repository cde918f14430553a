"""What every report is made from: a plan's steps, numbered, with each segment's fused kernels."""

import itertools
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
from oarlock.executor.report.wording import Hints, counted, format_keys
from oarlock.graph.sizes import Size, SymbolicSize, unknown_size
from oarlock.graph.support.locks import cached_property
from oarlock.kernels.compiler import FusedKernel
from oarlock.kernels.control import bodies_of

_TRANSFORM_OPS = {"place": "memcpy", "dtype": "cast", "layout": "transfer_layout"}


class KernelSummary(NamedTuple):
    number: str
    name: str
    key: str
    kernel: PlannedKernel
    # For a branch or a loop: the kernels of each of its blocks.
    bodies: "tuple[tuple[str, tuple[KernelSummary, ...]], ...]" = ()
    # Whether it runs again only when the weights change.
    is_prepacking: bool = False

    def with_bodies(self) -> Iterator["KernelSummary"]:
        yield self
        for _, kernels in self.bodies:
            for each in kernels:
                yield from each.with_bodies()


@dataclass
class SegmentSummary:
    number: str
    segment: Segment
    specialization: Specialization
    kernels: list[KernelSummary]
    # The blocks that are compiled into it, nested ones too. They have no steps of their own.
    blocks: "dict[Plan, PlanSummary]" = field(default_factory=dict)

    @cached_property
    def kernel_numbers(self) -> dict[Node, str]:
        """The last kernel that computes each node. That of a branch or a loop is its own."""
        kernels = sorted(self.all_kernels(), key=lambda each: bool(each.bodies))
        return {node: each.number for each in kernels for node in each.kernel.nodes}

    def all_kernels(self) -> list[KernelSummary]:
        return [inner for each in self.kernels for inner in each.with_bodies()]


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
    # For a block that is compiled into a segment: that segment.
    part_of: SegmentSummary | None = None
    hints: Hints = field(default_factory=Hints)

    def with_blocks(self) -> Iterator["PlanSummary"]:
        yield self
        for step in self.steps:
            if isinstance(step, NodeSummary):
                for block in step.blocks.values():
                    yield from block.with_blocks()
            else:
                yield from step.blocks.values()

    def numbers(self) -> dict[Node, str]:
        """Where each node runs: its step, or the last kernel that computes it."""
        numbers: dict[Node, str] = {}
        for step in [self.part_of] if self.part_of else self.steps:
            if isinstance(step, NodeSummary):
                numbers[step.node] = step.number
            else:
                nodes = self.plan.flow.nodes if self.part_of else step.segment.nodes
                numbers |= {node: step.kernel_numbers.get(node, step.number) for node in nodes}
        return numbers


def summarize(plan: Plan) -> PlanSummary:
    return _summarize(plan, Symbols(value.meta for value in plan.flow.feeds.values()), "", 1)


def _summarize(plan: Plan, symbols: Symbols, prefix: str, first: int) -> PlanSummary:
    summary = PlanSummary(plan, symbols, [], _inserted_nodes(plan.flow))
    for count, step in enumerate(plan.steps, first):
        number = f"{prefix}{count}"
        if isinstance(step, Segment):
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


def _is_new(size: Size) -> bool:
    return isinstance(size, SymbolicSize) and size.symbol is not None and size.symbol.name.startswith("?")


def _name_new_sizes(values: list[Value], symbols: Symbols) -> None:
    """A size that depends on data is named after the first variable that has it.

    `symbols` remembers each size that it restates, so going in running order keeps its recursion shallow.
    """
    for value in values:
        for axis, size in enumerate(value.meta.shape):
            if _is_new(size):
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
    once = [kernel for routine in specialization.routines_run_once for kernel in routine.kernels]
    always = [kernel for kernel in specialization.main.kernels if kernel.undoes is None]
    backend = segment.place.backend
    kernels = [
        _summarize_kernel(kernel, f"{number}.{count}", backend, is_prepacking=count <= len(once))
        for count, kernel in enumerate([*once, *always], 1)
    ]
    summary = SegmentSummary(number, segment, specialization, kernels)
    for node in _with_blocks(segment.nodes):
        arguments = (value for plan in node.blocks.values() for value in plan.flow.feeds.values())
        values = [*arguments, *node.outputs]
        # The planner gave some sizes new symbols, but the segment knows what they are.
        for value in filter(specialization.metas.__contains__, values):
            for planned, size in zip(value.meta.shape, specialization.metas[value].shape, strict=True):
                if _is_new(planned):
                    symbols.define(planned, symbols(size))
        _name_new_sizes(values, symbols)
        for plan in node.blocks.values():
            summary.blocks[plan] = PlanSummary(plan, symbols, [], _inserted_nodes(plan.flow), summary)
    return summary


def _with_blocks(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for plan in node.blocks.values():
            yield from _with_blocks(plan.flow.nodes)


def _summarize_kernel(
    kernel: FusedKernel, number: str, backend: str, is_prepacking: bool = False
) -> KernelSummary:
    assert isinstance(kernel, PlannedKernel)
    counts = itertools.count(1)
    bodies = tuple(
        (
            body.name,
            tuple(_summarize_kernel(each, f"{number}.{next(counts)}", backend) for each in body.kernels),
        )
        for body in bodies_of(kernel)
    )
    name, key = (
        counted(kernel.ops, " + ") + kernel.algorithm_note + " (once for these weights)" * is_prepacking,
        format_keys(backend, [each for each in kernel.nodes if not each.blocks]),
    )
    return KernelSummary(number, name, key, kernel, bodies, is_prepacking)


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
