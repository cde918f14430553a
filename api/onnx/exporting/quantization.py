"""Between float32 and small integers. ONNX's own ops are used where they fit, so that runtimes fuse them."""

import numpy as np

from oarlock.graph.dtypes import BYTES, FLOAT32, INT32
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.nodes import OnnxTensor, checked_sizes, constant, expanded, node, reshaped
from oarlock.onnx.exporting.table import translates


def _along_one_axis(
    op_type: str, out: TensorMeta, x: OnnxTensor, scale: OnnxTensor, zero: OnnxTensor
) -> OnnxTensor | None:
    """ONNX's op, if the scale and the zero point vary along at most one axis of `x`."""
    settings = (scale, zero)
    axes = {axis for each in settings for axis in range(-each.rank, 0) if each.shape[axis] != 1}
    if len(axes) > 1 or x.shape != out.shape:
        return None
    if not axes:
        numbers = (reshaped(each, []) if each.rank else each for each in settings)
        return node(op_type, x, *numbers, dtype=out.dtype)
    (axis,) = axes

    def vector(setting: OnnxTensor) -> OnnxTensor:
        if setting.array is not None and isinstance(length := x.shape[axis], int):
            return constant(np.broadcast_to(setting.array.reshape(-1), length).copy())
        flat = reshaped(setting, [-1])
        is_whole = setting.rank >= -axis and setting.shape[axis] == x.shape[axis]
        return flat if is_whole else expanded(flat, [x.size(axis)])

    return node(op_type, x, *map(vector, settings), dtype=out.dtype, axis=axis % x.rank)


@translates("quantize", widens=False)
def quantize(out: TensorMeta, x: OnnxTensor, scale: OnnxTensor, zero: OnnxTensor) -> OnnxTensor:
    if out.dtype in BYTES and (found := _along_one_axis("QuantizeLinear", out, x, scale, zero)) is not None:
        return found
    limits = np.iinfo(out.dtype)
    return node("Clip", node("Round", x / scale) + zero.astype(FLOAT32), limits.min, limits.max)


@translates("dequantize", widens=False)
def dequantize(out: TensorMeta, x: OnnxTensor, scale: OnnxTensor, zero: OnnxTensor) -> OnnxTensor:
    # ONNX allows int32 only with a zero point of 0.
    fits = x.dtype in BYTES or (x.dtype == INT32 and zero.array is not None and not zero.array.any())
    if fits and (found := _along_one_axis("DequantizeLinear", out, x, scale, zero)) is not None:
        return found
    return (x.astype(INT32) - zero.astype(INT32)).astype(FLOAT32) * scale


@translates("look_up", widens=False)
def look_up(out: TensorMeta, x: OnnxTensor, table: OnnxTensor) -> OnnxTensor:
    size = table.size(0)
    table = checked_sizes(table, [isinstance(size, int) or size.equals(256)])
    return node("Gather", table, x.astype(INT32), axis=0)
