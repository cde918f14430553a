"""Tensors that are stored as small integers, with a scale for each block.

Their results have narrow forms, so a weight that they prepare for a matmul or a gather stays small.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from oarlock.graph.autodiff import sum_like
from oarlock.graph.builder import apply, full, shape_of, size_of
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import FLOAT32, FLOATS, INT8, INT32, UINT8
from oarlock.graph.ir.formula import call
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.narrow import Narrow
from oarlock.graph.ir.views import Strided
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.ops.narrow_forms import unpacked, widened
from oarlock.graph.program import Variable
from oarlock.graph.sizes import at_least, floor_divide, format_shape, normalize_axis, same_shape, same_size

_MOST_OFFSET = 255


@define_op
class UnpackIntegers(OpDefinition):
    """The first `count` integers of `bits` in each row of bytes. A byte's lowest bits come first."""

    name = "unpack_integers"

    def infer_meta(self, x: TensorMeta, *, bits: int, is_signed: bool, count: int) -> TensorMeta:
        require_dtype(x, [UINT8])
        if bits not in (2, 4, 8):
            raise ValueError(f"bits must be 2, 4 or 8, but it is {bits}")
        if not x.rank or count < 0 or not at_least(x.shape[-1] * (8 // bits), count):
            raise ValueError(f"the rows of {x} do not hold {count} integers of {bits} bits")
        return TensorMeta((*x.shape[:-1], count), INT8 if is_signed else UINT8)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, *, bits: int, is_signed: bool, count: int
    ) -> Strided:
        form = Narrow(out.shape, x, bits, is_signed, packed_axis=x.rank - 1)
        return loops.note_narrow_form(unpacked(loops, form), form)


@define_op
class DequantizeBlocks(OpDefinition):
    """`(X - offset - Zero) * Scale`, where `X` holds 8-bit integers.

    `Scale` and `Zero` have one shape, of the rank of `X`. Along `axis` they have an element for every
    `block_size` of `X`, unless that is 0, and otherwise they broadcast.
    """

    name = "dequantize_blocks"
    inputs = (Slot("X"), Slot("Scale"), Slot("Zero", optional=True))

    def infer_meta(
        self,
        x: TensorMeta,
        scale: TensorMeta,
        zero: TensorMeta | None,
        *,
        axis: int,
        block_size: int,
        offset: int,
    ) -> TensorMeta:
        require_dtype(x, [UINT8, INT8])
        require_dtype(scale, FLOATS, "the scale")
        if block_size < 0 or abs(offset) > _MOST_OFFSET:
            raise ValueError(f"it cannot have a block size of {block_size} and an offset of {offset}")
        blocks, blocked = list(x.shape), normalize_axis(axis, x.rank) if block_size else None
        if blocked is not None:
            blocks[blocked] = floor_divide(blocks[blocked] + (block_size - 1), block_size)
        if scale.rank != x.rank or not all(
            (size == 1 and each != blocked) or same_size(size, blocks[each])
            for each, size in enumerate(scale.shape)
        ):
            raise ValueError(f"the scale must broadcast to {format_shape(blocks)}, but it is {scale}")
        if zero is not None:
            require_dtype(zero, [x.dtype, scale.dtype], "the zero point")
            if not same_shape(zero.shape, scale.shape):
                raise ValueError(
                    f"the zero point must have the shape of the scale, {scale}, but it is {zero}"
                )
        return TensorMeta(x.shape, scale.dtype)

    def get_expected_kernel_type(
        self, backend: str, inputs: Mapping[str, Sequence[TensorMeta]], outputs: Sequence[TensorMeta]
    ) -> KernelKey:
        return KernelKey(backend, ANY_LAYOUT, inputs["Scale"][0].dtype)

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        x: Strided,
        scale: Strided,
        zero: Strided | None,
        *,
        axis: int,
        block_size: int,
        offset: int,
    ) -> Strided:
        form = replace(loops.narrow_form(x) or Narrow.of(x), offset=offset, scales=scale, zeros=zero)
        if block_size and scale.shape[axis] != 1:
            form = replace(form, block_axis=axis % x.rank, block_size=block_size)
        return loops.note_narrow_form(widened(loops, form, out.dtype), form)

    def gradient(
        self,
        grad: Variable,
        out: Variable,
        x: Variable,
        scale: Variable,
        zero: Variable | None,
        **blocks: int,
    ) -> Any:
        def by_block(terms: Variable) -> Variable:
            if blocks["block_size"]:
                axis = blocks["axis"] % x.ndim
                positions = apply("reshape", apply("positions", x, axis=axis), shape=(-1,))
                shape = [size_of(scale if each == axis else x, each) for each in range(x.ndim)]
                totals = full(shape, 0, grad.dtype)
                terms = apply("index_add", totals, positions // blocks["block_size"], terms, axis=axis)
            return sum_like(terms, scale)

        steps = apply("dequantize_blocks", x, full(shape_of(scale), 1, scale.dtype), zero, **blocks)
        has_float_zero = zero is not None and zero.dtype in FLOATS
        return None, by_block(grad * steps), -by_block(grad) * scale if has_float_zero else None


@define_op
class FakeQuantizeBlocks(OpDefinition):
    """Rounds every `block_size` elements of a row to whole multiples of their largest magnitude over 127.

    A block that holds an infinity or a NaN becomes NaN. The gradient is that of the identity.
    """

    name = "fake_quantize_blocks"

    def infer_meta(self, x: TensorMeta, *, block_size: int) -> TensorMeta:
        require_dtype(x, FLOATS)
        if (
            not x.rank
            or block_size < 1
            or not same_size(floor_divide(x.shape[-1], block_size) * block_size, x.shape[-1])
        ):
            raise ValueError(f"the rows of {x} are not whole blocks of {block_size}")
        return TensorMeta(x.shape, x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, block_size: int) -> Strided:
        last = x.rank - 1
        blocks = x.split_axis(last, floor_divide(x.shape[last], block_size), block_size)
        largest = loops.reduce("max", loops.map(lambda each: call("abs", each), blocks), [-1])
        scales = loops.map(lambda each: each / 127, largest)
        values = loops.map(lambda each, scale: call("rint", each / scale).astype(INT8), blocks, scales)
        totals = loops.reduce("sum", loops.map(lambda each: each.astype(INT32), values), [-1])
        form = replace(
            Narrow.of(loops.reshape(values, x.shape)),
            scales=scales.take_axes(range(x.rank)),
            sums=loops.map(lambda each: each.astype(FLOAT32), totals).take_axes(range(x.rank)),
            block_axis=last,
            block_size=block_size,
        )
        return loops.note_narrow_form(widened(loops, form, x.dtype), form)

    def gradient(self, grad: Variable, out: Variable, x: Variable, **_: int) -> Variable:
        return grad
