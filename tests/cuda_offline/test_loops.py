"""Loops of a known count on the emulated GPU: their results, and what they cost the host."""

import signal

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.fluid import profiler
from oarlock.graph.ops.loops import append_scan
from oarlock.kernels.gpu import loops
from support.emulated_gpu.costs import counting
from support.emulated_gpu.emulated_cupy import Graph
from support.small_programs import start, tensor

REFERENCE = static.Executor(oarlock.CPUPlace(), mode="reference")


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a few dozen iterations a long loop."""
    monkeypatch.setattr(loops, "MOST_UNROLLED", 40)
    monkeypatch.setattr(loops, "CHUNK_LAUNCHES", 20)


def assert_as_on_the_cpu(executor, feed, fetches, runs=3):
    """Returns the costs of the last run."""
    expected = REFERENCE.run(feed=feed, fetch_list=fetches)
    for _ in range(runs):
        with counting() as counts:
            results = executor.run(feed=feed, fetch_list=fetches, return_numpy=False)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(np.array(result), wanted, rtol=1e-4, atol=1e-5)
    return counts


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def test_a_recurrent_layer_and_its_gradient_are_one_graph_or_a_few_chunks(executor, request):
    x, layer = static.data("x", [2, None, 3]), nn.SimpleRNN(3, 4, direction="bidirect")
    outputs, last = layer(x)
    fetches = [outputs, last, *static.gradients((outputs * outputs).sum(), layer.parameters()[:2])]
    start(REFERENCE)
    counts = assert_as_on_the_cpu(executor, {"x": random(2, 35, 3)}, fetches)
    # The launches are the upload and the control block.
    assert counts == {"launches": 2, "replays": 1}
    request.getfixturevalue("small_chunks")
    for steps in (47, 60):
        counts = assert_as_on_the_cpu(executor, {"x": random(2, steps, 3)}, fetches)
        assert counts.keys() == {"launches", "replays"}


def test_nested_loops_of_any_lengths(executor, small_chunks):
    x, weight = static.data("x", [None, None, 2, 3]), static.data("weight", [3, 3])

    def inner(carried, slices):
        following = oarlock.tanh(carried[0] + slices[0] @ weight)
        return [following], [following @ weight]

    def outer(carried, slices):
        return append_scan(inner, carried, slices, reverse=True)

    (last,), (stacked,) = append_scan(outer, [oarlock.zeros([2, 3])], [x])
    for lengths in [(3, 2), (2, 33), (33, 2), (4, 0)]:
        feed = {"x": random(*lengths, 2, 3), "weight": random(3, 3) / 2}
        assert "waits" not in assert_as_on_the_cpu(executor, feed, [last, stacked])
    with profiler.profiler("All", None, None):
        assert_as_on_the_cpu(executor, feed | {"x": random(3, 4, 2, 3)}, [last, stacked], runs=1)


@pytest.fixture
def summing(executor):
    """Adds 1 to an element of some state, and then sums `count` elements of a table that follow from it."""
    marks = static.create_global_var([4], 0.0, "float32", persistable=True, name="marks")
    marks[1] = marks[1] + 1
    table, count = static.data("table", [None]) + marks[1], static.data("count", [], "int64")
    _, total = static.nn.while_loop(
        lambda i, _: i < count, lambda i, total: (i + 1, total + table[i]), [0, oarlock.zeros([])]
    )
    start(REFERENCE)

    def run(count, length):
        feed = {"table": np.zeros(length, "float32"), "count": np.array(count)}
        return executor.run(feed=feed, fetch_list=[total])[0]

    return run


def test_a_million_iterations_cost_one_small_graph(summing, monkeypatch):
    sizes = set()
    monkeypatch.setattr(Graph, "replay", lambda graph, stream: sizes.add(len(graph.nodes)))
    with counting() as counts:
        summing(10**6, 10**6)
    assert counts["captures"] == counts["waits"] == 1 and max(sizes) <= loops.CHUNK_LAUNCHES
    assert counts["launches"] < 3 * loops.CHUNK_LAUNCHES and counts["replays"] < 10**6 / 50


def test_a_bad_index_ends_an_endless_loop_and_changes_no_state(summing):
    with pytest.raises(IndexError, match="index 300 "):
        summing(2**60, 300)
    assert summing(5, 300) == 5 and np.array(tensor("marks")).tolist() == [0, 1, 0, 0]


def test_a_signal_stops_a_long_loop_and_leaves_a_whole_step(summing, small_chunks, monkeypatch):
    replay, signals, handled = Graph.replay, [signal.SIGALRM, signal.SIGINT], []

    def replay_and_signal(graph, stream):
        replay(graph, stream)
        signal.raise_signal(signals[-1])

    monkeypatch.setattr(Graph, "replay", replay_and_signal)
    with pytest.raises(KeyboardInterrupt):
        summing(2**60, 1000)
    assert not np.array(tensor("marks")).any()
    # If the handler returns, the step starts again, and that signal does not stop it a second time.
    signals.pop()
    previous = signal.signal(signal.SIGALRM, lambda *_: handled.append(True))
    try:
        assert summing(100, 100) == 100
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert handled and np.array(tensor("marks")).tolist() == [0, 1, 0, 0]


def test_training_on_large_device_arrays_captures_nothing_more(executor):
    """They are too large to stage, so the two matmuls that read them stay outside the graphs."""
    x = static.data("x", [1100, 1000])
    loss = oarlock.tanh(static.nn.fc(oarlock.tanh(static.nn.fc(x, 2)), 2)).mean()
    oarlock.optimizer.SGD(0.1).minimize(loss)
    start(REFERENCE)
    context = oarlock.DeviceContextPool.instance().get(executor.place)
    first, second, third = (context.to_device(random(1100, 1000)) for _ in range(3))
    losses = []
    for each in (first, second, third):
        with counting() as counts:
            losses += executor.run(feed={"x": each}, fetch_list=[loss], return_numpy=False)
    assert counts == {"launches": 3, "replays": 2}
    assert np.all(np.diff([*map(np.array, losses)]) < 0)
