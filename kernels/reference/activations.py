"""Activations that are one formula."""

import math

from oarlock.graph.dtypes import FLOAT64, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


@array_kernel("gelu")
def gelu(context: DeviceContext, out: TensorMeta, x: Array, *, approximate: bool) -> Array:
    x = x.astype(FLOAT64)
    if approximate:
        return x / 2 * (1 + context.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + context.erf(x / math.sqrt(2)))


@array_kernel("softplus")
def softplus(context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    return context.xp.logaddexp(0, x.astype(FLOAT64))


@array_kernel("elu")
def elu(context: DeviceContext, out: TensorMeta, x: Array, *, alpha: float) -> Array:
    return context.xp.where(x > 0, x, alpha * context.xp.expm1(x))


@array_kernel("binary_cross_entropy")
def binary_cross_entropy(context: DeviceContext, out: TensorMeta, x: Array, label: Array) -> Array:
    xp = context.xp
    return -(label * xp.maximum(xp.log(x), -100) + (1 - label) * xp.maximum(xp.log1p(-x), -100))


@array_kernel("normal_cdf", WIDE_FLOATS)
def normal_cdf(context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    return (1 + context.erf(x / math.sqrt(2))) / 2
