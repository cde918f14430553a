"""Between float32 and small integers, where an integer `q` stands for `(q - zero) * scale`.

The scale and the zero point broadcast against the tensor, so they may differ along any axis.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.graph.builder import apply, full
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import BYTES, FLOAT32, INT16, INT32, UINT16
from oarlock.graph.ir.formula import Expression, constant, nearest_integer, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.narrow import Narrow
from oarlock.graph.ir.views import Strided, in_logical_order
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import ElementwiseOp
from oarlock.graph.program import Variable
from oarlock.graph.sizes import broadcast_shapes, same_size

QUANTIZED_DTYPES = (*BYTES, INT16, UINT16)


def _as_float(zero: Expression) -> Expression:
    """A float constant is an argument of its kernel, so layers with different zero points share code."""
    return constant(zero.detail, FLOAT32) if zero.kind == "constant" else zero.astype(FLOAT32)


class QuantizationOp(ElementwiseOp):
    """No operand is promoted: each must have the dtype that the op asks for."""

    inputs = (Slot("X"), Slot("Scale"), Slot("Zero"))
    accepts = (FLOAT32,)


@define_op
class Quantize(QuantizationOp):
    """`round(X / Scale) + Zero` in the dtype of `Zero`, saturated. Ties go to even, and NaN to the lowest."""

    name = "quantize"
    unpromoted = ("Zero",)

    def infer_meta(self, x: TensorMeta, scale: TensorMeta, zero: TensorMeta) -> TensorMeta:  # type: ignore[override]
        require_dtype(x, [FLOAT32])
        require_dtype(scale, [FLOAT32], "the scale")
        require_dtype(zero, QUANTIZED_DTYPES, "the zero point")
        return TensorMeta(broadcast_shapes(x.shape, scale.shape, zero.shape), zero.dtype)

    def formula(self, x: Expression, scale: Expression, zero: Expression) -> Expression:
        limits, offset = np.iinfo(zero.dtype), _as_float(zero)
        # The bounds are whole numbers, so they may be applied before the rounding. Each is one instruction.
        low, high, steps = limits.min - offset, limits.max - offset, x / scale
        steps = where(steps > low, steps, low)
        steps = where(steps < high, steps, high)
        whole, is_symmetric = nearest_integer(steps), zero.kind == "constant" and not zero.detail
        return (whole if is_symmetric else whole + nearest_integer(offset)).astype(zero.dtype)


@define_op
class LookUp(OpDefinition):
    """The element of `Table`, which has 256 bytes, that each byte of `X` numbers. -1 is the last."""

    name = "look_up"
    inputs = (Slot("X"), Slot("Table"))

    def infer_meta(self, x: TensorMeta, table: TensorMeta) -> TensorMeta:
        require_dtype(x, BYTES)
        require_dtype(table, BYTES, "the table")
        if table.rank != 1 or not same_size(table.shape[0], 256):
            raise ValueError(f"the table must have shape [256], but it is {table}")
        return TensorMeta(x.shape, table.dtype)

    def shares_layout_with(self, slot: str) -> bool:
        return slot == "X"

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, table: Strided) -> Strided:
        return in_logical_order(loops.look_up(table, x.take_axes(out.memory_order)), out)


@define_op
class Dequantize(QuantizationOp):
    """`(X - Zero) * Scale` in float32. `X` may also be int32, as a bias is."""

    name = "dequantize"
    unpromoted = ("X", "Zero")

    def infer_meta(self, x: TensorMeta, scale: TensorMeta, zero: TensorMeta) -> TensorMeta:  # type: ignore[override]
        require_dtype(x, (*QUANTIZED_DTYPES, INT32))
        require_dtype(scale, [FLOAT32], "the scale")
        require_dtype(zero, [x.dtype], "the zero point")
        return TensorMeta(broadcast_shapes(x.shape, scale.shape, zero.shape), FLOAT32)

    def formula(self, x: Expression, scale: Expression, zero: Expression) -> Expression:
        if x.dtype == INT32:
            return (x - zero).astype(FLOAT32) * scale
        return (x.astype(FLOAT32) - _as_float(zero)) * scale

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *settings: Strided) -> Strided:  # type: ignore[override]
        if x.dtype in BYTES and not any(each.rank for each in settings):
            result = loops.widen(self.formula, x, *settings)
        else:
            result = super().lower(loops, out, x, *settings)
        form = loops.narrow_form(x) or Narrow.of(x)
        if x.dtype not in BYTES or x.shape != out.shape or not loops.is_fixed(form.values):
            return result
        shape = broadcast_shapes((1,) * x.rank, *(each.shape for each in settings))
        scales, zeros = (each.broadcast_to(shape) for each in settings)
        return loops.note_narrow_form(result, replace(form, scales=scales, zeros=zeros))

    def gradient(self, grad: Variable, out: Variable, x: Variable, scale: Variable, zero: Variable) -> Any:
        return None, grad * apply("dequantize", x, full((), 1, FLOAT32), zero), None
