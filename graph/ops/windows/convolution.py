"""Convolution and its two gradients. Each is linear in both operands, so their gradients are each other.

All three take `strides`, `paddings`, `dilations` and `groups`. A filter is [O, C / groups, height, width].

Compiled, each is a `Conv` call if the back end supports one. Otherwise it is a matmul with a view of the
image's windows, or a depthwise convolution if each channel is a group.
"""

from dataclasses import replace
from typing import Any

from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES, INDICES, INT64, DType
from oarlock.graph.ir.calls import (
    Call,
    Conv,
    ConvDirection,
    DepthwiseConv,
    Matmul,
    default_accumulator,
    example_matmul,
)
from oarlock.graph.ir.formula import constant
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowAxis, WindowGeometry
from oarlock.graph.layouts import ANY_LAYOUT, FROM_CHANNELS_LAST, TO_CHANNELS_LAST
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.ops.matmul import as_multiplied, converted, extended, lower_matmul
from oarlock.graph.ops.windows.depthwise import (
    depthwise_convolution,
    depthwise_filter_grad,
    depthwise_input_grad,
)
from oarlock.graph.ops.windows.geometry import WindowOp, require_shape, window_geometry
from oarlock.graph.ops.windows.patches import (
    WITHIN,
    Coverage,
    flipped,
    padded,
    reversed_geometry,
    unpadded,
    windows,
    windows_of,
)
from oarlock.graph.ops.windows.winograd import winograd_convolution, winograd_filter_grad
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, floor_divide, format_shape, product, same_size

# With fewer elements under a row of the kernel, a filter's gradient is better made by one matmul.
_FEWEST_IN_KERNEL_ROW = 96


class Convolution:
    """The checked sizes of one convolution, and views of its three tensors as a matrix for each group."""

    def __init__(self, image: Shape, filter: Shape, *, groups: int, **sliding: Any) -> None:
        if len(filter) != 4:
            raise ValueError(f"the filter must have 4 axes, but its shape is {format_shape(filter)}")
        self.geometry = window_geometry(image, filter[2:], **sliding)
        if groups < 1:
            raise ValueError(f"groups must be at least 1, but it is {groups}")
        self.batch, self.groups = image[0], groups
        # The numbers of input and output channels of one group.
        self.group_inputs, self.group_outputs = filter[1], floor_divide(filter[0], groups)
        if not same_size(self.group_inputs * groups, image[1]):
            raise ValueError(
                f"the input has {image[1]} channels, but a filter of shape {format_shape(filter)} "
                f"with groups={groups} reads {self.group_inputs * groups}"
            )
        if not same_size(self.group_outputs * groups, filter[0]):
            raise ValueError(f"the filter's {filter[0]} output channels do not divide into {groups} groups")
        rows, columns = self.geometry
        self.shape = (self.batch, filter[0], rows.output_size, columns.output_size)
        self.output_pixels, self.kernel_area = (
            rows.output_size * columns.output_size,
            rows.kernel_size * columns.kernel_size,
        )

    @property
    def is_depthwise(self) -> bool:
        return self.group_inputs == 1 and self.group_outputs == 1 and self.groups > 1

    def patches(self, loops: Loops, image: Strided) -> Strided:
        """The windows of an [N, H, W, C] image, as [groups, N, *output size, *kernel size, group inputs]."""
        return (
            windows(loops, image, self.geometry)
            .split_axis(5, self.groups, self.group_inputs)
            .take_axes([5, 0, 1, 2, 3, 4, 6])
        )

    def filter_matrices(self, loops: Loops, filter: Strided) -> Strided:
        """An [O, height, width, group inputs] filter as [groups, group outputs, the rest]."""
        return loops.reshape(filter, (self.groups, self.group_outputs, self.kernel_area * self.group_inputs))

    def in_whole_steps(
        self, loops: Loops, image: Strided, filter: Strided, fill: float | Strided = 0
    ) -> tuple[Strided, Strided]:
        """The two operands of the forward matmul. Channels of zeros fill the back end's steps of depth."""
        multiple = loops.backend.depth_multiple(image.dtype)
        by_group = extended(loops, image.split_axis(3, self.groups, self.group_inputs), -1, multiple)
        channels = by_group.shape[-1]
        if channels != self.group_inputs:
            image = loops.reshape(by_group, (*image.shape[:3], self.groups * channels))
        patches = windows_of(padded(loops, image, self.geometry, fill), self.geometry)
        shape = (self.groups, self.group_outputs, self.kernel_area * channels)
        return (
            patches.split_axis(5, self.groups, channels).take_axes([5, 0, 1, 2, 3, 4, 6]),
            _swapped(loops.reshape(extended(loops, filter, -1, multiple), shape)),
        )

    def result_matrices(self, loops: Loops, result: Strided) -> Strided:
        """An [N, H, W, O] result as [groups, N * H * W, group outputs]."""
        rows = loops.reshape(result, (self.batch * self.output_pixels, result.shape[3]))
        return rows.split_axis(1, self.groups, self.group_outputs).take_axes([1, 0, 2])

    def explicit_padding(self) -> WindowGeometry:
        """The geometry with only the padding that a `Conv` call cannot add: what is uneven or symbolic."""
        rows, columns = (
            side._replace(before=0, after=0) if _even_padding(side) else side for side in self.geometry
        )
        return rows, columns


def _even_padding(side: WindowAxis) -> int:
    """The padding if it is the same number on both sides, otherwise 0."""
    return side.before if isinstance(side.before, int) and side.before == side.after else 0


def _padded_shape(image: Shape, geometry: WindowGeometry) -> Shape:
    return image[0], geometry[0].extent, geometry[1].extent, image[3]


def _swapped(matrices: Strided) -> Strided:
    return matrices.take_axes([0, 2, 1])


def _last(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in TO_CHANNELS_LAST)


class ConvolutionOp(WindowOp, PromotingOp):
    accepts = (*INDICES, *FLOATS)
    takes_reduced_precision = True
    direction: ConvDirection

    def reduced_call(self, dtype: DType, *inputs: TensorMeta, **attributes: Any) -> Call:
        sizes = self.sizes(*(each.shape for each in inputs), **attributes)
        if not sizes.is_depthwise:
            return example_matmul(dtype)
        rows, columns = sizes.geometry
        return DepthwiseConv(
            result=Buffer(_last(sizes.shape), FLOAT32),
            accumulator=FLOAT32,
            image=Buffer((sizes.batch, rows.size, columns.size, sizes.groups), dtype).whole(),
            weights=Buffer((rows.kernel_size, columns.kernel_size, sizes.groups), dtype).whole(),
            geometry=sizes.geometry,
        )

    def lower(self, loops: Loops, out: TensorMeta, *inputs: Strided, **attributes: Any) -> Strided:
        first, second = (each.take_axes(TO_CHANNELS_LAST) for each in inputs[:2])
        sizes, shape = self.sizes(*(each.shape for each in inputs), **attributes), _last(out.shape)
        result = self._with_conv_call(loops, sizes, shape, first, second)
        if result is None and sizes.groups == 1:
            result = self.winograd(loops, sizes.geometry, first, second)
        if result is None and sizes.is_depthwise:
            if first.dtype in HALVES:  # Loops would round each 16-bit product.
                first, second = (converted(loops, each, FLOAT32) for each in (first, second))
            result = self.depthwise(loops, sizes.geometry, first, second)
        elif result is None:
            result = self.with_matmul(loops, sizes, shape, *as_multiplied(loops, first, second))
        return converted(loops, result, out.dtype).take_axes(FROM_CHANNELS_LAST)

    def multiply_adds(self, out: TensorMeta, *inputs: TensorMeta, **attributes: Any) -> Size:
        sizes = self.sizes(*(each.shape for each in inputs), **attributes)
        return product(sizes.shape) * sizes.kernel_area * sizes.group_inputs

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        raise NotImplementedError

    # In the methods below, the operands, the result and its `shape` have their channel axis last.

    def winograd(
        self, loops: Loops, geometry: WindowGeometry, first: Strided, second: Strided, /
    ) -> Strided | None:
        raise NotImplementedError

    def depthwise(
        self, loops: Loops, geometry: WindowGeometry, first: Strided, second: Strided, /
    ) -> Strided:
        raise NotImplementedError

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, first: Strided, second: Strided, /
    ) -> Strided:
        raise NotImplementedError

    def _with_conv_call(
        self, loops: Loops, sizes: Convolution, shape: Shape, first: Strided, second: Strided
    ) -> Strided | None:
        """None if the back end does not support the call. The image is either `first` or the result."""
        padding, reads_image = sizes.explicit_padding(), self.direction is not ConvDirection.INPUT_GRAD
        call = Conv(
            result=Buffer(shape if reads_image else _padded_shape(shape, padding), first.dtype),
            accumulator=default_accumulator(first.dtype),
            direction=self.direction,
            first=Buffer(
                _padded_shape(first.shape, padding) if reads_image else first.shape, first.dtype
            ).whole(),
            second=second.as_if_copied(),
            strides=tuple(side.stride for side in sizes.geometry),
            paddings=tuple(map(_even_padding, sizes.geometry)),
            dilations=tuple(side.dilation for side in sizes.geometry),
            groups=sizes.groups,
        )
        if not loops.backend.supports(call):
            return None
        first = padded(loops, first, padding) if reads_image else first
        result = loops.call(replace(call, first=loops.contiguous(first), second=loops.contiguous(second)))
        return result if reads_image else unpadded(result, padding)


@define_op
class Conv2d(ConvolutionOp):
    name = "conv2d"
    direction = ConvDirection.FORWARD
    inputs = (Slot("Input"), Slot("Filter"))

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        return Convolution(*shapes, **attributes)

    def infer_meta(self, x: TensorMeta, filter: TensorMeta, **attributes: Any) -> TensorMeta:
        return TensorMeta(self.sizes(x.shape, filter.shape, **attributes).shape, self.common_dtype(x, filter))

    def winograd(self, loops: Loops, geometry: WindowGeometry, x: Strided, filter: Strided) -> Strided | None:
        return winograd_convolution(loops, geometry, x, filter)

    def depthwise(self, loops: Loops, geometry: WindowGeometry, x: Strided, filter: Strided) -> Strided:
        return depthwise_convolution(loops, geometry, x, filter)

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, x: Strided, filter: Strided
    ) -> Strided:
        patches, matrices = sizes.in_whole_steps(loops, x, filter)
        result = lower_matmul(loops, patches, matrices, row_axes=3)
        return loops.reshape(result.take_axes([1, 0, 2]), shape)

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, filter: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d_input_grad", grad, filter, x, **attributes),
            apply("conv2d_filter_grad", x, grad, filter, **attributes),
        )


def _windows_tile_image(geometry: WindowGeometry) -> bool:
    """Whether every pixel of the padded image lies in exactly one window."""
    return all(
        side.dilation == 1
        and side.kernel_size == side.stride
        and side.output_size * side.kernel_size == side.extent
        for side in geometry
    )


def _matmul_into_windows(sizes: Convolution, canvas: Strided, grad: Strided, filter: Strided) -> Matmul:
    """The call whose target is the windows of `canvas`, the padded image. `filter` is contiguous."""
    columns = sizes.geometry[1]
    # The batch is [groups, kernel rows, kernel columns].
    windows_by_group = windows_of(canvas, sizes.geometry).split_axis(5, sizes.groups, sizes.group_inputs)
    target = windows_by_group.take_axes([5, 3, 4, 0, 1, 2, 6])
    weights = filter.split_axis(0, sizes.groups, sizes.group_outputs).take_axes([0, 2, 3, 1, 4])
    if sizes.groups == 1 and columns.dilation == 1:
        # A row of the window is then contiguous, so the kernel's columns join the matmul's.
        target, weights = (
            replace(
                each,
                shape=(*each.shape[:2], 1, *each.shape[3:-1], columns.kernel_size * sizes.group_inputs),
                strides=(*each.strides[:-1], 1),
            )
            for each in (target, weights)
        )
    by_group = grad.split_axis(3, sizes.groups, sizes.group_outputs).take_axes([3, None, None, 0, 1, 2, 4])
    return Matmul(
        result=canvas.buffer,
        accumulator=default_accumulator(grad.dtype),
        left=by_group.broadcast_to((*target.shape[:-1], sizes.group_outputs)),
        right=weights,
        row_axes=3,
        target=target,
        adds=not _windows_tile_image(sizes.geometry),
    )


@define_op
class Conv2dInputGrad(ConvolutionOp):
    """The gradient for an input in the shape of `Like`."""

    name = "conv2d_input_grad"
    direction = ConvDirection.INPUT_GRAD
    inputs = (Slot("Grad"), Slot("Filter"), Slot("Like", "metadata"))

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        _, filter, image = shapes
        return Convolution(image, filter, **attributes)

    def infer_meta(
        self, grad: TensorMeta, filter: TensorMeta, like: TensorMeta, **attributes: Any
    ) -> TensorMeta:
        require_shape(grad, Convolution(like.shape, filter.shape, **attributes).shape, "the gradient")
        return TensorMeta(like.shape, self.common_dtype(grad, filter))

    def winograd(
        self, loops: Loops, geometry: WindowGeometry, grad: Strided, filter: Strided
    ) -> Strided | None:
        if (backward := reversed_geometry(geometry)) is None:
            return None
        return winograd_convolution(loops, backward, grad, filter.take_axes([3, 1, 2, 0]), is_flipped=True)

    def depthwise(self, loops: Loops, geometry: WindowGeometry, grad: Strided, filter: Strided) -> Strided:
        return depthwise_input_grad(loops, geometry, grad, filter)

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
    ) -> Strided:
        backward = reversed_geometry(sizes.geometry)
        # If the result were smaller than the input, that convolution would multiply many zeros.
        if backward is not None and all(
            isinstance(gain := each.size - each.output_size, int) and gain >= 0 for each in backward
        ):
            under = (
                windows(loops, grad, backward)
                .split_axis(5, sizes.groups, sizes.group_outputs)
                .take_axes([5, 0, 1, 2, 3, 4, 6])
            )
            weights = (
                flipped(filter).split_axis(0, sizes.groups, sizes.group_outputs).take_axes([0, 2, 3, 1, 4])
            )
            matrices = loops.reshape(
                weights, (sizes.groups, sizes.kernel_area * sizes.group_outputs, sizes.group_inputs)
            )
            return loops.reshape(lower_matmul(loops, under, matrices, row_axes=3).take_axes([1, 0, 2]), shape)
        if (added := self._added_to_windows(loops, sizes, shape, grad, filter)) is not None:
            return added
        # Otherwise every window's gradient is stored, and each pixel gathers from the windows that cover it.
        patches = lower_matmul(
            loops, sizes.result_matrices(loops, grad), sizes.filter_matrices(loops, filter)
        )
        rows = loops.reshape(
            patches, (sizes.groups, sizes.batch, sizes.output_pixels * sizes.kernel_area, sizes.group_inputs)
        )
        index = Coverage(loops, sizes.geometry).numbered(
            lambda window, offset: window * constant(sizes.kernel_area, INT64) + offset
        )
        terms = loops.gather(
            rows.take_axes([1, None, None, None, None, 0, 3]),
            index.take_axes([*range(6), None]),
            sizes.group_inputs,
        )
        return loops.reshape(loops.reduce("sum", terms, WITHIN), shape)

    def _added_to_windows(
        self, loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
    ) -> Strided | None:
        """Multiplies each output pixel's gradient by the filter, and adds that straight into its window.

        Returns None if the back end's matmul cannot write to a strided target.
        """
        geometry = sizes.geometry
        canvas = Buffer(_padded_shape(shape, geometry), default_accumulator(grad.dtype)).whole()
        if not loops.backend.supports(_matmul_into_windows(sizes, canvas, grad, filter.as_if_copied())):
            return None
        if not _windows_tile_image(geometry):
            loops.assemble(canvas.buffer, [(loops.map(lambda: constant(0, canvas.dtype), shape=()), canvas)])
        loops.call(_matmul_into_windows(sizes, canvas, grad, loops.contiguous(filter)))
        return unpadded(canvas, geometry)

    def gradient(
        self, outer: Variable, out: Variable, grad: Variable, filter: Variable, _: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d", outer, filter, **attributes),
            apply("conv2d_filter_grad", outer, grad, filter, **attributes),
            None,
        )


def _by_kernel_rows(loops: Loops, sizes: Convolution, by_offset: Strided, grad: Strided) -> Strided | None:
    """A wide filter's gradient as a matmul for each row of the kernel, if the back end takes that.

    The elements under such a row are adjacent, so the left operand is a plain transpose, which packs well.
    The result is the transpose of a row-major filter, and so is cheap to reorder too.
    """
    groups, height, width, inputs = by_offset.shape[:4]
    if groups != 1 or not isinstance(length := width * inputs, int) or length < _FEWEST_IN_KERNEL_ROW:
        return None
    slopes = sizes.result_matrices(loops, grad)
    result = Buffer((inputs, height, width, sizes.group_outputs), default_accumulator(grad.dtype))
    call = Matmul(
        result=result,
        accumulator=result.dtype,
        left=by_offset.take_axes(range(1, 7)),
        right=slopes.broadcast_to((height, *slopes.shape[1:])),
        row_axes=2,
        target=result.whole().take_axes([1, 2, 0, 3]),
    )
    if sizes.kernel_area == 1 or not loops.backend.supports(call):
        return None
    return loops.call(call).take_axes([3, 1, 2, 0])


@define_op
class Conv2dFilterGrad(ConvolutionOp):
    """The gradient for a filter in the shape of `Like`."""

    name = "conv2d_filter_grad"
    direction = ConvDirection.FILTER_GRAD
    inputs = (Slot("Input"), Slot("Grad"), Slot("Like", "metadata"))

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        image, _, filter = shapes
        return Convolution(image, filter, **attributes)

    def infer_meta(self, x: TensorMeta, grad: TensorMeta, like: TensorMeta, **attributes: Any) -> TensorMeta:
        require_shape(grad, Convolution(x.shape, like.shape, **attributes).shape, "the gradient")
        return TensorMeta(like.shape, self.common_dtype(x, grad))

    def infer_layout(self, kernel_layout: str, *inputs: TensorMeta, **attributes: Any) -> str:
        """The gradient is row-major, like the filter that it will update."""
        return ANY_LAYOUT

    def winograd(self, loops: Loops, geometry: WindowGeometry, x: Strided, grad: Strided) -> Strided | None:
        return winograd_filter_grad(loops, geometry, x, grad)

    def depthwise(self, loops: Loops, geometry: WindowGeometry, x: Strided, grad: Strided) -> Strided:
        return depthwise_filter_grad(loops, geometry, x, grad)

    def with_matmul(
        self, loops: Loops, sizes: Convolution, shape: Shape, x: Strided, grad: Strided
    ) -> Strided:
        by_offset = sizes.patches(loops, x).take_axes([0, 4, 5, 6, 1, 2, 3])
        if (by_rows := _by_kernel_rows(loops, sizes, by_offset, grad)) is not None:
            return by_rows
        return loops.reshape(
            _swapped(lower_matmul(loops, by_offset, sizes.result_matrices(loops, grad), row_axes=3)), shape
        )

    def gradient(
        self, outer: Variable, out: Variable, x: Variable, grad: Variable, _: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d_input_grad", grad, outer, x, **attributes),
            apply("conv2d", x, outer, **attributes),
            None,
        )
