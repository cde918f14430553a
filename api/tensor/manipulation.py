"""Functions that rearrange, select and join elements, or read a tensor's sizes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from oarlock.arguments import (
    Axes,
    Operand,
    Shape,
    Size,
    Tensor,
    as_integer,
    as_integers,
    as_sequence,
    as_shape,
    as_size,
    as_variable,
)
from oarlock.framework import dtype_or_default
from oarlock.graph.builder import apply, full, shape_of
from oarlock.graph.dtypes import BOOL, INT64
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_tensors",
    "broadcast_to",
    "column_stack",
    "concat",
    "dstack",
    "expand",
    "expand_as",
    "flatten",
    "gather",
    "hstack",
    "index_add",
    "index_select",
    "moveaxis",
    "numel",
    "reshape",
    "shape",
    "slice",
    "squeeze",
    "stack",
    "strided_slice",
    "swapaxes",
    "t",
    "transpose",
    "unflatten",
    "unsqueeze",
    "view",
    "view_as",
    "vstack",
]


def shape(input: Tensor) -> Variable:
    return apply("shape", input)


def numel(x: Tensor, name: str | None = None) -> Variable:
    x = as_variable(x)
    return apply("count", x, axes=tuple(range(x.ndim)), dtype=INT64)


def reshape(x: Tensor, shape: Shape, name: str | None = None) -> Variable:
    _check_name(name, "reshape(x, [2, 3])")
    return apply("reshape", x, shape=as_shape(shape))


def _check_name(name: object, example: str) -> None:
    """`x.reshape(-1, 3)` would otherwise take the 3 for a name."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, but it is {name!r}; pass the sizes as one list: {example}")


def flatten(
    x: Tensor, start_axis: SupportsIndex = 0, stop_axis: SupportsIndex = -1, name: str | None = None
) -> Variable:
    x = as_variable(x)
    start, stop = (
        normalize_axis(as_integer(axis, "an axis"), x.ndim or 1) for axis in (start_axis, stop_axis)
    )
    if start > stop:
        raise ValueError(f"flatten needs start_axis <= stop_axis, but they are {start} and {stop}")
    return apply("flatten", x, start=start, end=stop + 1)


def unflatten(x: Tensor, axis: SupportsIndex, shape: Shape, name: str | None = None) -> Variable:
    return apply("unflatten", x, axis=as_integer(axis, "axis"), shape=as_shape(shape))


def view(x: Tensor, shape_or_dtype: Shape, name: str | None = None) -> Variable:
    """`reshape`. The result is a variable of its own: writing one does not change the other."""
    if isinstance(shape_or_dtype, str | type | np.dtype):
        raise NotImplementedError("view does not support reading the bits as another dtype; use astype")
    _check_name(name, "view(x, [2, 3])")
    return reshape(x, shape_or_dtype)


def view_as(x: Tensor, other: Tensor, name: str | None = None) -> Variable:
    return apply("reshape_like", x, other)


def _with_rank(x: Operand, rank: int) -> Variable:
    """As in NumPy, a vector becomes a row, and a third axis goes last."""
    if not isinstance(x, Variable | np.ndarray | np.generic):
        array = np.asarray(x)
        x = array.astype(dtype_or_default(None)) if array.dtype.kind == "f" else array
    x = as_variable(np.asarray(x) if isinstance(x, np.generic) else x)
    return unsqueeze(x, [0, 0, -1][x.ndim : rank])


def _one_or_list(results: list[Variable]) -> Variable | list[Variable]:
    return results[0] if len(results) == 1 else results


def atleast_1d(*inputs: Operand, name: str | None = None) -> Variable | list[Variable]:
    return _one_or_list([_with_rank(each, 1) for each in inputs])


def atleast_2d(*inputs: Operand, name: str | None = None) -> Variable | list[Variable]:
    return _one_or_list([_with_rank(each, 2) for each in inputs])


def atleast_3d(*inputs: Operand, name: str | None = None) -> Variable | list[Variable]:
    return _one_or_list([_with_rank(each, 3) for each in inputs])


def squeeze(x: Tensor, axis: Axes | None = None, name: str | None = None) -> Variable:
    """A listed axis stays if its size is known and not 1. Without a list, axes of unknown size stay."""
    x = as_variable(x)
    listed = [normalize_axis(each, x.ndim or 1) for each in as_integers(() if axis is None else axis, "axis")]
    axes = [
        each
        for each, size in enumerate(x.shape)
        if (each in listed and size in (1, -1)) or (not listed and size == 1)
    ]
    return apply("squeeze", x, axes=axes)


def unsqueeze(x: Tensor, axis: Axes, name: str | None = None) -> Variable:
    return apply("unsqueeze", x, axes=as_integers(axis, "axis"))


def transpose(x: Tensor, perm: Sequence[SupportsIndex], name: str | None = None) -> Variable:
    return apply("transpose", x, perm=as_integers(perm, "each axis in perm"))


def moveaxis(x: Tensor, source: Axes, destination: Axes, name: str | None = None) -> Variable:
    x = as_variable(x)
    old, new = (
        [normalize_axis(each, x.ndim) for each in as_integers(axes, "an axis")]
        for axes in (source, destination)
    )
    if not len(old) == len(set(old)) == len(new) == len(set(new)):
        raise ValueError(
            f"each axis must be moved once, to a place of its own, but got {source} and {destination}"
        )
    order = [axis for axis in range(x.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def swapaxes(x: Tensor, perm: Axes, axis2: SupportsIndex | None = None) -> Variable:
    """Exchanges two axes. As in Paddle, one list of all the axes makes it `transpose`."""
    x = as_variable(x)
    if axis2 is None:
        return transpose(x, as_integers(perm, "each axis in perm"))
    first, second = (normalize_axis(as_integer(axis, "an axis"), x.ndim) for axis in (perm, axis2))
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def t(input: Tensor, name: str | None = None) -> Variable:
    input = as_variable(input)
    if input.ndim > 2:
        raise ValueError(f"t takes at most two axes, but got {input!r}; use transpose")
    return input.T


def expand(x: Tensor, shape: Shape, name: str | None = None) -> Variable:
    _check_name(name, "expand(x, [2, 3])")
    return apply("expand", x, shape=as_shape(shape))


broadcast_to = expand


def expand_as(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    return apply("expand", x, shape=shape_of(as_variable(y)))


def broadcast_tensors(input: Sequence[Tensor], name: str | None = None) -> list[Variable]:
    tensors = _listed(input, "broadcast_tensors")
    # Only the shape of this is read, so compiled code never computes it.
    whole = functools.reduce(operator.or_, (full(shape_of(each), False, BOOL) for each in tensors))
    return [expand_as(each, whole) for each in tensors]


def as_sizes(bounds: Shape, what: str) -> list[Any]:
    """Integers and one-element tensors, from a list of them, a lone one, or a tensor of known length."""
    if isinstance(bounds, Variable) and bounds.ndim:
        return list(bounds)
    return [as_size(bound, what) for bound in as_sequence(bounds)]


def slice(input: Tensor, axes: Axes, starts: Shape, ends: Shape) -> Variable:
    return strided_slice(input, axes, starts, ends, [1] * len(as_sequence(axes)))


def slice_bounds(axes: Axes, starts: Shape, ends: Shape, strides: Shape) -> list[dict[str, Any]]:
    """The attributes of a `slice` op for each axis."""
    columns = as_integers(axes, "an axis"), as_sizes(starts, "a start"), as_sizes(ends, "an end")
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"slice needs a start and an end for each axis, but got {axes}, {starts} and {ends}")
    if len(steps := as_sizes(strides, "a stride")) != len(columns[0]):
        raise ValueError(f"there must be a stride for each axis, but got {strides} for {axes}")
    rows = zip(*columns, steps, strict=True)
    return [{"axis": axis, "start": start, "end": end, "step": step} for axis, start, end, step in rows]


def strided_slice(
    x: Tensor, axes: Axes, starts: Shape, ends: Shape, strides: Shape, name: str | None = None
) -> Variable:
    """Python's `start:end:stride` on each of `axes`."""
    result = as_variable(x)
    for bounds in slice_bounds(axes, starts, ends, strides):
        result = apply("slice", result, **bounds)
    return result


def row_of_indices(index: Tensor) -> Variable:
    index = as_variable(index, "the index")
    if index.shape[1:] not in ([], [1]):
        raise ValueError(f"the index must have shape [], [n] or [n, 1], but it is {index!r}; use x[index]")
    return squeeze(index, 1) if index.ndim == 2 else index


def gather(x: Tensor, index: Tensor, axis: SupportsIndex | None = None, name: str | None = None) -> Variable:
    return index_select(x, index, 0 if axis is None else axis)


def index_select(x: Tensor, index: Tensor, axis: SupportsIndex = 0, name: str | None = None) -> Variable:
    return apply("gather", x, row_of_indices(index), axis=as_integer(axis, "axis"))


def index_add(
    x: Tensor, index: Tensor, axis: SupportsIndex, value: Tensor, alpha: float = 1, name: str | None = None
) -> Variable:
    updates = value if alpha == 1 else as_variable(value, "value") * alpha
    return apply("index_add", x, row_of_indices(index), updates, axis=as_integer(axis, "axis"))


class Joinable:
    """What `concat` and `stack` take in place of a Python list: a tensor array."""

    def joined(self, axis: int, is_new_axis: bool) -> Variable:
        raise NotImplementedError

    def sizes_along(self, axis: int) -> Variable:
        """Each element's size on that axis, as int32. An axis after the last has size 1."""
        raise NotImplementedError


def tensor_array_to_tensor(
    input: Joinable, axis: SupportsIndex = 1, use_stack: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """An array's elements, concatenated or stacked, and the size of each on that axis."""
    if not isinstance(input, Joinable):
        raise TypeError(f"the array must come from create_array or array_write, but it is {input!r}")
    axis = as_integer(axis, "axis")
    joined = input.joined(axis, bool(use_stack))
    return joined, input.sizes_along(normalize_axis(axis, joined.ndim))


def concat(x: Sequence[Tensor] | Joinable, axis: Size = 0, name: str | None = None) -> Variable:
    if isinstance(x, Joinable):
        return x.joined(as_integer(axis, "the axis along which an array is joined"), is_new_axis=False)
    return apply("concat", x, axis=as_size(axis, "axis"))


def stack(x: Sequence[Tensor] | Joinable, axis: SupportsIndex = 0, name: str | None = None) -> Variable:
    axis = as_integer(axis, "axis")
    if isinstance(x, Joinable):
        return x.joined(axis, is_new_axis=True)
    return concat([unsqueeze(each, axis) for each in _listed(x, "stack")], axis)


def _listed(tensors: Sequence[Tensor], function: str) -> list[Variable]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{function} takes a list of variables, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{function} needs at least one tensor")
    return [as_variable(each) for each in tensors]


def hstack(x: Sequence[Tensor], name: str | None = None) -> Variable:
    parts = [_with_rank(each, 1) for each in _listed(x, "hstack")]
    return concat(parts, 0 if parts[0].ndim == 1 else 1)


def vstack(x: Sequence[Tensor], name: str | None = None) -> Variable:
    return concat([_with_rank(each, 2) for each in _listed(x, "vstack")], 0)


def dstack(x: Sequence[Tensor], name: str | None = None) -> Variable:
    return concat([_with_rank(each, 3) for each in _listed(x, "dstack")], 2)


def column_stack(x: Sequence[Tensor], name: str | None = None) -> Variable:
    return concat([unsqueeze(each, [-1] * (2 - each.ndim)) for each in _listed(x, "column_stack")], 1)
