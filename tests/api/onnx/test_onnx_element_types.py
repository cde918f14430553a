"""Unsigned integers, bit casts and determinants in ONNX models, and the advice for what stays refused."""

import numpy as np
import onnx
import pytest

from oarlock.importing.problems import UnsupportedModelError
from oarlock.onnx import backend
from support.onnx_models import model_of

TOP = 2**64 - 1


def run(text, *inputs, opset=21):
    return backend.prepare(model_of(text, opset)).run(list(inputs))


def test_uint64_beyond_int64():
    x = np.array([[TOP, 2**63], [3, 5]], np.uint64)
    text = """g (uint64[2, 2] x, int64 three)
        => (uint64[2, 2] m, uint64[2] mean, uint64[2, 2] p, uint64[2, 2] g) {
        m = MatMul (x, x)
        axes = Constant <value = int64[1] {0}> ()
        mean = ReduceMean <keepdims = 0> (x, axes)
        p = Pow (x, three)
        g = Gemm (x, x, x)
    }"""
    for result, expected in zip(
        run(text, x, np.array(3)), [x @ x, x.sum(0) // 2, x**3, x @ x + x], strict=True
    ):
        np.testing.assert_array_equal(result, expected, strict=True)
    assert not run(text, x, np.array(-1))[2].any()


@pytest.mark.parametrize(
    ("name", "number", "large"), [("uint16", 4, 6e4), ("uint32", 12, 4e9), ("uint64", 13, 1e19)]
)
def test_a_cast_from_floats_reaches_the_top_half_and_wraps_below_zero(name, number, large):
    (result,) = run(
        f"g (double[3] x) => ({name}[3] y) {{ y = Cast <to = {number}> (x) }}", np.array([2.7, large, -1])
    )
    assert (result.dtype, result.tolist()) == (name, [2, int(large), np.iinfo(name).max])


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 26, reason="this onnx has no BitCast")
def test_bit_casts_between_floats_and_unsigned_integers():
    text = """g (double[3] x) => (uint64[3] bits, double[3] back) {
        bits = BitCast <to = 13> (x)
        back = BitCast <to = 11> (bits)
    }"""
    x = np.array([-0.0, -1.5, np.inf])
    bits, back = run(text, x, opset=26)
    assert bits.dtype == "uint64" and bits.tobytes() == back.tobytes() == x.tobytes()


def test_determinants_that_need_pivots_or_are_zero():
    x = np.random.default_rng(0).normal(size=(4, 4, 4))
    x[1], x[2, :, 1] = np.eye(4)[[1, 2, 3, 0]], 0
    (result,) = run("g (double[N, 4, 4] x) => (double[N] y) { y = Det (x) }", x)
    np.testing.assert_allclose(result, np.linalg.det(x), 1e-12, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (string[1] x) => (string[1] y) { y = Identity (x) }", "element type string.*tokenize text"),
        ("g (float[1] x) => (string[1] y) { y = Cast <to = 8> (x) }", "element type string.*in Python"),
        ("g (float[1] x) => (float8e5m2[1] y) { y = Cast <to = 19> (x) }", "float8e5m2.*bfloat16 file"),
        ("g (float8e4m3fn[1] x) => (float[1] y) { y = Cast <to = 1> (x) }", "float8e4m3fn.*int8 or int4"),
        ("g (float[1] x) => (float[1] y) { y = ai.onnx.ml.Binarizer (x) }", "ml.Binarizer.*ONNX Runtime"),
        ("g (uint8[9] x) => (uint8[H, W, 3] y) { y = ImageDecoder (x) }", "op ImageDecoder.*Pillow"),
    ],
)
def test_a_refusal_names_the_thing_and_says_what_to_do(text, message):
    model = model_of(text, 21)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    with pytest.raises(UnsupportedModelError, match=message) as caught:
        backend.prepare(model)
    assert str(caught.value).count(". ") <= 2  # It has no advice about anything else.
