"""Attention and its gradient, with the weights written out."""

from typing import Any

from oarlock.graph.dtypes import FLOATS, HALVES
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.attention import Options
from oarlock.graph.ops.reductions import broadcast_axes
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.norms import dropout
from oarlock.kernels.reference.registration import array_kernel


def _hidden_as(xp: Any, scores: Array, visible: Array | None, options: Options, fill: float) -> Array:
    if visible is not None:
        scores = xp.where(visible, scores, scores.dtype.type(fill))
    if options.is_causal:
        scores = xp.where(xp.tri(*scores.shape[-2:], dtype=bool), scores, scores.dtype.type(fill))
    return scores


def _weights(
    xp: Any, query: Array, key: Array, mask: Array | None, visible: Array | None, options: Options
) -> Array:
    scores = xp.matmul(query, xp.swapaxes(key, -1, -2)) * options.scale / options.divisor
    scores = _hidden_as(xp, scores if mask is None else scores + mask, visible, options, options.fill)
    if scores.size:
        scores = scores - scores.max(-1, keepdims=True)
    weights = xp.exp(scores)
    return (weights / weights.sum(-1, "float64", keepdims=True)).astype(query.dtype)


def _dropped(context: DeviceContext, x: Array, seed: Array | None, options: Options) -> Array:
    if seed is None:
        return x
    meta, axes, scale = TensorMeta(x.shape, x.dtype), tuple(range(x.ndim)), options.dropout_scale
    return dropout(
        context, meta, x, seed, p=options.dropout, axes=axes, scale=scale, test_scale=1, is_test=False
    )


def _as_used(context: DeviceContext, weights: Array, seed: Array | None, options: Options) -> Array:
    if options.zeroes_nan:
        weights = context.xp.where(context.xp.isnan(weights), weights.dtype.type(0), weights)
    return _dropped(context, weights, seed, options)


def _widened(x: Any) -> Any:
    return x.astype("float32") if x is not None and x.dtype in HALVES else x


def _summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    return x.sum(broadcast_axes(x.shape, shape)).reshape(shape)


@array_kernel("attention", FLOATS)
def attention(context: DeviceContext, out: TensorMeta, *inputs: Any, **attributes: Any) -> Array:
    (query, key, value, mask, visible, seed), options = map(_widened, inputs), Options(**attributes)
    weights = _weights(context.xp, query, key, mask, visible, options)
    return context.xp.matmul(_as_used(context, weights, seed, options), value)


@array_kernel("attention_grad", FLOATS)
def attention_grad(context: DeviceContext, out: Any, *inputs: Any, **attributes: Any) -> list[Array]:
    grad, query, key, value, mask, visible, seed = map(_widened, inputs)
    options, xp = Options(**attributes), context.xp
    weights = _weights(xp, query, key, mask, visible, options)
    of_weights = _summed_to(xp.matmul(grad, xp.swapaxes(value, -1, -2)), weights.shape)
    of_weights = _dropped(context, of_weights, seed, options)
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdims=True))
    of_dots = _hidden_as(xp, of_scores, visible, options, 0) * options.scale / options.divisor
    # A mask may have stretched a single query or key.
    rows, columns = (
        xp.broadcast_to(each, (*each.shape[:-2], length, each.shape[-1]))
        for each, length in zip((query, key), weights.shape[-2:], strict=True)
    )
    used = _as_used(context, weights, seed, options)
    return [
        _summed_to(xp.matmul(of_dots, columns), query.shape),
        _summed_to(xp.matmul(xp.swapaxes(of_dots, -1, -2), rows), key.shape),
        _summed_to(xp.matmul(xp.swapaxes(used, -1, -2), grad), value.shape),
    ]
