"""Softmax, losses, metrics and optimizer updates."""

from typing import Any

from oarlock.graph.dtypes import FLOATS, INT64, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.gathering import INDEX_ERROR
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


@array_kernel("group_rows", [INT64])
def group_rows(context: DeviceContext, out: Any, rows: Array, *, height: int) -> list[Array]:
    xp = context.xp
    order = xp.argsort(rows, kind="stable")
    first = order[xp.searchsorted(rows[order], rows)]
    return [xp.where(first == xp.arange(rows.size), rows, -1), first]


@array_kernel("put_rows", FLOATS)
def put_rows(context: DeviceContext, out: TensorMeta, x: Array, rows: Array, values: Array) -> Array:
    context.check_indices(rows < x.shape[0], rows, x.shape[0], INDEX_ERROR)
    # Updates with a negative row number go to a spare last row.
    padded = context.allocate((x.shape[0] + 1, x.shape[1]), x.dtype)
    padded[:-1] = x
    padded[context.xp.maximum(rows, -1)] = values
    return padded[:-1]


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


@array_kernel("adagrad", WIDE_FLOATS)
def adagrad(context: DeviceContext, out: Any, *inputs: Any, epsilon: float) -> list[Array]:
    parameter, gradient, rate, squares = inputs
    squares = squares + gradient**2
    return [parameter - rate * gradient / (context.xp.sqrt(squares) + epsilon), squares]


@array_kernel("rmsprop", WIDE_FLOATS)
def rmsprop(
    context: DeviceContext, out: Any, *inputs: Any, rho: float, epsilon: float, momentum: float
) -> list[Array]:
    parameter, gradient, rate, velocity, square, mean = inputs
    square = rho * square + (1 - rho) * gradient**2
    means = [] if mean is None else [rho * mean + (1 - rho) * gradient]
    variance = context.xp.maximum(square - means[0] ** 2, 0) if means else square
    velocity = momentum * velocity + rate * gradient / context.xp.sqrt(variance + epsilon)
    return [parameter - velocity, velocity, square, *means]


@array_kernel("adadelta", WIDE_FLOATS)
def adadelta(context: DeviceContext, out: Any, *inputs: Any, rho: float, epsilon: float) -> list[Array]:
    parameter, gradient, rate, slopes, steps = inputs
    slopes = rho * slopes + (1 - rho) * gradient**2
    step = gradient * context.xp.sqrt(steps + epsilon) / context.xp.sqrt(slopes + epsilon)
    return [parameter - rate * step, slopes, rho * steps + (1 - rho) * step**2]


def _adam_step(
    context: DeviceContext, gradient: Array, *state: Any, beta1: float, beta2: float, epsilon: float, **_: Any
) -> list[Array]:
    """The step for a learning rate of 1, and then the new state."""
    mean, square, power1, power2, peak = state
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient**2
    peaks = [] if peak is None else [context.xp.maximum(square, peak)]
    unbiased_mean = mean / (1 - power1.reshape(()))
    unbiased_square = (peaks[0] if peaks else square) / (1 - power2.reshape(()))
    step = unbiased_mean / (context.xp.sqrt(unbiased_square) + epsilon)
    return [step, mean, square, power1 * beta1, power2 * beta2, *peaks]


@array_kernel("adam", WIDE_FLOATS)
def adam(context: DeviceContext, out: Any, *inputs: Any, **attributes: Any) -> list[Array]:
    parameter, gradient, rate, *state = inputs
    step, *state = _adam_step(context, gradient, *state, **attributes)
    return [parameter - rate * step, *state]


@array_kernel("adamw", WIDE_FLOATS)
def adamw(context: DeviceContext, out: Any, *inputs: Any, coeff: float, **attributes: Any) -> list[Array]:
    parameter, gradient, rate, *state = inputs
    step, *state = _adam_step(context, gradient, *state, **attributes)
    return [parameter - rate * (step + coeff * parameter), *state]


@array_kernel("adamax", WIDE_FLOATS)
def adamax(
    context: DeviceContext, out: Any, *inputs: Any, beta1: float, beta2: float, epsilon: float
) -> list[Array]:
    parameter, gradient, rate, mean, peak, power = inputs
    mean = beta1 * mean + (1 - beta1) * gradient
    peak = context.xp.maximum(context.xp.abs(gradient), beta2 * peak + epsilon)
    return [parameter - rate / (1 - power) * mean / peak, mean, peak, power * beta1]


@array_kernel("lamb", WIDE_FLOATS)
def lamb(
    context: DeviceContext, out: Any, *inputs: Any, weight_decay: float, adapts: bool, **attributes: Any
) -> list[Array]:
    xp, (parameter, gradient, rate, *state) = context.xp, inputs
    step, *state = _adam_step(context, gradient, *state, None, **attributes)
    step = step + weight_decay * parameter
    if adapts:
        own, of_step = (xp.sqrt((each.astype("float64") ** 2).sum()) for each in (parameter, step))
        step = step * xp.where((own > 0) & (of_step > 0), own / of_step, 1)
    return [parameter - rate * step, *state]
