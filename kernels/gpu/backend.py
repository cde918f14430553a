"""Which calls the GPU has kernels for. Importing this needs neither cuBLAS, cuDNN nor CuPy.

A supported call whose sizes turn out at bind time to be too large for a library runs as a loop nest instead.
"""

from typing import Any

from oarlock.graph.blocks import BlockOp
from oarlock.graph.dtypes import ARITHMETIC, FLOAT32, FLOATS, HALVES, DType
from oarlock.graph.ir.calls import (
    Argsort,
    Attention,
    AttentionGrad,
    Call,
    Conv,
    Matmul,
    OrderedCall,
    default_accumulator,
)
from oarlock.graph.ir.views import Strided
from oarlock.graph.places import CUDAPlace, Place
from oarlock.graph.sizes import Size, floor_divide, may_be_negative, product
from oarlock.graph.support.locks import FORK_LOCK
from oarlock.kernels.backend import Backend, register_backend
from oarlock.kernels.context import DeviceContext

# In a cycle, a multiprocessor makes about 128 multiply-adds in float32, without its tensor cores.
_ACCUMULATED_BYTES_PER_CYCLE = 512
# A multiprocessor sorts an element in about this many cycles, and scans two in one.
_SORT_CYCLES = 4
# Attention computes its scores again for each chunk of a wide head, so beyond this they are stored.
_MOST_HEAD_SIZE = 256


class GPUBackend(Backend):
    name = CUDAPlace.backend
    can_undo = True
    replays_runs = True
    sums_squares = True

    def supports(self, call: Call) -> bool:
        if isinstance(call, OrderedCall):
            return all(each.dtype in ARITHMETIC for each in call.operands)
        if isinstance(call, Attention):
            return _can_attend(call)
        dtype, result = call.operands[0].dtype, call.result.dtype
        if call.accumulator != default_accumulator(dtype) or any(
            each.dtype != dtype for each in call.operands
        ):
            return False
        match call:
            case Matmul(row_axes=1, is_packed=False, target=None) if call.left.rank == call.right.rank:
                is_typed = dtype in FLOATS and result in (dtype, call.accumulator)
                return is_typed and _suits_cublas(call.left) and _suits_cublas(call.right)
            case Conv():  # cuDNN has no channels-last gradients in float64.
                return dtype in (FLOAT32, *HALVES) and result == dtype
        return False

    def row_alignment(self, dtype: DType) -> int:
        """cuBLAS has its fast kernels for the tensor cores only for rows that are 16 bytes apart."""
        return 16 // dtype.itemsize if dtype in HALVES else 1

    def why_not_reduced(self, call: Call, dtype: DType) -> None:
        """cuBLAS, cuDNN and attention all take both 16-bit floats."""

    def runs_blocks(self, owner: BlockOp) -> bool:
        """Only a loop without a condition, since the host queues all launches before any has run."""
        return owner.repeats and not owner.steering_results

    def cost(self, call: Call) -> Size:
        if isinstance(call, OrderedCall):
            elements = product(call.operands[-1].shape)
            return elements * _SORT_CYCLES if isinstance(call, Argsort) else floor_divide(elements, 2)
        steps = call.multiply_adds() + product(call.result.shape)
        return floor_divide(steps * call.accumulator.itemsize, _ACCUMULATED_BYTES_PER_CYCLE)

    def create_context(self, place: Place) -> DeviceContext:
        with FORK_LOCK:  # Planning needs none of these modules.
            from oarlock.kernels.gpu.compiler import GPUCompiler
            from oarlock.kernels.gpu.context import GPUContext

        return GPUContext(place, GPUCompiler)

    def create_transport(self, job: Any, context: DeviceContext) -> Any:
        with FORK_LOCK:
            from oarlock.kernels.gpu.nccl import NCCLTransport

        return NCCLTransport(job, context)


def _can_attend(call: Attention) -> bool:
    dtype = call.query.dtype
    if dtype not in (FLOAT32, *HALVES) or call.result.dtype not in (dtype, FLOAT32):
        return False
    sizes = (each.shape[-1] for each in (call.query, call.value))
    fits = all(isinstance(size, int) and size <= _MOST_HEAD_SIZE for size in sizes)
    return fits or isinstance(call, AttentionGrad)


def _suits_cublas(matrices: Strided) -> bool:
    """Whether rows or columns are adjacent in memory and do not overlap, and one stride walks the batch."""

    def is_row_major(matrix: Strided) -> bool:
        (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
        gap = row_stride - columns
        return (columns == 1 or column_stride == 1) and (rows == 1 or (isinstance(gap, int) and gap >= 0))

    if matrices.is_contiguous:
        return True
    batch = matrices.take_axes(range(matrices.rank - 2))
    flat = batch.reshaped((product(batch.shape),))
    goes_forward = flat is not None and not may_be_negative(flat.strides[0])
    return goes_forward and any(is_row_major(matrices.take_axes(axes)) for axes in ([-2, -1], [-1, -2]))


register_backend(GPUBackend())
