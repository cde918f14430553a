"""Products and norms, under the names that Paddle's `linalg` has for them."""

import functools
from collections.abc import Sequence
from typing import SupportsIndex

from oarlock.arguments import Tensor, as_integer, as_variable
from oarlock.graph.builder import apply, size_of
from oarlock.graph.ops.views import expand_like
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size
from oarlock.tensor.contraction import TYPICAL_SIZE
from oarlock.tensor.creation import eye
from oarlock.tensor.linalg import cross, matmul, vecdot
from oarlock.tensor.statistics import matrix_norm, norm, vector_norm

__all__ = ["cross", "matmul", "matrix_norm", "matrix_power", "multi_dot", "norm", "vecdot", "vector_norm"]


def multi_dot(x: Sequence[Tensor], name: str | None = None) -> Variable:
    """The product of a chain of matrices, in the cheapest order. The first and the last may be vectors."""
    if not isinstance(x, list | tuple) or len(x) < 2:
        raise ValueError("multi_dot needs a list of at least two tensors")
    first, *middle, last = chain = [as_variable(each) for each in x]
    if {first.ndim, last.ndim} - {1, 2} or any(each.ndim != 2 for each in middle):
        raise ValueError(f"multi_dot needs matrices, or a vector at either end, but got {chain}")
    outer = first.shape[0] if first.ndim == 2 else 1, last.shape[1] if last.ndim == 2 else 1
    edges = outer[0], *(each.shape[0] for each in chain[1:]), outer[1]
    sizes = [TYPICAL_SIZE if size == -1 else size for size in edges]

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The multiplications that chain[start:end] takes, and where to cut it."""
        if end - start == 1:
            return 0, start
        return min(
            (cheapest(start, cut)[0] + cheapest(cut, end)[0] + sizes[start] * sizes[cut] * sizes[end], cut)
            for cut in range(start + 1, end)
        )

    def product(start: int, end: int) -> Variable:
        cut = cheapest(start, end)[1]
        return chain[start] if end - start == 1 else matmul(product(start, cut), product(cut, end))

    return product(0, len(chain))


def matrix_power(x: Tensor, n: SupportsIndex, name: str | None = None) -> Variable:
    x, n = as_variable(x), as_integer(n, "n")
    rule = "matrix_power needs square matrices"
    if x.ndim < 2 or not same_size(*x.meta.shape[-2:]):
        raise ValueError(f"{rule}, but got {x!r}")
    if n < 0:
        raise NotImplementedError("matrix_power does not support a negative power, which needs an inverse")
    square = apply(
        "require_shape", x, shape=[size_of(x, axis) for axis in (*range(x.ndim - 1), -2)], rule=rule
    )
    if n == 0:
        return expand_like(eye(size_of(x, -2), dtype=x.dtype), square)
    result = square
    for bit in f"{n:b}"[1:]:
        result = result @ result @ square if bit == "1" else result @ result
    return result
