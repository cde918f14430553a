"""LoD tensors: making, feeding and fetching them, which ops keep a LoD, concat and sequence_pool."""

import itertools
import tracemalloc

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.executor.compiler.segment import Segment
from oarlock.executor.runtime import executor as executor_module
from oarlock.graph.builder import apply

POOLS = {
    "sum": lambda rows: rows.sum(0),
    "average": lambda rows: rows.mean(0),
    "sqrt": lambda rows: rows.sum(0) / np.sqrt(len(rows)),
    "max": lambda rows: rows.max(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}
LENGTHS = [[2, 0, 3, 1, 0], [1], [4], [1, 1], [0, 0], [], [19, 2]]


def random_rows(count, *shape, dtype="float64"):
    return np.random.default_rng(count).normal(size=(count, *shape)).astype(dtype)


def sequences(*lengths, shape=(3,), dtype="float64"):
    return oarlock.create_lod_tensor(random_rows(sum(lengths[-1]), *shape, dtype=dtype), lengths)


def declare(name="x", lod_level=1, shape=(3,), dtype="float64"):
    variable = static.data(name, [None, *shape], dtype, lod_level)
    variable.stop_gradient = False
    return variable


def pooled(rows, lengths, pool_type, pad_value=0.0):
    rows = np.array(rows, np.float64)
    result = np.full((len(lengths), *rows.shape[1:]), pad_value, np.float64)
    for index, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(lengths, initial=0))):
        if end > start:
            result[index] = POOLS[pool_type](rows[start:end])
    return result


def slopes(function, point, step=1e-6):
    result = np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        nudge = np.zeros(point.shape)
        nudge[index] = step
        result[index] = (function(point + nudge) - function(point - nudge)) / (2 * step)
    return result


def test_a_tensor_reports_its_lod_as_offsets_and_as_lengths():
    rows = random_rows(7, 2)
    tensor = oarlock.create_lod_tensor(rows, [[2, 0, 3], [1, 2, 1, 0, 3]], oarlock.CPUPlace())
    assert tensor.lod() == [[0, 2, 2, 5], [0, 1, 3, 4, 4, 7]]
    assert tensor.recursive_sequence_lengths() == [[2, 0, 3], [1, 2, 1, 0, 3]]
    assert repr(tensor) == f"Tensor(float64[7, 2] LoD 2 on {oarlock.CPUPlace()})"
    rows[:] = 0
    np.testing.assert_array_equal(np.array(tensor), random_rows(7, 2))

    tensor.set_lod([[0, 3, 7]])
    assert tensor.recursive_sequence_lengths() == [[3, 4]]
    assert tensor.has_valid_recursive_sequence_lengths()
    tensor.set_recursive_sequence_lengths([[3, 3]])
    assert tensor.lod() == [[0, 3, 6]]
    assert not tensor.has_valid_recursive_sequence_lengths()
    assert oarlock.create_lod_tensor(tensor, [[7]]).lod() == [[0, 7]]


@pytest.mark.parametrize(
    ("data", "lengths", "expected"),
    [
        ([[1, 2], [], [3]], [2, 0, 1], np.int64([[1], [2], [3]])),
        ([[0.5], [1, 2]], [1, 2], np.float32([[0.5], [1], [2]])),
        ([np.ones((2, 3)), np.ones((0, 3)), []], [2, 0, 0], np.ones((2, 3))),
        ([[], []], [0, 0], np.zeros((0, 1), np.int64)),
    ],
)
def test_a_list_of_sequences_is_stacked(data, lengths, expected):
    np.testing.assert_array_equal(np.array(oarlock.create_lod_tensor(data, [lengths])), expected, strict=True)


@pytest.mark.parametrize(
    ("data", "lengths", "error", "message"),
    [
        (np.ones((3, 1)), [[1, 1]], ValueError, r"2 rows in all, but its shape is \[3, 1\]"),
        (np.ones(()), [[1]], ValueError, r"its shape is \[\]"),
        (np.ones((3, 1)), [[4, -1]], ValueError, "cannot be negative"),
        (np.ones((3, 1)), [[1], [1, 2]], ValueError, "covers 1 sequences, but level 1 has 2"),
        (np.ones((3, 1)), [1, 2], TypeError, "a list of integers for each level"),
        (np.ones((3, 1)), [[1.5, 1.5]], TypeError, "a list of integers for each level"),
        (np.ones((3, 1)), [], ValueError, "at least one level"),
        ([[1, 2], [3]], [[1, 2]], ValueError, r"lengths \[2, 1\]"),
        ([1, 2, 3], [[1, 2]], TypeError, "must hold the sequences"),
        ("abc", [[3]], TypeError, "not str"),
    ],
)
def test_bad_lengths_are_refused(data, lengths, error, message):
    with pytest.raises(error, match=message):
        oarlock.create_lod_tensor(data, lengths)


@pytest.mark.parametrize("lod", [[[1, 3]], [[0, 4, 3]], [[]]])
def test_bad_offsets_are_refused_and_change_nothing(lod):
    tensor = sequences([1, 2])
    with pytest.raises(ValueError, match="must start at 0 and never decrease"):
        tensor.set_lod(lod)
    assert tensor.lod() == [[0, 1, 3]]


def test_a_variable_reports_its_kind():
    x = static.data("x", [7, 3], "float32", lod_level=2)
    assert (x.kind, x.lod_level, x.shape, repr(x)) == ("lod", 2, [-1, 3], "x: float32[x.0, 3] LoD 2")
    assert (oarlock.to_dense(x).kind, oarlock.to_dense(x).lod_level) == ("dense", 0)
    with pytest.raises(ValueError, match="a LoD needs rows"):
        static.data("y", [], lod_level=1)


@pytest.mark.parametrize("lives_on_place", [False, True])
def test_feeds_are_checked_on_every_run(executor, lives_on_place):
    x, plain = declare(), declare("plain", 0)
    total = static.nn.sequence_pool(x, "first") + plain.sum()

    def fed(*lengths):
        return oarlock.create_lod_tensor(np.ones((3, 3)), lengths, executor.place if lives_on_place else None)

    good = {"x": fed([1, 2]), "plain": oarlock.LoDTensor()}
    good["plain"].set(np.ones((3, 3)), executor.place if lives_on_place else None)
    short = fed([1, 2])
    short.set_lod([[0, 9, 10]])
    for change, message in [
        ({"x": short}, r"feed 'x' have 10 rows in all, but its shape is \[3, 3\]"),
        ({"x": np.ones((3, 3))}, "has 0 levels of LoD.* create_lod_tensor"),
        ({"x": fed([2], [1, 2])}, "has 2 levels of LoD, but the variable's lod_level is 1"),
        ({"plain": fed([3])}, "declare it with lod_level=1"),
        ({"x": sequences([3], dtype="float32")}, "has dtype float32"),
    ]:
        np.testing.assert_array_equal(executor.run(feed=good, fetch_list=[total])[0], np.full((2, 3), 10))
        with pytest.raises(ValueError, match=message):
            executor.run(feed=good | change, fetch_list=[total])


def test_a_lod_is_fetched_only_as_a_tensor(executor):
    x, fed = declare(lod_level=2), sequences([2, 1], [1, 0, 3])
    doubled = x * 2
    with pytest.raises(RuntimeError, match="pass return_numpy=False"):
        executor.run(feed={"x": fed}, fetch_list=[doubled])
    same, total, twice = executor.run(feed={"x": fed}, fetch_list=[x, x.sum(), doubled], return_numpy=False)
    assert (same.lod(), total.lod(), twice.lod()) == (fed.lod(), [], fed.lod())
    (dense,) = executor.run(feed={"x": twice}, fetch_list=[oarlock.to_dense(doubled)])
    np.testing.assert_array_equal(dense, np.array(fed) * 4)


KEEPS = {
    "elementwise": lambda x, dense: oarlock.tanh(x) * 2,
    "dense operand first": lambda x, dense: dense + x,
    "cast": lambda x, dense: x.astype("float32"),
    "fc": lambda x, dense: static.nn.fc(x, 5),
    "softmax": lambda x, dense: oarlock.nn.functional.softmax(x),
    "sum of columns": lambda x, dense: x.sum(1),
    "columns": lambda x, dense: x[:, 1:],
    "reshape": lambda x, dense: x.reshape([-1, 1, 3]),
    "concat of columns": lambda x, dense: oarlock.concat([dense, x], 1),
    "embedding": lambda x, dense: static.nn.embedding((x > 0).astype("int64"), [2, 4]),
}
DROPS = {
    "transpose": lambda x, dense: x.T,
    "sum of rows": lambda x, dense: x.sum(0),
    "reversed": lambda x, dense: x[::-1],
    "gather": lambda x, dense: x[[2, 1, 0]],
    "flatten": lambda x, dense: x.reshape([-1]),
    "broadcast to a new axis": lambda x, dense: x + dense.unsqueeze(0),
    "right operand of matmul": lambda x, dense: dense @ x,
}


@pytest.mark.parametrize("name", KEEPS | DROPS)
def test_a_result_has_the_lod_of_the_rows_it_keeps(executor, name):
    """Every size is 3, so a rule that compared numbers would keep them all."""
    build, fed = (KEEPS | DROPS)[name], sequences([1, 2])
    result = build(declare(), static.data("dense", [3, 3], "float64"))
    executor.run(static.default_startup_program())
    (value,) = executor.run(feed={"x": fed, "dense": np.eye(3)}, fetch_list=[result], return_numpy=False)
    assert (result.lod_level, value.lod()) == ((1, fed.lod()) if name in KEEPS else (0, []))
    plan = static.plan(static.default_main_program(), executor.place, [result], {"x": (3, 3)})
    assert len(plan.flow.fetched_parts) == result.lod_level


def test_sharing_a_lod_adds_nothing_to_the_plan(place):
    def ops(lod_level):
        with static.program_guard(program := static.Program()):
            loss = oarlock.tanh(static.nn.fc(declare(lod_level=lod_level), 4)).mean()
        plan = static.plan(program, place, [loss])
        return list(plan.flow.feeds), [node.type for node in plan.flow.nodes]

    assert ops(1) == ops(0)


def test_of_two_lods_the_first_is_kept_and_its_rows_are_not_broadcast(executor):
    total = declare("a") + declare("b")
    feed = {"a": sequences([1, 2]), "b": sequences([3])}
    assert executor.run(feed=feed, fetch_list=[total], return_numpy=False)[0].lod() == [[0, 1, 3]]
    with pytest.raises(ValueError, match="a result of 3 rows cannot keep a LoD that covers 1"):
        executor.run(feed=feed | {"a": sequences([1])}, fetch_list=[total], return_numpy=False)


def test_a_variable_keeps_its_kind_when_it_is_written_again(executor):
    x = declare()
    y = x + 1
    before = static.nn.sequence_pool(y, "sum")
    oarlock.assign(oarlock.concat([x, x]), y)
    after = static.nn.sequence_pool(y, "sum")
    fed = sequences([1, 2])
    first, second = executor.run(feed={"x": fed}, fetch_list=[before, after])
    np.testing.assert_allclose(first, pooled(np.array(fed) + 1, [1, 2], "sum"))
    np.testing.assert_allclose(second, np.tile(pooled(fed, [1, 2], "sum"), (2, 1)))
    with pytest.raises(TypeError, match=r"the kinds differ; write to_dense\(x\)"):
        oarlock.assign(x, oarlock.zeros([3, 3], "float64"))


def test_concat_appends_sequences_level_by_level(executor):
    names = {"a": ([2], [2, 1]), "b": ([], []), "c": ([0, 3], [1, 0, 3])}
    joined = oarlock.concat([declare(name, 2) for name in names], -2)
    feed = {name: sequences(*lengths) for name, lengths in names.items()}
    inner = [static.nn.sequence_pool(joined, pool_type) for pool_type in POOLS]
    outer = static.nn.sequence_pool(inner[0], "max")
    whole, twice, *once = executor.run(feed=feed, fetch_list=[joined, outer, *inner], return_numpy=False)
    rows = np.concatenate([np.array(each) for each in feed.values()])
    assert whole.lod() == [[0, 2, 2, 5], [0, 2, 3, 4, 4, 7]]
    np.testing.assert_array_equal(np.array(whole), rows)
    for pool_type, result in zip(POOLS, once, strict=True):
        assert result.lod() == [[0, 2, 2, 5]]
        np.testing.assert_allclose(np.array(result), pooled(rows, [2, 1, 1, 0, 3], pool_type))
    np.testing.assert_allclose(np.array(twice), pooled(once[0], [2, 0, 3], "max"))


def test_concat_gives_each_gradient_its_inputs_lod(executor):
    a, b = declare("a"), declare("b")
    last = static.nn.sequence_last_step(oarlock.concat([a, b]))
    feed = {"a": sequences([2, 1]), "b": sequences([1, 3])}
    first, second = executor.run(feed=feed, fetch_list=static.gradients(last, [a, b]), return_numpy=False)
    assert (first.lod(), second.lod()) == ([[0, 2, 3]], [[0, 1, 4]])
    assert (np.array(first)[:, 0].tolist(), np.array(second)[:, 0].tolist()) == ([0, 1, 1], [1, 0, 0, 1])


def test_concat_refuses_what_has_no_lod_to_give():
    x, dense = declare(), declare("dense", 0)
    for parts in ([x, dense], [dense, x], [x, declare("deep", 2)]):
        with pytest.raises(ValueError, match="every tensor must have the same lod_level"):
            oarlock.concat(parts)
    with pytest.raises(ValueError, match="the axis decides the result's LoD"):
        oarlock.concat([x, x], static.data("axis", [], "int64"))
    with pytest.raises(ValueError, match="sizes may differ only on axis 0"):
        oarlock.concat([x, declare("wide", shape=(4,))])


@pytest.mark.parametrize(("axis", "rows", "width"), [(0, 3, 4), (1, 4, 3)])
def test_concat_checks_unknown_sizes_as_it_runs(executor, axis, rows, width):
    joined = oarlock.concat([declare("a", shape=(None,)), declare("b", shape=(None,))], axis)
    feed = {"a": sequences([3]), "b": sequences([rows], shape=(width,))}
    with pytest.raises(ValueError, match=f"sizes may differ only on axis {axis}"):
        executor.run(feed=feed, fetch_list=[joined], return_numpy=False)


@pytest.mark.rotated
@pytest.mark.parametrize("pool_type", POOLS)
@pytest.mark.parametrize(("shape", "declared"), [((3,), (3,)), ((), ()), ((2, 3), (None, 3))])
def test_pooling_and_its_gradient(executor, pool_type, shape, declared):
    x = declare(shape=declared)
    result = static.nn.sequence_pool(x, pool_type.upper(), pad_value=-2.5)
    (gradient,) = static.gradients(oarlock.sin(result), x)
    for lengths in LENGTHS:
        fed = sequences(lengths, shape=shape)
        value, slope = executor.run(feed={"x": fed}, fetch_list=[result, gradient], return_numpy=False)
        expected = slopes(
            lambda rows, lengths=lengths: np.sin(pooled(rows, lengths, pool_type)).sum(), np.array(fed)
        )
        np.testing.assert_allclose(np.array(value), pooled(fed, lengths, pool_type, -2.5), strict=True)
        np.testing.assert_allclose(np.array(slope), expected, atol=1e-7, strict=True)
        assert (value.lod(), slope.lod()) == ([], fed.lod())


@pytest.mark.parametrize("pool_type", ["sqrt", "max", "last"])
def test_nested_pooling_has_a_second_derivative(executor, pool_type):
    x, lengths = declare(lod_level=2, shape=(2,)), ([2, 0, 3], [1, 2, 1, 0, 3])
    result = static.nn.sequence_pool(static.nn.sequence_pool(x, pool_type), "average")
    (first,) = static.gradients(result**3, x)
    (second,) = static.gradients(first, x)
    fed = sequences(*lengths, shape=(2,))
    (value,) = executor.run(feed={"x": fed}, fetch_list=[oarlock.to_dense(second)])

    def loss(rows):
        return (pooled(pooled(rows, lengths[1], pool_type), lengths[0], "average") ** 3).sum()

    expected = slopes(lambda rows: slopes(loss, rows, 1e-4).sum(), np.array(fed), 1e-4)
    np.testing.assert_allclose(value, expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)])
def test_pooling_narrower_floats(executor, dtype, tolerance):
    x, lengths = declare(dtype=dtype), [3, 0, 3000]
    fed = oarlock.create_lod_tensor((random_rows(3003, 3) + 1).astype(dtype), [lengths])
    results = [static.nn.sequence_pool(x, pool_type, pad_value=1) for pool_type in POOLS]
    *values, gradient = executor.run(
        feed={"x": fed}, fetch_list=[*results, oarlock.to_dense(static.gradients(results, x)[0])]
    )
    assert {each.dtype for each in (*values, gradient)} == {x.dtype}
    for pool_type, value in zip(POOLS, values, strict=True):
        np.testing.assert_allclose(
            value.astype(float), pooled(fed, lengths, pool_type, 1), tolerance, tolerance
        )


def test_the_first_maximum_gets_the_gradient_and_nan_wins(executor):
    x = declare(shape=())
    result = static.nn.sequence_pool(x, "max")
    rows = np.array([1, 2, 2, np.inf, np.nan, np.nan, -np.inf, -np.inf, -3])
    value, gradient = executor.run(
        feed={"x": oarlock.create_lod_tensor(rows, [[3, 3, 2, 1]])},
        fetch_list=[result, oarlock.to_dense(static.gradients(result, x)[0])],
    )
    np.testing.assert_array_equal(value, [2, np.nan, -np.inf, -3])
    np.testing.assert_array_equal(gradient, [0, 1, 0, 0, 1, 0, 1, 0, 1])


def test_pooling_refuses_bad_arguments():
    with pytest.raises(TypeError, match=r"must be a LoD tensor.*lod_level=1"):
        static.nn.sequence_first_step(declare("dense", 0))
    with pytest.raises(TypeError, match="cast it first"):
        static.nn.sequence_pool(declare("ids", dtype="int64"), "sum")
    with pytest.raises(ValueError, match="pool_type must be one of sum, average"):
        static.nn.sequence_pool(declare(), "mean")


def text_classifier(pool_type):
    words, label = static.data("words", [None], "int64", lod_level=1), static.data("label", [None], "int64")
    features = static.nn.sequence_pool(static.nn.embedding(words, [10, 8], is_sparse=True), pool_type)
    loss = oarlock.nn.functional.cross_entropy(static.nn.fc(features, 2), label)
    oarlock.optimizer.SGD(0.5).minimize(loss)
    return loss


def batch(lengths):
    """A sentence's words are all odd or all even, which is its label."""
    labels = np.arange(len(lengths)) % 2
    words = np.repeat(labels, lengths) + 2 * (np.arange(sum(lengths)) % 5)
    return {"words": oarlock.create_lod_tensor(words, [lengths]), "label": labels}


@pytest.mark.parametrize("pool_type", ["average", "max", "last"])
def test_training_is_one_segment_and_a_new_lod_is_neither_planned_nor_compiled(place, pool_type, monkeypatch):
    loss, executor = text_classifier(pool_type), static.Executor(place, strict=True)
    plan = static.plan(static.default_main_program(), place, [loss])
    assert (len(plan.segments), plan.uncompiled) == (1, [])
    executor.run(static.default_startup_program())
    (first,) = executor.run(feed=batch([3, 4, 2]), fetch_list=[loss])
    monkeypatch.setattr(executor_module, "cached_plan", None)
    monkeypatch.setattr(Segment, "_build", None)
    for step in range(60):
        (last,) = executor.run(feed=batch([1 + step % 7, 2, *[3] * (step % 4)]), fetch_list=[loss])
    assert last < first / 5


def test_a_step_copies_only_the_parts_of_a_lod_that_it_reads(mode):
    place, x = oarlock.SimulatedPlace(0), declare()
    copies, executor = oarlock.DeviceContextPool.instance().get(place).copies, static.Executor(place, mode)
    uploads = {}
    for pool_type in POOLS:
        result = static.nn.sequence_pool(x, pool_type)
        up, down = copies.to_device, copies.to_host
        executor.run(feed={"x": sequences([2, 3])}, fetch_list=[result])
        uploads[pool_type] = copies.to_device - up
        assert copies.to_host == down + 1
    assert uploads == {"sum": 2, "average": 3, "sqrt": 3, "max": 3, "first": 3, "last": 3}


@pytest.mark.parametrize("chosen", [True, False])
def test_a_lod_passes_through_cond(executor, chosen):
    a, b, flag = declare("a"), declare("b"), static.data("flag", [], "bool")
    shared, either, inside, mixed = static.nn.cond(
        flag,
        lambda: (a * 2, a, static.nn.sequence_pool(a, "max"), a),
        lambda: (a * 3, oarlock.concat([b, a]), static.nn.sequence_pool(b, "sum"), oarlock.to_dense(b)),
    )
    assert [each.lod_level for each in (shared, either, inside, mixed)] == [1, 1, 0, 0]
    after = static.nn.sequence_pool(either, "max")
    (gradient,) = static.gradients([after, inside], b)
    feed = {"a": sequences([1, 2]), "b": sequences([4]), "flag": chosen}
    fetched = executor.run(
        feed=feed, fetch_list=[shared, either, inside, after, gradient], return_numpy=False
    )
    first, second = np.array(feed["a"]), np.array(feed["b"])
    rows, lengths = (first, [1, 2]) if chosen else (np.concatenate([second, first]), [4, 1, 2])
    expected = [
        (first * (2 if chosen else 3), [[1, 2]]),
        (rows, [lengths]),
        (pooled(first, [1, 2], "max") if chosen else pooled(second, [4], "sum"), []),
        (pooled(rows, lengths, "max"), []),
        (second * 0 if chosen else 1 + (second == second.max(0)), [[4]]),
    ]
    for tensor, (values, levels) in zip(fetched, expected, strict=True):
        np.testing.assert_allclose(np.array(tensor), values)
        assert tensor.recursive_sequence_lengths() == levels


def test_dense_tensors_get_gradients_without_a_lod(executor):
    words = static.data("words", [None], "int64", lod_level=1)
    table, factors = static.data("table", [4, 3], "float64"), declare("factors", 0)
    table.stop_gradient = False
    vectors = oarlock.nn.functional.embedding(words, table, padding_idx=0, sparse=True)
    gradients = static.gradients(static.nn.sequence_pool(vectors * factors, "sum"), [table, factors])
    assert [each.kind for each in gradients] == ["selected_rows", "dense"]
    ids, weights, scales = np.array([3, 0, 3]), random_rows(4, 3), random_rows(3, 3)
    feed = {"words": oarlock.create_lod_tensor(ids, [[2, 1]]), "table": weights, "factors": scales}
    for_table, for_factors = executor.run(feed=feed, fetch_list=gradients)
    np.testing.assert_allclose(for_table, [*np.zeros((3, 3)), scales[0] + scales[2]])
    np.testing.assert_allclose(for_factors, weights[ids] * (ids != 0)[:, None])


@pytest.mark.parametrize("pool_type", POOLS)
def test_pooling_unequal_sequences_takes_memory_in_proportion_to_the_rows(pool_type):
    x = declare(shape=(32,), dtype="float32")
    result = static.nn.sequence_pool(x, pool_type)
    fetches = [result, *static.gradients([(result * result).sum()], [x])]
    fed = sequences([1] * 2000 + [2000], shape=(32,), dtype="float32")
    executor = static.Executor("cpu")
    executor.run(
        feed={"x": sequences([1, 2], shape=(32,), dtype="float32")}, fetch_list=fetches, return_numpy=False
    )
    tracemalloc.start()
    try:
        pooled_rows, _ = executor.run(feed={"x": fed}, fetch_list=fetches, return_numpy=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= 8 * np.array(fed).nbytes + (4 << 20)
    expected = pooled(fed, [1] * 2000 + [2000], pool_type)
    np.testing.assert_allclose(np.array(pooled_rows), expected, atol=1e-3)


def test_the_op_that_saved_programs_use_for_the_gradient_of_max_still_runs(executor):
    rows = oarlock.assign(np.array([[1.0, 5], [3, 5], [2, np.nan], [7, 0]]))
    starts, lengths = (oarlock.assign(np.array(each)) for each in ([0, 2, 2], [2, 0, 2]))
    (found,) = executor.run(fetch_list=[apply("sequence_argmax", rows, starts, lengths, longest=2)])
    assert found.tolist() == [[2, 1], [-1, -1], [6, 5]]
