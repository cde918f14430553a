"""Functions of each element of their broadcast operands."""

from collections.abc import Sequence
from typing import Any, Protocol

from oarlock.arguments import Operand, Tensor, as_integer, as_number, as_variable
from oarlock.graph import builder
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT64, FLOATS
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.sizes import same_shape
from oarlock.graph.variable import Variable

__all__ = [
    "abs",
    "add",
    "add_n",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "ceil",
    "clip",
    "cos",
    "divide",
    "equal",
    "erf",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "floor_mod",
    "greater_equal",
    "greater_than",
    "isfinite",
    "isinf",
    "isnan",
    "less_equal",
    "less_than",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "mod",
    "multiply",
    "neg",
    "not_equal",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "scale",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "where",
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
bitwise_not = _unary("bitwise_not")
ceil = _unary("ceil")
cos = _unary("cos")
erf = _unary("erf")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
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
maximum = _binary("maximum")
minimum = _binary("minimum")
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
    x, bias = as_variable(x), as_number(bias, "bias")
    if not isinstance(scale, Variable):
        factor = as_number(scale, "scale")
        return activate(apply("scale", x, scale=factor, bias=bias, bias_after_scale=bias_after_scale), act)
    tensor = builder.full((), scale, x.dtype)
    if x.meta.is_sparse and not bias:
        return activate(x * tensor, act)
    shift = builder.full((), bias, x.dtype)
    return activate(x * tensor + shift if bias_after_scale else (x + shift) * tensor, act)


def activate(x: Variable, activation: str | None) -> Variable:
    """Applies the function of `nn.functional` that an argument names."""
    from oarlock.nn.functional.activations import ACTIVATIONS  # That module imports this one.

    if activation is None:
        return x
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation {activation!r} is unknown; use one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[activation](x)


def where(
    condition: Tensor, x: Operand | None = None, y: Operand | None = None, name: str | None = None
) -> Variable:
    if x is None or y is None:
        raise NotImplementedError("where does not support a condition alone; pass both x and y")
    return choose(as_variable(condition, "the condition"), x, y)


def clip(
    x: Tensor, min: Operand | None = None, max: Operand | None = None, name: str | None = None
) -> Variable:
    """NaN stays NaN, and an element that lies on a bound keeps its gradient."""
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ValueError(f"clip needs min <= max, but they are {min} and {max}")
    result = apply("assign", x)
    for bound, is_beyond in ((min, less_than), (max, greater_than)):
        if isinstance(bound, Variable):
            bound = builder.full((), bound, result.dtype) if bound.shape in ([], [1]) else bound
        if bound is not None:
            result = choose(is_beyond(result, bound), bound, result)
    return result


def add_n(inputs: Tensor | Sequence[Tensor], name: str | None = None) -> Variable:
    terms = [as_variable(each) for each in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    if not terms or not all(same_shape(term.meta.shape, terms[0].meta.shape) for term in terms):
        raise ValueError(f"add_n needs one or more tensors of the same shape, but got {terms}")
    first, rule = terms[0], "add_n needs tensors of the same shape"
    is_dense = all(term.meta.is_dense for term in terms)
    return sum(
        (with_shape_of(term, first, rule) if is_dense else term for term in terms[1:]), apply("assign", first)
    )
