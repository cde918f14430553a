"""Convolution as functions that make their own parameters. `use_cudnn` does not choose the kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, SupportsIndex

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
from oarlock.nn.initializer import Initializer
from oarlock.nn.layers.convolution import describe_filter, transposed_filter
from oarlock.nn.parameters import Attribute, new_parameter
from oarlock.tensor.elementwise import activate

__all__ = ["conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose"]


class _Options(NamedTuple):
    """The arguments that all four functions take."""

    stride: Extent
    padding: Padding
    dilation: Extent
    groups: SupportsIndex | None
    param_attr: Attribute
    bias_attr: Attribute
    act: str | None
    name: str | None
    data_format: str

    @property
    def group_count(self) -> SupportsIndex:
        return 1 if self.groups is None else self.groups


def _apply(
    function: Callable[..., Variable],
    kind: str,
    images: Variable,
    num_filters: SupportsIndex,
    shape: Sequence[int],
    options: _Options,
    initializer: Initializer | None = None,
) -> Variable:
    """Calls `function` with a new filter of `shape` and a new bias, which are named after `kind`."""
    owner = options.name or unique_name.generate(kind)
    weight = new_parameter(owner, shape, images.dtype, options.param_attr, default_initializer=initializer)
    bias = None
    if options.bias_attr is not False:
        bias = new_parameter(owner, [num_filters], images.dtype, options.bias_attr, is_bias=True)
    geometry = {"stride": options.stride, "padding": options.padding, "dilation": options.dilation}
    with calls.inside(owner):
        result = function(
            images, weight, bias, groups=options.group_count, data_format=options.data_format, **geometry
        )
        return activate(result, options.act)


def _convolve(
    kind: str, images: Variable, num_filters: SupportsIndex, filter_size: Extent, options: _Options
) -> Variable:
    rank, channels = images.ndim - 2, known_channels(images, options.data_format)
    shape, initializer = describe_filter(channels, num_filters, filter_size, options.group_count, rank)
    function = convolution.conv2d if rank == 2 else convolution.conv3d
    return _apply(function, kind, images, num_filters, shape, options, initializer)


def _convolve_transposed(
    kind: str,
    images: Variable,
    num_filters: SupportsIndex,
    output_size: Shape | None,
    filter_size: Extent | None,
    options: _Options,
) -> Variable:
    rank, channels = images.ndim - 2, known_channels(images, options.data_format)
    if filter_size is None:
        filter_size = _fitting_window(images, output_size, options)
    shape = transposed_filter(channels, num_filters, filter_size, options.group_count, rank)
    function = convolution.conv2d_transpose if rank == 2 else convolution.conv3d_transpose
    return _apply(partial(function, output_size=output_size), kind, images, num_filters, shape, options)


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
    # These are Paddle's names, by which checkpoints find the parameters. A `groups` of None is not 1 here.
    is_depthwise = known_channels(images, data_format) == groups and not use_cudnn
    kind = "depthwise_conv2d" if is_depthwise else "conv2d"
    options = _Options(stride, padding, dilation, groups, param_attr, bias_attr, act, name, data_format)
    return _convolve(kind, images, num_filters, filter_size, options)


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
    options = _Options(stride, padding, dilation, groups, param_attr, bias_attr, act, name, data_format)
    return _convolve("conv3d", as_batch(input, 3), num_filters, filter_size, options)


def _fitting_window(images: Variable, output_size: Shape | None, options: _Options) -> list[int]:
    """The largest filter with which a transposed convolution can give `output_size`."""
    windows = Windows(images.ndim - 2, options.data_format)
    paddings = windows.paddings(options.padding)
    sizes = [images.shape[axis] for axis in pixel_axes(images, options.data_format)]
    wanted: list[Any] = [None] if output_size is None else as_sizes(output_size, len(sizes), "output_size")
    if isinstance(paddings, str) or -1 in sizes or not all(isinstance(size, int) for size in wanted):
        raise ValueError(
            "give filter_size, or numbers for output_size, padding and the input's height and width"
        )
    strides, dilations = windows.pair(options.stride, "stride"), windows.pair(options.dilation, "dilation")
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
    is_depthwise = known_channels(images, data_format) == groups == num_filters and not use_cudnn
    kind = "depthwise_conv2d_transpose" if is_depthwise else "conv2d_transpose"
    options = _Options(stride, padding, dilation, groups, param_attr, bias_attr, act, name, data_format)
    return _convolve_transposed(kind, images, num_filters, output_size, filter_size, options)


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
    options = _Options(stride, padding, dilation, groups, param_attr, bias_attr, act, name, data_format)
    return _convolve_transposed("conv3d_transpose", images, num_filters, output_size, filter_size, options)
