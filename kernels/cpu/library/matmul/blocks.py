"""The loops around the tiles: members of the batch, blocks of columns and of depth, and row blocks."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import INT32, INT64
from oarlock.kernels.cpu.codegen.arguments import WORD, Word, Words
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.target import CACHE_LINE
from oarlock.kernels.cpu.library.matmul.large_pairs import LISTS_OFFSET
from oarlock.kernels.cpu.library.matmul.tiles import UNROLLED, Ahead
from oarlock.kernels.cpu.library.matmul.tiling import multiply_row_block, read_tiling
from oarlock.kernels.cpu.library.matmul.widening import STAGING_OFFSET
from oarlock.kernels.cpu.runtime.tasks import SCRATCH_BYTES

MOST_DEPTH, MOST_ROW_BLOCK = 512, 192
# A row block's last tile prefetches up to this many rows of the next. Past the end they wrap round.
_LATER_ROWS = 8
# A left operand and a result of this size are most likely in cache, so prefetching them would only cost time.
_CACHED_BYTES = 64 * 1024
BLOCK_BYTES = 256 * 1024
# A block's width is a multiple of the tile's and of the epilogue's, which may make it 12 vectors.
_MOST_BLOCK_BYTES = 384 * 1024
MOST_PACKED_ROW_BLOCK_BYTES = 192
# Tables are filled a vector at a time, and so may be overrun by one.
_VECTOR = 4
_TABLE_BYTES = (MOST_DEPTH + _VECTOR) * WORD
# A transposed left operand is packed, a row block at a time, in groups of rows that fill one vector of this
# size.
GROUP_BYTES = 32
# Scratch memory holds a block, five tables, and then those packed rows. The last table is twice as long.
_PACKED_LEFT = _MOST_BLOCK_BYTES + math.ceil(6 * _TABLE_BYTES / 4096) * 4096
MOST_KEPT_BYTES = SCRATCH_BYTES - _PACKED_LEFT
assert _PACKED_LEFT <= LISTS_OFFSET <= STAGING_OFFSET - 2 * _MOST_BLOCK_BYTES
assert STAGING_OFFSET + _MOST_BLOCK_BYTES <= SCRATCH_BYTES


class Stream(IntEnum):
    """A thin matmul reads one large operand just once. Its tiles prefetch that, so that memory keeps up."""

    LEFT_ROWS = 1
    LEFT_DEPTH = 2
    RIGHT_DEPTH = 3


class Settings(NamedTuple, Generic[Word]):
    """The words that follow a matmul's addresses and tiling. Sizes count elements, and steps bytes.

    After them come four lists of axes: the batch's, the left operand's rows and depth, and the result's rows.
    Each is a count and then, innermost first, an axis's size and its steps. The batch has a step for each of
    the three matrices.
    """

    rows: Word
    depth: Word
    itemsize: Word
    block_depth: Word
    block_width: Word
    row_block: Word
    # The right operand's columns rounded up to whole panels if it is packed already, and otherwise 0.
    packed_width: Word
    right_depth_step: Word
    right_column_step: Word
    packs_left: Word
    # Whether all of a task's packed rows stay in its scratch memory, to serve every block of columns.
    keeps_left: Word
    # The address of `write_left_interleaving`'s function, or 0. With it the left operand is always packed,
    # and its axes of depth count elements, not steps.
    interleave_left: Word
    adds: Word
    prefetch_stride: Word
    # The `Stream` that the tiles prefetch, or 0 for the next block.
    stream: Word
    # The addresses of a function and of its arguments.
    epilogue: Word
    epilogue_arguments: Word
    # The same for `write_widening`, or two zeros.
    widen: Word
    widen_arguments: Word


def write_blocks() -> Module:
    module = Module()
    _write_matmul(Function(module, "kernel", 11))
    _write_offsets(Function(module, "offsets", 4))
    _write_packing_only(Function(module, "packing_only", 4))
    return module


def _after(axes: Register, words_for_each: int) -> Register:
    return axes + (axes.function.load(axes) * words_for_each + 1) * WORD


def axes_lists(batch: Register) -> list[Register]:
    """The addresses of the four lists of axes that follow the `Settings`, given the first."""
    left_rows = _after(batch, 4)
    left_depth = _after(left_rows, 2)
    return [batch, left_rows, left_depth, _after(left_depth, 2)]


def member_of(batch: Register, matrices: Sequence[Register], member: Register) -> list[Register]:
    """Where that member of each of the matrices lies. `batch` lists axes with a step for each of them."""
    function, words = batch.function, 1 + len(matrices)
    cursors, rest = [Variable(each) for each in matrices], Variable(member)
    with function.loop(0, function.load(batch)) as axis:
        size, *steps = Words(batch + (axis * words + 1) * WORD).take(words)
        for cursor, step in zip(cursors, steps, strict=True):
            cursor.value += rest.value % size * step
        rest.value /= size
    return [each.value for each in cursors]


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


def _next_block(
    at: Settings[Register],
    address: Register,
    origin: Register,
    will_pack: Register,
    length: Register,
    width: Register,
) -> Ahead:
    """How the tiles of a block prefetch the next, which is taken to have the same size.

    If that is still to be packed, from `origin`, each tile takes one of its rows or columns, whichever have
    adjacent elements. Otherwise they walk on from `address`.
    """
    iterations = (length / UNROLLED).at_least(1)
    by_rows = at.right_column_step.equals(at.itemsize)
    run, runs = by_rows.select(width, length) * at.itemsize, by_rows.select(length, width)
    jump = by_rows.select(at.right_depth_step, at.right_column_step)
    # A run may begin within a cache line, and so end in one more.
    stride = ((run + CACHE_LINE) / iterations + 1).at_most(CACHE_LINE)
    return Ahead(
        Variable(will_pack.select(origin, address)),
        will_pack.select(stride, at.prefetch_stride),
        will_pack.select(jump - stride * iterations, 0),
        will_pack.select(origin + jump * (runs - 1), 2**63 - 1),
    )


def _write_matmul(function: Function) -> None:
    given, bases, first_row, end_row, first_column, end_column, scratch = function.parameters[:7]
    first_member, end_member, _, partials = function.parameters[7:]
    words = Words(given)
    matrices = [words.location(bases) for _ in range(3)]
    tiling = read_tiling(words)
    at = Settings(*words.take(len(Settings._fields)))
    batch, left_rows, left_depth, result_rows = axes_lists(words.rest())
    sources, targets, packed_rows, packed_depths, depths = (
        scratch + _MOST_BLOCK_BYTES + index * _TABLE_BYTES for index in range(5)
    )
    packs_left, keeps_left, is_packed = at.packs_left > 0, at.keeps_left > 0, at.packed_width > 0
    widens, interleaves = at.widen > 0, at.interleave_left > 0
    all_rows = (end_member - first_member) * at.rows
    is_small = all_rows * (at.depth + end_column - first_column) * at.itemsize <= _CACHED_BYTES
    # `Stream.LEFT_ROWS` starts from the first of these.
    later_rows = is_small.select(1, _LATER_ROWS)
    with function.when(packs_left):
        with function.loop(0, at.row_block + _LATER_ROWS) as row:
            offset = row * at.itemsize
            function.store(
                packed_rows + row * WORD,
                (offset & -GROUP_BYTES) * at.block_depth + (offset & (GROUP_BYTES - 1)),
            )
        with function.loop(0, at.block_depth) as step:
            function.store(packed_depths + step * WORD, step * GROUP_BYTES)
    # The first depth and the first row that the tables of offsets currently describe.
    tabled, tabled_top = Variable(function.word(-1)), Variable(function.word(-1))

    def pack_left(packed_left: Register, first: Register, width: Register, length: Register) -> None:
        whole, lanes = width & -GROUP_BYTES, GROUP_BYTES // 4
        mask = function.first_lanes((width - whole) / 4, lanes)
        # A few steps at a time, so that whole cache lines are written. Any past the end repeat the last.
        with function.loop(0, length, UNROLLED) as step:
            steps = [(step + number).at_most(length - 1) for number in range(UNROLLED)]
            origins = [first + function.load(depths + each * WORD) for each in steps]

            def copy(offset: Register, mask: Register | None = None) -> None:
                target = packed_left + step * GROUP_BYTES + offset * at.block_depth
                vectors = [function.load(origin + offset, INT32, lanes, mask) for origin in origins]
                for number, vector in enumerate(vectors):
                    function.store(target + number * GROUP_BYTES, vector)

            with function.loop(0, whole, GROUP_BYTES) as offset:
                copy(offset)
            with function.when(whole < width):
                copy(whole, mask)

    with function.loop(first_member, end_member) as member:
        left, right, result = member_of(batch, matrices, member)
        depth = at.depth
        # An empty sum still has to write its zeros, so there is always one block of depth.
        end = depth.at_least(1)
        # The packed rows that are kept cover one block of depth, so with `keeps_left` the depth is the outer
        # loop.
        span = keeps_left.select(at.block_depth, end)
        with (
            function.loop(0, end, span) as outer,
            function.loop(first_column, end_column, at.block_width) as column,
            function.loop(outer, outer + span, at.block_depth) as start,
        ):
            width, length = (
                (end_column - column).at_most(at.block_width),
                (depth - start).at_most(at.block_depth),
            )
            is_last = start + at.block_depth >= depth
            with function.when(~tabled.value.equals(start)):
                points = [each << interleaves.astype(INT64) for each in (start, length)]
                function.call("offsets", [depths, left_depth, *points], INT64)
                tabled.value = start

            def packed_block(start: Register, column: Register) -> Register:
                return (
                    right
                    + (start * at.packed_width + column * (depth - start).at_most(at.block_depth))
                    * at.itemsize
                )

            panels = (is_packed & ~widens).select(packed_block(start, column), scratch)
            goes_deeper = keeps_left.select(column + width >= end_column, ~is_last)
            following = (
                goes_deeper.select(start + at.block_depth, outer),
                goes_deeper.select(keeps_left.select(first_column, column), column + width),
            )
            ahead = Variable(is_packed.select(packed_block(*following), scratch))
            with function.when(widens):
                arguments = [at.widen_arguments, bases, scratch, right, start, length, column, width]
                ahead.value = function.call(at.widen, [*arguments, *following], INT64)
            with function.when(at.stream.equals(Stream.LEFT_DEPTH)):
                ahead.value = left + function.load(depths + (length - 1).at_least(0) * WORD)
            with function.when(at.stream.equals(Stream.RIGHT_DEPTH)):
                ahead.value = right + (start + length) * at.right_depth_step
            with function.when(~is_packed & ~widens):
                source = right + start * at.right_depth_step + column * at.right_column_step
                steps = [at.right_depth_step, at.right_column_step]
                function.call(tiling.pack, [scratch, source, *steps, length, width], INT64)
            has_next = (following[0] < depth) & (following[1] < end_column)
            origin = right + following[0] * at.right_depth_step + following[1] * at.right_column_step
            will_pack = ~is_packed & ~widens & has_next & at.stream.equals(0)
            upcoming = _next_block(at, ahead.value, origin, will_pack, length, width)
            with function.loop(first_row, end_row, at.row_block) as top:
                count = (end_row - top).at_most(at.row_block)
                with function.when(~tabled_top.value.equals(top)):
                    function.call("offsets", [sources, left_rows, top, count + later_rows], INT64)
                    function.call("offsets", [targets, result_rows, top, count], INT64)
                    tabled_top.value = top
                earlier = keeps_left.select(top - first_row, 0)
                packed_left = scratch + _PACKED_LEFT + earlier * at.block_depth * at.itemsize
                with function.when(packs_left & (~keeps_left | column.equals(first_column))):
                    with function.when(interleaves):
                        arguments = [packed_left, left, sources, depths, count, length, at.block_depth]
                        function.call(at.interleave_left, arguments, INT64)
                    with function.when(~interleaves):
                        pack_left(packed_left, left + function.load(sources), count * at.itemsize, length)
                choices = ((packed_left, left), (packed_rows, sources), (packed_depths, depths))
                operand = [packs_left.select(*each) for each in choices]
                target, sizes = (
                    [result + column * at.itemsize, targets],
                    [count, width, length, start | at.adds],
                )
                with function.when(at.stream.equals(Stream.LEFT_ROWS)):
                    upcoming.address.value = left + function.load(sources + count * WORD)
                listed = is_small.select(0, count + later_rows)
                multiply_row_block(tiling, operand, panels, target, sizes, upcoming, listed)
                with function.when(is_last & (at.epilogue > 0)):
                    number = member * at.rows + top
                    arguments = [at.epilogue_arguments, bases, number, number + count, column, column + width]
                    function.call(at.epilogue, [*arguments, partials], INT64)
    function.finish()


def _write_packing_only(function: Function) -> None:
    """Packs some panels of a whole matrix, one block of depth after the other. They are its task's rows."""
    given, bases, first_panel, end_panel = function.parameters
    words = Words(given)
    source, packed = words.location(bases), words.location(bases)
    pack, depth, block_depth, packed_width, itemsize, depth_step, column_step = words.take(7)
    columns, panel = words.take(2)
    first_column, end_column = first_panel * panel, (end_panel * panel).at_most(columns)
    with function.loop(0, depth, block_depth) as start:
        length = (depth - start).at_most(block_depth)
        target = packed + (start * packed_width + first_column * length) * itemsize
        origin = source + start * depth_step + first_column * column_step
        function.call(
            pack,
            [target, origin, depth_step, column_step, length, end_column - first_column],
            INT64,
        )
    function.finish()
