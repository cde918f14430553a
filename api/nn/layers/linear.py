"""Linear layers, and measures of how alike two vectors are."""

from oarlock.arguments import Tensor
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute

__all__ = ["Bilinear", "CosineSimilarity", "Linear", "PairwiseDistance"]


class Linear(Layer):
    """`x @ weight + bias`. `bias_attr=False` leaves the bias out."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._weight_attr, self._bias_attr = weight_attr, bias_attr
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias = (
            None if bias_attr is False else self.create_parameter([out_features], bias_attr, is_bias=True)
        )

    def forward(self, input: Tensor) -> Variable:
        return functional.linear(input, self.weight, self.bias)


class Bilinear(Layer):
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._in1_features, self._in2_features, self._out_features = in1_features, in2_features, out_features
        self._weight_attr, self._bias_attr = weight_attr, bias_attr
        self.weight = self.create_parameter([out_features, in1_features, in2_features], weight_attr)
        self.bias = (
            None if bias_attr is False else self.create_parameter([1, out_features], bias_attr, is_bias=True)
        )

    def forward(self, x1: Tensor, x2: Tensor) -> Variable:
        return functional.bilinear(x1, x2, self.weight, self.bias)


class CosineSimilarity(Layer):
    def __init__(self, axis: int = 1, eps: float = 1e-08) -> None:
        super().__init__()
        self._axis = axis
        self._eps = eps

    def forward(self, x1: Tensor, x2: Tensor) -> Variable:
        return functional.cosine_similarity(x1, x2, self._axis, self._eps)


class PairwiseDistance(Layer):
    def __init__(
        self, p: float = 2.0, epsilon: float = 1e-06, keepdim: bool = False, name: str | None = None
    ) -> None:
        super().__init__()
        self.p = p
        self.epsilon = epsilon
        self.keepdim = keepdim

    def forward(self, x: Tensor, y: Tensor) -> Variable:
        return functional.pairwise_distance(x, y, self.p, self.epsilon, self.keepdim)
