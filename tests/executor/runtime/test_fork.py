"""A forked child runs programs on the CPU, whatever its parent's other threads were doing."""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.profiler.events import Recording
from oarlock.executor.runtime.nan_flag import NAN_FLAG
from oarlock.graph import sizes, unique_name
from oarlock.graph.support import reader_writer_lock
from oarlock.graph.support.collector import collector_paused
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.graph.support.locks import FORK_LOCK
from oarlock.kernels import sweeper
from oarlock.kernels.cpu.codegen import jit
from oarlock.nn.initializer import Constant
from support.concurrency import (
    PATIENCE,
    Counters,
    held_by_another_thread,
    in_child,
    in_thread,
    repeating,
    wait_until,
)
from support.small_programs import counter, start, tensor

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def build_and_run(factor, scope=None):
    """Uses names, derived sizes, the generator, copies, the compiler and the workers."""
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(scope or static.Scope()),
    ):
        x = static.data("x", [None, 64])
        y = static.nn.fc(x[::2], 64, weight_attr=Constant(factor)) + oarlock.rand([1]).floor()
        executor = static.Executor(oarlock.SimulatedPlace(0))
        executor.run(static.default_startup_program())
        return float(executor.run(feed={"x": np.ones((1000, 64), "float32")}, fetch_list=[y.max()])[0])


def test_locks_that_another_thread_holds_are_free_in_the_child():
    scope, is_held, is_over = static.Scope(), threading.Event(), threading.Event()
    copies = oarlock.DeviceContextPool.instance().get(oarlock.SimulatedPlace(0)).copies
    threshold = gc.get_threshold()

    def hold():
        locks = (
            copies._lock,
            unique_name._lock,
            sizes._deriving,
            NAN_FLAG._lock,
            sweeper._lock,
        )
        with contextlib.ExitStack() as stack, scope.lock.reading():
            for each in (*locks, Recording._switch, collector_paused()):
                stack.enter_context(each)
            is_held.set()
            assert is_over.wait(PATIENCE)

    def child():
        Recording(False).start()
        return build_and_run(2, scope), gc.isenabled(), gc.get_threshold()

    build_and_run(1)
    holder = in_thread(hold)
    try:
        assert is_held.wait(PATIENCE)
        assert in_child(child) == (128, True, threshold)
    finally:
        is_over.set()
    holder.result(PATIENCE)


@pytest.mark.parametrize("lock", [FORK_LOCK, llvm.ffi.lib._lock], ids=["compiler", "llvmlite"])
def test_a_fork_waits_for_a_thread_that_is_inside_the_compiler(lock):
    is_held, finished = threading.Event(), []

    def hold():
        with lock:
            is_held.set()
            threading.Event().wait(0.1)
            finished.append(True)

    def child():
        jit._cache.clear()
        return finished, in_thread(build_and_run, 3).result(PATIENCE)

    in_thread(hold)
    assert is_held.wait(PATIENCE)
    assert in_child(child) == ([True], 192)


def test_a_child_has_whole_steps_while_other_threads_train_and_compile(thread_setting):
    oarlock.set_num_threads(3)
    counters, factors = Counters(static.Executor("cpu")), itertools.count()

    def compile_anew():
        jit._cache.clear()
        assert build_and_run(factor := next(factors)) == 64 * factor

    def child():
        (before,) = counters.seen()
        return [counters.step() - before for _ in range(4)], build_and_run(0.5)

    with repeating(counters.step), repeating(compile_anew):
        assert [in_child(child) for _ in range(5)] == [([1, 2, 3, 4], 32)] * 5


def test_a_fork_waits_past_its_time_limit_for_a_loop_that_has_written_a_window(monkeypatch):
    monkeypatch.setattr(reader_writer_lock, "_MOST_SECONDS_BEFORE_A_FORK", 1)
    window = static.create_global_var([2], 0, "int64", True, name="window")
    window[1] += 1
    gate, count = static.data("gate", [2], "int64"), counter()
    (end,) = static.nn.while_loop(lambda i: gate[i % 2] > 0, lambda i: [i + 1], [window[:1]])
    executor, scope, is_closed = static.Executor("cpu"), static.global_scope(), np.zeros(2, "int64")
    start(executor)
    step = functools.partial(executor.run, count.block.program, {"gate": is_closed}, [end], scope=scope)
    step()

    # The loop reads its feed where it lies, so it runs until the timer opens the gate.
    is_closed[:], memory = 1, tensor("window").array
    running = in_thread(step)
    try:
        wait_until(lambda: memory[1] == 2)
        threading.Timer(1.5, is_closed.fill, [0]).start()
        seen = in_child(lambda: [int(np.array(tensor(name))[1]) for name in ("window", "count")])
    finally:
        is_closed.fill(0)
    running.result(PATIENCE)
    assert seen == [2, 2]


def test_a_fork_gives_up_on_a_writer_that_waits_in_python(monkeypatch):
    monkeypatch.setattr(reader_writer_lock, "_MOST_SECONDS_BEFORE_A_FORK", 0.1)
    with held_by_another_thread((scope := static.Scope()).lock):
        assert in_child(lambda: build_and_run(1, scope)) == 64


def test_a_child_does_not_wait_for_a_py_func_of_another_thread():
    counters, is_called, is_over = Counters(static.Executor("cpu")), threading.Event(), threading.Event()
    static.py_func(lambda: is_called.is_set() or is_called.set() or is_over.wait(PATIENCE), None, None)
    step = in_thread(counters.step)
    try:
        assert is_called.wait(PATIENCE)
        assert in_child(counters.step) == 1
    finally:
        is_over.set()
    assert step.result(PATIENCE) == 1


def test_a_child_of_another_thread_holds_back_no_signal():
    handler = signal.getsignal(signal.SIGINT)
    with uninterrupted():
        assert in_thread(in_child, lambda: signal.getsignal(signal.SIGINT) is handler).result(PATIENCE)


def test_a_pool_of_forked_workers():
    assert build_and_run(1) == 64
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=2) as pool:
        assert pool.map_async(build_and_run, range(5), 1).get(PATIENCE) == [0, 64, 128, 192, 256]


FIRST_RUN = """
import os, signal, sys, threading, time
from oarlock import static
y = static.data("x", [1]) * 2
def run():
    return static.Executor().run(feed={"x": [3]}, fetch_list=[y]) == [6]
first = threading.Thread(target=run)
first.start()
while first.is_alive() and "llvmlite" not in sys.modules:
    time.sleep(0.0001)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(not run())
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


def test_a_fork_while_another_thread_imports_the_compiler():
    assert subprocess.run([sys.executable, "-c", FIRST_RUN], timeout=2 * PATIENCE).returncode == 0
