"""Exact counts of the copies between the host and a device, and the transforms behind them."""

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import ops, static
from oarlock.tensor.creation import fill_constant

X = np.arange(24, dtype="float32").reshape(4, 6)


@pytest.fixture
def executor(device, mode):
    return static.Executor(device, mode=mode)


def counted(executor, feed, fetches, **options):
    """One run's results, and its copies (up, down)."""
    copies = oarlock.DeviceContextPool.instance().get(executor.place).copies
    before = copies.to_device, copies.to_host
    results = executor.run(feed=feed, fetch_list=fetches, **options)
    return results, (copies.to_device - before[0], copies.to_host - before[1])


def steady(executor, feed, fetches, **options):
    """The same for a second run, by when constants and state are in place."""
    executor.run(feed=feed, fetch_list=fetches, **options)
    return counted(executor, feed, fetches, **options)


def transforms(executor, fetches, kind):
    plan = static.plan(static.default_main_program(), executor.place, fetches, mode=executor.mode)
    return [(each.var, str(each.source), str(each.target)) for each in plan.transforms if each.kind == kind]


def place_of(variable):
    return static.global_scope().find_var(variable.name).get_tensor().place


# Each takes `x` and a function that makes an integer a tensor. Then: the result, and whether x is read.
HOST_SLOTS = {
    "ShapeTensor": (lambda x, n: oarlock.full(oarlock.stack([n(8), n(3)]), 2), np.full((8, 3), 2), False),
    "ShapeTensorList": (lambda x, n: oarlock.full([n(8), 3, n(2)], 2), np.full((8, 3, 2), 2), False),
    "ValueTensor": (lambda x, n: oarlock.full([40], n(7), "float32"), np.full(40, 7), False),
    "concat": (lambda x, n: oarlock.concat([x, x], n(1)), np.concatenate([X, X], 1), True),
    "split axis": (lambda x, n: oarlock.split(x, 2, n(1))[1], X[:, 3:], True),
    "split list": (lambda x, n: oarlock.split(x, [n(1), -1])[1], X[1:], True),
    "split tensor": (lambda x, n: oarlock.split(x, oarlock.stack([n(1), n(3)]))[1], X[1:], True),
    "reshape list": (lambda x, n: x.reshape([n(8), -1]), X.reshape(8, 3), True),
    "reshape tensor": (lambda x, n: x.reshape(oarlock.stack([n(2), n(12)])), X.reshape(2, 12), True),
    "slice": (lambda x, n: oarlock.slice(x, [1], [n(1)], [n(-2)]), X[:, 1:-2], True),
    "index": (lambda x, n: x[n(2)], X[2], True),
    "expand": (lambda x, n: x.expand([n(3), n(4), -1]), np.broadcast_to(X, (3, 4, 6)), True),
    "tile": (lambda x, n: x.tile([n(2), 3]), np.tile(X, [2, 3]), True),
    "arange": (lambda x, n: oarlock.arange(n(2), n(50), n(3)), np.arange(2, 50, 3), False),
    "arange of floats": (lambda x, n: oarlock.arange(n(1) * 0.5, n(9), 0.25), np.arange(0.5, 9, 0.25), False),
}


@pytest.mark.parametrize("origin", ["fed", "fed and scaled", "from a shape", "through floats", "literal"])
@pytest.mark.parametrize("slot", HOST_SLOTS)
def test_host_values_stay_on_the_host(executor, slot, origin):
    x, feed = static.data("x", [None, 6]), {"x": X}

    def fed(number):
        name = f"number_{len(feed)}"
        feed[name] = np.array(number)
        return static.data(name, [], "int64")

    make = {
        "fed": fed,
        "fed and scaled": lambda number: fed(number + 1) * 2 - (number + 2),
        "from a shape": lambda number: oarlock.shape(x)[0] * 2 + (number - 8),
        "through floats": lambda number: (oarlock.shape(x)[0] / 4 * number).astype("int32"),
        "literal": oarlock.to_tensor,
    }[origin]
    build, expected, reads_x = HOST_SLOTS[slot]
    (result,), copies = steady(executor, feed, [build(x, make)])
    np.testing.assert_array_equal(result, expected)
    assert copies == (reads_x, 1)


def test_a_size_reaches_device_arithmetic_by_value(executor):
    x = static.data("x", [None, 6])
    (result,), copies = steady(executor, {"x": X}, [x / (oarlock.shape(x)[0] * 2)])
    np.testing.assert_array_equal(result, X / 8)
    assert copies == (1, 1)


def test_a_size_that_depends_on_device_data_is_copied_down_once(executor):
    x = static.data("x", [None, 6])
    count = (x > 20).astype("int64").sum()
    (ones, indices), copies = steady(executor, {"x": X}, [oarlock.ones([count, 2]), oarlock.arange(count)])
    assert (ones.shape, indices.tolist(), copies) == ((3, 2), [0, 1, 2], (1, 3))


def test_the_gradients_of_ops_with_host_slots_copy_nothing(executor):
    x, axis = static.data("x", [None, 6]), static.data("axis", [], "int64")
    x.stop_gradient = False
    rows = oarlock.shape(x)[0]
    tiled = x.tile([rows - 2, 1]).reshape([rows * 2, -1])[: rows + 1]
    (gradient,) = static.gradients([oarlock.split(oarlock.concat([tiled, tiled], axis), 2, axis)[0]], [x])
    (result,), copies = steady(executor, {"x": X, "axis": np.array(1)}, [gradient])
    np.testing.assert_array_equal(result, np.repeat([[2], [1], [1], [1]], 6, axis=1))
    assert copies == (1, 1)


def test_an_input_that_is_read_for_its_shape_is_not_copied(executor):
    x = static.data("x", [None, 6])
    (ones, shape), copies = steady(executor, {"x": X}, [oarlock.ones_like(x), oarlock.shape(x)])
    assert (ones.shape, shape.tolist(), copies) == ((4, 6), [4, 6], (0, 1))


def test_one_transform_serves_all_readers(executor):
    x, wide = static.data("x", [4, 6]), static.data("wide", [4, 6], "float64")
    total = (x + wide) * (x - wide) + x * wide
    (result, again), copies = steady(executor, {"x": X, "wide": X * np.float64(2)}, [total, total])
    np.testing.assert_array_equal(result, -X * X)
    assert copies == (2, 1)
    assert not np.shares_memory(result, again)
    assert transforms(executor, [total], "dtype") == [("x", "float32", "float64")]


def test_readers_that_want_different_dtypes_share_one_copy(executor):
    x = static.data("x", [4, 6], "int32")
    results, copies = steady(executor, {"x": X.astype("int32")}, [x / 2, x * 2])
    np.testing.assert_array_equal(results, [X / 2, X * 2])
    assert copies == (1, 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_computed_in_float32_on_the_device(executor, dtype):
    x = static.data("x", [4, 6], dtype)
    y = oarlock.tanh(x)
    values = (X / 8).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    (result,), copies = steady(executor, {"x": values}, [y])
    np.testing.assert_array_equal(result, np.tanh(values.astype("float64")).astype(values.dtype))
    assert copies == (1, 1)
    assert transforms(executor, [y], "dtype") == [("x", dtype, "float32"), (y.name, "float32", dtype)]


def training_step(optimizer):
    x, label = static.data("x", [None, 6]), static.data("label", [None, 1], "int64")
    hidden = static.nn.fc(x + oarlock.randn(oarlock.shape(x)), 8, activation="relu")
    loss = oarlock.nn.functional.cross_entropy(static.nn.fc(hidden, 3), label)
    optimizer.minimize(loss)
    return {"x": X, "label": np.array([[0], [1], [2], [0]])}, loss


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "Adam"])
def test_a_steady_training_step_copies_only_feeds_and_fetches(device, mode, kind):
    optimizer = getattr(oarlock.optimizer, kind)(learning_rate=0.01)
    feed, loss = training_step(optimizer)
    executor = static.Executor(device, mode=mode, strict=True)
    executor.run(static.default_startup_program())
    assert steady(executor, feed, [loss])[1] == (2, 1)
    assert steady(executor, feed, [])[1] == (2, 0)
    optimizer.set_lr(0.001)
    assert counted(executor, {name: array[:3] for name, array in feed.items()}, [loss])[1] == (2, 1)
    assert {place_of(each) for each in static.default_main_program().all_parameters()} == {device}


def test_parameters_set_on_the_host_are_copied_up_once(executor):
    y = static.nn.fc(static.data("x", [None, 6]), 2)
    static.Executor(oarlock.CPUPlace()).run(static.default_startup_program())
    assert counted(executor, {"x": X}, [y])[1] == (3, 1)
    assert counted(executor, {"x": X}, [y])[1] == (1, 1)


def test_results_left_on_the_device_are_fed_back_without_a_copy(executor):
    y = static.data("x", [4, 6]) * 2
    (tensor,), copies = steady(executor, {"x": X}, [y], return_numpy=False)
    assert copies == (1, 0)
    (result,), copies = steady(executor, {"x": tensor}, [y])
    np.testing.assert_array_equal(result, X * 4)
    assert copies == (0, 1)


def test_device_guard_costs_one_copy_at_each_border(executor):
    doubled = static.data("x", [4, 6]) * 2
    with static.device_guard("cpu"):
        guarded = (doubled + 1) * doubled
    (result, on_host), copies = steady(executor, {"x": X}, [guarded - doubled, guarded])
    np.testing.assert_array_equal(result, 4 * X * X)
    np.testing.assert_array_equal(on_host, 4 * X * X + 2 * X)
    assert copies == (2, 2)


def test_a_program_that_is_all_on_the_cpu_copies_nothing(executor):
    with static.device_guard("cpu"):
        feed, loss = training_step(oarlock.optimizer.Adam())
    executor.run(static.default_startup_program())
    assert steady(executor, feed, [loss])[1] == (0, 0)


def test_a_constant_forced_onto_the_cpu_is_read_there(executor):
    size = fill_constant([], "int64", 20, force_cpu=True)
    (ones, fetched), copies = steady(executor, {}, [oarlock.ones([size]), size])
    assert (ones.shape, fetched, copies) == ((20,), 20, (0, 1))


def test_a_reassigned_variable_is_copied_again(executor):
    value = static.data("x", [4, 6]) * 2
    with static.device_guard("cpu"):
        first = value + 1
    oarlock.assign(value * 3, value)
    with static.device_guard("cpu"):
        second = value + 1
    results, copies = steady(executor, {"x": X}, [first, second])
    np.testing.assert_array_equal(results, [2 * X + 1, 6 * X + 1])
    assert copies == (1, 2)


def test_state_that_is_updated_on_the_host_is_written_back(executor, device):
    total = static.create_global_var([4, 6], 1, "float32", persistable=True)
    y = total * 10
    with static.device_guard("cpu"):
        oarlock.assign(total + static.data("x", [4, 6]), total)
    executor.run(static.default_startup_program())
    (result,), copies = steady(executor, {"x": X}, [y])
    np.testing.assert_array_equal(result, (1 + X) * 10)
    assert (copies, place_of(total)) == ((1, 2), device)
    np.testing.assert_array_equal(static.global_scope().find_var(total.name).get_tensor(), 1 + 2 * X)


def test_a_counter_that_is_read_as_a_bound_lives_on_the_host(executor):
    counter = static.create_global_var([], 0, "int64", persistable=True)
    row = static.data("x", [4, 6])[counter % 4 :][0] + counter
    oarlock.assign(counter + 1, counter)
    executor.run(static.default_startup_program())
    (result,), copies = steady(executor, {"x": X}, [row])
    np.testing.assert_array_equal(result, X[1] + 1)
    assert (copies, place_of(counter)) == ((1, 1), oarlock.CPUPlace())


@pytest.mark.parametrize(("flag", "expected"), [(True, (1, 1)), (False, (0, 1))])
def test_a_fed_condition_stays_on_the_host_and_a_branch_copies_what_it_reads(executor, flag, expected):
    x, chosen = static.data("x", [4, 6]), static.data("chosen", [], "bool")
    y = static.nn.cond(chosen, lambda: x * 2, lambda: oarlock.zeros([4, 6]))
    (result,), copies = steady(executor, {"x": X, "chosen": np.array(flag)}, [y])
    np.testing.assert_array_equal(result, X * 2 * flag)
    assert copies == expected


def test_a_branch_reads_the_copy_that_was_made_outside_it(executor):
    x = static.data("x", [None, 6])
    doubled = x * 2
    y = static.nn.cond(oarlock.shape(x)[0] > 2, lambda: x + doubled, lambda: x - doubled)
    (result,), copies = steady(executor, {"x": X}, [y])
    np.testing.assert_array_equal(result, X * 3)
    assert copies == (1, 1)


@ops.define_op
class SortOnHost(ops.OpDefinition):
    name = "sort_on_host"

    def infer_meta(self, x):
        return x


@ops.register_kernel("sort_on_host", "cpu")
def sort_on_host(context, out, x):
    return np.sort(x)


def test_an_op_without_a_device_kernel_falls_back_to_the_cpu(executor):
    y = ops.apply("sort_on_host", -static.data("x", [4, 6])) * 2
    (result,), copies = steady(executor, {"x": X}, [y])
    np.testing.assert_array_equal(result, np.sort(-X) * 2)
    assert copies == (2, 2)


def test_strict_refuses_a_fallback_and_a_detour(device, mode):
    executor, x = static.Executor(device, mode=mode, strict=True), static.data("x", [4, 6])
    with pytest.raises(
        RuntimeError, match=r"sort_on_host \(added at .*test_copies.py.*falls back to the CPU"
    ):
        executor.run(feed={"x": X}, fetch_list=[ops.apply("sort_on_host", x)])
    negated = -x
    with static.device_guard("cpu"):
        y = oarlock.abs(negated)
    with pytest.raises(RuntimeError, match=f"{negated.name} is copied from {device} to cpu for abs.X"):
        executor.run(feed={"x": X}, fetch_list=[y])
    assert counted(executor, {"x": X}, [negated])[1] == (1, 1)


@pytest.mark.parametrize("read", [np.asarray, float, int, bool, lambda array: array.tolist()])
def test_the_host_cannot_read_a_simulated_array(read):
    context = oarlock.DeviceContextPool.instance().get(oarlock.SimulatedPlace(0))
    with pytest.raises(TypeError, match="cannot be read on the host"):
        read(context.to_device(np.ones(())))


def test_a_simulated_device_computes_only_with_its_own_arrays():
    first, second = (oarlock.DeviceContextPool.instance().get(f"simulated:{number}") for number in (0, 1))
    own = first.to_device(X)
    for foreign in (X, second.to_device(X)):
        with pytest.raises(TypeError, match="an array that is not there"):
            first.xp.concatenate([own, foreign])
        with pytest.raises(TypeError, match="an array that is not there"):
            own + foreign
    with pytest.raises(TypeError, match="an array that is not there"):
        first.xp.exp(X)
    with pytest.raises(TypeError, match="expected an array on simulated:1"):
        second.to_host(own)


def test_a_table_that_is_read_only_on_the_host_is_trained_there(executor, device):
    ids = static.data("ids", [None], "int64")
    with static.device_guard("cpu"):
        rows = static.nn.embedding(ids, [1000, 8], is_sparse=True)
    loss = static.nn.fc(rows, 2).sum()
    oarlock.optimizer.Adam(0.1).minimize(loss)
    executor.run(static.default_startup_program())
    # The rows go up; their gradient and the loss come down.
    assert steady(executor, {"ids": [1, 2]}, [loss])[1] == (1, 2)
    assert static.global_scope().find_var("embedding_0.w_0").get_tensor().place.is_host


def test_a_size_that_only_branches_read_stays_on_the_host(executor):
    size, flag = static.data("half", [1], "int64") * 2, static.data("flag", [1], "bool")
    result = static.nn.cond(flag, lambda: oarlock.full(size, 1.0), lambda: oarlock.full(size, 2.0))
    (value,), copies = steady(executor, {"half": [2], "flag": [False]}, [result])
    assert (value.tolist(), copies) == ([2, 2, 2, 2], (0, 1))


def test_a_branch_and_its_gradient_share_the_copy_of_a_feed(executor):
    x, flag, layer = static.data("x", [None, 6]), static.data("flag", [1], "bool"), oarlock.nn.Linear(6, 6)
    loss = static.nn.cond(flag, lambda: layer(x), lambda: x * 2).sum()
    oarlock.optimizer.SGD(0.1).minimize(loss)
    executor.run(static.default_startup_program())
    assert steady(executor, {"x": X, "flag": [True]}, [loss])[1] == (1, 1)


def test_a_fetched_lod_is_worked_out_on_the_host(executor):
    x = static.data("x", [None, 6], lod_level=1)
    feed = {"x": oarlock.create_lod_tensor(X, [[3, 1]])}
    (joined,), copies = steady(executor, feed, [oarlock.concat([x, x])], return_numpy=False)
    assert (joined.lod(), copies) == ([[0, 3, 4, 7, 8]], (1, 0))


def test_state_is_set_from_a_result_on_the_device_without_a_copy(executor, device):
    (result,) = executor.run(feed={"x": X}, fetch_list=[static.data("x", [4, 6]) * 2], return_numpy=False)
    tensor, copies = (
        static.global_scope().var("w").get_tensor(),
        oarlock.DeviceContextPool.instance().get(device).copies,
    )
    before = repr(copies)
    tensor.set(result, device)
    assert repr(copies) == before and tensor.array is not result.array
    np.testing.assert_array_equal(np.array(tensor), X * 2)
