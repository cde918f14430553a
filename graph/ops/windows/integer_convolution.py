"""The convolution of 8-bit integers with zero points. Its sums are those of `integer_matmul`."""

from dataclasses import replace
from typing import Any

from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, INT16, INT32
from oarlock.graph.ir.calls import DepthwiseConv, Matmul
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.layouts import FROM_CHANNELS_LAST, TO_CHANNELS_LAST
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.integer_matmul import (
    as_left,
    centered,
    check_operand,
    left_dtype_for,
    less_products,
    zeros_for_call,
)
from oarlock.graph.ops.matmul import prepacked
from oarlock.graph.ops.windows.convolution import Conv2d
from oarlock.graph.ops.windows.convolution_sizes import Convolution
from oarlock.graph.ops.windows.geometry import WindowOp
from oarlock.graph.ops.windows.patches import WITHIN, windows
from oarlock.graph.sizes import Size

# float32 holds every integer up to 2 ** 24, and no product is larger than 255 ** 2.
_MOST_TERMS_IN_FLOAT32 = 2**24 // 255**2


@define_op
class IntegerConv2d(WindowOp):
    """`conv2d(Input - InputZero, Filter - FilterZero)` in int32, for operands of uint8 or int8.

    It has the attributes of `conv2d`. The zero points are optional. `InputZero` is one number, which is also
    what the image is padded with, and `FilterZero` is one number or has one for each output channel.
    """

    name = "integer_conv2d"
    inputs = (
        Slot("Input"),
        Slot("Filter"),
        Slot("InputZero", optional=True),
        Slot("FilterZero", optional=True),
    )

    def infer_meta(
        self,
        x: TensorMeta,
        filter: TensorMeta,
        x_zero: TensorMeta | None,
        filter_zero: TensorMeta | None,
        **attributes: Any,
    ) -> TensorMeta:
        sizes = Convolution(x.shape, filter.shape, **attributes)
        check_operand(x, x_zero, (1,), "the input")
        check_operand(filter, filter_zero, filter.shape[:1], "the filter")
        return TensorMeta(sizes.shape, INT32)

    def multiply_adds(
        self, out: TensorMeta, x: TensorMeta, filter: TensorMeta, *zeros: TensorMeta | None, **attributes: Any
    ) -> Size:
        return out.size * filter.shape[1] * filter.shape[2] * filter.shape[3]

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        x: Strided,
        filter: Strided,
        x_zero: Strided | None,
        filter_zero: Strided | None,
        **attributes: Any,
    ) -> Strided:
        sizes = Convolution(x.shape, filter.shape, **attributes)
        image, weights = x.take_axes(TO_CHANNELS_LAST), filter.take_axes(TO_CHANNELS_LAST)
        x_zero = x_zero and x_zero.take_axes([])
        filter_zero = filter_zero and filter_zero.broadcast_to(filter.shape[:1])
        result = _depthwise(loops, sizes, image, weights, x_zero, filter_zero) if sizes.is_depthwise else None
        if result is None and (dtype := left_dtype_for(loops.backend, x.dtype, filter.dtype)) is not None:
            depth = sizes.kernel_area * sizes.group_inputs
            is_shallow = isinstance(depth, int) and 0 < depth <= loops.backend.most_depth_as_int16()
            image, x_zero = as_left(loops, image, x_zero, INT16 if is_shallow else dtype)
            result = _with_matmul(loops, sizes, image, weights, x_zero, filter_zero)
        if result is not None:
            return result.take_axes(FROM_CHANNELS_LAST)
        image = centered(loops, image, x_zero).take_axes(FROM_CHANNELS_LAST)
        filter = centered(loops, filter, filter_zero and filter_zero.take_axes([0, None, None, None]))
        return Conv2d().lower(loops, out, image, filter, **attributes)


# In the functions below, the operands and the result have their channel axis last.


def _depthwise(
    loops: Loops,
    sizes: Convolution,
    image: Strided,
    filter: Strided,
    image_zero: Strided | None,
    filter_zero: Strided | None,
) -> Strided | None:
    """Sums in float32, which is exact for a window that is not too large. None if that cannot be done."""
    (rows, columns), weights = sizes.geometry, filter.take_axes([1, 2, 0])
    call = DepthwiseConv(
        result=Buffer((sizes.batch, rows.output_size, columns.output_size, sizes.groups), FLOAT32),
        accumulator=FLOAT32,
        image=image if image.strides[3] == 1 else image.as_if_copied(),
        weights=Buffer(weights.shape, FLOAT32).whole(),
        geometry=sizes.geometry,
        zero=image_zero,
    )
    is_exact = isinstance(sizes.kernel_area, int) and sizes.kernel_area <= _MOST_TERMS_IN_FLOAT32
    if not (is_exact and loops.backend.supports(call)):
        return None
    image = image if image.strides[3] == 1 else loops.contiguous(image)
    sums = loops.call(replace(call, image=image, weights=centered(loops, weights, filter_zero, FLOAT32)))
    return loops.map(lambda total: total.astype(INT32), sums)


def _with_matmul(
    loops: Loops,
    sizes: Convolution,
    image: Strided,
    filter: Strided,
    image_zero: Strided | None,
    filter_zero: Strided | None,
) -> Strided:
    """`image` is as `as_left` gives it."""
    (rows, columns), groups, outputs = sizes.geometry, sizes.groups, sizes.group_outputs
    patches, matrices = sizes.in_whole_steps(loops, image, filter, image_zero or 0)
    result = Buffer((groups, sizes.batch * sizes.output_pixels, outputs), INT32)
    call = Matmul(result=result, accumulator=INT32, left=patches, right=matrices, row_axes=3)
    filter_zero = filter_zero and filter_zero.split_axis(0, groups, outputs)
    call, corrections = replace(call, right_zero=zeros_for_call(loops, call, filter_zero)), []
    if image_zero is not None:
        totals = loops.reduce("sum", filter, [1, 2, 3], wide=True).take_axes([0])
        corrections.append((image_zero, totals.split_axis(0, groups, outputs)))
    if filter_zero is not None and call.right_zero is None:
        # Each pixel's channels are summed once, and not again for each window that covers it.
        pixels = centered(loops, image.split_axis(3, groups, sizes.group_inputs), image_zero)
        totals = loops.reduce("sum", pixels, [4]).take_axes(range(4))
        totals = loops.reduce("sum", windows(loops, totals, sizes.geometry), WITHIN)
        corrections.append((filter_zero, totals.take_axes([0, 1, 2, 5, None])))
    shape = (sizes.batch, rows.output_size, columns.output_size)
    sums = loops.reshape(loops.call(prepacked(loops, call)).take_axes([1, 0, 2]), (*shape, groups, outputs))
    return loops.reshape(less_products(loops, sums, corrections), (*shape, groups * outputs))
