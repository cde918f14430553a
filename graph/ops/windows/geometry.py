"""Computes and checks a sliding window's geometry, and holds the rules that convolution and pooling share."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from oarlock.graph.definition import OpDefinition
from oarlock.graph.ir.windows import WindowAxis, WindowGeometry
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.sizes import Shape, Size, at_least, derive, floor_divide, format_shape, same_shape

Pair: TypeAlias = tuple[int, int]
# (top, bottom, left, right). "SAME" pads just enough for a window at every stride, with any odd pixel last.
Paddings: TypeAlias = tuple[int, int, int, int] | Literal["SAME"]


def window_geometry(
    image: Shape,
    window: Sequence[Size],
    strides: Pair,
    paddings: Paddings,
    dilations: Pair = (1, 1),
    ceil_mode: bool = False,
) -> WindowGeometry:
    """The geometry of `window` over an [N, C, H, W] image. Raises ValueError if the settings are invalid."""
    if len(image) != 4:
        raise ValueError(f"a batch of images must have 4 axes, but its shape is {format_shape(image)}")
    for what, sizes in (
        ("the image's height and width", image[2:]),
        ("the window's height and width", window),
        ("the strides", strides),
        ("the dilations", dilations),
    ):
        if len(sizes) != 2 or not all(at_least(size, 1) for size in sizes):
            raise ValueError(f"{what} must be two numbers of at least 1, but they are {format_shape(sizes)}")
    if paddings != "SAME" and (len(paddings) != 4 or min(paddings) < 0):
        raise ValueError(f"the paddings must be four numbers, none negative, but they are {list(paddings)}")

    def along(axis: int) -> WindowAxis:
        size, kernel_size, stride, dilation = image[2 + axis], window[axis], strides[axis], dilations[axis]
        span = (kernel_size - 1) * dilation + 1
        if paddings == "SAME":
            output_size = floor_divide(size + stride - 1, stride)
            total = derive(max, (output_size - 1) * stride + span - size, 0)
            half = floor_divide(total, 2)
            return WindowAxis(size, kernel_size, stride, dilation, half, total - half, output_size)
        before, after = paddings[2 * axis : 2 * axis + 2]
        slack, rounding = before + size + after - span, stride - 1 if ceil_mode else 0
        if not at_least(slack + rounding, 0):
            raise ValueError(
                f"the window spans {span} {('rows', 'columns')[axis]}, "
                f"but with its padding the image has only {before + size + after}"
            )
        output_size = floor_divide(slack + rounding, stride) + 1
        if not rounding:
            return WindowAxis(size, kernel_size, stride, dilation, before, after, output_size)
        # Rounding up adds no window that starts beyond the image.
        output_size = derive(min, output_size, floor_divide(before + size - 1, stride) + 1)
        overhang = derive(max, (output_size - 1) * stride - slack, 0)
        return WindowAxis(size, kernel_size, stride, dilation, before, after, output_size, overhang)

    return along(0), along(1)


def require_shape(meta: TensorMeta, shape: Shape, what: str) -> None:
    if not same_shape(meta.shape, shape):
        raise ValueError(f"{what} must have shape {format_shape(shape)}, but it is {meta}")


class WindowOp(OpDefinition):
    """Its kernels are registered as NHWC, so images are made channels-last. Filters keep their layout."""

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        key = super().get_kernel_type_for_var(slot, meta, expected)
        # With one channel or one pixel, the two layouts are the same bytes.
        is_both = meta.rank != 4 or meta.shape[1] == 1 or meta.shape[2:] == (1, 1)
        return key._replace(layout=ANY_LAYOUT) if slot == "Filter" or is_both else key
