"""Sizes that a model passes as tensors. They stay symbolic, so that reading one ends no compiled segment."""

from typing import Any

from oarlock.graph.builder import apply, as_index
from oarlock.graph.dtypes import INDICES
from oarlock.graph.program import Variable
from oarlock.graph.sizes import is_static, normalize_axis
from oarlock.importing.values import integers, known, rearranged_from


def entries(sizes: Variable, what: str) -> list[Any]:
    """The elements of an integer tensor: an int for each that is known, and otherwise a 0-d tensor."""
    if sizes.dtype.kind not in "iu" or sizes.ndim > 1:
        raise TypeError(f"{what} must be an integer tensor of rank 0 or 1, not {sizes.meta}")
    if known(sizes) is not None or not is_static(sizes.meta.shape) or not sizes.meta.is_tiny:
        return list(integers(sizes, what))
    # PyTorch reorders the sizes of a padding as a matrix, and only a vector keeps track of sizes.
    if sizes.meta.contents is None and (found := rearranged_from(sizes)):
        listed = entries(found[0], what)
        return [listed[position] for position in found[1]]
    if sizes.dtype not in INDICES:
        sizes = as_index(sizes)
    if not sizes.ndim:
        return [sizes]
    contents = sizes.meta.contents or [None] * sizes.shape[0]
    return [
        size if isinstance(size, int) else apply("select", sizes, axis=0, index=index)
        for index, size in enumerate(contents)
    ]


def only_entry(size: Variable, what: str) -> Any:
    if len(listed := entries(size, what)) != 1:
        raise ValueError(f"{what} must be one number, not {size.meta}")
    return listed[0]


def as_shape(sizes: Variable, what: str) -> Any:
    """A value for an attribute that is a list of sizes."""
    is_whole = sizes.meta.can_hold_sizes and known(sizes) is None
    return sizes if is_whole else entries(sizes, what)


def is_exactly(size: Any, number: int) -> bool:
    """Whether a size is known to be that number."""
    return isinstance(size, int) and size == number


def distinct_axes(axes: tuple[int, ...], rank: int) -> list[int]:
    """The axes as non-negative numbers, in the order given. Raises if one is repeated."""
    listed = [normalize_axis(axis, rank) for axis in axes]
    if len(set(listed)) < len(listed):
        raise ValueError(f"the axes {list(axes)} name one axis twice")
    return listed
