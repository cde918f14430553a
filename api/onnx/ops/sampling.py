"""Ops that read images at computed positions. On a coordinate, pixel `i` has its centre at `i`."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import FLOAT64, INT64
from oarlock.graph.indexing import sizes_of
from oarlock.graph.program import Variable
from oarlock.importing.images import with_bias
from oarlock.importing.shapes import entries, larger
from oarlock.nn.functional.resampling import as_real, column, cubic, numbers
from oarlock.onnx.ops.images import geometry_of, window_of
from oarlock.onnx.table import Ints, imports
from oarlock.tensor.elementwise import widened

# Beyond any image, and small enough that a float of any width converts to an integer.
_FAR = 2.0**40


class _Neighbours(NamedTuple):
    """The pixels that each point interpolates along one axis, and their weights.

    Both have an extra last axis for those neighbours. A negative pixel reads 0.
    """

    pixels: Variable
    weights: Variable


def _neighbours(coordinates: Variable, mode: str) -> _Neighbours:
    centres = tensor.unsqueeze(tensor.clip(coordinates, -_FAR, _FAR), -1)
    if mode == "nearest":
        return _Neighbours(tensor.round(centres).astype(INT64), tensor.ones_like(centres))
    below = apply("floor", centres).detach()
    if mode.endswith("linear"):
        offsets, rest = numbers(2), centres - below
        weights = tensor.where(offsets == 0, 1 - rest, rest)
    else:
        offsets = numbers(4) - 1
        weights = cubic(-0.75).weight(abs(centres - below - offsets.astype(centres.dtype)))
    return _Neighbours(below.astype(INT64) + offsets, weights)


def _zeros_outside(neighbours: _Neighbours, size: Any) -> _Neighbours:
    return neighbours._replace(pixels=tensor.where(neighbours.pixels < size, neighbours.pixels, -1))


def _edge_outside(neighbours: _Neighbours, size: Any) -> _Neighbours:
    return neighbours._replace(pixels=tensor.maximum(tensor.minimum(neighbours.pixels, size - 1), 0))


def _mirror_outside(neighbours: _Neighbours, size: Any, repeats_edge: bool) -> _Neighbours:
    period = larger(2 * size - 2 * (not repeats_edge), 1)
    phase = neighbours.pixels % period
    return neighbours._replace(pixels=tensor.minimum(phase, period - int(repeats_edge) - phase))


def _terms(x: Variable, images: Variable, axes: Sequence[_Neighbours]) -> Variable:
    """The weighted pixels, as [points..., neighbours, channels]. `images` has each point's batch index."""
    rows, weights = tensor.unsqueeze(images, -1), full((1,), 1, axes[0].weights.dtype)
    for neighbours, size in zip(axes, sizes_of(x, 2), strict=True):
        outer, inner = tensor.unsqueeze(rows, -1), tensor.unsqueeze(neighbours.pixels, -2)
        rows = tensor.flatten(tensor.where((outer < 0) | (inner < 0), -1, outer * size + inner), -2)
        weights = tensor.flatten(tensor.unsqueeze(weights, -1) * tensor.unsqueeze(neighbours.weights, -2), -2)
    pixels = widened(apply("take_rows", tensor.flatten(tensor.moveaxis(x, 1, -1), 0, -2), rows))
    return pixels * cast_to(tensor.unsqueeze(weights, -1), pixels.dtype)


@imports("AffineGrid")
def affine_grid(theta: Variable, size: Variable, *, align_corners: bool = False) -> Variable:
    if len(shape := entries(size, "a size")) not in (4, 5):
        raise ValueError(f"the size must be that of images with 4 or 5 axes, but it has {len(shape)} numbers")
    count, rule = len(shape) - 2, "there must be one matrix for each image"
    matrices = widened(apply("require_shape", theta, shape=[shape[0], count, count + 1], rule=rule))
    matrices = tensor.unsqueeze(matrices, [1] * count)
    grid = matrices[..., count]
    for axis, length in enumerate(shape[2:]):
        pixels = numbers(length, FLOAT64)
        line = (
            2 * pixels / as_real(larger(length - 1, 1))
            if align_corners
            else (2 * pixels + 1) / as_real(length)
        )
        line = tensor.unsqueeze(cast_to(line - 1, grid.dtype), [-1] * (count - axis))
        grid = grid + line * matrices[..., count - 1 - axis]
    return cast_to(grid, theta.dtype)


@imports("GridSample")
def grid_sample(
    x: Variable,
    grid: Variable,
    *,
    align_corners: bool = False,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Variable:
    if not tensor.is_floating_point(x):
        raise NotImplementedError(f"images of {x.dtype}")
    if x.ndim < 3 or grid.ndim != x.ndim:
        raise ValueError(
            f"the images and the grid need one rank of 3 or more, but are {x.meta} and {grid.meta}"
        )
    shape, rule = [size_of(x, 0), *sizes_of(grid, 1, -1), x.ndim - 2], "the grid must fit the images"
    grid = widened(apply("require_shape", grid, shape=shape, rule=rule))

    def along(axis: int, size: Any) -> _Neighbours:
        shifted, length = grid[..., -1 - axis] + 1, full((), size, grid.dtype)
        coordinates = shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2
        neighbours = _neighbours(coordinates, mode)
        if padding_mode == "reflection":
            return _mirror_outside(neighbours, size, not align_corners)
        return (_zeros_outside if padding_mode == "zeros" else _edge_outside)(neighbours, size)

    axes = [along(*each) for each in enumerate(sizes_of(x, 2))]
    terms = _terms(x, apply("positions", grid[..., 0], axis=0), axes)
    return cast_to(tensor.moveaxis(tensor.sum(terms, -2), -1, 1), x.dtype)


@imports("RoiAlign")
def roi_align(
    x: Variable,
    boxes: Variable,
    images: Variable,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Variable:
    """Works on [box, row of bins, column of bins, row of samples, column of samples]."""
    if x.ndim != 4 or min(output_height, output_width, sampling_ratio + 1) < 1:
        raise ValueError("it needs images with 4 axes, an output of 1 x 1 or more, and no negative ratio")
    rule = "there must be four coordinates and one image for each box"
    boxes = widened(apply("require_shape", boxes, shape=[size_of(images, 0), 4], rule=rule)) * spatial_scale
    is_centred = coordinate_transformation_mode == "half_pixel" or (
        coordinate_transformation_mode is None and opset >= 16
    )

    def along(axis: int, bins: int) -> tuple[_Neighbours, Variable]:
        """The samples along one axis, and a mask of those that count, since boxes differ in how many."""
        start, end = (tensor.unsqueeze(boxes[:, each - axis], [1, 2]) - is_centred / 2 for each in (1, 3))
        step = (end - start if is_centred else tensor.maximum(end - start, 1)) / bins
        count = full((), sampling_ratio, boxes.dtype) if sampling_ratio else apply("ceil", step).detach()
        most = sampling_ratio or tensor.concat([count.flatten(), tensor.ones([1], count.dtype)]).max()
        samples = numbers(most if isinstance(most, int) else most.astype(INT64), boxes.dtype)
        coordinates = start + column(numbers(bins, boxes.dtype)) * step
        coordinates = coordinates + (samples + 0.5) * step / tensor.maximum(count, 1)
        size, counts = size_of(x, 2 + axis), tensor.expand_as(samples < count, coordinates)
        within = tensor.minimum(tensor.maximum(coordinates, 0), full((), size - 1, boxes.dtype))
        pixels, weights = _edge_outside(_neighbours(within, "linear"), size)
        reads = counts & (coordinates >= -1) & (coordinates <= full((), size, boxes.dtype))
        pixels, room = tensor.where(tensor.unsqueeze(reads, -1), pixels, -1), [1, 3] if axis else [2, 4]
        return _Neighbours(pixels.unsqueeze(room), weights.unsqueeze(room)), counts.unsqueeze(room)

    (rows, row_counts), (columns, column_counts) = along(0, output_height), along(1, output_width)
    images = tensor.unsqueeze(apply("checked_index", images, x, axis=0), [1, 2, 3, 4])
    terms, counts = _terms(x, images, [rows, columns]), tensor.unsqueeze(row_counts & column_counts, [-1, -1])
    total = tensor.sum(counts, [3, 4, 5])
    if mode == "avg":
        result = tensor.sum(terms, [3, 4, 5]) / cast_to(tensor.maximum(total, 1), terms.dtype)
    else:
        result = tensor.where(total > 0, tensor.max(tensor.where(counts, terms, -math.inf), [3, 4, 5]), 0)
    return cast_to(tensor.moveaxis(result, -1, 1), x.dtype)


@imports("DeformConv")
def deform_conv(
    x: Variable,
    filter: Variable,
    offsets: Variable,
    bias: Variable | None = None,
    mask: Variable | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Variable:
    """Each offset group is sampled as an image of its own, at [kernel offsets..., output positions...]."""
    window = window_of(x, filter, kernel_shape)
    geometry, count, batch = geometry_of(window, strides, dilations, pads), len(window), size_of(x, 0)
    positions = [along.output_size(size) for along, size in zip(geometry, sizes_of(x, 2), strict=True)]

    def by_group(values: Variable, *inner: Any) -> Variable:
        shape = [batch, offset_group * math.prod(inner), *positions]
        rule = "there must be a value for each kernel element"
        values = apply("require_shape", widened(values), shape=shape, rule=rule)
        return tensor.flatten(tensor.unflatten(values, 1, [offset_group, *inner]), 0, 1)

    shifts, axes = by_group(offsets, *window, count), []
    for axis, (along, size) in enumerate(zip(geometry, sizes_of(x, 2), strict=True)):
        usual = along.pixels(positions[axis]) - along.margins(size)[0]
        usual = tensor.unsqueeze(usual, [1] * (count - 1) + [-1] * (count - 1 - axis))
        shift = apply("select", shifts, axis=1 + count, index=axis)
        axes.append(_zeros_outside(_neighbours(shift + usual.astype(shift.dtype), "linear"), size))
    images = tensor.flatten(tensor.unflatten(x, 1, [offset_group, -1]), 0, 1)
    patches = tensor.moveaxis(tensor.sum(_terms(images, apply("positions", shift, axis=0), axes), -2), -1, 1)
    if mask is not None:
        patches = patches * tensor.unsqueeze(by_group(mask, *window), 1)
    matrices = tensor.reshape(cast_to(patches, x.dtype), [batch, group, -1, math.prod(positions)])
    products = tensor.flatten(tensor.unflatten(filter, 0, [group, -1]), 2) @ matrices
    return with_bias(tensor.unflatten(tensor.flatten(products, 1, 2), 2, positions), bias)
