"""Attention, with its weights written out."""

import math

from oarlock.graph.dtypes import WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


@array_kernel("attention", WIDE_FLOATS)
def attention(
    context: DeviceContext,
    out: TensorMeta,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    visible: Array | None,
    *,
    scale: float,
    divisor: float = 1.0,
    fill: float = -math.inf,
    zeroes_nan: bool = False,
    **_: str,
) -> Array:
    xp = context.xp
    scores = xp.matmul(query, xp.swapaxes(key, -1, -2)) * scale / divisor
    if mask is not None:
        scores = scores + mask
    if visible is not None:
        scores = xp.where(visible, scores, scores.dtype.type(fill))
    if scores.size:
        scores = scores - scores.max(-1, keepdims=True)
    weights = xp.exp(scores)
    weights = (weights / weights.sum(-1, "float64", keepdims=True)).astype(out.dtype)
    if zeroes_nan:
        weights = xp.where(xp.isnan(weights), out.dtype.type(0), weights)
    return xp.matmul(weights, value)
