"""`Executor(check_nan_inf=True)`."""

import math

import numpy as np
import pytest

import oarlock
from oarlock import static

X = np.array([[1, 4, 9], [0, -1, 2.5]], "float32")
KEEP = np.array([True, False, True])


@pytest.fixture
def hunt(place):
    return static.Executor(place, check_nan_inf=True).run


@pytest.fixture
def x():
    return static.data("x", [None, 3])


@pytest.mark.parametrize("place", ["cpu", "simulated"], indirect=True)
def test_the_first_op_is_named_with_its_inputs_ranges_and_its_line(hunt, x):
    logarithm = oarlock.log(x)
    with pytest.raises(FloatingPointError) as caught:
        hunt(feed={"x": X}, fetch_list=[oarlock.sqrt(logarithm)])
    problem, output, operand, source, text = str(caught.value).splitlines()
    assert problem == "log: its output is not finite"
    assert output.endswith("float32[2, 3], from 0 to 2.19722, 1 NaN, 1 -inf, the first at [1, 0]")
    assert operand.endswith("float32[2, 3], from -1 to 9") and "X = x" in operand
    assert "test_nan_hunt.py:" in source and text.strip() == "logarithm = oarlock.log(x)"


def test_a_finite_run_gives_the_usual_results(hunt, x):
    results = hunt(feed={"x": X}, fetch_list=[x * 2, x[:0], x.argmax(), x > 0])
    np.testing.assert_equal(results, [X * 2, X[:0], 2, X > 0])


def test_a_gradient_op_is_caught_with_the_line_of_its_forward_op(hunt, x):
    x.stop_gradient = False
    root = oarlock.sqrt(abs(x))
    with pytest.raises(
        FloatingPointError, match=r"(?s)^divide \(in a gradient\): .*1 inf.*root = oarlock.sqrt"
    ):
        hunt(feed={"x": X}, fetch_list=static.gradients([root], [x]))


def test_an_optimizer_op_is_caught_and_state_stays_as_it_was(hunt, x):
    oarlock.optimizer.Momentum(learning_rate=1e38).minimize(static.nn.fc(x, 2).sum())
    hunt(static.default_startup_program())
    scope = static.global_scope()

    def state():
        return {name: np.array(scope.find_var(name).get_tensor()) for name in scope.local_var_names()}

    before = state()
    with pytest.raises(FloatingPointError, match=r"(?s)^momentum: .*input Grad.*minimize"):
        hunt(feed={"x": X})
    np.testing.assert_equal(state(), before)


def test_an_op_in_the_branch_that_runs_is_caught(hunt, x):
    y = static.nn.cond(x.min() < 0, lambda: oarlock.sqrt(x), lambda: oarlock.log(x - 1))
    with pytest.raises(FloatingPointError, match=r"^sqrt: "):
        hunt(feed={"x": X}, fetch_list=[y])
    np.testing.assert_allclose(hunt(feed={"x": X + 3}, fetch_list=[y])[0], np.log(X + 2), atol=1e-6)


@pytest.mark.parametrize(("dtype", "large"), [("float16", 300), ("bfloat16", 1e30)])
def test_an_overflow_of_a_half_is_blamed_on_the_op(hunt, dtype, large):
    y = oarlock.square(static.data("x", [1], dtype))
    with pytest.raises(FloatingPointError, match=r"^square"):
        hunt(feed={"x": np.array([large]).astype(dtype)}, fetch_list=[y])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("in_branch", [False, True])
def test_a_bad_feed_is_caught_at_its_first_reader(hunt, x, bad, in_branch):
    def body():
        return x + oarlock.ones([3], "float64")

    y = static.nn.cond(oarlock.to_tensor(True), body, body) if in_branch else body()
    with pytest.raises(
        FloatingPointError, match=r"(?s)^add: .*input X = x.*, 2 (NaN|inf), the first at \[0, 1\]"
    ):
        hunt(feed={"x": np.where(KEEP, X, np.float32(bad))}, fetch_list=[y])


MASK = np.where(KEEP, 0, -np.inf).astype("float32")
MASKINGS = {
    "filled": lambda x, fed: oarlock.where(oarlock.to_tensor(KEEP), x, oarlock.full_like(x, -math.inf)),
    "literal": lambda x, fed: x + MASK,
    "negated": lambda x, fed: x - oarlock.to_tensor(-MASK).reshape([1, 3]),
    "fed": lambda x, fed: x + fed,
    "in a branch": lambda x, fed: static.nn.cond(x.max() > 0, lambda: x + fed, lambda: x),
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_of_infinities_passes(hunt, x, masking):
    x.stop_gradient = False
    weights = oarlock.nn.functional.softmax(MASKINGS[masking](x, static.data("mask", [3])))
    result, _ = hunt(feed={"x": X, "mask": MASK}, fetch_list=[weights, *static.gradients([weights * x], [x])])
    powers = np.exp(X.astype("float64")) * KEEP
    np.testing.assert_allclose(result, powers / powers.sum(1, keepdims=True), atol=1e-6)


def test_a_mask_excuses_neither_a_nan_nor_an_overflow_beside_it(hunt, x):
    with pytest.raises(FloatingPointError, match=r"(?s)^multiply: .*2 NaN.*2 -inf"):
        hunt(feed={"x": X}, fetch_list=[(x + MASK) * 0])
    with pytest.raises(FloatingPointError, match=r"^exp: .*\n.*1 inf"):
        hunt(feed={"x": X * 10}, fetch_list=[oarlock.exp(x + MASK)])
