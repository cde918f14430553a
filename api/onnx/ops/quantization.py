"""Quantized ops, for integer types. They give exact results, and are no faster than their float forms."""

import math
from typing import Any, Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import FLOAT32, FLOAT64, INT32, INTEGERS, UINT8, DType
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import Ints, imports

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


def _spread(setting: Variable, x: Variable, axis: int, block_size: int = 0) -> Variable:
    """A per-tensor, per-axis or per-block scale or zero point, shaped to broadcast against `x`."""
    if setting.shape in ([], [1]):
        return tensor.reshape(setting, [])
    axis = normalize_axis(axis, x.ndim)
    if block_size > 0:
        return tensor.gather(setting, tensor.arange(size_of(x, axis)) // block_size, axis)
    if setting.ndim != 1:
        raise ValueError(
            f"without a block size, a scale or zero point has at most one axis, unlike {setting!r}"
        )
    return tensor.reshape(setting, [-1, *[1] * (x.ndim - axis - 1)])


def _rounded(steps: Variable, zero: Variable | None, dtype: DType) -> Variable:
    """Rounds to the quantized dtype, with saturation. NaN becomes the lowest value."""
    if dtype not in INTEGERS:
        raise NotImplementedError(f"results of type {dtype}")
    whole = tensor.round(widened(steps))
    whole = whole if zero is None else whole + zero.astype(whole.dtype)
    return tensor.where(tensor.isnan(whole), -math.inf, whole).astype(dtype)


def _centred(x: Variable, zero: Variable | None) -> Variable:
    return cast_to(x, INT32) if zero is None else cast_to(x, INT32) - cast_to(zero, INT32)


@imports("QuantizeLinear")
def quantize(
    x: Variable,
    scale: Variable,
    zero: Variable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Variable:
    """`saturate` is only for 8-bit floats."""
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    working = dtype_of(precision) if precision else scale.dtype
    steps = cast_to(x, working) / cast_to(_spread(scale, x, axis, block_size), working)
    return _rounded(steps, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@imports("DequantizeLinear")
def dequantize(
    x: Variable,
    scale: Variable,
    zero: Variable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Variable:
    steps = _centred(x, None if zero is None else _spread(zero, x, axis, block_size))
    values = steps.astype(FLOAT32) * widened(_spread(scale, x, axis, block_size))
    return cast_to(values, dtype_of(output_dtype) if output_dtype else scale.dtype)


@imports("DynamicQuantizeLinear")
def quantize_to_range(x: Variable) -> list[Variable]:
    options: dict[str, Any] = {"axes": tuple(range(x.ndim)), "keepdim": False, "allow_empty": True}
    low, high = tensor.minimum(apply("min", x, **options), 0), tensor.maximum(apply("max", x, **options), 0)
    scale = tensor.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, None, UINT8)
    return [_rounded(x / scale, zero, UINT8), scale, zero]


def _for_rows(setting: Variable, a: Variable) -> Variable:
    return _spread(setting, a, -2) if setting.ndim <= 1 else setting


@imports("MatMulInteger")
def integer_matmul(
    a: Variable, b: Variable, a_zero: Variable | None = None, b_zero: Variable | None = None
) -> Variable:
    return _centred(a, None if a_zero is None else _for_rows(a_zero, a)) @ _centred(b, b_zero)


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
    factor = widened(_for_rows(a_scale, a)) * widened(b_scale) / widened(y_scale)
    return _rounded(integer_matmul(a, b, a_zero, b_zero).astype(FLOAT32) * factor, y_zero, y_zero.dtype)


def _convolved(
    x: Variable, w: Variable, x_zero: Variable | None, w_zero: Variable | None, **attributes: Any
) -> Variable:
    """Integer convolution, computed in float64, which holds every such sum exactly."""
    image = _centred(x, None if x_zero is None else x_zero.reshape([]))
    filters = _centred(w, None if w_zero is None else _spread(w_zero, w, 0))
    convolution = imports.find("Conv")
    assert convolution is not None
    given = {name: value for name, value in attributes.items() if value is not None}
    sums: Variable = convolution(image.astype(FLOAT64), filters.astype(FLOAT64), attributes=given)[0]
    return tensor.round(sums).astype(INT32)


@imports("ConvInteger")
def integer_convolution(
    x: Variable,
    w: Variable,
    x_zero: Variable | None = None,
    w_zero: Variable | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Variable:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return _convolved(x, w, x_zero, w_zero, auto_pad=auto_pad, group=group, **window)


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
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Variable:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    sums = _convolved(x, w, x_zero, w_zero, auto_pad=auto_pad, group=group, **window)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    factor = x_scale * _spread(w_scale, sums, 1) / y_scale
    return _rounded(sums.astype(FLOAT32) * factor, y_zero, y_zero.dtype)
