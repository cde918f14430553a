"""A case as a static program, through the API that Oarlock and Paddle share."""

import functools
import operator
from types import SimpleNamespace

from cases import (
    LEARNING_RATE,
    LSTM,
    BatchNorm,
    Convolution,
    Embedding,
    EmbeddingSum,
    Filter,
    LayerNorm,
    Projection,
    RMSNorm,
)


def make_layer(nn, values):
    if isinstance(values, EmbeddingSum):
        return nn.Embedding(*values.weight.shape, sparse=True)
    if isinstance(values, Embedding):
        return nn.Embedding(*values.weight.shape)
    if isinstance(values, LSTM):
        return nn.LSTM(values.weight_ih_l0.shape[1], values.weight_hh_l0.shape[1])
    if isinstance(values, Convolution | Filter):
        outputs, inputs, *kernel_size = values.weight.shape
        return nn.Conv2D(
            inputs, outputs, kernel_size, bias_attr=False if isinstance(values, Filter) else None
        )
    if isinstance(values, BatchNorm):
        return nn.BatchNorm2D(len(values.weight))
    if isinstance(values, Projection):
        return nn.Linear(*values.weight.shape, bias_attr=False)
    if isinstance(values, RMSNorm):
        return nn.LayerNorm(len(values.weight), bias_attr=False)  # Only its weight is used.
    return (nn.LayerNorm if isinstance(values, LayerNorm) else nn.Linear)(*values.weight.shape)


def attention(framework, *operands):
    """Written out, as in Paddle's MultiHeadAttention. The operands are [batch, tokens, heads, size]."""
    query, key, value = (each.transpose([0, 2, 1, 3]) for each in operands)
    scores = framework.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
    return (framework.nn.functional.softmax(scores) @ value).transpose([0, 2, 1, 3])


def causal_attention(functional, *operands):
    return functional.scaled_dot_product_attention(*operands, is_causal=True)


def convolve(functional, weight, x, stride, padding, groups):
    return functional.conv2d(x, weight, None, stride, padding, 1, groups)


def rms_norm(functional, weight, x):
    return functional.rms_norm(x, weight.shape, weight)[0]


def generate(framework, decode, case, given):
    """One `while_loop`, which carries the KV cache."""
    (batch, tokens), (depth, heads, size) = case.feeds[0].shape, case.cache_sizes

    def body(position, likeliest, highest, keys, values):
        keys, values, is_seen = list(keys), list(values), framework.arange(tokens) <= position

        def attend(layer, query, key, value):
            keys[layer] = framework.static.setitem(keys[layer], (slice(None), position), key[:, 0])
            values[layer] = framework.static.setitem(values[layer], (slice(None), position), value[:, 0])
            return framework.nn.functional.scaled_dot_product_attention(
                query, keys[layer], values[layer], is_seen
            )

        ids = given[:, position]
        logits = decode(framework.where(ids < 0, likeliest, ids), position, attend)
        highest = framework.static.setitem(highest, (slice(None), position), logits.max(-1))
        return position + 1, logits.argmax(-1), highest, keys, values

    caches = [[framework.zeros([batch, tokens, heads, size]) for _ in range(depth)] for _ in range(2)]
    start = [
        framework.zeros([], "int64"),
        framework.zeros([batch], "int64"),
        framework.zeros([batch, tokens]),
    ]
    return framework.static.nn.while_loop(lambda position, *_: position < tokens, body, start + caches)[2]


def build_programs(framework, case, rate=LEARNING_RATE):
    """The main and startup programs, the variable to fetch, and each parameter's initial value by name."""
    static, functional = framework.static, framework.nn.functional
    ops = SimpleNamespace(
        abs=framework.abs,
        tanh=framework.tanh,
        sigmoid=functional.sigmoid,
        relu=functional.relu,
        max_pool=functional.max_pool2d,
        flatten=lambda x: framework.flatten(x, 1),
        cross_entropy=functional.cross_entropy,
        gelu=functional.gelu,
        attention=functools.partial(attention, framework),
        mean_square_error=functional.mse_loss,
        add=operator.add,
        concat=framework.concat,
        permute=framework.transpose,
        silu=functional.silu,
        relu6=functional.relu6,
        dropout=functional.dropout,
        causal_attention=functools.partial(causal_attention, functional),
        binary_cross_entropy=functional.binary_cross_entropy_with_logits,
    )
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        # A KV cache is made for one batch size.
        batch = len(case.feeds[0]) if case.kind == "generate" else None
        feeds = [
            static.data(name, [batch, *array.shape[1:]], array.dtype.name)
            for name, array in zip(feed_names(case), case.feeds, strict=True)
        ]
        layers, initial_values = [], {}
        for values in case.layers:
            layer = make_layer(framework.nn, values)
            initial_values |= {getattr(layer, name).name: value for name, value in values._asdict().items()}
            if case.kind == "forward":
                layer.eval()
            if isinstance(values, Filter | RMSNorm):
                function = convolve if isinstance(values, Filter) else rms_norm
                layer = functools.partial(function, functional, layer.weight)
            is_summed = isinstance(values, EmbeddingSum)
            layers.append((lambda ids, table=layer: table(ids).sum(1)) if is_summed else layer)
        if case.kind == "gradient":
            feeds[0].stop_gradient = False
        evaluate = functools.partial(case.function, ops, layers)
        result = generate(framework, evaluate, case, *feeds) if case.kind == "generate" else evaluate(*feeds)
        if case.kind == "gradient":
            (result,) = static.gradients([result], [feeds[0]])
        elif case.kind == "train":
            getattr(framework.optimizer, case.optimizer)(learning_rate=rate).minimize(result)
    return main, startup, result, initial_values


def feed_names(case):
    return [f"feed_{position}" for position in range(len(case.feeds))]


def prepare_step(framework, executor, place, case, return_numpy=True):
    rate = LEARNING_RATE
    if case.rate_decay:
        rate = framework.optimizer.lr.InverseTimeDecay(LEARNING_RATE, case.rate_decay)
    main, startup, result, initial_values = build_programs(framework, case, rate)
    if initial_values:
        executor.run(startup)
    for name, value in initial_values.items():
        framework.static.global_scope().find_var(name).get_tensor().set(value, place)
    step = make_step(executor, main, feed_names(case), result, return_numpy)
    if not case.rate_decay:
        return step

    def scheduled_step(*feeds):
        loss = step(*feeds)
        rate.step()
        return loss

    return scheduled_step


def make_step(executor, main, names, result, return_numpy):
    fetch_list = [result]

    def step(*feeds):
        # Passing `strict` would slow zip by enough to show in the shortest steps.
        feed = dict(zip(names, feeds))  # noqa: B905
        return executor.run(main, feed, fetch_list, return_numpy=return_numpy)[0]

    return step
