"""Convolution and its two gradients. Each is linear in both operands, so their gradients are each other.

All three take `strides`, `paddings`, `dilations` and `groups`. A filter is [O, C / groups, height, width].

Compiled, each is a `Conv` call if the back end supports one. Otherwise it is a Winograd call if that is
faster, a depthwise convolution if each channel is a group, or else a matmul on the image's windows.
"""

from dataclasses import replace
from typing import Any

from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES, INDICES, DType
from oarlock.graph.ir.calls import (
    Call,
    Conv,
    ConvDirection,
    DepthwiseConv,
    default_accumulator,
    example_matmul,
)
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowAxis, WindowGeometry
from oarlock.graph.layouts import ANY_LAYOUT, FROM_CHANNELS_LAST, TO_CHANNELS_LAST
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.ops.matmul import as_multiplied, converted
from oarlock.graph.ops.windows.convolution_matmuls import (
    matmul_convolution,
    matmul_filter_grad,
    matmul_input_grad,
)
from oarlock.graph.ops.windows.convolution_sizes import Convolution
from oarlock.graph.ops.windows.depthwise import (
    depthwise_convolution,
    depthwise_filter_grad,
    depthwise_input_grad,
)
from oarlock.graph.ops.windows.geometry import WindowOp, require_shape
from oarlock.graph.ops.windows.patches import (
    padded,
    padded_shape,
    unpadded,
)
from oarlock.graph.ops.windows.winograd import winograd_convolution, winograd_filter_grad, winograd_input_grad
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, product


def _explicit_padding(geometry: WindowGeometry) -> WindowGeometry:
    """The geometry with only the padding that a `Conv` call cannot add: what is uneven or symbolic."""
    rows, columns = (side._replace(before=0, after=0) if _even_padding(side) else side for side in geometry)
    return rows, columns


def _even_padding(side: WindowAxis) -> int:
    """The padding if it is the same number on both sides, otherwise 0."""
    return side.before if isinstance(side.before, int) and side.before == side.after else 0


def _last(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in TO_CHANNELS_LAST)


class ConvolutionOp(WindowOp, PromotingOp):
    accepts = (*INDICES, *FLOATS)
    takes_reduced_precision = True
    direction: ConvDirection
    # The ways to lower it. Their two operands, their result and its shape have the channel axis last.
    winograd: "staticmethod[[Loops, WindowGeometry, Strided, Strided], Strided | None]"
    depthwise: "staticmethod[[Loops, WindowGeometry, Strided, Strided], Strided]"
    with_matmul: "staticmethod[[Loops, Convolution, Shape, Strided, Strided], Strided]"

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
        if result is not None and result.dtype != out.dtype:
            # The call has rounded its sums to 16 bits, so its readers need no wider copy.
            result = loops.widen(lambda element: element.astype(out.dtype), result)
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

    def _with_conv_call(
        self, loops: Loops, sizes: Convolution, shape: Shape, first: Strided, second: Strided
    ) -> Strided | None:
        """None if the back end does not support the call. The image is either `first` or the result."""
        padding, reads_image = (
            _explicit_padding(sizes.geometry),
            self.direction is not ConvDirection.INPUT_GRAD,
        )
        call = Conv(
            result=Buffer(shape if reads_image else padded_shape(shape, padding), first.dtype),
            accumulator=default_accumulator(first.dtype),
            direction=self.direction,
            first=Buffer(
                padded_shape(first.shape, padding) if reads_image else first.shape, first.dtype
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
    winograd = staticmethod(winograd_convolution)
    depthwise = staticmethod(depthwise_convolution)
    with_matmul = staticmethod(matmul_convolution)

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        return Convolution(*shapes, **attributes)

    def infer_meta(self, x: TensorMeta, filter: TensorMeta, **attributes: Any) -> TensorMeta:
        return TensorMeta(self.sizes(x.shape, filter.shape, **attributes).shape, self.common_dtype(x, filter))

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
    direction = ConvDirection.INPUT_GRAD
    inputs = (Slot("Grad"), Slot("Filter"), Slot("Like", "metadata"))
    winograd = staticmethod(winograd_input_grad)
    depthwise = staticmethod(depthwise_input_grad)
    with_matmul = staticmethod(matmul_input_grad)

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        _, filter, image = shapes
        return Convolution(image, filter, **attributes)

    def infer_meta(
        self, grad: TensorMeta, filter: TensorMeta, like: TensorMeta, **attributes: Any
    ) -> TensorMeta:
        require_shape(grad, Convolution(like.shape, filter.shape, **attributes).shape, "the gradient")
        return TensorMeta(like.shape, self.common_dtype(grad, filter))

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
    direction = ConvDirection.FILTER_GRAD
    inputs = (Slot("Input"), Slot("Grad"), Slot("Like", "metadata"))
    winograd = staticmethod(winograd_filter_grad)
    depthwise = staticmethod(depthwise_filter_grad)
    with_matmul = staticmethod(matmul_filter_grad)

    def sizes(self, *shapes: Shape, **attributes: Any) -> Convolution:
        image, _, filter = shapes
        return Convolution(image, filter, **attributes)

    def infer_meta(self, x: TensorMeta, grad: TensorMeta, like: TensorMeta, **attributes: Any) -> TensorMeta:
        require_shape(grad, Convolution(x.shape, like.shape, **attributes).shape, "the gradient")
        return TensorMeta(like.shape, self.common_dtype(x, grad))

    def infer_layout(self, kernel_layout: str, *inputs: TensorMeta, **attributes: Any) -> str:
        """The gradient is row-major, like the filter that it will update."""
        return ANY_LAYOUT

    def gradient(
        self, outer: Variable, out: Variable, x: Variable, grad: Variable, _: Variable, **attributes: Any
    ) -> Any:
        return (
            apply("conv2d_input_grad", grad, outer, x, **attributes),
            apply("conv2d", x, outer, **attributes),
            None,
        )
