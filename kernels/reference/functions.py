"""Elementwise functions beyond basic arithmetic, and the small ops that composed functions rest on."""

import functools
import math
from typing import Any

import numpy as np

from oarlock.graph.dtypes import ALL, FLOAT64, INTEGERS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.functions import breach_message
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel

_FUNCTIONS = {
    "asin": lambda xp: xp.arcsin,
    "acos": lambda xp: xp.arccos,
    "atan": lambda xp: xp.arctan,
    "sinh": lambda xp: xp.sinh,
    "cosh": lambda xp: xp.cosh,
    "asinh": lambda xp: xp.arcsinh,
    "acosh": lambda xp: xp.arccosh,
    "atanh": lambda xp: xp.arctanh,
    "atan2": lambda xp: xp.arctan2,
    "hypot": lambda xp: xp.hypot,
    "copysign": lambda xp: xp.copysign,
}
# The coefficients of Stirling's series, which from 10 on is exact to float64.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _call(find: Any, context: DeviceContext, out: TensorMeta, *operands: Array) -> Array:
    return find(context.xp)(*operands)


for _op, _find in _FUNCTIONS.items():
    array_kernel(_op)(functools.partial(_call, _find))


@array_kernel("lgamma")
def lgamma(context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    xp, x = context.xp, x.astype(FLOAT64)
    positive = xp.where(x < 0, 1 - x, x)
    is_small = positive < 10
    large = xp.where(is_small, positive + 10, positive)
    skipped = xp.where(is_small, math.prod(positive + step for step in range(10)), 1)
    series = sum(coefficient / large ** (2 * index + 1) for index, coefficient in enumerate(_STIRLING))
    result = (large - 0.5) * (xp.log(large) - 1) - xp.log(skipped) + (math.log(math.tau) - 1) / 2 + series
    reflected = math.log(math.pi) - xp.log(xp.abs(xp.sin(math.pi * (x - xp.rint(x))))) - result
    is_pole = xp.isinf(x) | ((x <= 0) & (x == xp.rint(x)))
    return xp.where(is_pole, math.inf, xp.where((x == 1) | (x == 2), 0, xp.where(x < 0, reflected, result)))


def _shift(xp: Any, shift: Any, x: Array, count: Array) -> Array:
    """Shifts as unsigned, since the array modules differ on signed shifts and on oversized counts."""
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    fits = (count >= 0) & (count < 8 * x.dtype.itemsize)
    return xp.where(fits, shift(x.astype(unsigned), xp.where(fits, count, 0).astype(unsigned)), 0).astype(
        x.dtype
    )


@array_kernel("shift_left", INTEGERS)
def shift_left(context: DeviceContext, out: TensorMeta, x: Array, count: Array) -> Array:
    return _shift(context.xp, context.xp.left_shift, x, count)


@array_kernel("shift_right", INTEGERS)
def shift_right(context: DeviceContext, out: TensorMeta, x: Array, count: Array) -> Array:
    return _shift(context.xp, context.xp.right_shift, x, count)


@array_kernel("finite_max")
def finite_max(
    context: DeviceContext, out: TensorMeta, x: Array, *, axes: tuple[int, ...], keepdim: bool
) -> Array:
    if not x.size:
        return 0
    largest = x.max(axis=axes, keepdims=keepdim)
    return context.xp.where(context.xp.isfinite(largest), largest, 0)


@array_kernel("require_elements", ALL)
def require_elements(context: DeviceContext, out: TensorMeta, x: Array, valid: Array, *, rule: str) -> Array:
    context.check_indices(valid.ravel(), context.xp.arange(x.size), x.size, breach_message(rule))
    return x
