"""Each optimizer's update rule written out in NumPy float64, for the loss `sin(weight).sum()`."""

import numpy as np

import oarlock
from oarlock import static
from oarlock.nn.initializer import Assign
from oarlock.optimizer import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Lamb, Momentum, RMSProp

START = np.array([1.0, -2.0, 0.5])


def parameter(name="weight", dtype="float64", **attributes):
    return static.create_parameter([3], dtype, attr=oarlock.ParamAttr(name, Assign(START), **attributes))


def stored(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


def train(executor, steps=1):
    executor.run(static.default_startup_program())
    for _ in range(steps):
        executor.run()


def with_momentum(steps, mu, nesterov=False, decay=0.0, rescale=1.0):
    weight, velocity = START, 0
    for _ in range(steps):
        gradient = np.cos(weight) * rescale + decay * weight
        velocity = mu * velocity + gradient
        weight = weight - 0.1 * (gradient + mu * velocity if nesterov else velocity)
    return weight


def with_adam(steps, beta1=0.9, beta2=0.999, epsilon=1e-8, decay=0.0, shrink=0.0, amsgrad=False, lamb=False):
    weight, mean, square, peak = START, 0, 0, 0
    for step in range(1, steps + 1):
        gradient = np.cos(weight) + decay * weight
        mean, square = beta1 * mean + (1 - beta1) * gradient, beta2 * square + (1 - beta2) * gradient**2
        peak = np.maximum(peak, square) if amsgrad else square
        change = mean / (1 - beta1**step) / (np.sqrt(peak / (1 - beta2**step)) + epsilon) + shrink * weight
        weight = weight - 0.1 * change * (np.linalg.norm(weight) / np.linalg.norm(change) if lamb else 1)
    return weight


def with_adagrad(steps, epsilon, total):
    weight = START
    for _ in range(steps):
        total = total + np.cos(weight) ** 2
        weight = weight - 0.1 * np.cos(weight) / (np.sqrt(total) + epsilon)
    return weight


def with_rmsprop(steps, rho, epsilon, momentum=0.0, centered=False):
    weight, mean, square, velocity = START, 0, 0, 0
    for _ in range(steps):
        gradient = np.cos(weight)
        mean, square = rho * mean + (1 - rho) * gradient, rho * square + (1 - rho) * gradient**2
        velocity = momentum * velocity + 0.1 * gradient / np.sqrt(square - centered * mean**2 + epsilon)
        weight = weight - velocity
    return weight


def with_adadelta(steps, epsilon, rho):
    weight, gradients, changes = START, 0, 0
    for _ in range(steps):
        gradients = rho * gradients + (1 - rho) * np.cos(weight) ** 2
        change = np.sqrt((changes + epsilon) / (gradients + epsilon)) * np.cos(weight)
        weight, changes = weight - 0.1 * change, rho * changes + (1 - rho) * change**2
    return weight


def with_adamax(steps, beta1, beta2, epsilon):
    weight, mean, peak = START, 0, 0
    for step in range(1, steps + 1):
        mean = beta1 * mean + (1 - beta1) * np.cos(weight)
        peak = np.maximum(abs(np.cos(weight)), beta2 * peak + epsilon)
        weight = weight - 0.1 / (1 - beta1**step) * mean / peak
    return weight


RULES = {
    "sgd": (lambda: SGD(0.1), with_momentum(5, 0)),
    "sgd with decay": (lambda: SGD(0.1, weight_decay=0.3), with_momentum(5, 0, decay=0.3)),
    "momentum": (lambda: Momentum(0.1), with_momentum(5, 0.9)),
    "nesterov": (
        lambda: Momentum(0.1, 0.5, use_nesterov=True, weight_decay=0.3, rescale_grad=2),
        with_momentum(5, 0.5, True, 0.3, 2),
    ),
    "adam": (lambda: Adam(0.1), with_adam(5)),
    "tuned adam": (lambda: Adam(0.1, 0.5, 0.8, 0.01, weight_decay=0.3), with_adam(5, 0.5, 0.8, 0.01, 0.3)),
    "amsgrad": (lambda: Adam(0.1, 0.5, 0.1, amsgrad=True), with_adam(5, 0.5, 0.1, amsgrad=True)),
    "adamw": (lambda: AdamW(0.2, weight_decay=0.3, lr_ratio=lambda _: 0.5), with_adam(5, shrink=0.3)),
    "lamb": (lambda: Lamb(0.1, 0.3), with_adam(5, epsilon=1e-6, shrink=0.3, lamb=True)),
    "adagrad": (lambda: Adagrad(0.1, 0.01, initial_accumulator_value=0.2), with_adagrad(5, 0.01, 0.2)),
    "rmsprop": (lambda: RMSProp(0.1, 0.8, 0.01), with_rmsprop(5, 0.8, 0.01)),
    "centred rmsprop": (lambda: RMSProp(0.1, 0.8, 0.01, 0.5, True), with_rmsprop(5, 0.8, 0.01, 0.5, True)),
    "adadelta": (lambda: Adadelta(0.1, 0.01, 0.8), with_adadelta(5, 0.01, 0.8)),
    "adamax": (lambda: Adamax(0.1, 0.5, 0.9, 0.01), with_adamax(5, 0.5, 0.9, 0.01)),
}
