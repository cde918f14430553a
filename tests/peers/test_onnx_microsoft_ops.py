"""ONNX Runtime judges its own fused ops. Where its CPU has no kernel, it runs an equivalent graph."""

import re

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import oarlock
from oarlock.importing.problems import UnsupportedModelError


class Fed:
    """An input of the model. Its sizes on `open_axes` are left open. A bare array is an initializer."""

    def __init__(self, array, *open_axes):
        self.array = array
        self.shape = [None if axis in open_axes else size for axis, size in enumerate(array.shape)]


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32") / 2


def integers(high, *shape, dtype="int32"):
    return np.random.default_rng(shape).integers(0, high, shape).astype(dtype)


def tokens(width, length=5, seed=0):
    return Fed(floats(2, length, width, seed=seed), 0, 1)


def sizes(*numbers):
    return Fed(np.array(numbers, "int32"), 0)


def model_of(op, inputs, outputs=("y",), domain="com.microsoft", **attributes):
    """A model of one node, and its feed."""
    named = {f"x{number}": each for number, each in enumerate(inputs)}
    names = ["" if each is None else name for name, each in named.items()]
    fed = {name: each for name, each in named.items() if isinstance(each, Fed)}
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.array.dtype), each.shape)
            for name, each in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [numpy_helper.from_array(each, name) for name, each in named.items() if isinstance(each, np.ndarray)],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid(domain or "com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return model, {name: each.array for name, each in fed.items()}


def theirs(op, inputs, outputs=("y",), **attributes):
    model, feed = model_of(op, inputs, outputs, **attributes)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


@pytest.fixture
def ours(tmp_path):
    def run(op, inputs, outputs=("y",), fuses=False, **attributes):
        model, feed = model_of(op, inputs, outputs, **attributes)
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        executor = oarlock.static.Executor(oarlock.CPUPlace())
        program, _, fetches = oarlock.onnx.load(tmp_path / "model.onnx", executor)
        if fuses:
            plan = oarlock.static.plan(program, "cpu", fetch_list=fetches)
            assert re.search(r"rules .*attention", str(plan))
        return executor.run(program, feed, fetches)

    return run


def assert_close(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        tolerance = 4e-3 if wanted.dtype == "float16" else 1e-5
        np.testing.assert_allclose(ours, wanted, tolerance, tolerance, strict=True)


def case(op, *inputs, outputs=("y",), **attributes):
    return pytest.param(op, inputs, outputs, attributes, id="-".join([op, *attributes]))


def halves(x):
    if isinstance(x, Fed):
        return Fed(halves(x.array), *(axis for axis, size in enumerate(x.shape) if size is None))
    return x.astype("float16") if x is not None and x.dtype == "float32" else x


X, SKIP = tokens(8), tokens(8, seed=1)
GAMMA, BETA, BIAS = (floats(8, seed=seed) for seed in range(3))
WITH_SUM = ("y", "", "", "sum")
IDS, SEGMENTS = Fed(integers(11, 2, 5), 0, 1), Fed(integers(2, 2, 5), 0, 1)
MASK = Fed(np.array([[1, 1, 1, 0, 0], [1] * 5], "int32"), 0, 1)
TABLES = floats(11, 8), floats(9, 8), floats(2, 8)
BYTES = [integers(256, *each.shape, dtype="uint8") for each in (*TABLES, GAMMA, BETA)]
SCALES = [np.array(each / 100, "float32") for each in range(1, 6)]
ZEROS = [np.array(each, "uint8") for each in range(120, 125)]
IMAGES, FILTER = Fed(floats(2, 4, 5, 6), 0, 2, 3), floats(8, 4, 3, 3)
ROWS, MATRIX = Fed(floats(3, 6), 0), floats(6, 8)
POSITIONS = Fed(integers(12, 2, 5, dtype="int64"), 0, 1)


def angles(pairs):
    return np.cos(floats(16, pairs) * 4), np.sin(floats(16, pairs) * 4)


LAYERS = [
    case("Gelu", X),
    case("BiasGelu", X, BIAS),
    case("FastGelu", X, BIAS),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("FusedMatMul", X, SKIP, alpha=0.3, transB=1),
    case(
        "FusedMatMul",
        Fed(floats(4, 2, 3, 5), 1),
        floats(6, 2, 3, 4),
        transA=1,
        transB=1,
        transBatchA=1,
        transBatchB=1,
    ),
    case("FusedGemm", ROWS, MATRIX, BIAS, activation="Relu", alpha=0.5, beta=2.0),
    case("FusedGemm", ROWS, MATRIX, activation="HardSigmoid", activation_alpha=0.4, activation_beta=0.3),
    case("FusedConv", IMAGES, FILTER, BIAS, Fed(floats(2, 8, 3, 4), 0), activation="Relu"),
    case("FusedConv", IMAGES, FILTER, activation="Clip", activation_params=[-0.5, 1.0], pads=[1, 0, 1, 2]),
    case("FusedConv", IMAGES, FILTER, activation="HardSigmoid", activation_params=[0.3, 0.4], strides=[2, 1]),
    case("FusedConv", IMAGES, FILTER, activation="LeakyRelu", activation_params=[0.3]),
    case("LayerNormalization", X, GAMMA, BETA, domain=""),
    case("SimplifiedLayerNormalization", X, GAMMA, outputs=("y", "factor"), domain="", epsilon=0.1),
    case("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, outputs=WITH_SUM, epsilon=0.1),
    case("SkipLayerNormalization", *map(halves, (X, Fed(floats(5, 8), 0), GAMMA))),
    case("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, outputs=WITH_SUM, epsilon=0.1),
    case("EmbedLayerNormalization", IDS, SEGMENTS, *TABLES, GAMMA, BETA, MASK, outputs=("y", "ends", "sum")),
    case(
        "EmbedLayerNormalization",
        IDS,
        None,
        *TABLES[:2],
        None,
        GAMMA,
        BETA,
        None,
        integers(9, 1, 5),
        outputs=("y", "ends"),
    ),
    case("QEmbedLayerNormalization", IDS, SEGMENTS, *BYTES, MASK, *SCALES, *ZEROS, outputs=("y", "ends")),
    case("RotaryEmbedding", X, POSITIONS, *angles(2)),
    case("RotaryEmbedding", Fed(floats(2, 3, 5, 4), 0, 2), Fed(np.array([3])), *angles(2), interleaved=1),
    case("RotaryEmbedding", tokens(16), POSITIONS, *angles(2), num_heads=2, rotary_embedding_dim=4),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), LAYERS)
def test_layers_match(ours, op, inputs, outputs, attributes):
    assert_close(ours(op, inputs, outputs, **attributes), theirs(op, inputs, outputs, **attributes))


PROJECTION = X, floats(8, 24), floats(24)
PAST, LONG_MASK = Fed(floats(2, 2, 2, 3, 4), 1, 3), Fed(integers(2, 2, 8), 0, 1)
KEY, VALUE = tokens(8, 7, seed=1), tokens(12, 7)
PAST_KEY, PAST_VALUE = (Fed(each, 0, 2) for each in PAST.array)
WITH_CACHE = ("y", "keys", "values")
STEPS = Fed(integers(256, 2, 5, 8, dtype="uint8"), 0, 1), integers(60, 8, 24, dtype="int8") - 30, floats(24)
ATTENTIONS = [
    case("Attention", *PROJECTION, unidirectional=1, mask_filter_value=-2.0),
    case("Attention", *PROJECTION, sizes(3, 0), scale=0.7),
    case("Attention", *PROJECTION, sizes(4, 5, 1, 2), mask_filter_value=-2.0),
    case("Attention", *PROJECTION, sizes(3, 5, 0, 5, 10, 0, 5, 10)),
    case("Attention", *PROJECTION, MASK, None, Fed(floats(1, 2, 5, 5), 2, 3)),
    case(
        "Attention",
        X,
        floats(8, 28),
        floats(28),
        Fed(integers(2, 2, 5, 5), 0, 1, 2),
        qkv_hidden_sizes=[8, 8, 12],
    ),
    case(
        "Attention",
        *PROJECTION,
        LONG_MASK,
        PAST,
        outputs=("y", "present"),
        unidirectional=1,
        mask_filter_value=-2.0,
    ),
    case("Attention", *PROJECTION, Fed(MASK.array[:, ::-1].copy(), 0, 1), unidirectional=1),
    case("QAttention", *STEPS, SCALES[0], abs(floats(24)) / 20, MASK, ZEROS[0], np.zeros(24, "int8")),
    case(
        "QAttention",
        *STEPS,
        *SCALES[:2],
        None,
        ZEROS[0],
        None,
        PAST,
        outputs=("y", "present"),
        unidirectional=1,
    ),
    case("MultiHeadAttention", X, KEY, VALUE, floats(28), sizes(7, 2), Fed(floats(2, 1, 5, 7), 0, 2, 3)),
    case("MultiHeadAttention", X, PAST_KEY, PAST_VALUE, floats(24), scale=0.3),
    case(
        "MultiHeadAttention",
        X,
        SKIP,
        X,
        None,
        LONG_MASK,
        None,
        PAST_KEY,
        PAST_VALUE,
        outputs=WITH_CACHE,
        unidirectional=1,
        mask_filter_value=-2.0,
    ),
    case("MultiHeadAttention", X, KEY, VALUE, unidirectional=1),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), ATTENTIONS)
def test_attention_matches_and_fuses(ours, op, inputs, outputs, attributes):
    found = ours(op, inputs, outputs, fuses=True, num_heads=2, **attributes)
    assert_close(found, theirs(op, inputs, outputs, num_heads=2, **attributes))


def grouped(length, past, last, *more, is_packed=False, **attributes):
    """Four heads of 16 share two. `last` has the position of each sequence's last token."""
    batch, widths = len(last), [128] if is_packed else [64, 32, 32]
    new = [Fed(floats(batch, length, width, seed=seed), 0, 1) for seed, width in enumerate(widths)]
    cache = [None if past is None else Fed(floats(batch, 2, past, 16, seed=seed), 0, 2) for seed in (0, 1)]
    total = Fed(np.array(max(last) + 1, "int32"))
    inputs = [*new, *[None] * (3 - len(new)), *cache, sizes(*last), total, *more]
    return pytest.param(inputs, attributes, id="-".join([f"{length}after{past}", *attributes]))


GROUPED = [
    grouped(5, None, [4, 2]),
    grouped(5, 0, [4, 2], *angles(8), is_packed=True, do_rotary=1, local_window_size=3),
    grouped(5, 9, [2, 4], softcap=0.5, scale=0.4),
    grouped(1, 6, [6, 3], *angles(8), do_rotary=1, rotary_interleaved=1, local_window_size=3),
    grouped(1, 12, [2, 7], None, None, None, Fed(floats(2, 1, 1, 8), 0, 2, 3), softcap=0.5),
    grouped(3, 4, [6], *angles(8), Fed(np.array([[9, 2, 5]]), 0, 1), do_rotary=1),
    grouped(5, 0, [4, 4], *angles(8), POSITIONS, do_rotary=1),
    grouped(3, 12, [6], None, None, None, None, floats(4)),
    grouped(1, 3, [3], smooth_softmax=1),
]
HEADS = {"num_heads": 4, "kv_num_heads": 2}


@pytest.mark.parametrize(("inputs", "attributes"), GROUPED)
def test_grouped_attention_matches(ours, inputs, attributes):
    fuses = len(inputs) < 12 and not attributes.keys() & {"softcap", "smooth_softmax"}
    found = ours("GroupQueryAttention", inputs, WITH_CACHE, fuses=fuses, **HEADS, **attributes)
    assert_close(found, theirs("GroupQueryAttention", inputs, WITH_CACHE, **HEADS, **attributes))


def test_grouped_attention_reads_nothing_beyond_a_buffers_tokens(ours):
    inputs = grouped(1, 12, [2, 7]).values[0]
    expected = theirs("GroupQueryAttention", inputs, WITH_CACHE, **HEADS)
    for cache in inputs[3:5]:
        cache.array[0, :, 2:] = cache.array[1, :, 7:] = np.nan
    assert_close(ours("GroupQueryAttention", inputs, WITH_CACHE, **HEADS), expected)


def test_grouped_attention_in_float16_keeps_its_cache_so(ours):
    inputs = [halves(each) for each in grouped(1, 6, [6, 3], *angles(8)).values[0]]
    arguments, attributes = ("GroupQueryAttention", inputs, WITH_CACHE), HEADS | {"do_rotary": 1}
    assert_close(ours(*arguments, fuses=True, **attributes), theirs(*arguments, **attributes))


@pytest.mark.parametrize("last", [[6, -1], [9, 9]])
def test_grouped_attention_refuses_lengths_that_the_past_lacks(ours, last):
    with pytest.raises((ValueError, IndexError), match="seqlens_k"):
        ours("GroupQueryAttention", grouped(1, 6, last).values[0], WITH_CACHE, **HEADS)


def test_attention_with_rotary_is_the_two_ops_in_turn(ours):
    query, key, value = np.split(X.array @ PROJECTION[1] + PROJECTION[2], 3, 2)
    turns = np.arange(8, dtype="float32")[:, None] * np.float32([1, 0.01])
    rotary = Fed(np.array([3])), np.cos(turns), np.sin(turns)
    query, key = (Fed(theirs("RotaryEmbedding", [Fed(each), *rotary])[0]) for each in (query, key))
    inputs = [query, key, Fed(value), None, None, None, PAST_KEY, PAST_VALUE]
    y, *present = theirs("MultiHeadAttention", inputs, WITH_CACHE, num_heads=2)
    found = ours("Attention", [*PROJECTION, None, PAST], ("y", "present"), num_heads=2, do_rotary=1)
    assert_close(found, [y, np.stack(present)])


def test_a_mask_for_the_longest_sequence_is_cut_to_size(ours):
    mask, outputs = integers(2, 2, 1, 10, 10), ("y", "present")
    found = ours("Attention", [*PROJECTION, Fed(mask, 0), PAST], outputs, num_heads=2)
    assert_close(
        found, theirs("Attention", [*PROJECTION, Fed(mask[:, 0, 3:8, :8]), PAST], outputs, num_heads=2)
    )


def test_packed_inputs_are_those_apart(ours):
    packed, bias = floats(2, 5, 2, 3, 4), floats(24)
    apart = [Fed(packed[:, :, :, part].reshape(2, 5, 8), 0, 1) for part in range(3)]
    expected = theirs("MultiHeadAttention", [*apart, bias], num_heads=2)
    for inputs in ([Fed(packed, 0, 1), None], [apart[0], Fed(packed[:, :, :, 1:], 0, 1)]):
        assert_close(ours("MultiHeadAttention", [*inputs, None, bias], num_heads=2), expected)


def test_layers_that_only_its_gpus_have_follow_their_formulas(ours):
    x, skip = X.array, SKIP.array
    assert_close(ours("BiasAdd", [X, BIAS, SKIP]), [x + BIAS + skip])
    (gates,) = theirs("Gelu", [Fed((x + BIAS)[..., 4:])])
    assert_close(ours("BiasSplitGelu", [X, BIAS]), [(x + BIAS)[..., :4] * gates])
    assert_close(
        ours("GemmFastGelu", [ROWS, MATRIX, BIAS]), theirs("FastGelu", [Fed(ROWS.array @ MATRIX), BIAS])
    )
    (expected,) = theirs("Conv", [IMAGES, FILTER, BIAS], domain="", strides=[2, 1])
    images, filter = (np.moveaxis(each, 1, -1) for each in (IMAGES.array, FILTER))
    assert_close(
        ours("NhwcConv", [Fed(images, 0), filter, BIAS], strides=[2, 1]), [np.moveaxis(expected, 1, -1)]
    )


def test_group_norms_follow_their_formula(ours):
    x, skip = floats(2, 3, 5, 8), floats(2, 8)
    total = x + BIAS + skip[:, None, None]
    groups = total.reshape(2, 15, 2, 4)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = normal.reshape(x.shape) * GAMMA + BETA
    inputs = [Fed(x, 0, 1, 2), GAMMA, BETA, Fed(skip, 0), BIAS]
    assert_close(
        ours("SkipGroupNorm", inputs, ("y", "sum"), groups=2, activation=1), [y / (1 + np.exp(-y)), total]
    )
    inputs = [Fed(np.moveaxis(total, -1, 1), 0), GAMMA, BETA]
    assert_close(ours("GroupNorm", inputs, groups=2, activation=0, channels_last=0), [np.moveaxis(y, -1, 1)])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        (
            "Attention",
            PROJECTION,
            {"num_heads": 2, "past_present_share_buffer": 1},
            "past_present_share_buffer",
        ),
        ("MultiHeadAttention", [X, X, X, *[None] * 6, IDS], {"num_heads": 2}, "input cache_indirection"),
        ("GroupQueryAttention", grouped(1, 3, [3], *[None] * 5, BIAS).values[0], HEADS, "input k_scale"),
        ("FusedGemm", [ROWS, MATRIX], {"activation": "ScaledTanh"}, "ScaledTanh"),
        ("ReorderInput", [IMAGES], {"domain": "com.microsoft.nchwc"}, "ReorderInput, .* ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_is_lacking_is_refused_by_name(ours, op, inputs, attributes, message):
    with pytest.raises(UnsupportedModelError, match=message):
        ours(op, inputs, **attributes)
