"""Interpolation, with the coordinates that Paddle's kernels work out."""

import functools
import operator
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import FLOAT32, FLOAT64, DType
from oarlock.graph.indexing import larger, smaller
from oarlock.graph.ops.norms import statistics_dtype
from oarlock.graph.ops.sized import scaled_size
from oarlock.graph.program import Variable
from oarlock.importing.paddle.operands import sizes
from oarlock.importing.paddle.table import imports
from oarlock.importing.settings import floats
from oarlock.nn.functional import resampling
from oarlock.nn.functional.formats import FORMATS, pixel_axes

Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "bicubic", "trilinear"]


def _real(size: Any, dtype: DType) -> Variable:
    return cast_to(size, dtype) if isinstance(size, Variable) else tensor.full([], size, dtype)


def _resized(
    x: Variable, axes: range, new: list[Any], scales: list[Any], mode: Mode, corners: bool, centres: bool
) -> Variable:
    """`corners` lines up the first and last pixels, `centres` the outer edges, and neither just the first."""
    old = [size_of(x, axis) for axis in axes]
    # Paddle finds the nearest pixel in float32, and where that rounds it takes a neighbour of the exact one.
    dtype = FLOAT32 if mode == "nearest" else FLOAT64
    result = x if mode == "nearest" else cast_to(x, statistics_dtype(x.dtype))
    is_same = functools.reduce(operator.and_, map(operator.eq, old, new))
    if is_same is True:
        return x
    for index in resampling.in_cheapest_order(old, new):
        before, after = old[index], new[index]
        if corners:
            step = _real(before - 1, dtype) / _real(larger(after - 1, 1), dtype)
        else:
            step = _real(before, dtype) / _real(after, dtype)
            if scales:
                # A scale that changes no size changes no pixel.
                scaled = cast_to(1 / _real(scales[index], FLOAT64), dtype)
                step = scaled if is_same is False else apply("where", is_same, step, scaled)
            # One pixel is taken from the edge, and not from the middle.
            step = step * _real(smaller(after - 1 + is_same, 1), dtype)
        pixels = resampling.numbers(after, dtype)
        if mode == "nearest":
            result = resampling.picked(result, axes[index], pixels * step + 0.5 * corners)
        else:
            coordinates = (pixels + 0.5) * step - 0.5 if centres else pixels * step
            filter = resampling.cubic(-0.75) if mode == "bicubic" else resampling.LINEAR
            result = resampling.filtered(result, axes[index], coordinates, filter)
    return cast_to(result, x.dtype)


def _repeats(old: list[Any], new: list[Any], scales: list[Any]) -> list[int] | None:
    """Each axis's whole factor, if nearest-neighbour resizing just repeats each pixel that often."""
    if not all(isinstance(each, int | float) and float(each).is_integer() for each in scales):
        return None
    factors = list(map(int, scales)) or resampling.whole_factors(old, new)
    # For some factors, such as 41, the float32 step is so short that a pixel is taken once more.
    return factors if factors and all(np.float32(1 / each) * each >= 1 for each in factors) else None


def _interpolation(name: str, steps_by_scale: bool) -> None:
    """The first version of these ops works its steps out from the sizes, even if it is given a scale."""

    @imports(name)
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
        axes = pixel_axes(x, FORMATS[count][data_format.endswith("C")])
        old, given = [size_of(x, axis) for axis in axes], size if listed_size is None else listed_size
        factors = scale if isinstance(scale, tuple) else (scale,)
        scales: list[Any] = []
        if given is None:
            scales = list(factors) if scale_tensor is None else floats(scale_tensor, "a scale")
        if scales and all(isinstance(each, Variable) or each > 0 for each in scales):
            scales *= count // len(scales)
            new = [scaled_size(*pair, FLOAT64) for pair in zip(old, scales, strict=True)]
        else:
            scales = []
            new = sizes((out_d, out_h, out_w)[-count:] if given is None else given, "the result's size")
        new = resampling.as_lengths(new, count, "the result's size")
        if interp_method == "nearest" and not align_corners and (repeats := _repeats(old, new, scales)):
            return apply("repeat_pixels", x, factors=resampling.for_every_axis(x, axes, repeats))
        centres = not align_corners and (align_mode == 0 or interp_method == "bicubic")
        steps = scales if steps_by_scale else []
        return _resized(x, axes, new, steps, interp_method, bool(align_corners), centres)


for _mode in get_args(Mode):
    _interpolation(f"{_mode}_interp", steps_by_scale=True)
    _interpolation(f"{_mode}_interp_v1", steps_by_scale=False)
