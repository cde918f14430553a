"""Ops that reshape, join, slice and pad. Models compute shapes with these, too."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from oarlock import tensor
from oarlock.graph.builder import apply
from oarlock.graph.indexing import setitem
from oarlock.graph.program import Variable
from oarlock.graph.sizes import is_static
from oarlock.importing.model import constant
from oarlock.importing.paddle.nodes import Declared
from oarlock.importing.paddle.operands import Number, Sizes, known_integer, known_sizes, number, sizes
from oarlock.importing.paddle.table import DTypeName, Ints, imports
from oarlock.importing.shapes import distinct_axes, is_exactly
from oarlock.nn import functional
from oarlock.tensor.arranging import pad_axes

# Paddle writes the largest int32, or more, for a slice that runs to the end.
_ENDLESS = 2**31 - 1
# An attribute that is honoured only while it is empty.
NoAxes: TypeAlias = tuple[Literal[None], ...]


@imports("assign")
def assign(x: Variable) -> Variable:
    return x


@imports("share_data", "share_data_")
def share_data(x: Variable) -> Variable:
    return x.detach()


@imports("reshape")
def reshape(x: Variable, shape: Sizes) -> Variable:
    return tensor.reshape(x, sizes(shape, "a shape"))


@imports("flatten")
def flatten(x: Variable, *, start_axis: int = 1, stop_axis: int = 1) -> Variable:
    return tensor.flatten(x, start_axis, stop_axis)


@imports("flatten2")
def flatten_to_matrix(x: Variable, *, axis: int = 1) -> Variable:
    if not 0 <= axis <= x.ndim:
        raise ValueError(f"{x.meta} cannot be cut at axis {axis}")
    return apply("flatten", apply("flatten", x, start=axis, end=x.ndim), start=0, end=axis)


@imports("squeeze")
def squeeze(x: Variable, axes: Sizes = ()) -> Variable:
    return tensor.squeeze(x, known_sizes(axes, "axes"))


@imports("unsqueeze")
def unsqueeze(x: Variable, axes: Sizes) -> Variable:
    return tensor.unsqueeze(x, known_sizes(axes, "axes"))


@imports("transpose")
def transpose(x: Variable, *, perm: Ints) -> Variable:
    return tensor.transpose(x, perm)


@imports("concat")
def concat(parts: list[Variable], axis: Sizes) -> Variable:
    return tensor.concat(parts, known_integer(axis, "an axis"))


@imports("stack")
def stack(parts: list[Variable], *, axis: int = 0) -> Variable:
    return tensor.stack(parts, axis)


def _require_parts(count: int, types: Sequence[Declared]) -> None:
    """Checks the count before any part is made, so that a small file cannot ask for a great many."""
    if count != len(types):
        raise ValueError(f"it makes {count} parts, but declares {len(types)}")


@imports("split")
def split(
    x: Variable, sections: Sizes, axis: Sizes, *, num: int = 0, types: Sequence[Declared]
) -> list[list[Variable]]:
    listed = sizes(sections, "sizes")
    _require_parts(num or len(listed), types)
    parts = tensor.split(x, num or listed, known_integer(axis, "an axis"))
    if x.meta.contents is None or not all(is_static(part.meta.shape) for part in parts):
        return [parts]
    # Unlike `split`, slices preserve the symbolic elements of a shape tensor.
    ends = itertools.accumulate((part.shape[0] for part in parts), initial=0)
    return [[x[start:end] for start, end in itertools.pairwise(ends)]]


@imports("split_with_num")
def split_with_num(x: Variable, axis: Sizes, *, num: int, types: Sequence[Declared]) -> list[list[Variable]]:
    return split(x, (), axis, num=num, types=types)


@imports("unstack", "unbind")
def unstack(x: Variable, *, axis: int = 0, num: int = 0, types: Sequence[Declared]) -> list[list[Variable]]:
    _require_parts(num or len(types), types)
    (parts,) = split(x, (1,) * len(types), axis, types=types)
    return [[apply("squeeze", part, axes=(axis % x.ndim,)) for part in parts]]


@imports("meshgrid")
def meshgrid(vectors: list[Variable]) -> list[list[Variable]]:
    return [list(tensor.meshgrid(*vectors))]


def _index(x: Variable, axes: Ints, bounds: Sequence[Sizes], dropped: Ints) -> list[Any]:
    """A slice for each axis of `x`, or one position for an axis that is dropped."""
    starts, ends, steps = (sizes(each, "bounds") for each in bounds)
    listed, gone = distinct_axes(axes, x.ndim), distinct_axes(dropped, x.ndim)
    if not len(starts) == len(ends) == len(steps) == len(listed) or not set(gone) <= set(listed):
        raise ValueError("each axis that it slices or drops needs a start, an end and a step")
    index: list[Any] = [slice(None)] * x.ndim
    for axis, start, end, step in zip(listed, starts, ends, steps, strict=True):
        if isinstance(end, int) and isinstance(step, int) and (end if step > 0 else -end) >= _ENDLESS:
            end = None
        if is_exactly(start, 0) and is_exactly(step, 1) and axis not in gone:
            start = None
        index[axis] = start if axis in gone else slice(start, end, step)
    return index


@imports("strided_slice")
def strided_slice(
    x: Variable, starts: Sizes, ends: Sizes, steps: Sizes, *, axes: Ints, decrease_axis: Ints = ()
) -> Variable:
    index = _index(x, axes, (starts, ends, steps), decrease_axis)
    for axis, entry in reversed(list(enumerate(index))):
        if not isinstance(entry, slice):
            x = apply("select", x, axis=axis, index=entry)
        elif entry.start is not None or entry.stop is not None:
            x = apply("slice", x, axis=axis, start=entry.start, end=entry.stop, step=entry.step)
    return x


@imports("strided_slice_v1")
def strided_slice_v1(
    x: Variable, starts: Sizes, ends: Sizes, steps: Sizes, *, axes: Ints, decrease_axis: Ints = ()
) -> Variable:
    """Before Paddle 3, going backwards to -1 means all the way to the front."""
    pairs = zip(sizes(ends, "ends"), known_sizes(steps, "steps"), strict=True)
    stops = tuple(-_ENDLESS if step < 0 and is_exactly(end, -1) else end for end, step in pairs)
    return strided_slice(x, starts, stops, steps, axes=axes, decrease_axis=decrease_axis)


@imports("slice")
def slice_(x: Variable, starts: Sizes, ends: Sizes, *, axes: Ints, decrease_axis: Ints = ()) -> Variable:
    return strided_slice(x, starts, ends, (1,) * len(axes), axes=axes, decrease_axis=decrease_axis)


@imports("set_value_with_tensor")
def set_value_with_tensor(
    x: Variable,
    value: Variable | tuple[float, ...],
    *bounds: Sizes,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: NoAxes = (),
    shape: Ints = (),
    dtype: DTypeName | None = None,
) -> Variable:
    """`shape` and `dtype` describe a value that is listed as numbers."""
    if not isinstance(value, Variable):
        value = constant(np.array(value, dtype or x.dtype).reshape(shape if len(value) != 1 else ()))
    return setitem(x, tuple(_index(x, axes, bounds, decrease_axes)), value)


@imports("set_value")
def set_value(
    x: Variable,
    *bounds: Sizes,
    axes: Ints,
    values: tuple[float, ...],
    shape: Ints,
    decrease_axes: Ints = (),
    none_axes: NoAxes = (),
) -> Variable:
    return set_value_with_tensor(x, values, *bounds, axes=axes, decrease_axes=decrease_axes, shape=shape)


@imports("expand")
def expand(x: Variable, shape: Sizes) -> Variable:
    return tensor.expand(x, sizes(shape, "a shape"))


@imports("expand_as")
def expand_as(x: Variable, like: Variable | None = None, *, target_shape: Ints = ()) -> Variable:
    return tensor.expand(x, target_shape) if like is None else tensor.expand_as(x, like)


@imports("tile")
def tile(x: Variable, repeats: Sizes) -> Variable:
    return tensor.tile(x, sizes(repeats, "repeats"))


@imports("flip")
def flip(x: Variable, *, axis: Ints) -> Variable:
    return tensor.flip(x, axis)


@imports("roll")
def roll(x: Variable, shifts: Sizes, *, axis: Ints = ()) -> Variable:
    return tensor.roll(x, sizes(shifts, "shifts"), axis or None)


@imports("tril")
def tril(x: Variable, *, diagonal: int = 0) -> Variable:
    return tensor.tril(x, diagonal)


@imports("triu", "tril_triu")
def triu(x: Variable, *, diagonal: int = 0, lower: bool = False) -> Variable:
    return (tensor.tril if lower else tensor.triu)(x, diagonal)


@imports("gather")
def gather(x: Variable, index: Variable, axis: Sizes | None = None, *, overwrite: bool = True) -> Variable:
    """`overwrite` chooses how Paddle computes the gradient."""
    return tensor.gather(x, index, 0 if axis is None else known_integer(axis, "an axis"))


@imports("index_select")
def index_select(x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    return tensor.index_select(x, index, axis)


@imports("gather_nd")
def gather_nd(x: Variable, index: Variable) -> Variable:
    return tensor.gather_nd(x, index)


@imports("index_sample")
def index_sample(x: Variable, index: Variable) -> Variable:
    return tensor.index_sample(x, index)


@imports("take_along_axis")
def take_along_axis(x: Variable, index: Variable, *, axis: int) -> Variable:
    return tensor.take_along_axis(x, index, axis, broadcast=False)


@imports("pad")
def pad(x: Variable, value: Number = 0.0, *, paddings: Ints) -> Variable:
    pairs = list(zip(paddings[::2], paddings[1::2], strict=True))
    return pad_axes(x, pairs, "constant", number(value, "the value"))


@imports("pad3d")
def pad3d(
    x: Variable,
    paddings: Sizes,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    pad_value: float = 0.0,
    data_format: Literal["NCDHW", "NDHWC"] = "NCDHW",
) -> Variable:
    if len(amounts := sizes(paddings, "paddings")) != 6 or x.ndim != 5:
        raise ValueError(f"it needs 5 axes and 6 paddings, but has {x.meta} and {len(amounts)}")
    return functional.pad(x, amounts, mode, pad_value, data_format)
