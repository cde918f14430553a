"""Functions of one tensor, element by element. Several have other defaults than in `nn.functional`."""

from oarlock import tensor
from oarlock.arguments import Operand, Tensor, as_variable
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional import (
    elu,
    gelu,
    log_sigmoid as logsigmoid,
    relu,
    softsign,
    tanhshrink as tanh_shrink,
)
from oarlock.tensor import (
    abs,
    acos,
    asin,
    atan,
    ceil,
    cos,
    cosh,
    erf,
    exp,
    floor,
    log,
    reciprocal,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    stanh,
    tanh,
)

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "brelu",
    "ceil",
    "cos",
    "cosh",
    "elu",
    "erf",
    "exp",
    "floor",
    "gelu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "log",
    "logsigmoid",
    "pow",
    "reciprocal",
    "relu",
    "relu6",
    "round",
    "rsqrt",
    "selu",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "soft_relu",
    "softplus",
    "softshrink",
    "softsign",
    "sqrt",
    "square",
    "stanh",
    "swish",
    "tanh",
    "tanh_shrink",
    "thresholded_relu",
]


def brelu(x: Tensor, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None) -> Variable:
    return functional.hardtanh(x, t_min, t_max)


def relu6(x: Tensor, threshold: float = 6.0, name: str | None = None) -> Variable:
    return functional.hardtanh(x, 0.0, threshold)


def leaky_relu(x: Tensor, alpha: float = 0.02, name: str | None = None) -> Variable:
    return functional.leaky_relu(x, alpha)


def selu(
    x: Tensor, scale: float | None = None, alpha: float | None = None, name: str | None = None
) -> Variable:
    given = {"scale": scale, "alpha": alpha}
    return functional.selu(x, name=name, **{key: value for key, value in given.items() if value is not None})


def softplus(x: Tensor, name: str | None = None) -> Variable:
    return functional.softplus(x)


def soft_relu(x: Tensor, threshold: float = 40.0, name: str | None = None) -> Variable:
    return softplus(brelu(x, -threshold, threshold))


def hard_sigmoid(x: Tensor, slope: float = 0.2, offset: float = 0.5, name: str | None = None) -> Variable:
    return functional.hardsigmoid(x, slope, offset)


def hard_swish(
    x: Tensor, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0, name: str | None = None
) -> Variable:
    x = as_variable(x)
    return x * relu6(x + offset, threshold) / scale


def swish(x: Tensor, beta: float = 1.0, name: str | None = None) -> Variable:
    x = as_variable(x)
    return functional.swish(x) if beta == 1 else x * sigmoid(x * beta)


def softshrink(x: Tensor, alpha: float | None = None) -> Variable:
    return functional.softshrink(x, 0.5 if alpha is None else alpha)


def hard_shrink(x: Tensor, threshold: float | None = None) -> Variable:
    return functional.hardshrink(x, 0.5 if threshold is None else threshold)


def thresholded_relu(x: Tensor, threshold: float | None = None) -> Variable:
    return functional.thresholded_relu(x, 1.0 if threshold is None else threshold)


def pow(x: Tensor, factor: Operand = 1.0, name: str | None = None) -> Variable:
    return tensor.pow(x, factor)


def round(x: Tensor, name: str | None = None) -> Variable:
    """Halves go away from zero."""
    x = as_variable(x)
    whole = tensor.trunc(x)
    return tensor.where(abs(x - whole) >= 0.5, whole + sign(x), whole)
