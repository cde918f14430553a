"""Softmax, the ops that pick by label, and top-k accuracy."""

from typing import Any

from oarlock.graph.dtypes import WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.losses import LABEL_ERROR
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel, as_index


def _shifted(x: Array, axis: int) -> Array:
    return x - x.max(axis, keepdims=True) if x.size else x


@array_kernel("softmax", WIDE_FLOATS)
def softmax(context: DeviceContext, out: TensorMeta, x: Array, *, axis: int) -> Array:
    weights = context.xp.exp(_shifted(x, axis))
    return weights / weights.sum(axis, "float64", keepdims=True)


@array_kernel("log_softmax", WIDE_FLOATS)
def log_softmax(context: DeviceContext, out: TensorMeta, x: Array, *, axis: int) -> Array:
    shifted = _shifted(x, axis)
    return shifted - context.xp.log(context.xp.exp(shifted).sum(axis, "float64", keepdims=True))


def _one_hot(context: DeviceContext, label: Array, shape: Any, axis: int, ignore_index: int | None) -> Array:
    label, classes = as_index(context, label), shape[axis]
    counted = context.xp.ones(label.shape, bool) if ignore_index is None else label != ignore_index
    context.check_indices(~counted | ((label >= 0) & (label < classes)), label, classes, LABEL_ERROR)
    columns = context.xp.arange(classes).reshape((classes, *[1] * (len(shape) - axis % len(shape) - 1)))
    return counted & (label == columns)


@array_kernel("pick", WIDE_FLOATS)
def pick(
    context: DeviceContext, out: TensorMeta, x: Array, label: Array, *, axis: int, ignore_index: int | None
) -> Array:
    return context.xp.where(_one_hot(context, label, x.shape, axis, ignore_index), x, 0).sum(
        axis, keepdims=True
    )


@array_kernel("unpick", WIDE_FLOATS)
def unpick(
    context: DeviceContext, out: TensorMeta, x: Array, label: Array, like: TensorMeta, **attributes: Any
) -> Array:
    return context.xp.where(_one_hot(context, label, like.shape, **attributes), x, 0)


@array_kernel("cross_entropy", WIDE_FLOATS)
def cross_entropy(
    context: DeviceContext, out: Any, x: Array, label: Array, *, axis: int, ignore_index: int
) -> list[Array]:
    xp = context.xp
    peak = x.max(axis, keepdims=True) if x.size else xp.full(label.shape, -xp.inf, x.dtype)
    log_total = xp.log(xp.exp(x - peak).sum(axis, "float64", keepdims=True))
    loss = pick(context, out, log_total - (x - peak), label, axis=axis, ignore_index=ignore_index)
    return [loss, peak, log_total]


@array_kernel("in_top_k", WIDE_FLOATS)
def in_top_k(context: DeviceContext, out: TensorMeta, scores: Array, label: Array, *, k: int) -> Array:
    xp, own = context.xp, pick(context, out, scores, label, axis=-1, ignore_index=None)
    ranking = xp.argsort(-xp.where(xp.isnan(scores), xp.inf, scores), axis=-1, kind="stable")
    return (ranking[..., :k] == label).any(-1, keepdims=True) & ~xp.isnan(own)
