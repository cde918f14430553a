"""Ctrl-C stops a run before its end, and leaves the state of a whole step."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import static
from oarlock.executor.planner.pipeline import MODES
from oarlock.executor.profiler.events import Recording
from oarlock.kernels.cpu.runtime import tasks
from oarlock.kernels.cpu.runtime.workers import runtime
from oarlock.nn import functional
from support.concurrency import PATIENCE, Counters, in_thread, repeating, wait_until, waiting
from support.small_programs import counter, start, tensor

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals that a process can send itself")


@pytest.fixture(autouse=True)
def usual_handler():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def interrupted_in_native_code():
    """Another thread sends SIGINT once the main one has stood still in a run, which takes the GIL."""
    main, seen = threading.get_ident(), []

    def stands_still():
        frame = sys._current_frames()[main]
        seen.append((frame.f_code, frame.f_lasti))
        return (
            frame.f_code.co_name in ("_launch", "_run_fast", "update", "run") and seen[-5:] == seen[-1:] * 5
        )

    def send():
        wait_until(stands_still)
        signal.pthread_kill(main, signal.SIGINT)

    sender = in_thread(send)
    try:
        yield
    finally:
        sender.result(PATIENCE)


class LongStep:
    """Counts its runs in place. Its size is doubled until it takes several times a signal check's period."""

    def __init__(self, has_other_write=False, writes_window_first=False):
        self._executor, x = static.Executor("cpu"), static.data("x", [None, 256])
        if writes_window_first:
            window = static.create_global_var([3], 0.0, "float32", True, name="window")
            window[1] += 1
            x = x + window[0]
        for _ in range(40):
            x = x @ oarlock.full([256, 256], 1 / 256)
        self._fetches = [x.mean() + counter()]
        if has_other_write:
            oarlock.assign(self._fetches[0], static.create_global_var([2], 0.0, "float32", True, name="last"))
        start(self._executor)
        self._rows, self.count = 64, 0
        while True:
            self._rows *= 2
            began = time.thread_time()
            self.run()
            if self.count > 3 and time.thread_time() - began > 0.15:
                return

    def run(self):
        feed = {"x": np.ones((self._rows, 256), "float32")}
        (value,) = self._executor.run(feed=feed, fetch_list=self._fetches)
        self.count += 1
        assert_array_equal(value, [1 + self.count] * 2)


@pytest.mark.parametrize("way", ["fast", "general", "profiled"])
def test_a_long_segment_stops_before_its_state_is_written(way, thread_setting, request):
    oarlock.set_num_threads(2)
    step = LongStep(has_other_write=way == "general")
    if way == "profiled":
        (recording := Recording(False)).start()
        request.addfinalizer(recording.stop)
    with pytest.raises(KeyboardInterrupt), interrupted_in_native_code():
        step.run()
    assert_array_equal(tensor("count"), [step.count] * 2)
    assert not static.global_scope().lock._live_requests() and not runtime()._mailboxes[:, 0].any()
    step.run()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_does_not_raise_runs_at_once_and_may_run_programs(thread_setting):
    oarlock.set_num_threads(2)
    step, seen = LongStep(), []
    with static.program_guard(reader := static.Program()):
        count = reader.global_block().create_var("count", [2], persistable=True) * 1
    signal.signal(signal.SIGINT, lambda *_: seen.extend(static.Executor("cpu").run(reader, {}, [count])))
    with interrupted_in_native_code():
        step.run()
    assert_array_equal(seen, [[step.count - 1] * 2])


@pytest.mark.parametrize("has_other_write", [False, True], ids=["fast", "general"])
def test_ctrl_c_undoes_a_window_that_was_written_early(has_other_write, thread_setting):
    oarlock.set_num_threads(2)
    step = LongStep(has_other_write, writes_window_first=True)
    with pytest.raises(KeyboardInterrupt), interrupted_in_native_code():
        step.run()
    assert_array_equal([*np.array(tensor("count")), np.array(tensor("window"))[1]], [step.count] * 3)

    seen = []
    signal.signal(
        signal.SIGINT, lambda *_: seen.extend([*np.array(tensor("count")), np.array(tensor("window"))[1]])
    )
    with interrupted_in_native_code():
        step.run()
    assert_array_equal(seen, [step.count - 1] * 3)
    assert_array_equal(tensor("window"), [0, step.count, 0])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kind", ["product", "sum"])
def test_one_huge_kernel_stops(kind, threads, thread_setting):
    """Each would take many seconds, after which the count would go up."""
    oarlock.set_num_threads(threads)
    x = static.data("x", [None, None])
    flat = x.reshape([-1])
    total = (x @ x).max() if kind == "product" else (flat[::64].unsqueeze(1) * flat[::64]).tanh().sum()
    executor, fetches = static.Executor("cpu"), [total + counter()]
    start(executor)
    executor.run(feed={"x": np.zeros((16, 16), "float32")}, fetch_list=fetches)
    side = 8192 if kind == "product" else 3072
    with pytest.raises(KeyboardInterrupt), interrupted_in_native_code():
        executor.run(feed={"x": np.zeros((side, side), "float32")}, fetch_list=fetches)
    assert_array_equal(tensor("count"), [1, 1])


def test_kernels_that_are_cut_into_pieces_give_the_same_results(monkeypatch, thread_setting):
    oarlock.set_num_threads(2)
    monkeypatch.setattr(tasks, "MOST_CYCLES_FOR_A_CALL", 3000)
    random = np.random.default_rng(0)
    shapes = {"x": (37, 1700), "y": (1700, 1601), "row": (1, 40_001), "image": (2, 19, 21, 23)}
    feed = {name: random.integers(-2, 3, shape).astype("float32") for name, shape in shapes.items()}
    x, y, row, image = (static.data(name, shape) for name, shape in shapes.items())
    feed["index"], index = random.integers(0, 5, 37), static.data("index", [37], "int64")
    weight, filters = (oarlock.assign(each) for each in (feed["y"], feed["image"][:, :, :3, :3]))
    fetches = [
        *((x @ y).tanh(), x @ weight, y.T @ x.T, y.sum(), y.sum(0), y.max(1), x[:, :9].sum(0), row * 2 + 1),
        oarlock.index_add(oarlock.zeros([5, 1700]), index, 0, x),
        functional.conv2d(image, filters[0].unsqueeze(1), groups=19),
        functional.conv2d_transpose(image, filters.transpose([1, 0, 2, 3])),
    ]
    compiled, reference = (static.Executor("cpu", mode).run(None, feed, fetches) for mode in MODES)
    for value, expected in zip(compiled, reference, strict=True):
        assert_allclose(value, expected, rtol=1e-6)


def test_an_endless_loop_stops(executor):
    count, calls = counter(), itertools.count()
    limit = static.data("limit", [], "int64")

    def interrupt_once(_):
        if next(calls) == 3:
            threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()

    def body(number):
        static.py_func(interrupt_once, number, None)
        oarlock.assign(count + 1, count)
        return [number + 1]

    static.nn.while_loop(lambda number: number < limit, body, [oarlock.zeros([], "int64")])
    start(executor)
    with pytest.raises(KeyboardInterrupt):
        executor.run(feed={"limit": 10**6})
    assert_array_equal(executor.run(feed={"limit": 2}, fetch_list=[count]), [[3, 3]])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("splits_step", "calls_back"), [(False, False), (True, False), (False, True)])
def test_a_signal_at_any_call_of_a_step_leaves_it_whole(splits_step, calls_back, number, request):
    """Python handles signals where a function begins and where a built-in one returns. This tries each."""
    before = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, before))
    counters, outcomes = Counters(static.Executor("cpu"), splits_step), set()
    if calls_back:
        static.py_func(lambda: None, None, None)
    for moment in itertools.count():
        count, events = [counters.step() for _ in range(3)][-1], itertools.count()
        assert counters.seen() == {count}

        def send(frame, event, _, events=events, moment=moment):
            if event in ("call", "c_return") and next(events) == moment:
                signal.raise_signal(number)

        try:
            sys.setprofile(send)
            counters.step()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            sys.setprofile(None)
        (seen,) = counters.seen()
        assert (
            not static.global_scope().lock._live_requests()
            and np.array(tensor(counters.names[1])).max() == seen
        )
        outcomes.add(seen - count)
    assert outcomes == {0, 1}


def test_a_run_that_waits_for_the_lock_can_be_interrupted():
    counters, is_over, main = Counters(static.Executor("cpu")), threading.Event(), threading.get_ident()

    lock = static.global_scope().lock

    def block_and_interrupt(_):
        wait_until(lambda: waiting(lock))
        signal.pthread_kill(main, signal.SIGINT)
        assert is_over.wait(PATIENCE)

    blocker = in_thread(lock.call, True, block_and_interrupt, None)
    wait_until(lambda: lock._live_requests())
    with pytest.raises(KeyboardInterrupt):
        counters.step()
    is_over.set()
    blocker.result(PATIENCE)
    assert counters.step() == 1


def test_a_handler_that_saves_waits_with_the_run_that_it_interrupts():
    counters, main, saved = Counters(static.Executor("cpu")), threading.get_ident(), []
    first, second = map(tensor, counters.names)
    lock = static.global_scope().lock
    signal.signal(signal.SIGINT, lambda *_: saved.extend(counters.training.state_dict().values()))

    def step_with_a_signal_halfway(_):
        first.set(np.array(first) + 1)
        wait_until(lambda: waiting(lock))
        signal.pthread_kill(main, signal.SIGINT)
        wait_until(lambda: saved or waiting(lock) == 2)
        second.set(np.array(second) + 1)

    step = in_thread(lock.call, True, step_with_a_signal_halfway, None)
    wait_until(lambda: lock._live_requests())
    assert counters.step() == 2
    step.result(PATIENCE)
    assert [set(np.array(each).flat) for each in saved] == [{1}, {1}]


class LoopAfterWrite:
    """Writes a row of a cache, and then reads the cache in a native loop."""

    def __init__(self):
        self.cache = static.create_global_var([8, 4], 0, "float32", persistable=True)
        self.cache[3] = row = static.data("row", [4])
        limit, self._executor = static.data("limit", [], "int64"), static.Executor("cpu")
        _, self._total = static.nn.while_loop(
            lambda number, _: number < limit,
            lambda number, total: [number + 1, (total + self.cache.sum(0)).tanh()],
            [oarlock.zeros([], "int64"), row],
        )
        start(self._executor)
        for _ in range(5):
            self.run(1, 1)

    def run(self, iterations, value):
        feed = {"limit": np.array(iterations), "row": np.full(4, value, "float32")}
        self._executor.run(feed=feed, fetch_list=[self._total])

    def row(self):
        return np.array(self.cache.get_value())[3, 0]


@pytest.mark.parametrize("is_profiled", [False, True])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_any_signal_stops_a_loop_after_an_early_write_and_sees_it_undone(name, is_profiled, request):
    step, seen, number = LoopAfterWrite(), [], getattr(signal, name)

    def handler(*_):
        seen.append(step.row())
        raise TimeoutError

    before = signal.signal(number, handler)
    request.addfinalizer(lambda: signal.signal(number, before))
    if is_profiled:
        (recording := Recording(False)).start()
        request.addfinalizer(recording.stop)
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), number]).start()
    with pytest.raises(TimeoutError):
        step.run(2**62, 2)
    assert [*seen, step.row()] == [1, 1]


def test_a_periodic_signal_does_not_keep_such_a_step_from_ending(request):
    step, seen, main = LoopAfterWrite(), set(), threading.get_ident()
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.add(step.row()))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    with repeating(lambda: signal.pthread_kill(main, signal.SIGUSR1) or time.sleep(0.02)):
        step.run(3_000_000, 2)
    assert step.row() == 2 and seen <= {1, 2}
