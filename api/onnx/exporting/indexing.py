"""Slices, gathers and scatters. ONNX accepts negative indices, and counts them from the end."""

import math
from typing import Any

from oarlock.graph.dtypes import FLOATS, INDICES, INT32, INT64, LARGEST_INT64, UINT64
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.movement import LONGEST, cut, padded
from oarlock.onnx.exporting.nodes import (
    Integer,
    OnnxTensor,
    as_value,
    checked,
    counted,
    expanded,
    filled,
    isnan,
    larger,
    node,
    product,
    ranged,
    require_opset,
    reshaped,
    shape_of,
    smaller,
    unsqueezed,
    where,
)
from oarlock.onnx.exporting.table import translates


def _index(index: OnnxTensor) -> OnnxTensor:
    if index.dtype == UINT64:  # It would otherwise wrap round to a valid index.
        index = where(index > LARGEST_INT64, LARGEST_INT64, index)
    return index if index.dtype in INDICES else index.astype(INT64)


def gathered(x: OnnxTensor, index: OnnxTensor, axis: int) -> OnnxTensor:
    return node("Gather", x, _index(index), axis=axis)


def taken(x: OnnxTensor, index: OnnxTensor, axis: int) -> OnnxTensor:
    return node("GatherElements", x, _index(index), axis=axis)


def scattered(
    x: OnnxTensor, index: OnnxTensor, updates: OnnxTensor, axis: int, reduction: str | None = None
) -> OnnxTensor:
    """`ScatterElements`. Without a `reduction`, updates to the same element must be equal."""
    if reduction is None:
        return node("ScatterElements", x, _index(index), updates, axis=axis)
    require_opset(18 if reduction in ("max", "min") else 16)
    return node("ScatterElements", x, _index(index), updates, axis=axis, reduction=reduction)


def zeros(like: OnnxTensor, x: OnnxTensor) -> OnnxTensor:
    """Zeros in the shape of `like` and the dtype of `x`."""
    return filled(shape_of(like), 0, x.dtype).like(like.meta)


def _fitted(bound: Integer) -> Integer:
    return max(min(bound, LONGEST), -LONGEST) if isinstance(bound, int) else bound


def _slice_positions(size: Integer, start: Integer | None, end: Integer | None, step: Integer) -> OnnxTensor:
    """`range(size)[start:end:step]`."""
    low, high = where(step < 0, -1, 0), where(step < 0, size - 1, size)

    def clamped(bound: Integer) -> Integer:
        return smaller(larger(where(bound < 0, bound + size, bound), low), high)

    first = where(step < 0, high, low) if start is None else clamped(_fitted(start))
    return ranged(first, where(step < 0, low, high) if end is None else clamped(_fitted(end)), step)


@translates("slice", widens=False)
def slice_(out: TensorMeta, x: OnnxTensor, *, axis: int, start: Any, end: Any, step: Integer) -> OnnxTensor:
    axis, step = axis % x.rank, _fitted(step)
    if isinstance(step, int) and step > 0:
        return cut(
            x, axis, 0 if start is None else _fitted(start), LONGEST if end is None else _fitted(end), step
        )
    if isinstance(step, int) and start is None and end is None:
        return cut(x, axis, -1, -LONGEST, step)
    # Backwards, ONNX moves a start that lies before the axis onto its first element.
    return gathered(x, _slice_positions(x.size(axis), start, end, step), axis)


@translates("select", widens=False)
def select(out: TensorMeta, x: OnnxTensor, *, axis: int, index: Integer) -> OnnxTensor:
    return gathered(x, as_value(index), axis % x.rank)


def _put_at(
    x: OnnxTensor, positions: OnnxTensor, updates: OnnxTensor, axis: int, reduction: str | None = None
) -> OnnxTensor:
    """`positions` is a vector, with one for each slice of the updates along `axis`."""
    index = expanded(unsqueezed(positions, range(1, x.rank - axis)), shape_of(updates))
    return scattered(x, index, updates, axis, reduction)


@translates("put_slice")
def put_slice(out: TensorMeta, x: OnnxTensor, updates: OnnxTensor, *, axis: int, **bounds: Any) -> OnnxTensor:
    return _put_at(x, _slice_positions(x.size(axis), **bounds), updates, axis % x.rank)


@translates("put_select")
def put_select(
    out: TensorMeta, x: OnnxTensor, updates: OnnxTensor, *, axis: int, index: Integer
) -> OnnxTensor:
    return _put_at(x, as_value([index]), unsqueezed(updates, [axis % x.rank]), axis % x.rank)


@translates("unslice")
def unslice(out: TensorMeta, x: OnnxTensor, like: OnnxTensor, **attributes: Any) -> OnnxTensor:
    return put_slice(out, zeros(like, x), x, **attributes)


@translates("unselect")
def unselect(out: TensorMeta, x: OnnxTensor, like: OnnxTensor, **attributes: Any) -> OnnxTensor:
    return put_select(out, zeros(like, x), x, **attributes)


@translates("gather", widens=False)
def gather(out: TensorMeta, x: OnnxTensor, index: OnnxTensor, *, axis: int) -> OnnxTensor:
    return gathered(x, index, axis % x.rank)


def added_at(x: OnnxTensor, index: OnnxTensor, updates: OnnxTensor, axis: int) -> OnnxTensor:
    assert index.meta is not None
    sizes = [*x.sizes[:axis], product(index.sizes), *x.sizes[axis + 1 :]]
    meta = TensorMeta((*x.shape[:axis], index.meta.size, *x.shape[axis + 1 :]), x.dtype)
    return _put_at(x, reshaped(index, [-1]), reshaped(updates, sizes).like(meta), axis, "add")


@translates("index_add")
def index_add(
    out: TensorMeta, x: OnnxTensor, index: OnnxTensor, updates: OnnxTensor, *, axis: int
) -> OnnxTensor:
    return added_at(x, index, updates, axis % x.rank)


def in_bounds(index: OnnxTensor, limit: Integer | None, least: Integer = 0) -> OnnxTensor:
    """The indices as int64. The run fails unless they are at least `least`, and below any `limit`."""
    index = index.astype(INT64)
    return checked(index, index >= least if limit is None else (index >= least) & (index < limit))


@translates("checked_index")
def checked_index(out: TensorMeta, index: OnnxTensor, like: OnnxTensor, *, axis: int) -> OnnxTensor:
    index = in_bounds(index, like.size(axis), -like.size(axis))
    return where(index < 0, index + like.size(axis), index)


@translates("in_range")
def in_range(out: TensorMeta, x: OnnxTensor, *, limit: int | None, what: str) -> OnnxTensor:
    return in_bounds(x, limit)


@translates("embedding_rows")
def embedding_rows(out: TensorMeta, ids: OnnxTensor, table: OnnxTensor) -> OnnxTensor:
    return in_bounds(ids, table.size(0))


def _or_spare(rows: OnnxTensor, x: OnnxTensor) -> OnnxTensor:
    """Indices into `_with_spare_row(x)`: negative ones become -1, and the others are checked against `x`."""
    return in_bounds(larger(rows, -1), x.size(0), -1).like(rows.meta)


def _with_spare_row(x: OnnxTensor) -> OnnxTensor:
    """`x` with an extra last row of zeros, which index -1 selects."""
    longer = padded(x, [0] * x.rank, [1, *[0] * (x.rank - 1)])
    return longer.like(TensorMeta((x.shape[0] + 1, *x.shape[1:]), x.dtype))


@translates("take_rows")
def take_rows(out: TensorMeta, x: OnnxTensor, rows: OnnxTensor) -> OnnxTensor:
    return gathered(_with_spare_row(x), _or_spare(rows, x), 0)


@translates("add_rows")
def add_rows(out: TensorMeta, x: OnnxTensor, rows: OnnxTensor, updates: OnnxTensor) -> OnnxTensor:
    return cut(added_at(_with_spare_row(x), _or_spare(rows, x), updates, 0), 0, 0, -1)


@translates("embedding", widens=False)
def embedding(
    out: TensorMeta, table: OnnxTensor, ids: OnnxTensor, *, padding_idx: int | None, sparse: bool
) -> OnnxTensor:
    rows = gathered(table, in_bounds(ids, None), 0)
    if padding_idx is None:
        return rows
    return where(unsqueezed(ids.astype(INT64).equals(padding_idx), [-1]), 0, rows)


@translates("take_along_axis", widens=False)
def take_along_axis(out: TensorMeta, x: OnnxTensor, index: OnnxTensor, *, axis: int) -> OnnxTensor:
    return taken(x, index, axis % x.rank)


@translates("put_along_axis")
def put_along_axis(
    out: TensorMeta, x: OnnxTensor, index: OnnxTensor, updates: OnnxTensor, *, axis: int
) -> OnnxTensor:
    """ONNX leaves open which of several updates to one element wins, so each is replaced by the last."""
    axis %= x.rank
    if index.shape[axis] != 1:
        order = expanded(counted(index.size(axis), x.rank - axis - 1), shape_of(index))
        lasts = scattered(filled(shape_of(x), 0, INT64), index, order, axis, "max")
        updates = taken(updates, taken(lasts, index, axis), axis)
    return scattered(x, index, updates, axis)


@translates("combine_along_axis")
def combine_along_axis(
    out: TensorMeta, x: OnnxTensor, index: OnnxTensor, updates: OnnxTensor, *, axis: int, kind: str
) -> OnnxTensor:
    result = scattered(x, index, updates, axis % x.rank, {"sum": "add", "prod": "mul"}.get(kind, kind))
    if kind in ("sum", "prod") or x.dtype not in FLOATS:
        return result
    nans = scattered(isnan(x).astype(INT32), index, isnan(updates).astype(INT32), axis % x.rank, "max")
    return where(nans > 0, math.nan, result)
