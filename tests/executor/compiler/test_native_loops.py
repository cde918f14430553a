"""Loops whose sizes or length seem to need the host: which of them run natively, and that all stay exact."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import static
from oarlock.kernels.cpu.compiler import CPUExecutable
from oarlock.static.nn import cond, while_loop
from support.small_programs import counter, start, tensor

RANDOM = np.random.default_rng(0)


def zero():
    return oarlock.zeros([], "int64")


def trainable(name, shape):
    x = static.data(name, shape, "float64")
    x.stop_gradient = False
    return x


@pytest.fixture
def run(monkeypatch):
    """Returns the results, which it compares with reference mode's, and the number of native calls."""
    calls, native = [], CPUExecutable.run
    monkeypatch.setattr(CPUExecutable, "run", lambda *given: calls.append(None) or native(*given))

    def run(fetches, **feed):
        calls.clear()
        found = static.Executor("cpu").run(feed=feed, fetch_list=fetches)
        expected = static.Executor("cpu", mode="reference").run(feed=feed, fetch_list=fetches)
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-10, strict=True)
        return found, len(calls)

    return run


# Each takes the tensor, the counter, a fed width of 4, and a table that holds 0, 1, 2, ...
WINDOWS = {
    "plain": lambda x, i, width, table: x[i : i + 4],
    "scaled": lambda x, i, width, table: x[4 * (i // 4) : 4 * (i // 4 + 1)],
    "stepped": lambda x, i, width, table: x[i : i + 4 : 3],
    "fed width": lambda x, i, width, table: x[i : i + width],
    "looked up": lambda x, i, width, table: x[(at := table[i]) : at + 4],
    "last axis": lambda x, i, width, table: x.T[:, i : i + 4].T,
}


@pytest.mark.parametrize("length", [24, None])
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_a_window_at_a_computed_position_is_native_unless_it_is_cut_short(run, window, length):
    x, table = trainable("x", [length, 3]), static.data("table", [30], "int64")
    first, end, width = (static.data(name, [], "int64") for name in ("first", "end", "width"))

    def body(i, total):
        return i + 1, total + window(x, i, width, table).square().sum(0)

    _, total = while_loop(lambda i, _: i < end, body, [first, oarlock.zeros([3], "float64")])
    fetches = [total, *static.gradients(total.sum(), x)]
    feed = {"x": (given := RANDOM.normal(size=(24, 3))), "table": np.arange(30), "width": 4}
    for begin, stop, is_whole in [(0, 21, True), (0, 28, False), (-6, 3, False), (2, 9, True)]:
        (found, _), calls = run(fetches, first=begin, end=stop, **feed)
        parts = (window(given, i, 4, feed["table"]) for i in range(begin, stop))
        assert_allclose(found, sum(np.square(each).sum(0) for each in parts))
        assert (calls == 1) == is_whole


def test_a_window_is_written_and_read_under_a_branch_natively(run):
    x, end = trainable("x", [40, 3]), static.data("end", [], "int64")

    def body(i, rows):
        rows[i : i + 4] = cond(i % 8 == 0, lambda: x[i : i + 4].sin(), lambda: 2 * x[i : i + 4])
        return i + 4, rows

    _, rows = while_loop(lambda i, _: i < end, body, [zero(), oarlock.zeros_like(x)])
    fetches, given = [rows, *static.gradients(rows.square().sum(), x)], RANDOM.normal(size=(40, 3))
    (found, _), calls = run(fetches, x=given, end=40)
    assert_allclose(found, np.where(np.arange(40)[:, None] % 8 < 4, np.sin(given), 2 * given))
    assert calls == 1
    run(fetches, x=given, end=48)


def test_a_window_of_which_only_the_length_is_used_is_still_cut_short(run):
    x = static.data("x", [None])
    first = [zero(), zero(), oarlock.zeros([4])]
    _, total, _ = while_loop(
        lambda i, *_: i < 12, lambda i, n, y: (i + 4, n + oarlock.shape(x[i : i + 4])[0], y), first
    )
    _, last = while_loop(lambda i, _: i < 12, lambda i, _: (i + 4, x[i : i + 4]), [zero(), x[:4]])
    for length in (12, 10):
        assert run([total], x=np.ones(length, "float32"))[0] == [length]
        assert run([oarlock.shape(last)[0]], x=np.ones(length, "float32"))[0] == [length - 8]


@pytest.mark.arm
def test_state_changes_once_if_a_window_is_cut_short_and_not_at_all_after_an_error():
    rows = static.create_global_var([10], 0.0, "float32", persistable=True, name="rows")
    end, probe = (static.data(name, [], "int64") for name in ("end", "probe"))
    count, executor = counter(), static.Executor("cpu")

    def body(i):
        rows[i : i + 4] = rows[i : i + 4] + 1 + 0 * rows[probe]
        return i + 4

    while_loop(lambda i: i < end, body, [zero()])
    start(executor)
    for stop in (8, 8, 8, 8, 8, 12):
        executor.run(feed={"end": stop, "probe": 0}, fetch_list=[count])
    with pytest.raises(IndexError, match="index 10 is out of range"):
        executor.run(feed={"end": 8, "probe": 10}, fetch_list=[count])
    assert_array_equal(tensor("rows"), [6] * 8 + [1] * 2)
    assert_array_equal(tensor("count"), [6, 6])


def test_a_state_that_is_fed_apart_from_its_sequence_is_trained_natively(run):
    x, state = trainable("x", [20, None, 2]), trainable("state", [None, 2])
    _, last = while_loop(lambda i, _: i < 20, lambda i, y: (i + 1, (y + x[i]).tanh()), [zero(), state])
    fetches = [last, *static.gradients(last.sum(), [x, state])]
    for batch, rows in [(5, 5), (5, 1), (1, 1), (3, 3)]:
        _, calls = run(fetches, x=RANDOM.normal(size=(20, batch, 2)), state=RANDOM.normal(size=(rows, 2)))
        assert (calls == 1) == (batch == rows)


@pytest.mark.arm
def test_a_small_solver_is_trained_natively(run):
    x = trainable("x", [None])
    (root,) = while_loop(lambda y: (y * y - x).abs().max() > 1e-12, lambda y: (y + x / y) / 2, [x + 1])
    found, calls = run([root, *static.gradients(root.sum(), x)], x=np.float64([4, 10000, 9] * 10))
    assert_allclose(found, [[2, 100, 3] * 10, [1 / 4, 1 / 200, 1 / 6] * 10])
    assert calls == 2  # One counts the iterations.


@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize(
    ("goes_on", "step", "is_counted"),
    [
        (lambda i, n: i < n, 1, True),
        (lambda i, n: i <= n, 3, True),
        (lambda i, n: n > i + 2, 2, True),
        (lambda i, n: i > n, -2, True),
        (lambda i, n: i >= n, -1, True),
        (lambda i, n: 2 * i < n, 1, False),
        (lambda i, n: i < n - i, 1, False),
        (lambda i, n: (i < n) & (i != 4), 1, False),
    ],
)
def test_a_trained_loop_with_a_plain_counter_needs_no_count(run, goes_on, step, is_counted, dtype):
    x, (first, bound) = trainable("x", []), (static.data(name, [1], dtype) for name in ("first", "bound"))
    _, y = while_loop(lambda i, _: goes_on(i, bound), lambda i, y: (i + step, y * x), [first, x])
    (slope,) = static.gradients(y, x)
    for begin, end in [(0, 9), (9, 0), (3, 3), (-4, 7), (2, -5)]:
        times = next(n for n in range(99) if not goes_on(begin + n * step, end))
        found, calls = run([slope], x=2.0, first=np.array([begin], dtype), bound=np.array([end], dtype))
        assert found == [(times + 1) * 2**times]
        assert (calls == 1) == is_counted


def test_a_counter_may_cross_more_than_half_the_range_of_int64(run):
    x, (first, bound) = trainable("x", []), (static.data(name, [], "int64") for name in ("first", "bound"))
    _, y = while_loop(lambda i, _: i < bound, lambda i, y: (i + 2**61, y * x), [first, x])
    assert run(static.gradients(y, x), x=2.0, first=-(2**62), bound=2**62)[0] == [5 * 2**4]


@pytest.mark.parametrize(
    "goes_on", [lambda i: i < 10**14, lambda i: i >= 0, lambda i: i != -1], ids=["far", "away", "never"]
)
def test_a_trained_loop_that_runs_off_its_tensor_fails_there(goes_on):
    x = trainable("x", [5, 2])
    _, y = while_loop(lambda i, _: goes_on(i), lambda i, y: (i + 1, y * x[i]), [zero(), x[0]])
    with pytest.raises(IndexError, match=r"(?s)index 5 is out of range.*y \* x\[i\]"):
        static.Executor("cpu").run(feed={"x": np.ones((5, 2))}, fetch_list=static.gradients(y.sum(), x))


@pytest.mark.parametrize("length", [6, None])
def test_a_window_that_is_far_longer_than_its_axis_gets_no_memory(run, length):
    x = static.data("x", [length], "float64")
    first = [zero(), oarlock.zeros([], "float64")]
    _, total = while_loop(lambda i, _: i < 6, lambda i, y: (i + 1, y + x[i : i + 2**36].sum()), first)
    assert run([total], x=np.ones(6))[0] == [6 + 5 + 4 + 3 + 2 + 1]
