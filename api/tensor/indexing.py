"""Functions that read or write where indices or a mask say. Every index is checked."""

import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from oarlock.arguments import Axes, Operand, Shape, Size, Tensor, as_integer, as_shape, as_size, as_variable
from oarlock.graph.builder import apply, as_index, elementwise, full, shape_of, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import BOOL, FLOATS, INT64, INTEGERS, DType, accumulator_dtype, exact_number
from oarlock.graph.indexing import (
    as_value,
    combine_along_axis,
    flat_positions,
    gather_at,
    scatter_at,
    setitem,
    sizes_of,
)
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.elementwise import fitted, whole_as_integer
from oarlock.tensor.manipulation import (
    broadcast_tensors,
    expand_as,
    flatten,
    row_of_indices,
    slice_bounds,
    squeeze,
    unsqueeze,
    view_as,
)

__all__ = [
    "gather_nd",
    "index_fill",
    "index_put",
    "index_sample",
    "masked_fill",
    "masked_scatter",
    "masked_select",
    "put_along_axis",
    "scatter",
    "scatter_nd",
    "scatter_nd_add",
    "select_scatter",
    "shard_index",
    "slice_scatter",
    "take",
    "take_along_axis",
]

_KINDS = {
    "assign": "assign",
    "add": "sum",
    "mean": "sum",
    "mul": "prod",
    "multiply": "prod",
    "amax": "max",
    "amin": "min",
}


def _aligned(arr: Tensor, indices: Tensor, axis: SupportsIndex) -> tuple[Variable, Variable, int]:
    x, index = as_variable(arr), as_variable(indices, "the indices")
    if x.ndim != index.ndim:
        raise ValueError(f"the input and the indices must have one rank, but they are {x!r} and {index!r}")
    return x, index, normalize_axis(as_integer(axis, "axis"), x.ndim)


def _stretched(x: Variable, like: Variable, axis: int) -> Variable:
    """`x` broadcast to the sizes of `like`, except on `axis`."""
    shape = [-1 if each == axis else size_of(like, each) for each in range(x.ndim)]
    return apply("expand", x, shape=shape)


def take_along_axis(arr: Tensor, indices: Tensor, axis: SupportsIndex, broadcast: bool = True) -> Variable:
    """Without `broadcast` the result has the shape of the indices, which may be smaller than the input."""
    x, index, axis = _aligned(arr, indices, axis)
    if broadcast and any(
        x.meta.shape[each] != index.meta.shape[each] for each in range(x.ndim) if each != axis
    ):
        sizes = ([1 if each == axis else size_of(one, each) for each in range(x.ndim)] for one in (x, index))
        whole = full(next(sizes), False, BOOL) | full(next(sizes), False, BOOL)
        x, index = _stretched(x, whole, axis), _stretched(index, whole, axis)
    return apply("take_along_axis", x, index, axis=axis)


def _identity(kind: str, dtype: DType) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype in INTEGERS:
        return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
    lowest, highest = (False, True) if dtype == BOOL else (-math.inf, math.inf)
    return lowest if kind == "max" else highest


def _as_terms(values: Operand, dtype: DType) -> Variable:
    """Values to combine with a tensor of `dtype`. Unlike those that are assigned, they must lose nothing."""
    given: Any = whole_as_integer(float(values)) if isinstance(values, float | np.floating) else values
    own = given.dtype if isinstance(given, Variable) else np.asarray(given).dtype
    if own in FLOATS and dtype not in FLOATS:
        raise TypeError(
            f"float values cannot be combined with a tensor of {dtype}; cast one of the two first"
        )
    if isinstance(given, Variable | np.ndarray):
        return fitted(as_variable(given), dtype, "the values")
    return as_value(values, dtype)


def put_along_axis(
    arr: Tensor,
    indices: Tensor,
    values: Operand,
    axis: SupportsIndex,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> Variable:
    """Without `broadcast` the indices may be smaller than the input, and the values larger than they."""
    if reduce not in _KINDS:
        raise ValueError(f"reduce must be one of {', '.join(_KINDS)}, but it is {reduce!r}")
    (x, index, axis), kind = _aligned(arr, indices, axis), _KINDS[reduce]
    updates = (as_value if kind == "assign" else _as_terms)(values, x.dtype)
    if broadcast:
        index = _stretched(index, x, axis)
    elif updates.ndim == x.ndim and updates.meta.size != 1:
        for each, length in enumerate(sizes_of(index)):
            rule = "there must be a value for each index"
            updates = apply("narrow", updates, axis=each, start=0, length=length, rule=rule)
    updates = expand_as(updates, index)

    def combined(kind: str, base: Variable, value: float) -> Variable:
        return combine_along_axis(base, index, full(shape_of(index), value, base.dtype), axis, kind)

    if kind != "assign" and not include_self:
        x = combined("assign", x, _identity(kind, x.dtype))
    result = combine_along_axis(x, index, updates, axis, kind)
    if reduce != "mean":
        return result
    counts = elementwise("maximum", combined("sum", full(shape_of(x), int(include_self), INT64), 1), 1)
    return result / counts if x.dtype in FLOATS else (result // counts).astype(x.dtype)


def index_sample(x: Tensor, index: Tensor) -> Variable:
    """From each row of a matrix, the columns that the same row of `index` lists."""
    x, index = as_variable(x), as_variable(index, "the index")
    if (x.ndim, index.ndim) != (2, 2):
        raise ValueError(f"index_sample takes two matrices, but got {x!r} and {index!r}")
    rule = "the index must have a row for each of the input's"
    index = apply("require_shape", index, shape=[size_of(x, 0), size_of(index, 1)], rule=rule)
    return apply("take_along_axis", x, index, axis=1)


def take(x: Tensor, index: Tensor, mode: str = "raise", name: str | None = None) -> Variable:
    """Indexes the elements in row-major order. An index out of range may `"wrap"` or `"clip"` instead."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', but it is {mode!r}")
    flat, index = flatten(x), as_variable(index, "the index")
    require_dtype(index.meta, INTEGERS, "the index")
    if mode == "wrap":
        index = index.astype(wide := accumulator_dtype(index.dtype)) % full((), size_of(flat, 0), wide)
    elif mode == "clip":
        index = elementwise("maximum", elementwise("minimum", as_index(index), size_of(flat, 0) - 1), 0)
    return gather_at(flat, [index])


def _coordinates(x: Variable, index: Tensor) -> tuple[Variable, list[Variable]]:
    """An index for each of the first axes of `x`. If there are none, `x` gets an axis to index."""
    index = as_variable(index, "the index")
    if not index.ndim or not 0 <= index.shape[-1] <= x.ndim:
        raise ValueError(
            f"the index's last axis holds coordinates, so its size must be known and at most {x.ndim}, "
            f"the input's rank, but the index is {index!r}"
        )
    if not index.shape[-1]:
        return unsqueeze(x, 0), [full(sizes_of(index, 0, -1), 0, INT64)]
    return x, [index[..., each] for each in range(index.shape[-1])]


def gather_nd(x: Tensor, index: Tensor, name: str | None = None) -> Variable:
    return gather_at(*_coordinates(as_variable(x), index))


def _scatter_exactly(x: Variable, indices: Sequence[Variable], updates: Tensor, kind: str) -> Variable:
    """Updates that are not broadcast, nor cast."""
    updates = as_variable(updates, "the updates")
    require_dtype(updates.meta, [x.dtype], "the updates")
    shape = [*sizes_of(indices[0]), *sizes_of(x, len(indices))]
    updates = apply("require_shape", updates, shape=shape, rule="there must be one update for each index")
    return scatter_at(x, indices, updates, 0, kind)


def combine_nd(x: Tensor, index: Tensor, updates: Tensor, kind: str) -> Variable:
    """`x` with the updates where `gather_nd` would read. `kind` is assign, sum, prod, max or min."""
    x = as_variable(x)
    return view_as(_scatter_exactly(*_coordinates(x, index), updates, kind), x)


def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor, name: str | None = None) -> Variable:
    return combine_nd(x, index, updates, "sum")


def scatter_nd(index: Tensor, updates: Tensor, shape: Shape, name: str | None = None) -> Variable:
    return scatter_nd_add(full(as_shape(shape), 0, as_variable(updates, "the updates").dtype), index, updates)


def scatter(
    x: Tensor, index: Tensor, updates: Tensor, overwrite: bool = True, name: str | None = None
) -> Variable:
    """Replaces rows: each by its last update, or without `overwrite` by the sum of its updates."""
    x, rows, updates = as_variable(x), row_of_indices(index), as_variable(updates, "the updates")
    if not rows.ndim:
        rows, updates = unsqueeze(rows, 0), unsqueeze(updates, [0] * (updates.ndim < x.ndim))
    # Paddle leaves spare updates unread.
    rule = "there must be one update for each index"
    updates = apply("narrow", updates, axis=0, start=0, length=size_of(rows, 0), rule=rule)
    if overwrite:
        return _scatter_exactly(x, [rows], updates, "assign")
    return _scatter_exactly(scatter_at(x, [rows], full((), 0, x.dtype)), [rows], updates, "sum")


def index_fill(
    x: Tensor, index: Tensor, axis: SupportsIndex, value: Operand, name: str | None = None
) -> Variable:
    x = as_variable(x)
    filling = apply("reshape", as_value(value, x.dtype), shape=())
    return scatter_at(x, [row_of_indices(index)], filling, normalize_axis(as_integer(axis, "axis"), x.ndim))


def index_put(
    x: Tensor, indices: Sequence[Tensor], value: Operand, accumulate: bool = False, name: str | None = None
) -> Variable:
    """`x` with `value` at `x[indices]`, or added there."""
    if not isinstance(indices, list | tuple) or not indices:
        raise TypeError(
            f"indices must be a tuple of tensors, one for each of the first axes, not {indices!r}"
        )
    x = as_variable(x)
    if not accumulate:
        return setitem(x, tuple(indices), value)
    arrays: list[Variable] = []
    for index in (as_variable(each, "an index") for each in indices):
        if index.dtype == BOOL:
            shape = sizes_of(x, len(arrays), len(arrays) + index.ndim)
            rule = "a mask must have the shape of the axes that it indexes"
            arrays += list(apply("nonzero", apply("require_shape", index, shape=shape, rule=rule)).T)
        else:
            arrays.append(index)
    return scatter_at(x, arrays, _as_terms(value, x.dtype), 0, "sum")


def _as_mask(mask: Tensor) -> Variable:
    mask = as_variable(mask, "the mask")
    require_dtype(mask.meta, [BOOL], "the mask")
    return mask


def masked_fill(x: Tensor, mask: Tensor, value: Operand, name: str | None = None) -> Variable:
    x = as_variable(x)
    return apply("where", as_value(as_variable(mask, "the mask"), BOOL), as_value(value, x.dtype), x)


def masked_select(x: Tensor, mask: Tensor, name: str | None = None) -> Variable:
    x, mask = broadcast_tensors([x, _as_mask(mask)])
    return gather_at(flatten(x), [flat_positions(mask)])


def masked_scatter(x: Tensor, mask: Tensor, value: Tensor, name: str | None = None) -> Variable:
    """The first elements of `value` go, in row-major order, where the mask is true."""
    positions = flat_positions(expand_as(_as_mask(mask), x))
    rule = "there must be a value for each true element of the mask"
    updates = apply("narrow", flatten(value), axis=0, start=0, length=size_of(positions, 0), rule=rule)
    return view_as(_scatter_exactly(flatten(x), [positions], updates, "assign"), x)


def slice_scatter(
    x: Tensor, value: Tensor, axes: Axes, starts: Shape, ends: Shape, strides: Shape, name: str | None = None
) -> Variable:
    """`x` with `value` where `strided_slice` would read."""
    x = as_variable(x)
    index = [slice(None)] * x.ndim
    for bounds in slice_bounds(axes, starts, ends, strides):
        index[normalize_axis(bounds["axis"], x.ndim)] = slice(bounds["start"], bounds["end"], bounds["step"])
    return setitem(x, tuple(index), value)


def select_scatter(
    x: Tensor, values: Tensor, axis: SupportsIndex, index: Size, name: str | None = None
) -> Variable:
    x = as_variable(x)
    before: list[Any] = [slice(None)] * normalize_axis(as_integer(axis, "axis"), x.ndim)
    position = as_size(index, "index")
    return setitem(x, (*before, squeeze(position) if isinstance(position, Variable) else position), values)


def shard_index(
    input: Tensor,
    index_num: SupportsIndex,
    nshards: SupportsIndex,
    shard_id: SupportsIndex,
    ignore_value: SupportsIndex = -1,
) -> Variable:
    """Each index's position in shard `shard_id` of `nshards`, or `ignore_value` if it is in another."""
    input, total = as_variable(input), as_integer(index_num, "index_num")
    count, shard = as_integer(nshards, "nshards"), as_integer(shard_id, "shard_id")
    if not 0 <= shard < count:
        raise ValueError(f"shard_id must be at least 0 and below nshards, {count}, but it is {shard}")
    size = -(-total // count)
    local = apply("in_range", input, limit=total, what="the indices") - shard * size
    ignored = full((), exact_number(as_integer(ignore_value, "ignore_value"), input.dtype), INT64)
    return apply("where", (local >= 0) & (local < size), local, ignored).astype(input.dtype)
