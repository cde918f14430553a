"""What is measured. A workload is written once and every engine runs it on the same numbers.

Its function receives the engine's `ops` (such as `tanh`, `attention` and `cross_entropy`), the engine's
callable form of each layer, and the feeds. A new workload is one entry in WORKLOADS, plus a line in each
engine for an op or a kind of layer that none has used before.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

import downloads

LEARNING_RATE = 1e-3
ALIGNMENT = 64


class Linear(NamedTuple):
    weight: np.ndarray  # Inputs by outputs; an engine stores it in whichever order it prefers.
    bias: np.ndarray


class Convolution(NamedTuple):
    """Of [N, C, H, W] images, with a stride of 1 and no padding."""

    weight: np.ndarray  # Outputs by inputs by height by width.
    bias: np.ndarray


class LayerNorm(NamedTuple):
    """Over the last axis, with an epsilon of 1e-5."""

    weight: np.ndarray
    bias: np.ndarray


class EmbeddingSum(NamedTuple):
    """Adds up the rows that each sample's ids name. It comes first, and its gradient is sparse."""

    weight: np.ndarray


class Embedding(NamedTuple):
    """The row that each id names. Its gradient is dense."""

    weight: np.ndarray


class LSTM(NamedTuple):
    """One layer over [batch, tokens, width], from a state of zeros. It returns its outputs and last state."""

    weight_ih_l0: np.ndarray  # The input, forget, candidate and output gates by inputs.
    weight_hh_l0: np.ndarray
    bias_ih_l0: np.ndarray
    bias_hh_l0: np.ndarray


@dataclass(frozen=True)
class Case:
    """One workload at one size.

    A "forward" step returns the function's value, a "gradient" step the gradient of its sum with respect
    to the first feed, and a "train" step its value, the loss, after updating the layers. A "model" step
    returns the first output of the ONNX file at `path`. With a `rate_decay`, training step n, counted from
    0, has the learning rate `LEARNING_RATE / (1 + rate_decay * n)`.
    """

    kind: Literal["forward", "gradient", "train", "model"]
    function: Callable | None
    feeds: list[np.ndarray]
    layers: list[Linear | Convolution | LayerNorm | EmbeddingSum | Embedding | LSTM] = field(
        default_factory=list
    )
    optimizer: Literal["Adam", "AdamW", "SGD"] = "Adam"
    path: str = ""
    rate_decay: float = 0

    @property
    def state_traffic(self) -> int:
        """The bytes of parameters and optimizer state that any step must read and write."""
        looked_up = (
            self.feeds[0].size * each.weight[0].nbytes
            for each in self.layers
            if isinstance(each, EmbeddingSum)
        )
        dense = (array.nbytes for each in self.layers if not isinstance(each, EmbeddingSum) for array in each)
        return 2 * (sum(looked_up) + sum(dense) * (1 if self.optimizer == "SGD" else 3))


@dataclass(frozen=True)
class Workload:
    build: Callable[..., Case]  # Takes a random generator and then the sizes.
    sizes: tuple[int, ...]
    odd_sizes: tuple[int, ...]
    # For workloads bound by memory bandwidth, which need more data to keep a GPU busy.
    gpu_sizes: tuple[int, ...] | None = None
    odd_gpu_sizes: tuple[int, ...] | None = None
    # For a model: a function that downloads its file. `build` takes the path after the generator.
    download: Callable[[], object] | None = None
    # The packages whose engines have its layers, if not all do.
    packages: tuple[str, ...] | None = None
    # For a quantized model: by what fraction of their norm two engines' results may differ. Some peers' sums
    # saturate, and a rounding that flips in one layer flips more in the next.
    quantized_tolerance: float | None = None

    def sizes_on(self, place: str, odd: bool) -> tuple[int, ...]:
        if place == "gpu" and self.gpu_sizes:
            return self.odd_gpu_sizes if odd else self.gpu_sizes
        return self.odd_sizes if odd else self.sizes


def random_values(generator, *shape, limit=3.0):
    """Uniform float32 values, aligned so that JAX can read a feed in place and need not copy it."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    values = memory[start : start + size].view(np.float32).reshape(shape)
    generator.random(dtype=np.float32, out=values)
    values -= 0.5
    values *= 2 * limit
    values[values == 0] = limit  # The engines differ on the gradient of abs at zero.
    return values


def random_linear(generator, inputs, outputs):
    limit = inputs**-0.5
    return Linear(
        random_values(generator, inputs, outputs, limit=limit), random_values(generator, outputs, limit=limit)
    )


def random_convolution(generator, inputs, outputs, kernel_size):
    limit = (inputs * kernel_size**2) ** -0.5
    return Convolution(
        random_values(generator, outputs, inputs, kernel_size, kernel_size, limit=limit),
        random_values(generator, outputs, limit=limit),
    )


def absolute(ops, layers, x):
    return ops.abs(x)


def one_op(generator, *shape):
    return Case("forward", absolute, [random_values(generator, *shape)])


def abs_grad(generator, *shape):
    return Case("gradient", absolute, [random_values(generator, *shape)])


def chain(generator, *shape, links=25):
    """Each link of the chain is four elementwise ops."""

    def function(ops, layers, x):
        for _ in range(links):
            x = ops.tanh(0.9 * x + 0.1) - x
        return x

    return Case("forward", function, [random_values(generator, *shape)])


def gate(generator, *shape):
    def function(ops, layers, x, y):
        gelu = 0.5 * x * (1.0 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return gelu * ops.sigmoid(y)

    return Case("forward", function, [random_values(generator, *shape), random_values(generator, *shape)])


def mlp(generator, batch, *widths):
    def function(ops, layers, x, labels):
        for layer in layers[:-1]:
            x = ops.relu(layer(x))
        return ops.cross_entropy(layers[-1](x), labels)

    # The layers are drawn first, so that they are the same at every batch size.
    layers = [random_linear(generator, *pair) for pair in itertools.pairwise(widths)]
    feeds = [random_values(generator, batch, widths[0]), generator.integers(widths[-1], size=batch)]
    return Case("train", function, feeds, layers)


def scheduled_mlp(generator, *sizes):
    """The learning rate changes after every step."""
    return replace(mlp(generator, *sizes), rate_decay=0.1)


def lenet(generator, batch, side, first, second, hidden, classes, kernel_size=5):
    """`first` and `second` are the convolutions' output channels. Each is followed by 2 x 2 max pooling."""

    def function(ops, layers, x, labels):
        for layer in layers[:2]:
            x = ops.max_pool(ops.relu(layer(x)), 2)
        return ops.cross_entropy(layers[3](ops.relu(layers[2](ops.flatten(x)))), labels)

    last_side = ((side - kernel_size + 1) // 2 - kernel_size + 1) // 2
    layers = [
        random_convolution(generator, 1, first, kernel_size),
        random_convolution(generator, first, second, kernel_size),
        random_linear(generator, second * last_side**2, hidden),
        random_linear(generator, hidden, classes),
    ]
    feeds = [random_values(generator, batch, 1, side, side), generator.integers(classes, size=batch)]
    return Case("train", function, feeds, layers)


def block(generator, batch, tokens, width, heads):
    """A pre-norm transformer block with a GELU layer four times as wide, fitted to a target."""

    def function(ops, layers, x, target):
        first_norm, second_norm, query, key, value, mix, widen, narrow = layers
        normed = first_norm(x)
        split = [each(normed).reshape([-1, tokens, heads, width // heads]) for each in (query, key, value)]
        x = x + mix(ops.attention(*split).reshape([-1, tokens, width]))
        x = x + narrow(ops.gelu(widen(second_norm(x))))
        return ops.mean_square_error(x, target)

    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    layers = [LayerNorm(np.ones(width, np.float32), np.zeros(width, np.float32)) for _ in range(2)]
    layers += [random_linear(generator, *shape) for shape in shapes]
    return Case("train", function, [random_values(generator, batch, tokens, width) for _ in range(2)], layers)


def sparse(generator, batch, ids, rows, width, classes=10):
    def function(ops, layers, x, labels):
        return ops.cross_entropy(layers[1](layers[0](x)), labels)

    layers = [
        EmbeddingSum(random_values(generator, rows, width, limit=1)),
        random_linear(generator, width, classes),
    ]
    feeds = [generator.integers(rows, size=(batch, ids)), generator.integers(classes, size=batch)]
    return Case("train", function, feeds, layers, "SGD")


def lstm(generator, batch, tokens, width, words, depth=2):
    """A language model, which predicts a word at each position."""

    def function(ops, layers, ids, labels):
        embedding, *recurrent, output = layers
        x = embedding(ids)
        for layer in recurrent:
            x, _ = layer(x)
        return ops.cross_entropy(output(x).reshape([-1, words]), labels.reshape([-1]))

    shapes = [(4 * width, width)] * 2 + [(4 * width,)] * 2
    layers = [Embedding(random_values(generator, words, width, limit=1))]
    for _ in range(depth):
        layers.append(LSTM(*(random_values(generator, *shape, limit=width**-0.5) for shape in shapes)))
    layers.append(random_linear(generator, width, words))
    feeds = [generator.integers(words, size=(batch, tokens)) for _ in range(2)]
    return Case("train", function, feeds, layers, "AdamW")


def sentences(generator, path, *shape):
    """Token ids, the attention mask and the token types."""
    feeds = [generator.integers(1000, 30000, shape), np.ones(shape, np.int64), np.zeros(shape, np.int64)]
    return Case("model", None, feeds, path=path)


def sentences_without_types(generator, path, *shape):
    case = sentences(generator, path, *shape)
    return replace(case, feeds=case.feeds[:2])


def sentences_and_choice(generator, path, *shape):
    case = sentences(generator, path, *shape)
    return replace(case, feeds=[*case.feeds, np.array([True])])


def image(generator, path, *shape):
    return Case("model", None, [random_values(generator, *shape, limit=1)], path=path)


STEPS = {
    "one_op": Workload(one_op, (16,), (13,)),
    "chain_100": Workload(chain, (16,), (13,)),
    "abs_grad": Workload(abs_grad, (2048, 2048), (2039, 2053), (8192, 8192), (8191, 8209)),
    "gate": Workload(gate, (2048, 2048), (2039, 2053), (8192, 8192), (8191, 8209)),
    "mlp_small": Workload(mlp, (64, 64, 128, 10), (61, 67, 131, 11)),
    "mlp_schedule": Workload(scheduled_mlp, (64, 64, 128, 10), (61, 67, 131, 11)),
    "mlp_wide": Workload(mlp, (128, 784, 512, 512, 10), (125, 787, 509, 521, 11)),
    "lenet": Workload(lenet, (64, 28, 16, 32, 128, 10), (61, 31, 17, 29, 131, 11)),
    "block": Workload(block, (8, 64, 128, 4), (7, 61, 135, 5)),
    "sparse": Workload(sparse, (512, 20, 1_000_000, 32), (509, 19, 999_983, 37)),
}
MODELS = {
    "minilm_1x16": Workload(sentences, (1, 16), (1, 13), download=downloads.minilm),
    "minilm_1x128": Workload(sentences, (1, 128), (1, 131), download=downloads.minilm),
    "minilm_8x128": Workload(sentences, (8, 128), (7, 117), download=downloads.minilm),
    # The detector's sides must be multiples of 32.
    "ocr_detector": Workload(
        image, (1, 3, 640, 640), (1, 3, 608, 736), download=lambda: downloads.pp_ocr_onnx("det")
    ),
    "ocr_recogniser": Workload(
        image, (1, 3, 48, 320), (1, 3, 48, 411), download=lambda: downloads.pp_ocr_onnx("rec")
    ),
}
CONTROL_FLOW = {
    "bilstm": Workload(image, (1, 128, 256), (1, 131, 256), download=lambda: downloads.exported("bilstm")),
    "minilm_in_if": Workload(
        sentences_and_choice, (1, 1), (1, 3), download=lambda: downloads.exported("minilm_in_if")
    ),
}
QUANTIZED = {
    "distilbert_int8": Workload(
        sentences_without_types,
        (1, 128),
        (1, 131),
        download=lambda: downloads.exported("distilbert_dynamic"),
        quantized_tolerance=0.12,
    ),
    "resnet50_int8": Workload(
        image,
        (1, 3, 224, 224),
        (1, 3, 219, 235),
        download=lambda: downloads.exported("resnet50_qdq"),
        quantized_tolerance=0.05,
    ),
}
TRAINING = {
    "lstm": Workload(lstm, (32, 35, 256, 10_000), (31, 37, 251, 10_007), packages=("oarlock", "torch"))
}
WORKLOADS = STEPS | MODELS | CONTROL_FLOW | QUANTIZED | TRAINING
