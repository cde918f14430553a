"""Branches and loops, nested, with gradients, against plain Python and finite differences."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.ops.loops import append_scan
from oarlock.static.nn import case, cond, switch_case, while_loop

RANDOM = np.random.default_rng(0)


def differentiable(name, shape, dtype="float64"):
    variable = static.data(name, shape, dtype)
    variable.stop_gradient = False
    return variable


def zero():
    return oarlock.zeros([], "int64")


def slopes(function, point, step=1e-6):
    result = np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        nudge = np.zeros(point.shape)
        nudge[index] = step
        result[index] = (function(point + nudge) - function(point - nudge)) / (2 * step)
    return result


def state(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


@pytest.mark.parametrize("turns", [0, 1, 3])
def test_repeated_squaring_has_gradients_of_three_orders(executor, turns):
    x, limit = differentiable("x", []), static.data("limit", [], "int64")
    count, y = while_loop(lambda i, _: i < limit, lambda i, y: (i + 1, y * y), [zero(), x])
    derivatives = [y]
    for _ in range(3):
        derivatives += static.gradients(derivatives[-1], x)
    n = 2**turns
    expected = [
        2.0**n,
        n * 2.0 ** (n - 1),
        n * (n - 1) * 2.0 ** (n - 2),
        n * (n - 1) * (n - 2) * 2.0 ** (n - 3),
    ]
    assert executor.run(feed={"x": 2.0, "limit": turns}, fetch_list=[count, *derivatives]) == [
        turns,
        *expected,
    ]


@pytest.mark.parametrize("length", [0, 4])
def test_a_recurrence_over_a_fed_length(executor, length):
    x, weight = differentiable("x", [None, None, 3]), differentiable("weight", [3, 3])
    first = oarlock.zeros([oarlock.shape(x)[1], 3], "float64")
    _, last = while_loop(
        lambda t, _: t < oarlock.shape(x)[0],
        lambda t, h: (t + 1, (h @ weight + x[t]).tanh()),
        [zero(), first],
    )
    loss = (last * last).sum()

    def expected(xs, w):
        h = np.zeros((2, 3))
        for row in xs:
            h = np.tanh(h @ w + row)
        return (h * h).sum()

    xs, w = RANDOM.normal(size=(length, 2, 3)), RANDOM.normal(size=(3, 3))
    value, for_x, for_weight = executor.run(
        feed={"x": xs, "weight": w}, fetch_list=[loss, *static.gradients(loss, [x, weight])]
    )
    np.testing.assert_allclose(value, expected(xs, w))
    np.testing.assert_allclose(for_x, slopes(lambda each: expected(each, w), xs), atol=1e-7)
    np.testing.assert_allclose(for_weight, slopes(lambda each: expected(xs, each), w), atol=1e-7)


def test_a_variable_that_grows_has_gradients_of_two_orders(executor):
    x = differentiable("x", [1, 2])

    def grow(rows, sin=oarlock.sin, concat=oarlock.concat):
        # A body that took the first trace's size for a constant would always divide by 1.
        return concat([rows, sin(rows * rows.mean(0))])

    (grown,) = while_loop(lambda rows: oarlock.shape(rows)[0] < 8, grow, [x])
    assert grown.shape == [-1, 2]
    (first,) = static.gradients((grown**2).sum(), x)
    (second,) = static.gradients(first.sum(), x)

    def expected(rows):
        while len(rows) < 8:
            rows = grow(rows, np.sin, np.concatenate)
        return (rows**2).sum()

    point = np.array([[0.7, -1.1]])
    rows, once, twice = executor.run(feed={"x": point}, fetch_list=[grown, first, second])
    np.testing.assert_allclose((rows**2).sum(), expected(point))
    np.testing.assert_allclose(once, slopes(expected, point), rtol=1e-6)
    np.testing.assert_allclose(
        twice, slopes(lambda at: slopes(expected, at, 1e-4).sum(), point, 1e-4), rtol=1e-4
    )


def test_loops_and_branches_nest(executor):
    def script(x, loop, branch, sin, start):
        def outer(i, y):
            def inner(j, z):
                return j + 1, branch((i + j) % 2 == 0, lambda: sin(z) * x, lambda: z + y)

            deeper = lambda: loop(lambda j, _: j < i, inner, [start(), y])[1]  # noqa: E731
            return i + 1, branch(y.sum() < 2, deeper, lambda: y * 0.5) + x

        return loop(lambda i, _: i < 5, outer, [start(), x])[1].sum()

    def python_loop(holds, body, values):
        while holds(*values):
            values = body(*values)
        return values

    def expected(point):
        return script(point, python_loop, lambda holds, a, b: a() if holds else b(), np.sin, int)

    x = differentiable("x", [None])
    total = script(x, while_loop, cond, oarlock.sin, zero)
    fetches = [total, *static.gradients(total, x)]
    point = np.array([0.3, 0.5])
    for program in (static.default_main_program(), static.default_main_program().clone()):
        value, gradient = executor.run(program, {"x": point}, fetches)
        np.testing.assert_allclose(value, expected(point))
        np.testing.assert_allclose(gradient, slopes(expected, point), rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 3])
def test_scan_stacks_in_the_order_of_its_input(executor, reverse, length):
    x, first = differentiable("x", [None, None]), differentiable("first", [None])
    (last,), (every,) = append_scan(
        lambda held, cut: ([held[0].sin() + cut[0]], [held[0] * cut[0]]), [first], [x], reverse
    )
    loss = (every**2).sum() + last.sum()

    def expected(xs, h):
        products = np.zeros(xs.shape)
        for index in range(length)[:: -1 if reverse else 1]:
            products[index], h = h * xs[index], np.sin(h) + xs[index]
        return (products**2).sum() + h.sum(), products

    xs, h = RANDOM.normal(size=(length, 2)), RANDOM.normal(size=2)
    products, for_x, for_first = executor.run(
        feed={"x": xs, "first": h}, fetch_list=[every, *static.gradients(loss, [x, first])]
    )
    np.testing.assert_allclose(products, expected(xs, h)[1], strict=True)
    np.testing.assert_allclose(for_x, slopes(lambda each: expected(each, h)[0], xs), atol=1e-7)
    np.testing.assert_allclose(for_first, slopes(lambda each: expected(xs, each)[0], h), atol=1e-7)


def test_a_loop_writes_outer_variables_and_state(executor):
    calls = static.create_global_var([], 0, "int64", persistable=True, name="calls")
    x, end = differentiable("x", [4]), oarlock.full([], 1, "int64")
    total = oarlock.zeros([], "float64")

    def body(i):
        oarlock.assign(total + (x[:end] ** 2).sum(), total)
        oarlock.assign(end + 1, end)
        cond(i != 1, lambda: oarlock.assign(calls + 1, calls) is None, lambda: False)
        return i + 1

    while_loop(lambda i: i < 3, body, [zero()])
    fetches = [total, end, *static.gradients(total, x)]
    executor.run(static.default_startup_program())
    for runs in (1, 2):
        value, ended, gradient = executor.run(feed={"x": [1, 2, 3, 4]}, fetch_list=fetches)
        assert (value, ended, gradient.tolist(), state("calls")) == (20, 4, [6, 8, 6, 0], 2 * runs)


def test_a_branch_writes_an_outer_variable_only_when_it_runs(executor):
    x = differentiable("x", [None])
    y = x * 2

    def grow():
        oarlock.assign(oarlock.concat([y, y * x]), y)

    cond(x.sum() > 0, grow)
    fetches = [y, *static.gradients(y.sum(), x)]
    assert [each.tolist() for each in executor.run(feed={"x": [3]}, fetch_list=fetches)] == [[6, 18], [14]]
    assert [each.tolist() for each in executor.run(feed={"x": [-3]}, fetch_list=fetches)] == [[-6], [2]]


def test_a_failed_loop_leaves_the_state_as_it_was(executor):
    total = static.create_global_var([], 0.0, "float32", persistable=True, name="total")
    x, limit = static.data("x", [3]), static.data("limit", [], "int64")
    while_loop(lambda i: i < limit, lambda i: (oarlock.assign(total + x[i], total), i + 1)[1], [zero()])
    executor.run(static.default_startup_program())
    with pytest.raises(IndexError, match="index 3 is out of range"):
        executor.run(feed={"x": [1, 2, 3], "limit": 5}, fetch_list=[total])
    executor.run(feed={"x": [1, 2, 3], "limit": 2})
    assert state("total") == 3


def test_each_turn_draws_anew_and_its_gradient_sees_the_same_draws(executor):
    x = differentiable("x", [5])
    _, y = while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * oarlock.rand([5], "float64")), [zero(), x])
    fetches = [y, *static.gradients(y, x)]
    unrolled = static.Program()
    with static.program_guard(unrolled):
        product = oarlock.rand([5], "float64") * oarlock.rand([5], "float64") * oarlock.rand([5], "float64")
    oarlock.seed(5)
    expected = [executor.run(unrolled, fetch_list=[product])[0] for _ in range(2)]
    oarlock.seed(5)
    for each in expected:
        np.testing.assert_allclose(executor.run(feed={"x": np.ones(5)}, fetch_list=fetches), [each, each])


def test_a_layer_made_in_a_body_that_is_traced_twice_is_made_once(executor):
    x = static.data("x", [1, 2])
    (rows,) = while_loop(
        lambda rows: oarlock.shape(rows)[0] < 4,
        lambda rows: oarlock.concat([rows, static.nn.fc(rows, 2)]),
        [x],
    )
    loss = (rows**2).mean()
    oarlock.optimizer.SGD(0.1).minimize(loss)
    assert [each.name for each in static.default_main_program().all_parameters()] == ["fc_0.w_0", "fc_0.b_0"]
    oarlock.seed(0)
    executor.run(static.default_startup_program())
    losses = [executor.run(feed={"x": [[1, 2]]}, fetch_list=[loss])[0] for _ in range(100)]
    # Only the fed row cannot be made zero.
    assert losses[-1] == pytest.approx(5 / 8, abs=1e-2)


def test_results_share_no_memory_with_feeds_or_each_other(executor):
    x = static.data("x", [2])
    results = while_loop(lambda i, *_: i < 2, lambda i, a, b: (i + 1, a, a), [zero(), x, x])[1:]
    fed = np.float32([1, 2])
    first, second = executor.run(feed={"x": fed}, fetch_list=results)
    first += 1
    assert second.tolist() == fed.tolist() == [1, 2]


def test_loop_variables_may_be_nested_and_numbers(executor):
    def body(i, held):
        return i + 1, {"sum": held["sum"] + i, "pair": (held["pair"][1], 7)}

    count, held = while_loop(lambda i, _: i < 3, body, (0, {"sum": 10, "pair": [1.0, 2.0]}))
    assert executor.run(fetch_list=[count, held["sum"], *held["pair"]]) == [3, 13, 7, 7]


def test_a_body_reads_sequences_and_carries_images(executor):
    words = static.data("words", [None, 1], lod_level=1)
    pooled = oarlock.nn.functional.avg_pool2d(static.data("image", [1, 2, 4, 4]), 2)

    def body(i, image):
        kept = oarlock.nn.functional.max_pool2d(image, 1)
        return i + 1, kept + static.nn.sequence_pool(words, "sum").reshape([2, 1, 1])

    _, result = while_loop(lambda i, _: i < 2, body, [zero(), pooled])
    image = np.arange(32, dtype="float32").reshape(1, 2, 4, 4)
    feed = {"words": oarlock.create_lod_tensor(np.float32([[1], [2], [5]]), [[2, 1]]), "image": image}
    expected = image.reshape(1, 2, 2, 2, 2, 2).mean((3, 5)) + np.reshape([6, 10], (2, 1, 1))
    np.testing.assert_allclose(executor.run(feed=feed, fetch_list=[result])[0], expected)


def test_a_counted_loop_copies_nothing_at_each_turn_and_is_compiled(executor, place):
    x, weight = differentiable("x", [None, 20], "float32"), static.data("weight", [20, 20])
    _, last = while_loop(
        lambda t, _: t < oarlock.shape(x)[0], lambda t, h: (t + 1, h @ weight + x[t] * t), [zero(), x[0]]
    )
    fetches = [last, *static.gradients(last, x)]
    assert static.plan(static.default_main_program(), place, fetches, strict=True).uncompiled == []
    counts, made = oarlock.DeviceContextPool.instance().get(place).copies, []
    for length in (2, 2, 9):
        before = counts.to_device + counts.to_host
        executor.run(
            feed={"x": np.ones((length, 20), "float32"), "weight": np.eye(20, dtype="float32")},
            fetch_list=fetches,
        )
        made.append(counts.to_device + counts.to_host - before)
    # In reference mode a GPU also gets the record of `t`, which the host has kept.
    uploads_record = place.backend == "gpu" and executor.mode == "reference"
    assert made[1] == made[2] == (0 if place.is_host else 4 + uploads_record)


def test_a_plan_keeps_no_tape_unless_a_gradient_reads_it():
    x = differentiable("x", [2])
    (y,) = while_loop(lambda y: y.sum() < 9, lambda y: y * 2, [x])
    (gradient,) = static.gradients(y * y, x)
    for fetch, outputs in ((y, 1), (gradient, 2)):
        plan = static.plan(static.default_main_program(), "gpu", [fetch])
        assert [len(node.outputs) for node in plan.flow.nodes if node.type == "while"] == [outputs]
        assert "body:" in str(plan)


@pytest.mark.parametrize(
    ("value", "first_true", "numbered"), [(-1, 10, -1), (0, 20, 0), (3, 20, -1), (7, 30, 49)]
)
def test_case_and_switch_case(executor, value, first_true, numbered):
    index = static.data("index", [1], "int32")
    x = differentiable("x", [])
    chosen = case([(index < 0, lambda: x * 10), (index < 5, lambda: x * 20), (index < 6, lambda: x * 30)])
    switched = switch_case(index, {7: lambda: x * 49, 0: lambda: x * 0}, default=lambda: -x)
    listed = switch_case(index, [lambda: x, lambda: x * 2])
    fetches = [chosen, switched, listed, *static.gradients(chosen + switched, x)]
    expected = [first_true, numbered, 1 if value == 0 else 2, first_true + numbered]
    assert executor.run(feed={"index": [value], "x": 1}, fetch_list=fetches) == expected


def test_the_gradient_of_a_loop_that_never_ran_and_changes_a_size(executor):
    x, limit = differentiable("x", [None]), static.data("limit", [], "int64")
    _, y = while_loop(lambda i, _: i < limit, lambda i, y: (i + 1, x * y.sum()), [zero(), x[:1]])
    (first,) = static.gradients((y * y).sum(), x)
    fetches = [first, *static.gradients((first * first).sum(), x)]
    results = executor.run(feed={"x": [3, 4], "limit": 0}, fetch_list=fetches)
    np.testing.assert_array_equal(results, [[6, 0], [24, 0]])


def test_what_a_block_computes_on_the_side_gets_no_gradient(executor):
    x, unused = differentiable("x", []), differentiable("unused", [])
    # The slope of this root is infinite, so even a gradient of 0 would give NaN.
    _, y, side = while_loop(
        lambda i, *_: i < 2,
        lambda i, y, side: (i + 1, *cond(x > 0, lambda: (y * x, (side * unused).sqrt()), lambda: (y, side))),
        [zero(), x, x * 0],
    )
    chosen, _ = cond(x > 0, lambda: (y, side), lambda: (y, unused))
    slope, missing = static.gradients(chosen, [x, unused])
    assert missing is None
    assert executor.run(feed={"x": 2, "unused": 1}, fetch_list=[slope]) == [12]


def test_a_16_bit_gradient_adds_up_over_many_turns(executor):
    x = differentiable("x", [], "bfloat16")
    _, y = while_loop(lambda i, _: i < 320, lambda i, y: (i + 1, y + x), [zero(), oarlock.zeros_like(x)])
    assert executor.run(feed={"x": 0.0}, fetch_list=static.gradients(y, x)) == [320]


def test_a_gradient_inside_a_block_is_whole_or_refused(executor):
    x = differentiable("x", [])
    tripled = x * 3
    with pytest.raises(NotImplementedError, match=r"back to 'x', since it was computed outside"):
        cond(x > 0, lambda: static.gradients(tripled * x, x)[0], lambda: x)
    slope = cond(x > 0, lambda: static.gradients(tripled * tripled * x, tripled)[0], lambda: x)
    assert executor.run(feed={"x": 2}, fetch_list=[slope]) == [24]


def test_gradients_accumulate_until_a_branch_applies_them_but_not_in_a_test(executor):
    x, flush = static.data("x", [], "float64"), static.data("flush", [], "bool")
    weight = static.create_parameter([], "float64", default_initializer=oarlock.nn.initializer.Constant(8))
    total = static.create_global_var([], 0, "float64", persistable=True)
    optimizer = oarlock.optimizer.SGD(0.5)
    oarlock.assign(total + optimizer.backward(loss := weight * x)[0][1], total)

    def update():
        optimizer.apply_gradients([(weight, total)])
        oarlock.assign(oarlock.zeros_like(total), total)

    cond(flush, update)
    test = static.default_main_program().clone(for_test=True)
    executor.run(static.default_startup_program())
    executor.run(feed={"x": 1, "flush": False})
    assert executor.run(test, {"x": 100}, [loss]) == [800]
    executor.run(feed={"x": 3, "flush": True})
    assert (state(weight.name), state(total.name)) == (6, 0)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: while_loop(lambda x: x.sum() < 1, lambda x: x.sum(), [x]), ValueError, "dtype and rank"),
        (
            lambda x: while_loop(lambda i: i < 1, lambda i: i + 0.5, [zero()]),
            TypeError,
            r"int64\[\] and leaves",
        ),
        (lambda x: while_loop(lambda x: x.sum() < 1, lambda x: [x, x], [x]), ValueError, "arrangement"),
        (lambda x: while_loop(lambda x: x < 1, lambda x: x, [x]), ValueError, "must have one element"),
        (lambda x: while_loop(lambda x: x.sum(), lambda x: x, [x]), TypeError, "the condition must be"),
        (lambda x: while_loop(lambda x: True, lambda x: x, [x]), TypeError, "cond must be a variable"),
        (lambda x: while_loop(lambda: x, lambda: x, []), ValueError, "at least one"),
        (lambda x: while_loop(lambda x: x, lambda x: x, x), TypeError, "must be a list"),
        (lambda x: case([]), ValueError, "at least one branch"),
        (lambda x: case([(x.sum() > 0, x)], lambda: x), TypeError, "must be a function"),
        (lambda x: switch_case(x, [lambda: x]), TypeError, "integer tensor"),
        (lambda x: switch_case(zero(), [(1, lambda: x), (1, lambda: x)]), ValueError, "number 1"),
    ],
)
def test_mistakes_are_named_and_leave_no_block_behind(build, error, message):
    with pytest.raises(error, match=message):
        build(static.data("x", [2]))
    assert static.default_main_program().num_blocks == 1
