"""Conversions between floats and the integers that stand for them.

The planner turns the float ops between such conversions into integer ones (`passes/quantized.py`).
"""

from typing import Any

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import BYTES, FLOAT32, HALVES, UINT8, DType, promote
from oarlock.graph.ops.quantization import QUANTIZED_DTYPES
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.importing.values import known
from oarlock.onnx.ops.narrow_weights import dequantized, is_four_bits
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import imports


def spread(setting: Variable, x: Variable, axis: int, block_size: int = 0) -> Variable:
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


def _with_rank(setting: Variable, rank: int) -> Variable:
    return tensor.unsqueeze(setting, list(range(rank - setting.ndim))) if setting.ndim < rank else setting


def unless_zero(zero: Variable | None) -> Variable | None:
    """A zero point, or None if it is a constant of zeros, for which kernels need no correction."""
    if zero is None or zero.op is None or zero.op.inputs:
        return zero
    return zero if (elements := known(zero)) is None or elements.any() else None


def _zero_point(zero: Variable | None, x: Variable, axis: int, block_size: int, dtype: DType) -> Variable:
    zero = unless_zero(zero)
    return full((), 0, dtype) if zero is None else spread(zero, x, axis, block_size)


@imports("QuantizeLinear", "com.microsoft.QuantizeLinear")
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
    if dtype not in QUANTIZED_DTYPES:
        raise NotImplementedError(f"results of type {dtype}")
    if zero is not None and zero.dtype != dtype:
        raise TypeError(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    working = dtype_of(precision) if precision else scale.dtype
    x, scale = cast_to(x, working), cast_to(spread(scale, x, axis, block_size), working)
    if working != FLOAT32:
        x, scale = (x / scale).astype(FLOAT32), full((), 1, FLOAT32)
    return apply("quantize", x, scale, _zero_point(zero, x, axis, block_size, dtype))


@imports("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Variable,
    scale: Variable,
    zero: Variable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Variable:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    has_blocks = block_size > 0 and scale.shape not in ([], [1])
    if x.dtype in BYTES and (has_blocks or (dtype in HALVES and (x.persistable or is_four_bits(x)))):
        # The other op would spread the scales over whole blocks, and its result would need a cast.
        if not has_blocks:
            scale, block_size = _with_rank(spread(scale, x, axis), x.ndim), 0
            zero = None if zero is None else apply("reshape_like", zero, scale)
        scale = cast_to(scale, promote(scale.dtype, dtype))
        return cast_to(dequantized(x, scale, unless_zero(zero), axis, block_size), dtype)
    wide = cast_to(spread(scale, x, axis, block_size), FLOAT32)
    return cast_to(apply("dequantize", x, wide, _zero_point(zero, x, axis, block_size, x.dtype)), dtype)


@imports("DynamicQuantizeLinear")
def quantize_to_range(x: Variable) -> list[Variable]:
    options: dict[str, Any] = {"axes": tuple(range(x.ndim)), "keepdim": False, "allow_empty": True}
    low, high = apply("min", x, **options), apply("max", x, **options)
    low, high = tensor.minimum(low, 0), tensor.maximum(high, 0)
    scale = tensor.where(high == low, 1, (high - low) / 255)
    zero = apply("quantize", -low, scale, full((), 0, UINT8))
    return [apply("quantize", x, scale, zero), scale, zero]
