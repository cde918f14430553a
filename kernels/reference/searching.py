"""Sorting and searching."""

from typing import Any

from oarlock.graph.dtypes import INT64
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel
from oarlock.kernels.registry import register_kernel


@array_kernel("argsort")
def argsort(context: DeviceContext, out: TensorMeta, x: Array, *, axis: int, descending: bool) -> Any:
    xp = context.xp
    if not x.size:
        return 0
    if not descending:
        return xp.argsort(x, axis, kind="stable")
    # Reversing before and after leaves equals in their order.
    return x.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(x, axis), axis, kind="stable"), axis)


@array_kernel("partial_argsort")
def partial_argsort(
    context: DeviceContext, out: TensorMeta, x: Array, *, axis: int, descending: bool, start: int, **_: Any
) -> Any:
    if not out.size:
        return 0
    order = argsort(context, out, x, axis=axis, descending=descending)
    return order[(*[slice(None)] * (axis % x.ndim), slice(start, start + out.shape[axis]))]


@array_kernel("argsort_rows")
def argsort_rows(context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    xp = context.xp
    return xp.lexsort(xp.ascontiguousarray(x.T[::-1])) if x.size else xp.arange(x.shape[0])


@array_kernel("searchsorted")
def searchsorted(context: DeviceContext, out: Any, sequences: Array, values: Array, *, right: bool) -> Any:
    xp, length = context.xp, sequences.shape[-1]
    if not length or not values.size:
        return 0
    if sequences.ndim == 1:
        return xp.searchsorted(sequences, values.ravel(), side="right" if right else "left").reshape(
            out.shape
        )

    def less(first: Array, second: Array) -> Array:
        return (first < second) | ((second != second) & (first == first))

    counts = xp.zeros(values.shape, INT64)
    for power in reversed(range(length.bit_length())):
        tried = xp.minimum(counts + (1 << power), length)
        last = xp.take_along_axis(sequences, tried - 1, -1)
        counts = xp.where(~less(values, last) if right else less(last, values), tried, counts)
    return counts


@register_kernel("nonzero")
def nonzero(context: DeviceContext, out: TensorMeta, x: Array, *, count: int | None = None) -> Array:
    found = context.xp.argwhere(x if x.ndim else x.reshape(1))
    if count is not None:
        found = context.xp.concatenate([found, context.xp.zeros((count, found.shape[1]), INT64)])[:count]
    return found[:, : x.ndim].astype(INT64)
