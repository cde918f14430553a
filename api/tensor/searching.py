"""Sorting, searching and counting. Sorts are stable, and NaN is larger than any number."""

from typing import Any, SupportsIndex, overload

from oarlock.arguments import Operand, Size, Tensor, as_integer, as_number, as_size, as_variable
from oarlock.graph.builder import apply, cast_to, elementwise, full, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INDICES, INT32, INT64, as_dtype, may_wrap
from oarlock.graph.indexing import as_value, combine_along_axis, flat_positions, scatter_at
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.elementwise import as_tensors, dtype_of_result, fitted, unified
from oarlock.tensor.manipulation import flatten, moveaxis, reshape, squeeze, unsqueeze

__all__ = [
    "argsort",
    "bincount",
    "bucketize",
    "histogram",
    "kthvalue",
    "median",
    "mode",
    "nonzero",
    "searchsorted",
    "sort",
    "topk",
    "unique",
    "unique_consecutive",
    "where",
]


def _along(x: Tensor, axis: SupportsIndex | None) -> tuple[Variable, int]:
    """A 0-d tensor counts as a vector, and no axis as the last."""
    x = as_variable(x)
    x = x if x.ndim else unsqueeze(x, 0)
    return x, normalize_axis(-1 if axis is None else as_integer(axis, "axis"), x.ndim)


def _picked(x: Variable, index: Variable, axis: int, keepdim: bool = True) -> tuple[Variable, Variable]:
    """The values at `index`, and the index."""
    values = apply("take_along_axis", x, index, axis=axis)
    return (values, index) if keepdim else (squeeze(values, axis), squeeze(index, axis))


def _order(x: Variable, axis: int, descending: bool = False) -> Variable:
    return apply("argsort", x, axis=axis, descending=bool(descending))


def _ranked(x: Variable, axis: int, start: Any, length: Any, rule: str, descending: bool = False) -> Variable:
    """That part of `_order`."""
    return apply(
        "partial_argsort", x, axis=axis, descending=bool(descending), start=start, length=length, rule=rule
    )


def argsort(
    x: Tensor,
    axis: SupportsIndex = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Variable:
    order = _order(*_along(x, axis), descending)
    return order if x.ndim else squeeze(order, 0)


def sort(
    x: Tensor,
    axis: SupportsIndex = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Variable:
    vectors, axis = _along(x, axis)
    return _picked(vectors, _order(vectors, axis, descending), axis, x.ndim > 0)[0]


def topk(
    x: Tensor,
    k: Size,
    axis: SupportsIndex | None = None,
    largest: bool = True,
    sorted: bool = True,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """The values and their indices, which are always in order."""
    (vectors, axis), k = _along(x, axis), as_size(k, "k")
    if isinstance(k, int) and k == 1 and largest and vectors.dtype.kind != "b":
        # For k = 1, `argmax` does the same, and fuses with its neighbours.
        index = apply("argmax", vectors, axes=(axis,), keepdim=True, dtype=INT64)
    else:
        index = _ranked(vectors, axis, 0, k, "k must be from 0 to the size of the axis", largest)
    return _picked(vectors, index, axis, x.ndim > 0)


def kthvalue(
    x: Tensor, k: Size, axis: SupportsIndex | None = None, keepdim: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """The `k`th smallest value, counted from 1, and its index."""
    vectors, axis = _along(x, axis)
    index = _ranked(vectors, axis, as_size(k, "k") - 1, 1, "k must be from 1 to the size of the axis")
    return _picked(vectors, index, axis, keepdim and x.ndim > 0)


def median(
    x: Tensor,
    axis: SupportsIndex | None = None,
    keepdim: bool = False,
    mode: str = "avg",
    name: str | None = None,
) -> Variable | tuple[Variable, Variable]:
    """Of two middle values, their mean, or with mode "min" the lower, and its index if there is an axis."""
    if mode not in ("avg", "min"):
        raise ValueError(f"mode must be 'avg' or 'min', but it is {mode!r}")
    x = as_variable(x)
    vectors, along = _along(flatten(x) if axis is None else x, axis)
    size, rule = size_of(vectors, along), "there is no median of nothing"
    lower, upper = (size - 1) // 2, size // 2
    middles = _ranked(vectors, along, lower, upper - lower + 1, rule)

    def middle(rank: Any) -> tuple[Variable, Variable]:
        index = apply("narrow", middles, axis=along, start=rank, length=1, rule=rule)
        if x.dtype in FLOATS:
            largest = apply("argmax", vectors, axes=(along,), keepdim=True, dtype=INT64)
            index = choose(apply("isnan", _picked(vectors, largest, along)[0]), largest, index)
        return _picked(vectors, index, along, keepdim and axis is not None and x.ndim > 0)

    result, index = middle(0)
    if mode == "avg":
        dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
        # Halving first cannot overflow.
        result = result.astype(dtype) * 0.5 + middle(upper - lower)[0].astype(dtype) * 0.5
    if axis is None:
        return reshape(result, [1] * x.ndim) if keepdim else result
    return (result, index) if mode == "min" else result


def mode(
    x: Tensor, axis: SupportsIndex = -1, keepdim: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """The smallest of the most frequent values, and the index of its last occurrence."""
    vectors, axis = _along(x, axis)
    rows = moveaxis(vectors, axis, -1)
    ordered, order = _picked(rows, _order(rows, -1), -1)
    earlier = apply("positions", rows, axis=-1) - apply("searchsorted", ordered, ordered, right=False)
    last = apply("argmax", earlier, axes=(rows.ndim - 1,), keepdim=True, dtype=INT64)
    return _picked(vectors, moveaxis(_picked(order, last, -1)[0], -1, axis), axis, keepdim and x.ndim > 0)


def searchsorted(
    sorted_sequence: Tensor,
    values: Tensor,
    out_int32: bool = False,
    right: bool = False,
    name: str | None = None,
    *,
    side: str | None = None,
) -> Variable:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ValueError(f"side must be 'left' or 'right', and agree with right={right}, but it is {side!r}")
    operands = [as_variable(sorted_sequence, "sorted_sequence"), as_variable(values, "the values")]
    # Rounding either would move a value to the other side of an element that is close to it.
    if len(dtypes := {each.dtype for each in operands}) > 1 and not dtypes.isdisjoint(FLOATS):
        operands = [cast_to(each, FLOAT64) for each in operands]
    found = apply("searchsorted", *unified(*operands), right=bool(right) or side == "right")
    return found.astype(INT32) if out_int32 else found


def bucketize(
    x: Tensor, sorted_sequence: Tensor, out_int32: bool = False, right: bool = False, name: str | None = None
) -> Variable:
    if as_variable(sorted_sequence, "sorted_sequence").ndim != 1:
        raise ValueError(f"sorted_sequence must have one axis, but it is {sorted_sequence!r}")
    return searchsorted(sorted_sequence, x, out_int32, right)


def nonzero(x: Tensor, as_tuple: bool = False) -> Variable | tuple[Variable, ...]:
    """A row of coordinates for each element that is not zero, or `as_tuple` a vector for each axis."""
    x = as_variable(x)
    return tuple(apply("nonzero", x if x.ndim else unsqueeze(x, 0)).T) if as_tuple else apply("nonzero", x)


def _tally(bins: Variable, length: Any, weights: Variable) -> Variable:
    return combine_along_axis(full([length], 0, weights.dtype), bins, weights, 0, "sum")


def _weights_for(x: Variable, weights: Tensor) -> Variable:
    rule = "there must be a weight for each element"
    return apply("require_shape", weights, shape=[size_of(x, axis) for axis in range(x.ndim)], rule=rule)


def bincount(
    x: Tensor, weights: Tensor | None = None, minlength: Size = 0, name: str | None = None
) -> Variable:
    """How often each of 0, 1, 2, ... occurs, or the sum of its weights."""
    x, least = as_variable(x), as_size(minlength, "minlength")
    if x.ndim != 1:
        raise ValueError(f"bincount takes a vector, but got {x!r}")
    if isinstance(least, int) and least < 0:
        raise ValueError(f"minlength cannot be negative, but it is {least}")
    bins = apply("in_range", x, limit=None, what="the values that bincount counts")
    length = elementwise("maximum", apply("max", bins, axes=(0,), keepdim=False, allow_empty=True) + 1, least)
    if weights is None:
        return _tally(bins, length, full([size_of(x, 0)], 1, INT64))
    weights = _weights_for(x, weights)
    return _tally(bins, length, as_value(weights, FLOAT32 if weights.dtype == FLOAT32 else FLOAT64))


def histogram(
    input: Tensor,
    bins: SupportsIndex = 100,
    min: float = 0.0,
    max: float = 0.0,
    weight: Tensor | None = None,
    density: bool = False,
    name: str | None = None,
) -> Variable:
    """Counts in equal bins from `min` to `max`, or if those are equal, over the range of the values."""
    x, count = as_variable(input), as_integer(bins, "bins")
    bounds = as_number(min, "min"), as_number(max, "max")
    if count < 1 or not bounds[0] <= bounds[1]:
        raise ValueError(f"histogram needs a bin, and min <= max, but got {count} bins from {min} to {max}")
    values = flatten(x).astype(FLOAT64)
    low, high = (full((), bound, FLOAT64) for bound in bounds)
    if bounds[0] == bounds[1]:
        low, high = (apply(kind, values, axes=(0,), keepdim=False) for kind in ("min", "max"))
        low, high = choose(low == high, low - 1, low), choose(low == high, high + 1, high)
    inside = (values >= low) & (values <= high)
    index = elementwise("minimum", ((values - low) * count / (high - low)).astype(INT64), count - 1)
    weights = inside.astype(INT64)
    if weight is not None:
        weights = choose(inside, flatten(_weights_for(x, weight)).astype(FLOAT64), 0)
    result = _tally(choose(inside, index, 0), count, weights)
    if density:
        result = result * (count / (high - low)) / apply("sum", result, axes=(0,), keepdim=False)
    result = result.astype(FLOAT32) if density or weight is not None else result
    result.stop_gradient = True
    return result


def _rows(x: Tensor, axis: SupportsIndex | None) -> tuple[Variable, int, Variable]:
    """The tensor and the axis to pick from, and a matrix with a row for each candidate."""
    x, axis = _along(flatten(x) if axis is None else x, axis)
    return x, axis, apply("flatten", moveaxis(x, axis, 0), start=1, end=x.ndim)


def _runs(rows: Variable) -> tuple[Variable, Variable, Variable]:
    """Of the runs of equal rows: where each starts, the run of each row, and the length of each."""
    row_numbers = flatten(apply("positions", rows, axis=0))
    previous = apply("gather", rows, row_numbers - 1, axis=0)
    is_first = apply("any", rows != previous, axes=(1,), keepdim=False) | (row_numbers == 0)
    starts = flat_positions(is_first)
    owners = apply("cumsum", is_first.astype(INT64), axis=0, exclusive=False, reverse=False) - 1
    return starts, owners, _tally(owners, size_of(starts, 0), full([size_of(rows, 0)], 1, INT64))


def _asked_for(
    values: Variable, dtype: Any, *extras: tuple[bool, Variable]
) -> Variable | tuple[Variable, ...]:
    require_dtype(TensorMeta((), dtype := as_dtype(dtype)), INDICES, "dtype")
    wanted = [as_value(extra, dtype) for is_wanted, extra in extras if is_wanted]
    return (values, *wanted) if wanted else values


def unique(
    x: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: SupportsIndex | None = None,
    dtype: Any = "int64",
    sorted: bool = True,
    name: str | None = None,
) -> Variable | tuple[Variable, ...]:
    """The distinct elements, or slices along `axis`, always in ascending order. No NaN equals another."""
    x, axis, rows = _rows(x, axis)
    order = _order(x, 0) if x.ndim == 1 else apply("argsort_rows", rows)
    starts, owners, counts = _runs(apply("gather", rows, order, axis=0))
    firsts, inverse = apply("gather", order, starts, axis=0), scatter_at(owners, [order], owners)
    extras = (return_index, firsts), (return_inverse, inverse), (return_counts, counts)
    return _asked_for(apply("gather", x, firsts, axis=axis), dtype, *extras)


def unique_consecutive(
    x: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: SupportsIndex | None = None,
    dtype: Any = "int64",
    name: str | None = None,
) -> Variable | tuple[Variable, ...]:
    """The first of each run of equal elements, or of equal slices along `axis`."""
    x, axis, rows = _rows(x, axis)
    starts, owners, counts = _runs(rows)
    values = apply("gather", x, starts, axis=axis)
    return _asked_for(values, dtype, (return_inverse, owners), (return_counts, counts))


@overload
def where(condition: Tensor, *, name: str | None = None) -> tuple[Variable, ...]: ...
@overload
def where(condition: Tensor, x: Operand, y: Operand, name: str | None = None) -> Variable: ...
def where(
    condition: Tensor, x: Operand | None = None, y: Operand | None = None, name: str | None = None
) -> Variable | tuple[Variable, ...]:
    """With a condition alone, the positions where it holds, as one tensor for each axis."""
    if x is None and y is None:
        return nonzero(condition, as_tuple=True)
    if x is None or y is None:
        raise ValueError("where needs both x and y, or neither")
    mask, choices = as_variable(condition, "the condition"), as_tensors(x, y)
    dtype = dtype_of_result(*choices)
    return choose(
        mask, *(fitted(each, dtype, "x and y") if may_wrap(each.dtype, dtype) else each for each in choices)
    )
