"""A segment's kernels under one set of assumptions about its sizes."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from oarlock.executor.compiler.loops import Loop, LoopCollector, NodeCall
from oarlock.executor.compiler.routine import Routine
from oarlock.executor.dataflow import Node, Value
from oarlock.graph.definition import as_list
from oarlock.graph.ir.calls import Pack
from oarlock.graph.ir.views import Buffer, Strided, new_view
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.creation import lower_contents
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
        with recording_guards() as guards:
            for node in nodes:
                self._lower(node, loops, views)
        self.guards: list[Guard] = list(guards)

        producers = {value: node for node in nodes for value in node.outputs}
        # Every run must write the segment's outputs, so the copies that make them are never prepacked.
        constant, loops.fixed = loops.fixed, set()
        unclaimed = {item.result for item in loops.work} - constant

        def own_buffer(value: Value) -> Buffer:
            loops.node, view = producers[value], views[value].take_axes(value.meta.memory_order)
            buffer = view.buffer if view.buffer in unclaimed and view.is_whole else loops.copy(view).buffer
            unclaimed.discard(buffer)
            return buffer

        written = {own_buffer(new): views[old].buffer for old, new in updates}
        results = {own_buffer(value): self.metas[value].memory_shape for value in outputs}
        work = _needed(loops.work, {*results, *written})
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

    @property
    def routines_run_once(self) -> list[Routine]:
        """Those whose results are kept for as long as the fixed inputs stay the same."""
        return [*filter(None, [self.prepacking]), *(each.routine for each in self.packings)]

    def _lower(self, node: Node, loops: LoopCollector, views: dict[Value, Strided]) -> None:
        definition, loops.node = node.definition, node
        outputs, attributes = node.infer(self.metas)
        if node.at_bind:
            lowered = lower_contents(loops, outputs[0])
        else:
            arguments = definition.arguments(
                {slot: [views[each] for each in node.inputs[slot]] for slot in node.inputs}
            )
            lowered = definition.lower(loops, definition.as_argument(outputs), *arguments, **attributes)
        for value, meta, view in zip(node.outputs, outputs, as_list(lowered), strict=True):
            # Guards make the two shapes equal, but later nodes must see the one that `infer_meta` gave.
            self.metas[value], views[value] = (
                meta,
                Strided(view.buffer, meta.shape, view.strides, view.offset),
            )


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


def _needed(work: Sequence[Loop | NodeCall], needed: set[Buffer]) -> list[Loop | NodeCall]:
    """Removes the dead work, such as a value that was lowered only for its shape."""
    kept = []
    for item in reversed(work):
        if item.result in needed:
            kept.append(item)
            needed.update(item.reads)
    return kept[::-1]
