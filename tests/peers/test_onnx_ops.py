"""ONNX Runtime judges what the standard's node tests leave out: old opsets, open sizes, nesting, options."""

import numpy as np
import onnx
import onnxruntime
import pytest

from oarlock.onnx import backend
from support.onnx_models import FUNCTIONS, NESTED, SIZES, model_of

OPSETS = (9, 11, 13, 17, 21)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def compare(model, feeds, mode="compiled"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    ours = backend.prepare(model, mode=mode)
    for feed in feeds:
        for output, result, expected in zip(
            model.graph.output, ours.run(feed), session.run(None, feed), strict=True
        ):
            np.testing.assert_allclose(result, expected, 1e-4, 1e-5, err_msg=output.name, strict=True)


def compare_nodes(lines, opset, feeds, mode="compiled", **weights):
    """Every result of the nodes in `lines`. The inputs' sizes are left open."""
    model = model_of(f"nodes () => () {{ {' '.join(lines)} }}", opset, **weights)
    for name, array in feeds[0].items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, [None] * array.ndim))
    for name in (name for node in model.graph.node for name in node.output if name):
        model.graph.output.add(name=name)
    compare(model, feeds, mode)


def numbered(calls):
    return [f"y{number} = {call}" for number, call in enumerate(calls)]


IMAGES = [{"x": floats(2, 4, 3)}, {"x": floats(1, 4, 5)}]


@pytest.mark.parametrize("opset", OPSETS)
def test_reductions(opset):
    calls = ["ReduceMax (x)", "ArgMax <axis = 1> (x)", "ArgMin <keepdims = 0> (x)", "NonZero (x)"]
    for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
        if opset >= (13 if kind == "Sum" else 18):
            calls.append(f"Reduce{kind} <keepdims = 0> (x, axes)")
        else:
            calls.append(f"Reduce{kind} <keepdims = 0, axes = [2, 0]> (x)")
    lines = [*numbered(calls), "top, at = " + ("TopK <k = 2> (x)" if opset < 10 else "TopK (x, k)")]
    compare_nodes(lines, opset, IMAGES, axes=np.array([2, 0]), k=np.array([2]))


@pytest.mark.parametrize("opset", OPSETS)
def test_layers(opset):
    calls = [
        *(f"{op} {axis} (x)" for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ("", "<axis = 1>")),
        "Clip <min = -0.5> (x)" if opset < 11 else "Clip (x, low)",
        "Dropout (x)",
        "PRelu (x, slope)",
        "BatchNormalization <epsilon = 0.1> (x, scale, bias, bias, variance)",
        "InstanceNormalization (x, scale, bias)",
        "LpNormalization <axis = 1, p = 1> (x)",
        "Pow (x, three)",
        "Mean (x, slope, low)",
    ]
    if opset >= 17:
        calls.append("LayerNormalization <axis = 1> (x, slope)")
    if opset >= 21:
        calls.append("GroupNormalization <num_groups = 2> (x, scale, bias)")
    weights = {
        "scale": floats(4),
        "bias": floats(4, seed=1),
        "variance": floats(4) ** 2,
        "slope": floats(4, 1),
    }
    compare_nodes(numbered(calls), opset, IMAGES, low=np.float32(-0.5), three=np.float32([3]), **weights)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_arithmetic(dtype, mode):
    a, b = np.array([[7], [-7], [0], [6], [-1]], dtype), np.array([2, -2, 3, -7, 1], dtype)
    calls = ["Div (a, b)", "Mod (a, b)", "Mod <fmod = 1> (a, b)", "Pow (a, two)", "Pow (a, real)"]
    calls += [f"Reduce{kind} <axes = [0]> (b)" for kind in ("Mean", "Prod", "L2", "Max")]
    compare_nodes(
        numbered(calls), 13, [{"a": a, "b": b}], mode, two=np.int64(2), real=np.float32([2, 3, 1, 0, 2])
    )


def test_arithmetic_on_sizes(mode):
    compare(model_of(SIZES), [{"x": floats(n, t, 8)} for n, t in [(3, 2), (1, 1), (7, 5), (2, 8)]], mode)


@pytest.mark.parametrize("opset", [11, 21])
def test_a_branch_in_a_scan_in_a_loop(opset, mode):
    feeds = [{"x": floats(rows, 3), "turns": np.array(turns)} for rows, turns in [(4, 3), (1, 1), (2, 5)]]
    compare(model_of(NESTED, opset), feeds, mode)


def test_loops_that_end_by_their_condition(mode):
    text = """doubling (float[N] x, int64 most) => (float[N] y, int64[T] turns) {
        hundred = Constant <value = float {100}> ()
        yes = Constant <value = bool {1}> ()
        y, turns = Loop (%s, yes, x) <body = turn (int64 i, bool go, float[N] a)
            => (bool on, float[N] b, int64 j) {
            b = Add (a, a)
            size = ReduceL1 <keepdims = 0> (b)
            on = Less (size, hundred)
            j = Identity (i)
        }>
    }"""
    for limit in ("most", '""'):
        compare(model_of(text % limit), [{"x": floats(3), "most": np.array(most)} for most in (2, 50)], mode)


def test_functions_with_defaults_and_left_out_inputs():
    compare(model_of(FUNCTIONS), [{"x": floats(5, 3)}])


RECURRENT = [
    (
        "RNN",
        1,
        'activations = ["LeakyRelu", "ScaledTanh"], activation_alpha = [0.3, 0.7], activation_beta = [0.4]',
    ),
    ("RNN", 1, "clip = 0.6"),
    ("GRU", 3, "clip = 0.9"),
    ("GRU", 3, "linear_before_reset = 1"),
    ("LSTM", 4, "clip = 0.7"),
    ("LSTM", 4, "input_forget = 1"),
    ("LSTM", 4, 'activations = ["Sigmoid", "Softsign", "Relu", "Sigmoid", "Tanh", "Softplus"]'),
]


@pytest.mark.parametrize(("op", "gates", "options"), RECURRENT)
def test_recurrent_networks_in_both_directions_with_lengths(op, gates, options):
    weights = {"w": floats(2, gates * 3, 2), "r": floats(2, gates * 3, 3), "b": floats(2, gates * 6)}
    outputs, more = ("y, last, memory", ", h, p") if op == "LSTM" else ("y, last", "")
    line = (
        f'{outputs} = {op} <hidden_size = 3, direction = "bidirectional", {options}> (x, w, r, b, n, h{more})'
    )
    feeds = [
        {"x": floats(steps, len(n), 2), "n": np.int32(n), "h": floats(2, len(n), 3)}
        for steps, n in [(4, [4, 1, 3]), (3, [0, 2])]
    ]
    compare_nodes([line], 14, feeds, p=floats(2, 9), **weights)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantized_ops(dtype):
    def whole(*shape):
        return (floats(*shape) * 30 + (128 if dtype == "uint8" else 0)).astype(dtype)

    lines = [
        "q = QuantizeLinear (x, step, zero)",
        "per_channel = QuantizeLinear <axis = 1> (x, steps, zeros)",
        "back = DequantizeLinear <axis = 1> (per_channel, steps, zeros)",
        "dynamic, its_step, its_zero = DynamicQuantizeLinear (x)",
        "product = MatMulInteger (q, matrix, zero, zeros)",
        "narrow = QLinearMatMul (q, step, zero, matrix, steps, zeros, coarse, zero)",
        "sums = ConvInteger <pads = [1, 0, 2, 1], group = 2> (q, filters, zero, zero)",
        "image = QLinearConv <group = 2> (q, step, zero, filters, steps, zero, coarse, zero, bias)",
    ]
    weights = {
        "step": np.float32(0.013),
        "coarse": np.float32(0.11),
        "steps": np.float32([0.011, 0.02, 0.031, 0.047]),
        "zero": whole(1)[0],
        "zeros": whole(4),
        "matrix": whole(5, 4),
        "filters": whole(4, 2, 2, 2),
        "bias": np.int32([100, -2000, 0, 77]),
    }
    compare_nodes(lines, 13, [{"x": floats(2, 4, 3, 5)}], **weights)
