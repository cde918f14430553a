"""`static.compare`, on programs in which a fault has been planted, and on correct ones."""

import json
import tracemalloc

import numpy as np
import pytest

import oarlock
from oarlock import nn, ops, static
from oarlock.executor.planner import pipeline
from oarlock.executor.planner.passes.rewrite.driver import RULES
from oarlock.graph.definition import find_definition
from oarlock.nn import functional
from support.random_control_flow import RandomControlFlow
from support.random_graphs import random_graph

X = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")


@ops.define_op
class Faulty(ops.OpDefinition):
    """The identity on the CPU. The simulated device multiplies what is above `threshold` by `factor`."""

    name = "faulty_on_device"

    def infer_meta(self, x, **_):
        return ops.TensorMeta(x.shape, x.dtype)

    def gradient(self, grad, out, x, **_):
        return grad


@ops.define_op
class FaultyGradient(ops.ElementwiseOp):
    name = "faulty_gradient"

    def formula(self, x):
        return x

    def gradient(self, grad, out, x):
        return faulty(grad, 1.01)


ops.register_kernel("faulty_gradient")(lambda context, out, x: x.copy())


@ops.register_kernel("faulty_on_device", ["cpu", "simulated"], ["float32", "int64"])
def faulty_kernel(context, out, x, *, factor, threshold):
    if context.place.is_host:
        return x.copy()
    if factor is None:
        raise ValueError("the device refuses")
    return context.xp.where(x > threshold, x * factor, x)


def faulty(x, factor=2, threshold=-100):
    return ops.apply("faulty_on_device", x, factor=factor, threshold=threshold)


def compared(feed=None, fetch_list=None, place="simulated", **options):
    executors = static.Executor(place), static.Executor("cpu", "reference")
    feed = {"x": X} if feed is None else feed
    return static.compare(static.default_main_program(), feed, *executors, fetch_list, **options)


def start():
    static.Executor(mode="reference").run(static.default_startup_program())


@pytest.fixture
def x():
    return static.data("x", [None, 8])


class Stage(nn.Layer):
    def __init__(self, factor):
        super().__init__()
        self.linear, self.factor = nn.Linear(8, 8), factor

    def forward(self, x):
        return faulty(self.linear(x), self.factor).tanh()


class Stages(nn.Layer):
    def __init__(self, factors):
        super().__init__()
        self.stages = nn.Sequential(*map(Stage, factors))

    def forward(self, x):
        return self.stages(x)


@pytest.mark.parametrize("memory_limit", [1, 1 << 30])
def test_it_names_the_first_variable_with_its_op_layer_and_line(x, memory_limit):
    result = Stages([1, 1.5, 3])(x)
    start()
    found = compared(memory_limit=memory_limit)
    first = found.first
    assert not found and not found.agrees
    assert (first.variable, first.op, first.layer, first.cause) == (
        "faulty_on_device_1.tmp_0",
        "faulty_on_device",
        "stages.1",
        "op",
    )
    assert "ops.apply(" in first.source.text
    assert first.values[0] == pytest.approx(1.5 * first.values[1], rel=1e-4)
    assert [(each.layer, each.error > 1e-3) for each in found.layers(2)] == [
        ("stages.0", False),
        ("stages.1", True),
        ("stages.2", True),
    ]
    assert [each.variable for each in found.outputs] == [result.name]
    for part in (
        "they differ",
        "faulty_on_device_1.tmp_0: float32[4, 8]",
        "test_compare.py:",
        "stages.2.linear",
    ):
        assert part in str(found)
    assert json.loads(json.dumps(found.to_dict()))["first"]["layer"] == "stages.1"


def test_the_tolerance_decides(x):
    faulty(x, 1.0001)
    assert compared() and not compared(tolerance=1e-5)


def test_the_default_tolerance_follows_the_narrowest_float_on_the_way(x):
    wide = static.data("wide", [None, 8], "float64")
    results = [wide.exp(), x.exp(), x.astype("float16").astype("float32").exp(), x.argmax(1)]
    found = compared({"x": X, "wide": X.astype("float64")}, results)
    assert [each.tolerance for each in found.outputs] == [1e-9, 1e-3, 2e-2, 0]


def test_a_fault_in_a_rewrite_is_seen_although_fetching_would_turn_it_off(x, monkeypatch):
    _, attention = RULES["softmax"]

    def wrong_attention(graph, node):
        match = attention(graph, node)
        return match and match._replace(build=lambda *inputs: match.build(*inputs) * 1.1)

    monkeypatch.setitem(RULES, "softmax", [wrong_attention])
    heads = x.reshape([1, 1, -1, 8])
    weights = functional.softmax(oarlock.matmul(heads, heads, transpose_y=True))
    mixed = weights @ heads
    result = mixed.tanh()
    assert compared(fetch_list=[weights, result], place="cpu")
    found = compared(place="cpu")
    assert (found.first.variable, found.first.computed_with) == (mixed.name, ("matmul", "softmax"))
    assert found.hidden == 2


def test_a_fault_that_storing_a_value_hides_is_found(x, monkeypatch):
    place_nodes = pipeline.place_nodes

    def miscompile(flow):
        for node in flow.nodes:
            if node.type == "tanh" and not flow.place.is_host and node.inputs["X"][0] not in flow.fetches:
                node.definition = find_definition("sin")
        place_nodes(flow)

    monkeypatch.setattr(pipeline, "place_nodes", miscompile)
    wrong = ((x + 1).cos() * 3).tanh()
    ((wrong + 2).exp() - 1).abs()
    found = compared()
    assert (found.first.variable, found.first.cause) == (wrong.name, "fusion")


def test_each_write_of_a_variable_is_compared(x):
    y = x + 1
    oarlock.assign(faulty(y), y)
    oarlock.assign(x * 3, y)
    ops.append_op("faulty_on_device", [y], {"factor": 2, "threshold": 0}, [y])
    z = y.exp()
    oarlock.assign(x, y)
    found = compared(fetch_list=[z, y])
    assert (found.first.variable, found.first.write, found.first.writes) == (y.name, 4, 5)
    assert [each.exceeds for each in found.outputs] == [True, False]


def test_a_fed_temporary_replaces_its_ops(x):
    middle = faulty(x)
    result = middle.exp()
    assert compared({middle: X}, [result])


def test_results_whose_inputs_are_not_fed_are_left_out(x):
    hidden = x.exp()
    (hidden - static.data("label", [None, 8])).mean()
    assert [each.variable for each in compared().outputs] == [hidden.name]
    with pytest.raises(ValueError, match="a feed is missing"):
        compared({})


@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_on_one_side(x, factor):
    faulty(x.log(), factor, threshold=0)  # Both sides have the NaNs of the logarithm.
    found = compared()
    assert (found.first.op, found.first.error) == ("faulty_on_device", float("inf"))
    assert found.first.index == tuple(np.argwhere(X > 1)[0])
    json.dumps(found.to_dict(), allow_nan=False)


def test_integers_must_be_equal():
    faulty(static.data("ids", [4], "int64"), threshold=2)
    found = compared({"ids": np.arange(4)}, tolerance=0.5)
    assert (found.first.index, found.first.values) == ((3,), (6, 3))
    assert "1 of 4 elements are unequal" in str(found)


def test_magnified_rounding_counts_only_if_it_reaches_a_result(x):
    steps = faulty(x, 1 - 1e-6).floor()
    flat = (static.Print(steps) * 1e-9 + 1).exp()
    feed = {"x": np.ones((1, 8), "float32")}
    found = compared(feed, [flat])
    assert found.agrees and "only magnify rounding" in str(found)
    found = compared(feed, [steps + 1])
    assert (found.first.variable, found.first.cause) == (steps.name, "rounding")


def test_lod_and_sparse_values():
    ids = static.data("ids", [None, 1], "int64", lod_level=1)
    rows = static.nn.embedding(ids, [10, 8], is_sparse=True)
    pooled = static.nn.sequence_pool(rows.tanh(), "sum")
    (_, gradient), *_ = oarlock.optimizer.SGD(0.1).minimize((pooled * pooled).mean())[1]
    start()
    feed = {"ids": oarlock.fluid.create_lod_tensor(np.array([[1], [3], [1]]), [[2, 1]], oarlock.CPUPlace())}
    found = compared(feed, [rows, gradient])
    assert found.agrees and len(found.outputs) == 2 and gradient.is_selected_rows()
    wrong = faulty(pooled)
    assert compared(feed, [wrong]).first.variable == wrong.name


def training_step(x):
    """It has dropout, a scheduler, and biases whose gradients are only noise, which Adam magnifies."""
    layers = nn.Linear(8, 16), nn.BatchNorm1D(16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 1)
    loss = nn.Sequential(*layers)(x).square().mean()
    scheduler = oarlock.optimizer.lr.ExponentialDecay(0.1, 0.5)
    oarlock.optimizer.Adam(scheduler).minimize(loss)
    return loss, scheduler


def test_a_training_step_agrees_and_changes_no_state(x, place):
    loss, scheduler = training_step(x)
    program, executor = static.default_main_program(), static.Executor(place)

    def train(between):
        oarlock.seed(3)
        scheduler.step(0)
        with static.scope_guard(static.Scope()):
            executor.run(static.default_startup_program())
            losses = []
            for _ in range(2):
                between()
                losses += executor.run(program, {"x": X}, [loss])
                scheduler.step()
            return losses, {name: np.array(each) for name, each in program.state_dict().items()}

    def compare():
        scope = static.global_scope()
        tensors = scope.tensors(scope.local_var_names())
        before = [(each.place, each.version) for each in tensors], str(program)
        found = compared(place=place)
        assert found.agrees, found
        assert "linear_0.w_0" in [each.variable for each in found.updates]
        assert ([(each.place, each.version) for each in tensors], str(program)) == before

    np.testing.assert_equal(train(compare), train(lambda: None))


def test_a_small_fault_in_a_gradient_is_found_among_noise(x):
    training_step(ops.apply("faulty_gradient", nn.Linear(8, 8)(x)))
    start()
    found = compared()
    assert (found.first.op, found.first.role) == ("faulty_on_device", "backward")
    assert any(each.cause == "rounding" for each in found.variables)


def test_an_unseeded_scope_takes_no_key(x):
    noise = x + oarlock.rand([4, 8])
    draws = []
    for between in (compared, list):
        oarlock.seed(5)
        between()
        draws += static.Executor().run(feed={"x": X}, fetch_list=[noise], scope=static.Scope())
    np.testing.assert_array_equal(*draws)
    assert compared() and not static.global_scope().local_var_names()


def test_a_fault_in_an_update_is_found(x):
    total = static.create_global_var([8], 1.0, "float32", persistable=True)
    ops.append_op("faulty_on_device", [total + x.sum(0)], {"factor": 2, "threshold": 0}, [total])
    start()
    assert compared().first.variable == total.name
    np.testing.assert_array_equal(np.array(total.get_value()), np.ones(8))


@pytest.mark.parametrize("factor", [-1, 0, 1, 1.5])
def test_a_wrong_step_is_found_although_the_weight_hardly_moves(x, monkeypatch, factor):
    oarlock.optimizer.SGD(1e-5).minimize(nn.Linear(8, 2)(x).sum())
    start()
    definition = type(find_definition("sgd"))
    lower = definition.lower

    def scaled(self, loops, out, parameter, gradient, rate):
        return lower(self, loops, out, parameter, loops.map(lambda slope: slope * factor, gradient), rate)

    monkeypatch.setattr(definition, "lower", scaled)
    found = compared(place="cpu")
    assert found.agrees if factor == 1 else (found.first.op, found.first.cause) == ("sgd", "op")


def test_it_follows_a_branch_and_a_loop_inside(x):
    def loop():
        def body(count, value):
            return count + 1, faulty(value + 1, threshold=3.5) * 1

        return static.nn.while_loop(lambda count, _: count < 6, body, [oarlock.zeros([], "int64"), x])[1]

    static.nn.cond(x.sum() > 0, lambda: faulty(x), loop)
    found = compared({"x": np.zeros((1, 8), "float32")})
    assert found.first.op == "cond"
    assert [(each.block, each.first.op) for each in (found.inside, found.inside.inside)] == [
        ("false_block", "while"),
        ("iteration 3", "faulty_on_device"),
    ]
    assert "inside it, in iteration 3:" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["inside"]["block"] == "false_block"


def test_a_py_func_is_called_as_often_as_in_one_run_and_nothing_is_printed(x, capsys):
    calls = []

    def counted(array):
        calls.append(None)
        return array * len(calls)

    def called(value):
        out = static.default_main_program().current_block().create_var(shape=[None, 8])
        return static.py_func(counted, static.Print(value), out)

    first = called(x)
    static.nn.while_loop(
        lambda n, _: n < 2, lambda n, y: (n + 1, called(y)), [oarlock.zeros([], "int64"), first]
    )
    assert compared(memory_limit=1)
    assert len(calls) == 3 and not capsys.readouterr().out


def test_a_py_func_that_raises_is_called_once(x):
    calls = []

    def refuse(array):
        calls.append(None)
        raise ValueError("no")

    static.py_func(refuse, x, static.default_main_program().global_block().create_var(shape=[None, 8]))
    with pytest.raises(ValueError, match="no"):
        compared()
    assert len(calls) == 1


def test_it_follows_a_recurrent_layer_to_the_step():
    class Cell(nn.SimpleRNNCell):
        def forward(self, inputs, states=None):
            return super().forward(faulty(inputs, threshold=5), states)

    nn.RNN(Cell(8, 4), is_reverse=True)(static.data("steps", [1, None, 8]))
    start()
    steps = np.zeros((1, 6, 8), "float32")
    steps[0, [1, 3]] = 6
    inside = compared({"steps": steps / np.float32([1, *[100] * 7])}, tolerance=1e-5).inside
    assert (inside.block, inside.first.op) == ("iteration 3", "faulty_on_device")


def test_collectives_are_refused(x):
    ops.apply("all_reduce", x, reduction="sum", label=("x",))
    with pytest.raises(NotImplementedError, match="the collective all_reduce"):
        compared()


def test_an_error_on_one_side_is_a_difference(x):
    faulty(x, None)
    found = compared()
    assert not found and found.failures[1] is None and isinstance(found.failures[0], ValueError)
    assert "only compiled mode on simulated:0 fails:\n  ValueError: faulty_on_device: the device" in str(
        found
    )
    assert "the device refuses" in found.to_dict()["failures"][0]


def test_memory_stays_near_its_limit(x):
    feed, value = {"x": np.ones((1 << 15, 8), "float32")}, x  # 1 MiB
    for _ in range(40):
        value = value.sin()
    executor = static.Executor("cpu", "reference")
    tracemalloc.start()
    try:
        found = static.compare(static.default_main_program(), feed, executor, executor, memory_limit=10 << 20)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found.variables) == 40 and peak < 25 << 20  # All at once would be 80 MiB.


def test_the_text_fits_a_screen(x):
    Stages([1] * 100)(x)
    start()
    found = compared()
    assert len(str(found).splitlines()) < 36 and "stages.0 to stages.4" in str(found)
    assert len(found.text(depth=2).splitlines()) > 100


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_raise_no_false_alarm(seed, place):
    graph, reference = random_graph(seed, writes_windows=True), static.Executor("cpu", "reference")
    executors = static.Executor(place), reference
    assert static.compare(
        graph.program, graph.feeds[0], *executors, graph.fetches, scope=graph.start(reference)
    )
    if seed < 2:
        flow = RandomControlFlow(seed)
        static.gradients(sum(each.sin().sum() for each in flow.results), [flow.x, *flow.weights])
        start()
        assert compared(flow.feed(3), place=place)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tolerance": -1}, ValueError, "tolerance must be"),
        ({"tolerance": float("nan")}, ValueError, "tolerance must be"),
        ({"memory_limit": 0}, ValueError, "memory_limit must be"),
        ({"tolerance": "1e-3"}, TypeError, "tolerance must be a number, but it is '1e-3'"),
        ({"memory_limit": "1GB"}, TypeError, "memory_limit must be a number, but it is '1GB'"),
        ({"memory_limit": None}, TypeError, "memory_limit must be a number, but it is None"),
        ({"scope": {}}, TypeError, "scope must be"),
        ({"fetch_list": ["nothing"]}, ValueError, "cannot fetch 'nothing'"),
        ({"fetch_list": []}, ValueError, "nothing to compare"),
        ({"feed": {"x": X[0]}}, ValueError, "feed 'x' has shape"),
    ],
)
def test_mistakes(x, options, error, message):
    x.exp()
    with pytest.raises(error, match=message):
        compared(**options)


def test_the_text_escapes_names(x):
    nn.Sequential(("two\nlines\x1b[2J", nn.Linear(8, 8)), ("last", Stages([2])))(x)
    with static.name_scope("red\x1b[31m"):
        faulty(x)
    start()
    found = compared()
    for text in (str(found), found.text(depth=1)):
        assert "two\\nlines\\x1b[2J" in text and "\x1b" not in text


def test_the_top_level_is_not_counted_in_a_run_of_layers(x):
    for number in range(30):
        with static.name_scope(f"part_{number}"):
            x = x.tanh()
        x = x.sin()
    rows = [line.split() for line in str(compared()).partition("error by layer")[2].splitlines()[1:]]
    assert rows[0][:4] == ["part_0", "to", "part_1", "2"] and rows[-1][:3] == ["(top", "level)", "30"]
