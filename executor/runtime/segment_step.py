"""Running a segment: one look-up by the inputs' sizes, then one call into the back end."""

import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from oarlock.executor.compiler.routine import Routine
from oarlock.executor.compiler.segment import Segment
from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.dataflow import Value
from oarlock.executor.profiler.events import Recording
from oarlock.executor.report.wording import counted
from oarlock.executor.runtime.steps import MOST_BYTES
from oarlock.graph.sizes import SizeValues
from oarlock.graph.support.caches import remember
from oarlock.graph.support.collector import collector_paused
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.kernels.compiler import Binding, Executable, FusedKernel, SegmentInput
from oarlock.kernels.context import Array
from oarlock.kernels.cpu.runtime.threads import THREADS, get_num_threads
from oarlock.kernels.layouts import as_logical
from oarlock.kernels.pool import POOL

_MOST_BINDINGS = 128
# A preparation may be as large as the weights, and a segment seldom has more specializations in use.
_MOST_PREPARATIONS = 2


class Bound(NamedTuple):
    executable: Executable
    passed: list[int]
    specialization: Specialization
    size: SizeValues
    threads: int


class SegmentStep:
    """The last of a run's arrays stands for the versions of the state that the plan does not write."""

    def __init__(self, segment: Segment, numbers: Mapping[Value, int]) -> None:
        self.segment, self._numbers = segment, numbers
        self._context = POOL.get(segment.place)
        self._open_sizes = [(numbers[value], axis) for value, axis in segment.open_sizes]
        self._read_as_sizes = [numbers[value] for value in segment.read_as_sizes]
        # A step's outputs are numbered in a row.
        first = numbers[segment.outputs[0]] if segment.outputs else 0
        self._outputs = slice(first, first + len(segment.outputs))
        self._channels_last = [
            (numbers[each], each.meta) for each in segment.outputs if each.meta.channels_last
        ]
        self._compiled: weakref.WeakKeyDictionary[Routine, Callable[[Binding], Executable]] = (
            weakref.WeakKeyDictionary()
        )
        self._bindings: dict[tuple[int, ...], Bound] = {}
        self._prepared: dict[Specialization, tuple[object, int, list[Array]]] = {}

    def run(self, arrays: list[Array]) -> None:
        bound = self.bound_for(arrays)
        inputs = [arrays[number] for number in bound.passed]
        if bound.specialization.prepacking is not None:
            inputs += self._prepare(bound, arrays)
        try:
            arrays[self._outputs] = bound.executable.run(inputs)
        except MemoryError as error:
            raise bound.specialization.main.out_of_memory(bound.size, error) from None
        for number, meta in self._channels_last:
            arrays[number] = as_logical(arrays[number], meta)

    def make_ready(self, arrays: list[Array]) -> None:
        """Compiles, binds and prepares, so that `run` has only the native call left to make."""
        if (bound := self.bound_for(arrays)).specialization.prepacking is not None:
            self._prepare(bound, arrays)

    def run_profiled(self, arrays: list[Array], recording: Recording) -> None:
        """Like `run`, but kernel by kernel, with an event for each."""
        unknowns = self._unknowns(arrays)
        if (bound := self._bindings.get((THREADS.count, *unknowns))) is None:
            with recording.event("compile and bind", "op"):
                bound = self._bind(unknowns)
        inputs, main = [arrays[number] for number in bound.passed], bound.specialization.main
        if bound.specialization.prepacking is not None:
            with recording.event("prepare weights", "op"):
                inputs += self._prepare(bound, arrays)
        numbers = {kernel: number for number, kernel in enumerate(main.kernels)}

        def observe(kernel: FusedKernel) -> AbstractContextManager[None]:
            instance = f"{self.segment.nodes[-1].outputs[0].variable}#{numbers.get(kernel, 'extra')}"
            return recording.event(counted(kernel.ops, " + "), "fused", self._context, instance)

        try:
            with uninterrupted():
                arrays[self._outputs] = bound.executable.run_observed(inputs, observe)
        except MemoryError as error:
            raise main.out_of_memory(bound.size, error) from None
        for number, meta in self._channels_last:
            arrays[number] = as_logical(arrays[number], meta)

    def _unknowns(self, arrays: list[Array]) -> list[int]:
        unknowns = [arrays[number].shape[axis] for number, axis in self._open_sizes]
        for number in self._read_as_sizes:
            unknowns += arrays[number].ravel().tolist()
        return unknowns

    def bound_for(self, arrays: list[Array]) -> Bound:
        unknowns = self._unknowns(arrays)
        return self._bindings.get((THREADS.count, *unknowns)) or self._bind(unknowns)

    def prepared(self, bound: Bound, versions: object) -> list[Array] | None:
        """What the preparation has made of these versions of the state, or None if it has yet to run."""
        if bound.specialization.prepacking is None:
            return []
        kept = self._prepared.get(bound.specialization)
        return kept[2] if kept is not None and kept[0] == versions and kept[1] == bound.threads else None

    def _prepare(self, bound: Bound, arrays: list[Array]) -> list[Array]:
        specialization, versions = bound.specialization, arrays[-1]
        if (kept := self.prepared(bound, versions)) is not None:
            return kept
        assert specialization.prepacking is not None
        self._prepared.pop(specialization, None)
        executable, passed = self._executable(
            specialization, specialization.prepacking, bound.size, bound.threads
        )
        try:
            prepared = executable.run([arrays[number] for number in passed])
        except MemoryError as error:
            raise specialization.prepacking.out_of_memory(bound.size, error) from None
        # Other threads, which have other streams, may read the results at once.
        self._context.wait()
        return remember(
            self._prepared, specialization, (versions, bound.threads, prepared), _MOST_PREPARATIONS
        )[2]

    @collector_paused()
    def _bind(self, unknowns: list[int]) -> Bound:
        key = (threads := get_num_threads(), *unknowns)
        if (bound := self._bindings.get(key)) is not None:  # The default count has come out the same again.
            return bound
        specialization, size = self.segment.choose(unknowns)
        bound = Bound(
            *self._executable(specialization, specialization.main, size, threads),
            specialization,
            size,
            threads,
        )
        return remember(self._bindings, key, bound, _MOST_BINDINGS)

    def _executable(
        self, specialization: Specialization, routine: Routine, size: SizeValues, threads: int
    ) -> tuple[Executable, list[int]]:
        """With the numbers of the arrays that it is passed, ahead of any that were prepared."""
        segment, values = self.segment, [specialization.values.get(buffer) for buffer in routine.passed]
        if routine not in self._compiled:
            inputs = [
                SegmentInput(
                    value is None or value in segment.state,
                    value is not None and value.place is not segment.place,
                )
                for value in values
            ]
            self._compiled[routine] = self._context.compiler.compile(routine.kernels, inputs)
        binding = routine.bind(size, threads)
        results = (math.prod(shape) * dtype.itemsize for shape, dtype in binding.results)
        if binding.arena_bytes + sum(results) > MOST_BYTES:
            raise routine.out_of_memory(size, MemoryError("no machine has that much"))
        try:
            executable = self._compiled[routine](binding)
        except (MemoryError, OverflowError) as error:
            raise routine.out_of_memory(size, error) from None
        return executable, [self._numbers[value] for value in values if value is not None]
