"""Resizing sequences, images and volumes, and trading pixels for channels."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from oarlock.arguments import Shape, Tensor, as_integer, as_number, as_variable
from oarlock.graph.builder import apply, cast_to, elementwise, full, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOAT64, FLOATS
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.norms import statistics_dtype
from oarlock.graph.ops.sized import scaled_size
from oarlock.graph.program import Variable
from oarlock.nn.functional import resampling
from oarlock.nn.functional.formats import as_batch, is_channels_last, one_for_each, pixel_axes
from oarlock.nn.functional.resampling import as_lengths, as_real, for_every_axis, numbers, whole_factors

__all__ = ["channel_shuffle", "interpolate", "pixel_shuffle", "pixel_unshuffle", "upsample"]

# How many axes each mode resizes.
_MODES = {
    "nearest": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}
_FORMAT_ALIASES = {"NCW": "NCL", "NWC": "NLC"}
# Added before rounding down, so that a product that should be a whole number is not just short of it.
_SLACK = 1e-9


def _as_scale(value: Any) -> float | Variable:
    if isinstance(value, Variable):
        return apply("reshape", value, shape=()).astype(FLOAT64)
    scale = float(as_number(value, "scale_factor"))
    if not 0 < scale < math.inf:
        raise ValueError(f"scale_factor must be positive, but it is {value}")
    return scale


def _steps(old: Sequence[Any], new: Sequence[Any], scales: Sequence[Any] | None) -> list[Any]:
    """How many of the input's pixels one of the result's spans, along each axis."""
    pairs = list(zip(old, new, strict=True))
    if scales is None:
        return [as_real(before) / as_real(after) for before, after in pairs]
    # A scale that changes no size changes no pixel.
    is_same = functools.reduce(operator.and_, (before == after for before, after in pairs))
    if isinstance(is_same, bool):
        return [1.0 if is_same else 1 / scale for scale in scales]
    return [choose(is_same, full((), 1, FLOAT64), 1 / scale) for scale in scales]


def _check(mode: str, x: Variable, align_corners: bool, align_mode: int, antialias: bool) -> None:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, but it is {mode!r}")
    if x.ndim - 2 not in _MODES[mode]:
        ranks = " or ".join(str(count + 2) for count in _MODES[mode])
        raise ValueError(f"for mode={mode!r} the input must have {ranks} axes, but it is {x!r}")
    if align_mode not in (0, 1):
        raise ValueError(f"align_mode must be 0 or 1, but it is {align_mode!r}")
    if align_corners and mode in ("nearest", "area"):
        raise ValueError(f"align_corners is for the linear and cubic modes, not for {mode!r}")
    if antialias and (mode in ("nearest", "area") or align_corners or align_mode):
        raise ValueError("antialias is for the linear and cubic modes, without align_corners or align_mode")
    if mode != "nearest":
        require_dtype(x.meta, FLOATS)


def interpolate(
    x: Tensor,
    size: Shape | None = None,
    scale_factor: float | Sequence[float] | Variable | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    name: str | None = None,
) -> Variable:
    """Resizes to `size`, or by `scale_factor` and rounded down. Either may be or hold tensors.

    As in Paddle, a size is multiplied by its scale in float64, where 720 * 0.7 is just short of 504.

    The outer edges of the two images coincide. With `align_corners` the centres of their corner pixels do,
    and with `align_mode=1`, in a linear mode, the centres of their first pixels.
    """
    x, mode = as_variable(x), mode.lower()
    _check(mode, x, align_corners, align_mode, antialias)
    axes = pixel_axes(x, data_format and _FORMAT_ALIASES.get(data_format.upper(), data_format.upper()))
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate needs either size or scale_factor, and not both")
    old, scales = [size_of(x, axis) for axis in axes], None
    if size is None:
        scales = [_as_scale(each) for each in one_for_each(scale_factor, len(axes), "scale_factor", "number")]
        size = [scaled_size(*pair, FLOAT64) for pair in zip(old, scales, strict=True)]
    new = as_lengths(size, len(axes), "the result's size")
    if mode == "area":
        return resampling.averaged(x, axes, new)
    if mode == "nearest" and (factors := _repeats(old, new, scales)):
        return apply("repeat_pixels", x, factors=for_every_axis(x, axes, factors))

    steps = _steps(old, new, None if recompute_scale_factor else scales)
    if mode == "nearest" and any(isinstance(scale, Variable) for scale in scales or ()):
        # A float32 scale may be half a unit in its last place above the one meant.
        steps = [step * (1 + 2**-24) for step in steps]
    result = x if mode == "nearest" else cast_to(x, statistics_dtype(x.dtype))
    filter = resampling.cubic(-0.5 if antialias else -0.75) if mode == "bicubic" else resampling.LINEAR
    for at in resampling.in_cheapest_order(old, new):
        axis, before, after, step = axes[at], old[at], new[at], steps[at]
        pixels = numbers(after, FLOAT64)
        if mode == "nearest":
            result = resampling.picked(result, axis, pixels * step + _SLACK)
            continue
        if align_corners:
            gaps = max(after - 1, 1) if isinstance(after, int) else elementwise("maximum", after - 1, 1)
            coordinates = pixels * as_real(before - 1) / as_real(gaps)
        else:
            coordinates = pixels * step if align_mode and mode != "bicubic" else (pixels + 0.5) * step - 0.5
        result = resampling.filtered(
            result, axis, coordinates, filter, step if antialias else None, antialias
        )
    return cast_to(result, x.dtype)


def _repeats(old: Sequence[Any], new: Sequence[Any], scales: Sequence[Any] | None) -> list[int] | None:
    if scales is None:
        return whole_factors(old, new)
    are_whole = all(isinstance(scale, float) and scale.is_integer() for scale in scales)
    return [int(scale) for scale in scales] if are_whole else None


def upsample(
    x: Tensor,
    size: Shape | None = None,
    scale_factor: float | Sequence[float] | Variable | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    name: str | None = None,
) -> Variable:
    return interpolate(x, size, scale_factor, mode, align_corners, align_mode, data_format)


def _regrouped(
    x: Tensor, data_format: str, before: str, after: str, count: SupportsIndex, what: str
) -> Variable:
    """Splits the axes of [N, C, H, W] as `before` spells them, and joins the parts as `after` does.

    A lower-case letter is a part of size `count`, and a capital is the rest of its axis.
    """
    images, factor = as_batch(x, 2), as_integer(count, what)
    order = (0, 2, 3, 1) if is_channels_last(data_format, 2) else range(4)
    source, target = ([spelling.split()[axis] for axis in order] for spelling in (before, after))
    shape: list[Any] = []
    for axis, parts in enumerate(source):
        size, divisor = size_of(images, axis), factor ** (len(parts) - 1)
        if factor < 1 or (isinstance(size, int) and size % divisor):
            raise ValueError(f"{what} is {factor}, but axis {axis} of {images!r} is no multiple of {divisor}")
        shape += [factor if part.islower() else size // divisor for part in parts]
    perm = ["".join(source).index(part) for part in "".join(target)]
    result = apply("transpose", apply("reshape", images, shape=shape), perm=perm)
    for axis, parts in enumerate(target):
        if len(parts) > 1:
            result = apply("flatten", result, start=axis, end=axis + len(parts))
    return result


def pixel_shuffle(
    x: Tensor, upscale_factor: SupportsIndex, data_format: str = "NCHW", name: str | None = None
) -> Variable:
    """Spreads each `upscale_factor ** 2` channels over a square of pixels."""
    return _regrouped(x, data_format, "N Cyx H W", "N C Hy Wx", upscale_factor, "upscale_factor")


def pixel_unshuffle(
    x: Tensor, downscale_factor: SupportsIndex, data_format: str = "NCHW", name: str | None = None
) -> Variable:
    """The reverse of `pixel_shuffle`."""
    return _regrouped(x, data_format, "N C Hy Wx", "N Cyx H W", downscale_factor, "downscale_factor")


def channel_shuffle(
    x: Tensor, groups: SupportsIndex, data_format: str = "NCHW", name: str | None = None
) -> Variable:
    """Interleaves the channels of `groups` groups."""
    return _regrouped(x, data_format, "N gC H W", "N Cg H W", groups, "groups")
