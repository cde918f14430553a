"""ONNX Runtime judges models whose weights have 2, 4, 8 or 16 bits."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import oarlock
from oarlock import static
from oarlock.importing.problems import UnsupportedModelError
from oarlock.kernels.cpu.library.narrow_matmul.binding import NarrowMatmulKernel
from support.onnx_models import model_of

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4


def floats(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def saved(path, nodes, x, output_dtype=None, **weights):
    """A model from `x`, whose first size is left open, to `y`."""
    model = model_of(f"narrow () => () {{ {nodes} }}", 21, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    x_type, y_type = (
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in (x.dtype, output_dtype or x.dtype)
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("x", x_type, [None, *x.shape[1:]]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("y", y_type, None))
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


def theirs(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def compare(executor, path, x, tolerance=None):
    program, _, fetches = oarlock.onnx.load(path, executor)
    for rows in (x[:1], x):
        assert_close(executor.run(program, {"x": rows}, fetches)[0], theirs(path, rows), tolerance)


def assert_close(found, expected, tolerance=None):
    tolerance = tolerance or (3e-3 if expected.dtype == "float16" else 2e-6)
    np.testing.assert_allclose(found, expected, 0, tolerance * np.abs(expected).max(), strict=True)


def n_bits(path, x, columns, bits, block_size, zeros=None, has_bias=False, level=0):
    depth = x.shape[-1]
    blocks = -(-depth // block_size)
    weights = {
        "b": integers("uint8", columns, blocks, block_size * bits // 8),
        "scales": floats(columns * blocks, dtype=x.dtype) / 16,
    }
    if zeros == "float":
        weights["zeros"] = floats(columns, blocks, dtype=x.dtype) + 7
    elif zeros:
        weights["zeros"] = integers("uint8", columns * -(-blocks * bits // 8))
    if has_bias:
        weights["bias"] = floats(columns, dtype=x.dtype)
    settings = f"K={depth}, N={columns}, bits={bits}, block_size={block_size}, accuracy_level={level}"
    optional = ("zeros" if zeros else '""') + ', "", bias' * has_bias
    return saved(path, f"y = com.microsoft.MatMulNBits <{settings}> (x, b, scales, {optional})", x, **weights)


@pytest.fixture
def narrow_matmuls(monkeypatch):
    found, original = [], NarrowMatmulKernel.__init__
    monkeypatch.setattr(
        NarrowMatmulKernel, "__init__", lambda *given: found.append(given[1]) or original(*given)
    )
    return found


def widens_in_kernel(place, mode):
    return mode == "compiled" and place.is_host


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((11, 64), "float32", (32, 4, 32)),
        ((3, 4, 77), "float32", (19, 4, 16, "packed", True)),
        ((11, 288), "float32", (33, 4, 256, "float")),
        ((11, 96), "float16", (24, 4, 32, "packed", True)),
        ((11, 50), "float32", (9, 8, 16, "packed")),
        ((11, 128), "float16", (16, 8, 64)),
        ((11, 80), "float32", (20, 2, 16, "packed")),
    ],
    ids=str,
)
def test_matmul_n_bits(tmp_path, executor, place, mode, narrow_matmuls, shape, dtype, settings):
    x = floats(*shape, dtype=dtype)
    compare(executor, n_bits(tmp_path, x, *settings), x)
    if widens_in_kernel(place, mode):
        assert [(each.left.dtype, each.scales.dtype) for each in narrow_matmuls] == [("float32", dtype)]


@pytest.mark.parametrize(("depth", "bits"), [(192, 4), (40, 4), (77, 4), (64, 8)])
def test_accuracy_level_4_is_as_accurate_as_theirs(tmp_path, executor, narrow_matmuls, depth, bits):
    x = floats(40, depth)
    exact = theirs(n_bits(tmp_path, x, 48, bits, 128, "packed"), x)
    path = n_bits(tmp_path, x, 48, bits, 128, "packed", level=4)
    program, _, fetches = oarlock.onnx.load(path, executor)
    ours = executor.run(program, {"x": x}, fetches)[0]
    assert np.std(ours - exact) <= 1.1 * np.std(theirs(path, x) - exact)
    assert all((each.left.dtype == "int8") == (bits == 4 and depth != 77) for each in narrow_matmuls)


def test_a_block_for_each_step_of_depth_and_a_weight_that_is_left_out(tmp_path, executor):
    x, settings = floats(3, 32), "com.microsoft.MatMulNBits <K=32, N=8, block_size=16, bits=4>"
    weights = {"b": integers("uint8", 8, 2, 8), "s": floats(8, 2), "g": np.arange(32, dtype="int32") % 2}
    compare(executor, saved(tmp_path, f'y = {settings} (x, b, s, "", g)', x, **weights), x)
    weights = {"b": integers("uint8", 0, 2, 8), "s": floats(0), "c": floats(8)}
    program, _, fetches = oarlock.onnx.load(
        saved(tmp_path, f'y = {settings} (x, b, s, "", "", c)', x, **weights)
    )
    np.testing.assert_array_equal(executor.run(program, {"x": x}, fetches)[0], [weights["c"]] * 3)


# The weight's dtype, its axis, its block size, whether it has zero points, and the scales' dtype.
DEQUANTIZED = [
    (INT4, 0, 16, False, "float32"),
    (UINT4, 0, 7, True, "float16"),
    (INT4, 1, 0, True, "float32"),
    ("int8", 1, 0, False, "float32"),
    ("uint8", 1, 0, True, "float16"),
    ("uint8", None, 0, True, "float32"),
    ("int8", 0, 32, True, "float32"),
]


def dequantizing(shape, dtype, axis, block_size, has_zeros, scales):
    sizes = [] if axis is None else [shape[axis]]
    if block_size:
        sizes = [-(-size // block_size) if each == axis else size for each, size in enumerate(shape)]
    weights = {"q": integers(dtype, *shape), "s": np.asarray(floats(*sizes, dtype=scales) / 16, scales)}
    if has_zeros:
        weights["z"] = np.asarray(integers(dtype, *sizes))
    return f"w = DequantizeLinear <axis={axis or 0}, block_size={block_size}> ({', '.join(weights)})", weights


@pytest.mark.parametrize("form", DEQUANTIZED, ids=str)
def test_a_dequantized_weight_in_a_matmul(tmp_path, executor, place, mode, narrow_matmuls, form):
    node, weights = dequantizing((45, 37), *form)
    x = floats(11, 45, dtype=form[-1])
    compare(executor, saved(tmp_path, f"{node} y = MatMul (x, w)", x, **weights), x)
    assert narrow_matmuls or not widens_in_kernel(place, mode)


@pytest.mark.parametrize("form", DEQUANTIZED, ids=str)
def test_a_dequantized_table_and_its_transpose(tmp_path, executor, form):
    node, weights = dequantizing((45, 38), *form)
    x = np.array([44, 0, -3, 17])
    nodes = f"{node} rows = Gather (w, x) y = Gemm <transB=1> (rows, w)"
    compare(executor, saved(tmp_path, nodes, x, form[-1], **weights), x)


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zeros", "axes"),
    [
        (INT4, 4, False, (0, 1)),
        (UINT4, 4, True, (0, 0)),
        (INT4, 4, True, (1, 0)),
        ("uint8", 4, False, (0, 1)),
        ("uint8", 4, True, (0, 1)),
        ("uint8", 8, True, (0, 1)),
        ("uint8", 2, False, (0, 1)),
    ],
    ids=str,
)
def test_gather_block_quantized(tmp_path, executor, dtype, bits, has_zeros, axes):
    share, x = 8 // bits if dtype == "uint8" else 1, np.array([[3, -1], [100, 20]])
    blocks = (3, 48) if axes[1] == 0 else (35, 3)
    weights = {"q": integers(dtype, 35, 48 // share), "s": floats(*blocks)}
    if has_zeros:
        weights["z"] = integers(dtype, blocks[0], -(-blocks[1] // share))
    settings = f"bits={bits}, block_size=16, gather_axis={axes[0]}, quantize_axis={axes[1]}"
    node = f"y = com.microsoft.GatherBlockQuantized <{settings}> (q, x, s{', z' * has_zeros})"
    compare(executor, saved(tmp_path, node, x, "float32", **weights), x)


@pytest.mark.parametrize("activations", ["float16", "float32"])
def test_float16_weights(tmp_path, executor, place, mode, narrow_matmuls, activations):
    x = floats(11, 45, dtype=activations)
    nodes = "w = CastLike (h, x) y = Gemm <transB=1> (x, w)"
    compare(executor, saved(tmp_path, nodes, x, h=floats(37, 45, dtype="float16")), x)
    assert narrow_matmuls or not widens_in_kernel(place, mode)


def test_four_bit_integers_are_refused_where_eight_would_differ(tmp_path):
    path = saved(
        tmp_path, "y = QuantizeLinear (x, s, z)", floats(2), "int8", s=floats(1), z=integers(INT4, 1)
    )
    with pytest.raises(UnsupportedModelError, match="QuantizeLinear with 4-bit integers"):
        oarlock.onnx.load(path)


def test_a_matmul_n_bits_whose_weights_are_too_few_is_refused(tmp_path):
    node = "y = com.microsoft.MatMulNBits <K=64, N=8, block_size=16, bits=4> (x, b, s)"
    with pytest.raises(ValueError, match="MatMulNBits node 'y'"):
        oarlock.onnx.load(saved(tmp_path, node, floats(1, 64), b=integers("uint8", 8, 3, 8), s=floats(8, 4)))


@pytest.mark.parametrize("level", [0, 4])
def test_saving_and_exporting_keep_the_weights_small(tmp_path, narrow_matmuls, level):
    x, executor = floats(3, 512), static.Executor("cpu")
    path = n_bits(tmp_path, x, 256, 4, 32, "packed", True, level)
    program, _, fetches = oarlock.onnx.load(path)
    feeds = [program.global_block().var("x")]
    (expected,) = executor.run(program, {"x": x}, fetches)
    static.save_inference_model(str(tmp_path / "own"), feeds, fetches, executor, program=program)
    oarlock.onnx.export(tmp_path / "exported", feeds, fetches, program=program)
    assert all(each.stat().st_size < 1.2 * path.stat().st_size for each in tmp_path.iterdir())
    narrow_matmuls.clear()
    program, _, fetches = static.load_inference_model(str(tmp_path / "own"), executor)
    np.testing.assert_array_equal(executor.run(program, {"x": x}, fetches)[0], expected)
    assert narrow_matmuls
    assert_close(theirs(tmp_path / "exported.onnx", x), expected)
    compare(executor, tmp_path / "exported.onnx", x)


@pytest.mark.parametrize("storage", ["raw", "listed", "external"])
@pytest.mark.parametrize("columns", [2048, 2047])
def test_a_large_int4_tensor_loads_again_from_the_disk_cache(tmp_path, storage, columns):
    """The file is large enough for a map of its weights, and has enough ops for its program to be kept."""
    node, weights = dequantizing((2049, columns), INT4, 0, 64, True, "float32")
    chain = " ".join(f"a{number + 1} = Neg (a{number})" for number in range(120))
    x = floats(2, 2049)
    path = saved(tmp_path, f"{node} a0 = MatMul (x, w) {chain} y = Identity (a120)", x, **weights)
    expected, model = theirs(path, x), onnx.load(path)
    if storage == "listed":
        tensor = model.graph.initializer[0]
        tensor.int32_data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")
    onnx.save(model, path, save_as_external_data=storage == "external", location="weights")
    for _ in range(2):
        program, _, fetches = oarlock.onnx.load(path)
        assert_close(static.Executor("cpu").run(program, {"x": x}, fetches)[0], expected, 1e-5)


@pytest.mark.parametrize("level", [0, 4])
def test_bfloat16_matmul_n_bits(tmp_path, executor, level):
    """ONNX Runtime has no such kernel on a CPU, so it runs the float32 model."""
    x = floats(5, 64)
    expected = theirs(n_bits(tmp_path, x, 24, 4, 32, "packed"), x)
    x = x.astype(ml_dtypes.bfloat16)
    program, _, fetches = oarlock.onnx.load(n_bits(tmp_path, x, 24, 4, 32, "packed", level=level), executor)
    (found,) = executor.run(program, {"x": x}, fetches)
    assert found.dtype == x.dtype
    assert_close(found.astype("float32"), expected, 0.02)
