"""SelectedRows: a sparse embedding's gradient, the ops that accept it, and the optimizers."""

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.nn.functional import embedding

TABLE = np.random.default_rng(0).normal(size=(6, 3))
IDS = np.array([4, 1, 1, 0, 4, 1])


def table(values=TABLE):
    initializer = oarlock.nn.initializer.Assign(values)
    return static.create_parameter(values.shape, values.dtype, "table", default_initializer=initializer)


def fed_gradient(weight, name="a", **options):
    """SelectedRows whose rows are fed as `<name>_ids`, and whose values as `<name>`."""
    ids, values = static.data(f"{name}_ids", [None], "int64"), static.data(name, [None, 3], weight.dtype)
    return static.gradients(embedding(ids, weight, sparse=True, **options), weight, values)[0]


def rows_feed(ids, name="a"):
    return {f"{name}_ids": np.int64(ids), name: np.random.default_rng(len(ids)).normal(size=(len(ids), 3))}


def summed(feed, name="a"):
    dense = np.zeros(TABLE.shape)
    np.add.at(dense, feed[f"{name}_ids"], feed[name])
    return dense


def run(executor, feed, fetch_list, **options):
    executor.run(static.default_startup_program())
    return executor.run(feed=feed, fetch_list=fetch_list, **options)


def held(name="table"):
    return np.array(static.global_scope().find_var(name).get_tensor())


def test_the_gradient_is_fetched_as_selected_rows_or_as_a_dense_array(executor):
    gradient, feed = fed_gradient(table()), rows_feed(IDS)
    assert (gradient.kind, gradient.is_selected_rows()) == ("selected_rows", True)
    assert repr(gradient) == "table@GRAD: float64[6, 3] SelectedRows"
    sparse, dense = run(executor, feed, ["table@GRAD", oarlock.to_dense(gradient)], return_numpy=False)
    assert isinstance(sparse, oarlock.SelectedRows)
    assert (sparse.rows(), sparse.height()) == (IDS.tolist(), 6)
    np.testing.assert_array_equal(np.array(sparse.get_tensor()), feed["a"])
    array, weight = run(executor, feed, [gradient, "table"])
    for each in (np.array(sparse), np.array(dense), array):
        np.testing.assert_allclose(each, summed(feed), strict=True)
    np.testing.assert_array_equal(weight, TABLE)


def test_layers_have_paddles_names_and_make_sparse_gradients():
    ids = static.data("ids", [None, 2], "int32")
    layer = oarlock.nn.Embedding(7, 4, padding_idx=-1, sparse=True)
    total = layer(ids) + static.nn.embedding(ids, [9, 4], is_sparse=True) + static.nn.embedding(ids, [5, 4])
    assert total.shape == [-1, 2, 4]
    assert [(each.name, gradient.kind) for each, gradient in static.append_backward(total.sum())] == [
        ("embedding_0.w_0", "selected_rows"),
        ("embedding_1.w_0", "selected_rows"),
        ("embedding_2.w_0", "dense"),
    ]
    with pytest.raises(NotImplementedError, match="max_norm"):
        oarlock.nn.Embedding(7, 4, max_norm=1.0)
    with pytest.raises(ValueError, match="the weight's sizes must be known"):
        embedding(ids, static.data("weight", [None, 4]), sparse=True)


@pytest.mark.parametrize("ids", [IDS, [2], []], ids=["repeats", "one", "none"])
def test_merging_sorts_the_rows_and_adds_repeats(executor, ids):
    merged, feed = oarlock.merge_selected_rows(fed_gradient(table())), rows_feed(ids)
    fetch_list = [merged, oarlock.get_tensor_from_selected_rows(merged)]
    sparse, values = run(executor, feed, fetch_list, return_numpy=False)
    assert sparse.rows() == sorted(set(ids))
    for each in (sparse.get_tensor(), values):
        np.testing.assert_allclose(np.array(each), summed(feed)[sparse.rows()], strict=True)
    plan = static.plan(static.default_main_program(), executor.place, [merged])
    assert [node.type for node in plan.uncompiled] == ["unique_rows"]


ARITHMETIC = {
    "add": (lambda p, a, b, dense: a + b, "selected_rows"),
    "subtract": (lambda p, a, b, dense: a - b, "selected_rows"),
    "factors": (lambda p, a, b, dense: -(3 * a) / 4 * dense.sum(), "selected_rows"),
    "mixed dtypes": (lambda p, a, b, dense: a.astype("float32") + b, "selected_rows"),
    "add dense": (lambda p, a, b, dense: a + dense, "dense"),
    "from dense": (lambda p, a, b, dense: dense - a, "dense"),
    "less dense": (lambda p, a, b, dense: a - dense, "dense"),
    "add_n": (lambda p, a, b, dense: a + b + a if p is np else p.add_n([a, b, a]), "selected_rows"),
    "add_n dense": (lambda p, a, b, dense: a + dense + b if p is np else p.add_n([a, dense, b]), "dense"),
    "scale": (lambda p, a, b, dense: a * 2.5 if p is np else p.scale(a, 2.5), "selected_rows"),
    "scale by a tensor": (
        lambda p, a, b, dense: a * dense.max() if p is np else p.scale(a, dense.max()),
        "selected_rows",
    ),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_gives_what_dense_tensors_give(executor, name):
    (function, kind), weight = ARITHMETIC[name], table()
    dense = static.data("dense", [None, 3], "float64")
    result = function(oarlock, fed_gradient(weight, "a"), fed_gradient(weight, "b"), dense)
    feed = rows_feed(IDS) | rows_feed([5, 1], "b") | {"dense": TABLE}
    assert result.kind == kind
    expected = function(np, summed(feed), summed(feed, "b"), TABLE)
    np.testing.assert_allclose(run(executor, feed, [result])[0], expected, atol=1e-6, strict=True)


def test_a_dense_term_must_have_the_whole_height(executor):
    total = fed_gradient(table()) + static.data("dense", [None, 3], "float64")
    with pytest.raises(ValueError, match=r"cannot broadcast \[5, 3\] to \[6, 3\]"):
        run(executor, rows_feed([0]) | {"dense": TABLE[:5]}, [total])


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_finite_checks_test_the_stored_values(executor, name):
    result, feed = getattr(oarlock, name)(fed_gradient(table())), rows_feed(IDS)
    feed["a"][1, 0], feed["a"][4, 2] = np.nan, -np.inf
    sparse, dense = run(executor, feed, [result, oarlock.to_dense(result)], return_numpy=False)
    assert sparse.rows() == IDS.tolist()
    np.testing.assert_array_equal(np.array(sparse.get_tensor()), getattr(np, name)(feed["a"]), strict=True)
    for each in (sparse, dense):
        np.testing.assert_array_equal(np.array(each), getattr(np, name)(summed(feed)), strict=True)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (oarlock.exp, TypeError, "exp: it does not take SelectedRows; use to_dense"),
        (oarlock.sum, TypeError, "does not take SelectedRows"),
        (lambda x: oarlock.concat([x, x]), TypeError, "does not take SelectedRows"),
        (lambda x: x * x, TypeError, "only by one number"),
        (lambda x: 1 / x, TypeError, "only by one number"),
        (lambda x: x + 1, ValueError, "is not broadcast"),
        (lambda x: oarlock.scale(x, 2, 1), ValueError, "a bias would change the rows"),
        (lambda x: x.astype("int64"), TypeError, "only to a float"),
        (lambda x: oarlock.isnan(x) + x, TypeError, "only of floats"),
        (lambda x: oarlock.assign(x, oarlock.zeros([6, 3], "float64")), TypeError, "the kinds differ"),
        (lambda x: oarlock.merge_selected_rows(oarlock.to_dense(x)), TypeError, "must be SelectedRows"),
        (lambda x: static.Executor().run(feed={x.name: TABLE}), NotImplementedError, "cannot feed"),
    ],
)
def test_other_uses_are_refused(function, error, message):
    with pytest.raises(error, match=message):
        function(fed_gradient(table()))


USES = {
    "twice": (lambda look_up, weight: look_up(weight) * look_up(weight), "selected_rows"),
    "tied to a dense use": (lambda look_up, weight: look_up(weight) @ weight.T, "dense"),
    "computed table": (lambda look_up, weight: look_up(oarlock.tanh(weight)), "dense"),
    "in both branches": (
        lambda look_up, weight: static.nn.cond(
            weight.sum() < 100, lambda: look_up(weight) * 2, lambda: look_up(weight)
        ),
        "selected_rows",
    ),
    "in one branch": (
        lambda look_up, weight: static.nn.cond(weight.sum() < 100, lambda: look_up(weight), lambda: weight),
        "dense",
    ),
    "differentiated twice": (
        lambda look_up, weight: oarlock.to_dense(static.gradients(look_up(weight) ** 3, weight)[0]),
        "selected_rows",
    ),
}


@pytest.mark.parametrize("name", USES)
def test_the_sparse_gradient_equals_the_dense_one(executor, name):
    (use, kind), weight, ids = USES[name], table(), static.data("ids", [None], "int64")

    def gradient(sparse):
        result = use(lambda each: embedding(ids, each, 0, sparse=sparse), weight)
        return static.gradients(oarlock.sin(result), weight)[0]

    sparse, dense = gradient(True), gradient(False)
    assert (sparse.kind, dense.kind) == (kind, "dense")
    actual, expected = run(executor, {"ids": IDS}, [sparse, dense])
    assert expected.any()
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("chosen", [True, False])
def test_selected_rows_passes_through_cond(executor, chosen):
    weight, flag = table(), static.data("flag", [], "bool")
    a, b = fed_gradient(weight, "a"), fed_gradient(weight, "b")
    results = static.nn.cond(
        flag, lambda: (a * 2, a, oarlock.isnan(a)), lambda: (b, weight, oarlock.isfinite(b))
    )
    assert [each.kind for each in results] == ["selected_rows", "dense", "dense"]
    feed = rows_feed(IDS) | rows_feed([5], "b") | {"flag": chosen}
    either, mixed, tested = run(executor, feed, list(results))
    np.testing.assert_allclose(either, summed(feed) * 2 if chosen else summed(feed, "b"))
    np.testing.assert_allclose(mixed, summed(feed) if chosen else TABLE)
    np.testing.assert_array_equal(tested, np.full((6, 3), not chosen))


def test_a_persistable_gradient_is_kept_dense(executor):
    gradient, feed = fed_gradient(table()), rows_feed(IDS)
    gradient.persistable = True
    run(executor, feed, [])
    np.testing.assert_allclose(held("table@GRAD"), summed(feed))


BATCHES = [IDS, [1, 1], [], [5, 2, 5], [3]]
OPTIMIZERS = {
    "sgd": lambda: oarlock.optimizer.SGD(0.1),
    "sgd with decay": lambda: oarlock.optimizer.SGD(0.1, weight_decay=0.3),
    "momentum": lambda: oarlock.optimizer.Momentum(0.1, rescale_grad=0.5),
    "nesterov with decay": lambda: oarlock.optimizer.Momentum(0.1, use_nesterov=True, weight_decay=0.3),
    "adam": lambda: oarlock.optimizer.Adam(0.1),
    "adagrad": lambda: oarlock.optimizer.Adagrad(0.1),
    "rmsprop": lambda: oarlock.optimizer.RMSProp(0.1, momentum=0.5, centered=True),
    "adadelta": lambda: oarlock.optimizer.Adadelta(1.0),
    "adamw": lambda: oarlock.optimizer.AdamW(0.1, amsgrad=True),
    "adamax": lambda: oarlock.optimizer.Adamax(0.1),
    "lamb": lambda: oarlock.optimizer.Lamb(0.1),
    "clip by value": lambda: oarlock.optimizer.SGD(0.1, grad_clip=nn.ClipGradByValue(0.9)),
    "clip away from 0": lambda: oarlock.optimizer.SGD(0.1, grad_clip=nn.ClipGradByValue(0.9, 0.1)),
    "clip by norm": lambda: oarlock.optimizer.SGD(0.1, grad_clip=nn.ClipGradByNorm(2)),
    "clip by global norm": lambda: oarlock.optimizer.Adagrad(0.1, grad_clip=nn.ClipGradByGlobalNorm(2)),
    "lazy adam with decay": lambda: oarlock.optimizer.Adam(0.1, weight_decay=0.3, lazy_mode=True),
}


def training_loss(optimizer, sparse=True, values=TABLE):
    loss = oarlock.sin(embedding(static.data("ids", [None], "int64"), table(values), 2, sparse=sparse)).sum()
    optimizer.minimize(loss)
    return loss


def trained(executor, optimizer, sparse, values=TABLE):
    with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
        training_loss(optimizer, sparse, values)
        executor.run(static.default_startup_program())
        for ids in BATCHES:
            executor.run(feed={"ids": np.int64(ids)})
        return held()


@pytest.mark.rotated
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_do_what_they_do_with_the_dense_gradient(executor, name):
    sparse, dense = (trained(executor, OPTIMIZERS[name](), wanted) for wanted in (True, False))
    assert not np.allclose(dense, TABLE)
    np.testing.assert_allclose(sparse, dense, rtol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "decay"), [("float64", 1e-12, 0), ("float32", 1e-6, 0.3), ("bfloat16", 3e-2, 0)]
)
def test_lazy_adam_moves_only_the_rows_of_each_step(executor, dtype, tolerance, decay):
    start = TABLE.astype(dtype)
    expected, mean, square = start.astype(np.float64), np.zeros(TABLE.shape), np.zeros(TABLE.shape)
    for step, ids in enumerate(BATCHES, 1):
        for row in set(ids):
            gradient = np.cos(expected[row]) * list(ids).count(row) * (row != 2)
            expected[row] *= 1 - 0.1 * decay
            mean[row] = 0.9 * mean[row] + 0.1 * gradient
            square[row] = 0.999 * square[row] + 0.001 * gradient**2
            root = np.sqrt(square[row] / (1 - 0.999**step))
            expected[row] -= 0.1 * mean[row] / (1 - 0.9**step) / (root + 1e-8)
    kind = oarlock.optimizer.AdamW if decay else oarlock.optimizer.Adam
    actual = trained(executor, kind(0.1, weight_decay=decay, lazy_mode=True), True, start)
    np.testing.assert_allclose(actual.astype(np.float64), expected, atol=tolerance, rtol=0)


ROW_OPTIMIZERS = {
    **{name: OPTIMIZERS[name] for name in ("sgd", "clip by value", "clip by norm", "clip by global norm")},
    "lazy adam": lambda: oarlock.optimizer.Adam(0.1, lazy_mode=True),
    "lazy adamw": lambda: oarlock.optimizer.AdamW(0.1, lazy_mode=True, amsgrad=True),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ROW_OPTIMIZERS)
def test_no_kernel_of_a_sparse_step_walks_the_table(place, name, dtype):
    weight = static.create_parameter([1_000_000, 32], dtype, "table")
    vectors = embedding(static.data("ids", [256], "int64"), weight, sparse=True)
    loss = (vectors * vectors).mean()
    ROW_OPTIMIZERS[name]().minimize(loss)
    plan = static.plan(static.default_main_program(), place, [loss], strict=True)
    (segment,) = plan.segments
    assert plan.uncompiled == []
    assert "table" in segment.updates
    assert max(np.prod(kernel.nest.shape) for kernel in segment.general().main.kernels) == 256 * 32


def test_rows_that_differ_in_any_one_bit_are_not_merged(executor):
    ids = np.int64([0, *2 ** np.arange(21), 2**21 + 4, 2**21 - 1])
    ids = np.random.default_rng(0).permutation([*ids, *ids[::2], *ids[::3]])
    weight = static.create_parameter([2**21 + 5, 1], "float32", default_initializer=nn.initializer.Constant())
    loss = embedding(static.data("ids", [None], "int64"), weight, sparse=True).sum()
    oarlock.optimizer.Adagrad(0.1).minimize(loss)
    run(executor, {"ids": ids}, [])
    np.testing.assert_array_equal(held(f"{weight.name}_moment_0")[:, 0], np.bincount(ids) ** 2)


@pytest.mark.parametrize("name", OPTIMIZERS | ROW_OPTIMIZERS)
def test_a_steady_step_copies_only_its_feed_and_its_fetch(mode, name):
    place, loss = oarlock.SimulatedPlace(0), training_loss((OPTIMIZERS | ROW_OPTIMIZERS)[name]())
    copies, executor = oarlock.DeviceContextPool.instance().get(place).copies, static.Executor(place, mode)
    run(executor, {"ids": IDS}, [loss])
    up, down = copies.to_device, copies.to_host
    executor.run(feed={"ids": IDS[:4]}, fetch_list=[loss])
    assert (copies.to_device - up, copies.to_host - down) == (1, 1)


@pytest.mark.parametrize("name", ROW_OPTIMIZERS)
@pytest.mark.parametrize("bad", [-1, 6])
def test_a_bad_id_changes_nothing_even_if_only_the_gradient_reads_it(executor, name, bad):
    ROW_OPTIMIZERS[name]().minimize(
        embedding(static.data("ids", [None], "int64"), table(), sparse=True).sum()
    )
    with pytest.raises(IndexError, match=f"id {bad} is out of range: the embedding has 6 rows"):
        run(executor, {"ids": np.int64([1, bad])}, [])
        oarlock.DeviceContextPool.instance().get(executor.place).wait()
    np.testing.assert_array_equal(held(), TABLE)
    executor.run(feed={"ids": np.int64([1])})
    assert (held() != TABLE).all(1).tolist() == [False, True, False, False, False, False]


def test_check_nan_inf_names_the_op_that_made_a_sparse_value_infinite(place):
    gradient, feed = fed_gradient(table()) * 1e300, rows_feed(IDS)
    executor = static.Executor(place, check_nan_inf=True)
    np.testing.assert_allclose(run(executor, feed, [gradient])[0], summed(feed) * 1e300)
    feed["a"][3] = 1e300
    with pytest.raises(FloatingPointError, match=rf"multiply: .* not finite\s+output {gradient.name}"):
        executor.run(feed=feed, fetch_list=[gradient])


def test_check_nan_inf_stops_a_sparse_gradient_before_it_reaches_the_table(place):
    zeros = np.zeros(TABLE.shape)
    loss = oarlock.sqrt(embedding(static.data("ids", [None], "int64"), table(zeros), sparse=True)).sum()
    oarlock.optimizer.SGD(0.1).minimize(loss)
    with pytest.raises(
        FloatingPointError, match=r"(?s)divide \(in a gradient\): its output is not finite.*oarlock\.sqrt"
    ):
        run(static.Executor(place, check_nan_inf=True), {"ids": IDS}, [loss])
    np.testing.assert_array_equal(held(), zeros)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_many_repeats_of_a_16_bit_row_all_count(executor, dtype):
    table = static.create_parameter([2, 1], dtype)
    rows = oarlock.nn.functional.embedding(static.data("ids", [None], "int64"), table, sparse=True)
    _, ((_, gradient),) = oarlock.optimizer.Adam(lazy_mode=True).minimize(rows.sum())
    executor.run(static.default_startup_program())
    (value,) = executor.run(feed={"ids": np.zeros(3072, "int64")}, fetch_list=[gradient])
    assert (value.dtype, value.ravel().tolist()) == (dtype, [3072, 0])
