"""How parameters get their first values, which the startup program computes."""

import math
import warnings
from typing import Any

import numpy as np

from oarlock import tensor
from oarlock.arguments import as_integer, as_number, require_instance
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOAT64, FLOATS, DType
from oarlock.graph.program import Program, Variable
from oarlock.nn.early_values import awaits, change_to, note_new_value, ops_behind, recompute
from oarlock.tensor.creation import full
from oarlock.tensor.random import gaussian, uniform

__all__ = [
    "Assign",
    "Bilinear",
    "Constant",
    "Dirac",
    "Initializer",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Orthogonal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "calculate_gain",
    "set_global_initializer",
]


class Initializer:
    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        """Appends the ops that make the first values, and returns those."""
        raise NotImplementedError(f"{type(self).__name__} must define values(shape, dtype)")

    def __call__(self, param: Variable, block: object = None) -> None:
        """Makes the startup program give `param` these first values in place of its own."""
        require_instance(param, Variable, "what an initializer is called on")
        startup = builder.default_startup_program()
        own = startup.global_block().counterpart(param)
        if own is None or own.name not in startup.initializations:
            raise ValueError(
                f"the current startup program does not initialize {param!r}; call an initializer on a "
                "parameter, under the program_guard that it was made in"
            )
        # Its ops join the startup program only if an earlier build of the model has not added the same ones.
        with builder.program_guard(Program(), Program()):
            values = self.values(tuple(own.shape), own.dtype)
        ops = ops_behind(values, "the startup program runs an initializer")
        initialization, change = startup.initializations[own.name], change_to(values, ops)
        if initialization.skips(param.identity, change):
            note_new_value(param)
            return
        with builder.program_guard(startup):
            tensor.assign(recompute(values, ops), own)
        initialization.record(param.identity, change)
        if awaits(own, startup, global_scope()):
            note_new_value(param)
        else:
            # A model that is built again, for testing, must not lose the weights that it was trained to.
            warnings.warn(
                f"{own.name!r} has a value already and keeps it, since an initializer acts only when the "
                "startup program gives a new one; set_value acts at once",
                stacklevel=2,
            )


class Constant(Initializer):
    def __init__(self, value: float = 0.0) -> None:
        self._value = value

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        return full(shape, self._value, dtype)


class Assign(Initializer):
    def __init__(self, value: Any, name: str | None = None) -> None:
        self._value = np.array(value)

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        # A flat list may fill any shape, but a transposed matrix is a mistake.
        if self._value.shape not in (shape, (math.prod(shape),)):
            raise ValueError(
                f"Assign holds values of shape {list(self._value.shape)}, but the parameter is {list(shape)}"
            )
        return builder.literal(self._value.astype(dtype).reshape(shape))


class Uniform(Initializer):
    def __init__(self, low: float = -1.0, high: float = 1.0, name: str | None = None) -> None:
        self._low, self._high = low, high

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        return uniform(shape, dtype, self._low, self._high)


class Normal(Initializer):
    def __init__(self, mean: float = 0.0, std: float = 1.0, name: str | None = None) -> None:
        self._mean, self._std = mean, std

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        return gaussian(shape, self._mean, self._std, dtype)


class TruncatedNormal(Initializer):
    """The normal distribution between `a` and `b`, which are values and not numbers of deviations."""

    def __init__(
        self, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, name: str | None = None
    ) -> None:
        if not (as_number(std, "std") > 0 and as_number(a, "a") < as_number(b, "b")):
            raise ValueError(f"TruncatedNormal needs std > 0 and a < b, but they are {std}, {a} and {b}")
        # The distribution function is precise only below the mean, so a range above it is mirrored.
        self._scale = -std if a + b > 2 * as_number(mean, "mean") else std
        self._mean, self._bounds = mean, (a, b)
        self._shares = [math.erfc((mean - bound) / self._scale / math.sqrt(2)) / 2 for bound in (a, b)]
        if max(self._shares) < 1e-12:
            raise ValueError(f"[{a}, {b}] is more than 7 deviations of {std} away from the mean, {mean}")

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        standard = _normal_quantile(uniform(shape, FLOAT64, min(self._shares), max(self._shares)))
        return tensor.clip(standard * self._scale + self._mean, *self._bounds).astype(dtype)


def _normal_quantile(share: Variable) -> Variable:
    """Winitzki's closed form of the inverse of erf, which is good to 0.2%, and a step of Halley's method."""
    tail = tensor.maximum(tensor.minimum(share, 1 - share), 1e-300)
    logarithm = tensor.minimum(tensor.log(tail * (1 - tail) * 4), 0)
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    guess = -tensor.sqrt(abs(tensor.sqrt(middle * middle - logarithm / 0.147) - middle) * 2)
    excess = (tensor.erf(guess * math.sqrt(0.5)) + 1) / 2 - tail
    step = excess * math.sqrt(math.tau) * tensor.exp(guess * guess / 2)
    # Further out, 1 + erf is all rounding error.
    below = tensor.where(tail > 1e-13, guess - step / (1 + guess * step / 2), guess)
    return tensor.where(share < 0.5, below, -below)


class Orthogonal(Initializer):
    """Orthonormal rows, or columns if there are fewer of those. Axes after the first count as one."""

    def __init__(self, gain: float = 1.0, name: str | None = None) -> None:
        self._gain = as_number(gain, "gain")

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        if len(shape) < 2:
            raise ValueError(f"Orthogonal needs at least two axes, but the parameter is {list(shape)}")
        rows, columns = shape[0], math.prod(shape[1:])
        matrix = gaussian((max(rows, columns), min(rows, columns)), 0.0, 1.0, FLOAT64)
        matrix = _nearest_orthogonal(matrix) * self._gain
        return tensor.reshape(matrix.T if rows < columns else matrix, shape).astype(dtype)


def _nearest_orthogonal(matrix: Variable) -> Variable:
    """The polar factor of a tall normal matrix, which is as uniformly distributed as the Q of its QR.

    Each Newton-Schulz step maps a singular value s to a s - b s^3, with a and b chosen to bring the whole
    range [lowest, 1] as close to 1 as a cubic can. A square matrix falls below the first `lowest` with a
    probability of about 1e-9 times its size.
    """
    rows, columns = matrix.shape
    # The largest singular value exceeds this with a probability below exp(-32).
    bound = math.sqrt(rows) + math.sqrt(columns) + 8
    lowest = max((math.sqrt(rows) - math.sqrt(columns) - 8) / bound, 1e-9)
    matrix = matrix / bound
    while lowest < 1 - 1e-15:
        stretch = min(math.sqrt(3 / (1 + lowest + lowest**2)), 1.7)
        gram = tensor.matmul(matrix, matrix, transpose_x=True)
        matrix = matrix * (1.5 * stretch) - (matrix @ gram) * (0.5 * stretch**3)
        lowest = min(1.5 * each - 0.5 * each**3 for each in (lowest * stretch, stretch))
    return matrix


class Dirac(Initializer):
    """A filter with which each group of a convolution copies its input channels."""

    def __init__(self, groups: int = 1, name: str | None = None) -> None:
        self._groups = as_integer(groups, "groups")

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        if len(shape) < 3 or self._groups < 1 or shape[0] % self._groups:
            raise ValueError(
                f"Dirac needs a filter whose outputs divide into {self._groups} groups, but got {list(shape)}"
            )
        copies = np.tile(np.eye(shape[0] // self._groups, shape[1]), (self._groups, 1))
        weight = np.zeros(shape, dtype)
        middle: Any = (..., *(size // 2 for size in shape[2:]))
        weight[middle] = copies
        return builder.literal(weight)


class Bilinear(Initializer):
    """A filter with which a transposed convolution interpolates."""

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ValueError(f"Bilinear needs a square 2-D filter, but the parameter is {list(shape)}")
        size = shape[3]
        tent = 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
        return tensor.expand(np.outer(tent, tent).astype(dtype), shape)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a deviation that makes up for an activation. `param` is the slope of "leaky_relu"."""
    slope = 0.01 if param is None else as_number(param, "param")
    convolutions = [
        name.format(rank)
        for name in ("conv{}d", "conv{}d_transpose", "conv_transpose{}d")
        for rank in (1, 2, 3)
    ]
    gains = {
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope**2)),
        "selu": 3 / 4,
        **dict.fromkeys(["sigmoid", "linear", *convolutions], 1.0),
    }
    if nonlinearity not in gains:
        raise ValueError(f"nonlinearity must be one of {', '.join(gains)}, not {nonlinearity!r}")
    return gains[nonlinearity]


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many inputs and outputs a unit has. A matrix is [in, out] and a filter [out, in, ...]."""
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


class _FanScaled(Initializer):
    """Draws around zero, with a standard deviation that follows from the shape."""

    _is_uniform = False

    def _deviation(self, fan_in: float, fan_out: float) -> float:
        raise NotImplementedError

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        deviation = self._deviation(*_fans(shape)) if all(shape) else 0.0
        if self._is_uniform:
            return uniform(shape, dtype, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)
        return gaussian(shape, 0.0, deviation, dtype)


class XavierNormal(_FanScaled):
    def __init__(
        self,
        fan_in: float | None = None,
        fan_out: float | None = None,
        gain: float = 1.0,
        name: str | None = None,
    ) -> None:
        self._fan_in, self._fan_out, self._gain = fan_in, fan_out, gain

    def _deviation(self, fan_in: float, fan_out: float) -> float:
        fan_in = fan_in if self._fan_in is None else self._fan_in
        fan_out = fan_out if self._fan_out is None else self._fan_out
        return self._gain * math.sqrt(2 / (fan_in + fan_out))


class XavierUniform(XavierNormal):
    _is_uniform = True


class KaimingNormal(_FanScaled):
    def __init__(
        self,
        fan_in: float | None = None,
        negative_slope: float = 0.0,
        nonlinearity: str = "relu",
        mode: str = "fan_in",
    ) -> None:
        if mode not in ("fan_in", "fan_out"):
            raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
        if mode == "fan_out" and fan_in is not None:
            raise ValueError("with mode 'fan_out' the fan comes from the shape; leave fan_in out")
        self._fan, self._gain, self._mode = fan_in, calculate_gain(nonlinearity, negative_slope), mode

    def _deviation(self, fan_in: float, fan_out: float) -> float:
        return self._gain / math.sqrt(self._fan or (fan_in if self._mode == "fan_in" else fan_out))


class KaimingUniform(KaimingNormal):
    _is_uniform = True


# For weights, and for biases.
_global: list[Initializer | None] = [None, None]


def set_global_initializer(weight_init: Initializer | None, bias_init: Initializer | None = None) -> None:
    """Replaces the layers' defaults for the float parameters made from now on. None restores them."""
    for each in (weight_init, bias_init):
        if each is not None and not isinstance(each, Initializer):
            raise TypeError(f"an initializer must be an instance from nn.initializer, not {each!r}")
    _global[:] = weight_init, bias_init


def global_initializer(is_bias: bool, dtype: DType) -> Initializer | None:
    return _global[is_bias] if dtype in FLOATS else None
