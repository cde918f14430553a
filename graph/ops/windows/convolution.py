"""Convolution and its two gradients. Each is linear in both operands, so their gradients are each other.

All three take `strides`, `paddings`, `dilations` and `groups`. A filter is [O, C / groups, height, width].

Compiled, each is a matrix product with the image's windows, or a plain sum if each channel is a group. If the
back end has a "conv2d" library, that is called instead, with contiguous [N, H, W, C] images, contiguous
[O, height, width, C / groups] filters, and one padding for each axis.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES, INDICES, INT64, WIDE_FLOATS
from oarlock.graph.ir.formula import constant
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import ANY_LAYOUT, FROM_CHANNELS_LAST, TO_CHANNELS_LAST, TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.ops.matmul import multiply, multiply_into
from oarlock.graph.ops.windows.geometry import Sweep, Sweeps, WindowOp, require_shape, sweeps
from oarlock.graph.ops.windows.patches import (
    WITHIN,
    Coverage,
    gathered,
    padded,
    unpadded,
    windows,
    windows_of,
)
from oarlock.graph.sizes import Shape, floor_divide, format_shape, same_size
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

    def patches(self, loops: Loops, image: Strided) -> Strided:
        """[groups, N, stops down, stops across, taps down, taps across, reads] of an [N, H, W, C] image."""
        return (
            windows(loops, image, self.sweeps)
            .split_axis(5, self.groups, self.reads)
            .take_axes([5, 0, 1, 2, 3, 4, 6])
        )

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


def _depthwise(loops: Loops, sweeps: Sweeps, x: Strided, filter: Strided) -> Strided:
    (rows, columns), weights = sweeps, _by_tap(loops, filter)
    spans = [(sweep.taps - 1) * sweep.dilation + 1 for sweep in sweeps]
    # The kernel copies the rows under a few windows at a time to memory of a fixed size.
    copied = spans[0] * (spans[1] + 10 * columns.stride) * (x.shape[3] + 16) * x.dtype.itemsize
    if (
        loops.has_library("depthwise")
        and x.dtype in WIDE_FLOATS
        and isinstance(copied, int)
        and copied <= 512 * 1024
    ):
        result = Buffer((x.shape[0], rows.stops, columns.stops, x.shape[3]), x.dtype)
        return loops.library(
            "depthwise", result, x if x.strides[3] == 1 else loops.contiguous(x), weights, sweeps=sweeps
        )
    return _summed(loops, windows(loops, x, sweeps), weights, WITHIN).take_axes([0, 1, 2, 5])


def _reversed(sweeps: Sweeps) -> Sweeps | None:
    """The sweeps over the result that give the input's gradient, if there are any: with no stride."""
    turned = []
    for sweep in sweeps:
        before, after = ((sweep.taps - 1) * sweep.dilation - each for each in (sweep.before, sweep.after))
        if (
            sweep.stride != 1
            or not (isinstance(before, int) and isinstance(after, int))
            or min(before, after) < 0
        ):
            return None
        turned.append(Sweep(sweep.stops, sweep.taps, 1, sweep.dilation, before, after, sweep.size))
    return turned[0], turned[1]


def _flipped(filter: Strided) -> Strided:
    """An [O, height, width, reads] filter turned by half a circle."""
    _, height, width, _ = filter.shape
    return filter.sliced(1, height - 1, height, -1).sliced(2, width - 1, width, -1)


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
        return _depthwise(loops, sweeps, x, filter)

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, x: Strided, filter: Strided
    ) -> Strided:
        result = multiply(
            loops, sizes.patches(loops, x), _swapped(sizes.filter_matrices(loops, filter)), row_axes=3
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
        if (turned := _reversed(sweeps)) is not None:
            return _depthwise(loops, turned, grad, _flipped(filter))
        coverage = Coverage(loops, sweeps)
        slopes = gathered(loops, grad, coverage.numbered(lambda stop, _: stop))
        # Repeated for each image, so that both gathers have the shape of the sum and fuse with it.
        weights = _by_tap(loops, filter).broadcast_to((grad.shape[0], *filter.shape[1:3], filter.shape[0]))
        met = gathered(loops, weights, coverage.numbered(lambda _, tap: tap))
        return _summed(loops, slopes, met, WITHIN).take_axes([0, 1, 2, 5])

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
    ) -> Strided:
        turned = _reversed(sizes.sweeps)
        # If the result were smaller than the input, that convolution would multiply many zeros.
        if turned is not None and all(
            isinstance(gain := each.size - each.stops, int) and gain >= 0 for each in turned
        ):
            under = (
                windows(loops, grad, turned)
                .split_axis(5, sizes.groups, sizes.writes)
                .take_axes([5, 0, 1, 2, 3, 4, 6])
            )
            weights = _flipped(filter).split_axis(0, sizes.groups, sizes.writes).take_axes([0, 2, 3, 1, 4])
            matrices = loops.reshape(weights, (sizes.groups, sizes.taps * sizes.writes, sizes.reads))
            return loops.reshape(multiply(loops, under, matrices, row_axes=3).take_axes([1, 0, 2]), shape)
        if loops.has_library("any_matmul"):
            return self._added_to_windows(loops, sizes, shape, grad, filter)
        patches = multiply(loops, sizes.result_matrices(loops, grad), sizes.filter_matrices(loops, filter))
        rows = loops.reshape(patches, (sizes.groups, sizes.batch, sizes.stops * sizes.taps, sizes.reads))
        index = Coverage(loops, sizes.sweeps).numbered(
            lambda stop, tap: stop * constant(sizes.taps, INT64) + tap
        )
        terms = loops.gather(
            rows.take_axes([1, None, None, None, None, 0, 3]), index.take_axes([*range(6), None]), sizes.reads
        )
        return loops.reshape(loops.reduce("sum", terms, WITHIN), shape)

    def _added_to_windows(
        self, loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
    ) -> Strided:
        """Each stop's gradient times the filter goes straight to its window, a row of taps at a time."""
        rows, columns = sweeps = sizes.sweeps
        canvas = Buffer((shape[0], rows.extent, columns.extent, shape[3]), grad.dtype).whole()
        is_tiled = all(
            each.dilation == 1 and each.taps == each.stride and each.stops * each.taps == each.extent
            for each in sweeps
        )
        if not is_tiled:
            loops.assemble(canvas.buffer, [(loops.map(lambda: constant(0, grad.dtype), shape=()), canvas)])
        # Both are [groups, taps down, taps across, ...], and the taps across join the columns if they can.
        target = (
            windows_of(canvas, sweeps)
            .split_axis(5, sizes.groups, sizes.reads)
            .take_axes([5, 3, 4, 0, 1, 2, 6])
        )
        weights = (
            loops.contiguous(filter).split_axis(0, sizes.groups, sizes.writes).take_axes([0, 2, 3, 1, 4])
        )
        if sizes.groups == 1 and columns.dilation == 1:
            target, weights = (
                replace(
                    each,
                    shape=(*each.shape[:2], 1, *each.shape[3:-1], columns.taps * sizes.reads),
                    strides=(*each.strides[:-1], 1),
                )
                for each in (target, weights)
            )
        slopes = grad.split_axis(3, sizes.groups, sizes.writes).take_axes([3, None, None, 0, 1, 2, 4])
        slopes = slopes.broadcast_to((*target.shape[:-1], sizes.writes))
        multiply_into(loops, target, slopes, weights, row_axes=3, adds=not is_tiled)
        return unpadded(canvas, sweeps)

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
        by_tap = sizes.patches(loops, x).take_axes([0, 4, 5, 6, 1, 2, 3])
        return loops.reshape(
            _swapped(multiply(loops, by_tap, sizes.result_matrices(loops, grad), row_axes=3)), shape
        )

    def gradient(
        self, outer: Variable, out: Variable, x: Variable, grad: Variable, _: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d_input_grad", grad, outer, x, **attributes),
            apply("conv2d", x, outer, **attributes),
            None,
        )
