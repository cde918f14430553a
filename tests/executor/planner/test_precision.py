"""An executor's 16-bit precision: which operands it rounds, what it leaves alone, and what the plan says."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import nn, static
from oarlock.graph.ir.calls import Attention, Conv, Matmul, Pack
from oarlock.kernels.cpu.codegen.target import using_target
from oarlock.nn import functional
from support.random_graphs import random_graph

RANDOM = np.random.default_rng(0)
HALVES = ["bfloat16", "float16"]
both_precisions = pytest.mark.parametrize("precision", HALVES)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def rounded(array, precision):
    return array.astype(precision).astype("float64")


def parameter(values):
    initializer = nn.initializer.Assign(values)
    return static.create_parameter(values.shape, values.dtype, default_initializer=initializer)


def plan_of(fetches, place="gpu", precision="bfloat16", **options):
    return static.plan(static.default_main_program(), place, fetches, precision=precision, **options)


def casts(plan):
    return [
        (each.var, str(each.source), str(each.target)) for each in plan.transforms if each.kind == "dtype"
    ]


def run(place, mode, precision, fetches, **feed):
    static.Executor(mode="reference").run(static.default_startup_program())
    return static.Executor(place, mode, precision=precision).run(feed=feed, fetch_list=fetches)


def taken_in(place, precision, fetches):
    """The dtype in which that place multiplies. A CPU's depends on its instructions."""
    is_reduced = any(node.precision for node in plan_of(fetches, place, precision).flow.nodes)
    assert is_reduced or place.backend == "cpu"
    return precision if is_reduced else "float32"


@both_precisions
@pytest.mark.cuda_offline
@pytest.mark.parametrize("shapes", [((7, 33), (33, 19)), ((2, 3, 5, 17), (3, 17, 4)), ((65,), (65, 9))])
def test_a_matmul_rounds_its_operands_and_nothing_else(place, mode, precision, shapes):
    left, right = (normal(*shape) for shape in shapes)
    y = static.data("x", left.shape) @ parameter(right) + 1
    (value,), dtype = run(place, mode, precision, [y], x=left), taken_in(place, precision, [y])
    assert value.dtype == np.float32
    assert_allclose(value, rounded(left, dtype) @ rounded(right, dtype) + 1, atol=1e-5)


@both_precisions
def test_sums_and_results_have_the_range_and_digits_of_float32(place, mode, precision):
    x = static.data("x", [1, 1001])
    (value,) = run(place, mode, precision, [x @ x.T], x=np.full((1, 1001), 16, "float32"))
    assert value.item() == 1001 * 256


def convolved_in_float64(image, weights, padding=0, stride=1, groups=1):
    """The result of a square 3 x 3 convolution, and the gradients of its sum."""
    padded = np.pad(image.astype("float64"), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    (filters, channels, _, _), side = weights.shape, (padded.shape[-1] - 3) // stride + 1
    result = np.zeros((len(image), filters, side, side))
    for_image, for_weights = np.zeros(padded.shape), np.zeros(weights.shape)
    for number, row, column in itertools.product(range(filters), range(side), range(side)):
        first, top, left = number // (filters // groups) * channels, row * stride, column * stride
        window = np.s_[:, first : first + channels, top : top + 3, left : left + 3]
        result[:, number, row, column] = (padded[window] * weights[number]).sum((1, 2, 3))
        for_image[window] += weights[number]
        for_weights[number] += padded[window].sum(0)
    inside = slice(padding, padding + image.shape[-1])
    return result, for_image[:, :, inside, inside], for_weights


@both_precisions
@pytest.mark.cuda_offline
@pytest.mark.parametrize("settings", [{"padding": 1}, {"stride": 2, "groups": 2}, {"groups": 4}])
def test_a_convolution_and_its_gradients(place, mode, precision, settings):
    """The numbers are exact in 16 bits apart from a small offset, so a missed rounding shows."""
    shape = (4, 4 // settings.get("groups", 1), 3, 3)
    image, weights = (RANDOM.integers(1, 3, each).astype("float32") for each in ((2, 4, 5, 5), shape))
    x, w = static.data("x", image.shape), parameter(weights + 2**-13)
    x.stop_gradient = False
    y = functional.conv2d(x, w, **settings)
    fetches = [y, *static.gradients([y.sum()], [x, w])]
    values = run(place, mode, precision, fetches, x=image + 2**-13)
    dtype = taken_in(place, precision, fetches) if place.backend != "cpu" or shape[1] > 1 else "float32"
    expected = convolved_in_float64(*(rounded(each + 2**-13, dtype) for each in (image, weights)), **settings)
    for value, wanted in zip(values, expected, strict=True):
        assert value.dtype == np.float32
        assert_allclose(value, wanted, rtol=2e-6)


def attend(query, key, value, mask):
    return functional.softmax(oarlock.matmul(query, key, transpose_y=True) * 0.3 + mask) @ value


def attention_in_float64(query, key, value, mask):
    weights = np.exp((scores := query @ key.swapaxes(-1, -2) * 0.3 + mask) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value


@both_precisions
@pytest.mark.cuda_offline
def test_attention_keeps_its_mask_in_float32(place, mode, precision):
    """In either 16-bit float the second sequence's mask would be -inf throughout, and its result NaN."""
    feed = {name: normal(2, 6, 8) for name in "qkv"} | {"mask": np.zeros((2, 1, 6), "float32")}
    feed["mask"][0, :, 4:] = feed["mask"][1] = np.finfo("float32").min
    y = attend(*(static.data(name, array.shape) for name, array in feed.items()))
    (value,) = run(place, mode, precision, [y], **feed)
    expected = attention_in_float64(*(each.astype("float64") for each in feed.values()))
    assert_allclose(value, expected, atol=4 * float(ml_dtypes.finfo(precision).eps))
    assert [name for name, _, _ in casts(plan_of([y], precision=precision))] == ["q", "k", "v"]


@pytest.mark.cuda_offline
def test_float16_attention_over_many_keys_keeps_its_small_weights(place):
    feed = {
        "q": np.zeros((1, 2, 8), "float32"),
        "k": normal(1, 4096, 8),
        "v": np.ones((1, 4096, 8), "float32"),
    }
    feed["mask"] = np.where(np.arange(4096), -9, 0).astype("float32")
    y = attend(*(static.data(name, array.shape) for name, array in feed.items()))
    assert_allclose(run(place, "compiled", "float16", [y], **feed)[0], 1, rtol=1e-3)


@pytest.mark.parametrize("place", ["simulated", "gpu"])
def test_each_operand_is_cast_once_and_the_plan_says_why(place):
    x, first, second = static.data("x", [None, 8]), parameter(normal(8, 8)), parameter(normal(8, 8))
    hidden = functional.relu(x @ first)
    plan = plan_of([hidden @ second + x @ second], place)
    names = [x.name, first.name, hidden.name, second.name]
    assert casts(plan) == [(name, "float32", "bfloat16") for name in names]
    assert {each.reason for each in plan.transforms if each.kind == "dtype"} == {"the precision is bfloat16"}
    assert "precision  bfloat16 operands for 3 matmul" in str(plan)


@pytest.mark.parametrize("place", ["simulated", "gpu"])
def test_weights_are_cast_by_prepacking(place):
    model = nn.Sequential(nn.Conv2D(8, 8, 3), nn.Flatten(), nn.Linear(32, 8))
    plan = plan_of([model(static.data("x", [None, 8, 4, 4]))], place)
    (segment,) = (step for step in plan.summary.steps if hasattr(step, "kernels"))
    once = {each.number for each in segment.kernels if each.is_prepacking}
    numbers = plan.summary.numbers()
    where = {
        each.var: numbers[node] for node, each in plan.summary.transforms.items() if each.kind == "dtype"
    }
    assert {name for name in where if where[name] in once} == {model[0].weight.name, model[2].weight.name}


@pytest.mark.cuda_offline
def test_a_weight_that_is_set_is_cast_again(place):
    w = parameter(np.ones((4, 4), "float32"))
    y, feed = static.data("x", [1, 4]) @ w, {"x": np.ones((1, 4), "float32")}
    executor = static.Executor(place, precision="bfloat16")
    static.Executor(mode="reference").run(static.default_startup_program())
    assert [executor.run(feed=feed, fetch_list=[y])[0][0, 0] for _ in range(5)] == [4] * 5
    w.set_value(np.full((4, 4), 3, "float32"))
    assert executor.run(feed=feed, fetch_list=[y])[0][0, 0] == 12


def test_a_cast_that_undoes_the_programs_widening_cancels_it():
    x, w = static.data("x", [4, 8]), static.data("w", [8, 8], "bfloat16")
    plan = plan_of([x @ w.astype("float32")])
    assert casts(plan) == [("x", "float32", "bfloat16")]
    assert sum(node.type == "cast" for node in plan.flow.nodes) == 1


def test_a_users_cast_still_rounds(place, mode):
    x = static.data("x", [1, 1])
    y = x.astype("bfloat16").astype("float32") @ parameter(np.ones((1, 1), "float32"))
    assert run(place, mode, "float16", [y], x=np.float32([[1 + 2**-9]]))[0] == 1


@pytest.mark.parametrize("dtype", ["float64", "int64", "float16"])
def test_other_dtypes_are_left_alone(dtype):
    x = static.data("x", [4, 4], dtype)
    assert not casts(plan_of([x @ x]))


def test_a_cpu_without_the_instructions_runs_the_float32_plan_and_says_why():
    """No processor has a float16 kernel here, so this holds on all."""
    y = nn.Linear(8, 8)(static.data("x", [None, 8]))
    reason = "this processor has no float16 multiplication that is faster than float32"
    asked, plain = (str(plan_of([y], "cpu", each)) for each in ("float16", "float32"))
    assert "float16 operands for no op" in asked and f"float32 for matmul: {reason}" in asked
    assert asked[asked.index("steps:") :] == plain[plain.index("steps:") :]


def test_a_quantized_weight_stays_small_on_a_cpu_with_bfloat16():
    x, weight = static.data("x", [None, 8]), static.create_global_var([8, 8], 1, "int8", persistable=True)
    y = x @ weight.astype("float32") @ parameter(normal(8, 8))
    with using_target("portable_avx512_bf16"):
        text = str(plan_of([y], "cpu"))
    assert "bfloat16 operands for matmul" in text and "float32 for matmul: its weight is quantized" in text
    assert "bfloat16 operands for 2 matmul" in str(plan_of([y], "gpu"))


def test_a_cpu_with_bfloat16_multiplies_in_it(mode):
    """The portable form of that processor's tiles stands in for it."""
    left, right = normal(7, 33), normal(33, 19)
    y = static.data("x", left.shape) @ parameter(right)
    with using_target("portable_avx512_bf16"):
        (value,) = run("cpu", mode, "bfloat16", [y], x=left)
    assert_allclose(value, rounded(left, "bfloat16") @ rounded(right, "bfloat16"), atol=1e-5)


def test_the_blocks_of_loops_and_branches_have_the_precision(place, mode):
    x, w = static.data("x", [1, 1]), parameter(np.float32([[1 + 2**-9]]))
    dtype = taken_in(place, "bfloat16", [x @ w])
    start = oarlock.zeros([], "int64")
    _, y = static.nn.while_loop(lambda i, _: i < 3, lambda i, h: [i + 1, h @ w], [start, x])
    (value,) = run(place, mode, "bfloat16", [y], x=np.ones((1, 1), "float32"))
    assert_allclose(value, rounded(np.float32(1 + 2**-9), dtype) ** 3, rtol=1e-6)


@both_precisions
@pytest.mark.cuda_offline
def test_training_follows_float32_and_keeps_float32_state(place, precision):
    images, labels = static.data("images", [None, 2, 6, 6]), static.data("labels", [None], "int64")
    features = functional.relu(nn.Conv2D(2, 8, 3)(images)).flatten(2).transpose([0, 2, 1])
    logits = nn.Linear(8, 3)(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)(features).mean(1))
    loss = functional.cross_entropy(logits, labels)
    oarlock.optimizer.SGD(0.1).minimize(loss)
    feed, curves = {"images": normal(6, 2, 6, 6), "labels": np.arange(6) % 3}, []
    for executor in (static.Executor(mode="reference"), static.Executor(place, precision=precision)):
        with static.scope_guard(static.Scope()):
            oarlock.seed(0)
            static.Executor(mode="reference").run(static.default_startup_program())
            curves.append([executor.run(feed=feed, fetch_list=[loss])[0] for _ in range(8)])
            weights = static.default_main_program().all_parameters()
            assert {np.array(each.get_value()).dtype.name for each in weights} == {"float32"}
    assert curves[0][-1] < 0.9 * curves[0][0]
    assert_allclose(*curves, rtol=0.03)


@both_precisions
def test_a_gpu_makes_every_multiplication_in_16_bits(precision):
    x = nn.Conv2D(8, 8, 3)(nn.Conv2D(8, 8, 3)(static.data("x", [None, 8, 6, 6]))).flatten(2)
    loss = nn.TransformerEncoderLayer(4, 2, 16, dropout=0.0)(x).mean()
    inference = plan_of([loss], precision=precision)
    oarlock.optimizer.SGD(0.1).minimize(loss)
    for plan, count in ((inference, 9), (plan_of([loss], precision=precision), 29)):
        kernels = [each.kernel for step in plan.summary.steps for each in getattr(step, "kernels", ())]
        calls = [each.call for each in kernels if isinstance(each.call, Matmul | Conv | Attention | Pack)]
        assert len(calls) == count
        assert {operand.dtype.name for call in calls for operand in call.operands} == {precision}


def test_executors_of_different_precisions_do_not_share_plans():
    x, feed = static.data("x", [1, 1]), {"x": np.float32([[1 + 2**-9 + 2**-12]])}
    y = x @ oarlock.ones([1, 1])
    for precision, expected in [("float32", 2**-9 + 2**-12), ("bfloat16", 0), ("float16", 2**-9)] * 2:
        assert static.Executor("simulated", precision=precision).run(None, feed, [y])[0] == 1 + expected


@pytest.mark.parametrize("precision", ["int8", "float64", "bf16", None, 16])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(ValueError, match="precision must be 'float32', 'bfloat16' or 'float16', but it is"):
        static.Executor(precision=precision)
    with pytest.raises(ValueError, match="precision must be"):
        plan_of([], precision=precision)


@both_precisions
def test_compare_allows_for_the_precision_by_default(precision):
    y = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)(static.data("x", [2, 5, 16]))
    executors = static.Executor("simulated", precision=precision), static.Executor(mode="reference")
    executors[1].run(static.default_startup_program())
    arguments = static.default_main_program(), {"x": normal(2, 5, 16)}, *executors, [y]
    found = static.compare(*arguments)
    assert found.agrees and f"simulated:0 in {precision}" in found.text()
    assert static.compare(*arguments, tolerance=1e-5).first.op == "matmul"


# Programs whose own tensors have 16 bits.


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("widens", ["nothing", "softmax", "scores"])
@pytest.mark.cuda_offline
def test_16_bit_attention_is_recognised(place, dtype, widens):
    """The second sequence is masked throughout, by a number that float16 cannot hold."""
    feed = {name: normal(2, 6, 8).astype(dtype) for name in "qkv"}
    feed["hidden"] = np.array([[[0, 0, 0, 0, 1, 1]], [[1] * 6]], dtype)
    query, key, value, hidden = (static.data(name, array.shape, dtype) for name, array in feed.items())
    scores = oarlock.matmul(query, key, transpose_y=True)
    if widens == "scores":
        scores, hidden = scores.astype("float32"), hidden.astype("float32")
    scores = scores * 0.3 + hidden * -70000.0
    y = functional.softmax(scores.astype("float32") if widens == "softmax" else scores).astype(dtype) @ value
    assert plan_of([y], place, "float32").flow.rewrites == {"attention": 1}
    (result,) = run(place, "compiled", "float32", [y], **feed)
    *operands, mask = (each.astype("float64") for each in feed.values())
    assert result.dtype == dtype
    assert_allclose(result.astype("float64"), attention_in_float64(*operands, mask * -70000), atol=0.03)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_16_bit_layer_norm_is_recognised_and_keeps_a_tiny_epsilon(place, dtype):
    x = static.data("x", [2, 4], dtype)
    centred = x - x.mean(-1, keepdim=True)
    y = centred / ((centred * centred).mean(-1, keepdim=True) + 1e-12).sqrt()
    assert plan_of([y], place, "float32").flow.rewrites == {"layer_norm": 1}
    (value,) = run(place, "compiled", "float32", [y], x=np.array([[400, -400, 0, 0], [3] * 4], dtype))
    assert_array_equal(value, np.array([[2**0.5, -(2**0.5), 0, 0], [0] * 4], dtype), strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_the_modes_round_alike_in_random_programs(seed):
    """A sum that differs in its last bit may round the other way, hence the tolerance."""
    graph, results = random_graph(seed), []
    for mode in ("compiled", "reference"):
        executor = static.Executor("simulated", mode, precision="bfloat16")
        results.append(
            executor.run(graph.program, graph.feeds[0], graph.fetches, scope=graph.start(executor))
        )
    for variable, compiled, reference in zip(graph.fetches, *results, strict=True):
        assert compiled.dtype == reference.dtype == variable.dtype
        scale = np.abs(reference[np.isfinite(reference)]).max(initial=1)
        assert_allclose(compiled.astype("float64"), reference.astype("float64"), atol=1e-2 * scale)
