"""Lowering with narrow forms: widening one in loops, and multiplying by one without widening it first."""

from dataclasses import replace

from oarlock.graph.dtypes import BYTES, FLOAT32, HALVES, INT8, INT32, UINT8, DType
from oarlock.graph.ir.calls import NarrowMatmul, PackNarrow
from oarlock.graph.ir.formula import Expression, call, position
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.narrow import Narrow
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.sizes import Size, floor_divide, product


def as_cast_of(loops: Loops, source: Strided, result: Strided) -> Strided:
    """Notes the narrow form of a cast's result, if it has one, and returns the result."""
    if result.dtype != FLOAT32 or source.dtype not in (*HALVES, *BYTES):
        return result
    return loops.note_narrow_form(result, loops.narrow_form(source) or Narrow.of(source))


def unpacked(loops: Loops, form: Narrow) -> Strided:
    """The values, each as an element of its own."""
    if (axis := form.packed_axis) is None:
        return form.values
    order = [*(each for each in range(len(form.shape)) if each != axis), axis]
    rows, count, sign = form.values.take_axes(order), 8 // form.bits, form.is_signed << (form.bits - 1)

    def field(byte: Expression) -> Expression:
        shift = (position() & (count - 1)).astype(INT32) * form.bits
        unsigned: Expression = call("shift_right", byte.astype(INT32), shift) & (2**form.bits - 1)
        return ((unsigned ^ sign) - sign).astype(INT8 if form.is_signed else UINT8)

    fields = loops.map(field, rows.take_axes([*range(rows.rank), None]), shape=(*rows.shape, count))
    whole = loops.reshape(fields, (*rows.shape[:-1], rows.shape[-1] * count))
    wanted = whole.sliced(rows.rank - 1, 0, form.shape[axis])
    return wanted.take_axes([order.index(each) for each in range(rows.rank)])


def block_numbers(loops: Loops, positions: Strided, block_size: int) -> Strided:
    return loops.map(lambda each: call("quotient", each, block_size), positions)


def widened(loops: Loops, form: Narrow, dtype: DType) -> Strided:
    """The elements that the form stands for."""

    def formula(value: Expression, *settings: Expression) -> Expression:
        element = value.astype(dtype) - form.offset if form.offset else value.astype(dtype)
        if form.zeros is not None:
            element = element - settings[1].astype(dtype)
        return element * settings[0].astype(dtype) if settings else element

    values, axis = unpacked(loops, form), form.block_axis
    settings = [each for each in (form.scales, form.zeros) if each is not None]
    if axis is None:
        return loops.map(formula, values, *settings, shape=form.shape)
    size, rank = form.shape[axis], len(form.shape)
    blocks = floor_divide(size, form.block_size)
    if blocks * form.block_size == size:
        split = values.split_axis(axis, blocks, form.block_size)
        spread = (each.take_axes([*range(axis + 1), None, *range(axis + 1, rank)]) for each in settings)
        return loops.reshape(loops.map(formula, split, *spread, shape=split.shape), form.shape)
    numbers = block_numbers(loops, loops.map(position, shape=(size,)), form.block_size)
    index = numbers.take_axes([0, *[None] * (rank - axis - 1)])
    spread = (loops.gather(each.sliced(axis, 0, 1), index, each.strides[axis]) for each in settings)
    return loops.map(formula, values, *spread, shape=form.shape)


def _quantized_rows(loops: Loops, left: Strided, rows: Size) -> dict[str, Strided]:
    """The operands of `NarrowMatmul` for a left operand of 8-bit integers. Empty if it has no such form."""
    form = loops.narrow_form(left)
    if form is None or form.scales is None or form.sums is None or form.block_axis != left.rank - 1:
        return {}
    views = {"left": form.values, "left_scales": form.scales, "left_sums": form.sums}
    return {name: loops.reshape(view, (rows, view.shape[-1])) for name, view in views.items()}


def _packed(loops: Loops, matrix: Strided, bits: int = 8, packed_axis: int | None = None) -> Strided:
    pack = PackNarrow(
        result=Buffer((0,), matrix.dtype),
        accumulator=FLOAT32,
        matrix=matrix,
        fields=(packed_axis, bits) if packed_axis is not None and bits < 8 else None,
    )
    size = loops.backend.packed_size(pack)
    assert size is not None
    return loops.call(replace(pack, result=Buffer((size,), matrix.dtype)))


def times_narrow(loops: Loops, left: Strided, right: Strided, row_axes: int) -> Strided | None:
    """`lower_matmul` by a `NarrowMatmul`, or None if the operands or the back end do not allow one."""
    form = loops.narrow_form(right) if (right.rank, left.rank) == (2, row_axes + 1) else None
    if form is None or right.dtype != FLOAT32 or not loops.is_fixed(form.values):
        return None
    (depth, columns), rows = right.shape, product(left.shape[:-1])
    scales, zeros = (each and _as_stored(loops, each) for each in (form.scales, form.zeros))
    varies_by_row = scales is not None and scales.shape[0] != 1
    block_axis = int(varies_by_row) if form.block_axis is None else form.block_axis
    if scales and form.block_axis is None and 1 not in scales.shape:
        return None
    matmul = NarrowMatmul(
        result=Buffer((rows, columns), FLOAT32),
        accumulator=FLOAT32,
        left=Buffer((rows, depth), FLOAT32).whole(),
        values=form.values,
        scales=scales,
        zeros=zeros,
        bits=form.bits,
        is_signed=form.is_signed,
        offset=form.offset,
        block_axis=block_axis,
        block_size=form.block_size,
        stored_depth=form.values.shape[0] * (8 // form.bits if form.packed_axis == 0 else 1),
    )
    if not loops.backend.supports(matmul):
        return None
    quantized = _quantized_rows(loops, left, rows)
    if not (quantized and loops.backend.supports(chosen := replace(matmul, **quantized))):  # type: ignore[arg-type]
        chosen = replace(matmul, left=loops.reshape(left, (rows, depth)))
        if not loops.backend.supports(chosen):
            chosen = replace(chosen, left=loops.map(lambda element: element, chosen.left))
    values = _packed(loops, form.values, form.bits, form.packed_axis)
    if block_axis == 0:
        scales, zeros = (
            each and _packed(loops, each.broadcast_to((each.shape[0], columns))) for each in (scales, zeros)
        )
    else:
        scales, zeros = (
            each and loops.contiguous(each.broadcast_to((depth, each.shape[1]))) for each in (scales, zeros)
        )
    return loops.call(replace(chosen, values=values, scales=scales, zeros=zeros))


def _as_stored(loops: Loops, setting: Strided) -> Strided:
    """The 16-bit floats that the planner has cast to make these scales or zero points, if it has."""
    form = loops.narrow_form(setting)
    return form.values if form and form.bits == 16 else setting
