"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import BYTES, FLOAT32, INT64
from oarlock.graph.indexing import larger, sizes_of, smaller
from oarlock.graph.program import Variable
from oarlock.importing.shapes import entries, is_exactly
from oarlock.nn.functional.windows import (
    AxisGeometry,
    convolved,
    first_maxima,
    overlapped,
    pooled,
    transposed,
    with_bias,
)
from oarlock.onnx.table import Ints, imports
from oarlock.tensor.elementwise import widened

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _one_each(given: Ints, count: int, least: int, what: str) -> Ints:
    if given and (len(given) != count or min(given) < least):
        raise ValueError(f"{what} must be {count} numbers of at least {least}, but they are {list(given)}")
    return given or (least,) * count


def geometry_of(
    window: Sequence[Any], strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad = "NOTSET"
) -> list[AxisGeometry]:
    count = len(window)
    pads = _one_each(pads, 2 * count, 0, "pads")
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise ValueError(f"it has both pads and auto_pad = {auto_pad}")
    steps = zip(
        _one_each(strides, count, 1, "strides"), _one_each(dilations, count, 1, "dilations"), strict=True
    )
    same: Any = auto_pad if auto_pad.startswith("SAME") else None
    return [
        AxisGeometry(window[axis], *each, same or (pads[axis], pads[count + axis]))
        for axis, each in enumerate(steps)
    ]


def _pixel_axes(x: Variable) -> Ints:
    if x.ndim < 3:
        raise ValueError(f"a batch of images must have at least 3 axes, but it is {x.meta}")
    return tuple(range(2, x.ndim))


def _window(x: Variable, kernel_shape: Ints) -> Ints:
    return _one_each(kernel_shape, len(_pixel_axes(x)), 1, "kernel_shape")


def window_of(x: Variable, filter: Variable, kernel_shape: Ints) -> Sequence[Any]:
    if filter.ndim != len(_window(x, kernel_shape)) + 2 or any(
        size not in (kernel_size, -1)
        for size, kernel_size in zip(filter.shape[2:], kernel_shape, strict=False)
    ):
        raise ValueError(f"the filter {filter.meta} does not fit the input {x.meta}, or its kernel_shape")
    return kernel_shape or sizes_of(filter, 2)


@imports("Conv")
def conv(
    x: Variable,
    filter: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    geometry = geometry_of(window_of(x, filter, kernel_shape), strides, dilations, pads, auto_pad)
    return with_bias(convolved(x, filter, geometry, group), bias)


@imports("ConvTranspose")
def conv_transpose(
    x: Variable,
    filter: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    geometry = geometry_of(window_of(x, filter, kernel_shape), strides, dilations, pads, auto_pad)
    extras = _one_each(output_padding, len(geometry), 0, "output_padding")
    # Some exporters list the batch and the channels too.
    wanted = output_shape[2:] if len(output_shape) == x.ndim else output_shape
    wanted = wanted and _one_each(wanted, len(geometry), 1, "output_shape")

    def cuts(axis: int, along: AxisGeometry) -> tuple[Any, Any]:
        if wanted:
            total = (size_of(x, 2 + axis) - 1) * along.stride + along.span + extras[axis] - wanted[axis]
        elif isinstance(along.pads, str):
            total = along.span + extras[axis] - along.stride
        else:
            return along.pads[0], along.pads[1] - extras[axis]
        before = (larger(total, 0) + int(auto_pad != "SAME_UPPER")) // 2
        return before, total - before - extras[axis]

    geometry = [along._replace(pads=cuts(axis, along)) for axis, along in enumerate(geometry)]
    return with_bias(transposed(x, filter, geometry, group), bias)


def _without_windows(x: Variable, geometry: Sequence[AxisGeometry], ceil_mode: bool) -> Variable | None:
    """The empty result of pooling, if the standard's formula is known to give an axis no window."""
    counts = []
    for along, size in zip(geometry, sizes_of(x, 2), strict=True):
        count = along.output_size(size)
        if ceil_mode and isinstance(along.pads, tuple):
            # Rounding up adds no window that starts beyond the image.
            count = smaller(
                along.output_size(size + along.stride - 1), (along.pads[0] + size - 1) // along.stride + 1
            )
        counts.append(count)
    if not any(is_exactly(count, 0) for count in counts):
        return None
    return full([*sizes_of(x, 0, 2), *counts], 0, x.dtype)


@imports("MaxPool")
def max_pool(
    x: Variable,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: bool = False,
    strides: Ints = (),
    outputs: int,
) -> list[Variable]:
    geometry = geometry_of(_window(x, kernel_shape), strides, dilations, pads, auto_pad)
    if (empty := _without_windows(x, geometry, ceil_mode)) is not None:
        return [empty, empty.astype(INT64)]
    maxima = pooled("max_pool2d", x, geometry, ceil_mode)
    if outputs < 2:
        return [maxima]
    images = x.astype(FLOAT32) if x.dtype in BYTES else x
    pixels, sizes = first_maxima(images, geometry, ceil_mode), sizes_of(x, 2)
    # The indices count through all the channels of all the images.
    index = apply("positions", x, axis=0) * size_of(x, 1) + apply("positions", x, axis=1)
    if not storage_order:
        return [maxima, index * math.prod(sizes) + pixels]
    for size in reversed(sizes):
        index, pixels = index * size + pixels % size, pixels // size
    return [maxima, index]


@imports("AveragePool")
def average_pool(
    x: Variable,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    geometry = geometry_of(_window(x, kernel_shape), strides, dilations, pads, auto_pad)
    if (empty := _without_windows(x, geometry, ceil_mode)) is not None:
        return empty
    if ceil_mode and count_include_pad and max(dilations, default=1) > 1:
        # Only in this case do the standard's test and evaluator count window elements beyond the padding.
        totals = pooled("avg_pool2d", widened(x), geometry, ceil_mode, exclusive=False, divisor=1.0)
        return cast_to(totals / math.prod(kernel_shape), x.dtype)
    return pooled("avg_pool2d", x, geometry, ceil_mode, exclusive=not count_include_pad, divisor=None)


def _powers(x: Variable, p: int) -> Variable:
    if p < 1:
        raise ValueError(f"p must be at least 1, but it is {p}")
    return abs(widened(x)) ** p


def _root(totals: Variable, p: int) -> Variable:
    """With a gradient of 0 at 0, and not NaN."""
    return tensor.where(totals == 0, 0, tensor.where(totals == 0, 1, totals) ** (1 / p))


@imports("LpPool")
def lp_pool(
    x: Variable,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    geometry = geometry_of(_window(x, kernel_shape), strides, dilations, pads, auto_pad)
    if (empty := _without_windows(x, geometry, ceil_mode)) is not None:
        return empty
    totals = pooled("avg_pool2d", _powers(x, p), geometry, ceil_mode, exclusive=False, divisor=1.0)
    return cast_to(_root(totals, p), x.dtype)


@imports("GlobalAveragePool")
def global_average_pool(x: Variable) -> Variable:
    return apply("mean", x, axes=_pixel_axes(x), keepdim=True)


@imports("GlobalMaxPool")
def global_max_pool(x: Variable) -> Variable:
    return tensor.max(x, _pixel_axes(x), keepdim=True)


@imports("GlobalLpPool")
def global_lp_pool(x: Variable, *, p: int = 2) -> Variable:
    return cast_to(_root(tensor.sum(_powers(x, p), _pixel_axes(x), keepdim=True), p), x.dtype)


@imports("MaxUnpool")
def max_unpool(
    x: Variable,
    index: Variable,
    output_shape: Variable | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    geometry = geometry_of(_window(x, kernel_shape), strides, (), pads)
    if output_shape is not None:
        shape = entries(output_shape, "an output shape")
    else:
        shape = sizes_of(x, 0, 2) + [
            (positions - 1) * along.stride + along.span - sum(along.margins(None))
            for along, positions in zip(geometry, sizes_of(x, 2), strict=True)
        ]
    zeros = full(shape, 0, x.dtype)
    flat = apply("put_along_axis", *map(tensor.flatten, (zeros, index, x)), axis=0)
    return tensor.view_as(flat, zeros)


@imports("Col2Im")
def col2im(
    columns: Variable,
    image_shape: Variable,
    block_shape: Variable,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    sizes, window = entries(image_shape, "an image shape"), entries(block_shape, "a block shape")
    if columns.ndim != 3 or len(sizes) != len(window):
        raise ValueError("it needs an input with 3 axes, and a block with as many axes as the image")
    geometry = geometry_of(window, strides, dilations, pads)
    positions = [along.output_size(size) for along, size in zip(geometry, sizes, strict=True)]
    result = tensor.unflatten(tensor.unflatten(columns, 2, positions), 1, [-1, *window])
    for axis, (along, size) in enumerate(zip(geometry, sizes, strict=True), 2):
        result = overlapped(tensor.moveaxis(result, 2 + len(window), axis + 1), axis, along, size)
    return result
