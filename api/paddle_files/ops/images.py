"""Convolution, pooling and resizing, with Paddle's rules where ours differ."""

import math
from fractions import Fraction
from typing import Any, Literal, TypeAlias, get_args

import ml_dtypes

from oarlock import tensor
from oarlock.graph.builder import apply, size_of
from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.ops.norms import cast_to
from oarlock.graph.variable import Variable
from oarlock.importing.shapes import is_exactly, larger
from oarlock.importing.values import required
from oarlock.nn import functional
from oarlock.nn.functional import resampling
from oarlock.nn.functional.formats import FORMATS, Windows, pixel_axes
from oarlock.paddle_files.operands import Sizes, known_sizes, sizes
from oarlock.paddle_files.table import Ints, imports
from oarlock.tensor.arranging import pad_axes

Format: TypeAlias = Literal["NCHW", "NHWC", "AnyLayout"]
Algorithm: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]
Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "bicubic", "trilinear"]


def _format(data_format: Format) -> str:
    return "NHWC" if data_format == "NHWC" else "NCHW"


def _sliding(strides: Ints, paddings: Ints, dilations: Ints, algorithm: Algorithm) -> dict[str, Any]:
    """With "SAME", Paddle's kernels drop the dilation."""
    padding = paddings if algorithm == "EXPLICIT" else algorithm
    return {"stride": strides, "padding": padding, "dilation": 1 if algorithm == "SAME" else dilations}


@imports("conv2d", "depthwise_conv2d")
def conv2d(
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
    return functional.conv2d(x, weight, groups=groups, data_format=_format(data_format), **sliding)


@imports("conv2d_transpose", "depthwise_conv2d_transpose")
def conv2d_transpose(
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
        paddings, dilations = (), (1, 1)
        for axis, stride, taps in zip(
            pixel_axes(x, _format(data_format)), strides, weight.shape[2:], strict=True
        ):
            if x.shape[axis] < 0 and stride != 1:
                raise NotImplementedError("'SAME' padding, a stride, and sizes known only at run time")
            total = max(taps - (x.shape[axis] % stride or stride), 0)
            paddings += (total // 2, total - total // 2)
    return functional.conv2d_transpose(
        x,
        weight,
        output_padding=0 if wanted else output_padding or 0,
        output_size=wanted or None,
        groups=groups,
        data_format=_format(data_format),
        **_sliding(strides, paddings, dilations, "VALID" if padding_algorithm == "VALID" else "EXPLICIT"),
    )


def _pooled(
    x: Variable, op: str, window: Ints, strides: Ints, paddings: Any, ceil_mode: bool, **averaging: Any
) -> Variable:
    """Paddle counts the windows of [N, C, H, W] by a formula alone, which may give some that we would not."""
    sliding = {"window": window, "strides": strides, "paddings": paddings, **averaging}
    if paddings == "SAME":
        return apply(op, x, ceil_mode=False, **sliding)
    slacks = [size_of(x, 2 + axis) + (sum(paddings[2 * axis :][:2]) - window[axis]) for axis in (0, 1)]
    if not ceil_mode:
        if not any(isinstance(slack, int) and slack < 0 for slack in slacks):
            return apply(op, x, ceil_mode=False, **sliding)
        # Its division rounds towards 0, so a window that is a little too large still stops once.
        rows, columns = (
            larger(slack, 0) // stride + 1 for slack, stride in zip(slacks, strides, strict=True)
        )
        return apply(op, x, ceil_mode=True, **sliding)[:, :, :rows, :columns]
    result, pads = apply(op, x, ceil_mode=True, **sliding), [(0, 0)] * 4
    for axis, (slack, stride) in enumerate(zip(slacks, strides, strict=True)):
        # Rounding up may add a window that holds no pixel.
        if paddings[2 * axis + 1] + stride > window[axis]:
            pads[2 + axis] = (0, (slack + stride - 1) // stride + 1 - size_of(result, 2 + axis))
    if all(is_exactly(after, 0) for _, after in pads):
        return result
    of_nothing = math.nan if averaging.get("exclusive") or not any(paddings) else 0.0
    return pad_axes(
        result, pads, "constant", of_nothing if averaging else float(ml_dtypes.finfo(x.dtype).min)
    )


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
    windows = Windows(2, _format(data_format))
    images, is_max = windows.as_images(x), pooling_type == "max"
    if global_pooling or adaptive:
        wanted = [1, 1] if global_pooling else sizes(kernel_size, "the result's size")
        if is_max and all(is_exactly(size, 1) for size in wanted):
            return windows.restored(tensor.max(images, [2, 3], keepdim=True))
        pool = functional.adaptive_max_pool2d if is_max else functional.adaptive_avg_pool2d
        return windows.restored(pool(images, wanted))
    result = _pooled(
        images,
        f"{pooling_type}_pool2d",
        windows.pair(known_sizes(kernel_size, "a window"), "the window"),
        windows.pair(strides, "the strides"),
        windows.paddings(paddings if padding_algorithm == "EXPLICIT" else padding_algorithm),
        bool(ceil_mode),
        **({} if is_max else {"exclusive": bool(exclusive), "divisor": None}),
    )
    return windows.restored(result)


@imports("max_pool2d_with_index")
def max_pool2d_with_index(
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
        return functional.adaptive_max_pool2d(x, 1 if global_pooling else kernel_size, return_mask=True)
    return functional.max_pool2d(x, kernel_size, strides, paddings, return_mask=True)


def _single(size: Any) -> Variable:
    return cast_to(size, FLOAT32) if isinstance(size, Variable) else tensor.full([], size, FLOAT32)


def _nearest(x: Variable, axes: range, new: list[Any], scales: Any, align_corners: bool) -> Variable:
    """Paddle finds each pixel in float32, and where that rounds it takes a neighbour of the exact one."""
    for position, (axis, after) in reversed(list(enumerate(zip(axes, new, strict=True)))):
        before, pixels = size_of(x, axis), resampling.numbers(after, FLOAT32)
        if align_corners:
            coordinates = pixels * (_single(before - 1) / _single(larger(after - 1, 1))) + 0.5
        else:
            coordinates = pixels * (
                1 / _single(scales[position]) if scales else _single(before) / _single(after)
            )
        x = resampling.picked(x, axis, coordinates)
    return x


def _interpolation(mode: Mode, steps_by_scale: bool) -> None:
    """The first version of these ops works its steps out from the sizes, even if it is given a scale."""

    @imports(f"{mode}_interp" if steps_by_scale else f"{mode}_interp_v1")
    def interpolate(
        x: Variable,
        size: Variable | None = None,
        listed_size: list[Variable] | None = None,
        scale_tensor: Variable | None = None,
        *,
        interp_method: Mode,
        out_d: int = -1,
        out_h: int = -1,
        out_w: int = -1,
        scale: tuple[float, ...] | float = (),
        align_corners: bool = True,
        align_mode: Literal[0, 1] = 1,
        data_format: Literal["NCHW", "NHWC", "AnyLayout", "NCW", "NWC", "NCDHW", "NDHWC"] = "NCHW",
    ) -> Variable:
        count = len(pixel_axes(x, None))
        layout = FORMATS[count][data_format.endswith("C")]
        axes, given = pixel_axes(x, layout), size if listed_size is None else listed_size
        factors = scale if isinstance(scale, tuple) else (scale,)
        if scale_tensor is not None:
            factors = tuple(map(float, required(scale_tensor, "a scale").flat))
        scales = None
        if given is None and factors and min(factors) > 0:
            # The file has 0.7 as a float32, which is a little less.
            meant = [float(Fraction(factor).limit_denominator(10**4)) for factor in factors]
            scales = meant * count if len(meant) == 1 else meant
            new = [_scaled(size_of(x, axis), factor) for axis, factor in zip(axes, scales, strict=True)]
        else:
            new = sizes((out_d, out_h, out_w)[-count:] if given is None else given, "the result's size")
        new = resampling.as_lengths(new, count, "the result's size")
        is_whole = scales is not None and all(float(factor).is_integer() for factor in scales)
        scales = scales if steps_by_scale or is_whole else None
        if interp_method == "nearest":
            old = [size_of(x, axis) for axis in axes]
            if align_corners or not (is_whole or (scales is None and resampling.whole_factors(old, new))):
                return _nearest(x, axes, new, scales, bool(align_corners))
        wanted = None if scales else new
        return functional.interpolate(
            x, wanted, scales, interp_method, bool(align_corners), align_mode, layout
        )


def _scaled(size: Any, factor: float) -> Any:
    """A size that is known only at run time stays size arithmetic."""
    fraction = Fraction(factor).limit_denominator(10**4)
    return size * fraction.numerator // fraction.denominator


for _mode in get_args(Mode):
    _interpolation(_mode, steps_by_scale=True)
    _interpolation(_mode, steps_by_scale=False)


@imports("pixel_shuffle")
def pixel_shuffle(x: Variable, *, upscale_factor: int, data_format: Format = "NCHW") -> Variable:
    return functional.pixel_shuffle(x, upscale_factor, _format(data_format))


@imports("pixel_unshuffle")
def pixel_unshuffle(x: Variable, *, downscale_factor: int, data_format: Format = "NCHW") -> Variable:
    return functional.pixel_unshuffle(x, downscale_factor, _format(data_format))


@imports("channel_shuffle")
def channel_shuffle(x: Variable, *, groups: int, data_format: Format = "NCHW") -> Variable:
    return functional.channel_shuffle(x, groups, _format(data_format))


@imports("unfold")
def unfold(x: Variable, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Variable:
    return functional.unfold(x, kernel_sizes, strides, paddings, dilations)
