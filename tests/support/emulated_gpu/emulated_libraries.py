"""cuBLAS and cuDNN as their manuals describe the calls we make, on NumPy and raw addresses."""

import ctypes
import itertools
import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from oarlock.kernels.gpu.libraries import Library

CUBLAS_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
CUDNN_TYPES = {0: np.float32, 2: np.float16, 9: ml_dtypes.bfloat16}
# The (operands, result, compute type) that `cublasGemmEx` takes: 68 is 32F, 77 its TF32 form, and 70 is 64F.
GEMM_TYPES = {(0, 0, 68), (0, 0, 77), (1, 1, 70), (2, 2, 68), (2, 0, 68), (14, 14, 68), (14, 0, 68)}
TENSOR_OP_MATH = 1
REAL_STATUS = Library.status
NOT_SUPPORTED = 3000
# The algorithms, best first. Each list begins with Winograd's method.
SUGGESTIONS = {"Forward": (7, 1, 0), "BackwardData": (5, 1, 0), "BackwardFilter": (5, 1, 3, 0)}


def at(address, dtype, shape, strides=None):
    itemsize = np.dtype(dtype).itemsize
    steps = None if strides is None else [stride * itemsize for stride in strides]
    return np.ndarray(shape, dtype, (ctypes.c_char * 2**40).from_address(address), strides=steps)


class Emulation:
    """Stands in for a loaded library. Handles and descriptors are numbers of entries in `objects`.

    cuDNN's descriptors need no GPU, so the real library makes and checks them too.
    """

    # Tests lower this, so that small tensors meet the limits of large ones.
    largest_int = 2**31 - 1

    def __init__(self, streams):
        self.streams, self.objects = streams, [None]

    def status(self, library: Library, name, *arguments):
        assert len(arguments) == len(library.signatures[name]), name
        ints = [
            each for each, letter in zip(arguments, library.signatures[name], strict=True) if letter == "i"
        ]
        assert max(ints, default=0) <= self.largest_int, f"{name} takes C ints"
        if "Create" in name:
            arguments[0]._obj.value = len(self.objects)
            self.objects.append(created := SimpleNamespace(real=ctypes.c_void_p()))
            return REAL_STATUS(library, name, ctypes.byref(created.real)) if "Descriptor" in name else 0
        given = [
            self.objects[each.value] if isinstance(each, ctypes.c_void_p) else each for each in arguments
        ]
        is_real = name.startswith(("cudnnSet", "cudnnDestroy")) and name != "cudnnSetStream"
        if is_real and (status := REAL_STATUS(library, name, given[0].real, *given[1:])):
            return status
        if name == "cudnnSetTensor4dDescriptor" and math.prod(given[3:]) > self.largest_int:
            return NOT_SUPPORTED
        if "Destroy" not in name:
            for direction in ("Forward", "BackwardData", "BackwardFilter"):
                if direction in name:
                    name, given = name.replace(direction, ""), [direction, *given]
            getattr(self, name)(*given)
        return 0

    def cublasSetStream_v2(self, handle, stream):
        handle.stream, handle.workspace = self.streams[stream], None

    cudnnSetStream = cublasSetStream_v2

    def cublasSetWorkspace_v2(self, handle, address, size):
        handle.workspace = address

    def cublasSetMathMode(self, handle, mode):
        handle.mode = mode

    def cublasGemmEx(self, *arguments):
        head, a, b, beta, c, tail = (
            arguments[start:end] for start, end in itertools.pairwise((0, 7, 10, 13, 14, 17, 19))
        )
        self.cublasGemmStridedBatchedEx(*head, *a, 0, *b, 0, *beta, *c, 0, 1, *tail)

    def cublasGemmStridedBatchedEx(self, handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
        a, b, beta, c, batch = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13]
        assert handle.workspace and (alpha._obj.value, beta._obj.value) == (1, 0) and min(m, n, k) > 0
        assert a[1] == b[1] and (a[1], c[1], rest[14]) in GEMM_TYPES
        assert isinstance(alpha._obj, ctypes.c_double) == (rest[14] == 70), "alpha has the compute type"

        def matrices(address, dtype, leading, step, rows, columns, transposed):
            assert leading >= (columns if transposed else rows) and step >= 0
            strides = (step, leading, 1) if transposed else (step, 1, leading)
            return at(address, CUBLAS_TYPES[dtype], (batch, rows, columns), strides)

        def work():
            left, right = matrices(*a, m, k, transpose_a), matrices(*b, k, n, transpose_b)
            with np.errstate(all="ignore"):
                matrices(*c, m, n, False)[...] = left.astype(np.float64) @ right.astype(np.float64)

        handle.stream.issue(work)

    def cudnnSetTensor4dDescriptor(self, descriptor, layout, dtype, count, channels, height, width):
        assert layout == 1 and min(count, channels, height, width) > 0
        descriptor.dtype, descriptor.shape = CUDNN_TYPES[dtype], (count, height, width, channels)

    def cudnnSetFilter4dDescriptor(self, descriptor, dtype, layout, *sizes):
        self.cudnnSetTensor4dDescriptor(descriptor, layout, dtype, *sizes)

    def cudnnSetConvolution2dDescriptor(self, descriptor, *numbers):
        descriptor.paddings, descriptor.strides, descriptor.dilations = (
            numbers[:2],
            numbers[2:4],
            numbers[4:6],
        )
        assert numbers[6] == 1, "mode 0 flips the filter"
        assert numbers[7] == 0, "sums are float32"

    def cudnnSetConvolutionGroupCount(self, descriptor, groups):
        descriptor.groups = groups

    def cudnnSetConvolutionMathType(self, descriptor, math_type):
        descriptor.math_type = math_type

    def cudnnGetConvolutionAlgorithm_v7(self, direction, handle, *arguments):
        assert handle.stream.graph is None
        *_, count, candidates = arguments
        count._obj.value = len(SUGGESTIONS[direction])
        for candidate, algorithm in zip(candidates, SUGGESTIONS[direction], strict=False):
            candidate.algorithm = algorithm

    def cudnnGetConvolutionWorkspaceSize(self, *arguments):
        arguments[-1]._obj.value = 64 * (arguments[-2] + 1)

    def cudnnConvolution(self, direction, handle, alpha, *rest):
        assert rest[5] in SUGGESTIONS[direction][1:], "Winograd's method is not exact"
        assert rest[7] >= 64 * (rest[5] + 1), "the workspace is another algorithm's"
        convolution, workspace, workspace_bytes, adds = rest[4], rest[6], rest[7], rest[8]._obj.value
        first, second, result = (
            at(rest[index + 1], rest[index].dtype, rest[index].shape) for index in (0, 2, 9)
        )
        assert first.dtype == second.dtype == result.dtype, "cuDNN has no float32 result of 16-bit operands"
        assert first.itemsize == 4 or convolution.math_type == TENSOR_OP_MATH
        image, filters, output = {
            "Forward": (first, second, result),
            "BackwardData": (result, first, second),
            "BackwardFilter": (first, result, second),
        }[direction]

        def work():
            ctypes.memset(workspace, 0xFF, workspace_bytes)
            result[...] = convolve(direction, convolution, image, filters, output) + (result if adds else 0)

        handle.stream.issue(work)


def convolve(direction, convolution, image, filters, output):
    """Whichever of the three tensors `direction` computes from the other two."""
    (top, left), strides, dilations = convolution.paddings, convolution.strides, convolution.dilations
    with np.errstate(invalid="ignore"):
        padded = np.pad(image.astype(np.float64), ((0, 0), (top, top), (left, left), (0, 0)))
        x, y = (
            each.reshape(*each.shape[:3], convolution.groups, -1)
            for each in (padded, output.astype(np.float64))
        )
        w = filters.astype(np.float64).reshape(convolution.groups, -1, *filters.shape[1:])
    spans = [(filters.shape[1 + axis] - 1) * dilations[axis] + 1 for axis in (0, 1)]
    assert list(y.shape[1:3]) == [(x.shape[1 + axis] - spans[axis]) // strides[axis] + 1 for axis in (0, 1)]
    {"Forward": y, "BackwardData": x, "BackwardFilter": w}[direction][...] = 0
    for row, column in np.ndindex(filters.shape[1:3]):
        shifted = x[:, row * dilations[0] :: strides[0], column * dilations[1] :: strides[1]]
        window, weights = shifted[:, : y.shape[1], : y.shape[2]], w[:, :, row, column]
        if direction == "Forward":
            y += np.einsum("nhwgi,goi->nhwgo", window, weights)
        elif direction == "BackwardData":
            window += np.einsum("nhwgo,goi->nhwgi", y, weights)
        else:
            weights += np.einsum("nhwgi,nhwgo->goi", window, y)
    if direction == "BackwardData":
        return x[:, top : top + image.shape[1], left : left + image.shape[2]].reshape(image.shape)
    return y.reshape(output.shape) if direction == "Forward" else w.reshape(filters.shape)
