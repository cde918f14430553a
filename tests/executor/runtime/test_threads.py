"""Threads share executors, programs and weights, and build programs side by side."""

import copy
import pickle
import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import static
from oarlock.executor.runtime import reservations
from oarlock.graph import unique_name
from support.concurrency import (
    PATIENCE,
    Counters,
    held_by_another_thread,
    in_thread,
    repeating,
    together,
    wait_until,
    waiting,
)
from support.small_programs import counter, start, tensor


def test_each_thread_gets_its_own_answers_from_its_first_run_on(executor):
    """With prepacked weights, a loop, a branch and a LoD, and with a new shape in most runs."""
    x, limit = static.data("x", [None, 6], lod_level=1), static.data("limit", [], "int64")
    weight = static.create_parameter([6, 5], "float32")
    pooled = static.nn.sequence_pool(x, "sum") @ weight
    _, grown = static.nn.while_loop(
        lambda number, _: number < limit,
        lambda number, value: [number + 1, value * 2],
        [oarlock.zeros([], "int64"), pooled],
    )
    result = static.nn.cond(limit > 1, lambda: -grown, lambda: grown)
    start(executor)
    program, scope, weights = (
        static.default_main_program(),
        static.global_scope(),
        tensor(weight.name).numpy(),
    )

    def serve(number):
        for run in range(12):
            rows = (
                np.random.default_rng([number, run]).normal(size=(number + run + 1, 2, 6)).astype("float32")
            )
            fed = oarlock.create_lod_tensor(rows.reshape(-1, 6), [[2] * len(rows)])
            (value,) = executor.run(program, {"x": fed, "limit": number}, [result], scope=scope)
            expected = rows.sum(1) @ weights * 2**number * (-1 if number > 1 else 1)
            assert_allclose(value, expected, atol=1e-4)

    together(4, serve)


def test_no_two_threads_draw_the_same_numbers(executor):
    drawn, program, scope = oarlock.rand([5000], "float64"), static.default_main_program(), static.Scope()
    oarlock.seed(7)
    in_threads = together(
        4, lambda _: [executor.run(program, {}, [drawn], scope=scope)[0] for _ in range(20)]
    )
    oarlock.seed(7)
    in_a_row = [executor.run(program, {}, [drawn], scope=scope)[0].tobytes() for _ in range(80)]
    assert sorted(each.tobytes() for draws in in_threads for each in draws) == sorted(in_a_row)


@pytest.mark.parametrize("splits_step", [False, True])
def test_training_steps_lose_no_update_and_inference_sees_whole_steps(executor, splits_step):
    counters = Counters(executor, splits_step)
    outcomes = together(4, lambda number: [(counters.step, counters.seen)[number % 2]() for _ in range(40)])
    assert sorted(outcomes[0] + outcomes[2]) == list(range(1, 81))
    for seen in outcomes[1::2]:
        assert all(len(values) == 1 for values in seen)
        assert sorted(seen, key=min) == seen
    assert counters.seen() == {80}


def test_saving_and_loading_come_between_runs(tmp_path):
    counters = Counters(static.Executor("cpu"))
    with repeating(counters.step):
        for _ in range(10):
            static.save(counters.training, tmp_path / "state")
            for state in (static.load_program_state(tmp_path / "state"), counters.training.state_dict()):
                assert len(np.unique(np.hstack([np.array(each) for each in state.values()]))) == 1
    seen = []
    with repeating(lambda: seen.append(counters.seen())):
        for number in range(50):
            filled = {name: np.full_like(each, number) for name, each in state.items()}
            static.set_program_state(counters.training, filled)
    assert {len(each) for each in seen} == {1}


@pytest.mark.parametrize("way", ["save", "layer", "optimizer's state", "optimizer", "averages"])
def test_state_dicts_wait_for_a_step(way, tmp_path):
    layer, optimizer = oarlock.nn.Linear(2, 2), oarlock.optimizer.Momentum(0.1)
    optimizer.minimize(layer(oarlock.ones([1, 2])).sum())
    (averages := static.ExponentialMovingAverage()).update()
    start(executor := static.Executor("cpu", "reference"))
    executor.run()
    scope, velocities = static.global_scope(), optimizer.state_dict()
    weights = {key: np.array(each.get_value()) for key, each in layer.state_dict().items()}
    call = {
        "save": lambda: oarlock.save({"model": [layer.state_dict()]}, tmp_path / "saved"),
        "layer": lambda: layer.set_state_dict(weights),
        "optimizer's state": optimizer.state_dict,
        "optimizer": lambda: optimizer.set_state_dict(velocities),
        "averages": averages.apply(executor).__enter__,
    }[way]
    with held_by_another_thread(scope.lock):
        later = in_thread(static.scope_guard(scope)(call))
        wait_until(lambda: later.done() or waiting(scope.lock))
        assert not later.done()
    later.result(PATIENCE)


def test_a_step_holds_up_no_run_in_another_scope_nor_one_without_state():
    count, executor, other = counter(), static.Executor("cpu"), static.Scope()
    program = static.default_main_program()
    with static.program_guard(stateless := static.Program()):
        ones = oarlock.ones([2])
    start(executor, scope=other)
    with held_by_another_thread((scope := static.global_scope()).lock):
        counted = in_thread(lambda: executor.run(program, {}, [count], scope=other))
        made = in_thread(lambda: executor.run(stateless, {}, [ones], scope=scope))
        assert_array_equal([counted.result(PATIENCE), made.result(PATIENCE)], np.ones((2, 1, 2)))


def test_a_writer_is_not_starved_by_a_loop_of_runs_with_a_py_func():
    count, scope, executor = counter(), static.global_scope(), static.Executor("cpu")
    static.py_func(lambda _: None, count, None)
    program = static.default_main_program()
    start(executor)
    with repeating(lambda: executor.run(program, scope=scope)):
        in_thread(count.set_value, np.float32([-1e6, -1e6]), scope).result(PATIENCE)
    assert np.array(count.get_value()).max() < 0


def waiting_for(answers, is_waiting, x):
    """A `py_func` that says that it has been called, and then gives the next of the answers."""
    answer = static.default_main_program().global_block().create_var(shape=x.shape)
    return static.py_func(lambda _: is_waiting.set() or answers.get(timeout=PATIENCE), x, answer)


def test_a_py_func_may_wait_for_a_run_that_reads_what_its_program_writes(executor):
    count, program, scope = counter(), static.default_main_program(), static.global_scope()
    answers, is_waiting = queue.Queue(), threading.Event()
    answer = waiting_for(answers, is_waiting, count)
    with static.program_guard(reader := static.Program()):
        seen = count + 7
    start(executor)
    calling = in_thread(lambda: executor.run(program, {}, [answer], scope=scope))
    assert is_waiting.wait(PATIENCE)
    # Not even a writer that has to wait holds the reader up.
    writer = in_thread(count.set_value, np.float32([5, 5]), scope)
    wait_until(lambda: len(scope.reservations) == 2)
    answers.put(in_thread(lambda: executor.run(reader, {}, [seen], scope=scope)).result(PATIENCE)[0])
    assert_array_equal(calling.result(PATIENCE), [[7, 7]])
    writer.result(PATIENCE)
    assert_array_equal(count.get_value(), [5, 5])


def test_a_py_func_may_wait_for_steps_that_write_what_its_program_reads(executor):
    count, training, scope = counter(), static.default_main_program(), static.global_scope()
    answers, is_waiting = queue.Queue(), threading.Event()
    with static.program_guard(program := static.Program()):
        later = waiting_for(answers, is_waiting, count * 1) + count
    start(executor)
    for _ in range(4):
        executor.run(training)
    calling = in_thread(lambda: executor.run(program, {}, [later], scope=scope))
    assert is_waiting.wait(PATIENCE)
    for _ in range(4):
        executor.run(training)
    answers.put(np.zeros(2, "float32"))
    assert_array_equal(calling.result(PATIENCE), [[4, 4]])
    assert_array_equal(count.get_value(), [8, 8])


def test_a_py_func_run_keeps_its_values_while_another_such_run_commits(executor):
    count, training, scope = counter(), static.default_main_program(), static.global_scope()
    (answers, is_called), (other_answers, other_is_called) = (
        (queue.Queue(), threading.Event()) for _ in range(2)
    )
    waiting_for(answers, is_called, count)
    with static.program_guard(reader := static.Program()):
        later = waiting_for(other_answers, other_is_called, count * 1) + count
    start(executor)
    step = in_thread(lambda: executor.run(training, scope=scope))
    assert is_called.wait(PATIENCE)
    reading = in_thread(lambda: executor.run(reader, {}, [later], scope=scope))
    assert other_is_called.wait(PATIENCE)
    for each, future in ((answers, step), (other_answers, reading)):
        each.put(np.zeros(2, "float32"))
        future.result(PATIENCE)
    assert_array_equal([reading.result()[0], count.get_value()], [[0, 0], [1, 1]])


def test_a_write_from_inside_a_run_is_refused_at_once_if_a_py_func_run_has_reserved_it(executor):
    count, scope, answers, is_called = counter(), static.global_scope(), queue.Queue(), threading.Event()
    waiting_for(answers, is_called, count)
    start(executor)
    step = in_thread(executor.run, static.default_main_program(), {}, [], "feed", "fetch", scope)
    assert is_called.wait(PATIENCE)
    with scope.lock.reading(), pytest.raises(RuntimeError, match="write it later"):
        count.set_value(np.float32([5, 5]))
    answers.put(np.zeros(2, "float32"))
    step.result(PATIENCE)
    assert_array_equal(count.get_value(), [1, 1])


def test_a_py_func_that_waits_for_a_write_to_its_own_state_gets_an_error(executor, monkeypatch):
    monkeypatch.setattr(reservations, "_MOST_SECONDS", 0.01)
    count, scope = counter(), static.global_scope()
    other = static.default_main_program().clone()
    static.py_func(
        lambda _: in_thread(lambda: executor.run(other, scope=scope)).result(PATIENCE), count, None
    )
    start(executor)
    with pytest.raises(TimeoutError, match="a py_func in another thread has not ended"):
        executor.run()
    assert_array_equal(count.get_value(), [0, 0])


def test_threads_that_update_state_through_a_py_func_lose_nothing(executor):
    count, scope = static.create_global_var([1], 0, "float32", persistable=True), static.global_scope()
    with static.program_guard(plain := static.Program()):
        oarlock.assign(count + 1, count)
    program, draws = static.default_main_program(), []
    raised = program.global_block().create_var(shape=[1])
    static.py_func(
        lambda old, drawn: draws.append(drawn.tobytes()) or old + 1, [count, oarlock.rand([4])], raised
    )
    oarlock.assign(raised, count)
    start(executor)
    together(5, lambda number: [executor.run(program if number else plain, scope=scope) for _ in range(200)])
    assert_array_equal(count.get_value(), [1000])
    assert len(set(draws)) == 800 and not scope.lock._live_requests() and not scope.reservations


@pytest.mark.parametrize("way", ["numpy", "feed", "set", "export", "pickle"])
def test_state_is_read_between_the_steps_of_another_thread(way, tmp_path):
    """The holder of the lock stands for a step that has raised half of the elements so far."""
    count, scope, executor = counter(), static.global_scope(), static.Executor("cpu")
    with static.program_guard(reader := static.Program()):
        x = static.data("x", [2])
        copied, total = x * 1, x + count
    start(executor)
    held = count.get_value()

    def read():
        if way == "feed":
            return executor.run(reader, {"x": held}, [copied], scope=scope)[0]
        if way == "pickle":
            return np.array(pickle.loads(pickle.dumps(held)))
        if way == "set":
            (other := oarlock.LoDTensor()).set(held)
            return np.array(other)
        if way == "export":
            with static.scope_guard(scope):
                oarlock.onnx.export(tmp_path / "m.onnx", [x], [total], program=reader)
            return onnx.numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0])
        return np.array(held)

    with held_by_another_thread(scope.lock):
        held.array[0] += 1
        reading = in_thread(read)
        wait_until(lambda: reading.done() or waiting(scope.lock))
        held.array[1] += 1
    assert_array_equal(reading.result(PATIENCE), [1, 1])


def test_several_tensors_are_fed_or_copied_from_one_step():
    executor, scope = static.Executor("cpu"), static.global_scope()
    counters = Counters(executor)
    layer = oarlock.nn.Layer()
    layer.first, layer.second = map(counters.training.global_block().var, counters.names)
    with static.program_guard(reader := static.Program(), static.Program()), repeating(counters.step):
        gap = static.data("a", layer.first.shape).max() - static.data("b", layer.second.shape).max()
        for _ in range(30):
            feed = {"a": layer.first.get_value(), "b": layer.second.get_value()}
            assert executor.run(reader, feed, [gap], scope=scope)[0] == 0
            twin = copy.deepcopy(layer)
            assert np.max(twin.first.get_value()) == np.max(twin.second.get_value())


def test_a_py_func_cannot_write_what_its_program_writes(executor):
    count = counter()
    static.py_func(lambda _: count.set_value(np.float32([5, 5])), count, None)
    start(executor)
    with pytest.raises(RuntimeError, match="one of the two writes would be lost"):
        executor.run()
    assert_array_equal(count.get_value(), [0, 0])


def test_setting_a_tensor_waits_for_the_step_that_updates_it():
    count, scope = counter(), static.global_scope()
    start(static.Executor("cpu"))
    with held_by_another_thread(scope.lock):
        setting = in_thread(count.get_value().set, np.float32([5, 5]))
        wait_until(lambda: setting.done() or waiting(scope.lock))
        assert not setting.done()
    setting.result(PATIENCE)


def test_programs_are_built_saved_loaded_and_run_in_several_threads_at_once(tmp_path):
    executor, outer = static.Executor("cpu"), static.default_main_program()

    def work(number):
        with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
            y = x = static.data("x", [None, 3])
            for _ in range(10):
                y = static.nn.fc(y, 3, weight_attr=oarlock.nn.initializer.Constant(1 / 3)) + number
            names = [each.name for each in static.default_main_program().all_parameters()]
            start(executor)
            static.save_inference_model(tmp_path / str(number), [x], [y], executor)
        with static.scope_guard(static.Scope()):
            program, _, fetches = static.load_inference_model(tmp_path / str(number), executor)
            (value,) = executor.run(program, {"x": np.ones((2, 3), "float32")}, fetches)
        assert_allclose(value, np.full((2, 3), 1 + 10 * number), rtol=1e-5)
        return names

    assert len({name for names in together(4, work) for name in names}) == 80
    assert static.default_main_program() is outer and not outer.global_block().ops


def test_a_loop_that_is_traced_again_takes_back_no_name_of_another_thread():
    with unique_name.guard(shared := unique_name.UniqueNameGenerator()):
        restore = unique_name.checkpoint()
        names = [unique_name.generate("fc"), in_thread(shared, "fc").result(PATIENCE)]
        names += [unique_name.generate(key) for key in ("fc", "conv")]
        restore()
        assert names == ["fc_0", "fc_1", "fc_2", "conv_0"]
        assert [unique_name.generate(key) for key in ("fc", "conv")] == ["fc_2", "conv_0"]


EXITING = """
import threading, numpy as np
from oarlock import static
x, executor, is_warm = static.data("x", [300, 300]), static.Executor(), threading.Semaphore(0)
y, feed = x @ x, {"x": np.ones((300, 300), "float32")}
def serve():
    while True:
        executor.run(feed=feed, fetch_list=[y])
        is_warm.release()
for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
for _ in range(30):
    is_warm.acquire()
"""


def test_a_process_ends_cleanly_while_daemon_threads_are_in_native_code():
    ended = subprocess.run([sys.executable, "-c", EXITING], capture_output=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, b"")
