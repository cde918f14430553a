"""A run like the last takes the fast path, and any difference in the request must lead off it."""

import gc
import weakref

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.runtime.runner import Runner
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.kernels.tensor import Tensor

X, Y = np.float32([1, 2]), np.float32([10, 30])


class Warm:
    """`x - y + count` and `x * y`, after enough equal runs for a fast path to be made."""

    def __init__(self):
        x, y = static.data("x", [None]), static.data("y", [None])
        self.count = static.create_global_var([1], 0, "float32", persistable=True, name="count")
        self.scaled = oarlock.scale(x - y + self.count, 1.0)
        self.product, self.executor = x * y, static.Executor("cpu")
        self.executor.run(static.default_startup_program())
        self.feed, self.fetches = {"x": X, "y": Y}, [self.scaled]
        self.repeat()

    def run(self, **changes):
        return self.executor.run(**{"feed": self.feed, "fetch_list": self.fetches, **changes})

    def repeat(self, expected=X - Y):
        for _ in range(5):
            np.testing.assert_array_equal(self.run(), [expected])


@pytest.fixture
def warm():
    return Warm()


@pytest.fixture
def general_runs(monkeypatch):
    """Gets an entry for each run that takes the general path."""
    runs, new_frame = [], Runner.new_frame
    monkeypatch.setattr(Runner, "new_frame", lambda *given: runs.append(None) or new_frame(*given))
    return runs


def test_a_repeated_run_takes_the_fast_path(warm, general_runs):
    np.testing.assert_array_equal(warm.run(feed={"x": Y, "y": X}, fetch_list=[warm.scaled]), [Y - X])
    assert not general_runs


def test_writes_to_another_scope_leave_it_on_the_fast_path(warm, general_runs):
    for count in range(3):
        (other := static.Scope()).var("count").get_tensor().set(np.float32([count]), "cpu")
        other.erase(["count"])
        del other
        warm.repeat()
    assert not general_runs


def test_an_odd_batch_costs_one_general_run(warm, general_runs):
    np.testing.assert_array_equal(warm.run(feed={"x": X[:1], "y": Y[:1]}), [[-9]])
    warm.repeat()
    assert len(general_runs) == 1


def test_fetches_come_in_the_order_asked_for(warm, general_runs):
    for fetches, expected in (
        ([warm.scaled, warm.product], [X - Y, X * Y]),
        ([warm.product, warm.scaled], [X * Y, X - Y]),
    ):
        for _ in range(6):
            np.testing.assert_array_equal(warm.run(fetch_list=fetches), expected)
    assert len(general_runs) == 6


def test_a_program_with_a_schedule_takes_the_fast_path(general_runs):
    weight = static.create_parameter([2], "float32", default_initializer=oarlock.nn.initializer.Constant(0))
    schedule, executor = oarlock.optimizer.lr.ExponentialDecay(1.0, 0.5), static.Executor("cpu")
    oarlock.optimizer.SGD(schedule).minimize((weight * static.data("x", [2])).sum())
    executor.run(static.default_startup_program())
    general_runs.clear()
    for _ in range(10):
        executor.run(feed={"x": X})
        schedule.step()
    np.testing.assert_array_equal(weight.get_value(), -X * sum(0.5**step for step in range(10)))
    assert len(general_runs) == 3


def test_a_new_thread_count_ends_the_fast_path_until_another_is_made(thread_setting, warm, general_runs):
    oarlock.set_num_threads(oarlock.get_num_threads() + 1)
    warm.repeat()
    assert len(general_runs) == 3


@pytest.mark.parametrize("count", [None, 1, 5])
def test_an_executor_keeps_its_own_thread_count(thread_setting, warm, monkeypatch, count):
    counts, bind = [], SegmentStep._bind
    monkeypatch.setattr(SegmentStep, "_bind", lambda *given: counts.append(given[2]) or bind(*given))
    oarlock.set_num_threads(3)
    warm.executor = static.Executor("cpu", num_threads=count)
    warm.feed = {"x": X[:1], "y": Y[:1]}
    warm.repeat((X - Y)[:1])
    assert counts == [count or 3]
    assert oarlock.get_num_threads() == 3
    with pytest.raises(ValueError, match="at least 1"):
        static.Executor("cpu", num_threads=0)


def test_feeds_go_by_name(warm):
    np.testing.assert_array_equal(warm.run(feed={"y": X, "x": Y}), [Y - X])
    for feed in ({"x": X}, {"x": X, "z": Y}, {"x": X, "y": Y, "z": Y}):
        warm.repeat()
        with pytest.raises(ValueError, match=r"'[yz]'"):
            warm.run(feed=feed)


def test_a_fetch_list_may_be_changed_in_place(warm):
    warm.fetches[0] = warm.product
    warm.repeat(X * Y)
    warm.fetches.append(warm.scaled)
    np.testing.assert_array_equal(warm.run(), [X * Y, X - Y])
    warm.fetches[:] = [inner := [warm.scaled]]
    warm.repeat()
    inner[0] = warm.product
    warm.repeat(X * Y)


def test_each_scope_has_its_own_state(warm):
    for count in range(4):
        (scope := static.Scope()).var("count").get_tensor().set(np.float32([count]), "cpu")
        for _ in range(3):
            np.testing.assert_array_equal(warm.run(scope=scope), [X - Y + count])
        with static.scope_guard(scope):
            warm.repeat(X - Y + count)
        warm.repeat()


def test_a_changed_program_or_state_is_seen(warm):
    warm.scaled.op._set_attr("scale", 2.0)
    warm.repeat(2 * (X - Y))
    static.global_scope().find_var("count").get_tensor().set(np.float32([1]), "cpu")
    warm.repeat(2 * (X - Y + 1))


def test_the_other_arguments_still_count(warm):
    assert isinstance(warm.run(return_numpy=False)[0], Tensor)
    for change in ({"use_prune": True}, {"return_merged": False}, {"scope": 0}):
        warm.repeat()
        with pytest.raises((NotImplementedError, TypeError), match=next(iter(change))):
            warm.run(**change)


def test_another_executor_keeps_its_own_options(warm):
    warm.feed = {"x": np.float32([np.inf, 0]), "y": np.float32([np.inf, 0])}
    warm.repeat([np.nan, 0])
    warm.executor = static.Executor("cpu", check_nan_inf=True)
    with pytest.raises(Exception, match="subtract"):
        warm.run()


def test_a_program_that_has_run_often_is_still_freed():
    with static.program_guard(program := static.Program()):
        warm = weakref.ref(Warm().scaled.block)
    del program
    gc.collect()
    assert warm() is None
