"""`Conv` calls on cuDNN."""

import contextlib
import ctypes
import itertools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from oarlock.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from oarlock.graph.ir.calls import Conv, ConvDirection
from oarlock.graph.sizes import SizeValues
from oarlock.graph.support.caches import remember
from oarlock.kernels.arena import aligned
from oarlock.kernels.gpu import libraries
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.libraries import Library, Unsupported, one_and_zero, require_ints


class _Direction(NamedTuple):
    """`stem` is cuDNN's name. `filter_at` is the filter's position among (first, second, result)."""

    stem: str
    filter_at: int
    # Those that sum the textbook's products. The others, by FFT or Winograd's method, would spread a NaN to
    # pixels that never read it, and round what is otherwise exact.
    algorithms: tuple[int, ...]
    # cuDNN takes the data gradient's operands the other way round.
    is_swapped: bool = False


_DIRECTIONS = {
    ConvDirection.FORWARD: _Direction("Forward", 1, (0, 1, 2, 3)),
    ConvDirection.INPUT_GRAD: _Direction("BackwardData", 1, (0, 1), is_swapped=True),
    ConvDirection.FILTER_GRAD: _Direction("BackwardFilter", 2, (0, 1, 3)),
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
# Below this many multiply-adds every algorithm takes about as long as its launch, so none is timed.
_LEAST_TIMED = 2**26
# A timing needs room for all three tensors, though a run may keep none of them in the arena.
_MOST_TIMED_BYTES = 2**31
# Another algorithm replaces cuDNN's suggestion only if it takes this fraction of the time, or less. Noise
# would otherwise decide, and change the last bits from one process to the next.
_CLEAR_GAIN = 0.9
_MOST_REMEMBERED = 4096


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


def _no_choices(context: GPUContext) -> dict[Hashable, int]:
    """The table of the algorithm that was quickest for each kind of convolution."""
    return {}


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
        self._workspaces = self._usable_algorithms(self._handles[context.stream.ptr])
        self._algorithm = self._choose(context, call, shapes)
        self.scratch_bytes = self._workspaces[self._algorithm]

    def _create(self, kind: str) -> ctypes.c_void_p:
        descriptor = CUDNN.create(f"cudnnCreate{kind}Descriptor")
        weakref.finalize(self, CUDNN.status, f"cudnnDestroy{kind}Descriptor", descriptor)
        return descriptor

    def _usable_algorithms(self, handle: ctypes.c_void_p) -> dict[int, int]:
        """The workspace of each that works with the math type that was set, best first by cuDNN's guess."""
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
        usable = {}
        for algorithm in (each.algorithm for each in candidates[: count.value] if not each.status):
            query = (f"cudnnGetConvolution{stem}WorkspaceSize", *problem, algorithm, ctypes.byref(needed))
            works = algorithm in self._direction.algorithms and not CUDNN.status(*query)
            if works and needed.value <= _MOST_WORKSPACE_BYTES:
                usable[algorithm] = needed.value
        if not usable:
            raise Unsupported
        return usable

    def _choose(self, context: GPUContext, call: Conv, shapes: Sequence[Sequence[int]]) -> int:
        """The quickest. Sizes within a factor of two share a choice, so few new sizes wait for a timing."""
        suggested, at = next(iter(self._workspaces)), self._direction.filter_at
        output = [*shapes[:at], *shapes[at + 1 :]][call.direction is not ConvDirection.INPUT_GRAD]
        if len(self._workspaces) == 1 or math.prod((*output, *shapes[at][1:])) < _LEAST_TIMED:
            return suggested
        geometry = (call.direction, call.strides, call.paddings, call.dilations, call.groups, *shapes[at])
        sizes = (each.bit_length() for each in output)
        kind = (*geometry, *sizes, call.result.dtype, context.allow_tf32, frozenset(self._workspaces))
        choices = context.resource(_no_choices)
        if kind not in choices:
            lengths = [aligned(math.prod(shape) * call.result.dtype.itemsize) for shape in shapes]
            seconds = self._time(context, lengths) if sum(lengths) <= _MOST_TIMED_BYTES else {}
            if not seconds:
                return suggested
            quickest = min(
                seconds, key=lambda each: seconds[each] * (_CLEAR_GAIN if each == suggested else 1)
            )
            remember(choices, kind, quickest, _MOST_REMEMBERED)
        return choices[kind]

    def _time(self, context: GPUContext, lengths: Sequence[int]) -> dict[int, float]:
        """The seconds that each algorithm takes on whatever the arena holds, which no run is using."""
        seconds = {}
        with contextlib.suppress(MemoryError):
            start = context.arena.address(sum(lengths) + max(self._workspaces.values()))
            *addresses, scratch = itertools.accumulate(lengths, initial=start)
            for algorithm in self._workspaces:
                with contextlib.suppress(Unsupported):
                    # The first launch loads the algorithm's code.
                    self._launch(algorithm, context.stream, addresses, scratch, adds=False)
                    timer = context.device_timer()
                    for _ in range(3):
                        self._launch(algorithm, context.stream, addresses, scratch, adds=False)
                    timer.stop()
                    seconds[algorithm] = timer.seconds()
        return seconds

    def launch(self, stream: Any, addresses: Sequence[int], scratch: int, adds: bool) -> None:
        self._launch(self._algorithm, stream, addresses, scratch, adds)

    def _launch(
        self, algorithm: int, stream: Any, addresses: Sequence[int], scratch: int, adds: bool
    ) -> None:
        first, second, result = addresses
        if self._direction.is_swapped:
            first, second = second, first
        one, zero = one_and_zero(is_double=False)
        CUDNN(
            f"cudnnConvolution{self._direction.stem}",
            *(self._handles[stream.ptr], one, self._first, first, self._second, second),
            *(self._convolution, algorithm, scratch, self._workspaces[algorithm]),
            *(one if adds else zero, self._result, result),
        )
