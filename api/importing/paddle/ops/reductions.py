"""Reductions, scans, sorts and searches."""

from collections.abc import Callable
from typing import Any, Literal

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.dtypes import INT64, INTEGERS, as_dtype
from oarlock.graph.program import Variable
from oarlock.importing.paddle.operands import Sizes, known_integer, known_sizes, sizes
from oarlock.importing.paddle.table import DTypeName, Ints, imports


def _reduction(name: str, function: Callable[..., Variable]) -> None:
    @imports(name)
    def importer(
        x: Variable,
        axes: Sizes | None = None,
        *,
        axis: Ints = (),
        keepdim: bool = False,
        reduce_all: bool = False,
        dtype: DTypeName | None = None,
    ) -> Variable:
        """An empty list of axes means all axes."""
        listed = [] if reduce_all else known_sizes(axis if axes is None else axes, "axes")
        if dtype is None:
            return function(x, axis=listed or None, keepdim=bool(keepdim))
        result = function(cast_to(x, as_dtype(dtype)), axis=listed or None, keepdim=bool(keepdim))
        return cast_to(result, as_dtype(dtype))


def _search(name: str, function: Callable[..., Variable]) -> None:
    @imports(name)
    def importer(
        x: Variable,
        axis: Sizes,
        *,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: Literal["int32", "int64"] | None = None,
    ) -> Variable:
        return function(
            x, None if flatten else known_integer(axis, "an axis"), bool(keepdims), dtype or "int64"
        )


def _mean(x: Variable, axis: list[int] | None, keepdim: bool) -> Variable:
    """The mean of integers is rounded towards 0."""
    if x.dtype not in INTEGERS:
        return tensor.mean(x, axis, keepdim)
    count = apply("count", x, axes=tuple(axis or range(x.ndim)), dtype=INT64)
    return cast_to(apply("trunc_divide", tensor.sum(x, axis, keepdim=keepdim), count), x.dtype)


_reduction("mean", _mean)
for _name in ("sum", "max", "min", "amax", "amin", "prod", "all", "any", "logsumexp"):
    _reduction(_name, getattr(tensor, _name))
_search("argmax", tensor.argmax)
_search("argmin", tensor.argmin)


@imports("p_norm")
def p_norm(
    x: Variable,
    *,
    porder: float = 2.0,
    axis: int = -1,
    keepdim: bool = False,
    asvector: bool = False,
    epsilon: float = 0.0,
) -> Variable:
    """Paddle uses `epsilon` for the gradient alone."""
    if not asvector:
        return tensor.norm(x, porder, axis, bool(keepdim))
    total = tensor.norm(tensor.flatten(x), porder, 0)
    return total.reshape([1] * x.ndim) if keepdim else total


@imports("frobenius_norm")
def frobenius_norm(
    x: Variable,
    axes: Sizes = (),
    *,
    keep_dim: bool = False,
    reduce_all: bool = False,
    out_dtype: Literal[None] = None,
) -> Variable:
    listed = [] if reduce_all else known_sizes(axes, "axes")
    return tensor.sqrt(tensor.sum(tensor.square(x), listed or None, keepdim=bool(keep_dim)))


@imports("norm")
def l2_normalize(x: Variable, *, axis: int, epsilon: float = 1e-10) -> Variable:
    return x / tensor.sqrt(tensor.sum(tensor.square(x), axis, keepdim=True) + epsilon)


@imports("cumsum")
def cumsum(
    x: Variable,
    axis: Sizes,
    *,
    flatten: bool = False,
    exclusive: Literal[False] = False,
    reverse: Literal[False] = False,
) -> Variable:
    return cast_to(tensor.cumsum(x, None if flatten else known_integer(axis, "an axis")), x.dtype)


@imports("argsort")
def argsort(x: Variable, *, axis: int = -1, descending: bool = False, stable: bool = False) -> list[Variable]:
    order = tensor.argsort(x, axis, bool(descending), bool(stable))
    return [tensor.take_along_axis(x, order, axis, broadcast=False), order]


@imports("topk")
def topk(x: Variable, k: Sizes, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    (count,) = sizes(k, "k")
    return tensor.topk(x, count, axis, bool(largest), bool(sorted))


@imports("nonzero")
def nonzero(x: Variable) -> Any:
    return tensor.nonzero(x)


@imports("masked_select")
def masked_select(x: Variable, mask: Variable) -> Variable:
    return tensor.masked_select(x, mask)
