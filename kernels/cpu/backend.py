"""Which calls the CPU's built-in kernels take, and what they cost. Importing this does not load LLVM."""

from collections.abc import Hashable
from dataclasses import replace

from oarlock.graph.blocks import BlockOp
from oarlock.graph.dtypes import (
    ARITHMETIC,
    BFLOAT16,
    BYTES,
    FLOAT32,
    INDICES,
    INT16,
    INT32,
    WIDE_FLOATS,
    DType,
)
from oarlock.graph.ir.calls import (
    Argsort,
    Attention,
    AttentionGrad,
    Call,
    DepthwiseCall,
    DepthwiseConv,
    DepthwiseFilterGrad,
    FindTrue,
    Matmul,
    MaxPool,
    NarrowMatmul,
    OrderedCall,
    Pack,
    PackNarrow,
    Scan,
    SearchSorted,
    WinogradCall,
    WinogradConv,
    WinogradFilterGrad,
    example_matmul,
)
from oarlock.graph.ir.views import Buffer
from oarlock.graph.places import CPUPlace, Place
from oarlock.graph.sizes import Size, floor_divide, is_multiple, product
from oarlock.kernels.backend import Backend, register_backend
from oarlock.kernels.cpu.codegen.target import DotProduct, current_target
from oarlock.kernels.cpu.context import CPUContext
from oarlock.kernels.cpu.library import limits
from oarlock.kernels.cpu.library.narrow_matmul.layout import PANEL, NarrowLayout
from oarlock.kernels.cpu.library.winograd.choice import DIRECT, tile_side


class CPUBackend(Backend):
    """Its matmul takes any strides and so serves as the dense convolution too. There is no `Conv` kernel."""

    name = CPUPlace.backend
    can_undo = True
    reuses_dead_operands = True
    sums_squares = True
    keeps_weights_narrow = True
    # So few channels would not fill a vector.
    most_channels_read_in_place = 4

    def supports(self, call: Call) -> bool:
        if isinstance(call, OrderedCall):
            return all(each.dtype in ARITHMETIC for each in call.operands)
        if isinstance(call, NarrowMatmul):
            return _can_widen(call)
        dtype = call.accumulator
        if isinstance(call, Matmul) and call.left.dtype.itemsize < 4:
            return self._supports_narrow(call)
        if isinstance(call, Pack) and call.matrix.dtype.itemsize < 4:
            return _multiplies(call.left_dtype or call.matrix.dtype, call.matrix.dtype, dtype)
        if isinstance(call, DepthwiseConv) and call.image.dtype in (*BYTES, BFLOAT16) and dtype == FLOAT32:
            # The kernel widens the image as it reads it.
            call = replace(call, image=Buffer(call.image.shape, dtype).whole(), zero=None)
        if isinstance(call, MaxPool):  # The kernel needs the winners to be as wide as the elements.
            return call.image.dtype == dtype == FLOAT32 and _fits_depthwise(call)
        if isinstance(call, Attention):
            return _can_attend(call)
        # Every other kernel reads, sums and writes one dtype.
        if call.result.dtype != dtype or any(each.dtype != dtype for each in call.operands):
            return False
        match call:
            case Matmul() | Pack():
                return dtype in WIDE_FLOATS or dtype in INDICES
            case WinogradCall():
                return dtype == FLOAT32 and tile_side(call) != DIRECT
            case DepthwiseCall():
                return dtype in WIDE_FLOATS and _fits_depthwise(call)
        return False

    def why_not_reduced(self, call: Call, dtype: DType) -> str | None:
        if self.supports(call):
            return None
        if self.supports(example_matmul(dtype)):
            return f"the CPU has no {dtype} kernel for it"
        return f"this processor has no {dtype} multiplication that is faster than float32"

    def _supports_narrow(self, call: Matmul) -> bool:
        left, multiple = call.left, self.depth_multiple(call.left.dtype)
        return (
            call.result.dtype == call.accumulator
            and (call.right_zero is None or left.dtype == INT16)
            and is_multiple(call.right.shape[-2], multiple)
            # The kernel itself brings pairs of bfloat16 together, which a gradient's transposes need.
            and (left.dtype == BFLOAT16 or limits.has_whole_steps(left, multiple))
            and _multiplies(left.dtype, call.right.dtype, call.accumulator)
        )

    def most_depth_as_int16(self) -> int:
        """Each channel's weights may be scaled so that the largest is 127. The fewer they are, the more of
        their pairs are then too large for `pmaddubsw`, and take a second step.
        """
        return 128 if DotProduct.PMADDUBSW in current_target().dot_products else 0

    def depth_multiple(self, left: DType) -> int:
        return max(4 // left.itemsize, 1)

    def runs_blocks(self, owner: BlockOp) -> bool:
        return True

    def plan_key(self) -> Hashable:
        return tuple(each.name for each in current_target().dot_products)

    def packed_size(self, call: Matmul | PackNarrow) -> Size:
        """Leaves room to round the columns up to any target's panels, so that one plan suits all targets."""
        if isinstance(call, PackNarrow):
            return NarrowLayout.of(call).packed_size
        depth, columns = call.right.shape[-2:]
        return depth * (columns + limits.MOST_PANEL_BYTES // call.accumulator.itemsize)

    def takes_epilogue(self, call: Call) -> bool:
        never = Pack | OrderedCall | DepthwiseFilterGrad | WinogradFilterGrad | AttentionGrad
        return call.writes_whole_result and not isinstance(call, never)

    def takes_column_sums(self, call: Call) -> bool:
        passes_partial_sums = isinstance(call, Matmul | WinogradConv | DepthwiseConv | MaxPool)
        return passes_partial_sums and _is_within(call.result.shape[-1], limits.MOST_SUMMED_COLUMNS)

    def cost(self, call: Call) -> Size:
        """Errs on the high side, as if the operands were in no cache."""
        dtype = call.accumulator
        lanes = current_target().vector_bytes // dtype.itemsize if dtype.kind == "f" else 1
        if isinstance(call, Matmul) and call.left.dtype in (*BYTES, INT16):
            lanes = current_target().vector_bytes // 2
        elif isinstance(call, Matmul) and dtype.kind == "f" and current_target().vector_bytes >= 32:
            # These processors have two FMA units. Each piece of a long matmul packs its operands again.
            lanes *= 2
        cycles = floor_divide(call.multiply_adds(), lanes) + product(call.result.shape)
        match call:
            case Matmul():  # Each element of the left operand is loaded on its own.
                cycles += product(call.left.shape)
            case WinogradCall():
                cycles = floor_divide(cycles, 2)
            case NarrowMatmul():
                cycles += call.left.shape[1] * call.result.shape[1]
            case Attention():  # The softmax.
                cycles += 2 * call.score_count()
            case MaxPool():
                area = product(side.kernel_size for side in call.geometry)
                cycles += floor_divide(product(call.result.shape) * area, lanes)
            case Argsort():
                cycles += product(call.rows.shape) * limits.SORT_CYCLES
            case Scan():
                cycles += product(call.elements.shape) * limits.scan_cycles(call.kind)
            case SearchSorted():
                cycles += product(call.values.shape) * limits.SEARCH_CYCLES
            case FindTrue():
                cycles += 2 * product(call.mask.shape)
        return cycles

    def create_context(self, place: Place) -> CPUContext:
        return CPUContext(place)


def _multiplies(left: DType, right: DType, accumulator: DType) -> bool:
    """Whether the matmul takes these narrow operands. This loads LLVM, which knows the processor."""
    target = current_target()
    if accumulator != (FLOAT32 if left == BFLOAT16 else INT32):
        return False
    # Even in their portable form, pairs of int16 are faster than int32.
    return target.dot_product(left, right) is not None or (left == INT16 and right in BYTES)


def _is_within(size: Size, most: int) -> bool:
    return isinstance(size, int) and 0 < size <= most


def _can_attend(call: Attention) -> bool:
    if any(
        each.dtype != FLOAT32 for each in (call.result, call.query, call.key, call.value, call.mask) if each
    ):
        return False
    fits = (_is_within(each.shape[-1], limits.MOST_HEAD_SIZE) for each in (call.query, call.value))
    return call.accumulator == FLOAT32 and (isinstance(call, AttentionGrad) or all(fits))


def _can_widen(call: NarrowMatmul) -> bool:
    depth, columns = call.left.shape[1], call.result.shape[1]
    if not (isinstance(depth, int) and isinstance(columns, int)):
        return False
    if depth == 0 or columns < limits.FEWEST_WIDENED_COLUMNS:
        return False
    if call.block_axis == 1 and (call.block_size % PANEL or call.left_scales is not None):
        return False
    if call.left_scales is None or call.left_sums is None:
        return call.left.strides[1] == 1
    blocks = call.left_scales.shape[1]
    size = depth // blocks if isinstance(blocks, int) else 0
    # A block of a row must be whole 32-bit words of the weights, and lie within one of their blocks.
    return (
        call.bits < 8
        and call.scales is not None
        and size >= 32 // call.bits
        and limits.MOST_QUANTIZED_BLOCK % size == call.block_size % size == 0
        and all(each.is_contiguous for each in (call.left, call.left_scales, call.left_sums))
    )


def _fits_depthwise(call: DepthwiseCall) -> bool:
    down, across = call.geometry
    if call.is_transposed and across.stride > 1:
        # Which weights meet which pixels of a block must be known at compile time, for a whole row.
        is_regular = isinstance(across.before, int) and across.stride <= limits.MOST_DEPTHWISE_SEGMENT
        if not (is_regular and _is_within(across.kernel_size, 2 * limits.MOST_DEPTHWISE_SEGMENT)):
            return False
    return (
        _is_within(call.image.shape[3], limits.MOST_DEPTHWISE_CHANNELS)
        and _is_within(down.kernel_size * across.kernel_size, limits.MOST_DEPTHWISE_AREA)
        and max(down.stride, down.dilation, across.stride, across.dilation) <= limits.MOST_DEPTHWISE_STEP
    )


register_backend(CPUBackend())
