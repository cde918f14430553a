"""Convolution as functions that make their own parameters. `use_cudnn` does not choose the kernel."""

from typing import Any, SupportsIndex

from oarlock.arguments import Shape
from oarlock.graph import unique_name
from oarlock.graph.program import Variable
from oarlock.nn import calls
from oarlock.nn.functional import convolution
from oarlock.nn.functional.formats import (
    Extent,
    Padding,
    Windows,
    as_batch,
    as_sizes,
    known_channels,
    pixel_axes,
)
from oarlock.nn.layers.convolution import describe_filter, transposed_filter
from oarlock.nn.parameters import Attribute, new_parameter
from oarlock.tensor.elementwise import activate

__all__ = ["conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose"]


def _bias(owner: str, channels: SupportsIndex, images: Variable, attr: Attribute) -> Variable | None:
    return None if attr is False else new_parameter(owner, [channels], images.dtype, attr, is_bias=True)


def conv2d(
    input: Variable,
    num_filters: SupportsIndex,
    filter_size: Extent,
    stride: Extent = 1,
    padding: Padding = 0,
    dilation: Extent = 1,
    groups: SupportsIndex | None = None,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    images = as_batch(input, 2)
    channels = known_channels(images, data_format)
    # These are Paddle's names, by which checkpoints find the parameters. They differ for `groups` of None and
    # 1.
    is_depthwise = channels == groups and not use_cudnn
    groups = 1 if groups is None else groups
    shape, initializer = describe_filter(channels, num_filters, filter_size, groups, 2)
    owner = name or unique_name.generate("depthwise_conv2d" if is_depthwise else "conv2d")
    weight = new_parameter(owner, shape, images.dtype, param_attr, default_initializer=initializer)
    bias = _bias(owner, num_filters, images, bias_attr)
    with calls.inside(owner):
        return activate(
            convolution.conv2d(images, weight, bias, stride, padding, dilation, groups, data_format), act
        )


def conv3d(
    input: Variable,
    num_filters: SupportsIndex,
    filter_size: Extent,
    stride: Extent = 1,
    padding: Padding = 0,
    dilation: Extent = 1,
    groups: SupportsIndex | None = None,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCDHW",
) -> Variable:
    images = as_batch(input, 3)
    channels = known_channels(images, data_format)
    groups = 1 if groups is None else groups
    shape, initializer = describe_filter(channels, num_filters, filter_size, groups, 3)
    owner = name or unique_name.generate("conv3d")
    weight = new_parameter(owner, shape, images.dtype, param_attr, default_initializer=initializer)
    bias = _bias(owner, num_filters, images, bias_attr)
    with calls.inside(owner):
        return activate(
            convolution.conv3d(images, weight, bias, stride, padding, dilation, groups, data_format), act
        )


def _fitting_window(
    images: Variable,
    output_size: Shape | None,
    padding: Padding,
    stride: Extent,
    dilation: Extent,
    data_format: str,
) -> list[int]:
    """The largest filter with which a transposed convolution can give `output_size`."""
    windows = Windows(images.ndim - 2, data_format)
    paddings, sizes = (
        windows.paddings(padding),
        [images.shape[axis] for axis in pixel_axes(images, data_format)],
    )
    wanted: list[Any] = [None] if output_size is None else as_sizes(output_size, len(sizes), "output_size")
    if isinstance(paddings, str) or -1 in sizes or not all(isinstance(size, int) for size in wanted):
        raise ValueError(
            "give filter_size, or numbers for output_size, padding and the input's height and width"
        )
    strides, dilations = windows.pair(stride, "stride"), windows.pair(dilation, "dilation")
    margins = map(sum, zip(paddings[::2], paddings[1::2], strict=True))
    return [
        (size - (positions - 1) * step + margin - 1) // max(gap, 1) + 1
        for size, positions, step, margin, gap in zip(wanted, sizes, strides, margins, dilations, strict=True)
    ]


def conv2d_transpose(
    input: Variable,
    num_filters: SupportsIndex,
    output_size: Shape | None = None,
    filter_size: Extent | None = None,
    padding: Padding = 0,
    stride: Extent = 1,
    dilation: Extent = 1,
    groups: SupportsIndex | None = None,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """Without a `filter_size`, that follows from `output_size`."""
    images = as_batch(input, 2)
    channels = known_channels(images, data_format)
    is_depthwise = channels == groups == num_filters and not use_cudnn
    groups = 1 if groups is None else groups
    if filter_size is None:
        filter_size = _fitting_window(images, output_size, padding, stride, dilation, data_format)
    shape = transposed_filter(channels, num_filters, filter_size, groups, 2)
    owner = name or unique_name.generate("depthwise_conv2d_transpose" if is_depthwise else "conv2d_transpose")
    weight = new_parameter(owner, shape, images.dtype, param_attr)
    bias = _bias(owner, num_filters, images, bias_attr)
    options = (stride, padding, 0, dilation, groups, output_size, data_format)
    with calls.inside(owner):
        return activate(convolution.conv2d_transpose(images, weight, bias, *options), act)


def conv3d_transpose(
    input: Variable,
    num_filters: SupportsIndex,
    output_size: Shape | None = None,
    filter_size: Extent | None = None,
    padding: Padding = 0,
    stride: Extent = 1,
    dilation: Extent = 1,
    groups: SupportsIndex | None = None,
    param_attr: Attribute = None,
    bias_attr: Attribute = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCDHW",
) -> Variable:
    """Without a `filter_size`, that follows from `output_size`."""
    images = as_batch(input, 3)
    channels = known_channels(images, data_format)
    groups = 1 if groups is None else groups
    if filter_size is None:
        filter_size = _fitting_window(images, output_size, padding, stride, dilation, data_format)
    shape = transposed_filter(channels, num_filters, filter_size, groups, 3)
    owner = name or unique_name.generate("conv3d_transpose")
    weight = new_parameter(owner, shape, images.dtype, param_attr)
    bias = _bias(owner, num_filters, images, bias_attr)
    options = (stride, padding, 0, groups, dilation, output_size, data_format)
    with calls.inside(owner):
        return activate(convolution.conv3d_transpose(images, weight, bias, *options), act)
