"""What a process keeps is bounded, and asking for too much is an error that it survives.

These count objects. `soak/test_memory.py` measures resident memory.
"""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.compiler import segment
from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.runtime import executor as executor_module
from oarlock.graph.support import collector
from oarlock.graph.support.collector import collector_paused
from oarlock.kernels import sweeper
from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.compiler import CPUExecutable
from oarlock.kernels.cpu.runtime import arenas
from support.concurrency import PATIENCE, in_thread, wait_until
from support.small_programs import X, counter, doubled, start, tensor
from support.uncompiled import uncompiled_copy


def watched(monkeypatch, kind):
    """The objects of this class that are made from now on, and are still alive."""
    alive, initialize = weakref.WeakSet(), kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda self, *given: alive.add(self) or initialize(self, *given))
    return alive


def test_new_shapes_push_out_old_bindings_and_specializations(monkeypatch):
    monkeypatch.setattr(segment, "_MOST_SPECIALIZATIONS", 4)
    executables, variants = watched(monkeypatch, CPUExecutable), watched(monkeypatch, Specialization)
    inputs, executor = [static.data(f"x{number}", [None]) for number in range(6)], static.Executor("cpu")
    total = sum(inputs)
    # Each choice of the inputs that broadcast needs a variant.
    for choice in range(1, 41):
        sizes = [choice + 1 if choice >> number & 1 else 1 for number in range(6)]
        feed = {each.name: np.ones(size, "float32") for each, size in zip(inputs, sizes, strict=True)}
        assert executor.run(feed=feed, fetch_list=[total], return_numpy=False)[0].numpy().sum() == 6 * (
            choice + 1
        )
    gc.collect()
    assert len(executables) == 4 and 4 <= len(variants) <= 4 + 4


def test_plans_and_look_ups_of_state_are_bounded(monkeypatch):
    monkeypatch.setattr(executor_module, "_MOST_REQUESTS", 3)
    executor, count = static.Executor("cpu"), counter()
    start(executor)
    for repeats in range(6):
        executor.run(fetch_list=[count] * repeats)
    scopes = [static.global_scope().new_scope() for _ in range(200)]
    assert [executor.run(fetch_list=[count], scope=scope)[0][0] for scope in scopes] == list(range(7, 207))
    assert len(static.default_main_program().derived) == 3
    assert [len(scope.lookups) for scope in scopes] == [1] * 200
    # Look-ups go with their requests.
    static.default_main_program().changed()
    assert not any(scope.lookups for scope in scopes)


def test_machine_code_goes_with_the_last_program_that_uses_it(monkeypatch):
    static.Executor("cpu").run(feed={"x": X}, fetch_list=[doubled()])
    monkeypatch.setattr(jit, "_cache", {})
    monkeypatch.setattr(jit, "_MOST_CACHED", 2)
    loaded, runs = watched(monkeypatch, jit.MachineCode), []
    for name in ("abs", "sqrt", "floor", "square", "sign"):
        with static.program_guard(program := static.Program()):
            runs.append((program, getattr(oarlock, name)(static.data("x", [2, 3])), name))
        static.Executor("cpu").run(program, {"x": X}, [runs[-1][1]])
    assert all(
        np.array_equal(static.Executor("cpu").run(each, {"x": X}, [y])[0], getattr(np, name)(X))
        for each, y, name in runs
    )
    assert len(loaded) == 5
    del program, runs
    gc.collect()
    assert len(loaded) == 2


def test_a_dropped_scope_frees_its_weights_at_once():
    executor, scope = static.Executor("cpu"), static.Scope()
    y = static.data("x", [2, 3]) @ (weight := static.create_parameter([3, 500], "float32"))
    start(executor, scope=scope)
    for _ in range(4):
        executor.run(feed={"x": X}, fetch_list=[y], scope=scope)
    array = weakref.ref(tensor(weight.name, scope).array)
    del scope
    assert array() is None


@pytest.fixture
def run_with_arena():
    """Runs a program whose arena holds that many mebibytes, and returns a weak reference to a large one."""
    x, executor = static.data("x", [None, 1]), static.Executor("cpu")
    total = (x @ oarlock.ones([1, 256]) @ oarlock.ones([256, 1])).sum()
    arenas.free_idle()

    def run(mebibytes):
        feed = {"x": np.ones((mebibytes * 1024, 1), "float32")}
        assert executor.run(feed=feed, fetch_list=[total]) == [mebibytes * 2**18]
        return weakref.ref(arenas.pool_for((mebibytes + 1) * 2**20)[-1])

    return run


def test_a_large_arena_stays_while_large_runs_use_it_and_no_longer(run_with_arena, no_sweeper):
    arena = run_with_arena(12)
    for _ in range(4):
        arenas.sweep()
        assert run_with_arena(12)() is arena()
    for _ in range(2):
        run_with_arena(1)
        arenas.sweep()
    assert arena() is None


def test_an_idle_process_frees_its_large_arenas_and_stops_sweeping(run_with_arena, monkeypatch):
    run_with_arena(1)
    monkeypatch.setattr(sweeper, "_SECONDS_BETWEEN_SWEEPS", 0.05)
    monkeypatch.setattr(sweeper, "_threads", [])
    arena = run_with_arena(12)
    wait_until(lambda: arena() is None and not sweeper._threads)


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_thread_that_plans_for_ever_does_not_starve_the_collector():
    is_paused, is_over, before = threading.Event(), threading.Event(), gc.get_threshold()

    def plan():
        with collector_paused():
            is_paused.set()
            is_over.wait(PATIENCE)

    planner = in_thread(plan)
    assert is_paused.wait(PATIENCE)
    garbage = weakref.ref(Cycle())
    for _ in range(2 * collector._RELAXED):
        Cycle()
    is_over.set()
    assert garbage() is None
    planner.result(PATIENCE)
    assert gc.get_threshold() == before


def test_the_users_own_threshold_outlasts_a_pause(request):
    before = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*before))
    with collector_paused():
        gc.set_threshold(1234)
    assert gc.get_threshold()[0] == 1234


TOO_LARGE = {
    "fill_constant": lambda x, side: uncompiled_copy(oarlock.ones([side, side]))[0, 0],
    "uniform": lambda x, side: static.create_parameter([side, side], "float32"),
    "expand": lambda x, side: static.nn.cond(x > 0, *[lambda: x.expand([side, side])] * 2),
    "tile": lambda x, side: oarlock.tile(x, [side, side]),
    "gaussian": lambda x, side: oarlock.randn(x.astype("int64").expand([2]) * side),
}


@pytest.mark.parametrize("side", [2**24, 2**31, 2**40], ids=["too much", "2^64 bytes", "2^80 elements"])
@pytest.mark.parametrize("op", TOO_LARGE)
def test_a_shape_that_is_too_large_names_its_op(mode, op, side):
    """Among literals, in the startup program, in a branch, and from a feed."""
    executor, count = static.Executor("cpu", mode), counter()
    start(executor)
    working = static.default_main_program().clone()
    result = TOO_LARGE[op](static.data("x", [1]), side)
    with pytest.raises(MemoryError, match=rf"(?s)^{op}: .*test_bounds\.py"):
        start(executor)
        executor.run(feed={"x": [1]}, fetch_list=[result])
    assert executor.run(working, fetch_list=[count])[0].tolist() == [1, 1]


def test_an_arena_that_is_too_large_names_its_op_after_many_good_runs(executor):
    x = static.data("x", [None, 0])
    largest = (x @ x.T).max()
    for rows in (2, 2, 2, 2, 2**24, 2):
        with pytest.raises(MemoryError, match=r"^matmul: ") if rows > 2 else contextlib.nullcontext():
            assert executor.run(feed={"x": np.zeros((rows, 0), "float32")}, fetch_list=[largest]) == [0]


def test_idle_arenas_are_given_up_before_a_run_fails(run_with_arena, monkeypatch):
    idle, allocate = run_with_arena(12), arenas.aligned_bytes

    def scarce(size):
        if idle() is not None:
            raise MemoryError
        return allocate(size)

    monkeypatch.setattr(arenas, "aligned_bytes", scarce)
    assert run_with_arena(33)() is not None
