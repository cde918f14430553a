"""Lowers a convolution and its gradients to matmuls on views of the image's windows.

Images are [N, H, W, C], and filters [O, height, width, C / groups]. `shape` is that of the result.
"""

from dataclasses import replace

from oarlock.graph.dtypes import INT64, WIDE_FLOATS
from oarlock.graph.ir.calls import (
    Matmul,
    default_accumulator,
)
from oarlock.graph.ir.formula import constant
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowGeometry
from oarlock.graph.ops.matmul import lower_matmul
from oarlock.graph.ops.windows.convolution_sizes import Convolution
from oarlock.graph.ops.windows.patches import (
    WITHIN,
    Coverage,
    flipped,
    padded_shape,
    reversed_geometry,
    unpadded,
    windows,
    windows_of,
)
from oarlock.graph.sizes import Shape

# With fewer elements under a row of the kernel, a filter's gradient is better made by one matmul.
_FEWEST_IN_KERNEL_ROW = 96
# Within these limits, a filter's gradient for each image takes little memory beside the image itself.
_FEWEST_PIXELS_BY_IMAGE, _MOST_WEIGHTS_BY_IMAGE = 1024, 4096


def matmul_convolution(
    loops: Loops, sizes: Convolution, shape: Shape, x: Strided, filter: Strided
) -> Strided:
    patches, matrices = sizes.in_whole_steps(loops, x, filter)
    result = lower_matmul(loops, patches, matrices, row_axes=3)
    return loops.reshape(result.take_axes([1, 0, 2]), shape)


def _windows_tile_image(geometry: WindowGeometry) -> bool:
    """Whether every pixel of the padded image lies in exactly one window."""
    return all(
        side.dilation == 1
        and side.kernel_size == side.stride
        and side.output_size * side.kernel_size == side.extent
        for side in geometry
    )


def _matmul_into_windows(sizes: Convolution, canvas: Strided, grad: Strided, filter: Strided) -> Matmul:
    """The call whose target is the windows of `canvas`, the padded image. `filter` is contiguous."""
    columns = sizes.geometry[1]
    # The batch is [groups, kernel rows, kernel columns].
    windows_by_group = windows_of(canvas, sizes.geometry).split_axis(5, sizes.groups, sizes.group_inputs)
    target = windows_by_group.take_axes([5, 3, 4, 0, 1, 2, 6])
    weights = filter.split_axis(0, sizes.groups, sizes.group_outputs).take_axes([0, 2, 3, 1, 4])
    if sizes.groups == 1 and columns.dilation == 1:
        # A row of the window is then contiguous, so the kernel's columns join the matmul's.
        target, weights = (
            replace(
                each,
                shape=(*each.shape[:2], 1, *each.shape[3:-1], columns.kernel_size * sizes.group_inputs),
                strides=(*each.strides[:-1], 1),
            )
            for each in (target, weights)
        )
    by_group = grad.split_axis(3, sizes.groups, sizes.group_outputs).take_axes([3, None, None, 0, 1, 2, 4])
    return Matmul(
        result=canvas.buffer,
        accumulator=default_accumulator(grad.dtype),
        left=by_group.broadcast_to((*target.shape[:-1], sizes.group_outputs)),
        right=weights,
        row_axes=3,
        target=target,
        adds=not _windows_tile_image(sizes.geometry),
    )


def matmul_input_grad(
    loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
) -> Strided:
    backward = reversed_geometry(sizes.geometry)
    # If the result were smaller than the input, that convolution would multiply many zeros.
    if backward is not None and all(
        isinstance(gain := each.size - each.output_size, int) and gain >= 0 for each in backward
    ):
        under = (
            windows(loops, grad, backward)
            .split_axis(5, sizes.groups, sizes.group_outputs)
            .take_axes([5, 0, 1, 2, 3, 4, 6])
        )
        weights = flipped(filter).split_axis(0, sizes.groups, sizes.group_outputs).take_axes([0, 2, 3, 1, 4])
        matrices = loops.reshape(
            weights, (sizes.groups, sizes.kernel_area * sizes.group_outputs, sizes.group_inputs)
        )
        return loops.reshape(lower_matmul(loops, under, matrices, row_axes=3).take_axes([1, 0, 2]), shape)
    if (added := _added_to_windows(loops, sizes, shape, grad, filter)) is not None:
        return added
    # Otherwise every window's gradient is stored, and each pixel gathers from the windows that cover it.
    patches = lower_matmul(loops, sizes.result_matrices(loops, grad), sizes.filter_matrices(loops, filter))
    rows = loops.reshape(
        patches, (sizes.groups, sizes.batch, sizes.output_pixels * sizes.kernel_area, sizes.group_inputs)
    )
    index = Coverage(loops, sizes.geometry).numbered(
        lambda window, offset: window * constant(sizes.kernel_area, INT64) + offset
    )
    terms = loops.gather(
        rows.take_axes([1, None, None, None, None, 0, 3]),
        index.take_axes([*range(6), None]),
        sizes.group_inputs,
    )
    return loops.reshape(loops.reduce("sum", terms, WITHIN), shape)


def _added_to_windows(
    loops: Loops, sizes: Convolution, shape: Shape, grad: Strided, filter: Strided
) -> Strided | None:
    """Multiplies each output pixel's gradient by the filter, and adds that straight into its window.

    Returns None if the back end's matmul cannot write to a strided target.
    """
    geometry = sizes.geometry
    canvas = Buffer(padded_shape(shape, geometry), default_accumulator(grad.dtype)).whole()
    if not loops.backend.supports(_matmul_into_windows(sizes, canvas, grad, filter.as_if_copied())):
        return None
    if not _windows_tile_image(geometry):
        loops.assemble(canvas.buffer, [(loops.map(lambda: constant(0, canvas.dtype), shape=()), canvas)])
    loops.call(_matmul_into_windows(sizes, canvas, grad, loops.contiguous(filter)))
    return unpadded(canvas, geometry)


def _by_kernel_rows(loops: Loops, sizes: Convolution, by_offset: Strided, grad: Strided) -> Strided | None:
    """A wide filter's gradient as a matmul for each row of the kernel, if the back end takes that.

    The elements under such a row are adjacent, so the left operand is a plain transpose, which packs well.
    The result is the transpose of a row-major filter, and so is cheap to reorder too.
    """
    groups, height, width, inputs = by_offset.shape[:4]
    if groups != 1 or not isinstance(length := width * inputs, int) or length < _FEWEST_IN_KERNEL_ROW:
        return None
    slopes = sizes.result_matrices(loops, grad)
    result = Buffer((inputs, height, width, sizes.group_outputs), default_accumulator(grad.dtype))
    call = Matmul(
        result=result,
        accumulator=result.dtype,
        left=by_offset.take_axes(range(1, 7)),
        right=slopes.broadcast_to((height, *slopes.shape[1:])),
        row_axes=2,
        target=result.whole().take_axes([1, 2, 0, 3]),
    )
    if sizes.kernel_area == 1 or not loops.backend.supports(call):
        return None
    return loops.call(call).take_axes([3, 1, 2, 0])


def _by_images(loops: Loops, sizes: Convolution, by_offset: Strided, grad: Strided) -> Strided | None:
    """A small filter's gradient as the sum of a matmul for each image, if the images are large.

    One matmul would have too few tiles for the threads, and each of those would read most of both operands.
    """
    pixels, weights = sizes.output_pixels, sizes.kernel_area * sizes.group_inputs * sizes.group_outputs
    if not (isinstance(pixels, int) and isinstance(weights, int)) or grad.dtype not in WIDE_FLOATS:
        return None
    if pixels < _FEWEST_PIXELS_BY_IMAGE or weights > _MOST_WEIGHTS_BY_IMAGE:
        return None
    slopes = sizes.result_matrices(loops, grad).split_axis(1, sizes.batch, pixels).take_axes([1, 0, 2, 3])
    each = lower_matmul(loops, by_offset.take_axes([4, 0, 1, 2, 3, 5, 6]), slopes, row_axes=3)
    return loops.reduce("sum", each, [0]).take_axes([1, 3, 2])


def matmul_filter_grad(loops: Loops, sizes: Convolution, shape: Shape, x: Strided, grad: Strided) -> Strided:
    by_offset = sizes.patches(loops, x).take_axes([0, 4, 5, 6, 1, 2, 3])
    if (by_images := _by_images(loops, sizes, by_offset, grad)) is not None:
        return loops.reshape(by_images, shape)
    if (by_rows := _by_kernel_rows(loops, sizes, by_offset, grad)) is not None:
        return by_rows
    return loops.reshape(
        lower_matmul(loops, by_offset, sizes.result_matrices(loops, grad), row_axes=3).take_axes([0, 2, 1]),
        shape,
    )
