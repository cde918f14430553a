"""What a decoding step costs the host, and that a failed one changes no cache."""

from types import SimpleNamespace

import generate_text
import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.gpu import steady
from oarlock.kernels.gpu.binding import KernelBinder
from oarlock.kernels.gpu.cublas import CublasMatmul
from support.emulated_gpu.costs import counting
from support.small_programs import start, whole_state

LAYERS, WIDTH, CAPACITY, WORDS = 3, 8, 16, 11
# Each layer's two matmuls on its cache come between graphs, and so does the one that writes the scores. The
# other two launches write the control block and the table of sizes.
WITH_NEW_SIZES = {"binds": 1, "launches": 2 * LAYERS + 1 + 2, "replays": 2 * LAYERS + 2}
GENERATOR = np.random.default_rng(0)
TABLE = GENERATOR.normal(size=(WORDS, WIDTH)).astype("float32")
WEIGHTS = GENERATOR.normal(size=(LAYERS, 4, WIDTH, WIDTH)).astype("float32") / 2


def decoder(xp, constant, token, remember):
    """The scores of the next word. `remember(layer, row)` gives all the rows that a layer may attend to."""
    x = constant(TABLE)[token]
    for layer, weights in enumerate(WEIGHTS):
        rows = remember(layer, xp.tanh(x @ constant(weights[0])))
        x = x + xp.tanh(x @ rows.T) @ rows
        for each in weights[1:]:
            x = xp.tanh(x @ constant(each))
    return x @ constant(TABLE).T


def expected_scores(steps):
    caches, token, scores = [[] for _ in WEIGHTS], np.array([1]), []

    def remember(layer, row):
        caches[layer].append(row)
        return np.concatenate(caches[layer])

    for _ in range(steps):
        scores.append(decoder(np, np.float64, token, remember))
        token = scores[-1].argmax(1)
    return scores


def state(name, shape, value=0, dtype="float32"):
    return static.create_global_var(shape, value, dtype, persistable=True, name=name)


def by_index(position):
    """The rows that are still empty add nothing, so they need no mask."""

    def remember(layer, row):
        cache = state(f"cache{layer}", [CAPACITY, WIDTH])
        cache[position] = row[0]
        return cache

    return remember


def by_slice(position):
    def remember(layer, row):
        cache = state(f"cache{layer}", [CAPACITY, WIDTH])
        cache[position : position + 1] = row
        return cache[: position + 1]

    return remember


def on_device(executor, array):
    return oarlock.DeviceContextPool.instance().get(executor.place).to_device(array)


def started():
    """On the CPU, where initializers cost no run of the GPU's compilers."""
    start(static.Executor(oarlock.CPUPlace(), mode="reference"))


def costs_of_last_step(step, steps=6):
    """`step(number)` returns the scores, which are read only at the end."""
    scores = [step(number) for number in range(steps - 1)]
    with counting() as counts:
        scores.append(step(steps - 1))
    np.testing.assert_allclose([*map(np.array, scores)], expected_scores(steps), atol=2e-4)
    return counts


def fed_decoder(executor, remembering):
    """A step with a fed position, whose token is fed back on the device."""
    token, position = static.data("token", [1], "int64"), static.data("position", [], "int64")
    scores = decoder(oarlock, oarlock.to_tensor, token, remembering(position))
    fetches, feed = [scores, scores.argmax(1)], {"token": on_device(executor, np.array([1]))}
    started()

    def step(number):
        feed["position"] = np.array(number)
        scores, feed["token"] = executor.run(feed=feed, fetch_list=fetches, return_numpy=False)
        return scores

    return step


def test_a_fed_position_costs_one_replay_and_the_control_block(executor):
    assert costs_of_last_step(fed_decoder(executor, by_index)) == {"replays": 1, "launches": 1}


def test_a_position_and_a_token_that_are_state_cost_one_replay(executor):
    token, position = state("token", [1], 1, "int64"), state("position", [], 0, "int64")
    scores = decoder(oarlock, oarlock.to_tensor, token, by_index(position))
    oarlock.assign(scores.argmax(1), token)
    oarlock.assign(position + 1, position)
    started()
    counts = costs_of_last_step(lambda _: executor.run(fetch_list=[scores], return_numpy=False)[0])
    assert counts == {"replays": 1, "launches": 1}
    plan = str(static.plan(static.default_main_program(), executor.place, [scores]))
    assert "windows written in place" in plan and "to a copy" not in plan


def test_a_loop_over_the_positions_is_one_replay(executor):
    def body(position, token, history, *caches):
        def remember(layer, row):
            caches[layer][position] = row[0]
            return caches[layer]

        scores = decoder(oarlock, oarlock.to_tensor, token, remember)
        history[position] = scores
        return position + 1, scores.argmax(1), history, *caches

    empty = [oarlock.zeros([6, 1, WORDS]), *(oarlock.zeros([CAPACITY, WIDTH]) for _ in WEIGHTS)]
    first = [0, static.data("token", [1], "int64"), *empty]
    history = static.nn.while_loop(lambda position, *_: position < 6, body, first)[2]
    feed = {"token": on_device(executor, np.array([1]))}
    results = [executor.run(feed=feed, fetch_list=[history], return_numpy=False) for _ in range(2)]
    with counting() as counts:
        results.append(executor.run(feed=feed, fetch_list=[history], return_numpy=False))
    assert counts == {"replays": 1, "launches": 1}
    for (each,) in results:
        np.testing.assert_allclose(np.array(each), expected_scores(6), atol=2e-4)


def test_a_cache_that_is_sliced_to_the_position_launches_only_what_depends_on_it(executor):
    step = fed_decoder(executor, by_slice)
    counts = costs_of_last_step(step)
    assert counts == WITH_NEW_SIZES
    for _ in range(10):
        step(6)
    with counting() as counts:
        step(6)
    assert counts == {"replays": 1, "launches": 1}


def test_a_cache_that_is_fed_and_fetched_launches_only_what_depends_on_its_length(executor):
    longer = []

    def remember(layer, row):
        longer.append(oarlock.concat([static.data(f"past{layer}", [None, WIDTH]), row]))
        return longer[-1]

    scores = decoder(oarlock, oarlock.to_tensor, static.data("token", [1], "int64"), remember)
    fetches = [scores, scores.argmax(1), *longer]
    feed = {"token": on_device(executor, np.array([1]))}
    feed |= {f"past{layer}": on_device(executor, np.zeros((0, WIDTH), "float32")) for layer in range(LAYERS)}

    def step(_):
        scores, *following = executor.run(feed=feed, fetch_list=fetches, return_numpy=False)
        feed.update(zip(list(feed), following, strict=True))
        return scores

    counts = costs_of_last_step(step)
    assert counts == WITH_NEW_SIZES


def test_fused_attention_over_a_growing_cache_is_one_replay(executor):
    """Also when a step fails, which leaves the caches as they were."""
    config = SimpleNamespace(
        hidden_size=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        intermediate_size=8,
        num_hidden_layers=2,
        vocab_size=WORDS,
        rms_norm_eps=1e-5,
        rope_theta=1e4,
        stored_as="float32",
    )
    ids, first = static.data("ids", [None], "int64"), static.data("start", [], "int64")
    scores = oarlock.tanh(generate_text.Llama(config, CAPACITY)(ids, first))
    reference, scope = static.Executor(oarlock.CPUPlace(), mode="reference"), static.Scope()
    for each in (scope, None):
        oarlock.seed(0)
        start(reference, scope=each)
    for position in range(8):
        feed = {"ids": on_device(executor, np.array([position])), "start": np.array(position)}
        if position == 5:
            before = whole_state()
            with pytest.raises(IndexError):
                executor.run(feed=feed | {"ids": on_device(executor, np.array([WORDS]))}, fetch_list=[scores])
            np.testing.assert_equal(whole_state(), before)
        with counting() as counts:
            (found,) = executor.run(feed=feed, fetch_list=[scores], return_numpy=False)
        (expected,) = reference.run(feed=feed | {"ids": [position]}, fetch_list=[scores], scope=scope)
        np.testing.assert_allclose(np.array(found), expected, atol=1e-5)
    # The launches write the control block and the table of sizes.
    assert counts == {"binds": 1, "replays": 1, "launches": 2}


@pytest.fixture
def guarded_step(executor):
    """Writes rows of three caches, one of them twice, and reads them. Then it looks up an index."""
    position, index = static.data("position", [], "int64"), static.data("index", [1], "int64")
    caches = [state(f"cache{number}", [CAPACITY, WIDTH], number) for number in range(3)]
    for cache in [*caches, caches[0]]:
        cache[position] = cache[position] + cache.sum(0) + 1
    picked = oarlock.gather(caches[0] @ caches[1].T @ caches[2], index)
    started()

    def step(position, index):
        feed = {"position": np.array(position), "index": np.array([index])}
        return executor.run(feed=feed, fetch_list=[picked], return_numpy=False)[0]

    return step


def test_a_failed_step_and_those_queued_behind_it_change_no_cache(guarded_step):
    before = whole_state()
    # The first run launches kernel by kernel, the second captures, and the third replays.
    for position, index in [(0, CAPACITY), (1, CAPACITY), (2, CAPACITY), (CAPACITY, 0)]:
        guarded_step(position, index)
        last = guarded_step(3, 0)
        with pytest.raises(IndexError, match=f"index {CAPACITY} "):
            np.array(last)
        np.testing.assert_equal(whole_state(), before)
        guarded_step(1, 0)
        after = whole_state()
        assert not np.array_equal(after["cache1"], before["cache1"])
        before = after


def test_a_launch_that_raises_after_a_write_changes_no_cache(guarded_step, monkeypatch):
    def fail(*_):
        raise RuntimeError("the library has failed")

    before = whole_state()
    monkeypatch.setattr(CublasMatmul, "launch", fail)
    with pytest.raises(RuntimeError, match="the library has failed"):
        guarded_step(2, 0)
    np.testing.assert_equal(whole_state(), before)


def test_one_launch_undoes_the_windows_of_all_layers(executor, monkeypatch):
    bindings, bind = [], KernelBinder.bind
    monkeypatch.setattr(KernelBinder, "bind", lambda *given: bindings.append(bind(*given)) or bindings[-1])
    fed_decoder(executor, by_index)(0)
    undos = [each.kernel for each in bindings[-1].launches if each.kernel.undoes]
    assert [len(each.writes) for each in undos] == [LAYERS]


def test_a_part_that_grows_inside_a_steady_buffer_waits_for_all_of_its_memory(executor, monkeypatch):
    """The first part is computed where the joined rows will lie, which is where two dead buffers were."""
    monkeypatch.setattr(steady, "_LEAST_STEADY_KERNELS", 1)
    monkeypatch.setattr(steady, "_LEAST_STEADY_SHARE", 0)
    # The emulated graph runs this last of all that it may, and so also the second dead buffer's kernels.
    late = static.data("large", [448]).cumsum(0)
    dead = [static.data("small", [64]).cumsum(0), late.cumsum(0)]
    fetches = [late, *(each.max() for each in dead)]
    joined = oarlock.concat([static.data("first", [None]).cumsum(0), static.data("second", [None])])
    fetches.append(joined.cumsum(0))
    for length in (2, 3, 4, 5, 300):
        sizes = {"small": 64, "large": 448, "first": length, "second": 512 - length}
        feed = {name: np.ones(size, "float32") for name, size in sizes.items()}
        expected = np.r_[1 : length + 1, feed["second"]].cumsum()
        found = executor.run(feed=feed, fetch_list=fetches)
        np.testing.assert_equal(found[1:], [64, sum(range(449)), expected])
