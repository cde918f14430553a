"""The matmul of 8-bit integers with zero points, which is the core of a quantized layer.

Its sums are exact, unless they overflow int32, where they wrap. Scales, a bias and requantization are
ordinary elementwise ops after it, which fuse as its epilogue.
"""

from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import BYTES, INT32
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.matmul import lower_matmul
from oarlock.graph.sizes import Shape, Size, broadcast_shapes, format_shape, same_size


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


def centered(loops: Loops, operand: Strided, zero: Strided | None) -> Strided:
    """The operand less its zero point, in int32."""
    if zero is None:
        return loops.map(lambda element: element.astype(INT32), operand)
    return loops.map(lambda element, own: element.astype(INT32) - own.astype(INT32), operand, zero)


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
        left, right = centered(loops, x, x_zero), centered(loops, y, y_zero)
        if y.rank == 2:
            return loops.reshape(lower_matmul(loops, left, right, row_axes=x.rank - 1), out.shape)
        left, right = (each.broadcast_to((*out.shape[:-2], *each.shape[-2:])) for each in (left, right))
        return lower_matmul(loops, left, right)
