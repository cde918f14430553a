"""The functions of `nn.functional` as layers."""

from typing import Any

from oarlock.arguments import Tensor
from oarlock.framework import get_default_dtype
from oarlock.graph.variable import Variable
from oarlock.nn import functional
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute

__all__ = ["GELU", "CrossEntropyLoss", "Linear", "MSELoss", "ReLU", "Sigmoid", "Softmax", "Tanh"]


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
        super().__init__(dtype=get_default_dtype())
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias = (
            None if bias_attr is False else self.create_parameter([out_features], bias_attr, is_bias=True)
        )

    def forward(self, input: Tensor) -> Variable:
        return functional.linear(input, self.weight, self.bias)


class _Activation(Layer):
    def __init__(self, name: str | None = None) -> None:
        super().__init__()


class ReLU(_Activation):
    def forward(self, x: Tensor) -> Variable:
        return functional.relu(x)


class Sigmoid(_Activation):
    def forward(self, x: Tensor) -> Variable:
        return functional.sigmoid(x)


class Tanh(_Activation):
    def forward(self, x: Tensor) -> Variable:
        return functional.tanh(x)


class GELU(Layer):
    def __init__(self, approximate: bool | str = False, name: str | None = None) -> None:
        super().__init__()
        self._approximate = approximate

    def forward(self, x: Tensor) -> Variable:
        return functional.gelu(x, self._approximate)


class Softmax(Layer):
    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__()
        self._axis = axis

    def forward(self, x: Tensor) -> Variable:
        return functional.softmax(x, self._axis)


class CrossEntropyLoss(Layer):
    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        soft_label: bool = False,
        axis: int = -1,
        use_softmax: bool = True,
        label_smoothing: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._options: tuple[Any, ...] = (
            weight,
            ignore_index,
            reduction,
            soft_label,
            axis,
            use_softmax,
            label_smoothing,
        )

    def forward(self, input: Tensor, label: Tensor) -> Variable:
        return functional.cross_entropy(input, label, *self._options)


class MSELoss(Layer):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self._reduction = reduction

    def forward(self, input: Tensor, label: Tensor) -> Variable:
        return functional.mse_loss(input, label, self._reduction)
