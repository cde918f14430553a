"""Functions that combine the elements along some axes."""

from typing import Any, SupportsIndex

from oarlock.arguments import Axes, Tensor, as_integer, as_integers, as_variable
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.dtypes import as_dtype
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.elementwise import in_dtype

__all__ = ["all", "amax", "amin", "any", "argmax", "argmin", "max", "mean", "min", "sum"]


def reduced_axes(x: Variable, axis: Axes | None, function: str) -> list[int]:
    """None and an empty list both mean every axis, and a 0-d tensor takes axis 0 or -1, as in Paddle."""
    given = () if axis is None else as_integers(axis, f"an axis of {function}")
    axes = sorted(normalize_axis(each, x.ndim or 1) for each in given)
    return axes if axes and x.ndim else list(range(x.ndim))


def _reduce(op_type: str, x: Tensor, axis: Axes | None, keepdim: bool, **attributes: Any) -> Variable:
    x = as_variable(x)
    return apply(op_type, x, axes=reduced_axes(x, axis, op_type), keepdim=bool(keepdim), **attributes)


def sum(
    x: Tensor, axis: Axes | None = None, dtype: Any = None, keepdim: bool = False, name: str | None = None
) -> Variable:
    if dtype is None:
        return _reduce("sum", x, axis, keepdim)
    return cast_to(_reduce("sum", x := in_dtype(x, dtype), axis, keepdim), x.dtype)


def mean(
    x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None, *, dtype: Any = None
) -> Variable:
    return _reduce("mean", in_dtype(x, dtype), axis, keepdim)


def max(x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None) -> Variable:
    return _reduce("max", x, axis, keepdim)


def min(x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None) -> Variable:
    return _reduce("min", x, axis, keepdim)


# In Paddle 3 the elements that tie share the gradient under either name.
amax, amin = max, min


def any(x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None) -> Variable:
    return _reduce("any", x, axis, keepdim)


def all(x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None) -> Variable:
    return _reduce("all", x, axis, keepdim)


def _position(op_type: str, x: Tensor, axis: SupportsIndex | None, keepdim: bool, dtype: Any) -> Variable:
    x = as_variable(x)
    if axis is not None and x.ndim:
        return _reduce(op_type, x, as_integer(axis, "axis"), keepdim, dtype=as_dtype(dtype))
    flat = _reduce(op_type, apply("flatten", x, start=0, end=x.ndim), axis, False, dtype=as_dtype(dtype))
    return apply("reshape", flat, shape=(1,) * x.ndim) if keepdim else flat


def argmax(
    x: Tensor,
    axis: SupportsIndex | None = None,
    keepdim: bool = False,
    dtype: Any = "int64",
    name: str | None = None,
) -> Variable:
    return _position("argmax", x, axis, keepdim, dtype)


def argmin(
    x: Tensor,
    axis: SupportsIndex | None = None,
    keepdim: bool = False,
    dtype: Any = "int64",
    name: str | None = None,
) -> Variable:
    return _position("argmin", x, axis, keepdim, dtype)
