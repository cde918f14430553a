"""How parameters get their first values, which the startup program computes."""

import math
from typing import Any

import numpy as np

from oarlock.graph import builder
from oarlock.graph.dtypes import DType
from oarlock.graph.variable import Variable
from oarlock.tensor.creation import full
from oarlock.tensor.random import gaussian, uniform

__all__ = [
    "Assign",
    "Constant",
    "Initializer",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
]


class Initializer:
    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        """Appends the ops that make the first values, and returns those."""
        raise NotImplementedError(f"{type(self).__name__} must define values(shape, dtype)")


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
        gains = {
            "linear": 1.0,
            "sigmoid": 1.0,
            "tanh": 5 / 3,
            "relu": math.sqrt(2),
            "leaky_relu": math.sqrt(2 / (1 + negative_slope**2)),
            "selu": 3 / 4,
        }
        if nonlinearity not in gains:
            raise ValueError(f"nonlinearity must be one of {', '.join(gains)}, not {nonlinearity!r}")
        if mode not in ("fan_in", "fan_out"):
            raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
        self._fan, self._gain, self._mode = fan_in, gains[nonlinearity], mode

    def _deviation(self, fan_in: float, fan_out: float) -> float:
        return self._gain / math.sqrt(self._fan or (fan_in if self._mode == "fan_in" else fan_out))


class KaimingUniform(KaimingNormal):
    _is_uniform = True
