"""Reading and writing one element for each index, and replacing a part of a tensor."""

import math
from collections.abc import Callable
from typing import Any

from oarlock.graph.dtypes import ALL, FLOAT64, FLOATS, INDICES, INTEGERS, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.gathering import INDEX_ERROR, range_error
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel, as_index, store
from oarlock.kernels.reference.scans import doubling_shifts
from oarlock.kernels.registry import register_kernel


@array_kernel("checked_index", INTEGERS)
def checked_index(context: DeviceContext, out: Any, index: Array, like: Any, *, axis: int) -> Array:
    index, size = as_index(context, index), like.shape[axis]
    context.check_indices((index >= -size) & (index < size), index, size, INDEX_ERROR)
    return index % max(size, 1)


@array_kernel("in_range", INTEGERS)
def in_range(context: DeviceContext, out: TensorMeta, x: Array, *, limit: int | None, what: str) -> Array:
    x = as_index(context, x)
    valid = x >= 0 if limit is None else (x >= 0) & (x < limit)
    context.check_indices(valid, x, limit or 0, range_error(what, limit))
    return x


def _targets(context: DeviceContext, x: Array, index: Array, axis: int) -> Array:
    """For each index, the number of its element of `x` in row-major order."""
    targets = checked_index(context, None, index, x, axis=axis) * math.prod(x.shape[axis % x.ndim + 1 :])
    for other, size in enumerate(index.shape):
        if other != axis % x.ndim:
            along = context.xp.arange(size).reshape((size, *[1] * (x.ndim - other - 1)))
            targets = targets + along * math.prod(x.shape[other + 1 :])
    return targets.ravel()


@array_kernel("take_along_axis", ALL)
def take_along_axis(context: DeviceContext, out: TensorMeta, x: Array, index: Array, *, axis: int) -> Any:
    targets = _targets(context, x, index, axis)
    return context.xp.take(x.ravel(), targets).reshape(out.shape) if out.size and x.size else 0


def _written(
    context: DeviceContext,
    x: Array,
    targets: Array,
    updates: Array,
    combine: Callable[[Array, Array], Array] | None,
) -> Array:
    """Sorts the updates by target, so that each run ends with what its target gets.

    CuPy has no `at` for products, and writes to repeated positions in any order.
    """
    if not targets.size or not x.size:
        return x
    xp, old = context.xp, x.ravel()
    order = xp.argsort(targets, kind="stable")
    targets, values = targets[order], updates.ravel()[order]
    if combine is not None:
        for shift in doubling_shifts(targets.size):
            meet = targets[shift:] == targets[:-shift]
            values[shift:] = xp.where(meet, combine(values[:-shift], values[shift:]), values[shift:])
    every = xp.arange(x.size)
    last = xp.maximum(xp.searchsorted(targets, every, side="right") - 1, 0)
    new = values[last] if combine is None else combine(old, values[last])
    return xp.where(targets[last] == every, new, old).reshape(x.shape)


@array_kernel("put_along_axis", ALL)
def put_along_axis(
    context: DeviceContext, out: TensorMeta, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    return _written(context, x, _targets(context, x, index, axis), updates, None)


@array_kernel("combine_along_axis", (*INDICES, *WIDE_FLOATS))
def combine_along_axis(
    context: DeviceContext, out: TensorMeta, x: Array, index: Array, updates: Array, *, axis: int, kind: str
) -> Array:
    xp = context.xp
    combine = {"sum": xp.add, "prod": xp.multiply, "max": xp.maximum, "min": xp.minimum}[kind]
    wide = updates.astype(FLOAT64) if x.dtype in FLOATS else updates
    return _written(context, x, _targets(context, x, index, axis), wide, combine)


@register_kernel("put_slice", dtypes=ALL)
def put_slice(
    context: DeviceContext, out: TensorMeta, x: Array, updates: Array, *, axis: int, **bounds: int | None
) -> Array:
    result = store(context, out, x)
    result.swapaxes(0, axis)[bounds["start"] : bounds["end"] : bounds["step"]] = updates.swapaxes(0, axis)
    return result


@register_kernel("put_select", dtypes=ALL)
def put_select(
    context: DeviceContext, out: TensorMeta, x: Array, updates: Array, *, axis: int, index: int
) -> Array:
    result = store(context, out, x)
    result[(*[slice(None)] * (axis % x.ndim), index, ...)] = updates
    return result
