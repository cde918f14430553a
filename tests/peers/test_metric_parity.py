"""Metrics, strategies and profiler schedules against Paddle 3.3.

Only its older mode keeps the counts of `static.auc` between runs, so that runs in a process of its own.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import oarlock

paddle = pytest.importorskip("paddle")
GENERATOR = np.random.default_rng(0)
CHANCES, LABELS = GENERATOR.random((5, 30, 1), "float32"), GENERATOR.integers(0, 2, (5, 30, 1))
SCORES = np.concatenate([1 - CHANCES, CHANCES], 2)


def running_auc(p, executor):
    static = p.static
    scores, label = static.data("scores", [None, 2]), static.data("label", [None, 1], "int64")
    overall, recent, state = static.auc(scores, label, num_thresholds=40, slide_steps=2)
    programs = [static.default_main_program(), static.default_main_program().clone(for_test=True)]
    executor.run(static.default_startup_program())
    runs = [
        executor.run(
            programs[step % 2], {"scores": SCORES[step], "label": LABELS[step]}, [overall, recent, *state]
        )
        for step in range(5)
    ]
    return [each.name for each in state], [each.tolist() for run in runs for each in run]


def test_auc_and_its_counts(place):
    environment = os.environ | {"FLAGS_enable_pir_api": "0"}
    printed = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    their_names, theirs = json.loads(printed.stdout.splitlines()[-1])
    names, ours = running_auc(oarlock, oarlock.static.Executor(place))
    assert names == their_names
    for value, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(value, expected, 1e-12, strict=True)


@pytest.mark.parametrize(("name", "inputs"), [("Precision", CHANCES), ("Recall", CHANCES), ("Auc", SCORES)])
def test_binary_metrics(name, inputs):
    ours, theirs = (getattr(p.metric, name)() for p in (oarlock, paddle))
    for batch in zip(inputs, LABELS, strict=True):
        ours.update(*batch)
        theirs.update(*batch)
    assert (ours.name(), ours.accumulate()) == (theirs.name(), pytest.approx(theirs.accumulate(), 1e-12))


def test_accuracy():
    ours, theirs = (p.metric.Accuracy((1, 2), "hits") for p in (oarlock, paddle))
    for batch in zip(GENERATOR.random((5, 30, 4), "float32"), LABELS, strict=True):
        with paddle.base.dygraph.guard():
            expected = theirs.compute(*map(paddle.to_tensor, batch)).numpy()
        np.testing.assert_array_equal(ours.compute(*batch), expected, strict=True)
        assert ours.update(expected) == pytest.approx(theirs.update(expected))
    assert (ours.name(), ours.accumulate()) == (theirs.name(), pytest.approx(theirs.accumulate()))


def test_profiler_schedules():
    phases = {"closed": 2, "ready": 1, "record": 3, "repeat": 2, "skip_first": 3}
    ours, theirs = (p.profiler.make_scheduler(**phases) for p in (oarlock, paddle))
    assert [ours(step).name for step in range(20)] == [theirs(step).name for step in range(20)]


def test_the_defaults_of_a_build_strategy():
    ours, theirs = oarlock.static.BuildStrategy(), paddle.static.BuildStrategy()
    shared = [name for name in vars(ours) if hasattr(theirs, name) and name != "reduce_strategy"]
    assert len(shared) > 25
    assert [getattr(ours, name) for name in shared] == [getattr(theirs, name) for name in shared]


if __name__ == "__main__":
    paddle.enable_static()
    print(json.dumps(running_auc(paddle, paddle.static.Executor(paddle.CPUPlace()))))
