"""Convolution and its transpose, as layers."""

import math
from collections.abc import Callable
from typing import Any, SupportsIndex

from oarlock.arguments import Shape, Tensor, as_integer, refuse
from oarlock.framework import dtype_or_default
from oarlock.graph.program import Variable
from oarlock.nn.functional.convolution import (
    conv1d,
    conv1d_transpose,
    conv2d,
    conv2d_transpose,
    conv3d,
    conv3d_transpose,
)
from oarlock.nn.functional.formats import Extent, Padding, Windows, as_batch, as_extent, is_channels_last
from oarlock.nn.initializer import Initializer, Normal
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute
from oarlock.tensor.arranging import pad_axes
from oarlock.tensor.manipulation import flatten

__all__ = ["Conv1D", "Conv1DTranspose", "Conv2D", "Conv2DTranspose", "Conv3D", "Conv3DTranspose", "Flatten"]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def describe_filter(
    in_channels: SupportsIndex,
    out_channels: SupportsIndex,
    kernel_size: Extent,
    groups: SupportsIndex,
    dimensions: int,
) -> tuple[list[int], Initializer]:
    """A filter's shape and default initializer. As in Paddle, the deviation takes no account of groups."""
    reads, writes = (as_integer(count, "a number of channels") for count in (in_channels, out_channels))
    window, parts = as_extent(kernel_size, dimensions, "the filter's size"), as_integer(groups, "groups")
    if min(reads, writes, parts, *window) < 1 or reads % parts or writes % parts:
        raise ValueError(
            "a filter's sizes must be at least 1, and groups must divide its input and output channels, "
            f"but it is {' x '.join(map(str, window))} from {reads} to {writes} channels with groups={parts}"
        )
    return [writes, reads // parts, *window], Normal(0.0, math.sqrt(2 / (reads * math.prod(window))))


def transposed_filter(
    in_channels: SupportsIndex,
    out_channels: SupportsIndex,
    kernel_size: Extent,
    groups: SupportsIndex,
    dimensions: int,
) -> list[int]:
    (writes, reads, *window), _ = describe_filter(in_channels, out_channels, kernel_size, groups, dimensions)
    parts = as_integer(groups, "groups")
    return [reads * parts, writes // parts, *window]


def _margins(dimensions: int, padding: Padding, mode: str, data_format: str) -> list[tuple[int, int]]:
    """What to add to each axis before the convolution, which itself pads only with zeros."""
    paddings = Windows(dimensions, data_format).paddings(padding)
    if mode not in _PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, but it is {mode!r}")
    if mode == "zeros":
        return []
    if isinstance(paddings, str):
        raise ValueError(f"padding_mode={mode!r} needs a padding in numbers, but it is {padding!r}")
    sides = list(zip(paddings[::2], paddings[1::2], strict=True))[-dimensions:]
    return [(0, 0), *sides, (0, 0)] if is_channels_last(data_format) else [(0, 0), (0, 0), *sides]


class _Convolution(Layer):
    """The settings have Paddle's attribute names, since models read and change them."""

    _padding_mode = "zeros"
    output_padding: Extent = 0

    def _configure(
        self, stride: Extent, padding: Padding, dilation: Extent, groups: SupportsIndex, data_format: str
    ) -> None:
        """Follows `_create`, since the filter's shape has the remaining settings."""
        self._kernel_size = self.weight.shape[2:]
        self._stride = list(as_extent(stride, len(self._kernel_size), "stride"))
        self._dilation = list(as_extent(dilation, len(self._kernel_size), "dilation"))
        self._padding, self._groups, self._data_format = padding, groups, data_format

    def _options(self) -> dict[str, Any]:
        """The keyword arguments that a convolution and its transpose share."""
        return {
            "stride": self._stride,
            "padding": self._padding if self._padding_mode == "zeros" else 0,
            "dilation": self._dilation,
            "groups": self._groups,
            "data_format": self._data_format,
        }

    def _padded(self, x: Tensor) -> Tensor:
        dimensions = len(self._kernel_size)
        margins = _margins(dimensions, self._padding, self._padding_mode, self._data_format)
        return pad_axes(as_batch(x, dimensions), margins, self._padding_mode, 0) if margins else x

    def _create(
        self,
        shape: list[int],
        channels: SupportsIndex,
        weight_attr: Attribute,
        bias_attr: Attribute,
        initializer: Initializer | None = None,
    ) -> None:
        """`bias_attr=False` leaves the bias out."""
        self._param_attr, self._bias_attr = weight_attr, bias_attr
        self.weight = self.create_parameter(shape, weight_attr, default_initializer=initializer)
        self.bias = None if bias_attr is False else self.create_parameter([channels], bias_attr, is_bias=True)


class Conv1D(_Convolution):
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
        data_format: str = "NCL",
    ) -> None:
        refuse("Conv1D", "parameters live on the executor's place", device=device)
        _margins(1, padding, padding_mode, data_format)
        super().__init__("conv1d", dtype_or_default(dtype))
        shape, initializer = describe_filter(in_channels, out_channels, kernel_size, groups, 1)
        self._create(shape, shape[0], weight_attr, bias_attr if bias else False, initializer)
        self._padding_mode = padding_mode
        self._in_channels, self._out_channels = in_channels, out_channels
        self._configure(stride, padding, dilation, groups, data_format)

    def forward(self, x: Tensor) -> Variable:
        return conv1d(self._padded(x), self.weight, self.bias, **self._options())


class Conv2D(_Convolution):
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
        _margins(2, padding, padding_mode, data_format)
        super().__init__("conv2d", dtype_or_default(dtype))
        shape, initializer = describe_filter(in_channels, out_channels, kernel_size, groups, 2)
        self._create(shape, shape[0], weight_attr, bias_attr if bias else False, initializer)
        self._padding_mode = padding_mode
        self._in_channels, self._out_channels = in_channels, out_channels
        self._configure(stride, padding, dilation, groups, data_format)

    def forward(self, x: Tensor) -> Variable:
        return conv2d(self._padded(x), self.weight, self.bias, **self._options())


class Conv3D(_Convolution):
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
        data_format: str = "NCDHW",
    ) -> None:
        refuse("Conv3D", "parameters live on the executor's place", device=device)
        _margins(3, padding, padding_mode, data_format)
        super().__init__("conv3d", dtype_or_default(dtype))
        shape, initializer = describe_filter(in_channels, out_channels, kernel_size, groups, 3)
        self._create(shape, shape[0], weight_attr, bias_attr if bias else False, initializer)
        self._padding_mode = padding_mode
        self._in_channels, self._out_channels = in_channels, out_channels
        self._configure(stride, padding, dilation, groups, data_format)

    def forward(self, x: Tensor) -> Variable:
        return conv3d(self._padded(x), self.weight, self.bias, **self._options())


class _TransposedConvolution(_Convolution):
    _function: Callable[..., Variable]
    output_padding: Extent

    def forward(self, x: Tensor, output_size: Shape | None = None) -> Variable:
        """An `output_size` takes the place of the layer's `output_padding`."""
        extra = self.output_padding if output_size is None else 0
        return self._function(
            x, self.weight, self.bias, output_padding=extra, output_size=output_size, **self._options()
        )


class Conv1DTranspose(_TransposedConvolution):
    _function = staticmethod(conv1d_transpose)

    def __init__(
        self,
        in_channels: SupportsIndex,
        out_channels: SupportsIndex,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Padding = 0,
        output_padding: Extent = 0,
        groups: SupportsIndex = 1,
        dilation: Extent = 1,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCL",
    ) -> None:
        is_channels_last(data_format, 1)
        super().__init__("conv1d_transpose", dtype_or_default(None))
        shape = transposed_filter(in_channels, out_channels, kernel_size, groups, 1)
        self._create(shape, out_channels, weight_attr, bias_attr)
        self.output_padding = output_padding
        self._in_channels, self._out_channels = in_channels, out_channels
        self._configure(stride, padding, dilation, groups, data_format)


class Conv2DTranspose(_TransposedConvolution):
    _function = staticmethod(conv2d_transpose)

    def __init__(
        self,
        in_channels: SupportsIndex,
        out_channels: SupportsIndex,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Padding = 0,
        output_padding: Extent = 0,
        dilation: Extent = 1,
        groups: SupportsIndex = 1,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCHW",
    ) -> None:
        is_channels_last(data_format, 2)
        super().__init__("conv2d_transpose", dtype_or_default(None))
        shape = transposed_filter(in_channels, out_channels, kernel_size, groups, 2)
        self._create(shape, out_channels, weight_attr, bias_attr)
        self.output_padding = output_padding
        self._in_channels, self._out_channels = in_channels, out_channels
        self._configure(stride, padding, dilation, groups, data_format)


class Conv3DTranspose(_TransposedConvolution):
    _function = staticmethod(conv3d_transpose)

    def __init__(
        self,
        in_channels: SupportsIndex,
        out_channels: SupportsIndex,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Padding = 0,
        output_padding: Extent = 0,
        dilation: Extent = 1,
        groups: SupportsIndex = 1,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        data_format: str = "NCDHW",
    ) -> None:
        is_channels_last(data_format, 3)
        super().__init__("conv3d_transpose", dtype_or_default(None))
        shape = transposed_filter(in_channels, out_channels, kernel_size, groups, 3)
        self._create(shape, out_channels, weight_attr, bias_attr)
        self.output_padding = output_padding
        self._in_channels, self._out_channels = in_channels, out_channels
        self._configure(stride, padding, dilation, groups, data_format)


class Flatten(Layer):
    def __init__(self, start_axis: SupportsIndex = 1, stop_axis: SupportsIndex = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, input: Tensor) -> Variable:
        return flatten(input, self.start_axis, self.stop_axis)
