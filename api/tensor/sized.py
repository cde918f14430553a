"""Functions whose results' sizes come from their arguments, which may be tensors."""

import math
from typing import Any

import numpy as np

from oarlock.arguments import Operand, Shape, Size, Tensor, as_integer, as_number, as_shape, as_size
from oarlock.framework import dtype_or_default
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOAT64, FLOATS, INT64, as_dtype
from oarlock.graph.variable import Variable

__all__ = ["arange", "split", "tile"]

__all__ = ["arange", "split", "tile"]


def split(x: Tensor, num_or_sections: Shape, axis: Size = 0, name: str | None = None) -> list[Variable]:
    """A number of equal parts, or parts of the listed sizes, of which one may be -1 for what is left."""
    sections: Any = num_or_sections
    if isinstance(sections, Variable) and not sections.ndim:
        raise TypeError("the number of parts must be a Python integer; only their sizes can be tensors")
    is_count = not isinstance(sections, Variable | list | tuple) and np.ndim(sections) == 0
    sections = as_integer(sections, "the number of parts") if is_count else as_shape(sections)
    attributes = {"axis": as_size(axis, "axis"), "sections": sections}
    return list(builder.append_op("split", [x], attributes).outputs)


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
