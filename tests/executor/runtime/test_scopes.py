"""Scopes, the state in them, and the random numbers that count on from it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import oarlock
from oarlock import static
from support.small_programs import X, classifier, counter, doubled, start, tensor, whole_state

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


@pytest.mark.soak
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


@pytest.mark.cuda_offline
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


def test_a_feed_that_shares_memory_with_state_does_not_see_the_step_write_it():
    cache, x = static.create_global_var([4, 4], 1, "float32", persistable=True), static.data("x", [4, 4])
    cache[0] += 4
    result, executor = cache.sum() + x, static.Executor("cpu")
    executor.run(static.default_startup_program())
    view = np.from_dlpack(cache.get_value())
    for _ in range(5):
        expected = view.sum() + 16 + view
        np.testing.assert_array_equal(executor.run(feed={"x": view}, fetch_list=[result])[0], expected)
