"""Elementwise ops and matmuls.

Exporters also compute shapes with these. Where the operands' elements are tracked symbolically, an importer
uses only ops that preserve that, so the sizes stay symbolic and no run has to pause to read one.
"""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT64,
    LONG_INTEGERS,
    UINT64,
    WIDE_FLOATS,
    WIDE_UNSIGNED,
    DType,
    exact_number,
    promote,
)
from oarlock.graph.indexing import sizes_of
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Size, is_never_negative
from oarlock.importing.casts import wrapping_cast
from oarlock.importing.model import constant
from oarlock.importing.values import known, known_number
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import imports
from oarlock.tensor.contraction import case_sensitive_einsum

# Each row adds ops to the program, and so time to its first run.
_MOST_DETERMINANT_ROWS = 64
_UNARY: dict[str, Callable[..., Variable]] = {
    "Abs": tensor.abs,
    "Acos": tensor.acos,
    "Acosh": tensor.acosh,
    "Asin": tensor.asin,
    "Asinh": tensor.asinh,
    "Atan": tensor.atan,
    "Atanh": tensor.atanh,
    "BitwiseNot": tensor.bitwise_not,
    "Ceil": tensor.ceil,
    "Cos": tensor.cos,
    "Cosh": tensor.cosh,
    "Exp": tensor.exp,
    "Expm1": tensor.expm1,
    "Floor": tensor.floor,
    "IsNaN": tensor.isnan,
    "Log": tensor.log,
    "Log1p": tensor.log1p,
    "Neg": tensor.neg,
    "Not": tensor.logical_not,
    "Reciprocal": tensor.reciprocal,
    "Round": tensor.round,
    "Sign": tensor.sign,
    "Sin": tensor.sin,
    "Sinh": tensor.sinh,
    "Sqrt": tensor.sqrt,
    "Tan": tensor.tan,
    "Tanh": tensor.tanh,
}
_BINARY: dict[str, Callable[..., Variable]] = {
    "Add": tensor.add,
    "And": tensor.logical_and,
    "BitwiseAnd": tensor.bitwise_and,
    "BitwiseOr": tensor.bitwise_or,
    "BitwiseXor": tensor.bitwise_xor,
    "Greater": tensor.greater_than,
    "GreaterOrEqual": tensor.greater_equal,
    "Less": tensor.less_than,
    "LessOrEqual": tensor.less_equal,
    "Mul": tensor.multiply,
    "Or": tensor.logical_or,
    "Sub": tensor.subtract,
    "Xor": tensor.logical_xor,
}


def unary(function: Callable[[Variable], Variable]) -> Callable[[Variable], Variable]:
    """An importer with one input and no attributes, whatever else `function` may take."""
    return lambda x: function(x)


def _binary(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda first, *others: functools.reduce(function, others, first)


for _name, _function in _UNARY.items():
    imports(_name)(unary(_function))
for _name, _function in _BINARY.items():
    imports(_name)(_binary(_function))
for _name, _function in {"Max": tensor.maximum, "Min": tensor.minimum, "Sum": tensor.add}.items():
    imports(_name)(_variadic(_function))


def _are_tracked(*operands: Variable) -> bool:
    return all(each.meta.contents is not None for each in operands)


@imports("Div")
def divide(a: Variable, b: Variable) -> Variable:
    """Integers are rounded towards 0."""
    return a / b if a.dtype in FLOATS else apply("trunc_divide", a, b)


@imports("Mod")
def modulo(a: Variable, b: Variable, *, fmod: bool = False) -> Variable:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    if not fmod:
        return a % b
    return tensor.copysign(abs(a) % abs(b), a) if a.dtype in FLOATS else a - divide(a, b) * b


def _power_dtype(base: DType, exponent: DType) -> DType:
    """A dtype that holds both operands. In float32 an odd exponent above 2**24 would become even."""
    if {base.kind, exponent.kind} == {"i", "u"} and UINT64 in (base, exponent):
        return base if base == UINT64 else INT64
    if (base in FLOATS) == (exponent in FLOATS):
        return promote(base, exponent)
    return FLOAT64 if exponent in (*FLOATS, *LONG_INTEGERS) else promote(base, FLOAT32)


def _holds(dtype: DType, number: float) -> bool:
    if dtype in FLOATS:
        return exact_number(number, dtype) == number
    return isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


@imports("Pow")
def power(x: Variable, y: Variable) -> Variable:
    """The result has the dtype of the base."""
    if y.ndim <= x.ndim and (exponent := known_number(y)) is not None and _holds(x.dtype, exponent):
        return x**exponent
    dtype = _power_dtype(x.dtype, y.dtype)
    result = wrapping_cast(cast_to(x, dtype) ** cast_to(y, dtype), x.dtype)
    # The cast has made a negative exponent a large one.
    return tensor.where((y < 0) & (x > 1), 0, result) if dtype == UINT64 and y.dtype.kind == "i" else result


@imports("Erf")
def erf(x: Variable) -> Variable:
    return cast_to(tensor.erf(x), x.dtype)


@imports("Mean")
def mean(first: Variable, *others: Variable) -> Variable:
    return cast_to(sum(map(widened, others), widened(first)) / (len(others) + 1), first.dtype)


@imports("BitShift")
def shift(x: Variable, y: Variable, *, direction: Literal["LEFT", "RIGHT"]) -> Variable:
    return (tensor.bitwise_left_shift if direction == "LEFT" else tensor.bitwise_right_shift)(x, y)


@imports("BitCast")
def bitcast(x: Variable, *, to: int) -> Variable:
    if (dtype := dtype_of(to)).itemsize != x.dtype.itemsize:
        raise TypeError(f"it cannot read {x.dtype} as {dtype}, which has another width")
    if dtype != x.dtype and (dtype in HALVES or x.dtype in HALVES):
        raise NotImplementedError("16-bit floats")
    if (dtype in FLOATS) == (x.dtype in FLOATS):
        return x.astype(dtype)
    if x.dtype in FLOATS:
        return cast_to(apply("bitcast", x), dtype)
    return apply("bitcast", cast_to(x, np.dtype(f"i{dtype.itemsize}")))


@imports("IsInf")
def is_infinite(x: Variable, *, detect_negative: bool = True, detect_positive: bool = True) -> Variable:
    if detect_negative and detect_positive:
        return tensor.isinf(x)
    if detect_negative or detect_positive:
        return tensor.isneginf(x) if detect_negative else tensor.isposinf(x)
    return tensor.zeros_like(x, "bool")


def _compare_sizes(first: Size, second: Size) -> bool | None:
    """Whether they are equal, or None if that depends on the run."""
    difference = first - second
    if isinstance(difference, int):
        return difference == 0
    return False if any(is_never_negative(gap - 1) for gap in (difference, -difference)) else None


@imports("Equal")
def equal(a: Variable, b: Variable) -> Variable:
    """Folds comparisons of symbolic sizes, by which PyTorch finds the -1 entries of an Expand's shape."""
    result = a == b
    # `known` also records the constants that the answer relies on. If both are known, no folding is needed.
    if _are_tracked(a, b) and any([known(a) is None, known(b) is None]):
        pairs = np.broadcast(np.array(a.meta.contents, object), np.array(b.meta.contents, object))
        if None not in (answers := [_compare_sizes(*pair) for pair in pairs]):
            return constant(np.array(answers, bool).reshape(result.shape))
    return result


def _tracked_truth(condition: Variable) -> Variable | None:
    """The condition as integers whose contents are tracked, if it follows from sizes."""
    if not condition.meta.is_tiny or condition.ndim > 1:
        return None
    if (value := known(condition)) is not None:
        return constant(value.astype("int64"))
    operator = condition.op
    if operator is None or operator.type != "equal" or not _are_tracked(*operator.input_variables):
        return None
    a, b = operator.input_variables
    sign = tensor.maximum(tensor.minimum(a - b, 1), -1)
    return 1 - sign * sign


@imports("Where")
def where(condition: Variable, x: Variable, y: Variable) -> Variable:
    if _are_tracked(x, y) and (truth := _tracked_truth(condition)) is not None:
        truth = cast_to(truth, x.dtype)
        return x * truth + y * (1 - truth)
    return tensor.where(condition, x, y)


@imports("Clip")
def clip_to_attributes(x: Variable, *, min: float | None = None, max: float | None = None) -> Variable:
    """The defaults are the limits of float32, whatever the input's dtype."""
    return _clipped(x, min, max, FLOAT32)


@imports("Clip", since=11)
def clip(x: Variable, low: Variable | None = None, high: Variable | None = None) -> Variable:
    def bound(given: Variable | None) -> Variable | float | None:
        if given is None:
            return None
        return given.reshape([]) if (number := known_number(given)) is None else number

    return _clipped(x, bound(low), bound(high), x.dtype)


def _clipped(
    x: Variable, low: Variable | float | None, high: Variable | float | None, limits: DType
) -> Variable:
    """Where the bounds cross, the upper one wins. A missing bound is the finite limit of `limits`."""
    if _are_tracked(x):
        x = x if low is None else tensor.maximum(x, low)
        return x if high is None else tensor.minimum(x, high)
    if isinstance(low, int | float) and isinstance(high, int | float):
        low = min(low, high)
        if x.dtype in WIDE_FLOATS and low <= high:
            return apply("clip", x, low=low, high=high)
    if x.dtype not in FLOATS:
        return tensor.clip(x, low, high)
    largest = float(tensor.finfo(limits).max)
    # Two steps, since `clip` refuses bounds that cross.
    raised = tensor.clip(x, min=-largest if low is None else low)
    return tensor.clip(raised, max=largest if high is None else high)


def _signed(x: Variable) -> Variable:
    """For a matmul, which has no unsigned kernels. The low bits of its result are the same."""
    return x.astype(INT64) if x.dtype in WIDE_UNSIGNED else x


@imports("MatMul")
def matmul(a: Variable, b: Variable) -> Variable:
    return cast_to(_signed(a) @ _signed(b), a.dtype) if a.dtype in WIDE_UNSIGNED else a @ b


@imports("Gemm")
def gemm(
    a: Variable,
    b: Variable,
    c: Variable | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Variable:
    def scaled(term: Variable, factor: float) -> Variable:
        if factor == 1:
            return term
        return (widened(term) if term.dtype in FLOATS else term.astype(FLOAT64)) * factor

    if b.ndim != 2:
        raise ValueError(f"its second input must be a matrix, but it is {b!r}")
    product = tensor.matmul(_signed(a), _signed(b), bool(transA), bool(transB))
    result = scaled(product.astype(a.dtype) if a.dtype in WIDE_UNSIGNED else product, alpha)
    return cast_to(result if c is None or beta == 0 else result + scaled(c, beta), a.dtype)


@imports("Einsum")
def einsum(first: Variable, *others: Variable, equation: str) -> Variable:
    return cast_to(case_sensitive_einsum(equation, [_signed(each) for each in (first, *others)]), first.dtype)


@imports("Det")
def determinant(x: Variable) -> Variable:
    """Gaussian elimination with partial pivoting, written out column by column."""
    if x.ndim < 2 or (min(x.shape[-2:]) >= 0 and x.shape[-2] != x.shape[-1]):
        raise ValueError(f"its input must hold square matrices, but it is {x!r}")
    if not 0 <= (size := max(x.shape[-2:])) <= _MOST_DETERMINANT_ROWS:
        raise NotImplementedError(f"matrices of unknown size, or of over {_MOST_DETERMINANT_ROWS} rows")
    rest = apply(
        "require_shape", widened(x), shape=[*sizes_of(x, 0, -2), size, size], rule="Det takes squares"
    )
    result = tensor.ones([*sizes_of(x, 0, -2), 1, 1], rest.dtype)
    for rows in range(size, 0, -1):
        chosen = tensor.argmax(abs(rest[..., :1]), -2, keepdim=True)
        top = rest[..., :1, :]
        pivot_row = apply("take_along_axis", rest, tensor.expand_as(chosen, top), axis=x.ndim - 2)
        pivot = pivot_row[..., :1]
        result = result * tensor.where(chosen == 0, pivot, -pivot)
        if rows > 1:
            others = tensor.where(chosen == constant(np.arange(1, rows)[:, None]), top, rest[..., 1:, :])
            factors = others[..., :1] / tensor.where(pivot == 0, 1, pivot)
            rest = others[..., 1:] - factors * pivot_row[..., 1:]
    return cast_to(result[..., 0, 0], x.dtype)
