"""Attention and transformers with sizes that are fed, against NumPy in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock
from oarlock import nn, static
from oarlock.nn.functional import scaled_dot_product_attention

RANDOM = np.random.default_rng(0)


def test_attention_with_a_mask_and_causality(executor):
    query, key, value = (static.data(name, [None, None, 2, 3], "float64") for name in "qkv")
    mask = static.data("mask", [None, 1, 1, None], "bool")
    result = scaled_dot_product_attention(query, key, value, mask, is_causal=True)
    for batch, queries, keys in [(2, 4, 5), (3, 5, 3), (0, 2, 2)]:
        q, k, v = (RANDOM.normal(size=(batch, length, 2, 3)) for length in (queries, keys, keys))
        visible = np.arange(keys) != np.arange(1, batch + 1).reshape(-1, 1, 1, 1)
        weights = np.exp(np.einsum("bqhs,bkhs->bhqk", q, k) / 3**0.5) * visible * np.tri(queries, keys)
        expected = np.einsum("bhqk,bkhs->bqhs", weights / weights.sum(-1, keepdims=True), v)
        (found,) = executor.run(feed={"q": q, "k": k, "v": v, "mask": visible}, fetch_list=[result])
        assert_allclose(found, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_query_that_may_see_nothing_stays_finite(executor, dtype):
    oarlock.set_default_dtype(dtype)
    try:
        layer = nn.MultiHeadAttention(4, 2)
    finally:
        oarlock.set_default_dtype("float32")
    result = layer(RANDOM.normal(size=(1, 3, 4)).astype(dtype), attn_mask=np.tri(3, 3, -1, bool))
    executor.run(static.default_startup_program())
    (found,) = executor.run(fetch_list=[result])
    assert found.dtype == dtype
    assert np.isfinite(found).all()


def test_decoding_with_caches_in_a_loop_equals_decoding_at_once(executor):
    model = nn.Transformer(4, 2, 0, 1, 4).eval()
    source, target = (static.data(name, [None, None, 4]) for name in ("source", "target"))
    length = oarlock.shape(target)[1]
    whole = model(source, target, tgt_mask=model.generate_square_subsequent_mask(length))

    def step(position, done, caches):
        result, caches = model.decoder(target[:, position : position + 1], None, cache=caches)
        return position + 1, oarlock.concat([done, result], 1), caches

    start = [oarlock.zeros([], "int64"), target[:, :0], model.decoder.gen_cache(model.encoder(source))]
    _, stepped, _ = static.nn.while_loop(lambda position, *_: position < length, step, start)
    executor.run(static.default_startup_program())
    feed = {
        name: np.float32(RANDOM.normal(size=(2, size, 4))) for name, size in (("source", 5), ("target", 3))
    }
    assert_allclose(*executor.run(feed=feed, fetch_list=[stepped, whole]), atol=1e-5)


def test_a_stack_gives_each_layer_its_own_parameters_and_drops_only_in_training():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, bias_attr=False), 3)
    assert len(encoder.parameters()) == 3 * (6 + 4)
    x, program = static.data("x", [None, None, 4]), static.default_main_program()
    for switch, draws in ((encoder.eval, 0), (encoder.train, 3 * 4)):
        switch()(x)
        assert [op.type for op in program.global_block().ops].count("next_key") == draws


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: nn.MultiHeadAttention(4, 3), ValueError, "cannot be divided among 3 heads"),
        (lambda x: nn.MultiHeadAttention(6, 3)(x), ValueError, r"query must have shape \[batch, length, 6\]"),
        (lambda x: nn.MultiHeadAttention(4, 2)(x, attn_mask=x), ValueError, "mask must broadcast to"),
        (lambda x: nn.MultiHeadAttention(4, 2)(x, cache=(x, x)), TypeError, "gen_cache"),
        (lambda x: nn.TransformerEncoderLayer(4, 2, 4, activation="rleu"), ValueError, "use one of"),
        (lambda x: nn.TransformerDecoderLayer(4, 2, 4, bias_attr=[False] * 2), ValueError, "3 entries"),
        (lambda x: nn.TransformerEncoder(nn.Linear(4, 4), 2), TypeError, "_config"),
        (lambda x: scaled_dot_product_attention(x, x[:, :2], x[:, :2]), ValueError, "as many heads"),
    ],
)
def test_bad_arguments(build, error, message):
    x = static.data("x", [None, 5, 4])
    with pytest.raises(error, match=message):
        build(x)
