"""A segment's kernels under one set of assumptions about its sizes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from oarlock.executor.compiler.cheap_values import repeat_cheap_values
from oarlock.executor.compiler.loops import LoopCollector
from oarlock.executor.compiler.lowering import Lowering, claimer, needed
from oarlock.executor.compiler.packings import Permutation, moves_from_inputs
from oarlock.executor.compiler.routine import Routine
from oarlock.executor.dataflow import Node, Value
from oarlock.graph.ir.calls import Pack
from oarlock.graph.ir.views import Buffer, new_view
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.sizes import Guard, recording_guards
from oarlock.kernels.backend import backend_of


class Packing(NamedTuple):
    """The `routine` makes the `moves`, one after another, of all the elements of the input `value`."""

    value: Value
    moves: tuple[Pack | Permutation, ...]
    routine: Routine


class Specialization:
    """A segment's nodes, lowered and fused into routines that are valid while the `guards` hold.

    Work that reads only the `fixed` inputs, such as packing weights, goes into the `prepacking` routine. Its
    results are kept until one of those inputs is written, and are passed to the `main` routine after the
    inputs. `outputs` become new arrays, and each (old, new) pair of `updates` is written in place.

    On the host, a fixed input whose elements are only moved, as a matrix's or a filter's are, has a routine
    of its own in `packings`, so that a scope can keep the result in place of the original. Those results are
    passed last.
    """

    def __init__(
        self,
        place: Place,
        nodes: Sequence[Node],
        inputs: Mapping[Value, TensorMeta],
        fixed: Iterable[Value],
        outputs: Iterable[Value],
        updates: Iterable[tuple[Value, Value]],
    ) -> None:
        self.input_metas = inputs
        self.metas = dict(inputs)
        backend = backend_of(place)
        views = {value: new_view(meta) for value, meta in inputs.items()}
        self.values = {view.buffer: value for value, view in views.items()}
        loops = LoopCollector(backend, [views[value].buffer for value in fixed])
        lowering = Lowering(backend, self.metas, views, loops.fixed)
        with recording_guards() as guards:
            lowering.lower(nodes, loops)
        self.guards: list[Guard] = list(guards)

        producers = {value: node for node in nodes for value in node.outputs}
        constant, claim = loops.fixed, claimer(loops)

        def own_buffer(value: Value) -> Buffer:
            loops.node = producers[value]
            return claim(views[value].take_axes(value.meta.memory_order))

        written = {own_buffer(new): views[old].buffer for old, new in updates}
        results = {own_buffer(value): self.metas[value].memory_shape for value in outputs}
        work = needed(loops.work, {*results, *written})
        if any(node.role == "backward" for node in nodes):
            work = needed(repeat_cheap_values(work, {*results, *written, *constant}), {*results, *written})
        once, always = (
            [item for item in work if (item.result in constant) is side] for side in (True, False)
        )
        read = {buffer for item in always for buffer in item.reads}
        prepacked = {item.result: item.result.shape for item in once if item.result in read}
        packed = moves_from_inputs(once, prepacked, self.values) if place.is_host else {}
        self.packings = []
        for buffer, moves in packed.items():
            (source,) = next(iter(moves)).reads
            routine = Routine(list(moves), [source], {buffer: prepacked.pop(buffer)}, {}, backend)
            self.packings.append(Packing(self.values[source], tuple(moves.values()), routine))
        once = needed(once, set(prepacked))
        self.prepacking = Routine(once, list(self.values), prepacked, {}, backend) if once else None
        self.main = Routine(always, [*self.values, *prepacked, *packed], results, written, backend)
        self.window_writes = [*self.main.window_writes, *lowering.window_writes]

    @property
    def routines_run_once(self) -> list[Routine]:
        """Those whose results are kept for as long as the fixed inputs stay the same."""
        return [*filter(None, [self.prepacking]), *(each.routine for each in self.packings)]
