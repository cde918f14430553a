"""Linear maps, and measures of how alike two vectors are."""

import math
from typing import SupportsIndex

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_number, as_variable
from oarlock.graph.builder import cast_to
from oarlock.graph.dtypes import FLOATS, promote
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.views import expand_like
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_shape

__all__ = ["bilinear", "cosine_similarity", "linear", "pairwise_distance"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None) -> Variable:
    product = tensor.matmul(x, weight)
    return product if bias is None else product + bias


def bilinear(
    x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None
) -> Variable:
    """`x1 @ weight[k] @ x2` for each row of the inputs and each k."""
    x1, x2, weight = as_variable(x1), as_variable(x2), as_variable(weight, "weight")
    widths = (*x1.meta.shape[1:], *x2.meta.shape[1:])
    if (x1.ndim, x2.ndim) != (2, 2) or not same_shape(weight.meta.shape[1:], widths):
        raise ValueError(
            f"bilinear needs [batch, m], [batch, n] and a weight of [out, m, n], but got {x1!r}, {x2!r} "
            f"and {weight!r}"
        )
    product = tensor.sum(tensor.matmul(x1, weight) * x2, -1).T
    return product if bias is None else product + bias


def _require_floats(x: Variable) -> Variable:
    if x.dtype not in FLOATS:
        raise TypeError(f"the vectors must be of a float dtype, but they are {x.dtype}; cast them first")
    return x


def cosine_similarity(x1: Tensor, x2: Tensor, axis: SupportsIndex = 1, eps: float = 1e-08) -> Variable:
    """The product of the two lengths counts as at least `eps`."""
    x1, x2, axis = as_variable(x1), as_variable(x2), as_integer(axis, "axis")
    dtype = promote(_require_floats(x1).dtype, x2.dtype)
    x1, x2, eps = widened(x1), widened(x2), as_number(eps, "eps")
    products = x1 * x2
    first, second = (_norm(expand_like(each, products), 2, axis, False) for each in (x1, x2))
    return cast_to(tensor.sum(products, axis) / tensor.clip(first * second, eps), dtype)


def _norm(x: Variable, p: float, axis: int, keepdim: bool) -> Variable:
    """Its gradient is 0 where the plain formula gives 0 / 0."""
    if p == 0:
        return tensor.sum(x != 0, axis, x.dtype, keepdim)
    if math.isinf(p):
        return (tensor.max if p > 0 else tensor.min)(abs(x), axis, keepdim)
    if p == 1:
        return tensor.sum(abs(x), axis, keepdim=keepdim)
    powers = x * x if p == 2 else tensor.where(x == 0, 0 if p > 0 else math.inf, _nonzero(abs(x)) ** p)
    total = tensor.sum(powers, axis, keepdim=keepdim)
    return tensor.where(total == 0, 0, tensor.sqrt(_nonzero(total)) if p == 2 else _nonzero(total) ** (1 / p))


def _nonzero(x: Variable) -> Variable:
    return tensor.where(x == 0, 1, x)


def pairwise_distance(
    x: Tensor,
    y: Tensor,
    p: float = 2.0,
    epsilon: float = 1e-06,
    keepdim: bool = False,
    name: str | None = None,
) -> Variable:
    """The `p`-norm of `x - y + epsilon` along the last axis."""
    difference = _require_floats(as_variable(x) - as_variable(y))
    shifted = widened(difference) + as_number(epsilon, "epsilon")
    return cast_to(_norm(shifted, as_number(p, "p"), -1, keepdim), difference.dtype)
