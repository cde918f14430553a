"""`Matmul` calls on cuBLAS."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from oarlock.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8
from oarlock.graph.ir.calls import Matmul
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.libraries import Library, one_and_zero, require_ints

CUBLAS = Library(
    "cublas",
    {
        "cublasCreate_v2": "p",
        "cublasSetStream_v2": "pp",
        "cublasSetWorkspace_v2": "ppz",
        "cublasSetMathMode": "pi",
        "cublasGemmEx": "piiiiip" + "pii" + "pii" + "p" + "pii" + "ii",
        "cublasGemmStridedBatchedEx": "piiiiip" + "piil" + "piil" + "p" + "piil" + "iii",
    },
    describe="cublasGetStatusString",
    out_of_memory=(3,),
)
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_NO_16_BIT_PARTIAL_SUMS = 16
# Without memory of its own, cuBLAS would put allocations into the graph. This is the size advised for Hopper.
WORKSPACE_BYTES = 32 * 2**20


class _Handles(dict[int, ctypes.c_void_p]):
    """A handle for each stream's address. All are made at once, since none can be made during a capture."""

    def __init__(self, context: GPUContext) -> None:
        self._workspaces = [context.allocate((WORKSPACE_BYTES,), UINT8) for _ in context.branches]
        # No graph runs beside the working stream's own calls, so those can borrow a branch's workspace.
        pairs = zip(
            [context.stream, *context.branches], [self._workspaces[0], *self._workspaces], strict=True
        )
        super().__init__(
            (stream.ptr, _create_handle(stream.ptr, memory.data.ptr)) for stream, memory in pairs
        )


def _create_handle(stream: int, workspace: int) -> ctypes.c_void_p:
    handle = CUBLAS.create("cublasCreate_v2")
    # Setting the stream discards the workspace, hence this order.
    CUBLAS("cublasSetStream_v2", handle, stream)
    CUBLAS("cublasSetWorkspace_v2", handle, workspace, WORKSPACE_BYTES)
    CUBLAS("cublasSetMathMode", handle, _NO_16_BIT_PARTIAL_SUMS)
    return handle


def _described(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int, int]:
    """Whether the matrix is stored transposed, its leading dimension, and its step in the batch."""
    *batch, rows, columns = shape
    step = next((strides[axis] for axis in reversed(range(len(batch))) if batch[axis] != 1), 0)
    if (columns == 1 or strides[-1] == 1) and (rows == 1 or strides[-2] >= columns):
        return 0, columns if rows == 1 else strides[-2], step
    return 1, rows if columns == 1 else strides[-1], step


class CublasMatmul:
    """cuBLAS is column-major, so it is asked for the transposed result: the operands change places."""

    scratch_bytes = 0

    def __init__(self, context: GPUContext, call: Matmul, size: SizeValues) -> None:
        self._context, self._dtype, self._accumulator = context, call.left.dtype, call.accumulator
        self._result_type = _DATA_TYPES[call.result.dtype]
        *batch, self._rows, self._columns = size.of(call.result.shape)
        self._batch, self._depth = math.prod(batch), size(call.left.shape[-1])
        self._left, self._right = (
            _described(size.of(each.shape), size.of(each.strides)) for each in (call.left, call.right)
        )
        require_ints(self._batch, self._rows, self._columns, self._depth, self._left[1], self._right[1])
        # Making the handles takes memory, so it is done here and not in the middle of a step.
        self._handles = context.resource(_Handles)

    def launch(self, stream: Any, left: int, right: int, result: int, scratch: int) -> None:
        data, is_double = _DATA_TYPES[self._dtype], self._accumulator == FLOAT64
        uses_tf32 = self._dtype == FLOAT32 and self._context.allow_tf32
        compute = _COMPUTE_64F if is_double else _COMPUTE_TF32 if uses_tf32 else _COMPUTE_32F
        one, zero = one_and_zero(is_double)
        head = (
            self._handles[stream.ptr],
            self._right[0],
            self._left[0],
            self._columns,
            self._rows,
            self._depth,
            one,
        )
        matrices: list[tuple[int, ...]] = [
            (right, data, *self._right[1:]),
            (left, data, *self._left[1:]),
            (result, self._result_type, self._columns, self._rows * self._columns),
        ]
        if self._batch == 1:
            first, second, third = (matrix[:-1] for matrix in matrices)
            CUBLAS("cublasGemmEx", *head, *first, *second, zero, *third, compute, _DEFAULT_ALGORITHM)
        else:
            first, second, third = matrices
            CUBLAS(
                "cublasGemmStridedBatchedEx",
                *head,
                *first,
                *second,
                zero,
                *third,
                self._batch,
                compute,
                _DEFAULT_ALGORITHM,
            )
