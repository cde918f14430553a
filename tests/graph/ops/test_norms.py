"""Running statistics, test clones, accuracy and fusion of the norms, and dropout's choices."""

import re

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.nn import functional

ROWS = np.random.default_rng(0).normal(2, 3, (6, 3)).astype("float32")


def differentiable(name, shape, dtype="float32"):
    x = static.data(name, shape, dtype)
    x.stop_gradient = False
    return x


def test_running_statistics_follow_training_and_a_test_clone_changes_no_state(executor):
    layer = nn.BatchNorm1D(3, momentum=0.75)
    y = nn.Dropout()(layer(static.data("x", [None, 3])))
    oarlock.optimizer.SGD(0.0).minimize(y.sum())
    test = static.default_main_program().clone(for_test=True)
    assert not [each for op in test.global_block().ops for each in op.outputs if each.persistable]
    executor.run(static.default_startup_program())
    executor.run(feed={"x": ROWS})
    executor.run(feed={"x": ROWS[:0]})
    for _ in range(2):
        result, mean, variance = executor.run(test, {"x": ROWS}, [y, layer._mean, layer._variance])
        np.testing.assert_allclose(mean, 0.25 * ROWS.mean(0), rtol=1e-6)
        np.testing.assert_allclose(variance, 0.75 + 0.25 * ROWS.var(0), rtol=1e-6)
        np.testing.assert_allclose(result, (ROWS - mean) / np.sqrt(variance + 1e-5), atol=1e-6)


def test_a_gradient_that_a_test_clone_keeps_is_that_of_the_test(executor):
    x = differentiable("x", [None, 3])
    (slope,) = static.gradients(nn.Dropout()(nn.BatchNorm1D(3, epsilon=3)(x)), x)
    penalty = slope * 1
    executor.run(static.default_startup_program())
    (result,) = executor.run(static.default_main_program().clone(for_test=True), {"x": ROWS}, [penalty])
    np.testing.assert_allclose(result, np.full(ROWS.shape, 0.5))


def test_use_global_stats_overrides_training_and_test_clones(executor):
    x = static.data("x", [None, 3])
    stored, own = (nn.BatchNorm1D(3, epsilon=0, use_global_stats=choice)(x) for choice in (True, False))
    executor.run(static.default_startup_program())
    for program in (static.default_main_program(), static.default_main_program().clone(for_test=True)):
        results = executor.run(program, {"x": ROWS}, [stored, own])
        np.testing.assert_allclose(results, [ROWS, (ROWS - ROWS.mean(0)) / ROWS.std(0)], atol=1e-6)


@pytest.mark.parametrize(("dtype", "values"), [("float32", [1e6 - 1, 1e6 + 1]), ("float16", [-6e4, 6e4])])
def test_a_variance_neither_cancels_nor_overflows(executor, dtype, values):
    x = np.array([[values * 4]], dtype)
    results = [
        functional.layer_norm(x, 8),
        functional.batch_norm(x, None, None, training=True),
        functional.instance_norm(x),
    ]
    for result in executor.run(fetch_list=results):
        np.testing.assert_allclose(result, np.array([[[-1, 1] * 4]], dtype), rtol=1e-4, strict=True)


def test_rms_norm(executor):
    weight = np.array([1, -2, 3], "float32")
    y, factor = executor.run(fetch_list=list(functional.rms_norm(ROWS, [3], weight, eps=0.5)))
    np.testing.assert_allclose(factor, ((ROWS**2).mean(1) + 0.5) ** -0.5, rtol=1e-6)
    np.testing.assert_allclose(y, ROWS * factor[:, None] * weight, rtol=1e-6)


def test_normalizing_zeros_gives_zeros_and_a_finite_gradient(executor):
    x = differentiable("x", [1, 2])
    y = functional.normalize(x, epsilon=0.5)
    results = executor.run(feed={"x": [[0, 0]]}, fetch_list=[y, *static.gradients(y, x)])
    np.testing.assert_array_equal(results, [[[0, 0]], [[2, 2]]])


def kernels_of(fetches, program=None):
    """The lines of the plan that name a kernel's ops."""
    plan = static.plan(program or static.default_main_program(), oarlock.CPUPlace(), fetch_list=fetches)
    return re.findall(r"^  1\.\d+ +(.+?)(?:  |$)", str(plan).partition("transforms")[0], re.MULTILINE)


def test_layer_norm_and_its_input_gradient_are_one_kernel_each():
    x, grad = differentiable("x", [None, 32]), static.data("grad", [None, 32])
    y = nn.LayerNorm(32)(x)
    assert kernels_of([y]) == ["layer_norm"]
    assert len(kernels_of(static.gradients(y, x, grad))) <= 2


def test_batch_norm_in_a_test_is_in_the_epilogue_of_a_convolution():
    network = nn.Sequential(nn.Conv2D(4, 8, 3, bias_attr=False), nn.BatchNorm2D(8), nn.ReLU())
    y = network(static.data("x", [None, 4, None, None]))
    assert "conv2d + batch_norm + relu" in kernels_of([y], static.default_main_program().clone(for_test=True))


def test_dropout_makes_the_same_choices_in_every_mode_place_and_layout(executor):
    def choices(runner, prepare):
        with static.program_guard(static.Program()):
            x = differentiable("x", [None, 20, None, None])
            y = functional.dropout(prepare(x), 0.75)
            fetches, feed = [y, *static.gradients(y, x)], {"x": np.ones((5, 20, 10, 10), "float32")}
            oarlock.seed(3)
            return [runner.run(feed=feed, fetch_list=fetches) for _ in range(2)]

    (first, slope), (second, _) = results = choices(executor, lambda x: functional.max_pool2d(x, 1))
    np.testing.assert_array_equal(results, choices(static.Executor("cpu", mode="reference"), lambda x: x))
    np.testing.assert_array_equal(slope, first)
    assert set(first.flat) == {0, 4}
    assert (first == 0).mean() == pytest.approx(0.75, abs=0.02)
    assert (first * second != 0).mean() == pytest.approx(0.25**2, abs=0.01)


def test_dropout_along_axes_drops_whole_slices(executor):
    oarlock.seed(0)
    x = np.ones((6, 7, 2, 3), "float32")
    results = [nn.Dropout2D()(x), functional.dropout(x, axis=[0, -3], mode="downscale_in_infer")]
    for result, kept in zip(executor.run(fetch_list=results), (2, 1), strict=True):
        assert set(result.flat) == {0, kept}
        assert (result == result[:, :, :1, :1]).all()
        assert result.std(0).any() and result.std(1).any()


def test_alpha_dropout_keeps_the_moments_and_is_off_in_a_test(executor):
    oarlock.seed(0)
    x = np.random.default_rng(0).normal(size=20000).astype("float32")
    y = nn.AlphaDropout(0.3)(x)
    (result,) = executor.run(fetch_list=[y])
    np.testing.assert_allclose([result.mean(), result.std()], [0, 1], atol=0.03)
    assert np.unique(result, return_counts=True)[1].max() / x.size == pytest.approx(0.3, abs=0.02)
    np.testing.assert_array_equal(executor.run(y.block.program.clone(for_test=True), fetch_list=[y])[0], x)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: nn.BatchNorm2D(6)(x), ValueError, "BatchNorm2D must have 4 axes"),
        (lambda x: nn.BatchNorm1D(5)(x), ValueError, r"must have shape \[6\], but it is float32\[5\]"),
        (lambda x: functional.batch_norm(x, None, None), ValueError, "needs running_mean"),
        (lambda x: functional.group_norm(x, 4), ValueError, "6 channels .* do not divide into 4 groups"),
        (lambda x: functional.layer_norm(x, 4, np.ones(3)), ValueError, r"an element for each of \[4\]"),
        (lambda x: functional.instance_norm(x, use_input_stats=False), NotImplementedError, "batch_norm"),
        (lambda x: static.nn.layer_norm(x), ValueError, "must be known"),
        (lambda x: functional.dropout(x, inplace=True), NotImplementedError, "inplace"),
    ],
)
def test_mistakes_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build(static.data("x", [None, 6, None]))
