"""Optimizers, against their update rules written out in NumPy float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import nn, static
from oarlock.optimizer import SGD, Adam, AdamW, Momentum
from oarlock.regularizer import L1Decay, L2Decay
from support.update_rules import RULES, START, parameter, stored, train, with_adam, with_momentum


@pytest.mark.rotated
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-6)])
@pytest.mark.parametrize("rule", RULES)
def test_update_rule(executor, rule, dtype, tolerance):
    make, expected = RULES[rule]
    make().minimize(parameter(dtype=dtype).sin().sum())
    train(executor, 5)
    assert stored("weight").dtype == dtype
    assert_allclose(stored("weight"), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("rule", RULES)
def test_an_update_is_one_pass_in_place(place, rule):
    weight = static.create_parameter([7, 9], "float32")
    RULES[rule][0]().apply_gradients([(weight, static.data("gradient", [7, 9]))])
    plan = static.plan(static.default_main_program(), place, strict=True)
    assert plan.uncompiled == []
    passes = [each for each in plan.segments[-1].general().main.kernels if np.prod(each.nest.shape) == 63]
    assert [each.ops for each in passes if "write-back" in each.ops] == []
    # Lamb first takes two norms.
    assert [each.commits for each in passes] == ([False, False, True] if rule == "lamb" else [True])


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


def test_minimize_in_two_halves_outside_the_programs_guard(executor):
    main, startup, optimizer = static.Program(), static.Program(), Momentum(1.0)
    with static.program_guard(main, startup):
        weights = [parameter(name) for name in ("moving", "frozen", "without")]
        loss = oarlock.add_n(weights).sum()
    moving, frozen, (without, _) = optimizer.backward(loss)
    weights[1].trainable = False
    assert len(optimizer.apply_optimize(loss, startup, [moving, frozen, (without, None)])) == 1
    executor.run(startup)
    executor.run(main)
    assert_allclose([stored(each.name) for each in weights], [START - 1, START, START])


def test_a_parameters_own_regularizer_replaces_the_optimizers(executor):
    own = {"usual": None, "l1": L1Decay(0.25), "exempt": L2Decay(0)}
    loss = oarlock.add_n([parameter(name, regularizer=each) for name, each in own.items()]).sum()
    SGD(1.0, weight_decay=L2Decay(0.5)).minimize(loss)
    train(executor)
    assert_allclose([*map(stored, own)], [START / 2 - 1, START - np.sign(START) / 4 - 1, START - 1])


def test_adamw_decays_only_the_chosen_parameters(executor):
    loss = (parameter("decayed") + parameter("bias")).sum()
    AdamW(0.5, epsilon=0, weight_decay=0.2, apply_decay_param_fun=lambda name: name != "bias").minimize(loss)
    train(executor)
    assert_allclose([stored("decayed"), stored("bias")], [START * 0.9 - 0.5, START - 0.5], atol=1e-12)


def test_groups_override_the_optimizers_settings(executor):
    tuned, usual, outside = map(parameter, ("tuned", "usual", "outside"))
    groups = [{"params": [tuned], "learning_rate": 0.5, "momentum": 0.5, "weight_decay": 0.3}]
    groups.append({"params": usual, "learning_rate": 0.5})
    Momentum(0.2, parameters=groups).minimize((tuned.sin() + usual.sin() + outside.sin()).sum())
    train(executor, 5)
    assert_allclose(stored("tuned"), with_momentum(5, 0.5, decay=0.3))
    assert_allclose([stored("usual"), stored("outside")], [with_momentum(5, 0.9), START])


GRADIENTS = np.array([[3.0, 0, -4], [0, 12, 0], [100, 100, 100]])
CLIPPED = {
    "value": (nn.ClipGradByValue(3.5), [[3, 0, -3.5], [0, 3.5, 0]]),
    "range": (nn.ClipGradByValue(5, 1), [[3, 1, 1], [1, 5, 1]]),
    "norm": (nn.ClipGradByNorm(6), [[3, 0, -4], [0, 6, 0]]),
    "global norm": (nn.ClipGradByGlobalNorm(6.5), GRADIENTS[:2] / 2),
    "global norm not reached": (nn.ClipGradByGlobalNorm(14), GRADIENTS[:2]),
}


@pytest.mark.parametrize("name", CLIPPED)
def test_clipping_comes_before_decay_and_spares_who_opts_out(executor, name):
    clip, expected = CLIPPED[name]
    weights = [parameter("first"), parameter("second"), parameter("spared", need_clip=False)]
    loss = oarlock.add_n([weight * slope for weight, slope in zip(weights, GRADIENTS, strict=True)]).sum()
    SGD(1.0, weight_decay=0.5, grad_clip=clip).minimize(loss)
    train(executor)
    assert_allclose([stored(each.name) for each in weights], START / 2 - [*expected, GRADIENTS[2]])


@pytest.mark.parametrize(
    ("dtype", "limit", "scale", "expected"),
    [
        ("float32", 1, 0, 0),
        ("float32", 0, 0, 0),
        ("float32", 5, 1e30, 1),
        ("float16", 5 * 2**-12, 1e4, 2**-12),
    ],
)
def test_clipping_a_norm_of_zero_or_one_whose_square_overflows(executor, dtype, limit, scale, expected):
    pair = parameter(dtype=dtype), static.data("gradient", [3], dtype)
    ((_, clipped),) = nn.ClipGradByGlobalNorm(limit)([pair])
    (value,) = executor.run(feed={"gradient": (GRADIENTS[0] * scale).astype(dtype)}, fetch_list=[clipped])
    assert value.dtype == dtype
    assert_allclose(value, GRADIENTS[0] * expected, rtol=1e-6)


def test_state_dict_resumes_with_the_same_bits(executor):
    scheduler = oarlock.optimizer.lr.StepDecay(0.1, 1, 0.5)
    optimizer = Adam(scheduler)
    optimizer.minimize(parameter().sin().sum())
    train(executor, 2)
    state, weight, ends = optimizer.state_dict(), stored("weight"), []
    for _ in range(2):
        scheduler.step()
        ends.append(executor.run(fetch_list=["weight"])[0])
        optimizer.set_state_dict(state)
        static.global_scope().find_var("weight").get_tensor().set(weight)
    assert_array_equal(*ends)
    with pytest.raises(ValueError, match=r"'weight_moment2_0' must have shape \[3\]"):
        optimizer.set_state_dict(state | {"weight_moment1_0": np.ones(3), "weight_moment2_0": np.ones(4)})
    with pytest.raises(ValueError, match=r"has the unknown \['other'\]"):
        optimizer.set_state_dict(state | {"other": 1})
    assert_array_equal(stored("weight_moment1_0"), state["weight_moment1_0"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("multi_precision", [False, True])
def test_multi_precision_keeps_steps_too_small_for_16_bits(executor, dtype, multi_precision):
    SGD(2**-13, multi_precision=multi_precision).minimize(parameter(dtype=dtype).sum())
    train(executor, 128)
    assert_array_equal(stored("weight"), (START - multi_precision * 2**-6).astype(dtype), strict=True)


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
        (lambda: SGD(lambda: 0.1), TypeError, "LambdaDecay"),
        (lambda: SGD(-0.1), ValueError, "at least 0"),
        (lambda: SGD("0.1"), TypeError, "number"),
        (lambda: SGD(grad_clip=object()), TypeError, "grad_clip must be callable"),
        (lambda: SGD(parameters=[{"params": [], "beta1": 0.5}]), ValueError, "no setting 'beta1'"),
        (lambda: SGD(parameters=[{"params": ["w"]}, {"params": ["w"]}]), ValueError, "in two groups"),
        (lambda: Adam(parameters=[{"params": [], "beta1": 1}]), ValueError, "less than 1"),
        (lambda: SGD(weight_decay=-1), ValueError, "weight_decay must be at least 0"),
        (lambda: AdamW(weight_decay=L2Decay(0.1)), TypeError, "weight_decay must be a .* number"),
        (lambda: parameter(regularizer=0.1), TypeError, "L1Decay or L2Decay"),
        (lambda: nn.ClipGradByValue(1, 2), ValueError, "min <= max"),
        (lambda: nn.ClipGradByNorm(-1), ValueError, "at least 0"),
        (lambda: SGD().apply_gradients([parameter()]), TypeError, "pairs"),
        (lambda: Adam(beta2=1), ValueError, "less than 1"),
        (lambda: AdamW(use_lowprecision_moment=True), NotImplementedError, "use_lowprecision_moment"),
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
