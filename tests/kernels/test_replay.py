"""A bound step, run again and again: on a GPU the second run captures a graph and later ones replay it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from oarlock import static

pytestmark = pytest.mark.cuda_offline
RUNS = 5


def on_device(executor, array):
    """The array as a tensor that already lives on the executor's place."""
    tensor = static.Scope().var("feed").get_tensor()
    tensor.set(array, executor.place)
    return tensor


@pytest.mark.parametrize("rows", [7, 1100], ids=["staged", "too large to stage"])
def test_feeds_and_results_may_be_somewhere_new_in_every_run(executor, rows):
    x, weight = static.data("x", [None, 1000]), static.data("weight", [1000, 3])
    fetches = [x @ weight, oarlock.tanh(x @ weight) + x[:, :3], (x @ weight) @ weight.T]
    generator = np.random.default_rng(0)
    given = [
        {"x": generator.normal(size=(rows, 1000)), "weight": generator.normal(size=(1000, 3)) / 30}
        for _ in range(3)
    ]
    # Everything stays alive, so that no address comes round again.
    feeds = [{name: on_device(executor, each[name].astype("float32")) for name in each} for each in given]
    results = [executor.run(feed=feed, fetch_list=fetches, return_numpy=False) for feed in feeds]
    for values, tensors in zip(given, results, strict=True):
        product = values["x"] @ values["weight"]
        expected = [product, np.tanh(product) + values["x"][:, :3], product @ values["weight"].T]
        for tensor, wanted in zip(tensors, expected, strict=True):
            np.testing.assert_allclose(np.array(tensor), wanted, atol=3e-5)


def test_the_learning_rate_and_the_step_count_advance(executor):
    weight = static.create_parameter([3], "float64", default_initializer=oarlock.nn.initializer.Constant(2))
    optimizer = oarlock.optimizer.Adam(0.1)
    optimizer.minimize((weight * weight).sum())
    executor.run(static.default_startup_program())
    expected, mean, square = 2.0, 0.0, 0.0
    for step in range(1, RUNS + 1):
        optimizer.set_lr(0.1 / step)
        mean, square = 0.9 * mean + 0.1 * 2 * expected, 0.999 * square + 0.001 * (2 * expected) ** 2
        expected -= 0.1 / step * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        np.testing.assert_allclose(executor.run(fetch_list=[weight])[0], expected, rtol=1e-12)


def test_the_random_state_advances(executor):
    draw = oarlock.rand([8])
    assert len({executor.run(fetch_list=[draw])[0].tobytes() for _ in range(RUNS)}) == RUNS


def test_state_that_is_replaced_or_in_another_scope_is_the_one_that_is_read(executor):
    weight = static.create_parameter([4, 4], "float32")
    result = static.data("x", [1, 4]) @ weight + weight[0]
    scopes, kept = [static.Scope(), static.Scope()], []
    for round_number in range(2):
        for index, scope in enumerate(scopes):
            kept.append(scope.var(weight.name).get_tensor().array)
            scope.var(weight.name).get_tensor().set(np.full((4, 4), index + round_number, "float32"))
        for index in [0, 1] * RUNS:
            (value,) = executor.run(
                feed={"x": np.ones((1, 4), "float32")}, fetch_list=[result], scope=scopes[index]
            )
            np.testing.assert_array_equal(value, np.full((1, 4), 5 * (index + round_number)))


def test_a_larger_batch_between_replays_does_not_disturb_them(executor):
    x = static.data("x", [None, 64])
    result = oarlock.exp(x).T @ oarlock.tanh(x)
    for rows in (3, 3, 3, 3000, 3, 3):
        values = np.random.default_rng(rows).random((rows, 64))
        (product,) = executor.run(feed={"x": values.astype("float32")}, fetch_list=[result])
        np.testing.assert_allclose(product, np.exp(values).T @ np.tanh(values), rtol=2e-5)


def test_a_bad_index_in_a_replay_is_reported_and_leaves_the_state(executor):
    total = static.create_global_var([1], 0.0, "float32", persistable=True)
    picked = oarlock.gather(static.data("table", [9]), static.data("index", [1], "int64"))
    oarlock.assign(total + picked + 1, output=total)
    executor.run(static.default_startup_program())
    context, table = oarlock.DeviceContextPool.instance().get(executor.place), np.arange(9, dtype="float32")
    for index in (1, 2, 3):
        executor.run(feed={"table": table, "index": [index]})
    with pytest.raises(IndexError, match=r"gather: index 7273 .* size 9"):
        executor.run(feed={"table": table, "index": [7273]}, return_numpy=False)
        context.wait()
    assert executor.run(feed={"table": table, "index": [4]}, fetch_list=[total])[0] == 14


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((70_001,), 0), ((20_003, 3), 0), ((2, 40_001), 1), ((3001, 37), 0)]
)
def test_a_reduction_that_is_cut_into_parts(executor, shape, axis, dtype):
    x = static.data("x", [None, *shape[1:]], dtype)
    fetches = [(x * x).sum(axis) + x.max(axis), x.argmin(axis)]
    for seed in range(3):
        values = (np.random.default_rng(seed).normal(size=shape) * 100).astype(dtype)
        total, lowest = executor.run(feed={"x": values}, fetch_list=fetches)
        np.testing.assert_allclose(
            total, (values.astype("float64") ** 2).sum(axis) + values.max(axis), rtol=1e-6
        )
        np.testing.assert_array_equal(lowest, values.argmin(axis))


def test_a_bad_index_reaches_the_thread_that_reads_the_result(executor):
    picked = oarlock.gather(static.data("table", [9]), static.data("index", [1], "int64"))
    program, table = static.default_main_program(), np.arange(9, dtype="float32")
    with ThreadPoolExecutor(1) as worker:

        def request(index):
            feed = {"table": table, "index": [index]}
            return np.array(
                worker.submit(executor.run, program, feed, [picked], return_numpy=False).result()[0]
            )

        with pytest.raises(IndexError, match="index 9 "):
            request(9)
        assert request(4) == 4


def test_a_bad_index_on_the_device_leaves_state_on_the_host(executor):
    count = static.create_global_var([1], 0.0, "float32", persistable=True)
    picked = oarlock.gather(static.data("table", [9]), static.data("index", [1], "int64"))
    result = static.nn.cond(static.data("flag", [1], "bool"), lambda: picked * 2, lambda: picked * 3)
    with static.device_guard("cpu"):
        oarlock.assign(count + 1, output=count)
    executor.run(static.default_startup_program())
    feed = {"table": np.zeros(9, "float32"), "flag": [True]}
    with pytest.raises(IndexError):
        executor.run(feed=feed | {"index": [9]}, fetch_list=[result])
    assert executor.run(feed=feed | {"index": [0]}, fetch_list=[result, count])[1] == 1
