"""What `oarlock.onnxruntime` promises beyond ONNX Runtime's behaviour, which tests/peers compares."""

import gc
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import oarlock
import oarlock.onnxruntime as ort
from oarlock import static
from oarlock.executor.runtime.runner import Runner
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.onnx import programs
from oarlock.onnxruntime import errors, providers
from support.onnx_models import model_of

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
LINEAR = "g (float[N, K] x) => (float[N, M] y) { y = MatMul (x, w) }"
WEIGHTS = np.random.default_rng(0).integers(-3, 4, (100, 100)).astype("float32")
X = WEIGHTS[:2]


def session_of(text=LINEAR, options=None, providers=None, **weights):
    model = model_of(text, **(weights or {"w": WEIGHTS}))
    return ort.InferenceSession(model.SerializeToString(), options, providers)


def counted(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or method(*given))
    return calls


def test_sessions_have_their_own_weights_and_threads_may_share_one():
    sessions = [session_of(w=WEIGHTS * scale) for scale in (1, 2)]

    def check(number):
        (y,) = sessions[number % 2].run(None, {"x": (x := WEIGHTS[: 1 + number % 3] + number)})
        np.testing.assert_array_equal(y, x @ WEIGHTS * (1 + number % 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(100)))
    assert not static.global_scope().local_var_names()


def test_a_session_has_its_own_thread_count_even_in_a_loop(thread_setting, monkeypatch):
    oarlock.set_num_threads(1)
    options, binds = ort.SessionOptions(), counted(monkeypatch, SegmentStep, "_bind")
    options.intra_op_num_threads = 3
    text = """g (float[N] x, int64 n) => (float[M] y) {
        y = Loop (n, "", x) <body = b (int64 i, bool go, float[K] a) => (bool on, float[L] c) {
            on = Identity (go)
            c = Concat <axis = 0> (a, a)
        }>
    }"""
    (y,) = session_of(text, options).run(None, {"x": [1], "n": 2})
    assert y.tolist() == [1] * 4
    assert {threads for _, _, threads in binds} == {3}
    assert oarlock.get_num_threads() == 1


def test_repeated_runs_take_the_fast_path(monkeypatch):
    session, general_runs = session_of(), counted(monkeypatch, Runner, "compute")
    for _ in range(10):
        np.testing.assert_array_equal(session.run(["y"], {"x": X}), [X @ WEIGHTS])
    assert len(general_runs) == 3


SQUEEZED = "g (float[N, K] x) => (float[] y) { product = MatMul (x, w) y = Squeeze (product) }"


@pytest.mark.parametrize("text", [LINEAR, SQUEEZED], ids=["plain", "imported again"])
def test_a_dropped_session_frees_its_weights_without_the_collector(text):
    weights = np.ones((1024, 1024), "float32")

    def used_session():
        session = session_of(text, w=weights)
        for rows in (8, 8, 8, 8, 1, 1, 1, 1):
            session.run(None, {"x": weights[:rows]})
        return session

    used_session()
    gc.disable()
    tracemalloc.start()
    try:
        session = used_session()
        held = tracemalloc.get_traced_memory()[0]
        del session
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert weights.nbytes <= held < 1.5 * weights.nbytes
    assert left < weights.nbytes / 4


def test_an_input_of_no_declared_rank_is_imported_once_for_each_rank(monkeypatch):
    session = session_of("g (float[] x) => (float[] y) { y = MatMul (x, w) }")
    assert session.get_inputs()[0].shape == []
    loads = counted(monkeypatch, programs, "load_into")
    for x in (X, WEIGHTS[:3], X[0], X + 1):
        np.testing.assert_array_equal(session.run(None, {"x": x}), [x @ WEIGHTS])
    assert len(loads) == 2


def test_axes_may_be_an_input():
    session = session_of(
        "g (float[N, K] x, int64[1] a) => (float[?] y) { y = ReduceSum <keepdims = 0> (x, a) }"
    )
    axes = np.int64([0])
    for axes[0] in (0, 1, 0):
        np.testing.assert_array_equal(session.run(None, {"x": X, "a": axes}), [X.sum(axes[0])])
    with pytest.raises(errors.InvalidArgument, match="takes int64"):
        session.run(None, {"x": X, "a": np.int32([0])})


def test_cuda_is_never_dropped_silently(monkeypatch):
    monkeypatch.setattr(providers, "get_available_providers", lambda: [CPU])
    with pytest.warns(UserWarning, match=f"cannot use {CUDA}.*uses {CPU}"):
        assert session_of(providers=[CUDA, CPU]).get_providers() == [CPU]
    with pytest.raises(errors.EPFail, match=CUDA):
        session_of(providers=[CUDA])


def test_cuda_is_a_device_on_which_bound_values_stay(place, monkeypatch):
    monkeypatch.setattr(providers, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(providers, "CUDAPlace", lambda number: place)
    session = session_of(providers=[(CUDA, {"device_id": 0, "cudnn_conv_algo_search": "DEFAULT"})])
    assert session.get_providers() == [CUDA, CPU]
    np.testing.assert_array_equal(session.run(None, {"x": X}), [X @ WEIGHTS])
    binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(X.copy(), "cuda")
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    counts = oarlock.DeviceContextPool.instance().get(place).copies
    before = repr(counts)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert repr(counts) == before
    np.testing.assert_array_equal(state.numpy(), X @ WEIGHTS @ WEIGHTS)
    state.update_inplace(X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cpu"
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [X @ WEIGHTS])
    session.set_providers([CPU])
    np.testing.assert_array_equal(session.run(None, {"x": state}), [X @ WEIGHTS])
    with pytest.raises(errors.NotImplemented, match="user_compute_stream"):
        session.set_providers([CUDA], [{"user_compute_stream": "1"}])


def test_a_buffer_that_does_not_fit_leaves_the_others_unwritten():
    session = session_of("g (float[N] x) => (float[N] y, float[N] z) { y = Neg (x) z = Abs (x) }")
    binding, fitting = session.io_binding(), np.zeros(100, "float32")
    binding.bind_cpu_input("x", X[0])
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(fitting))
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_shape_and_type([99], np.float32))
    with pytest.raises(RuntimeError, match=r"'z' is tensor\(float\) \[100\]"):
        session.run_with_iobinding(binding)
    assert not fitting.any()


def test_what_could_change_a_result_is_refused_by_name():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(errors.NotImplemented, match=r"session\.load_model_format=ORT"):
        options.add_session_config_entry("session.load_model_format", "ORT")
    with pytest.raises(AttributeError, match="add_initializer; put the value"):
        options.add_initializer("w", None)
    with pytest.raises(errors.NotImplemented, match="op Unheard"):
        session_of("g (float[N] x) => (float[N] y) { y = Unheard (x) }")
    with pytest.raises(errors.InvalidGraph, match="nowhere"):
        session_of("g (float[N] x) => (float[N] y) { y = Neg (nowhere) }")


def test_the_optimized_model_is_a_copy(tmp_path):
    onnx.save(model_of(LINEAR, w=WEIGHTS), path := tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    with pytest.warns(UserWarning, match="unchanged"):
        ort.InferenceSession(path, options)
    assert (tmp_path / "copy.onnx").read_bytes() == path.read_bytes()


APP = """
import importlib.metadata, importlib.util, multiprocessing
import onnxruntime.capi._pybind_state as state
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.transformers.io_binding_helper import TypeHelper
import onnxruntime

def engine():
    return onnxruntime.__name__

if __name__ == "__main__":
    assert state.Fail is Fail is onnxruntime.capi.onnxruntime_pybind11_state.Fail
    assert TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__ == "float64"
    assert importlib.util.find_spec("onnxruntime")
    assert not importlib.util.find_spec("onnxruntime.quantization")
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__ + "+oarlock"
    assert "oarlock" not in getattr(importlib.util.find_spec("paddle"), "name", "")
    try:
        import onnxruntime.quantization
    except ModuleNotFoundError as error:
        print(error.name)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(engine(), pool.apply(engine))
"""
INSTALLING = """
import oarlock.onnxruntime, onnxruntime
print(onnxruntime.origin)
oarlock.onnxruntime.install()
import onnxruntime
print(onnxruntime is oarlock.onnxruntime)
"""


def python_beside_another_onnxruntime(folder, script, *runner):
    (folder / "installed" / "onnxruntime").mkdir(parents=True)
    (folder / "installed" / "onnxruntime" / "__init__.py").write_text("origin = 'installed'")
    (folder / "installed" / "onnxruntime" / "quantization.py").write_text("")
    (folder / "app.py").write_text(script)
    folders = [str(folder / "installed"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [sys.executable, *runner, folder / "app.py"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_the_script_command_replaces_onnxruntime_in_children_too(tmp_path):
    done = python_beside_another_onnxruntime(
        tmp_path, APP, "-m", "oarlock", "script", "--replace", "onnxruntime"
    )
    assert done.stdout.split() == ["onnxruntime.quantization", *["oarlock.onnxruntime"] * 2], done.stderr


def test_nothing_is_replaced_until_install_is_called(tmp_path):
    done = python_beside_another_onnxruntime(tmp_path, INSTALLING)
    assert done.stdout.split() == ["installed", "True"]
    assert "already imported" in done.stderr
