"""Training attention without storing its scores, however it is written. Reference mode is the judge."""

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.distributed import fleet
from oarlock.nn import functional
from support.attention_checks import normal

BATCH, HEADS, QUERIES, KEYS, SIZE = 2, 3, 67, 83, 8
SEEN = np.random.default_rng(0).random((BATCH, 1, QUERIES, KEYS)) < 0.7
BIAS = np.where(SEEN, 0, -1e4).astype("float32")


def heads_first(x):
    return x.transpose([0, 2, 1, 3])


def by_hand(query, key, value, scores=lambda x: x, weights=lambda x: x):
    query, key, value = map(heads_first, (query, key, value))
    return weights(functional.softmax(scores(oarlock.matmul(query, key, transpose_y=True)))) @ value


def with_turned_operands(query, key, value):
    weights = functional.softmax(heads_first(query) @ key.transpose([0, 2, 3, 1]) / 3)
    return oarlock.matmul(weights, value.transpose([0, 2, 3, 1]), transpose_y=True)


def as_in_fluid(query, key, value):
    layers = oarlock.fluid.layers
    query, key, value = map(heads_first, (query, key, value))
    scores = layers.matmul(query, key, transpose_y=True, alpha=SIZE**-0.5) + fed("bias")
    return layers.matmul(layers.dropout(layers.softmax(scores), 0.2), value)


def as_a_layer(query, key, value):
    layer = nn.MultiHeadAttention(HEADS * SIZE, HEADS, dropout=0.3)
    return layer(*(each.flatten(2) for each in (query, key, value)), fed("seen"))


def fed(name):
    return static.default_main_program().global_block().var(name)


def hide_later_keys(scores):
    rows, columns = oarlock.arange(QUERIES), oarlock.arange(KEYS)
    return oarlock.masked_fill(scores, columns[None] > rows[:, None], -2.0)


sdpa = functional.scaled_dot_product_attention
FORMS = {
    "plain": by_hand,
    "turned operands": with_turned_operands,
    "fluid": as_in_fluid,
    "layer": as_a_layer,
    "causal": lambda *x: sdpa(*x, is_causal=True),
    "causal with a mask and dropout": lambda *x: sdpa(*x, fed("bias"), 0.5, is_causal=True),
    "grouped heads": lambda q, k, v: sdpa(oarlock.concat([q, q * 2], 2), k, v, dropout_p=0.1),
    "one head of keys": lambda q, k, v: sdpa(q, k[:, :, :1], v[:, :, :1]),
    "one head of weights": lambda q, k, v: by_hand(q[:, :, :1], k[:, :, :1], v, weights=nn.Dropout(0.4)),
    "masked fill": lambda *x: by_hand(*x, lambda s: oarlock.masked_fill(s * 0.5, ~fed("seen"), -1.0)),
    "positions": lambda *x: by_hand(*x, hide_later_keys),
    "guard against NaN": lambda *x: by_hand(*x, weights=lambda w: oarlock.where(w.isnan(), 0.0, w)),
    "frozen keys": lambda q, k, v: by_hand(q, k.detach(), v),
    "frozen queries and values": lambda q, k, v: by_hand(q.detach(), k, v.detach()),
}


def declare(is_open=False, dtype="float32"):
    """The query, the key and the value, and the feed."""
    shapes = [(BATCH, length, HEADS, SIZE) for length in (QUERIES, KEYS, KEYS)]
    feed = {name: each.astype(dtype) for name, each in zip("qkv", normal(*shapes), strict=True)}
    feed |= {"bias": BIAS.astype(dtype), "seen": SEEN}
    for name, array in feed.items():
        opened = {0, 1} if name in "qkv" else {0, 2, 3}
        shape = [None if is_open and axis in opened else size for axis, size in enumerate(array.shape)]
        static.data(name, shape, array.dtype).stop_gradient = name not in "qkv"
    return [fed(name) for name in "qkv"], feed


def gradients_of(result, sources):
    found = static.gradients([oarlock.sin(result).sum()], sources)
    return [each for each in found if each is not None]


def agreeing_rules(feed, fetches, place="cpu", tolerance=2e-5):
    """Checks compiled mode against reference mode, and returns how often the two rules fired."""
    results = []
    for mode in ("compiled", "reference"):
        with static.scope_guard(static.Scope()):
            oarlock.seed(7)
            executor = static.Executor(place, mode=mode)
            executor.run(static.default_startup_program())
            results.append(executor.run(feed=feed, fetch_list=fetches))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(np.float64(actual), np.float64(expected), rtol=tolerance, atol=tolerance)
    return rules_fired(fetches, place)


def rules_fired(fetches, place="cpu"):
    fired = static.plan(static.default_main_program(), place, fetches).flow.rewrites
    return fired["attention"], fired["attention_grad"]


@pytest.mark.parametrize("place", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize(
    ("form", "is_open"),
    [*((each, True) for each in FORMS), *((each, False) for each in ("layer", "positions", "grouped heads"))],
)
def test_both_passes_are_fused(place, form, is_open):
    sources, feed = declare(is_open)
    result = FORMS[form](*sources)
    assert agreeing_rules(feed, [result, *gradients_of(result, sources)], place) == (1, 1)


def test_weights_whose_rows_are_zeroed_are_fused():
    sources, feed = declare()
    result = by_hand(*sources, weights=lambda x: oarlock.where(fed("seen")[..., :1], 0.0, x))
    assert agreeing_rules(feed, [result, *gradients_of(result, sources)]) == (1, 1)


@pytest.mark.parametrize("is_cast", [False, True])
def test_16_bit_attention_is_fused(is_cast):
    sources, feed = declare(dtype="float16")
    casts = (lambda x: x.astype("float32"), lambda x: x.astype("float16")) if is_cast else ()
    result = by_hand(*sources, *casts)
    assert agreeing_rules(feed, [result, *gradients_of(result, sources)], tolerance=0.02) == (1, 1)


@pytest.mark.parametrize(("level", "dtype"), [("O1", "bfloat16"), ("O2", "float16")])
def test_mixed_precision_is_fused(level, dtype):
    sources, feed = declare()
    with oarlock.amp.auto_cast(level=level, dtype=dtype):
        result = FORMS["causal with a mask and dropout"](*sources)
    assert agreeing_rules(feed, [result, *gradients_of(result, sources)], tolerance=0.08) == (1, 1)


def test_recomputed_attention_drops_the_same_weights():
    sources, feed = declare()
    result = fleet.utils.recompute(as_a_layer, *sources)
    assert agreeing_rules(feed, [result, *gradients_of(result, sources)]) == (1, 1)


def test_attention_inside_a_branch():
    sources, feed = declare()
    result = static.nn.cond(fed("seen").any(), lambda: sdpa(*sources, None, 0.2, True), lambda: sources[0])
    agreeing_rules(feed, [result, *gradients_of(result, sources)])


def test_a_causal_mask_takes_no_memory():
    x = static.data("x", [1, None, 1, SIZE])
    x.stop_gradient = False
    fetches = gradients_of(sdpa(x, x, x, is_causal=True), [x])
    plan = static.plan(static.default_main_program(), "cpu", fetches, {"x": (1, 8192, 1, SIZE)})
    assert plan.peak_bytes < 20 * 8192 * SIZE * 4
    flow = static.plan(static.default_main_program(), "cpu", fetches).flow
    assert [node.attributes["is_causal"] for node in flow.nodes if "attention" in node.type] == [True] * 2


def test_each_place_draws_the_same_dropout(place):
    sources, feed = declare()
    result = FORMS["causal with a mask and dropout"](*sources)
    assert agreeing_rules(feed, [result], place) == (1, 0)
    agreeing_rules(feed, [result, *gradients_of(result, sources)], place)


def test_a_back_end_without_the_kernel_keeps_the_small_ops():
    sources, _ = declare(dtype="float64")
    result = by_hand(*sources)
    assert rules_fired([result, *gradients_of(result, sources)], "gpu") == (0, 0)


def test_short_scores_are_stored():
    sources, _ = declare()
    result = by_hand(*(each[:, :64] for each in sources))
    assert rules_fired([result, *gradients_of(result, sources)]) == (0, 0)


def test_any_variable_can_be_fetched():
    sources, feed = declare()
    result = by_hand(*sources, lambda x: x * 0.5, nn.Dropout(0.2))
    gradients, block = gradients_of(result, sources), static.default_main_program().global_block()
    inside = [each for each in block.vars.values() if tuple(each.shape[-2:]) == (QUERIES, KEYS)]
    assert len(inside) > 10
    assert agreeing_rules(feed, [result, *gradients, *inside]) == (0, 0)


def test_fetched_weights_are_not_kept_for_the_gradient():
    (sources, feed), weights = declare(), []
    result = by_hand(*sources, weights=lambda x: weights.append(x) or x)
    assert agreeing_rules(feed, [result, *weights, *gradients_of(result, sources)]) == (0, 1)


def test_weights_that_the_loss_reads_keep_the_small_ops():
    (sources, feed), weights = declare(), []
    result = by_hand(*sources, weights=lambda x: weights.append(x) or x)
    assert agreeing_rules(feed, gradients_of(result + weights[0].square().mean(), sources)) == (0, 0)


def test_a_mask_gets_its_gradient():
    sources, feed = declare()
    fed("bias").stop_gradient = False
    assert agreeing_rules(feed, gradients_of(sdpa(*sources, fed("bias")), [*sources, fed("bias")])) == (0, 0)


def test_a_gradient_of_second_order():
    sources, feed = declare()
    first = gradients_of(sdpa(*sources, is_causal=True), sources)
    agreeing_rules(feed, [*first, *gradients_of(first[0], sources)], tolerance=1e-4)


@pytest.mark.parametrize("is_causal", [False, True])
def test_two_layers_at_length_2048_are_trained_in_100_mib(is_causal):
    """One layer's scores alone would take 256 MiB."""
    x = static.data("x", [2, 2048, 256])
    for _ in range(2):
        heads = [nn.Linear(256, 256)(x).reshape([2, 2048, 8, 32]) for _ in range(3)]
        mixed = (
            sdpa(*heads, is_causal=True)
            if is_causal
            else heads_first(by_hand(*heads, weights=nn.Dropout(0.1)))
        )
        x = x + nn.Linear(256, 256)(mixed.flatten(2))
    oarlock.optimizer.Adam().minimize(loss := x.square().mean())
    plan = static.plan(static.default_main_program(), "cpu", [loss])
    assert plan.peak_bytes < 100 * 2**20
