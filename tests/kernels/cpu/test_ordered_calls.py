"""The built-in kernels for sorts, scans and searches, at the sizes where they change their method."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.builder import apply
from oarlock.kernels.cpu.runtime import tasks
from support.ordered_checks import assert_all_equal, awkward, compiled, last_extremes, stable_order

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorts_are_stable(place, dtype):
    run = compiled(place, lambda x: [x.argsort(), x.argsort(-1, True), x.argsort(0)], awkward(dtype, 1, 1))
    for shape in [(0, 3), (3, 0), *((5, n) for n in (1, 2, 15, 16, 17, 32, 33, 128, 129, 1000)), (3, 20_011)]:
        x = awkward(dtype, *shape)
        assert_all_equal(run(x), [stable_order(x, False), stable_order(x, True), stable_order(x, False, 0)])


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float32", "float64"])
def test_a_selection_is_that_part_of_the_sort(place, dtype):
    def windows(x, bounds):
        window = {"start": bounds[0], "length": bounds[1], "rule": ""}
        return [apply("partial_argsort", x, axis=1, descending=each, **window) for each in (False, True)]

    run = compiled(place, windows, awkward(dtype, 1, 1), np.zeros(2, np.int64))
    for length in (9, 51, 52, 53, 70, 500, 5003):
        x = awkward(dtype, 4, length)
        x[1], x[2], x[3] = np.sort(x[1]), np.sort(x[2])[::-1], x[3, 0]
        orders = [stable_order(x, each) for each in (False, True)]
        for start, count in [
            (0, 0),
            (0, 1),
            (0, 2),
            (3, 5),
            (0, length // 5),
            (length // 3, 2),
            (length - 1, 1),
        ]:
            assert_all_equal(
                run(x, np.array([start, count])), [each[:, start : start + count] for each in orders]
            )


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_equal_keys_keep_their_order_at_every_length(place, dtype):
    run = compiled(place, lambda x: [x.argsort()], np.ones(1, dtype))
    for length in range(300):
        assert_all_equal(run(np.ones(length, dtype)), [np.arange(length)])


def test_keys_of_every_magnitude_are_sorted(place):
    """Each level of the radix sort splits off only a few of these."""
    x = np.random.default_rng(0).permutation(np.repeat(2 ** np.arange(63), 17))
    assert_all_equal(compiled(place, lambda x: [x.argsort()], x)(x), [stable_order(x, False)])


@pytest.mark.parametrize("threads", [1, 3])
def test_long_tasks_run_in_pieces_on_any_number_of_threads(thread_setting, monkeypatch, threads):
    def results(x):
        return [x.argsort(), x.topk(2)[1], x.cummax(1)[1], x.cummax(0)[1], x.nonzero()]

    monkeypatch.setattr(tasks, "MOST_CYCLES_FOR_A_CALL", 5000)
    oarlock.set_num_threads(threads)
    x = awkward("float32", 11, 3000)
    extremes = [last_extremes(x, axis, np.maximum) for axis in (1, 0)]
    expected = [stable_order(x, False), stable_order(x, True)[:, :2], *extremes, np.argwhere(x)]
    assert_all_equal(compiled(oarlock.CPUPlace(), results, x)(x), expected)


@pytest.mark.arm
def test_every_target_gives_the_same(cpu_target):
    def results(x):
        ordered = x.sort()
        return [x.argsort(), x.topk(3)[1], x.cummax(0)[1], oarlock.searchsorted(ordered, x), x.nonzero()]

    for dtype in ("float32", "int64"):
        x = awkward(dtype, 3, 301)
        expected = [
            stable_order(x, False),
            stable_order(x, True)[:, :3],
            last_extremes(x, 0, np.maximum),
            np.array([np.sort(row).searchsorted(row) for row in x]),
            np.argwhere(x),
        ]
        assert_all_equal(compiled(oarlock.CPUPlace(), results, x)(x), expected)


SCANNED_SHAPES = [(0, 2, 2), (2, 0, 2), (2, 2, 0), (1, 1, 1), (3, 9, 1), (2, 5, 7), (3, 4, 1030)]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float32", "float64"])
def test_running_extremes_are_the_last_of_equals(place, dtype):
    run = compiled(place, lambda x: [x.cummax(1)[1], x.cummin(2)[1]], awkward(dtype, 1, 1, 1))
    for shape in SCANNED_SHAPES:
        x = awkward(dtype, *shape)
        assert_all_equal(run(x), [last_extremes(x, 1, np.maximum), last_extremes(x, 2, np.minimum)])


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32", "float64"])
@pytest.mark.parametrize("axis", [1, 2])
def test_running_sums_are_wide_and_in_order(place, dtype, axis):
    def sums(x):
        return [apply("cumsum", x, axis=axis, exclusive=each, reverse=each) for each in (False, True)]

    run, wide = compiled(place, sums, awkward(dtype, 1, 1, 1)), "float64" if "float" in dtype else "int64"
    for shape in [*SCANNED_SHAPES, (1, 1, 100_000)]:
        x = (np.random.default_rng(0).integers(0, 2**20, shape) / 64).astype(wide).astype(dtype)
        inclusive, total = x.cumsum(axis, wide), x.sum(axis, wide, keepdims=True)
        assert_all_equal(run(x), [inclusive.astype(dtype), (total - inclusive).astype(dtype)])


def test_scans_of_special_values(place):
    x = np.array(
        [[-0.0, -0.0, 1], [-np.inf, -np.inf, 2], [np.inf, np.inf, 0], [1, np.nan, 3], [np.nan, 1, 0]]
    )
    sums, logs = compiled(place, lambda x: [x.cumsum(1), x.logcumsumexp(1)], x)(x)
    assert np.signbit(sums[0]).tolist() == [True, True, False]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(logs, np.logaddexp.accumulate(x, 1), 1e-15)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32", "float64"])
def test_binary_search(place, dtype):
    def searches(sequences, values):
        return [
            oarlock.searchsorted(sequences, values),
            oarlock.searchsorted(sequences[0], values, right=True),
        ]

    run = compiled(place, searches, *[awkward(dtype, 1, 1)] * 2)
    for length, count in [(0, 3), (3, 0), (1, 1), (2, 7), (7, 8), (8, 9), (1001, 300)]:
        sequences, values = np.sort(awkward(dtype, 3, length)), awkward(dtype, 3, count)
        left = np.array([*map(np.searchsorted, sequences, values)])
        assert_all_equal(run(sequences, values), [left, sequences[0].searchsorted(values, "right")])


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "float32"])
def test_nonzero(place, dtype):
    run = compiled(
        place, lambda x: [x.nonzero(), x.T.nonzero(), x.flatten().nonzero()], awkward(dtype, 1, 1, 1)
    )
    for shape in [(2, 0, 3), (1, 1, 1), (2, 4, 4), (3, 1, 11), (5, 7, 29)]:
        for share in (0, 0.01, 0.5, 1):
            x = awkward(dtype, *shape)
            x[np.random.default_rng(0).random(shape) >= share] = 0
            assert_all_equal(run(x), map(np.argwhere, [x, x.T, x.ravel()]))


@pytest.mark.parametrize("count", [3, 40, 120])
def test_a_wrong_count_stays_in_bounds(place, count):
    """Another thread may write to a fed mask between the count and the search."""
    mask = np.ones(100, bool)
    (found,) = compiled(place, lambda x: [apply("nonzero", x, count=count)], mask)(mask)
    assert found[:, 0].tolist() == [*range(100), *[0] * 20][:count]


@pytest.mark.parametrize("planned_for", ["cpu", "gpu:0"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sampling_a_token_is_one_segment(planned_for, dtype):
    logits = static.data("logits", [None, None], dtype)
    fetches = [logits.argmax(-1)]
    for best, tokens in (logits.topk(50), (logits.sort(-1, True), logits.argsort(-1, True))):
        chances = oarlock.nn.functional.softmax(best)
        kept = oarlock.where(chances.cumsum(-1) - chances < 0.9, chances, 0)
        draws = [oarlock.multinomial(kept, *each) for each in ((1,), (4, False), (4, True))]
        fetches += [oarlock.take_along_axis(tokens, each, 1) for each in draws]
    steps = static.plan(logits.block.program, planned_for, fetches).steps
    # All the others are copies of the feed and of the results.
    assert len(steps) == 1 + (planned_for != "cpu") * (1 + len(fetches))


def test_draws_with_replacement_do_not_cost_samples_times_classes(place):
    weights = np.zeros(1_000_000, np.float32)
    weights[[5, 999_998]] = 1, 3
    (drawn,) = compiled(place, lambda x: [oarlock.multinomial(x, 1_000_000, True)], weights)(weights)
    assert set(drawn.tolist()) == {5, 999_998}
    assert (drawn == 5).mean() == pytest.approx(0.25, abs=0.003)
