"""Paddle's model files, written here without Paddle: finding them, loading them, and refusing bad ones."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.importing.problems import ModelError, UnsupportedModelError
from support import paddle_writers
from support.paddle_writers import json_op, record, result, write_json, write_pdmodel

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 3), "float32")
# Sorted as text, w_10 comes before w_2.
WEIGHTS = {"w_2": RANDOM.standard_normal((3, 2), "float32"), "w_10": np.array([0.5, -1], "float32")}
EXPECTED = np.maximum(X @ WEIGHTS["w_2"] + WEIGHTS["w_10"], 0).reshape(8, 1)
FEEDS = {"x": ("float32", [-1, 3])}
OPS = [
    ("matmul_v2", {"X": "x", "Y": "w_2"}, {"Out": "product"}, {"trans_x": False, "op_role": 0}),
    ("elementwise_add", {"X": "product", "Y": "w_10"}, {"Out": "sum"}, {"axis": 1, "use_mkldnn": True}),
    ("relu", {"X": "sum"}, {"Out": "sum"}, {}),
    ("shape", {"Input": "x"}, {"Out": "sizes"}, {}),
    ("slice", {"Input": "sizes"}, {"Out": "rows"}, {"axes": [0], "starts": [0], "ends": [1]}),
    ("scale", {"X": "rows"}, {"Out": "twice"}, {"scale": 2.0}),
    ("fill_constant", {}, {"Out": "one"}, {"shape": [1], "dtype": 2, "str_value": "1", "value": 0.0}),
    ("reshape2", {"X": "sum", "ShapeTensor": "twice one"}, {"Out": "y", "XShape": "old"}, {"shape": [-1, 1]}),
]
JSON_FEED = json_op("data", [], [result(1, shape=[-1, 3])], name="x")
JSON_OPS = [
    JSON_FEED,
    json_op("matmul", [1, 101], [2], transpose_x=False),
    json_op("add", [2, 102], [3]),
    json_op("relu_", [3], [4]),
    json_op("full_int_array", [], [result(5, "int64")], value=[-1, 1], dtype="int64"),
    # The op before has overwritten this operand.
    json_op("reshape", [3, 5], [6]),
    json_op("fetch", [6], [7], name="y", col=0),
]


def write(path):
    if path.suffix == ".json":
        return write_json(path, WEIGHTS, JSON_OPS)
    return write_pdmodel(path, FEEDS, WEIGHTS, OPS, ["y"])


@pytest.fixture(params=["model.pdmodel", "model.json"])
def model(request, tmp_path):
    return write(tmp_path / request.param)


def run(path, *inputs, **names):
    program, feeds, fetches = static.load_inference_model(path, static.Executor(), **names)
    return static.Executor(mode="reference").run(program, dict(zip(feeds, inputs, strict=True)), fetches)


def assert_refused(path, message, error=ModelError):
    with pytest.raises(error, match=message) as caught:
        static.load_inference_model(path)
    assert path.name in str(caught.value) and "\n" not in str(caught.value)
    assert not any(map(static.global_scope().find_var, WEIGHTS))
    return str(caught.value)


def test_a_model_runs_at_any_batch_size_in_one_step(model, executor):
    program, feeds, fetches = static.load_inference_model(model, executor)
    assert (feeds, [each.name for each in fetches]) == (["x"], ["y"])
    for rows in (4, 1):
        (y,) = executor.run(program, {"x": X[:rows]}, fetches)
        np.testing.assert_allclose(y, EXPECTED[: 2 * rows], atol=1e-6)
    assert len(static.plan(program, oarlock.CPUPlace(), fetch_list=fetches).steps) == 1


def test_a_file_a_prefix_and_a_folder_all_find_it(model):
    folder = model.parent
    (folder / "config.json").write_text("{}")
    for path in (str(model), folder / "model", folder / "model.pdiparams", folder, f"{folder}/"):
        np.testing.assert_allclose(run(path, X)[0], EXPECTED, atol=1e-6)
    (folder / "model.pdiparams").rename(folder / "weights")
    for name in ("model", model.name):
        (y,) = run(folder, X, model_filename=name, params_filename="weights")
        np.testing.assert_allclose(y, EXPECTED, atol=1e-6)


def test_mistaken_paths_are_explained(tmp_path):
    for path, error, message in [
        (tmp_path, FileNotFoundError, "holds no model"),
        (tmp_path / "absent", FileNotFoundError, r"no file .*absent, nor one with any of \.oarlock"),
        (__file__, ValueError, "is not a model"),
        (None, TypeError, "must be a string"),
    ]:
        with pytest.raises(error, match=message):
            static.load_inference_model(path)
    write(tmp_path / "first.pdmodel")
    np.testing.assert_allclose(run(tmp_path, X)[0], EXPECTED, atol=1e-6)
    write(tmp_path / "second.json")
    with pytest.raises(ValueError, match=r"several models.*: first\.pdmodel, second\.json$"):
        static.load_inference_model(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        static.load_inference_model(tmp_path, model_filename="first", params_filename="absent")


def test_our_own_format_and_onnx_are_found_in_the_same_ways(model, tmp_path):
    program, _, fetches = static.load_inference_model(model)
    x = program.global_block().var("x")
    static.save_inference_model(tmp_path / "ours" / "net", [x], fetches, static.Executor())
    onnx = pytest.importorskip("onnx")
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    (tmp_path / "theirs").mkdir()
    negation = onnx.parser.parse_model(header + "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }")
    onnx.save(negation, tmp_path / "theirs" / "net.onnx")
    for name, expected in (("ours/net.oarlock", EXPECTED), ("theirs/net.onnx", -X)):
        file = tmp_path / name
        for path in (file, file.with_suffix(""), file.parent):
            np.testing.assert_allclose(run(path, X)[0], expected, atol=1e-6)
        with pytest.raises(NotImplementedError, match="params_filename"):
            static.load_inference_model(file, params_filename="weights")


def test_two_models_do_not_share_parameters_and_can_be_trained(model):
    (first, _, (y,)), (second, _, fetches) = (static.load_inference_model(model) for _ in range(2))
    assert {each.name for each in first.all_parameters() if each.trainable} == {"w_2", "w_10"}
    executor = static.Executor(mode="reference")
    with static.program_guard(first, startup := static.Program()):
        oarlock.optimizer.SGD(0.1).minimize(loss := y.sum())
    executor.run(startup)
    before, after = (executor.run(first, {"x": X}, [loss])[0] for _ in range(2))
    assert after < before
    np.testing.assert_allclose(executor.run(second, {"x": X}, fetches)[0], EXPECTED, atol=1e-6)


def test_a_model_may_have_no_parameters_and_its_feeds_keep_their_order(tmp_path):
    ops = [("elementwise_sub", {"X": "b", "Y": "a"}, {"Out": "y"}, {"axis": 0})]
    feeds = {"b": ("float32", [-1, 3]), "a": ("float32", [-1])}
    (y,) = run(write_pdmodel(tmp_path / "m.pdmodel", feeds, {}, ops, ["y"]), X, X[:, 0])
    np.testing.assert_array_equal(y, X - X[:, :1])


def test_ops_of_old_versions_keep_their_rules(tmp_path):
    ids, numbers = np.array([[2], [0]]), np.array([-7, 7, 6, -6])
    backwards = {"axes": [0], "starts": [-1], "ends": [-1], "strides": [-1]}
    ops = [
        ("mul", {"X": "x", "Y": "w_2"}, {"Out": "product"}, {"x_num_col_dims": 1}),
        ("matmul", {"X": "x", "Y": "x"}, {"Out": "gram"}, {"transpose_Y": True, "alpha": 0.5}),
        ("lookup_table", {"Ids": "ids", "W": "w_2"}, {"Out": "rows"}, {"padding_idx": 0}),
        ("fill_constant", {}, {"Out": "two"}, {"shape": [1], "dtype": 3, "value": 2.0}),
        ("elementwise_div", {"X": "n", "Y": "two"}, {"Out": "halves"}, {}),
        ("strided_slice", {"Input": "n"}, {"Out": "back"}, backwards),
        ("reduce_sum", {"X": "x"}, {"Out": "total"}, {"dim": [0], "reduce_all": True}),
    ]
    feeds = FEEDS | {"ids": ("int64", [-1, 1]), "n": ("int64", [-1])}
    declared = {"halves": ("int64", [-1]), "total": ("float32", [1])}
    fetches = ["product", "gram", "rows", "halves", "back", "total"]
    path = write_pdmodel(tmp_path / "m.pdmodel", feeds, WEIGHTS, ops, fetches, declared)
    table = WEIGHTS["w_2"]
    expected = [X @ table, X @ X.T / 2, [table[2], [0, 0]], [-3, 3, 3, -3], numbers[::-1], [X.sum()]]
    for actual, wanted in zip(run(path, X, ids, numbers), expected, strict=True):
        np.testing.assert_allclose(actual, np.array(wanted, actual.dtype), atol=1e-6, strict=True)


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    ops = [
        ("generate_proposals_v2", {"X": "x"}, {"Boxes": "a"}, {}),
        ("generate_proposals_v2", {"X": "a"}, {"Boxes": "b"}, {}),
        ("relu", {"X": "b"}, {"Out": "c"}, {"novelty": 1, "use_quantizer": True, "op_device": "gpu"}),
        ("conv2d", {"Input": "c", "Filter": "w_2", "ResidualData": "x"}, {"Output": "d"}, {}),
        ("cast", {"X": "d"}, {"Out": "e"}, {"out_dtype": 23}),
        ("dropout", {"X": "x"}, {"Out": "f", "Mask": "mask"}, {"is_test": True}),
        ("relu", {"X": "mask"}, {"Out": "g"}, {}),
        ("relu", {"X": "w_2"}, {"Out": "w_2"}, {}),
        ("unsqueeze2", {"X": "x", "AxesTensor": "n"}, {"Out": "h"}, {}),
    ]
    path = write_pdmodel(tmp_path / "m.pdmodel", FEEDS | {"n": ("int64", [1])}, WEIGHTS, ops, ["e"])
    assert assert_refused(path, "support: ", UnsupportedModelError).partition("support: ")[2].split("; ") == [
        "op generate_proposals_v2 (2 times)",
        "relu with attribute novelty",
        "relu with attribute use_quantizer",
        "conv2d with input ResidualData",
        "cast with attribute dtype = 'complex64'",
        "relu with a use of output 1 of dropout",
        "relu with a write to a parameter, or to a value outside its block",
        "unsqueeze2 with axes known only at run time",
    ]
    inner = [json_op("3.my_op", [1], [8]), json_op("py_func", [1], [9])]
    ops = [*JSON_OPS, json_op("if", [1], [], [([], inner), ([], [])])]
    path = write_json(tmp_path / "m.json", WEIGHTS, ops, version=5)
    assert_refused(path, "version 5.*; op custom_op.my_op; op py_func$", UnsupportedModelError)
    path = write_pdmodel(tmp_path / "m.pdmodel", {"x": ("complex64", [1])}, {}, [], ["x"])
    assert_refused(path, "element type complex64", UnsupportedModelError)


def test_a_file_that_is_cut_short_anywhere_is_refused(model):
    for file in (model, model.with_suffix(".pdiparams")):
        whole = file.read_bytes()
        for length in range(0, len(whole), 1 + len(whole) // 100):
            file.write_bytes(whole[:length])
            assert_refused(model, "cut short|empty")
        file.write_bytes(whole)


def test_parameters_must_be_those_that_the_model_declares(model):
    file, bias, matrix = model.with_suffix(".pdiparams"), record(WEIGHTS["w_10"]), WEIGHTS["w_2"]
    for data, message in [
        (bias + record(matrix) + b"\0", "1 bytes left over"),
        (record(matrix) + bias, r"'w_10'.* is float32\[3, 2\], but the model declares float32\[2\]"),
        (bias + record(matrix.astype("int32")), r"'w_2'.* is int32\[3, 2\]"),
        (bias + record(matrix, [-3, -2]), r"is float32\[-3, -2\]"),
        (bias[:16] + b"\xff" * 4, "cut short"),
        (b"\x80\x04\x95" + bytes(40), "not Paddle's"),
    ]:
        file.write_bytes(data)
        assert_refused(model, message)
    file.unlink()
    assert_refused(model, r"parameters are missing: there is no file .*model\.pdiparams")


def test_huge_declared_sizes_take_no_memory(tmp_path):
    huge = [2**30, 2**30]
    path = write_pdmodel(tmp_path / "m.pdmodel", FEEDS, WEIGHTS, OPS, ["y"], {"w_2": ("float32", huge)})
    path.with_suffix(".pdiparams").write_bytes(record(WEIGHTS["w_10"]) + record(WEIGHTS["w_2"], huge))
    assert_refused(path, "cut short")
    split = ("split", {"X": "x"}, {"Out": "y z"}, {"num": 2**30, "axis": 0, "sections": []})
    assert_refused(write_pdmodel(tmp_path / "a.pdmodel", FEEDS, {}, [split], ["y"]), "but declares 2")
    assert_refused(
        write_pdmodel(tmp_path / "a.pdmodel", {"x": ("int64", [1] * 99)}, {}, [], ["x"]), "at most 32"
    )
    os.truncate(path, 1 << 30)
    assert_refused(path, "at most 256 MiB")


def test_a_program_that_contradicts_itself_is_refused(tmp_path):
    cycle = [("relu", {"X": "z"}, {"Out": "y"}, {}), ("relu", {"X": "y"}, {"Out": "z"}, {})]
    for ops, fetches, message in [
        (cycle, ["y"], r"op 0 \(relu\): it reads 'z', which nothing before it makes"),
        ([("matmul_v2", {"X": "w_2", "Y": "w_2"}, {"Out": "y"}, {})], ["y"], r"op 0 \(matmul_v2\)"),
        ([("elementwise_add", {"X": "x"}, {"Out": "y"}, {})], ["y"], "wrong inputs.*'y'"),
        ([("relu", {"X": "x x"}, {"Out": "y"}, {})], ["y"], "takes one variable"),
        (OPS, [], "no outputs"),
    ]:
        assert_refused(write_pdmodel(tmp_path / "m.pdmodel", FEEDS, WEIGHTS, ops, fetches), message)
    for op, message in [
        (json_op("relu", [6], [6]), "reads value 6, which nothing before it makes"),
        (json_op("relu", [1], [1]), "value 1 is made twice"),
        (json_op("relu", [1], [result(6, "int64")]), "declares a result of int64"),
        (json_op("relu", [1, 1], [6]), "wrong inputs"),
    ]:
        assert_refused(write_json(tmp_path / "m.json", WEIGHTS, [JSON_FEED, op, JSON_OPS[-1]]), message)


def test_json_that_is_not_paddles_or_is_nested_deeply_is_refused(tmp_path):
    path = tmp_path / "m.json"
    for text, message in [
        ('{"hidden_size": 384}', "JSON, but not a model that Paddle saved"),
        ("[1, 2]", "JSON, but not a model"),
        ("[" * 200_000 + "]" * 200_000, "nested too deeply"),
        ('{"base_code": {"magic": "pir", "version": 1}, "program": 3}', "'program' must be of type dict"),
    ]:
        path.write_text(text)
        assert_refused(path, message)
    nest = []
    for _ in range(30):
        nest = [json_op("if", [1], [], [([], nest), ([], [])])]
    assert_refused(write_json(path, WEIGHTS, JSON_OPS + nest), "nested more than 24 deep")


def test_mutants_end_in_a_result_or_a_refusal(model):
    command = [sys.executable, paddle_writers.__file__, model, "0", "600"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert child.returncode == 0, child.stderr
    assert min(json.loads(child.stdout).values()) >= 10


def test_loading_imports_no_paddle_and_importing_oarlock_no_protobuf(tmp_path):
    model = write(tmp_path / "model.pdmodel")
    script = (
        "import sys, oarlock; assert 'google.protobuf' not in sys.modules; "
        "oarlock.static.load_inference_model(sys.argv[1]); assert 'paddle' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, model], timeout=120).returncode == 0


def test_ceil_mode_keeps_paddles_window_that_is_wholly_outside(tmp_path):
    window = {"pooling_type": "avg", "ksize": [1, 1], "strides": [2, 2], "paddings": [0, 0]}
    ops = [("pool2d", {"X": "x"}, {"Out": "y"}, {**window, "ceil_mode": True, "exclusive": True})]
    path = write_pdmodel(tmp_path / "pool.pdmodel", {"x": ("float32", [1, 1, -1, -1])}, {}, ops, ["y"])
    image = np.arange(42, dtype="float32").reshape(1, 1, 6, 7)
    expected = np.concatenate([image[..., ::2, ::2], np.full((1, 1, 1, 4), np.nan, "float32")], 2)
    np.testing.assert_array_equal(run(path, image)[0], expected, strict=True)


def test_the_layer_of_an_op_is_its_scope_or_that_of_its_weights_or_its_output(tmp_path):
    ops = [
        ("matmul_v2", {"X": "x", "Y": "linear_3.w_0"}, {"Out": "product"}, {}),
        ("relu", {"X": "product"}, {"Out": "positive"}, {"op_namescope": "/head/act/"}),
        ("tanh", {"X": "positive"}, {"Out": "y"}, {}),
    ]
    path = write_pdmodel(tmp_path / "model.pdmodel", FEEDS, {"linear_3.w_0": WEIGHTS["w_2"]}, ops, ["y"])
    program = static.load_inference_model(path, static.Executor())[0]
    assert [(op.layer, op.nesting.path) for op in program.global_block().ops] == [
        ("linear_3", ("linear_3",)),
        ("head/act", ("head", "act")),
        ("y", ()),
        ("y", ()),  # The copy that has the output's name.
    ]


def test_an_op_that_maps_to_a_function_is_checked_like_any_other(tmp_path):
    def model(op, inputs, attributes):
        return write_pdmodel(
            tmp_path / "m.pdmodel", FEEDS, WEIGHTS, [(op, inputs, {"Out": "y"}, attributes)], ["y"]
        )

    backwards = model("cumprod", {"X": "x"}, {"dim": 0, "reverse": True})
    assert_refused(backwards, "cumprod with attribute reverse = True", UnsupportedModelError)
    assert_refused(model("kron", {"X": "x"}, {}), "kron.*'y'")
