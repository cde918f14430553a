"""Reading images at computed positions. On a coordinate, pixel `i` has its centre at `i`."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from oarlock import tensor
from oarlock.arguments import Shape, Tensor, as_sequence, as_variable
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOAT64, FLOATS, INT64
from oarlock.graph.indexing import larger, sizes_of
from oarlock.graph.program import Variable
from oarlock.nn.functional.formats import as_sizes
from oarlock.nn.functional.resampling import as_real, column, cubic, numbers
from oarlock.tensor.elementwise import widened

__all__ = ["affine_grid", "grid_sample"]

# Beyond any image, and small enough that a float of any width converts to an integer.
_FAR = 2.0**40


class Neighbours(NamedTuple):
    """The pixels that each point interpolates along one axis, and their weights.

    Both have an extra last axis for those neighbours. A negative pixel reads 0.
    """

    pixels: Variable
    weights: Variable


def neighbours_of(coordinates: Variable, mode: str) -> Neighbours:
    centres = tensor.unsqueeze(tensor.clip(coordinates, -_FAR, _FAR), -1)
    if mode == "nearest":
        return Neighbours(tensor.round(centres).astype(INT64), tensor.ones_like(centres))
    below = apply("floor", centres).detach()
    if mode == "bilinear":
        offsets, rest = numbers(2), centres - below
        weights = tensor.where(offsets == 0, 1 - rest, rest)
    else:
        offsets = numbers(4) - 1
        weights = cubic(-0.75).weight(abs(centres - below - offsets.astype(centres.dtype)))
    return Neighbours(below.astype(INT64) + offsets, weights)


def zeros_outside(neighbours: Neighbours, size: Any) -> Neighbours:
    return neighbours._replace(pixels=tensor.where(neighbours.pixels < size, neighbours.pixels, -1))


def _edge_outside(neighbours: Neighbours, size: Any) -> Neighbours:
    return neighbours._replace(pixels=tensor.maximum(tensor.minimum(neighbours.pixels, size - 1), 0))


def _mirror_outside(neighbours: Neighbours, size: Any, repeats_edge: bool) -> Neighbours:
    period = larger(2 * size - 2 * (not repeats_edge), 1)
    phase = neighbours.pixels % period
    return neighbours._replace(pixels=tensor.minimum(phase, period - int(repeats_edge) - phase))


def weighted_pixels(x: Variable, images: Variable, axes: Sequence[Neighbours]) -> Variable:
    """The weighted pixels, as [points..., neighbours, channels]. `images` has each point's batch index."""
    rows, weights = tensor.unsqueeze(images, -1), full((1,), 1, axes[0].weights.dtype)
    for neighbours, size in zip(axes, sizes_of(x, 2), strict=True):
        outer, inner = tensor.unsqueeze(rows, -1), tensor.unsqueeze(neighbours.pixels, -2)
        rows = tensor.flatten(tensor.where((outer < 0) | (inner < 0), -1, outer * size + inner), -2)
        weights = tensor.flatten(tensor.unsqueeze(weights, -1) * tensor.unsqueeze(neighbours.weights, -2), -2)
    pixels = widened(apply("take_rows", tensor.flatten(tensor.moveaxis(x, 1, -1), 0, -2), rows))
    return pixels * cast_to(tensor.unsqueeze(weights, -1), pixels.dtype)


def affine_grid(
    theta: Tensor, out_shape: Shape, align_corners: bool = True, name: str | None = None
) -> Variable:
    """The grid for `grid_sample` that maps each pixel of a result of `out_shape` by its image's matrix.

    `theta` is [N, 2, 3] for a shape of [N, C, H, W], and [N, 3, 4] for [N, C, D, H, W].
    """
    theta = as_variable(theta, "theta")
    require_dtype(theta.meta, FLOATS, "theta")
    given = list(out_shape) if isinstance(out_shape, Variable) else as_sequence(out_shape)
    if len(given) not in (4, 5):
        raise ValueError(f"the size must be that of images with 4 or 5 axes, but it has {len(given)} numbers")
    shape = as_sizes(given, len(given), "out_shape")
    if isinstance(shape[0], int) and shape[0] == -1:
        shape[0] = size_of(theta, 0)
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


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
    name: str | None = None,
) -> Variable:
    """Reads [N, C, H, W] at the (x, y) of a grid of [N, rows, columns, 2], or volumes at (x, y, z).

    -1 and 1 are the centres of the outermost pixels with `align_corners`, and otherwise their outer edges.
    `mode` is "bilinear", "nearest" or "bicubic", and `padding_mode` is "zeros", "border" or "reflection".
    """
    x, grid = as_variable(x), as_variable(grid, "grid")
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"mode must be 'bilinear', 'nearest' or 'bicubic', but it is {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f"padding_mode must be 'zeros', 'border' or 'reflection', but it is {padding_mode!r}"
        )
    return sampled(x, grid, mode, padding_mode, bool(align_corners), reflects_first=True)


def sampled(
    x: Variable, grid: Variable, mode: str, padding_mode: str, align_corners: bool, reflects_first: bool
) -> Variable:
    """Paddle reflects a point and then rounds it, and ONNX rounds first. They differ between two pixels."""
    require_dtype(x.meta, FLOATS)
    require_dtype(grid.meta, FLOATS, "the grid")
    if x.ndim < 3 or grid.ndim != x.ndim:
        raise ValueError(
            f"the images and the grid need one rank of 3 or more, but are {x.meta} and {grid.meta}"
        )
    shape, rule = [size_of(x, 0), *sizes_of(grid, 1, -1), x.ndim - 2], "the grid must fit the images"
    grid = widened(apply("require_shape", grid, shape=shape, rule=rule))

    def along(axis: int, size: Any) -> Neighbours:
        shifted, length = grid[..., -1 - axis] + 1, full((), size, grid.dtype)
        coordinates = shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2
        if reflects_first and (mode, padding_mode, align_corners) == ("nearest", "reflection", False):
            coordinates = length - abs((coordinates + 0.5) % (2 * length) - length) - 0.5
        neighbours = neighbours_of(coordinates, mode)
        if padding_mode == "reflection":
            return _mirror_outside(neighbours, size, not align_corners)
        return (zeros_outside if padding_mode == "zeros" else _edge_outside)(neighbours, size)

    axes = [along(*each) for each in enumerate(sizes_of(x, 2))]
    terms = weighted_pixels(x, apply("positions", grid[..., 0], axis=0), axes)
    return cast_to(tensor.moveaxis(tensor.sum(terms, -2), -1, 1), x.dtype)


def aligned_regions(
    x: Variable,
    boxes: Variable,
    images: Variable,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    is_centred: bool,
    mode: Literal["avg", "max"] = "avg",
) -> Variable:
    """RoI align. `images` has each box's batch index, and a ratio of 0 takes a sample for each pixel.

    Works on [box, row of bins, column of bins, row of samples, column of samples].
    """
    output_height, output_width = output_size
    if x.ndim != 4 or min(output_height, output_width, sampling_ratio + 1) < 1:
        raise ValueError("it needs images with 4 axes, an output of 1 x 1 or more, and no negative ratio")
    rule = "there must be four coordinates and one image for each box"
    boxes = widened(apply("require_shape", boxes, shape=[size_of(images, 0), 4], rule=rule)) * spatial_scale

    def along(axis: int, bins: int) -> tuple[Neighbours, Variable]:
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
        pixels, weights = _edge_outside(neighbours_of(within, "bilinear"), size)
        reads = counts & (coordinates >= -1) & (coordinates <= full((), size, boxes.dtype))
        pixels, room = tensor.where(tensor.unsqueeze(reads, -1), pixels, -1), [1, 3] if axis else [2, 4]
        return Neighbours(pixels.unsqueeze(room), weights.unsqueeze(room)), counts.unsqueeze(room)

    (rows, row_counts), (columns, column_counts) = along(0, output_height), along(1, output_width)
    images = tensor.unsqueeze(apply("checked_index", images, x, axis=0), [1, 2, 3, 4])
    terms, counts = (
        weighted_pixels(x, images, [rows, columns]),
        tensor.unsqueeze(row_counts & column_counts, [-1, -1]),
    )
    total = tensor.sum(counts, [3, 4, 5])
    if mode == "avg":
        result = tensor.sum(terms, [3, 4, 5]) / cast_to(tensor.maximum(total, 1), terms.dtype)
    else:
        result = tensor.where(total > 0, tensor.max(tensor.where(counts, terms, -math.inf), [3, 4, 5]), 0)
    return cast_to(tensor.moveaxis(result, -1, 1), x.dtype)
