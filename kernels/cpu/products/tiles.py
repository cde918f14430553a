"""The innermost loops: a few rows times the panels of a block."""

from typing import NamedTuple

from oarlock.graph.dtypes import DType
from oarlock.graph.sizes import Size
from oarlock.kernels.cpu.builder import WORD, Function, Module, Value, Variable
from oarlock.kernels.cpu.target import Target
from oarlock.kernels.cpu.tasks import ceiling

MOST_ROWS = 8


class Tile(NamedTuple):
    """The sums that are held in registers: `rows` by `vectors` of `lanes`."""

    rows: int
    vectors: int
    lanes: int
    dtype: DType

    @staticmethod
    def of(target: Target, dtype: DType, columns: Size) -> "Tile":
        """The target's first tile, unless another wastes clearly less on a result this narrow."""
        tiles = [Tile(*shape, target.vector_bytes // dtype.itemsize, dtype) for shape in target.tiles]
        if not isinstance(columns, int):
            return tiles[0]
        return min(
            tiles,
            key=lambda tile: ceiling(columns, tile.columns) * tile.columns * (1 if tile is tiles[0] else 1.2),
        )

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def short(self) -> "Tile":
        """For the last rows. It still has enough sums to keep the multipliers busy."""
        return self._replace(rows=4) if self.rows == 6 else self


def write_tiles(tile: Tile) -> Module:
    """Step k of row i is at `left + rows[i] + depths[k]`, and the row goes to `result + targets[i]`.

    Meanwhile it prefetches from `ahead`, which moves on by `stride` at each step and is returned.
    """
    module = Module()
    function = Function(module, "kernel", 12)
    left, rows, depths, panels, result, targets, height, width, length, adds, first_ahead, stride = (
        function.parameters
    )
    dtype, lanes, size = tile.dtype, tile.lanes, tile.dtype.itemsize
    row_bytes, offsets = tile.columns * size, range(0, tile.columns * size, lanes * size)
    # Rows past the edge repeat the last one, so that nothing outside the operand is read.
    starts = [left + function.load(rows + (height - 1).at_most(row) * WORD) for row in range(tile.rows)]
    spill, ahead = function.stack_memory(tile.rows * row_bytes), Variable(first_ahead)

    def finish(address: Value, total: Value) -> None:
        function.store(address, total + function.load(address, dtype, total.lanes))

    with function.loop(0, width, tile.columns) as column:
        panel, corner = Variable(panels + column * length * size), result + column * size
        sums = [[Variable(function.constant(0, dtype, lanes)) for _ in offsets] for _ in starts]
        with function.loop(depths, depths + length * WORD, WORD) as entry:
            depth, across = (
                function.load(entry),
                [function.load(panel.value + each, dtype, lanes) for each in offsets],
            )
            for start, totals in zip(starts, sums, strict=True):
                factor = function.load(start + depth, dtype).spread(lanes)
                for total, vector in zip(totals, across, strict=True):
                    total.value = vector.times_plus(factor, total.value)
            panel.value += row_bytes
            function.prefetch(ahead.value)
            ahead.value += stride
        for is_whole in function.either(height.equals(tile.rows) & (width - column >= tile.columns)):
            if is_whole:
                # Row by row, since the windows of a gradient overlap.
                for is_first in function.either(adds.equals(0)):
                    for row, totals in enumerate(sums):
                        target = corner + function.load(targets + row * WORD)
                        for offset, total in zip(offsets, totals, strict=True):
                            (function.store if is_first else finish)(target + offset, total.value)
                continue
            for row, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    function.store(spill + (row * row_bytes + offset), total.value)
            # Masked stores are very slow on some processors, so what is left of a vector goes singly.
            end = (width - column).at_most(tile.columns) * size
            whole = end & -(lanes * size)
            with function.loop(0, height) as number:
                target, spilled = corner + function.load(targets + number * WORD), spill + number * row_bytes
                for start_at, stop_at, count in ((0, whole, lanes), (whole, end, 1)):
                    with function.loop(start_at, stop_at, count * size) as at:
                        for is_first in function.either(adds.equals(0)):
                            (function.store if is_first else finish)(
                                target + at, function.load(spilled + at, dtype, count)
                            )
    function.finish(ahead.value)
    return module
