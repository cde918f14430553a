"""Merging the gradients of k small batches trains as one batch of them all does."""

import numpy as np
import pytest

import oarlock
from oarlock import nn, optimizer, static
from oarlock.distributed import fleet
from support.ranks import cases
from support.ranks.cases import fresh, stored, strategy

STEPS = 3


def merging(trainer, avg=True, **settings):
    fleet.init(is_collective=True)
    configs = {"k_steps": STEPS, "avg": avg}
    return fleet.distributed_optimizer(
        trainer, strategy(gradient_merge=True, gradient_merge_configs=configs, **settings)
    )


def feeds(step, parts):
    block = static.default_main_program().global_block()
    whole = {
        name: each.astype(block.var(name).dtype)
        for name, each in cases.batch(step).items()
        if block.has_var(name)
    }
    return [{name: np.split(each, parts)[part] for name, each in whole.items()} for part in range(parts)]


def started(executor):
    oarlock.seed(1)
    executor.run(static.default_startup_program())
    return static.default_main_program().all_parameters()


def trained(model, make, wrap, parts, executor):
    with fresh():
        schedule = optimizer.lr.ExponentialDecay(0.05, 0.5)
        wrap(make(schedule)).minimize(model())
        parameters = started(executor)
        for step in range(3):
            before = stored(parameters)
            for feed in feeds(step, parts):
                np.testing.assert_equal(stored(parameters), before)
                executor.run(feed=feed)
            schedule.step()
        return stored(parameters)


def clipped(kind, **options):
    return lambda rate: kind(rate, grad_clip=nn.ClipGradByGlobalNorm(0.3), **options)


@pytest.mark.parametrize(
    ("model", "make", "avg", "mode"),
    [
        (cases.layers, clipped(optimizer.AdamW, weight_decay=0.1, epsilon=1e-3), True, "compiled"),
        (cases.convolution, clipped(optimizer.Momentum, weight_decay=0.1), True, "reference"),
        (cases.embedding, clipped(optimizer.Adam, lazy_mode=True, epsilon=1e-3), False, "compiled"),
        (cases.embedding, lambda rate: optimizer.Adagrad(rate, epsilon=1e-3), False, "reference"),
    ],
)
def test_it_trains_as_one_large_batch(model, make, avg, executor):
    expected = trained(model, make, lambda trainer: trainer, 1, executor)
    found = trained(model, make, lambda trainer: merging(trainer, avg), STEPS, executor)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=3e-6, err_msg=name)


def test_an_overflow_skips_its_whole_update_and_lowers_the_scale_once(place):
    configs = {"init_loss_scaling": 64.0, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
    trainer = merging(optimizer.SGD(0.1), amp=True, amp_configs=configs)
    x = static.data("x", [1, 2])
    trainer.minimize(static.nn.fc(x, 1, bias_attr=False).sum())
    executor = static.Executor(place)
    (weight,), scale = started(executor), trainer.get_loss_scaling()
    first, scales = np.array(weight.get_value()), []
    for value in (1, np.inf, 1, 1, 2, 6):
        np.testing.assert_equal(np.array(weight.get_value()), first)
        executor.run(feed={"x": np.full((1, 2), value, "float32")})
        scales.append(np.array(scale.get_value()).item())
    assert scales == [64, 64, 32, 32, 32, 32]
    np.testing.assert_allclose(np.array(weight.get_value()), first - 0.1 * 3, rtol=1e-6)


def test_an_overflow_before_the_update_spoils_no_statistics():
    x, norm = static.data("x", [2, 1]), nn.BatchNorm1D(1, momentum=0.5)
    merging(optimizer.SGD(0.1), amp=True, amp_configs={"init_loss_scaling": 2.0}).minimize(
        norm(x).square().sum()
    )
    started(executor := static.Executor("cpu", "reference"))
    for value in (3, np.inf):
        executor.run(feed={"x": np.float32([[1], [value]])})
    assert np.array(norm._mean.get_value()) == 1


def test_statistics_move_in_every_step_and_a_checkpoint_holds_the_totals(tmp_path):
    x, norm = static.data("x", [None, 16]), nn.BatchNorm1D(16, momentum=0.5)
    trainer = merging(optimizer.Momentum(0.1))
    trainer.minimize(static.nn.fc(norm(x), 1).square().mean())
    main, executor = static.default_main_program(), static.Executor("cpu", "reference")
    parameters, (first, *others) = started(executor), feeds(0, STEPS)
    executor.run(feed=first)
    np.testing.assert_allclose(np.array(norm._mean.get_value()), first["x"].mean(0) / 2, atol=1e-6)
    assert trainer.state_dict()["gradient_merge_step_0"] == 1
    static.save(main, str(tmp_path / "early"))
    results = []
    for _ in range(2):
        for feed in others:
            executor.run(feed=feed)
            executor.run(main.clone(for_test=True), feed)
        results.append(stored(parameters))
        static.load(main, str(tmp_path / "early"))
    np.testing.assert_equal(*results)
    assert not np.array_equal(results[0]["fc_0.w_0"], stored(parameters)["fc_0.w_0"])


def test_a_step_is_one_segment_that_updates_in_place():
    merging(optimizer.Adam(grad_clip=nn.ClipGradByGlobalNorm(1.0))).minimize(cases.layers())
    plan = static.plan(static.default_main_program(), "cpu")
    (segment,) = plan.steps
    assert segment.updates.keys() == plan.flow.writes.keys()
    copied_back = segment.general().main.written_back
    assert not [buffer.shape for buffer in copied_back if buffer.shape]


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="k_steps must be at least 1"):
        strategy(gradient_merge_configs={"k_steps": 0})
    with pytest.raises(ValueError, match="has no key 'k_step'"):
        strategy(gradient_merge_configs={"k_step": 2})
    with pytest.raises(ValueError, match="decorate the optimizer before"):
        static.amp.decorate(merging(optimizer.SGD(0.1)))
