"""What `Executor.run` says of a mistake, and that it goes on afterwards."""

import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_equal

import oarlock
from oarlock import static
from support.small_programs import X, counter, doubled, start, tensor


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
    assert_says(raised, "add", r"\[2, 3\] and \[5, 3\]", r"test_run_errors\.py:\d+", "total = static")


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
    for (shifted, twice), wanted in kept:
        np.testing.assert_array_equal(shifted, wanted)
        assert twice.tolist() == [6, 8]
    del fed, wrong
    assert sys.getrefcount(values) == references
