"""How much memory a run holds at its peak, given that it frees each array after its last reader."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.report.folding import grouped
from oarlock.executor.report.summary import KernelSummary, PlanSummary, SegmentSummary
from oarlock.executor.report.symbols import Symbols, total
from oarlock.executor.report.wording import layer_name
from oarlock.graph.errors import SourceLine
from oarlock.graph.ir.views import Buffer
from oarlock.graph.layer_paths import LayerPath, layer_path
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.sizes import Size, SymbolicSize, Terms, from_terms
from oarlock.kernels.arena import lay_out

_Key = TypeVar("_Key")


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
        return total(self)


class LiveTensor(NamedTuple):
    """A tensor that is held when its `part` of the memory, a field of `Memory`, is at its fullest."""

    part: str
    meta: TensorMeta
    bytes: Size
    # Empty for a prepacked weight, and inside the arena, where a tensor may be only a part of an op's work.
    variable: str = ""
    # Those of the op that makes it. State has the layer and the path of the first op that reads it.
    layer: str = ""
    path: LayerPath = ()
    op: str = ""
    role: str = ""
    source: SourceLine | None = None


class Peak(NamedTuple):
    """What one part of a place's memory needs, and the `tensors` that fill it in the step or kernel `at`."""

    bytes: Size
    at: str
    tensors: list[LiveTensor]


def peak_memory(summary: PlanSummary) -> dict[Place, Memory]:
    """For the plan's place, and then for any other that holds something."""
    return {
        place: Memory(*(each.bytes for each in parts.values())) for place, parts in peaks(summary).items()
    }


def peaks(summary: PlanSummary) -> dict[Place, dict[str, Peak]]:
    """The places are those of `peak_memory`, and the parts those of `Memory`, in order."""
    flow, symbols = summary.plan.flow, summary.symbols
    tensors = _Tensors(summary)
    state: dict[Place, list[LiveTensor]] = defaultdict(list)
    for place, tensor in _state(summary, tensors):
        state[place].append(tensor)
    arenas: dict[Place, Peak] = {}
    for step in (step for each in summary.with_blocks() for step in each.steps):
        if isinstance(step, SegmentSummary):
            _raise_to(arenas, step.segment.place, _arena(step, symbols), symbols)
    arrays = _arrays(summary, tensors)
    nothing = Peak(0, "", [])
    for values in grouped(flow.feeds.values(), lambda value: value.place):
        fed = [tensors.of(value, "arrays") for value in values]
        size, at, held = arrays.get(values[0].place, nothing)
        arrays[values[0].place] = Peak(total([size, *(each.bytes for each in fed)]), at, [*fed, *held])
    return {
        place: {
            "state": Peak(total(each.bytes for each in state[place]), "", state[place]),
            "arena": arenas.get(place, nothing),
            "arrays": arrays.get(place, nothing),
        }
        for place in dict.fromkeys([flow.place, *state, *arenas, *arrays])
    }


class _Tensors:
    """Describes the values of a plan and of its blocks."""

    def __init__(self, summary: PlanSummary) -> None:
        self._symbols = summary.symbols
        self._makers: dict[Value, Node] = {}
        self._readers: dict[Value, Node] = {}
        for node in (node for each in summary.with_blocks() for node in each.plan.flow.nodes):
            self._makers.update(dict.fromkeys(node.outputs, node))
            if layer_name(node):
                for _, value in node.reads():
                    self._readers.setdefault(value, node)

    def of(self, value: Value, part: str) -> LiveTensor:
        if node := self._makers.get(value):
            return _made_by(node, part, value.meta, self._symbols)._replace(variable=value.variable)
        meta, size = self._symbols.meta(value.meta), self._symbols.bytes_of(value.meta)
        if part == "state" and (node := self._readers.get(value)):
            return LiveTensor(part, meta, size, value.variable, layer_name(node), layer_path(node))
        return LiveTensor(part, meta, size, value.variable)


def _made_by(node: Node, part: str, meta: TensorMeta, symbols: Symbols) -> LiveTensor:
    maker = layer_name(node), layer_path(node), node.type, node.role, node.source
    return LiveTensor(part, symbols.meta(meta), symbols.bytes_of(meta), "", *maker)


def _meta(buffer: Buffer) -> TensorMeta:
    return TensorMeta(buffer.shape, buffer.dtype)


def _state(summary: PlanSummary, tensors: _Tensors) -> Iterator[tuple[Place, LiveTensor]]:
    """The packed form of state replaces the plain one, unless that is read too."""
    replaced: set[Value] = set()
    for each in summary.with_blocks():
        state = set(each.plan.flow.state.values())
        for step in each.steps:
            if isinstance(step, SegmentSummary):
                code = step.specialization
                only_packed = state.difference(map(code.values.get, code.main.passed))
                replaced.update(packing.value for packing in code.packings if packing.value in only_packed)
                for routine in code.routines_run_once:
                    for buffer in routine.results:
                        made = _made_by(routine.makers[buffer], "state", _meta(buffer), summary.symbols)
                        yield step.segment.place, made
    for each in summary.with_blocks():
        if each.part_of is None:  # Otherwise its literals are among those of the enclosing plan.
            for value in (*each.plan.flow.state.values(), *each.plan.flow.constants):
                if value not in replaced:
                    yield value.place, tensors.of(value, "state")


def _fullest(
    events: Iterable[tuple[Iterable[_Key], Iterable[_Key]]], sizes: Mapping[_Key, Size], symbols: Symbols
) -> tuple[Size, int]:
    """A bound of the bytes that are live at once, and the index of the event at which the most are."""
    live: Size = 0
    bound: Size = 0
    most, fullest = -1, 0
    for index, (born, dead) in enumerate(events):
        live = total([live, *(sizes[each] for each in born)])
        bound = _at_least_both(bound, live)
        if (example := symbols.example(live)) > most:
            most, fullest = example, index
        live = total([live, *(-sizes[each] for each in dead)])
    return bound, fullest


def _live_at(events: Sequence[tuple[Sequence[_Key], Sequence[_Key]]], index: int) -> list[_Key]:
    dead = {each for _, ended in events[:index] for each in ended}
    return [each for born, _ in events[: index + 1] for each in born if each not in dead]


def arena_bytes(step: SegmentSummary, symbols: Symbols) -> Size:
    """Exact if the sizes are known. Otherwise it is the peak of the live buffers, without padding or gaps."""
    return _arena(step, symbols).bytes


def _arena(step: SegmentSummary, symbols: Symbols) -> Peak:
    routine = step.specialization.main
    events = routine.memory.lifetimes
    sizes = {each: symbols.bytes_of(_meta(each)) for born, _ in events for each in born}
    if not sizes:
        return Peak(0, "", [])
    size, fullest = _fullest(events, sizes, symbols)
    known = {buffer: size for buffer, size in sizes.items() if isinstance(size, int)}
    if len(known) == len(sizes):
        size = lay_out(events, known.__getitem__)[1]
    writers: dict[Buffer, KernelSummary] = {}
    for each in step.all_kernels():
        for buffer in (*each.kernel.writes, *each.kernel.reads):
            writers.setdefault(routine.memory.owners.get(buffer, buffer), each)
    live = _live_at(events, fullest)
    tensors = [
        _made_by(routine.makers.get(each) or writers[each].kernel.main, "arena", _meta(each), symbols)
        for each in live
    ]
    return Peak(size, writers[live[-1]].number if live else step.number, tensors)


def _arrays(summary: PlanSummary, tensors: _Tensors) -> dict[Place, Peak]:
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

    # While a block runs, its own peak is held as if it were one more array.
    held: list[Peak] = []
    events: dict[Place, list[tuple[list[int], list[int]]]] = defaultdict(list)
    positions: dict[Value, int] = {}

    def hold(values: Iterable[Value], at: str) -> None:
        for value in values:
            positions[value] = len(held)
            events[value.place].append(([len(held)], []))
            tensor = tensors.of(value, "arrays")
            held.append(Peak(tensor.bytes, at, [tensor]))

    for index, step in enumerate(summary.steps):
        for block in () if isinstance(step, SegmentSummary) else step.blocks.values():
            for place, inner in _arrays(block, tensors).items():
                events[place].append(([len(held)], [len(held)]))
                held.append(inner)
        hold(made[index], step.number)
        for value in dying[index]:
            events[value.place].append(([], [positions[value]]))
    hold(copied, "")
    sizes, result = dict(enumerate(each.bytes for each in held)), {}
    for place, own in events.items():
        size, fullest = _fullest(own, sizes, symbols)
        live = [held[each] for each in _live_at(own, fullest)]
        result[place] = Peak(size, live[-1].at, [tensor for each in live for tensor in each.tensors])
    return result


def _raise_to(peaks: dict[Place, Peak], place: Place, peak: Peak, symbols: Symbols) -> None:
    other = peaks.get(place, peak)
    fuller = max(
        other, peak, key=lambda each: symbols.example(total(tensor.bytes for tensor in each.tensors))
    )
    peaks[place] = fuller._replace(bytes=_at_least_both(other.bytes, peak.bytes))


def _at_least_both(first: Size, second: Size) -> Size:
    """An upper bound of both: the larger of two numbers, or the larger coefficient of each term."""
    difference = total([second, -first])
    terms: Terms = difference.terms if isinstance(difference, SymbolicSize) else {(): difference}
    gains = {factors: count for factors, count in terms.items() if count > 0}
    return total([first, from_terms(gains)])
