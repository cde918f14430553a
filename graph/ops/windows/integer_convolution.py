"""The convolution of 8-bit integers with zero points. Its sums are those of `integer_matmul`."""

from typing import Any

from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import INT32
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.layouts import FROM_CHANNELS_LAST, TO_CHANNELS_LAST
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.integer_matmul import centered, check_operand
from oarlock.graph.ops.windows.convolution import Conv2d, Convolution
from oarlock.graph.ops.windows.geometry import WindowOp
from oarlock.graph.sizes import Size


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
        if filter_zero is not None:
            filter_zero = filter_zero.broadcast_to(filter.shape[:1]).take_axes([0, None, None, None])
        image = centered(loops, x.take_axes(TO_CHANNELS_LAST), x_zero).take_axes(FROM_CHANNELS_LAST)
        return Conv2d().lower(loops, out, image, centered(loops, filter, filter_zero), **attributes)
