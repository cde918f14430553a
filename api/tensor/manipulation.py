"""Functions that rearrange, select and join elements, or read a tensor's sizes."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from oarlock.arguments import (
    Axes,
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
from oarlock.graph.builder import apply, shape_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.sizes import normalize_axis
from oarlock.graph.variable import Variable

__all__ = [
    "broadcast_to",
    "concat",
    "expand",
    "expand_as",
    "flatten",
    "gather",
    "index_add",
    "index_select",
    "numel",
    "reshape",
    "shape",
    "slice",
    "squeeze",
    "stack",
    "t",
    "transpose",
    "unsqueeze",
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


def _bounds(bounds: Shape, what: str) -> list[Any]:
    if isinstance(bounds, Variable) and bounds.ndim:
        return list(bounds)
    return [as_size(bound, what) for bound in as_sequence(bounds)]


def slice(input: Tensor, axes: Axes, starts: Shape, ends: Shape) -> Variable:
    columns = as_integers(axes, "an axis"), _bounds(starts, "a start"), _bounds(ends, "an end")
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"slice needs a start and an end for each axis, but got {axes}, {starts} and {ends}")
    result = as_variable(input)
    for axis, start, end in zip(*columns, strict=True):
        result = apply("slice", result, axis=axis, start=start, end=end, step=1)
    return result


def _row_of_indices(index: Tensor) -> Variable:
    index = as_variable(index, "the index")
    if index.shape[1:] not in ([], [1]):
        raise ValueError(f"the index must have shape [], [n] or [n, 1], but it is {index!r}; use x[index]")
    return squeeze(index, 1) if index.ndim == 2 else index


def gather(x: Tensor, index: Tensor, axis: SupportsIndex | None = None, name: str | None = None) -> Variable:
    return index_select(x, index, 0 if axis is None else axis)


def index_select(x: Tensor, index: Tensor, axis: SupportsIndex = 0, name: str | None = None) -> Variable:
    return apply("gather", x, _row_of_indices(index), axis=as_integer(axis, "axis"))


def index_add(
    x: Tensor, index: Tensor, axis: SupportsIndex, value: Tensor, alpha: float = 1, name: str | None = None
) -> Variable:
    updates = value if alpha == 1 else as_variable(value, "value") * alpha
    return apply("index_add", x, _row_of_indices(index), updates, axis=as_integer(axis, "axis"))


def concat(x: Sequence[Tensor], axis: Size = 0, name: str | None = None) -> Variable:
    return apply("concat", x, axis=as_size(axis, "axis"))


def stack(x: Sequence[Tensor], axis: SupportsIndex = 0, name: str | None = None) -> Variable:
    if not isinstance(x, list | tuple):
        raise TypeError(f"stack takes a list of variables, not {type(x).__name__}")
    axis = as_integer(axis, "axis")
    return concat([unsqueeze(each, axis) for each in x], axis)
