"""Matrix multiplication."""

from dataclasses import replace
from typing import Any

from oarlock.graph.autodiff import sum_like
from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES, INDICES, DType
from oarlock.graph.ir.calls import Call, Matmul, Pack, default_accumulator, example_matmul
from oarlock.graph.ir.formula import constant
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.ops.narrow_forms import as_cast_of, times_narrow
from oarlock.graph.program import Variable
from oarlock.graph.sizes import (
    Size,
    broadcast_shapes,
    floor_divide,
    format_shape,
    is_multiple,
    product,
    same_size,
)

# If no side of a matmul is shorter than this, copying an operand costs less than rows that are not aligned.
_LEAST_SIDE_TO_ALIGN = 256


def _swapped(matrices: Strided) -> Strided:
    return matrices.take_axes([*range(matrices.rank - 2), -1, -2])


def _as_matrices(x: Strided, y: Strided, transpose_x: bool, transpose_y: bool) -> tuple[Strided, Strided]:
    """The operands as [..., rows, depth] and [..., depth, columns]. A vector is never transposed."""
    return (
        x.take_axes([None, 0]) if x.rank == 1 else _swapped(x) if transpose_x else x,
        y.take_axes([0, None]) if y.rank == 1 else _swapped(y) if transpose_y else y,
    )


def extended(loops: Loops, view: Strided, axis: int, multiple: int) -> Strided:
    """The view, or a copy with zeros at the end of that axis if its size may not be such a multiple."""
    axis, size = axis % view.rank, view.shape[axis]
    if is_multiple(size, multiple):
        return view
    whole = floor_divide(size + multiple - 1, multiple) * multiple
    result = Buffer((*view.shape[:axis], whole, *view.shape[axis + 1 :]), view.dtype).whole()
    zero = loops.map(lambda: constant(0, view.dtype), shape=())
    pieces = [(zero, result.sliced(axis, size, whole - size)), (view, result.sliced(axis, 0, size))]
    return loops.assemble(result.buffer, pieces)


def converted(loops: Loops, view: Strided, dtype: DType) -> Strided:
    if view.dtype == dtype:
        return view
    return as_cast_of(loops, view, loops.map(lambda element: element.astype(dtype), view))


def as_multiplied(loops: Loops, *operands: Strided) -> list[Strided]:
    """The operands, widened to float32 if they are 16-bit floats that the back end's matmul does not take."""
    dtype = operands[0].dtype
    is_widened = dtype in HALVES and not loops.backend.supports(example_matmul(dtype))
    return [converted(loops, each, FLOAT32) if is_widened else each for each in operands]


def lower_matmul(
    loops: Loops, left: Strided, right: Strided, row_axes: int = 1, dtype: DType | None = None
) -> Strided:
    """Multiplies two operands that are as `Matmul` describes them, in the best way that the back end has.

    That is a call on the narrow form of a weight; else a call on the operands where they lie; else a call on
    plain matrices, with a copy of each operand whose strides the back end refuses; else loops. The result has
    `dtype`, or else that of the sums.
    """
    batch, (depth, columns), supports = right.shape[:-2], right.shape[-2:], loops.backend.supports
    rows = product(left.shape[len(batch) :][:row_axes])
    accumulator = default_accumulator(left.dtype)
    result, dtype = Buffer((*batch, rows, columns), accumulator), accumulator if dtype is None else dtype
    if (sums := times_narrow(loops, left, right, row_axes)) is not None:
        return converted(loops, sums, dtype)
    if not batch and (aligned := _aligned(loops, left, right, rows)):
        return lower_matmul(loops, *aligned, dtype=dtype).sliced(0, 0, rows).sliced(1, 0, columns)
    call = Matmul(result=result, accumulator=accumulator, left=left, right=right, row_axes=row_axes)
    if not supports(call):
        multiple = loops.backend.depth_multiple(left.dtype)
        left = extended(loops, loops.reshape(left, (*batch, rows, depth)), -1, multiple)
        right = extended(loops, right, -2, multiple)
        copied = replace(call, left=left.as_if_copied(), right=right.as_if_copied(), row_axes=1)
        if not supports(copied):
            return converted(loops, _as_loops(loops, left, right, accumulator), dtype)
        if not supports(replace(copied, left=left)):
            left = loops.map(lambda element: element, left)
        if not supports(replace(copied, right=right)):
            right = loops.map(lambda element: element, right)
        call = replace(copied, left=left, right=right)
    if dtype != accumulator and supports(rounding := replace(call, result=Buffer(result.shape, dtype))):
        call = rounding
    return converted(loops, loops.call(prepacked(loops, call)), dtype)


def _aligned(loops: Loops, left: Strided, right: Strided, rows: Size) -> tuple[Strided, Strided] | None:
    """Two matrices extended with zeros to the back end's `row_alignment`, if that is needed and pays."""
    multiple, sides = loops.backend.row_alignment(left.dtype), (rows, *right.shape)
    matrix = left.reshaped(sides[:2]) if multiple > 1 else None
    if matrix is None or any(isinstance(side, int) and side < _LEAST_SIDE_TO_ALIGN for side in sides):
        return None
    # Only a side that is the length of some matrix's rows in memory matters. The columns are the result's.
    matters = (matrix.strides[0] == 1, matrix.strides[1] == 1 or right.strides[0] == 1, True)
    multiples = [
        multiple if flag and isinstance(side, int) and side % multiple else 1
        for side, flag in zip(sides, matters, strict=True)
    ]
    if max(multiples) == 1:
        return None
    return _extended_matrix(loops, matrix, *multiples[:2]), _extended_matrix(loops, right, *multiples[1:])


def _extended_matrix(loops: Loops, matrix: Strided, for_rows: int, for_columns: int) -> Strided:
    """It keeps its order in memory, so that a matmul and its gradients share one copy."""
    if matrix.strides[0] == 1 != matrix.strides[1]:
        return _swapped(_extended_matrix(loops, _swapped(matrix), for_columns, for_rows))
    return loops.once(extended, loops.once(extended, matrix, 0, for_rows), 1, for_columns)


def _as_loops(loops: Loops, left: Strided, right: Strided, accumulator: DType) -> Strided:
    batch = range(left.rank - 2)
    terms = loops.map(
        lambda first, second: first.astype(accumulator) * second.astype(accumulator),
        left.take_axes([*batch, -2, None, -1]),
        right.take_axes([*batch, None, -1, -2]),
    )
    return loops.reduce("sum", terms, [-1]).take_axes(range(left.rank))


def prepacked(loops: Loops, call: Matmul) -> Matmul:
    """The call with its right operand prepacked, if that is one matrix that stays the same between runs."""
    right, matrix = call.right, call.right.take_axes([-2, -1])
    is_shared = all(
        size == 1 or step == 0 for size, step in zip(right.shape[:-2], right.strides, strict=False)
    )
    if not (is_shared and loops.is_fixed(matrix)) or (size := loops.backend.packed_size(call)) is None:
        return call
    result = Buffer((size,), matrix.dtype)
    pack = Pack(result=result, accumulator=call.accumulator, matrix=matrix, left_dtype=call.left.dtype)
    packed = loops.call(pack).buffer
    return replace(call, right=Strided(packed, right.shape, (0,) * right.rank), is_packed=True)


def _matmul(x: Variable, y: Variable, transpose_x: bool, transpose_y: bool) -> Variable:
    return apply("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@define_op
class MatmulOp(PromotingOp):
    """NumPy's `matmul`, with either operand's last two axes optionally swapped first."""

    name = "matmul"
    inputs = (Slot("X"), Slot("Y"))
    accepts = (*INDICES, *FLOATS)
    takes_reduced_precision = True

    def reduced_call(self, dtype: DType, *operands: TensorMeta, **transposes: bool) -> Call:
        return example_matmul(dtype)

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

    def multiply_adds(self, out: TensorMeta, x: TensorMeta, y: TensorMeta, **transposes: bool) -> Size:
        return out.size * x.shape[-2 if transposes["transpose_x"] and x.rank > 1 else -1]

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, y: Strided, **transposes: bool) -> Strided:
        x, y = as_multiplied(loops, x, y)
        left, right = _as_matrices(x, y, **transposes)
        batch = out.shape[: max(left.rank, right.rank) - 2]
        if right.shape[-1] == 1 != left.shape[-2]:
            # A single column is the transpose of a single row, which back ends multiply faster.
            if right.rank == 2 and (tall := left.reshaped((product(left.shape[:-1]), left.shape[-1]))):
                left, batch = tall, ()
            if right.rank >= left.rank:
                left, right = _swapped(right), _swapped(left)
        if right.rank == 2 and batch:
            # One matrix for the whole batch, as in a linear layer: that is one tall matmul.
            return loops.reshape(lower_matmul(loops, left, right, left.rank - 1, out.dtype), out.shape)
        left, right = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (left, right))
        return loops.reshape(lower_matmul(loops, left, right, dtype=out.dtype), out.shape)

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
            # Summing over the batch inside the matmul avoids an intermediate matrix for each batch element.
            left, grad = (apply("flatten", each, start=0, end=each.ndim - 1) for each in (left, grad))
        if transpose_y:
            for_right = sum_like(_matmul(grad, left, True, transpose_x), right)
        else:
            for_right = sum_like(_matmul(left, grad, not transpose_x, False), right)
        return [
            result if given.ndim > 1 else apply("reshape_like", result, given)
            for result, given in ((for_left, x), (for_right, y))
        ]
