"""Matmuls and convolutions as loop nests, for the sizes that cuBLAS and cuDNN do not take.

These are plain sums with 64-bit indices: right for any size, and far slower than the libraries.
"""

from collections.abc import Mapping, Sequence

from oarlock.graph.dtypes import INT64
from oarlock.graph.ir.calls import Call, Conv, ConvDirection, Matmul
from oarlock.graph.ir.formula import Expression, call, where
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.sizes import Size, SizeValues
from oarlock.kernels.compiler import Access, Instruction, LoopNest, Store

# For each named axis that a tensor varies along, its stride in elements.
Strides = Mapping[str, int]


class _SumBuilder:
    """Builds the nest of one sum over named axes. Those that the result lacks are summed over."""

    def __init__(self, extents: Mapping[str, int], whole: Call, strides: Strides) -> None:
        # With the kept axes last, adjacent threads write adjacent elements.
        self._axes = [*(axis for axis in extents if axis not in strides), *strides]
        self._shape = tuple(extents[axis] for axis in self._axes)
        self._reduced = tuple(axis not in strides for axis in self._axes)
        self._accesses: list[Access] = []
        self._dtype, self._accumulator = whole.result.dtype, whole.accumulator
        self._result = self._access(whole.result, strides, 0)

    def _access(self, buffer: Buffer | None, strides: Strides, offset: Size) -> int:
        self._accesses.append(Access(buffer, tuple(strides.get(axis, 0) for axis in self._axes), offset))
        return len(self._accesses) - 1

    def position(self, strides: Strides, offset: int) -> Expression:
        return Expression("position", INT64, detail=self._access(None, strides, offset))

    def read(self, tensor: Strided, strides: Strides, *offset_and_validity: Expression) -> Expression:
        """With a further offset, it gives 0 where that is not valid."""
        kind = "gather" if offset_and_validity else "load"
        access = self._access(tensor.buffer, strides, tensor.offset)
        element = Expression(kind, tensor.dtype, *offset_and_validity, detail=access)
        return element.astype(self._accumulator)

    def summing(self, term: Expression) -> LoopNest:
        instructions: dict[Instruction, int] = {}

        def number(part: Expression) -> int:
            detail = repr(part.detail) if part.kind == "constant" else part.detail
            instruction = Instruction(part.kind, part.dtype, tuple(map(number, part.operands)), detail)
            return instructions.setdefault(instruction, len(instructions))

        total = number(Expression("sum", term.dtype, term).astype(self._dtype))
        store = Store(self._result, total, per_element=False)
        return LoopNest(self._shape, self._reduced, self._accesses, [], [], tuple(instructions), (store,))


def _row_major(axes: Sequence[str], extents: Mapping[str, int]) -> dict[str, int]:
    strides, stride = {}, 1
    for axis in reversed(axes):
        strides[axis], stride = stride, stride * extents[axis]
    return {axis: strides[axis] for axis in axes}


def matmul_nest(matmul: Matmul, size: SizeValues) -> LoopNest:
    left, right = matmul.left, matmul.right
    batch = [f"batch{axis}" for axis in range(left.rank - 2)]
    kept = [*batch, "row", "column"]
    extents = dict(zip(kept, size.of(matmul.result.shape), strict=True), depth=size(left.shape[-1]))
    nest = _SumBuilder(extents, matmul, _row_major(kept, extents))
    first, second = (
        nest.read(tensor, dict(zip([*batch, *axes], size.of(tensor.strides), strict=True)))
        for tensor, axes in ((left, ["row", "depth"]), (right, ["depth", "column"]))
    )
    return nest.summing(first * second)


_IMAGE = ("batch", "image_y", "image_x", "group", "input_channel")
_FILTER = ("group", "output_channel", "filter_y", "filter_x", "input_channel")
_OUTPUT = ("batch", "output_y", "output_x", "group", "output_channel")
# The axes of each call's two operands and of its result.
_TENSORS = {
    ConvDirection.FORWARD: (_IMAGE, _FILTER, _OUTPUT),
    ConvDirection.INPUT_GRAD: (_OUTPUT, _FILTER, _IMAGE),
    ConvDirection.FILTER_GRAD: (_IMAGE, _OUTPUT, _FILTER),
}


def convolution_nest(convolution: Conv, size: SizeValues) -> LoopNest:
    """The first operand's rows and columns are not looped over, but follow from those of the other two."""
    tensors = _TENSORS[convolution.direction]
    first, second, groups = convolution.first, convolution.second, convolution.groups
    extents: dict[str, int] = {}
    for axes, tensor in zip(tensors, (first, second, convolution.result.whole()), strict=True):
        shape, at = size.of(tensor.shape), axes.index("group")
        extents.update(zip(axes, (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :]), strict=True))
    first_strides, second_strides, result_strides = (_row_major(axes, extents) for axes in tensors)
    derived = tensors[0][1:3]
    looped = {axis: extent for axis, extent in extents.items() if axis not in derived}
    nest = _SumBuilder(looped, convolution, result_strides)
    is_input_grad = convolution.direction is ConvDirection.INPUT_GRAD

    def coordinate(number: int, side: str) -> tuple[Expression, Expression]:
        """Along one side: the offset in the first operand, and whether that lies inside it."""
        stride, dilation, padding = (
            pair[number] for pair in (convolution.strides, convolution.dilations, convolution.paddings)
        )
        if is_input_grad:
            start = nest.position({f"image_{side}": 1, f"filter_{side}": -dilation}, padding)
            index = where(call("modulus", start, stride).equals(0), call("quotient", start, stride), -1)
        else:
            index = nest.position({f"output_{side}": stride, f"filter_{side}": dilation}, -padding)
        return index * first_strides[derived[number]], (index >= 0) & (index < extents[derived[number]])

    (down, has_row), (across, has_column) = coordinate(0, "y"), coordinate(1, "x")
    is_inside = has_row & has_column
    term = nest.read(first, first_strides, down + across, is_inside) * nest.read(second, second_strides)
    # Padding is zeros that are multiplied, but a window that does not exist adds nothing, even to infinity.
    return nest.summing(where(is_inside, term, 0) if is_input_grad else term)
