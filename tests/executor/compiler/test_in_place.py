"""Window writes cost their windows, and a step that fails after one still changes nothing."""

import math

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.profiler.events import Recording
from oarlock.graph.sizes import product
from oarlock.kernels.arena import bytes_of, lay_out
from oarlock.kernels.backend import backend_of

BATCH, HEADS, LENGTH, SIZE = CACHE = (2, 3, 256, 16)
ROW_BYTES = BATCH * HEADS * SIZE * 4


def cost(fetches, place="cpu", unknowns=()):
    """The bytes that the kernels of a plan of one segment write, and the bytes of its arena."""
    (segment,) = static.plan(static.default_main_program(), place, list(fetches)).segments
    specialization, size = segment.specialize(list(unknowns))
    written = 0
    for kernel in specialization.main.kernels:
        if kernel.undoes:
            continue
        if kernel.call:
            written += math.prod(size.of(kernel.call.result.shape)) * kernel.call.result.dtype.itemsize
        for store in kernel.nest.stores if kernel.nest else ():
            count = product(kernel.nest.shape) if store.per_element else kernel.nest.extent(reduced=False)
            written += size(count) * kernel.nest.accesses[store.access].buffer.dtype.itemsize
    return written, lay_out(specialization.main.memory.lifetimes, lambda buffer: size(bytes_of(buffer)))[1]


def state(name, shape, dtype="float32"):
    return static.create_global_var(list(shape), 0, dtype, persistable=True, name=name)


def started(place):
    executor = static.Executor(place)
    executor.run(static.default_startup_program())
    return executor


def held(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


def by_index(cache, position, row):
    cache[:, :, position] = row


def by_slice(cache, position, row):
    cache[:, :, position : position + 1] = row.unsqueeze(2)


def by_scatter(cache, position, row):
    cache[:, :, position.reshape([1]) * 1] = row.unsqueeze(2)


def by_put_along_axis(cache, position, row):
    index = position.reshape([1, 1, 1, 1]).expand([BATCH, HEADS, 1, SIZE])
    oarlock.assign(oarlock.put_along_axis(cache, index, row.unsqueeze(2), 2, broadcast=False), output=cache)


def head_by_head(cache, position, row):
    for head in range(HEADS):
        cache[:, head, position] = row[:, head]


def by_sequence(cache, position, row):
    """As if each sequence of the batch had a position of its own."""
    cache[oarlock.arange(BATCH), :, position.expand([BATCH])] = row


WRITERS = [by_index, by_slice, by_scatter, by_put_along_axis, head_by_head, by_sequence]


def decoder_step(write):
    """Writes a row of the cache, and then reads all of the cache."""
    cache, row = state("cache", CACHE), static.data("row", [BATCH, HEADS, SIZE])
    write(cache, static.data("position", [], "int64"), row)
    return cache.sum(axis=2)


@pytest.mark.parametrize("write", WRITERS)
def test_a_cache_that_is_read_after_the_write_costs_one_row(write):
    total = decoder_step(write)[static.data("pick", [1], "int64")]
    (segment,) = static.plan(static.default_main_program(), "cpu", [total]).segments
    written, arena = cost([total], unknowns=[5] * len(segment.read_as_sizes))
    # A scatter also has a table with a word for each row, of which it touches only the entries that it uses.
    assert written <= 8 * ROW_BYTES and arena <= LENGTH * ROW_BYTES / 5


@pytest.mark.parametrize("write", WRITERS)
def test_a_cache_holds_every_row(place, write):
    total, executor, expected = decoder_step(write), started(place), np.zeros(CACHE, "float32")
    for position in (0, 7, 7, 7, 7, 7, LENGTH - 1):
        expected[:, :, position] = row = np.random.randint(0, 9, (BATCH, HEADS, SIZE)).astype("float32")
        (result,) = executor.run(feed={"row": row, "position": np.array(position)}, fetch_list=[total])
        np.testing.assert_array_equal(result, expected.sum(axis=2))
    np.testing.assert_array_equal(held("cache"), expected)


@pytest.mark.parametrize("is_profiled", [False, True])
@pytest.mark.parametrize("write", WRITERS)
def test_a_bad_index_after_the_write_leaves_the_cache_as_it_was(place, write, is_profiled, request):
    if is_profiled:
        (recording := Recording(False)).start()
        request.addfinalizer(recording.stop)
    picked = oarlock.gather(decoder_step(write), static.data("pick", [1], "int64"))
    executor = started(place)

    def step(value, pick):
        row = np.full((BATCH, HEADS, SIZE), value, "float32")
        executor.run(
            feed={"row": row, "position": np.array(3), "pick": np.array([pick])}, fetch_list=[picked]
        )

    for value in range(1, 7):  # The later steps take the fast path, where there is one.
        step(value, 0)
        before = held("cache")
        assert before[0, 0, 3, 0] == value
        if value in (1, 6):
            with pytest.raises(IndexError, match="index 9"):
                step(-1, 9)
            np.testing.assert_array_equal(held("cache"), before)


def test_a_loop_that_fails_after_the_write_leaves_the_cache_as_it_was(place):
    total, count = decoder_step(by_index), static.data("count", [], "int64")
    _, picked = static.nn.while_loop(
        lambda number, _: number < count,
        lambda number, so_far: [number + 1, so_far + total[number].sum()],
        [oarlock.zeros([], "int64"), oarlock.zeros([])],
    )
    executor = started(place)
    feed = {"row": np.ones((BATCH, HEADS, SIZE), "float32"), "position": np.array(3)}
    with pytest.raises(IndexError):
        executor.run(feed=feed | {"count": np.array(BATCH + 1)}, fetch_list=[picked])
    assert not held("cache").any()
    assert (
        executor.run(feed=feed | {"count": np.array(BATCH)}, fetch_list=[picked])[0]
        == held("cache").sum()
        > 0
    )


def test_a_py_func_sees_the_cache_of_the_last_whole_step(place):
    seen = []
    static.py_func(
        lambda total: seen.append((total.max(), held("cache").max())), decoder_step(by_index), None
    )
    executor = started(place)
    for value in (1, 2):
        executor.run(feed={"row": np.full((BATCH, HEADS, SIZE), value, "float32"), "position": np.array(3)})
    assert seen == [(1, 0), (2, 1)]


def test_a_scatter_with_one_bad_index_writes_nothing(place):
    vector = state("vector", [8])
    oarlock.assign(
        oarlock.index_add(vector, static.data("index", [3], "int64"), 0, oarlock.ones([3])), output=vector
    )
    total, executor = vector.sum(), started(place)
    with pytest.raises(IndexError, match="index 8"):
        executor.run(feed={"index": np.array([1, 8, 2])}, fetch_list=[total])
    assert not held("vector").any()


def test_a_chain_of_writes_to_a_feed_copies_it_once(place):
    x = static.data("x", [64, 100])
    y = oarlock.assign(x)
    for row in range(1, 40):
        y[row] = y[row - 1] + y[row]
    assert cost([y])[0] <= 2.5 * 64 * 100 * 4
    fed = np.ones((64, 100), "float32")
    (result,) = static.Executor(place).run(feed={"x": fed}, fetch_list=[y])
    np.testing.assert_array_equal(result[:, 0], [*range(1, 41), *[1] * 24])
    assert (fed == 1).all()


def test_a_chain_of_appends_writes_each_row_once(place):
    rows = static.data("rows", [40, 100])
    joined = rows[:1] * 2
    for row in range(1, 40):
        joined = oarlock.concat([joined, joined[-1:] + rows[row]])
    assert cost([joined])[0] <= 2 * 40 * 100 * 4
    (result,) = static.Executor(place).run(feed={"rows": np.ones((40, 100), "float32")}, fetch_list=[joined])
    np.testing.assert_array_equal(result[:, 0], range(2, 42))


def test_rows_are_swapped_without_a_copy(place):
    table = state("table", [50, 100])
    first, second = table[0], table[1]
    table[0] = second + 1
    table[1] = first + 2
    assert cost([])[0] <= 4 * 100 * 4
    executor = started(place)
    for _ in range(2):
        executor.run()
    np.testing.assert_array_equal(held("table")[:3, 0], [3, 3, 0])


READS = {
    "index": lambda x, i: x[i],
    "slice": lambda x, i: x[i : i + 1],
    "two indices": lambda x, i: x[i, 1:],
    "gather": lambda x, i: x[static.data(f"index_{i}", [2], "int64")],
}


def differentiable(shape):
    x = static.data("x", shape)
    x.stop_gradient = False
    return x


@pytest.mark.parametrize("read", READS)
def test_the_gradients_of_many_reads_cost_their_windows(read):
    x = differentiable([400, 100])
    (gradient,) = static.gradients([sum((READS[read](x, i) ** 2).sum() for i in range(30))], [x])
    assert max(cost([gradient])) <= 2 * 400 * 100 * 4
    feed = {"x": np.ones((400, 100), "float32")}
    feed |= {f"index_{i}": np.array([i, i]) for i in range(30) if read == "gather"}
    expected = np.zeros((400, 100))
    expected[:30, int(read == "two indices") :] = 4 if read == "gather" else 2
    np.testing.assert_array_equal(static.Executor("cpu").run(feed=feed, fetch_list=[gradient])[0], expected)


@pytest.mark.parametrize("by_array", [False, True])
def test_the_gradient_of_a_chain_of_writes_costs_its_windows(by_array):
    x = differentiable([1000, 100])
    y = x * 2
    for row in range(1, 20):
        here = static.data(f"index_{row}", [2], "int64") if by_array else row
        y = static.setitem(y, here, oarlock.tanh(y[here - 1]) * y[here])
    (gradient,) = static.gradients([y.sum()], [x])
    assert cost([gradient])[0] <= 5 * 1000 * 100 * 4


def test_a_few_elements_are_put_without_a_pass_over_the_tensor():
    table = state("table", [100, 1000])
    index, values = static.data("index", [100, 2], "int64"), static.data("values", [100, 2])
    oarlock.assign(oarlock.put_along_axis(table, index, values, 1, broadcast=False), output=table)
    assert cost([])[0] <= 100 * 2 * 64


def printed(*fetches, place="cpu"):
    return str(static.plan(static.default_main_program(), place, list(fetches)))


def test_the_plan_says_that_a_cache_is_written_in_place():
    text = printed(decoder_step(by_index))
    assert "windows written in place: put_select test_in_place.py" in text
    assert "updated in place: cache" in text and "copy" not in text


def test_the_plan_says_that_a_device_which_cannot_undo_copies_a_cache_that_it_reads(monkeypatch):
    monkeypatch.setattr(backend_of(oarlock.SimulatedPlace(0)), "can_undo", False)
    text = printed(decoder_step(by_index), place=oarlock.SimulatedPlace(0))
    assert "windows written to a copy (96.0 KiB), since the step reads the new state" in text
    assert "updated by a copy from the arena" in text and "in place" not in text


def test_the_plan_says_why_a_write_copies():
    x = static.data("x", [8, 4])
    doubled = x * 2
    changed = static.setitem(doubled, 0, 1.0)
    assert "since the old value is an input that" in printed(static.setitem(x, 0, 1.0))
    assert "since the old value is needed after the segment" in printed(changed, doubled)
    assert "since the old value is read afterwards" in printed(changed * doubled)
    assert "since the old value is a slice or a transpose" in printed(static.setitem(doubled.T, 0, 1.0))
    assert "copy" not in printed(changed)


def test_the_plan_says_why_state_is_not_updated_in_place():
    square = state("square", [4, 4])
    oarlock.assign(square.T, output=square)
    assert "from the arena, since it is computed from other elements of the old value: square" in printed()
    static.py_func(lambda _: None, square, None)
    assert (
        "given a new array, since the last step is not a segment on cpu that computes it: square" in printed()
    )


def test_an_elementwise_kernel_writes_over_a_dead_operand():
    x = static.data("x", [64, 64])
    product = x @ x
    centred = product - product.max()
    result, given = centred @ x, np.random.default_rng(0).integers(-3, 4, (64, 64)).astype("float32")
    assert cost([result])[1] < 2 * given.nbytes
    (value,) = static.Executor("cpu").run(feed={"x": given}, fetch_list=[result])
    np.testing.assert_array_equal(value, (given @ given - (given @ given).max()) @ given)


@pytest.mark.parametrize("use", ["transposed", "row", "later"])
def test_an_operand_that_is_read_elsewhere_is_not_overwritten(use):
    def build(x):
        product = x @ x
        centred = product - product.max()
        if use == "later":
            return centred @ product
        return (centred + (product.T if use == "transposed" else product[0])) @ x

    given = np.random.default_rng(0).integers(-3, 4, (200, 200)).astype("float32")
    (value,) = static.Executor("cpu").run(feed={"x": given}, fetch_list=[build(static.data("x", [200, 200]))])
    np.testing.assert_array_equal(value, build(given.astype("float64")))
