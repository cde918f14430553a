"""Ops that convert, reshape, join and slice. Exporters compute shapes with these, too."""

import itertools
from typing import Any, Literal

import numpy as np

from oarlock import tensor
from oarlock.arguments import Array
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS
from oarlock.graph.indexing import larger, sizes_of, smaller
from oarlock.graph.program import Variable
from oarlock.graph.sizes import is_static, may_be_negative, normalize_axis
from oarlock.importing.casts import wrapping_cast
from oarlock.importing.model import constant, current_model
from oarlock.importing.shapes import as_shape, distinct_axes, entries, is_exactly, only_entry
from oarlock.importing.values import integers, known
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import Ints, imports

# Exporters write the largest int32 or int64 for a slice that runs to the end.
_ENDLESS = 2**31 - 1


@imports("Identity")
def identity(x: Variable) -> Variable:
    return x


# `saturate` and `round_mode` concern only 8-bit floats, which are refused as element types.
@imports("Cast")
def cast(x: Variable, *, to: int, saturate: bool = True, round_mode: str = "up") -> Variable:
    return wrapping_cast(x, dtype_of(to))


@imports("CastLike")
def cast_like(x: Variable, like: Variable, *, saturate: bool = True, round_mode: str = "up") -> Variable:
    return wrapping_cast(x, like.dtype)


@imports("Shape")
def shape_(x: Variable, *, start: int = 0, end: int | None = None) -> Variable:
    if is_static(sizes := x.meta.shape[start:end]):
        return constant(np.array(sizes, np.int64))
    whole = apply("shape", x)
    return whole if len(sizes) == x.ndim else apply("slice", whole, axis=0, start=start, end=end, step=1)


@imports("Size")
def size_(x: Variable) -> Variable:
    return x.size


@imports("ConstantOfShape")
def constant_of_shape(shape: Variable, *, value: Array | None = None) -> Variable:
    element, dtype = (0, FLOAT32) if value is None else (value.item(), value.dtype)
    return full(as_shape(shape, "a shape"), element, dtype)


def _bound(bound: Variable) -> Any:
    """A bound of a Range. A size that was cast to a float stays symbolic, and so does the range's length."""
    if bound.dtype not in FLOATS:
        return only_entry(bound, "a bound")
    if (value := known(bound)) is not None:
        return int(number) if (number := float(value.item())).is_integer() else number
    if bound.op is not None and bound.op.type == "cast" and bound.dtype in (FLOAT32, FLOAT64):
        (source,) = bound.op.input_variables
        if source.meta.contents is not None:
            # The cast rounds a size above 2**24, and so does this.
            return apply("scale_size", source.reshape([]), scale=1.0, precision=bound.dtype)
    return bound


@imports("Range")
def range_(start: Variable, limit: Variable, delta: Variable, *, stash_type: Literal[1] = 1) -> Variable:
    """Float ranges are counted in float64, so 0 to 1 by float32(1 / 25), just under 0.04, has 26 elements."""
    dtype = FLOAT64 if start.dtype in FLOATS else start.dtype
    return cast_to(tensor.arange(_bound(start), _bound(limit), _bound(delta), dtype), start.dtype)


@imports("Reshape")
def reshape(x: Variable, shape: Variable, *, allowzero: bool = False) -> Variable:
    sizes = as_shape(shape, "a shape")
    contents = sizes.meta.contents if isinstance(sizes, Variable) else sizes
    # The standard forbids a literal zero in a shape that has a -1.
    if not allowzero or (
        contents is not None and (-1 in contents or (is_static(contents) and all(contents)))
    ):
        return apply("reshape", x, shape=sizes)
    if contents is not None and not any(map(may_be_negative, contents)):
        return apply("reshape_like", x, full(sizes, False, BOOL))
    return apply("unflatten", tensor.flatten(x), axis=0, shape=sizes)


@imports("Flatten")
def flatten(x: Variable, *, axis: int = 1) -> Variable:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    rows = apply("flatten", x, start=axis, end=x.ndim)
    return rows if axis == 1 else apply("flatten", rows, start=0, end=axis)


@imports("Squeeze")
def squeeze_by_attribute(x: Variable, *, axes: Ints = ()) -> Variable:
    """An empty list of axes stands for all those of size 1, as no list does."""
    if not axes:
        are_ones = [size == 1 for size in x.shape]
        for axis in [axis for axis, size in enumerate(x.shape) if size < 0]:
            assumption = current_model().assumptions.make(size_of(x, axis) == 1, likely=False, number=axis)
            x, are_ones[axis] = assumption.checked(x), assumption.guess
        axes = tuple(axis for axis, is_one in enumerate(are_ones) if is_one)
    return apply("squeeze", x, axes=axes)


@imports("Squeeze", since=13)
def squeeze(x: Variable, axes: Variable | None = None) -> Variable:
    return squeeze_by_attribute(x, axes=() if axes is None or axes.shape == [0] else integers(axes, "axes"))


@imports("Unsqueeze")
def unsqueeze_by_attribute(x: Variable, *, axes: Ints) -> Variable:
    return apply("unsqueeze", x, axes=sorted(distinct_axes(axes, x.ndim + len(axes))))


@imports("Unsqueeze", since=13)
def unsqueeze(x: Variable, axes: Variable) -> Variable:
    return unsqueeze_by_attribute(x, axes=integers(axes, "axes"))


@imports("Transpose")
def transpose(x: Variable, *, perm: Ints | None = None) -> Variable:
    return x.T if perm is None else tensor.transpose(x, perm)


@imports("Concat")
def concat(*parts: Variable, axis: int) -> Variable:
    return tensor.concat(parts, axis)


def _split(x: Variable, sections: list[Any] | None, axis: int, count: int) -> list[Variable]:
    if sections is not None and len(sections) != count:
        raise ValueError(f"it has {count} outputs, but {len(sections)} sizes for them")
    if sections is not None and any(isinstance(size, int) and size < 0 for size in sections):
        raise ValueError(f"no part can have a negative size, but the sizes are {sections}")
    parts = tensor.split(x, count if sections is None else sections, axis)
    if x.meta.contents is None or not all(is_static(part.meta.shape) for part in parts):
        return parts
    # Unlike `split`, slices preserve the symbolic elements of a shape tensor.
    ends = itertools.accumulate((part.shape[0] for part in parts), initial=0)
    return [x[start:end] for start, end in itertools.pairwise(ends)]


@imports("Split")
def split_by_attribute(x: Variable, *, axis: int = 0, split: Ints = (), outputs: int) -> list[Variable]:
    return _split(x, list(split) or None, axis, outputs)


@imports("Split", since=13)
def split(
    x: Variable, sizes: Variable | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Variable]:
    if sizes is not None or num_outputs is None:
        return _split(x, None if sizes is None else entries(sizes, "sizes") or None, axis, outputs)
    if num_outputs != outputs:
        raise ValueError(f"num_outputs is {num_outputs}, but it has {outputs} outputs")
    total = size_of(x, normalize_axis(axis, x.ndim))
    each = (total + outputs - 1) // outputs
    sections = [larger(smaller(each, total - part * each), 0) for part in range(1, outputs)]
    return _split(x, [each, *sections], axis, outputs)


def _sliced(x: Variable, starts: Any, ends: Any, axes: Ints | None, steps: Any) -> Variable:
    listed = distinct_axes(tuple(range(len(starts))) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(listed) == len(steps):
        raise ValueError("its starts, ends, axes and steps must have one length")
    for axis, start, end, step in zip(listed, starts, ends, steps, strict=True):
        is_forwards = isinstance(step, int) and step > 0
        if isinstance(end, int) and isinstance(step, int) and (end if is_forwards else -end) >= _ENDLESS:
            end = None
        # Going backwards from before the front takes the first element, where Python takes none.
        if not is_forwards and not (isinstance(start, int) and start >= -1):
            start = larger(start, -size_of(x, axis))
        if not (is_exactly(start, 0) and end is None and is_exactly(step, 1)):
            x = apply("slice", x, axis=axis, start=start, end=end, step=step)
    return x


@imports("Slice")
def slice_by_attributes(x: Variable, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Variable:
    return _sliced(x, starts, ends, axes, None)


@imports("Slice", since=10)
def slice_(
    x: Variable, starts: Variable, ends: Variable, axes: Variable | None = None, steps: Variable | None = None
) -> Variable:
    return _sliced(
        x,
        entries(starts, "starts"),
        entries(ends, "ends"),
        None if axes is None else integers(axes, "axes"),
        None if steps is None else entries(steps, "steps"),
    )


@imports("Gather")
def gather(x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    """A constant index becomes a view, and a few constant indices preserve the symbolic elements of `x`."""
    is_few = index.meta.size == 1 or (x.meta.contents is not None and index.meta.size != 0)
    if not (is_few and index.meta.can_hold_sizes and known(index) is not None):
        return apply("gather", x, index, axis=axis)
    axis = normalize_axis(axis, x.ndim)
    picked = [apply("select", x, axis=axis, index=each) for each in integers(index, "indices")]
    if len(picked) > 1:
        return tensor.stack(picked, axis)
    return tensor.unsqueeze(picked[0], axis) if index.ndim else picked[0]


@imports("Expand")
def expand(x: Variable, shape: Variable) -> Variable:
    """Broadcasting goes both ways: a size of 1 in `shape` keeps the size of `x`."""
    sizes = entries(shape, "a shape")
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    old = [1] * (len(sizes) - x.ndim) + x.shape
    like = full(sizes, False, BOOL)
    if all(before == 1 or is_exactly(after, 1) for before, after in zip(old, sizes, strict=True)):
        wanted = [after if before == 1 else -1 for before, after in zip(old, sizes, strict=True)]
        return apply("expand", x, shape=wanted)
    # Only the shape of this is read, so compiled code never computes it.
    return tensor.expand_as(x, like | full(sizes_of(x), False, BOOL))


@imports("Tile")
def tile(x: Variable, repeats: Variable) -> Variable:
    if len(counts := entries(repeats, "repeats")) != x.ndim:
        raise ValueError(f"it needs a count for each of {x.ndim} axes, but has {len(counts)}")
    return apply("tile", x, repeats=counts)


def _blocks(x: Variable, blocksize: int) -> list[Any]:
    if x.ndim != 4 or blocksize < 1:
        raise ValueError(f"it needs 4 axes and a blocksize of at least 1, but has {x.meta} and {blocksize}")
    return sizes_of(x)


@imports("DepthToSpace")
def depth_to_space(x: Variable, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Variable:
    depth, block = _blocks(x, blocksize)[1] // blocksize**2, [blocksize] * 2
    if mode == "DCR":
        parts = tensor.transpose(tensor.unflatten(x, 1, [*block, depth]), [0, 3, 4, 1, 5, 2])
    else:
        parts = tensor.transpose(tensor.unflatten(x, 1, [depth, *block]), [0, 1, 4, 2, 5, 3])
    return tensor.flatten(tensor.flatten(parts, 4, 5), 2, 3)


@imports("SpaceToDepth")
def space_to_depth(x: Variable, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Variable:
    rows, columns = ([size // blocksize, blocksize] for size in _blocks(x, blocksize)[2:])
    parts = tensor.unflatten(tensor.unflatten(x, 3, columns), 2, rows)
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return tensor.flatten(tensor.transpose(parts, order), 1, 3)
