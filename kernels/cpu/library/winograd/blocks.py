"""What the convolution's kernel and the filter gradient's share: their arguments, and a block of tiles."""

from typing import Generic, NamedTuple

from oarlock.graph.dtypes import FLOAT32, INT32, INT64
from oarlock.kernels.cpu.codegen.arguments import WORD, Word, Words, load_fields
from oarlock.kernels.cpu.codegen.builder import Function, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.target import CACHE_LINE
from oarlock.kernels.cpu.library.matmul.tiles import Ahead
from oarlock.kernels.cpu.library.matmul.tiling import TilingWords, multiply_row_block, read_tiling
from oarlock.kernels.cpu.library.winograd.choice import LARGEST_SIDE, ROW_BLOCK
from oarlock.kernels.cpu.library.winograd.transforms import AlgorithmWords, Squares, transform
from oarlock.kernels.cpu.runtime.tasks import divided_up

FLOAT = FLOAT32.itemsize
MOST_POINTS = (LARGEST_SIDE + 2) ** 2
# No matmul on a block has more rows or more depth, and so no table has more entries.
MOST_ENTRIES = 128
# A number with these bits clear has at most 16 significant bits.
_LOW_BITS = 0xFF
# Adding this to a smaller number rounds it to a whole one.
_ROUNDER = 2.0**23


class Settings(NamedTuple, Generic[Word]):
    """The words that follow a kernel's three addresses, its tiling, and its fast and its direct algorithm."""

    batch: Word
    height: Word
    width: Word
    inputs: Word
    # The sizes of the convolution's output.
    rows: Word
    columns: Word
    outputs: Word
    # The padding.
    top: Word
    left: Word
    # How many of the filter's output channels lie side by side, and how many are transformed in one call.
    group: Word
    piece: Word
    # In bytes, from the first weight of a 3 x 3 filter in memory to its top left one, and to the next.
    first_weight: Word
    weight_step: Word
    is_direct: Word
    # The most tiles and input channels in a block, and how many of those channels are in one matmul.
    block_tiles: Word
    block_channels: Word
    chunk: Word
    # Where these lie in scratch memory: the matmuls' right operands and results, a pixel of zeros, a pixel
    # that takes the results beyond the output's edge, and the addresses of each tile's outputs.
    panels: Word
    products: Word
    zeros: Word
    discarded: Word
    output_tables: Word
    # Into how many sums the filter's gradient is cut.
    parts: Word
    epilogue: Word
    epilogue_arguments: Word


class Arguments(NamedTuple):
    """`other` is the filter, or else the output's gradient."""

    image: Register
    other: Register
    result: Register
    tiling: TilingWords[Register]
    # The addresses of two `AlgorithmWords`.
    fast: Register
    direct: Register
    at: Settings[Register]


def read_arguments(given: Register, bases: Register) -> Arguments:
    words = Words(given)
    image, other, result = (words.location(bases) for _ in range(3))
    tiling, (fast, direct) = read_tiling(words), words.take(2)
    return Arguments(image, other, result, tiling, fast, direct, load_fields(words.rest(), Settings))


def point_bytes(rows: Word, row_bytes: Word) -> Word:
    """From one point's matrix to the next. An odd number of lines spreads the points over a cache's sets."""
    return (rows * row_bytes + (CACHE_LINE - 1)) & -CACHE_LINE | CACHE_LINE  # type: ignore[operator,no-any-return]


def even_step(total: Register, most: Operand) -> Register:
    """The length of the fewest equal pieces of `total` that are no longer than `most`. It is at least 1."""
    return divided_up(total, divided_up(total, most).at_least(1)).at_least(1)


def first_row(at: Settings[Register], row_block: Register, side: Operand = 1) -> Register:
    """The number of a row block's first row of tiles, counted through the whole batch."""
    row_blocks = divided_up(at.rows, ROW_BLOCK).at_least(1)
    return row_block / row_blocks * divided_up(at.rows, side) + row_block % row_blocks * ROW_BLOCK / side


def has_short_numbers(first: Register, end: Register) -> Register:
    """Whether all floats between two addresses are whole or have few bits, so that sums may be exact.

    For ordinary data this reads only a few of them.
    """
    function, lanes = first.function, 8
    cursor = Variable(first)
    with function.forever() as leave:
        leave.when(cursor.value >= end)
        numbers = function.load(cursor.value, FLOAT32, lanes).intrinsic("fabs")
        is_short = (numbers.view(INT32) & _LOW_BITS).equals(0) | (numbers >= _ROUNDER)
        leave.when((~(is_short | (numbers + _ROUNDER - _ROUNDER).equals(numbers))).any())
        cursor.value += lanes * FLOAT
    return cursor.value >= end


def image_is_short(given: Arguments, first_row_block: Register, end_row_block: Register) -> Register:
    """`has_short_numbers` for the images that hold these row blocks."""
    at = given.at
    row_blocks = divided_up(at.rows, ROW_BLOCK).at_least(1)
    image_bytes = at.height * at.width * at.inputs * FLOAT
    ends = first_row_block / row_blocks, divided_up(end_row_block, row_blocks)
    return has_short_numbers(*(given.image + each * image_bytes for each in ends))


def write_shared_functions(function: Function) -> None:
    """Adds the functions that `Block` calls to the module of `function`."""
    _write_progression(Function(function.module, "progression", 4))
    _write_addresses(Function(function.module, "addresses", 9))


def _write_progression(function: Function) -> None:
    table, count, first, step = function.parameters
    with function.loop(0, count) as number:
        function.store(table + number * WORD, first + number * step)
    function.finish()


def _write_addresses(function: Function) -> None:
    """Lists the addresses of a square of an image's pixels, with `outside` for those beyond its edge."""
    table, size, image, height, width, pixel_bytes, top, left, outside = function.parameters
    # A row is one vector, which the next row partly overwrites.
    columns = function.lane_numbers(8) + left
    is_inside, offsets = (columns >= 0) & (columns < width), columns * pixel_bytes
    with function.loop(0, size) as number:
        row = top + number
        addresses = offsets + (image + row * width * pixel_bytes)
        function.store(
            table + number * size * WORD, (is_inside & (row >= 0) & (row < height)).select(addresses, outside)
        )
    function.finish()


class Block:
    """Writes the code for a block of tiles. Its transformed pixels are [chunks, points, tiles, chunk]."""

    def __init__(
        self, given: Arguments, algorithm: Register, scratch: Register, row_blocks: list[Register]
    ) -> None:
        self._given, self._scratch, self._function, at = given, scratch, scratch.function, given.at
        self.algorithm: AlgorithmWords[Register] = load_fields(algorithm, AlgorithmWords)
        side = self.algorithm.side
        self.points = (side + 2) * (side + 2)
        self._down, self._across = divided_up(at.rows, side), divided_up(at.columns, side)
        self.first_tile, self.end_tile = (first_row(at, each, side) * self._across for each in row_blocks)
        # The tiles of these rows are taken this many at a time, and the last block may have fewer.
        self.tiles = even_step(self.end_tile - self.first_tile, at.block_tiles)
        self._point_bytes = point_bytes(self.tiles, at.chunk * FLOAT)
        self._pixels = self.progression(self.points, scratch, self._point_bytes)
        self._square = self._function.stack_memory((MOST_POINTS + 8) * WORD)
        self.weights = self.progression(9, at.first_weight, at.weight_step)
        with self._function.loop(0, at.inputs.at_least(at.outputs) * FLOAT, 8 * FLOAT) as offset:
            self._function.store(scratch + at.zeros + offset, self._function.constant(0, FLOAT32, 8))

    def progression(self, count: Operand, first: Operand, step: Operand) -> Register:
        """A new table of evenly spaced numbers."""
        table = self._function.stack_memory(MOST_ENTRIES * WORD)
        self._function.call("progression", [table, *map(self._function.word, (count, first, step))], INT64)
        return table

    def output_table(self, number: Register) -> Register:
        """The addresses of the output pixels of the block's tile with that number."""
        return self._scratch + self._given.at.output_tables + number * (LARGEST_SIDE * LARGEST_SIDE * WORD)

    def load(
        self, first: Register, count: Register, channels: list[Register], output: Register, outside: Register
    ) -> None:
        """Transforms a range of channels of the tiles from `first` on, and fills their output tables."""
        function, at, side = self._function, self._given.at, self.algorithm.side
        input_bytes, output_bytes = at.inputs * FLOAT, at.outputs * FLOAT
        with function.loop(0, count) as number:
            line = (first + number) / self._across
            member, row = line / self._down, line % self._down * side
            column = (first + number) % self._across * side
            origin = output + member * at.rows * at.columns * output_bytes
            place = [origin, at.rows, at.columns, output_bytes, row, column, outside]
            function.call("addresses", [self.output_table(number), side, *place], INT64)
            origin = self._given.image + member * at.height * at.width * input_bytes
            place = [origin, at.height, at.width, input_bytes, row - at.top, column - at.left]
            function.call("addresses", [self._square, side + 2, *place, self._scratch + at.zeros], INT64)
            target = Variable(number * at.chunk * FLOAT)
            with function.loop(channels[0], channels[1], at.chunk) as channel:
                pixels = Squares(self._square, channel * FLOAT, side * input_bytes)
                squares = pixels, Squares(self._pixels, target.value)
                transform(
                    self.algorithm.image, *squares, 1, (channels[1] - channel).at_most(at.chunk) * FLOAT
                )
                target.value += self.points * self._point_bytes

    def multiply(
        self,
        chunk: Register,
        point: Register,
        tables: "Tables",
        rows: Register,
        depth: Register,
        adds: Operand,
    ) -> None:
        """One point's matmul, of a chunk of the transformed pixels and a panel."""
        function, tiling = self._function, self._given.tiling
        left = self._scratch + (chunk * self.points + point) * self._point_bytes
        panel, products = (function.load(each + point * WORD) for each in (tables.panels, tables.products))
        multiply_row_block(
            tiling,
            [left, tables.rows, tables.depths],
            panel,
            [products, tables.product_rows],
            [rows, tiling.columns, depth, function.word(adds)],
            Ahead(Variable(left + self._point_bytes), CACHE_LINE),
        )

    def tables(self, rows: tuple[Register, Operand], depths: tuple[Register, Operand]) -> "Tables":
        """For matmuls with at most so many rows and so much depth, each given with its step in bytes."""
        at, row_bytes = self._given.at, self._given.tiling.columns * FLOAT
        return Tables(
            self.progression(rows[0], 0, rows[1]),
            self.progression(depths[0], 0, depths[1]),
            self.progression(self.points, self._scratch + at.panels, point_bytes(depths[0], row_bytes)),
            self.progression(self.points, self._scratch + at.products, point_bytes(rows[0], row_bytes)),
            self.progression(rows[0], 0, row_bytes),
        )


class Tables(NamedTuple):
    """The offsets in a left operand, each point's panel and result, and the offsets of a result's rows."""

    rows: Register
    depths: Register
    panels: Register
    products: Register
    product_rows: Register


def filter_offset(at: Settings[Register], channel: Register, output: Register) -> Register:
    """Where the weights from an input channel to an output channel begin, in bytes."""
    within = output % at.group
    return (((output - within) * at.inputs + channel * at.group) * 9 + within) * FLOAT
