"""The running state of a reduction."""

import math
from collections.abc import Sequence

import numpy as np

from oarlock.graph.dtypes import FLOAT64, WIDE_FLOATS, DType
from oarlock.kernels.cpu.codegen.builder import Function, Register, Variable


def combine(kind: str, a: Register, b: Register) -> Register:
    """One step of a reduction. NaN wins a max or min."""
    if kind in ("sum", "prod"):
        return a + b if kind == "sum" else a * b
    wins = a > b if kind == "max" else a < b
    return (wins | ~a.equals(a)).select(a, b)


class Accumulator:
    """Accumulates float32 in float64, except in a sum that `is_short`. A float64 sum is compensated.

    So is a long sum of squares, from which a variance subtracts a number that may be nearly as large.
    """

    def __init__(
        self, function: Function, kind: str, dtype: DType, result_dtype: DType, lanes: int, is_short: bool
    ) -> None:
        self._squares = kind == "sum_of_squares"
        kind = "sum" if self._squares else kind
        self._function, self._kind, self._dtype, self._lanes = function, kind, result_dtype, lanes
        is_wide = dtype in WIDE_FLOATS and (kind == "prod" or (kind == "sum" and not is_short))
        self.wide_dtype = FLOAT64 if is_wide else result_dtype
        self._is_compensated = kind == "sum" and (dtype == FLOAT64 or (self._squares and not is_short))
        self._identity: float = int(kind == "prod")
        if kind in ("max", "min"):
            lowest, highest = (
                (-math.inf, math.inf) if dtype in WIDE_FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            )
            self._identity = lowest if kind == "max" else highest
        initial = function.constant(self._identity, self.wide_dtype, lanes)
        self._state = [Variable(initial) for _ in range(1 + self._is_compensated)]

    def _combined(self, first: Sequence[Register], second: Sequence[Register]) -> list[Register]:
        a, b = first[0], second[0]
        total = combine(self._kind, a, b)
        if not self._is_compensated:
            return [total]
        # Knuth's two-sum: `lost` is exactly what rounding took from `total`.
        from_b = total - a
        lost = (a - (total - from_b)) + (b - from_b)
        return [total, sum(second[1:], first[1] + lost)]

    def add(self, value: Register, mask: Register | None = None) -> None:
        value = value.splat(self._lanes) if mask is None else mask.select(value, self._identity)
        if not self._squares:
            self.merge(value)
            return
        # The square of a float32 is exact in float64, so contracting changes nothing.
        (total, *errors), wide = self._state, value.astype(FLOAT64)
        before = total.value
        total.value = wide.fma(wide, before)
        for lost in errors:  # Dekker's shorter two-sum serves, since the total only grows.
            lost.value += wide.fma(wide, before - total.value)

    def merge(self, value: Register) -> None:
        """Takes in the result for another part of the elements."""
        updated = self._combined([each.value for each in self._state], [value.astype(self.wide_dtype)])
        for variable, new in zip(self._state, updated, strict=True):
            variable.value = new

    def save(self, address: Register, step: int) -> None:
        """Writes its one or two vectors, `step` bytes apart."""
        for number, variable in enumerate(self._state):
            self._function.store(address + number * step, variable.value)

    def resume(self, address: Register, step: int) -> None:
        for number, variable in enumerate(self._state):
            variable.value = self._function.load(address + number * step, self.wide_dtype, self._lanes)

    def merge_lanes(self) -> None:
        state = [each.value for each in self._state]
        while self._lanes > 1:
            self._lanes = half = self._lanes // 2
            state = self._combined(
                *([each.shuffle(range(start, start + half)) for each in state] for start in (0, half))
            )
        self._state = [Variable(each) for each in state]

    def wide_result(self) -> Register:
        total, *errors = (each.value for each in self._state)
        return (total.intrinsic("fabs") < math.inf).select(total + errors[0], total) if errors else total

    def result(self) -> Register:
        return self.wide_result().astype(self._dtype)
