"""Convolution and pooling of images, as functions."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias

from oarlock.arguments import Tensor, as_integer, as_integers, as_number, as_sequence, as_variable, refuse
from oarlock.graph.builder import apply
from oarlock.graph.meta import FROM_CHANNELS_LAST, TO_CHANNELS_LAST
from oarlock.graph.sizes import same_size
from oarlock.graph.variable import Variable

__all__ = ["avg_pool2d", "conv2d", "max_pool2d"]

__all__ = ["avg_pool2d", "conv2d", "max_pool2d"]

# One number for both axes, or (height, width).
Extent: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
# Also (top, bottom, left, right), a (before, after) for each of the input's four axes, "SAME" or "VALID".
Padding: TypeAlias = Extent | Sequence[Sequence[SupportsIndex]] | str


def as_pair(value: Extent, what: str) -> tuple[int, ...]:
    sizes = as_integers(value, what)
    if len(sizes) not in (1, 2):
        raise ValueError(f"{what} must be one integer or two, but it is {value!r}")
    return sizes if len(sizes) == 2 else sizes * 2


def channel_axis(data_format: str) -> int:
    if data_format not in ("NCHW", "NHWC"):
        raise ValueError(f"data_format must be 'NCHW' or 'NHWC', but it is {data_format!r}")
    return data_format.index("C")


def as_images(x: Tensor) -> Variable:
    images = as_variable(x)
    if images.ndim != 4:
        raise ValueError(f"a batch of images must have 4 axes, but it is {images!r}")
    return images


def _as_paddings(padding: Padding, data_format: str) -> tuple[int, ...] | str:
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise ValueError(f"a padding by name must be 'SAME' or 'VALID', but it is {padding!r}")
        return "SAME" if padding.upper() == "SAME" else (0, 0, 0, 0)
    entries = [as_integers(entry, "padding") for entry in as_sequence(padding)]
    lengths = [len(entry) for entry in entries]
    if lengths == [2] * 4:
        channels, batch = entries.pop(channel_axis(data_format)), entries.pop(0)
        if any(batch + channels):
            raise ValueError(f"the batch and the channels cannot be padded, but padding is {padding!r}")
    elif lengths not in ([1], [1] * 2, [1] * 4):
        raise ValueError(f"padding must be 1, 2 or 4 integers, or 4 pairs of them, but it is {padding!r}")
    sizes = [size for entry in entries for size in entry]
    return tuple(size for size in sizes for _ in range(4 // len(sizes)))


def _in_format(data_format: str, x: Tensor, function: Callable[[Variable], Variable]) -> Variable:
    """Ops take [N, C, H, W]. The transposes move nothing, since the ops keep channels last in memory."""
    if channel_axis(data_format) == 1:
        return function(as_images(x))
    result = function(apply("transpose", as_images(x), perm=FROM_CHANNELS_LAST))
    return apply("transpose", result, perm=TO_CHANNELS_LAST)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Extent = 1,
    padding: Padding = 0,
    dilation: Extent = 1,
    groups: SupportsIndex = 1,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """In either format, `weight` is [output channels, input channels / groups, height, width]."""
    filter = as_variable(weight, "weight")
    attributes = {
        "strides": as_pair(stride, "stride"),
        "paddings": _as_paddings(padding, data_format),
        "dilations": as_pair(dilation, "dilation"),
        "groups": as_integer(groups, "groups"),
    }

    def convolve(images: Variable) -> Variable:
        result = apply("conv2d", images, filter, **attributes)
        if bias is None:
            return result
        shift = as_variable(bias, "bias")
        if shift.ndim != 1 or not same_size(shift.meta.shape[0], result.meta.shape[1]):
            raise ValueError(f"bias must have one element for each filter of {filter!r}, but it is {shift!r}")
        return result + apply("unsqueeze", shift, axes=(1, 2))

    return _in_format(data_format, x, convolve)


def _pool(
    op_type: str,
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None,
    padding: Padding,
    ceil_mode: bool,
    data_format: str,
    **attributes: Any,
) -> Variable:
    if ceil_mode and isinstance(padding, str) and padding.upper() == "VALID":
        raise ValueError("padding='VALID' keeps every window inside the image, so ceil_mode must be False")
    window = as_pair(kernel_size, "kernel_size")
    attributes |= {
        "window": window,
        "strides": window if stride is None else as_pair(stride, "stride"),
        "paddings": _as_paddings(padding, data_format),
        "ceil_mode": bool(ceil_mode),
    }
    return _in_format(data_format, x, lambda images: apply(op_type, images, **attributes))


def max_pool2d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """NaN wins. `ceil_mode` keeps a last window that is partly inside, but none that is wholly outside."""
    refuse("max_pool2d", return_mask=return_mask)
    return _pool("max_pool2d", x, kernel_size, stride, padding, ceil_mode, data_format)


def avg_pool2d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Padding counts towards a mean unless `exclusive`. With `divisor_override`, sums are divided by that."""
    divisor = None if divisor_override is None else as_number(divisor_override, "divisor_override")
    averaging = {"exclusive": bool(exclusive), "divisor": divisor}
    return _pool("avg_pool2d", x, kernel_size, stride, padding, ceil_mode, data_format, **averaging)
