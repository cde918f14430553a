"""Loops that go from an image to its windows, and back. Here images are [N, H, W, C]."""

from collections.abc import Callable

from oarlock.graph.dtypes import INT64
from oarlock.graph.ir.formula import Expression, call, constant, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowAxis, WindowGeometry
from oarlock.graph.layouts import FROM_CHANNELS_LAST
from oarlock.graph.sizes import Shape, Size, floor_divide

# The two axes of `windows` and of `Coverage` that are reduced.
WITHIN = (3, 4)


def padded_shape(image: Shape, geometry: WindowGeometry) -> Shape:
    """The shape of an image with its padding."""
    return image[0], geometry[0].extent, geometry[1].extent, image[3]


def unpadded(canvas: Strided, geometry: WindowGeometry) -> Strided:
    """The image within its padding."""
    rows, columns = geometry
    return canvas.sliced(1, rows.before, rows.size).sliced(2, columns.before, columns.size)


def _margins(canvas: Strided, geometry: WindowGeometry) -> list[Strided]:
    """Views that cover all of the canvas but the image. A new first axis pairs two that are equally wide."""
    margins = []
    for axis, side in enumerate(geometry, 1):
        start, after = side.before + side.size, side.after + side.overhang
        first, last = canvas.sliced(axis, 0, side.before), canvas.sliced(axis, start, after)
        if side.before == after:
            both = Strided(
                canvas.buffer, (2, *first.shape), (start * canvas.strides[axis], *first.strides), first.offset
            )
            margins.append(both)
        else:
            margins += [each.take_axes([None, 0, 1, 2, 3]) for each in (first, last)]
    return [margin for margin in margins if 0 not in margin.shape]


def padded(loops: Loops, image: Strided, geometry: WindowGeometry, fill: float | Strided = 0) -> Strided:
    """A copy of the image with `fill` in its padding, or the image itself if it has no padding."""
    if all(side.extent == side.size for side in geometry):
        return image
    rows, columns = geometry
    # An image that is stored channel by channel is padded in that layout.
    order = FROM_CHANNELS_LAST if image.strides[2] == 1 and image.shape[3] != 1 else (0, 1, 2, 3)
    shape = (image.shape[0], rows.extent, columns.extent, image.shape[3])
    memory = Buffer(tuple(shape[axis] for axis in order), image.dtype)
    canvas = memory.whole().take_axes([order.index(axis) for axis in range(4)])
    filler = fill if isinstance(fill, Strided) else loops.map(lambda: constant(fill, image.dtype), shape=())
    pieces = [
        (filler, margin.take_axes([0, *(axis + 1 for axis in order)]))
        for margin in _margins(canvas, geometry)
    ]
    loops.assemble(memory, [*pieces, (image.take_axes(order), unpadded(canvas, geometry).take_axes(order))])
    return canvas


def windows(loops: Loops, image: Strided, geometry: WindowGeometry, fill: float = 0) -> Strided:
    """A view, [N, output rows, output columns, kernel rows, kernel columns, C], of the padded image."""
    return windows_of(padded(loops, image, geometry, fill), geometry)


def windows_of(canvas: Strided, geometry: WindowGeometry) -> Strided:
    """Like `windows`, for an image that is already padded."""
    rows, columns = geometry
    per_image, down, across, per_channel = canvas.strides
    return Strided(
        canvas.buffer,
        (
            canvas.shape[0],
            rows.output_size,
            columns.output_size,
            rows.kernel_size,
            columns.kernel_size,
            canvas.shape[3],
        ),
        (
            per_image,
            down * rows.stride,
            across * columns.stride,
            down * rows.dilation,
            across * columns.dilation,
            per_channel,
        ),
        canvas.offset,
    )


def reversed_geometry(geometry: WindowGeometry) -> WindowGeometry | None:
    """The geometry of the convolution over the output's gradient that gives the input's, if there is one.

    That needs a stride of 1, and paddings that are numbers smaller than the window.
    """
    backward = []
    for side in geometry:
        before, after = (side.span - 1 - each for each in (side.before, side.after))
        if (
            side.stride != 1
            or not (isinstance(before, int) and isinstance(after, int))
            or min(before, after) < 0
        ):
            return None
        backward.append(
            WindowAxis(side.output_size, side.kernel_size, 1, side.dilation, before, after, side.size)
        )
    return backward[0], backward[1]


def flipped(filter: Strided) -> Strided:
    """An [O, height, width, group inputs] filter rotated by 180 degrees."""
    _, height, width, _ = filter.shape
    return filter.sliced(1, height - 1, height, -1).sliced(2, width - 1, width, -1)


class Coverage:
    """For each pixel, the few windows that may cover it: [1, H, W, candidates down, candidates across, 1].

    Gradients gather from those windows. Adding each window into the image would not run in parallel.
    """

    def __init__(self, loops: Loops, geometry: WindowGeometry) -> None:
        self._loops, self._geometry = loops, geometry
        rows, columns = (_candidates(loops, side) for side in geometry)
        self._tables = [
            *(table.take_axes([None, 0, None, 1, None, None]) for table in rows),
            *(table.take_axes([None, None, 0, None, 1, None]) for table in columns),
        ]

    def numbered(self, number: Callable[[Expression, Expression], Expression]) -> Strided:
        """`number(window, offset)` for each candidate, or -1 if it misses the pixel.

        `window` is the output position and `offset` the kernel's element on the pixel, both in row-major
        order.
        """
        columns = self._geometry[1]

        def formula(row: Expression, down: Expression, column: Expression, across: Expression) -> Expression:
            window = row * constant(columns.output_size, INT64) + column
            offset = down * constant(columns.kernel_size, INT64) + across
            return where((row >= 0) & (column >= 0), number(window, offset), -1)

        return self._loops.map(formula, *self._tables)


def gathered(loops: Loops, grid: Strided, numbers: Strided) -> Strided:
    """The cells of an [N, rows, columns, C] grid that `Coverage.numbered` lists, and zero for -1."""
    batch, rows, columns, channels = grid.shape
    flat = loops.reshape(grid, (batch, rows * columns, channels))
    return loops.gather(flat.take_axes([0, None, None, None, None, 2]), numbers, flat.strides[1])


def _candidates(loops: Loops, side: WindowAxis) -> tuple[Strided, Strided]:
    """Two [pixel, candidate] tables: the output position (-1 for a miss), and the offset in the kernel."""
    # Without dilation only every `stride`th offset can lie on a given pixel, so windows that do not overlap
    # have one candidate.
    skips = side.dilation == 1
    count: Size = floor_divide(side.kernel_size + side.stride - 1, side.stride) if skips else side.kernel_size
    before, kernel_size, output_size = (
        constant(size, INT64) for size in (side.before, side.kernel_size, side.output_size)
    )

    def offset(pixel: Expression, candidate: Expression) -> Expression:
        return call("modulus", pixel + before, side.stride) + candidate * side.stride if skips else candidate

    def window(pixel: Expression, candidate: Expression) -> Expression:
        own = offset(pixel, candidate)
        start = pixel + before - own * side.dilation
        number = call("quotient", start, side.stride)
        covers = (
            (own < kernel_size) & (start >= 0) & (number * side.stride).equals(start) & (number < output_size)
        )
        return where(covers, number, -1)

    pixels = loops.map(position, shape=(side.size,)).take_axes([0, None])
    candidates = loops.map(position, shape=(count,))
    return loops.map(window, pixels, candidates), loops.map(offset, pixels, candidates)
