"""The GPU's arena grows in few steps, and shrinks when the runs no longer need it."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.gpu import arena


@pytest.fixture
def context(place, no_sweeper):
    context = oarlock.DeviceContextPool.instance().get(place)
    context.arena.drop()
    return context


@pytest.fixture
def run(place):
    """A run whose arena takes 4 bytes for each of length² elements."""
    x, executor = static.data("x", [None, 2]), static.Executor(place)
    result = x @ x.T @ x

    def run(length):
        values = np.arange(2 * length, dtype="float32").reshape(length, 2) % 3
        (value,) = executor.run(feed={"x": values}, fetch_list=[result])
        np.testing.assert_array_equal(value, values @ values.T @ values)

    return run


def test_a_large_arena_goes_back_to_the_driver_once_only_small_runs_are_left(context, run, monkeypatch):
    monkeypatch.setattr(arena, "MOST_KEPT_BYTES", 2**20)
    cuda = oarlock.device.cuda
    for _ in range(3):
        run(1024)
        run(8)
        assert context.arena.sweep() and context.arena.size >= 2**22
    peak = cuda.memory_reserved()
    run(8)
    assert not context.arena.sweep()
    assert cuda.memory_reserved() <= peak - 2**22 and cuda.max_memory_reserved() >= peak
    # Graphs that were captured on the old arena must not run on the new one.
    for length in (8, 8, 8, 1024, 1024, 1024):
        run(length)


def test_an_arena_stays_while_the_device_is_busy(context, run, monkeypatch):
    monkeypatch.setattr(arena, "MOST_KEPT_BYTES", 2**20)
    run(1024)
    monkeypatch.setattr(context.stream, "done", False)
    assert context.arena.sweep() and context.arena.sweep()


def test_sizes_that_creep_up_seldom_move_the_arena(context, run):
    sizes = set()
    for length in range(400, 440):
        run(length)
        sizes.add(context.arena.size)
    assert len(sizes) <= 6 and max(sizes) < 1.1 * 4 * 440**2


def test_outgrown_arenas_do_not_pile_up_in_the_pool(context, monkeypatch):
    monkeypatch.setattr(arena, "MOST_KEPT_BYTES", 2**20)
    context.free_cached_memory()
    before = oarlock.device.cuda.memory_reserved()
    for size in range(2**16, 2**20, 2**14):
        context.arena.address(size)
    assert oarlock.device.cuda.memory_reserved() - before <= 2 * 2**20
