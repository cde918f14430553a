"""Ops that read images at computed positions. On a coordinate, pixel `i` has its centre at `i`."""

import math
from typing import Any, Literal

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.indexing import sizes_of
from oarlock.graph.program import Variable
from oarlock.importing.shapes import entries
from oarlock.nn.functional import sampling
from oarlock.nn.functional.sampling import neighbours_of, weighted_pixels, zeros_outside
from oarlock.nn.functional.windows import with_bias
from oarlock.onnx.ops.images import geometry_of, window_of
from oarlock.onnx.table import Ints, imports
from oarlock.tensor.elementwise import widened


@imports("AffineGrid")
def affine_grid(theta: Variable, size: Variable, *, align_corners: bool = False) -> Variable:
    return sampling.affine_grid(theta, entries(size, "a size"), align_corners)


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
    our_mode = f"bi{mode}" if mode in ("linear", "cubic") else mode
    return sampling.sampled(x, grid, our_mode, padding_mode, align_corners, reflects_first=False)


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
    is_centred = coordinate_transformation_mode == "half_pixel" or (
        coordinate_transformation_mode is None and opset >= 16
    )
    size = (output_height, output_width)
    return sampling.aligned_regions(x, boxes, images, size, spatial_scale, sampling_ratio, is_centred, mode)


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
        axes.append(zeros_outside(neighbours_of(shift + usual.astype(shift.dtype), "bilinear"), size))
    images = tensor.flatten(tensor.unflatten(x, 1, [offset_group, -1]), 0, 1)
    patches = tensor.moveaxis(
        tensor.sum(weighted_pixels(images, apply("positions", shift, axis=0), axes), -2), -1, 1
    )
    if mask is not None:
        patches = patches * tensor.unsqueeze(by_group(mask, *window), 1)
    matrices = tensor.reshape(cast_to(patches, x.dtype), [batch, group, -1, math.prod(positions)])
    products = tensor.flatten(tensor.unflatten(filter, 0, [group, -1]), 2) @ matrices
    return with_bias(tensor.unflatten(tensor.flatten(products, 1, 2), 2, positions), bias)
