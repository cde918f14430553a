"""Between float32 and small integers."""

import numpy as np

from oarlock.graph.dtypes import BYTES, FLOAT32, INT32
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


@array_kernel("quantize", [FLOAT32])
def quantize(context: DeviceContext, out: TensorMeta, x: Array, scale: Array, zero: Array) -> Array:
    xp, limits = context.xp, np.iinfo(out.dtype)
    whole = xp.rint(x / scale) + zero.astype(FLOAT32)
    return xp.where(xp.isnan(whole), limits.min, xp.minimum(xp.maximum(whole, limits.min), limits.max))


@array_kernel("dequantize", [FLOAT32])
def dequantize(context: DeviceContext, out: TensorMeta, x: Array, scale: Array, zero: Array) -> Array:
    return (x.astype(INT32) - zero.astype(INT32)).astype(FLOAT32) * scale


@array_kernel("look_up", BYTES)
def look_up(context: DeviceContext, out: TensorMeta, x: Array, table: Array) -> Array:
    return table[x.astype(INT32) % 256]
