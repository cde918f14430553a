"""Long loops and many new sizes, for which a GPU replays graphs. `tests/cuda_offline/` counts the costs."""

import numpy as np

import oarlock
from oarlock import static
from oarlock.graph.ops.loops import append_scan
from oarlock.nn import functional
from support.small_programs import start

GENERATOR = np.random.default_rng(0)
WEIGHT = GENERATOR.normal(size=(8, 8)).astype("float32") / 4


def test_a_scan_of_thousands_of_steps(place):
    def step(carried, slices):
        following = oarlock.tanh(carried[0] @ oarlock.to_tensor(WEIGHT) + slices[0])
        return [following], [following]

    _, (stacked,) = append_scan(step, [oarlock.zeros([2, 8])], [static.data("x", [None, 2, 8])], reverse=True)
    executor = static.Executor(place)
    for seed in range(3):
        x = np.random.default_rng(seed).normal(size=(3001, 2, 8)).astype("float32")
        expected = [np.zeros((2, 8))]
        for each in x[::-1]:
            expected.append(np.tanh(expected[-1] @ WEIGHT + each))
        (found,) = executor.run(feed={"x": x}, fetch_list=[stacked])
        np.testing.assert_allclose(found, expected[:0:-1], atol=1e-5)


def test_attention_over_a_cache_that_grows_in_every_step(place):
    x, position = static.data("x", [1, 8]), static.data("position", [], "int64")
    cache = static.create_global_var([150, 1, 8], 0.0, "float32", persistable=True)
    for _ in range(10):
        x = oarlock.sin(x @ oarlock.to_tensor(WEIGHT) + 1)
    cache[position : position + 1] = x + static.data("row", [1, 8])
    seen = cache[: position + 1]
    mixed = functional.scaled_dot_product_attention(x[None], seen, seen)
    executor, rows = static.Executor(place), []
    start(executor)
    for step in range(150):
        query, row = first = np.random.default_rng(step).normal(size=(2, 1, 8)).astype("float32")
        for _ in range(10):
            query = np.sin(query @ WEIGHT.astype("float64") + 1)
        rows.append((query + row)[0])
        weights = np.exp(query @ np.transpose(rows) / np.sqrt(8))
        (found,) = executor.run(feed={"x": first[0], "row": row, "position": step}, fetch_list=[mixed])
        np.testing.assert_allclose(found[0], weights @ rows / weights.sum(), atol=1e-5)
