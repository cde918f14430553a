"""Which calls the CPU's built-in kernels take, and what they cost. Importing this does not load LLVM."""

from oarlock.graph.dtypes import ARITHMETIC, BOOL, FLOAT32, INDICES, WIDE_FLOATS, DType
from oarlock.graph.ir.calls import (
    Argsort,
    Attention,
    Call,
    DepthwiseConv,
    FindTrue,
    Matmul,
    OrderedCall,
    Pack,
    Scan,
    SearchSorted,
    example_matmul,
)
from oarlock.graph.places import CPUPlace, Place
from oarlock.graph.sizes import Size, floor_divide, product
from oarlock.kernels.backend import Backend, register_backend
from oarlock.kernels.cpu.codegen.target import current_target
from oarlock.kernels.cpu.context import CPUContext
from oarlock.kernels.cpu.library import limits


class CPUBackend(Backend):
    """Its matmul takes any strides and so serves as the dense convolution too. There is no `Conv` kernel."""

    name = CPUPlace.backend
    runs_blocks = True
    can_undo = True
    # So few channels would not fill a vector.
    most_channels_read_in_place = 4

    def supports(self, call: Call) -> bool:
        if isinstance(call, OrderedCall):
            return all(each.dtype in ARITHMETIC for each in call.operands)
        dtype = call.accumulator
        # Every kernel reads, sums and writes one dtype. Only attention's mask of visible keys is boolean.
        if call.result.dtype != dtype or any(each.dtype not in (dtype, BOOL) for each in call.operands):
            return False
        match call:
            case Matmul() | Pack():
                return dtype in WIDE_FLOATS or dtype in INDICES
            case DepthwiseConv():
                return dtype in WIDE_FLOATS and _is_within(
                    _ring_bytes(call), limits.MOST_DEPTHWISE_RING_BYTES
                )
            case Attention():
                head_sizes = (call.query.shape[-1], call.value.shape[-1])
                return dtype == FLOAT32 and all(
                    _is_within(each, limits.MOST_HEAD_SIZE) for each in head_sizes
                )
        return False

    def why_not_reduced(self, call: Call, dtype: DType) -> str | None:
        if self.supports(call):
            return None
        if self.supports(example_matmul(dtype)):
            return f"the CPU has no {dtype} kernel for it"
        return f"this processor has no {dtype} multiplication that is faster than float32"

    def packed_size(self, call: Matmul) -> Size:
        """Leaves room to round the columns up to any target's panels, so that one plan suits all targets."""
        depth, columns = call.right.shape[-2:]
        return depth * (columns + limits.MOST_PANEL_BYTES // call.right.dtype.itemsize)

    def takes_epilogue(self, call: Call) -> bool:
        return call.writes_whole_result and not isinstance(call, Pack | OrderedCall)

    def cost(self, call: Call) -> Size:
        """Errs on the high side, as if the operands were in no cache."""
        dtype = call.accumulator
        lanes = current_target().vector_bytes // dtype.itemsize if dtype.kind == "f" else 1
        cycles = floor_divide(call.multiply_adds(), lanes) + product(call.result.shape)
        match call:
            case Matmul():  # Each element of the left operand is loaded on its own.
                cycles += product(call.left.shape)
            case Attention():  # The softmax.
                cycles += 2 * call.score_count()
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


def _is_within(size: Size, most: int) -> bool:
    return isinstance(size, int) and 0 < size <= most


def _ring_bytes(call: DepthwiseConv) -> Size:
    """The least scratch memory with which the depthwise kernel can run on any target."""
    rows, columns = call.geometry
    pixels = rows.span * (columns.span + limits.DEPTHWISE_PIXELS * columns.stride)
    return pixels * (call.image.shape[3] + limits.MOST_LANES) * call.image.dtype.itemsize


register_backend(CPUBackend())
