"""What is derived from weights is made once, and is never used after they have changed."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.executor.runtime.state import StateReader
from oarlock.kernels.cpu.compiler import CPUExecutable
from support.versions import writes_through_dlpack

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(5, 6)).astype("float32")


def tensor(weight, scope=None):
    return (scope or static.global_scope()).find_var(weight.name).get_tensor()


@pytest.fixture
def model(place):
    """The weight, and a check of a program that only reads it. The default program trains it."""
    weight = static.create_parameter([7, 6], "float32")
    scores = static.data("x", [None, 6]) @ (weight * 2).exp().T
    test = static.default_main_program().clone(for_test=True)
    oarlock.optimizer.SGD(0.01).minimize(scores.mean())
    executor = static.Executor(place)
    executor.run(static.default_startup_program())

    def check(scope=None):
        for rows in (5, 5, 5, 2):
            (value,) = executor.run(test, {"x": X[:rows]}, [scores], scope=scope)
            expected = X[:rows] @ np.exp(2 * np.array(tensor(weight, scope), "float64")).T
            np.testing.assert_allclose(value, expected, atol=1e-5)

    check()
    check()
    return weight, check, executor


def test_it_is_made_once_for_all_sizes(model, monkeypatch):
    monkeypatch.setattr(SegmentStep, "_executable", None)
    static.global_scope().var("other").get_tensor().set(X)
    model[1]()


def test_training_in_place_drops_it(model):
    weight, check, executor = model
    for _ in range(4):
        before = np.array(tensor(weight))
        executor.run(feed={"x": X})
        assert (np.array(tensor(weight)) != before).any()
        check()


def test_setting_loading_and_starting_again_drop_it(model, tmp_path):
    weight, check, executor = model
    static.save(static.default_main_program(), tmp_path / "saved")
    tensor(weight).set(np.ones((7, 6), "float32"))
    check()
    static.load(static.default_main_program(), tmp_path / "saved")
    check()
    executor.run(static.default_startup_program())
    check()


def test_each_scope_gets_its_own(model):
    weight, check, executor = model
    executor.run(static.default_startup_program(), scope=(other := static.Scope()))
    check(child := other.new_scope())
    child.var(weight.name).get_tensor().set(np.zeros((7, 6), "float32"))
    for scope in (child, None, other):
        check(scope)
    child.erase([weight.name])
    check(child)


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@writes_through_dlpack
def test_nothing_is_kept_of_memory_that_was_lent_out(model):
    weight, check, _ = model
    lent = np.from_dlpack(tensor(weight))
    for _ in range(2):
        lent *= 0.5
        check()


@pytest.mark.parametrize("earlier_steps", [0, 5])
def test_a_step_that_was_under_way_when_it_was_first_made_drops_it(earlier_steps, monkeypatch):
    weight = static.create_parameter([6, 7], "float32")
    scores = static.data("x", [5, 6]) @ weight
    test = static.default_main_program().clone(for_test=True)
    oarlock.optimizer.SGD(0.5).minimize(scores.sum())
    executor, meanwhile = static.Executor("cpu"), []
    executor.run(static.default_startup_program())

    def overtaken(step):
        def run(*arguments):
            if meanwhile:
                meanwhile.pop()()
            return step(*arguments)

        return run

    def check():
        (value,) = executor.run(test, {"x": X}, [scores])
        np.testing.assert_allclose(value, X @ np.array(tensor(weight)), atol=1e-4)

    fast_path = CPUExecutable.fast_path
    monkeypatch.setattr(CPUExecutable, "run", overtaken(CPUExecutable.run))
    monkeypatch.setattr(CPUExecutable, "fast_path", lambda *given: overtaken(fast_path(*given)))
    for _ in range(earlier_steps):
        executor.run(feed={"x": X})
    meanwhile.append(check)
    executor.run(feed={"x": X})
    assert not meanwhile
    check()


@pytest.mark.parametrize("moment", [0, 1])
def test_a_run_in_the_middle_of_a_set_leaves_nothing_stale(model, monkeypatch, moment):
    """As from a signal handler, either before the tensor has its new array or after."""
    weight, check, _ = model
    invalidate, calls = static.Scope.invalidate, itertools.count()

    def overtaken(scope):
        invalidate(scope)
        if next(calls) == moment:
            check()

    monkeypatch.setattr(static.Scope, "invalidate", overtaken)
    tensor(weight).set(np.ones((7, 6), "float32"))
    check()


def test_a_set_and_a_step_in_the_middle_of_a_run_leave_nothing_stale(model, monkeypatch):
    weight, check, executor = model
    read = StateReader.look_up

    def overtaken(reader, scope):
        monkeypatch.undo()
        snapshot = read(reader, scope)
        tensor(weight).set(np.ones((7, 6), "float32"))
        executor.run(feed={"x": X})
        return snapshot

    monkeypatch.setattr(StateReader, "look_up", overtaken)
    # The run that was overtaken may have the old weight.
    with contextlib.suppress(AssertionError):
        check()
    check()


def test_a_thread_sees_what_it_has_set_while_others_run():
    weight = static.create_parameter([2, 2], "float32")
    result, program = static.data("x", [1, 2]) @ weight, static.default_main_program()
    executor, scope, is_over = static.Executor("cpu"), static.global_scope(), threading.Event()
    executor.run(static.default_startup_program())

    def run():
        return executor.run(program, {"x": np.ones((1, 2), "float32")}, [result], scope=scope)[0]

    def keep_running():
        while not is_over.is_set():
            run()

    others, interval = [threading.Thread(target=keep_running) for _ in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in others:
            thread.start()
        for number in range(300):
            tensor(weight).set(np.full((2, 2), number, "float32"))
            assert run().tolist() == [[2 * number] * 2]
    finally:
        is_over.set()
        sys.setswitchinterval(interval)
        for thread in others:
            thread.join()


def test_a_result_that_follows_from_weights_alone_is_still_a_new_array(place):
    weight = static.create_parameter([3], "float32", default_initializer=oarlock.nn.initializer.Constant(2))
    squared, executor = weight * weight, static.Executor(place)
    executor.run(static.default_startup_program())
    for _ in range(3):
        (value,) = executor.run(fetch_list=[squared])
        assert value.tolist() == [4, 4, 4]
        value += 1


def test_the_plan_says_what_is_made_once():
    result = static.nn.fc(static.data("x", [None, 6]), 4)
    assert "matmul (once for these weights)" in str(
        static.plan(static.default_main_program(), "cpu", [result])
    )


@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (5, 24), (0, 3), (401, 8), (900, 333), (30, 1500)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_packed_products(cpu_target, depth, columns, is_transposed):
    weight = RANDOM.integers(-3, 4, (depth, columns)).astype("float32")
    stored = np.ascontiguousarray(weight.T) if is_transposed else weight
    result = oarlock.matmul(static.data("x", [None, depth]), stored, transpose_y=is_transposed).abs()
    for rows in (1, 7, 250):
        x = RANDOM.integers(-3, 4, (rows, depth)).astype("float32")
        np.testing.assert_array_equal(
            static.Executor("cpu").run(feed={"x": x}, fetch_list=[result])[0], abs(x @ weight)
        )
