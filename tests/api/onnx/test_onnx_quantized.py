"""Quantized models in all three forms, bit for bit against NumPy, and what they cost."""

import itertools

import numpy as np
import onnx
import pytest

import oarlock
from oarlock import static
from support.onnx_models import model_of
from support.op_table.windows import conv2d, max_pool2d

f32 = np.float32
SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))


def whole(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng([1, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(f32)


def middle(dtype, offset=0):
    return np.array((128 if dtype == "uint8" else 0) + offset, dtype)


def quantized(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(zero.dtype)


def centered(x, zero):
    return x.astype(np.int64) - zero


def dequantized(x, scale, zero):
    return centered(x, zero).astype(f32) * scale


@pytest.fixture
def load(tmp_path):
    """Loads the nodes in `text` as a model. The first size of each feed is left open."""

    def load(text, feed, outputs, **weights):
        model = model_of(f"nodes () => () {{ {text} }}", 21, **{k: np.asarray(v) for k, v in weights.items()})
        model.opset_import.add(domain="com.microsoft", version=1)
        for name, array in feed.items():
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(name, element, [None, *array.shape[1:]])
            )
        for name in outputs.split():
            model.graph.output.add(name=name)
        onnx.save(model, tmp_path / "model.onnx")
        program, _, fetches = oarlock.onnx.load(tmp_path / "model.onnx")
        return program, fetches

    return load


def check(executor, loaded, feed, *expected):
    program, fetches = loaded
    for result, wanted in zip(executor.run(program, feed, fetches), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def specialization_of(loaded):
    (segment,) = static.plan(loaded[0], "cpu", loaded[1]).segments
    return segment.general()


def op_types(loaded, mode="compiled"):
    return [node.type for node in static.plan(loaded[0], "cpu", loaded[1], mode=mode).flow.nodes]


def stored_floats(loaded):
    """The number of kernels whose loops write a float32 tensor to memory."""
    nests = [kernel.nest for kernel in specialization_of(loaded).main.kernels if kernel.nest]
    return sum(any(nest.accesses[each.access].buffer.dtype == f32 for each in nest.stores) for nest in nests)


NETWORK = """
    xq = QuantizeLinear (x, s0, z0)          xd = DequantizeLinear (xq, s0, z0)
    w1d = DequantizeLinear <axis = 0> (w1, t1, u1)
    b1d = DequantizeLinear <axis = 0> (b1, b1_scale)
    a = Conv <pads = [1, 1, 1, 1]> (xd, w1d, b1d)
    ar = Relu (a)
    aq = QuantizeLinear (ar, s1, z1)         ad = DequantizeLinear (aq, s1, z1)
    p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (ad)
    pq = QuantizeLinear (p, s1, z1)          pd = DequantizeLinear (pq, s1, z1)
    w2d = DequantizeLinear (w2, t2, u2)
    c = Conv <pads = [1, 1, 1, 1], group = 12> (pd, w2d)
    cq = QuantizeLinear (c, s2, z2)          cd = DequantizeLinear (cq, s2, z2)
    r = Add (cd, pd)
    rq = QuantizeLinear (r, s3, z0)          rd = DequantizeLinear (rq, s3, z0)
    j = Concat <axis = 1> (rd, pd)
    jq = QuantizeLinear (j, s3, z0)          jd = DequantizeLinear (jq, s3, z0)
    e = Pad (jd, pads)
    eq = QuantizeLinear (e, s3, z0)          ed = DequantizeLinear (eq, s3, z0)
    g = GlobalAveragePool (ed)
    gq = QuantizeLinear (g, s0, z0)          gd = DequantizeLinear (gq, s0, z0)
    f = Flatten (gd)
    w3d = DequantizeLinear <axis = 0> (w3, t3, u3)
    y = Gemm <transB = 1> (f, w3d)
"""


def network(load, activations="uint8", weights="int8"):
    """A residual network in the QDQ form, its feed, and its result by integer arithmetic."""
    x, (s0, s1, s2, s3) = floats(2, 3, 9, 11), f32([0.021, 0.047, 0.09, 0.11])
    z0, z1, z2 = (middle(activations, each) for each in (3, -100, -9))
    w1, w2, w3 = whole(weights, 12, 3, 3, 3), whole(weights, 12, 1, 3, 3), whole(weights, 7, 24)
    t1, t2, t3 = np.linspace(0.002, 0.006, 12, dtype=f32), f32(0.005), np.linspace(0.01, 0.02, 7, dtype=f32)
    u1, u2, u3 = (
        np.full(12, middle(weights)),
        middle(weights, 2),
        middle(weights) + np.arange(7, dtype=weights),
    )
    b1, b1_scale, pads = whole("int16", 12).astype("int32"), s0 * t1, np.array([0, 0, 1, 0, 0, 0, 0, 2])
    given = dict(s0=s0, s1=s1, s2=s2, s3=s3, z0=z0, z1=z1, z2=z2, b1=b1, b1_scale=b1_scale, pads=pads)
    given |= dict(w1=w1, w2=w2, w3=w3, t1=t1, t2=t2, t3=t3, u1=u1, u2=u2, u3=u3)

    sums = conv2d(centered(quantized(x, s0, z0), z0), centered(w1, u1[0]), padding=(1, 1, 1, 1))
    a = sums.astype(f32) * (s0 * t1)[:, None, None] + (b1.astype(f32) * b1_scale)[:, None, None]
    aq = quantized(np.maximum(a, 0), s1, z1)
    pq = max_pool2d(aq.astype(float), kernel_size=3, stride=2, padding=1).astype(activations)
    sums = conv2d(centered(pq, z1), centered(w2, u2), padding=(1, 1, 1, 1), groups=12)
    cq, pd = quantized(sums.astype(f32) * (s1 * t2), s2, z2), dequantized(pq, s1, z1)
    jq = np.concatenate([quantized(dequantized(cq, s2, z2) + pd, s3, z0), quantized(pd, s3, z0)], 1)
    eq = np.pad(jq, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=z0)
    gq = quantized(centered(eq, z0).mean((2, 3)).astype(f32) * s3, s0, z0)
    y = (centered(gq, z0) @ centered(w3, u3[:, None]).T).astype(f32) * (s0 * t3)
    return load(NETWORK, {"x": x}, "y eq", **given), {"x": x}, y, eq


@pytest.mark.parametrize(("activations", "weights"), SIGNS)
def test_a_qdq_network_gives_the_bits_of_integer_arithmetic(executor, load, activations, weights):
    check(executor, *network(load, activations, weights))


def test_a_qdq_network_gives_those_bits_on_every_processor(cpu_target, load):
    check(static.Executor("cpu"), *network(load))


def test_a_qdq_network_stores_no_float_but_its_result(load, mode):
    loaded, *_ = network(load)
    types = op_types(loaded, mode)
    assert (types.count("integer_conv2d"), types.count("integer_matmul")) == (2, 1)
    assert not {"conv2d", "matmul"} & set(types)
    assert stored_floats(loaded) == 1
    (residual,) = (each for each in specialization_of(loaded).main.kernels if each.ops.count("quantize") >= 2)
    assert residual.call is not None and "add" in residual.ops


def test_any_value_of_a_qdq_network_can_be_fetched_or_fed(executor, load):
    (program, (y, _)), feed, expected, eq = network(load)
    result, ed = executor.run(program, feed, [y, "ed"])
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(ed, dequantized(eq, f32(0.11), middle("uint8", 3)))
    assert not executor.run(program, {"gd": np.zeros((2, 24, 1, 1), f32)}, [y])[0].any()


@pytest.mark.parametrize("way", ["saved", "exported"])
def test_a_qdq_network_comes_back_from_a_file(load, tmp_path, way):
    (program, fetches), feed, *expected = network(load)
    executor, x = static.Executor("cpu"), program.global_block().var("x")
    if way == "saved":
        static.save_inference_model(str(tmp_path / "again"), [x], fetches, executor, program=program)
        program, _, fetches = static.load_inference_model(str(tmp_path / "again"), executor)
    else:
        oarlock.onnx.export(tmp_path / "again.onnx", [x], fetches, program=program)
        program, _, fetches = oarlock.onnx.load(tmp_path / "again.onnx")
    assert op_types((program, fetches)).count("integer_conv2d") == 2
    check(executor, (program, fetches), feed, *expected)


def test_scales_along_the_depth_keep_a_matmul_in_floats(executor, load):
    feed, w, t = {"x": whole("uint8", 3, 4)}, whole("int8", 4, 4), f32([1, 2, 4, 8])
    text = "a = DequantizeLinear (x, s) b = DequantizeLinear <axis = 0> (w, t) y = MatMul (a, b)"
    loaded = load(text, feed, "y", s=f32(0.5), w=w, t=t)
    assert "integer_matmul" not in op_types(loaded)
    check(executor, loaded, feed, (feed["x"] * f32(0.5)) @ (w * t[:, None]))


def test_sums_that_int32_cannot_hold_stay_in_floats(executor, load):
    feed = {"x": np.full((1, 40_000), 255, "uint8")}
    text = "a = DequantizeLinear (x, s) b = DequantizeLinear (w, s) y = MatMul (a, b)"
    program, fetches = load(text, feed, "y", s=f32(1), w=feed["x"].T.repeat(2, 1))
    np.testing.assert_allclose(executor.run(program, feed, fetches)[0], [[255.0**2 * 40_000] * 2], 1e-3)


def test_a_matmul_of_unknown_depth_still_sums_whole_numbers(executor, load):
    feed, s, t, z = {"x": whole("uint8", 77, 5), "w": whole("uint8", 77, 3)}, f32(0.3), f32(0.7), np.uint8(9)
    text = "a = DequantizeLinear (x, s, z) b = DequantizeLinear (w, t) y = Gemm <transA = 1> (a, b)"
    y = (centered(feed["x"], z).T @ feed["w"]).astype(f32) * (s * t)
    check(executor, load(text, feed, "y", s=s, t=t, z=z), feed, y)


@pytest.mark.parametrize("scale", [-0.5, 0.0, 3e38])
def test_a_scale_that_reorders_or_merges_elements_is_applied_as_written(executor, load, scale):
    feed, s, z = {"x": whole("int8", 1, 2, 4, 4)}, f32(scale), np.int8(1)
    text = """a = DequantizeLinear (x, s, z) y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        back = QuantizeLinear (a, s, z)"""
    with np.errstate(all="ignore"):
        a = dequantized(feed["x"], s, z)
        back = quantized(np.where(np.isnan(a / s), -np.inf, a / s), 1, z)
    check(executor, load(text, feed, "y back", s=s, z=z), feed, a.reshape(1, 2, 2, 2, 2, 2).max((3, 5)), back)


def test_transposed_weights_and_one_dimensional_convolutions_sum_integers(executor, load):
    feed, t = {"x": whole("uint8", 2, 4, 9)}, f32([0.1, 0.2, 0.3])
    w, filters, s, z = whole("int8", 3, 9), whole("int8", 3, 4, 2), f32(0.7), np.uint8(9)
    text = """a = DequantizeLinear (x, s, z) b = DequantizeLinear <axis = 0> (w, t) c = Transpose (b)
        y = MatMul (a, c) f = DequantizeLinear <axis = 0> (filters, t) line = Conv <pads = [1, 0]> (a, f)"""
    loaded, x = load(text, feed, "y line", s=s, z=z, w=w, t=t, filters=filters), centered(feed["x"], z)
    assert not {"conv2d", "matmul"} & set(op_types(loaded))
    line = conv2d(x[:, :, None], centered(filters, 0)[:, :, None], padding=(0, 0, 1, 0))[:, :, 0]
    check(executor, loaded, feed, (x @ w.T).astype(f32) * (s * t), line.astype(f32) * (s * t)[:, None])


SILU = """
    a = DequantizeLinear (x, s, z)           g = Sigmoid (a)
    gq = QuantizeLinear (g, fine, z)         gd = DequantizeLinear (gq, fine, z)
    m = Mul (a, gd)                          b = Add (m, shift)
    y = QuantizeLinear (b, s, z)             other = Add (b, row)
    mixed = QuantizeLinear (other, s, z)
"""


def silu(load, dtype):
    feed, z = {"x": whole(dtype, 3, 5, 7, 19)}, middle(dtype, -30)
    s, fine, shift, row = f32(0.03), f32(0.007), f32([[0.4]]), floats(19)
    a = dequantized(feed["x"], s, z)
    b = a * dequantized(quantized(1 / (1 + np.exp(-a.astype(float))), fine, z), fine, z) + shift
    loaded = load(SILU, feed, "y mixed", s=s, z=z, fine=fine, shift=shift, row=row)
    return loaded, feed, quantized(b, s, z), quantized(b + row, s, z)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_function_of_one_byte_is_looked_up(executor, load, dtype):
    loaded, *rest = silu(load, dtype)
    check(executor, loaded, *rest)
    kernels = specialization_of(loaded).main.kernels
    ops = [op for each in kernels if each.nest.shape != (256,) for op in each.ops]
    assert ops.count("look_up") == 2 and "sigmoid" not in ops


def test_a_look_up_is_right_on_every_processor(cpu_target, load):
    check(static.Executor("cpu"), *silu(load, "int8"))


def kept_bytes(loaded):
    routines = specialization_of(loaded).routines_run_once
    return sum(np.prod(shape) * dtype.itemsize for each in routines for shape, dtype in each.memory.results)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_an_embedding_is_widened_only_where_it_is_read(executor, load, axis):
    feed, table = {"ids": np.array([[5, -1, 0], [999, 5, 7]])}, whole("uint8", 1000, 64)
    t = f32(0.3) if axis is None else np.linspace(1, 2, table.shape[axis], dtype=f32)
    z = whole("uint8", *t.shape)
    text = f"wide = DequantizeLinear <axis = {axis or 0}> (table, t, z) y = Gather (wide, ids)"
    loaded, shape = load(text, feed, "y", table=table, t=t, z=z), (-1, 1) if axis == 0 else t.shape
    check(executor, loaded, feed, dequantized(table, t.reshape(shape), z.reshape(shape))[feed["ids"]])
    assert kept_bytes(loaded) < table.nbytes and stored_floats(loaded) <= 2


def test_no_float_copy_is_kept_of_a_large_weight_that_a_float_op_reads(load):
    feed, w = {"x": floats(1, 256, 3, 3)}, whole("int8", 256, 256, 2, 2)
    text = "wide = DequantizeLinear (w, t) y = Conv (x, wide)"
    loaded = load(text, feed, "y", w=w, t=f32(0.25))
    assert kept_bytes(loaded) <= w.nbytes
    (result,) = static.Executor("cpu").run(loaded[0], feed, loaded[1])
    np.testing.assert_allclose(result, conv2d(feed["x"].astype(float), w * 0.25), atol=0.01)


DYNAMIC = """
    xq, s, z = DynamicQuantizeLinear (x)     sums = MatMulInteger (xq, w, z, u)
    wide = Cast <to = 1> (sums)              factor = Mul (s, t)
    scaled = Mul (wide, factor)              y = Add (scaled, bias)
    fused = com.microsoft.DynamicQuantizeMatMul (x, w, t, u, bias)
"""


@pytest.mark.parametrize(("weights", "channels"), [("int8", ()), ("int8", (19,)), ("uint8", (19,))])
def test_dynamic_quantization(executor, load, weights, channels):
    x, w, bias = floats(2, 5, 37), whole(weights, 37, 19), floats(19)
    t, u = abs(floats(19))[: 19 if channels else 1].reshape(channels), whole(weights, *channels)
    s = (x.max() - x.min()) / f32(255)
    z = quantized(-x.min(), s, np.uint8(0))
    y = (centered(quantized(x, s, z), z) @ centered(w, u)).astype(f32) * (s * t) + bias
    check(executor, load(DYNAMIC, {"x": x}, "y fused", w=w, t=t, u=u, bias=bias), {"x": x}, y, y)


def test_dynamic_quantization_reads_its_input_twice(load):
    weights = {"w": whole("int8", 64, 32), "t": f32(0.1), "u": np.int8(0), "bias": floats(32)}
    kernels = specialization_of(load(DYNAMIC, {"x": floats(2, 64)}, "y", **weights)).main.kernels
    x = kernels[0].reads[0]
    assert sum(x in each.reads for each in kernels) == 2
    assert kernels[-1].call is not None and kernels[-1].ops[-1] == "add"


@pytest.mark.parametrize(("activations", "weights"), SIGNS)
@pytest.mark.parametrize("pixels", [(7,), (5, 6), (3, 4, 5)])
def test_a_quantized_convolution_pads_with_its_zero_point(executor, load, activations, weights, pixels):
    x, w, rank = whole(activations, 2, 4, *pixels), whole(weights, 6, 4, *[2] * len(pixels)), len(pixels)
    z, u, bias = middle(activations, 5), whole(weights, 6), whole("int16", 6).astype("int32")
    s, t, r = f32(0.02), np.linspace(0.01, 0.02, 6, dtype=f32), f32(0.3)
    canvas = np.pad(centered(x, z), [(0, 0), (0, 0), *[(1, 0)] * rank])
    windows = np.lib.stride_tricks.sliding_window_view(canvas, w.shape[2:], tuple(range(2, 2 + rank)))
    filters = centered(w, u.reshape(-1, *[1] * (rank + 1)))
    sums = np.tensordot(windows, filters, ([1, *range(-rank, 0)], list(range(1, rank + 2)))) + bias
    y = np.moveaxis(quantized(sums.astype(f32) * (s * t / r), 1, z), -1, 1)
    text = f"y = QLinearConv <pads = {[1] * rank + [0] * rank}> (x, s, z, w, t, u, r, z, bias)"
    check(executor, load(text, {"x": x}, "y", s=s, z=z, w=w, t=t, u=u, r=r, bias=bias), {"x": x}, y)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_onnx_runtimes_quantized_ops(executor, load, dtype):
    x, other, w = whole(dtype, 2, 3, 4, 6), whole(dtype, 3, 1, 6), whole("int8", 5, 72)
    s, r, t, z, o = f32(0.03), f32(0.07), abs(floats(5)) / 100, middle(dtype, 4), middle(dtype, -20)
    a, b, bias = dequantized(x, s, z), dequantized(other, r, o), np.arange(5, dtype="int32") * 99
    steps, sums = centered(x, z), (centered(x, z).reshape(2, 72) @ w.T + bias).astype(f32)
    pooled = steps.reshape(2, 3, 2, 2, 3, 2).mean((3, 5)).astype(f32) * s
    calls = {
        "QLinearAdd (x, s, z, other, r, o, r, o)": quantized(a + b, r, o),
        'QLinearMul (x, s, z, other, r, "", r)': quantized(a * dequantized(other, r, 0), r, 0 * o),
        "QLinearLeakyRelu <alpha = 0.25> (x, s, z, s, o)": quantized(np.maximum(a, a / 4), s, o),
        "QLinearGlobalAveragePool (x, s, z, s, o)": quantized(
            steps.mean((2, 3), keepdims=True).astype(f32) * s, s, o
        ),
        "QLinearGlobalAveragePool <channels_last = 1> (x, s, z, s, o)": quantized(
            steps.mean((1, 2), keepdims=True).astype(f32) * s, s, o
        ),
        "QLinearAveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x, s, z, r, o)": quantized(
            pooled, r, o
        ),
        "QLinearConcat <axis = 1> (r, o, x, s, z, x, r, o)": np.concatenate([quantized(a, r, o), x], 1),
        "QLinearWhere (mask, x, s, z, other, r, o, r, o)": quantized(np.where(other > 9, a, b), r, o),
        "QGemm <transB = 1> (flat, s, z, w, t, u, bias, r, o)": quantized(sums * (s * t / r), 1, o),
        "QGemm <transB = 1, alpha = 2.0> (flat, s, z, w, t, u, bias)": sums * (s * 2 * t),
    }
    text = "flat = Flatten (x) " + " ".join(f"y{n} = com.microsoft.{call}" for n, call in enumerate(calls))
    weights = {"other": other, "w": w, "s": s, "r": r, "t": t, "z": z, "o": o, "bias": bias}
    outputs = " ".join(f"y{number}" for number in range(len(calls)))
    loaded = load(text, {"x": x}, outputs, **weights, u=np.zeros(5, "int8"), mask=other > 9)
    check(executor, loaded, {"x": x}, *calls.values())


def test_quantized_sigmoid_and_softmax_are_within_a_step(executor, load):
    feed, s, r, z = {"x": whole("uint8", 2, 3, 5)}, f32(0.03), f32(1 / 256), np.uint8(128)
    text = """y = com.microsoft.QLinearSigmoid (x, s, z, r)
        new = com.microsoft.QLinearSoftmax <axis = 1, opset = 13> (x, s, z, r)
        old = com.microsoft.QLinearSoftmax <axis = 1, opset = 11> (x, s, z, r)"""
    program, fetches = load(text, feed, "y new old", s=s, r=r, z=z)
    e = np.exp(dequantized(feed["x"], s, z).astype(float))
    expected = e / (1 + e), e / e.sum(1, keepdims=True), e / e.sum((1, 2), keepdims=True)
    for result, exact in zip(executor.run(program, feed, fetches), expected, strict=True):
        np.testing.assert_allclose(result, np.minimum(exact * 256, 255), atol=0.501)


def test_quantizing_saturates_and_takes_nan_to_the_lowest_value(executor, load):
    feed = {"x": np.tile(f32([np.nan, np.inf, -np.inf, 3e38, -3e38, 0.25, 0.75, -0.0]), 5)}
    loaded = load("y = QuantizeLinear (x, s, z)", feed, "y", s=f32(0.5), z=np.int8(3))
    check(executor, loaded, feed, np.tile(np.int8([-128, 127, -128, 127, -128, 3, 5, 3]), 5))


def test_a_scale_has_a_gradient(executor, load):
    feed, t = {"x": whole("int8", 3, 2)}, f32([0.5, 2])
    program, (y,) = load("y = DequantizeLinear (x, t, z)", feed, "y", t=t, z=np.int8([1, 2]))
    with static.program_guard(program):
        gradients = static.gradients([y.sum()], program.all_parameters())
    check(executor, (program, gradients), feed, centered(feed["x"], [1, 2]).sum(0).astype(f32))
