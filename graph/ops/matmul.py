"""The matrix product."""

import operator
from typing import Any

from oarlock.graph.autodiff import sum_like
from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOATS, INDICES
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.sizes import broadcast_shapes, format_shape, may_be_negative, product, same_size
from oarlock.graph.variable import Variable


def _as_matrices(x: Strided, y: Strided, transpose_x: bool, transpose_y: bool) -> tuple[Strided, Strided]:
    """The operands as [..., rows, depth] and [..., depth, columns]. A vector is never transposed."""

    def swapped(matrix: Strided) -> Strided:
        return matrix.take_axes([*range(matrix.rank - 2), -1, -2])

    return (
        x.take_axes([None, 0]) if x.rank == 1 else swapped(x) if transpose_x else x,
        y.take_axes([0, None]) if y.rank == 1 else swapped(y) if transpose_y else y,
    )


def _suits_blas(matrices: Strided) -> bool:
    """Whether rows or columns are adjacent in memory and do not overlap, and one stride walks the batch."""

    def is_row_major(matrix: Strided) -> bool:
        (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
        gap = row_stride - columns
        return (columns == 1 or column_stride == 1) and (rows == 1 or (isinstance(gap, int) and gap >= 0))

    batch = matrices.take_axes(range(matrices.rank - 2))
    flat = batch.reshaped((product(batch.shape),))
    goes_forward = flat is not None and not may_be_negative(flat.strides[0])
    return goes_forward and any(is_row_major(matrices.take_axes(axes)) for axes in ([-2, -1], [-1, -2]))


def multiply(loops: Loops, left: Strided, right: Strided, row_axes: int = 1) -> Strided:
    """The product, [..., rows, columns], of [..., rows, depth] and [..., depth, columns].

    The batch shapes are equal. In `left` the rows may be several axes, and all after those are the depth.
    """
    batch, (depth, columns) = right.shape[:-2], right.shape[-2:]
    rows = product(left.shape[len(batch) :][:row_axes])
    result = Buffer((*batch, rows, columns), left.dtype)
    if loops.has_library("any_matmul"):
        right, options = _packed_if_fixed(loops, right)
        return loops.library("matmul", result, left, right, row_axes=row_axes, **options)
    left, outer = loops.reshape(left, (*batch, rows, depth)), range(len(batch))
    if left.dtype not in FLOATS:
        terms = loops.map(
            operator.mul, left.take_axes([*outer, -2, None, -1]), right.take_axes([*outer, None, -1, -2])
        )
        return loops.reduce("sum", terms, [-1]).take_axes(range(left.rank))
    left, right = (
        each if _suits_blas(each) else loops.map(lambda element: element, each) for each in (left, right)
    )
    return loops.library("matmul", result, left, right)


def multiply_into(
    loops: Loops, target: Strided, left: Strided, right: Strided, row_axes: int, adds: bool
) -> None:
    """With "any_matmul": writes, or `adds`, the product to a view that has `left`'s batch and row axes.

    Its columns are adjacent. What is added may overlap, except along the first of the row axes.
    """
    loops.library("matmul", target.buffer, left, right, row_axes=row_axes, target=target, adds=adds)


def _packed_if_fixed(loops: Loops, right: Strided) -> tuple[Strided, dict[str, bool]]:
    """One matrix for the whole batch is packed ahead, if it will serve many runs."""
    matrix = right.take_axes([-2, -1])
    if not loops.is_fixed(matrix) or any(
        size != 1 and step != 0 for size, step in zip(right.shape[:-2], right.strides, strict=False)
    ):
        return right, {}
    depth, columns = matrix.shape
    # No panel is wider than 256 bytes.
    packed = loops.library(
        "pack", Buffer((depth * (columns + 256 // matrix.dtype.itemsize),), matrix.dtype), matrix
    )
    return Strided(packed.buffer, right.shape, (0,) * right.rank), {"packed": True}


def _matmul(x: Variable, y: Variable, transpose_x: bool, transpose_y: bool) -> Variable:
    return apply("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@define_op
class Matmul(PromotingOp):
    """NumPy's `matmul`, with either operand's last two axes optionally swapped first."""

    name = "matmul"
    inputs = (Slot("X"), Slot("Y"))
    accepts = (*INDICES, *FLOATS)

    def infer_meta(self, x: TensorMeta, y: TensorMeta, *, transpose_x: bool, transpose_y: bool) -> TensorMeta:
        if not x.rank or not y.rank:
            raise ValueError("both operands need at least one axis; multiply by a 0-d tensor with *")
        first, second = (Buffer(each.shape, each.dtype).whole() for each in (x, y))
        left, right = (each.shape for each in _as_matrices(first, second, transpose_x, transpose_y))
        if not same_size(left[-1], right[-2]):
            raise ValueError(
                f"cannot multiply {format_shape(left)} by {format_shape(right)}: the first has "
                f"{left[-1]} columns, but the second has {right[-2]} rows"
            )
        rows, columns = left[-2:-1] if x.rank > 1 else (), right[-1:] if y.rank > 1 else ()
        return TensorMeta(
            (*broadcast_shapes(left[:-2], right[:-2]), *rows, *columns), self.common_dtype(x, y)
        )

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, y: Strided, **transposes: bool) -> Strided:
        left, right = _as_matrices(x, y, **transposes)
        batch = out.shape[: max(left.rank, right.rank) - 2]
        if right.rank == 2 and batch:
            # One matrix for the whole batch, as in a linear layer: that is one tall product.
            return loops.reshape(multiply(loops, left, right, row_axes=left.rank - 1), out.shape)
        left, right = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (left, right))
        return loops.reshape(multiply(loops, left, right), out.shape)

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, y: Variable, *, transpose_x: bool, transpose_y: bool
    ) -> Any:
        left, right = x, y
        if y.ndim == 1:
            right, grad, transpose_y = (
                apply("unsqueeze", y, axes=(1,)),
                apply("unsqueeze", grad, axes=(-1,)),
                False,
            )
        if x.ndim == 1:
            left, grad, transpose_x = (
                apply("unsqueeze", x, axes=(0,)),
                apply("unsqueeze", grad, axes=(-2,)),
                False,
            )
        if transpose_x:
            for_left = sum_like(_matmul(right, grad, transpose_y, True), left)
        else:
            for_left = sum_like(_matmul(grad, right, False, not transpose_y), left)
        if right.ndim == 2 and left.ndim > 2 and not transpose_x:
            # Summing over the batch inside the product saves a matrix for each member of it.
            left, grad = (apply("flatten", each, start=0, end=each.ndim - 1) for each in (left, grad))
        if transpose_y:
            for_right = sum_like(_matmul(grad, left, True, transpose_x), right)
        else:
            for_right = sum_like(_matmul(left, grad, not transpose_x, False), right)
        return [
            result if given.ndim > 1 else apply("reshape_like", result, given)
            for result, given in ((for_left, x), (for_right, y))
        ]
