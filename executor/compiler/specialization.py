"""A segment's kernels under one set of assumptions about its sizes."""

from collections.abc import Iterable, Mapping, Sequence

from oarlock.executor.compiler.loops import Loop, LoopCollector, NodeCall
from oarlock.executor.compiler.routine import Routine
from oarlock.executor.dataflow import Node, Value
from oarlock.graph.definition import as_list
from oarlock.graph.ir.views import Buffer, Strided, new_view
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.creation import lower_contents
from oarlock.graph.places import Place
from oarlock.graph.sizes import Guard, recording_guards
from oarlock.kernels.backend import backend_of


class Specialization:
    """A segment's nodes, lowered and fused into routines that are valid while the `guards` hold.

    Work that reads only the `fixed` inputs, such as packing weights, goes into the `prepacking` routine. Its
    results are kept until one of those inputs is written, and are passed to the `main` routine after the
    inputs. `outputs` become new arrays, and each (old, new) pair of `updates` is written in place.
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
        self.prepacking = Routine(once, list(self.values), prepacked, {}, backend) if once else None
        self.main = Routine(always, [*self.values, *prepacked], results, written, backend)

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


def _needed(work: Sequence[Loop | NodeCall], needed: set[Buffer]) -> list[Loop | NodeCall]:
    """Removes the dead work, such as a value that was lowered only for its shape."""
    kept = []
    for item in reversed(work):
        if item.result in needed:
            kept.append(item)
            needed.update(item.reads)
    return kept[::-1]
