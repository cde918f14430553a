"""Convolution as a function that makes its own parameters."""

from typing import SupportsIndex

from oarlock.graph import unique_name
from oarlock.graph.variable import Variable
from oarlock.nn.functional import convolution
from oarlock.nn.functional.convolution import Extent, Padding, as_images, channel_axis
from oarlock.nn.layers.convolution import describe_filter
from oarlock.nn.parameters import Attribute, new_parameter
from oarlock.tensor.elementwise import activate

__all__ = ["conv2d"]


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
    """`use_cudnn` is a hint about speed, and does not choose the kernel."""
    images, groups = as_images(input), 1 if groups is None else groups
    channels = images.shape[channel_axis(data_format)]
    if channels == -1:
        raise ValueError(
            f"conv2d sizes its filter by the channels, so they must be known, but got {images!r}"
        )
    shape, initializer = describe_filter(channels, num_filters, filter_size, groups)
    # Paddle's names, by which checkpoints find the parameters.
    is_depthwise = channels == groups and not use_cudnn
    owner = name or unique_name.generate("depthwise_conv2d" if is_depthwise else "conv2d")
    weight = new_parameter(owner, shape, images.dtype, param_attr, default_initializer=initializer)
    bias = (
        None if bias_attr is False else new_parameter(owner, shape[:1], images.dtype, bias_attr, is_bias=True)
    )
    return activate(
        convolution.conv2d(images, weight, bias, stride, padding, dilation, groups, data_format), act
    )
