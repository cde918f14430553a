"""The functions that layers apply."""

from oarlock.arguments import Tensor
from oarlock.graph.variable import Variable
from oarlock.nn.activations import gelu, log_softmax, relu, softmax
from oarlock.nn.convolution import avg_pool2d, conv2d, max_pool2d
from oarlock.nn.embedding import embedding
from oarlock.nn.losses import cross_entropy, mse_loss, softmax_with_cross_entropy, square_error_cost
from oarlock.tensor import matmul, sigmoid, tanh

__all__ = [
    "avg_pool2d",
    "conv2d",
    "cross_entropy",
    "embedding",
    "gelu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "sigmoid",
    "softmax",
    "softmax_with_cross_entropy",
    "square_error_cost",
    "tanh",
]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None) -> Variable:
    product = matmul(x, weight)
    return product if bias is None else product + bias
