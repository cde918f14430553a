"""Optimizers, schedules and sparse updates on generated CUDA kernels, with no GPU."""

import numpy as np
import test_optimizers
import train_recommender
from test_schedules import test_each_run_takes_the_schedulers_rate  # noqa: F401

import oarlock
from oarlock import static


def test_every_update_rule(executor):
    """In one program, since each program costs a run of the C++ compiler."""
    for name, (make, _) in test_optimizers.RULES.items():
        make().minimize(test_optimizers.parameter(name, "float32").sin().sum())
    test_optimizers.train(executor, 5)
    for name, (_, expected) in test_optimizers.RULES.items():
        np.testing.assert_allclose(test_optimizers.stored(name), expected, rtol=0, atol=1e-6, err_msg=name)


def test_the_recommender_sample_learns_as_it_does_on_the_cpu(place):
    tables = []
    for each in (place, oarlock.CPUPlace()):
        with static.scope_guard(static.Scope()):
            train_recommender.train(each, rows=5000, steps=3)
            tables.append(test_optimizers.stored("embedding_0.w_0"))
    np.testing.assert_allclose(*tables, atol=1e-4)
