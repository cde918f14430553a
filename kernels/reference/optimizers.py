"""The optimizers' update rules."""

from typing import Any

from oarlock.graph.dtypes import WIDE_FLOATS
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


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
