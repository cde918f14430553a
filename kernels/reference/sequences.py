"""The dense ops that LoD tensors and SelectedRows are decomposed into, and the embedding."""

import math
from typing import Any

from oarlock.graph.dtypes import ALL, FLOATS, INT64, INTEGERS, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.gathering import ID_ERROR, INDEX_ERROR
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel, as_index, store
from oarlock.kernels.registry import register_kernel


@array_kernel("lod_like", ALL)
def lod_like(context: DeviceContext, out: TensorMeta, x: Array, like: TensorMeta) -> Array:
    return x


def _present(context: DeviceContext, rows: Array, x: Array) -> Array:
    """Whether each row number is not negative, in a shape that broadcasts against those rows of `x`."""
    context.check_indices(rows < x.shape[0], rows, x.shape[0], INDEX_ERROR)
    return (rows >= 0).reshape((*rows.shape, *[1] * (x.ndim - 1)))


@array_kernel("take_rows", ALL)
def take_rows(context: DeviceContext, out: TensorMeta, x: Array, rows: Array) -> Any:
    xp, present = context.xp, _present(context, rows, x)
    if not x.size or not out.size:
        return 0
    return xp.where(present, xp.take(x, xp.maximum(rows, 0), 0), xp.zeros((), x.dtype))


@register_kernel("add_rows", dtypes=WIDE_FLOATS)
def add_rows(context: DeviceContext, out: TensorMeta, x: Array, rows: Array, updates: Array) -> Array:
    xp, present, result = context.xp, _present(context, rows, x), store(context, out, x)
    if x.size and updates.size:
        flat = xp.where(present, updates, 0).reshape((rows.size, *x.shape[1:]))
        xp.add.at(result, xp.maximum(rows, 0).ravel(), flat)
    return result


@array_kernel("embedding_rows", INTEGERS)
def embedding_rows(context: DeviceContext, out: TensorMeta, ids: Array, table: Any) -> Array:
    rows = as_index(context, ids)
    context.check_indices((rows >= 0) & (rows < table.shape[0]), rows, table.shape[0], ID_ERROR)
    return rows


@array_kernel("embedding", FLOATS)
def embedding(
    context: DeviceContext,
    out: TensorMeta,
    table: Array,
    ids: Array,
    *,
    padding_idx: int | None,
    sparse: bool,
) -> Any:
    rows = embedding_rows(context, out, ids, table)
    if padding_idx is not None:
        rows = context.xp.where(rows == padding_idx, -1, rows)
    return take_rows(context, out, table, rows)


@array_kernel("sequence_argmax", WIDE_FLOATS)
def sequence_argmax(
    context: DeviceContext, out: TensorMeta, x: Array, starts: Array, lengths: Array, *, longest: int
) -> Any:
    if not x.size or not out.size:
        return -1
    xp, width = context.xp, math.prod(x.shape[1:])
    elements, columns = x.ravel(), xp.arange(width)
    best = xp.full((lengths.size, width), -1, INT64)
    for step in range(longest):
        candidate = xp.minimum(starts + step, x.shape[0] - 1).reshape((-1, 1)) * width + columns
        new, old = elements[candidate], elements[best]
        wins = (best < 0) | (new > old) | (xp.isnan(new) & ~xp.isnan(old))
        best = xp.where(wins & (step < lengths).reshape((-1, 1)), candidate, best)
    return best.reshape(out.shape)


@register_kernel("unique_rows", dtypes=[INT64])
def unique_rows(context: DeviceContext, out: list[TensorMeta], rows: Array) -> list[Array]:
    unique = context.xp.unique(rows)
    return [unique, store(context, out[1], context.xp.searchsorted(unique, rows))]
