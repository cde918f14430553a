"""The walk over an image that the depthwise kernels share.

A block is a few neighbouring pixels of one row. It *writes* them, or for the filter's gradient reads their
gradient. A segment is a row of the filter, or a piece of a very long row. For each segment, a table lists the
addresses of the pixels that the block reads, and a pixel of the padding is the address of a filler. So
nothing is copied, and the sums need no bounds checks.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Literal, NamedTuple, TypeAlias

from oarlock.graph.dtypes import BFLOAT16, INT16, INT32, INT64, DType
from oarlock.kernels.cpu.codegen.arguments import WORD, Word, Words
from oarlock.kernels.cpu.codegen.builder import Operand, Register, Variable
from oarlock.kernels.cpu.library import limits

# Tables are filled in vectors of this many addresses.
TABLE_LANES = 4
# Scratch memory holds a pixel of padding, a pixel for unwanted results, the segments, and their tables.
_PIXEL_BYTES = limits.MOST_DEPTHWISE_CHANNELS * 8
_SEGMENT_BYTES = 3 * WORD
_SEGMENTS = 2 * _PIXEL_BYTES
_TABLES = _SEGMENTS + limits.MOST_DEPTHWISE_AREA * _SEGMENT_BYTES
FREE_SCRATCH = _TABLES + limits.MOST_DEPTHWISE_AREA * (limits.MOST_DEPTHWISE_PIXELS + TABLE_LANES) * WORD


# See `combining.py`.
Kind: TypeAlias = Literal["products", "maxima", "winners", "shares"]


class Term(NamedTuple):
    """That `pixel` of a block meets that `weight` of a segment and the pixel at that `entry` of its table."""

    entry: int
    pixel: int
    weight: int


class Form(NamedTuple):
    """All that a kernel's code depends on. The terms are in order."""

    kind: Kind
    dtype: DType
    lanes: int
    image_dtype: DType
    has_zero: bool
    is_transposed: bool
    pixels: int
    # How many columns of the image lie between two blocks.
    advance: int
    terms: tuple[Term, ...]

    @property
    def vector_bytes(self) -> int:
        return self.lanes * self.dtype.itemsize

    @property
    def segment_width(self) -> int:
        return max(each.weight for each in self.terms) + 1

    @property
    def table_length(self) -> int:
        return (self.terms[-1].entry // TABLE_LANES + 1) * TABLE_LANES


class Settings(NamedTuple, Generic[Word]):
    """Steps are in bytes. The table's columns follow, counted from a block's first, and then their steps."""

    # The tensor that the tables point into.
    height: Word
    width: Word
    image_step: Word
    row_step: Word
    pixel_step: Word
    # The contiguous tensor that is cut into blocks.
    rows: Word
    columns: Word
    channels: Word
    blocks_in_row: Word
    kernel_height: Word
    stride_down: Word
    dilation_down: Word
    top: Word
    segments_in_row: Word
    # The first block's first column, and how far that moves for each segment.
    origin: Word
    segment_advance: Word


class Block(NamedTuple):
    # The number of its first pixel among all, and how many of its pixels lie within the row.
    first: Register
    length: Register
    # The number of the first column of its tables.
    column: Register
    # The address of the last row that it reads.
    last_row: Register


class Walk:
    """`words` holds the image's address, its zero point's if it has one, and then the `Settings`."""

    def __init__(self, form: Form, words: Words, bases: Register, scratch: Register) -> None:
        self._form, self._function, self._scratch = form, (function := bases.function), scratch
        self.image = words.location(bases)
        has_zero, dtype = form.has_zero, form.image_dtype
        plain = function.constant(-math.inf if form.kind == "maxima" else 0, dtype)
        fill = function.load(words.location(bases), dtype) if has_zero else plain
        self._zero = fill.astype(form.dtype) if has_zero else None
        self.at: Settings[Register] = Settings(*words.take(len(Settings._fields)))
        self._columns, self._segment_count = words.rest(), Variable(function.word(0))
        self._padding, self.unwanted = scratch, scratch + _PIXEL_BYTES
        self.pixel_bytes = self.at.channels * form.dtype.itemsize
        with function.loop(0, self.at.channels, form.lanes) as channel:
            function.store(self._padding + channel * dtype.itemsize, fill.splat(form.lanes))

    @contextmanager
    def blocks(self, first: Register, end: Register) -> Iterator[Block]:
        """Loops over these blocks, which are numbered through all rows of all images."""
        function, at, pixels = self._function, self.at, self._form.pixels
        with function.loop(first / at.blocks_in_row, (end - 1) / at.blocks_in_row + 1) as number:
            passed, last_row = number * at.blocks_in_row, self._list_segments(number)
            with function.loop(
                (first - passed).at_least(0), (end - passed).at_most(at.blocks_in_row)
            ) as index:
                count = (at.columns - index * pixels).at_most(pixels)
                column = at.origin + index * self._form.advance
                self._fill_tables(column)
                yield Block(number * at.columns + index * pixels, count, column, last_row)

    def _list_segments(self, number: Register) -> Register:
        """Notes for each segment its row's address, or 0, how far it is shifted, and its number."""
        function, at, count = self._function, self.at, self._segment_count
        image, row = self.image + number / at.rows * at.image_step, number % at.rows
        count.value, last_row = function.word(0), Variable(image)
        with function.loop(0, at.kernel_height) as offset:
            if self._form.is_transposed:
                scaled = row + at.top - offset * at.dilation_down
                source = scaled / at.stride_down
                is_met = (source * at.stride_down).equals(scaled)
            else:
                source = row * at.stride_down + offset * at.dilation_down - at.top
                is_met = function.word(0).equals(0)
            address = ((source >= 0) & (source < at.height)).select(image + source * at.row_step, 0)
            with function.when(is_met), function.loop(0, at.segments_in_row) as piece:
                fields = address, piece * at.segment_advance, offset * at.segments_in_row + piece
                for position, field in enumerate(fields):
                    entry = self._scratch + count.value * _SEGMENT_BYTES
                    function.store(entry + (_SEGMENTS + position * WORD), field)
                count.value += 1
                last_row.value = last_row.value.at_least(address)
        return last_row.value

    def _fill_tables(self, first_column: Register) -> None:
        function, at, length = self._function, self.at, self._form.table_length
        with function.loop(0, self._segment_count.value) as index:
            row, shift = Words(self._scratch + _SEGMENTS + index * _SEGMENT_BYTES).take(2)
            start, width = first_column + shift, row.equals(0).select(0, at.width)
            table = self._scratch + _TABLES + index * (length * WORD)
            with function.loop(0, length * WORD, TABLE_LANES * WORD) as offset:
                columns, steps = (
                    function.load(self._columns + offset + each, INT64, TABLE_LANES)
                    for each in (0, length * WORD)
                )
                is_inside = (columns >= -start) & (columns < width - start)
                addresses = steps + (row + start * at.pixel_step)
                function.store(table + offset, is_inside.select(addresses, self._padding))

    @contextmanager
    def vectors(self, first: Operand, end: Operand) -> Iterator[tuple[Register, Register]]:
        """Loops over the vectors of these channels. Yields where each would start, and where it does.

        The last is moved back to end with the channels, so no vector needs a mask.
        """
        with self._function.loop(first, end, self._form.lanes) as channel:
            yield channel, channel.at_most(self.at.channels - self._form.lanes)

    @contextmanager
    def segments(self) -> Iterator[tuple[Register, Register]]:
        """Loops over the block's segments. Yields the number of one within the filter, and its table."""
        with self._function.loop(0, self._segment_count.value) as index:
            number = self._function.load(self._scratch + index * _SEGMENT_BYTES + (_SEGMENTS + 2 * WORD))
            yield number, self._scratch + index * (self._form.table_length * WORD) + _TABLES

    def is_padding(self, table: Register, entry: int) -> Register:
        return self._function.load(table + entry * WORD).equals(self._padding)

    def address(self, table: Register, entry: int, channel: Register) -> Register:
        return self._function.load(table + entry * WORD) + channel * self._form.image_dtype.itemsize

    def read(self, table: Register, entry: int, channel: Register) -> Register:
        """A vector of a listed pixel. An image of 8-bit integers or bfloat16 is widened."""
        function, (_, dtype, lanes, image_dtype, *_) = self._function, self._form
        address = self.address(table, entry, channel)
        if image_dtype == BFLOAT16:
            return (function.load(address, INT16, lanes).astype(INT32) << 16).view(dtype)
        elements = function.load(address, image_dtype, lanes).astype(dtype)
        return elements if self._zero is None else elements - self._zero
