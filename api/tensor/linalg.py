"""Matrix products."""

from oarlock.arguments import Tensor, as_variable
from oarlock.graph.builder import apply
from oarlock.graph.sizes import same_size
from oarlock.graph.variable import Variable

__all__ = ["bmm", "matmul", "mm"]


def matmul(
    x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Variable:
    return apply("matmul", x, y, transpose_x=bool(transpose_x), transpose_y=bool(transpose_y))


def mm(input: Tensor, mat2: Tensor, name: str | None = None) -> Variable:
    return matmul(input, mat2)


def bmm(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    x, y = as_variable(x), as_variable(y)
    if x.ndim != 3 or y.ndim != 3 or not same_size(x.meta.shape[0], y.meta.shape[0]):
        raise ValueError(f"bmm needs two batches of as many matrices, but got {x!r} and {y!r}; use matmul")
    return matmul(x, y)
