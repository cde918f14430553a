"""Python's operators on a `Variable`, and its few built-in methods. Each appends ops to the current block."""

from collections.abc import Callable
from typing import Any

from oarlock.graph.builder import apply, elementwise, is_operand
from oarlock.graph.dtypes import FLOATS, INT64, as_dtype, promote_with_number
from oarlock.graph.hooks import extend
from oarlock.graph.indexing import assign_item, index_variable
from oarlock.graph.program import Variable


def _unary(op_type: str) -> Callable[[Variable], Variable]:
    return lambda x: apply(op_type, x)


def _binary(op_type: str, reflected: bool = False) -> Callable[[Variable, Any], Any]:
    def method(x: Variable, other: Any) -> Any:
        if not is_operand(other):
            return NotImplemented
        return elementwise(op_type, other, x) if reflected else elementwise(op_type, x, other)

    return method


def _power(x: Variable, exponent: Any) -> Any:
    if isinstance(exponent, int) and x.dtype in FLOATS and 2**24 < abs(exponent) < 2**63:
        # As an attribute it would be rounded to float32, which may turn an odd exponent into an even one.
        exponent = apply("fill_constant", shape=(), value=exponent, dtype=INT64)
    if isinstance(exponent, int | float):
        dtype = promote_with_number(x.dtype, exponent)
        return apply("power", x if dtype == x.dtype else x.astype(dtype), exponent=exponent)
    return _binary("pow")(x, exponent)


def _matmul(x: Any, y: Any) -> Variable:
    return apply("matmul", x, y, transpose_x=False, transpose_y=False)


def _element_count(x: Variable) -> Variable:
    """The number of elements, as a tensor."""
    return apply("count", x, axes=tuple(range(x.ndim)), dtype=INT64)


def _transposed(x: Variable) -> Variable:
    """The tensor with its axes in reverse order."""
    return apply("transpose", x, perm=tuple(reversed(range(x.ndim))))


def astype(self: Variable, dtype: Any) -> Variable:
    return apply("cast", self, dtype=as_dtype(dtype))


def clone(self: Variable) -> Variable:
    return apply("assign", self)


def detach(self: Variable) -> Variable:
    """The same values, through which no gradient flows."""
    result = clone(self)
    result.stop_gradient = True
    return result


extend(
    Variable,
    __add__=_binary("add"),
    __radd__=_binary("add", reflected=True),
    __sub__=_binary("subtract"),
    __rsub__=_binary("subtract", reflected=True),
    __mul__=_binary("multiply"),
    __rmul__=_binary("multiply", reflected=True),
    __truediv__=_binary("divide"),
    __rtruediv__=_binary("divide", reflected=True),
    __floordiv__=_binary("floor_divide"),
    __rfloordiv__=_binary("floor_divide", reflected=True),
    __mod__=_binary("remainder"),
    __rmod__=_binary("remainder", reflected=True),
    __pow__=_power,
    __rpow__=_binary("pow", reflected=True),
    __matmul__=_matmul,
    __rmatmul__=lambda y, x: _matmul(x, y),
    __and__=_binary("bitwise_and"),
    __rand__=_binary("bitwise_and"),
    __or__=_binary("bitwise_or"),
    __ror__=_binary("bitwise_or"),
    __xor__=_binary("bitwise_xor"),
    __rxor__=_binary("bitwise_xor"),
    __lshift__=lambda x, bits: x.bitwise_left_shift(bits),
    __rshift__=lambda x, bits: x.bitwise_right_shift(bits),
    __lt__=_binary("less_than"),
    __le__=_binary("less_equal"),
    __gt__=_binary("greater_than"),
    __ge__=_binary("greater_equal"),
    __eq__=_binary("equal"),
    __ne__=_binary("not_equal"),
    __pos__=clone,
    __neg__=_unary("neg"),
    __abs__=_unary("abs"),
    __invert__=_unary("bitwise_not"),
    __getitem__=index_variable,
    __setitem__=assign_item,
    size=property(_element_count),
    T=property(_transposed),
    astype=astype,
    clone=clone,
    detach=detach,
)
