"""Optimizers and sparse updates on generated CUDA kernels, with no GPU."""

import numpy as np
import train_recommender

import oarlock
from oarlock import static
from support.update_rules import RULES, parameter, stored, train


def test_every_update_rule(executor):
    """In one program, since each program costs a run of the C++ compiler."""
    for name, (make, _) in RULES.items():
        make().minimize(parameter(name, "float32").sin().sum())
    train(executor, 5)
    for name, (_, expected) in RULES.items():
        np.testing.assert_allclose(stored(name), expected, rtol=0, atol=1e-6, err_msg=name)


def test_the_recommender_sample_learns_as_it_does_on_the_cpu(place):
    tables = []
    for each in (place, oarlock.CPUPlace()):
        with static.scope_guard(static.Scope()):
            train_recommender.train(each, rows=5000, steps=3)
            tables.append(stored("embedding_0.w_0"))
    np.testing.assert_allclose(*tables, atol=1e-4)
