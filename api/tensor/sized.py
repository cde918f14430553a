"""Functions whose results' sizes come from their arguments, which may be tensors."""

import itertools
import math
from typing import Any, SupportsIndex

import numpy as np

from oarlock.arguments import (
    Operand,
    Shape,
    Size,
    Tensor,
    as_integer,
    as_number,
    as_sequence,
    as_shape,
    as_size,
    as_variable,
)
from oarlock.framework import dtype_or_default
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOAT64, FLOATS, INT64, LARGEST_INT64, UINT64, as_dtype
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis

__all__ = [
    "arange",
    "chunk",
    "dsplit",
    "hsplit",
    "split",
    "tensor_split",
    "tile",
    "unbind",
    "unstack",
    "vsplit",
]


def split(x: Tensor, num_or_sections: Shape, axis: Size = 0, name: str | None = None) -> list[Variable]:
    """A number of equal parts, or parts of the listed sizes, of which one may be -1 for what is left."""
    sections: Any = num_or_sections
    if isinstance(sections, Variable) and not sections.ndim:
        raise TypeError("the number of parts must be a Python integer; only their sizes can be tensors")
    is_count = not isinstance(sections, Variable | list | tuple) and np.ndim(sections) == 0
    sections = as_integer(sections, "the number of parts") if is_count else as_shape(sections)
    attributes = {"axis": as_size(axis, "axis"), "sections": sections}
    return list(builder.append_op("split", [x], attributes).outputs)


def chunk(x: Tensor, chunks: Shape, axis: Size = 0, name: str | None = None) -> list[Variable]:
    return split(x, chunks, axis)


def tensor_split(
    x: Tensor, num_or_indices: Shape, axis: SupportsIndex = 0, name: str | None = None
) -> list[Variable]:
    """A number of parts whose sizes differ by at most 1, the larger first; or the parts between indices."""
    x = as_variable(x)
    axis = normalize_axis(as_integer(axis, "axis"), x.ndim)
    if isinstance(num_or_indices, list | tuple) or getattr(num_or_indices, "ndim", 0) > 0:
        given = list(num_or_indices) if isinstance(num_or_indices, Variable) else as_sequence(num_or_indices)
        cuts = [as_size(each, "an index") for each in given]
    else:
        if (count := as_integer(num_or_indices, "the number of parts")) < 1:
            raise ValueError(f"there must be at least one part, but {count} were asked for")
        size = builder.size_of(x, axis)
        cuts = list(itertools.accumulate((size + (count - 1 - part)) // count for part in range(count - 1)))
    bounds = itertools.pairwise([None, *cuts, None])
    return [builder.apply("slice", x, axis=axis, start=start, end=end, step=1) for start, end in bounds]


def _with_axes(x: Tensor, least: int, function: str) -> Variable:
    if (x := as_variable(x)).ndim < least:
        raise ValueError(f"{function} needs a tensor of rank {least} or more, but got {x!r}")
    return x


def hsplit(x: Tensor, num_or_indices: Shape, name: str | None = None) -> list[Variable]:
    return tensor_split(_with_axes(x, 1, "hsplit"), num_or_indices, min(x.ndim - 1, 1))


def vsplit(x: Tensor, num_or_indices: Shape, name: str | None = None) -> list[Variable]:
    return tensor_split(_with_axes(x, 2, "vsplit"), num_or_indices, 0)


def dsplit(x: Tensor, num_or_indices: Shape, name: str | None = None) -> list[Variable]:
    return tensor_split(_with_axes(x, 3, "dsplit"), num_or_indices, 2)


def unstack(x: Tensor, axis: SupportsIndex = 0, num: SupportsIndex | None = None) -> list[Variable]:
    """`num` says how many parts there are, where the axis's size is known only at run time."""
    x = as_variable(x)
    axis = normalize_axis(as_integer(axis, "axis"), x.ndim)
    count = x.shape[axis] if num is None else as_integer(num, "num")
    if count < 0:
        raise ValueError(f"the size of axis {axis} of {x!r} is not known; give it as unstack's num")
    if x.shape[axis] not in (count, -1):
        raise ValueError(f"num is {count}, but axis {axis} of {x!r} has size {x.shape[axis]}")
    return [
        builder.apply("squeeze", part, axes=(axis,))
        for part in (split(x, [1] * count, axis) if count else ())
    ]


def unbind(input: Tensor, axis: SupportsIndex = 0) -> list[Variable]:
    return unstack(input, axis)


def tile(x: Tensor, repeat_times: Shape, name: str | None = None) -> Variable:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, but it is {name!r}; pass one list: tile(x, [2, 3])")
    return builder.apply("tile", x, repeats=as_shape(repeat_times))


def arange(
    start: Operand = 0,
    end: Operand | None = None,
    step: Operand = 1,
    dtype: Any = None,
    *,
    name: str | None = None,
) -> Variable:
    """int64, or the default float dtype if a bound is a float. An integer `dtype` truncates the bounds."""
    given = (0, start, step) if end is None else (start, end, step)
    bounds = [each if isinstance(each, Variable) else as_number(each, "a bound of arange") for each in given]
    if dtype is None:
        dtype = dtype_or_default(None) if any(map(_is_float, bounds)) else INT64
    if (dtype := as_dtype(dtype)) not in FLOATS:
        bounds = [_truncated(each) if _is_float(each) else each for each in bounds]
    if any(isinstance(each, Variable) and _is_float(each) for each in bounds):
        tensors = (each if isinstance(each, Variable) else builder.full((), each, FLOAT64) for each in bounds)
        result = builder.apply("arange_of_floats", *tensors, dtype=dtype)
    elif dtype == UINT64 and isinstance(start := bounds[0], int) and start > LARGEST_INT64:
        # The op counts in int64.
        result = arange(0, bounds[1] - start, bounds[2], INT64).astype(dtype) + start
    else:
        result = builder.apply("arange", start=bounds[0], end=bounds[1], step=bounds[2], dtype=dtype)
    result.stop_gradient = True
    return result


def _is_float(bound: Variable | float) -> bool:
    return bound.dtype in FLOATS if isinstance(bound, Variable) else isinstance(bound, float)


def _truncated(bound: Variable | float) -> Variable | int:
    if isinstance(bound, Variable):
        return bound.astype(INT64)
    if not math.isfinite(bound):
        raise ValueError(f"the bounds of arange must be finite, but one is {bound}")
    return int(bound)
