"""Convolution and its two gradients. Each is linear in both operands, so their gradients are each other.

All three take `strides`, `paddings`, `dilations` and `groups`. A filter is [O, C / groups, height, width].

Compiled, each is a matrix product with the image's windows, or a plain sum if each channel is a group. If the
back end has a library, that is called instead, with contiguous [N, H, W, C] images, contiguous
[O, height, width, C / groups] filters, and one padding for each axis.
"""

import operator
from collections.abc import Sequence
from typing import Any

from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES, INDICES, INT64
from oarlock.graph.formula import constant
from oarlock.graph.meta import ANY_LAYOUT, FROM_CHANNELS_LAST, TO_CHANNELS_LAST, TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.ops.matmul import multiply
from oarlock.graph.ops.windows.geometry import Sweep, Sweeps, WindowOp, require_shape, sweeps
from oarlock.graph.ops.windows.patches import WITHIN, Coverage, gathered, padded, unpadded, windows
from oarlock.graph.sizes import Shape, floor_divide, format_shape, same_size
from oarlock.graph.strided import Buffer, Loops, Strided
from oarlock.graph.variable import Variable


class Convolution:
    """The sizes of one convolution, checked, and its three tensors as a matrix for each group."""

    def __init__(self, image: Shape, filter: Shape, *, groups: int, **sliding: Any) -> None:
        if len(filter) != 4:
            raise ValueError(f"the filter must have 4 axes, but its shape is {format_shape(filter)}")
        self.sweeps = sweeps(image, filter[2:], **sliding)
        if groups < 1:
            raise ValueError(f"groups must be at least 1, but it is {groups}")
        self.batch, self.groups = image[0], groups
        # Channels that each group reads and writes.
        self.reads, self.writes = filter[1], floor_divide(filter[0], groups)
        if not same_size(self.reads * groups, image[1]):
            raise ValueError(
                f"the input has {image[1]} channels, but a filter of shape {format_shape(filter)} "
                f"with groups={groups} reads {self.reads * groups}"
            )
        if not same_size(self.writes * groups, filter[0]):
            raise ValueError(f"the filter's {filter[0]} output channels do not divide into {groups} groups")
        rows, columns = self.sweeps
        self.shape = (self.batch, filter[0], rows.stops, columns.stops)
        self.stops, self.taps = rows.stops * columns.stops, rows.taps * columns.taps

    def patch_matrices(self, loops: Loops, image: Strided) -> Strided:
        """[groups, N * stops, taps * reads], from an [N, H, W, C] image."""
        patches = windows(loops, image, self.sweeps).split_axis(5, self.groups, self.reads)
        shape = (self.groups, self.batch * self.stops, self.taps * self.reads)
        if image.shape[3] == 1 and self.sweeps[1].stride == 1:
            # A row of one window is too short to copy well, so go tap by tap along a row of windows.
            by_tap = patches.take_axes([5, 3, 4, 6, 0, 1, 2])
            return _swapped(loops.reshape(by_tap, (shape[0], shape[2], shape[1])))
        return loops.reshape(patches.take_axes([5, 0, 1, 2, 3, 4, 6]), shape)

    def filter_matrices(self, loops: Loops, filter: Strided) -> Strided:
        """[groups, writes, taps * reads], from an [O, height, width, reads] filter."""
        return loops.reshape(filter, (self.groups, self.writes, self.taps * self.reads))

    def result_matrices(self, loops: Loops, result: Strided) -> Strided:
        """[groups, N * stops, writes], from an [N, H, W, O] result."""
        rows = loops.reshape(result, (self.batch * self.stops, result.shape[3]))
        return rows.split_axis(1, self.groups, self.writes).take_axes([1, 0, 2])

    def margins(self) -> Sweeps:
        """With only the padding that a library cannot add: what is uneven, or is not known until bind."""
        rows, columns = (
            sweep._replace(before=0, after=0) if _is_even(sweep) else sweep for sweep in self.sweeps
        )
        return rows, columns

    def call(self, loops: Loops, name: str, shape: Shape, *operands: Strided) -> Strided:
        """The library's kernel. The caller has added the `margins`."""
        return loops.library(
            name,
            Buffer(shape, operands[0].dtype),
            *map(loops.contiguous, operands),
            strides=tuple(sweep.stride for sweep in self.sweeps),
            paddings=tuple(sweep.before if _is_even(sweep) else 0 for sweep in self.sweeps),
            dilations=tuple(sweep.dilation for sweep in self.sweeps),
            groups=self.groups,
        )


def _is_even(sweep: Sweep) -> bool:
    return isinstance(sweep.before, int) and sweep.before == sweep.after


def _by_tap(loops: Loops, filter: Strided) -> Strided:
    """[height, width, C], from a depthwise [C, height, width, 1] filter."""
    return loops.contiguous(filter.take_axes([1, 2, 0]))


def _summed(loops: Loops, left: Strided, right: Strided, axes: Sequence[int]) -> Strided:
    return loops.reduce("sum", loops.map(operator.mul, left, right), axes)


def _swapped(matrices: Strided) -> Strided:
    return matrices.take_axes([0, 2, 1])


def _last(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in TO_CHANNELS_LAST)


class ConvolutionOp(WindowOp, PromotingOp):
    accepts = (*INDICES, *FLOATS)

    def lower(self, loops: Loops, out: TensorMeta, *inputs: Strided, **attributes: Any) -> Strided:
        first, second = (each.take_axes(TO_CHANNELS_LAST) for each in inputs[:2])
        sizes = self.sizes(*(each.shape for each in inputs), **attributes)
        # cuDNN has no channels-last gradients in float64.
        if loops.has_library("conv2d") and out.dtype in (FLOAT32, *HALVES):
            result = self.with_library(loops, sizes, _last(out.shape), first, second)
        elif sizes.reads == 1 and sizes.writes == 1 and sizes.groups > 1 and out.dtype not in HALVES:
            result = self.depthwise(loops, sizes.sweeps, first, second)
        else:
            result = self.with_matmul(loops, sizes, _last(out.shape), first, second)
        return result.take_axes(FROM_CHANNELS_LAST)

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        raise NotImplementedError

    # In these three, the operands, the result and its `shape` have their second axis moved to the end.

    def depthwise(self, loops: Loops, sweeps: Sweeps, first: Strided, second: Strided, /) -> Strided:
        raise NotImplementedError

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, first: Strided, second: Strided, /
    ) -> Strided:
        raise NotImplementedError

    def with_library(
        self, loops: Loops, sizes: Convolution, shape: Shape, x: Strided, y: Strided, /
    ) -> Strided:
        return sizes.call(loops, self.name, shape, padded(loops, x, sizes.margins()), y)


@define_op
class Conv2d(ConvolutionOp):
    name = "conv2d"
    inputs = (Slot("Input"), Slot("Filter"))

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        return Convolution(*shapes, **attributes)

    def infer_meta(self, x: TensorMeta, filter: TensorMeta, **attributes: Any) -> TensorMeta:
        return TensorMeta(self.sizes(x.shape, filter.shape, **attributes).shape, self.common_dtype(x, filter))

    def depthwise(self, loops: Loops, sweeps: Sweeps, x: Strided, filter: Strided) -> Strided:
        return _summed(loops, windows(loops, x, sweeps), _by_tap(loops, filter), WITHIN).take_axes(
            [0, 1, 2, 5]
        )

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, x: Strided, filter: Strided
    ) -> Strided:
        result = multiply(
            loops, sizes.patch_matrices(loops, x), _swapped(sizes.filter_matrices(loops, filter))
        )
        return loops.reshape(result.take_axes([1, 0, 2]), shape)

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, filter: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d_input_grad", grad, filter, x, **attributes),
            apply("conv2d_filter_grad", x, grad, filter, **attributes),
        )


@define_op
class Conv2dInputGrad(ConvolutionOp):
    """The gradient for an input in the shape of `Like`."""

    name = "conv2d_input_grad"
    inputs = (Slot("Grad"), Slot("Filter"), Slot("Like", "metadata"))

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        _, filter, image = shapes
        return Convolution(image, filter, **attributes)

    def infer_meta(
        self, grad: TensorMeta, filter: TensorMeta, like: TensorMeta, **attributes: Any
    ) -> TensorMeta:
        require_shape(grad, Convolution(like.shape, filter.shape, **attributes).shape, "the gradient")
        return TensorMeta(like.shape, self.common_dtype(grad, filter))

    def depthwise(self, loops: Loops, sweeps: Sweeps, grad: Strided, filter: Strided) -> Strided:
        coverage = Coverage(loops, sweeps)
        slopes = gathered(loops, grad, coverage.numbered(lambda stop, _: stop))
        # Repeated for each image, so that both gathers have the shape of the sum and fuse with it.
        weights = _by_tap(loops, filter).broadcast_to((grad.shape[0], *filter.shape[1:3], filter.shape[0]))
        met = gathered(loops, weights, coverage.numbered(lambda _, tap: tap))
        return _summed(loops, slopes, met, WITHIN).take_axes([0, 1, 2, 5])

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
    ) -> Strided:
        patches = multiply(loops, sizes.result_matrices(loops, grad), sizes.filter_matrices(loops, filter))
        if all(each.taps == 1 and each.stride == 1 and each.extent == each.size for each in sizes.sweeps):
            return loops.reshape(patches.take_axes([1, 0, 2]), shape)
        rows = loops.reshape(patches, (sizes.groups, sizes.batch, sizes.stops * sizes.taps, sizes.reads))
        index = Coverage(loops, sizes.sweeps).numbered(
            lambda stop, tap: stop * constant(sizes.taps, INT64) + tap
        )
        terms = loops.gather(
            rows.take_axes([1, None, None, None, None, 0, 3]), index.take_axes([*range(6), None]), sizes.reads
        )
        return loops.reshape(loops.reduce("sum", terms, WITHIN), shape)

    def with_library(
        self, loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
    ) -> Strided:
        rows, columns = margins = sizes.margins()
        canvas = sizes.call(loops, self.name, (shape[0], rows.extent, columns.extent, shape[3]), grad, filter)
        return unpadded(canvas, margins)

    def gradient(
        self, outer: Variable, out: Variable, grad: Variable, filter: Variable, _: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d", outer, filter, **attributes),
            apply("conv2d_filter_grad", outer, grad, filter, **attributes),
            None,
        )


@define_op
class Conv2dFilterGrad(ConvolutionOp):
    """The gradient for a filter in the shape of `Like`."""

    name = "conv2d_filter_grad"
    inputs = (Slot("Input"), Slot("Grad"), Slot("Like", "metadata"))

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        image, _, filter = shapes
        return Convolution(image, filter, **attributes)

    def infer_meta(self, x: TensorMeta, grad: TensorMeta, like: TensorMeta, **attributes: Any) -> TensorMeta:
        require_shape(grad, Convolution(x.shape, like.shape, **attributes).shape, "the gradient")
        return TensorMeta(like.shape, self.common_dtype(x, grad))

    def infer_layout(self, kernel_layout: str, *inputs: TensorMeta, **attributes: Any) -> str:
        """Row-major, as is the filter that it will update."""
        return ANY_LAYOUT

    def depthwise(self, loops: Loops, sweeps: Sweeps, x: Strided, grad: Strided) -> Strided:
        slopes = grad.take_axes([0, 1, 2, None, None, 3])
        return _summed(loops, windows(loops, x, sweeps), slopes, (0, 1, 2)).take_axes([5, 3, 4, None])

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, x: Strided, grad: Strided
    ) -> Strided:
        result = multiply(loops, _swapped(sizes.result_matrices(loops, grad)), sizes.patch_matrices(loops, x))
        return loops.reshape(result, shape)

    def gradient(
        self, outer: Variable, out: Variable, x: Variable, grad: Variable, _: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d_input_grad", grad, outer, x, **attributes),
            apply("conv2d", x, outer, **attributes),
            None,
        )
