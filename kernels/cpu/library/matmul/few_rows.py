"""The kernel that a matmul with few rows runs in place of the tiled one. It takes the same arguments."""

from enum import Enum, auto

from oarlock.graph.dtypes import INT64
from oarlock.kernels.cpu.codegen.arguments import WORD, Words
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.library.matmul.blocks import Settings, axes_lists, member_of
from oarlock.kernels.cpu.library.matmul.tiles import Tile
from oarlock.kernels.cpu.library.matmul.tiling import read_tiling
from oarlock.kernels.cpu.library.matmul.vectors import (
    Vectors,
    put_sums,
    times_columns,
    times_panels,
    times_rows,
)
from oarlock.kernels.cpu.library.matmul.widening import ByteReader

# A multiple of every tile's width and of every loop nest's lanes.
_BLOCK_WIDTH = 3072
# Long sums are made in blocks, which keeps their rounding errors small.
_BLOCK_DEPTH = 4096
# For a smaller matrix, setting up the loops takes longer than packing it does.
_LEAST_ELEMENTS = 256


class Storage(Enum):
    """Which elements of the right operand are adjacent in memory."""

    PANELS = auto()
    ROWS = auto()
    COLUMNS = auto()


# With more rows the tiles are faster, even if they must pack the matrix first.
MOST_ROWS = {Storage.PANELS: 3, Storage.ROWS: 5, Storage.COLUMNS: 6}


def most_rows(most: int, depth: int, columns: int) -> int:
    """Up to how many rows this kernel is the faster one for a matrix of that size."""
    return min(most, depth) if depth * columns >= _LEAST_ELEMENTS else 0


def write_few_rows(storage: Storage, tile: Tile) -> Module:
    """The left operand's depth must be a single axis."""
    function = Function(module := Module(), "kernel", 11)
    given, bases, first_row, end_row, first_column, end_column, scratch = function.parameters[:7]
    first_member, end_member, _, partials = function.parameters[7:]
    words, size = Words(given), tile.dtype.itemsize
    matrices = [words.location(bases) for _ in range(3)]
    read_tiling(words)
    at = Settings(*words.take(len(Settings._fields)))
    batch, left_rows, left_depth, result_rows = axes_lists(words.rest())
    _, _, element_step = Words(left_depth).take(3)
    offsets, count = function.stack_memory(MOST_ROWS[storage] * WORD), end_row - first_row
    block_depth = at.block_depth if storage is Storage.PANELS else _BLOCK_DEPTH
    with (
        function.loop(first_member, end_member) as member,
        function.loop(first_column, end_column, _BLOCK_WIDTH) as column,
    ):
        left, right, result = member_of(batch, matrices, member)
        width = (end_column - column).at_most(_BLOCK_WIDTH)
        with function.loop(0, count) as row:
            (offset,) = member_of(left_rows, [function.word(0)], first_row + row)
            function.store(offsets + row * WORD, offset)
        # An empty sum still has to write its zeros.
        with function.loop(0, at.depth.at_least(1), block_depth) as start:
            origin = left + start * element_step
            length, sums_step = (at.depth - start).at_most(block_depth), _BLOCK_WIDTH * size
            vectors = Vectors(
                tile.dtype, tile.lanes, count, length, origin, offsets, element_step, scratch, sums_step
            )
            corner = right + start * at.right_depth_step + column * at.right_column_step
            match storage:
                case Storage.PANELS:
                    panels = (
                        right + (start * at.packed_width + column * length) * tile.step.packed_word.itemsize
                    )
                    reader = (
                        (ByteReader(tile, at.widen_arguments, bases), column) if tile.step.widens else None
                    )
                    times_panels(vectors, panels, width, tile, reader)
                case Storage.ROWS:
                    times_rows(vectors, corner, at.right_depth_step, width)
                case Storage.COLUMNS:
                    times_columns(vectors, corner, at.right_column_step, width)
            with function.loop(0, count) as row:
                (target,) = member_of(result_rows, [result], first_row + row)
                put_sums(vectors, row, target + column * size, width, start > 0)
        with function.when(at.epilogue > 0):
            number = member * at.rows + first_row
            arguments = [at.epilogue_arguments, bases, number, number + count, column, column + width]
            function.call(at.epilogue, [*arguments, partials], INT64)
    function.finish()
    return module
