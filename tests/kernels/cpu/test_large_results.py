"""The memory of a large result serves again, but never while the caller can still reach it."""

import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels import sweeper
from oarlock.kernels.cpu.runtime import arenas, results

ROWS = 2200


@pytest.fixture
def filled():
    """Returns a result of 4 KiB a row, with that number all over."""
    x, executor = static.data("x", [None, 1]), static.Executor("cpu")
    program, wide = static.default_main_program(), oarlock.expand(x, [-1, 1024]) + 0.5
    results.free_idle()

    def run(number, rows=ROWS):
        return executor.run(program, {"x": np.full((rows, 1), number - 0.5, "float32")}, [wide])[0]

    return run


def memory_of(result):
    return weakref.ref(result.base.base.memory)


def test_a_dropped_result_serves_one_of_about_its_size(filled, no_sweeper):
    memory = memory_of(filled(1))
    for number, rows in enumerate((ROWS, ROWS, ROWS, ROWS - 1, ROWS - 99, ROWS)):
        result = filled(number, rows)
        assert memory_of(result)() is memory()
        assert (result.shape, result.flags.writeable, result.ctypes.data % 64) == ((rows, 1024), True, 0)
        assert (result == number).all()
        del result


def test_a_profiled_run_lets_go_of_its_result(filled, no_sweeper):
    """Otherwise the kernels that write results would be timed on fresh pages."""
    memory = memory_of(filled(1))
    gc.disable()
    try:
        with oarlock.profiler.profiler("CPU", profile_path=None):
            assert all(memory_of(filled(number))() is memory() for number in range(3))
    finally:
        gc.enable()


@pytest.mark.parametrize("rows", [ROWS, 2 * ROWS + 1])
def test_memory_that_does_not_fit_is_freed_first(filled, monkeypatch, rows):
    memory, allocate, held = memory_of(filled(1, 2 * ROWS)), results.aligned_bytes, []
    monkeypatch.setattr(results, "aligned_bytes", lambda size: held.append(memory()) or allocate(size))
    assert (filled(2, rows) == 2).all()
    assert held == [None]


@pytest.mark.parametrize(
    "part",
    [
        lambda result: result,
        lambda result: result[3:][::2].T[5],
        lambda result: result.view("uint8").view(np.recarray).view("float32", np.ndarray),
        memoryview,
        lambda result: np.frombuffer(result.data, "float32"),
        np.from_dlpack,
        lambda result: result.flat,
    ],
)
def test_whatever_is_kept_of_a_result_stays_as_it_is(filled, part):
    kept = part(filled(1))
    assert all((filled(number) == number).all() for number in range(2, 6))
    assert (np.asarray(kept) == 1).all()


def test_a_result_that_a_finalizer_brings_back_stays_as_it_is(filled):
    """The collector clears weak references before it calls finalizers."""

    class Cycle:
        def __del__(self):
            kept.append(self.result)

    kept, cycle = [], Cycle()
    cycle.result, cycle.itself = filled(1), cycle
    del cycle
    gc.collect()
    assert (filled(2) == 2).all()
    assert (kept[0] == 1).all()


def test_a_run_with_room_for_its_result_but_not_its_arena_fails_cleanly(filled, monkeypatch):
    arenas.pool_for(1).clear()
    with monkeypatch.context() as patch:
        patch.setattr(arenas, "aligned_bytes", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            filled(1)
    assert (filled(2) == 2).all()


def test_a_result_that_became_state_stays_as_it_is(filled):
    static.global_scope().var("kept").get_tensor().set(filled(1), oarlock.CPUPlace())
    assert (filled(2) == 2).all()
    assert (np.array(static.global_scope().find_var("kept").get_tensor()) == 1).all()


def test_few_blocks_outlive_their_results_and_not_for_long(filled, no_sweeper):
    kept = [filled(number) for number in range(7)]
    memories, last = list(map(memory_of, kept)), kept[-1]
    del kept
    assert sum(each() is not None for each in memories) == 4
    assert [results.sweep(), results.sweep()] == [True, False]
    assert [each() is not None for each in memories] == [False] * 6 + [True]
    assert (last == 6).all()


def test_a_run_does_not_wait_for_a_sweep_that_a_finalizer_holds_up(filled, monkeypatch):
    has_begun, has_run, waits = threading.Event(), threading.Event(), queue.SimpleQueue()

    def held_up():
        has_begun.set()
        waits.put(has_run.wait(30))
        return False

    monkeypatch.setattr(sweeper, "_SECONDS_BETWEEN_SWEEPS", 0.05)
    monkeypatch.setattr(sweeper, "_threads", [])
    sweeper.keep_calling(held_up)
    assert has_begun.wait(30)
    assert (filled(1) == 1).all()
    has_run.set()
    assert waits.get()


def test_threads_never_share_a_block(filled):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda number: (filled(number) == number).all(), range(80)))


def test_a_dtype_that_numpy_lacks():
    x = static.data("x", [None, 1])
    result = oarlock.expand(x, [-1, 2048]).astype("bfloat16")
    (value,) = static.Executor("cpu").run(feed={"x": np.full((ROWS, 1), 3, "f")}, fetch_list=[result])
    np.testing.assert_array_equal(value, np.full((ROWS, 2048), 3, ml_dtypes.bfloat16), strict=True)
