"""Elementwise ops, most of them one of the array module's own functions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.graph.dtypes import ALL, FLOAT64, FLOATS, HALVES, INDICES, INT64, INTEGERS, WIDE_FLOATS, DType
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel

_SAME_NAME = (
    "exp expm1 log log1p sqrt tanh sin cos tan square abs sign isnan isinf isfinite add subtract "
    "multiply divide maximum minimum equal not_equal less_equal greater_equal logical_and logical_or "
    "logical_xor logical_not bitwise_and bitwise_or bitwise_xor"
)
_OTHER_NAME = {"neg": "negative", "less_than": "less", "greater_than": "greater", "bitwise_not": "invert"}


def _call(function: str, context: DeviceContext, out: TensorMeta, *operands: Array) -> Array:
    return getattr(context.xp, function)(*operands)


for _op, _function in {**{name: name for name in _SAME_NAME.split()}, **_OTHER_NAME}.items():
    array_kernel(_op)(functools.partial(_call, _function))


def _round(function: str, context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    return _call(function, context, out, x) if x.dtype in FLOATS else x


for _op, _function in {"floor": "floor", "ceil": "ceil", "round": "rint"}.items():
    array_kernel(_op)(functools.partial(_round, _function))


def _divmod(xp: Any, x: Array, y: Array) -> tuple[Array, Array]:
    if xp is np:
        return np.floor_divide(x, y), np.remainder(x, y)
    if x.dtype in INTEGERS:
        quotient = xp.where(y == 0, 0, xp.where(y == -1, -x, x // y) if x.dtype.kind == "i" else x // y)
        return quotient, xp.where(y == 0, 0, x - quotient * y)
    # CuPy floors the rounded quotient, which makes 1.0 // 0.1 come to 10.
    rest = xp.fmod(x, y)
    crosses = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = xp.where(y == 0, x / y, xp.copysign(xp.rint((x - rest) / y - crosses), x / y))
    return quotient, xp.copysign(xp.where(crosses, rest + y, rest), y)


def _trunc_divide(xp: Any, x: Array, y: Array) -> Array:
    quotient, rest = _divmod(xp, x, y)
    return quotient + ((rest != 0) & ((x < 0) != (y < 0))).astype(x.dtype)


def _logarithm(base: int, xp: Any, x: Array) -> Array:
    # With AVX-512, NumPy's float32 log10 misses exact powers.
    result = getattr(xp, f"log{base}")(x.astype(FLOAT64))
    if xp is np:
        return result
    # CUDA misses some exact powers by a unit in the last place.
    whole = xp.rint(result)
    power = xp.exp2(xp.abs(whole)) if base == 2 else xp.rint(xp.power(10.0, xp.abs(whole)))
    return xp.where(xp.where(whole < 0, 1 / power, power) == x, whole, result)


def _exact_where_whole(xp: Any, result: Array, x: Array, y: Array) -> Array:
    """CUDA's `pow` misses some whole results, such as 2 ** 11, so those are multiplied out as integers."""
    inverts = (y < 0) & (xp.abs(xp.frexp(x)[0]) == 0.5)
    x, y = xp.where(inverts, 1 / x, x), xp.where(inverts, -y, y)
    # 4 ** 5.5 is 2 ** 11. No int64 is a 64th power, so five square roots are enough.
    for _ in range(5):
        root = xp.rint(xp.sqrt(xp.abs(x)))
        has_root = (y != xp.rint(y)) & (root * root == x)
        x, y = xp.where(has_root, root, x), xp.where(has_root, y * 2, y)
    size = xp.abs(result)
    is_whole = (size > 1.5) & (size < 9e18) & (y > 0) & (y == xp.rint(y)) & (x == xp.rint(x))
    base, exponent = (xp.where(is_whole, each, 1).astype(INT64) for each in (x, y))
    return xp.where(is_whole, xp.power(base, exponent).astype(result.dtype), result)


def _pow(xp: Any, x: Array, y: Array) -> Array:
    if x.dtype in FLOATS:
        return xp.power(x, y) if xp is np else _exact_where_whole(xp, xp.power(x, y), x, y)
    # An integer to a negative power is the true result rounded towards zero.
    return xp.where(y < 0, xp.where(xp.abs(x) == 1, xp.power(x, y & 1), 0), xp.power(x, xp.maximum(y, 0)))


_EXPRESSIONS: dict[str, Callable[..., Array]] = {
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    "reciprocal": lambda xp, x: 1 / x,
    "sigmoid": lambda xp, x: xp.exp(-xp.logaddexp(0, -x.astype(FLOAT64))),
    "relu": lambda xp, x: xp.maximum(x, 0),
    "floor_divide": lambda xp, x, y: _divmod(xp, x, y)[0],
    "trunc_divide": _trunc_divide,
    "remainder": lambda xp, x, y: _divmod(xp, x, y)[1],
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "pow": _pow,
    "power": lambda xp, x, exponent: _pow(xp, x, xp.full((), exponent, x.dtype)),
    "where": lambda xp, condition, x, y: xp.where(condition, x, y),
}


def _evaluate(
    expression: Any, context: DeviceContext, out: TensorMeta, *operands: Array, **attributes: Any
) -> Array:
    return expression(context.xp, *operands, **attributes)


for _op, _expression in _EXPRESSIONS.items():
    array_kernel(_op)(functools.partial(_evaluate, _expression))


@array_kernel("erf")
def erf(context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    return context.erf(x)


@array_kernel("scale")
def scale(
    context: DeviceContext, out: TensorMeta, x: Array, *, scale: float, bias: float, bias_after_scale: bool
) -> Array:
    if x.dtype in INTEGERS:
        x, scale, bias = x.astype(INT64), int(scale), int(bias)
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def converted(xp: Any, x: Array, dtype: DType) -> Array:
    """`astype`, with the result that each array module leaves undefined made the same on all."""
    if x.dtype in HALVES or dtype in HALVES:
        x = x.astype(np.float32)
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.astype(dtype)
    limits, wide = np.iinfo(dtype), x.astype(FLOAT64)
    inside = xp.where((wide > float(limits.min)) & (wide < float(limits.max)), wide, 0).astype(dtype)
    lowest, highest = dtype.type(limits.min), dtype.type(limits.max)
    return xp.where(wide >= float(highest), highest, xp.where(wide <= float(lowest), lowest, inside))


@array_kernel("cast", ALL)
def cast(context: DeviceContext, out: TensorMeta, x: Array, *, dtype: DType, **_: bool) -> Array:
    return converted(context.xp, x, dtype)


@array_kernel("bitcast", (*INDICES, *WIDE_FLOATS))
def bitcast(context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    return x.view(out.dtype)
