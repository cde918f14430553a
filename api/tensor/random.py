"""Random tensors. Each run draws new values, and `oarlock.seed` makes the sequence repeat."""

from typing import Any, SupportsIndex

from oarlock.arguments import Shape, as_integer, as_number, as_shape
from oarlock.framework import dtype_or_default
from oarlock.graph import builder
from oarlock.graph.ops.random import next_key
from oarlock.graph.variable import Variable

__all__ = ["normal", "rand", "randn", "uniform"]


def _draw(op_type: str, shape: Shape, dtype: Any, seed: SupportsIndex = 0, **numbers: float) -> Variable:
    attributes = {name: float(as_number(number, name)) for name, number in numbers.items()}
    sizes, dtype = as_shape(shape), dtype_or_default(dtype)
    return builder.apply(op_type, next_key(as_integer(seed, "seed")), shape=sizes, dtype=dtype, **attributes)


def uniform(
    shape: Shape,
    dtype: Any = None,
    min: float = 0.0,
    max: float = 1.0,
    seed: SupportsIndex = 0,
    name: str | None = None,
) -> Variable:
    """A seed other than 0 gives the same values in every run."""
    if as_number(min, "min") > as_number(max, "max"):
        raise ValueError(f"a uniform draw needs its lower bound first, but the bounds are {min} and {max}")
    return _draw("uniform", shape, dtype, seed, low=min, high=max)


def rand(shape: Shape, dtype: Any = None, name: str | None = None) -> Variable:
    return uniform(shape, dtype)


def gaussian(shape: Shape, mean: float, std: float, dtype: Any) -> Variable:
    if as_number(std, "std") < 0:
        raise ValueError(f"std cannot be negative, but it is {std}")
    return _draw("gaussian", shape, dtype, mean=mean, std=std)


def randn(shape: Shape, dtype: Any = None, name: str | None = None) -> Variable:
    return gaussian(shape, 0.0, 1.0, dtype)


def normal(
    mean: float | Variable = 0.0,
    std: float | Variable = 1.0,
    shape: Shape | None = None,
    name: str | None = None,
) -> Variable:
    """If `mean` or `std` is a tensor, there is one draw for each of its elements."""
    if isinstance(mean, Variable) or isinstance(std, Variable):
        if shape is not None:
            raise ValueError("normal takes its shape from a tensor mean or std; leave shape out")
        both = builder.elementwise("add", mean, std)
        return randn(builder.shape_of(both), both.dtype) * std + mean
    if shape is None:
        raise ValueError("normal needs a shape when mean and std are both numbers")
    return gaussian(shape, mean, std, None)
