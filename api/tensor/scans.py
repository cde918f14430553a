"""Products, and running sums, products and extremes. Without an axis they go over all the elements."""

from typing import Any, SupportsIndex

from oarlock.arguments import Axes, Tensor, as_integer, as_integers, as_variable
from oarlock.graph.builder import apply
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import BOOL, FLOATS, INDICES, INT64, accumulator_dtype, as_dtype
from oarlock.graph.indexing import as_value
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.manipulation import flatten, squeeze

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "logcumsumexp", "prod"]


def _cast(x: Tensor, dtype: Any) -> Variable:
    return as_variable(x) if dtype is None else as_value(as_variable(x), as_dtype(dtype))


def prod(
    x: Tensor, axis: Axes | None = None, keepdim: bool = False, dtype: Any = None, name: str | None = None
) -> Variable:
    """Unlike a sum, a product of integers keeps their dtype."""
    x = _cast(x, dtype)
    given = [
        normalize_axis(each, x.ndim or 1) for each in as_integers(() if axis is None else axis, "an axis")
    ]
    axes = sorted(given) if given and x.ndim else list(range(x.ndim))
    return as_value(apply("prod", x, axes=axes, keepdim=bool(keepdim)), x.dtype)


def _vectors(x: Variable, axis: SupportsIndex | None) -> tuple[Variable, int]:
    x = flatten(x) if axis is None or not x.ndim else x
    return x, normalize_axis(0 if axis is None else as_integer(axis, "axis"), x.ndim)


def _shaped(result: Variable, x: Variable, axis: SupportsIndex | None) -> Variable:
    """A 0-d tensor stays 0-d if it is given an axis."""
    return result if x.ndim or axis is None else squeeze(result, 0)


def _scan(op_type: str, x: Variable, axis: SupportsIndex | None, **attributes: Any) -> Variable:
    vectors, along = _vectors(x, axis)
    return _shaped(apply(op_type, vectors, axis=along, **attributes), x, axis)


def cumsum(
    x: Tensor, axis: SupportsIndex | None = None, dtype: Any = None, name: str | None = None
) -> Variable:
    """Booleans and integers are summed in int64, and uint64 in uint64, unless there is a `dtype`."""
    x = as_variable(x)
    x = _cast(x, accumulator_dtype(x.dtype) if dtype is None and x.dtype not in FLOATS else dtype)
    return _scan("cumsum", x, axis, exclusive=False, reverse=False)


def cumprod(
    x: Tensor, dim: SupportsIndex | None = None, *, dtype: Any = None, name: str | None = None
) -> Variable:
    return _scan("cumprod", _cast(x, INT64 if dtype is None and as_variable(x).dtype == BOOL else dtype), dim)


def logcumsumexp(
    x: Tensor, axis: SupportsIndex | None = None, dtype: Any = None, name: str | None = None
) -> Variable:
    return _scan("logcumsumexp", _cast(x, dtype), axis)


def _extreme(x: Tensor, axis: SupportsIndex | None, dtype: Any, largest: bool) -> tuple[Variable, Variable]:
    require_dtype(TensorMeta((), dtype := as_dtype(dtype)), INDICES, "dtype")
    vectors, along = _vectors(x := as_variable(x), axis)
    index = apply("running_extreme", vectors, axis=along, largest=largest)
    values = apply("take_along_axis", vectors, index, axis=along)
    return _shaped(values, x, axis), _shaped(as_value(index, dtype), x, axis)


def cummax(
    x: Tensor, axis: SupportsIndex | None = None, dtype: Any = "int64", name: str | None = None
) -> tuple[Variable, Variable]:
    """The largest element so far, and the last index at which it occurred."""
    return _extreme(x, axis, dtype, largest=True)


def cummin(
    x: Tensor, axis: SupportsIndex | None = None, dtype: Any = "int64", name: str | None = None
) -> tuple[Variable, Variable]:
    """The smallest element so far, and the last index at which it occurred."""
    return _extreme(x, axis, dtype, largest=False)
