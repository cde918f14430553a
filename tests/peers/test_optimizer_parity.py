"""Loss curves and learning rates under Paddle 3.3 and under Oarlock."""

import math

import numpy as np
import pytest

import oarlock
from support.parity import assert_same, paddle

RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = (RANDOM.normal(size=(5, 3)).astype(np.float32) for _ in range(2))
START = RANDOM.normal(size=(2, 3, 3)).astype(np.float32)


def model(p, tensor, **first):
    """Two layers of one shape, which share their kernels. `first` is for the first one's `ParamAttr`."""
    weights = [
        p.static.create_parameter(
            [3, 3], "float32", attr=p.ParamAttr(name, p.nn.initializer.Assign(values), **attributes)
        )
        for name, values, attributes in zip(("first", "second"), START, (first, {}), strict=True)
    ]
    error = p.matmul(p.tanh(p.matmul(tensor(INPUTS), weights[0])), weights[1]) - tensor(TARGETS)
    return p.mean(error * error), weights


def curve(make, first=lambda p: {}):
    def script(p, tensor):
        loss, _ = model(p, tensor, **first(p))
        make(p).minimize(loss)
        return [loss]

    return script


BETAS = {"beta1": 0.7, "beta2": 0.5, "epsilon": 0.01}
CURVES = {
    "sgd": curve(lambda p: p.optimizer.SGD(0.1, weight_decay=0.2)),
    "momentum": curve(lambda p: p.optimizer.Momentum(0.1, 0.7, use_nesterov=True, weight_decay=0.2)),
    "adagrad": curve(lambda p: p.optimizer.Adagrad(0.1, 0.01, initial_accumulator_value=0.2)),
    "rmsprop": curve(lambda p: p.optimizer.RMSProp(0.02, 0.8, 0.01)),
    "centred rmsprop": curve(lambda p: p.optimizer.RMSProp(0.02, 0.8, 0.01, momentum=0.5, centered=True)),
    "adadelta": curve(lambda p: p.optimizer.Adadelta(0.7, 0.01, 0.8)),
    "adam": curve(lambda p: p.optimizer.Adam(0.1, **BETAS, weight_decay=0.2)),
    "amsgrad": curve(lambda p: p.optimizer.Adam(0.1, **BETAS, amsgrad=True)),
    "adamw": curve(
        lambda p: p.optimizer.AdamW(
            0.1, **BETAS, weight_decay=0.5, apply_decay_param_fun=lambda name: name == "first", amsgrad=True
        )
    ),
    "adamw with a regularizer": curve(
        lambda p: p.optimizer.AdamW(0.1), lambda p: {"regularizer": p.regularizer.L2Decay(0.3)}
    ),
    "adamax": curve(lambda p: p.optimizer.Adamax(0.1, **BETAS)),
    "lamb": curve(
        lambda p: p.optimizer.Lamb(
            0.05, 0.3, **BETAS, exclude_from_weight_decay_fn=lambda weight: weight.name == "first"
        )
    ),
    "lamb that always adapts": curve(lambda p: p.optimizer.Lamb(0.05, 0.0, **BETAS, always_adapt=True)),
    "regularizers": curve(
        lambda p: p.optimizer.SGD(0.1, weight_decay=p.regularizer.L2Decay(0.2)),
        lambda p: {"regularizer": p.regularizer.L1Decay(0.3), "learning_rate": 0.5},
    ),
    "clip by norm": curve(lambda p: p.optimizer.SGD(0.1, grad_clip=p.nn.ClipGradByNorm(0.6))),
    "clip, then decay": curve(
        lambda p: p.optimizer.SGD(0.1, weight_decay=0.2, grad_clip=p.nn.ClipGradByGlobalNorm(0.6))
    ),
    "need_clip": curve(
        lambda p: p.optimizer.SGD(0.1, grad_clip=p.nn.ClipGradByGlobalNorm(0.3)),
        lambda p: {"need_clip": False},
    ),
    "frozen": curve(lambda p: p.optimizer.SGD(0.1, weight_decay=0.2), lambda p: {"trainable": False}),
}


@pytest.mark.parametrize("name", CURVES)
def test_same_loss_curve(executor, name):
    assert_same(executor, CURVES[name], steps=8)


def trained(p, executor, make):
    """The losses under `make(p, weights)`, which gives an optimizer and what to call after each run."""
    main, startup = p.static.Program(), p.static.Program()
    with p.static.scope_guard(p.static.Scope()), p.static.program_guard(main, startup):
        loss, weights = model(p, p.assign)
        optimizer, advance = make(p, weights)
        optimizer.minimize(loss)
        executor.run(startup)
        return [(executor.run(main, fetch_list=[loss])[0], advance())[0] for _ in range(8)]


def scheduled(p, weights):
    scheduler = p.optimizer.lr.LinearWarmup(p.optimizer.lr.ExponentialDecay(0.2, 0.7), 3, 0.01, 0.2)
    return p.optimizer.Momentum(scheduler), scheduler.step


def test_same_loss_curve_under_a_schedule(executor):
    theirs = trained(paddle, paddle.static.Executor(paddle.CPUPlace()), scheduled)
    np.testing.assert_allclose(trained(oarlock, executor, scheduled), theirs, rtol=2e-5)


def test_groups_give_the_loss_curve_of_paddles_dynamic_mode(executor):
    def grouped(p, weights):
        groups = [
            {"params": weights[:1], "learning_rate": 0.5, "weight_decay": 0.3, "beta1": 0.6},
            {"params": weights[1:], "beta1": 0.8},
        ]
        clip = p.nn.ClipGradByGlobalNorm(0.3)
        return p.optimizer.Adam(0.1, epsilon=0.1, parameters=groups, grad_clip=clip), lambda: None

    theirs = []
    with paddle.base.dygraph.guard():
        initializers = map(paddle.nn.initializer.Assign, START)
        weights = [paddle.create_parameter([3, 3], "float32", attr=each) for each in initializers]
        optimizer, _ = grouped(paddle, weights)
        for _ in range(8):
            error = paddle.tanh(paddle.to_tensor(INPUTS) @ weights[0]) @ weights[1] - paddle.to_tensor(
                TARGETS
            )
            (loss := (error * error).mean()).backward()
            optimizer.step()
            optimizer.clear_grad()
            theirs.append(loss.item())
    np.testing.assert_allclose(trained(oarlock, executor, grouped), theirs, rtol=2e-5)


def own_scheduler(lr):
    class Wave(lr.LRScheduler):
        def get_lr(self):
            return self.base_lr * (2 + math.sin(self.last_epoch))

    return Wave(0.3, last_epoch=4)


SCHEDULERS = [
    own_scheduler,
    lambda lr: lr.NoamDecay(64, 7, 2.0),
    lambda lr: lr.PiecewiseDecay([3, 9], [0.5, 0.2, 0.1]),
    lambda lr: lr.NaturalExpDecay(0.5, 0.1),
    lambda lr: lr.InverseTimeDecay(0.5, 0.1, last_epoch=5),
    lambda lr: lr.PolynomialDecay(0.5, 11, 0.01, 2.0),
    lambda lr: lr.PolynomialDecay(0.5, 7, power=0.5, cycle=True),
    lambda lr: lr.LinearWarmup(0.4, 5, 0.1, 0.5),
    lambda lr: lr.LinearWarmup(lr.CosineAnnealingDecay(0.5, 9), 5, 0, 0.5),
    lambda lr: lr.ExponentialDecay(0.5, 0.9),
    lambda lr: lr.MultiStepDecay(0.5, [2, 7, 8], 0.5),
    lambda lr: lr.StepDecay(0.5, 4, 0.7),
    lambda lr: lr.LambdaDecay(0.5, lambda epoch: 1 / (1 + epoch % 5)),
    lambda lr: lr.MultiplicativeDecay(0.5, lambda epoch: 1 - 0.5 / epoch),
    lambda lr: lr.CosineAnnealingDecay(0.5, 9, 0.01),
    lambda lr: lr.CosineAnnealingWarmRestarts(0.5, 4),
    lambda lr: lr.CosineAnnealingWarmRestarts(0.5, 3, 2, 0.01),
    lambda lr: lr.OneCycleLR(0.5, 30),
    lambda lr: lr.OneCycleLR(0.5, 30, 10, 0.002, 0.25, "linear", three_phase=True),
    lambda lr: lr.CyclicLR(0.1, 0.5, 4),
    lambda lr: lr.CyclicLR(0.1, 0.5, 3, 5, "triangular2"),
    lambda lr: lr.CyclicLR(0.1, 0.5, 3, 5, "exp_range", 0.9),
    lambda lr: lr.CyclicLR(0.1, 0.5, 3, scale_fn=lambda cycle: 1 / cycle),
    lambda lr: lr.CyclicLR(0.1, 0.5, 3, scale_fn=lambda step: 1 / (1 + step), scale_mode="iterations"),
    lambda lr: lr.LinearLR(0.5, 12, 0.2, 0.9),
    lambda lr: lr.ReduceOnPlateau(0.5, patience=1, factor=0.5, cooldown=2, min_lr=0.05),
    lambda lr: lr.ReduceOnPlateau(0.5, "max", 0.5, 2, 0.3, "abs", epsilon=0.02),
    lambda lr: lr.ReduceOnPlateau(0.5, "max", 0.5, 0, 0.2),
]
METRICS = 2 + np.random.default_rng(1).random(29)


@pytest.mark.parametrize("make", SCHEDULERS, ids=lambda make: type(make(oarlock.optimizer.lr)).__name__)
def test_same_rates(make):
    def rates(lr):
        scheduler = make(lr)
        seen = [scheduler()]
        for metric in METRICS:
            scheduler.step(*([metric] if isinstance(scheduler, lr.ReduceOnPlateau) else []))
            seen.append(scheduler())
        return [*seen, scheduler.last_epoch]

    np.testing.assert_allclose(
        rates(oarlock.optimizer.lr), rates(paddle.optimizer.lr), rtol=1e-10, atol=1e-15
    )


def test_every_scheduler_of_paddles_is_compared():
    compared = {type(make(oarlock.optimizer.lr)).__name__ for make in SCHEDULERS} - {"Wave"}
    assert compared | {"LRScheduler"} == set(paddle.optimizer.lr.__all__) == set(oarlock.optimizer.lr.__all__)


@pytest.mark.parametrize("avg", [True, False])
def test_gradient_merge_with_checkpoints_follows_paddles(avg):
    """Paddle has both only for its older IR. Its fleet builds them from these two wrappers."""

    def in_paddle(optimizer, loss, checkpoints):
        merging = paddle.incubate.optimizer.GradientMergeOptimizer(optimizer, k_steps=3, avg=avg)
        recomputing = paddle.incubate.optimizer.RecomputeOptimizer(optimizer)
        recomputing._set_checkpoints(checkpoints)
        merging.apply_optimize(loss, None, recomputing.backward(loss))

    def in_oarlock(optimizer, loss, checkpoints):
        fleet = oarlock.distributed.fleet
        fleet.init(is_collective=True)
        strategy = fleet.DistributedStrategy()
        strategy.recompute, strategy.recompute_configs = True, {"checkpoints": checkpoints}
        strategy.gradient_merge, strategy.gradient_merge_configs = True, {"k_steps": 3, "avg": avg}
        fleet.distributed_optimizer(optimizer, strategy).minimize(loss)

    def trained(p, minimize):
        main, startup, static = p.static.Program(), p.static.Program(), p.static
        with static.scope_guard(static.Scope()):
            with static.program_guard(main, startup), p.utils.unique_name.guard():
                outputs, weights = [static.data("x", [3, 3], "float32")], []
                for values in START:
                    first = p.nn.initializer.Assign(values)
                    weights.append(static.create_parameter([3, 3], "float32", default_initializer=first))
                    outputs.append(p.nn.functional.silu(p.nn.functional.linear(outputs[-1], weights[-1])))
                clip = p.nn.ClipGradByValue(0.5)
                optimizer = p.optimizer.Momentum(0.1, weight_decay=0.2, grad_clip=clip)
                minimize(optimizer, p.mean(outputs[-1] * outputs[-1]), outputs[1:])
            executor = static.Executor(p.CPUPlace())
            executor.run(startup)
            return [executor.run(main, {"x": INPUTS[step % 3 :][:3]}, weights) for step in range(7)]

    with paddle.pir_utils.OldIrGuard():
        theirs = trained(paddle, in_paddle)
    np.testing.assert_allclose(trained(oarlock, in_oarlock), theirs, rtol=1e-5, atol=1e-6)
