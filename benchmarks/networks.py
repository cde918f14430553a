"""The workloads' networks and inputs. Each is written once, and every engine runs it on the same numbers.

A network's function receives the engine's `ops` (such as `tanh`, `attention` and `cross_entropy`), the
engine's callable form of each layer, and the feeds.
"""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from cases import (
    ALIGNMENT,
    LSTM,
    BatchNorm,
    Case,
    Convolution,
    Embedding,
    EmbeddingSum,
    Filter,
    LayerNorm,
    Linear,
    Projection,
    RMSNorm,
)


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
