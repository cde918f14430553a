"""Layouts. A tensor's layout is the order of its axes in memory, from the outermost to the innermost.

Kernel keys, op rules and plans refer to a layout by name. A name stands for an order of one rank, and for
row-major at every other rank, so an NHWC kernel gets its matrices and vectors row-major.
"""

import functools
import operator
import re
from collections.abc import Sequence
from typing import TypeAlias

AxisOrder: TypeAlias = tuple[int, ...]

# A kernel with this layout takes each input as it is.
ANY_LAYOUT = "any"
ROW_MAJOR = "row-major"
# For an image of logical shape [N, C, H, W]: row-major, and channels-last. Other orders are named
# "axes(1,0)".
NCHW, NHWC = "NCHW", "NHWC"
TO_CHANNELS_LAST, FROM_CHANNELS_LAST = (0, 2, 3, 1), (0, 3, 1, 2)


def channels_last(rank: int) -> AxisOrder | None:
    """The order of [N, C, ...] with C innermost. With no spatial axes that is row-major."""
    return (0, *range(2, rank), 1) if rank > 2 else None


def layout_name(order: AxisOrder | None, rank: int) -> str:
    """The name of an order of `rank` axes. None is row-major."""
    if order is None:
        return NCHW if rank == 4 else ROW_MAJOR
    return NHWC if order == TO_CHANNELS_LAST else f"axes({','.join(map(str, order))})"


def axis_order(layout: str, rank: int) -> AxisOrder | None:
    """The order that a layout gives a tensor of this rank, or None if that is row-major."""
    order = _named_order(layout)
    return order if order is not None and len(order) == rank else None


def layouts_differ(first: str, second: str, rank: int) -> bool:
    """Whether they order a tensor of this rank differently. "any" differs from nothing."""
    return ANY_LAYOUT not in (first, second) and axis_order(first, rank) != axis_order(second, rank)


def as_layout(layout: str | Sequence[int]) -> str:
    """The name of a layout that a user has given by name or as an order. Raises if it is neither."""
    if isinstance(layout, str):
        _named_order(layout)
        return layout
    order = tuple(map(operator.index, layout))
    return layout_name(_checked(order), len(order))


def inverse(order: Sequence[int]) -> AxisOrder:
    """The permutation that undoes a transpose by `order`."""
    return tuple(map(order.index, range(len(order))))


@functools.cache
def _named_order(layout: str) -> AxisOrder | None:
    if layout in (ANY_LAYOUT, ROW_MAJOR, NCHW):
        return None
    if layout == NHWC:
        return TO_CHANNELS_LAST
    if listed := re.fullmatch(r"axes\((\d+(?:,\d+)*)\)", layout):
        return _checked(tuple(map(int, listed[1].split(","))))
    raise ValueError(
        f"there is no layout {layout!r}; use 'any', 'row-major', 'NCHW', 'NHWC', "
        "or an order of axes such as (1, 0)"
    )


def _checked(order: AxisOrder) -> AxisOrder | None:
    row_major = tuple(range(len(order)))
    if tuple(sorted(order)) != row_major:
        raise ValueError(f"a layout must list each axis once, counting from 0, but it is {list(order)}")
    return None if order == row_major else order
