"""Indexing, scattering, sorting and scans: unknown sizes, errors, and what Paddle cannot do."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.indexing import setitem
from oarlock.tensor.arranging import pad_axes
from oarlock.tensor.indexing import combine_nd

CUBE = np.arange(24, dtype="float32").reshape(2, 3, 4)
MATRIX = CUBE[0]


def run(executor, function, *arrays):
    """The results of `function` on inputs whose sizes are all unknown."""
    feed = {f"input{number}": np.asarray(array) for number, array in enumerate(arrays)}
    with static.program_guard(static.Program(), static.Program()):
        inputs = [static.data(name, [None] * array.ndim, array.dtype) for name, array in feed.items()]
        for each in inputs:
            each.stop_gradient = False
        return executor.run(feed=feed, fetch_list=function(*inputs))


def assert_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == np.shape(wanted)
        np.testing.assert_array_equal(result, wanted)


INDEXES = {
    "arrays_apart": lambda rows, mask, step: (rows[:, None], slice(None), rows),
    "mask_and_step": lambda rows, mask, step: (slice(None, None, step), mask),
    "constant_mask": lambda rows, mask, step: (..., [True, False, True], None, rows),
}


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_reads_and_writes_as_in_numpy(executor, name):
    parts = np.array([1, -2]), MATRIX % 5 == 0, np.array(-1)

    def read_and_write(x, *parts):
        index = INDEXES[name](*parts)
        return [x[index], setitem(x, index, -x[index]), setitem(x, index, 0.5)]

    index, negated, filled = INDEXES[name](*parts), CUBE.copy(), CUBE.copy()
    negated[index], filled[index] = -CUBE[index], 0.5
    assert_equal(run(executor, read_and_write, CUBE, *parts), [CUBE[index], negated, filled])


def test_assignment_leaves_earlier_readers_alone_and_passes_gradients(executor):
    x, value = static.data("x", [3]), static.data("value", [])
    value.stop_gradient = False
    before = x * 2
    x[1:] = value
    x[-1] = x[-1] * x[0]
    (gradient,) = static.gradients(x.sum(), value)
    feed = {"x": np.array([3, 4, 5], "float32"), "value": np.float32(7)}
    assert_equal(executor.run(feed=feed, fetch_list=[before, x, gradient]), [[6, 8, 10], [3, 7, 21], 4])
    assert_equal([feed["x"]], [[3, 4, 5]])


@pytest.mark.parametrize("in_branch", [False, True])
def test_assignment_to_a_stopped_variable_passes_only_the_values_gradient(executor, in_branch):
    x, value = static.data("x", [3]), static.data("value", [])
    x.stop_gradient = value.stop_gradient = False
    stopped = (x * 2).detach()
    before = stopped * x

    def write():
        stopped[1] = value

    static.nn.cond(value > 0, write) if in_branch else write()
    gradients = static.gradients(before + stopped * stopped, [x, value])
    assert_equal(executor.run(feed={"x": [1, 2, 3], "value": 5}, fetch_list=gradients), [[2, 4, 6], 10])


def test_assign_to_a_stopped_variable_passes_the_gradient(executor):
    x = static.data("x", [3])
    x.stop_gradient = False
    stopped = (x * 2).detach()
    before = stopped * 10
    oarlock.assign(x * 3, stopped)
    gradients = static.gradients(before + stopped, x)
    assert_equal(executor.run(feed={"x": [1, 2, 3]}, fetch_list=gradients), [[3, 3, 3]])


def test_a_bad_index_leaves_assigned_state_as_it_was(executor):
    table, rows = (
        static.create_global_var([3], 0.0, "float32", persistable=True),
        static.data("rows", [2], "int64"),
    )
    table[rows] = np.array([1, 2], "float32")
    executor.run(static.default_startup_program())
    executor.run(feed={"rows": np.array([2, 2])})
    with pytest.raises(IndexError, match="index 3 is out of range for an axis of size 3"):
        executor.run(feed={"rows": np.array([0, 3])}, fetch_list=[table])
    assert_equal([np.array(static.global_scope().find_var(table.name).get_tensor())], [[0, 0, 2]])


def test_a_loop_counter_indexes_as_data(executor):
    def reverse(x):
        def body(step, result):
            result = setitem(result, 2 - step, x[step])
            used.update(op.type for op in result.block.ops)
            return step + 1, result

        start = [oarlock.zeros([], "int64"), oarlock.zeros_like(x)]
        return static.nn.while_loop(lambda step, _: step < 3, body, start)[1:]

    used = set()
    assert_equal(run(executor, reverse, MATRIX), [MATRIX[::-1]])
    assert {"gather", "put_along_axis"} <= used and "put_select" not in used


def test_the_last_of_many_writes_to_one_row_stays(executor):
    rows = np.random.default_rng(0).integers(0, 3, 3000)
    updates = np.arange(3000 * 37, dtype="float32").reshape(3000, 37)
    expected = np.zeros((4, 37), "float32")
    for row, update in zip(rows, updates, strict=True):
        expected[row] = update
    assert_equal(
        run(executor, lambda *given: [oarlock.scatter(*given)], expected * 0, rows, updates), [expected]
    )


def test_coordinates_combine_by_any_reduction(executor):
    index, updates = np.array([[0, 1], [0, 1], [1, -1]]), np.array([3, -2, 100], "int8")
    x = np.array([[1, 2], [3, 4]], "int8")
    results = run(
        executor,
        lambda x, updates: [combine_nd(x, index, updates, kind) for kind in ("prod", "min")],
        x,
        updates,
    )
    assert_equal(results, [[[1, -12], [3, -112]], [[1, -2], [3, 4]]])


@pytest.mark.parametrize(
    "function", [lambda x: x.prod(1), lambda x: x.cumprod(1)[:, -1]], ids=["prod", "cumprod"]
)
def test_products_have_the_right_gradients_at_zeros(executor, function):
    def derivatives(x):
        (first,) = static.gradients(function(x), x)
        return [first, *static.gradients(first[:, 0], x)]

    x = np.array([[2, 0, 3], [0, 0, 3], [2, 0, 0]], "float64")
    expected = [[0, 6, 0], [0, 0, 0], [0, 0, 0]], [[0, 3, 0], [0, 3, 0], [0, 0, 0]]
    assert_equal(run(executor, derivatives, x), expected)


def test_logcumsumexp_neither_overflows_nor_minds_minus_infinity(executor):
    def with_gradient(x):
        return [(result := x.logcumsumexp(0)), *static.gradients(result[1:], x)]

    result, gradient = run(executor, with_gradient, [-np.inf, 1000, 1000, -np.inf])
    np.testing.assert_allclose(result, [-np.inf, 1000, 1000 + np.log(2), 1000 + np.log(2)])
    np.testing.assert_allclose(gradient, [0, 2, 1, 0])


def test_nan_is_the_largest_value_and_equals_nothing(executor):
    def extremes(x):
        return [*x.topk(2), *x.topk(1), *x.cummin(0), x.median(), x.unique()]

    nan = np.nan
    expected = [nan, nan], [1, 3], [nan], [1], [2, nan, nan, nan, nan], [0, 1, 1, 3, 3], nan, [1, 2, nan, nan]
    assert_equal(run(executor, extremes, [2, nan, 1, nan, 2]), expected)


def test_pads_go_on_reflecting_and_wrapping(executor):
    modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    results = run(executor, lambda x: [pad_axes(x, [(0, 0), (9, 2)], mode) for mode in modes], MATRIX)
    assert_equal(results, [np.pad(MATRIX, [(0, 0), (9, 2)], mode) for mode in modes.values()])


def test_arranging_with_unknown_sizes(executor):
    def arranged(x):
        return [
            x.roll(-5, 1),
            x.diagonal(1),
            x.repeat_interleave(np.array([2, 0, 1]), 0),
            *x.tensor_split(3, 1),
        ]

    expected = np.roll(MATRIX, -5, 1), MATRIX.diagonal(1), MATRIX.repeat([2, 0, 1], 0)
    assert_equal(run(executor, arranged, MATRIX), [*expected, *np.array_split(MATRIX, 3, 1)])


def test_a_mask_ends_a_segment_only_where_it_decides_a_size():
    program, x = static.default_main_program(), static.data("x", [None])
    filled = setitem(x, x < 0, 0).scatter(np.array([0]), x)
    plans = [str(static.plan(program, "gpu:0", [each])) for each in (x[x > 0], filled)]
    assert [each.count("segment on gpu:0") for each in plans] == [2, 1]
    assert all("not compiled: none" in each for each in plans)


def test_a_mask_is_counted_in_one_segment_and_applied_in_the_next():
    x = static.data("x", [None])
    planned = static.plan(static.default_main_program(), "cpu", [x[x > 0] * 2])
    assert (len(planned.segments), planned.uncompiled) == (2, [])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[[0], [4]], IndexError, "index 4 is out of range for an axis of size 4"),
        (lambda x: x.gather_nd(np.array([[-4, 0]])), IndexError, "index -4 .* size 3"),
        (lambda x: x.take(np.array([12])), IndexError, "index 12 .* size 12"),
        (lambda x: setitem(x, 3, 0), IndexError, "index 3 is out of range for axis 0, which has size 3"),
        (lambda x: x[[True, False]], ValueError, "a mask must have the shape"),
        (lambda x: x[x.T > 0], ValueError, "a mask must have the shape"),
        (lambda x: setitem(x, 0, x[:, 0]), ValueError, r"cannot broadcast \[3\] to \[4\]"),
        (lambda x: x[::0], ValueError, "step must not be 0"),
        (lambda x: x[1.5], TypeError, "an index must be"),
        (lambda x: x.scatter(np.array([0, 1]), x[:1]), ValueError, "one update for each index"),
        (lambda x: x.masked_scatter(x > 0, x[0]), ValueError, "a value for each true element"),
        (lambda x: x.crop([2, 2], [2, 0]), ValueError, "a crop must lie inside"),
        (lambda x: x.kthvalue(0)[0], ValueError, "k must be from 1"),
        (lambda x: x[:0].median(), ValueError, "of nothing"),
        (lambda x: x.repeat_interleave(np.array([1, -1, 1]), 0), IndexError, "repeats cannot be negative"),
        (lambda x: x.repeat_interleave(np.array([1, 1]), 0), ValueError, "one for each element"),
        (lambda x: oarlock.shard_index(np.array([[9]]), 9, 2, 0), IndexError, "below 9, but one is 9"),
        (lambda x: x.unbind(), ValueError, "give it as unstack's num"),
        (lambda x: x.view("int32"), NotImplementedError, "use astype"),
    ],
)
def test_mistakes(executor, function, error, message):
    with pytest.raises(error, match=message):
        run(executor, lambda x: [function(x)], MATRIX)
