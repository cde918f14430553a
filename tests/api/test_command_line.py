"""The `oarlock` command."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.command_line import main
from oarlock.kernels.gpu.devices import device_count
from support.onnx_models import model_of

X = np.arange(12, dtype="float32").reshape(4, 3) - 2
IDS, MASK = np.array([[0, 0, 0]]), np.array([[1, 1, 0]])
ODD_NAME = "serving/in put:0.a=b"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """`one` doubles its input. `two` sums a table's only row where a mask says, and divides by the count."""
    monkeypatch.chdir(tmp_path)
    executor = static.Executor(mode="reference")
    x, odd = static.data("x", [None, 3]), static.data(ODD_NAME, [None, 3])
    ids, mask = (static.data(name, [None, None], "int64") for name in ("ids", "mask"))
    rows = oarlock.nn.functional.embedding(ids.reshape([0, -1]), oarlock.full([1, 2], 5.0))
    block = static.default_main_program().global_block()
    results = {"y": x * 2, "file": odd + 1, "total": (rows * mask.unsqueeze(-1)).sum(1), "count": mask.sum()}
    for name, variable in results.items():
        block.rename(variable, name)
    static.save_inference_model("one", x, results["y"], executor)
    static.save_inference_model("odd", odd, results["file"], executor)
    static.save_inference_model("two", [ids, mask], [results["total"], results["count"]], executor)
    oarlock.onnx.export("other.onnx", x, results["y"])
    for name, array in {"x": X, "ids": IDS, "mask": MASK}.items():
        np.save(name, array)


@pytest.fixture
def command(capsys):
    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("model", ["one", "one.oarlock", "other.onnx"])
def test_run_prints_and_saves(command, model, place, mode):
    status, out, err = command(f"run {model} --input x.npy -o y.npy --place {place} --mode {mode}")
    assert (status, out, err) == (0, "y  float32  [4, 3]  min -4, mean 7, max 18\n", "")
    np.testing.assert_array_equal(np.load("y.npy"), X * 2, strict=True)


@pytest.mark.parametrize(
    "inputs", ["-i ids=ids.npy -i 'mask = mask.npy'", "-i both.npz", "-i ids=both.npz -i mask=only.npz"]
)
def test_several_inputs_and_outputs(command, inputs):
    np.savez("both", ids=IDS, mask=MASK)
    np.savez_compressed("only", MASK)
    status, out, _ = command(f"run two {inputs} --mode reference -o out.npz")
    assert (status, out) == (0, "total  float32  [1, 2]  10 10\ncount  int64    []      2\n")
    assert {name: each.tolist() for name, each in np.load("out.npz").items()} == {
        "total": [[10, 10]],
        "count": 2,
    }
    assert command(f"run two {inputs} --mode reference --fetch count -o out.npy")[0] == 0
    assert np.load("out.npy") == 2


@pytest.mark.parametrize("given", ["in.npz", "x=in.npz", "unnamed.npz", "x=unnamed.npz"])
def test_members_that_the_model_does_not_take_are_skipped(command, given):
    others = {"settings": np.array({"size": 3}), "ragged": np.array([[1], []], object), "names": ["cat"]}
    np.savez("in", x=X, **others)
    np.savez_compressed("unnamed", X, **others)
    for name in ("in.npz", "unnamed.npz"):
        with zipfile.ZipFile(name, "a") as archive:
            archive.writestr("README.txt", "no array")
            archive.writestr("__MACOSX/._x.npy", b"\0\5\x16\7")
    with zipfile.ZipFile("in.npz", "a") as archive:
        archive.writestr("cut.npy", Path("x.npy").read_bytes()[:-9])
    assert command(f"run one -i {given} --mode reference -o y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), X * 2, strict=True)


def test_bfloat16_is_read_as_numpy_saves_it(command):
    half = static.data("half", [None, 3], "bfloat16")
    static.save_inference_model("halves", half, half * 2, static.Executor())
    np.save("half", X.astype(oarlock.bfloat16))
    assert command("run halves -i half.npy --mode reference -o y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), X * 2, strict=True)


def test_no_output_replaces_a_file_that_is_read(command, tmp_path):
    np.savez("in", x=X, labels=IDS)
    Path("alias.npy").symlink_to("x.npy")
    Path("alias.json").symlink_to("one.oarlock")
    Path("program.json").write_text('{"base_code": {}}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for line in (
        "run one -i in.npz -o in.npz",
        "run one -i 'x = x.npy' -o ./x.npy",
        "run one -i x.npy -o alias.npy",
        "dump one -o alias.json",
        "dump one -o program.json",
        "profile one --trace alias.json",
    ):
        status, _, err = command(line)
        assert (status, "that would replace" in err) == (1, True), line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_prefix_of_two_models_is_an_error_and_a_full_name_is_not(command):
    shutil.copy("other.onnx", "two.onnx")
    status, _, err = command("plan two")
    assert (status, "two.oarlock, two.onnx" in err) == (1, True)
    assert command("run two.onnx -i x.npy --mode reference")[1].startswith("y  float32")


def test_names_may_hold_anything(command):
    shutil.copy("x.npy", "size=4.npy")
    for given in (f"{ODD_NAME}=size=4.npy", "size=4.npy"):
        assert command(f"run odd -i '{given}' --mode reference -o out.npz")[0] == 0
        np.testing.assert_array_equal(np.load("out.npz")["file"], X + 1)


def test_other_widths_are_converted_with_a_note(command):
    np.save("wide", np.asfortranarray(np.where(X > 7, np.nan, X).astype(">f8")))
    status, out, err = command("run one -i wide.npy --mode reference")
    assert (status, err) == (0, "oarlock: note: converted wide.npy from float64 to float32 for input 'x'\n")
    assert out.endswith("min -4, mean 5, max 14, 2 NaN\n")
    np.savez("narrow", ids=IDS.astype("int32"), mask=MASK > 0, extra=X)
    status, out, err = command("run two -i narrow.npz --mode reference")
    assert (status, err.count("converted"), "'extra'" in err, "10 10" in out) == (0, 2, True, True)


@pytest.mark.parametrize(
    "shape", ["x=64,3", "64x3", "'x=[64, 3]'", "x=[64, 3]", "'(64, 3,)'", "64 3", "'64 x 3'", "x = 64X3"]
)
def test_a_plan_for_a_gpu_needs_none(command, shape):
    status, out, _ = command(f"plan --shape {shape} one --place gpu")
    assert status == 0 and out.startswith("plan for gpu:0, compiled mode") and "float32[64, 3]" in out


def test_profile_writes_a_page_with_its_times(command, tmp_path):
    assert command("profile one --runs 2 --graph graph.html")[0] == 0
    assert '"profile":{"milliseconds":' in (tmp_path / "graph.html").read_text()


@pytest.mark.parametrize("suffix", [".txt", ".json", ".dot", ".svg", ".html"])
@pytest.mark.parametrize("options", ["", "--plan", "--place gpu"])
def test_dump(command, tmp_path, suffix, options):
    if suffix == ".svg" and not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    assert command(f"dump other.onnx -o graph{suffix} {options}") == (0, "", "")
    text = (tmp_path / f"graph{suffix}").read_text()
    assert "multiply" in text
    if suffix == ".txt":
        assert text.startswith("plan for" if options else "block 0")
        assert command(f"dump other.onnx {options}")[1] == text


@pytest.mark.parametrize("given", ["--shape 1x3", "--shape ids=1,3", "--input ids=ids.npy"])
def test_profile_makes_valid_inputs(command, tmp_path, given):
    status, out, err = command(f"profile two {given} --runs 3 --mode reference --trace trace.json")
    ids, mask = out.splitlines()[:2]
    assert (status, err, mask) == (0, "", "mask  int64  [1, 3]  all 1")
    assert ids.endswith("from its file" if "input" in given else "all 0")
    assert out.index("first run") < out.index("median") < out.index("Profiling report")
    assert next(line for line in out.splitlines() if "::embedding" in line).split()[1] == "3"
    assert "embedding" in json.dumps(json.loads((tmp_path / "trace.json").read_text()))


def test_profile_takes_an_open_batch_for_one(command):
    status, out, _ = command("profile one -n 1")
    assert status == 0 and out.startswith("x  float32  [1, 3]  random") and "::multiply" in out


def kernels_in(path, op):
    return [each for each in json.loads(Path(path).read_text())["kernels"] if each["main_op"] == op]


def test_profile_varies_a_size_by_the_models_name_for_it(command, mode):
    write_onnx(
        "g (float[batch, tokens, 4] x, float[4, 2] w) => (float[batch, tokens, 2] y) { y = MatMul(x, w) }"
    )
    status, out, _ = command(f"profile made.onnx --vary tokens=2..8 -n 4 --mode {mode} --json figures.json")
    assert status == 0 and out.startswith("x  float32  [1, 2..8, 4]") and "[1, 2..8, 4] [4, 2]" in out
    (kernel,) = kernels_in("figures.json", "matmul")
    assert (kernel["calls"], kernel["flops"]) == (4, 2 * (2 + 4 + 6 + 8) * 4 * 2)


def test_profile_sees_an_index_inside_a_branch(command):
    write_onnx(
        "g (bool c, int64[2] ids, int64[2] mask, float[1] table) => (float[2] y) { y = If(c) <"
        "then_branch = a () => (float[2] t) { t = Gather(table, ids) }, "
        "else_branch = b () => (float[2] e) { e = Cast<to=1>(mask) }> }"
    )
    status, out, err = command("profile made.onnx --mode reference -n 1")
    assert (status, err) == (0, "")
    assert [line[-5:] for line in out.splitlines()[1:3]] == ["all 0", "all 1"]


def test_profile_keeps_a_size_in_step_with_another(command):
    write_onnx(
        "g (float[past] x, float[one] new, float[total] mask) => (float[total] y) "
        "{ both = Concat<axis=0>(x, new) y = Mul(both, mask) }"
    )
    status, out, err = command("profile made.onnx --vary past=2..9 --vary one=1 --vary total=past+1")
    assert (status, err) == (0, "") and "mask  float32  [3..10]" in out


def test_profile_varies_inputs_that_are_declared_alike_together(command):
    status, out, _ = command("profile two --vary ids.1=2..5 --mode reference")
    assert (status, out.splitlines()[:2]) == (
        0,
        ["ids   int64  [1, 2..5]  all 0", "mask  int64  [1, 2..5]  all 1"],
    )


def test_profile_takes_the_front_of_a_real_input(command, monkeypatch):
    fed, run = [], static.Executor.run
    monkeypatch.setattr(static.Executor, "run", lambda *given: fed.append(given[2]["x"]) or run(*given))
    assert command("profile one -i x.npy --vary x.0=1..3 -n 3")[0] == 0
    assert sorted(map(len, fed)) == [1, 1, 2, 2, 3, 3, 3]
    for array in fed:
        np.testing.assert_array_equal(array, X[: len(array)])


MISTAKES = {
    "profile one --vary tokens=1..4": "its open sizes are x.0",
    "profile one --vary x.1=1..4": "no open size 'x.1'",
    "profile one --vary 1..4": "names no size",
    "profile one --vary x.0=4..1": "write it as 1..4",
    "profile one --vary x.0=-1": "is not a range",
    "profile one --vary x.0=1 --vary x.0=2": "twice",
    "profile one -i x.npy --vary x.0=1..5": "its file has only [4, 3]",
    "profile two --vary ids.0=1..4": "as in --vary ids.1=64",
    "profile one --trace same.json --json same.json": "the same file",
    "run nothing -i x.npy": "nothing",
    "run nothing.onnx -i x.npy": "nothing.onnx",
    "plan cut.onnx": "cut.onnx",
    "plan cut.oarlock": "cut.oarlock",
    "plan unsupported.onnx": "Frobnicate",
    "run one": "nothing is given for 'x' float32[?, 3]",
    "run one -i X=x.npy": "no input 'X' (did you mean 'x'?)",
    "run one -i x=gone.npy": "gone.npy: No such file",
    "run one -i x=": "names no file",
    "run one -i x.npy -i x=x.npy": "given twice",
    "run two -i ids.npy": "say which input",
    "run one -i row.npy": "takes shape [?, 3], but row.npy has [3]; add a first axis",
    "run one -i ids.npy": "takes float32, but ids.npy holds int64",
    "run two -i ids=x.npy": "takes int64, but x.npy holds float32",
    "run one -i huge.npy": "do not fit",
    "run one -i objects.npy": "pickled",
    "run one -i objects.npz": "pickled",
    "run one -i one.oarlock": "not a .npy or .npz file",
    "run one -i cut.npy": "cut short",
    "run one -i cut.npz": "cut short",
    "run one -i strangers.npz": "holds 'a', 'b'",
    "run two -i ids=mask.npy -i mask=mask.npy --mode reference -o kept.npz": "id 1 is out of range",
    "run two -i ids=ids.npy -i mask=mask.npy -o out.npy": "choose one with --fetch",
    "run one -i x.npy --fetch z": "no variable 'z'",
    "run one -i x.npy -o out.csv": "must end in .npz or .npy",
    "run one -i x.npy -o gone/out.npy": "there is no folder",
    "run one -i x.npy -o folder.npy": "it is a folder",
    "dump one -o graph.png": "must end in .html",
    "dump one -o paddle.json": "would replace a Paddle model",
    "plan one --shape 4,4": "fits none",
    "plan one --shape x=4,4": "takes shape [?, 3]",
    "plan one --shape x=-1,3": "not a shape",
    "plan one --shape z=4,3": "no input 'z'",
    "profile two": "as in --shape ids=1,64",
    "profile one --shape 100000000000000000,3": "",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_one_line(command, tmp_path, line):
    import onnx

    model = onnx.load("other.onnx")
    model.graph.node[0].op_type = "Frobnicate"
    onnx.save(model, "unsupported.onnx")
    for name, array in {"row": X[0], "huge": np.full((1, 3), 1e300), "objects": np.array([{}])}.items():
        np.save(name, array)
    np.savez("objects", x=np.array([{}]))
    np.savez("strangers", a=X, b=X)
    for name in ("other.onnx", "one.oarlock", "x.npy", "strangers.npz"):
        (tmp_path / name).with_stem("cut").write_bytes((tmp_path / name).read_bytes()[:-9])
    for name in ("kept.npz", "paddle.json", "paddle.pdiparams"):
        (tmp_path / name).write_text("earlier")
    (tmp_path / "folder.npy").mkdir()
    before = set(tmp_path.iterdir())

    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("oarlock: error: ") and MISTAKES[line] in err
    assert set(tmp_path.iterdir()) == before and (tmp_path / "kept.npz").read_text() == "earlier"


@pytest.mark.parametrize(
    "line", ["walk", "run", "run one --place tpu", "profile one -n 0", "plan one --fast"]
)
def test_bad_usage_is_one_line(command, line):
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and "--help" in err


def test_a_missing_gpu_or_extra(command, monkeypatch):
    status, _, err = command(f"run one -i x.npy --place gpu:{device_count()}")
    assert (status, err.count("\n")) == (1, 1) and ("GPU" in err or "CuPy" in err)
    for name in [each for each in sys.modules if each.startswith("oarlock.onnx.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    status, _, err = command("plan other.onnx")
    assert (status, err.count("\n")) == (1, 1) and "`onnx` extra" in err


def test_an_interrupt_ends_quietly_and_leaves_the_output(command, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "y.npy").write_text("earlier")
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", interrupt)
    assert command("run one -i x.npy -o y.npy --mode reference") == (130, "", "")
    assert set(tmp_path.iterdir()) == before and (tmp_path / "y.npy").read_text() == "earlier"


def test_a_traceback_on_request():
    with pytest.raises(FileNotFoundError):
        main(["plan", "nothing", "--traceback"])


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    finished = python("-m", "oarlock", "plan", "one", stdout=writing)
    os.close(writing)
    assert (finished.returncode, finished.stderr) == (141, "")


def test_help_imports_no_compiler_and_no_extra(command):
    finished = python("-X", "importtime", "-m", "oarlock", "--help", stdout=subprocess.PIPE, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in finished.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"llvmlite", "onnx", "cupy", "google"}
    for name in ("run", "plan", "dump", "profile", "compare"):
        assert f"oarlock {name} " in finished.stdout
        assert f"examples:\n  oarlock {name} " in command(f"{name} --help")[1]
    assert command("--version") == (0, f"oarlock {oarlock.__version__}\n", "")


def test_compare_says_by_its_status_whether_two_ways_agree(command, place):
    status, out, _ = command(f"compare two -s 2,3 --place {place} -o found.json")
    assert status == 0 and "against reference mode on cpu: they agree" in out
    assert [each["variable"] for each in json.loads(Path("found.json").read_text())["outputs"]] == [
        "total",
        "count",
    ]
    write_onnx("g (float[64, 300] x) => (float[] y) { e = Exp (x) t = Transpose (e) y = MatMul (e, t) }")
    assert command("compare made.onnx")[0] == 0
    status, out, _ = command("compare made.onnx --tolerance 0 --depth 2")
    assert status == 3 and "first difference:" in out
    status, _, err = command("compare made.onnx --tolerance 0 --other-mode compiled")
    assert status == 0 and "both ways are compiled mode on cpu" in err
    assert [command(f"compare {line}")[0] for line in ("nothing", "one --tolerance -1")] == [1, 2]


def test_precision_reaches_every_command(command):
    write_onnx("g (float[2, 2] x) => (float[] y) { t = Transpose (x) y = MatMul (x, t) }")
    np.save("near_one.npy", np.full((2, 2), 1 + 2**-10, "float32"))
    way = "made.onnx --place simulated --precision bfloat16"
    assert command(f"run {way} -i near_one.npy -o y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), np.full((2, 2), 2, "float32"), strict=True)
    assert "bfloat16 operands for matmul" in command(f"plan {way}")[1]
    assert "float16 operands for no op" in command("dump made.onnx --precision float16")[1]
    assert "precision bfloat16" in command(f"profile {way}")[1]
    status, out, _ = command(f"compare {way}")
    assert status == 0 and "in bfloat16 against reference mode on cpu: they agree" in out
    exact = f"compare {way} -i near_one.npy --tolerance 1e-5 --other-place simulated"
    assert [command(f"{exact} --other-precision {each}")[0] for each in ("bfloat16", "float16")] == [0, 3]
    assert command("run made.onnx --precision int8")[0] == 2


def write_onnx(text, input_name="x"):
    model = model_of(text)
    model.graph.input[0].name = model.graph.node[0].input[0] = input_name
    Path("made.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("declared", ["float[]", "float[N, M]"])
def test_a_model_that_needs_shapes_to_load_takes_them_from_the_options(command, declared):
    write_onnx(f"g ({declared} x) => (float[] y) {{ y = Squeeze (x) }}")
    np.save("row", X[:1])
    assert command("run made -i row.npy --mode reference") == (0, "y  float32  [3]  -2 -1 0\n", "")
    for shape in ("5,1", "x=1,5"):
        assert "y: float32[5]" in command(f"plan made.onnx -s {shape}")[1]
    if declared == "float[]":
        assert command("plan made.onnx")[2].endswith("Give ['x'] with --shape\n")
        assert command("run made.onnx")[2].endswith("Give ['x'] with --input\n")
    else:
        assert command("plan made.onnx")[0] == 0


def test_a_model_that_needs_values_to_load_says_so(command):
    write_onnx("g (float[4, 3] x, int64[1] axes) => (float[] y) { y = Unsqueeze (x, axes) }")
    assert "from Python, with the values of ['axes']" in command("plan made.onnx -s axes=1")[2]


@pytest.mark.parametrize("name", ["plan", "dump"])
def test_a_name_cannot_steer_the_terminal(command, name):
    write_onnx("g (float[3] x) => (float[3] y) { y = Relu (x) }", "\x1b[2J")
    status, out, _ = command(f"{name} made.onnx")
    assert status == 0 and "\x1b" not in out and "\\x1b[2J" in out


def test_plan_folds_repeats_and_names_its_own_options(command):
    nodes = " ".join(f"v{index + 1} = Softmax (v{index})" for index in range(30))
    write_onnx(f"g (float[batch, 3] v0) => (float[batch, 3] v30) {{ {nodes} }}")
    folded, expanded = (command(f"plan made.onnx --mode reference {more}")[1] for more in ("", "--expand"))
    assert "30 times" in folded and folded.count("softmax ") < 5 and expanded.count("  softmax ") == 30
    assert "float32[batch, 3]" in folded and "give --shape" in folded and "oarlock plan --expand" in folded
    assert "shapes=" not in folded + command("dump made.onnx --plan")[1]
