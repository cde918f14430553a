"""The operations of `graph.ir.formula`, on scalars and vectors alike."""

import operator
from collections.abc import Callable

import numpy as np

from oarlock.graph.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    HALVES,
    INT16,
    INT32,
    INTEGERS,
    WIDE_FLOATS,
    DType,
)
from oarlock.kernels.compiler import REDUCTIONS
from oarlock.kernels.cpu.codegen.builder import Register, Variable
from oarlock.kernels.cpu.codegen.vector_math import vector_function
from oarlock.kernels.cpu.codegen.vector_math.floats import from_c_library

_OPERATIONS: dict[str, Callable[..., Register]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": operator.truediv,
    "modulus": operator.mod,
    "negate": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_right": Register.shift_zeros_in,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Register.equals,
    "where": Register.select,
    "nearest_integer": lambda value: value.intrinsic("rint").astype(INT32),
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint"}
_LEAVES = ("constant", "size", "load", "gather", "position", "check", "cast", "bitcast", *REDUCTIONS)
_CYCLES = {"divide": 4, "sqrt": 5, "gather": 4, "sum": 2, "sum_of_squares": 2, "constant": 0}


def is_slow(kind: str, dtype: DType) -> bool:
    """Whether the operation runs one lane at a time: a call of the C library, or an integer division."""
    is_simple = any(kind in table for table in (_OPERATIONS, _INTRINSICS, _LEAVES))
    return kind in ("quotient", "modulus") or not (is_simple or vector_function(kind, dtype))


def cycles(kind: str, dtype: DType) -> float:
    """The rough cost of an operation on eight elements."""
    if function := vector_function(kind, dtype):
        return function.cycles * (1 if dtype == FLOAT32 else 3)
    return 100 if is_slow(kind, dtype) else _CYCLES.get(kind, 0.7)


def compute(kind: str, dtype: DType, operands: list[Register], converts_float16: bool = False) -> Register:
    if kind in _OPERATIONS:
        return _OPERATIONS[kind](*operands)
    if kind in _INTRINSICS:
        return operands[0].intrinsic(_INTRINSICS[kind])
    if kind == "cast":
        return _cast(operands[0], dtype, converts_float16)
    if kind == "bitcast":
        return operands[0].view(dtype)
    if kind == "pow" and dtype in INTEGERS:
        return _integer_power(*operands[0].function.unify(*operands))
    operands = operands[0].function.unify(*operands)
    function = vector_function(kind, dtype)
    return function.write(*operands) if function else from_c_library(kind, *operands)


def _integer_power(base: Register, exponent: Register) -> Register:
    """By squaring. A negative exponent gives the true result rounded towards zero."""
    function = base.function
    result, square, bits = Variable(base * 0 + 1), Variable(base), Variable(exponent)
    with function.forever() as leave:
        leave.when(~(~bits.value.equals(0)).any())
        result.value = (bits.value & 1).equals(1).select(result.value * square.value, result.value)
        square.value *= square.value
        bits.value = bits.value.shift_zeros_in(1)
    return ((exponent < 0) & ((base > 1) | (base < -1))).select(0, result.value)


def _cast(value: Register, dtype: DType, converts_float16: bool) -> Register:
    if value.dtype in HALVES:
        value = value.convert_float16() if converts_float16 and value.dtype == FLOAT16 else _widen(value)
    if dtype in HALVES:
        value = value.astype(FLOAT32)
        return value.convert_float16() if converts_float16 and dtype == FLOAT16 else _narrow(value, dtype)
    if value.dtype not in WIDE_FLOATS or dtype not in INTEGERS:
        return value.astype(dtype)
    limits = np.iinfo(dtype)
    inside = value.equals(value).select(value.astype(dtype), 0)
    return (value >= limits.max).select(limits.max, (value <= limits.min).select(limits.min, inside))


# Not every target converts 16-bit floats, so these two work on the bits.


def _widen(half: Register) -> Register:
    bits = half.view(INT16).astype(INT32)
    if half.dtype == BFLOAT16:
        return (bits << 16).view(FLOAT32)
    shifted = (bits & 0x7FFF) << 13
    # Multiplying by 2^112 corrects the exponent's bias, and normalises a subnormal on the way.
    magnitude = ((bits & 0x7C00).equals(0x7C00)).select(
        shifted | 0x7F800000, (shifted.view(FLOAT32) * 2.0**112).view(INT32)
    )
    return (magnitude | (bits & -(2**31))).view(FLOAT32)


def _narrow(value: Register, dtype: DType) -> Register:
    """Rounds to nearest, ties to even."""
    bits, is_number = value.view(INT32), value.equals(value)
    if dtype == FLOAT16:
        size = value.intrinsic("fabs")
        magnitude = size.view(INT32)
        normal = ((magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13).at_most(0x7C00)
        # Adding 0.5 leaves a subnormal result's rounded bits at the bottom.
        subnormal = (size + 0.5).view(INT32) - (126 << 23)
        result = is_number.select(
            (size < 2.0**-14).select(subnormal, normal) | ((bits >> 16) & 0x8000), 0x7E00
        )
    else:
        result = is_number.select((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return result.astype(INT16).view(dtype)
