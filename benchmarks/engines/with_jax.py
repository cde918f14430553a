"""JAX: `jax.jit` over the whole step, with the training state donated."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from cases import LEARNING_RATE, Convolution, LayerNorm

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def max_pool(x, side):
    window = (1, 1, side, side)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")


OPS = SimpleNamespace(
    abs=jnp.abs,
    tanh=jnp.tanh,
    sigmoid=jax.nn.sigmoid,
    relu=jax.nn.relu,
    max_pool=max_pool,
    flatten=lambda x: x.reshape(len(x), -1),
    cross_entropy=cross_entropy,
    gelu=functools.partial(jax.nn.gelu, approximate=False),
    attention=jax.nn.dot_product_attention,
    mean_square_error=lambda x, target: jnp.square(x - target).mean(),
)


def apply_layer(layer, x):
    if isinstance(layer, Convolution):
        return jax.lax.conv(x, layer.weight, (1, 1), "VALID") + layer.bias[:, None, None]
    if isinstance(layer, LayerNorm):
        return jax.nn.standardize(x, epsilon=1e-5) * layer.weight + layer.bias
    return x @ layer.weight + layer.bias


def adam(parameters, gradients, means, variances, count, rate_decay):
    scheduled = LEARNING_RATE / (1 + rate_decay * count) if rate_decay else LEARNING_RATE
    count = count + 1
    means = jax.tree.map(lambda mean, gradient: BETA1 * mean + (1 - BETA1) * gradient, means, gradients)
    variances = jax.tree.map(
        lambda variance, gradient: BETA2 * variance + (1 - BETA2) * gradient * gradient, variances, gradients
    )
    # Both bias corrections go into scalars, which leaves one division for each element.
    correction = jnp.sqrt(1 - BETA2**count)
    rate = scheduled * correction / (1 - BETA1**count)

    def update(parameter, mean, variance):
        return parameter - rate * mean / (jnp.sqrt(variance) + EPSILON * correction)

    return jax.tree.map(update, parameters, means, variances), means, variances, count


class Engine:
    def __init__(self, place):
        self.version = f"JAX {jax.__version__}"
        self.on_gpu = place == "gpu"
        if self.on_gpu:
            jax.config.update("jax_default_matmul_precision", "highest")
        else:
            jax.config.update("jax_platforms", "cpu")
        self.device = jax.devices(place)[0]

    def feed(self, array):
        if array.dtype == np.int64:
            array = array.astype(np.int32)  # JAX would otherwise narrow it on every step.
        return self.on_device(array) if self.on_gpu else array

    def on_device(self, arrays):
        return jax.block_until_ready(jax.device_put(arrays, self.device))

    def prepare(self, case):
        def evaluate(layers, *feeds):
            return case.function(OPS, [functools.partial(apply_layer, layer) for layer in layers], *feeds)

        if case.optimizer == "SGD":
            run = self.sparse_training(case)
        elif case.kind == "train":
            run = self.training(evaluate, case.layers, case.rate_decay)
        elif case.kind == "gradient":
            run = jax.jit(jax.grad(lambda *feeds: evaluate(case.layers, *feeds).sum()))
        else:
            run = jax.jit(lambda *feeds: evaluate(case.layers, *feeds))
        if self.on_gpu:
            return lambda *feeds: run(*feeds).block_until_ready()
        return lambda *feeds: np.asarray(run(*feeds))

    def training(self, evaluate, layers, rate_decay):
        @functools.partial(jax.jit, donate_argnums=0)
        def train(state, *feeds):
            parameters, *optimizer_state = state
            loss, gradients = jax.value_and_grad(evaluate)(parameters, *feeds)
            return adam(parameters, gradients, *optimizer_state, rate_decay), loss

        # Copies, since a buffer that JAX shares with NumPy cannot be donated.
        moments = [jax.tree.map(np.zeros_like, layers) for _ in range(2)]
        return self.make_step(train, (jax.tree.map(np.copy, layers), *moments, np.float32(0)))

    def sparse_training(self, case):
        """Differentiates by the rows that were looked up, so that the table's gradient is never dense."""

        def evaluate(rows, layers, *feeds):
            dense = [functools.partial(apply_layer, layer) for layer in layers]
            return case.function(OPS, [lambda ids: rows.sum(1), *dense], *feeds)

        @functools.partial(jax.jit, donate_argnums=0)
        def train(state, ids, *feeds):
            table, layers = state
            loss, (for_rows, for_layers) = jax.value_and_grad(evaluate, (0, 1))(
                table[ids], layers, ids, *feeds
            )
            layers = jax.tree.map(
                lambda value, gradient: value - LEARNING_RATE * gradient, layers, for_layers
            )
            return (table.at[ids].add(-LEARNING_RATE * for_rows), layers), loss

        return self.make_step(train, jax.tree.map(np.copy, (case.layers[0].weight, case.layers[1:])))

    def make_step(self, train, initial_state):
        state = self.on_device(initial_state)

        def run(*feeds):
            nonlocal state
            # One executable makes both, so the loss is ready only when the update is.
            state, loss = train(state, *feeds)
            return loss

        return run

    def to_numpy(self, result):
        return np.asarray(result)
