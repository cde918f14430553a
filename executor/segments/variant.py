"""A segment's kernels under one set of assumptions about its sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.segments import storage
from oarlock.executor.segments.fusion import Group, Space, fuse
from oarlock.executor.segments.loops import Call, Loop, LoopCollector
from oarlock.executor.segments.nests import build_kernel
from oarlock.graph.definition import as_list
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.creation import lower_contents
from oarlock.graph.sizes import Guard, SizeValues, recording_guards
from oarlock.graph.strided import Buffer, Strided, new_view
from oarlock.kernels.backends import BACKENDS
from oarlock.kernels.compiler import ARENA, Binding, FusedKernel, Location

if TYPE_CHECKING:
    from oarlock.executor.segments.segment import Segment


class Variant:
    """Lowers, fuses and orders the segment's nodes. The result is valid while the `guards` hold."""

    def __init__(self, segment: "Segment", inputs: Mapping[Value, TensorMeta]) -> None:
        self.input_metas = inputs
        self.metas = dict(inputs)
        backend = BACKENDS[segment.place.backend]
        loops = LoopCollector(backend.libraries)
        views = {value: new_view(meta) for value, meta in inputs.items()}
        with recording_guards() as guards:
            for node in segment.nodes:
                self._lower(node, loops, views)
        self.guards: list[Guard] = list(guards)

        producers = {value: node for node in segment.nodes for value in node.outputs}
        unclaimed = {item.result for item in loops.work}

        def own_buffer(value: Value) -> Buffer:
            loops.node, view = producers[value], views[value].take_axes(value.meta.memory_order)
            buffer = view.buffer if view.buffer in unclaimed and view.is_whole else loops.copy(view).buffer
            unclaimed.discard(buffer)
            return buffer

        updates = {own_buffer(new): views[old].buffer for old, new in segment.updates.values()}
        self._results = {own_buffer(value): self.metas[value] for value in segment.outputs}
        work = _needed(loops.work, {*self._results, *updates})
        self._makers = {item.result: item.node for item in work}
        groups = fuse(work, _late(work, updates), backend.has_epilogues)
        self.kernels, self._aliases = self._finish(groups, updates)

        touched = {
            self._aliases.get(each, each)
            for kernel in self.kernels
            for each in (*kernel.reads, *kernel.writes)
        }
        self.passed = [value for value in inputs if views[value].buffer in touched]
        external = [*(views[value].buffer for value in self.passed), *self._results]
        self._slots = {buffer: Location(slot, 0) for slot, buffer in enumerate(external)}
        self.lifetimes = storage.lifetimes(self.kernels, self._aliases, self._slots)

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

    def _finish(
        self, groups: list[Group], updates: dict[Buffer, Buffer]
    ) -> tuple[list[FusedKernel], dict[Buffer, Buffer]]:
        stored = {*self._results, *updates}
        for group in groups:
            own = {loop.result for loop in group.loops}
            for item in group.members:
                stored.update(buffer for buffer in item.reads if buffer not in own)
        kernels = [build_kernel(group, stored) for group in groups]
        late = {kernel for kernel, group in zip(kernels, groups, strict=True) if group.is_late}
        aliases = storage.update_in_place(kernels, updates, late)
        kernels = [kernel for kernel in kernels if not storage.copies_onto_itself(kernel, aliases)]
        for kernel in kernels:
            kernel.commits = any(buffer in aliases for buffer in kernel.writes)
        # The rest were staged in the arena, and are copied over the old state once nothing reads that.
        for new, old in updates.items():
            if new not in aliases:
                staging = LoopCollector()
                staging.node = self._makers[new]
                staging.assemble(old, [(new.whole(), Strided(old, new.shape, new.whole().strides))])
                (copy,) = staging.work
                assert isinstance(copy, Loop)
                kernels.append(build_kernel(Group(Space(copy.shape), [copy]), [old]))
                kernels[-1].ops, kernels[-1].commits = ["write-back"], True
        return kernels, aliases | storage.reuse_for_epilogues(kernels, self._results)

    def bind(self, size: SizeValues) -> Binding:
        offsets, arena_bytes = storage.lay_out(self.lifetimes, lambda buffer: _bytes(buffer, size))
        locations = self._slots | {buffer: Location(ARENA, offset) for buffer, offset in offsets.items()}
        locations |= {
            buffer: locations[owner] for buffer, owner in self._aliases.items() if owner in locations
        }
        return Binding(
            size,
            locations,
            arena_bytes,
            [(size.of(meta.memory_shape), meta.dtype) for meta in self._results.values()],
        )

    def out_of_memory(self, size: SizeValues, error: Exception) -> Exception:
        """Blames the op with the largest result."""
        buffers = [*self._results, *(buffer for born, _ in self.lifetimes for buffer in born)]
        largest = max(buffers, key=lambda buffer: _bytes(buffer, size))
        result = TensorMeta(size.of(largest.shape), largest.dtype)
        message = f"out of memory: its result, {result}, takes {_bytes(largest, size):,} bytes ({error})"
        return self._makers[largest].explain(MemoryError(message))


def _bytes(buffer: Buffer, size: SizeValues) -> int:
    return math.prod(size.of(buffer.shape)) * buffer.dtype.itemsize


def _needed(work: Sequence[Loop | Call], needed: set[Buffer]) -> list[Loop | Call]:
    """Leaves out what was lowered only for its shape."""
    kept = []
    for item in reversed(work):
        if item.result in needed:
            kept.append(item)
            needed.update(item.reads)
    return kept[::-1]


def _late(work: Sequence[Loop | Call], updates: Mapping[Buffer, Buffer]) -> set[Loop]:
    """The loops that lead only to state updates and cannot fail. They run after everything else."""
    late: set[Loop] = set()
    for_updates = set(updates)
    early: set[Buffer] = set()
    for item in reversed(work):
        can_wait = item.result in for_updates and item.result not in early
        if can_wait and isinstance(item, Loop) and not item.reduced and not item.has_check:
            late.add(item)
            for_updates.update(item.reads)
        else:
            early.update([item.result, *item.reads])
    return late
