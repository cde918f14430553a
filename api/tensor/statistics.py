"""Reductions that are composed from others."""

import math
from typing import Any

from oarlock.arguments import Axes, Tensor, as_integers, as_number, as_variable, refuse
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOAT64, FLOATS
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.elementwise import float_dtype, in_dtype, maximum, widened
from oarlock.tensor.reductions import max, mean, min, reduced_axes, sum

__all__ = ["count_nonzero", "dist", "logsumexp", "nanmean", "nansum", "norm", "std", "var"]


def _floats(x: Tensor, function: str) -> Variable:
    x = as_variable(x)
    require_dtype(x.meta, FLOATS, f"the input of {function}")
    return x


def _finished(result: Variable, x: Variable, axes: list[int], keepdim: bool) -> Variable:
    """A reduction of `x` that kept its axes and was worked out in a wider dtype, as the user gets it."""
    return cast_to(result if keepdim else apply("squeeze", result, axes=axes), float_dtype(x))


def _root(total: Variable, degree: float) -> Variable:
    """Its gradient at 0 is 0, where the plain one would multiply an infinite slope by 0."""
    is_zero = total == 0
    safe = choose(is_zero, 1, total)
    return choose(is_zero, 0, apply("sqrt", safe) if degree == 2 else safe ** (1 / degree))


def logsumexp(
    x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None
) -> Variable:
    """For no elements, or only -inf, it is -inf with a zero gradient."""
    x = as_variable(x)
    axes, wide = reduced_axes(x, axis, "logsumexp"), widened(x)
    peak = apply("finite_max", wide, axes=axes, keepdim=True)
    total = sum(apply("exp", wide - peak), axes, keepdim=True)
    is_zero = total == 0
    result = choose(is_zero, -math.inf, apply("log", choose(is_zero, 1, total)) + peak)
    return _finished(result, x, axes, keepdim)


def _variance(x: Variable, axes: list[int], correction: float) -> Variable:
    wide = widened(x)
    squares = sum((wide - mean(wide, axes, True)) ** 2, axes, keepdim=True)
    return squares / maximum(apply("count", x, axes=axes, dtype=wide.dtype) - correction, 0)


def var(
    x: Tensor,
    axis: Axes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    name: str | None = None,
    *,
    correction: float = 1,
) -> Variable:
    """The sum of squared deviations, over the count less `correction`. `unbiased` sets that to 1 or 0."""
    x, correction = _floats(x, "var"), as_number(correction, "correction")
    if unbiased is not None and correction != 1:
        raise ValueError("var takes either unbiased or correction, but got both")
    axes = reduced_axes(x, axis, "var")
    return _finished(
        _variance(x, axes, correction if unbiased is None else int(bool(unbiased))), x, axes, keepdim
    )


def std(
    x: Tensor, axis: Axes | None = None, unbiased: bool = True, keepdim: bool = False, name: str | None = None
) -> Variable:
    """Where all the elements are equal, the gradient is 0."""
    x = _floats(x, "std")
    axes = reduced_axes(x, axis, "std")
    return _finished(_root(_variance(x, axes, int(unbiased is None or bool(unbiased))), 2), x, axes, keepdim)


def nansum(
    x: Tensor, axis: Axes | None = None, dtype: Any = None, keepdim: bool = False, name: str | None = None
) -> Variable:
    x = as_variable(x)
    return sum(choose(apply("isnan", x), 0, x), axis, dtype, keepdim)


def nanmean(x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None) -> Variable:
    x = _floats(x, "nanmean")
    count = sum(~apply("isnan", x), axis, keepdim=keepdim)
    return cast_to(nansum(widened(x), axis, keepdim=keepdim) / count, x.dtype)


def count_nonzero(
    x: Tensor, axis: Axes | None = None, keepdim: bool = False, name: str | None = None
) -> Variable:
    return sum(as_variable(x) != 0, axis, keepdim=keepdim)


def _p_norm(x: Variable, p: float, axes: list[int]) -> Variable:
    if p == 2:
        # No square of a float32 leaves float64's range, and sums are accumulated in float64 anyway.
        return _root(sum(cast_to(x, FLOAT64) ** 2, axes, keepdim=True), 2)
    size = abs(widened(x))
    if p in (0, 1):
        return sum(size if p else apply("sign", size), axes, keepdim=True)
    if math.isinf(p):
        return (max if p > 0 else min)(size, axes, True)
    # The largest term is scaled to 1, so that no power overflows.
    scale = abs(apply("finite_max", size if p > 0 else -size, axes=axes, keepdim=True))
    scale, is_zero = choose(scale == 0, 1, scale), size == 0
    powers = choose(is_zero, 0 if p > 0 else math.inf, choose(is_zero, 1, size / scale) ** p)
    total = sum(powers, axes, keepdim=True)
    return (_root(total, p) if p > 0 else total ** (1 / p)) * scale


def vector_norm(
    x: Tensor,
    p: float = 2.0,
    axis: Axes | None = None,
    keepdim: bool = False,
    name: str | None = None,
    *,
    dtype: Any = None,
) -> Variable:
    """The p-norm of the elements along `axis`, taken as one vector. At zero its gradient is 0."""
    x = _floats(in_dtype(x, dtype), "a norm")
    axes = reduced_axes(x, axis, "a norm")
    if math.isnan(p := as_number(p, "p")):
        raise ValueError("the order p of a norm cannot be NaN")
    return _finished(_p_norm(x, p, axes), x, axes, keepdim)


def matrix_norm(
    x: Tensor,
    p: float | str = "fro",
    axis: Axes = [-2, -1],  # noqa: B006
    keepdim: bool = False,
    name: str | None = None,
) -> Variable:
    """The Frobenius norm, or the largest sum of a column (1) or row (inf), or the smallest (-1, -inf)."""
    x = _floats(x, "a norm")
    axes = [normalize_axis(each, x.ndim) for each in as_integers(axis, "an axis of a norm")]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ValueError(f"a matrix norm needs two different axes, but got {axis}")
    if p == "fro":
        return vector_norm(x, 2, axes, keepdim)
    if p in ("nuc", 2, -2):
        raise NotImplementedError(
            f"the matrix norm with p={p!r} needs singular values, and is not supported; for the root of the "
            "sum of squares, pass p='fro'"
        )
    if isinstance(p, str) or abs(p) not in (1, math.inf):
        raise ValueError(f"a matrix norm takes p = 'fro', 1, -1, inf or -inf, but got {p!r}")
    summed, compared = axes if abs(p) == 1 else reversed(axes)
    result = (max if p > 0 else min)(sum(abs(widened(x)), summed, keepdim=True), compared, True)
    return _finished(result, x, axes, keepdim)


def norm(
    x: Tensor,
    p: float | str | None = None,
    axis: Axes | None = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Variable:
    """A matrix norm if `axis` lists two axes, and otherwise a vector norm."""
    refuse("norm", "use the result", out=out)
    x = in_dtype(x, dtype)
    count = 0 if axis is None else len(as_integers(axis, "an axis of a norm"))
    if count > 2:
        raise ValueError(f"norm takes one axis or two, but got {axis}; use linalg.vector_norm")
    if axis is not None and count == 2:
        return matrix_norm(x, 2 if p is None else p, axis, keepdim)
    if p is None or p == "fro":
        return vector_norm(x, 2, axis, keepdim)
    if isinstance(p, str):
        raise ValueError(f"the norm of a vector takes a number or 'fro' for p, but got {p!r}")
    return vector_norm(x, p, axis, keepdim)


def dist(x: Tensor, y: Tensor, p: float = 2, name: str | None = None) -> Variable:
    return vector_norm(as_variable(x) - as_variable(y), p)
