"""`Print` and `py_func`."""

import itertools

import numpy as np
import pytest

import oarlock
from oarlock import static


def result(shape, dtype="float32"):
    return static.default_main_program().current_block().create_var(shape=shape, dtype=dtype)


@pytest.fixture
def x():
    variable = static.data("x", [None])
    variable.stop_gradient = False
    return variable


def data_lines(capsys):
    return [
        line.removeprefix("  - data: ") for line in capsys.readouterr().out.splitlines() if "data" in line
    ]


def test_print_shows_values_and_gradients_in_order(executor, place, x, capsys):
    static.Print(x * 2, first_n=1, summarize=1)
    gradient = static.gradients(static.Print(x, message="the input") * 3, x)
    assert executor.run(feed={"x": [1, 2]}, fetch_list=gradient)[0].tolist() == [3, 3]
    shown = capsys.readouterr().out
    facts = f"  - message: the input\n  - place: {place}\n  - shape: [2]\n  - dtype: float32\n"
    assert shown.endswith(
        f"[2.0]\nVariable: x\n{facts}  - data: [1.0 2.0]\nVariable: x@GRAD\n{facts}  - data: [3.0 3.0]\n"
    )
    executor.run(feed={"x": [5]}, fetch_list=gradient)
    assert data_lines(capsys) == ["[5.0]", "[3.0]"]


def test_the_gradient_of_a_loop_does_not_print_its_values_again(executor, x, capsys):
    def body(y):
        return static.nn.cond(y.sum() > 0, lambda: static.Print(y), lambda: y) * 2

    (y,) = static.nn.while_loop(lambda y: y.sum() < 4, body, [x])
    executor.run(feed={"x": [1]}, fetch_list=static.gradients(y, x))
    assert data_lines(capsys) == ["[1.0]", "[2.0]", "[2.0]", "[4.0]"]


def test_py_func_and_its_gradient(executor, x):
    def forward(values, count):
        values *= count
        return np.tanh(values), len(values)

    def backward(count, out, length, slope, no_slope):
        assert no_slope is None
        return slope * (1 - out**2) * count, None

    outputs = [result([None]), result([], "int64")]
    y, length = static.py_func(forward, [x, oarlock.full([], 2, "int32")], outputs, backward, x)
    fed = np.float32([0.5, -1])
    values, counted, gradient = executor.run(
        feed={"x": fed}, fetch_list=[y, length, *static.gradients(y * 3, x)]
    )
    assert (fed.tolist(), counted) == ([0.5, -1], 2)
    np.testing.assert_allclose(values, np.tanh([1, -2]), rtol=1e-6)
    np.testing.assert_allclose(gradient, 6 / np.cosh([1, -2]) ** 2, rtol=1e-5)


def test_py_func_without_results_runs_at_every_turn(executor):
    seen = []
    static.nn.while_loop(lambda i: i < 3, lambda i: (static.py_func(seen.append, i, None), i + 1)[1], [0])
    executor.run()
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[:1].astype(int), ValueError, r"shape \[1\] for the output int64\[2\]"),
        (lambda x: x, TypeError, "returned float32 values"),
        (lambda x: None, TypeError, "returned object values"),
        (lambda x: (x, x), ValueError, "2 values for 1 outputs"),
        (lambda x: 1 / 0, ZeroDivisionError, "test_effects.py"),
    ],
)
def test_a_function_that_misbehaves_is_named(executor, x, function, error, message):
    out = static.py_func(function, x, result([2], "int64"))
    with pytest.raises(error, match=message):
        executor.run(feed={"x": [1, 2]}, fetch_list=[out])


def scaled_by_next(x, factors):
    """`x` times what a `py_func` returns, which is the next of the factors at each call."""
    factor = static.default_main_program().current_block().create_var(shape=[], dtype="float64")
    return x * static.py_func(lambda: next(factors), None, factor)


def repeated(count, step, x):
    return static.nn.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, step(y, i)), [0, x])[1]


def test_the_gradient_of_a_branch_calls_no_function_again(executor):
    x, factors = static.data("x", [], "float64"), itertools.count(2)
    x.stop_gradient = False
    y = static.nn.cond(x > 0, lambda: scaled_by_next(x, factors), lambda: x)
    (slope,) = static.gradients(y, x)
    for factor in (2, 3, 4):
        assert executor.run(feed={"x": 5.0}, fetch_list=[y, slope]) == [5 * factor, factor]


def test_gradients_of_any_order_see_each_iterations_own_call(executor):
    x, factors = static.data("x", [], "float64"), itertools.count(2)
    x.stop_gradient = False

    def inner(y, number):
        return static.nn.cond(number != 1, lambda: scaled_by_next(y * x, factors) + 1, lambda: y)

    y = repeated(3, lambda y, number: repeated(number + 1, inner, y), x)
    (slope,) = static.gradients(y, x)
    (curvature,) = static.gradients(slope, x)
    for first in (2, 6):
        polynomial = variable = np.polynomial.Polynomial([0, 1])
        for factor in range(first, first + 4):
            polynomial = polynomial * variable * factor + 1
        values = executor.run(feed={"x": 0.5}, fetch_list=[y, slope, curvature])
        np.testing.assert_allclose(values, [polynomial.deriv(order)(0.5) for order in range(3)], rtol=1e-12)


def test_a_function_and_its_backward_function_are_called_once_an_iteration(executor):
    x, calls = static.data("x", [None, 1], "float64", lod_level=1), []
    x.stop_gradient = False

    def step(y, _):
        out = static.default_main_program().current_block().create_var(shape=[], dtype="float64")
        static.py_func(lambda: calls.append("only an effect"), None, None)
        static.py_func(
            lambda y: calls.append("forward") or y * 3,
            y * x.sum(),
            out,
            lambda y, out, grad: calls.append("backward") or grad * 3,
        )
        return out

    (slope,) = static.gradients(repeated(2, step, oarlock.ones([], "float64")), x)
    feed = {"x": oarlock.create_lod_tensor(np.float64([[1], [1]]), [[2]])}
    assert executor.run(feed=feed, fetch_list=[oarlock.to_dense(slope)])[0].tolist() == [[36], [36]]
    assert calls == ["only an effect", "forward"] * 2 + ["backward"] * 2
