"""Scalar formulas: what an op does to one element, stated once and rendered by every code generator.

An `Expression` records the arithmetic done on it. Operands of one operation have the same dtype; a
Python number takes the dtype of the expression it meets.
"""

from typing import Any, TypeAlias

from oarlock.graph.dtypes import BOOL, FLOAT32, INT32, INT64, LARGEST_INT64, UINT64, DType, exact_number
from oarlock.graph.sizes import Size, SymbolicSize

# What `oarlock.ops.formula` offers to custom ops.
__all__ = ["call", "constant", "exp", "isnan", "log", "sqrt", "where"]

Operand: TypeAlias = "Expression | bool | int | float"


class Expression:
    __slots__ = ("detail", "dtype", "kind", "operands")

    def __init__(self, kind: str, dtype: DType, *operands: "Expression", detail: Any = None) -> None:
        self.kind = kind
        self.dtype = dtype
        self.operands = operands
        self.detail = detail

    def astype(self, dtype: DType) -> "Expression":
        return self if dtype == self.dtype else Expression("cast", dtype, self)

    def __add__(self, other: Operand) -> "Expression":
        return call("add", self, other)

    def __sub__(self, other: Operand) -> "Expression":
        return call("subtract", self, other)

    def __rsub__(self, other: Operand) -> "Expression":
        return call("subtract", other, self)

    def __mul__(self, other: Operand) -> "Expression":
        return call("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Expression":
        return call("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Expression":
        return call("divide", other, self)

    def __neg__(self) -> "Expression":
        return call("negate", self)

    def __and__(self, other: Operand) -> "Expression":
        return call("and", self, other)

    def __or__(self, other: Operand) -> "Expression":
        return call("or", self, other)

    def __xor__(self, other: Operand) -> "Expression":
        return call("xor", self, other)

    def __invert__(self) -> "Expression":
        return self ^ (2 ** (8 * self.dtype.itemsize) - 1 if self.dtype.kind == "u" else ~0)

    def __rshift__(self, bits: int) -> "Expression":
        """A logical shift: it shifts zeros in, whatever the sign."""
        return call("shift_right", self, bits)

    def __lt__(self, other: Operand) -> "Expression":
        return _compare("less", self, other)

    def __le__(self, other: Operand) -> "Expression":
        return _compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Expression":
        return _compare("less", other, self)

    def __ge__(self, other: Operand) -> "Expression":
        return _compare("less_equal", other, self)

    def equals(self, other: Operand) -> "Expression":
        return _compare("equal", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an element; use where(condition, a, b)")

    __radd__ = __add__
    __rmul__ = __mul__


def constant(value: Size | float, dtype: DType) -> Expression:
    """A number. A symbolic size reaches the kernel as an argument."""
    if isinstance(value, SymbolicSize):
        return Expression("size", INT64, detail=value).astype(dtype)
    return Expression("constant", dtype, detail=exact_number(value, dtype))


def position() -> Expression:
    """The element's flat index in the result, in row-major order."""
    return Expression("position", INT64)


def _unify(operands: tuple[Operand, ...]) -> list[Expression]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Expression)}
    return [each if isinstance(each, Expression) else constant(each, dtype) for each in operands]


def call(function: str, *operands: Operand) -> Expression:
    """An operation whose result has its operands' dtype.

    Floats: abs sqrt floor ceil rint exp expm1 log log1p log2 log10 tanh erf sin cos tan pow fmod, and
    others that the C library and CUDA have under one name, such as asin, sinh, atan2, hypot and lgamma.
    Integers: quotient and modulus, which truncate and need a divisor that is neither 0 nor -1, and pow.
    """
    unified = _unify(operands)
    return Expression(function, unified[0].dtype, *unified)


def _compare(comparison: str, left: Operand, right: Operand) -> Expression:
    return Expression(comparison, BOOL, *_unify((left, right)))


def where(condition: Expression, if_true: Operand, if_false: Operand) -> Expression:
    choices = _unify((if_true, if_false))
    return Expression("where", choices[0].dtype, condition, *choices)


def isnan(x: Expression) -> Expression:
    return ~x.equals(x)


def exp(x: Expression) -> Expression:
    return call("exp", x)


def one_plus_exp(x: Expression) -> Expression:
    """`exp(x) + 1`. In float32 it may overflow from 88.4 on, where its reciprocal is already subnormal."""
    return call("one_plus_exp", x) if x.dtype == FLOAT32 else exp(x) + 1


def log(x: Expression) -> Expression:
    return call("log", x)


def sqrt(x: Expression) -> Expression:
    return call("sqrt", x)


def nearest_integer(x: Expression) -> Expression:
    """A float32 as int32, with ties to even. Unlike a cast it does not saturate, so the value must fit."""
    return Expression("nearest_integer", INT32, x)


def as_index(x: Expression) -> Expression:
    """An integer as int64. A uint64 saturates, since it would otherwise wrap round to a valid index."""
    return (where(x > LARGEST_INT64, LARGEST_INT64, x) if x.dtype == UINT64 else x).astype(INT64)


def checked(valid: Expression, index: Expression, limit: Size, message: str) -> Expression:
    """Returns `valid`, and fails the run where it is false. `message` has the fields {index} and {limit}."""
    return Expression("check", BOOL, valid, index.astype(INT64), constant(limit, INT64), detail=message)
