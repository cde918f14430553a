"""`Conv` calls on cuDNN."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from oarlock.graph.ir.calls import Conv, ConvDirection
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.gpu import libraries
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.libraries import Library, Unsupported, one_and_zero, require_ints


class _Direction(NamedTuple):
    """`stem` is cuDNN's name. `filter_at` is the filter's position among (first, second, result)."""

    stem: str
    filter_at: int
    # cuDNN takes the data gradient's operands the other way round.
    is_swapped: bool = False


_DIRECTIONS = {
    ConvDirection.FORWARD: _Direction("Forward", 1),
    ConvDirection.INPUT_GRAD: _Direction("BackwardData", 1, is_swapped=True),
    ConvDirection.FILTER_GRAD: _Direction("BackwardFilter", 2),
}
_KINDS = ("Tensor", "Filter", "Convolution")
CUDNN = Library(
    "cudnn",
    {
        "cudnnCreate": "p",
        "cudnnSetStream": "pp",
        "cudnnSetTensor4dDescriptor": "piiiiii",
        "cudnnSetFilter4dDescriptor": "piiiiii",
        "cudnnSetConvolution2dDescriptor": "piiiiiiii",
        "cudnnSetConvolutionGroupCount": "pi",
        "cudnnSetConvolutionMathType": "pi",
        **{f"cudnn{verb}{kind}Descriptor": "p" for verb in ("Create", "Destroy") for kind in _KINDS},
        **{f"cudnnGetConvolution{each.stem}Algorithm_v7": "pppppipp" for each in _DIRECTIONS.values()},
        **{f"cudnnGetConvolution{each.stem}WorkspaceSize": "pppppip" for each in _DIRECTIONS.values()},
        **{f"cudnnConvolution{each.stem}": "pppppppipzppp" for each in _DIRECTIONS.values()},
    },
    describe="cudnnGetErrorString",
    out_of_memory=(4004, 4005),
    unsupported=range(3000, 4000),
)
_DATA_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 9}
_NHWC = _CROSS_CORRELATION = 1
# cuDNN's default math lets float32 be rounded to TF32.
_TENSOR_OP_MATH, _FMA_MATH = 1, 3
_MOST_WORKSPACE_BYTES = 2**30
# This many images take a multiple of 16 bytes, the alignment that cuDNN's fast kernels need.
_ALIGNED_IMAGES = 8


class _Candidate(ctypes.Structure):
    _fields_ = (
        ("algorithm", ctypes.c_int),
        ("status", ctypes.c_int),
        ("time", ctypes.c_float),
        ("memory", ctypes.c_size_t),
        ("rest", ctypes.c_int * 5),
    )


def _create_handles(context: GPUContext) -> dict[int, ctypes.c_void_p]:
    """A handle for each stream's address. All are made at once, since none can be made during a capture."""
    handles = {}
    for stream in (context.stream, *context.branches):
        handles[stream.ptr] = CUDNN.create("cudnnCreate")
        CUDNN("cudnnSetStream", handles[stream.ptr], stream.ptr)
    return handles


class CudnnConv:
    """A cuDNN tensor must have fewer than 2^31 elements, so a larger batch goes in several calls."""

    def __init__(self, context: GPUContext, call: Conv, size: SizeValues) -> None:
        shapes = [size.of(each.shape) for each in (*call.operands, call.result.whole())]
        self._filter_at = at = _DIRECTIONS[call.direction].filter_at
        filter_shape, images = shapes[at], shapes[:at] + shapes[at + 1 :]
        image_size = max(math.prod(shape[1:]) for shape in images)
        padded_sides = (shape[1 + axis] + 2 * call.paddings[axis] for shape in images for axis in (0, 1))
        require_ints(image_size, math.prod(filter_shape), *call.strides, *call.dilations, *padded_sides)

        batch, step = images[0][0], libraries.LARGEST_INT // image_size
        if _ALIGNED_IMAGES < step < batch:
            step -= step % _ALIGNED_IMAGES
        counts = {first: min(step, batch - first) for first in range(0, batch, step)}
        plans = {
            count: _Plan(
                context, call, [each if n == at else (count, *each[1:]) for n, each in enumerate(shapes)]
            )
            for count in set(counts.values())
        }
        self._parts = [(first, plans[count]) for first, count in counts.items()]
        self.scratch_bytes = max(plan.scratch_bytes for plan in plans.values())
        # How far each tensor's address moves from one image to the next.
        itemsize = call.result.dtype.itemsize
        self._steps = [0 if n == at else math.prod(each[1:]) * itemsize for n, each in enumerate(shapes)]

    def launch(self, stream: Any, first: int, second: int, result: int, scratch: int) -> None:
        for image, plan in self._parts:
            starts = zip((first, second, result), self._steps, strict=True)
            # The filter's gradient is a sum over the images.
            adds = image > 0 and self._filter_at == 2
            plan.launch(stream, [address + image * step for address, step in starts], scratch, adds)


class _Plan:
    """One call of cuDNN. The algorithm and its workspace are fixed here, so that it can be captured."""

    def __init__(self, context: GPUContext, call: Conv, shapes: Sequence[Sequence[int]]) -> None:
        self._handles = context.resource(_create_handles)
        self._direction, dtype = _DIRECTIONS[call.direction], call.result.dtype
        data = _DATA_TYPES[dtype]
        descriptors = []
        for index, (count, height, width, channels) in enumerate(shapes):
            kind, formats = (
                ("Filter", (data, _NHWC)) if index == self._direction.filter_at else ("Tensor", (_NHWC, data))
            )
            descriptors.append(self._create(kind))
            CUDNN(f"cudnnSet{kind}4dDescriptor", descriptors[-1], *formats, count, channels, height, width)
        self._first, self._second = descriptors[1::-1] if self._direction.is_swapped else descriptors[:2]
        self._result, self._convolution = descriptors[2], self._create("Convolution")
        geometry = (*call.paddings, *call.strides, *call.dilations)
        compute = _DATA_TYPES[call.accumulator]
        CUDNN("cudnnSetConvolution2dDescriptor", self._convolution, *geometry, _CROSS_CORRELATION, compute)
        CUDNN("cudnnSetConvolutionGroupCount", self._convolution, call.groups)
        is_exact = dtype == FLOAT32 and not context.allow_tf32
        CUDNN("cudnnSetConvolutionMathType", self._convolution, _FMA_MATH if is_exact else _TENSOR_OP_MATH)
        self._algorithm, self.scratch_bytes = self._choose(self._handles[context.stream.ptr])

    def _create(self, kind: str) -> ctypes.c_void_p:
        descriptor = CUDNN.create(f"cudnnCreate{kind}Descriptor")
        weakref.finalize(self, CUDNN.status, f"cudnnDestroy{kind}Descriptor", descriptor)
        return descriptor

    def _choose(self, handle: ctypes.c_void_p) -> tuple[int, int]:
        """The first of cuDNN's suggestions that works with the math type that was set."""
        stem = self._direction.stem
        problem = (handle, self._first, self._second, self._convolution, self._result)
        candidates, count, needed = (_Candidate * 16)(), ctypes.c_int(), ctypes.c_size_t()
        CUDNN(
            f"cudnnGetConvolution{stem}Algorithm_v7",
            *problem,
            len(candidates),
            ctypes.byref(count),
            candidates,
        )
        for candidate in candidates[: count.value]:
            query = (
                f"cudnnGetConvolution{stem}WorkspaceSize",
                *problem,
                candidate.algorithm,
                ctypes.byref(needed),
            )
            if not candidate.status and not CUDNN.status(*query) and needed.value <= _MOST_WORKSPACE_BYTES:
                return candidate.algorithm, needed.value
        raise Unsupported

    def launch(self, stream: Any, addresses: Sequence[int], scratch: int, adds: bool) -> None:
        first, second, result = addresses
        if self._direction.is_swapped:
            first, second = second, first
        one, zero = one_and_zero(is_double=False)
        CUDNN(
            f"cudnnConvolution{self._direction.stem}",
            *(self._handles[stream.ptr], one, self._first, first, self._second, second),
            *(self._convolution, self._algorithm, scratch, self.scratch_bytes),
            *(one if adds else zero, self._result, result),
        )
