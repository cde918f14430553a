"""Functions of each element of their broadcast operands."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from oarlock.arguments import Operand, Tensor, as_integer, as_number, as_variable
from oarlock.graph import builder
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    DType,
    as_dtype,
    may_wrap,
    promote,
    promote_all,
    promote_with_number,
    result_dtype,
    shared_range,
)
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_shape

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "add_n",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "ceil",
    "clamp",
    "clip",
    "cos",
    "cosh",
    "div",
    "divide",
    "eq",
    "equal",
    "erf",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "floor_mod",
    "gammaln",
    "ge",
    "greater",
    "greater_equal",
    "greater_than",
    "gt",
    "isfinite",
    "isinf",
    "isnan",
    "le",
    "less",
    "less_equal",
    "less_than",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "maximum",
    "minimum",
    "mod",
    "mul",
    "multiply",
    "ne",
    "neg",
    "negative",
    "not_equal",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "scale",
    "sgn",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "sub",
    "subtract",
    "tan",
    "tanh",
]


class _Unary(Protocol):
    def __call__(self, x: Tensor, name: str | None = None) -> Variable: ...


class _Binary(Protocol):
    def __call__(self, x: Operand, y: Operand, name: str | None = None) -> Variable: ...


def _unary(op_type: str) -> _Unary:
    def function(x: Tensor, name: str | None = None) -> Variable:
        return apply(op_type, x)

    function.__name__ = function.__qualname__ = op_type
    return function


def _binary(op_type: str) -> _Binary:
    def function(x: Operand, y: Operand, name: str | None = None) -> Variable:
        return builder.elementwise(op_type, x, y)

    function.__name__ = function.__qualname__ = op_type
    return function


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_not = _unary("bitwise_not")
ceil = _unary("ceil")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
lgamma = _unary("lgamma")
log = _unary("log")
log1p = _unary("log1p")
log2 = _unary("log2")
log10 = _unary("log10")
logical_not = _unary("logical_not")
neg = _unary("neg")
reciprocal = _unary("reciprocal")
rsqrt = _unary("rsqrt")
sigmoid = _unary("sigmoid")
sign = _unary("sign")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")

add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
floor_divide = _binary("floor_divide")
remainder = _binary("remainder")
equal = _binary("equal")
not_equal = _binary("not_equal")
less_than = _binary("less_than")
less_equal = _binary("less_equal")
greater_than = _binary("greater_than")
greater_equal = _binary("greater_equal")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
mod = floor_mod = remainder
sub, mul, div = subtract, multiply, divide
eq, ne, le, ge = equal, not_equal, less_equal, greater_equal
lt = less = less_than
gt = greater = greater_than
negative, sgn, gammaln = neg, sign, lgamma


def float_dtype(x: Variable) -> DType:
    """The dtype of a function of `x` that has fractions for results."""
    return x.dtype if x.dtype in FLOATS else FLOAT32


def in_dtype(x: Tensor, dtype: Any) -> Variable:
    """For a function's `dtype` argument. None, or the dtype that `x` has, rounds nothing."""
    x = as_variable(x)
    return x if dtype is None or as_dtype(dtype) == x.dtype else x.astype(dtype)


def widened(x: Variable) -> Variable:
    """`x` in at least float32, for a function of several steps that should round to 16 bits only once."""
    return cast_to(x, promote(x.dtype, FLOAT32))


def as_tensors(*operands: Operand) -> list[Variable]:
    """Arrays and numbers become constants."""
    return [as_variable(each, "an operand") for each in builder.as_operands(*operands)]


def dtype_of_result(*tensors: Variable) -> DType:
    return result_dtype((each.dtype, each.ndim) for each in tensors)


def unified(*operands: Operand) -> list[Variable]:
    """The operands in the widest of their dtypes. Unlike in arithmetic, a 0-d tensor counts as any other."""
    tensors = as_tensors(*operands)
    dtype = promote_all(each.dtype for each in tensors)
    return [cast_to(each, dtype) for each in tensors]


def fitted(x: Variable, dtype: DType, what: str) -> Variable:
    """`x` in that dtype. An integer that would wrap round fails the run."""
    if may_wrap(x.dtype, dtype):
        rule = f"{what} must fit in {dtype}, the dtype of the result"
        lowest, highest = shared_range(x.dtype, dtype)
        x = apply("require_elements", x, (x >= lowest) & (x <= highest), rule=rule)
    return cast_to(x, dtype)


def whole_as_integer(number: float) -> float:
    """For an argument that Paddle declares as a float, whose 1.0 must not turn integers into floats."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _extreme(op_type: str, x: Operand, y: Operand) -> Variable:
    first, second = as_tensors(x, y)
    # The op's own rule does every other cast, and the plan can then share it between readers.
    if (first.ndim == 0) != (second.ndim == 0):
        first, second = unified(first, second)
    return apply(op_type, first, second)


def maximum(x: Operand, y: Operand, name: str | None = None) -> Variable:
    return _extreme("maximum", x, y)


def minimum(x: Operand, y: Operand, name: str | None = None) -> Variable:
    return _extreme("minimum", x, y)


def pow(x: Tensor, y: Operand, name: str | None = None) -> Variable:
    return as_variable(x) ** y


def round(x: Tensor, decimals: int = 0, name: str | None = None) -> Variable:
    """Halves go to the even neighbour."""
    x, decimals = as_variable(x), as_integer(decimals, "decimals")
    if decimals == 0 or (decimals > 0 and x.dtype not in FLOATS):
        return apply("round", x)
    wide = x if x.dtype in FLOATS else x.astype(FLOAT64)
    if decimals > 0:
        return apply("round", wide * 10.0**decimals) / 10.0**decimals
    return (apply("round", wide / 10.0**-decimals) * 10.0**-decimals).astype(x.dtype)


def cast(x: Tensor, dtype: Any) -> Variable:
    return as_variable(x).astype(dtype)


def scale(
    x: Tensor,
    scale: float | Variable = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """Integers stay integers, unless the scale is a float tensor or one of the numbers has a fraction."""
    x, bias = as_variable(x), as_number(bias, "bias")
    if not isinstance(scale, Variable):
        factor = as_number(scale, "scale")
        x = _able_to_take(x, factor, bias)
        return activate(apply("scale", x, scale=factor, bias=bias, bias_after_scale=bias_after_scale), act)
    tensor = _as_scalar(scale)
    x = _able_to_take(cast_to(x, dtype_of_result(x, tensor)), bias)
    if x.meta.is_sparse and not bias:
        return activate(x * tensor, act)
    shift = bias if x.dtype in FLOATS else int(bias)
    return activate(x * tensor + shift if bias_after_scale else (x + shift) * tensor, act)


def _able_to_take(x: Variable, *numbers: float) -> Variable:
    return cast_to(x, promote_all(promote_with_number(x.dtype, whole_as_integer(each)) for each in numbers))


def _as_scalar(x: Variable) -> Variable:
    """A tensor of one element as a 0-d one. If it is on the host, it reaches a device by value."""
    return builder.full((), x, x.dtype)


# What an `activation` or `act` argument can name. `nn.functional.activations` registers its functions here.
ACTIVATIONS: dict[str, Callable[[Variable], Variable]] = {}


def activate(x: Variable, activation: str | None) -> Variable:
    """Applies the function of `nn.functional` that an argument names."""
    if activation is None:
        return x
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation {activation!r} is unknown; use one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[activation](x)


def clip(
    x: Tensor, min: Operand | None = None, max: Operand | None = None, name: str | None = None
) -> Variable:
    """NaN stays NaN, and an element that lies on a bound keeps its gradient.

    The result has the dtype that arithmetic would give, where a bound of one element counts as 0-d.
    """
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ValueError(f"clip needs min <= max, but they are {min} and {max}")
    given = {
        side: _as_scalar(bound) if isinstance(bound, Variable) and bound.shape in ([], [1]) else bound
        for side, bound in (("min", min), ("max", max))
        if bound is not None
    }
    x = as_variable(x)
    tensors = [(each.dtype, each.ndim) for each in given.values() if isinstance(each, Variable | np.ndarray)]
    numbers = [
        as_number(each, "a bound") for each in given.values() if not isinstance(each, Variable | np.ndarray)
    ]
    # Even a 0-d `x` counts for more than such a bound.
    dtype = result_dtype([(x.dtype, 1), *tensors])
    dtype = promote_all([dtype, *(promote_with_number(dtype, each) for each in numbers)])
    result = cast_to(apply("assign", x), dtype)
    for side, bound in given.items():
        if isinstance(bound, Variable | np.ndarray):
            bound = _bound_in(result.dtype, as_variable(bound), side)
        result = choose((less_than if side == "min" else greater_than)(result, bound), bound, result)
    return result


def _bound_in(dtype: DType, bound: Variable, side: str) -> Variable:
    """An integer bound that lies beyond the dtype's range on its own side clips nothing."""
    if may_wrap(bound.dtype, dtype):
        lowest, highest = shared_range(bound.dtype, dtype)
        bound = maximum(bound, lowest) if side == "min" else minimum(bound, highest)
    return fitted(bound, dtype, f"clip's {side}")


clamp = clip


def add_n(inputs: Tensor | Sequence[Tensor], name: str | None = None) -> Variable:
    terms = [as_variable(each) for each in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    if not terms or not all(same_shape(term.meta.shape, terms[0].meta.shape) for term in terms):
        raise ValueError(f"add_n needs one or more tensors of the same shape, but got {terms}")
    first, rule = terms[0], "add_n needs tensors of the same shape"
    is_dense = all(term.meta.is_dense for term in terms)
    return sum(
        (with_shape_of(term, first, rule) if is_dense else term for term in terms[1:]), apply("assign", first)
    )
