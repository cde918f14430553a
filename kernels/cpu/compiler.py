"""Compiles a routine's kernels into a launch table, which one native call walks."""

import contextlib
import functools
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import (
    Argsort,
    Attention,
    AttentionGrad,
    Call,
    DepthwiseConv,
    DepthwiseFilterGrad,
    FindTrue,
    Matmul,
    MaxPool,
    NarrowMatmul,
    Pack,
    PackNarrow,
    Scan,
    SearchSorted,
    WinogradConv,
    WinogradFilterGrad,
)
from oarlock.graph.places import HOST
from oarlock.graph.sizes import Size, SizeValues, product
from oarlock.graph.support.interrupts import (
    ALL_SIGNALS,
    allow_interrupts,
    is_interrupt_waiting,
    uninterrupted,
)
from oarlock.graph.support.reader_writer_lock import runs_native_code
from oarlock.kernels.backend import backend_of
from oarlock.kernels.compiler import (
    Binder,
    Check,
    FastPath,
    FusedKernel,
    LoopNest,
    MemoryPlan,
    PackedLayout,
    SegmentInput,
    refuse_too_large,
)
from oarlock.kernels.context import HostArray
from oarlock.kernels.control import Branch, Control, Repeat, all_kernels, bodies_of
from oarlock.kernels.cpu.codegen import loop_nest, nest_form
from oarlock.kernels.cpu.codegen.arguments import WORD, Argument, Pointer
from oarlock.kernels.cpu.codegen.jit import compile_together
from oarlock.kernels.cpu.codegen.nest_form import Form
from oarlock.kernels.cpu.codegen.target import Target, current_target
from oarlock.kernels.cpu.column_sums import ColumnSums, split_column_sums, totals_form, totals_launch
from oarlock.kernels.cpu.library.attention.backward import AttentionGradKernel
from oarlock.kernels.cpu.library.attention.forward import AttentionKernel
from oarlock.kernels.cpu.library.depthwise.binding import DepthwiseKernel
from oarlock.kernels.cpu.library.matmul.binding import MatmulKernel, PackKernel, packed_layout
from oarlock.kernels.cpu.library.narrow_matmul.binding import NarrowMatmulKernel
from oarlock.kernels.cpu.library.narrow_matmul.layout import NarrowLayout
from oarlock.kernels.cpu.library.narrow_matmul.packing import PackNarrowKernel
from oarlock.kernels.cpu.library.scans import ScanKernel
from oarlock.kernels.cpu.library.searching import FindTrueKernel, SearchKernel
from oarlock.kernels.cpu.library.sorting import SortKernel
from oarlock.kernels.cpu.library.winograd.binding import WinogradKernel
from oarlock.kernels.cpu.nest_launches import nest_launches
from oarlock.kernels.cpu.runtime import arenas
from oarlock.kernels.cpu.runtime.fast_path import BoundSegment, make_fast_path
from oarlock.kernels.cpu.runtime.jumps import Jumps
from oarlock.kernels.cpu.runtime.results import free_idle as free_idle_results, result_allocator
from oarlock.kernels.cpu.runtime.table import LEAST_CYCLES_TO_INTERRUPT, BoundTable, Table
from oarlock.kernels.cpu.runtime.tasks import LAUNCH_BYTES, NEXT_LAUNCH_SLOT, BuiltInKernel, Header, Launch
from oarlock.kernels.cpu.runtime.workers import UNDONE, runtime

# The kernel for each type of call that `CPUBackend` supports.
_BUILT_IN_KERNELS: dict[type[Call], Callable[[Any, Target], BuiltInKernel]] = {
    Matmul: MatmulKernel,
    Pack: PackKernel,
    NarrowMatmul: NarrowMatmulKernel,
    PackNarrow: PackNarrowKernel,
    WinogradConv: WinogradKernel,
    WinogradFilterGrad: WinogradKernel,
    MaxPool: DepthwiseKernel,
    DepthwiseConv: DepthwiseKernel,
    DepthwiseFilterGrad: DepthwiseKernel,
    Attention: AttentionKernel,
    AttentionGrad: AttentionGradKernel,
    Argsort: SortKernel,
    Scan: ScanKernel,
    SearchSorted: SearchKernel,
    FindTrue: FindTrueKernel,
}


class CPUCompiler:
    # A bind takes some microseconds, which only the smallest programs notice.
    executables_kept = 4

    def compile(
        self, kernels: Sequence[FusedKernel], inputs: Sequence[SegmentInput], memory: MemoryPlan
    ) -> Binder:
        return CompiledRoutine(kernels, memory).bind

    def packed_layout(self, call: Pack) -> PackedLayout:
        return (
            NarrowLayout.of(call) if isinstance(call, PackNarrow) else packed_layout(call, current_target())
        )


class CompiledRoutine:
    """A routine's machine code, and its launch table for all sizes."""

    def __init__(self, kernels: Sequence[FusedKernel], memory: MemoryPlan) -> None:
        self._target = target = current_target()
        self._column_sums: dict[FusedKernel, ColumnSums] = {}
        forms: dict[LoopNest, Form] = {}
        for kernel in all_kernels(kernels):
            if (nest := kernel.nest) is None:
                continue
            if kernel.call is not None and any(nest.reduced):
                nest, totals, _ = self._column_sums[kernel] = split_column_sums(nest)
                forms[totals] = totals_form(totals, target)
            forms[nest] = nest_form.form_of(nest, target, is_epilogue=kernel.call is not None)
        keys = {nest: loop_nest.structure(nest, form) for nest, form in forms.items()}
        writers = {
            keys[nest]: functools.partial(loop_nest.write_nest, nest, form) for nest, form in forms.items()
        }
        # The table holds addresses of machine code, which lasts as long as these objects.
        self._codes = compile_together(writers, target)
        self._built_in: list[BuiltInKernel] = []
        self.checks: list[Check] = []
        self._nests = {nest: (form, self._codes[keys[nest]].address()) for nest, form in forms.items()}
        self._jumps = Jumps(target)
        # The numbers of each kernel's launches. Those of a branch or a loop enclose those of its bodies.
        self.spans: dict[FusedKernel, range] = {}
        self.kernels = kernels
        launches = self._all_launches(kernels, 0)
        # A run can be interrupted only before the first kernel that writes state for good.
        stoppable = next(
            (self.spans[each].start for each in kernels if each.commits or each.undoes), len(launches)
        )
        self._table = Table(
            launches, stoppable, replace(memory, slots={**memory.slots, **self._jumps.slots}), target
        )
        self._dtypes = [dtype for _, dtype in memory.results]

    def _all_launches(self, kernels: Sequence[FusedKernel], first: int) -> list[tuple[Launch, Size]]:
        """`first` is the number that the first of them has in the table."""
        launches: list[tuple[Launch, Size]] = []
        for kernel in kernels:
            start = first + len(launches)
            if isinstance(kernel.call, Control):
                launches += self._control_launches(kernel.call, start)
            else:
                undoes = None if kernel.undoes is None else self.spans[kernel.undoes].start
                own = self._launches(kernel)
                launches += [(launch._replace(undoes=undoes), cycles) for launch, cycles in own]
            self.spans[kernel] = range(start, first + len(launches))
        return launches

    def _control_launches(self, call: Control, first: int) -> list[tuple[Launch, Size]]:
        """A jump comes first, and another follows each body."""
        bodies = []
        for body in call.bodies:
            bodies.append(self._all_launches(body.kernels, first + 1))
            first += 1 + len(bodies[-1])
        if isinstance(call, Repeat):  # However short its body is, it may run for ever.
            jumps, cycles = self._jumps.of_loop(call, len(bodies[0])), LEAST_CYCLES_TO_INTERRUPT
        else:
            assert isinstance(call, Branch)
            jumps, cycles = self._jumps.of_branch(call, list(map(len, bodies))), 0
        return [
            each for jump, body in zip(jumps, [[], *bodies], strict=True) for each in (*body, (jump, cycles))
        ]

    def _launches(self, kernel: FusedKernel) -> list[tuple[Launch, Size]]:
        """Each comes with its estimated cycles, as if its memory were in no cache."""
        call, sums, checks_before = kernel.call, self._column_sums.get(kernel), len(self.checks)
        nest = sums.epilogue if sums else kernel.nest
        epilogue: tuple[Argument, Argument] = (0, 0)
        cycles: Size = 0
        lanes = 1
        if nest is not None:
            form, address = self._nests[nest]
            self.checks += nest.checks
            cycles = product(nest.shape) * math.ceil(max(nest_form.cycles_per_element(nest), 2))
            if call is None:
                # A second launch only merges the partial results of a reduction, so it is always short.
                return list(
                    zip(
                        nest_launches(nest, form, address, checks_before, self._target),
                        (cycles, 0),
                        strict=False,
                    )
                )
            epilogue, lanes = (address, Pointer(loop_nest.arguments(nest, checks_before))), form.lanes
        assert call is not None
        self._built_in.append(built_in := _BUILT_IN_KERNELS[type(call)](call, self._target))
        launch, cycles = built_in.launch(epilogue, lanes), cycles + backend_of(HOST).cost(call)
        if sums is None:
            return [(launch, cycles), *([(launch.then, 0)] if launch.then else [])]
        totals = totals_launch(sums.totals, self._nests[sums.totals][1], checks_before, self._target)
        return [(launch._replace(partial_bytes=sums.partial_bytes), cycles), (totals, 0)]

    def bind(self, size: SizeValues, threads: int) -> "CPUExecutable":
        table = self._table.bind(size, threads)
        results = list(zip(table.result_shapes, self._dtypes, strict=True))
        refuse_too_large(table.arena_bytes, results)
        return CPUExecutable(self, table, results, threads)


class _Undone(Exception):
    """A run has put back the state that it wrote early, so that a signal's handler can be called."""


class CPUExecutable:
    """A bound launch table. Each buffer is at an offset from the arena or from an array of the run."""

    def __init__(
        self,
        routine: CompiledRoutine,
        table: BoundTable,
        results: Sequence[tuple[tuple[int, ...], DType]],
        threads: int,
    ) -> None:
        self._routine, self._words, self._arena_bytes = routine, table.words, table.arena_bytes
        self._table, header = table.words.buffer_info()[0], Header(*table.words[: len(Header._fields)])
        self._may_be_undone = header.first_write < header.stoppable_end
        self._allocators = [result_allocator(shape, dtype) for shape, dtype in results]
        self._arenas = arenas.pool_for(self._arena_bytes)
        self._runtime = runtime()
        self._workers = min(table.most_tasks, threads) - 1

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
        return self._run(inputs, self._launch)

    def _run(self, inputs: list[HostArray], attempt: Callable[[list[HostArray]], None]) -> list[HostArray]:
        results = self._allocate(inputs)
        try:
            if not self._may_be_undone:
                attempt(inputs)
                return results
            with uninterrupted(ALL_SIGNALS):
                while True:
                    with contextlib.suppress(_Undone):
                        attempt(inputs)
                        return results
                    allow_interrupts()  # If the handler returns, the run starts again.
        finally:
            self._arenas.append(inputs.pop())

    @runs_native_code
    def _launch(self, inputs: list[HostArray], table: int = 0) -> None:
        if outcome := self._runtime.run(table or self._table, inputs):
            raise _Undone if outcome == UNDONE else self._error(inputs[-1])

    def fast_path(
        self,
        inputs: Sequence[HostArray],
        feeds: Sequence[tuple[HostArray, int | None]],
        fetches: Sequence[int],
    ) -> FastPath | None:
        if self._may_be_undone:  # It needs signals held, and is too long to gain from a fast path.
            return None
        segment = BoundSegment(self._table, self._arenas, self._arena_bytes, self._allocators, self)
        return make_fast_path(segment, inputs, feeds, fetches)

    def run_observed(
        self, inputs: list[HostArray], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> list[HostArray]:
        return self._run(inputs, functools.partial(self._launch_observed, observe=observe))

    def _launch_observed(
        self, inputs: list[HostArray], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> None:
        whole = Header(*self._words[: len(Header._fields)])
        # Failures are undone here and not in native code.
        bases = array("q", [0]) * (whole.negative_slots + len(inputs))
        whole = whole._replace(
            undo_end=0,
            kept_bases=bases.buffer_info()[0] + whole.negative_slots * WORD,
        )
        spans, begun = self._routine.spans, set[FusedKernel]()

        @functools.cache
        def header_of(launches: range) -> "array[int]":
            first, end = (whole.first + each * LAUNCH_BYTES for each in (launches.start, launches.stop))
            return array("q", whole._replace(first=first, end=end))

        def run(launches: range) -> int:
            """Returns the number of the launch that comes next."""
            self._launch(inputs, header_of(launches).buffer_info()[0])
            return (bases[whole.negative_slots + NEXT_LAUNCH_SLOT] - int(whole.first)) // LAUNCH_BYTES

        def run_kernel(kernel: FusedKernel) -> None:
            span = spans[kernel]
            if (first := whole.first + span.start * LAUNCH_BYTES) <= whole.first_write:
                allow_interrupts()
            elif first < whole.stoppable_end and is_interrupt_waiting():
                raise _Undone
            begun.add(kernel)
            inner = {spans[each].start: each for body in bodies_of(kernel) for each in body.kernels}
            header_of(span)  # It takes longer to make than a small kernel takes to run.
            with observe(kernel):
                number = span.start
                while number < span.stop:
                    if number in inner:
                        run_kernel(inner[number])  # noqa: F821
                        number = spans[inner[number]].stop
                    else:
                        number = run(range(number, number + 1) if inner else span)

        try:
            for kernel in self._routine.kernels:
                if kernel.undoes is None:
                    run_kernel(kernel)
        except BaseException:
            for kernel in self._routine.kernels:
                if kernel.undoes in begun:
                    run(spans[kernel])
            raise
        finally:
            # It refers to itself, and that cycle would keep the results from being reused by the next run.
            del run_kernel

    def _error(self, arena: HostArray) -> Exception:
        number, index, limit = arena[:24].view(np.int64).tolist()
        return self._routine.checks[int(number) - 1].error(index, limit)
