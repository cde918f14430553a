"""Convolution and its transpose, as functions."""

from typing import Any, SupportsIndex

from oarlock.arguments import Shape, Tensor, as_integer, as_variable
from oarlock.graph.builder import apply, full, size_of
from oarlock.graph.indexing import sizes_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size
from oarlock.nn.functional.formats import Extent, Padding, Windows, as_sizes
from oarlock.nn.functional.windows import AxisGeometry, axis_geometries, convolved, transposed
from oarlock.tensor.arranging import pad_axes

__all__ = ["conv1d", "conv1d_transpose", "conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose"]


def _as_filter(weight: Tensor, windows: Windows) -> Variable:
    filter = as_variable(weight, "weight")
    if filter.ndim != windows.dimensions + 2:
        raise ValueError(f"the filter must have {windows.dimensions + 2} axes, but it is {filter!r}")
    return apply("unsqueeze", filter, axes=(2,)) if windows.dimensions == 1 else filter


def _attributes(
    windows: Windows, stride: Extent, padding: Padding, dilation: Extent, groups: SupportsIndex
) -> dict[str, Any]:
    return {
        "strides": windows.pair(stride, "stride"),
        "paddings": windows.paddings(padding),
        "dilations": windows.pair(dilation, "dilation"),
        "groups": as_integer(groups, "groups"),
    }


def _with_bias(images: Variable, bias: Tensor | None) -> Variable:
    if bias is None:
        return images
    shift, channels = as_variable(bias, "bias"), images.meta.shape[1]
    if shift.ndim != 1 or not same_size(shift.meta.shape[0], channels):
        raise ValueError(
            f"bias must have one element for each filter, {channels} in all, but it is {shift!r}"
        )
    return images + apply("unsqueeze", shift, axes=tuple(range(1, images.ndim - 1)))


def _geometry(filter: Variable, attributes: dict[str, Any]) -> list[AxisGeometry]:
    return axis_geometries(
        sizes_of(filter, 2), attributes["strides"], attributes["paddings"], attributes["dilations"]
    )


def _convolve(windows: Windows, x: Tensor, weight: Tensor, bias: Tensor | None, *sliding: Any) -> Variable:
    attributes = _attributes(windows, *sliding)
    images, filter = windows.as_images(x), _as_filter(weight, windows)
    if windows.dimensions < 3:
        result = apply("conv2d", images, filter, **attributes)
    else:
        groups, reads = attributes["groups"], filter.meta.shape[1]
        if groups < 1 or not same_size(images.meta.shape[1], reads * groups):
            raise ValueError(
                f"the input has {images.shape[1]} channels, but the filter reads {groups} groups of {reads}"
            )
        result = convolved(images, filter, _geometry(filter, attributes), groups)
    return windows.restored(_with_bias(result, bias))


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Extent = 1,
    padding: Padding = 0,
    dilation: Extent = 1,
    groups: SupportsIndex = 1,
    data_format: str = "NCL",
    name: str | None = None,
) -> Variable:
    """In either format, `weight` is [output channels, input channels / groups, length]."""
    return _convolve(Windows(1, data_format), x, weight, bias, stride, padding, dilation, groups)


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
    return _convolve(Windows(2, data_format), x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Extent = 1,
    padding: Padding = 0,
    dilation: Extent = 1,
    groups: SupportsIndex = 1,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Variable:
    """In either format, `weight` is [output channels, input channels / groups, depth, height, width]."""
    return _convolve(Windows(3, data_format), x, weight, bias, stride, padding, dilation, groups)


def _usual_sizes(images: Variable, filter: Variable, attributes: dict[str, Any]) -> list[Any]:
    """The smallest sizes that convolve to those of `images`; for "SAME", the largest."""
    sizes, paddings = [], attributes["paddings"]
    for axis, (stride, dilation) in enumerate(
        zip(attributes["strides"], attributes["dilations"], strict=True)
    ):
        positions, span = size_of(images, 2 + axis), (size_of(filter, 2 + axis) - 1) * dilation + 1
        if paddings == "SAME":
            sizes.append(positions * stride)
        else:
            sizes.append((positions - 1) * stride + span - sum(paddings[2 * axis : 2 * axis + 2]))
    return sizes


def _transposed(
    windows: Windows,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output_padding: Extent,
    output_size: Shape | None,
    *sliding: Any,
) -> Variable:
    """The gradient of a convolution, for the input that `output_padding` or `output_size` picks."""
    images, filter, attributes = (
        windows.as_images(x),
        _as_filter(weight, windows),
        _attributes(windows, *sliding),
    )
    strides, extras = attributes["strides"], windows.pair(output_padding, "output_padding", row=0)
    if not same_size(images.meta.shape[1], filter.meta.shape[0]):
        raise ValueError(f"the input has {images.shape[1]} channels, but the filter reads {filter.shape[0]}")
    if min(*strides, *attributes["dilations"], attributes["groups"]) < 1:
        raise ValueError("stride, dilation and groups must each be at least 1")
    if any(extras) and (output_size is not None or attributes["paddings"] == "SAME"):
        raise ValueError("output_padding cannot be combined with output_size or padding='SAME'")
    if not all(
        0 <= extra < max(limits)
        for extra, *limits in zip(extras, strides, attributes["dilations"], strict=True)
    ):
        raise ValueError(
            f"output_padding must be from 0 to below the stride or the dilation, but it is {output_padding}"
        )
    sizes = _usual_sizes(images, filter, attributes)
    batch, channels = size_of(images, 0), size_of(filter, 1) * attributes["groups"]
    if output_size is None:
        sizes = [size + extra for size, extra in zip(sizes, extras, strict=True)]
    else:
        wanted = [1, *as_sizes(output_size, windows.dimensions, "output_size")][-len(sizes) :]
        # The numbers of output positions for the wanted sizes: "SAME" rounds up, and explicit padding rounds
        # down.
        is_same = attributes["paddings"] == "SAME"
        positions = [
            size_of(images, 2 + axis) + (wanted[axis] - sizes[axis] + is_same * (stride - 1)) // stride
            for axis, stride in enumerate(strides)
        ]
        rule = "output_size must be a size that the same convolution takes back to the input's"
        images = apply("require_shape", images, shape=(batch, size_of(images, 1), *positions), rule=rule)
        sizes = wanted
    if any(isinstance(size, int) and size < 1 for size in sizes):
        raise ValueError(
            f"the padding leaves nothing of the result, whose size would be {sizes[-windows.dimensions :]}"
        )
    if windows.dimensions == 3:
        geometry = []
        for along, size, count in zip(_geometry(filter, attributes), sizes, sizes_of(images, 2), strict=True):
            before, whole = along.margins(size)[0], (count - 1) * along.stride + along.span
            geometry.append(along._replace(pads=(before, whole - before - size)))
        return windows.restored(_with_bias(transposed(images, filter, geometry, attributes["groups"]), bias))
    # With a dilation, `output_padding` may make room for further window positions, which contribute zeros.
    if any(further := [extra // stride for extra, stride in zip(extras, strides, strict=True)]):
        images = pad_axes(images, [(0, 0), (0, 0), *((0, count) for count in further)], "constant", 0)
    like = full((batch, channels, *sizes), 0, images.dtype)
    return windows.restored(_with_bias(apply("conv2d_input_grad", images, filter, like, **attributes), bias))


def conv1d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Extent = 1,
    padding: Padding = 0,
    output_padding: Extent = 0,
    groups: SupportsIndex = 1,
    dilation: Extent = 1,
    output_size: Shape | None = None,
    data_format: str = "NCL",
    name: str | None = None,
) -> Variable:
    """`weight` is [input channels, output channels / groups, length]."""
    sliding = (stride, padding, dilation, groups)
    return _transposed(Windows(1, data_format), x, weight, bias, output_padding, output_size, *sliding)


def conv2d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Extent = 1,
    padding: Padding = 0,
    output_padding: Extent = 0,
    dilation: Extent = 1,
    groups: SupportsIndex = 1,
    output_size: Shape | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """`weight` is [input channels, output channels / groups, height, width].

    With `padding="SAME"`, the result is `stride` times as large as the input.
    """
    sliding = (stride, padding, dilation, groups)
    return _transposed(Windows(2, data_format), x, weight, bias, output_padding, output_size, *sliding)


def conv3d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Extent = 1,
    padding: Padding = 0,
    output_padding: Extent = 0,
    groups: SupportsIndex = 1,
    dilation: Extent = 1,
    output_size: Shape | None = None,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Variable:
    """`weight` is [input channels, output channels / groups, depth, height, width]."""
    sliding = (stride, padding, dilation, groups)
    return _transposed(Windows(3, data_format), x, weight, bias, output_padding, output_size, *sliding)
