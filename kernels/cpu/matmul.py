"""The matrix product: one function for each dtype, whatever the sizes, strides and epilogue.

A block of the right operand is packed into panels one tile wide, and stays in the second-level cache.
A few rows of the left operand at a time sweep across it from the first-level cache, each tile summed
in registers. The epilogue, an ordinary loop nest, runs on those rows while they are still in cache.
"""

import itertools
import math
from typing import NamedTuple

from oarlock.graph.dtypes import INT64, DType
from oarlock.kernels.compiler import Binding, LibraryCall, Location
from oarlock.kernels.cpu.builder import WORD, Function, Module, Value, Variable, Words
from oarlock.kernels.cpu.target import Target

# A tile's rows and one panel, at this depth, fit a 32 KiB cache; the packed block is half of a 512 KiB one.
_DEPTH_BYTES = 1280
_BLOCK_BYTES = 256 * 1024
# Room for the packed rows of the left operand: one vector of 8 for each step of depth.
_PACKED_ROWS = 8
# The last rows go in shorter tiles, which still have enough sums to keep the multipliers busy.
_SHORT_ROWS = 4
SCRATCH_BYTES = _BLOCK_BYTES + _DEPTH_BYTES * _PACKED_ROWS
_LEAST_CYCLES_FOR_A_TASK = 6000


class Tile(NamedTuple):
    rows: int
    columns: int
    lanes: int
    dtype: DType

    @staticmethod
    def of(target: Target, dtype: DType) -> "Tile":
        lanes = target.vector_bytes // dtype.itemsize
        return Tile(target.tile[0], target.tile[1] * lanes, lanes, dtype)


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def cut(total: int, parts: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Up to `parts` even ranges that cover `total`, with every inner edge on a multiple."""
    units = _ceiling(total, multiple)
    edges = sorted({min(units * part // parts * multiple, total) for part in range(parts + 1)})
    return list(itertools.pairwise(edges))


def share(call: LibraryCall, binding: Binding, tile: Tile, threads: int) -> list[tuple[int, int, int, int]]:
    """Each task's rows, counted through the batch, and columns: the grid whose slowest task is quickest."""
    *batch, rows, columns = binding.size.of(call.result.shape)
    depth, all_rows = binding.size(call.operands[0].shape[-1]), math.prod(batch) * rows
    if not all_rows * columns:
        return []
    tile_cycles = (depth + 8) * tile.rows * tile.columns / tile.lanes / 2
    row_tiles, column_tiles = math.prod(batch) * _ceiling(rows, tile.rows), _ceiling(columns, tile.columns)
    tasks = max(1, min(threads, int(row_tiles * column_tiles * tile_cycles / _LEAST_CYCLES_FOR_A_TASK)))

    def cost(row_parts: int) -> float:
        # Every task packs its own panels, each at about the price of two tiles, and reads its own rows.
        own_batch = _ceiling(math.prod(batch), row_parts)
        return (_ceiling(row_tiles, row_parts) + 2 * own_batch) * (
            _ceiling(column_tiles, tasks // row_parts) + 0.5
        )

    row_parts = min(range(tasks, 0, -1), key=cost)
    row_ranges = cut(all_rows, row_parts, rows if math.prod(batch) >= 4 * row_parts else 2)
    return [
        (*some_rows, *some)
        for some_rows in row_ranges
        for some in cut(columns, tasks // row_parts, tile.columns)
    ]


def arguments(
    call: LibraryCall, binding: Binding, tile: Tile, width: int, scratch: Location, epilogue: tuple[int, int]
) -> list[int]:
    """The words that `_write_product` reads, for a task `width` columns wide."""
    size, (left, right), itemsize = binding.size, call.operands, tile.dtype.itemsize
    *batch, rows, columns = size.of(call.result.shape)
    depth = size(left.shape[-1])
    block_depth = max(1, _ceiling(depth, max(1, _ceiling(depth * itemsize, _DEPTH_BYTES))))
    panels, most_panels = (
        _ceiling(width, tile.columns),
        _BLOCK_BYTES // (block_depth * tile.columns * itemsize),
    )
    block_width = _ceiling(panels, _ceiling(panels, most_panels)) * tile.columns
    left_steps, right_steps = (
        [stride * itemsize for stride in size.of(each.strides)] for each in (left, right)
    )
    words = [*binding.locate(left.buffer, left.offset), *binding.locate(right.buffer, right.offset)]
    words += [*binding.locate(call.result), *scratch, rows, columns, depth, block_depth, block_width]
    words += [*left_steps[-2:], *right_steps[-2:], *epilogue, len(batch)]
    for axis in reversed(range(len(batch))):
        words += [batch[axis], left_steps[axis], right_steps[axis]]
    return words


def write_matmul(tile: Tile) -> Module:
    module = Module()
    _write_product(Function(module, "kernel", 6), tile)
    _write_pack_right(Function(module, "pack_right", 6), tile)
    _write_pack_left(Function(module, "pack_left", 6), tile)
    for rows in {tile.rows, _SHORT_ROWS}:
        _write_tiles(Function(module, f"tiles_{rows}", 10), tile._replace(rows=rows))
    return module


def _write_product(function: Function, tile: Tile) -> None:
    given, bases, first_row, end_row, first_column, end_column = function.parameters
    words, itemsize = Words(given), tile.dtype.itemsize
    left, right, result, packed_right = (words.location(bases) for _ in range(4))
    rows, columns, depth, block_depth, block_width = words.take(5)
    left_row_step, left_depth_step, right_depth_step, right_column_step = words.take(4)
    epilogue, epilogue_arguments, batch_rank = words.take(3)
    packed_left = packed_right + _BLOCK_BYTES

    with function.loop(first_row / rows, (end_row + rows - 1) / rows) as member:
        this_left, this_right, rest = Variable(left), Variable(right), Variable(member)
        with function.loop(0, batch_rank) as axis:
            size, left_step, right_step = Words(words.rest() + axis * (3 * WORD)).take(3)
            this_left.value += rest.value % size * left_step
            this_right.value += rest.value % size * right_step
            rest.value /= size
        top, bottom = (first_row - member * rows).at_least(0), (end_row - member * rows).at_most(rows)
        # An empty sum still has to write its zeros, so there is always one block of depth.
        with (
            function.loop(first_column, end_column, block_width) as column,
            function.loop(0, depth.at_least(1), block_depth) as start,
        ):
            width, length = (end_column - column).at_most(block_width), (depth - start).at_most(block_depth)
            source = this_right.value + start * right_depth_step + column * right_column_step
            function.call(
                "pack_right",
                [packed_right, source, right_depth_step, right_column_step, length, width],
                INT64,
            )
            next_row = Variable(top)
            with function.forever() as leave:
                row = next_row.value
                leave.when(row >= bottom)
                left_over = bottom - row
                is_short = (left_over <= _SHORT_ROWS) | (
                    (left_over > tile.rows) & (left_over <= 2 * _SHORT_ROWS)
                )
                height, result_row = (
                    left_over.at_most(is_short.choose(_SHORT_ROWS, tile.rows)),
                    member * rows + row,
                )
                next_row.value = row + height
                source = this_left.value + row * left_row_step + start * left_depth_step
                is_packed = ~left_depth_step.equals(itemsize)
                with function.when(is_packed):
                    function.call(
                        "pack_left",
                        [packed_left, source, left_row_step, left_depth_step, length, rows - row],
                        INT64,
                    )
                swept = [
                    is_packed.choose(packed_left, source),
                    is_packed.choose(itemsize, left_row_step),
                    is_packed.choose(_PACKED_ROWS * itemsize, itemsize),
                ]
                target = [result + (result_row * columns + column) * itemsize, columns * itemsize]
                for is_tall in function.either(~is_short):
                    name = f"tiles_{tile.rows if is_tall else _SHORT_ROWS}"
                    function.call(name, [*swept, packed_right, *target, height, width, length, start], INT64)
                with function.when((start + block_depth >= depth) & ~epilogue.equals(0)):
                    bounds = [result_row, result_row + height, column, column + width]
                    function.call(epilogue, [epilogue_arguments, bases, *bounds], INT64)
    function.finish()


def _write_tiles(function: Function, tile: Tile) -> None:
    """Up to `tile.rows` rows times all the panels of a block. After the first block of depth, it adds."""
    left, row_step, depth_step, panels, result, result_step, height, width, length, start = (
        function.parameters
    )
    dtype, lanes, row_bytes = tile.dtype, tile.columns, tile.columns * tile.dtype.itemsize
    # Rows past the edge repeat the last one, so that nothing outside the operand is read.
    rows = [left + (height - 1).at_most(row) * row_step for row in range(tile.rows)]
    spill = function.stack_memory(tile.rows * row_bytes)
    with function.loop(0, width, lanes) as column:
        panel, target = panels + column * length * dtype.itemsize, result + column * dtype.itemsize
        sums = [Variable(function.constant(0, dtype, lanes)) for _ in rows]
        with function.loop(0, length) as step:
            across = function.load(panel + step * row_bytes, dtype, lanes)
            for row, total in zip(rows, sums, strict=True):
                total.value = across.times_plus(function.load(row + step * depth_step, dtype), total.value)
        for is_whole in function.either(height.equals(tile.rows) & (width - column >= lanes)):
            if is_whole:
                with function.when(start > 0):
                    for index, total in enumerate(sums):
                        total.value += function.load(target + result_step * index, dtype, lanes)
                for index, total in enumerate(sums):
                    function.store(target + result_step * index, total.value)
            else:
                for index, total in enumerate(sums):
                    function.store(spill + index * row_bytes, total.value)
                mask = function.first_lanes(width - column, lanes)
                with function.loop(0, height) as row:
                    earlier = function.load(target + result_step * row, dtype, lanes, mask & (start > 0))
                    function.store(
                        target + result_step * row,
                        function.load(spill + row * row_bytes, dtype, lanes) + earlier,
                        mask,
                    )
    function.finish()


def _write_pack_left(function: Function, tile: Tile) -> None:
    """Gathers a tile's rows of an operand whose depth is not adjacent in memory."""
    packed, source, row_step, depth_step, length, rows_left = function.parameters
    dtype, step_bytes = tile.dtype, _PACKED_ROWS * tile.dtype.itemsize
    for is_transposed in function.either(row_step.equals(dtype.itemsize) & (rows_left >= _PACKED_ROWS)):
        with function.loop(0, length) as step:
            target, origin = packed + step * step_bytes, source + step * depth_step
            if is_transposed:
                function.store(target, function.load(origin, dtype, _PACKED_ROWS))
            else:
                with function.loop(0, rows_left.at_most(tile.rows)) as row:
                    function.store(
                        target + row * dtype.itemsize, function.load(origin + row * row_step, dtype)
                    )
    function.finish()


def _write_pack_right(function: Function, tile: Tile) -> None:
    """Copies [length, width] into panels of [length, tile.columns], with zeros past the last column."""
    packed, source, depth_step, column_step, length, width = function.parameters
    dtype, itemsize, lanes = tile.dtype, tile.dtype.itemsize, tile.columns

    def target(step: Value, column: Value) -> Value:
        return packed + ((column & -lanes) * length + step * lanes + (column & (lanes - 1))) * itemsize

    whole = width & -lanes
    for is_row_major in function.either(column_step.equals(itemsize)):
        if is_row_major:
            with function.loop(0, length) as step:
                row = source + step * depth_step
                with function.loop(0, whole, lanes) as column:
                    function.store(
                        packed + (column * length + step * lanes) * itemsize,
                        function.load(row + column * itemsize, dtype, lanes),
                    )
                with function.when(whole < width):
                    mask = function.first_lanes(width - whole, lanes)
                    function.store(
                        target(step, whole), function.load(row + whole * itemsize, dtype, lanes, mask)
                    )
            continue
        with function.when(whole < width), function.loop(0, length) as step:
            function.store(target(step, whole), function.constant(0, dtype, lanes))
        side = min(tile.lanes, 8)
        # Squares of a transposed operand are turned in registers, and what is left goes element by element.
        turned_steps, turned_columns = depth_step.equals(itemsize).choose(length & -side, 0), width & -side
        with function.loop(0, turned_columns, side) as column, function.loop(0, turned_steps, side) as step:
            corner, first = source + column * column_step + step * itemsize, target(step, column)
            square = [function.load(corner + column_step * index, dtype, side) for index in range(side)]
            for index, vector in enumerate(_transposed(square)):
                function.store(first + index * lanes * itemsize, vector)
        with (
            function.loop(0, width) as column,
            function.loop((column < turned_columns).choose(turned_steps, 0), length) as step,
        ):
            function.store(
                target(step, column), function.load(source + column * column_step + step * depth_step, dtype)
            )
    function.finish()


def _transposed(square: list[Value]) -> list[Value]:
    """Swaps each bit of the row's number with the same bit of the lane's."""
    side = len(square)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [side + (lane ^ bit) if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane | bit for lane in range(side)]
        square = [
            square[row & ~bit].shuffle(high if row & bit else low, square[row | bit]) for row in range(side)
        ]
    return square
