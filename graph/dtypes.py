"""Element types, which are NumPy's dtypes, and how mixed ones combine.

The rule: operands give the dtype that `result_dtype` says, and none of them loses its fraction or its high
bits on the way. A float may be rounded to a narrower float. An integer that must take a narrower dtype is
checked: a Python number by `exact_number`, and a tensor as the program runs.
"""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

WIDE_UNSIGNED = (UINT16, UINT32, UINT64)
INTEGERS = (UINT8, INT8, INT16, INT32, INT64, *WIDE_UNSIGNED)
BYTES = (UINT8, INT8)
INDICES = (INT32, INT64)
# The integers that float32 does not hold exactly.
LONG_INTEGERS = (*INDICES, UINT32, UINT64)
# The 16-bit floats are stored and moved as they are, but most kernels compute them in float32.
HALVES = (FLOAT16, BFLOAT16)
WIDE_FLOATS = (FLOAT32, FLOAT64)
FLOATS = (*HALVES, *WIDE_FLOATS)
NUMBERS = (*INTEGERS, *FLOATS)
ALL = (BOOL, *NUMBERS)
ARITHMETIC = (BOOL, *INTEGERS, *WIDE_FLOATS)
LARGEST_INT64 = 2**63 - 1
AMBIGUOUS_UINT16 = (
    "the name 'uint16' is ambiguous, since Paddle uses it for bfloat16; "
    "pass oarlock.bfloat16 for floats, or np.dtype('uint16') for integers"
)


def as_dtype(dtype: Any) -> DType:
    """The dtype that a name, a NumPy type or a dtype stands for."""
    if dtype is np.uint16 or (isinstance(dtype, str) and dtype == "uint16"):
        raise TypeError(AMBIGUOUS_UINT16)
    try:
        result: DType | None = None if dtype is None else np.dtype(dtype)
    except TypeError:
        result = None
    if result is None or result not in ALL:
        raise TypeError(f"dtype {dtype!r} is not supported; use one of {names(ALL)}")
    return result


def names(dtypes: Iterable[DType]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def promote(first: DType, second: DType) -> DType:
    """The dtype two tensors are computed in. Unlike in NumPy, an integer never widens a float."""
    if first == second:
        return first
    if first in FLOATS and second in FLOATS:
        return FLOAT64 if FLOAT64 in (first, second) else FLOAT32
    if first in FLOATS or second in FLOATS:
        return first if first in FLOATS else second
    if (dtype := np.promote_types(first, second)) in FLOATS:
        raise TypeError(f"no integer dtype holds both {first} and {second}; cast one of them first")
    return dtype


def accumulator_dtype(dtype: DType) -> DType:
    """The 64-bit dtype that holds every value of `dtype`, in which sums and scans are computed."""
    return FLOAT64 if dtype in FLOATS else UINT64 if dtype == UINT64 else INT64


def shared_range(first: DType, second: DType) -> tuple[int, int]:
    """The lowest and the highest number that both integer types hold."""
    one, other = np.iinfo(first), np.iinfo(second)
    return max(one.min, other.min), min(one.max, other.max)


def promote_all(dtypes: Iterable[DType]) -> DType:
    return functools.reduce(promote, dtypes)


def result_dtype(operands: Iterable[tuple[DType, int]]) -> DType:
    """The dtype that tensors of these dtypes and ranks give together."""
    listed = list(operands)
    widest, shaped = promote_all(dtype for dtype, _ in listed), [dtype for dtype, rank in listed if rank]
    return promote_with_scalar(promote_all(shaped), widest) if shaped else widest


def may_wrap(source: DType, target: DType) -> bool:
    """Whether both are integer types, and `source` has values that `target` lacks."""
    return source in INTEGERS and target in INTEGERS and not np.can_cast(source, target)


def promote_with_scalar(dtype: DType, scalar: DType) -> DType:
    """A 0-d tensor takes the dtype of one with axes, unless it is of a higher kind (bool < int < float)."""
    is_higher = dtype == BOOL or (scalar in FLOATS and dtype not in FLOATS)
    return scalar if is_higher else dtype


def promote_with_number(dtype: DType, number: bool | int | float) -> DType:
    """A Python number takes the tensor's dtype, unless it is of a higher kind (bool < int < float)."""
    if isinstance(number, float) and dtype not in FLOATS:
        return FLOAT32
    if dtype == BOOL and not isinstance(number, bool):
        return INT64
    return dtype


def array_for(numbers: Any, dtype: DType) -> np.ndarray[Any, Any]:
    """`np.asarray` of numbers that are meant for `dtype`. The caller casts the array, or checks it.

    NumPy rounds a list to float64 if only some of its integers are beyond int64.
    """
    array = np.asarray(numbers)
    if dtype == UINT64 and array.dtype == FLOAT64 and not isinstance(numbers, np.ndarray):
        listed = np.asarray(numbers, object)
        if all(0 <= each < 2**64 and each == int(each) for each in listed.flat):
            return listed.astype(UINT64)
    return array


def exact_number(number: Any, dtype: DType) -> bool | int | float:
    """`number` as `dtype` holds it. An integer type refuses what it cannot represent."""
    if dtype == BOOL:
        return bool(number)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return float(dtype.type(float(number)))
    limits = np.iinfo(dtype)
    if not limits.min <= number <= limits.max:
        raise ValueError(f"{number} does not fit in {dtype}, which holds {limits.min} to {limits.max}")
    return int(number)
