"""Optimizers, against their update rules written out in NumPy float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import static
from oarlock.nn.initializer import Assign
from oarlock.optimizer import SGD, Adam, Momentum

START = np.array([1.0, -2.0, 0.5])


def parameter(name="weight", dtype="float64", **attributes):
    return static.create_parameter([3], dtype, attr=oarlock.ParamAttr(name, Assign(START), **attributes))


def stored(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


def train(executor, steps=1):
    executor.run(static.default_startup_program())
    for _ in range(steps):
        executor.run()


def with_momentum(steps, mu, nesterov=False, decay=0.0, rescale=1.0):
    weight, velocity = START, 0
    for _ in range(steps):
        gradient = np.cos(weight) * rescale + decay * weight
        velocity = mu * velocity + gradient
        weight = weight - 0.1 * (gradient + mu * velocity if nesterov else velocity)
    return weight


def with_adam(steps, beta1=0.9, beta2=0.999, epsilon=1e-8, decay=0.0):
    weight, mean, square = START, 0, 0
    for step in range(1, steps + 1):
        gradient = np.cos(weight) + decay * weight
        mean, square = beta1 * mean + (1 - beta1) * gradient, beta2 * square + (1 - beta2) * gradient**2
        weight = weight - 0.1 * mean / (1 - beta1**step) / (np.sqrt(square / (1 - beta2**step)) + epsilon)
    return weight


RULES = {
    "sgd": (lambda: SGD(0.1), with_momentum(5, 0)),
    "sgd with decay": (lambda: SGD(0.1, weight_decay=0.3), with_momentum(5, 0, decay=0.3)),
    "momentum": (lambda: Momentum(0.1), with_momentum(5, 0.9)),
    "nesterov": (
        lambda: Momentum(0.1, 0.5, use_nesterov=True, weight_decay=0.3, rescale_grad=2),
        with_momentum(5, 0.5, True, 0.3, 2),
    ),
    "adam": (lambda: Adam(0.1), with_adam(5)),
    "tuned adam": (lambda: Adam(0.1, 0.5, 0.8, 0.01, weight_decay=0.3), with_adam(5, 0.5, 0.8, 0.01, 0.3)),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-6)])
@pytest.mark.parametrize("rule", RULES)
def test_update_rule(executor, rule, dtype, tolerance):
    make, expected = RULES[rule]
    make().minimize(parameter(dtype=dtype).sin().sum())
    train(executor, 5)
    assert stored("weight").dtype == dtype
    assert_allclose(stored("weight"), expected, rtol=0, atol=tolerance)


def test_minimize_returns_updates_and_pairs_and_names_its_state():
    weight = parameter()
    (update,), ((updated, gradient),) = Adam().minimize(weight.sum())
    assert (update.type, update.role, gradient.name) == ("adam", "optimize", "weight@GRAD")
    assert updated is weight
    assert update.input_arg_names[2:] == [
        "learning_rate_0",
        *(f"weight_{state}_0" for state in ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")),
    ]


def test_only_the_chosen_parameters_move(executor):
    moving, slow = parameter("moving"), parameter("slow", learning_rate=0.1)
    frozen, blocked, unlisted = (
        parameter("frozen", trainable=False),
        parameter("blocked"),
        parameter("unlisted"),
    )
    loss = oarlock.add_n([moving, slow, frozen, blocked, unlisted]).sum()
    SGD(1.0, [moving, "slow", moving, frozen, blocked]).minimize(loss, no_grad_set={blocked})
    train(executor)
    for name, step in {"moving": 1, "slow": 0.1, "frozen": 0, "blocked": 0, "unlisted": 0}.items():
        assert_allclose(stored(name), START - step)


def test_every_gradient_is_taken_before_any_update(executor):
    SGD(0.25).minimize((parameter("first") * parameter("second")).sum())
    train(executor)
    assert_allclose([stored("first"), stored("second")], [START * 0.75] * 2)


def test_set_lr_before_and_after_startup(executor):
    optimizer = SGD(1.0)
    optimizer.minimize(parameter().sum())
    optimizer.set_lr(0.5)
    train(executor)
    optimizer.set_lr(0.125)
    executor.run()
    assert optimizer.get_lr() == 0.125
    assert_allclose(stored("weight"), START - 0.625)


def test_changed_gradients_can_be_applied(executor):
    pairs = static.append_backward((parameter() ** 2).sum())
    SGD(1.0).apply_gradients([(weight, gradient.sign()) for weight, gradient in pairs])
    train(executor)
    assert_allclose(stored("weight"), START - np.sign(START))


def test_two_programs_share_one_optimizers_state(executor):
    optimizer, programs = Adam(0.1), [static.Program(), static.Program()]
    for program in programs:
        with static.program_guard(program):
            optimizer.minimize(parameter().sin().sum())
    executor.run(static.default_startup_program())
    for program in programs * 2:
        executor.run(program)
    assert_allclose(stored("weight"), with_adam(4))


def test_a_test_clone_does_not_train(executor):
    loss = (parameter() ** 2).sum()
    Adam(0.1, weight_decay=0.1).minimize(loss)
    clone = static.default_main_program().clone(for_test=True)
    executor.run(static.default_startup_program())
    assert [executor.run(clone, fetch_list=[loss])[0] for _ in range(3)] == [5.25] * 3
    assert_array_equal(stored("weight"), START)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SGD(lambda: 0.1), NotImplementedError, "set_lr"),
        (lambda: SGD(-0.1), ValueError, "at least 0"),
        (lambda: SGD("0.1"), TypeError, "number"),
        (lambda: SGD(grad_clip=object()), NotImplementedError, "grad_clip"),
        (lambda: SGD(parameters=[{"params": []}]), NotImplementedError, "groups"),
        (lambda: Adam(beta2=1), ValueError, "less than 1"),
        (lambda: Adam(amsgrad=True), NotImplementedError, "amsgrad"),
        (lambda: SGD().minimize(parameter().detach().sum()), ValueError, "no trainable parameter"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_adam_on_16_bit_parameters_takes_steps_of_the_learning_rate(executor, dtype):
    weight = static.create_parameter([3], dtype, default_initializer=oarlock.nn.initializer.Constant(0))
    oarlock.optimizer.Adam(2**-10).minimize((weight * static.data("x", [3], dtype)).sum())
    executor.run(static.default_startup_program())
    for _ in range(50):
        (value,) = executor.run(feed={"x": [1e-4, 3e-3, 1]}, fetch_list=[weight])
    np.testing.assert_allclose(value.astype("float64"), -50 * 2**-10, rtol=0.01)
