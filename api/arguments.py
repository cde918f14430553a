"""Turning what a user passes into what an op takes, or saying what is wrong with it."""

import contextlib
import numbers
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from oarlock.graph.builder import literal
from oarlock.graph.program import Variable

Array: TypeAlias = np.ndarray[Any, Any]
Tensor: TypeAlias = Variable | Array
Operand: TypeAlias = Tensor | float | np.generic
Size: TypeAlias = SupportsIndex | Variable
Shape: TypeAlias = Sequence[Size] | Array | Size
Axes: TypeAlias = Sequence[SupportsIndex] | SupportsIndex


def as_variable(value: object, what: str = "the input") -> Variable:
    """A NumPy array becomes a constant."""
    if isinstance(value, Variable):
        return value
    if isinstance(value, np.ndarray):
        return literal(value)
    raise TypeError(
        f"{what} must be a variable, not {type(value).__name__}; make one with static.data or to_tensor"
    )


def _constant_integers(variable: Variable, what: str) -> list[int]:
    """Paddle takes an axis as a tensor. We can if it is a constant, since ranks are fixed while building."""
    if variable.dtype.kind in "iu" and variable.ndim <= 1:
        with contextlib.suppress(TypeError):
            return [int(each) for each in variable.numpy().flat]
    raise TypeError(
        f"{what} must be a Python or NumPy integer, or a tensor of constant integers, but it is {variable!r}"
    )


def as_integer(value: Any, what: str) -> int:
    if isinstance(value, Variable) and value.meta.size == 1:
        return _constant_integers(value, what)[0]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a Python or NumPy integer, but it is {value!r}") from None


def as_number(value: Any, what: str) -> float:
    """A Python number of the same kind, so that a large integer stays exact."""
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a Python or NumPy number, but it is {value!r}")
    return value if isinstance(value, int) else float(value)


def as_sequence(value: Any) -> list[Any]:
    """The entries of a list, or a lone value as the only entry."""
    is_list = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return list(value) if is_list else [value]


def as_integers(values: Any, what: str) -> tuple[int, ...]:
    if isinstance(values, Variable):
        return tuple(_constant_integers(values, what))
    return tuple(as_integer(value, what) for value in as_sequence(values))


def as_size(value: Any, what: str) -> int | Variable:
    return value if isinstance(value, Variable) else as_integer(value, what)


def as_shape(shape: Shape) -> tuple[int | Variable, ...] | Variable:
    """The `shape` attribute of an op that can read sizes from tensors."""
    if isinstance(shape, Variable):
        return shape
    return tuple(as_size(size, "each size in a shape") for size in as_sequence(shape))


def refuse(function: str, advice: str = "leave it out", **arguments: object) -> None:
    """Raises if any of `arguments`, which Paddle takes and we do not honour, is switched on."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{function} does not support {name}; {advice}")


def require_instance(value: object, kind: type, what: str) -> None:
    """`kind` is a class that users know from `static`."""
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a static.{kind.__name__}, but it is {type(value).__name__}")
