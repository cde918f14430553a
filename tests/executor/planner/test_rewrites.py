"""The planner's rewrites: that they fire, that near misses do not, and that the values stay right."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.nn import functional
from support.op_table import erf
from support.op_table.windows import conv2d
from support.uncompiled import uncompiled_copy

RANDOM = np.random.default_rng(0)
IMAGES, FILTER = RANDOM.normal(size=(2, 4, 3, 5)), RANDOM.normal(size=(4, 4, 2, 2))
GAIN, SHIFT, MEAN, BIAS = RANDOM.normal(size=(4, 4))
VARIANCE = RANDOM.uniform(0.5, 2, 4)
ROWS = RANDOM.normal(size=(2, 3, 4))
QUERY, KEY, VALUE = RANDOM.normal(size=(3, 2, 3, 4))
MASK = np.array([[[0, -np.inf, 0.5]], [[0, 1, -1e4]]])
LINE = np.array([-np.inf, -1e4, -9, -3, -1.5, -1e-3, 0, 0.7, 3, 4, 1e4, np.inf, np.nan])


def numpy_softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


# With one of these as `p`, the same function builds a program or computes what it must give.
OURS = SimpleNamespace(
    **{
        name: getattr(oarlock, name)
        for name in ["erf", "tanh", "sqrt", "rsqrt", "square", "clip", "maximum", "minimum", "where"]
    },
    isnan=oarlock.isnan,
    expand=oarlock.expand,
    softmax=functional.softmax,
    hardsigmoid=functional.hardsigmoid,
    mean=lambda x, axis=-1, keep=True: x.mean(axis, keepdim=keep),
    swapped=lambda x: oarlock.swapaxes(x, -1, -2),
    tensor=lambda values: oarlock.assign(np.asarray(values)),
    conv2d=functional.conv2d,
)
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ["tanh", "sqrt", "square", "clip", "maximum", "minimum", "where"]},
    erf=erf,
    isnan=np.isnan,
    expand=np.broadcast_to,
    rsqrt=lambda x: 1 / np.sqrt(x),
    softmax=numpy_softmax,
    hardsigmoid=lambda x, slope=1 / 6: np.clip(x * slope + 0.5, 0, 1),
    mean=lambda x, axis=-1, keep=True: x.mean(axis, keepdims=keep),
    swapped=lambda x: x.mT,
    tensor=np.asarray,
    conv2d=conv2d,
)


def plan(fetches, place="cpu", **options):
    return static.plan(static.default_main_program(), place, fetches, **options)


def fired(fetches):
    return dict(plan(fetches).flow.rewrites)


def parameter(values, name=None):
    initializer = nn.initializer.Assign(values)
    return static.create_parameter(values.shape, values.dtype, name, default_initializer=initializer)


def run(place, fetches, **feed):
    executor = static.Executor(place)
    executor.run(static.default_startup_program())
    return executor.run(feed=feed, fetch_list=fetches)


def check(place, function, arrays, rewrites, dtype="float64"):
    """The first size of every input is left open."""
    feed = {f"x{number}": array.astype(dtype) for number, array in enumerate(arrays)}
    inputs = [static.data(name, [None, *array.shape[1:]], dtype) for name, array in feed.items()]
    results = function(OURS, *inputs)
    with np.errstate(all="ignore"):
        expected = function(NUMPY, *(array.astype("float64") for array in feed.values()))
    results, expected = (each if isinstance(each, list) else [each] for each in (results, expected))
    assert fired(results) == rewrites
    assert not plan(results, mode="reference").flow.rewrites
    tolerance = {"float64": 1e-12, "float32": 2e-6, "float16": 5e-3, "bfloat16": 4e-2}[dtype]
    for variable, value, wanted in zip(results, run(place, results, **feed), expected, strict=True):
        assert (value.shape, value.dtype) == (wanted.shape, variable.dtype)
        np.testing.assert_allclose(value.astype("float64"), wanted, rtol=tolerance, atol=tolerance)


def each(cases):
    return pytest.mark.parametrize("function", cases.values(), ids=cases)


ROOT, SLOPE = math.sqrt(2), math.sqrt(2 / math.pi)


@each(
    {
        "PyTorch": lambda p, x: x * (p.erf(x / ROOT) + 1) * 0.5,
        "Hugging Face": lambda p, x: x * 0.5 * (1 + p.erf(x / ROOT)),
        "TensorFlow": lambda p, x: x * (0.5 * (1 + p.erf(x * (1 / ROOT)))),
        "distributed": lambda p, x: (0.5 + 0.5 * p.erf(x / ROOT)) * x,
        "halved last": lambda p, x: (1 + p.erf(x / ROOT)) * x / 2,
        "tanh": lambda p, x: 0.5 * x * (1 + p.tanh(SLOPE * (x + 0.044715 * x**3))),
        "tanh of products": lambda p, x: x * (0.5 * (p.tanh((x + x * x * x * 0.044715) * SLOPE) + 1)),
        "tanh, factored": lambda p, x: 0.5 * x * (1 + p.tanh(x * SLOPE * (1 + 0.044715 * x * x))),
    }
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_gelu(place, function, dtype):
    check(place, function, [LINE], {"gelu": 1}, dtype)


@each(
    {
        "clip": lambda p, x: x * p.clip(x + 3, 0, 6) / 6,
        "maximum and minimum": lambda p, x: p.minimum(p.maximum(3 + x, 0), 6) * (1 / 6) * x,
        "the other way round": lambda p, x: x / 6 * p.maximum(p.minimum(x + 3, 6), 0),
    }
)
def test_hard_swish(place, function):
    check(place, function, [LINE], {"clip": 1, "hard_swish": 1}, "float32")


def test_hard_swish_of_a_hard_sigmoid_with_paddles_rounded_slope(place):
    check(place, lambda p, x: x * p.hardsigmoid(x), [LINE], {"hard_swish": 1}, "float32")


@each(
    {
        "float32's root of 2": lambda p, x: x * (p.erf(x / float(np.float32(ROOT))) + 1) * 0.5,
        "nearly a half": lambda p, x: x * (p.erf(x / ROOT) + 1) * (0.5 + 1e-8),
        "nearly 1": lambda p, x: x * (p.erf(x / ROOT) + (1 + 2**-52)) * 0.5,
        "another gate": lambda p, x: (x + 1) * (p.erf(x / ROOT) + 1) * 0.5,
        "a number that adds an axis": lambda p, x: x * (p.erf(x / ROOT) + p.tensor([[1.0]])) * 0.5,
        "the gate is fetched": lambda p, x: [gate := p.erf(x / ROOT) + 1, x * gate * 0.5],
        "the argument is read": lambda p, x: x * (p.erf(scaled := x / ROOT) + 1) * 0.5 + scaled,
        "terms that cancel": lambda p, x: x * (p.erf(x * (2 / ROOT) - x / ROOT) + 1) * 0.5,
        "another slope": lambda p, x: x * p.hardsigmoid(x, 0.2),
        "bounds that cross": lambda p, x: p.minimum(p.maximum(x, 2), 1),
        "a NaN bound": lambda p, x: p.minimum(p.maximum(x, math.nan), 1),
    }
)
def test_near_misses_of_activations(place, function):
    check(place, function, [LINE], {})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_constant_that_is_off_by_more_than_16_bits_round_is_no_gelu(place, dtype):
    check(place, lambda p, x: x * (p.erf(x / 1.44) + 1) * 0.5, [LINE], {}, dtype)


def normalized(p, x, axis=-1, variance_axis=-1):
    centred = x - p.mean(x, axis)
    return centred / p.sqrt(p.mean(centred**2, variance_axis) + 1e-3)


def tensorflow_layer_norm(p, x):
    mean = p.mean(x)
    factor = p.rsqrt(p.mean(p.square(x - mean)) + 1e-3) * GAIN
    return x * factor + (SHIFT - mean * factor)


@each(
    {
        "bare": normalized,
        "scale and bias": lambda p, x: normalized(p, x) * GAIN + SHIFT,
        "leading ones": lambda p, x: SHIFT[None, None] + GAIN[None] * normalized(p, x),
        "two axes": lambda p, x: normalized(p, x, (1, 2), (1, 2)) * ROWS[0] + SHIFT,
        "a scale for each row stays": lambda p, x: normalized(p, x) * ROWS[0, :, :1],
        "rsqrt": lambda p, x: p.rsqrt(1e-3 + p.mean((c := x - p.mean(x)) * c)) * (x - p.mean(x)) + SHIFT,
        "reciprocal": lambda p, x: (c := x - p.mean(x)) * (1 / p.sqrt(p.mean(c ** p.tensor(2.0)))),
        "TensorFlow": tensorflow_layer_norm,
    }
)
def test_layer_norm(place, function):
    check(place, function, [ROWS], {"layer_norm": 1})


@each(
    {
        "a middle axis": lambda p, x: normalized(p, x, 1, 1),
        "two different axes": lambda p, x: normalized(p, x, (1, 2), 2),
        "the mean is fetched": lambda p, x: [normalized(p, x), p.mean(x)],
        "another tensor's mean": lambda p, x: (c := x - p.mean(x * 2)) / p.sqrt(p.mean(c**2)),
        "upside down": lambda p, x: p.sqrt(p.mean((c := x - p.mean(x)) ** 2)) / c,
        "a negative epsilon": lambda p, x: (c := x - p.mean(x)) / p.sqrt(p.mean(c**2) - 1e-3),
    }
)
def test_near_misses_of_layer_norm(place, function):
    check(place, function, [ROWS], {})


@each(
    {
        "bare": lambda p, q, k, v, mask: p.softmax(q @ p.swapped(k)) @ v,
        "scaled after": lambda p, q, k, v, mask: p.softmax(q @ p.swapped(k) / 2 + mask) @ v,
        "scaled before": lambda p, q, k, v, mask: p.softmax(mask + (q * 2) @ (p.swapped(k) * 0.25)) @ v,
        "a mask that adds an axis": lambda p, q, k, v, mask: p.softmax(q @ p.swapped(k) + mask[:, None]) @ v,
        "all keys hidden": lambda p, q, k, v, mask: p.softmax(q @ p.swapped(k) + mask[..., 1:2]) @ v,
        "hidden by where": lambda p, q, k, v, m: p.softmax(p.where(m >= 0, q @ p.swapped(k), -np.inf)) @ v,
        "filled by where": lambda p, q, k, v, m: p.softmax(p.where(m < 0, 0.3, q @ p.swapped(k) / 2 + m)) @ v,
        "guarded against NaN": lambda p, q, k, v, mask: (
            p.where(p.isnan(w := p.softmax(q @ p.swapped(k) + mask[..., 1:2])), 0, w) @ v
        ),
        "rows zeroed": lambda p, q, k, v, mask: (
            p.where(q[..., :1] > 0, 0, p.softmax(q @ p.swapped(k) + mask)) @ p.where(v > 1, np.inf, v)
        ),
    }
)
def test_attention(place, function):
    check(place, function, [QUERY, KEY, VALUE, MASK], {"attention": 1})


def test_attention_broadcasts_sizes_that_were_left_open(place):
    arrays = [QUERY[:1], KEY[:1], VALUE[:1], MASK]
    check(place, lambda p, q, k, v, mask: p.softmax(q @ p.swapped(k) + mask) @ v, arrays, {"attention": 1})


@each(
    {
        "over the queries": lambda p, q, k, v: p.softmax(q @ p.swapped(k), 1) @ v,
        "weights on the right": lambda p, q, k, v: p.swapped(v) @ p.softmax(q @ p.swapped(k)),
        "the weights are fetched": lambda p, q, k, v: [w := p.softmax(q @ p.swapped(k)), w @ v],
        "the scores are read": lambda p, q, k, v: p.softmax(s := q @ p.swapped(k)) @ v + p.mean(s),
        "filled from a tensor": lambda p, q, k, v: (
            p.softmax(p.where(q[..., 1:] > 0, q @ p.swapped(k), k[..., 1:])) @ v
        ),
        "hidden by its scores": lambda p, q, k, v: (
            p.softmax(p.where((s := q @ p.swapped(k)) > 0, s, -9.0)) @ v
        ),
        "weights zeroed one by one": lambda p, q, k, v: (
            p.where(q[..., 1:] > 0, 0, p.softmax(q @ p.swapped(k))) @ v
        ),
        "NaN replaced by one": lambda p, q, k, v: (
            p.where(p.isnan(w := p.softmax(q @ p.swapped(k))), 1, w) @ v
        ),
        "a vector of values": lambda p, q, k, v: p.softmax(q @ p.swapped(k)) @ v[0, :, 0],
    }
)
def test_near_misses_of_attention(place, function):
    check(place, function, [QUERY, KEY, VALUE], {})


@pytest.mark.parametrize("mask_shape", [(1, 5), (2, 1, 3, 5), (1, 6, 1, 5)])
@pytest.mark.parametrize(("axis", "key_heads"), [(2, (2, 1)), (1, (6,))], ids=["neighbours", "tiled"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_repeated_key_heads_are_read_once(place, mask_shape, axis, key_heads, dtype):
    """As PyTorch exports them. Heads that take turns are no groups, in this order of axes."""

    def attend(p, query, key, value, mask):
        shape = [2, 2, 2, 5, 4]
        shape[axis] = 3
        key, value = (x[:, :, None] if axis == 2 else x[:, None] for x in (key, value))
        key, value = (p.expand(x, shape).reshape([2, 6, 5, 4]) for x in (key, value))
        weights = p.softmax((query * 0.5) @ (p.swapped(key) * 0.5) + mask)
        return p.where(p.isnan(weights), 0, weights) @ value

    arrays = [RANDOM.normal(size=shape) for shape in ((2, 6, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), mask_shape)]
    arrays[3][0, 0] = -np.inf
    check(place, attend, arrays, {"attention": 1}, dtype)
    nodes = plan([static.default_main_program().global_block().ops[-1].outputs[0]]).flow.nodes
    (key,) = (node.inputs["Key"][0] for node in nodes if node.type == "attention")
    assert key.meta.shape[1:-2] == key_heads


def test_the_attention_layer_becomes_one_op_and_still_checks_its_mask(place):
    x, mask = static.data("x", [None, None, 4]), static.data("mask", [None, 1, 1, None])
    result = nn.MultiHeadAttention(4, 2, dropout=0.5).eval()(x, attn_mask=mask)
    assert fired([result]) == {"attention": 1}
    feed = {"x": QUERY.astype("float32"), "mask": MASK[:, None].astype("float32")}
    (value,) = run(place, [result], **feed)
    (expected,) = static.Executor(place, mode="reference").run(feed=feed, fetch_list=[result])
    np.testing.assert_allclose(value, expected, atol=1e-5)
    with pytest.raises(ValueError, match="the attention mask must broadcast"):
        run(place, [result], x=feed["x"][:1], mask=feed["mask"])


@pytest.mark.parametrize("is_padded", [False, True])
def test_causal_attention_becomes_one_op(is_padded):
    inputs = [static.data(name, [None, None, 2, 4]) for name in "qkv"]
    mask = static.data("mask", [None, 1, 1, None], "bool") if is_padded else None
    assert fired([functional.scaled_dot_product_attention(*inputs, mask, is_causal=True)]) == {"attention": 1}


def channels(vector):
    return vector[:, None, None]


def batch_norm(x, **options):
    return functional.batch_norm(x, *map(parameter, (MEAN, VARIANCE, GAIN, SHIFT)), **options)


def numpy_batch_norm(x):
    return (x - channels(MEAN)) / channels(np.sqrt(VARIANCE + 1e-5)) * channels(GAIN) + channels(SHIFT)


@pytest.mark.parametrize("bias", [None, BIAS], ids=["no bias", "bias"])
def test_batch_norm_after_a_convolution_follows_its_weights(place, bias):
    x = static.data("x", [None, 4, None, None], "float64")
    result = batch_norm(functional.conv2d(x, parameter(FILTER, "filter"), bias)) * 3 - 1
    executor = static.Executor(place)
    executor.run(static.default_startup_program())
    for weight in (FILTER, FILTER[::-1] * 2):
        static.global_scope().find_var("filter").get_tensor().set(weight, place)
        (value,) = executor.run(feed={"x": IMAGES}, fetch_list=[result])
        np.testing.assert_allclose(value, numpy_batch_norm(conv2d(IMAGES, weight, bias)) * 3 - 1, rtol=1e-11)


def test_batch_norm_after_a_change_of_format(place):
    x = static.data("x", [None, 5, 4], "float64")
    result = batch_norm(functional.conv1d(x, FILTER[:, :, 0], BIAS, data_format="NLC"), data_format="NLC")
    expected = numpy_batch_norm(conv2d(IMAGES[:, :, :1], FILTER[:, :, :1], BIAS))
    (value,) = run(place, [result], x=IMAGES[:, :, 0].mT)
    np.testing.assert_allclose(value, expected[:, :, 0].mT, rtol=1e-11)


@pytest.mark.parametrize("groups", [1, 2])
def test_batch_norm_after_a_transposed_convolution(place, groups):
    x, weight = static.data("x", [None, 4, 3, 5], "float64"), FILTER[:, : 4 // groups]
    result = batch_norm(functional.conv2d_transpose(x, parameter(weight), BIAS, stride=2, groups=groups))
    grouped = IMAGES.reshape(2, groups, -1, 3, 5), weight.reshape(groups, -1, *weight.shape[1:])
    spread = np.einsum("ngihw,gioyx->ngohywx", *grouped).reshape(2, 4, 6, 10)
    (value,) = run(place, [result], x=IMAGES)
    np.testing.assert_allclose(value, numpy_batch_norm(spread + channels(BIAS)), rtol=1e-11)


@each(
    {
        "scalars": lambda p, x: p.conv2d(x, FILTER, BIAS) * p.tensor([0.5]) + p.tensor([2.0]),
        "vectors": lambda p, x: (p.conv2d(x, FILTER) - channels(MEAN)[None]) / channels(GAIN) * 2,
        "two biases": lambda p, x: 1 + p.conv2d(x, FILTER, BIAS),
        "up to a second reader": lambda p, x: (y := p.conv2d(x, FILTER) * 2) * 3 + y,
    }
)
def test_arithmetic_after_a_convolution(place, function):
    check(place, function, [IMAGES], {})


@each(
    {
        "a scalar": lambda p, x: (x @ FILTER[:, :, 0, 0] + BIAS) * 0.125,
        "columns": lambda p, x: x @ FILTER[:, :3, 0, 0] * GAIN[:3] - 1,
        "on the left": lambda p, x: p.tensor(FILTER[:, :3, 0, 0]) @ x / GAIN[:, None],
    }
)
def test_arithmetic_after_a_matmul(place, function):
    check(place, function, [ROWS], {})


@pytest.mark.parametrize("divisor", [41, 47, 55, 49])
def test_an_exact_quotient_after_a_matmul_stays_exact(executor, divisor):
    x = static.data("x", [None, 1])
    products = [x @ parameter(np.float32([[1]])), x @ np.float32([[1]]), (np.float32([[1]]) @ x.T).T]
    multiples = np.arange(100, dtype="float32")[:, None]
    executor.run(static.default_startup_program())
    for value in executor.run(
        feed={"x": multiples * divisor}, fetch_list=[(y / divisor).floor() for y in products]
    ):
        np.testing.assert_array_equal(value, multiples)


@each(
    {
        "a convolution": lambda x: functional.conv2d(x, parameter(np.ones((1, 1, 5, 5), "float32"))) / 25,
        "a depthwise one": lambda x: (
            functional.conv2d(x.tile([1, 8, 1, 1]), np.ones((8, 1, 5, 5), "f"), groups=8) / 25
        ),
        "a shift first": lambda x: (functional.conv2d(x, np.ones((1, 1, 5, 5), "float32")) + 50) / 25 - 2,
        "pooling": lambda x: functional.avg_pool2d(x, 5),
        "adaptive pooling": lambda x: functional.adaptive_avg_pool2d(x, 1),
        "a mean": lambda x: x.mean([2, 3], keepdim=True),
    }
)
def test_the_mean_of_one_grey_level_is_that_level(place, function):
    levels = np.arange(256, dtype="uint8")
    blurred = function(static.data("x", [None, 1, 5, 5])).astype("uint8")
    (value,) = run(place, [blurred], x=np.float32(levels).repeat(25).reshape(256, 1, 5, 5))
    np.testing.assert_array_equal(value[:, -1, 0, 0], levels)


def test_a_layer_norm_keeps_the_exact_quotients_of_its_small_ops(place):
    centred = (x := static.data("x", [None, 2])) - x.mean(-1, keepdim=True)
    signs = (centred / (centred**2).mean(-1, keepdim=True).sqrt()).astype("int32")
    assert fired([signs]) == {"layer_norm": 1}
    (value,) = run(place, [signs], x=np.arange(1, 200, dtype="float32")[:, None] * np.float32([-1, 1]))
    np.testing.assert_array_equal(value, [[-1, 1]] * 199)


@pytest.mark.parametrize("size", [1, 600], ids=["in one kernel", "in several"])
def test_attention_keeps_the_ties_of_exact_quotients(place, size):
    query, key, value, mask = (
        static.data(name, [None, None, size if name in "qk" else None]) for name in "qkvm"
    )
    result = functional.softmax(query @ OURS.swapped(key) / 41 + mask) @ value.reshape([0, 0, 1])
    assert fired([result]) == {"attention": 1}
    levels, first = np.arange(256, dtype="float32")[:, None, None], np.eye(1, size, dtype="float32")
    feed = {"q": levels * first, "k": np.float32([[[41], [0]]]) * first, "v": np.float32([[[0], [2]]])}
    np.testing.assert_array_equal(run(place, [result], **feed, m=levels * np.float32([0, 1]))[0], 1)


def test_a_factor_in_the_scope_that_is_not_finite_gives_an_infinity(place):
    x = static.data("x", [None, 2])
    y = x @ parameter(np.float32([[1, 1], [0, 0]]), "w") * parameter(np.float32([np.inf, 1]), "factor")
    np.testing.assert_array_equal(run(place, [y], x=np.float32([[1, 1]]))[0], [[np.inf, 1]])


@pytest.mark.parametrize("size", [4, 600], ids=["in one kernel", "in several"])
def test_attention_overflows_only_where_its_small_ops_do(place, size):
    query, key, value = (static.data(name, [None, None, size]) for name in "qkv")
    result = functional.softmax((query / 1024) @ OURS.swapped(key)) @ value
    assert fired([result]) == {"attention": 1}
    large, largest = (np.full((1, 700, size), each, "float32") for each in (1e19, 3e38))
    np.testing.assert_allclose(run(place, [result], q=large, k=large, v=largest)[0], largest, rtol=1e-5)


def test_a_device_guard_divides_a_pattern():
    x = static.data("x", [None, 4, 3, 5], "float64")
    hidden = functional.conv2d(x, FILTER)
    with static.device_guard("cpu"):
        scaled, gate = hidden * 2, oarlock.erf(x / ROOT)
    assert fired([scaled, x * (gate + 1) * 0.5]) == {}


def test_names_lines_and_scopes_are_kept_and_the_plan_counts_the_rules():
    x = static.data("x", [None, 4, 3, 5], "float64")
    with static.name_scope("stem"):
        hidden = functional.conv2d(x, FILTER)
    with static.name_scope("norm"):
        scaled = batch_norm(hidden)
    with static.name_scope("head"):
        result = normalized(OURS, normalized(OURS, scaled))
    planned = plan([result])
    assert "  rules  2 layer_norm\n" in str(planned)
    assert planned.flow.fetches[0].name == result.name
    nodes = {node.type: node for node in planned.flow.nodes}
    assert (nodes["conv2d"].name_scope, nodes["conv2d"].source) == ("stem", hidden.op.source)
    assert (nodes["batch_norm"].name_scope, nodes["batch_norm"].source) == ("norm", scaled.op.source)
    assert (nodes["layer_norm"].name_scope, nodes["layer_norm"].source) == ("head", result.op.source)


def test_a_branch_is_rewritten_too(place):
    x = static.data("x", [None, 3, 4], "float64")
    result = static.nn.cond(x.sum() < 100, lambda: normalized(OURS, x), lambda: x)
    assert "  rules  layer_norm\n" in str(plan([result]))
    np.testing.assert_allclose(run(place, [result], x=ROWS)[0], normalized(NUMPY, ROWS), rtol=1e-11)


def test_uncompiled_ops_on_literals_cut_no_segment(place):
    x, table = static.data("x", [None, 4], "float64"), oarlock.assign(GAIN)
    kept = oarlock.nonzero(table > GAIN.min())[:, 0]
    steps = oarlock.cumsum(oarlock.sort(table * 2)[kept])
    result = oarlock.gather(oarlock.exp(x), kept, 1) + steps
    planned = plan([result])
    assert (len(planned.steps), planned.uncompiled) == (1, [])
    assert "precomputed nonzero" in str(planned)
    columns, x = np.delete(np.arange(4), GAIN.argmin()), ROWS[0]
    for _ in range(2):
        value, totals = run(place, [result, steps], x=x)
        np.testing.assert_allclose(value, np.exp(x)[:, columns] + np.sort(GAIN * 2)[columns].cumsum())
        totals[...] = 0


def test_state_draws_and_large_literals_are_left_to_the_run():
    inputs = [parameter(GAIN), oarlock.rand([4]), oarlock.ones([1 << 20])]
    assert [node.type for node in plan([*map(uncompiled_copy, inputs)]).uncompiled] == ["uncompiled_copy"] * 3


def test_a_failure_on_literals_waits_for_a_run_that_reaches_it(place):
    flag = static.data("flag", [], "bool")
    result = static.nn.cond(
        flag, lambda: oarlock.assign(GAIN)[oarlock.arange(3, 5)].cumsum(), lambda: oarlock.assign(GAIN[:2])
    )
    np.testing.assert_array_equal(run(place, [result], flag=np.array(False))[0], GAIN[:2])
    with pytest.raises(IndexError, match="index 4 is out of range"):
        run(place, [result], flag=np.array(True))
