"""Layers for images. `use_cudnn` does not choose the kernel."""

from collections.abc import Sequence
from typing import Any

from oarlock import tensor
from oarlock.arguments import Shape, Tensor, as_integers, as_variable, refuse
from oarlock.fluid.layers.activation import activated, with_old_act
from oarlock.graph.builder import size_of
from oarlock.graph.dtypes import FLOAT64, INT64
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional import pixel_shuffle
from oarlock.nn.functional.activations import channel_axis
from oarlock.nn.functional.formats import Extent, Padding, as_batch, pixel_axes
from oarlock.optimizer.settings import choice
from oarlock.static import nn

__all__ = [
    "adaptive_pool2d",
    "affine_channel",
    "conv2d",
    "conv2d_transpose",
    "image_resize",
    "lrn",
    "maxout",
    "pad2d",
    "pixel_shuffle",
    "pool2d",
    "resize_bilinear",
    "resize_nearest",
    "shuffle_channel",
]

conv2d = with_old_act(nn.conv2d)
conv2d_transpose = with_old_act(nn.conv2d_transpose)


def pool2d(
    input: Tensor,
    pool_size: Extent = -1,
    pool_type: str = "max",
    pool_stride: Extent = 1,
    pool_padding: Padding = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    """With `global_pooling` the window is the whole image, whatever the other settings."""
    images, is_max = as_batch(input, 2), choice(pool_type, "pool_type", "max", "avg") == "max"
    if global_pooling:
        reduce = tensor.max if is_max else tensor.mean
        return reduce(images, pixel_axes(images, data_format), True)
    if isinstance(pool_size, int) and pool_size == -1:
        raise ValueError("pool2d needs a pool_size, or global_pooling=True")
    window = (pool_size, pool_stride, pool_padding)
    if not is_max:
        return functional.avg_pool2d(images, *window, ceil_mode, exclusive, None, data_format)
    maxima: Variable = functional.max_pool2d(images, *window, False, ceil_mode, data_format)
    return maxima


def adaptive_pool2d(
    input: Tensor,
    pool_size: Shape,
    pool_type: str = "max",
    require_index: bool = False,
    name: str | None = None,
) -> Any:
    """`pool_size` is the size of the result."""
    if choice(pool_type, "pool_type", "max", "avg") == "max":
        return functional.adaptive_max_pool2d(input, pool_size, require_index)
    refuse("average pooling", require_index=require_index)
    return functional.adaptive_avg_pool2d(input, pool_size)


def lrn(
    input: Tensor,
    n: int = 5,
    k: float = 1.0,
    alpha: float = 0.0001,
    beta: float = 0.75,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """`alpha` multiplies the sum of the squares, and not their mean."""
    return functional.local_response_norm(input, n, alpha * n, beta, k, data_format)


def affine_channel(
    x: Tensor,
    scale: Variable | None = None,
    bias: Variable | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
    act: str | None = None,
) -> Variable:
    x = as_variable(x)
    shape = [-1] + [1] * (x.ndim - 1 - channel_axis(x, data_layout) % x.ndim)
    x = x if scale is None else x * tensor.reshape(scale, shape)
    return activated(x if bias is None else x + tensor.reshape(bias, shape), act)


def maxout(x: Tensor, groups: int, name: str | None = None, axis: int = 1) -> Variable:
    return functional.maxout(x, groups, axis)


def shuffle_channel(x: Tensor, group: int, name: str | None = None) -> Variable:
    return functional.channel_shuffle(x, group)


def pad2d(
    input: Tensor,
    paddings: Sequence[int] = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """`paddings` is top, bottom, left, right."""
    if len(widths := as_integers(paddings, "each of paddings")) != 4:
        raise ValueError(f"paddings must be [top, bottom, left, right], but it is {list(widths)}")
    mode = "replicate" if choice(mode, "mode", "constant", "reflect", "edge") == "edge" else mode
    return functional.pad(as_batch(input, 2), [*widths[2:], *widths[:2]], mode, pad_value, data_format)


def image_resize(
    input: Tensor,
    out_shape: Shape | None = None,
    scale: float | None = None,
    name: str | None = None,
    resample: str = "BILINEAR",
    actual_shape: Variable | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Variable:
    """The size is `actual_shape`, else `out_shape`, else the input's times `scale`, rounded down."""
    images, mode = as_batch(input, 2), choice(resample, "resample", "BILINEAR", "NEAREST").lower()
    size: Any = out_shape if actual_shape is None else actual_shape
    axes = pixel_axes(images, data_format)
    if size is None:
        if scale is None:
            raise ValueError("resizing needs an out_shape or a scale")
        # In float64 whether or not a size is known yet, so that both give one result.
        sizes = (size_of(images, axis) for axis in axes)
        scaled = [(each.astype(FLOAT64) if isinstance(each, Variable) else each) * scale for each in sizes]
        size = [each.astype(INT64) if isinstance(each, Variable) else int(each) for each in scaled]
    if mode == "bilinear" or not align_corners:
        return functional.interpolate(images, size, None, mode, align_corners, align_mode, data_format)
    for axis, length in zip(axes, [size, size] if isinstance(size, int) else size, strict=True):
        # The pixel nearest to i * (old - 1) / (new - 1), in integers, so that halves always go up.
        steps = tensor.arange(length, dtype=INT64)
        gaps = tensor.maximum(tensor.numel(steps) - 1, 1)
        images = tensor.gather(images, (steps * 2 * (size_of(images, axis) - 1) + gaps) // (gaps * 2), axis)
    return images


def resize_bilinear(
    input: Tensor,
    out_shape: Shape | None = None,
    scale: float | None = None,
    name: str | None = None,
    actual_shape: Variable | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Variable:
    options = (actual_shape, align_corners, align_mode, data_format)
    return image_resize(input, out_shape, scale, name, "BILINEAR", *options)


def resize_nearest(
    input: Tensor,
    out_shape: Shape | None = None,
    scale: float | None = None,
    name: str | None = None,
    actual_shape: Variable | None = None,
    align_corners: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    return image_resize(input, out_shape, scale, name, "NEAREST", actual_shape, align_corners, 1, data_format)
