"""Branches and loops under Paddle and under Oarlock."""

import numpy as np
import pytest

from support.parity import assert_same

RANDOM = np.random.default_rng(0)
ROWS, WEIGHT = RANDOM.normal(size=(2, 3)).astype("float32"), RANDOM.normal(size=(3, 3)).astype("float32")


def test_a_loop_that_reads_an_outer_weight(executor):
    def script(p, tensor):
        x, weight = tensor(ROWS), tensor(WEIGHT)
        count, y = p.static.nn.while_loop(
            lambda i, y: i < 4, lambda i, y: (i + 1, p.tanh(y @ weight)), [p.zeros([1], "int64"), x]
        )
        return [count, y, *p.static.gradients(p.sum(y * y), [x, weight])]

    assert_same(executor, script)


def test_a_loop_that_grows_and_counts_in_place(executor):
    def script(p, tensor):
        x = tensor(ROWS)
        return p.static.nn.while_loop(
            lambda i, y: i < 3,
            lambda i, y: (p.increment(i), p.concat([y * 2, x])),
            [p.zeros([1], "int64"), x],
        )

    assert_same(executor, script)


@pytest.mark.parametrize("number", [-1, 0, 2, 5])
def test_case_and_switch_case(executor, number):
    def script(p, tensor):
        x, index, nn = tensor(ROWS), tensor([number], "int32"), p.static.nn
        chosen = nn.case([(index < 0, lambda: x * x), (index < 1, lambda: p.exp(x)), (index < 3, lambda: -x)])
        switched = nn.switch_case(index, {2: lambda: p.sin(x), 0: lambda: x * 3})
        defaulted = nn.switch_case(index, [(5, lambda: x + 1)], default=lambda: p.abs(x))
        return [chosen, switched, defaulted, *p.static.gradients(p.sum(chosen * switched + defaulted), x)]

    assert_same(executor, script)


def test_training_through_a_loop_and_a_branch(executor):
    def script(p, tensor):
        layer, x = p.nn.Linear(3, 3, p.ParamAttr(initializer=p.nn.initializer.Assign(WEIGHT))), tensor(ROWS)
        _, y = p.static.nn.while_loop(
            lambda i, y: i < 3, lambda i, y: (i + 1, p.tanh(layer(y))), [p.zeros([1], "int64"), x]
        )
        error = p.mean((y - 0.5) ** 2)
        loss = p.static.nn.cond(error > 0.5, lambda: p.sqrt(error), lambda: error * 2)
        p.optimizer.SGD(0.1).minimize(loss)
        return [loss]

    assert_same(executor, script, steps=10, rtol=1e-4)
