"""Lowers a depthwise convolution and its gradients, to calls if the back end has them and otherwise to loops.

Images are [N, H, W, C], and filters [C, height, width, 1].
"""

import operator
from collections.abc import Sequence
from dataclasses import replace

from oarlock.graph.ir.calls import DepthwiseConv, DepthwiseFilterGrad, default_accumulator
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowGeometry
from oarlock.graph.ops.windows.patches import WITHIN, Coverage, flipped, gathered, reversed_geometry, windows
from oarlock.graph.sizes import floor_divide

# Each partial sum of a filter's gradient covers about this many pixels, or more if that takes as much memory.
_PARTIAL_PIXELS, _PIXELS_FOR_A_WEIGHT = 256, 16


def _channels_innermost(loops: Loops, filter: Strided) -> Strided:
    return loops.contiguous(filter.take_axes([1, 2, 0]))


def _summed(loops: Loops, left: Strided, right: Strided, axes: Sequence[int]) -> Strided:
    return loops.reduce("sum", loops.map(operator.mul, left, right), axes)


def _with_adjacent_channels(loops: Loops, image: Strided) -> Strided:
    return image if image.strides[3] == 1 else loops.contiguous(image)


def depthwise_call(
    loops: Loops, geometry: WindowGeometry, image: Strided, filter: Strided, is_transposed: bool
) -> Strided | None:
    """The convolution or its input's gradient, or None if the back end has no kernel for it."""
    sizes = (side.size if is_transposed else side.output_size for side in geometry)
    call = DepthwiseConv(
        result=Buffer((image.shape[0], *sizes, image.shape[3]), image.dtype),
        accumulator=default_accumulator(image.dtype),
        image=image.as_if_copied(),
        weights=filter.take_axes([1, 2, 0]).as_if_copied(),
        geometry=geometry,
        is_transposed=is_transposed,
    )
    if not loops.backend.supports(call):
        return None
    weights = _channels_innermost(loops, filter)
    return loops.call(replace(call, image=_with_adjacent_channels(loops, image), weights=weights))


def depthwise_convolution(loops: Loops, geometry: WindowGeometry, image: Strided, filter: Strided) -> Strided:
    if (result := depthwise_call(loops, geometry, image, filter, is_transposed=False)) is not None:
        return result
    weights = _channels_innermost(loops, filter)
    return _summed(loops, windows(loops, image, geometry), weights, WITHIN).take_axes([0, 1, 2, 5])


def depthwise_input_grad(loops: Loops, geometry: WindowGeometry, grad: Strided, filter: Strided) -> Strided:
    if (result := depthwise_call(loops, geometry, grad, filter, is_transposed=True)) is not None:
        return result
    if (backward := reversed_geometry(geometry)) is not None:
        return depthwise_convolution(loops, backward, grad, flipped(filter))
    coverage = Coverage(loops, geometry)
    slopes = gathered(loops, grad, coverage.numbered(lambda window, _: window))
    # Repeated for each image, so that both gathers have the shape of the sum and fuse with it.
    weights = _channels_innermost(loops, filter).broadcast_to(
        (grad.shape[0], *filter.shape[1:3], filter.shape[0])
    )
    met = gathered(loops, weights, coverage.numbered(lambda _, offset: offset))
    return _summed(loops, slopes, met, WITHIN).take_axes([0, 1, 2, 5])


def depthwise_filter_grad(loops: Loops, geometry: WindowGeometry, image: Strided, grad: Strided) -> Strided:
    (batch, rows, columns, channels), kernel_size = grad.shape, [side.kernel_size for side in geometry]
    area = kernel_size[0] * kernel_size[1]
    part_pixels = max(_PARTIAL_PIXELS, _PIXELS_FOR_A_WEIGHT * area) if isinstance(area, int) else 1
    parts = floor_divide(batch * rows * columns + part_pixels - 1, part_pixels)
    call = DepthwiseFilterGrad(
        result=Buffer((parts, *kernel_size, channels), image.dtype),
        accumulator=default_accumulator(image.dtype),
        image=image.as_if_copied(),
        grad=grad.as_if_copied(),
        geometry=geometry,
    )
    if loops.backend.supports(call):
        call = replace(call, image=_with_adjacent_channels(loops, image), grad=loops.contiguous(grad))
        return loops.reduce("sum", loops.call(call), [0]).take_axes([3, 1, 2, 0])
    slopes = grad.take_axes([0, 1, 2, None, None, 3])
    return _summed(loops, windows(loops, image, geometry), slopes, (0, 1, 2)).take_axes([5, 3, 4, None])
