"""Imported ONNX ops follow the format's rule where our function of the same name has another.

The expected values are those of ONNX Runtime, and of the standard's evaluator wherever that runs the case.
"""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import oarlock
from oarlock import static
from oarlock.importing.problems import ModelError, UnsupportedModelError
from support.onnx_models import model_of

INF, NAN, LARGEST = np.inf, np.nan, np.finfo("float32").max
INT32_MIN, INT64_MIN, INT64_MAX = -(2**31), -(2**63), 2**63 - 1


def f32(values):
    return np.array(values, "float32")


def i32(values):
    return np.array(values, "int32")


def i64(values):
    return np.array(values, "int64")


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


@pytest.fixture
def run(executor, tmp_path):
    def run(model, **feed):
        onnx.save(model, tmp_path / "model.onnx")
        program, _, fetches = oarlock.onnx.load(tmp_path / "model.onnx")
        return executor.run(program, feed, fetches)

    return run


def assert_same(actual, expected):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


# Each is (call, inputs, result), and then an opset if it needs an old one.
CASES = {
    "range of 26": ("Range (a, b, c)", [f32(0), f32(1), f32(1 / 25)], ramp(26) * f32(1 / 25)),
    "range to its limit": ("Range (a, b, c)", [f32(0), f32(0.3), f32(0.1)], f32([0, 0.1, 0.2, 0.3])),
    "clip from below": ("Clip (a, b)", [f32([-INF, INF, NAN]), f32(0)], f32([0, LARGEST, NAN])),
    "clip from above": ('Clip (a, "", b)', [f32([-INF, INF]), f32(0)], f32([-LARGEST, 0])),
    "clip float16": ("Clip (a)", [np.float16([-INF, INF])], np.float16([-65504, 65504])),
    "clip crossed": ("Clip (a, b, c)", [f32([0, 2, 4]), f32(3), f32(1)], f32([1, 1, 1])),
    "clip by attribute": ("Clip <max = 0.0> (a)", [f32([-INF, INF])], f32([-LARGEST, 0]), 9),
    "divide the lowest": (
        "Div (a, b)",
        [i32([INT32_MIN] * 3), i32([2, -2, 3])],
        i32([-(2**30), 2**30, -715827882]),
    ),
    "divide int64": ("Div (a, b)", [i64([INT64_MIN, -7, 7]), i64([2, 2, -2])], i64([-(2**62), -3, -3])),
    "fmod of the lowest": ("Mod <fmod = 1> (a, b)", [i32([INT32_MIN, -7]), i32([3, 2])], i32([-2, -1])),
    "mod": ("Mod (a, b)", [i32([INT32_MIN, 7]), i32([3, -2])], i32([1, -1])),
    "odd power": ("Pow (a, b)", [f32([-1, -2]), i64(2**24 + 1)], f32([-1, -INF])),
    "odd float64 power": ("Pow (a, b)", [f32([-1]), np.array(2.0**24 + 1)], f32([-1])),
    "odd power of float16": ("Pow (a, b)", [np.float16([-1]), i32(2049)], np.float16([-1])),
    "wide power of int32": ("Pow (a, b)", [i32([-1, 0, 1]), i64(2**32 + 1)], i32([-1, 0, 1])),
    "float power of int64": ("Pow (a, b)", [i64([2, 10, 9]), f32([11, 15, 0.5])], i64([2048, 10**15, 3])),
    "cast wraps": ("Cast <to = 2> (a)", [f32([-1, 300, 255.9])], np.uint8([255, 44, 255])),
    "cast of what cannot fit": ("Cast <to = 6> (a)", [f32([NAN, INF, -3e9])], i32([INT32_MIN] * 3)),
    "capitals are labels": (
        'Einsum <equation = "bhH,bHc->bhc"> (a, b)',
        [ramp(2, 3, 4), ramp(2, 4, 5)],
        ramp(2, 3, 4) @ ramp(2, 4, 5),
    ),
    "capitals sort first": ('Einsum <equation = "aB"> (a)', [ramp(2, 3)], ramp(2, 3).T),
    "huge step": ('Slice (a, b, c, "", d)', [ramp(5, 4), i64([1]), i64([5]), i64([2**62])], ramp(5, 4)[1:2]),
    "huge step back": (
        'Slice (a, b, c, "", d)',
        [ramp(5, 4), i64([-1]), i64([INT64_MIN]), i64([INT64_MIN])],
        ramp(5, 4)[4:],
    ),
    "max of nothing": ("ReduceMax <axes = [1]> (a)", [ramp(2, 0)], f32([[-INF], [-INF]]), 17),
    "min of no integers": ("ReduceMin <keepdims = 0> (a)", [i64([])], i64(INT64_MAX)),
    "hardmax of nothing": ("Hardmax (a)", [ramp(2, 0)], ramp(2, 0)),
    "hardmax takes the first": ("Hardmax (a)", [f32([[1, 3, 3]])], f32([[0, 1, 0]])),
    "every label ignored": (
        "NegativeLogLikelihoodLoss <ignore_index = 1> (a, b)",
        [ramp(2, 3), i64([1, 1])],
        f32(NAN),
    ),
    "no label has weight": (
        "SoftmaxCrossEntropyLoss (a, b, c)",
        [ramp(1, 2), i64([1]), f32([1, 0])],
        f32(NAN),
    ),
    "quantized NaN": (
        "QuantizeLinear (a, b, c)",
        [f32([NAN, 1]), f32(1), np.int16(5)],
        np.int16([-32768, 6]),
    ),
    "resize by 1.05": (
        'Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (a, "", b)',
        [ramp(100), f32([1.05])],
        np.floor(ramp(104) / f32(1.05)),
    ),
    "resize by 0.7": ('Resize (a, "", b)', [ramp(10), f32([0.7])], f32([0, 2, 3, 4, 6, 7, 9])),
    "resize on a boundary": (
        'Resize <nearest_mode = "floor"> (a, "", b)',
        [ramp(20), f32([0.6])],
        f32([0, 2, 3, 5, 6, 8, 10, 11, 13, 15, 17, 18]),
    ),
    "resize on a tie": (
        'Resize <nearest_mode = "round_prefer_ceil"> (a, "", "", b)',
        [ramp(20), i64([6])],
        f32([1, 5, 8, 11, 15, 18]),
    ),
    "resize to nothing": ('Resize <mode = "linear"> (a, "", b)', [ramp(2, 7), f32([1, 0.1])], ramp(2, 0)),
    "resize no images": ('Resize (a, "", "", b)', [ramp(0, 2), i64([0, 3])], ramp(0, 3)),
    "resize a crop": (
        'Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize"> (a, b, c)',
        [ramp(5), f32([0.25, 1.25]), f32([0.6])],
        f32([1, 3, 0]),
    ),
    "upsample by 1.05": ("Upsample (a, b)", [ramp(100), f32([1.05])], np.floor(ramp(104) / f32(1.05)), 9),
    "max pool same lower": (
        'MaxPool <kernel_shape = [2], strides = [2], auto_pad = "SAME_LOWER"> (a)',
        [-ramp(1, 1, 5)],
        f32([[[0, -1, -3]]]),
    ),
    "average same lower": (
        'AveragePool <kernel_shape = [2], strides = [2], auto_pad = "SAME_LOWER"> (a)',
        [ramp(1, 1, 5) + 1],
        f32([[[1, 2.5, 4.5]]]),
    ),
    "dilated average": (
        "AveragePool <kernel_shape = [2], dilations = [2], ceil_mode = 1, count_include_pad = 1> (a)",
        [ramp(1, 1, 4)],
        f32([[[1, 2]]]),
    ),
    "dropout that is off": ("Dropout (a, b, c)", [ramp(3), f32(0.5), np.array(False)], ramp(3)),
}
# These need the sizes at load.
SIZED_CASES = {
    "squeeze no axes": ("Squeeze (a, b)", [ramp(1, 2), i64([])], ramp(2)),
    "squeeze no axes by attribute": ("Squeeze <axes: ints = []> (a)", [ramp(1, 2)], ramp(2), 11),
    "pool without a window": (
        "MaxPool <kernel_shape = [2], strides = [2], dilations = [2]> (a)",
        [ramp(1, 1, 1)],
        ramp(1, 1, 0),
    ),
    "convolve only padding": ("Conv <pads = [1, 1]> (a, b)", [ramp(1, 1, 0), f32([[[3]]])], f32([[[0, 0]]])),
}


def one_node(call, inputs, opset, fed, has_open_sizes):
    """(model, feed). The first `fed` inputs are fed, and the others are initializers."""
    arrays = dict(zip("abcde", map(np.asarray, inputs), strict=False))
    feed = dict(list(arrays.items())[:fed])
    model = model_of(f"node () => () {{ y = {call} }}", opset)
    model.graph.output.add(name="y")
    for name, array in arrays.items():
        if name not in feed:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
            continue
        shape = [None] * array.ndim if has_open_sizes and name == "a" else array.shape
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
    return model, feed


@pytest.mark.parametrize("fed", [0, 1, 5], ids=["stored", "first fed", "all fed"])
@pytest.mark.parametrize("name", [*CASES, *SIZED_CASES])
def test_a_node(name, fed, run):
    call, inputs, expected, opset = (*(CASES | SIZED_CASES)[name], 21)[:4]
    model, feed = one_node(call, inputs, opset, fed, has_open_sizes=name in CASES)
    assert_same(*run(model, **feed), expected)


def test_a_clipped_logarithm_times_zero_is_zero(run):
    text = "g (float[N] x) => (float[N] y) { l = Log (x) c = Clip (l, , zero) y = Mul (c, x) }"
    assert run(model_of(text, zero=f32(0)), x=f32([0, 1]))[0].tolist() == [0, 0]


def test_batch_norm_with_unnamed_outputs_uses_the_stored_statistics(run):
    weights = {"one": f32([1]), "zero": f32([0]), "mean": f32([1]), "variance": f32([4])}
    text = "g (float[2, 1] x) => (float[2, 1] y) { y = BatchNormalization <epsilon = 0.0> (%s) }"
    model = model_of(text % "x, one, zero, mean, variance", 9, **weights)
    model.graph.node[0].output.extend([""] * 4)
    assert_same(*run(model, x=f32([[3], [7]])), f32([[1], [3]]))


def test_a_split_has_a_part_for_each_unnamed_output(run):
    model = model_of("g (float[6] x) => (float[2] y) { y = Split (x) }", 13)
    model.graph.node[0].output.extend([""] * 2)
    assert_same(*run(model, x=ramp(6)), ramp(2))


def test_a_dropout_takes_its_mode_and_its_ratio_from_feeds(run):
    model = model_of(
        "g (float[N] x, float p, bool on) => (float[N] y, bool[N] kept) { y, kept = Dropout (x, p, on) }"
    )
    y, kept = run(model, x=np.ones(4000, "float32"), p=f32(0.75), on=np.array(True))
    assert_same(y, kept * f32(4))
    assert kept.mean() == pytest.approx(0.25, abs=0.05)
    with pytest.raises(IndexError, match="the ratio must be"):
        run(model, x=ramp(2), p=f32(1), on=np.array(True))


@pytest.mark.parametrize("length", [1, 2, 7])
def test_arithmetic_on_sizes_overflows_and_rounds_as_on_data(length, run):
    text = """g (float[N] x) => (int64[1] wrapped, int64[1] negative, float[K] steps) {
        n = Shape (x)
        large = Mul (n, gibi)
        narrow = Cast <to = 6> (large)
        wide = Cast <to = 7> (narrow)
        wrapped = Div (wide, three)
        minus = Neg (n)
        negative = Div (minus, three)
        beyond = Add (n, mebi)
        rounded = Cast <to = 1> (beyond)
        steps = Range (start, rounded, one)
    }"""
    weights = {
        "gibi": i64([2**30]),
        "three": i64([3]),
        "mebi": i64([2**24]),
        "start": f32(2**24),
        "one": f32(1),
    }
    wrapped, negative, steps = run(model_of(text, **weights), x=ramp(length))
    expected = {1: (357913941, 0, 0), 2: (-715827882, 0, 2), 7: (-357913941, -2, 8)}
    assert (wrapped.item(), negative.item(), len(steps)) == expected[length]


def test_a_resize_by_any_known_scale_stays_in_one_segment(tmp_path):
    text = "g (float[N] x) => (float[M] y) { r = Resize (x, , scales) y = Neg (r) }"
    onnx.save(model_of(text, scales=f32([1.05])), tmp_path / "model.onnx")
    program, _, fetches = oarlock.onnx.load(tmp_path / "model.onnx")
    assert len(static.plan(program, "cpu", fetches).steps) == 1


LOOP = """g (float[%s] x, int64 count, bool go) => (float[] last, float[] stack) {
    last, stack = Loop (count, go, x) <body = step (int64 i, bool on, float[] held)
        => (bool more, float[2] next, float[2] piece) { more = Identity (on) next = Neg (held) %s }>
}"""


@pytest.mark.parametrize(("count", "go", "rows"), [(0, True, 0), (3, False, 0), (-1, True, 0), (2, True, 2)])
def test_a_scan_output_has_its_declared_shape_after_no_iteration(count, go, rows, run):
    _, stack = run(
        model_of(LOOP % ("N", "piece = Abs (held)")), x=f32([1, 2]), count=i64(count), go=np.array(go)
    )
    assert_same(stack, np.tile(f32([1, 2]), (rows, 1)))


def test_a_loop_body_gets_its_number_in_the_rank_that_it_declares(run):
    text = """g (int64[1] count, bool[1] go) => (int64[] numbers) {
        numbers = Loop (count, go) <body = step (int64[1] i, bool[1] on) => (bool[1] more, int64[1] j) {
            more = Identity (on)
            j = Identity (i)
        }>
    }"""
    assert_same(*run(model_of(text), count=i64([3]), go=np.array([True])), i64([[0], [1], [2]]))


# Nodes that make `bad` from `x`, which has two elements, and cannot run.
FAILING = {
    "index": "five = Constant <value = int64 {5}> () one = Gather (x, five) bad = Add (x, one)",
    "shape": "five = Constant <value = int64[1] {5}> () bad = Reshape (x, five)",
    "step": "zero = Constant <value = float {0}> () bad = Range (zero, zero, zero)",
    "computed shape": """five = Constant <value = int64[2] {5, 0}> ()
        shape = GatherElements (five, five) bad = Reshape (x, shape)""",
}
GOOD_BRANCH = "good () => (float[] fine) { fine = Neg (x) }"


def branching(then_branch, else_branch):
    return model_of(
        f"g (float[2] x, bool c) => (float[] y) {{ y = If (c) <then_branch = {then_branch}, "
        f"else_branch = {else_branch}> }}"
    )


@pytest.mark.parametrize("fails_if", [True, False])
@pytest.mark.parametrize("name", FAILING)
def test_a_branch_fails_only_if_it_is_taken(name, fails_if, run):
    branches = [f"failing () => (float[] bad) {{ {FAILING[name]} }}", GOOD_BRANCH]
    model = branching(*branches[:: 1 if fails_if else -1])
    assert_same(*run(model, x=f32([1, 2]), c=np.array(not fails_if)), f32([-1, -2]))
    with pytest.raises(IndexError, match=r"that fails \(\w+ node"):
        run(model, x=f32([1, 2]), c=np.array(fails_if))


@pytest.mark.parametrize("name", FAILING)
def test_a_loop_body_fails_only_if_it_runs(name, run):
    model = model_of(LOOP % ("2", f"{FAILING[name]} piece = Identity (bad)"))
    last, stack = run(model, x=f32([1, 2]), count=i64(0), go=np.array(True))
    assert_same(last, f32([1, 2]))
    assert_same(stack, ramp(0, 2))
    with pytest.raises(IndexError, match=r"that fails \(\w+ node"):
        run(model, x=f32([1, 2]), count=i64(1), go=np.array(True))


def test_errors_that_no_run_can_avoid_fail_the_load(run):
    failing = f"failing () => (float[] bad) {{ {FAILING['index']} }}"
    with pytest.raises(ModelError, match="index 5 is out of range"):
        run(branching(failing, failing))
    with pytest.raises(ModelError, match="nothing makes 'ghost'"):
        run(branching(GOOD_BRANCH, "damaged () => (float[] bad) { bad = Neg (ghost) }"))


def test_a_carried_value_whose_rank_changes_is_unsupported(run):
    text = LOOP.replace("Neg (held)", "Flatten (held)") % ("2", "piece = Identity (x)")
    with pytest.raises(UnsupportedModelError, match="Loop with a carried value whose rank changes"):
        run(model_of(text))
