"""Ops on quantized tensors: the standard's, and those that ONNX Runtime's quantizer and optimizer write.

A matmul or a convolution sums in int32. Any other op is its float form between two conversions.
"""

from collections.abc import Callable
from typing import Any

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, full
from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional.windows import convolved, with_bias
from oarlock.onnx.ops.images import AutoPad, average_pool, geometry_of, global_average_pool, window_of
from oarlock.onnx.ops.quantization import dequantize, quantize, quantize_to_range, spread, unless_zero
from oarlock.onnx.table import Ints, imports


def _for_rows(setting: Variable, a: Variable) -> Variable:
    return spread(setting, a, -2) if setting.ndim <= 1 else setting


def _for_columns(setting: Variable) -> Variable:
    return setting.reshape([]) if setting.shape == [1] else setting


def _requantized(sums: Variable, factor: Variable, zero: Variable) -> Variable:
    return quantize(sums.astype(FLOAT32) * factor, full((), 1, FLOAT32), zero)


@imports("MatMulInteger")
def integer_matmul(
    a: Variable, b: Variable, a_zero: Variable | None = None, b_zero: Variable | None = None
) -> Variable:
    if a.ndim == 1:
        return tensor.squeeze(integer_matmul(tensor.unsqueeze(a, 0), b, a_zero, b_zero), -min(b.ndim, 2))
    if b.ndim == 1:
        return tensor.squeeze(integer_matmul(a, tensor.unsqueeze(b, 1), a_zero, b_zero), -1)
    a_zero, b_zero = unless_zero(a_zero), unless_zero(b_zero)
    zeros = None if a_zero is None else _for_rows(a_zero, a), None if b_zero is None else _for_columns(b_zero)
    return apply("integer_matmul", a, b, *zeros)


@imports("QLinearMatMul")
def quantized_matmul(
    a: Variable,
    a_scale: Variable,
    a_zero: Variable,
    b: Variable,
    b_scale: Variable,
    b_zero: Variable,
    y_scale: Variable,
    y_zero: Variable,
) -> Variable:
    scales = _for_rows(a_scale, a), _for_columns(b_scale), _for_columns(y_scale)
    left, right, result = (cast_to(each, FLOAT32) for each in scales)
    return _requantized(integer_matmul(a, b, a_zero, b_zero), left * right / result, y_zero)


@imports("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    a: Variable,
    b: Variable,
    a_scale: Variable,
    b_scale: Variable,
    a_zero: Variable | None = None,
    b_zero: Variable | None = None,
    bias: Variable | None = None,
) -> Variable:
    factor = cast_to(_for_rows(a_scale, a), FLOAT32) * cast_to(_for_columns(b_scale), FLOAT32)
    result = integer_matmul(a, b, a_zero, b_zero).astype(FLOAT32) * factor
    return cast_to(result if bias is None else result + bias, a_scale.dtype)


@imports("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Variable, b: Variable, b_scale: Variable, b_zero: Variable | None = None, bias: Variable | None = None
) -> Variable:
    steps, a_scale, a_zero = quantize_to_range(a)
    return scaled_matmul(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


@imports("com.microsoft.QGemm")
def quantized_gemm(
    a: Variable,
    a_scale: Variable,
    a_zero: Variable,
    b: Variable,
    b_scale: Variable,
    b_zero: Variable,
    c: Variable | None = None,
    y_scale: Variable | None = None,
    y_zero: Variable | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Variable:
    """Without a scale for the result, that is float32."""
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"it multiplies two matrices, but has {a!r} and {b!r}")
    if (y_scale is None) != (y_zero is None):
        raise ValueError("its result needs both a scale and a zero point, or neither")
    a, b = (tensor.transpose(each, [1, 0]) if swap else each for each, swap in ((a, transA), (b, transB)))
    sums = integer_matmul(a, b, a_zero, b_zero)
    sums, factor = sums if c is None else sums + c, a_scale.reshape([]) * alpha * _for_columns(b_scale)
    if y_scale is None or y_zero is None:
        return tensor.multiply(sums.astype(FLOAT32), factor)
    return _requantized(sums, factor / y_scale.reshape([]), y_zero)


@imports("ConvInteger")
def integer_convolution(
    x: Variable,
    w: Variable,
    x_zero: Variable | None = None,
    w_zero: Variable | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    geometry = geometry_of(window_of(x, w, kernel_shape), strides, dilations, pads, auto_pad)
    x_zero = unless_zero(x_zero)
    return convolved(
        x, w, geometry, group, None if x_zero is None else x_zero.reshape([]), unless_zero(w_zero)
    )


@imports("QLinearConv")
def quantized_convolution(
    x: Variable,
    x_scale: Variable,
    x_zero: Variable,
    w: Variable,
    w_scale: Variable,
    w_zero: Variable,
    y_scale: Variable,
    y_zero: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    sums = integer_convolution(x, w, x_zero, w_zero, auto_pad=auto_pad, group=group, **window)
    factor = x_scale.reshape([]) * spread(w_scale, sums, 1) / y_scale.reshape([])
    return _requantized(with_bias(sums, bias), factor, y_zero)


def _through_floats(function: Callable[..., Variable], result: Any, *operands: Any) -> Variable:
    """Each operand is (tensor, scale, zero point) and the result (scale, zero point), all per tensor."""
    if any(each[1] is None for each in operands) or result[0] is None or any(x is None for x, *_ in operands):
        raise ValueError("a quantized tensor or its scale is missing")
    scale, zero = result
    values = function(*(dequantize(*each) for each in operands))
    return quantize(values, scale, full((), 0, operands[0][0].dtype) if zero is None else zero)


def _binary(name: str, function: Callable[[Variable, Variable], Variable]) -> None:
    @imports(f"com.microsoft.{name}")
    def importer(
        a: Variable,
        a_scale: Variable,
        a_zero: Variable | None = None,
        b: Variable | None = None,
        b_scale: Variable | None = None,
        b_zero: Variable | None = None,
        scale: Variable | None = None,
        zero: Variable | None = None,
    ) -> Variable:
        return _through_floats(function, (scale, zero), (a, a_scale, a_zero), (b, b_scale, b_zero))


_binary("QLinearAdd", tensor.add)
_binary("QLinearMul", tensor.multiply)


@imports("com.microsoft.QLinearSigmoid")
def sigmoid(
    x: Variable,
    x_scale: Variable,
    x_zero: Variable | None = None,
    scale: Variable | None = None,
    zero: Variable | None = None,
) -> Variable:
    return _through_floats(functional.sigmoid, (scale, zero), (x, x_scale, x_zero))


@imports("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    x: Variable,
    x_scale: Variable,
    x_zero: Variable | None = None,
    scale: Variable | None = None,
    zero: Variable | None = None,
    *,
    alpha: float = 0.01,
) -> Variable:
    return _through_floats(lambda y: functional.leaky_relu(y, alpha), (scale, zero), (x, x_scale, x_zero))


@imports("com.microsoft.QLinearSoftmax", supplies=False)
def softmax(
    x: Variable,
    x_scale: Variable,
    x_zero: Variable | None = None,
    scale: Variable | None = None,
    zero: Variable | None = None,
    *,
    axis: int = -1,
    opset: int,
) -> Variable:
    """The attribute `opset` says which version of the standard's `Softmax` is meant."""
    if (standard := imports.find("Softmax", opset)) is None:
        raise ValueError(f"its attribute opset is {opset}")
    return _through_floats(
        lambda y: standard(y, attributes={"axis": axis})[0], (scale, zero), (x, x_scale, x_zero)
    )


def _channels_first(
    function: Callable[[Variable], Variable], is_last: bool
) -> Callable[[Variable], Variable]:
    return (lambda x: tensor.moveaxis(function(tensor.moveaxis(x, -1, 1)), 1, -1)) if is_last else function


@imports("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(
    x: Variable,
    x_scale: Variable,
    x_zero: Variable,
    scale: Variable,
    zero: Variable,
    *,
    channels_last: bool = False,
) -> Variable:
    function = _channels_first(global_average_pool, channels_last)
    return _through_floats(function, (scale, zero), (x, x_scale, x_zero))


@imports("com.microsoft.QLinearAveragePool")
def quantized_average_pool(
    x: Variable,
    x_scale: Variable,
    x_zero: Variable | None = None,
    scale: Variable | None = None,
    zero: Variable | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    def pooled(images: Variable) -> Variable:
        return average_pool(
            images,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _through_floats(_channels_first(pooled, channels_last), (scale, zero), (x, x_scale, x_zero))


@imports("com.microsoft.QLinearConcat")
def concat(scale: Variable, zero: Variable, *inputs: Variable, axis: int) -> Variable:
    if not inputs or len(inputs) % 3:
        raise ValueError("each of its tensors needs a scale and a zero point")
    operands = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    return _through_floats(lambda *parts: tensor.concat(parts, axis), (scale, zero), *operands)


@imports("com.microsoft.QLinearWhere")
def where(
    condition: Variable,
    x: Variable,
    x_scale: Variable,
    x_zero: Variable,
    y: Variable,
    y_scale: Variable,
    y_zero: Variable,
    scale: Variable,
    zero: Variable,
) -> Variable:
    operands = (x, x_scale, x_zero), (y, y_scale, y_zero)
    return _through_floats(lambda a, b: tensor.where(condition, a, b), (scale, zero), *operands)
