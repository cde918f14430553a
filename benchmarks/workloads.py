"""What is measured. A workload is written once and every engine runs it on the same numbers.

Its function receives the engine's `ops` (such as `tanh`, `attention` and `cross_entropy`), the engine's
callable form of each layer, and the feeds. A new workload is one entry in WORKLOADS, plus a line in each
engine for an op or a kind of layer that none has used before.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Literal, NamedTuple

import numpy as np

import downloads

LEARNING_RATE = 1e-3
ALIGNMENT = 64


class Linear(NamedTuple):
    weight: np.ndarray  # Inputs by outputs; an engine stores it in whichever order it prefers.
    bias: np.ndarray


class Projection(NamedTuple):
    """A linear layer with no bias."""

    weight: np.ndarray


class Convolution(NamedTuple):
    """Of [N, C, H, W] images, with a stride of 1 and no padding."""

    weight: np.ndarray  # Outputs by inputs by height by width.
    bias: np.ndarray


class Filter(NamedTuple):
    """A convolution with no bias. It is called with `(x, stride, padding, groups)`."""

    weight: np.ndarray


class BatchNorm(NamedTuple):
    """Of images, by the batch's statistics in training, and otherwise by a mean of 0 and a variance of 1."""

    weight: np.ndarray
    bias: np.ndarray


class LayerNorm(NamedTuple):
    """Over the last axis, with an epsilon of 1e-5."""

    weight: np.ndarray
    bias: np.ndarray


class RMSNorm(NamedTuple):
    """Over the last axis, with an epsilon of 1e-5."""

    weight: np.ndarray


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

    A "generate" step decodes greedily. Its feed has a token for each position, or -1 where the likeliest
    one is to be taken, and it returns each position's highest logit. The engine runs the loop, and gives the
    function the tokens, the position and `attend(layer, query, key, value)`, which keeps the KV cache.
    """

    kind: Literal["forward", "gradient", "train", "generate", "model"]
    function: Callable | None
    feeds: list[np.ndarray]
    layers: list[NamedTuple] = field(default_factory=list)
    optimizer: Literal["Adam", "AdamW", "SGD"] = "Adam"
    path: str = ""
    rate_decay: float = 0
    # Of the operands of its matmuls and convolutions.
    precision: str = "float32"
    # The KV cache's number of layers, heads and head size.
    cache_sizes: tuple[int, int, int] | None = None
    # Feeds on which the results are compared, if those that are timed would not do.
    checked_feeds: list[np.ndarray] | None = None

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
    # For workloads that need more data to keep a GPU busy.
    gpu_sizes: tuple[int, ...] | None = None
    odd_gpu_sizes: tuple[int, ...] | None = None
    # For the emulated GPU, which only tries the code.
    tiny_sizes: tuple[int, ...] | None = None
    # For a model: a function that downloads its file. `build` takes the path after the generator.
    download: Callable[[], object] | None = None
    # The packages whose engines have its layers, if not all do.
    packages: tuple[str, ...] | None = None
    # By what fraction of their norm two engines' results may differ, where they cannot agree element by
    # element. In a quantized or bfloat16 model, a rounding that flips in one layer flips more in the next.
    # Engines draw different dropout masks, and AdamW magnifies the rounding of gradients near zero.
    norm_tolerance: float | None = None
    precision: str = "float32"

    def sizes_on(self, place: str, odd: bool) -> tuple[int, ...]:
        if place == "emulated_gpu" and self.tiny_sizes:
            return self.tiny_sizes
        if place == "gpu" and (sizes := self.odd_gpu_sizes if odd else self.gpu_sizes):
            return sizes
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


def layer_norm(width):
    return LayerNorm(np.ones(width, np.float32), np.zeros(width, np.float32))


def random_transformer_block(generator, width):
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    return [layer_norm(width), layer_norm(width), *(random_linear(generator, *shape) for shape in shapes)]


def self_attention(layers, x, heads, attention):
    (*projections, mix), (_, tokens, width) = layers, x.shape
    split = [each(x).reshape([-1, tokens, heads, width // heads]) for each in projections]
    return mix(attention(*split).reshape([-1, tokens, width]))


def transformer_block(ops, layers, x, heads, attention, dropout=lambda x: x):
    """Pre-norm, with a GELU layer four times as wide."""
    first_norm, second_norm, *attending, widen, narrow = layers
    x = x + dropout(self_attention(attending, first_norm(x), heads, attention))
    return x + dropout(narrow(ops.gelu(widen(second_norm(x)))))


def in_blocks(layers, depth):
    length = len(layers) // depth
    return [layers[first : first + length] for first in range(0, len(layers), length)]


def block(generator, batch, tokens, width, heads):
    """A transformer block, fitted to a target."""

    def function(ops, layers, x, target):
        return ops.mean_square_error(transformer_block(ops, layers, x, heads, ops.attention), target)

    layers = random_transformer_block(generator, width)
    return Case("train", function, [random_values(generator, batch, tokens, width) for _ in range(2)], layers)


def transformer(generator, batch, tokens, width, heads, words, is_causal=False, depth=4):
    """It predicts a word at each position: as a causal decoder, or as an encoder with dropout."""

    def function(ops, layers, ids, labels):
        embedding, *blocks, output = layers
        attention = ops.causal_attention if is_causal else ops.attention
        dropout = (lambda x: x) if is_causal else lambda x: ops.dropout(x, 0.1)
        x = embedding(ids)
        for each in in_blocks(blocks, depth):
            x = transformer_block(ops, each, x, heads, attention, dropout)
        return ops.cross_entropy(output(x).reshape([-1, words]), labels.reshape([-1]))

    layers = [Embedding(random_values(generator, words, width, limit=1))]
    layers += [layer for _ in range(depth) for layer in random_transformer_block(generator, width)]
    layers.append(random_linear(generator, width, words))
    feeds = [generator.integers(words, size=(batch, tokens)) for _ in range(2)]
    return Case("train", function, feeds, layers, "AdamW")


def distilbert(generator, batch, tokens, width, heads, words, depth):
    """Post-norm blocks on sentences with no padding. It returns the last hidden states."""

    def function(ops, layers, ids):
        embedding, positions, norm, *blocks = layers
        x = norm(embedding(ids) + positions.weight)
        for first_norm, second_norm, *attending, widen, narrow in in_blocks(blocks, depth):
            x = first_norm(x + self_attention(attending, x, heads, ops.attention))
            x = second_norm(x + narrow(ops.gelu(widen(x))))
        return x

    layers = [Embedding(random_values(generator, rows, width, limit=1)) for rows in (words, tokens)]
    layers.append(layer_norm(width))
    layers += [layer for _ in range(depth) for layer in random_transformer_block(generator, width)]
    return Case("forward", function, [generator.integers(words, size=(batch, tokens))], layers)


def vit(generator, batch, side, width, heads, classes, depth, patch=16):
    patches = (side // patch) ** 2

    def function(ops, layers, images):
        embed, class_token, positions, *blocks, norm, output = layers
        x = ops.permute(embed(images, patch, 0, 1).reshape([-1, width, patches]), [0, 2, 1])
        x = ops.concat([class_token.weight.expand_as(x[:, :1]), x], 1) + positions.weight
        for each in in_blocks(blocks, depth):
            x = transformer_block(ops, each, x, heads, ops.attention)
        return output(norm(x)[:, 0])

    layers = [random_filter(generator, 3, width, patch)]
    layers += [Embedding(random_values(generator, rows, width, limit=0.1)) for rows in (1, 1 + patches)]
    layers += [layer for _ in range(depth) for layer in random_transformer_block(generator, width)]
    layers += [layer_norm(width), random_linear(generator, width, classes)]
    return Case("forward", function, [random_values(generator, batch, 3, side, side, limit=1)], layers)


def llama(generator, batch, tokens, width, heads, key_heads, hidden, words, depth):
    """RMS norms, rotary positions, grouped queries, gated SiLU layers and an output tied to the embedding."""
    size = width // heads

    def function(ops, layers, ids, position, attend):
        embedding, cosines, sines, *blocks, norm = layers
        x, cosine, sine = embedding(ids), cosines.weight[position], sines.weight[position]

        def rotate(x):
            return x * cosine + ops.concat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sine

        for number, each in enumerate(in_blocks(blocks, depth)):
            first_norm, second_norm, *projections, mix, gate, widen, narrow = each
            normed = first_norm(x)
            query, key, value = (each(normed).reshape([batch, 1, -1, size]) for each in projections)
            x = x + mix(attend(number, rotate(query), rotate(key), value).reshape([batch, width]))
            normed = second_norm(x)
            x = x + narrow(ops.silu(gate(normed)) * widen(normed))
        return norm(x) @ embedding.weight.T

    angles = np.tile(np.outer(np.arange(tokens), 1e5 ** -np.arange(0, 1, 2 / size)), 2).astype(np.float32)
    norm = RMSNorm(np.ones(width, np.float32))
    shapes = [(width, count * size) for count in (heads, key_heads, key_heads, heads)]
    shapes += [(width, hidden), (width, hidden), (hidden, width)]
    tables = random_values(generator, words, width, limit=0.1), np.cos(angles), np.sin(angles)
    layers = [Embedding(each) for each in tables]
    for _ in range(depth):
        layers += [norm, norm, *(Projection(random_linear(generator, *shape).weight) for shape in shapes)]
    text = generator.integers(words, size=(batch, tokens))
    prompt = np.where(np.arange(tokens) < 2, text, -1)
    # Engines that round differently would soon choose different tokens, so only the last two are left free.
    checked = np.where(np.arange(tokens) < tokens - 2, text, -1)
    cache_sizes = depth, key_heads, size
    return Case(
        "generate", function, [prompt], [*layers, norm], cache_sizes=cache_sizes, checked_feeds=[checked]
    )


def random_filter(generator, inputs, outputs, size):
    return Filter(random_values(generator, outputs, inputs, size, size, limit=(inputs * size**2) ** -0.5))


def image_classifier(generator, batch, side, classes, features, trains=True):
    """`features(ops, convolve, images)` is the network up to its pooling. Each convolution has a batch norm.

    It is called once with sizes for tensors, which gives the layers, and then by each engine.
    """
    # Outside training a batch norm only scales, and must make up for what a random filter takes away.
    layers, scale = [], 1 if trains else 2

    def add_layers(inputs, outputs, size, stride=1, groups=1):
        layers.append(random_filter(generator, inputs // groups, outputs, size))
        layers.append(BatchNorm(np.full(outputs, scale, np.float32), np.zeros(outputs, np.float32)))
        return outputs

    def function(ops, layers, images, labels=None):
        unused = iter(layers)

        def convolve(x, outputs, size, stride=1, groups=1):
            x = next(unused)(x, stride, size // 2, groups)
            return next(unused)(x)

        logits = layers[-1](features(ops, convolve, images).mean([2, 3]))
        return ops.cross_entropy(logits, labels) if trains else logits

    on_sizes = SimpleNamespace(relu=int, relu6=int, add=max, max_pool=lambda channels, *_: channels)
    layers.append(random_linear(generator, features(on_sizes, add_layers, 3), classes))
    feeds = [random_values(generator, batch, 3, side, side), generator.integers(classes, size=batch)]
    if trains:
        return Case("train", function, feeds, layers, "AdamW")
    return Case("forward", function, feeds[:1], layers)


def resnet18(ops, convolve, x):
    """The form for small images, which starts with one 3 x 3 convolution."""
    x = ops.relu(convolve(x, 64, 3))
    for channels, stride in [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]:
        inner = convolve(ops.relu(convolve(x, channels, 3, stride)), channels, 3)
        x = ops.relu(ops.add(inner, x if stride == 1 else convolve(x, channels, 1, stride)))
    return x


def resnet50(ops, convolve, x):
    x = ops.max_pool(ops.relu(convolve(x, 64, 7, 2)), 3, 2, 1)
    for channels, count, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for number in range(count):
            inner = ops.relu(convolve(x, channels, 1))
            inner = convolve(ops.relu(convolve(inner, channels, 3, 1 if number else stride)), 4 * channels, 1)
            x = ops.relu(ops.add(inner, x if number else convolve(x, 4 * channels, 1, stride)))
    return x


def mobilenet_v2(ops, convolve, x):
    x, width = convolve(ops.relu6(convolve(ops.relu6(convolve(x, 32, 3, 2)), 32, 3, 1, 32)), 16, 1), 16
    for channels, count, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for number in range(count):
            inner = ops.relu6(convolve(x, 6 * width, 1))
            inner = ops.relu6(convolve(inner, 6 * width, 3, 1 if number else stride, 6 * width))
            inner = convolve(inner, channels, 1)
            x, width = ops.add(x, inner) if number else inner, channels
    return ops.relu6(convolve(x, 1280, 1))


def clicks(generator, batch, slots, rows, width, hidden):
    """DeepFM: a factorization machine and a perceptron on the same embeddings."""

    def function(ops, layers, ids, clicked):
        weights, factors, *deep, output = layers
        vectors = factors(ids)
        total, x = vectors.sum(1), ops.flatten(vectors)
        for layer in deep:
            x = ops.relu(layer(x))
        pairs = 0.5 * (total * total - (vectors * vectors).sum(1)).sum(1).reshape([-1, 1])
        return ops.binary_cross_entropy(weights(ids).sum(1) + pairs + output(x), clicked)

    layers = [Embedding(random_values(generator, rows, each, limit=0.05)) for each in (1, width)]
    widths = (slots * width, hidden, hidden, hidden, 1)
    layers += [random_linear(generator, *pair) for pair in itertools.pairwise(widths)]
    clicked = generator.integers(2, size=(batch, 1)).astype(np.float32)
    return Case("train", function, [generator.integers(rows, size=(batch, slots)), clicked], layers, "AdamW")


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


def phonemes(generator, path, batch, length):
    """Phoneme ids, their number, and the scales of the noise, the durations and the durations' noise.

    Without noise, every engine must give the same sound.
    """
    feeds = [generator.integers(3, 130, (batch, length)), np.full(batch, length), np.float32([0, 1, 0])]
    return Case("model", None, feeds, path=path)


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
    # The file has ONNX Runtime's own ops.
    "minilm_optimised": Workload(
        sentences,
        (1, 128),
        (1, 131),
        download=lambda: downloads.exported("minilm_optimised"),
        packages=("oarlock", "onnxruntime"),
    ),
    # The detector's sides must be multiples of 32.
    "ocr_detector": Workload(
        image, (1, 3, 640, 640), (1, 3, 608, 736), download=lambda: downloads.pp_ocr_onnx("det")
    ),
    "ocr_recogniser": Workload(
        image, (1, 3, 48, 320), (1, 3, 48, 411), download=lambda: downloads.pp_ocr_onnx("rec")
    ),
}
INFERENCE = {
    "resnet50": Workload(
        image, (1, 3, 224, 224), (1, 3, 219, 235), download=lambda: downloads.exported("resnet50")
    ),
    "distilbert": Workload(
        sentences_without_types, (1, 128), (1, 131), download=lambda: downloads.exported("distilbert")
    ),
    "vit": Workload(image, (1, 3, 224, 224), (3, 3, 224, 224), download=lambda: downloads.exported("vit")),
    # It always takes 30 seconds of sound.
    "whisper_encoder": Workload(
        image, (1, 80, 3000), (1, 80, 3000), download=lambda: downloads.exported("whisper_encoder")
    ),
    "piper": Workload(phonemes, (1, 100), (1, 113), download=downloads.piper),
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
        norm_tolerance=0.12,
    ),
    "resnet50_int8": Workload(
        image,
        (1, 3, 224, 224),
        (1, 3, 219, 235),
        download=lambda: downloads.exported("resnet50_qdq"),
        norm_tolerance=0.05,
    ),
}
# PyTorch is the peer of these rows.
trained = functools.partial(Workload, packages=("oarlock", "torch"))
TRAINING = {
    "resnet": trained(
        functools.partial(image_classifier, features=resnet18),
        (32, 32, 10),
        (31, 35, 11),
        gpu_sizes=(256, 32, 10),
        tiny_sizes=(4, 16, 10),
        norm_tolerance=0.02,
    ),
    "mobilenet": trained(
        functools.partial(image_classifier, features=mobilenet_v2),
        (16, 128, 1000),
        (15, 131, 997),
        gpu_sizes=(128, 128, 1000),
        tiny_sizes=(4, 64, 1000),
        norm_tolerance=0.02,
    ),
    "encoder": trained(
        transformer,
        (16, 128, 256, 4, 30_522),
        (15, 131, 255, 5, 30_517),
        gpu_sizes=(32, 128, 768, 12, 30_522),
        tiny_sizes=(8, 32, 32, 2, 50),
        norm_tolerance=0.002,
    ),
    "decoder": trained(
        functools.partial(transformer, is_causal=True),
        (2, 1024, 256, 4, 8000),
        (2, 1021, 255, 5, 7993),
        gpu_sizes=(4, 1024, 768, 12, 32_000),
        tiny_sizes=(2, 72, 32, 2, 48),
    ),
    "lstm": trained(
        lstm,
        (32, 35, 256, 10_000),
        (31, 37, 251, 10_007),
        gpu_sizes=(128, 35, 1024, 10_000),
        tiny_sizes=(2, 5, 16, 48),
    ),
    "clicks": trained(
        clicks,
        (2048, 26, 100_000, 16, 400),
        (2039, 27, 99_991, 13, 397),
        gpu_sizes=(16_384, 26, 1_000_000, 16, 400),
        tiny_sizes=(8, 3, 50, 8, 16),
    ),
}


def in_bfloat16(peer, workloads):
    return {
        f"{name}_bf16": replace(each, precision="bfloat16", packages=("oarlock", peer), norm_tolerance=0.05)
        for name, each in workloads.items()
    }


BFLOAT16 = in_bfloat16("openvino", {name: INFERENCE[name] for name in ("resnet50", "distilbert", "vit")})
BFLOAT16_TRAINING = in_bfloat16("torch", TRAINING)
# These need no download, so they run on a machine with no network.
RANDOM_BFLOAT16 = in_bfloat16(
    "torch",
    {
        "resnet50_random": Workload(
            functools.partial(image_classifier, features=resnet50, trains=False),
            (1, 224, 1000),
            (1, 219, 997),
            gpu_sizes=(64, 224, 1000),
            tiny_sizes=(2, 32, 10),
        ),
        "distilbert_random": Workload(
            distilbert,
            (1, 128, 768, 12, 30_522, 6),
            (1, 131, 768, 12, 30_522, 6),
            gpu_sizes=(64, 128, 768, 12, 30_522, 6),
            tiny_sizes=(2, 8, 32, 2, 50, 2),
        ),
        "vit_random": Workload(
            vit,
            (1, 224, 768, 12, 1000, 12),
            (3, 224, 768, 12, 997, 12),
            gpu_sizes=(64, 224, 768, 12, 1000, 12),
            tiny_sizes=(2, 32, 32, 2, 10, 2),
        ),
    },
)
RANDOM_GENERATION = {
    "smollm2_random": Workload(
        llama,
        (1, 200, 576, 9, 3, 1536, 49_152, 30),
        (3, 197, 576, 9, 3, 1536, 49_152, 30),
        tiny_sizes=(1, 8, 64, 4, 2, 48, 50, 2),
        packages=("oarlock", "torch"),
        norm_tolerance=1e-4,
    )
}
RANDOM_GENERATION |= in_bfloat16("torch", RANDOM_GENERATION)
WORKLOADS = STEPS | MODELS | INFERENCE | CONTROL_FLOW | QUANTIZED | TRAINING | BFLOAT16 | BFLOAT16_TRAINING
WORKLOADS |= RANDOM_BFLOAT16 | RANDOM_GENERATION
