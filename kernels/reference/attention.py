"""Attention, with its weights written out."""

import math

from oarlock.graph.dtypes import FLOATS, HALVES
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


@array_kernel("attention", FLOATS)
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
    if query.dtype in HALVES:
        query, key, value = (each.astype("float32") for each in (query, key, value))
        mask = None if mask is None else mask.astype("float32")
    scores = xp.matmul(query, xp.swapaxes(key, -1, -2)) * scale / divisor
    if mask is not None:
        scores = scores + mask
    if visible is not None:
        scores = xp.where(visible, scores, scores.dtype.type(fill))
    if scores.size:
        scores = scores - scores.max(-1, keepdims=True)
    weights = xp.exp(scores)
    weights = (weights / weights.sum(-1, "float64", keepdims=True)).astype(value.dtype)
    if zeroes_nan:
        weights = xp.where(xp.isnan(weights), value.dtype.type(0), weights)
    return xp.matmul(weights, value)
