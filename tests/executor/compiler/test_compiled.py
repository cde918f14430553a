"""What compiled mode promises beyond right answers: fusion, one call, no recompiles, updates in place."""

import gc
import weakref

import numpy as np

import oarlock
from oarlock import static
from oarlock.executor.runtime import executor as executor_module
from oarlock.graph.ir.calls import Matmul
from oarlock.kernels.arena import bytes_of, lay_out
from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.runtime.workers import runtime


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def classifier():
    hidden = static.nn.fc(static.data("x", [None, 20]), 33, activation="relu")
    loss = oarlock.nn.functional.cross_entropy(static.nn.fc(hidden, 5), static.data("label", [None], "int64"))
    oarlock.optimizer.Adam().minimize(loss)
    executor = static.Executor("cpu")
    executor.run(static.default_startup_program())

    def step(rows):
        feed = {"x": np.ones((rows, 20), "float32"), "label": np.arange(rows) % 5}
        return executor.run(feed=feed, fetch_list=[loss])[0]

    return step


def kernels(*fetches, **options):
    (segment,) = static.plan(static.default_main_program(), "cpu", list(fetches), **options).segments
    return segment.general().main.kernels


def test_a_training_step_is_one_native_call(monkeypatch):
    calls = counted(monkeypatch, runtime(), "run")
    step = classifier()
    calls.clear()
    assert step(8) > step(8)
    assert len(calls) == 2


def test_a_new_batch_size_needs_no_plan_and_no_compile(monkeypatch):
    step = classifier()
    for _ in range(3):  # The third run of a process compiles the fast path.
        step(8)
    plans, compiles = (
        counted(monkeypatch, executor_module, "cached_plan"),
        counted(monkeypatch, jit, "MachineCode"),
    )
    monkeypatch.setattr(jit, "_cache", {})
    assert all(np.isfinite(step(rows)) for rows in (1, 2, 7, 64, 5001, 0))
    assert plans == compiles == []


def test_parameters_and_optimizer_state_are_updated_in_place():
    step, scope = classifier(), static.global_scope()
    state = {name: scope.find_var(name).get_tensor() for name in scope.local_var_names()}
    arrays, before = {name: each.array for name, each in state.items()}, np.array(state["fc_0.w_0"])
    step(8)
    assert all(state[name].array is array for name, array in arrays.items())
    assert (np.array(state["fc_0.w_0"]) != before).any()
    assert not any("write-back" in kernel.ops for kernel in kernels())


def test_elementwise_ops_on_several_feeds_are_one_kernel():
    x, y = static.data("x", [None, 8]), static.data("y", [None, 8])
    assert len(kernels(0.5 * x * (1 + oarlock.tanh(x + x**3)) * oarlock.nn.functional.sigmoid(y) + y[0])) == 1


def test_softmax_and_what_feeds_it_are_one_kernel():
    assert len(kernels(oarlock.nn.functional.softmax(static.data("x", [None, None]).T * 2))) == 1


def test_bias_and_activation_are_fused_into_the_product():
    (kernel,) = kernels(
        static.nn.fc(static.data("x", [None, 7, 8]), 4, num_flatten_dims=2, activation="relu")
    )
    assert isinstance(kernel.call, Matmul) and "relu" in kernel.ops


def test_the_arena_reuses_the_memory_of_dead_values():
    x = static.data("x", [64, 64])
    for _ in range(30):
        x = oarlock.tanh(x @ x)
    (segment,) = static.plan(static.default_main_program(), "cpu", [x]).segments
    variant, size = segment.specialize([])
    assert lay_out(variant.main.memory.lifetimes, lambda buffer: size(bytes_of(buffer)))[1] == 2 * 64 * 64 * 4


def test_a_dropped_program_takes_its_plans_along():
    with static.program_guard(program := static.Program()):
        result = static.data("x", [2]) + 1
    executor = static.Executor("cpu")
    assert executor.run(program, {"x": [1, 2]}, [result])[0].tolist() == [2, 3]
    reference = weakref.ref(program)
    del program, result
    gc.collect()
    assert reference() is None


def test_cross_entropy_and_its_gradient_each_read_the_scores_in_one_kernel():
    classes = 5000
    scores = static.nn.fc(static.data("x", [None, 7, 8]), classes, num_flatten_dims=2)
    label = static.data("label", [None], "int64")
    loss = oarlock.nn.functional.cross_entropy(scores.reshape([-1, classes]), label)
    gradients = [gradient for _, gradient in static.append_backward(loss)]
    passes = [
        each
        for each in kernels(loss, *gradients)
        if not each.call and len(each.nest.shape) > 1 and each.nest.shape[-1] == classes
    ]
    forward, backward = passes
    assert not any(store.per_element for store in forward.nest.stores)
    # It writes the gradients of the scores and of the bias.
    assert sorted(store.per_element for store in backward.nest.stores) == [False, True]


def test_the_gradient_of_cross_entropy_takes_over_the_memory_of_the_scores():
    rows, classes = 64, 5000
    scores = static.nn.fc(static.data("x", [rows, 8]), classes)
    loss = oarlock.nn.functional.cross_entropy(scores, static.data("label", [rows], "int64"))
    gradients = [gradient for _, gradient in static.append_backward(loss)]
    (segment,) = static.plan(static.default_main_program(), "cpu", [loss, *gradients]).segments
    born = [buffer for buffers, _ in segment.general().main.memory.lifetimes for buffer in buffers]
    assert [bytes_of(each) for each in born].count(4 * rows * classes) == 1
