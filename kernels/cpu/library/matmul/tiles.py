"""The innermost loops: a row block times the panels of a block."""

from typing import NamedTuple

from oarlock.graph.dtypes import BOOL, INT64, DType
from oarlock.graph.sizes import Size
from oarlock.kernels.cpu.codegen.arguments import WORD
from oarlock.kernels.cpu.codegen.builder import Function, Module, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target, TileShape
from oarlock.kernels.cpu.library.matmul.large_pairs import extra_steps, takes_two_steps
from oarlock.kernels.cpu.library.matmul.steps import Step, plain_step

# Fewer instructions for each step matter most on a core that runs another thread too.
UNROLLED = 4


class Tile(NamedTuple):
    """The sums that are held in registers: `rows` by `vectors` of `lanes`."""

    rows: int
    vectors: int
    lanes: int
    step: Step
    by_lane: bool = False

    @property
    def dtype(self) -> DType:
        return self.step.accumulator

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def tiles_for(target: Target, step: Step | DType, columns: Size) -> tuple[Tile, Tile]:
    """The fastest tile for this many columns, padding included, and the shorter tile for the last rows."""
    own = step if isinstance(step, Step) else plain_step(step)

    def tile_of(shape: TileShape) -> Tile:
        lanes = target.vector_bytes // own.accumulator.itemsize // (2 if shape.has_half_vectors else 1)
        return Tile(shape.rows, shape.vectors, lanes, own, shape.by_lane)

    def cost(shape: TileShape) -> float:
        width = tile_of(shape).columns
        return -(-columns // width) * width * shape.cost if isinstance(columns, int) else shape.cost

    shape = min(target.tiles_for(own.left, own.right), key=cost)
    return tile_of(shape), tile_of(shape._replace(rows=shape.short_rows or shape.rows))


class Ahead(NamedTuple):
    """Memory to prefetch. Each tile walks from `address`, by `stride` for every `UNROLLED` steps.

    The next tile starts `skip` bytes from the end of that walk, but not beyond `last`.
    """

    address: Variable
    stride: Operand = 0
    skip: Operand = 0
    last: Operand = 2**63 - 1


def _has_adjacent_steps(depths: Register, length: Register, size: int) -> Register:
    """Whether the steps of each whole group of `UNROLLED` follow each other in the left operand."""
    function = depths.function
    gaps = Variable(function.constant(0, INT64, UNROLLED))
    with function.loop(depths, depths + (length & -UNROLLED) * WORD, UNROLLED * WORD) as entry:
        expected = function.lane_numbers(UNROLLED) * size + function.load(entry)
        gaps.value |= function.load(entry, INT64, UNROLLED) ^ expected
    return ~gaps.value.astype(BOOL).any()


def write_tiles(tile: Tile) -> Module:
    """Step k of row i is at `left + rows[i] + depths[k]`, and the row goes to `result + targets[i]`.

    Meanwhile it prefetches as `Ahead` describes, and returns the address that the next tile would start from.
    Unless `listed_rows` is 0, it also prefetches each tile's results and the next tile's rows. `rows` has
    that many entries in all.
    """
    module = Module()
    function = Function(module, "kernel", 15)
    left, rows, depths, panels, result, all_targets, row_count, width, length, adds = function.parameters[:10]
    first_ahead, stride, skip, last_ahead, listed_rows = function.parameters[10:]
    dtype, lanes, size = tile.dtype, tile.lanes, tile.dtype.itemsize
    word = tile.step.word
    row_bytes, offsets = tile.columns * size, range(0, tile.columns * size, lanes * size)
    spill, ahead = function.stack_memory(tile.rows * row_bytes), Variable(first_ahead)
    # The row to prefetch is kept in memory. With one more register for the loop of steps, LLVM would load all
    # the factors first, to free their addresses, and then spill the sums.
    later = function.stack_memory(WORD)
    function.store(later, left + function.load(rows))
    is_by_lane = _has_adjacent_steps(depths, length, size) if tile.by_lane else None

    def finish(address: Register, total: Register) -> None:
        function.store(address, total + function.load(address, dtype, total.lanes))

    def multiply(starts: list[Register], top: Register, height: Register, column: Register) -> None:
        targets = all_targets + top * WORD
        panel, corner = Variable(panels + column * length * size), result + column * size
        sums = [[Variable(function.constant(0, dtype, lanes)) for _ in offsets] for _ in starts]
        end = depths + length * WORD
        unrolled_end = depths + (length & -UNROLLED) * WORD
        with function.when((listed_rows > 0) & height.equals(tile.rows)):
            # With each panel comes one more row of the next tile.
            later_row = top + tile.rows + (column / tile.columns).at_most(tile.rows - 1)
            function.store(later, left + function.load(rows + later_row.at_most(listed_rows - 1) * WORD))
            for row in range(tile.rows):
                target = corner + function.load(targets + row * WORD)
                for offset in (*range(0, row_bytes, CACHE_LINE), row_bytes - 1):
                    function.prefetch(target + offset)

        def add_by_row(entry: Register, steps: range) -> None:
            own_depths = [function.load(entry + step * WORD) for step in steps]
            across = [
                [function.load(panel.value + (step * row_bytes + each), word, lanes) for step in steps]
                for each in offsets
            ]
            for start, totals in zip(starts, sums, strict=True):
                factors = [function.load(start + each, word).splat(lanes) for each in own_depths]
                for total, vectors in zip(totals, across, strict=True):
                    total.value = tile.step.add_several(total.value, factors, vectors)

        def add_by_lane(entry: Register, steps: range) -> None:
            depth = function.load(entry + steps[0] * WORD)
            factors = [function.load(start + depth, word, lanes) for start in starts]
            for lane, step in enumerate(steps):
                for offset, totals in zip(offsets, zip(*sums, strict=True), strict=True):
                    vector = function.load(panel.value + (step * row_bytes + offset), word, lanes)
                    for total, own in zip(totals, factors, strict=True):
                        total.value = tile.step.add(total.value, own.shuffle([lane] * lanes), vector)

        def add_steps(
            first: Register, last: Register, count: int, together: int = 1, by_lane: bool = False
        ) -> None:
            with function.loop(first, last, count * WORD) as entry:
                for head in range(0, count, together):
                    (add_by_lane if by_lane else add_by_row)(entry, range(head, head + together))
                panel.value += count * row_bytes
                if count == UNROLLED:
                    function.prefetch(function.load(later) + function.load(entry))
                    function.prefetch(ahead.value)
                    ahead.value += stride

        if tile.step.may_saturate:
            for in_twos in function.either(takes_two_steps(panels, column, length, lanes)):
                add_steps(depths, unrolled_end, UNROLLED, 2 if in_twos else 1)
        elif is_by_lane is not None:
            for by_lane in function.either(is_by_lane):
                add_steps(depths, unrolled_end, UNROLLED, lanes if by_lane else 1, by_lane)
        else:
            add_steps(depths, unrolled_end, UNROLLED)
        ahead.value = (ahead.value + skip).at_most(last_ahead)
        add_steps(unrolled_end, end, 1)
        for number in range(tile.vectors if tile.step.may_saturate else 0):
            with extra_steps(panels, column + number * lanes, length, lanes) as (entry, vector):
                depth = function.load(depths + entry)
                for start, totals in zip(starts, sums, strict=True):
                    factor = function.load(start + depth, word).splat(lanes)
                    totals[number].value = tile.step.add(totals[number].value, factor, vector)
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
            # Masked stores are very slow on some processors, so a row goes in pieces of a power of two.
            end = (width - column).at_most(tile.columns) * size
            for is_first in function.either(adds.equals(0)):
                put = function.store if is_first else finish
                with function.loop(0, height) as index:
                    target, spilled = (
                        corner + function.load(targets + index * WORD),
                        spill + index * row_bytes,
                    )
                    for count in (1 << power for power in reversed(range(tile.columns.bit_length()))):
                        with function.when((end & (count * size)) > 0):
                            at = end & (-2 * count * size)
                            put(target + at, function.load(spilled + at, dtype, count))

    with function.loop(0, row_count, tile.rows) as top:
        height = (row_count - top).at_most(tile.rows)
        # Rows past the edge repeat the last one, so that nothing outside the operand is read.
        numbers = [top, *((row_count - 1).at_most(top + row) for row in range(1, tile.rows))]
        starts = [left + function.load(rows + number * WORD) for number in numbers]
        with function.loop(0, width, tile.columns) as column:
            multiply(starts, top, height, column)
    function.finish(ahead.value)
    return module
