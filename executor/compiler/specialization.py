"""A segment's kernels under one set of assumptions about its sizes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from oarlock.executor.compiler.loops import Call, Loop, LoopCollector
from oarlock.executor.compiler.routine import Routine
from oarlock.executor.dataflow import Node, Value
from oarlock.graph.definition import as_list
from oarlock.graph.ir.strided import Buffer, Strided, new_view
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.creation import lower_contents
from oarlock.graph.sizes import Guard, recording_guards
from oarlock.kernels.backends import BACKENDS

if TYPE_CHECKING:
    from oarlock.executor.compiler.segment import Segment


class Specialization:
    """Lowers the segment's nodes, into routines that are valid while the `guards` hold.

    Work that reads only the segment's fixed inputs, such as packing weights, is the `preparation`. Its
    results are kept until one of those is written, and are passed to the `main` routine after the inputs.
    """

    def __init__(self, segment: "Segment", inputs: Mapping[Value, TensorMeta]) -> None:
        self.input_metas = inputs
        self.metas = dict(inputs)
        backend = BACKENDS[segment.place.backend]
        views = {value: new_view(meta) for value, meta in inputs.items()}
        self.values = {view.buffer: value for value, view in views.items()}
        loops = LoopCollector(backend.libraries, [views[value].buffer for value in segment.fixed])
        with recording_guards() as guards:
            for node in segment.nodes:
                self._lower(node, loops, views)
        self.guards: list[Guard] = list(guards)

        producers = {value: node for node in segment.nodes for value in node.outputs}
        # What leaves the segment must be written anew by every run.
        fixed, loops.fixed = loops.fixed, set()
        unclaimed = {item.result for item in loops.work} - fixed

        def own_buffer(value: Value) -> Buffer:
            loops.node, view = producers[value], views[value].take_axes(value.meta.memory_order)
            buffer = view.buffer if view.buffer in unclaimed and view.is_whole else loops.copy(view).buffer
            unclaimed.discard(buffer)
            return buffer

        updates = {own_buffer(new): views[old].buffer for old, new in segment.updates.values()}
        results = {own_buffer(value): self.metas[value].memory_shape for value in segment.outputs}
        work = _needed(loops.work, {*results, *updates})
        once, always = ([item for item in work if (item.result in fixed) is side] for side in (True, False))
        read = {buffer for item in always for buffer in item.reads}
        prepared = {item.result: item.result.shape for item in once if item.result in read}
        self.preparation = (
            Routine(once, list(self.values), prepared, {}, backend.has_epilogues) if once else None
        )
        self.main = Routine(always, [*self.values, *prepared], results, updates, backend.has_epilogues)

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
            # Guards make the two shapes equal, but the readers are inferred from the rule's.
            self.metas[value], views[value] = (
                meta,
                Strided(view.buffer, meta.shape, view.strides, view.offset),
            )


def _needed(work: Sequence[Loop | Call], needed: set[Buffer]) -> list[Loop | Call]:
    """Leaves out what was lowered only for its shape."""
    kept = []
    for item in reversed(work):
        if item.result in needed:
            kept.append(item)
            needed.update(item.reads)
    return kept[::-1]
