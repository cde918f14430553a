"""Softmax, losses, metrics and optimizer updates."""

from typing import Any

from oarlock.graph.dtypes import INT64, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.losses import LABEL_ERROR
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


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
    label, classes = label.astype(INT64), shape[axis]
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


@array_kernel("in_top_k", WIDE_FLOATS)
def in_top_k(context: DeviceContext, out: TensorMeta, scores: Array, label: Array, *, k: int) -> Array:
    xp, own = context.xp, pick(context, out, scores, label, axis=-1, ignore_index=None)
    ranking = xp.argsort(-xp.where(xp.isnan(scores), xp.inf, scores), axis=-1, kind="stable")
    return (ranking[..., :k] == label).any(-1, keepdims=True) & ~xp.isnan(own)


@array_kernel("sgd", WIDE_FLOATS)
def sgd(context: DeviceContext, out: Any, parameter: Array, gradient: Array, rate: Any) -> Array:
    return parameter - rate.astype(parameter.dtype) * gradient


@array_kernel("momentum", WIDE_FLOATS)
def momentum(
    context: DeviceContext,
    out: Any,
    parameter: Array,
    gradient: Array,
    rate: Any,
    velocity: Array,
    *,
    mu: float,
    use_nesterov: bool,
) -> list[Array]:
    velocity = mu * velocity + gradient
    return [
        sgd(context, out, parameter, gradient + mu * velocity if use_nesterov else velocity, rate),
        velocity,
    ]


@array_kernel("adam", WIDE_FLOATS)
def adam(
    context: DeviceContext,
    out: Any,
    parameter: Array,
    gradient: Array,
    rate: Any,
    *state: Array,
    beta1: float,
    beta2: float,
    epsilon: float,
    lazy_mode: bool = False,
) -> list[Array]:
    mean, square, power1, power2 = state
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient**2
    unbiased_mean, unbiased_square = mean / (1 - power1.reshape(())), square / (1 - power2.reshape(()))
    step = rate * unbiased_mean / (context.xp.sqrt(unbiased_square) + epsilon)
    return [parameter - step, mean, square, power1 * beta1, power2 * beta2]
