"""Resize, and Upsample, which it replaced."""

import functools
from typing import Any, Literal, NamedTuple, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType
from oarlock.graph.indexing import larger, smaller
from oarlock.graph.ops.sized import scaled_size
from oarlock.graph.program import Variable
from oarlock.graph.sizes import exact_divide, is_static
from oarlock.importing.settings import floats
from oarlock.importing.shapes import distinct_axes, entries, is_exactly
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
# In ONNX Runtime, a coordinate this close to the middle between two pixels counts as lying on it.
_TIE_TOLERANCE = 1e-6


class _Axis(NamedTuple):
    """An axis goes from `old` pixels to `new`, which are ints or 0-d tensors.

    `scale` is a 0-d float64 tensor, and `factor` is the same number if it is known to be whole. `crop` is the
    part of the input that is resized, if that is not known to be all of it.
    """

    axis: int
    old: Any
    new: Any
    scale: Variable
    factor: int | None = None
    crop: tuple[float | Variable, float | Variable] | None = None


def _real(number: Any, dtype: DType = FLOAT64) -> Variable:
    return full((), number, dtype)


def _by_scale(x: Variable, axis: int, scale: float | Variable) -> _Axis:
    """The new size is a float32 product, as in ONNX Runtime: 100 by 1.05 gives 104, and 10 by 0.7 gives 7."""
    old = size_of(x, axis)
    new = scaled_size(old, scale, FLOAT32)
    factor = int(scale) if isinstance(scale, float) and scale.is_integer() else None
    return _Axis(axis, old, new, _real(scale), factor)


def _by_size(x: Variable, axis: int, new: Any) -> _Axis:
    old, before, factor = size_of(x, axis), x.meta.shape[axis], None
    contents = (new,) if isinstance(new, int) else new.meta.contents
    if contents is not None and before != 0:
        ratio = exact_divide(contents[0], before)
        factor = ratio if isinstance(ratio, int) and ratio > 0 and ratio * before == contents[0] else None
    return _Axis(axis, old, new, _real(new) / _real(old), factor)


def _in_proportion(axes: list[_Axis], is_within: bool) -> list[_Axis]:
    """Gives all axes their smallest scale if `is_within`, else their largest. Sizes round to nearest."""

    def fitted(own: _Axis) -> Any:
        sizes = ((2 * each.new * own.old + each.old) // (2 * each.old) for each in axes)
        return functools.reduce(smaller if is_within else larger, sizes)

    scale = functools.reduce(tensor.minimum if is_within else tensor.maximum, (each.scale for each in axes))
    return [_Axis(each.axis, each.old, fitted(each), scale) for each in axes]


def _coordinates(along: _Axis, rule: Rule, dtype: DType) -> Variable:
    """Where each pixel of the result lies in the input.

    Rounding decides which pixel is nearest, and which lies outside a crop. For those two, `dtype` is float32
    and the order of the steps matters, so that both come out as in ONNX Runtime.
    """
    pixels, scale = numbers(along.new, dtype), cast_to(along.scale, dtype)
    if rule == "asymmetric":
        return pixels / scale
    last, gaps = _real(along.old - 1, dtype), _real(larger(along.new - 1, 1), dtype)
    is_lone = _real(along.new, dtype) == 1
    if rule == "align_corners":
        return pixels * last / gaps
    if rule == "tf_crop_and_resize":
        start, end = (_real(each, dtype) for each in along.crop or (0, 1))
        return tensor.where(
            is_lone, (start + end) / 2 * last, start * last + pixels * (end - start) * last / gaps
        )
    if rule == "half_pixel_symmetric":
        old = _real(along.old, dtype)
        offset = old / 2 * (1 - _real(along.new, dtype) / (scale * old))
        wide_offset, wide_pixels, wide_scale = (cast_to(each, FLOAT64) for each in (offset, pixels, scale))
        return cast_to(wide_offset + (wide_pixels + 0.5) / wide_scale - 0.5, dtype)
    centres = (pixels + 0.5) / scale
    if rule == "tf_half_pixel_for_nn":
        # An axis that keeps its scale is not shifted, even if only the run shows that it does.
        return tensor.where(scale == 1, pixels, centres)
    return tensor.where(is_lone, 0, centres - 0.5) if rule == "pytorch_half_pixel" else centres - 0.5


def _nearest(coordinates: Variable, rounding: Rounding) -> Variable:
    if rounding in ("floor", "ceil"):
        return apply(rounding, coordinates)
    wide, reach = coordinates.astype(FLOAT64), 0.5 + _TIE_TOLERANCE
    return apply("floor", wide + reach) if rounding == "round_prefer_ceil" else apply("ceil", wide - reach)


def _repeats_pixels(factor: int, rule: Rule, rounding: Rounding) -> bool:
    """Whether nearest-neighbour resizing by this whole factor just repeats each pixel."""
    if rule in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
        return rounding.startswith("round")
    if rule == "asymmetric" and (factor, rounding) == (2, "round_prefer_floor"):
        return True
    return rule in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"


def _in_cheapest_order(axes: list[_Axis]) -> list[_Axis]:
    order = resampling.in_cheapest_order([each.old for each in axes], [each.new for each in axes])
    return [axes[at] for at in order]


def _picked(x: Variable, axes: list[_Axis], rule: Rule, rounding: Rounding) -> Variable:
    factors = [1] * x.ndim
    for along in _in_cheapest_order(axes):
        if along.factor and _repeats_pixels(along.factor, rule, rounding):
            factors[along.axis] = along.factor
        else:
            pixels = _nearest(_coordinates(along, rule, FLOAT32), rounding)
            x = apply("resample", x, resampling.column(pixels.astype(INT64)), axis=along.axis)
    return apply("repeat_pixels", x, factors=factors) if max(factors, default=1) > 1 else x


def _filtered(
    x: Variable,
    axes: list[_Axis],
    rule: Rule,
    filter: resampling.Filter,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Variable:
    result = widened(x) if x.dtype in FLOATS else x.astype(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)
    for along in _in_cheapest_order(axes):
        stretch = 1 / along.scale if antialias and not is_exactly(along.new, 0) else None
        coordinates = _coordinates(along, rule, FLOAT64)
        result = resampling.filtered(result, along.axis, coordinates, filter, stretch, exclude_outside)
    # The cast saturates.
    return cast_to(result if x.dtype in FLOATS else tensor.round(result), x.dtype)


def _cropped(along: _Axis, start: float | Variable, end: float | Variable) -> _Axis:
    is_whole = isinstance(start, float) and isinstance(end, float) and (start, end) == (0, 1)
    return along if is_whole else along._replace(crop=(start, end))


def _given(variable: Variable | None) -> Variable | None:
    """None for an absent input, which old opsets write as an empty tensor."""
    return None if variable is None or variable.meta.size == 0 else variable


def _of_length(setting: Variable, count: int, what: str) -> Variable:
    """The setting with a known length. One that the model leaves open is checked as it runs."""
    if is_static(setting.meta.shape):
        return setting
    return apply("require_shape", setting, shape=[count], rule=f"it needs {count} numbers in {what}")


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
    # Only one of the two may have elements, so beside one that has, an open length must be 0.
    if (
        scales is not None
        and sizes is not None
        and is_static(scales.meta.shape) != is_static(sizes.meta.shape)
    ):
        scales, sizes = (scales, None) if is_static(scales.meta.shape) else (None, sizes)
    if scales is not None and sizes is None:
        given = _for_axes(floats(_of_length(scales, count, "scales"), "scales"), count, "scales")
        changes = [_by_scale(x, *each) for each in zip(listed, given, strict=True)]
    elif sizes is not None and scales is None:
        given = _for_axes(entries(_of_length(sizes, count, "sizes"), "sizes"), count, "sizes")
        changes = [_by_size(x, *each) for each in zip(listed, given, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            changes = _in_proportion(changes, keep_aspect_ratio_policy == "not_larger")
            # A size that was rounded up understates how far the filter is stretched, by half at most.
            filter = filter._replace(radius=filter.radius * 2) if antialias else filter
    else:
        raise ValueError("it needs either scales or sizes, and not both")
    if rule == "tf_crop_and_resize" and roi is not None:
        corners = _for_axes(floats(_of_length(roi, 2 * count, "roi"), "a roi"), 2 * count, "roi")
        changes = [_cropped(each, corners[at], corners[count + at]) for at, each in enumerate(changes)]
    changes = [each for each in changes if each.factor != 1 or each.crop is not None]

    if mode == "nearest":
        result = _picked(x, changes, rule, nearest_mode)
    else:
        result = _filtered(x, changes, rule, filter, antialias, exclude_outside)
    for along in changes if rule == "tf_crop_and_resize" else ():
        coordinates = _coordinates(along, rule, FLOAT32)
        is_outside = (coordinates < 0) | (coordinates > _real(along.old - 1, FLOAT32))
        outside = full((), extrapolation_value, FLOAT32).astype(x.dtype)
        result = tensor.where(tensor.unsqueeze(is_outside, [-1] * (x.ndim - along.axis - 1)), outside, result)
    return result


def _upsampled(x: Variable, scales: list[Any], mode: OldMode) -> Variable:
    axes = [_by_scale(x, *each) for each in enumerate(_for_axes(scales, x.ndim, "scales"))]
    changes = [each for each in axes if each.factor != 1]
    if mode != "nearest":
        return _filtered(x, changes, "asymmetric", resampling.LINEAR)
    # These opsets do not say how to round. ONNX Runtime rounds up when it shrinks, and otherwise down.
    for along in changes:
        if not along.factor:
            coordinates = _coordinates(along, "asymmetric", FLOAT32)
            x = resampling.picked(
                x, along.axis, tensor.where(along.scale < 1, coordinates.ceil(), coordinates)
            )
    return _picked(x, [each for each in changes if each.factor], "asymmetric", "floor")


@imports("Upsample")
def upsample_by_attribute(x: Variable, *, scales: Floats, mode: OldMode = "nearest") -> Variable:
    return _upsampled(x, list(scales), mode)


@imports("Upsample", "Resize", since=9)
def upsample(x: Variable, scales: Variable, *, mode: OldMode = "nearest") -> Variable:
    return _upsampled(x, floats(_of_length(scales, x.ndim, "scales"), "scales"), mode)
