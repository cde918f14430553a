"""Resize, and Upsample, which it replaced."""

import functools
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from oarlock import tensor
from oarlock.graph.builder import apply, full, size_of
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64
from oarlock.graph.ops.norms import cast_to
from oarlock.graph.sizes import exact_divide
from oarlock.graph.variable import Variable
from oarlock.importing.shapes import distinct_axes, entries, larger, smaller
from oarlock.importing.values import required
from oarlock.nn.functional import resampling
from oarlock.nn.functional.resampling import numbers
from oarlock.onnx.table import Floats, Ints, imports
from oarlock.tensor.elementwise import widened

Rule: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
OldMode: TypeAlias = Literal["nearest", "linear", "bilinear"]


class _Axis(NamedTuple):
    """An axis goes from `old` pixels to `new`, and `source` of the former span `target` of the latter.

    The scale is kept as these two, so that a coordinate that should be a whole number is one. `factor` is
    the scale if that is known to be a whole number, and `crop` the part of the input that is resized.
    """

    axis: int
    old: Any
    new: Any
    source: Any
    target: Any
    factor: int | None = None
    crop: tuple[float, float] = (0, 1)


def _by_scale(x: Variable, axis: int, scale: float) -> _Axis:
    """A scale stands for the simple fraction that rounds to it, if there is one: 0.7 of 10 pixels is 7."""
    if not 0 < scale < 2**31:
        raise ValueError(f"each scale must be positive, and below 2**31, but one is {scale}")
    simple = Fraction(scale).limit_denominator(4096)
    target, source = (simple if np.float32(float(simple)) == scale else Fraction(scale)).as_integer_ratio()
    old = size_of(x, axis)
    if source == 1:
        return _Axis(axis, old, old if target == 1 else old * target, source, target, target)
    return _Axis(axis, old, old * target // source, source, target)


def _by_size(x: Variable, axis: int, new: Any) -> _Axis:
    old, before, factor = size_of(x, axis), x.meta.shape[axis], None
    contents = (new,) if isinstance(new, int) else new.meta.contents
    if contents is not None and before != 0:
        ratio = exact_divide(contents[0], before)
        factor = ratio if isinstance(ratio, int) and ratio > 0 and ratio * before == contents[0] else None
    return _Axis(axis, old, new, old, new, factor)


def _in_proportion(axes: list[_Axis], is_within: bool) -> list[_Axis]:
    """All with the least of their scales, or else the greatest. Sizes are rounded to the nearest."""

    def fitted(own: _Axis) -> Any:
        sizes = ((2 * each.new * own.old + each.old) // (2 * each.old) for each in axes)
        return functools.reduce(smaller if is_within else larger, sizes)

    steps = (_real(each.old) / _real(each.new) for each in axes)
    step = functools.reduce(tensor.maximum if is_within else tensor.minimum, steps)
    return [_Axis(each.axis, each.old, fitted(each), step, 1) for each in axes]


def _real(size: Any) -> Variable:
    return full((), size, FLOAT64)


def _coordinates(along: _Axis, rule: Rule) -> Variable:
    """Where each pixel of the result lies in the input."""
    pixels = numbers(along.new, FLOAT64)
    old, source, target = map(_real, (along.old, along.source, along.target))
    if rule == "asymmetric":
        return pixels * source / target
    gaps = _real(larger(along.new - 1, 1))
    # 1 if the result has one pixel, and otherwise 0.
    is_lone = _real(larger(2 - along.new, 0))
    if rule == "align_corners":
        return pixels * (old - 1) / gaps
    if rule == "tf_crop_and_resize":
        start, end = along.crop
        return (pixels + is_lone / 2) * (end - start) * (old - 1) / gaps + start * (old - 1)
    centres = (pixels + 0.5) * source / target
    if rule == "half_pixel_symmetric":
        centres = centres + (old - _real(along.new) * source / target) / 2
    if rule == "pytorch_half_pixel":
        return (centres - 0.5) * (1 - is_lone)
    return centres if rule == "tf_half_pixel_for_nn" else centres - 0.5


def _nearest(coordinates: Variable, rounding: Rounding) -> Variable:
    if rounding in ("floor", "round_prefer_ceil"):
        return apply("floor", coordinates if rounding == "floor" else coordinates + 0.5)
    return apply("ceil", coordinates if rounding == "ceil" else coordinates - 0.5)


def _repeats_pixels(factor: int, rule: Rule, rounding: Rounding) -> bool:
    """Whether the nearest pixel to each is the one that it came from."""
    if rule in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
        return rounding.startswith("round")
    if rule == "asymmetric" and (factor, rounding) == (2, "round_prefer_floor"):
        return True
    return rule in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"


def _picked(x: Variable, axes: list[_Axis], rule: Rule, rounding: Rounding) -> Variable:
    factors = [1] * x.ndim
    for along in reversed(axes):
        if along.factor and _repeats_pixels(along.factor, rule, rounding):
            factors[along.axis] = along.factor
        else:
            pixels = _nearest(_coordinates(along, rule), rounding)
            x = apply("resample", x, resampling.column(pixels.astype(INT64)), axis=along.axis)
    return apply("repeat_pixels", x, factors=factors) if max(factors, default=1) > 1 else x


def _given(variable: Variable | None) -> Variable | None:
    """Before inputs could be left out, an empty tensor stood for that."""
    return None if variable is None or variable.meta.size == 0 else variable


def _floats(variable: Variable, what: str) -> list[float]:
    return [float(each) for each in required(variable, what).flat]


def _for_axes(values: list[Any], count: int, what: str) -> list[Any]:
    if len(values) != count:
        raise ValueError(f"it needs {count} numbers in {what}, but has {len(values)}")
    return values


@imports("Resize", since=11)
def resize(
    x: Variable,
    roi: Variable | None = None,
    scales: Variable | None = None,
    sizes: Variable | None = None,
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Rule = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Variable:
    rule, listed = coordinate_transformation_mode, distinct_axes(axes or tuple(range(x.ndim)), x.ndim)
    roi, scales, sizes, count = _given(roi), _given(scales), _given(sizes), len(listed)
    filter = resampling.LINEAR if mode == "linear" else resampling.cubic(cubic_coeff_a)
    if scales is not None and sizes is None:
        given = _for_axes(_floats(scales, "scales"), count, "scales")
        changes = [_by_scale(x, *each) for each in zip(listed, given, strict=True)]
    elif sizes is not None and scales is None:
        given = _for_axes(entries(sizes, "sizes"), count, "sizes")
        changes = [_by_size(x, *each) for each in zip(listed, given, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            changes = _in_proportion(changes, keep_aspect_ratio_policy == "not_larger")
            # A size that was rounded up understates how far the filter is stretched, by half at most.
            filter = filter._replace(radius=filter.radius * 2) if antialias else filter
    else:
        raise ValueError("it needs either scales or sizes, and not both")
    if rule == "tf_crop_and_resize" and roi is not None:
        corners = _for_axes(_floats(roi, "a roi"), 2 * count, "roi")
        changes = [each._replace(crop=(corners[at], corners[count + at])) for at, each in enumerate(changes)]
    changes = [each for each in changes if each.factor != 1 or each.crop != (0, 1)]

    if mode == "nearest":
        result = _picked(x, changes, rule, nearest_mode)
    else:
        result = widened(x) if x.dtype in FLOATS else x.astype(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)
        # Rows last: that pass copies whole rows, so it suits the larger result.
        for along in reversed(changes):
            stretch = _real(along.source) / _real(along.target) if antialias else None
            coordinates = _coordinates(along, rule)
            result = resampling.filtered(result, along.axis, coordinates, filter, stretch, exclude_outside)
        if x.dtype not in FLOATS:
            result = tensor.clip(tensor.round(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        result = cast_to(result, x.dtype)
    for along in changes if rule == "tf_crop_and_resize" else ():
        coordinates = _coordinates(along, rule)
        is_outside = (coordinates < 0) | (coordinates > _real(along.old) - 1)
        outside = full((), extrapolation_value, FLOAT32).astype(x.dtype)
        result = tensor.where(tensor.unsqueeze(is_outside, [-1] * (x.ndim - along.axis - 1)), outside, result)
    return result


@imports("Upsample")
def upsample_by_attribute(x: Variable, *, scales: Floats, mode: OldMode = "nearest") -> Variable:
    if mode != "nearest":
        factors = tensor.to_tensor(np.array(scales, np.float32))
        return resize(x, None, factors, mode="linear", coordinate_transformation_mode="asymmetric")
    axes = [_by_scale(x, *each) for each in enumerate(_for_axes(list(scales), x.ndim, "scales"))]
    # These opsets do not say how to round, so this is ONNX Runtime's way.
    x = _picked(x, [each for each in axes if each.target < each.source], "asymmetric", "ceil")
    return _picked(x, [each for each in axes if each.target > each.source], "asymmetric", "floor")


@imports("Upsample", "Resize", since=9)
def upsample(x: Variable, scales: Variable, *, mode: OldMode = "nearest") -> Variable:
    return upsample_by_attribute(x, scales=tuple(_floats(scales, "scales")), mode=mode)
