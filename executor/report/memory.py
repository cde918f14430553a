"""How much memory a run holds at its peak, given that it frees each array after its last reader."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.dataflow import Value
from oarlock.executor.report.summary import PlanSummary, SegmentSummary
from oarlock.executor.report.symbols import Symbols
from oarlock.graph.places import Place
from oarlock.graph.sizes import Size, SymbolicSize, Terms, product
from oarlock.kernels.arena import bytes_of, lay_out

_Usage = dict[Place, Size]


class Memory(NamedTuple):
    """Bytes on one place. What a kernel allocates for itself while it runs is not known to the plan.

    `state` includes literals. `arena` is the largest that a segment needs, which is kept between runs.
    `arrays` is the most that feeds, fetches and the arrays between steps hold at one time.
    """

    state: Size
    arena: Size
    arrays: Size

    @property
    def peak(self) -> Size:
        return self.state + self.arena + self.arrays


def peak_memory(summary: PlanSummary) -> dict[Place, Memory]:
    """For the plan's place, and then for any other that holds something."""
    state: _Usage = defaultdict(int)
    arena: _Usage = defaultdict(int)
    for each in summary.with_blocks():
        if each.part_of is None:  # Otherwise its literals are among those of the enclosing plan.
            _hold(state, [*each.plan.flow.state.values(), *each.plan.flow.constants], summary.symbols)
        for step in each.steps:
            if isinstance(step, SegmentSummary):
                state[step.segment.place] += _added_by_prepacking(
                    step.specialization, each.plan.flow.state.values()
                )
                _raise_to(arena, {step.segment.place: arena_bytes(step, summary.symbols)})
    arrays = _live_arrays(summary)
    _hold(arrays, summary.plan.flow.feeds.values(), summary.symbols)
    places = dict.fromkeys([summary.plan.flow.place, *state, *arena, *arrays])
    return {place: Memory(state[place], arena[place], arrays[place]) for place in places}


def _added_by_prepacking(specialization: Specialization, state: Iterable[Value]) -> Size:
    """In bytes. The packed form of state replaces the plain one, unless that is read too."""
    only_packed = set(state).difference(map(specialization.values.get, specialization.main.passed))
    replaced = {each.routine.passed[0] for each in specialization.packings if each.value in only_packed}
    made = (buffer for routine in specialization.routines_run_once for buffer in routine.results)
    return sum(map(bytes_of, made)) - sum(map(bytes_of, replaced))


def arena_bytes(step: SegmentSummary, symbols: Symbols) -> Size:
    """Exact if the sizes are known. Otherwise it is the peak of the live buffers, without padding or gaps."""
    events = step.specialization.main.memory.lifetimes
    sizes = {each: symbols(product(each.shape)) * each.dtype.itemsize for born, _ in events for each in born}
    known = {buffer: size for buffer, size in sizes.items() if isinstance(size, int)}
    if len(known) == len(sizes):
        return lay_out(events, known.__getitem__)[1]
    live: Size = 0
    peak: Size = 0
    for born, dead in events:
        live += sum(sizes[buffer] for buffer in born)
        peak = _at_least_both(peak, live)
        live -= sum(sizes[buffer] for buffer in dead)
    return peak


def _live_arrays(summary: PlanSummary) -> _Usage:
    """The peak of the steps' results. Feeds are left out, since a block's feeds are its owner's arrays."""
    flow, symbols = summary.plan.flow, summary.symbols
    last_use: dict[Value, int] = {}
    made = []
    for index, step in enumerate(summary.steps):
        if isinstance(step, SegmentSummary):
            read, outputs = step.segment.inputs, step.segment.outputs
        else:
            read, outputs = [value for _, value in step.node.reads()], step.node.outputs
        made.append(outputs)
        last_use |= dict.fromkeys([*outputs, *(value for value in read if value in last_use)], index)
    in_place = {name for segment in summary.plan.segments for name in segment.updates}
    leaving = [*flow.fetches, *(value for name, value in flow.writes.items() if name not in in_place)]
    # Fetches and state writes stay alive. One is copied if no step computed it, or if it is listed twice.
    copied = [value for value in leaving if last_use.pop(value, None) is None]
    dying = defaultdict(list)
    for value, index in last_use.items():
        dying[index].append(value)

    live: _Usage = defaultdict(int)
    peak: _Usage = defaultdict(int)
    for index, step in enumerate(summary.steps):
        for block in () if isinstance(step, SegmentSummary) else step.blocks.values():
            _raise_to(peak, {place: live[place] + size for place, size in _live_arrays(block).items()})
        _hold(live, made[index], symbols)
        _raise_to(peak, live)
        _hold(live, dying[index], symbols, sign=-1)
    _hold(live, copied, symbols)
    _raise_to(peak, live)
    return peak


def _hold(usage: _Usage, values: Iterable[Value], symbols: Symbols, sign: int = 1) -> None:
    for value in values:
        usage[value.place] += symbols.bytes_of(value.meta) * sign


def _raise_to(peak: _Usage, usage: _Usage) -> None:
    for place, size in usage.items():
        peak[place] = _at_least_both(peak[place], size)


def _at_least_both(first: Size, second: Size) -> Size:
    """An upper bound of both: the larger of two numbers, or the larger coefficient of each term."""
    difference = second - first
    terms: Terms = difference.terms if isinstance(difference, SymbolicSize) else {(): difference}
    gains = {factors: count for factors, count in terms.items() if count > 0}
    return first + (SymbolicSize(gains) if any(gains) else gains.get((), 0))
