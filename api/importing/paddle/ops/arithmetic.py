"""Elementwise arithmetic and matmuls."""

import math
from collections.abc import Callable, Sequence

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.dtypes import FLOATS, INDICES, as_dtype
from oarlock.graph.indexing import sizes_of
from oarlock.graph.program import Variable
from oarlock.importing.casts import wrapping_cast
from oarlock.importing.paddle.nodes import Declared
from oarlock.importing.paddle.operands import Number, number
from oarlock.importing.paddle.table import DTypeName, imports

_UNARY = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "expm1"),
    *("floor", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sign", "sin", "sinh", "sqrt"),
    *("square", "tan", "tanh", "trunc", "isfinite", "isinf", "isnan", "logical_not", "bitwise_not"),
)
_BINARY = (
    *("add", "subtract", "multiply", "maximum", "minimum", "remainder", "floor_divide", "fmax", "fmin"),
    *("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal", "atan2"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    "heaviside",
)


def unary(name: str, function: Callable[[Variable], Variable]) -> None:
    @imports(name)
    def importer(x: Variable) -> Variable:
        return function(x)


def _aligned(x: Variable, y: Variable, axis: int) -> tuple[Variable, Variable]:
    """The operand of lower rank starts at the other's `axis`. -1 lines up their ends, as NumPy does."""
    if y.ndim > x.ndim:
        return _aligned(y, x, axis)[::-1]
    behind = -1 - axis if axis < 0 else x.ndim - axis - y.ndim
    if not -y.ndim <= behind <= x.ndim - y.ndim:
        raise ValueError(f"{y.meta} cannot start at axis {axis} of {x.meta}")
    if behind < 0:
        return x, apply("squeeze", y, axes=tuple(range(y.ndim + behind, y.ndim)))
    return x, tensor.unsqueeze(y, [-1] * behind) if behind and y.ndim else y


def _binary(name: str, function: Callable[[Variable, Variable], Variable]) -> None:
    @imports(name)
    def importer(x: Variable, y: Variable, *, axis: int = -1) -> Variable:
        return function(*_aligned(x, y, axis))


for _name in _UNARY:
    unary(_name, getattr(tensor, _name))
for _name in _BINARY:
    _binary(_name, getattr(tensor, _name))
_binary("elementwise_pow", tensor.pow)


@imports("divide")
def divide(x: Variable, y: Variable, *, axis: int = -1, types: Sequence[Declared]) -> Variable:
    """Where the file declares an integer quotient, it is rounded towards 0."""
    x, y = _aligned(x, y, axis)
    if x.dtype in FLOATS or y.dtype in FLOATS or (types and "int" not in types[0].dtype):
        return x / y
    return apply("trunc_divide", x, y)


@imports("round")
def round_(x: Variable, *, decimals: int = 0) -> Variable:
    return tensor.round(x, decimals)


@imports("cast")
def cast(x: Variable, *, dtype: DTypeName) -> Variable:
    return wrapping_cast(x, as_dtype(dtype))


@imports("scale")
def scale(x: Variable, scale: Number = 1.0, *, bias: float = 0.0, bias_after_scale: bool = True) -> Variable:
    """The scale and the bias take the dtype of `x`, so for integers they are rounded towards 0."""
    factor = number(scale, "the scale")
    if isinstance(factor, Variable):
        factor = cast_to(factor, x.dtype)
    elif (factor, bias) == (1, 0):
        return x
    elif x.dtype not in INDICES:
        return apply("scale", x, scale=factor, bias=bias, bias_after_scale=bool(bias_after_scale))
    else:
        # Paddle computes sizes with this op. Our arithmetic operators keep them symbolic, and `scale` does
        # not.
        factor = int(factor)
    shift = bias if x.dtype in FLOATS else int(bias)
    return x * factor + shift if bias_after_scale else (x + shift) * factor  # type: ignore[no-any-return]


@imports("increment")
def increment(x: Variable, *, value: float = 1.0) -> Variable:
    return scale(x, bias=value)


@imports("pow")
def pow_(x: Variable, exponent: Number | None = None, *, y: float = 1.0) -> Variable:
    """The exponent takes the dtype of `x`, so for integers it is rounded towards 0."""
    power = y if exponent is None else number(exponent, "the exponent")
    if isinstance(power, Variable):
        return x ** cast_to(power, x.dtype)
    is_whole = isinstance(power, float) and power.is_integer() and abs(power) < 2**31
    return x ** (int(power) if is_whole or x.dtype not in FLOATS else power)


@imports("clip")
def clip(x: Variable, low: Number, high: Number) -> Variable:
    """Paddle writes the limit of the dtype, or of a narrower one, for a bound that was left out."""
    bounds = [number(each, "a bound") for each in (low, high)]
    if x.dtype not in FLOATS:
        limit = 2 ** (8 * x.dtype.itemsize - 1)
        bounds = [
            (int(each) if math.fabs(each) < limit else None) if isinstance(each, float) else each
            for each in bounds
        ]
    least, most = (cast_to(each, x.dtype) if isinstance(each, Variable) else each for each in bounds)
    return tensor.clip(x, least, most)


@imports("where")
def where(condition: Variable, x: Variable, y: Variable) -> Variable:
    return apply("where", condition, x, y)


@imports("masked_fill")
def masked_fill(x: Variable, mask: Variable, value: Variable) -> Variable:
    return tensor.masked_fill(x, mask, value)


@imports("add_n")
def add_n(terms: list[Variable]) -> Variable:
    return tensor.add_n(terms)


@imports("matmul")
def matmul(
    x: Variable, y: Variable, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Variable:
    return scale(tensor.matmul(x, y, bool(transpose_x), bool(transpose_y)), alpha)


@imports("mul")
def mul(x: Variable, y: Variable, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Variable:
    """A matmul of the operands flattened to matrices, whose rows are their first `num_col_dims` axes."""
    matrix = tensor.flatten(tensor.flatten(y, y_num_col_dims), 0, y_num_col_dims - 1)
    product = tensor.flatten(x, x_num_col_dims) @ matrix
    return (
        product
        if y.ndim == y_num_col_dims + 1
        else tensor.unflatten(product, -1, sizes_of(y, y_num_col_dims))
    )


@imports("bmm")
def bmm(x: Variable, y: Variable) -> Variable:
    return tensor.bmm(x, y)


@imports("dot")
def dot(x: Variable, y: Variable) -> Variable:
    return tensor.dot(x, y)


@imports("einsum")
def einsum(operands: list[Variable], *, equation: str) -> Variable:
    return tensor.einsum(equation, *operands)
