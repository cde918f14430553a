"""The loops around the tiles: members of the batch, blocks of columns and of depth, and bands of rows."""

from typing import Generic, NamedTuple, TypeVar

from oarlock.graph.dtypes import INT32, INT64
from oarlock.kernels.cpu.builder import WORD, Function, Module, Value, Variable, Words

MOST_DEPTH, MOST_BAND = 512, 192
BLOCK_BYTES = 256 * 1024
# A block's width is a multiple of the tile's and of the epilogue's, which may make it 12 vectors.
_MOST_BLOCK_BYTES = 384 * 1024
MOST_PACKED_BAND_BYTES = 192
# Tables are filled a vector at a time, and so may be overrun by one.
_VECTOR = 4
_TABLE_BYTES = (MOST_DEPTH + _VECTOR) * WORD
# A transposed left operand is packed, a band at a time, in groups of rows that fill one vector of this size.
_GROUP_BYTES = 32

# A number as the kernel is bound, and a `Value` as it is written.
Word = TypeVar("Word")


class Settings(NamedTuple, Generic[Word]):
    """The words that follow a product's three addresses. Sizes count elements, and steps bytes.

    After them come four lists of axes: the batch's, the left operand's rows and depth, and the result's rows.
    Each is a count and then, innermost first, an axis's size and its steps. The batch has a step for each of
    the three matrices.
    """

    first_member: Word
    end_member: Word
    rows: Word
    depth: Word
    itemsize: Word
    tile_rows: Word
    short_rows: Word
    tile_columns: Word
    block_depth: Word
    block_width: Word
    band: Word
    # The right operand's columns rounded up to whole panels if it is packed already, and otherwise 0.
    packed_width: Word
    right_depth_step: Word
    right_column_step: Word
    packs_left: Word
    adds: Word
    prefetch_stride: Word
    # The addresses of functions, and of the epilogue's arguments.
    pack: Word
    tiles: Word
    short_tiles: Word
    epilogue: Word
    epilogue_arguments: Word


def write_blocks() -> Module:
    module = Module()
    _write_product(Function(module, "kernel", 7))
    _write_offsets(Function(module, "offsets", 4))
    _write_packing_only(Function(module, "packing_only", 7))
    return module


def _after(axes: Value, words_for_each: int) -> Value:
    return axes + (axes.function.load(axes) * words_for_each + 1) * WORD


def _write_offsets(function: Function) -> None:
    """Fills `table` with the offsets of `count` points of some axes, from number `first` on."""
    table, axes, first, count = function.parameters
    rank, inner_size, inner_step = Words(axes).take(3)
    done = Variable(function.word(0))
    with function.forever() as leave:
        leave.when(done.value >= count)
        rest, offset = Variable(first + done.value), Variable(function.word(0))
        run = (inner_size - rest.value % inner_size).at_most(count - done.value)
        with function.loop(0, rank) as axis:
            size, step = Words(axes + (axis * 2 + 1) * WORD).take(2)
            offset.value += rest.value % size * step
            rest.value /= size
        offsets = Variable(function.lane_numbers(_VECTOR) * inner_step + offset.value)
        with function.loop(done.value, done.value + run, _VECTOR) as index:
            function.store(table + index * WORD, offsets.value)
            offsets.value += inner_step * _VECTOR
        done.value += run
    function.finish()


def _write_product(function: Function) -> None:
    given, bases, first_row, end_row, first_column, end_column, scratch = function.parameters
    words = Words(given)
    matrices = [words.location(bases) for _ in range(3)]
    at = Settings(*words.take(len(Settings._fields)))
    batch = words.rest()
    left_rows = _after(batch, 4)
    left_depth = _after(left_rows, 2)
    result_rows = _after(left_depth, 2)
    sources, depths, targets, packed_rows, packed_depths, packed_left = (
        scratch + _MOST_BLOCK_BYTES + index * _TABLE_BYTES for index in range(6)
    )
    packs_left, is_packed = at.packs_left > 0, at.packed_width > 0
    with function.when(packs_left):
        with function.loop(0, at.band) as row:
            offset = row * at.itemsize
            function.store(
                packed_rows + row * WORD,
                (offset & -_GROUP_BYTES) * at.block_depth + (offset & (_GROUP_BYTES - 1)),
            )
        with function.loop(0, at.block_depth) as step:
            function.store(packed_depths + step * WORD, step * _GROUP_BYTES)
    tabled = Variable(function.word(-1))

    def pack_left(first: Value, width: Value, length: Value) -> None:
        whole, lanes = width & -_GROUP_BYTES, _GROUP_BYTES // 4
        mask = function.first_lanes((width - whole) / 4, lanes)
        with function.loop(0, length) as step:
            source, target = first + function.load(depths + step * WORD), packed_left + step * _GROUP_BYTES
            with function.loop(0, whole, _GROUP_BYTES) as offset:
                function.store(target + offset * at.block_depth, function.load(source + offset, INT32, lanes))
            with function.when(whole < width):
                function.store(
                    target + whole * at.block_depth, function.load(source + whole, INT32, lanes, mask)
                )

    def sweep(
        operand: list[Value], panels: Value, result: Value, count: Value, sizes: list[Value], ahead: Variable
    ) -> None:
        """One band of rows across one block."""
        (left, row_table, steps), done = operand, Variable(function.word(0))
        with function.forever() as leave:
            rest = count - done.value
            leave.when(rest <= 0)
            is_short = (rest <= at.short_rows) | ((rest > at.tile_rows) & (rest <= at.short_rows * 2))
            height, rows = (
                rest.at_most(is_short.choose(at.short_rows, at.tile_rows)),
                row_table + done.value * WORD,
            )
            arguments = [left, rows, steps, panels, result, targets + done.value * WORD, height, *sizes]
            tiles = is_short.choose(at.short_tiles, at.tiles)
            ahead.value = function.call(tiles, [*arguments, ahead.value, at.prefetch_stride], INT64)
            done.value += height

    with function.loop(at.first_member, at.end_member) as member:
        cursors, rest = [Variable(each) for each in matrices], Variable(member)
        with function.loop(0, function.load(batch)) as axis:
            size, *steps = Words(batch + (axis * 4 + 1) * WORD).take(4)
            for cursor, step in zip(cursors, steps, strict=True):
                cursor.value += rest.value % size * step
            rest.value /= size
        left, right, result = (each.value for each in cursors)
        depth = at.depth
        # An empty sum still has to write its zeros, so there is always one block of depth.
        with (
            function.loop(first_column, end_column, at.block_width) as column,
            function.loop(0, depth.at_least(1), at.block_depth) as start,
        ):
            width, length = (
                (end_column - column).at_most(at.block_width),
                (depth - start).at_most(at.block_depth),
            )
            is_last = start + at.block_depth >= depth
            with function.when(~tabled.value.equals(start)):
                function.call("offsets", [depths, left_depth, start, length], INT64)
                tabled.value = start

            def packed_block(start: Value, column: Value) -> Value:
                return (
                    right
                    + (start * at.packed_width + column * (depth - start).at_most(at.block_depth))
                    * at.itemsize
                )

            panels = is_packed.choose(packed_block(start, column), scratch)
            following = packed_block(
                is_last.choose(0, start + at.block_depth), is_last.choose(column + width, column)
            )
            ahead = Variable(is_packed.choose(following, scratch))
            with function.when(~is_packed):
                source = right + start * at.right_depth_step + column * at.right_column_step
                steps = [at.right_depth_step, at.right_column_step]
                function.call(at.pack, [scratch, source, *steps, length, width, at.tile_columns], INT64)
            with function.loop(first_row, end_row, at.band) as top:
                count = (end_row - top).at_most(at.band)
                function.call("offsets", [sources, left_rows, top, count], INT64)
                function.call("offsets", [targets, result_rows, top, count], INT64)
                with function.when(packs_left):
                    pack_left(left + function.load(sources), count * at.itemsize, length)
                choices = ((packed_left, left), (packed_rows, sources), (packed_depths, depths))
                operand = [packs_left.choose(*each) for each in choices]
                sweep(
                    operand,
                    panels,
                    result + column * at.itemsize,
                    count,
                    [width, length, start | at.adds],
                    ahead,
                )
                with function.when(is_last & (at.epilogue > 0)):
                    number = member * at.rows + top
                    arguments = [at.epilogue_arguments, bases, number, number + count, column, column + width]
                    function.call(at.epilogue, arguments, INT64)
    function.finish()


def _write_packing_only(function: Function) -> None:
    """Packs some columns of a whole matrix, one block of depth after the other."""
    given, bases, _, _, first_column, end_column, _ = function.parameters
    words = Words(given)
    source, packed = words.location(bases), words.location(bases)
    pack, depth, block_depth, packed_width, tile_columns, itemsize, depth_step, column_step = words.take(8)
    with function.loop(0, depth, block_depth) as start:
        length = (depth - start).at_most(block_depth)
        target = packed + (start * packed_width + first_column * length) * itemsize
        origin = source + start * depth_step + first_column * column_step
        function.call(
            pack,
            [target, origin, depth_step, column_step, length, end_column - first_column, tile_columns],
            INT64,
        )
    function.finish()
