"""Compiles a routine's kernels into a launch table, which one native call walks."""

import functools
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import (
    Argsort,
    Attention,
    Call,
    DepthwiseConv,
    FindTrue,
    Matmul,
    Pack,
    Scan,
    SearchSorted,
)
from oarlock.graph.places import HOST
from oarlock.graph.sizes import Size, SizeValues, product
from oarlock.graph.support.interrupts import allow_interrupts
from oarlock.kernels.backend import backend_of
from oarlock.kernels.compiler import (
    Binder,
    Check,
    FastPath,
    FusedKernel,
    MemoryPlan,
    PackedLayout,
    SegmentInput,
    refuse_too_large,
)
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu.codegen import loop_nest
from oarlock.kernels.cpu.codegen.arguments import Argument, Pointer
from oarlock.kernels.cpu.codegen.jit import compile_together
from oarlock.kernels.cpu.codegen.loop_nest import Form
from oarlock.kernels.cpu.codegen.target import Target, current_target
from oarlock.kernels.cpu.library.attention import AttentionKernel
from oarlock.kernels.cpu.library.depthwise import DepthwiseKernel
from oarlock.kernels.cpu.library.matmul.binding import MatmulKernel, PackKernel, packed_layout
from oarlock.kernels.cpu.library.scans import ScanKernel
from oarlock.kernels.cpu.library.searching import FindTrueKernel, SearchKernel
from oarlock.kernels.cpu.library.sorting import SortKernel
from oarlock.kernels.cpu.nest_launches import nest_launches
from oarlock.kernels.cpu.runtime import arenas
from oarlock.kernels.cpu.runtime.fast_path import BoundSegment, make_fast_path
from oarlock.kernels.cpu.runtime.results import free_idle as free_idle_results, result_allocator
from oarlock.kernels.cpu.runtime.table import BoundTable, Table
from oarlock.kernels.cpu.runtime.tasks import LAUNCH_BYTES, BuiltInKernel, Header, Launch
from oarlock.kernels.cpu.runtime.workers import UNDONE, runtime

# The kernel for each type of call that `CPUBackend` supports.
_BUILT_IN_KERNELS: dict[type[Call], Callable[[Any, Target], BuiltInKernel]] = {
    Matmul: MatmulKernel,
    Pack: PackKernel,
    DepthwiseConv: DepthwiseKernel,
    Attention: AttentionKernel,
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
        return packed_layout(call, current_target())


class CompiledRoutine:
    """A routine's machine code, and its launch table for all sizes."""

    def __init__(self, kernels: Sequence[FusedKernel], memory: MemoryPlan) -> None:
        self._target = target = current_target()
        nests = {kernel: kernel.nest for kernel in kernels if kernel.nest is not None}
        forms = {kernel: loop_nest.form_of(nest, target) for kernel, nest in nests.items()}
        keys = {kernel: loop_nest.structure(nest, forms[kernel]) for kernel, nest in nests.items()}
        writers = {
            keys[kernel]: functools.partial(loop_nest.write_nest, nest, forms[kernel])
            for kernel, nest in nests.items()
        }
        # The table holds addresses of machine code, which lasts as long as these objects.
        self._codes = compile_together(writers, target)
        self._built_in: list[BuiltInKernel] = []
        self.checks: list[Check] = []
        # Each kernel, with the numbers of its launches.
        self.kernels: list[tuple[FusedKernel, range]] = []
        launches: list[tuple[Launch, Size]] = []
        starts: dict[FusedKernel, int] = {}
        for kernel in kernels:
            nest = (forms[kernel], self._codes[keys[kernel]].address()) if kernel.nest else None
            own = self._launches(kernel, nest)
            starts[kernel] = len(launches)
            self.kernels.append((kernel, range(len(launches), len(launches) + len(own))))
            undoes = None if kernel.undoes is None else starts[kernel.undoes]
            launches += [(launch._replace(undoes=undoes), cycles) for launch, cycles in own]
        # A run can be interrupted only before the first kernel that writes state for good.
        stoppable = next((starts[each] for each in kernels if each.commits or each.undoes), len(launches))
        self._table = Table(launches, stoppable, memory, target)
        self._dtypes = [dtype for _, dtype in memory.results]

    def _launches(self, kernel: FusedKernel, compiled: tuple[Form, int] | None) -> list[tuple[Launch, Size]]:
        """Each comes with its estimated cycles, as if its memory were in no cache."""
        nest, call, checks_before = kernel.nest, kernel.call, len(self.checks)
        epilogue: tuple[Argument, Argument] = (0, 0)
        cycles: Size = 0
        lanes = 1
        if nest is not None and compiled is not None:
            form, address = compiled
            self.checks += nest.checks
            cycles = product(nest.shape) * math.ceil(max(loop_nest.cycles_per_element(nest), 2))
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
        return [(built_in.launch(epilogue, lanes), cycles + backend_of(HOST).cost(call))]

    def bind(self, size: SizeValues, threads: int) -> "CPUExecutable":
        table = self._table.bind(size, threads)
        results = list(zip(table.result_shapes, self._dtypes, strict=True))
        refuse_too_large(table.arena_bytes, results)
        return CPUExecutable(self, table, results, threads)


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
        self._table = table.words.buffer_info()[0]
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
        results = self._allocate(inputs)
        try:
            while (outcome := self._runtime.run(self._table, inputs)) == UNDONE:
                allow_interrupts()  # If Ctrl-C's handler returns, the run starts again.
            if outcome:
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
        results, whole = self._allocate(inputs), Header(*self._words[: len(Header._fields)])
        # Signals wait from the first write on, and failures are undone here and not in native code.
        whole = whole._replace(stoppable_end=min(whole.stoppable_end, whole.first_write), undo_end=0)
        begun: set[FusedKernel] = set()

        def run(launches: range) -> None:
            first, end = (whole.first + each * LAUNCH_BYTES for each in (launches.start, launches.stop))
            header = array("q", whole._replace(first=first, end=end))
            if self._runtime.run(header.buffer_info()[0], inputs):
                raise self._error(inputs[-1])

        try:
            for kernel, launches in self._routine.kernels:
                if kernel.undoes is None:
                    if whole.first + launches.start * LAUNCH_BYTES <= whole.first_write:
                        allow_interrupts()
                    begun.add(kernel)
                    with observe(kernel):
                        run(launches)
        except BaseException:
            for kernel, launches in self._routine.kernels:
                if kernel.undoes in begun:
                    run(launches)
            raise
        finally:
            self._arenas.append(inputs.pop())
        return results

    def _error(self, arena: HostArray) -> Exception:
        number, index, limit = arena[:24].view(np.int64).tolist()
        return self._routine.checks[int(number) - 1].error(index, limit)
