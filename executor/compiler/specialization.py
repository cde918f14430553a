"""A segment's kernels under one set of assumptions about its sizes."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from oarlock.executor.compiler.loops import Loop, LoopCollector, NodeCall
from oarlock.executor.compiler.lowering import Lowering, claimer, needed
from oarlock.executor.compiler.routine import Routine
from oarlock.executor.dataflow import Node, Value
from oarlock.graph.ir.calls import Pack
from oarlock.graph.ir.views import Buffer, new_view
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.sizes import Guard, recording_guards
from oarlock.kernels.backend import backend_of


class Packing(NamedTuple):
    """The `routine` makes the one `call`, which packs all of the input `value`."""

    value: Value
    call: Pack
    routine: Routine


class Specialization:
    """A segment's nodes, lowered and fused into routines that are valid while the `guards` hold.

    Work that reads only the `fixed` inputs, such as packing weights, goes into the `prepacking` routine. Its
    results are kept until one of those inputs is written, and are passed to the `main` routine after the
    inputs. `outputs` become new arrays, and each (old, new) pair of `updates` is written in place.

    On the host, a fixed input that is packed as it stands has a routine of its own in `packings`, so that a
    scope can keep the result in place of the original. Those results are passed last.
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
        once, always = (
            [item for item in work if (item.result in constant) is side] for side in (True, False)
        )
        read = {buffer for item in always for buffer in item.reads}
        prepacked = {item.result: item.result.shape for item in once if item.result in read}
        packs = _packs_of_whole_inputs(once, self.values) if place.is_host else {}
        self.packings = [
            Packing(
                self.values[item.reads[0]],
                call,
                Routine([item], item.reads, {item.result: prepacked.pop(item.result)}, {}, backend),
            )
            for item, call in packs.items()
        ]
        once = [item for item in once if item not in packs]
        self.prepacking = Routine(once, list(self.values), prepacked, {}, backend) if once else None
        self.main = Routine(
            always, [*self.values, *prepacked, *(item.result for item in packs)], results, written, backend
        )
        self.window_writes = [*self.main.window_writes, *lowering.window_writes]

    @property
    def routines_run_once(self) -> list[Routine]:
        """Those whose results are kept for as long as the fixed inputs stay the same."""
        return [*filter(None, [self.prepacking]), *(each.routine for each in self.packings)]


def _packs_of_whole_inputs(
    once: Sequence[Loop | NodeCall], inputs: Container[Buffer]
) -> dict[NodeCall, Pack]:
    """The calls that pack every element of an input once, and whose results no other prepacking reads."""
    read, packs = {buffer for item in once for buffer in item.reads}, {}
    for item in once:
        if isinstance(item, NodeCall) and isinstance(item.call, Pack) and item.result not in read:
            matrix = item.call.matrix
            is_whole = matrix.is_whole or matrix.take_axes([1, 0]).is_whole
            if is_whole and matrix.buffer in inputs and 0 not in matrix.shape:
                packs[item] = item.call
    return packs
