"""The fetches, feeds and plans of `Executor.run`, as a user sees them."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import oarlock
from oarlock import static
from oarlock.nn.initializer import Constant
from support.small_programs import X, counter, doubled, start, tensor

# Fetches.


@pytest.mark.parametrize(
    ("form", "count"),
    [
        (lambda y: None, 0),
        (lambda y: [], 0),
        (lambda y: y, 1),
        (lambda y: y.name, 1),
        (lambda y: (y, y.name), 2),
        (lambda y: [y, [y.name, (y,)]], 3),
    ],
    ids=["none", "empty", "variable", "name", "tuple", "nested"],
)
def test_every_form_of_fetch_list_gives_a_flat_list(executor, form, count):
    results = executor.run(feed={"x": X}, fetch_list=form(doubled()))
    assert type(results) is list
    assert_equal(results, [X * 2] * count)


def test_arguments_come_in_paddles_order(executor):
    count, y, scope = counter(), doubled(), static.Scope()
    start(executor, scope=scope)
    program = static.default_main_program()
    results = executor.run(program, {"x": X}, [y, count], "feed", "fetch", scope, True, True)
    assert_equal(results, [X * 2, [1, 1]])


def test_any_variable_can_be_fetched_in_any_order(executor):
    x = static.data("x", [None, 3])
    shifted = x + 1
    squared = shifted * shifted
    total = squared.sum()
    expected = {x: X, shifted: X + 1, squared: (X + 1) ** 2, total: 139}
    for fetches in ([total], [shifted, total], [total, shifted], [squared, x], [total]):
        assert_equal(executor.run(feed={"x": X}, fetch_list=fetches), [expected[each] for each in fetches])


def test_a_scalar_result_is_a_0_d_array(executor):
    (total,) = executor.run(feed={"x": X}, fetch_list=[doubled().sum()])
    assert (type(total), total.shape, total) == (np.ndarray, (), 42)


def test_the_result_of_minimize_may_be_listed_and_gives_no_value(executor):
    weight = static.create_parameter([2], "float32", default_initializer=Constant(3))
    loss = weight.sum()
    step = oarlock.optimizer.SGD(learning_rate=1.0).minimize(loss)
    start(executor)
    assert executor.run(fetch_list=[loss, step]) == [6]
    assert_array_equal(tensor(weight.name), [2, 2])


def test_return_numpy_false_gives_tensors_that_can_be_read_and_fed(executor):
    y = doubled()
    (first,) = executor.run(feed={"x": X}, fetch_list=[y], return_numpy=False)
    assert not isinstance(first, np.ndarray)
    assert first.shape() == [2, 3]
    (second,) = executor.run(feed={"x": first}, fetch_list=[y], return_numpy=False)
    assert_array_equal(np.array(second), X * 4, strict=True)
    assert_array_equal(np.array(first), X * 2, strict=True)


def test_a_fetched_tensor_of_state_is_a_copy(executor):
    count = counter()
    start(executor)
    kept = [executor.run(fetch_list=[count], return_numpy=False)[0] for _ in range(3)]
    assert [np.array(each)[0] for each in kept] == [1, 2, 3]


def test_results_belong_to_the_caller(executor):
    x = static.data("x", [2, 3])
    y, literal = x * 2, oarlock.assign(X)
    fetches = [x, x.reshape([6]), y, y, y.T, x * 2, literal, oarlock.ones([4]), oarlock.shape(x), counter()]
    start(executor)
    fed = X.copy()
    for step in (1, 2):
        expected = [X, X.ravel(), X * 2, X * 2, X.T * 2, X * 2, X, [1] * 4, [2, 3], [step] * 2]
        for result, value in zip(executor.run(feed={"x": fed}, fetch_list=fetches), expected, strict=True):
            assert_array_equal(result, value)
            result[...] = -1
        assert_array_equal(fed, X)


def test_results_outlive_the_executor_and_the_program(place, mode):
    with static.program_guard(program := static.Program()):
        y = doubled()
    (result,) = static.Executor(place, mode=mode).run(program, {"x": X}, [y])
    del program, y
    gc.collect()
    static.Executor(place, mode=mode).run(feed={"x": X + 1}, fetch_list=[doubled()])
    assert_array_equal(result, X * 2)


# Feeds.


@pytest.mark.parametrize(
    ("value", "shape", "dtype"),
    [
        ([[1, 2, 3]], [None, 3], "float32"),
        ([0.1, 0.2], [2], "float64"),
        ((1, 2), [None], "int32"),
        ([2**53 + 1], [1], "int64"),
        ([], [None], "int64"),
        ([True, False], [2], "bool"),
        (0.1, [], "float32"),
        (3, [], "int64"),
        (np.float32(0.5), [], "float32"),
    ],
)
def test_python_values_are_converted_to_the_declared_dtype(executor, value, shape, dtype):
    (result,) = executor.run(feed={"x": value}, fetch_list=[oarlock.assign(static.data("x", shape, dtype))])
    assert_array_equal(result, np.array(value, dtype), strict=True)


@pytest.mark.parametrize("value", [[1.5], [300], [float("nan")]])
def test_python_values_that_an_integer_dtype_cannot_hold_are_refused(executor, value):
    with pytest.raises(ValueError, match=r"'x'.*int8.*change its values"):
        executor.run(feed={"x": value}, fetch_list=[static.data("x", [1], "int8")])


def test_feeds_are_never_written(executor):
    x = static.data("x", [2, 3])
    oarlock.assign(x * 2, output=x)
    feed = {"x": (array := X.copy())}
    assert_equal(executor.run(feed=feed, fetch_list=[x, x + 1]), [X * 2, X * 2 + 1])
    assert list(feed) == ["x"] and feed["x"] is array
    assert_array_equal(array, X)
    assert array.flags.writeable


def test_state_that_is_assigned_a_feed_does_not_share_its_memory(executor):
    state = static.create_global_var([2, 3], 0.0, "float32", persistable=True)
    oarlock.assign(static.data("x", [2, 3]), output=state)
    start(executor)
    first, second = X.copy(), X * 2
    executor.run(feed={"x": first})
    first += 1
    assert_array_equal(tensor(state.name), X)
    executor.run(feed={"x": second})
    assert_array_equal(first, X + 1)


def test_one_array_can_be_fed_twice(executor):
    result = static.data("x", [None, 3]) @ static.data("y", [None, 3]).T
    assert_equal(executor.run(feed={"x": X, "y": X}, fetch_list=[result]), [X @ X.T])


def test_a_feed_that_no_fetch_needs_may_be_left_out(executor):
    y = doubled()
    oarlock.add(y, static.data("unneeded", [3]))
    assert_equal(executor.run(feed={"x": X}, fetch_list=[y]), [X * 2])


def test_one_program_takes_many_batch_sizes(executor):
    y = doubled().sum(axis=0)
    for size in (*range(70), 5000, 3, 0, 1):
        assert_equal(
            executor.run(feed={"x": np.ones((size, 3), np.float32)}, fetch_list=[y]), [[2 * size] * 3]
        )


# Plans.


def test_a_program_that_gains_an_op_is_planned_again(executor):
    y = doubled()
    assert_equal(executor.run(feed={"x": X}, fetch_list=[y]), [X * 2])
    oarlock.assign(y + 1, output=y)
    assert_equal(executor.run(feed={"x": X}, fetch_list=[y]), [X * 2 + 1])


def test_a_program_whose_attribute_changes_is_planned_again(executor):
    y = oarlock.scale(static.data("x", [None, 3]), 2.0)
    assert_equal(executor.run(feed={"x": X}, fetch_list=[y]), [X * 2])
    static.default_main_program().global_block().ops[-1]._set_attr("scale", 3.0)
    assert_equal(executor.run(feed={"x": X}, fetch_list=[y]), [X * 3])


def test_programs_with_the_same_names_do_not_share_a_plan(executor):
    for factor in range(2, 6):
        with static.program_guard(program := static.Program()):
            y = static.data("x", [None, 3]) * factor
        assert_equal(executor.run(program, {"x": X}, [y.name]), [X * factor])


@pytest.mark.rotated
@pytest.mark.parametrize("place", ["cpu"], indirect=True)
def test_a_long_chain_of_ops_runs(executor, pytestconfig):
    """Both lengths are far beyond Python's limit on recursion."""
    length = 4_000 if pytestconfig.getoption("rotate") else 20_000
    y = x = static.data("x", [None, 3])
    for _ in range(length // 2):
        y = -(y - x)
    assert len(static.default_main_program().global_block().ops) == length
    assert_equal(executor.run(feed={"x": X}, fetch_list=[y + x]), [X * 2])


def test_a_clone_accepts_its_originals_variables(executor):
    y = doubled()
    clone = static.default_main_program().clone().clone(for_test=True)
    assert_equal(executor.run(clone, {"x": X}, [y]), [X * 2])
