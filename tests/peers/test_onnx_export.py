"""Exported models, run by ONNX Runtime."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest

import oarlock
from oarlock import nn, static
from oarlock.graph.definition import DEFINITIONS
from oarlock.graph.ops.elementwise import ElementwiseOp
from oarlock.graph.ops.loops import Yield, append_scan, append_while
from oarlock.onnx.exporting import model as exported_model
from oarlock.onnx.exporting.table import REFUSALS, TRANSLATORS
from support.op_table import ROWS, build, gradient_cases

F = nn.functional
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3}
# The rows that cannot be exported, and why.
REFUSED = {
    "uniform_float32": "random",
    "uniform_float64": "random",
    "gaussian": "random",
    "attention_grad": "only the planner",
    "bitcast_to_integers": "BitCast",
    "bitcast_to_floats": "BitCast",
    "sparse_embedding": "SelectedRows",
    "split_along_tensor": "axis as a number",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@functools.cache
def session_options():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return options


def opened(path):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, session_options())


def assert_same(actual, expected, label=""):
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        tolerance = TOLERANCES.get(wanted.dtype.name)
        message = f"{label} result {number}"
        if tolerance is None:
            np.testing.assert_array_equal(found, wanted, message, strict=True)
        else:
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=message, strict=True)


def reference(program, feed, fetches):
    return static.Executor(mode="reference").run(program, feed, fetches)


def check(path, fetches, *feeds, reimports=True, **options):
    """ONNX Runtime, and our own import, give what the default program's clone for testing does."""
    oarlock.onnx.export(path, list(feeds[0]), fetches, **options)
    session, program = opened(path), static.default_main_program().clone(for_test=True)
    again, _, outputs = oarlock.onnx.load(path) if reimports else [None] * 3
    for feed in feeds:
        expected = reference(program, feed, fetches)
        assert_same(session.run(None, feed), expected)
        if reimports:
            assert_same(reference(again, feed, outputs), expected, "imported again")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def start():
    oarlock.seed(1)
    reference(static.default_startup_program(), None, None)


def table_programs(row):
    """Unknown sizes and special values in several dtypes; and if sizes matter, known ones and a gradient."""
    first, known = row.dtypes[0], build(row, row.cases[:4], row.dtypes[0])
    is_elementwise = all(isinstance(op.definition, ElementwiseOp) for op in known.program.global_block().ops)
    if not is_elementwise:
        yield "known sizes", known
    yield "unknown sizes", build(row, [*row.cases, *row.specials(first)], first, unknown_sizes=True)
    if row.order and not is_elementwise:
        yield "gradient", build(row, gradient_cases(row)[:2], "float32", unknown_sizes=True, order=1)
    for dtype in [each for each in ("int64", "int8", "bool", "uint32", "uint64") if each in row.dtypes[1:]]:
        yield dtype, build(row, row.specials(dtype) or row.cases[:1], dtype, unknown_sizes=True)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_op_table(row, path):
    for label, built in table_programs(row):
        with static.program_guard(built.program):
            # ONNX Runtime cannot hand bfloat16 to NumPy, and a clone keeps only gradients that are read.
            fetches = [each.astype("f" if each.dtype == "bfloat16" else each.dtype) for each in built.fetches]
        try:
            oarlock.onnx.export(path, list(built.feed), fetches, program=built.program)
        except NotImplementedError as error:
            assert REFUSED.get(row.name, "no refusal") in str(error)
            continue
        expected = reference(built.program.clone(for_test=True), built.feed, fetches)
        assert_same(opened(path).run(None, built.feed), expected, label)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_integers_keep_their_order(dtype, path):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (3, 37), dtype, endpoint=True)
    x, index = static.data("x", [3, 37], values.dtype), np.arange(37)[None].repeat(3, 0) % 5
    fetches = [
        *(oarlock.sort(x), oarlock.topk(x, 4)[0], oarlock.searchsorted(oarlock.sort(x[0]), x)),
        *(x.max(1), x.argmin(1), x.sum(1), x.prod(1), oarlock.cumsum(x, 1), oarlock.cummax(x, 1)[0]),
        *(
            oarlock.maximum(x, x[0]),
            oarlock.sign(x),
            x % x[0],
            x // 7,
            oarlock.tril(x),
            F.pad(x, [0, 0, 1, 1]),
        ),
        *(oarlock.put_along_axis(x, index, x, 1, kind) for kind in ("add", "amax")),
    ]
    check(path, fetches, {"x": values})


def test_every_op_is_translated_or_has_a_reason():
    """Optimizers are in no inference program, and the other three families take LoD or SelectedRows."""
    families = {name: type(each).__module__ for name, each in DEFINITIONS.items()}
    left = {families[name] for name in families.keys() - TRANSLATORS.keys() - REFUSALS.keys()}
    built_in = {each.rpartition(".")[2] for each in left if each.startswith("oarlock.")}
    assert built_in == {"optimizers", "rows", "sequences", "sparse"}


@pytest.mark.parametrize("opset_version", [14, 18, 23])
def test_a_trained_residual_network(path, opset_version):
    image, label = static.data("image", [None, 3, None, None]), static.data("label", [None], "int64")
    stem = nn.Sequential(nn.Conv2D(3, 4, 3, 2, 1), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(3, 2, 1))(image)
    block = nn.Sequential(nn.Conv2D(4, 4, 3, padding="SAME", groups=2), nn.BatchNorm2D(4), nn.Hardswish())
    features = F.relu(stem + block(stem))
    mask = F.interpolate(nn.Conv2DTranspose(4, 1, 2, 2)(features), scale_factor=2, mode="bilinear")
    scores = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 5))(features)
    oarlock.optimizer.SGD(0.1).minimize(F.cross_entropy(scores, label))
    start()
    reference(None, {"image": normal(2, 3, 9, 9), "label": np.array([1, 4])}, None)
    feeds = ({"image": normal(*shape)} for shape in [(2, 3, 16, 16), (1, 3, 9, 22)])
    check(path, [F.softmax(scores), mask], *feeds, opset_version=opset_version)


@pytest.mark.parametrize("opset_version", [14, 18, 23])
def test_a_transformer(path, opset_version):
    ids = static.data("ids", [None, None], "int64")
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
    mask = (ids != 0).unsqueeze([1, 2])
    result = nn.TransformerEncoder(layer, 2)(nn.Embedding(11, 8, padding_idx=0)(ids), mask)
    start()
    feeds = ({"ids": np.array(each)} for each in ([[3, 4, 0], [10, 2, 1]], [[5]]))
    check(path, [result], *feeds, opset_version=opset_version)


def test_a_bidirectional_lstm(path):
    x, lengths = static.data("x", [None, None, 3]), static.data("lengths", [None], "int64")
    outputs, state = nn.LSTM(3, 4, 2, direction="bidirect", dropout=0.5)(x, sequence_length=lengths)
    start()
    feeds = [
        {"x": normal(2, 5, 3), "lengths": np.array([5, 2])},
        {"x": normal(3, 1, 3), "lengths": np.array([1, 0, 1])},
    ]
    check(path, [outputs, *state], *feeds)


def test_a_loop_that_generates(path):
    prompt, limit = static.data("prompt", [None, None], "int64"), static.data("limit", [], "int64")
    embedding, head = nn.Embedding(7, 4), nn.Sequential(nn.Dropout(), nn.BatchNorm1D(4), nn.Linear(4, 7))

    def step(tokens):
        token = head(embedding(tokens).mean(1)).argmax(-1, keepdim=True)
        is_repeat = (token == tokens[:, -1:]).all()
        return [
            oarlock.concat([tokens, static.nn.cond(is_repeat, lambda: (token + 1) % 7, lambda: token)], 1)
        ]

    (tokens,) = static.nn.while_loop(lambda tokens: oarlock.shape(tokens)[1] < limit, step, [prompt])
    start()
    given = [([[1, 2], [3, 4]], 7), ([[5]], 4), ([[1, 2, 3]], 0)]
    check(path, [tokens], *({"prompt": np.array(each), "limit": np.array(count)} for each, count in given))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_any_length(path, reverse):
    x, first = static.data("x", [None, None, 2]), static.data("first", [None, 2])

    def step(state, slices):
        following = oarlock.tanh(state[0] + slices[0])
        return [following], [following * 2]

    last, stacked = append_scan(step, [first], [x], reverse)
    feeds = ({"x": normal(length, 3, 2), "first": normal(3, 2)} for length in (4, 0))
    check(path, [*last, *stacked], *feeds, reimports=False)


def test_a_stack_of_growing_values_and_the_gradient_of_its_loop(path):
    x = static.data("x", [None])
    x.stop_gradient = False

    def body(carried):
        longer = oarlock.concat([carried[0], oarlock.sin(carried[0][:1] * carried[0][-1:])])
        return Yield([longer], [longer], longer.size < 5)

    (last,), (stack,) = append_while(x.size < 5, body, [x])
    (gradient,) = static.gradients([(last * last).sum()], [x])
    feeds = ({"x": normal(length)} for length in (2, 6))
    check(path, [last, stack, gradient + 0], *feeds, reimports=False)


def test_sizes_that_are_fed(path):
    x, sizes = static.data("x", [None, None, None]), static.data("sizes", [3], "int32")
    shapes = [
        ((2, 3, 4), [4, 0, -1]),
        ((2, 3, 4), [3, 2, 4]),
        ((0, 3, 4), [0, -1, 2]),
        ((2, 0, 4), [0, 8, 0]),
    ]
    feeds = ({"x": normal(*shape), "sizes": np.array(each, "int32")} for shape, each in shapes)
    check(path, [x.reshape(sizes)], *feeds, reimports=False)


def test_slices_follow_python(path):
    x, bounds = static.data("x", [None]), static.data("bounds", [3], "int64")
    oarlock.onnx.export(path, [x, bounds], x[bounds[0] : bounds[1] : bounds[2]])
    session, edges = opened(path), (-9, -4, -1, 0, 2, 4, 2**63 - 1)
    for array in (normal(4), normal(0)):
        for each in ((first, last, step) for first in edges for last in edges for step in (1, -1, 3, -2)):
            assert_same(
                session.run(None, {"x": array, "bounds": np.array(each)}), [array[slice(*each)]], each
            )


def test_names_and_sizes_are_kept(path):
    x, unused = static.data("in/x:0", [None, 3]), static.data("unused", [None], "int64")
    layer = nn.Linear(3, 2)
    y = layer(x)
    start()
    oarlock.onnx.export(path.with_suffix(""), [x, unused], [y, x, layer.bias, y], static.Executor())
    session = opened(path)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [
        ("in/x:0", ["in/x:0_0", 3]),
        ("unused", ["unused_0"]),
    ]
    assert [each.name for each in session.get_outputs()] == [y.name, x.name, layer.bias.name, f"{y.name}_1"]
    assert session.get_outputs()[0].shape == ["in/x:0_0", 2]
    assert layer.weight.name in [each.name for each in onnx.load(path).graph.initializer]


def test_a_computed_variable_can_be_the_feed_and_a_feed_can_be_overwritten(path):
    x = static.data("x", [None, 3])
    hidden = x * 2
    result = hidden + 1
    result[:, 0] = 5
    check(path, [result], {hidden.name: normal(2, 3)})
    oarlock.assign(x + 1, x)
    check(path, [x], {"x": normal(2, 3)})


def test_everything_that_cannot_be_exported_is_listed_with_its_line(path):
    path.write_bytes(b"earlier")
    x, rows = static.data("x", [1, 1, 4, 4], "float64"), static.data("rows", [None, 2], lod_level=1)
    counter = static.create_global_var([1], 0, "float32", persistable=True, name="counter")
    oarlock.assign(counter + 1, counter)
    noise = static.nn.cond(x.sum() > 0, lambda: oarlock.rand([2]), lambda: oarlock.zeros([2]))
    called = static.py_func(
        np.abs, counter, static.default_main_program().global_block().create_var(shape=[1])
    )
    fetches = [F.conv2d(x, x), noise, called, static.nn.sequence_pool(rows, "sum"), x.astype("int32") & 3]
    start()
    with pytest.raises(NotImplementedError) as caught:
        oarlock.onnx.export(path, [x, rows], fetches, opset_version=17)
    lines = str(caught.value).splitlines()
    for words in (
        "Conv in float64",
        "uniform: ",
        "py_func: ",
        "sequence_pool: ",
        "=18",
        "write to 'counter'",
    ):
        assert any(words in line and f"{__file__}:" in line for line in lines), words
    assert path.read_bytes() == b"earlier"


def test_bad_arguments(path):
    x = static.data("x", [2])
    y = nn.Linear(2, 2)(x)
    for error, words, arguments, options in [
        (ValueError, "from 14 to 23", (x, y), {"opset_version": 11}),
        (ValueError, "fetch_vars is empty", (x, []), {}),
        (ValueError, "missing from feed_vars", ([], y), {}),
        (ValueError, "twice", ([x, x], y), {}),
        (TypeError, "must be a static.Program", (x, y), {"program": 3}),
        (RuntimeError, "Run the startup program", (x, y), {}),
    ]:
        with pytest.raises(error, match=words):
            oarlock.onnx.export(path, *arguments, **options)
    assert not list(path.parent.iterdir())


def test_large_weights_go_beside_the_model_and_a_failed_export_changes_nothing(path, monkeypatch):
    monkeypatch.setattr(exported_model, "MOST_BYTES", 4000)
    x, layers = static.data("x", [None, 30]), [nn.Linear(30, 30), nn.Linear(30, 30)]
    y, feed = layers[1](layers[0](x)), {"x": normal(2, 30)}
    start()
    check(path, [y], feed)
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    assert len(before) == 2 and len(before[path]) < 4000

    def fill_the_disk(target, pieces):
        if target == path:
            raise OSError("no space")
        replace_file(target, pieces)

    static.global_scope().find_var(layers[0].weight.name).get_tensor().set(normal(30, 30), oarlock.CPUPlace())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        replace_file = exported_model.replace_file
        patch.setattr(exported_model, "replace_file", fill_the_disk)
        oarlock.onnx.export(path, x, y)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before
    check(path, [y], feed)
    assert set(path.parent.iterdir()) & set(before) == {path} and len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize("padding", [1, "SAME"])
def test_a_max_pool_keeps_nan_and_infinities(path, padding):
    lowest, odd = np.finfo("float32").min, normal(2, 8, 6, 7)
    odd[0, :, :3], odd[1, :, :3] = -np.inf, lowest
    odd[0, 0, 0, 0], odd[0, 1, 0, 0], odd[0, 2, 4, 4], odd[1, 3, 5, 6] = np.inf, np.nan, np.nan, np.nan
    pooled = F.max_pool2d(static.data("x", [None, 8, None, None]), 3, 2, padding)
    check(path, [pooled], {"x": odd}, {"x": normal(1, 8, 5, 5)}, {"x": np.full((1, 8, 4, 4), lowest)})


CHECKED = {
    "embedding": (lambda x, ids: F.embedding(ids, x), [-1, 0]),
    "label": (lambda x, ids: F.cross_entropy(x, ids), [-1, 0]),
    "one hot": (lambda x, ids: F.one_hot(ids, 3), [3, 0]),
    "multiplex": (lambda x, ids: oarlock.multiplex([x, x], ids.unsqueeze(1)), [-1, 0]),
    "same shapes": (lambda x, ids: oarlock.add_n([x[:, 0], ids.astype("float32")]), [0]),
    "max of nothing": (lambda x, ids: ids.max(), []),
}


@pytest.mark.parametrize("name", CHECKED)
def test_an_input_that_fails_a_check_fails_in_the_exported_model_too(path, name):
    compute, bad = CHECKED[name]
    result = compute(static.data("x", [None, 3]), static.data("ids", [None], "int64"))
    check(path, [result], {"x": normal(2, 3), "ids": np.array([1, 0])})
    feed = {"x": normal(2, 3), "ids": np.array(bad, "int64")}
    with pytest.raises((IndexError, ValueError)):
        reference(None, feed, [result])
    with pytest.raises(
        onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="out of data bounds"
    ):
        opened(path).run(None, feed)


@pytest.mark.parametrize("row", [row for row in ROWS if row.bad], ids=lambda row: row.name)
def test_the_bad_inputs_of_the_op_table_give_no_result(row, path):
    for bad in row.bad:
        # Most are refused as the program is built. ONNX Runtime's errors share no base class.
        with pytest.raises(Exception):  # noqa: B017
            built = build(row, [bad.case], bad.dtype, unknown_sizes=True)
            oarlock.onnx.export(path, list(built.feed), built.fetches, program=built.program)
            opened(path).run(None, built.feed)


def test_float16_intermediates_stay_in_float32(tmp_path):
    x = static.data("x", [1, 4], "float16")
    squares = x * x
    fetches = [
        squares.T.sqrt().T,
        x * 131072 / 65536,
        oarlock.isinf(squares),
        squares.astype("float16").sqrt(),
    ]
    oarlock.onnx.export(tmp_path / "m.onnx", [x], fetches)
    fed = np.float16([[400, -400, 2, 0]])
    results = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": fed})
    expected = [abs(fed), fed * 2, abs(fed) > 256, np.float16([[np.inf, np.inf, 2, 0]])]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_a_switch_of_400_branches_is_a_shallow_search(path):
    x, index = static.data("x", [None], "float32"), static.data("index", [1], "int32")
    y = static.nn.switch_case(index, {3 * n: lambda n=n: x + n for n in range(400)}, default=lambda: -x)
    oarlock.onnx.export(path, [x, index], [y])
    session = opened(path)
    for number, expected in [(0, 1), (3, 2), (771, 258), (1197, 400), (4, -1), (-3, -1)]:
        assert session.run(None, {"x": np.float32([1]), "index": np.int32([number])}) == [expected]
