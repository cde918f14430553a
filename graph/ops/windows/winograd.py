"""Lowers 3 x 3 convolutions to Winograd calls. Images are [N, H, W, C], and filters [O, height, width, C].

Each function returns None if the back end has a better way.
"""

from dataclasses import replace

from oarlock.graph.ir.calls import WinogradConv, WinogradFilterGrad
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowGeometry
from oarlock.graph.ops.windows.patches import reversed_geometry
from oarlock.graph.sizes import Size, derive

# A filter's gradient with few channels is cut into partial sums, so that many threads can share it. Each has
# at least this many pixels, and this many for each output channel, to stay far smaller than the image.
_FEWEST_PIXELS, _FEWEST_PIXELS_FOR_A_CHANNEL = 2048, 32
# With more pairs of channels than this, the threads have enough to share without that.
_MOST_PAIRS_TO_CUT = 2**16


def _group(geometry: WindowGeometry, outputs: Size) -> int | None:
    """How many output channels to put side by side, if this is a convolution that the calls describe."""
    if not all(side.kernel_size == 3 and side.stride == side.dilation == 1 for side in geometry):
        return None
    return next((each for each in (16, 8) if isinstance(outputs, int) and outputs % each == 0), None)


def _convolved(
    loops: Loops, geometry: WindowGeometry, image: Strided, filter: Strided, is_flipped: bool
) -> Strided | None:
    outputs = filter.shape[0]
    if (group := _group(geometry, outputs)) is None:
        return None
    assert isinstance(outputs, int)
    grouped = filter.split_axis(0, outputs // group, group).take_axes([0, 4, 2, 3, 1])
    shape = (image.shape[0], geometry[0].output_size, geometry[1].output_size, outputs)
    call = WinogradConv(
        result=Buffer(shape, image.dtype),
        accumulator=image.dtype,
        image=image.as_if_copied(),
        filter=grouped.as_if_copied(),
        geometry=geometry,
        group=group,
        is_flipped=is_flipped,
    )
    if not loops.backend.supports(call):
        return None
    return loops.call(replace(call, image=loops.contiguous(image), filter=loops.contiguous(grouped)))


def winograd_convolution(
    loops: Loops, geometry: WindowGeometry, image: Strided, filter: Strided
) -> Strided | None:
    return _convolved(loops, geometry, image, filter, is_flipped=False)


def winograd_input_grad(
    loops: Loops, geometry: WindowGeometry, grad: Strided, filter: Strided
) -> Strided | None:
    if (backward := reversed_geometry(geometry)) is None:
        return None
    return _convolved(loops, backward, grad, filter.take_axes([3, 1, 2, 0]), is_flipped=True)


def _partial_sums(pixels: int, outputs: int) -> int:
    """A power of two, which most thread counts share evenly."""
    most = pixels // max(_FEWEST_PIXELS, _FEWEST_PIXELS_FOR_A_CHANNEL * outputs)
    return 1 << (max(1, most).bit_length() - 1)


def winograd_filter_grad(
    loops: Loops, geometry: WindowGeometry, image: Strided, grad: Strided
) -> Strided | None:
    (batch, rows, columns, outputs), inputs = grad.shape, image.shape[3]
    if (group := _group(geometry, outputs)) is None or not isinstance(inputs, int):
        return None
    assert isinstance(outputs, int)
    is_cut = inputs * outputs <= _MOST_PAIRS_TO_CUT
    parts = derive(_partial_sums, batch * rows * columns, outputs) if is_cut else 1
    call = WinogradFilterGrad(
        result=Buffer((parts, outputs // group, inputs, 3, 3, group), image.dtype),
        accumulator=image.dtype,
        image=image.as_if_copied(),
        grad=grad.as_if_copied(),
        geometry=geometry,
        group=group,
    )
    if not loops.backend.supports(call):
        return None
    sums = loops.call(replace(call, image=loops.contiguous(image), grad=loops.contiguous(grad)))
    by_output = loops.reduce("sum", sums, [0]).take_axes([1, 5, 2, 3, 4])
    return loops.reshape(by_output, (outputs, inputs, 3, 3)).take_axes([0, 2, 3, 1])
