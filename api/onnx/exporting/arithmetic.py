"""Elementwise ops."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INT32, INT64, INTEGERS, UINT64, DType
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.nodes import (
    OnnxTensor,
    constant,
    filled,
    isnan,
    larger,
    node,
    require_opset,
    shape_of,
    where,
)
from oarlock.onnx.exporting.subgraphs import loop
from oarlock.onnx.exporting.table import translates

# The coefficients of Stirling's series, which from 10 on is exact to float64.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _formula(op_type: str, function: Callable[..., OnnxTensor]) -> None:
    translates(op_type)(lambda out, *operands, **attributes: function(*operands, **attributes))


exp, log, sqrt = (functools.partial(node, op_type) for op_type in ("Exp", "Log", "Sqrt"))


def isinf(x: OnnxTensor) -> OnnxTensor:
    return abs(x).equals(math.inf) if x.dtype in FLOATS else filled(shape_of(x), False, BOOL)


def _expm1(x: OnnxTensor) -> OnnxTensor:
    return node("Tanh", x * 0.5) * (exp(x) + 1)


def log1p(x: OnnxTensor) -> OnnxTensor:
    """log(1 + x), corrected by a quotient for the rounding error of 1 + x."""
    rounded = x + 1
    return where(rounded.equals(1) | rounded.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def _logarithm(base: int, x: OnnxTensor) -> OnnxTensor:
    """The logarithm to `base`, such that an exact power gives a whole number."""
    result = log(x) / math.log(base)
    whole = node("Round", result)
    return where(node("Pow", base, whole).equals(x), whole, result)


def _tan(x: OnnxTensor) -> OnnxTensor:
    return node("Tan", x) if x.dtype == FLOAT32 else node("Sin", x) / node("Cos", x)


def _sign_of(x: OnnxTensor) -> OnnxTensor:
    """1 or -1 by the sign bit, so also for zeros."""
    return where((x < 0) | (1 / x < 0), constant(-1, x.dtype), 1)


def _atan2(y: OnnxTensor, x: OnnxTensor) -> OnnxTensor:
    ratio = where(y.equals(0) & x.equals(0), 0, where(isinf(y) & isinf(x), 1, abs(y) / abs(x)))
    angle = node("Atan", ratio)
    return where(_sign_of(x) < 0, math.pi - angle, angle) * _sign_of(y)


def _hypot(x: OnnxTensor, y: OnnxTensor) -> OnnxTensor:
    long, short = node("Max", abs(x), abs(y)), node("Min", abs(x), abs(y))
    ratio = short / where(long.equals(0), 1, long)
    return where(isinf(x) | isinf(y), math.inf, long * sqrt(ratio * ratio + 1))


def _lgamma(x: OnnxTensor) -> OnnxTensor:
    x = x.astype(FLOAT64)
    positive = where(x < 0, 1 - x, x)
    large = where(positive < 10, positive + 10, positive)
    skipped = where(positive < 10, functools.reduce(operator.mul, (positive + step for step in range(10))), 1)
    series = constant(_STIRLING[-1], FLOAT64)
    for coefficient in reversed(_STIRLING[:-1]):
        series = series / (large * large) + coefficient
    result = (large - 0.5) * (log(large) - 1) - log(skipped) + (math.log(math.tau) - 1) / 2 + series / large
    fraction = x - node("Round", x)
    reflected = math.log(math.pi) - log(abs(node("Sin", fraction * math.pi))) - result
    is_pole = isinf(x) | ((x <= 0) & fraction.equals(0))
    return where(is_pole, math.inf, where(x.equals(1) | x.equals(2), 0, where(x < 0, reflected, result)))


def _divmod(x: OnnxTensor, y: OnnxTensor) -> tuple[OnnxTensor, OnnxTensor]:
    """Python's `//` and `%`. For integers both are 0 where the divisor is 0."""
    if x.dtype in FLOATS:
        rest = node("Mod", x, y, fmod=1)
        crosses = ~rest.equals(0) & ((rest < 0) ^ (y < 0))
        quotient = node("Round", (x - rest) / y - crosses.astype(x.dtype))
        return where(y.equals(0), x / y, quotient), where(crosses, rest + y, rest)
    if x.dtype == UINT64:
        divisor = where(y.equals(0), 1, y)
        return where(y.equals(0), 0, x / divisor), x - x / divisor * divisor
    if y.array is not None and (y.array > 0).all():
        return x / y - (x / y * y > x).astype(x.dtype), node("Mod", x, y)
    # The machine's division traps on 0, and on -1 when the dividend is the smallest integer.
    divisor = where(y.equals(0) | y.equals(-1), 1, y)
    rest = x - x / divisor * divisor
    crosses = ~rest.equals(0) & ((rest < 0) ^ (y < 0))
    quotient = where(y.equals(-1), -x, x / divisor - crosses.astype(x.dtype))
    return where(y.equals(0), 0, quotient), where(crosses, rest + y, rest)


def _trunc_divide(x: OnnxTensor, y: OnnxTensor) -> OnnxTensor:
    if y.array is not None and (y.array > 0).all():
        return x / y
    if x.dtype == UINT64:
        return _divmod(x, y)[0]
    quotient = x / where(y.equals(0) | y.equals(-1), 1, y)
    return where(y.equals(0), 0, where(y.equals(-1), -x, quotient))


def _pow(x: OnnxTensor, y: OnnxTensor) -> OnnxTensor:
    """Integers are multiplied out bit by bit, since a runtime's `Pow` rounds them to float64."""
    if x.dtype in FLOATS:
        return node("Pow", x, y)

    def iterate(_: OnnxTensor, carried: list[OnnxTensor]) -> list[OnnxTensor]:
        result, square, bits = carried
        is_left = node("ReduceSum", (bits > 1).astype(INT64), keepdims=0) > 0
        return [
            is_left,
            where(node("Mod", bits, 2).equals(1), result * square, result),
            square * square,
            bits / 2,
        ]

    # A negative power is the true result rounded towards zero.
    first = where((y < 0) & ~abs(x).equals(1), constant(0, x.dtype), 1)
    bits = where(y < 0, node("Mod", y, 2), y)
    return loop(iterate, [first, x, bits], condition=constant(True))[0]


def _power(x: OnnxTensor, *, exponent: float) -> OnnxTensor:
    if exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    return _pow(x, constant(exponent, x.dtype))


def _scale(x: OnnxTensor, *, scale: float, bias: float, bias_after_scale: bool) -> OnnxTensor:
    if x.dtype in INTEGERS:
        x, scale, bias = x.astype(INT64), int(scale), int(bias)
    if not bias:
        return x * scale
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def _gelu(x: OnnxTensor, *, approximate: bool) -> OnnxTensor:
    if approximate:
        return x * 0.5 * (node("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (node("Erf", x / math.sqrt(2)) + 1) * 0.5


def _normal_cdf(x: OnnxTensor) -> OnnxTensor:
    return (node("Erf", x / math.sqrt(2)) + 1) * 0.5


def _hard_swish(x: OnnxTensor) -> OnnxTensor:
    return node("HardSwish", x) if x.dtype == FLOAT32 else x * (node("Clip", x + 3, 0, 6) / 6)


def _softplus(x: OnnxTensor) -> OnnxTensor:
    return node("Softplus", x) if x.dtype == FLOAT32 else larger(x, 0) + log1p(exp(-abs(x)))


def _elu(x: OnnxTensor, *, alpha: float) -> OnnxTensor:
    return node("Elu", x, alpha=float(alpha)) if x.dtype == FLOAT32 else where(x > 0, x, _expm1(x) * alpha)


def _binary_cross_entropy(x: OnnxTensor, label: OnnxTensor) -> OnnxTensor:
    return (label - 1) * larger(log1p(-x), -100) - label * larger(log(x), -100)


def _rounding(op_type: str, x: OnnxTensor) -> OnnxTensor:
    return node(op_type, x) if x.dtype in FLOATS else x


def _compared(op_type: str, *operands: OnnxTensor) -> OnnxTensor:
    return node(
        op_type, *(each.astype(INT32) if each.dtype == BOOL else each for each in operands), dtype=BOOL
    )


def _logical(op_type: str, *operands: OnnxTensor) -> OnnxTensor:
    return node(op_type, *(each.astype(BOOL) for each in operands))


def _bitwise(op_type: str, *operands: OnnxTensor) -> OnnxTensor:
    if operands[0].dtype == BOOL:
        return node(op_type, *operands)
    require_opset(18)
    return node(f"Bitwise{op_type}", *operands)


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Neg Reciprocal Sigmoid Sin Sinh Sqrt Tanh"
)
_OTHER_NAME = {"subtract": "Sub", "divide": "Div", "maximum": "Max", "minimum": "Min"}
_COMPARISONS = {
    "equal": "Equal",
    "less_than": "Less",
    "less_equal": "LessOrEqual",
    "greater_than": "Greater",
    "greater_equal": "GreaterOrEqual",
}
_FORMULAS: dict[str, Callable[..., OnnxTensor]] = {
    **{each.lower(): functools.partial(node, each) for each in _SAME_NAME.split()},
    **{ours: functools.partial(node, theirs) for ours, theirs in _OTHER_NAME.items()},
    **{ours: functools.partial(_compared, theirs) for ours, theirs in _COMPARISONS.items()},
    **{each.lower(): functools.partial(_rounding, each) for each in ("Floor", "Ceil", "Round")},
    **{f"logical_{each.lower()}": functools.partial(_logical, each) for each in ("And", "Or", "Xor", "Not")},
    **{f"bitwise_{each.lower()}": functools.partial(_bitwise, each) for each in ("And", "Or", "Xor", "Not")},
    "add": lambda x, y: x | y if x.dtype == BOOL else x + y,
    "multiply": lambda x, y: x & y if x.dtype == BOOL else x * y,
    "not_equal": lambda x, y: ~_compared("Equal", x, y),
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "trunc_divide": _trunc_divide,
    "remainder": lambda x, y: _divmod(x, y)[1],
    "relu": lambda x: node("Relu", x) if x.dtype in FLOATS else larger(x, 0),
    "sign": lambda x: where(isnan(x), x, node("Sign", x)) if x.dtype in FLOATS else node("Sign", x),
    "square": lambda x: x * x,
    "rsqrt": lambda x: node("Reciprocal", sqrt(x)),
    "isnan": isnan,
    "isinf": isinf,
    "isfinite": lambda x: ~(isnan(x) | isinf(x)),
    "expm1": _expm1,
    "log1p": log1p,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "tan": _tan,
    "atan2": _atan2,
    "hypot": _hypot,
    "copysign": lambda x, y: abs(x) * _sign_of(y),
    "lgamma": _lgamma,
    "pow": _pow,
    "power": _power,
    "scale": _scale,
    "where": where,
    "clip": lambda x, low, high: node("Clip", x, low, high),
    "hard_swish": _hard_swish,
    "gelu": _gelu,
    "normal_cdf": _normal_cdf,
    "softplus": _softplus,
    "elu": _elu,
    "binary_cross_entropy": _binary_cross_entropy,
}
for _op_type, _function in _FORMULAS.items():
    _formula(_op_type, _function)


def _shift(direction: str, out: TensorMeta, x: OnnxTensor, count: OnnxTensor) -> Any:
    """A logical shift. A count that is negative, or not below the width, gives 0."""
    width, count = 8 * x.dtype.itemsize, count.astype(INT64)
    fits = (count >= 0) & (count < width)
    bits = x.astype(INT64) if width == 64 else node("Mod", x.astype(INT64), 2**width)
    shifted = node("BitShift", bits.astype(UINT64), where(fits, count, 0).astype(UINT64), direction=direction)
    return where(fits, shifted.astype(INT64), 0)


for _direction in ("left", "right"):
    translates(f"shift_{_direction}", widens=False)(functools.partial(_shift, _direction.upper()))


def converted(x: OnnxTensor, dtype: DType) -> OnnxTensor:
    """Our cast: a float that does not fit the integer type saturates, and NaN becomes 0."""
    if x.dtype != dtype and (x.dtype in HALVES or dtype in HALVES):
        x = x.astype(FLOAT32)
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    low, high = float(limits.min), float(limits.max)
    inside = where((x > low) & (x < high), x, 0).astype(dtype).widened()
    return where(x >= high, limits.max, where(x <= low, limits.min, inside)).astype(dtype)


@translates("cast", widens=False)
def cast(out: TensorMeta, x: OnnxTensor, *, dtype: DType, is_implicit: bool = False) -> OnnxTensor:
    return x if is_implicit else converted(x, dtype)
