"""The matmul of 8-bit integers with zero points, which is the core of a quantized layer.

Its sums are exact, unless they overflow int32, where they wrap. Scales, a bias and requantization are
ordinary elementwise ops after it, which fuse as its epilogue.
"""

from collections.abc import Sequence
from dataclasses import replace

from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import BYTES, INT8, INT16, INT32, UINT8, DType
from oarlock.graph.ir.calls import Capabilities, Matmul
from oarlock.graph.ir.formula import constant
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.matmul import extended, lower_matmul, prepacked
from oarlock.graph.sizes import Shape, Size, broadcast_shapes, format_shape, product, same_size


def check_operand(operand: TensorMeta, zero: TensorMeta | None, shape: Shape, what: str) -> None:
    """The operand must have 8 bits. Its zero point must have the same dtype, and broadcast to `shape`."""
    require_dtype(operand, BYTES, what)
    if zero is None:
        return
    require_dtype(zero, [operand.dtype], f"the zero point of {what}")
    pairs = zip(reversed(zero.shape), reversed(shape), strict=False)
    if zero.rank > len(shape) or not all(own == 1 or same_size(own, whole) for own, whole in pairs):
        raise ValueError(
            f"the zero point of {what} must broadcast to {format_shape(shape)}, "
            f"but its shape is {format_shape(zero.shape)}"
        )


def centered(loops: Loops, operand: Strided, zero: Strided | None, dtype: DType = INT32) -> Strided:
    """The operand less its zero point, in a dtype that holds every such difference."""
    if zero is None:
        return loops.map(lambda element: element.astype(dtype), operand)
    return loops.map(lambda element, own: element.astype(dtype) - own.astype(dtype), operand, zero)


def left_dtype_for(backend: Capabilities, left: DType, right: DType) -> DType | None:
    """The dtype in which the back end's matmul takes 8-bit rows beside that right operand, if any."""

    def is_supported(dtype: DType) -> bool:
        result, rows, matrix = (Buffer((4, 4), each) for each in (INT32, dtype, right))
        return backend.supports(
            Matmul(result=result, accumulator=INT32, left=rows.whole(), right=matrix.whole())
        )

    return next(filter(is_supported, (left, INT8 if left == UINT8 else UINT8, INT16)), None)


def as_left(
    loops: Loops, operand: Strided, zero: Strided | None, dtype: DType
) -> tuple[Strided, Strided | None]:
    """An operand of `dtype` and its zero point, whose difference is that of the given pair.

    Its last axis is adjacent in memory. The conversion usually fuses with the loop that makes the operand.
    """
    if dtype == INT16:
        return centered(loops, operand, zero, INT16), None
    if dtype == operand.dtype:
        return operand if operand.strides[-1] == 1 else loops.map(lambda element: element, operand), zero

    def with_other_sign(view: Strided) -> Strided:
        shift = 128 if dtype == UINT8 else -128
        return loops.map(lambda element: (element.astype(INT16) + shift).astype(dtype), view)

    zero = zero or loops.map(lambda: constant(0, operand.dtype), shape=())
    return with_other_sign(operand), with_other_sign(zero)


def zeros_for_call(loops: Loops, call: Matmul, zero: Strided | None) -> Strided | None:
    """The call's `right_zero`, if the back end can subtract these zero points of [..., columns] itself."""
    columns = call.right.shape[-1:]
    if zero is None or any(size != 1 for size in zero.shape[:-1]):
        return None
    if not loops.backend.supports(replace(call, right_zero=Buffer(columns, INT32).whole())):
        return None
    vector = zero.take_axes([-1]) if zero.rank else zero
    return loops.map(lambda element: element.astype(INT32), vector, shape=columns)


def less_products(loops: Loops, sums: Strided, pairs: Sequence[tuple[Strided, Strided]]) -> Strided:
    """Subtracts the product of each pair of a zero point and int32 totals, which broadcast to `sums`.

    With zero points `x0` and `y0`, the sum of `(x - x0) * (y - y0)` is that of `x * y`, less `x0` times the
    total of `y`, less `y0` times the total of `x - x0`. That still holds when int32 wraps.
    """
    for zero, totals in pairs:
        sums = loops.map(lambda each, own, total: each - own.astype(INT32) * total, sums, zero, totals)
    return sums


@define_op
class IntegerMatmul(OpDefinition):
    """`(X - XZero) @ (Y - YZero)` in int32, for matrices of uint8 or int8 whose batch axes broadcast.

    A zero point is optional and is the same all along the depth: `XZero` broadcasts to [..., rows, 1], and
    `YZero` to [..., 1, columns].
    """

    name = "integer_matmul"
    inputs = (Slot("X"), Slot("Y"), Slot("XZero", optional=True), Slot("YZero", optional=True))

    def infer_meta(
        self, x: TensorMeta, y: TensorMeta, x_zero: TensorMeta | None, y_zero: TensorMeta | None
    ) -> TensorMeta:
        if min(x.rank, y.rank) < 2:
            raise ValueError(f"both operands need at least two axes, but they are {x} and {y}")
        check_operand(x, x_zero, (*x.shape[:-1], 1), "the first operand")
        check_operand(y, y_zero, (*y.shape[:-2], 1, y.shape[-1]), "the second operand")
        if not same_size(x.shape[-1], y.shape[-2]):
            raise ValueError(
                f"cannot multiply {format_shape(x.shape)} by {format_shape(y.shape)}: the first has "
                f"{x.shape[-1]} columns, but the second has {y.shape[-2]} rows"
            )
        return TensorMeta((*broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]), INT32)

    def multiply_adds(self, out: TensorMeta, x: TensorMeta, *others: TensorMeta | None) -> Size:
        return out.size * x.shape[-1]

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        x: Strided,
        y: Strided,
        x_zero: Strided | None,
        y_zero: Strided | None,
    ) -> Strided:
        dtype = left_dtype_for(loops.backend, x.dtype, y.dtype)
        if dtype is None:
            call = _call(out.shape, centered(loops, x, x_zero), centered(loops, y, y_zero))
            return loops.reshape(lower_matmul(loops, call.left, call.right, call.row_axes), out.shape)
        (x, x_zero), multiple = as_left(loops, x, x_zero, dtype), loops.backend.depth_multiple(dtype)
        call = _call(out.shape, extended(loops, x, -1, multiple), extended(loops, y, -2, multiple))
        call, corrections = replace(call, right_zero=zeros_for_call(loops, call, y_zero)), []
        if x_zero is not None:
            corrections.append((x_zero, loops.reduce("sum", y, [-2], wide=True)))
        if y_zero is not None and call.right_zero is None:
            corrections.append((y_zero, loops.reduce("sum", centered(loops, x, x_zero), [-1])))
        return less_products(loops, loops.reshape(loops.call(prepacked(loops, call)), out.shape), corrections)


def _call(shape: Shape, left: Strided, right: Strided) -> Matmul:
    """The call for a result of that shape. One matrix for the whole batch makes it one tall matmul."""
    if right.rank == 2:
        result = Buffer((product(shape[:-1]), shape[-1]), INT32)
        return Matmul(result=result, accumulator=INT32, left=left, right=right, row_axes=left.rank - 1)
    left, right = (each.broadcast_to((*shape[:-2], *each.shape[-2:])) for each in (left, right))
    return Matmul(result=Buffer(shape, INT32), accumulator=INT32, left=left, right=right)
