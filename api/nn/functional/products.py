"""Linear maps, and measures of how alike two vectors are."""

from oarlock.arguments import Tensor
from oarlock.graph.variable import Variable
from oarlock.tensor import matmul

__all__ = ["linear"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None) -> Variable:
    product = matmul(x, weight)
    return product if bias is None else product + bias
