"""Kinds of fault that users have met in other executors, and the choices that have no single right answer."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import static
from oarlock.nn import functional


def floats(values):
    return np.array(values, np.float32)


def differentiable(name, shape):
    variable = static.data(name, shape, "float32")
    variable.stop_gradient = False
    return variable


@pytest.mark.parametrize(
    "declared", [([2, 0], [2, 1]), ([None, None], [None, None])], ids=["known", "unknown"]
)
def test_concat_with_an_empty_operand(executor, declared):
    empty, column = differentiable("empty", declared[0]), differentiable("column", declared[1])
    joined = oarlock.concat([empty, column], axis=1)
    feed = {"empty": floats([[], []]), "column": floats([[1], [2]])}
    results = executor.run(feed=feed, fetch_list=[joined, *static.gradients([joined], [empty, column])])
    for result, expected in zip(results, [[[1], [2]], [[], []], [[1], [1]]], strict=True):
        assert_array_equal(result, floats(expected), strict=True)


def test_concat_along_a_fed_axis(executor):
    x, y = differentiable("x", [2, 2]), differentiable("y", [2, 2])
    joined = oarlock.concat([x, y], axis=static.data("axis", [1], "int64"))
    fetches = [joined, *static.gradients([joined * joined], [y])]
    feed = {"x": floats([[1, 2], [3, 4]]), "y": floats([[5, 6], [7, 8]])}
    for axis in (-1, 0, 1):
        result, gradient = executor.run(feed=feed | {"axis": np.array([axis])}, fetch_list=fetches)
        assert_array_equal(result, np.concatenate([feed["x"], feed["y"]], axis), strict=True)
        assert_array_equal(gradient, 2 * feed["y"], strict=True)
    with pytest.raises(ValueError, match="axis -3 is out of range"):
        executor.run(feed=feed | {"axis": np.array([-3])}, fetch_list=fetches)


def test_concat_with_an_unknown_size_has_an_unknown_size():
    parts = [static.data("x", [10, 10, -1]), static.data("y", [10, 10, 20])]
    assert list(oarlock.concat(parts, axis=-1).shape) == [10, 10, -1]
    assert list(oarlock.concat(parts, axis=0).shape) == [20, 10, 20]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *((value, "int64") for value in (2**63 - 1, 2**53 + 1, -(2**63))),
        *((value, "float64") for value in (0.9, 1e-300, math.inf, math.nan, -0.0)),
        *((value, "float32") for value in (0.9, -math.inf, math.nan, -0.0)),
    ],
)
def test_a_constant_keeps_its_value_also_in_a_saved_model(executor, tmp_path, value, dtype):
    one = static.data("one", [], dtype)
    constants = [oarlock.full([3], value, dtype), oarlock.full([40], value, dtype), one * value]
    static.save_inference_model(tmp_path / "model", [one], constants, executor)
    loaded, _, fetches = static.load_inference_model(tmp_path / "model", executor)
    feed = {"one": np.ones((), dtype)}
    for result in (*executor.run(feed=feed, fetch_list=constants), *executor.run(loaded, feed, fetches)):
        expected = np.full(result.shape, value, dtype)
        assert_array_equal(result, expected, strict=True)
        assert value != 0 or np.signbit(result).all()


def test_constants_that_compare_equal_are_not_confused(executor):
    x = static.data("x", [3])
    fetches = [1 / (x * 0.0), 1 / (x * -0.0), x * -1, x * -2]
    results = executor.run(feed={"x": floats([1, 1, 1])}, fetch_list=fetches)
    assert [result[0] for result in results] == [math.inf, -math.inf, -1, -2]


def test_zeros_of_a_fed_size(executor):
    zeros = oarlock.zeros([static.data("n", [], "int64"), 100])
    for size in (1, 3, 0):
        (result,) = executor.run(feed={"n": np.array(size)}, fetch_list=[zeros])
        assert_array_equal(result, np.zeros((size, 100), np.float32), strict=True)


def test_an_unknown_size_that_is_fed_as_one_broadcasts(executor):
    x, y = differentiable("x", [None, 3]), differentiable("y", [None, 3])
    fetches = [x * y, *static.gradients([x * y], [x, y])]
    values = np.arange(24, dtype=np.float32).reshape(8, 3)
    for x_rows, y_rows in ((4, 4), (4, 1), (1, 4), (1, 1), (0, 1), (4, 4)):
        feed = {"x": values[:x_rows], "y": values[4 : 4 + y_rows]}
        product, *gradients = executor.run(feed=feed, fetch_list=fetches)
        assert_array_equal(product, feed["x"] * feed["y"], strict=True)
        for gradient, own, other in zip(gradients, "xy", "yx", strict=True):
            expected = np.broadcast_to(feed[other], product.shape)
            expected = expected.sum(axis=0, keepdims=True) if len(feed[own]) == 1 else expected
            assert_array_equal(gradient, expected, strict=True)


def test_nothing_is_simplified_as_if_every_number_were_finite(executor):
    x = static.data("x", [None])
    values = floats([0, 1, np.inf, np.nan, 3e38])
    formulas = [
        lambda x: x / x,
        lambda x: x - x,
        lambda x: x * 0,
        lambda x: x * 4 / 4,
        lambda x: (x + 1e10) - 1e10,
        lambda x: x == x,
        lambda x: ~(x < 1),
    ]
    fetches = [oarlock.isnan(x / x), *(formula(x) for formula in formulas)]
    is_nan, *results = executor.run(feed={"x": values}, fetch_list=fetches)
    assert is_nan.tolist() == [True, False, True, True, False]
    with np.errstate(all="ignore"):
        for result, formula in zip(results, formulas, strict=True):
            assert_array_equal(result, formula(values), strict=True)


@pytest.mark.parametrize(
    "values",
    [
        np.array([np.inf, -np.inf, 65504, np.nan, 0], np.float16),
        np.array([0x7F800000, 2**31 - 1, 0], np.int32),
    ],
    ids=["float16", "int32"],
)
def test_isinf_on_other_dtypes(executor, values):
    x = static.data("x", [None], values.dtype)
    plain, doubled = executor.run(feed={"x": values}, fetch_list=[oarlock.isinf(x), oarlock.isinf(x + x)])
    assert_array_equal(plain, np.isinf(values), strict=True)
    with np.errstate(over="ignore"):
        assert_array_equal(doubled, np.isinf(values + values), strict=True)


def cross_entropy_of_zeros(executor, labels):
    logits = differentiable("logits", [None, 3])
    loss = functional.cross_entropy(logits, static.data("labels", [None], "int64"))
    feed = {"logits": np.zeros((len(labels), 3), np.float32), "labels": np.array(labels)}
    return executor.run(feed=feed, fetch_list=[loss, *static.gradients([loss], [logits])])


def test_ignored_labels_count_for_nothing(executor):
    loss, gradient = cross_entropy_of_zeros(executor, [0, -100, 2, -100])
    assert_allclose(loss, math.log(3), rtol=1e-6)
    assert_allclose(gradient, np.array([[-2, 1, 1], [0, 0, 0], [1, 1, -2], [0, 0, 0]]) / 6, rtol=1e-6)


def test_the_loss_is_zero_when_every_label_is_ignored(executor):
    loss, gradient = cross_entropy_of_zeros(executor, [-100, -100])
    assert loss == 0
    assert_array_equal(gradient, np.zeros((2, 3)))


@pytest.mark.parametrize("name", oarlock.optimizer.optimizers.__all__)
def test_a_repeated_row_of_a_sparse_gradient_counts_as_in_the_dense_one(executor, name):
    ids, start = static.data("ids", [None], "int64"), oarlock.nn.initializer.Constant(4)
    sparse, dense = (static.create_parameter([3, 2], "float32", default_initializer=start) for _ in range(2))
    loss = functional.embedding(ids, sparse, sparse=True).sum() + (dense * floats([[0], [2], [0]])).sum()
    _, pairs = getattr(oarlock.optimizer, name)(0.5).minimize(loss)
    assert [gradient.kind for _, gradient in pairs] == ["selected_rows", "dense"]
    executor.run(static.default_startup_program())
    for _ in range(2):
        result, expected = executor.run(feed={"ids": [1, 1]}, fetch_list=[sparse, dense])
        assert_allclose(result, expected, rtol=1e-6)
    assert (result[1] < result[0]).all()


@pytest.mark.cuda_offline
def test_an_index_out_of_range_is_an_error_and_the_next_run_works(executor):
    rows = oarlock.gather(static.data("table", [9, 4]), static.data("ids", [None], "int64"))
    table = np.arange(36, dtype=np.float32).reshape(9, 4)
    with pytest.raises(IndexError, match=r"index 7273 .* size 9") as raised:
        executor.run(feed={"table": table, "ids": np.array([0, 7273])}, fetch_list=[rows])
    assert "gather" in str(raised.value)
    assert "rows = oarlock.gather(" in str(raised.value)
    (result,) = executor.run(feed={"table": table, "ids": np.array([0, 8])}, fetch_list=[rows])
    assert_array_equal(result, table[[0, 8]])


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array.ravel()[8:2:-1],
        lambda array: array.T,
        lambda array: array[::2, 1::3],
        lambda array: np.broadcast_to(array[1], (3, 20)),
        read_only,
        unaligned,
    ],
    ids=["reversed", "transposed", "stepped", "broadcast", "read_only", "unaligned"],
)
def test_a_strided_feed_is_read_as_its_copy_would_be(executor, view):
    array = view(np.arange(100, dtype=np.float32).reshape(5, 20))
    x = static.data("x", [None] * array.ndim)
    results = executor.run(feed={"x": array}, fetch_list=[x, x * 2, x.sum(axis=-1), x.reshape([-1])])
    for result, expected in zip(results, [array, array * 2, array.sum(axis=-1), array.ravel()], strict=True):
        assert_array_equal(result, expected, strict=True)


def test_a_later_run_does_not_overwrite_results(executor):
    x = static.data("x", [3])
    weight = static.create_parameter([3], "float32", default_initializer=oarlock.nn.initializer.Constant(8))
    fetches = [x, x + 1, weight]
    oarlock.optimizer.SGD(learning_rate=1.0).minimize((x * weight).sum())
    executor.run(static.default_startup_program())
    array = floats([1, 2, 3])
    kept = executor.run(feed={"x": array}, fetch_list=fetches)
    array *= 10
    later = executor.run(feed={"x": array}, fetch_list=fetches)
    assert_array_equal(kept, [[1, 2, 3], [2, 3, 4], [7, 6, 5]])
    assert_array_equal(later, [[10, 20, 30], [11, 21, 31], [-3, -14, -25]])


def test_a_test_clone_does_not_train(executor):
    normalized = static.nn.batch_norm(static.nn.fc(static.data("x", [None, 3]), 2), epsilon=3.0)
    loss = oarlock.mean(oarlock.square(functional.dropout(normalized) - 1))
    oarlock.optimizer.Adam(learning_rate=0.1).minimize(loss)
    program = static.default_main_program()
    clone = program.clone(for_test=True)
    executor.run(static.default_startup_program())
    names = [variable.name for variable in program.list_vars() if variable.persistable]

    def state():
        return {name: np.array(static.global_scope().find_var(name).get_tensor()) for name in names}

    before, x = state(), floats([[1, 2, 3], [-1, 0, 1]])
    weight, bias = (before[parameter.name].astype(np.float64) for parameter in program.all_parameters()[:2])
    losses = [executor.run(clone, {"x": x}, [loss])[0] for _ in range(3)]
    assert losses[0] == losses[1] == losses[2]
    # The running variance starts at 1, so the norm divides by the root of 1 + 3.
    assert_allclose(losses[0], np.mean(((x @ weight + bias) / 2 - 1) ** 2), rtol=1e-5)
    np.testing.assert_equal(state(), before)


@pytest.mark.cuda_offline
def test_the_gradient_of_a_loop(executor):
    x = differentiable("x", [])
    _, y = static.nn.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * y), [0, x])
    assert executor.run(feed={"x": 2}, fetch_list=[y, *static.gradients(y, x)]) == [256, 1024]


def test_ceil_mode_adds_no_window_that_is_wholly_outside(executor):
    image = np.arange(42, dtype=np.float32).reshape(1, 1, 6, 7)
    pooled = functional.avg_pool2d(static.data("x", [1, 1, None, None]), 1, 2, ceil_mode=True)
    (result,) = executor.run(feed={"x": image}, fetch_list=[pooled])
    assert_array_equal(result, image[..., ::2, ::2], strict=True)


@pytest.mark.parametrize(
    ("dividends", "divisors", "quotients", "remainders"),
    [
        ([1, 2, -3], [-2, 1, 2], [-1, 2, -2], [-1, 0, 1]),
        ([-(2**31)], [-1], [-(2**31)], [0]),
        ([59, -59, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]),
    ],
    ids=["rounds_down", "overflows", "by_zero"],
)
def test_integer_division(executor, dividends, divisors, quotients, remainders):
    x, y = (static.data(name, [len(dividends)], "int32") for name in "xy")
    feed = {"x": np.array(dividends, np.int32), "y": np.array(divisors, np.int32)}
    # Small integer constants may be worked out while planning, by other code than the kernels.
    pairs = [(x, y), (oarlock.assign(feed["x"]), oarlock.assign(feed["y"]))]
    fetches = [each for first, second in pairs for each in (first // second, first % second)]
    assert_array_equal(executor.run(feed=feed, fetch_list=fetches), [quotients, remainders] * 2)


def test_threads_share_an_executor(executor):
    result = static.data("x", [None]) * 2 + 1
    program, scope, start = static.default_main_program(), static.global_scope(), threading.Barrier(8)

    def count_right_answers(thread):
        start.wait()
        right = 0
        for run in range(200):
            x = np.arange(1 + 37 * thread, dtype=np.float32) + run
            right += np.array_equal(executor.run(program, {"x": x}, [result], scope=scope)[0], 2 * x + 1)
        return right

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count_right_answers, range(8))) == [200] * 8


def test_softmax_of_a_row_of_minus_infinity_is_nan(executor):
    x = floats([[-np.inf, -np.inf], [-np.inf, 0]])
    (result,) = executor.run(feed={"x": x}, fetch_list=[functional.softmax(static.data("x", [2, 2]))])
    assert_array_equal(result, [[np.nan, np.nan], [0, 1]])


def test_the_mean_of_nothing_is_nan_and_its_max_is_an_error(executor):
    x, feed = static.data("x", [None]), {"x": floats([])}
    assert_array_equal(executor.run(feed=feed, fetch_list=[x.mean(), x.sum()]), [np.nan, 0])
    with pytest.raises(ValueError, match="no max of nothing"):
        executor.run(feed=feed, fetch_list=[x.max()])


def test_zero_in_a_reshape_means_the_same_in_the_plan_and_in_the_run(executor):
    x, flag = static.data("x", [3, None]), static.data("flag", [], "bool")
    y = x.reshape([0, 5_000_000])
    total = static.nn.cond(flag, y.sum, y.mean)
    feed = {"x": np.ones((3, 0), "float32"), "flag": True}
    result, reshaped = executor.run(feed=feed, fetch_list=[total, y])
    assert (result, reshaped.shape) == (0, (0, 5_000_000))


def test_reshape_keeps_an_empty_batch(executor):
    x = static.data("x", [None, 5, 8])
    fetches = [x.reshape([0, -1]), x.reshape([oarlock.shape(x)[0], -1]), x.reshape([0, 0, 2, 4])]
    assert fetches[2].shape == [-1, 5, 2, 4]
    results = executor.run(feed={"x": np.ones((0, 5, 8), "float32")}, fetch_list=fetches)
    assert [each.shape for each in results] == [(0, 40), (0, 40), (0, 5, 2, 4)]


def test_a_fed_size_of_minus_one_is_not_taken_for_the_size_it_stands_for(executor):
    x, n = static.data("x", [15]), static.data("n", [], "int64")
    result = oarlock.zeros([oarlock.shape(x.reshape([n, 3]))[0] - n + 1])
    for fed, length in ((5, 1), (-1, 7)):
        assert (
            executor.run(feed={"x": np.ones(15, "float32"), "n": fed}, fetch_list=[result])[0].size == length
        )


def test_size_arithmetic_overflows_as_other_arithmetic_does(executor):
    result = oarlock.shape(static.data("x", [None]))[0].astype("int32") * 2**30 // 7 + static.data(
        "y", [], "int32"
    )
    for rows in (1, 5):
        (value,) = executor.run(feed={"x": np.ones(rows, "float32"), "y": 0}, fetch_list=[result])
        assert value == (np.int32([rows]) * 2**30 // 7)[0]


@pytest.mark.cuda_offline
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_exact_powers_are_whole(executor, dtype):
    twos, tens = static.data("twos", [33], dtype), static.data("tens", [10], dtype)
    feed = {"twos": (2.0 ** np.arange(33)).astype(dtype), "tens": (10.0 ** np.arange(10)).astype(dtype)}
    results = executor.run(feed=feed, fetch_list=[oarlock.log2(twos), oarlock.log10(tens)])
    assert [each.tolist() for each in results] == [list(range(33)), list(range(10))]


def test_a_scopes_own_tensor_can_be_fed_to_the_run_that_updates_it(executor):
    weight, x = static.create_parameter([3, 3], "float32"), static.data("x", [3, 3])
    oarlock.assign(weight + x.T, output=weight)
    tensor, values = (
        static.global_scope().var(weight.name).get_tensor(),
        np.arange(9.0, dtype="float32").reshape(3, 3),
    )
    for _ in range(2):
        tensor.set(values, executor.place)
        fed, updated = executor.run(feed={"x": tensor}, fetch_list=[x, weight])
        np.testing.assert_array_equal([fed, updated], [values, values + values.T])


def test_a_feed_cannot_change_the_shape_of_state(executor):
    state = static.create_global_var([2], 1.0, "float32", persistable=True)
    before = state + 0
    oarlock.assign(static.data("x", [None]) * 2, output=state)
    executor.run(static.default_startup_program())
    with pytest.raises(ValueError, match=r"keeps its shape, but the shapes are \[3\] and \[2\]"):
        executor.run(feed={"x": [1, 2, 3]})
    assert np.array_equal(executor.run(feed={"x": [3, 4]}, fetch_list=[before, state]), [[1, 1], [6, 8]])


def test_the_gradient_through_a_variable_that_later_changes_shape(executor):
    x = static.data("x", [None])
    x.stop_gradient = False
    held = oarlock.assign(x)
    total = held.sum()
    oarlock.assign(oarlock.zeros([2]), output=held)
    assert executor.run(feed={"x": [5, 6, 7]}, fetch_list=static.gradients(total, x))[0].tolist() == [1, 1, 1]


def test_a_fed_intermediate_must_have_the_sizes_that_the_program_gives_it(executor):
    x = static.data("x", [None, 3])
    doubled = x * 2
    result, feed = doubled * x, {"x": np.ones((4, 3), "float32")}
    with pytest.raises(ValueError, match="one size in the program, but they are fed as 4 and 1"):
        executor.run(feed=feed | {doubled.name: feed["x"][:1]}, fetch_list=[result])
    assert executor.run(feed=feed | {doubled.name: feed["x"] * 7}, fetch_list=[result])[0].sum() == 84


def test_add_n_does_not_broadcast(executor):
    total = oarlock.add_n([static.data("x", [None]), static.data("y", [None])])
    with pytest.raises(ValueError, match="add_n needs tensors of the same shape"):
        executor.run(feed={"x": [1, 2, 3], "y": [1]}, fetch_list=[total])
    assert executor.run(feed={"x": [1, 2], "y": [3, 4]}, fetch_list=[total])[0].tolist() == [4, 6]


def test_a_programs_random_seed_is_honoured(executor):
    draw, draws = oarlock.rand([4]), []
    for seed in (3, 3, 4):
        static.default_main_program().random_seed = seed
        draws.append(executor.run(fetch_list=[draw])[0].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_a_concat_of_many_inputs_that_each_have_a_size_of_their_own(executor):
    parts = [static.data(f"x{number}", [None]) for number in range(40)]
    feed = {part.name: np.full(number % 4 + 2, number, "float32") for number, part in enumerate(parts)}
    (joined,) = executor.run(feed=feed, fetch_list=[oarlock.concat(parts)[1:][1:]])
    np.testing.assert_array_equal(joined, np.concatenate(list(feed.values()))[2:])
