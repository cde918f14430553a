"""Embeddings, sparse updates and LoD ops under Paddle 3.3 and under Oarlock.

Paddle runs `sequence_pool` only in its legacy static mode, which a process chooses as it starts. So this file
is also the script that prints Paddle's results, all in that mode.
"""

import functools
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import oarlock

pytestmark = pytest.mark.skipif(importlib.util.find_spec("paddle") is None, reason="needs paddlepaddle")

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(6, 3)).astype(np.float32)
ROWS = RANDOM.normal(size=(7, 3)).astype(np.float32)
BATCHES = [[4, 1, 1, 0], [5, 5], [1, 3, 4]]


def lod_tensor(p, rows, lengths):
    return (p if p is oarlock else p.base).create_lod_tensor(rows, lengths, p.CPUPlace())


def training(p, executor, optimizer, options, **look_up):
    attr = p.ParamAttr(initializer=p.nn.initializer.Assign(TABLE))
    vectors = p.static.nn.embedding(p.static.data("ids", [None], "int64"), [6, 3], param_attr=attr, **look_up)
    loss = p.mean(vectors * vectors + vectors) * 10
    options = {name: value(p) if callable(value) else value for name, value in options.items()}
    getattr(p.optimizer, optimizer)(0.1, **options).minimize(loss)
    executor.run(p.static.default_startup_program())
    if p is oarlock and optimizer == "Adam" and look_up.get("is_sparse"):
        # Paddle's sparse Adam, unlike its dense one, corrects each step's bias as if it were the next step.
        for name, beta in (("beta1", 0.9), ("beta2", 0.999)):
            p.static.global_scope().find_var(f"embedding_0.w_0_{name}_pow_acc_0").get_tensor().set(beta**2)
    losses = [executor.run(feed={"ids": np.int64(ids)}, fetch_list=[loss])[0] for ids in BATCHES]
    return [*losses, p.static.global_scope().find_var("embedding_0.w_0").get_tensor()]


def pooling(p, executor, pool_type, lengths):
    x = p.static.data("x", [None, 3], "float32", len(lengths))
    x.stop_gradient = False
    pooled = p.static.nn.sequence_pool(x, pool_type, pad_value=0.5)
    fetch_list = [pooled, *p.static.gradients(p.mean(pooled * pooled), x)]
    return executor.run(feed={"x": lod_tensor(p, ROWS, lengths)}, fetch_list=fetch_list, return_numpy=False)


def joining(p, executor, axis, first, second):
    feed = {"a": lod_tensor(p, ROWS, first), "b": lod_tensor(p, -ROWS, second)}
    joined = p.concat([p.static.data(name, [None, 3], "float32", len(first)) for name in feed], axis)
    return executor.run(feed=feed, fetch_list=[joined], return_numpy=False)


def case(script, *arguments, **options):
    return lambda p, executor: script(p, executor, *arguments, **options)


CASES = {
    "sparse sgd": case(training, "SGD", {}, is_sparse=True),
    "sparse sgd with decay": case(training, "SGD", {"weight_decay": 0.1}, is_sparse=True),
    "sparse momentum": case(training, "Momentum", {}, is_sparse=True),
    "dense adam": case(training, "Adam", {}),
    "sparse adam": case(training, "Adam", {}, is_sparse=True),
    "lazy adam": case(training, "Adam", {"lazy_mode": True}, is_sparse=True),
    "sparse adagrad": case(training, "Adagrad", {"epsilon": 0.01}, is_sparse=True),
    "sparse rmsprop": case(training, "RMSProp", {"momentum": 0.5, "centered": True}, is_sparse=True),
    "sparse sgd clipped by norm": case(
        training, "SGD", {"grad_clip": lambda p: p.nn.ClipGradByNorm(0.5)}, is_sparse=True
    ),
    # Paddle clips by value only in this mode, and only a dense gradient.
    "dense sgd clipped by value": case(
        training, "SGD", {"grad_clip": lambda p: p.nn.ClipGradByValue(0.5, -0.25)}
    ),
    "dense with padding": case(training, "SGD", {}, padding_idx=-1),
    **{
        f"{pool_type} of {len(lengths)} levels": case(pooling, pool_type, lengths)
        for pool_type in ("sum", "average", "sqrt", "max", "first", "last")
        for lengths in ([[2, 4, 1]], [[2, 0, 3], [1, 2, 1, 0, 3]])
    },
    "concat of rows": case(joining, 0, [[2, 5]], [[1, 0, 6]]),
    "concat of nested rows": case(joining, 0, [[2], [2, 5]], [[1, 2], [1, 0, 6]]),
    "concat of columns": case(joining, 1, [[2, 5]], [[1, 0, 6]]),
}


def results(p, executor, name):
    """The values and the LoD of each result."""
    static = p.static
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
        p.utils.unique_name.guard(),
    ):
        tensors = CASES[name](p, executor)
        return [(np.array(each).tolist(), each.lod() if hasattr(each, "lod") else []) for each in tensors]


@functools.cache
def paddles_results():
    environment = os.environ | {"FLAGS_enable_pir_api": "0"}
    printed = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    return json.loads(printed.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", CASES)
def test_same_values_and_lods(executor, name):
    for (ours, lod), (theirs, expected_lod) in zip(
        results(oarlock, executor, name), paddles_results()[name], strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-5, strict=True)
        assert lod == expected_lod


if __name__ == "__main__":
    import paddle

    paddle.enable_static()
    print(
        json.dumps({name: results(paddle, paddle.static.Executor(paddle.CPUPlace()), name) for name in CASES})
    )
