"""Reshaping, joining, slicing and searching."""

from collections.abc import Sequence
from typing import Any, SupportsIndex, cast

from oarlock import tensor
from oarlock.arguments import Axes, Shape, Size, Tensor, as_integer, as_integers, as_variable
from oarlock.fluid.layers.activation import activated
from oarlock.fluid.layers.conventions import as_matrix, ranked
from oarlock.graph.builder import size_of
from oarlock.graph.dtypes import INT32
from oarlock.graph.program import Variable
from oarlock.tensor import flip as reverse, multiplex, scatter_nd, shard_index, slice, transpose
from oarlock.tensor.arranging import pad_axes
from oarlock.tensor.manipulation import Joinable

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "concat",
    "expand",
    "expand_as",
    "flatten",
    "gather",
    "gather_nd",
    "multiplex",
    "pad",
    "reshape",
    "reverse",
    "scatter",
    "scatter_nd",
    "scatter_nd_add",
    "shape",
    "shard_index",
    "size",
    "slice",
    "split",
    "squeeze",
    "stack",
    "strided_slice",
    "topk",
    "transpose",
    "unsqueeze",
    "unstack",
    "where",
]


def shape(input: Tensor) -> Variable:
    return tensor.shape(input).astype(INT32)


def size(input: Tensor) -> Variable:
    return ranked(tensor.numel(input))


def reshape(
    x: Tensor,
    shape: Shape,
    actual_shape: Variable | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """A size of 0 is the input's. `actual_shape` overrules `shape`. `inplace` is a hint about memory."""
    return activated(tensor.reshape(x, shape if actual_shape is None else actual_shape), act)


def flatten(x: Tensor, axis: int = 1, name: str | None = None) -> Variable:
    """A matrix, whose rows are the axes before `axis`."""
    return as_matrix(as_variable(x), as_integer(axis, "axis"))


def squeeze(input: Tensor, axes: Axes, name: str | None = None) -> Variable:
    """With no axes, all that have size 1."""
    return ranked(tensor.squeeze(input, as_integers(axes, "axes") or None))


def unsqueeze(input: Tensor, axes: Axes, name: str | None = None) -> Variable:
    return tensor.unsqueeze(input, axes)


def concat(input: Sequence[Tensor] | Joinable, axis: Size = 0, name: str | None = None) -> Variable:
    return tensor.concat(_members(input), axis)


def stack(x: Sequence[Tensor] | Joinable, axis: int = 0, name: str | None = None) -> Variable:
    return tensor.stack(_members(x), axis)


def _members(given: Sequence[Tensor] | Joinable) -> list[Variable] | Joinable:
    """Indexing a vector, as in `shape(x)[0]`, gives no axis here and one in fluid."""
    if isinstance(given, Joinable):
        return given
    return [ranked(as_variable(each)) for each in ([given] if isinstance(given, Variable) else given)]


def split(input: Tensor, num_or_sections: Any, dim: Size = -1, name: str | None = None) -> list[Variable]:
    return tensor.split(input, num_or_sections, dim)


def unstack(x: Tensor, axis: int = 0, num: int | None = None) -> list[Variable]:
    return [*map(ranked, tensor.unstack(x, axis, num))]


def expand(x: Tensor, expand_times: Shape, name: str | None = None) -> Variable:
    """Repeats each axis, as `paddle.tile` does."""
    x = as_variable(x)
    if isinstance(expand_times, list | tuple) and len(expand_times) != x.ndim:
        raise ValueError(f"expand_times needs a count for each axis of {x!r}, but it is {expand_times}")
    return tensor.tile(x, expand_times)


def expand_as(x: Tensor, target_tensor: Tensor, name: str | None = None) -> Variable:
    """Repeats `x` to the shape of `target_tensor`, whose sizes must be multiples of its own."""
    x, target = as_variable(x), as_variable(target_tensor, "target_tensor")
    if x.ndim != target.ndim:
        raise ValueError(f"expand_as needs tensors of one rank, but got {x!r} and {target!r}")
    counts = [
        1 if own in (1, wanted) and own != -1 else size_of(target, axis) // size_of(x, axis)
        for axis, (own, wanted) in enumerate(zip(x.shape, target.shape, strict=True))
    ]
    return tensor.expand_as(tensor.tile(x, counts), target)


def pad(x: Tensor, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None) -> Variable:
    """`paddings` has the widths before and after the first axis, then the second, and so on."""
    x, widths = as_variable(x), as_integers(paddings, "each of paddings")
    if len(widths) != 2 * x.ndim:
        raise ValueError(f"paddings needs two widths for each axis of {x!r}, but it is {list(widths)}")
    return pad_axes(x, list(zip(widths[::2], widths[1::2], strict=True)), "constant", pad_value)


def strided_slice(input: Tensor, axes: Axes, starts: Shape, ends: Shape, strides: Shape) -> Variable:
    return tensor.strided_slice(input, axes, starts, ends, strides)


def gather(input: Tensor, index: Tensor, overwrite: bool = True) -> Variable:
    """The gradients of a repeated row always add up, whatever `overwrite` says."""
    return tensor.gather(input, index)


def gather_nd(input: Tensor, index: Tensor, name: str | None = None) -> Variable:
    return ranked(tensor.gather_nd(input, index))


def scatter(
    input: Tensor, index: Tensor, updates: Tensor, name: str | None = None, overwrite: bool = True
) -> Variable:
    return tensor.scatter(input, index, updates, overwrite)


def scatter_nd_add(ref: Tensor, index: Tensor, updates: Tensor, name: str | None = None) -> Variable:
    return tensor.scatter_nd_add(ref, index, updates)


def where(condition: Tensor) -> Variable:
    """A row of coordinates for each true element."""
    return cast(Variable, tensor.nonzero(condition))


def argmax(x: Tensor, axis: SupportsIndex = 0) -> Variable:
    return ranked(tensor.argmax(x, axis))


def argmin(x: Tensor, axis: SupportsIndex = 0) -> Variable:
    return ranked(tensor.argmin(x, axis))


def argsort(
    input: Tensor, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """The sorted values, and their positions."""
    positions = tensor.argsort(input, axis, descending)
    return tensor.take_along_axis(input, positions, axis), positions


def topk(input: Tensor, k: Size, name: str | None = None) -> tuple[Variable, Variable]:
    return tensor.topk(input, k)
