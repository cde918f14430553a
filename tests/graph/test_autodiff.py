"""The reverse walk: higher orders, rewritten variables, branches and stopped gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock
from oarlock import static
from oarlock.nn import functional

X = np.array([0.5, -1.25, 2.0])


def source(name="x", shape=(None,), dtype="float64"):
    variable = static.data(name, shape, dtype)
    variable.stop_gradient = False
    return variable


def test_three_orders(executor):
    x = source()
    (first,) = static.gradients(x**4 + x.sin(), x)
    (second,) = static.gradients(first, x)
    (third,) = static.gradients(second, x)
    assert [first.name, second.name, third.name] == ["x@GRAD", "x@GRAD@1", "x@GRAD@2"]
    assert_allclose(
        executor.run(feed={"x": X}, fetch_list=["x@GRAD", second, third]),
        [4 * X**3 + np.cos(X), 12 * X**2 - np.sin(X), 24 * X - np.cos(X)],
    )


def test_hessian_vector_product_matches_finite_differences(executor):
    point, direction, mixing = np.random.default_rng(0).normal(size=(3, 3, 3))
    x = source(shape=[None, 3])
    hidden = oarlock.concat([(x @ mixing).tanh(), x[:, ::2] * x.mean()], 1)
    (slope,) = static.gradients(functional.cross_entropy(hidden, np.array([4, 0, 2])), x)
    (curvature,) = static.gradients(slope, x, oarlock.to_tensor(direction))

    def at(values):
        return executor.run(feed={"x": values}, fetch_list=[slope, curvature])

    expected = (at(point + 1e-6 * direction)[0] - at(point - 1e-6 * direction)[0]) / 2e-6
    assert_allclose(at(point)[1], expected, atol=1e-8)


def test_ties_share_the_gradient_of_max(executor):
    x = source(shape=[2, 3])
    feed = {"x": np.array([[1.0, 3, 3], [2, 0, 1]])}
    (gradient,) = executor.run(feed=feed, fetch_list=static.gradients(x.max(1), x))
    assert_allclose(gradient, [[0, 0.5, 0.5], [1, 0, 0]])


def test_several_targets_add_up(executor):
    x = source()
    gradients = static.gradients([x * x, x * 3], [x], [None, oarlock.to_tensor(X)])
    assert_allclose(executor.run(feed={"x": X}, fetch_list=gradients), [5 * X])


def test_a_rewritten_variable_is_read_as_it_was(executor):
    x = source()
    value = x * 1
    for _ in range(3):
        oarlock.assign(value * value, value)
    results = executor.run(feed={"x": X}, fetch_list=[value, *static.gradients(value, x)])
    assert_allclose(results, [X**8, 8 * X**7])


def test_a_gradient_added_after_the_update_uses_the_old_parameter(executor):
    x = source()
    weight = static.create_parameter([3], "float64", attr=oarlock.nn.initializer.Constant(2))
    loss = (x * weight).sum()
    oarlock.optimizer.SGD(1.0).minimize(loss)
    gradients = static.gradients(loss, x)
    executor.run(static.default_startup_program())
    assert_allclose(executor.run(feed={"x": X}, fetch_list=[*gradients, weight]), [[2, 2, 2], 2 - X])


def test_a_broadcast_known_only_at_run_time(executor):
    x, y = source("x", [None, 3]), source("y", [None, 3])
    gradients = static.gradients(x * y, y)
    for rows, expected in ((4, np.ones((4, 3))), (1, np.full((1, 3), 4.0))):
        (result,) = executor.run(feed={"x": np.ones((4, 3)), "y": np.ones((rows, 3))}, fetch_list=gradients)
        assert_allclose(result, expected, strict=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_to_second_order(executor, sign):
    x, y = source("x"), source("y")
    result = static.nn.cond(x.sum() > 0, lambda: x**3 * y, lambda: x.exp())
    for_x, for_y = static.gradients(result, [x, y])
    fetches = [for_x, for_y, *static.gradients(for_x, x)]
    expected = [3 * X**3, X**3, 6 * X**2] if sign > 0 else [np.exp(-X), 0 * X, np.exp(-X)]
    assert_allclose(executor.run(feed={"x": sign * X, "y": X}, fetch_list=fetches), expected)


def test_the_branch_not_taken_cannot_spoil_a_gradient(executor):
    x = source(shape=[])
    result = static.nn.cond(x > 0, lambda: x.sqrt(), lambda: static.nn.cond(x < -1, lambda: x * 2, lambda: x))
    gradients = static.gradients(result, x)
    found = [executor.run(feed={"x": np.array(value)}, fetch_list=gradients)[0] for value in (4.0, 0.0, -4.0)]
    assert found == [0.25, 1, 2]


def test_ways_to_stop_a_gradient(executor):
    x = source()
    stopped, listed = x * 10, x * 100
    stopped.stop_gradient = True
    total = x * x.detach() + stopped + listed + x.astype("int64")
    gradients = static.gradients(total, x, no_grad_set={listed.name})
    assert_allclose(executor.run(feed={"x": X}, fetch_list=gradients), [X])


def test_no_gradient_means_none_and_no_ops():
    x, unused, plain = source("x"), source("unused"), static.data("plain", [None], "float64")
    total = x + plain
    before = static.default_main_program().global_block().ops
    assert static.gradients(total, [unused, plain]) == [None, None]
    assert static.default_main_program().global_block().ops == before


def test_a_gradient_has_its_sources_dtype(executor):
    x = source(dtype="float32")
    (result,) = executor.run(feed={"x": np.float32(X)}, fetch_list=static.gradients(x * X, x))
    assert_allclose(result, np.float32(X), strict=True)


def test_a_float16_mean_of_more_elements_than_float16_counts(executor):
    x = source(shape=[1, 2**17], dtype="float16")
    (result,) = executor.run(
        feed={"x": np.ones(x.shape, np.float16)}, fetch_list=static.gradients(x.mean(1), x)
    )
    assert (result == 2.0**-17).all()


def test_append_backward_outside_the_guard(executor):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        x = source()
        used, _ = (static.create_parameter([3], "float64") for _ in range(2))
        loss = (x * used).sum()
    ((parameter, gradient),) = static.append_backward(loss)
    assert parameter is used
    assert gradient.name == "create_parameter_0.w_0@GRAD"
    executor.run(startup)
    weight, *gradients = executor.run(main, {"x": X}, [used, gradient, "x@GRAD"])
    assert_allclose(gradients, [X, weight])


def test_a_test_clone_keeps_gradients_that_its_loss_reads(executor):
    x = source()
    (slope,) = static.gradients(x**2, x)
    penalty = (slope * static.create_parameter([], "float64", attr=oarlock.nn.initializer.Constant(1))).sum()
    oarlock.optimizer.SGD().minimize(penalty)
    executor.run(static.default_startup_program())
    clone = static.default_main_program().clone(for_test=True)
    assert_allclose(executor.run(clone, {"x": X}, [penalty]), [2 * X.sum()])


def test_bad_arguments():
    x = source(shape=[3])
    with pytest.raises(ValueError, match="must have its shape"):
        static.gradients(x * 2, x, oarlock.ones([2], "float64"))
    with pytest.raises(ValueError, match="no variable named 'xx'"):
        static.gradients(x * 2, x, no_grad_set={"xx"})
    with pytest.raises(TypeError, match="float tensor"):
        static.append_backward(x.argmax())
