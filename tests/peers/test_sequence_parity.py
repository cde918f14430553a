"""Attention, transformers and recurrent networks under Paddle and under Oarlock, from the same weights."""

import zlib

import numpy as np
import pytest

import oarlock
from support.parity import paddle

RANDOM = np.random.default_rng(0)
SOURCE, TARGET = (RANDOM.normal(size=(2, length, 4)).astype(np.float32) for length in (3, 2))
STATES = RANDOM.normal(size=(2, 4, 2, 4)).astype(np.float32)
HEADS = RANDOM.normal(size=(3, 2, 3, 4, 2)).astype(np.float32)
VISIBLE = np.array([[True, True, False], [True, False, True]])[:, None, None]
LENGTHS = np.array([3, 2])


def flat(nest):
    return [leaf for each in nest for leaf in flat(each)] if isinstance(nest, list | tuple) else [nest]


def run(p, executor, make, call, steps=0):
    """The state's names; then the results of `call(layer, tensor)` and the gradients, or a loss curve."""
    static, feed, sources = p.static, {}, []

    def tensor(values):
        name = f"input{len(feed)}"
        feed[name] = np.ascontiguousarray(values)
        variable = static.data(name, list(values.shape), values.dtype.name)
        if values.dtype.kind == "f" and np.isfinite(values).all():
            variable.stop_gradient = False
            sources.append(variable)
        return variable

    main, startup = static.Program(), static.Program()
    with static.scope_guard(static.Scope()):
        with static.program_guard(main, startup), p.utils.unique_name.guard():
            layer = make(p.nn)
            results = flat(call(layer, tensor))
            loss = sum((p.sin(each).sum() for each in results[1:]), p.sin(results[0]).sum())
            trained = [each for each in layer.parameters() if not each.stop_gradient]
            if steps:
                p.optimizer.SGD(0.02, parameters=trained).minimize(loss)
            fetches = [loss] if steps else [*results, *static.gradients(loss, [*sources, *trained])]
        executor.run(startup)
        # Paddle lists an empty buffer of cuDNN's among the state.
        state = {path: each for path, each in layer.state_dict().items() if path != "_dropout_state"}
        for each in state.values():
            values = np.random.default_rng(zlib.crc32(each.name.encode())).uniform(-0.7, 0.7, each.shape)
            static.global_scope().find_var(each.name).get_tensor().set(np.float32(values), p.CPUPlace())
        names = [(path, each.name, list(each.shape)) for path, each in state.items()]
        return names, [value for _ in range(steps or 1) for value in executor.run(main, feed, fetches)]


def assert_same(executor, make, call, steps=0):
    names, theirs = run(paddle, paddle.static.Executor(paddle.CPUPlace()), make, call, steps)
    our_names, ours = run(oarlock, executor, make, call, steps)
    assert our_names == names
    for value, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"attn_mask": VISIBLE, "scale": 0.3}, {"dropout_p": 0.5, "training": False}],
    ids=["causal", "masked", "grouped"],
)
def test_scaled_dot_product_attention(executor, options):
    def make(nn):
        layer = nn.Identity()
        layer.attend = nn.functional.scaled_dot_product_attention
        return layer

    def call(layer, tensor):
        groups = 2 if "dropout_p" in options else 4
        given = {name: tensor(each) if name == "attn_mask" else each for name, each in options.items()}
        return layer.attend(tensor(HEADS[0]), *(tensor(each[:, :, :groups]) for each in HEADS[1:]), **given)

    assert_same(executor, make, call)


def decode_twice(decoder, tensor):
    memory, target = tensor(SOURCE), tensor(TARGET)
    first, cache = decoder(target, memory, cache=decoder.gen_cache(memory))
    return decoder(first, memory, memory_mask=tensor(VISIBLE.astype(np.int64)), cache=cache)


ATTENTION = {
    "attention": (
        lambda nn: nn.MultiHeadAttention(4, 2, kdim=3, vdim=2, need_weights=True, bias_attr=False),
        lambda layer, tensor: layer(*map(tensor, (TARGET, SOURCE[..., :3], SOURCE[..., 2:], VISIBLE))),
    ),
    "encoder": (
        lambda nn: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 4, 0, "gelu", normalize_before=True, layer_norm_eps=5e-4), 2
        ),
        lambda layer, tensor: layer(tensor(SOURCE), tensor(SOURCE[0, :, :3])),
    ),
    "decoder with caches": (
        lambda nn: nn.TransformerDecoder(
            nn.TransformerDecoderLayer(4, 2, 4, 0, bias_attr=[False, True, False]), 1
        ),
        decode_twice,
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_layers(executor, name):
    assert_same(executor, *ATTENTION[name])


def test_the_loss_curve_of_a_transformer(executor):
    def call(model, tensor):
        return model(tensor(SOURCE), tensor(TARGET), tgt_mask=model.generate_square_subsequent_mask(2))

    assert_same(executor, lambda nn: nn.Transformer(4, 2, 1, 1, 4, 0), call, steps=5)


RECURRENT = {
    "simple cell": (
        lambda nn: nn.SimpleRNNCell(4, 4, "relu"),
        lambda cell, tensor: cell(tensor(SOURCE[:, 0])),
    ),
    "LSTM cell": (
        lambda nn: nn.LSTMCell(4, 4, proj_size=3),
        lambda cell, tensor: cell(tensor(SOURCE[:, 0]), (tensor(STATES[0, 0, :, :3]), tensor(STATES[1, 0]))),
    ),
    "GRU cell": (
        lambda nn: nn.GRUCell(4, 4, bias_ih_attr=False),
        lambda cell, tensor: cell(tensor(SOURCE[:, 0]), tensor(STATES[0, 0])),
    ),
    "SimpleRNN": (lambda nn: nn.SimpleRNN(4, 4, 2, time_major=True), lambda net, tensor: net(tensor(SOURCE))),
    "GRU": (
        lambda nn: nn.GRU(4, 4, direction="bidirect"),
        lambda net, tensor: net(tensor(SOURCE), tensor(STATES[0, :2])),
    ),
    "LSTM": (
        lambda nn: nn.LSTM(4, 4, 2, "bidirectional"),
        lambda net, tensor: net(tensor(SOURCE), tuple(map(tensor, STATES))),
    ),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(executor, name):
    assert_same(executor, *RECURRENT[name])


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_padded_sequences(executor, name):
    """Only the first loss, since Paddle's gradients are wrong with a sequence_length."""
    assert_same(
        executor, RECURRENT[name][0], lambda net, tensor: net(tensor(SOURCE), None, tensor(LENGTHS)), 1
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.RNN(nn.LSTMCell(4, 4), is_reverse=True),
        lambda nn: nn.BiRNN(nn.GRUCell(4, 4), nn.SimpleRNNCell(4, 4)),
    ],
    ids=["RNN", "BiRNN"],
)
def test_cells_in_a_loop(executor, make):
    """Against Paddle's dynamic mode, which unrolls the loop."""
    layer, x = make(oarlock.nn), oarlock.to_tensor(SOURCE, stop_gradient=False)
    results = flat(layer(x, None, LENGTHS))
    gradients = oarlock.static.gradients(sum(each.sin().sum() for each in results), [x, *layer.parameters()])
    with paddle.base.dygraph.guard():
        theirs, source = make(paddle.nn), paddle.to_tensor(SOURCE, stop_gradient=False)
        expected = flat(theirs(source, None, paddle.to_tensor(LENGTHS)))
        expected += paddle.grad(sum(each.sin().sum() for each in expected), [source, *theirs.parameters()])
        weights = {path: each.numpy() for path, each in theirs.state_dict().items()}
        expected = [each.numpy() for each in expected]
    assert layer.set_state_dict(weights) == ([], [])
    for value, wanted in zip(executor.run(fetch_list=[*results, *gradients]), expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-4, atol=2e-5, strict=True)
