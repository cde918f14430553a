"""Activations that are flat beyond a bound."""

from oarlock.graph.dtypes import WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


@array_kernel("clip", WIDE_FLOATS)
def clip(context: DeviceContext, out: TensorMeta, x: Array, *, low: float, high: float) -> Array:
    return context.xp.minimum(context.xp.maximum(x, low), high)


@array_kernel("hard_swish", WIDE_FLOATS)
def hard_swish(context: DeviceContext, out: TensorMeta, x: Array) -> Array:
    return x * (context.xp.minimum(context.xp.maximum(x + 3, 0), 6) / 6)
