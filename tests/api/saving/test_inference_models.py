"""Saving a program with its parameters, and building it again from the file."""

import copy
import json
import math
from unittest import mock

import numpy as np
import pytest

import oarlock
from oarlock import nn, ops, static
from oarlock.graph.definition import DEFINITIONS
from oarlock.graph.files.container import read_file, write_file
from oarlock.graph.ops.loops import append_scan
from oarlock.graph.sizes import SymbolicSize
from support.op_table import ROWS, build

X = np.linspace(-1, 2, 12, dtype="float32").reshape(4, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.oarlock"


def round_trip(executor, path, feeds, fetches, *fed, **options):
    """Checks that a loaded model gives the bits of the test clone, and returns the last results."""
    executor.run(static.default_startup_program())
    static.save_inference_model(path, feeds, fetches, executor, **options)
    original = options.get("program") or static.default_main_program().clone(for_test=True)
    with static.scope_guard(scope := static.Scope()):
        program, names, targets = static.load_inference_model(path, executor)
    assert names == [each.name for each in feeds]
    assert [(each.shape, each.dtype, each.kind) for each in targets] == [
        (each.shape, each.dtype, each.kind) for each in fetches
    ]
    for values in fed:
        feed, runs = dict(zip(names, values, strict=True)), []
        for arguments in [(original, feed, fetches), (program, feed, targets, "feed", "fetch", scope)]:
            oarlock.seed(1)
            runs.append(executor.run(*arguments))
        assert [(each.shape, each.tobytes()) for each in runs[1]] == [
            (each.shape, each.tobytes()) for each in runs[0]
        ]
    return runs[1]


def define(name):
    members = {"name": name, "infer_meta": lambda self, x, **_: x}
    ops.define_op(type("Custom", (ops.OpDefinition,), members))
    ops.register_kernel(name, ["cpu"])(lambda context, out, x, **_: x + 1)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_each_row_of_the_op_table_survives(row, path):
    built = build(row, row.cases[:3], row.dtypes[0], unknown_sizes=True)
    feeds = [built.program.global_block().var(name) for name in built.feed]
    executor, clone = static.Executor(mode="reference"), built.program.clone(for_test=True)
    round_trip(executor, path, feeds, built.fetches, built.feed.values(), program=clone)


def test_training_is_cut_away_and_an_unused_feed_is_kept(executor, path):
    x, label, spare = static.data("x", [None, 3]), static.data("label", [None, 2]), static.data("spare", [1])
    y = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1D(2), nn.Dropout())(x)
    loss = nn.functional.mse_loss(y, label)
    oarlock.optimizer.Adam().minimize(loss)
    round_trip(executor, path, [spare, x], [y, x], ([1], X), ([1], X[:0]))
    assert {name.partition(".")[0] for name in static.load_program_state(path)} == {
        "linear_0",
        "batch_norm1d_0",
    }
    with pytest.raises(ValueError, match=r"need 'label': op .* reads it \(added at .*test_inference_models"):
        static.save_inference_model(path, [x], [loss], executor)


def test_a_computed_variable_may_be_a_feed(executor, path):
    first, second = oarlock.split(static.data("x", [None, 3]) * 2, [1, 2], axis=1)
    total = first + second
    (result,) = round_trip(executor, path, [first, second], [total], (X[:, :1], X[:, 1:]))
    np.testing.assert_array_equal(result, X[:, :1] + X[:, 1:])
    # The op that computed the feed stays, for its other result.
    x = static.default_main_program().global_block().var("x")
    (result,) = round_trip(executor, path, [x, first], [total], (X, X[:, :1]))
    np.testing.assert_array_equal(result, X[:, :1] + X[:, 1:] * 2)


def test_a_gradient_may_be_a_result(executor, path):
    x = static.data("x", [None, 3])
    x.stop_gradient = False
    program = static.default_main_program()
    (result,) = round_trip(executor, path, [x], static.gradients(x * x, x), [X], program=program)
    np.testing.assert_array_equal(result, 2 * X)


def test_state_that_the_model_reads_moves_on(executor, path):
    counter = static.create_global_var([1], 0, "int64", persistable=True)
    seen, noise = counter * 10, oarlock.rand([3])
    oarlock.assign(counter + 1, counter)
    executor.run(static.default_startup_program())
    static.save_inference_model(path, [], [seen, noise], executor)
    with static.scope_guard(static.Scope()):
        program, _, targets = static.load_inference_model(path, executor)
        first, second = (executor.run(program, fetch_list=targets) for _ in range(2))
    assert (first[0], second[0]) == (0, 10)
    assert (first[1] != second[1]).all()


def test_nested_branches_and_loops_that_write_outer_variables(executor, path):
    x, count = static.data("x", [None, 3]), static.data("count", [], "int64")
    shape, visits = oarlock.shape(x), oarlock.zeros([], "int64")

    def body(step, rows):
        def odd():
            oarlock.assign(visits + 1, visits)
            return (x * 2).flatten().reshape(shape)

        return [step + 1, oarlock.concat([rows, static.nn.cond(step % 2 == 1, odd, lambda: -x)])]

    _, rows = static.nn.while_loop(lambda step, _: step < count, body, [oarlock.zeros([], "int64"), x])
    results = round_trip(executor, path, [x, count], [rows, visits], (X[:1], 0), (X, 3))
    np.testing.assert_array_equal(results[0], np.concatenate([X, -X, 2 * X, -X]))
    assert results[1] == 1


def test_an_lstm(executor, path):
    x = static.data("x", [None, None, 3])
    y, (_, cell) = nn.LSTM(3, 2, direction="bidirect")(x)
    round_trip(executor, path, [x], [y, cell], [X.reshape(2, 2, 3)], [X.reshape(1, 4, 3)])


def test_lod_feeds_devices_and_name_scopes(executor, path):
    ids = static.data("ids", [None, 1], "int64", lod_level=1)
    with static.device_guard("cpu"), static.name_scope("lookup"):
        rows = static.nn.embedding(ids, [5, 3])
    pooled = static.nn.sequence_pool(oarlock.tanh(rows), "sum")
    fed = oarlock.create_lod_tensor(np.array([[1], [4], [0]]), [[2, 1]], oarlock.CPUPlace())
    round_trip(executor, path, [ids], [pooled], [fed])
    program, _, _ = static.load_inference_model(path, executor)
    marks = [
        [(op.type, op.device, op.name_scope) for op in each.global_block().ops]
        for each in (program, static.default_main_program())
    ]
    assert marks[0] == marks[1]
    assert marks[0][0][1:] == ("cpu", "lookup")


def test_a_loaded_model_trains_as_the_original_does(executor, path):
    x = static.data("x", [None, 3])
    layer = nn.Linear(3, 3, oarlock.ParamAttr(learning_rate=0.5), oarlock.ParamAttr(trainable=False))
    _, looped = static.nn.while_loop(
        lambda step, _: step < 2, lambda step, y: [step + 1, layer(y)], [oarlock.zeros([], "int64"), x]
    )
    y = looped * looped.detach()
    round_trip(executor, path, [x], [y], [X])

    def losses(program, result):
        with static.program_guard(program, startup := static.Program()):
            loss = result.mean()
            oarlock.optimizer.SGD(0.1).minimize(loss)
        executor.run(startup)
        return [float(executor.run(program.clone(), {"x": X}, [loss])[0]) for _ in range(2)]

    expected = losses(static.default_main_program(), y)
    program, _, (result,) = static.load_inference_model(path, executor)
    assert [each.trainable for each in program.all_parameters()] == [True, False]
    assert losses(program, result) == expected
    assert expected[1] != expected[0]


def test_loading_never_overwrites_the_weights_of_another_model(tmp_path):
    x, executor = static.data("x", [None, 3]), static.Executor(mode="reference")
    y, main = x * static.create_parameter([3], "float32", name="w"), static.default_main_program()
    for factor in (1, 2, 3):
        static.set_program_state(main, {"w": np.full(3, factor, "float32")})
        static.save_inference_model(tmp_path / str(factor), [x], [y], executor)
    models = [*(static.load_inference_model(tmp_path / name) for name in "12"), (main, ["x"], [y])]
    assert [program.all_parameters()[0].name for program, _, _ in models] == ["w@1", "w@2", "w"]
    for factor, (program, _, fetches) in enumerate(models, 1):
        np.testing.assert_array_equal(executor.run(program, {"x": X}, fetches)[0], X * factor)


def test_a_custom_op_keeps_its_attributes_and_must_be_defined(path, monkeypatch):
    define("saved_custom")
    attributes = {
        "numbers": (True, 1, 1.0, 2**70 + 1, 0.1, -0.0, math.inf, -math.inf, math.nan, 5e-324),
        "others": (
            None,
            ...,
            "größe",
            "",
            (),
            ((1,), [2]),
            {"float": "inf"},
            oarlock.bfloat16,
            np.float32(0.1),
        ),
        "array": np.arange(6, dtype="int16").reshape(2, 3).T,
    }
    x, executor = static.data("x", [None, 3]), static.Executor()
    round_trip(executor, path, [x], [ops.apply("saved_custom", x, **attributes)], [X])
    (op,) = static.load_inference_model(path, executor)[0].global_block().ops
    assert repr(op.all_attrs()) == repr(attributes)
    monkeypatch.delitem(DEFINITIONS, "saved_custom")
    with pytest.raises(ValueError, match="op 'saved_custom', which is not defined"):
        static.load_inference_model(path, executor)


def test_a_python_function_is_refused_with_its_op_and_line(path):
    x = static.data("x", [None, 3])
    y = static.py_func(np.tanh, x, static.default_main_program().global_block().create_var(shape=[None, 3]))
    with pytest.raises(
        TypeError, match=r"(?s)py_func: its attribute 'function'.*test_inference_models.py:\d+"
    ):
        static.save_inference_model(path, x, y, static.Executor())
    assert not path.exists()


def parts(node, place=()):
    """The path to each part of a document."""
    members = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, member in members:
        yield (*place, key)
        yield from parts(member, (*place, key))


def changed(document, place, value):
    owner = result = copy.deepcopy(document)
    for key in place[:-1]:
        owner = owner[key]
    owner[place[-1]] = value
    return result


@pytest.fixture
def saved(path):
    """The document and tensors of a small model, to write again with a right checksum."""
    x, executor = static.data("x", [None, 3]), static.Executor(mode="reference")
    weight = static.create_parameter([3, 2], "float32", "w")
    y = static.nn.cond(static.data("flag", [], "bool"), lambda: x @ weight, lambda: x[:, :2])
    with static.scope_guard(static.Scope()):
        executor.run(static.default_startup_program())
        static.save_inference_model(path, [x, x.block.var("flag")], y, executor)
    document, tensors = read_file(path)
    del document["sha256"]
    return document, tensors


def test_a_file_that_contradicts_itself_is_refused(path, saved):
    document, tensors = saved
    cond = document["program"]["ops"][0]
    branch = ("program", "ops", 0, "blocks", "true_block")
    nested, deep = {"arguments": [], "ops": [], "results": []}, 0
    for _ in range(101):
        nested = nested | {"ops": [cond | {"inputs": {}, "blocks": {"true_block": nested}}]}
        deep = [deep]
    for place, value, message in [
        (("program", "state", 0, "shape"), [3, 5], r"'w' as float32\[3, 2\]"),
        (("state",), [], "no value for 'w'"),
        ((*branch, "arguments", 1, "shape"), [4, 2], "shape rule. matmul"),
        ((*branch, "ops", 0, "outputs", 0, "dtype"), "int8", "shape rule. matmul.*dtypes differ"),
        ((*branch, "ops", 0, "inputs", "X"), ["x"], "'x' is among the inputs of op matmul"),
        (("program", "ops", 0, "inputs", "Input"), ["x"], "passes 1 inputs to a block of 2"),
        ((*branch, "positions"), [0, 2], r"cannot take inputs \[0, 2\] of 2"),
        ((*branch, "positions"), [0, -1], "cannot take inputs"),
        ((*branch, "positions"), [1], "passes 1 inputs to a block of 2"),
        (("program", "feeds", 0, "shape"), [1] * 65, "65 axes"),
        (("program", "feeds", 0, "shape"), [2**63, 3], "out of range"),
        ((*branch, "ops", 0, "attributes", "transpose_x"), deep, "nests more than 16"),
        (branch, nested, "nest more than 100"),
    ]:
        write_file(path, changed(document, place, value), tensors)
        with pytest.raises(ValueError, match=f"cannot load .*{message}"):
            static.load_inference_model(path, static.Executor())
    assert static.global_scope().local_var_names() == []


def test_any_part_of_a_file_may_be_of_the_wrong_type(path, saved):
    document, tensors = saved
    for place in parts(document):
        write_file(path, changed(document, place, {"pickle": "os.system"}), tensors)
        with pytest.raises(ValueError, match="cannot load"):
            static.load_inference_model(path, static.Executor())
    assert static.global_scope().local_var_names() == []


def test_a_file_cannot_make_size_arithmetic_explode(path):
    def step(_, slices):
        size = slices[0].size
        for _ in range(12):
            size = size + size
        return [], [size]

    x = static.data("x", [0, None])
    sizes = [*append_scan(step, [], [x])[1], *step([], [x.sum(0)])[1]]
    static.save_inference_model(path, [x], sizes, static.Executor())
    document, tensors = read_file(path)
    del document["sha256"]
    write_file(path, json.loads(json.dumps(document).replace('"add"', '"multiply"')), tensors)
    # Twelve squarings of a symbol would be a product of 4,096.
    with mock.patch.object(SymbolicSize, "__mul__", autospec=True, side_effect=SymbolicSize.__mul__) as spy:
        _, _, fetches = static.load_inference_model(path, static.Executor())
    assert [each.shape for each in fetches] == [[0], []]
    assert max(len(factors) for call in spy.call_args_list for factors in call.args[0].terms) <= 2


def test_mistakes_are_explained(tmp_path):
    x, executor, prefix = static.data("x", [None, 3]), static.Executor(), tmp_path / "model"
    for arguments, options, error, message in [
        ((["x"], [x], executor), {}, TypeError, r"must be a static\.Variable"),
        (([x, x], [x], executor), {}, ValueError, "twice"),
        (([x], [], executor), {}, ValueError, "fetch_vars is empty"),
        (([x], [x], x.block.program), {}, TypeError, r"must be a static\.Executor"),
        (([x], [x], executor), {"program": static.Program()}, ValueError, "another program"),
        (([x], [x], executor), {"main_program": None}, TypeError, "unexpected keyword"),
        (([x], [x], executor), {"skip_prune_program": True}, NotImplementedError, "skip_prune_program"),
    ]:
        with pytest.raises(error, match=message):
            static.save_inference_model(prefix, *arguments, **options)
    static.save(x.block.program, prefix)
    with pytest.raises(ValueError, match=r"it is a checkpoint.*static\.load"):
        static.load_inference_model(prefix, executor)
