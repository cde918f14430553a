"""Loading ONNX files: what becomes of their weights and sizes, and how bad ones are refused."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import oarlock
from oarlock import static
from oarlock.graph.sizes import is_static
from oarlock.importing.problems import ModelError, UnsupportedModelError
from oarlock.onnx import backend
from support.onnx_models import NESTED, SIZES, function_of, model_of
from support.onnx_mutations import sound_models

WEIGHTS = np.arange(6, dtype="float32").reshape(3, 2)
X = np.float32([[1, -2, 3], [0, 1, 0.5]])


def linear(weights=WEIGHTS):
    return model_of("linear (float[N, 3] x) => (float[N, 2] y) { y = MatMul (x, w) }", w=weights)


def unary(body, *functions, **options):
    return model_of(" ".join([f"g (float[N, 3] x) => (float[N, 3] y) {{ {body} }}", *functions]), **options)


@pytest.fixture
def load(tmp_path):
    def write_and_load(model, **options):
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return oarlock.onnx.load(path, **options)

    return write_and_load


def run(loaded, *arrays, executor=None):
    program, feeds, fetches = loaded
    executor = executor or static.Executor(oarlock.CPUPlace(), mode="reference")
    return executor.run(program, dict(zip(feeds, arrays, strict=True)), fetches)


def test_values_keep_their_names(load, executor):
    program, feeds, fetches = load(unary("inner = Neg (x) y = Relu (inner)"))
    assert (feeds, [each.name for each in fetches]) == (["x"], ["y"])
    np.testing.assert_array_equal(executor.run(program, {"x": X}, ["inner"])[0], -X)


def test_two_models_with_the_same_names_keep_their_own_weights(load, executor):
    first, second = load(linear()), load(linear(-WEIGHTS))
    np.testing.assert_allclose(run(first, X, executor=executor)[0], X @ WEIGHTS)
    np.testing.assert_allclose(run(second, X, executor=executor)[0], X @ -WEIGHTS)


def test_fine_tuning_moves_the_weights_but_not_the_statistics(load, executor):
    text = """g (float[N, 3] x) => (float[N, 2] y) {
        a = BatchNormalization (x, scale, bias, mean, variance)
        y = Gemm (a, w)
    }"""
    ones = np.ones(3, "float32")
    program, _, (y,) = load(model_of(text, w=WEIGHTS, scale=ones, bias=ones, mean=ones, variance=ones))
    with static.program_guard(program, startup := static.Program()):
        loss = oarlock.mean(y**2)
        oarlock.optimizer.Adam(0.1).minimize(loss)
    executor.run(startup)
    losses = [executor.run(program, {"x": X}, [loss])[0] for _ in range(40)]
    assert losses[-1] < losses[0] / 10
    w, scale, mean, variance = executor.run(program, {"x": X}, ["w", "scale", "mean", "variance"])
    assert not np.allclose(w, WEIGHTS) and not np.allclose(scale, 1)
    np.testing.assert_array_equal([mean, variance], [ones, ones])


def test_arithmetic_on_sizes_keeps_them_known(load):
    _, _, (heads, wide, flat, others) = load(model_of(SIZES))
    n, t = heads.meta.shape[:2]
    assert (heads.shape, wide.shape) == ([-1, -1, 2, 4], [-1, 1, -1, 8])
    assert flat.meta.shape == (n * t * 8,)
    assert others.meta.contents is not None


def test_pads_that_are_reordered_as_a_matrix_stay_sizes(load):
    """As PyTorch exports `pad(x, [n, 1, 0, 2])`."""
    text = """g (float[N, 3] x) => (float[A, B] y) {
        n = Shape <end = 1> (x)
        given = Concat <axis = 0> (n, rest)
        pairs = Reshape (given, two_columns)
        backwards = Slice (pairs, minus, front, zero, minus)
        sides = Transpose (backwards)
        pads = Reshape (sides, minus)
        y = Pad (x, pads)
    }"""
    lists = {"rest": [1, 0, 2], "two_columns": [-1, 2], "minus": [-1], "front": [1 - 2**63], "zero": [0]}
    loaded = program, _, fetches = load(model_of(text, **{name: np.int64(v) for name, v in lists.items()}))
    assert str(static.plan(program, oarlock.CPUPlace(), fetches)).count("segment on") == 1
    np.testing.assert_array_equal(run(loaded, X)[0], np.pad(X, [(0, 2), (2, 1)]), strict=True)


def test_a_real_signal_may_lack_its_last_axis(load):
    text = "g (float[N, 3] x) => (float[N, 2, 2, 2] y) { y = STFT (x, step, , length) }"
    (y,) = run(load(model_of(text, step=np.array(1), length=np.array(2))), X)
    expected = np.fft.rfft(np.stack([X[:, :2], X[:, 1:]], 1))
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], expected, atol=1e-6)


@pytest.mark.parametrize("opset", [11, 22])
def test_ceil_mode_adds_no_window_that_is_wholly_outside(load, opset):
    pool = "y = AveragePool <kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1> (x)"
    image = np.arange(42, dtype="float32").reshape(1, 1, 6, 7)
    (y,) = run(load(model_of(f"g (float[1, 1, H, W] x) => (float[] y) {{ {pool} }}", opset)), image)
    np.testing.assert_array_equal(y, image[..., ::2, ::2], strict=True)


def test_shapes_and_constants_fix_inputs(load):
    model = model_of(
        "g (float[N, M] x, int64[1] axes) => (float[K] y) { y = ReduceSum <keepdims = 0> (x, axes) }"
    )
    with pytest.raises(UnsupportedModelError, match=r"axes known only at run time.*\['axes'\].*constants="):
        load(model)
    with pytest.raises(ValueError, match=r"no input 'axis' \(did you mean 'axes'"):
        load(model, constants={"axis": np.array([1])})
    loaded = load(model, shapes={"x": [2, 3]}, constants={"axes": np.array([1])})
    assert is_static(loaded[2][0].meta.shape)
    np.testing.assert_allclose(run(loaded, X)[0], X.sum(1))


def test_a_setting_that_takes_much_memory_is_not_computed_at_load(load):
    steps = "".join(f" a{n + 1} = Neg (a{n})" for n in range(20))
    body = f"""a0 = ConstantOfShape <value = int64[1] {{0}}> (size) {steps}
        axis = ReduceMax (a20) y = CumSum (x, axis)"""
    np.testing.assert_allclose(run(load(unary(body, size=np.array([100]))), X)[0], X.cumsum(0))
    with pytest.raises(UnsupportedModelError, match="an axis known only at run time"):
        load(unary(body, size=np.array([2**20])))


def test_the_backend_runs_a_node_for_each_value_of_its_axes():
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    for axis in (0, 1):
        np.testing.assert_allclose(backend.run_node(node, [X, np.array([axis])]).y, X.sum(axis))


def test_a_seeded_dropout_draws_anew_in_each_run_and_alike_in_each_load(load):
    model = unary('y = Dropout <seed = 3> (x, "", training)', training=np.array(True))
    ones = np.ones((50, 3), "float32")
    first, second = ([run(loaded, ones)[0] for _ in range(2)] for loaded in (load(model), load(model)))
    np.testing.assert_array_equal(first, second)
    assert set(np.unique(first)) == {0, 2} and not np.array_equal(*first)


def test_an_even_window_of_lrn_reaches_further_up_than_down(load):
    squares = X**2 + np.pad(X[:, 1:] ** 2, [(0, 0), (0, 1)])
    result = run(load(unary("y = LRN <size = 2, alpha = 1.0, beta = 0.5> (x)")), X)[0]
    np.testing.assert_allclose(result, X / np.sqrt(1 + squares / 2), 1e-6)


def test_nodes_may_come_in_any_order(load):
    np.testing.assert_array_equal(run(load(unary("y = Relu (a) a = Neg (x)")), X)[0], np.maximum(-X, 0))


def test_one_message_lists_all_that_is_unsupported(load):
    body = """
        a = Frobnicate (x)
        b = Frobnicate (a)
        c = Relu <leak = 1> (b)
        d = Gelu <approximate = "cubic"> (x)
        e = Cast <to = 17> (x)
        f = local.Inner (x)
        is_nan = IsNaN (x)
        y = If (is_nan) <then_branch = t () => (float u) { u = Hidden (x) },
                         else_branch = e () => (float v) { v = Cast <to = 8> (x) }>"""
    with pytest.raises(UnsupportedModelError, match=r"model\.onnx.*op Frobnicate \(2 times\)") as caught:
        load(unary(body, function_of("Inner (x) => (y) { y = local.Absent (x) }"), opset=21))
    assert set(caught.value.missing) == {
        "op Frobnicate",
        "op Hidden",
        "op local.Absent",
        "Relu with attribute leak",
        "Gelu with attribute approximate = 'cubic'",
        "Cast with element type float8e4m3fn",
        "Cast with element type string",
    }


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_that_we_cannot_read_is_named(load, opset):
    with pytest.raises(UnsupportedModelError, match=f"opset {opset} "):
        load(unary("y = Relu (x)", opset=opset))


def test_a_refused_model_leaves_the_scope_and_the_default_program_alone(load):
    for body in ("a = MatMul (x, w) y = Frobnicate (a)", "a = MatMul (x, w) y = MatMul (a, w)"):
        with pytest.raises((ModelError, UnsupportedModelError)):
            load(unary(body, w=WEIGHTS))
    assert static.global_scope().find_var("w") is None
    assert not static.default_main_program().global_block().ops


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    content, path = linear().SerializeToString(), tmp_path / "short.onnx"
    # The file ends with the opset of a domain that it does not use.
    for length in range(content.rindex(b"local") - 4):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match=r"cannot load short\.onnx: .*cut short"):
            oarlock.onnx.load(path)


def _doubling(depth):
    calls = "F{0} (x) => (y) {{ a = local.F{1} (x) y = local.F{1} (a) }}"
    functions = [calls.format(level, level + 1) for level in range(depth)]
    return map(function_of, [*functions, f"F{depth} (x) => (y) {{ {'y = Neg (x) ' * 20} }}"])


CONTRADICTIONS = {
    "has a cycle, through (Neg|Relu) node '.', (Neg|Relu) node": ["a = Neg (y) y = Relu (a)"],
    "has a cycle, through Add node 'y'": ["y = Add (x, y)"],
    "Relu node 'y': nothing makes 'a'": ["y = Relu (a)"],
    "nothing makes 'y'": ["a = Relu (x)"],
    "two nodes both make 'y'": ["y = Relu (x) y = Neg (x)"],
    "'x' is defined twice": ["x = Constant <value_float = 1.0> () y = Neg (x)"],
    "Add node 'y': it has the wrong inputs": ["y = Add (x)"],
    "Softmax node 'y': axis 2 is out of range": ["y = Softmax <axis = 2> (x)"],
    "imports no opset for its domain 'other'": ["y = other.Op (x)"],
    "call themselves": ["y = local.F (x)", function_of("F (x) => (y) { y = local.F (x) }")],
    "more than 200,000 nodes": ["y = local.F0 (x)", *_doubling(22)],
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_a_graph_that_makes_no_sense_is_refused(load, message):
    with pytest.raises(ModelError, match=message):
        load(unary(*CONTRADICTIONS[message]))


def test_loops_that_are_traced_again_count_towards_the_limit(load, monkeypatch):
    monkeypatch.setattr("oarlock.onnx.building.MOST_NODES", 25)
    load(model_of(NESTED))
    # The first trace takes the number of rows to stay 2, and finds that it grows.
    with pytest.raises(ModelError, match="loops written out it has more than 25 nodes"):
        load(model_of(NESTED), shapes={"x": [2, 3]})


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([3, 3], "needs 36 bytes, but it has 24"),
        ([2**40, 2**40], "bytes, but it has 24"),
        ([-3, -2], "no negative size"),
        ([6, *[1] * 40], "at most 32 axes"),
    ],
)
def test_sizes_must_agree_with_the_data(load, dims, message):
    model = linear()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelError, match=f"initializer 'w': .*{message}"):
        load(model)


def with_external_data(path, location, **entries):
    tensor = (model := linear()).graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_is_read_from_its_offset(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "weights").write_bytes(b"abc" + WEIGHTS.tobytes() + b"more")
    path = with_external_data(tmp_path / "model.onnx", "data/weights", offset=3, length=24)
    np.testing.assert_allclose(run(oarlock.onnx.load(path), X)[0], X @ WEIGHTS)


def test_external_data_is_read_through_the_links_of_a_download_cache(tmp_path):
    with_external_data(tmp_path / "blobs" / "1f", "model.data")
    (tmp_path / "blobs" / "2e").write_bytes(WEIGHTS.tobytes())
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1f")
    (snapshot / "model.data").symlink_to("../../blobs/2e")
    np.testing.assert_allclose(run(oarlock.onnx.load(snapshot / "model.onnx"), X)[0], X @ WEIGHTS)


@pytest.mark.parametrize("location", ["../outside", "{folder}/outside", "link", "up/outside"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    (tmp_path / "outside").write_bytes(WEIGHTS.tobytes())
    path = with_external_data(tmp_path / "model" / "model.onnx", location.format(folder=tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "outside")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(ModelError, match="outside the model's folder"):
        oarlock.onnx.load(path)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent", {}, "'absent' is missing"),
        ("", {}, "is missing"),
        ("weights", {"offset": 1}, "cut short"),
        ("weights", {"offset": -1}, "cut short"),
        ("weights", {"length": 2**50}, "needs 24 bytes"),
    ],
)
def test_external_data_must_be_all_there(tmp_path, location, entries, message):
    (tmp_path / "weights").write_bytes(WEIGHTS.tobytes())
    with pytest.raises(ModelError, match=message):
        oarlock.onnx.load(with_external_data(tmp_path / "model.onnx", location, **entries))


def test_the_models_that_are_damaged_start_out_sound(load):
    assert all(len(load(model)[2]) == len(model.graph.output) for model in sound_models())


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_damaged_files_end_in_a_program_or_a_refusal():
    command = [sys.executable, "-m", "support.onnx_mutations", "0", "600"]
    child = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-3000:]
    counts = re.fullmatch(r"(\d+) loaded, (\d+) refused\n", child.stdout)
    assert counts and min(map(int, counts.groups())) > 50, child.stdout


def test_bfloat16_that_is_stored_as_integers_has_its_values():
    """Before onnx 1.19, the package's reader gave the bits."""
    model = model_of("g () => (float[2] y) { y = Cast <to = 1> (w) }")
    model.graph.initializer.add(
        name="w", data_type=onnx.TensorProto.BFLOAT16, dims=[2], int32_data=[16256, 49184]
    )
    assert backend.prepare(model).run([])[0].tolist() == [1, -2.5]
