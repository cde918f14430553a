"""Ops that create, move and pick elements without computing with them."""

import itertools
import math
from typing import Any

import numpy as np

from oarlock.graph.dtypes import ALL, INT64, DType, exact_number
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.gathering import INDEX_ERROR
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.elementwise import converted
from oarlock.kernels.reference.registration import array_kernel, as_index, store
from oarlock.kernels.registry import register_kernel


@array_kernel("fill_constant", ALL)
def fill_constant(
    context: DeviceContext, out: TensorMeta, tensor: Any, *, value: Any, dtype: DType, **_: Any
) -> Any:
    if isinstance(tensor, np.generic):
        return context.xp.full((), converted(np, np.asarray(tensor), dtype).astype(dtype)[()], dtype)
    if tensor is not None:
        return converted(context.xp, tensor.reshape(()), dtype)
    number = exact_number(value, dtype)
    # CuPy's fill stores +0.0 for -0.0.
    negative_zero = number == 0 and math.copysign(1, number) < 0
    return -context.xp.zeros(()) if negative_zero else context.xp.full((), number, dtype)


@register_kernel("shape", "cpu", [INT64])
def shape(context: DeviceContext, out: TensorMeta, x: TensorMeta) -> Array:
    return store(context, out, x.shape)


@array_kernel("count", ALL)
def count(context: DeviceContext, out: TensorMeta, x: Any, *, axes: tuple[int, ...], dtype: DType) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def _reshape(context: DeviceContext, out: TensorMeta, x: Array, *_: Any, **__: Any) -> Array:
    return x.reshape(out.shape)


for _op in (
    "assign",
    "require_shape",
    "transfer_layout",
    "reshape",
    "reshape_like",
    "flatten",
    "squeeze",
    "unsqueeze",
):
    array_kernel(_op, ALL)(_reshape)


@array_kernel("transpose", ALL)
def transpose(context: DeviceContext, out: TensorMeta, x: Array, *, perm: tuple[int, ...]) -> Array:
    return x.transpose(perm)


@array_kernel("expand", ALL)
def expand(context: DeviceContext, out: TensorMeta, x: Array, *, shape: Any) -> Array:
    return x


def _along(rank: int, axis: int, index: Any = None, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return (*[slice(None)] * (axis % rank), slice(start, end, step) if index is None else index, ...)


def _read_window(context: DeviceContext, out: TensorMeta, x: Array, **window: Any) -> Array:
    return x[_along(x.ndim, **window)]


def _write_window(
    context: DeviceContext, out: TensorMeta, x: Array, like: TensorMeta, **window: Any
) -> Array:
    result = store(context, out, 0)
    result[_along(out.rank, **window)] = x
    return result


for _op in ("slice", "select"):
    array_kernel(_op, ALL)(_read_window)
    register_kernel(f"un{_op}", dtypes=ALL)(_write_window)


@array_kernel("concat", ALL)
def concat(context: DeviceContext, out: TensorMeta, parts: list[Array], *, axis: int) -> Array:
    return context.xp.concatenate(parts, axis)


@array_kernel("split_like", ALL)
def split_like(context: DeviceContext, out: list[Any], x: Array, parts: Any, *, axis: int) -> list[Array]:
    edges = itertools.accumulate((meta.shape[axis] for meta in out), initial=0)
    return [x[_along(x.ndim, axis, start=start, end=end)] for start, end in itertools.pairwise(edges)]


def _checked(context: DeviceContext, index: Array, size: int) -> Array:
    index = as_index(context, index)
    context.check_indices((index >= -size) & (index < size), index, size, INDEX_ERROR)
    return index


@array_kernel("gather", ALL)
def gather(context: DeviceContext, out: TensorMeta, x: Array, index: Array, *, axis: int) -> Any:
    index = _checked(context, index, x.shape[axis])
    return context.xp.take(x, index, axis) if out.size else 0


@register_kernel("index_add")
def index_add(
    context: DeviceContext, out: TensorMeta, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    index, result = _checked(context, index, x.shape[axis]), store(context, out, x)
    if updates.size:
        flat = updates.reshape((*x.shape[: axis % x.ndim], index.size, *x.shape[axis % x.ndim + 1 :]))
        context.xp.add.at(result, _along(x.ndim, axis, index.ravel())[:-1], flat)
    return result
