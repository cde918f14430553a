"""Each call gives the same result as in ONNX Runtime, or an error of the same class."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import oarlock.onnxruntime
from support.onnx_models import model_of

MODEL = model_of(
    """g (float[N, 2] x, int64[?] i, float[2] w) => (float[N, 2] y, int64[?] z, float[?, ?] u) {
        y = Mul (x, w)
        z = Gather (i, i)
        u = Neg (x)
    }""",
    w=np.float32([1, 2]),
)
MODEL.producer_name, MODEL.domain, MODEL.doc_string, MODEL.graph.doc_string = "a", "b", "c", "d"
MODEL.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
onnx.helper.set_model_props(MODEL, {"characters": "x\ny"})
BYTES, X, INDICES = MODEL.SerializeToString(), np.float32([[3, 4]]), np.int64([1, 0])
FEED = {"x": X, "i": INDICES}

CONTAINERS = model_of(
    """g (seq(float[]) a, optional(float[N]) b) => (seq(float[]) longer, bool has_b) {
        first = Constant <value_int = 0> ()
        element = SequenceAt (a, first)
        longer = SequenceInsert (a, element)
        has_b = OptionalHasElement (b)
    }""",
    opset=18,
).SerializeToString()

CALLS = """
[*map(str, (c := ort.InferenceSession(CONTAINERS)).get_inputs() + c.get_outputs())]
ort.InferenceSession(CONTAINERS).run(None, {"a": [X, X.T.copy()], "b": X[0]})
ort.InferenceSession(CONTAINERS).run(None, {"a": [X[0]], "b": None})
ort.InferenceSession(CONTAINERS).run(None, {"a": [X[0]]})
[str(each) for each in (*s.get_inputs(), *s.get_outputs(), *s.get_overridable_initializers())]
[getattr(s.get_modelmeta(), name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"]
s.get_providers(), s.get_provider_options(), s.end_profiling(), s._model_path, s._providers, ort.get_device()
s.run(None, FEED)
s.run([], FEED)
s.run(("u", "y", "u"), input_feed=FEED, run_options=ort.RunOptions())
s.run("y", FEED)
s.run(["x"], FEED)
s.run(["y"], {"x": X})
s.run(None, FEED | {"other": X})
s.run(None, FEED | {"x": X.astype("float64")})
s.run(None, FEED | {"x": X[0]})
s.run(None, FEED | {"x": X.T})
s.run(None, FEED | {"x": X[:, ::-1]})
s.run(None, FEED | {"x": X[:0]})
s.run(None, FEED | {"x": [[1, 2]], "i": [0.5]})
s.run(None, FEED | {"x": [X[0].astype("float64")]})
s.run(None, FEED | {"x": None})
s.run(None, FEED | {"x": value(X)})
s.run(None, FEED | {"w": None})
s.run(None, FEED | {"w": X[0]}), s.run(None, FEED)
s.run(None, FEED | {"i": INDICES + 5})
s.run(None, FEED, changed(ort.RunOptions(), terminate=True))
[each.numpy() for each in s.run_with_ort_values(["z", "y"], {"x": value(X), "i": value(INDICES)})]
ort.InferenceSession("no such file.onnx")
ort.InferenceSession(b"abc")
ort.InferenceSession(b"")
ort.InferenceSession(MODEL)
ort.InferenceSession(BYTES, providers=[("CPUExecutionProvider", {"a": 1})]).get_provider_options()
[getattr(ort.SessionOptions(), name) for name in settings(onnxruntime.SessionOptions)]
[getattr(ort.RunOptions(), name) for name in settings(onnxruntime.RunOptions)]
[dict(each.__members__) for each in (ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder)]
changed(ort.SessionOptions(), threads=1)
ort.SessionOptions().get_session_config_entry("session.disable_prepacking")
overridden(ort, "name", "N")
overridden(ort, "denotation", "DATA_BATCH")
(v := value(X)).shape(), v.device_name(), v.data_type(), v.element_type(), v.tensor_size_in_bytes()
(v := value(X)).data_ptr() == X.ctypes.data, v.is_tensor(), v.has_value(), np.asarray(v), np.from_dlpack(v)
(v := value(X.copy())).update_inplace(X * 2), v.numpy()
value(X.copy()).update_inplace(np.float32([1, 2, 3]))
ort.OrtValue.ortvalue_from_shape_and_type([2, 3], onnx.TensorProto.INT32).data_type()
ort.OrtValue.from_dlpack(X).numpy()
s.io_binding().bind_cpu_input("other", X)
s.run_with_iobinding(s.io_binding())
bound(s, np.zeros((1, 2), "float32"))
bound(s, np.zeros((3, 2), "float32"))
called_back(ort, FEED)
called_back(ort, FEED | {"i": INDICES + 5})
profiled(ort)
"""


def changed(options, **values):
    for name, value in values.items():
        setattr(options, name, value)
    return options


def settings(kind):
    return [name for name in dir(kind) if isinstance(getattr(kind, name), property)]


def overridden(ort, by, key):
    getattr(options := ort.SessionOptions(), f"add_free_dimension_override_by_{by}")(key, 1)
    session = ort.InferenceSession(BYTES, options)
    return session.get_inputs()[0].shape, session.get_outputs()[0].shape, session.run(None, FEED)


def bound(session, buffer):
    binding, x = session.io_binding(), X.copy()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("i", INDICES)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    x += 1
    session.run_with_iobinding(binding)
    return buffer, binding.copy_outputs_to_cpu(), [each.shape() for each in binding.get_outputs()]


def called_back(ort, feed):
    session, calls = (
        ort.InferenceSession(BYTES, changed(ort.SessionOptions(), intra_op_num_threads=2)),
        queue.Queue(),
    )
    session.run_async(None, feed, lambda *arguments: calls.put(arguments), "mine")
    outputs, user_data, message = calls.get(timeout=60)
    return outputs, user_data, bool(message)


def profiled(ort):
    options = changed(ort.SessionOptions(), enable_profiling=True, profile_file_prefix="trace")
    session = ort.InferenceSession(BYTES, options)
    for _ in range(2):
        session.run(None, FEED)
    events = json.loads((path := Path(session.end_profiling())).read_text())
    return (
        path.name[:6],
        path.suffix,
        sum(each["name"] == "model_run" and each["dur"] >= 0 for each in events),
    )


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return (value.name, int(value)) if hasattr(type(value), "__members__") else value


def outcome(ort, call):
    names = {"ort": ort, "s": ort.InferenceSession(BYTES), "value": ort.OrtValue.ortvalue_from_numpy}
    try:
        return plain(eval(call, globals() | names))
    except Exception as error:
        assert not isinstance(error, NameError | SyntaxError)
        return f"raises {type(error).__name__}"


@pytest.mark.parametrize("call", CALLS.strip().splitlines())
def test_a_call_behaves_as_in_onnx_runtime(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert outcome(oarlock.onnxruntime, call) == outcome(onnxruntime, call)
