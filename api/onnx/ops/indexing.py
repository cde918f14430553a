"""Ops that read or write where indices say, and that pad or mask."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import apply, as_index, cast_to, full, size_of
from oarlock.graph.dtypes import FLOAT32, FLOATS, INT64, accumulator_dtype
from oarlock.graph.indexing import combine_along_axis, flat_positions, gather_at, larger, sizes_of, smaller
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.importing.shapes import distinct_axes, entries, is_exactly, only_entry
from oarlock.importing.values import integers
from oarlock.nn.functional.resampling import numbers
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import Ints, imports
from oarlock.tensor.arranging import pad_axes
from oarlock.tensor.indexing import combine_nd

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
_KINDS = {"none": "assign", "add": "sum", "mul": "prod", "max": "max", "min": "min"}
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _along(vector: Variable, axis: int, rank: int) -> Variable:
    """The vector, reshaped to broadcast along `axis`."""
    return tensor.unsqueeze(vector, [-1] * (rank - normalize_axis(axis, rank) - 1))


@imports("GatherElements")
def gather_elements(x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    return apply("take_along_axis", x, index, axis=axis)


@imports("GatherND")
def gather_nd(x: Variable, index: Variable, *, batch_dims: int = 0) -> Variable:
    if not 0 <= batch_dims < min(x.ndim, index.ndim):
        raise ValueError(f"batch_dims is {batch_dims}, but the inputs are {x.meta} and {index.meta}")
    (count,) = integers(tensor.shape(index)[-1], "a number of coordinates")
    if not batch_dims:
        return tensor.gather_nd(x, index)
    if not 1 <= count <= x.ndim - batch_dims:
        raise ValueError(f"{count} coordinates after {batch_dims} batch axes do not fit {x.meta}")
    shape = [*sizes_of(x, 0, batch_dims), *sizes_of(index, batch_dims)]
    index = apply("require_shape", index, shape=shape, rule="the batch axes must have the input's sizes")
    coordinates = [index[..., each] for each in range(count)]
    batch = [apply("positions", coordinates[0], axis=axis) for axis in range(batch_dims)]
    return gather_at(x, [*batch, *coordinates])


def _scattered(
    scatter: Callable[[Variable, Variable, str], Variable],
    x: Variable,
    updates: Variable,
    reduction: Reduction,
) -> Variable:
    if reduction != "mean":
        return scatter(x, updates, _KINDS[reduction])
    wide = accumulator_dtype(x.dtype)
    totals = scatter(cast_to(x, wide), cast_to(updates, wide), "sum")
    counts = scatter(tensor.ones_like(x, wide), tensor.ones_like(updates, wide), "sum")
    return cast_to(totals / counts if x.dtype in FLOATS else totals // counts, x.dtype)


@imports("ScatterElements", "Scatter")
def scatter_elements(
    x: Variable, index: Variable, updates: Variable, *, axis: int = 0, reduction: Reduction = "none"
) -> Variable:
    def scatter(base: Variable, values: Variable, kind: str) -> Variable:
        return combine_along_axis(base, index, values, axis, kind)

    return _scattered(scatter, x, updates, reduction)


@imports("ScatterND")
def scatter_nd(x: Variable, index: Variable, updates: Variable, *, reduction: Reduction = "none") -> Variable:
    return _scattered(lambda base, values, kind: combine_nd(base, index, values, kind), x, updates, reduction)


@imports("TensorScatter")
def tensor_scatter(
    cache: Variable,
    update: Variable,
    starts: Variable | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Variable:
    if (axis := normalize_axis(axis, cache.ndim)) == 0:
        raise ValueError("the sequence cannot be on axis 0, which is the batch")
    index = apply("positions", update, axis=axis)
    if starts is not None:
        index = index + _along(starts, 0, cache.ndim)
    if mode == "circular":
        index = index % size_of(cache, axis)
    return apply("put_along_axis", cache, tensor.expand_as(index, update), update, axis=axis)


@imports("Compress")
def compress(x: Variable, condition: Variable, *, axis: int | None = None) -> Variable:
    return apply(
        "gather", tensor.flatten(x) if axis is None else x, flat_positions(condition), axis=axis or 0
    )


@imports("ReverseSequence")
def reverse_sequence(
    x: Variable, lengths: Variable, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Variable:
    if batch_axis == time_axis:
        raise ValueError("batch_axis and time_axis must differ")
    lengths = apply("in_range", lengths, limit=None, what="the lengths")
    times, ends = apply("positions", x, axis=time_axis), _along(lengths, batch_axis, x.ndim)
    index = tensor.where(times < ends, ends - 1 - times, times)
    return apply("take_along_axis", x, tensor.expand_as(index, x), axis=time_axis)


@imports("OneHot")
def one_hot(index: Variable, depth: Variable, values: Variable, *, axis: int = -1) -> Variable:
    count = only_entry(cast_to(depth, INT64), "a depth")
    if isinstance(count, int) and count < 1:
        raise ValueError(f"the depth must be at least 1, but it is {count}")
    index = tensor.unsqueeze(index if index.dtype == INT64 else as_index(index), axis)
    is_hot = tensor.where(index < 0, index + count, index) == _along(numbers(count), axis, index.ndim)
    return tensor.where(is_hot, values[1], values[0])


@imports("EyeLike")
def eye_like(x: Variable, *, dtype: int | None = None, k: int = 0) -> Variable:
    if x.ndim != 2:
        raise ValueError(f"the input must be a matrix, but it is {x.meta}")
    is_one = apply("positions", x, axis=1) - apply("positions", x, axis=0) == k
    return is_one.astype(x.dtype if dtype is None else dtype_of(dtype))


@imports("Trilu")
def trilu(x: Variable, k: Variable | None = None, *, upper: bool = True) -> Variable:
    return (tensor.triu if upper else tensor.tril)(x, 0 if k is None else only_entry(k, "k"))


def _within(pads: Any, x: Variable, axis: int) -> tuple[Any, Any]:
    """Equivalent pads, of which neither removes more than the whole axis.

    In ONNX a negative pad that is longer than the axis also shortens the padding on the other side.
    """
    before, after = pads
    if all(isinstance(pad, int) and pad >= 0 for pad in pads):
        return before, after
    least, total = -size_of(x, axis), before + after
    after = larger(total - larger(before, least), least)
    return total - after, after


def _padded(x: Variable, pads: Any, value: Variable, axes: Ints, mode: PadMode) -> Variable:
    if len(pads) != 2 * len(axes):
        raise ValueError(f"it needs two pads for each of {len(axes)} axes, but has {len(pads)}")
    given = {axis: pads[index :: len(axes)] for index, axis in enumerate(distinct_axes(axes, x.ndim))}
    sides = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        sides = [_within(pair, x, axis) for axis, pair in enumerate(sides)]
    else:
        # What negative pads cut is gone before the rest is reflected or repeated.
        cuts = [(smaller(before, 0), smaller(after, 0)) for before, after in sides]
        x = x if all(is_exactly(cut, 0) for pair in cuts for cut in pair) else pad_axes(x, cuts)
        sides = [(larger(before, 0), larger(after, 0)) for before, after in sides]
    return pad_axes(x, sides, _PAD_MODES[mode], value)


@imports("Pad")
def pad_by_attributes(x: Variable, *, pads: Ints, mode: PadMode = "constant", value: float = 0.0) -> Variable:
    return _padded(x, pads, full((), value, FLOAT32), tuple(range(x.ndim)), mode)


@imports("Pad", since=11)
def pad(
    x: Variable,
    pads: Variable,
    value: Variable | None = None,
    axes: Variable | None = None,
    *,
    mode: PadMode = "constant",
) -> Variable:
    listed = tuple(range(x.ndim)) if axes is None else integers(axes, "axes")
    return _padded(x, entries(pads, "pads"), full((), 0, x.dtype) if value is None else value, listed, mode)
