"""The activation functions as layers."""

from oarlock.arguments import Tensor
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from oarlock.nn.initializer import Constant
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Maxout",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Swish",
    "Tanh",
    "Tanhshrink",
    "ThresholdedReLU",
]


class _Plain(Layer):
    def __init__(self, name: str | None = None) -> None:
        super().__init__()


class ReLU(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.relu(x)


class ReLU6(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.relu6(x)


class LeakyReLU(Layer):
    def __init__(self, negative_slope: float = 0.01, name: str | None = None) -> None:
        super().__init__()
        self._negative_slope = negative_slope

    def forward(self, x: Tensor) -> Variable:
        return functional.leaky_relu(x, self._negative_slope)


class ThresholdedReLU(Layer):
    def __init__(self, threshold: float = 1.0, value: float = 0.0, name: str | None = None) -> None:
        super().__init__()
        self._threshold = threshold
        self._value = value

    def forward(self, x: Tensor) -> Variable:
        return functional.thresholded_relu(x, self._threshold, self._value)


class ELU(Layer):
    def __init__(self, alpha: float = 1.0, name: str | None = None) -> None:
        super().__init__()
        self._alpha = alpha

    def forward(self, x: Tensor) -> Variable:
        return functional.elu(x, self._alpha)


class SELU(Layer):
    def __init__(self, scale: float = SELU_SCALE, alpha: float = SELU_ALPHA, name: str | None = None) -> None:
        super().__init__()
        self._scale = scale
        self._alpha = alpha

    def forward(self, x: Tensor) -> Variable:
        return functional.selu(x, self._scale, self._alpha)


class CELU(Layer):
    def __init__(self, alpha: float = 1.0, name: str | None = None) -> None:
        super().__init__()
        self._alpha = alpha

    def forward(self, x: Tensor) -> Variable:
        return functional.celu(x, self._alpha)


class GELU(Layer):
    def __init__(self, approximate: bool | str = False, name: str | None = None) -> None:
        super().__init__()
        self._approximate = approximate

    def forward(self, x: Tensor) -> Variable:
        return functional.gelu(x, self._approximate)


class Silu(Layer):
    def __init__(self, inplace: bool = False, name: str | None = None) -> None:
        super().__init__()
        self._inplace = inplace

    def forward(self, x: Tensor) -> Variable:
        return functional.silu(x, self._inplace)


SiLU = Silu


class Swish(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.swish(x)


class Mish(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.mish(x)


class Sigmoid(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.sigmoid(x)


class LogSigmoid(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.log_sigmoid(x)


class Tanh(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.tanh(x)


class Softplus(Layer):
    def __init__(self, beta: float = 1, threshold: float = 20, name: str | None = None) -> None:
        super().__init__()
        self._beta = beta
        self._threshold = threshold

    def forward(self, x: Tensor) -> Variable:
        return functional.softplus(x, self._beta, self._threshold)


class Softsign(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.softsign(x)


class Hardtanh(Layer):
    def __init__(self, min: float = -1.0, max: float = 1.0, name: str | None = None) -> None:
        super().__init__()
        self._min = min
        self._max = max

    def forward(self, x: Tensor) -> Variable:
        return functional.hardtanh(x, self._min, self._max)


class Hardsigmoid(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.hardsigmoid(x)


class Hardswish(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.hardswish(x)


class Hardshrink(Layer):
    def __init__(self, threshold: float = 0.5, name: str | None = None) -> None:
        super().__init__()
        self._threshold = threshold

    def forward(self, x: Tensor) -> Variable:
        return functional.hardshrink(x, self._threshold)


class Softshrink(Layer):
    def __init__(self, threshold: float = 0.5, name: str | None = None) -> None:
        super().__init__()
        self._threshold = threshold

    def forward(self, x: Tensor) -> Variable:
        return functional.softshrink(x, self._threshold)


class Tanhshrink(_Plain):
    def forward(self, x: Tensor) -> Variable:
        return functional.tanhshrink(x)


class GLU(Layer):
    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__()
        self._axis = axis

    def forward(self, x: Tensor) -> Variable:
        return functional.glu(x, self._axis)


class Maxout(Layer):
    def __init__(self, groups: int, axis: int = 1, name: str | None = None) -> None:
        super().__init__()
        self._groups = groups
        self._axis = axis

    def forward(self, x: Tensor) -> Variable:
        return functional.maxout(x, self._groups, self._axis)


class Softmax(Layer):
    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__()
        self._axis = axis

    def forward(self, x: Tensor) -> Variable:
        return functional.softmax(x, self._axis)


class LogSoftmax(Layer):
    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__()
        self._axis = axis

    def forward(self, x: Tensor) -> Variable:
        return functional.log_softmax(x, self._axis)


class PReLU(Layer):
    """A leaky ReLU that learns its slope: one for all channels, or one for each."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        weight_attr: Attribute = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._num_parameters, self._init, self._data_format = num_parameters, init, data_format
        self._weight_attr = weight_attr
        # Paddle's name, which is a key of the state dictionary.
        self._weight = self.create_parameter(
            [num_parameters], weight_attr, default_initializer=Constant(init)
        )

    def forward(self, x: Tensor) -> Variable:
        return functional.prelu(x, self._weight, self._data_format)
