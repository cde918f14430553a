"""Activation functions."""

import math
from collections.abc import Callable
from typing import Any, SupportsIndex

from oarlock.arguments import Tensor, as_integer, as_variable
from oarlock.graph.builder import apply
from oarlock.graph.variable import Variable
from oarlock.tensor.elementwise import erf, sigmoid, tanh

__all__ = ["gelu", "log_softmax", "relu", "sigmoid", "softmax", "tanh"]


def relu(x: Tensor, name: str | None = None) -> Variable:
    return apply("relu", x)


def gelu(x: Tensor, approximate: bool | str = False, name: str | None = None) -> Variable:
    """`approximate` (True or "tanh") replaces erf by a tanh of a cubic."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be True, False, 'tanh' or 'none', not {approximate!r}")
    x = as_variable(x)
    if approximate in (True, "tanh"):
        return x * 0.5 * (tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def _normalize(op_type: str, x: Tensor, axis: SupportsIndex, dtype: Any) -> Variable:
    x, axis = as_variable(x), as_integer(axis, "axis")
    x = x if dtype is None else x.astype(dtype)
    return apply(op_type, x, axis=axis) if x.ndim else apply(op_type, x[None], axis=axis)[0]


def softmax(x: Tensor, axis: SupportsIndex = -1, dtype: Any = None, name: str | None = None) -> Variable:
    return _normalize("softmax", x, axis, dtype)


def log_softmax(x: Tensor, axis: SupportsIndex = -1, dtype: Any = None, name: str | None = None) -> Variable:
    return _normalize("log_softmax", x, axis, dtype)


# What an `activation` or `act` argument can name.
ACTIVATIONS: dict[str, Callable[[Variable], Variable]] = {
    "gelu": gelu,
    "log_softmax": log_softmax,
    "relu": relu,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "tanh": tanh,
}
