"""What ONNX Runtime's quantizer writes, against that runtime.

The weights have 7 bits, with which its sums cannot saturate. It rounds some ties the other way, so a few
results may be a step or two apart.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import oarlock
from oarlock import static
from support.onnx_models import model_of

RANDOM = np.random.default_rng(0)


def floats(*shape, scale=1.0):
    return RANDOM.normal(0, scale, shape).astype("float32")


CONVOLUTIONAL = model_of(
    """net (float[N, 3, 12, 14] x) => (float[N, 10] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, stem, stem_bias)
        b = Relu (a)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
        d = Conv <pads = [1, 1, 1, 1], group = 12> (c, depthwise)
        gate = Sigmoid (d)
        e = Mul (d, gate)
        f = Conv (e, pointwise)
        g = Add (f, c)
        h = LeakyRelu (g)
        i = Concat <axis = 1> (h, c)
        j = AveragePool <kernel_shape = [3, 3]> (i)
        k = GlobalAveragePool (j)
        flat = Flatten (k)
        y = Gemm <transB = 1> (flat, head, head_bias)
    }""",
    stem=floats(12, 3, 3, 3, scale=0.2),
    stem_bias=floats(12),
    depthwise=floats(12, 1, 3, 3, scale=0.3),
    pointwise=floats(12, 12, 1, 1, scale=0.3),
    head=floats(10, 24),
    head_bias=floats(10),
)
ATTENDING = model_of(
    """net (int64[N, 9] x) => (float[N, 9, 16] y) {
        rows = Gather (table, x)
        query = MatMul (rows, to_query)
        key = MatMul (rows, to_key)
        keys = Transpose <perm = [0, 2, 1]> (key)
        scores = MatMul (query, keys)
        weights = Softmax (scores)
        mixed = MatMul (weights, rows)
        y = Add (mixed, rows)
    }""",
    table=floats(50, 16),
    to_query=floats(16, 8, scale=0.1),
    to_key=floats(16, 8, scale=0.1),
)
RECURRENT = model_of(
    """net (float[6, N, 10] x) => (float[6, 2, N, 8] y) {
        y = LSTM <direction = "bidirectional", hidden_size = 8> (x, w, r, b)
    }""",
    w=floats(2, 32, 10, scale=0.3),
    r=floats(2, 32, 8, scale=0.3),
    b=floats(2, 64, scale=0.3),
)
MODELS = {
    "convolutional": (CONVOLUTIONAL, floats(4, 3, 12, 14)),
    "attending": (ATTENDING, RANDOM.integers(50, size=(4, 9))),
    "recurrent": (RECURRENT, floats(6, 1, 10)),
}


class Batches(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x}])

    def get_next(self):
        return next(self.feeds, None)


def save(model, path):
    del model.opset_import[1:]
    onnx.save(model, path)


def compare(path, x):
    """Checks the file in both modes, and once more after an export."""

    def theirs(path):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]

    program, names, fetches = oarlock.onnx.load(path)
    types = {node.type for node in static.plan(program, "cpu", fetches).flow.nodes}
    assert "integer_matmul" in types and "conv2d" not in types
    oarlock.onnx.export(again := path.with_name("again.onnx"), names, fetches, program=program)
    executors = (static.Executor("cpu", mode=mode) for mode in ("compiled", "reference"))
    expected = theirs(path)
    for result in (theirs(again), *(each.run(program, {"x": x}, fetches)[0] for each in executors)):
        errors, step = abs(result - expected), np.ptp(expected) / 255
        assert errors.max() < 3.5 * step and errors.mean() < 0.5 * step


@pytest.mark.parametrize("name", ["convolutional", "attending"])
@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize(("activations", "per_channel"), [(QuantType.QUInt8, True), (QuantType.QInt8, False)])
def test_static_quantization(tmp_path, name, form, activations, per_channel):
    (model, x), path = MODELS[name], tmp_path / "model.onnx"
    save(model, path)
    options = {"per_channel": per_channel, "reduce_range": True, "activation_type": activations}
    quantization.quantize_static(path, path, Batches(x), form, **options)
    compare(path, x)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("weights", "per_channel"), [(QuantType.QUInt8, False), (QuantType.QInt8, True)])
def test_dynamic_quantization(tmp_path, name, weights, per_channel):
    (model, x), path = MODELS[name], tmp_path / "model.onnx"
    save(model, path)
    quantization.quantize_dynamic(path, path, per_channel=per_channel, reduce_range=True, weight_type=weights)
    compare(path, x)
