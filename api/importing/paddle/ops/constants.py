"""Constants, ranges and sizes."""

from typing import Any

import numpy as np

from oarlock import tensor
from oarlock.graph import builder
from oarlock.graph.builder import cast_to
from oarlock.graph.dtypes import INT32, INT64, INTEGERS, DType, as_dtype
from oarlock.graph.program import Variable
from oarlock.importing.model import constant
from oarlock.importing.paddle.operands import Number, Sizes, number, sizes
from oarlock.importing.paddle.table import DTypeName, Ints, imports


def _filled(shape: Any, value: Number, dtype: DType) -> Variable:
    element = number(value, "the value")
    if isinstance(element, float) and dtype in INTEGERS:
        # As a double, the largest int64 is rounded up.
        element = min(int(element), np.iinfo(dtype).max)
    return builder.full(shape, element, dtype)


@imports("full")
def full(*, shape: Ints, value: float, dtype: DTypeName) -> Variable:
    return _filled(shape, value, as_dtype(dtype))


@imports("full_with_tensor")
def full_with_tensor(value: Number, shape: Sizes, *, dtype: DTypeName) -> Variable:
    return _filled(sizes(shape, "a shape"), value, as_dtype(dtype))


@imports("full_like")
def full_like(x: Variable, value: Number, *, dtype: DTypeName | None = None) -> Variable:
    return _filled(builder.shape_of(x), value, as_dtype(dtype or x.dtype))


@imports("full_batch_size_like")
def full_batch_size_like(
    x: Variable,
    value: Number,
    *,
    shape: Ints,
    dtype: DTypeName,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Variable:
    wanted = list(shape)
    wanted[output_dim_idx] = builder.size_of(x, input_dim_idx)
    return _filled(wanted, value, as_dtype(dtype))


@imports("full_int_array")
def full_int_array(*, value: Ints, dtype: DTypeName) -> Variable:
    return constant(np.array(value, dtype))


@imports("listed_values")
def listed_values(values: tuple[float, ...], *, shape: Ints, dtype: DTypeName) -> Variable:
    return constant(np.array(values, dtype).reshape(shape))


@imports("assign_value")
def assign_value(
    overwritten: Variable | None = None, *, values: tuple[float, ...], shape: Ints, dtype: DTypeName
) -> Variable:
    return listed_values(values, shape=shape, dtype=dtype)


@imports("arange")
def arange(start: Variable, end: Variable, step: Variable, *, dtype: DTypeName | None = None) -> Variable:
    first, last, stride = (number(each, "a bound") for each in (start, end, step))
    return tensor.arange(first, last, stride, dtype or start.dtype)


@imports("shape")
def shape32(x: Variable) -> Variable:
    return cast_to(tensor.shape(x), INT32)


@imports("shape64")
def shape64(x: Variable) -> Variable:
    return cast_to(tensor.shape(x), INT64)


@imports("numel")
def numel(x: Variable) -> Variable:
    return tensor.numel(x)
