"""Copying a block of the right operand into panels."""

from oarlock.graph.dtypes import INT8, INT16, INT32, INT64, DType
from oarlock.kernels.cpu.codegen.arguments import WORD, Words
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register
from oarlock.kernels.cpu.codegen.target import CACHE_LINE
from oarlock.kernels.cpu.codegen.transposing import transposed

# Row-major operands go this many rows at a time, so that both sides are walked in whole cache lines.
_ROWS = 8
# x86 shuffles are cheap only within pieces of this size.
_PIECE_BYTES = 16
_PAGE = 4096


def write_packing(dtype: DType, lanes: int, panel_width: int) -> Module:
    """Copies [length, width] into panels of [length, panel_width], with zeros past the last column."""
    module = Module()
    function = Function(module, "kernel", 6)
    packed, source, depth_step, column_step, length, width = function.parameters
    size = dtype.itemsize
    row_bytes = panel_width * size

    def first_row(column: Register) -> Register:
        within = column % panel_width
        return packed + ((column - within) * length + within) * size

    whole, padded_width = (each / panel_width * panel_width for each in (width, width + (panel_width - 1)))
    for is_row_major in function.either(column_step.equals(size)):
        if is_row_major:
            with function.loop(0, length, _ROWS) as top:
                steps = top, (top + _ROWS).at_most(length)
                with function.loop(0, whole * size, row_bytes) as left, function.loop(*steps) as step:
                    origin, row = source + left + step * depth_step, packed + left * length + step * row_bytes
                    for within in range(0, row_bytes, CACHE_LINE):
                        function.prefetch(origin + depth_step * _ROWS + within)
                    for within in range(0, row_bytes, lanes * size):
                        function.store(row + within, function.load(origin + within, dtype, lanes))
                with function.loop(whole, padded_width, lanes) as column:
                    mask, first = function.first_lanes(width - column, lanes), first_row(column)
                    with function.loop(*steps) as step:
                        origin = source + column * size + step * depth_step
                        function.store(first + step * row_bytes, function.load(origin, dtype, lanes, mask))
            continue
        with function.loop(width & -lanes, padded_width, lanes) as column:
            first = first_row(column)
            with function.loop(0, length) as step:
                function.store(first + step * row_bytes, function.constant(0, dtype, lanes))
        side = min(lanes, 8)
        piece = min(side, _PIECE_BYTES // size)
        # A transposed operand is transposed in registers, and what is left goes element by element.
        transposed_steps, transposed_columns = (
            depth_step.equals(size).select(length & -piece, 0),
            width & -side,
        )
        # It goes in squares of a cache line each way, so that no line is fetched twice. But columns that are
        # whole pages apart share one set of the cache, which cannot hold so many.
        shares_set, end = (column_step % _PAGE).equals(0), transposed_steps * size
        across, down = shares_set.select(side, CACHE_LINE // size), shares_set.select(end, CACHE_LINE)
        with (
            function.loop(0, transposed_columns, across) as left,
            function.loop(0, end, down) as top,
            function.loop(left, (left + across).at_most(transposed_columns), side) as column,
        ):
            first = first_row(column)
            starts = [source + (column + index) * column_step for index in range(side)]
            with function.loop(top, (top + down).at_most(end), piece * size) as offset:
                pieces = [function.load(start + offset, dtype, piece) for start in starts]
                for index, vector in enumerate(transposed(pieces)):
                    function.store(first + offset * panel_width + index * row_bytes, vector)
        with function.loop(0, width) as column:
            first, origin = first_row(column), source + column * column_step
            with function.loop((column < transposed_columns).select(transposed_steps, 0), length) as step:
                function.store(first + step * row_bytes, function.load(origin + step * depth_step, dtype))
    function.finish()
    return module


def write_interleaving(word: DType, lanes: int, panel_width: int, depth: int) -> Module:
    """Like `write_packing`, where each `word` of a panel has one element from each of `depth` rows.

    `length` counts those groups of rows, and `depth_step` goes from one group to the next.
    """
    function = Function(module := Module(), "kernel", 6)
    packed, source, depth_step, column_step, length, width = function.parameters
    dtype = INT8 if word.itemsize == depth else INT16
    size, row_bytes, row_step = dtype.itemsize, panel_width * word.itemsize, depth_step / depth

    def first_row(column: Register) -> Register:
        within = column % panel_width
        return packed + ((column - within) * length + within) * word.itemsize

    whole = column_step.equals(size).select(width & -lanes, 0)
    with function.loop(0, length, _ROWS) as top, function.loop(0, whole, lanes) as column:
        first = first_row(column)
        with function.loop(top, (top + _ROWS).at_most(length)) as step:
            origin = source + column * size + step * depth_step
            rows = [function.load(origin + row_step * each, dtype, lanes) for each in range(depth)]
            function.store(first + step * row_bytes, _interleaved(rows))
    with function.loop(whole, (width + (panel_width - 1)) / panel_width * panel_width) as column:
        first = first_row(column)
        with function.loop(0, length) as step:
            for each in range(depth):
                origin = source + column * column_step + step * depth_step + row_step * each
                element = function.load(origin, dtype, mask=column < width)
                function.store(first + step * row_bytes + each * size, element)
    function.finish()
    return module


def write_left_interleaving(group_bytes: int) -> Module:
    """Packs `count` rows of a 16-bit left operand whose pairs are not adjacent, as in a transposed one.

    Element k of row i is at `left + rows[i] + depths[k]`, and `length` counts pairs. The rows go in groups
    that fill `group_bytes` with a pair from each, and a group has room for `block_depth` of those.
    """
    function = Function(module := Module(), "kernel", 7)
    packed, left, rows, depths, count, length, block_depth = function.parameters
    size, lanes = INT16.itemsize, group_bytes // INT32.itemsize

    def copy(first: Register, target: Register, lanes: int) -> None:
        origin = left + function.load(rows + first * WORD)
        with function.loop(0, length) as step:
            offsets = Words(depths + step * (2 * WORD)).take(2)
            first_half, second_half = (function.load(origin + each, INT16, lanes) for each in offsets)
            if lanes == 1:
                function.store(target + step * group_bytes, first_half)
                function.store(target + step * group_bytes + size, second_half)
            else:
                function.store(target + step * group_bytes, _interleaved([first_half, second_half]))

    with function.loop(0, count, lanes) as top:
        group, offsets = (
            packed + top * block_depth * INT32.itemsize,
            function.load(rows + top * WORD, INT64, lanes),
        )
        is_apart = ~(offsets - offsets.lane(0)).equals(function.lane_numbers(lanes) * size)
        for are_adjacent in function.either((count - top >= lanes) & ~is_apart.any()):
            if are_adjacent:
                copy(top, group, lanes)
                continue
            with function.loop(top, count.at_most(top + lanes)) as row:
                copy(row, group + (row - top) * INT32.itemsize, 1)
    function.finish()
    return module


def _interleaved(rows: list[Register]) -> Register:
    """The first lane of each vector, then the second of each, and so on. Their number is a power of two."""
    if len(rows) == 1:
        return rows[0]
    even, odd = _interleaved(rows[::2]), _interleaved(rows[1::2])
    return even.shuffle([lane // 2 + lane % 2 * even.lanes for lane in range(2 * even.lanes)], odd)
