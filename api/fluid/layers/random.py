"""Random tensors. A `seed` other than 0 gives the same values in every run."""

from typing import Any

from oarlock import tensor
from oarlock.arguments import Shape, Tensor, as_integer, as_number, as_shape
from oarlock.fluid.layers.conventions import batch_sized
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import as_dtype
from oarlock.graph.ops.random import next_key
from oarlock.graph.program import Variable
from oarlock.optimizer.settings import non_negative

__all__ = [
    "gaussian_random",
    "gaussian_random_batch_size_like",
    "uniform_random",
    "uniform_random_batch_size_like",
]


def uniform_random(
    shape: Shape,
    dtype: Any = "float32",
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    name: str | None = None,
) -> Variable:
    return tensor.uniform(shape, dtype, min, max, seed)


def gaussian_random(
    shape: Shape,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    moments = {"mean": float(as_number(mean, "mean")), "std": non_negative(std, "std")}
    key = next_key(as_integer(seed, "seed"))
    return apply("gaussian", key, shape=as_shape(shape), dtype=as_dtype(dtype), **moments)


def uniform_random_batch_size_like(
    input: Tensor,
    shape: Shape,
    dtype: Any = "float32",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
) -> Variable:
    return uniform_random(batch_sized(input, shape, input_dim_idx, output_dim_idx), dtype, min, max, seed)


def gaussian_random_batch_size_like(
    input: Tensor,
    shape: Shape,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: Any = "float32",
) -> Variable:
    return gaussian_random(batch_sized(input, shape, input_dim_idx, output_dim_idx), mean, std, seed, dtype)
