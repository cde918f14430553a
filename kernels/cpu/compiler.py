"""Compiles a segment's kernels, and binds them into a launch table that one native call walks."""

import functools
import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oarlock.kernels.compiler import (
    ARENA,
    Binding,
    Check,
    Executable,
    FusedKernel,
    LibraryCall,
    Location,
    LoopNest,
    SegmentInput,
)
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu import loop_nest
from oarlock.kernels.cpu.depthwise import Depthwise
from oarlock.kernels.cpu.jit import MachineCode, compile_once
from oarlock.kernels.cpu.loop_nest import Part
from oarlock.kernels.cpu.memory import lease_arena, result_allocator, return_arena
from oarlock.kernels.cpu.products.binding import Packing, Product
from oarlock.kernels.cpu.runtime import ARENA_HEADER, runtime, thread_count
from oarlock.kernels.cpu.shortcut import Shortcut, make_shortcut
from oarlock.kernels.cpu.target import Target, current_target
from oarlock.kernels.cpu.tasks import LibraryKernel, cut, task_count

_LIBRARY: dict[str, Callable[[LibraryCall, Target], LibraryKernel]] = {
    "matmul": Product,
    "pack": Packing,
    "depthwise": Depthwise,
}
_CACHE_LINE = 64

# The tasks that run side by side, as `runtime` describes them.
Launch: TypeAlias = list[tuple[int, ...]]


class _Compiled(NamedTuple):
    kernel: FusedKernel
    call: LibraryKernel | None
    nest: MachineCode | None = None
    form: loop_nest.Form | None = None
    cycles_per_element: float = 0


class CPUCompiler:
    def compile(
        self, kernels: Sequence[FusedKernel], inputs: Sequence[SegmentInput]
    ) -> Callable[[Binding], Executable]:
        target = current_target()
        return functools.partial(CPUExecutable, [_compile(kernel, target) for kernel in kernels])


def _compile(kernel: FusedKernel, target: Target) -> _Compiled:
    call = _LIBRARY[kernel.call.name](kernel.call, target) if kernel.call else None
    if (nest := kernel.nest) is None:
        return _Compiled(kernel, call)
    form = loop_nest.form_of(nest, target)
    code = compile_once(loop_nest.structure(nest, form), target, lambda: loop_nest.write_nest(nest, form))
    return _Compiled(kernel, call, code, form, loop_nest.cycles_per_element(nest))


class CPUExecutable:
    """Everything in the table is an offset from the arena or from an array that the run passes in."""

    def __init__(self, compiled: list[_Compiled], binding: Binding) -> None:
        self._compiled = compiled
        locations = {
            buffer: Location(ARENA, at.offset + ARENA_HEADER) if at.slot == ARENA else at
            for buffer, at in binding.locations.items()
        }
        self._binding = replace(binding, locations=locations)
        self._scratch = self._arena_bytes = ARENA_HEADER + binding.arena_bytes
        self._checks: list[Check] = []
        # The table holds these arrays' addresses.
        self._argument_lists: list[array[int]] = []
        self._launches = [self._bind(each) for each in compiled]
        self._table = self._keep(_table([launch for launches in self._launches for launch in launches]))
        self._allocators = [result_allocator(shape, dtype) for shape, dtype in binding.results]
        self._native = runtime().run
        runtime().start_workers(
            max((len(each) for launches in self._launches for each in launches), default=1) - 1
        )

    def _keep(self, words: list[int]) -> int:
        self._argument_lists.append(array("q", words))
        return self._argument_lists[-1].buffer_info()[0]

    def _reserve(self, size: int) -> Location:
        """Memory that the tasks of one kernel share."""
        self._arena_bytes = max(self._arena_bytes, self._scratch + size)
        return Location(ARENA, self._scratch)

    def _bind(self, compiled: _Compiled) -> list[Launch]:
        nest, binding = compiled.kernel.nest, self._binding
        checks_before = len(self._checks)
        self._checks += nest.checks if nest else []

        def nest_task(part: Part) -> tuple[int, int]:
            assert nest is not None and compiled.nest is not None
            return compiled.nest.address(), self._keep(
                loop_nest.arguments(nest, binding, checks_before, part)
            )

        if compiled.call is not None:
            epilogue, lanes = (nest_task(Part()), compiled.form.lanes) if compiled.form else ((0, 0), 1)
            tasks = compiled.call.tasks(binding, thread_count(), epilogue, lanes)
            kept = {id(task.arguments): task.arguments for task in tasks}
            addresses = {key: self._keep(words) for key, words in kept.items()}
            return [[(task.kernel, addresses[id(task.arguments)], *task.bounds) for task in tasks]]
        assert nest is not None and compiled.form is not None
        return self._bind_nest(nest, compiled.form, compiled.cycles_per_element, nest_task)

    def _bind_nest(
        self,
        nest: LoopNest,
        form: loop_nest.Form,
        cycles_per_element: float,
        task: Callable[[Part], tuple[int, int]],
    ) -> list[Launch]:
        shape, results = self._binding.size.of(nest.shape), self._binding.size(nest.extent(reduced=False))
        if not results:
            return []
        columns = 1 if nest.reduced[-1] else shape[-1]
        rows = results // columns
        finest = task_count(math.prod(shape) * cycles_per_element, thread_count())
        tasks = min(finest, thread_count())
        if form.can_split and tasks > 1 and shape[first := nest.reduced.index(True)] >= finest:
            spans = [
                range(*span)
                for span in cut(shape[first], finest, form.lanes if first == len(shape) - 1 else 1)
            ]
            scratch = self._reserve(len(spans) * loop_nest.part_bytes(nest))
            parts = [Part(span, number, 0, scratch) for number, span in enumerate(spans)]
            launches = (parts, [Part(range(0), -1, len(spans), scratch)])
            return [[(*task(part), 0, rows, 0, columns) for part in launch] for launch in launches]
        # Tasks that share a row cut it on whole vectors and whole cache lines.
        written = (nest.accesses[store.access].buffer for store in nest.stores)
        multiple = max(form.lanes, *(_CACHE_LINE // each.dtype.itemsize for each in written if each))
        if any(store.offset is not None for store in nest.stores):
            # Rows of a scatter may add to the same elements.
            shares_lines = loop_nest.columns_collide(nest) or columns % multiple
            row_parts, column_parts = 1, 1 if shares_lines else tasks
        else:
            tasks = finest
            row_parts = (
                tasks
                if rows >= 8 * tasks or nest.reduced[-1] or columns < tasks * multiple
                else math.gcd(rows, tasks)
            )
            column_parts = tasks // row_parts
        whole = task(Part())
        column_ranges = cut(columns, column_parts, multiple)
        return [[(*whole, *some_rows, *some) for some_rows in cut(rows, row_parts) for some in column_ranges]]

    def run(self, inputs: list[HostArray]) -> list[HostArray]:
        results = [allocate() for allocate in self._allocators]
        arena = lease_arena(self._arena_bytes)
        inputs += results
        inputs.append(arena)
        try:
            if self._native(self._table, inputs):
                raise self._error(arena)
        finally:
            return_arena(arena)
        return results

    def shortcut(
        self, inputs: Sequence[HostArray | None], feeds: Sequence[tuple[HostArray, int]]
    ) -> Shortcut:
        """See `make_shortcut`."""
        return make_shortcut(self._table, self._arena_bytes, inputs, feeds, self._allocators, self)

    def run_observed(
        self, inputs: list[HostArray], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> list[HostArray]:
        results = [allocate() for allocate in self._allocators]
        arena = lease_arena(self._arena_bytes)
        inputs += [*results, arena]
        try:
            for compiled, launches in zip(self._compiled, self._launches, strict=True):
                table = array("q", _table(launches))
                with observe(compiled.kernel):
                    if self._native(table.buffer_info()[0], inputs):
                        raise self._error(arena)
        finally:
            return_arena(arena)
        return results

    def _error(self, arena: HostArray) -> Exception:
        number, index, limit = arena[:24].view(np.int64).tolist()
        return self._checks[int(number) - 1].error(index, limit)


def _table(launches: list[Launch]) -> list[int]:
    words = (word for launch in launches if launch for word in (len(launch), *itertools.chain(*launch)))
    return [runtime().mailboxes, *words, 0]
