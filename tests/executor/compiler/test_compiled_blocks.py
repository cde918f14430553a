"""Branches and loops inside a segment: what they cost, and that what does not run fails nothing."""

import math
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import nn, static
from oarlock.graph.ir.calls import Matmul, Pack
from oarlock.graph.ops.loops import append_scan
from oarlock.kernels.control import all_kernels
from oarlock.kernels.cpu.compiler import CPUExecutable
from oarlock.nn.functional import embedding
from oarlock.static.nn import case, cond, switch_case, while_loop
from support.small_programs import counter, start, tensor

RANDOM = np.random.default_rng(0)


def zero():
    return oarlock.zeros([], "int64")


def plan_of(*fetches):
    return static.plan(static.default_main_program(), "cpu", list(fetches))


def kernels_in_bodies(plan):
    assert plan.steps == plan.segments
    outermost = [kernel for segment in plan.segments for kernel in segment.general().main.kernels]
    return [kernel for kernel in all_kernels(outermost) if kernel not in outermost]


def most_elements_written(kernels):
    return max(math.prod(kernel.nest.shape) for kernel in kernels if kernel.nest)


@pytest.fixture
def native_calls(monkeypatch):
    calls, run = [], CPUExecutable.run
    monkeypatch.setattr(CPUExecutable, "run", lambda *given: calls.append(given[0]) or run(*given))
    return calls


def test_nested_control_flow_is_one_native_call(native_calls):
    def collatz_steps(n):
        def step(n, count):
            return cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return while_loop(lambda n, _: n > 1, step, [n, zero()])[1]

    limit = static.data("limit", [], "int64")
    _, total = while_loop(lambda n, _: n <= limit, lambda n, s: (n + 1, s + collatz_steps(n)), [1, zero()])
    assert static.Executor("cpu").run(feed={"limit": 10}, fetch_list=[total]) == [
        sum([0, 1, 7, 2, 5, 8, 16, 3, 19, 6])  # OEIS A006577
    ]
    assert len(native_calls) == 1


def test_carried_values_may_swap_and_stay(place):
    limit = static.data("limit", [], "int64")
    results = while_loop(
        lambda i, *_: i < limit, lambda i, a, b, c, d: (i + 1, b, a + b, c, a), [0, 0, 1, 7, -1]
    )
    for turns, expected in [(0, [0, 0, 1, 7, -1]), (10, [10, 55, 89, 7, 34])]:
        assert static.Executor(place).run(feed={"limit": turns}, fetch_list=results) == expected


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("step", [lambda i: i + 1, lambda i: i], ids=["tiny", "empty"])
def test_a_signal_stops_an_endless_loop_and_no_state_changes(step, native_calls):
    count, executor = counter(), static.Executor("cpu")
    goes_on = static.data("goes_on", [], "bool")
    (last,) = while_loop(lambda _: goes_on, step, [zero()])
    start(executor)
    executor.run(feed={"goes_on": False}, fetch_list=[last, count])
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            executor.run(feed={"goes_on": True}, fetch_list=[last, count])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert_array_equal(tensor("count"), [1, 1])


def test_a_bad_index_in_a_body_names_its_line_and_changes_no_state(place):
    rows = static.create_global_var([4], 0.0, "float32", persistable=True, name="rows")
    limit, executor = static.data("limit", [], "int64"), static.Executor(place)

    def body(i):
        rows[i] = rows[i] + 1
        return i + 1

    while_loop(lambda i: i < limit, body, [zero()])
    start(executor)
    executor.run(feed={"limit": 3})
    with pytest.raises(IndexError, match=r"(?s)4.*rows\[i\] = rows\[i\] \+ 1"):
        executor.run(feed={"limit": 9})
        oarlock.DeviceContextPool.instance().get(place).wait()
    assert_array_equal(tensor("rows"), [1, 1, 1, 0])


def repeated(times, function, x):
    return while_loop(lambda i, _: i < times, lambda i, _: (i + 1, function()), [zero(), x])[1]


def once_if(times, function, x):
    return cond(times > 0, function, lambda: x)


@pytest.mark.parametrize("maybe", [repeated, once_if])
@pytest.mark.parametrize(
    ("work", "error"),
    [
        (lambda x, other, size: x + other, ValueError),
        (lambda x, other, size: x + other[size], IndexError),
        (
            lambda x, other, size: x + oarlock.to_tensor([1.0, 2.0])[oarlock.to_tensor([0, 5]) * 1].sum(),
            IndexError,
        ),
        (lambda x, other, size: x + oarlock.arange(size, dtype="float32").sort()[0], MemoryError),
    ],
    ids=["sizes", "index", "fixed index", "memory"],
)
def test_a_block_fails_only_if_it_runs(maybe, work, error):
    x, other, count = static.data("x", [None]), static.data("other", [None]), counter()
    times, size = static.data("times", [], "int64"), static.data("size", [], "int64")
    result, executor = maybe(times, lambda: work(x, other, size), x), static.Executor("cpu")
    assert kernels_in_bodies(plan_of(result))
    start(executor)
    feed = {"x": np.float32([1, 2]), "other": np.float32([1, 2, 3]), "size": 2**57}
    for runs in range(1, 6):
        found = executor.run(feed=feed | {"times": 0}, fetch_list=[result, count])
        assert_array_equal(found, [[1, 2], [runs, runs]])
    with pytest.raises(error):
        executor.run(feed=feed | {"times": 1}, fetch_list=[result, count])
    assert_array_equal(tensor("count"), [5, 5])


def test_a_carried_value_that_turns_out_to_be_broadcast_grows():
    x, other = static.data("x", [None]), static.data("other", [None])
    _, result = while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + other), [zero(), x])
    for first in ([1, 1], [1], [1, 1]):
        feed = {"x": np.float32(first), "other": np.float32([1, 2])}
        assert_array_equal(static.Executor("cpu").run(feed=feed, fetch_list=[result])[0], [3, 5])


def test_a_state_with_the_open_batch_size_of_its_input_is_trained_natively():
    x, executor = static.data("x", [3, None, 2], "float64"), static.Executor("cpu")
    x.stop_gradient = False
    _, last = while_loop(
        lambda i, _: i < 3, lambda i, y: (i + 1, 2 * y + x[i]), [zero(), oarlock.zeros_like(x[0])]
    )
    (slope,) = static.gradients(last.sum(), x)
    assert kernels_in_bodies(plan_of(slope))
    for batch in (5, 1, 0):
        (found,) = executor.run(feed={"x": np.ones((3, batch, 2))}, fetch_list=[slope])
        assert_array_equal(found, np.ones((3, batch, 2)) * [[[4]], [[2]], [[1]]], strict=True)


def test_invariant_work_and_packing_are_hoisted():
    x, weight = static.data("x", [None, 8]), static.data("weight", [8, 8])
    _, result = while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y @ weight.exp()), [zero(), x])
    inside = kernels_in_bodies(plan_of(result))
    assert not any("exp" in each.ops or isinstance(each.call, Pack) for each in inside)
    assert [each.call.is_packed for each in inside if each.call] == [True]
    feed = {"x": RANDOM.random((9, 8), "float32"), "weight": RANDOM.random((8, 8), "float32")}
    expected = feed["x"] @ np.linalg.matrix_power(np.exp(feed["weight"].astype("float64")), 3)
    assert_allclose(static.Executor("cpu").run(feed=feed, fetch_list=[result])[0], expected, rtol=1e-5)


@pytest.mark.parametrize("is_driven_by_host", [False, True])
def test_a_weight_in_a_branch_is_prepacked_and_follows_its_tensor(is_driven_by_host, native_calls):
    x, flag = static.data("x", [None, 8]), static.data("flag", [], "bool")
    weight, executor = oarlock.create_parameter([8, 8], "float32", name="weight"), static.Executor("cpu")
    result = cond(flag, lambda: x @ weight, lambda: (x[:1] if is_driven_by_host else -x) @ weight)
    start(executor)
    feed = {"x": np.eye(8, dtype="float32"), "flag": True}
    for _ in range(2):
        tensor("weight").set(values := RANDOM.random((8, 8), "float32"), oarlock.CPUPlace())
        for calls in (2, 1):  # Both branches share one packing, which only the first run makes.
            native_calls.clear()
            assert_array_equal(executor.run(feed=feed, fetch_list=[result])[0], values)
            assert len(native_calls) == calls


@pytest.mark.parametrize("steps", [0, 5])
def test_a_recurrence_keeps_one_matmul_in_each_direction(place, steps):
    x = static.data("x", [None, None, 3], "float64")
    of_input, of_state = (oarlock.create_parameter([rows, 4], "float64") for rows in (3, 4))
    first = oarlock.zeros([oarlock.shape(x)[1], 4], "float64")

    def step(carried, slices):
        hidden = (slices[0] @ of_input + carried[0] @ of_state).tanh()
        return [hidden], [hidden]

    loss = append_scan(step, [first], [x])[1][0].square().sum()
    fetches = [loss, *static.gradients(loss, [of_input, of_state])]
    assert sum(isinstance(each.call, Matmul) for each in kernels_in_bodies(plan_of(*fetches))) == 2
    start(reference := static.Executor("cpu", mode="reference"))
    feed = {"x": RANDOM.normal(size=(steps, 2, 3))}
    found, expected = (
        each.run(feed=feed, fetch_list=fetches) for each in (static.Executor(place), reference)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-12, strict=True)


@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("length", [50, None])
def test_a_trained_loop_that_writes_rows_costs_a_row_an_iteration(length, stops_early):
    x = static.data("x", [length, 4, 8], "float64")
    x.stop_gradient = False

    def body(i, total, rows):
        rows[i] = total = total + x[i]
        return i + 1, total, rows

    def goes_on(i, total, rows):
        within = i < oarlock.shape(rows)[0]
        return within & (total.sum() < 1e9) if stops_early else within

    rows = while_loop(goes_on, body, [zero(), oarlock.zeros([4, 8], "float64"), oarlock.zeros_like(x)])[2]
    fetches = [rows, *static.gradients(rows.square().sum() / 2, x)]
    plan = plan_of(*fetches)
    assert most_elements_written(kernels_in_bodies(plan)) == 32
    # No buffer holds the rows of every iteration.
    assert max(each.meta.rank for node in plan.flow.nodes for each in node.outputs) == 3
    sums = np.cumsum(given := RANDOM.normal(size=(50, 4, 8)), 0)
    found = static.Executor("cpu").run(feed={"x": given}, fetch_list=fetches)
    assert_allclose(found, [sums, np.cumsum(sums[::-1], 0)[::-1]], rtol=1e-9)


def test_a_row_that_is_written_under_a_branch_costs_a_row(place):
    x = static.data("x", [8], "float64")
    x.stop_gradient = False

    def body(i, rows):
        return i + 1, cond(i % 2 == 0, lambda: static.setitem(rows, i, x.square()), lambda: rows)

    _, rows = while_loop(lambda i, _: i < 50, body, [zero(), oarlock.ones([50, 8], "float64")])
    fetches = [rows, *static.gradients(rows.sum(), x)]
    plan = plan_of(*fetches)
    assert most_elements_written(kernels_in_bodies(plan)) == 8
    assert max(each.meta.rank for node in plan.flow.nodes for each in node.outputs) == 2
    found, slope = static.Executor(place).run(feed={"x": np.full(8, 3.0)}, fetch_list=fetches)
    assert_array_equal(found, np.tile([[9], [1]], (25, 8)))
    assert_array_equal(slope, np.full(8, 25 * 6))


@pytest.mark.parametrize("sparse", [True, False])
def test_an_embedding_in_a_loop_costs_its_rows(sparse):
    ids, table = static.data("ids", [6, 2], "int64"), nn.Embedding(1000, 8, sparse=sparse)
    first = [zero(), oarlock.zeros([2, 8])]
    _, total = while_loop(lambda i, _: i < 6, lambda i, total: (i + 1, total + table(ids[i])), first)
    (slope,), executor = static.gradients(total.sum(), table.weight), static.Executor("cpu")
    assert most_elements_written(kernels_in_bodies(plan_of(slope))) == 16
    start(executor)
    given = RANDOM.integers(5, size=(6, 2))
    (found,) = executor.run(feed={"ids": given}, fetch_list=[slope])
    assert_array_equal(found, np.bincount(given.ravel(), minlength=1000)[:, None] * np.ones(8))


def test_a_switch_of_400_branches_is_flat(tmp_path):
    x, index = static.data("x", [], "float64"), static.data("index", [], "int64")
    x.stop_gradient = False
    y = switch_case(index, [lambda n=n: x * n for n in range(400)])
    program, executor = static.default_main_program(), static.Executor("cpu")
    fetches = [y, *static.gradients(y, x)]
    assert {block.parent_idx for block in program.blocks[1:]} == {0}
    static.save_inference_model(tmp_path / "model", [x, index], fetches, executor)
    loaded, _, loaded_fetches = static.load_inference_model(tmp_path / "model", executor)
    for number, taken in [(0, 0), (1, 1), (257, 257), (399, 399), (400, 399), (-1, 399)]:
        assert executor.run(loaded, {"x": 2.0, "index": number}, loaded_fetches) == [2 * taken, taken]


def test_the_gradient_of_many_branches_with_their_own_weights_grows_with_their_number(executor):
    x, index = static.data("x", [], "float32"), static.data("index", [], "int64")
    x.stop_gradient = False
    weights = [
        oarlock.create_parameter([], "float32", default_initializer=nn.initializer.Constant(n))
        for n in range(24)
    ]
    pairs = [(index == n, lambda each=each: x * each) for n, each in enumerate(weights)]
    slopes = static.gradients(case(pairs), [x, *weights])
    assert sum(len(block.ops) for block in static.default_main_program().blocks) < 24 * 24
    start(executor)
    for number, taken in [(3, 3), (23, 23), (-5, 23)]:
        found = executor.run(feed={"x": 2.0, "index": number}, fetch_list=slopes)
        assert found == [taken, *(2 * (n == taken) for n in range(24))]


def test_a_branch_is_planned_with_only_the_inputs_that_it_reads(executor, tmp_path):
    x, index = static.data("x", [], "float32"), static.data("index", [], "int64")
    weights = [
        oarlock.create_parameter([], "float32", default_initializer=nn.initializer.Constant(n))
        for n in range(30)
    ]
    y = switch_case(index, [lambda each=each: x * each for each in weights])
    (switch,) = (node for node in plan_of(y).flow.nodes if node.blocks)
    assert [len(plan.flow.feeds) for plan in switch.blocks.values()] == [2] * 30
    start(executor)
    static.save_inference_model(tmp_path / "model", [x, index], [y], executor)
    loaded, _, fetches = static.load_inference_model(tmp_path / "model", executor)
    for number in (0, 17, 29):
        assert executor.run(loaded.clone(), {"x": 2.0, "index": number}, fetches) == [2 * number]


def read_in_inner_loop(x, i):
    first = [zero(), oarlock.zeros([8], "float64")]
    return while_loop(lambda j, _: j < 2, lambda j, total: (j + 1, total + x[i]), first)[1]


def read_in_nested_branches(x, i):
    return cond(i % 2 == 0, lambda: cond(i % 4 == 0, lambda: 3 * x[i], lambda: x[i]), lambda: 2 * x[i])


def nothing():
    return oarlock.zeros([8], "float64")


@pytest.mark.parametrize("length", [48, None])
@pytest.mark.parametrize(
    ("read", "slopes"),
    [
        (lambda x, i: cond(i % 2 == 0, lambda: x[i], nothing), [1, 0]),
        (lambda x, i: cond(i % 2 == 0, lambda: x[i], lambda: 2 * x[i]), [1, 2]),
        (lambda x, i: x[i] + cond(i % 2 == 0, lambda: x[i], nothing) + x[i], [3, 2]),
        (lambda x, i: x[i] + 2 * x[47 - i], [3]),
        (lambda x, i: switch_case(i % 12, [lambda n=n: n * x[i] for n in range(12)]), range(12)),
        (lambda x, i: switch_case(i % 12, [lambda: x[i], *[nothing] * 11]), [1, *[0] * 11]),
        (lambda x, i: cond(i % 2 == 0, lambda: embedding(i, x, sparse=x.shape[0] == 48), nothing), [1, 0]),
        (read_in_nested_branches, [3, 2, 1, 2]),
        (read_in_inner_loop, [2]),
    ],
    ids=["one branch", "both", "beside", "twice", "switch", "one of many", "embedding", "nested", "loop"],
)
def test_the_gradient_of_a_row_that_a_loop_reads_costs_a_row(place, length, read, slopes):
    x = static.data("x", [length, 8], "float64")
    x.stop_gradient = False
    _, total = while_loop(lambda i, _: i < 48, lambda i, y: (i + 1, y + read(x, i)), [zero(), nothing()])
    (slope,) = static.gradients(total.sum(), x)
    assert most_elements_written(kernels_in_bodies(plan_of(slope))) == 8
    (found,) = static.Executor(place).run(feed={"x": np.ones((48, 8))}, fetch_list=[slope])
    assert_array_equal(found, np.resize(slopes, 48)[:, None] * np.ones(8))


def test_the_gradient_of_many_branches_that_share_weights_in_pairs_grows_with_their_number(executor):
    x, index = static.data("x", [], "float32"), static.data("index", [], "int64")
    weights = [
        oarlock.create_parameter([], "float32", default_initializer=nn.initializer.Constant(n))
        for n in range(41)
    ]
    y = switch_case(index, [lambda n=n: x * weights[n] * weights[n + 1] for n in range(40)])
    slopes = static.gradients(y + weights[4], weights)
    assert sum(len(block.ops) for block in static.default_main_program().blocks) < 30 * 40
    start(executor)
    for number, taken in [(3, 3), (39, 39), (-5, 39)]:
        expected = np.zeros(41)
        expected[taken : taken + 2] = 2 * (taken + 1), 2 * taken
        expected[4] += 1
        assert_array_equal(executor.run(feed={"x": 2.0, "index": number}, fetch_list=slopes), expected)
