"""Convolution and pooling of images, as layers."""

import math
from typing import Any, SupportsIndex

from oarlock.arguments import Tensor, as_integer, refuse
from oarlock.framework import dtype_or_default
from oarlock.graph.variable import Variable
from oarlock.nn.functional.convolution import (
    Extent,
    Padding,
    as_pair,
    avg_pool2d,
    channel_axis,
    conv2d,
    max_pool2d,
)
from oarlock.nn.initializer import Initializer, Normal
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute
from oarlock.tensor.manipulation import flatten

__all__ = ["AvgPool2D", "Conv2D", "Flatten", "MaxPool2D"]

__all__ = ["AvgPool2D", "Conv2D", "Flatten", "MaxPool2D"]


def describe_filter(
    in_channels: SupportsIndex, out_channels: SupportsIndex, kernel_size: Extent, groups: SupportsIndex
) -> tuple[list[int], Initializer]:
    """A filter's shape and default initializer. As in Paddle, the deviation takes no account of groups."""
    reads, writes = (as_integer(count, "a number of channels") for count in (in_channels, out_channels))
    window, parts = as_pair(kernel_size, "the filter's size"), as_integer(groups, "groups")
    if min(reads, writes, parts, *window) < 1 or reads % parts or writes % parts:
        raise ValueError(
            "a filter's sizes must be at least 1, and groups must divide its input and output channels, "
            f"but it is {window[0]} x {window[1]} from {reads} to {writes} channels with groups={parts}"
        )
    return [writes, reads // parts, *window], Normal(0.0, math.sqrt(2 / (reads * math.prod(window))))


class Conv2D(Layer):
    """`bias=False` or `bias_attr=False` leaves the bias out."""

    def __init__(
        self,
        in_channels: SupportsIndex,
        out_channels: SupportsIndex,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Padding = 0,
        dilation: Extent = 1,
        groups: SupportsIndex = 1,
        *,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: None = None,
        dtype: Any = None,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCHW",
    ) -> None:
        refuse("Conv2D", "parameters live on the executor's place", device=device)
        if padding_mode != "zeros":
            raise NotImplementedError(f"Conv2D does not support padding_mode={padding_mode!r}; use 'zeros'")
        channel_axis(data_format)
        shape, initializer = describe_filter(in_channels, out_channels, kernel_size, groups)
        super().__init__("conv2d", dtype_or_default(dtype))
        self._options = (stride, padding, dilation, groups, data_format)
        self.weight = self.create_parameter(shape, weight_attr, default_initializer=initializer)
        has_bias = bias and bias_attr is not False
        self.bias = self.create_parameter(shape[:1], bias_attr, is_bias=True) if has_bias else None

    def forward(self, x: Tensor) -> Variable:
        return conv2d(x, self.weight, self.bias, *self._options)


class MaxPool2D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        refuse("MaxPool2D", return_mask=return_mask)
        super().__init__("max_pool2d")
        self._options = (kernel_size, stride, padding, return_mask, ceil_mode, data_format)

    def forward(self, x: Tensor) -> Variable:
        return max_pool2d(x, *self._options)


class AvgPool2D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        divisor_override: float | None = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__("avg_pool2d")
        self._options = (kernel_size, stride, padding, ceil_mode, exclusive, divisor_override, data_format)

    def forward(self, x: Tensor) -> Variable:
        return avg_pool2d(x, *self._options)


class Flatten(Layer):
    def __init__(self, start_axis: SupportsIndex = 1, stop_axis: SupportsIndex = -1) -> None:
        super().__init__()
        self._axes = (start_axis, stop_axis)

    def forward(self, input: Tensor) -> Variable:
        return flatten(input, *self._axes)
