"""Running a segment: one look-up by the inputs' sizes, then one call into the back end."""

import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from oarlock.executor.dataflow import Value
from oarlock.executor.profile_events import Recording
from oarlock.executor.report.wording import counted
from oarlock.executor.segments.segment import Segment
from oarlock.executor.segments.variant import Variant
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.caches import remember
from oarlock.kernels.compiler import Binding, Executable, FusedKernel, SegmentInput
from oarlock.kernels.context import Array
from oarlock.kernels.interrupts import uninterrupted
from oarlock.kernels.layouts import as_logical
from oarlock.kernels.pool import POOL

_MOST_BINDINGS = 128
# Beyond this, offsets would overflow the 64-bit arithmetic of the kernels long before memory is asked for.
_MOST_BYTES = 2**56


class _Bound(NamedTuple):
    executable: Executable
    passed: list[int]
    variant: Variant
    size: SizeValues


class SegmentStep:
    def __init__(self, segment: Segment, numbers: Mapping[Value, int]) -> None:
        self._segment, self._numbers = segment, numbers
        self._context = POOL.get(segment.place)
        self._open_sizes = [(numbers[value], axis) for value, axis in segment.open_sizes]
        self._read_as_sizes = [numbers[value] for value in segment.read_as_sizes]
        # A step's outputs are numbered in a row.
        first = numbers[segment.outputs[0]] if segment.outputs else 0
        self._outputs = slice(first, first + len(segment.outputs))
        self._channels_last = [
            (numbers[each], each.meta) for each in segment.outputs if each.meta.channels_last
        ]
        self._compiled: weakref.WeakKeyDictionary[Variant, Callable[[Binding], Executable]] = (
            weakref.WeakKeyDictionary()
        )
        self._bindings: dict[tuple[int, ...], _Bound] = {}

    def run(self, arrays: list[Array]) -> None:
        unknowns = self._unknowns(arrays)
        bound = self._bindings.get(tuple(unknowns)) or self._bind(unknowns)
        try:
            arrays[self._outputs] = bound.executable.run([arrays[number] for number in bound.passed])
        except MemoryError as error:
            raise bound.variant.out_of_memory(bound.size, error) from None
        for number, meta in self._channels_last:
            arrays[number] = as_logical(arrays[number], meta)

    def run_profiled(self, arrays: list[Array], recording: Recording) -> None:
        """Like `run`, but kernel by kernel, with an event for each."""
        unknowns = self._unknowns(arrays)
        if (bound := self._bindings.get(tuple(unknowns))) is None:
            with recording.event("compile and bind", "op"):
                bound = self._bind(unknowns)
        numbers = {kernel: number for number, kernel in enumerate(bound.variant.kernels)}

        def observe(kernel: FusedKernel) -> AbstractContextManager[None]:
            instance = f"{self._segment.nodes[-1].outputs[0].variable}#{numbers.get(kernel, 'extra')}"
            return recording.event(counted(kernel.ops, " + "), "fused", self._context, instance)

        try:
            with uninterrupted():
                arrays[self._outputs] = bound.executable.run_observed(
                    [arrays[n] for n in bound.passed], observe
                )
        except MemoryError as error:
            raise bound.variant.out_of_memory(bound.size, error) from None
        for number, meta in self._channels_last:
            arrays[number] = as_logical(arrays[number], meta)

    def _unknowns(self, arrays: list[Array]) -> list[int]:
        unknowns = [arrays[number].shape[axis] for number, axis in self._open_sizes]
        for number in self._read_as_sizes:
            unknowns += arrays[number].ravel().tolist()
        return unknowns

    def _bind(self, unknowns: list[int]) -> _Bound:
        segment = self._segment
        variant, size = segment.choose(unknowns)
        if variant not in self._compiled:
            inputs = [
                SegmentInput(value in segment.state, value.place is not segment.place)
                for value in variant.passed
            ]
            self._compiled[variant] = self._context.compiler.compile(variant.kernels, inputs)
        binding = variant.bind(size)
        results = (math.prod(shape) * dtype.itemsize for shape, dtype in binding.results)
        if binding.arena_bytes + sum(results) > _MOST_BYTES:
            raise variant.out_of_memory(size, MemoryError("no machine has that much"))
        try:
            executable = self._compiled[variant](binding)
        except MemoryError as error:
            raise variant.out_of_memory(size, error) from None
        bound = _Bound(
            executable,
            [self._numbers[value] for value in variant.passed],
            variant,
            size,
        )
        return remember(self._bindings, tuple(unknowns), bound, _MOST_BINDINGS)
