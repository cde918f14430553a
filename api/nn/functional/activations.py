"""Activation functions. At a kink the gradient is that of the side that Paddle takes, and NaN stays NaN."""

import functools
from typing import Any, SupportsIndex

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_number, as_variable, refuse
from oarlock.graph.builder import apply, cast_to, shape_of
from oarlock.graph.dtypes import FLOAT32, FLOATS
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis, same_size
from oarlock.tensor import sigmoid, tanh
from oarlock.tensor.elementwise import ACTIVATIONS, in_dtype

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "maxout",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "swish",
    "tanh",
    "tanhshrink",
    "thresholded_relu",
]

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _floating(x: Tensor) -> Variable:
    """Integers are computed in float32, as by `exp`."""
    x = as_variable(x)
    return x if x.dtype in FLOATS else x.astype(FLOAT32)


def relu(x: Tensor, name: str | None = None) -> Variable:
    return apply("relu", x)


def relu6(x: Tensor, name: str | None = None) -> Variable:
    return hardtanh(x, 0, 6)


def leaky_relu(x: Tensor, negative_slope: float = 0.01, name: str | None = None) -> Variable:
    x = _floating(x)
    return choose(x < 0, x * as_number(negative_slope, "negative_slope"), x)


def channel_axis(x: Variable, data_format: str) -> int:
    formats = ("NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")
    if data_format not in formats:
        raise ValueError(f"data_format must be one of {', '.join(formats)}, not {data_format!r}")
    if x.ndim < 2:
        raise ValueError(f"a slope for each channel needs axes for the batch and the channels, but got {x!r}")
    return 1 if data_format[1] == "C" else x.ndim - 1


def prelu(x: Tensor, weight: Tensor, data_format: str = "NCHW", name: str | None = None) -> Variable:
    """`weight` is the slope below 0: one for all channels, or one for each."""
    x, weight = _floating(x), as_variable(weight, "weight")
    if weight.shape in ([], [1]):
        return choose(x > 0, x, x * tensor.squeeze(weight))
    axis = channel_axis(x, data_format)
    if weight.ndim != 1 or not same_size(weight.meta.shape[0], x.meta.shape[axis]):
        raise ValueError(f"weight needs one slope, or one for each channel of {x!r}, but is {weight!r}")
    return choose(x > 0, x, x * tensor.unsqueeze(weight, [-1] * (x.ndim - axis - 1)))


def thresholded_relu(
    x: Tensor, threshold: float = 1.0, value: float = 0.0, name: str | None = None
) -> Variable:
    x = _floating(x)
    return choose(x <= as_number(threshold, "threshold"), as_number(value, "value"), x)


def elu(x: Tensor, alpha: float = 1.0, name: str | None = None) -> Variable:
    return apply("elu", x, alpha=float(as_number(alpha, "alpha")))


def selu(
    x: Tensor, scale: float = SELU_SCALE, alpha: float = SELU_ALPHA, name: str | None = None
) -> Variable:
    if as_number(scale, "scale") <= 1 or as_number(alpha, "alpha") < 0:
        raise ValueError(f"selu needs scale > 1 and alpha >= 0, but they are {scale} and {alpha}")
    return elu(x, alpha) * scale


def celu(x: Tensor, alpha: float = 1.0, name: str | None = None) -> Variable:
    if as_number(alpha, "alpha") == 0:
        raise ValueError("celu divides by alpha, so it cannot be 0")
    x = _floating(x)
    scaled = choose(x > 0, 0, x) / alpha
    return choose(x > 0, x, (elu(scaled) if alpha > 0 else tensor.expm1(scaled)) * alpha)


def gelu(x: Tensor, approximate: bool | str = False, name: str | None = None) -> Variable:
    """`approximate` (True or "tanh") replaces erf by a tanh of a cubic."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be True, False, 'tanh' or 'none', not {approximate!r}")
    return apply("gelu", x, approximate=approximate in (True, "tanh"))


def silu(x: Tensor, inplace: bool = False, name: str | None = None) -> Variable:
    refuse("silu", "use the result", inplace=inplace)
    x = _floating(x)
    return x * sigmoid(x)


def swish(x: Tensor, name: str | None = None) -> Variable:
    return silu(x)


def mish(x: Tensor, name: str | None = None) -> Variable:
    x = _floating(x)
    return x * tanh(apply("softplus", x))


def softplus(x: Tensor, beta: float = 1, threshold: float = 20, name: str | None = None) -> Variable:
    """log(1 + exp(beta * x)) / beta, and `x` itself where `beta * x` is above `threshold`."""
    if as_number(beta, "beta") == 0:
        raise ValueError("softplus divides by beta, so it cannot be 0")
    x = _floating(x)
    scaled = x if beta == 1 else x * beta
    curve = apply("softplus", scaled)
    return choose(scaled > as_number(threshold, "threshold"), x, curve if beta == 1 else curve / beta)


def log_sigmoid(x: Tensor, name: str | None = None) -> Variable:
    return -apply("softplus", -_floating(x))


def softsign(x: Tensor, name: str | None = None) -> Variable:
    x = _floating(x)
    return x / (abs(x) + 1)


def hardtanh(x: Tensor, min: float = -1.0, max: float = 1.0, name: str | None = None) -> Variable:
    """`clip`, but with no gradient on the bounds."""
    if as_number(min, "min") > as_number(max, "max"):
        raise ValueError(f"hardtanh needs min <= max, but they are {min} and {max}")
    return apply("clip", _floating(x), low=float(min), high=float(max))


def hardsigmoid(
    x: Tensor, slope: float = 0.1666667, offset: float = 0.5, name: str | None = None
) -> Variable:
    return hardtanh(_floating(x) * as_number(slope, "slope") + as_number(offset, "offset"), 0, 1)


def hardswish(x: Tensor, name: str | None = None) -> Variable:
    return apply("hard_swish", _floating(x))


def hardshrink(x: Tensor, threshold: float = 0.5, name: str | None = None) -> Variable:
    x = _floating(x)
    return choose(abs(x) < as_number(threshold, "threshold"), 0, x)


def softshrink(x: Tensor, threshold: float = 0.5, name: str | None = None) -> Variable:
    if as_number(threshold, "threshold") < 0:
        raise ValueError(f"threshold cannot be negative, but it is {threshold}")
    x = _floating(x)
    return choose(abs(x) <= threshold, 0, choose(x > 0, x - threshold, x + threshold))


def tanhshrink(x: Tensor, name: str | None = None) -> Variable:
    x = _floating(x)
    return x - tanh(x)


def glu(x: Tensor, axis: SupportsIndex = -1, name: str | None = None) -> Variable:
    """The first half of `axis`, times the sigmoid of the second."""
    value, gate = tensor.split(x, 2, as_integer(axis, "axis"))
    return value * sigmoid(gate)


def maxout(x: Tensor, groups: SupportsIndex, axis: SupportsIndex = 1, name: str | None = None) -> Variable:
    """The largest of every `groups` neighbouring channels. Of equal ones the first gets the gradient."""
    x, groups = as_variable(x), as_integer(groups, "groups")
    axis = normalize_axis(as_integer(axis, "axis"), x.ndim)
    if groups < 1 or x.shape[axis] < 0 or x.shape[axis] % groups:
        raise ValueError(f"the size of axis {axis} must be known, and a multiple of {groups}, but got {x!r}")
    members = (apply("slice", x, axis=axis, start=first, end=None, step=groups) for first in range(groups))
    return functools.reduce(
        lambda best, each: choose((each > best) | tensor.isnan(each), each, best), members
    )


def _normalize(op_type: str, x: Tensor, axis: SupportsIndex, dtype: Any) -> Variable:
    x, axis = as_variable(x), as_integer(axis, "axis")
    x = in_dtype(x, dtype)
    return apply(op_type, x, axis=axis) if x.ndim else apply(op_type, x[None], axis=axis)[0]


def softmax(x: Tensor, axis: SupportsIndex = -1, dtype: Any = None, name: str | None = None) -> Variable:
    return _normalize("softmax", x, axis, dtype)


def log_softmax(x: Tensor, axis: SupportsIndex = -1, dtype: Any = None, name: str | None = None) -> Variable:
    return _normalize("log_softmax", x, axis, dtype)


def gumbel_softmax(
    x: Tensor, temperature: float = 1.0, hard: bool = False, axis: SupportsIndex = -1, name: str | None = None
) -> Variable:
    """A soft sample of the classes. With `hard` the sample is one-hot, and has the soft one's gradient."""
    if as_number(temperature, "temperature") <= 0:
        raise ValueError(f"temperature must be above 0, but it is {temperature}")
    x, axis = _floating(x), as_integer(axis, "axis")
    if not x.ndim:
        return gumbel_softmax(x[None], temperature, hard, axis)[0]
    wide = widened(x)
    # A draw of exactly 0 would rule its class out, even if that is the only one.
    draws = tensor.maximum(tensor.rand(shape_of(x), wide.dtype), 1e-30)
    sample = softmax((wide - tensor.log(-tensor.log(draws))) / temperature, axis)
    if hard:
        chosen = tensor.argmax(sample, axis, keepdim=True)
        ones = tensor.ones_like(chosen, sample.dtype)
        one_hot = apply("unpick", ones, chosen, sample.detach(), axis=axis, ignore_index=-1)
        sample = one_hot + (sample - sample.detach())
    return cast_to(sample, x.dtype)


# An `activation` or `act` argument can name every function here that needs only its input.
ACTIVATIONS.update({name: globals()[name] for name in __all__ if name not in ("maxout", "prelu")})
