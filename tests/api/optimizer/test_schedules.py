"""Learning-rate schedulers: how runs follow them, and their state. tests/peers compares their rates."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock
from oarlock import static
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.optimizer import SGD, lr


def descend(optimizer, **attributes):
    """A weight that starts at 0, and from which each run takes the learning rate."""
    attr = oarlock.ParamAttr("weight", oarlock.nn.initializer.Constant(), **attributes)
    weight = static.create_parameter([3], "float64", attr=attr)
    optimizer.minimize(weight.sum())
    return weight


@pytest.mark.cuda_offline
def test_each_run_takes_the_schedulers_rate(executor):
    scheduler = lr.ExponentialDecay(1.0, 0.5)
    optimizer = SGD(scheduler)
    weight = descend(optimizer, learning_rate=2)
    executor.run(static.default_startup_program())
    total = 0
    for expected in (1, 0.5, 0.25):
        assert optimizer.get_lr() == expected
        for _ in range(2):
            value, rate = executor.run(fetch_list=[weight, "learning_rate_0"])
            total += 2 * expected
            assert (rate, value[0]) == (expected, -total)
        scheduler.step()


def test_stepping_causes_no_plan_no_bind_and_no_copy(mode, monkeypatch):
    place, scheduler = oarlock.SimulatedPlace(0), lr.StepDecay(1.0, 1, 0.5)
    weight = descend(SGD(scheduler), learning_rate=2)
    executor, program = static.Executor(place, mode), static.default_main_program()
    executor.run(static.default_startup_program())
    executor.run()
    copies = oarlock.DeviceContextPool.instance().get(place).copies
    before = (dict(program.derived), copies.to_device, copies.to_host)
    with monkeypatch.context() as patch:
        patch.setattr(SegmentStep, "_bind", lambda *_: pytest.fail("a segment was bound again"))
        for _ in range(3):
            scheduler.step()
            executor.run()
    assert (program.derived, copies.to_device, copies.to_host) == before
    assert_allclose(np.array(static.global_scope().find_var(weight.name).get_tensor()), -2 * 1.875)


def test_a_clone_follows_the_schedule_in_any_scope(executor):
    scheduler, scope = lr.PiecewiseDecay([1], [1.0, 0.25]), static.Scope()
    weight = descend(SGD(scheduler))
    clone = static.default_main_program().clone()
    executor.run(static.default_startup_program(), scope=scope)
    scheduler.step()
    assert_allclose(executor.run(clone, fetch_list=[weight], scope=scope.new_scope())[0], -0.25)
    assert clone.clone(for_test=True).schedules == {}


def test_a_scheduler_can_be_set_after_training_has_begun(executor):
    optimizer = SGD(1.0)
    weight = descend(optimizer)
    executor.run(static.default_startup_program())
    executor.run(fetch_list=[weight])
    optimizer.set_lr_scheduler(lr.StepDecay(0.5, 1))
    assert_allclose(executor.run(fetch_list=[weight])[0], -1.5)
    with pytest.raises(RuntimeError, match="comes from a scheduler"):
        optimizer.set_lr(0.1)


def test_the_rate_may_be_a_variable(executor):
    weight = descend(SGD(static.data("rate", [1], "float32") / 2), learning_rate=3)
    executor.run(static.default_startup_program())
    values = [executor.run(feed={"rate": [rate]}, fetch_list=[weight])[0][0] for rate in (1, 0.5)]
    assert values == [-1.5, -2.25]


def test_get_lr_agrees_with_the_scope(executor):
    optimizer = SGD(1.0)
    descend(optimizer)
    executor.run(static.default_startup_program())
    static.global_scope().find_var("learning_rate_0").get_tensor().set(0.125)
    assert optimizer.get_lr() == 0.125


class Remembering(lr.LRScheduler):
    """Keeps state of several types, and says nothing of it."""

    def __init__(self, scale=1.0):
        self.scale, self.calls, self.seen = scale, 0, ()
        self.drift, self.mean = np.float32(0.1), np.zeros(2, "float32")
        self.parts = {"inner": [lr.StepDecay(1.0, 2, 0.9)]}
        super().__init__(0.5)

    def get_lr(self):
        (inner,) = self.parts["inner"]
        inner.step()
        self.calls, self.seen = self.calls + 1, (*self.seen[-2:], self.last_lr)
        self.drift, self.mean = self.drift * np.float32(0.93), (self.mean + self.last_lr) / 3
        return self.scale * inner() / self.calls + sum(self.seen) / 9 + self.drift + self.mean[0]


RESUMED = {
    "own": Remembering,
    "nested": lambda: lr.LinearWarmup(lr.LinearWarmup(Remembering(), 2, 0.2, 0.3), 2, 0, 0.2),
    "plateau": lambda: lr.ReduceOnPlateau(0.5, patience=1, factor=0.7, cooldown=2),
    "multiplicative": lambda: lr.MultiplicativeDecay(0.5, lambda epoch: 1 - 0.3 / epoch),
    "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.5, 2, 2),
    "one cycle": lambda: lr.OneCycleLR(0.5, 20),
}


@pytest.mark.parametrize("pause", [0, 3, 7])
@pytest.mark.parametrize("name", RESUMED)
def test_a_state_that_went_through_json_resumes_with_the_same_bits(name, pause):
    def rates(scheduler, steps):
        seen = [scheduler()]
        for step in steps:
            scheduler.step(*([np.float32([2 + math.sin(step)])] if name == "plateau" else []))
            seen.append(scheduler())
        return seen

    scheduler = RESUMED[name]()
    rates(scheduler, range(pause))
    saved = json.dumps(scheduler.state_dict(), allow_nan=False)
    expected = rates(scheduler, range(pause, 20))
    assert len(set(expected)) > 2
    for resumed in (RESUMED[name](), scheduler):
        resumed.set_state_dict(json.loads(saved))
        assert rates(resumed, range(pause, 20)) == expected


def test_settings_are_not_state():
    assert lr.StepDecay(0.5, 3).state_dict() == {"last_epoch": 0, "last_lr": 0.5}
    resumed = Remembering(scale=2.0)
    resumed.set_state_dict(Remembering().state_dict())
    assert resumed.scale == 2.0


@pytest.mark.parametrize(
    "make",
    [lambda **given: lr.CosineAnnealingDecay(0.5, 9, **given), lambda **given: lr.LinearLR(0.5, 9, **given)],
)
def test_starting_at_an_epoch_gives_the_rate_of_stepping_there(make):
    stepped, jumped = make(), make()
    for _ in range(5):
        stepped.step()
    jumped.step(5)
    assert make(last_epoch=4)() == jumped() == stepped() != make()()


def test_a_plateau_ignores_nan_and_handles_negative_metrics():
    scheduler = lr.ReduceOnPlateau(1.0, factor=0.5, patience=1, threshold=0.1)
    for metric in (math.nan, -1.0, -0.95, -1.05):
        scheduler.step(metric)
    assert (scheduler.best, scheduler()) == (-1.0, 0.5)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: lr.LRScheduler(), NotImplementedError, "must define get_lr"),
        (lambda: lr.StepDecay(-1, 2), ValueError, "learning_rate must be at least 0"),
        (lambda: lr.StepDecay(0.1, 0), ValueError, "step_size must be at least 1"),
        (lambda: lr.CosineAnnealingDecay(0.1, 2.5), TypeError, "T_max must be .* integer"),
        (lambda: lr.PiecewiseDecay([1, 2], [0.1, 0.2]), ValueError, "one more value than boundaries"),
        (lambda: lr.MultiStepDecay(0.1, [3, 1]), ValueError, "ascending"),
        (lambda: lr.LambdaDecay(0.1, 0.5), TypeError, "lr_lambda must be callable"),
        (lambda: lr.CyclicLR(0.1, 1, 2, mode="square"), ValueError, "mode must be one of"),
        (lambda: lr.OneCycleLR(0.1, 5).step(6), ValueError, "past its 5 total_steps"),
        (lambda: lr.LinearWarmup(lr.ReduceOnPlateau(0.1), 2, 0, 1), TypeError, "needs a metric"),
        (lambda: lr.ReduceOnPlateau(0.1).step(np.ones(2)), TypeError, "the metric must be"),
        (
            lambda: lr.ReduceOnPlateau(0.1).set_state_dict(lr.StepDecay(1, 1).state_dict()),
            ValueError,
            "lacks",
        ),
        (lambda: lr.StepDecay(1, 1).set_state_dict({"last_epoch": 1, "last_lr": "x"}), TypeError, "last_lr"),
        (lambda: SGD(static.data("rate", [2])), ValueError, "one element"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
