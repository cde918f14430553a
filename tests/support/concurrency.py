"""Running a test's functions in threads and in forked children, with no way to hang for good."""

import contextlib
import multiprocessing
import sys
import threading
import time
from concurrent.futures import Future

import numpy as np

import oarlock
from oarlock import static
from support.uncompiled import uncompiled_copy

PATIENCE = 60


def in_thread(function, *arguments):
    """A future of the call. The thread is a daemon, so a deadlock fails the test and no more."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def together(count, function):
    """`function(number)` in that many threads, which start at once and switch as often as they can."""
    start, interval = threading.Barrier(count), sys.getswitchinterval()

    def call(number):
        start.wait(PATIENCE)
        return function(number)

    sys.setswitchinterval(1e-5)
    try:
        return [future.result(PATIENCE) for future in [in_thread(call, number) for number in range(count)]]
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def repeating(function):
    """Another thread calls the function again and again. The `with` block begins after the first call."""
    has_begun, is_over = threading.Event(), threading.Event()

    def repeat():
        while not is_over.is_set():
            try:
                function()
            finally:
                has_begun.set()

    future = in_thread(repeat)
    try:
        assert has_begun.wait(PATIENCE)
        yield
    finally:
        is_over.set()
        future.result(PATIENCE)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


@contextlib.contextmanager
def held_by_another_thread(lock, is_writer=True):
    """For a scope's lock, that thread stands for a step that is under way."""
    is_held, is_over = threading.Event(), threading.Event()
    holder = in_thread(lock.call, is_writer, lambda: is_held.set() or is_over.wait(PATIENCE))
    try:
        assert is_held.wait(PATIENCE)
        yield
    finally:
        is_over.set()
        assert holder.result(PATIENCE)


def waiting(lock):
    """How many requests for a reader-writer lock have yet to be granted."""
    return list(lock._live_requests().values()).count(False)


def in_child(function):
    """What the function returns in a forked child."""
    with contextlib.ExitStack() as stack:
        ours, theirs = map(stack.enter_context, multiprocessing.Pipe())
        child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
        child.start()
        stack.callback(child.join)
        stack.callback(child.kill)
        theirs.close()
        assert ours.poll(PATIENCE), "the child hangs"
        return ours.recv()


class Counters:
    """Two large pieces of state that every step raises by one, in different kernels, and a reader of both."""

    SIDE = 256

    def __init__(self, executor, splits_step=False):
        self._executor, self._scope = executor, static.global_scope()
        self.training = static.default_main_program()
        first, second = (
            static.create_global_var([self.SIDE, columns], 0.0, "float32", persistable=True)
            for columns in (self.SIDE, self.SIDE + 1)
        )
        x = static.data("x", [2, self.SIDE])
        self._seen = [x @ first / self.SIDE, x @ second / self.SIDE]
        self.inference = self.training.clone(for_test=True)
        self.names = [first.name, second.name]
        # With an uncompiled op, the step has several segments and one write that is not in place.
        self._count = oarlock.assign(uncompiled_copy(first + 1) if splits_step else first + 1, first)[0, 0]
        oarlock.assign(second + 1, second)
        executor.run(static.default_startup_program())

    def step(self):
        return int(self._executor.run(self.training, fetch_list=[self._count], scope=self._scope)[0])

    def seen(self):
        """The values that a run finds in the state, through prepacked weights. A whole step has one."""
        feed = {"x": np.ones((2, self.SIDE), "float32")}
        return set(np.hstack(self._executor.run(self.inference, feed, self._seen, scope=self._scope)).flat)
