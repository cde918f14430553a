"""Random draws. The standard fixes their distributions, and not their values."""

from typing import Any

from oarlock import tensor
from oarlock.graph.builder import apply, shape_of, size_of
from oarlock.graph.dtypes import FLOAT64, DType
from oarlock.graph.program import Variable
from oarlock.importing.model import current_model
from oarlock.onnx.reading import TensorProto, dtype_of
from oarlock.onnx.table import Ints, imports
from oarlock.tensor.random import positions_at_fractions


def _fractions(shape: Any, seed: float | None) -> Variable:
    return apply("uniform", current_model().random_key(seed), shape=shape, dtype=FLOAT64, low=0.0, high=1.0)


def _dtype(number: int | None, like: Variable) -> DType:
    return like.dtype if number is None else dtype_of(number)


@imports("RandomUniform")
def random_uniform(
    *,
    shape: Ints,
    dtype: int = TensorProto.FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Variable:
    return apply(
        "uniform", current_model().random_key(seed), shape=shape, dtype=dtype_of(dtype), low=low, high=high
    )


@imports("RandomUniformLike")
def random_uniform_like(
    x: Variable, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Variable:
    return apply(
        "uniform",
        current_model().random_key(seed),
        shape=shape_of(x),
        dtype=_dtype(dtype, x),
        low=low,
        high=high,
    )


@imports("RandomNormal")
def random_normal(
    *,
    shape: Ints,
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Variable:
    return apply(
        "gaussian", current_model().random_key(seed), shape=shape, dtype=dtype_of(dtype), mean=mean, std=scale
    )


@imports("RandomNormalLike")
def random_normal_like(
    x: Variable, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Variable:
    return apply(
        "gaussian",
        current_model().random_key(seed),
        shape=shape_of(x),
        dtype=_dtype(dtype, x),
        mean=mean,
        std=scale,
    )


@imports("Bernoulli")
def bernoulli(chances: Variable, *, dtype: int | None = None, seed: float | None = None) -> Variable:
    return (_fractions(shape_of(chances), seed) < chances.astype(FLOAT64)).astype(_dtype(dtype, chances))


@imports("Multinomial")
def multinomial(
    logits: Variable, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Variable:
    """The largest of the logits, once each has Gumbel noise added, is a draw from their softmax."""
    if logits.ndim != 2:
        raise ValueError(f"the input must be [batch, classes], but it is {logits.meta}")
    if sample_size > 1:  # Noise for each class in each draw would cost their product.
        wide = logits.astype(FLOAT64)
        largest = tensor.max(wide, -1, keepdim=True)
        weights = tensor.where(wide == largest, 1.0, (wide - largest).exp())
        fractions = _fractions([size_of(logits, 0), sample_size], seed)
        return positions_at_fractions(weights, fractions).astype(dtype_of(dtype))
    noise = -(-_fractions([size_of(logits, 0), sample_size, size_of(logits, 1)], seed).log()).log()
    return tensor.argmax(tensor.unsqueeze(logits, 1).astype(FLOAT64) + noise, -1).astype(dtype_of(dtype))
