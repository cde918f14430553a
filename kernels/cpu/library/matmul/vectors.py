"""The innermost loops of a few vectors times a matrix, which read the matrix where it lies.

Such a product uses each element of the matrix only a few times, so it runs as fast as the matrix can be read.
Every loop here reads several streams at once, each as long as can be, which suits the processor's prefetcher.
The first vector brings a piece of the matrix into the cache, and the others find it there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from oarlock.graph.dtypes import DType
from oarlock.kernels.cpu.codegen.arguments import WORD
from oarlock.kernels.cpu.codegen.builder import Operand, Register, Variable
from oarlock.kernels.cpu.library.matmul.tiles import Tile
from oarlock.kernels.cpu.library.matmul.widening import ByteReader

# This many independent sums hide the latency of a multiply-add.
_SUMS = 8


class Vectors(NamedTuple):
    """`rows` vectors of `length` elements. The products of vector i go to `sums + i * sums_step`.

    A row of sums must have room for whole vectors, and with packed panels for whole panels.
    """

    dtype: DType
    lanes: int
    rows: Register
    length: Register
    # An address, and a table of each vector's offset from it.
    origin: Register
    offsets: Register
    element_step: Operand
    sums: Register
    sums_step: Operand

    def start(self, number: Register) -> Register:
        return self.origin + number.function.load(self.offsets + number * WORD)

    def sums_at(self, number: Register, column: Operand) -> Register:
        return self.sums + number * self.sums_step + column * self.dtype.itemsize

    def zeros(self, count: int) -> list[Variable]:
        return [Variable(self.sums.function.constant(0, self.dtype, self.lanes)) for _ in range(count)]


@contextmanager
def _in_streams(count: Register, streams: int) -> Iterator[list[Register]]:
    """Emits a loop over `range(count)`, cut into that many runs, and yields a number from each.

    Numbers past the end repeat the last one, so that nothing outside the matrix is read.
    """
    run = (count + (streams - 1)) / streams
    with count.function.loop(0, run) as index:
        yield [(index + run * each).at_most(count - 1) for each in range(streams)]


def times_panels(
    vectors: Vectors,
    panels: Register,
    width: Register,
    tile: Tile,
    reader: tuple[ByteReader, Register] | None = None,
) -> None:
    """Times `width` columns that are packed for `tile`. A `reader` comes with the first one's number."""
    function, step, lanes, size = panels.function, tile.step, vectors.lanes, tile.step.packed_word.itemsize
    row_bytes, panel_count = tile.columns * size, (width + (tile.columns - 1)) / tile.columns

    def multiply(numbers: list[Register], firsts: list[Register]) -> None:
        starts = [panels + first * vectors.length * size for first in firsts]
        places = [(start, each * lanes * size) for start in starts for each in range(tile.vectors)]
        columns = [first + each * lanes for first in firsts for each in range(tile.vectors)]
        zeros = [reader[0].zeros(reader[1] + column) for column in columns] if reader else []
        sources, element = [vectors.start(each) for each in numbers], Variable(function.word(0))
        sums = [vectors.zeros(len(places)) for _ in numbers]
        with function.loop(0, vectors.length * row_bytes, row_bytes) as offset:
            factors = [function.load(source + element.value, step.word).splat(lanes) for source in sources]
            element.value += vectors.element_step
            for index, (start, within) in enumerate(places):
                address = start + offset + within
                across = (
                    reader[0].read(address, zeros[index])
                    if reader
                    else function.load(address, step.word, lanes)
                )
                for factor, totals in zip(factors, sums, strict=True):
                    totals[index].value = step.add_exactly(totals[index].value, factor, across)
        for number, totals in zip(numbers, sums, strict=True):
            for column, total in zip(columns, totals, strict=True):
                function.store(vectors.sums_at(number, column), total.value)

    for is_single in function.either(vectors.rows.equals(1)):
        # Three vectors by four registers of columns, with their operands, just fit 16 registers.
        height, together = (1, -(-_SUMS // tile.vectors)) if is_single else (3, max(4 // tile.vectors, 1))
        together = -(-together // 2) if reader else together  # The zero points take registers too.
        with _in_streams(panel_count, together) as chosen, function.loop(0, vectors.rows, height) as top:
            numbers = [(top + each).at_most(vectors.rows - 1) for each in range(height)]
            multiply(numbers, [panel * tile.columns for panel in chosen])


def times_rows(vectors: Vectors, matrix: Register, row_step: Register, width: Register) -> None:
    """Times a matrix whose rows each have `width` adjacent elements."""
    function, dtype, lanes = matrix.function, vectors.dtype, vectors.lanes
    whole, unrolled = width & -lanes, vectors.length & -_SUMS
    rest = function.first_lanes(width - whole, lanes)
    with function.loop(0, vectors.rows) as number, function.loop(0, width, lanes) as column:
        function.store(vectors.sums_at(number, column), function.constant(0, dtype, lanes))

    def add(number: Register, first: Register, count: int) -> None:
        elements = vectors.start(number) + first * vectors.element_step
        factors = [
            function.load(elements + each * vectors.element_step, dtype).splat(lanes) for each in range(count)
        ]
        rows, sums = [matrix + (first + each) * row_step for each in range(count)], vectors.sums_at(number, 0)

        def add_at(offset: Register, mask: Register | None = None) -> None:
            total = function.load(rows[0] + offset, dtype, lanes, mask) * factors[0]
            for row, factor in zip(rows[1:], factors[1:], strict=True):
                total = function.load(row + offset, dtype, lanes, mask).fma(factor, total)
            function.store(sums + offset, function.load(sums + offset, dtype, lanes) + total)

        with function.loop(0, whole * dtype.itemsize, lanes * dtype.itemsize) as offset:
            add_at(offset)
        with function.when(whole < width):
            add_at(whole * dtype.itemsize, rest)

    for start, end, count in ((function.word(0), unrolled, _SUMS), (unrolled, vectors.length, 1)):
        with function.loop(start, end, count) as first, function.loop(0, vectors.rows) as number:
            add(number, first, count)


def times_columns(vectors: Vectors, matrix: Register, column_step: Register, width: Register) -> None:
    """Times a matrix whose `width` columns each have adjacent elements, as the vectors must have too."""
    function, dtype, lanes = matrix.function, vectors.dtype, vectors.lanes
    together, whole = min(lanes, _SUMS), vectors.length & -lanes
    rest = function.first_lanes(vectors.length - whole, lanes)

    def multiply(number: Register, starts: list[Register]) -> Register:
        vector, sums = vectors.start(number), vectors.zeros(together)

        def add_at(offset: Register, mask: Register | None = None) -> None:
            factors = function.load(vector + offset, dtype, lanes, mask)
            for start, total in zip(starts, sums, strict=True):
                total.value = function.load(start + offset, dtype, lanes, mask).fma(factors, total.value)

        with function.loop(0, whole * dtype.itemsize, lanes * dtype.itemsize) as offset:
            add_at(offset)
        with function.when(whole < vectors.length):
            add_at(whole * dtype.itemsize, rest)
        return _totals([each.value for each in sums])

    with _in_streams(width, together) as columns, function.loop(0, vectors.rows) as number:
        totals = multiply(number, [matrix + column * column_step for column in columns])
        for lane, column in enumerate(columns):
            function.store(vectors.sums_at(number, column), totals.lane(lane))


def _totals(vectors: list[Register]) -> Register:
    """One vector that holds the total of each of these. Their number is a power of two."""

    def neighbours_added(first: Register, second: Register | None = None) -> Register:
        end = first.lanes * (1 if second is None else 2)
        return first.shuffle(range(0, end, 2), second) + first.shuffle(range(1, end, 2), second)

    count = len(vectors)
    while len(vectors) > 1:
        vectors = [neighbours_added(*pair) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    (totals,) = vectors
    while totals.lanes > count:
        totals = neighbours_added(totals)
    return totals


def put_sums(vectors: Vectors, number: Register, target: Register, width: Register, adds: Register) -> None:
    """Writes that vector's sums to `target`, or adds them to it."""
    function, dtype, sums = target.function, vectors.dtype, vectors.sums_at(number, 0)
    whole = (width & -vectors.lanes) * dtype.itemsize
    for start, end, lanes in ((function.word(0), whole, vectors.lanes), (whole, width * dtype.itemsize, 1)):
        with function.loop(start, end, lanes * dtype.itemsize) as offset:
            total = Variable(function.load(sums + offset, dtype, lanes))
            with function.when(adds):
                total.value += function.load(target + offset, dtype, lanes)
            function.store(target + offset, total.value)
