"""`Executor.run` and scopes, as a user sees them."""

import gc
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import oarlock
from oarlock import static
from oarlock.nn.initializer import Constant

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


def doubled():
    return static.data("x", [None, 3]) * 2


def counter(name="count", shape=(2,)):
    """State that goes up by one in each run."""
    count = static.create_global_var(list(shape), 0.0, "float32", persistable=True, name=name)
    return oarlock.assign(count + 1, output=count)


def start(executor, **options):
    executor.run(static.default_startup_program(), **options)


def tensor(name, scope=None):
    return (static.global_scope() if scope is None else scope).find_var(name).get_tensor()


def whole_state():
    variables = static.default_main_program().list_vars()
    return {each.name: np.array(tensor(each.name)) for each in variables if each.persistable}


def classifier(features=3, hidden=5):
    """The loss of a small network that has random weights, noisy inputs and an optimizer."""
    x = static.data("x", [None, features])
    noisy = x + oarlock.randn(oarlock.shape(x)) * 0.1
    logits = static.nn.fc(static.nn.fc(noisy, hidden, activation="tanh"), 4)
    loss = oarlock.nn.functional.cross_entropy(logits, static.data("label", [None], "int64"))
    oarlock.optimizer.Adam(learning_rate=0.01).minimize(loss)
    return loss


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


# Scopes and state.


def test_state_is_written_even_if_nothing_is_fetched(executor):
    counter()
    start(executor)
    assert [executor.run(), executor.run()] == [[], []]
    assert_array_equal(tensor("count"), [2, 2])


def test_each_scope_has_its_own_state(executor):
    count, first, second = counter(), static.Scope(), static.Scope()
    start(executor, scope=first)
    with static.scope_guard(second):
        assert static.global_scope() is second
        start(executor)
        executor.run()
    values = [executor.run(fetch_list=[count], scope=scope)[0][0] for scope in (first, second, first, second)]
    assert values == [1, 2, 2, 3]
    assert static.global_scope().find_var("count") is None


def test_state_made_in_a_child_scope_goes_to_the_root(executor):
    counter()
    start(executor, scope=static.global_scope().new_scope())
    executor.run(scope=static.global_scope().new_scope())
    assert_array_equal(tensor("count"), [1, 1])


def test_scope_guard_restores_the_scope_after_an_error():
    before = static.global_scope()
    with pytest.raises(KeyError), static.scope_guard(static.Scope()):
        raise KeyError
    assert static.global_scope() is before


def test_temporaries_and_feeds_stay_out_of_the_scope(executor):
    y = doubled()
    executor.run(feed={"x": X}, fetch_list=[y])
    assert [static.global_scope().find_var(name) for name in ("x", y.name)] == [None, None]


def test_set_replaces_state_with_a_copy(executor):
    count = counter()
    start(executor)
    executor.run()
    values = np.array([10, 20], np.float32)
    tensor("count").set(values, executor.place)
    values += 100
    assert_equal(executor.run(fetch_list=[count]), [[11, 21]])
    assert_array_equal(values, [110, 120])


def test_a_tensor_of_the_scope_follows_the_state_but_an_array_of_it_does_not(executor):
    counter()
    start(executor)
    held = tensor("count")
    executor.run()
    array = np.array(held)
    executor.run()
    assert_equal([array, np.array(held)], [[1, 1], [2, 2]])


def test_running_the_startup_program_again_resets_state(executor):
    count = counter()
    for _ in range(2):
        start(executor)
        assert [executor.run(fetch_list=[count])[0][0] for _ in range(2)] == [1, 2]


def test_state_made_from_one_constant_is_not_shared(executor):
    counter("first")
    static.create_global_var([2], 0.0, "float32", persistable=True, name="second")
    start(executor)
    executor.run()
    assert_equal(whole_state(), {"first": [1, 1], "second": [0, 0]})


def test_modes_and_places_share_state_through_the_scope(place):
    count = counter()
    executors = [
        static.Executor(each, mode=mode) for mode in ("compiled", "reference") for each in (place, "cpu")
    ]
    start(executors[0])
    assert [each.run(fetch_list=[count])[0][0] for each in executors * 2] == list(range(1, 9))


def test_a_read_before_a_write_sees_the_old_value(executor):
    state = static.create_global_var([2], 5.0, "float32", persistable=True)
    before = oarlock.assign(state)
    oarlock.assign(state * 2, output=state)
    start(executor)
    assert_equal(executor.run(fetch_list=[before, state, state + before]), [[5, 5], [10, 10], [15, 15]])


@pytest.mark.parametrize(
    ("feed", "error"),
    [
        ({"x": X, "label": np.array([0, 4])}, IndexError),
        ({"x": X, "label": np.array([0, 1, 2])}, ValueError),
        ({"x": X.astype(np.float64), "label": np.array([0, 1])}, ValueError),
    ],
    ids=["label", "sizes", "dtype"],
)
def test_a_failed_step_leaves_state_whole(executor, feed, error):
    counter()
    loss, good = classifier(), {"x": X, "label": np.array([0, 3])}
    start(executor)
    executor.run(feed=good, fetch_list=[loss])
    before = whole_state()
    with pytest.raises(error):
        executor.run(feed=feed, fetch_list=[loss])
    assert_equal(whole_state(), before)
    assert np.isfinite(executor.run(feed=good, fetch_list=[loss])).all()
    assert_array_equal(tensor("count"), [2, 2])


def test_a_check_that_comes_after_a_write_still_guards_it(executor):
    picked = oarlock.gather(counter(), static.data("index", [1], "int64"))
    start(executor)
    with pytest.raises(IndexError, match="index 2 is out of range"):
        executor.run(feed={"index": [2]}, fetch_list=[picked])
    assert_equal(executor.run(feed={"index": [1]}, fetch_list=[picked]), [[1]])


# Random numbers.


def results_after_seed(executor, seed, build, feed=None):
    """Builds a program afresh, and returns its results in three runs and then its state."""
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
        oarlock.utils.unique_name.guard(),
    ):
        oarlock.seed(seed)
        fetches = build()
        start(executor)
        return [executor.run(feed=feed, fetch_list=fetches) for _ in range(3)], whole_state()


def test_the_same_seed_gives_the_same_bits(executor):
    generator = np.random.default_rng(0)
    feed = {"x": generator.random((300, 200), np.float32), "label": generator.integers(0, 4, 300)}
    first, again, other = (
        results_after_seed(executor, seed, lambda: classifier(200, 300), feed) for seed in (1, 1, 2)
    )
    assert_equal(first, again)
    assert first[0] != other[0]


def test_every_mode_and_place_draws_the_same_numbers(place):
    def build():
        weight = static.create_parameter([5, 67], "float32")
        return [weight, oarlock.rand([3, 67]), oarlock.randn([131]), oarlock.rand([9], "float64")]

    expected, _ = results_after_seed(static.Executor("cpu", mode="reference"), 3, build)
    for mode in ("compiled", "reference"):
        runs, _ = results_after_seed(static.Executor(place, mode=mode), 3, build)
        for results, values in zip(runs, expected, strict=True):
            for result, value in zip(results, values, strict=True):
                assert_allclose(result, value, rtol=2 * np.finfo(value.dtype).eps, atol=1e-15)


def test_each_draw_is_new_and_has_the_right_distribution(executor):
    def build():
        return [oarlock.rand([20_000]), oarlock.rand([20_000]), oarlock.normal(1.0, 2.0, [20_000])]

    draws = np.array(results_after_seed(executor, 0, build)[0])
    assert_allclose(np.corrcoef(draws.reshape(9, -1)), np.eye(9), atol=0.04)
    assert_allclose(draws.mean(axis=(0, 2)), [0.5, 0.5, 1], atol=0.04)
    assert_allclose(draws.std(axis=(0, 2)), [12**-0.5, 12**-0.5, 2], rtol=0.02)
    assert 0 <= draws[:, :2].min() < draws[:, :2].max() < 1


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


def test_a_chain_of_20_000_ops_runs(executor):
    y = x = static.data("x", [None, 3])
    for _ in range(10_000):
        y = -(y - x)
    assert len(static.default_main_program().global_block().ops) == 20_000
    assert_equal(executor.run(feed={"x": X}, fetch_list=[y + x]), [X * 2])


def test_a_clone_accepts_its_originals_variables(executor):
    y = doubled()
    clone = static.default_main_program().clone().clone(for_test=True)
    assert_equal(executor.run(clone, {"x": X}, [y]), [X * 2])


# Errors.


def assert_says(raised, *patterns):
    for pattern in patterns:
        assert re.search(pattern, str(raised.value)), f"{pattern!r} is not in: {raised.value}"


IMAGE = {"image": X}


@pytest.mark.parametrize(
    ("feed", "error", "patterns"),
    [
        pytest.param({}, ValueError, ["missing", "add feed=.'image'"], id="missing"),
        pytest.param({"imgae": X}, ValueError, ["'imgae'", "did you mean 'image'"], id="misspelt"),
        pytest.param(IMAGE | {"extra": X}, ValueError, ["'extra'", "inputs: 'image'"], id="unknown"),
        pytest.param(
            {"image": X.T}, ValueError, ["'image'", r"\[3, 2\]", r"\[None, 3\]", "reshape"], id="size"
        ),
        pytest.param({"image": X[0]}, ValueError, ["'image'", r"shape \[3\]", r"\[None, 3\]"], id="rank"),
        pytest.param(
            {"image": X.astype(np.float64)},
            ValueError,
            ["'image'", "float64", "float32", "astype"],
            id="dtype",
        ),
        pytest.param({"image": [[1, 2, 3], [4]]}, ValueError, ["'image'"], id="ragged"),
        pytest.param({"image": "pixels"}, TypeError, ["'image'", "array", "str"], id="string"),
        pytest.param({"image": None}, TypeError, ["'image'", "array"], id="none"),
        pytest.param([X], TypeError, ["feed", "dict"], id="not_a_dictionary"),
    ],
)
@pytest.mark.parametrize("has_run", [False, True], ids=["first_run", "later_run"])
def test_a_bad_feed(executor, feed, error, patterns, has_run):
    y = static.data("image", [None, 3]) * 2
    if has_run:
        executor.run(feed=IMAGE, fetch_list=[y])
    with pytest.raises(error) as raised:
        executor.run(feed=feed, fetch_list=[y])
    assert_says(raised, *patterns)
    assert_equal(executor.run(feed=IMAGE, fetch_list=[y]), [X * 2])


def test_feeds_whose_sizes_disagree_name_the_op_and_its_line(executor):
    total = static.data("x", [None, 3]) + static.data("y", [None, 3])
    with pytest.raises(ValueError) as raised:
        executor.run(feed={"x": X, "y": np.ones((5, 3), np.float32)}, fetch_list=[total])
    assert_says(raised, "add", r"\[2, 3\] and \[5, 3\]", r"test_executor\.py:\d+", "total = static")


def test_a_startup_program_that_was_never_run(executor):
    y = static.nn.fc(static.data("x", [None, 3]), 2)
    with pytest.raises(RuntimeError) as raised:
        executor.run(feed={"x": X}, fetch_list=[y])
    assert_says(raised, r"fc_0\.[wb]_0", "startup program", "run")
    start(executor)
    assert executor.run(feed={"x": X}, fetch_list=[y])[0].shape == (2, 2)
    with pytest.raises(RuntimeError, match="startup program"):
        executor.run(feed={"x": X}, fetch_list=[y], scope=static.Scope())


@pytest.mark.parametrize("value", [np.zeros(5, np.float32), np.zeros(2, np.int8)], ids=["shape", "dtype"])
def test_state_that_does_not_fit_its_variable(executor, value):
    counter()
    start(executor)
    executor.run()
    with pytest.raises(ValueError, match="'count'"):
        tensor("count").set(value, executor.place)
        executor.run()


def test_an_unknown_fetch(executor):
    static.data("image", [None, 3])
    with pytest.raises(ValueError) as raised:
        executor.run(feed=IMAGE, fetch_list=["imgae"])
    assert_says(raised, "fetch", "'imgae'", "did you mean 'image'")


@pytest.mark.parametrize("fetch", [3, X], ids=["number", "array"])
def test_a_fetch_that_is_not_a_variable(executor, fetch):
    with pytest.raises(TypeError) as raised:
        executor.run(fetch_list=[fetch])
    assert_says(raised, "fetch", "variable", type(fetch).__name__)


def test_a_variable_of_an_unrelated_program_is_refused_even_if_its_name_matches(executor):
    own = doubled()
    with static.program_guard(static.Program()):
        foreign = doubled()
    assert foreign.name == own.name
    executor.run(feed={"x": X}, fetch_list=[own])
    with pytest.raises(ValueError) as raised:
        executor.run(feed={"x": X}, fetch_list=[foreign])
    assert_says(raised, re.escape(foreign.name), "another program", "clone")


def test_something_that_is_not_a_program(executor):
    with pytest.raises(TypeError, match="Program"):
        executor.run({"x": X})


def test_an_unknown_mode(place):
    with pytest.raises(ValueError) as raised:
        static.Executor(place, mode="fast")
    assert_says(raised, "'fast'", "compiled", "reference")


def test_a_program_that_has_run_often_still_checks_and_owns_everything(place):
    total = static.create_global_var([], 0.0, "float32", persistable=True, name="total")
    x, index = static.data("x", [None, 2]), static.data("index", [], "int64")
    picked = oarlock.gather(x, index)
    fetches = [picked * 2, x + oarlock.assign(total + picked.sum(), total)][::-1]
    executor, values = static.Executor(place), np.float32([[1, 2], [3, 4], [5, 6]])
    executor.run(static.default_startup_program())
    kept, expected = [], 0
    references = sys.getrefcount(values)
    for fed in [values, values.T.copy().T, values[:2], values.tolist(), values.astype(">f4"), values[::-1]]:
        for _ in range(5):
            expected += np.sum(fed[1])
            kept.append(
                (
                    executor.run(feed={"x": fed, "index": np.array(1)}, fetch_list=fetches),
                    np.add(fed, expected),
                )
            )
        with pytest.raises(IndexError, match="index 7"):
            executor.run(feed={"x": fed, "index": np.array(7)}, fetch_list=fetches)
        for wrong in (values.astype("float64"), values.view("int32"), values.ravel(), values.reshape(2, 3)):
            with pytest.raises(ValueError, match="feed 'x' has"):
                executor.run(feed={"x": wrong, "index": np.array(1)}, fetch_list=fetches)
    for (shifted, doubled), wanted in kept:
        np.testing.assert_array_equal(shifted, wanted)
        assert doubled.tolist() == [6, 8]
    del fed, wrong
    assert sys.getrefcount(values) == references
