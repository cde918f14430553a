"""Loops that go from an image to its windows, and back. Here images are [N, H, W, C]."""

from collections.abc import Callable

from oarlock.graph.dtypes import INT64
from oarlock.graph.ir.formula import Expression, call, constant, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import FROM_CHANNELS_LAST
from oarlock.graph.ops.windows.geometry import Sweep, Sweeps
from oarlock.graph.sizes import Size, floor_divide

# The axes of `windows` and `Coverage` that are summed or searched.
WITHIN = (3, 4)


def unpadded(canvas: Strided, sweeps: Sweeps) -> Strided:
    """The image within its padding."""
    rows, columns = sweeps
    return canvas.sliced(1, rows.before, rows.size).sliced(2, columns.before, columns.size)


def _margins(canvas: Strided, sweeps: Sweeps) -> list[Strided]:
    """Views that cover all of the canvas but the image. A new first axis pairs two that are equally wide."""
    margins = []
    for axis, sweep in enumerate(sweeps, 1):
        start, after = sweep.before + sweep.size, sweep.after + sweep.overhang
        first, last = canvas.sliced(axis, 0, sweep.before), canvas.sliced(axis, start, after)
        if sweep.before == after:
            both = Strided(
                canvas.buffer, (2, *first.shape), (start * canvas.strides[axis], *first.strides), first.offset
            )
            margins.append(both)
        else:
            margins += [each.take_axes([None, 0, 1, 2, 3]) for each in (first, last)]
    return [margin for margin in margins if 0 not in margin.shape]


def padded(loops: Loops, image: Strided, sweeps: Sweeps, fill: float = 0) -> Strided:
    if all(sweep.extent == sweep.size for sweep in sweeps):
        return image
    rows, columns = sweeps
    # An image that lies channel by channel is padded that way.
    order = FROM_CHANNELS_LAST if image.strides[2] == 1 and image.shape[3] != 1 else (0, 1, 2, 3)
    shape = (image.shape[0], rows.extent, columns.extent, image.shape[3])
    memory = Buffer(tuple(shape[axis] for axis in order), image.dtype)
    canvas = memory.whole().take_axes([order.index(axis) for axis in range(4)])
    filler = loops.map(lambda: constant(fill, image.dtype), shape=())
    pieces = [
        (filler, margin.take_axes([0, *(axis + 1 for axis in order)])) for margin in _margins(canvas, sweeps)
    ]
    loops.assemble(memory, [*pieces, (image.take_axes(order), unpadded(canvas, sweeps).take_axes(order))])
    return canvas


def windows(loops: Loops, image: Strided, sweeps: Sweeps, fill: float = 0) -> Strided:
    """A view, [N, stops down, stops across, taps down, taps across, C], of the padded image."""
    return windows_of(padded(loops, image, sweeps, fill), sweeps)


def windows_of(canvas: Strided, sweeps: Sweeps) -> Strided:
    rows, columns = sweeps
    per_image, down, across, per_channel = canvas.strides
    return Strided(
        canvas.buffer,
        (canvas.shape[0], rows.stops, columns.stops, rows.taps, columns.taps, canvas.shape[3]),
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


class Coverage:
    """For each pixel, the few windows that may cover it: [1, H, W, candidates down, candidates across, 1].

    Gradients gather from those windows. Adding each window into the image would not run in parallel.
    """

    def __init__(self, loops: Loops, sweeps: Sweeps) -> None:
        self._loops, self._sweeps = loops, sweeps
        rows, columns = (_candidates(loops, sweep) for sweep in sweeps)
        self._tables = [
            *(table.take_axes([None, 0, None, 1, None, None]) for table in rows),
            *(table.take_axes([None, None, 0, None, 1, None]) for table in columns),
        ]

    def numbered(self, number: Callable[[Expression, Expression], Expression]) -> Strided:
        """`number(stop, tap)`, each counted row by row, or -1 for a candidate that misses the pixel."""
        columns = self._sweeps[1]

        def formula(row: Expression, down: Expression, column: Expression, across: Expression) -> Expression:
            stop = row * constant(columns.stops, INT64) + column
            tap = down * constant(columns.taps, INT64) + across
            return where((row >= 0) & (column >= 0), number(stop, tap), -1)

        return self._loops.map(formula, *self._tables)


def gathered(loops: Loops, grid: Strided, numbers: Strided) -> Strided:
    """The cells of an [N, rows, columns, C] grid that `Coverage.numbered` lists, and zero for -1."""
    batch, rows, columns, channels = grid.shape
    flat = loops.reshape(grid, (batch, rows * columns, channels))
    return loops.gather(flat.take_axes([0, None, None, None, None, 2]), numbers, flat.strides[1])


def _candidates(loops: Loops, sweep: Sweep) -> tuple[Strided, Strided]:
    """[pixel, candidate] tables of the stop, or -1, and of the tap that lies on the pixel."""
    # Without dilation only every `stride`th tap can, so windows that do not overlap have one candidate.
    skips = sweep.dilation == 1
    count: Size = floor_divide(sweep.taps + sweep.stride - 1, sweep.stride) if skips else sweep.taps
    before, taps, stops = (constant(size, INT64) for size in (sweep.before, sweep.taps, sweep.stops))

    def tap(pixel: Expression, candidate: Expression) -> Expression:
        return (
            call("modulus", pixel + before, sweep.stride) + candidate * sweep.stride if skips else candidate
        )

    def stop(pixel: Expression, candidate: Expression) -> Expression:
        own = tap(pixel, candidate)
        start = pixel + before - own * sweep.dilation
        number = call("quotient", start, sweep.stride)
        covers = (own < taps) & (start >= 0) & (number * sweep.stride).equals(start) & (number < stops)
        return where(covers, number, -1)

    pixels = loops.map(position, shape=(sweep.size,)).take_axes([0, None])
    candidates = loops.map(position, shape=(count,))
    return loops.map(stop, pixels, candidates), loops.map(tap, pixels, candidates)
