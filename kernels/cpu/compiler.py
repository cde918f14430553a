"""Compiles a segment's kernels, and binds them into a launch table that one native call walks."""

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph.ir.calls import Attention, Call, DepthwiseConv, Matmul, Pack
from oarlock.graph.places import HOST
from oarlock.graph.sizes import SizeValues
from oarlock.graph.support.interrupts import allow_interrupts
from oarlock.kernels.backend import backend_of
from oarlock.kernels.compiler import (
    ARENA,
    Binding,
    Check,
    Executable,
    FastPath,
    FusedKernel,
    Location,
    LoopNest,
    SegmentInput,
)
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu.codegen import loop_nest
from oarlock.kernels.cpu.codegen.jit import Code, compile_together
from oarlock.kernels.cpu.codegen.loop_nest import Part
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target, current_target
from oarlock.kernels.cpu.library.attention import AttentionKernel
from oarlock.kernels.cpu.library.depthwise import DepthwiseKernel
from oarlock.kernels.cpu.library.matmul.binding import MatmulKernel, PackKernel
from oarlock.kernels.cpu.runtime import arenas
from oarlock.kernels.cpu.runtime.fast_path import BoundSegment, make_fast_path
from oarlock.kernels.cpu.runtime.results import free_idle as free_idle_results, result_allocator
from oarlock.kernels.cpu.runtime.tasks import (
    MOST_CYCLES_FOR_A_TASK,
    MOST_TASKS,
    BuiltInKernel,
    Launch,
    cut,
    in_short_rounds,
    task_count,
)
from oarlock.kernels.cpu.runtime.workers import ARENA_HEADER, ERROR_BYTES, Header, runtime

# The kernel for each type of call that `CPUBackend` supports.
_BUILT_IN_KERNELS: dict[type[Call], Callable[[Any, Target], BuiltInKernel]] = {
    Matmul: MatmulKernel,
    Pack: PackKernel,
    DepthwiseConv: DepthwiseKernel,
    Attention: AttentionKernel,
}
# A run that is estimated to be shorter does not check for signals. It ends soon enough even if the estimate
# is 500 times too low.
_LEAST_CYCLES_TO_INTERRUPT = 1_000_000


class _Compiled(NamedTuple):
    kernel: FusedKernel
    call: BuiltInKernel | None
    nest: Code | None = None
    form: loop_nest.Form | None = None
    cycles_per_element: float = 0


class CPUCompiler:
    def compile(
        self, kernels: Sequence[FusedKernel], inputs: Sequence[SegmentInput]
    ) -> Callable[[Binding], Executable]:
        target = current_target()
        nests = {kernel: kernel.nest for kernel in kernels if kernel.nest is not None}
        forms = {kernel: loop_nest.form_of(nest, target) for kernel, nest in nests.items()}
        keys = {kernel: loop_nest.structure(nest, forms[kernel]) for kernel, nest in nests.items()}
        writers = {
            keys[kernel]: functools.partial(loop_nest.write_nest, nest, forms[kernel])
            for kernel, nest in nests.items()
        }
        codes, compiled = compile_together(writers, target), []
        for kernel in kernels:
            call = _BUILT_IN_KERNELS[type(kernel.call)](kernel.call, target) if kernel.call else None
            each = _Compiled(kernel, call)
            if kernel.nest is not None:
                cycles = loop_nest.cycles_per_element(kernel.nest)
                each = each._replace(nest=codes[keys[kernel]], form=forms[kernel], cycles_per_element=cycles)
            compiled.append(each)
        return functools.partial(CPUExecutable, compiled)


def _cycles(compiled: _Compiled, size: SizeValues) -> float:
    """The kernel's estimated cycles. It errs on the high side, as if its memory were in no cache."""
    call, nest, cycles = compiled.kernel.call, compiled.kernel.nest, 0.0
    if nest is not None:
        cycles += math.prod(size.of(nest.shape)) * max(compiled.cycles_per_element, 2)
    if call is not None:
        cycles += backend_of(HOST).cost(call, size)
    return cycles


class CPUExecutable:
    """A launch table. It locates each buffer by an offset from the arena or from an array of the run."""

    _own_scratch = ERROR_BYTES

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
        cycles = [_cycles(each, binding.size) for each in compiled]
        self._launches = [self._bind(each, cost) for each, cost in zip(compiled, cycles, strict=True)]
        self._is_long = sum(cycles) >= _LEAST_CYCLES_TO_INTERRUPT
        # A run can be interrupted only before the first kernel that writes state.
        self._stoppable = next((n for n, each in enumerate(compiled) if each.kernel.commits), len(compiled))
        self._table = self._keep(self._words(0, len(compiled)))
        self._allocators = [result_allocator(shape, dtype) for shape, dtype in binding.results]
        self._arenas = arenas.pool_for(self._arena_bytes)
        self._runtime = runtime()
        widest = max((len(launch) for launches in self._launches for launch in launches), default=1)
        self._workers = min(widest, binding.threads) - 1

    def _words(self, first: int, end: int) -> list[int]:
        """The table for some of the kernels."""
        kernels = [
            [word for launch in launches for word in (len(launch), *itertools.chain(*launch))]
            for launches in self._launches[first:end]
        ]
        stoppable = sum(map(len, kernels[: max(self._stoppable - first, 0)])) if self._is_long else 0
        header = Header(runtime().mailboxes, self._binding.threads, self._own_scratch, stoppable)
        return [*header, *itertools.chain(*kernels), 0]

    def _keep(self, words: list[int]) -> int:
        self._argument_lists.append(array("q", words))
        return self._argument_lists[-1].buffer_info()[0]

    def _reserve(self, size: int) -> Location:
        """Reserves scratch memory in the arena, which the tasks of one kernel share."""
        self._arena_bytes = max(self._arena_bytes, self._scratch + size)
        return Location(ARENA, self._scratch)

    def _bind(self, compiled: _Compiled, cycles: float) -> list[Launch]:
        launches, call = [each for each in self._split(compiled, cycles) if each], compiled.kernel.call
        if not launches:
            return []
        # A second launch only merges the partial results of a split reduction, so it is always short.
        return [
            *in_short_rounds(launches[0], cycles, isinstance(call, Matmul)),
            *launches[1:],
        ]

    def _split(self, compiled: _Compiled, cycles: float) -> list[Launch]:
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
            tasks = compiled.call.tasks(binding, binding.threads, epilogue, lanes)
            kept = {id(task.arguments): task.arguments for task in tasks}
            addresses = {key: self._keep(words) for key, words in kept.items()}
            return [[(task.kernel, addresses[id(task.arguments)], *task.bounds) for task in tasks]]
        assert nest is not None and compiled.form is not None
        return self._bind_nest(nest, compiled.form, compiled.cycles_per_element, cycles, nest_task)

    def _bind_nest(
        self,
        nest: LoopNest,
        form: loop_nest.Form,
        cycles_per_element: float,
        most_cycles: float,
        task: Callable[[Part], tuple[int, int]],
    ) -> list[Launch]:
        shape, results = self._binding.size.of(nest.shape), self._binding.size(nest.extent(reduced=False))
        if not results:
            return []
        columns = 1 if nest.reduced[-1] else shape[-1]
        rows = results // columns
        finest = task_count(math.prod(shape) * cycles_per_element, self._binding.threads)
        tasks = min(finest, self._binding.threads)
        # A long reduction with few results has no rows to cut into short tasks, so it gets more parts.
        count = max(finest, min(int(most_cycles / MOST_CYCLES_FOR_A_TASK), MOST_TASKS // 16))
        if form.can_split and count > 1 and shape[first := nest.reduced.index(True)] >= finest:
            multiple = form.lanes if first == len(shape) - 1 else 1
            spans = [range(*span) for span in cut(shape[first], count, multiple)]
            scratch = self._reserve(len(spans) * loop_nest.part_bytes(nest))
            parts = [Part(span, number, 0, scratch) for number, span in enumerate(spans)]
            launches = (parts, [Part(range(0), -1, len(spans), scratch)])
            return [[(*task(part), 0, rows, 0, columns) for part in launch] for launch in launches]
        # Tasks that share a row cut it on whole vectors and whole cache lines.
        written = (nest.accesses[store.access].buffer for store in nest.stores)
        multiple = max(form.lanes, *(CACHE_LINE // each.dtype.itemsize for each in written if each))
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

    def _allocate(self, inputs: list[HostArray]) -> list[HostArray]:
        """Returns the results, and appends them and an arena to `inputs`."""
        if self._workers > self._runtime.workers:
            self._runtime.start_workers(self._workers)
        try:
            memory = self._results_and_arena()
        except MemoryError:
            # The second try is outside this clause, whose exception holds what the first had got.
            memory = []
        if not memory:
            arenas.free_idle()
            free_idle_results()
            memory = self._results_and_arena()
        inputs += memory
        return memory[:-1]

    def _results_and_arena(self) -> list[HostArray]:
        return [*map(operator.call, self._allocators), arenas.lease(self._arenas, self._arena_bytes)]

    def run(self, inputs: list[HostArray]) -> list[HostArray]:
        results = self._allocate(inputs)
        try:
            if self._runtime.run(self._table, inputs):
                raise self._error(inputs[-1])
        finally:
            self._arenas.append(inputs.pop())
        return results

    def fast_path(
        self,
        inputs: Sequence[HostArray],
        feeds: Sequence[tuple[HostArray, int | None]],
        fetches: Sequence[int],
    ) -> FastPath:
        segment = BoundSegment(self._table, self._arenas, self._arena_bytes, self._allocators, self)
        return make_fast_path(segment, inputs, feeds, fetches)

    def run_observed(
        self, inputs: list[HostArray], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> list[HostArray]:
        results = self._allocate(inputs)
        try:
            for number, compiled in enumerate(self._compiled):
                if number <= self._stoppable:
                    allow_interrupts()
                table = array("q", self._words(number, number + 1))
                with observe(compiled.kernel):
                    if self._runtime.run(table.buffer_info()[0], inputs):
                        raise self._error(inputs[-1])
        finally:
            self._arenas.append(inputs.pop())
        return results

    def _error(self, arena: HostArray) -> Exception:
        number, index, limit = arena[:24].view(np.int64).tolist()
        return self._checks[int(number) - 1].error(index, limit)
