"""Convolution and pooling, with Paddle's rules where ours differ."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import cast_to, size_of
from oarlock.graph.indexing import larger
from oarlock.graph.program import Variable
from oarlock.importing.paddle.operands import Sizes, known_sizes, sizes
from oarlock.importing.paddle.table import Ints, imports
from oarlock.importing.shapes import is_exactly
from oarlock.nn import functional
from oarlock.nn.functional import resampling
from oarlock.nn.functional.formats import FORMATS, Windows, pixel_axes
from oarlock.nn.functional.pooling import pool
from oarlock.tensor.arranging import pad_axes

Format: TypeAlias = Literal["NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout"]
Algorithm: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]

_ADAPTIVE: dict[tuple[str, int], Callable[..., Any]] = {
    ("max", 2): functional.adaptive_max_pool2d,
    ("max", 3): functional.adaptive_max_pool3d,
    ("avg", 2): functional.adaptive_avg_pool2d,
    ("avg", 3): functional.adaptive_avg_pool3d,
}


def _format(data_format: Format, x: Variable) -> str:
    return FORMATS[3 if x.ndim == 5 else 2][data_format in ("NHWC", "NDHWC")]


def _sliding(strides: Ints, paddings: Ints, dilations: Ints, algorithm: Algorithm) -> dict[str, Any]:
    """The window arguments of a convolution. With "SAME", Paddle's kernels ignore the dilation."""
    padding = paddings if algorithm == "EXPLICIT" else algorithm
    return {"stride": strides, "padding": padding, "dilation": 1 if algorithm == "SAME" else dilations}


@imports("conv2d", "depthwise_conv2d", "conv3d", "depthwise_conv3d")
def conv(
    x: Variable,
    weight: Variable,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    groups: int = 1,
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: Format = "NCHW",
) -> Variable:
    sliding = _sliding(strides, paddings, dilations, padding_algorithm)
    convolve = functional.conv3d if x.ndim == 5 else functional.conv2d
    return convolve(x, weight, groups=groups, data_format=_format(data_format, x), **sliding)


@imports("conv2d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    x: Variable,
    weight: Variable,
    output_size: Sizes | None = None,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    output_padding: Ints = (),
    dilations: Ints = (1, 1),
    groups: int = 1,
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: Format = "NCHW",
) -> Variable:
    wanted = [] if output_size is None else sizes(output_size, "the result's size")
    if padding_algorithm == "SAME":
        # Paddle pads as a convolution of this op's input would, which need not multiply sizes by the stride.
        paddings, dilations = (), (1,)
        for axis, stride, kernel_size in zip(
            pixel_axes(x, _format(data_format, x)), strides, weight.shape[2:], strict=True
        ):
            if x.shape[axis] < 0 and stride != 1:
                raise NotImplementedError("'SAME' padding, a stride, and sizes known only at run time")
            total = max(kernel_size - (x.shape[axis] % stride or stride), 0)
            paddings += (total // 2, total - total // 2)
    convolve = functional.conv3d_transpose if x.ndim == 5 else functional.conv2d_transpose
    return convolve(
        x,
        weight,
        output_padding=0 if wanted else output_padding or 0,
        output_size=wanted or None,
        groups=groups,
        data_format=_format(data_format, x),
        **_sliding(strides, paddings, dilations, "VALID" if padding_algorithm == "VALID" else "EXPLICIT"),
    )


@imports("conv3d_transpose")
def conv3d_transpose(
    x: Variable,
    weight: Variable,
    *,
    output_size: Ints = (),
    strides: Ints = (1, 1, 1),
    paddings: Ints = (0, 0, 0),
    output_padding: Ints = (),
    dilations: Ints = (1, 1, 1),
    groups: int = 1,
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: Format = "NCDHW",
) -> Variable:
    """Unlike its two-dimensional form, it has its result's size as an attribute."""
    return conv_transpose(
        x,
        weight,
        output_size,
        strides=strides,
        paddings=paddings,
        output_padding=output_padding,
        dilations=dilations,
        groups=groups,
        padding_algorithm=padding_algorithm,
        data_format=data_format,
    )


class _PoolingAxis(NamedTuple):
    """A pooling window's geometry along one axis. A size is an int or a 0-d tensor."""

    size: Any
    kernel_size: int
    stride: int
    before: Any
    after: Any

    @property
    def slack(self) -> Any:
        return self.size + (self.before + self.after - self.kernel_size)


def _pooling_axis(x: Variable, axis: int, kernel_size: int, stride: int, paddings: Any) -> _PoolingAxis:
    size = size_of(x, 2 + axis)
    if paddings != "SAME":
        return _PoolingAxis(size, kernel_size, stride, *paddings[2 * axis : 2 * axis + 2])
    total = larger((size - 1) // stride * stride + kernel_size - size, 0)
    return _PoolingAxis(size, kernel_size, stride, total // 2, total - total // 2)


def _divisors(along: _PoolingAxis, positions: Any) -> Variable:
    """The divisors of a mean that counts padding. Paddle assumes that both sides have the leading padding."""
    room = along.size + 2 * along.before - resampling.numbers(positions) * along.stride
    return tensor.clip(room, max=along.kernel_size)


def _pooled(
    x: Variable, window: Ints, strides: Ints, paddings: Any, ceil_mode: bool, exclusive: bool | None
) -> Variable:
    """Maxima of images or volumes if `exclusive` is None, and otherwise means.

    Paddle counts the windows by a formula alone, which may give some that we would not.
    """
    geometry = [_pooling_axis(x, axis, window[axis], strides[axis], paddings) for axis in range(x.ndim - 2)]
    # Paddle's division rounds towards 0, so a window that is slightly too large still gives one output.
    is_too_large = not ceil_mode and any(isinstance(each.slack, int) and each.slack < 0 for each in geometry)
    is_lopsided = exclusive is False and (paddings == "SAME" or paddings[::2] != paddings[1::2])
    rounds_up = (ceil_mode and paddings != "SAME") or is_too_large
    sliding = {"window": window, "strides": strides, "paddings": paddings, "ceil_mode": rounds_up}
    if exclusive is None:
        # Paddle starts each maximum from the lowest float, so a window of -inf gives that too.
        of_nothing = float(tensor.finfo(x.dtype).min)
        result = tensor.maximum(pool("max_pool2d", x, **sliding), of_nothing)
    else:
        result = pool("avg_pool2d", x, exclusive=exclusive, divisor=1 if is_lopsided else None, **sliding)
        of_nothing = math.nan if exclusive or (paddings != "SAME" and not any(paddings)) else 0.0
    if is_too_large:
        result = result[(..., *(slice(larger(each.slack, 0) // each.stride + 1) for each in geometry))]
    if is_lopsided:
        divisors = (
            tensor.unsqueeze(_divisors(each, size_of(result, axis)), [-1] * (x.ndim - 1 - axis))
            for axis, each in enumerate(geometry, 2)
        )
        result = result / cast_to(functools.reduce(operator.mul, divisors), x.dtype)
    for axis, each in enumerate(geometry, 2):
        # Rounding up may add a window that holds no pixel.
        if ceil_mode and each.stride + (0 if paddings == "SAME" else each.after) > each.kernel_size:
            extra = (each.slack + each.stride - 1) // each.stride + 1 - size_of(result, axis)
            if not is_exactly(extra, 0):
                pads = [(0, extra if other == axis else 0) for other in range(x.ndim)]
                result = pad_axes(result, pads, "constant", of_nothing)
    return result


@imports("pool2d")
def pool2d(
    x: Variable,
    kernel_size: Sizes,
    *,
    pooling_type: Literal["max", "avg"],
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: Format = "NCHW",
) -> Variable:
    windows = Windows(3 if x.ndim == 5 else 2, _format(data_format, x))
    images, is_max = windows.as_images(x), pooling_type == "max"
    if global_pooling or adaptive:
        wanted = [1] if global_pooling else sizes(kernel_size, "the result's size")
        if is_max and all(is_exactly(size, 1) for size in wanted):
            return windows.restored(tensor.max(images, list(range(2, x.ndim)), keepdim=True))
        return windows.restored(_ADAPTIVE[pooling_type, windows.dimensions](images, wanted))
    result = _pooled(
        images,
        windows.pair(known_sizes(kernel_size, "a window"), "the window"),
        windows.pair(strides, "the strides"),
        windows.paddings(paddings if padding_algorithm == "EXPLICIT" else padding_algorithm),
        bool(ceil_mode),
        None if is_max else bool(exclusive),
    )
    return windows.restored(result)


@imports("pool3d")
def pool3d(
    x: Variable,
    *,
    kernel_size: Ints,
    pooling_type: Literal["max", "avg"],
    strides: Ints = (1, 1, 1),
    paddings: Ints = (0, 0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: Format = "NCDHW",
) -> Variable:
    """Unlike `pool2d`, it has its window as an attribute."""
    return pool2d(
        x,
        kernel_size,
        pooling_type=pooling_type,
        strides=strides,
        paddings=paddings,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
        global_pooling=global_pooling,
        adaptive=adaptive,
        padding_algorithm=padding_algorithm,
        data_format=data_format,
    )


@imports("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    x: Variable,
    *,
    kernel_size: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: Literal[False] = False,
) -> Any:
    if global_pooling or adaptive:
        return _ADAPTIVE["max", 3 if x.ndim == 5 else 2](
            x, 1 if global_pooling else kernel_size, return_mask=True
        )
    maxima = functional.max_pool3d if x.ndim == 5 else functional.max_pool2d
    return maxima(x, kernel_size, strides, paddings, return_mask=True)


@imports("unfold")
def unfold(x: Variable, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Variable:
    return functional.unfold(x, kernel_sizes, strides, paddings, dilations)


@imports("pixel_shuffle")
def pixel_shuffle(x: Variable, *, upscale_factor: int, data_format: Format = "NCHW") -> Variable:
    return functional.pixel_shuffle(x, upscale_factor, _format(data_format, x))


@imports("pixel_unshuffle")
def pixel_unshuffle(x: Variable, *, downscale_factor: int, data_format: Format = "NCHW") -> Variable:
    return functional.pixel_unshuffle(x, downscale_factor, _format(data_format, x))


@imports("channel_shuffle")
def channel_shuffle(x: Variable, *, groups: int, data_format: Format = "NCHW") -> Variable:
    return functional.channel_shuffle(x, groups, _format(data_format, x))
