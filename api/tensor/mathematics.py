"""Elementwise functions that are composed from others, and questions about tensors and dtypes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import ml_dtypes
import numpy as np

from oarlock.arguments import Operand, Tensor, as_integer, as_integers, as_number, as_variable, refuse
from oarlock.graph import builder, sizes
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import (
    BOOL,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    as_dtype,
    may_wrap,
    promote,
    result_dtype,
)
from oarlock.graph.ops import functions
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.tensor.elementwise import (
    as_tensors,
    clip,
    dtype_of_result,
    fitted,
    float_dtype,
    minimum,
    unified,
    widened,
)
from oarlock.tensor.manipulation import concat, flatten, numel, shape
from oarlock.tensor.reductions import all

__all__ = [
    "allclose",
    "atan2",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "broadcast_shape",
    "broadcast_shapes",
    "copysign",
    "deg2rad",
    "diff",
    "digamma",
    "equal_all",
    "finfo",
    "fmax",
    "fmin",
    "frac",
    "heaviside",
    "hypot",
    "iinfo",
    "increment",
    "is_empty",
    "is_floating_point",
    "is_integer",
    "is_tensor",
    "isclose",
    "isneginf",
    "isposinf",
    "lerp",
    "logaddexp",
    "logit",
    "multiplex",
    "nan_to_num",
    "positive",
    "rad2deg",
    "rank",
    "signbit",
    "sinc",
    "stanh",
    "true_divide",
    "trunc",
]


def atan2(x: Operand, y: Operand, name: str | None = None) -> Variable:
    """The angle of the point (y, x). Integers give float64, as in Paddle."""
    operands = unified(x, y)
    return apply("atan2", *(each if each.dtype in FLOATS else each.astype(FLOAT64) for each in operands))


def hypot(x: Operand, y: Operand, name: str | None = None) -> Variable:
    return builder.elementwise("hypot", x, y)


def copysign(x: Operand, y: Operand, name: str | None = None) -> Variable:
    first, second = as_tensors(x, y)
    if first.dtype in FLOATS or second.dtype in FLOATS:
        return apply("copysign", first, second)
    dtype, (first, second) = dtype_of_result(first, second), unified(first, second)
    return fitted(choose((first < 0) ^ (second < 0), -first, first), dtype, "x")


def signbit(x: Tensor, name: str | None = None) -> Variable:
    x = as_variable(x)
    return (copysign(1, x) if x.dtype in FLOATS else x) < 0


def trunc(input: Tensor, name: str | None = None) -> Variable:
    input = as_variable(input)
    return choose(input < 0, apply("ceil", input), apply("floor", input))


def frac(x: Tensor, name: str | None = None) -> Variable:
    x = as_variable(x)
    return x - trunc(x)


def fmax(x: Operand, y: Operand, name: str | None = None) -> Variable:
    """The larger of the two that are not NaN. At a tie `x` gets the whole gradient."""
    x, y = unified(x, y)
    return choose((x >= y) | apply("isnan", y), x, y)


def fmin(x: Operand, y: Operand, name: str | None = None) -> Variable:
    """The smaller of the two that are not NaN. At a tie `x` gets the whole gradient."""
    x, y = unified(x, y)
    return choose((x <= y) | apply("isnan", y), x, y)


def heaviside(x: Operand, y: Operand, name: str | None = None) -> Variable:
    """0 where `x` is negative, `y` where it is 0, and 1 where it is positive."""
    x, y = unified(x, y)
    return choose(x == 0, y, apply("relu", apply("sign", x)))


def true_divide(input: Operand, other: Operand) -> Variable:
    return builder.elementwise("divide", input, other)


def positive(x: Tensor, name: str | None = None) -> Variable:
    x = as_variable(x)
    require_dtype(x.meta, NUMBERS, "the input of positive")
    return +x


def logit(x: Tensor, eps: float | None = None, name: str | None = None) -> Variable:
    """log(x / (1 - x)), with `x` first clipped to [eps, 1 - eps]."""
    x = as_variable(x)
    share = widened(x)
    if eps is not None and (eps := as_number(eps, "eps")):
        if not 0 < eps <= 0.5:
            raise ValueError(f"logit needs an eps between 0 and 0.5, but it is {eps}")
        share = clip(share, eps, 1 - eps)
    return cast_to(apply("log", share) - apply("log1p", -share), float_dtype(x))


def logaddexp(x: Operand, y: Operand, name: str | None = None) -> Variable:
    x, y = unified(x, y)
    dtype, x, y = float_dtype(x), widened(x), widened(y)
    # Unlike `maximum` and `abs`, one choice for both keeps every derivative right at a tie.
    is_first = x >= y
    larger, smaller = choose(is_first, x, y), choose(is_first, y, x)
    gap = choose((x == y) & apply("isinf", x), 0, smaller - larger)
    return cast_to(larger + apply("log1p", apply("exp", gap)), dtype)


def lerp(x: Tensor, y: Tensor, weight: Operand, name: str | None = None) -> Variable:
    """x + weight * (y - x), counted from the nearer end, so that weights of 0 and 1 are exact."""
    x, y = unified(x, y)
    if isinstance(weight, Variable | np.ndarray):
        dtype = result_dtype([(x.dtype, 1), (weight.dtype, weight.ndim)])
        x, y = cast_to(x, dtype), cast_to(y, dtype)
    dtype, x, y = float_dtype(x), widened(x), widened(y)
    weight = cast_to(unified(weight, x)[0], x.dtype)
    span = y - x
    return cast_to(choose(weight < 0.5, x + weight * span, y - (1 - weight) * span), dtype)


def deg2rad(x: Tensor, name: str | None = None) -> Variable:
    x = as_variable(x)
    return cast_to(widened(x) * (math.pi / 180), float_dtype(x))


def rad2deg(x: Tensor, name: str | None = None) -> Variable:
    x = as_variable(x)
    return cast_to(widened(x) * (180 / math.pi), float_dtype(x))


def stanh(x: Tensor, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None) -> Variable:
    x, scale_a, scale_b = as_variable(x), as_number(scale_a, "scale_a"), as_number(scale_b, "scale_b")
    return cast_to(apply("tanh", widened(x) * scale_a) * scale_b, float_dtype(x))


def sinc(x: Tensor, name: str | None = None) -> Variable:
    """sin(pi x) / (pi x). Near 0, where the quotient's derivatives cancel, it is a Taylor series."""
    x = as_variable(x)
    angle = widened(x) * math.pi
    is_near = abs(angle) < 0.25
    square, far = choose(is_near, angle, 0) ** 2, choose(is_near, 1, angle)
    series = 1 - square / 110
    for divisor in (72, 42, 20, 6):
        series = 1 - square / divisor * series
    return cast_to(choose(is_near, series, apply("sin", far) / far), float_dtype(x))


def digamma(x: Tensor, name: str | None = None) -> Variable:
    x = as_variable(x)
    return functions.digamma(cast_to(x, float_dtype(x)))


def isposinf(x: Tensor, name: str | None = None) -> Variable:
    return as_variable(x) == math.inf


def isneginf(x: Tensor, name: str | None = None) -> Variable:
    return as_variable(x) == -math.inf


def nan_to_num(
    x: Tensor,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    name: str | None = None,
) -> Variable:
    """By default the infinities become the dtype's largest and smallest numbers."""
    x = as_variable(x)
    if x.dtype not in FLOATS:
        return x.clone()
    limits = finfo(x.dtype)
    result = choose(apply("isnan", x), as_number(nan, "nan"), x)
    result = choose(isposinf(x), limits.max if posinf is None else as_number(posinf, "posinf"), result)
    return choose(isneginf(x), limits.min if neginf is None else as_number(neginf, "neginf"), result)


def bitwise_invert(x: Tensor, out: None = None, name: str | None = None) -> Variable:
    refuse("bitwise_invert", "use the result", out=out)
    return ~as_variable(x)


def bitwise_left_shift(
    x: Operand, y: Operand, is_arithmetic: bool = True, out: None = None, name: str | None = None
) -> Variable:
    """Arithmetic and logical shifts to the left are the same."""
    refuse("bitwise_left_shift", "use the result", out=out)
    return builder.elementwise("shift_left", x, y)


def bitwise_right_shift(
    x: Operand, y: Operand, is_arithmetic: bool = True, out: None = None, name: str | None = None
) -> Variable:
    """An arithmetic shift brings in copies of the sign bit, and a logical one zeros."""
    refuse("bitwise_right_shift", "use the result", out=out)
    x, y = as_tensors(x, y)
    # The width of `x` decides which bits come in, so a wider count must not widen it. 64 leaves no bit.
    dtype = promote(x.dtype, dtype_of_result(x, y))
    y = clip(cast_to(y, INT64), -1, 64) if may_wrap(y.dtype, dtype) else y
    x, y = cast_to(x, dtype), cast_to(y, dtype)
    logical = apply("shift_right", x, y)
    return choose(x < 0, ~apply("shift_right", ~x, y), logical) if is_arithmetic else logical


def increment(x: Variable, value: float = 1.0, name: str | None = None) -> Variable:
    """Adds `value` to the one element of `x`, in place, and returns `x`."""
    if not isinstance(x, Variable):
        raise TypeError(f"increment changes a variable in place, but got {type(x).__name__}")
    require_dtype(x.meta, NUMBERS, "the input of increment")
    rule = "increment needs a tensor of exactly one element"
    if any(size not in (1, -1) for size in x.shape):
        raise ValueError(f"{rule}, but got {x!r}")
    value = as_number(value, "value")
    single = apply("require_shape", x, shape=(1,) * x.ndim, rule=rule) if -1 in x.shape else x
    builder.append_op("assign", [single + (value if x.dtype in FLOATS else int(value))], {}, [x])
    return x


def diff(
    x: Tensor,
    n: SupportsIndex = 1,
    axis: SupportsIndex = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
    name: str | None = None,
) -> Variable:
    """Each element less the one before it, `n` times over. For booleans, whether the two differ."""
    x, n = as_variable(x), as_integer(n, "n")
    axis = sizes.normalize_axis(as_integer(axis, "axis"), x.ndim)
    if n < 1:
        raise ValueError(f"diff needs n >= 1, but it is {n}")
    if prepend is not None or append is not None:
        x = concat([each for each in (prepend, x, append) if each is not None], axis)
    for _ in range(n):
        later = apply("slice", x, axis=axis, start=1, end=None, step=1)
        earlier = apply("slice", x, axis=axis, start=None, end=-1, step=1)
        x = later ^ earlier if x.dtype == BOOL else later - earlier
    return x


def multiplex(inputs: Sequence[Tensor], index: Tensor, name: str | None = None) -> Variable:
    """Row i of the result is row i of `inputs[index[i]]`."""
    if not isinstance(inputs, list | tuple) or len(inputs) < 2:
        raise ValueError("multiplex needs a list of at least two tensors")
    (first, *others), index = map(as_variable, inputs), as_variable(index, "the index")
    require_dtype(index.meta, INTEGERS, "the index")
    if not first.ndim or not index.ndim or index.shape[1:] not in ([], [1], [-1]):
        raise ValueError(f"multiplex needs an index of shape [rows, 1], but got {index!r} for {first!r}")
    rows = (builder.size_of(first, 0), *[1] * (index.ndim - 1))
    index = apply("require_shape", index, shape=rows, rule="multiplex needs one index for each row")
    is_valid = (index >= 0) & (index < len(inputs))
    index = apply("require_elements", index, is_valid, rule=f"an index must be in [0, {len(inputs)})")
    index, result = apply("unsqueeze", flatten(index), axes=(1,) * (first.ndim - 1)), first
    for number, other in enumerate(others, 1):
        other = with_shape_of(other, first, "multiplex needs tensors of the same shape")
        result = choose(index == number, other, result)
    return result


def isclose(
    x: Tensor,
    y: Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Variable:
    """Whether |x - y| <= atol + rtol * |y|. An infinity is close only to itself."""
    x, y = (cast_to(each, FLOAT64) for each in as_tensors(x, y))
    distance = abs(x - y)
    is_near = distance <= abs(y) * as_number(rtol, "rtol") + as_number(atol, "atol")
    result = (x == y) | (is_near & apply("isfinite", distance))
    return result | (apply("isnan", x) & apply("isnan", y)) if equal_nan else result


def allclose(
    x: Tensor,
    y: Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Variable:
    return all(isclose(x, y, rtol, atol, equal_nan))


def equal_all(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    """Whether the two have the same shape and the same elements."""
    x, y = as_variable(x), as_variable(y)
    if x.meta.shape == y.meta.shape:
        return all(x == y)
    if not sizes.same_shape(x.meta.shape, y.meta.shape):
        return builder.full((), False, BOOL)
    # The shapes may turn out to differ, which must be neither an error nor a broadcast.
    count = minimum(numel(x), numel(y))
    first, second = (apply("slice", flatten(each), axis=0, start=None, end=count, step=1) for each in (x, y))
    return all(shape(x) == shape(y)) & all(first == second)


def is_empty(x: Tensor, name: str | None = None) -> Variable:
    return numel(x) == 0


def rank(input: Tensor) -> Variable:
    return builder.full((), as_variable(input).ndim, INT32)


def is_tensor(x: object) -> bool:
    return isinstance(x, Variable)


def is_floating_point(x: Tensor) -> bool:
    return as_variable(x).dtype in FLOATS


def is_integer(x: Tensor) -> bool:
    return as_variable(x).dtype in INTEGERS


def broadcast_shapes(*shapes: Sequence[SupportsIndex]) -> list[int]:
    """-1 stands for a size that is known only at run time."""
    given = [as_integers(each, "each size in a shape") for each in shapes]
    if any(size < -1 for each in given for size in each):
        raise ValueError(f"no size can be below -1, but the shapes are {shapes}")
    symbolic = (tuple(sizes.unknown_size() if size == -1 else size for size in each) for each in given)
    return [size if isinstance(size, int) else -1 for size in sizes.broadcast_shapes(*symbolic)]


def broadcast_shape(x_shape: Sequence[SupportsIndex], y_shape: Sequence[SupportsIndex]) -> list[int]:
    return broadcast_shapes(x_shape, y_shape)


class FloatLimits(NamedTuple):
    min: float
    max: float
    eps: float
    resolution: float
    smallest_normal: float
    tiny: float
    bits: int
    dtype: str


class IntegerLimits(NamedTuple):
    min: int
    max: int
    bits: int
    dtype: str


def finfo(dtype: Any) -> FloatLimits:
    if (dtype := as_dtype(dtype)) not in FLOATS:
        raise ValueError(f"finfo needs a float dtype, but got {dtype}; use iinfo for integers")
    untyped: Any = ml_dtypes.finfo  # Unlike NumPy's, it knows bfloat16.
    limits = untyped(dtype)
    lowest, highest, eps, tiny = map(float, (limits.min, limits.max, limits.eps, limits.tiny))
    return FloatLimits(lowest, highest, eps, 10.0**-limits.precision, tiny, tiny, limits.bits, dtype.name)


def iinfo(dtype: Any) -> IntegerLimits:
    if (dtype := as_dtype(dtype)) not in INTEGERS:
        raise ValueError(f"iinfo needs an integer dtype, but got {dtype}; use finfo for floats")
    limits = np.iinfo(dtype)
    return IntegerLimits(limits.min, limits.max, limits.bits, dtype.name)
