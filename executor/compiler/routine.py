"""Fused kernels in running order, with the memory that they use."""

from collections.abc import Mapping, Sequence

from oarlock.executor.compiler import storage
from oarlock.executor.compiler.fusion import Group, Space, fuse
from oarlock.executor.compiler.in_place import InPlace, write_in_place
from oarlock.executor.compiler.loops import Loop, LoopCollector, NodeCall
from oarlock.executor.compiler.nests import build_kernel
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Shape, SizeValues
from oarlock.kernels.arena import bytes_of
from oarlock.kernels.backend import Backend
from oarlock.kernels.compiler import FusedKernel, MemoryPlan


class Routine:
    """The kernels that one native call runs. `passed` lists those of the `inputs` that they read or write.

    `results` are returned as new arrays of the given shapes, and `updates` map new state to the old. A
    routine that `owns_updates` may leave those half written when it fails, as a loop may its carried values.

    For reports, `window_writes` says which writes are in place, `written_back` why an old state is copied
    over at the end, and `makers` which node computes each buffer.
    """

    def __init__(
        self,
        work: Sequence[Loop | NodeCall],
        inputs: Sequence[Buffer],
        results: Mapping[Buffer, Shape],
        updates: Mapping[Buffer, Buffer],
        backend: Backend,
        owns_updates: bool = False,
    ) -> None:
        self.results = results
        deferred = _deferred_writes(work, updates)
        plan = write_in_place(work, deferred, results, updates, owns_updates, backend)
        self.window_writes = plan.writes
        self.written_back: dict[Buffer, str] = {}
        self.makers = {buffer: item.node for item in plan.work for buffer in item.results}
        self.kernels, self._aliases = self._finish(plan, updates, backend, owns_updates)
        touched = {
            self._aliases.get(each, each)
            for kernel in self.kernels
            for each in (*kernel.reads, *kernel.writes)
        }
        self.passed = [buffer for buffer in inputs if buffer in touched]
        slots = {buffer: slot for slot, buffer in enumerate([*self.passed, *results])}
        lifetimes = storage.lifetimes(self.kernels, self._aliases, slots)
        shapes = [(shape, buffer.dtype) for buffer, shape in results.items()]
        self.memory = MemoryPlan(slots, storage.with_bodies(self.kernels, self._aliases), lifetimes, shapes)

    def _finish(
        self, plan: InPlace, updates: Mapping[Buffer, Buffer], backend: Backend, owns_updates: bool
    ) -> tuple[list[FusedKernel], dict[Buffer, Buffer]]:
        groups = fuse(plan.work, plan.deferred, plan.elided, backend)
        stored = {*self.results, *updates, *plan.owners}
        stored.update(buffer for undo in plan.undos.values() for buffer in undo.reads)
        stored.update(item.result for item in plan.work if item.node.is_guard)
        for group in groups:
            own = {loop.result for loop in group.loops}
            for item in group.members:
                stored.update(buffer for buffer in item.reads if buffer not in own)
        kernels = [build_kernel(group, stored) for group in groups]
        deferred = {kernel for kernel, group in zip(kernels, groups, strict=True) if group.is_deferred}
        if owns_updates:  # Nothing need wait for the checks.
            deferred = set(filter(storage.is_elementwise, kernels))
        undos = []
        for kernel, group in zip(kernels, groups, strict=True):
            if plan.saves.issuperset(group.members):
                kernel.ops = ["save window"]
            if undo := group.loops and plan.undos.get(group.loops[-1]):
                undos.append(_lone_kernel(undo, "undo"))
                undos[-1].undoes = kernel
        whole = {new: old for new, old in updates.items() if new not in plan.owners}
        obstacles = storage.update_in_place(kernels, whole, deferred, plan.owners)
        aliases = {new: old for new, old in whole.items() if obstacles[new] is None}
        kernels = [kernel for kernel in kernels if not storage.copies_onto_itself(kernel, aliases)]
        aliases |= {buffer: aliases.get(owner, owner) for buffer, owner in plan.owners.items()}
        state, undone = set(updates.values()), {each.undoes for each in undos}
        for kernel in kernels:
            kernel.commits = kernel not in undone and any(
                aliases.get(each) in state for each in kernel.writes
            )
        # An update that cannot be made in place is computed in the arena, and copied over the old state at
        # the end, when nothing reads that any more.
        for new, old in updates.items():
            if why := obstacles.get(new):
                self.written_back[old] = why
                staging = LoopCollector(backend)
                staging.node = self.makers[new]
                staging.assemble(old, [(new.whole(), Strided(old, new.shape, new.whole().strides))])
                (copy,) = staging.work
                assert isinstance(copy, Loop)
                kernels.append(_lone_kernel(copy, "write-back"))
                kernels[-1].commits = True
        kernels += reversed(undos)
        for made, output in storage.reuse_for_epilogues(kernels, {*self.results, *aliases}).items():
            aliases[made] = aliases.get(output, output)
        if backend.reuses_dead_operands:
            storage.reuse_dead_operands(kernels, aliases, {*self.results, *updates, *updates.values()})
        return kernels, aliases

    def out_of_memory(self, size: SizeValues, error: Exception) -> Exception:
        """The error to raise for a failed allocation. It names the op with the largest result."""
        buffers = [*self.results, *(buffer for born, _ in self.memory.lifetimes for buffer in born)]
        largest = max(buffers, key=lambda buffer: size(bytes_of(buffer)))
        result = TensorMeta(size.of(largest.shape), largest.dtype)
        message = f"out of memory: its result, {result}, takes {size(bytes_of(largest)):,} bytes ({error})"
        return self.makers[largest].explain(MemoryError(message))


def _lone_kernel(loop: Loop, name: str) -> FusedKernel:
    kernel = build_kernel(Group(Space(loop.shape), [loop]), [loop.result])
    kernel.ops = [name]
    return kernel


def _deferred_writes(work: Sequence[Loop | NodeCall], updates: Mapping[Buffer, Buffer]) -> set[Loop]:
    """The loops that lead only to state updates and cannot fail. They are deferred until after the rest."""
    deferred: set[Loop] = set()
    for_updates = set(updates)
    early: set[Buffer] = set()
    for item in reversed(work):
        can_wait = item.result in for_updates and item.result not in early
        if can_wait and isinstance(item, Loop) and not item.reduced and not item.has_check:
            deferred.add(item)
            for_updates.update(item.reads)
        else:
            early.update([*item.results, *item.reads])
    return deferred
