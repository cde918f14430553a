"""Sums down the columns of a call's result, in its epilogue. NumPy in float64 gives the expected values."""

import contextlib
import os

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.kernels.cpu import compiler
from oarlock.kernels.cpu.runtime import tasks
from oarlock.nn import functional
from support.guarded_memory import SHAPES, guard_pages, vectors_like


@pytest.fixture
def fused_sums(monkeypatch, thread_setting):
    """The number of sums in each epilogue that has been compiled with any."""
    split, counts = compiler.split_column_sums, []

    def recording(nest):
        counts.append(len(nest.passes()[0][0]))
        return split(nest)

    monkeypatch.setattr(compiler, "split_column_sums", recording)
    oarlock.set_num_threads(3)
    return counts


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


@pytest.mark.parametrize("vectors", SHAPES)
@pytest.mark.parametrize("columns", [3, 203])
def test_a_matmul_sums_its_columns(fused_sums, vectors, columns):
    x, matrix = static.data("x", [None, 40]), static.data("matrix", [40, columns])
    active = functional.relu(x @ matrix)
    fetches, executor = (
        [active, active.sum(0) * 2 + matrix[0], (active * active).sum(0)],
        static.Executor("cpu"),
    )
    with vectors_like(vectors), guard_pages() if os.name == "posix" else contextlib.nullcontext():
        for rows in (0, 1, 2, 33, 1001):
            feed = {"x": normal(rows, 40), "matrix": normal(40, columns)}
            exact = np.maximum(feed["x"].astype("float64") @ feed["matrix"], 0)
            expected = [exact, exact.sum(0) * 2 + feed["matrix"][0], (exact**2).sum(0)]
            for value, each in zip(executor.run(feed=feed, fetch_list=fetches), expected, strict=True):
                np.testing.assert_allclose(value, each, rtol=1e-5, atol=1e-4)
    assert fused_sums == [2]


def test_a_task_that_runs_in_pieces_keeps_its_sums(fused_sums, monkeypatch):
    monkeypatch.setattr(tasks, "MOST_CYCLES_FOR_A_CALL", 10_000)
    x, matrix = static.data("x", [None, 8]), static.data("matrix", [8, 1600])
    feed = {"x": normal(300, 8).round(), "matrix": normal(8, 1600).round()}
    (total,) = static.Executor("cpu").run(feed=feed, fetch_list=[(x @ matrix).sum(0)])
    np.testing.assert_array_equal(total, (feed["x"] @ feed["matrix"]).sum(0))
    assert fused_sums == [1]


def test_a_call_that_is_only_added_to_the_sums_is_not_their_head(fused_sums):
    x, vector = static.data("x", [40, 16]), static.data("vector", [1, 40])
    feed = {"x": normal(40, 16), "vector": normal(1, 40)}
    (value,) = static.Executor("cpu").run(feed=feed, fetch_list=[(vector @ x) * 2 + x.sum(0, keepdim=True)])
    np.testing.assert_allclose(value, feed["vector"] @ feed["x"] * 2 + feed["x"].sum(0), atol=1e-4)
    assert not fused_sums


def test_equal_epilogues_may_be_followed_by_work_on_different_sizes(fused_sums):
    """Only the mean reads the open number of rows, which is one more argument of its epilogue."""
    x, first, second = static.data("x", [None, 8]), static.data("a", [8, 8]), static.data("b", [8, 8])
    feed = {"x": normal(12, 8), "a": normal(8, 8), "b": normal(8, 8).T}
    values = static.Executor("cpu").run(feed=feed, fetch_list=[(x @ first).sum(0), (x @ second).mean(0)])
    expected = [(feed["x"] @ feed["a"]).sum(0), (feed["x"] @ feed["b"]).mean(0)]
    np.testing.assert_allclose(values, expected, atol=1e-4)
    assert fused_sums == [1, 1]


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (1e4, 1), (-3e5, 10), (1e25, 1e18), (1000.1, 0)])
def test_batch_norm_keeps_the_variance_beside_a_large_mean(fused_sums, is_fused, mean, deviation):
    x = static.data("x", [None, 5])
    stored = [static.create_global_var([5], 0, "float32", persistable=True) for _ in range(2)]
    source = x @ static.data("identity", [5, 5]) if is_fused else x
    functional.batch_norm(source, *stored, training=True, momentum=0, data_format="NC")
    executor, values = static.Executor("cpu"), normal(20_000, 5) * deviation + mean
    executor.run(static.default_startup_program())
    feed = {"x": values, "identity": np.eye(5, dtype="float32")} if is_fused else {"x": values}
    found_mean, variance = executor.run(feed=feed, fetch_list=stored)
    exact = values.astype("float64")
    np.testing.assert_allclose(found_mean, exact.mean(0), rtol=1e-7)
    bound = 1e-14 * mean**2
    np.testing.assert_allclose(variance, exact.var(0), rtol=1e-7, atol=bound)
    assert (variance >= 0).all()
    assert fused_sums == [2] * is_fused


def test_a_separable_block_sums_only_in_epilogues(fused_sums):
    """Each of the three norms has its statistics there, and the first two the sums of their gradients."""
    x, layers = static.data("x", [None, 4, 32, 32]), []
    for inputs, outputs, size, stride, groups in [(4, 20, 1, 1, 1), (20, 20, 3, 2, 20), (20, 6, 1, 1, 1)]:
        convolution = nn.Conv2D(inputs, outputs, size, stride, size // 2, groups=groups, bias_attr=False)
        layers += [convolution, nn.BatchNorm2D(outputs), nn.Tanh()]
    block, feed = nn.Sequential(*layers), {"x": normal(3, 4, 32, 32)}
    trained = [each for each in block.parameters() if not each.stop_gradient]
    fetches = static.gradients((block(x) - 1).square().mean(), trained)
    compiled, reference = (static.Executor("cpu", mode=mode) for mode in ("compiled", "reference"))
    compiled.run(static.default_startup_program())
    found, expected = (each.run(feed=feed, fetch_list=fetches) for each in (compiled, reference))
    for value, each in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, each, atol=1e-4 * np.abs(each).max())
    assert fused_sums == [2] * 5


def test_the_widest_vectors_stay_within_the_partial_sums(fused_sums):
    """A slow formula on long rows takes the most lanes."""
    x, matrix = static.data("x", [None, 8]), static.data("matrix", [8, 130])
    active, feed = (x @ matrix * 0.1).exp(), {"x": normal(2000, 8), "matrix": normal(8, 130)}
    with vectors_like("avx512"), guard_pages() if os.name == "posix" else contextlib.nullcontext():
        values = static.Executor("cpu").run(feed=feed, fetch_list=[active.sum(0), (active * 2).sum(0)])
    exact = np.exp(feed["x"].astype("float64") @ feed["matrix"] * 0.1).sum(0)
    np.testing.assert_allclose(values, [exact, exact * 2], rtol=1e-5)
    assert fused_sums == [2]
