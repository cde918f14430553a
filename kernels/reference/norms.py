"""Normalization, worked out in float64, and dropout."""

import math
from collections.abc import Iterable
from typing import Any

from oarlock.graph.dtypes import FLOAT64, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.norms import DROPOUT_BITS
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.random import random_fractions
from oarlock.kernels.reference.registration import array_kernel


def _count(shape: Any, axes: Iterable[int]) -> int:
    return max(math.prod(shape[axis] for axis in axes), 1)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = x.sum(axes, FLOAT64, keepdims=True) / _count(x.shape, axes)
    return mean, ((x - mean) ** 2).sum(axes, keepdims=True) / _count(x.shape, axes)


def _normalized(xp: Any, x: Array, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Array:
    y = (x.astype(FLOAT64) - mean) / xp.sqrt(variance.astype(FLOAT64) + epsilon)
    return y * (1 if scale is None else scale) + (0 if bias is None else bias)


@array_kernel("statistics_share", WIDE_FLOATS)
def statistics_share(
    context: DeviceContext, out: TensorMeta, x: TensorMeta, *, axes: tuple[int, ...], is_test: bool = False
) -> float:
    return 0 if is_test else 1 / _count(x.shape, axes)


@array_kernel("layer_norm", WIDE_FLOATS)
def layer_norm(
    context: DeviceContext, out: Any, x: Array, scale: Any, bias: Any, *, axis: int, epsilon: float
) -> list[Array]:
    mean, variance = _moments(x, tuple(range(x.ndim))[axis:])
    return [_normalized(context.xp, x, scale, bias, mean, variance, epsilon), mean, variance]


@array_kernel("batch_norm", WIDE_FLOATS)
def batch_norm(
    context: DeviceContext, out: Any, x: Array, *others: Any, axis: int, epsilon: float, is_test: bool
) -> list[Array]:
    shape = [size if other == axis % x.ndim else 1 for other, size in enumerate(x.shape)]
    scale, bias, mean, variance = (None if each is None else each.reshape(shape) for each in others)
    if not is_test or mean is None or variance is None:
        mean, variance = _moments(x, tuple(other for other in range(x.ndim) if other != axis % x.ndim))
    return [_normalized(context.xp, x, scale, bias, mean, variance, epsilon), mean.ravel(), variance.ravel()]


@array_kernel("dropout", WIDE_FLOATS)
def dropout(
    context: DeviceContext,
    out: TensorMeta,
    x: Array,
    key: Array,
    *,
    p: float,
    axes: tuple[int, ...],
    scale: float,
    test_scale: float,
    is_test: bool,
) -> Array:
    if is_test:
        return x * test_scale
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    fractions = random_fractions(context.xp, key, math.prod(shape), DROPOUT_BITS).reshape(shape)
    return context.xp.where(fractions < p, 0, x * scale)
