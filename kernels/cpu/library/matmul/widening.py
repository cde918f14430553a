"""Widening a right operand that is stored in fewer bits than the tiles take, a block at a time.

Where no instruction multiplies the two 8-bit operands as they are, the tiles multiply pairs of int16. The
weights stay 8-bit in memory, and their zero points are subtracted on the way.
"""

from typing import Generic, NamedTuple

from oarlock.graph.dtypes import INT16, INT32, INT64
from oarlock.kernels.cpu.codegen.arguments import Word, Words
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register
from oarlock.kernels.cpu.library.matmul.large_pairs import LISTS_OFFSET, split_panel
from oarlock.kernels.cpu.library.matmul.tiles import Tile

# Where in scratch memory a block is packed before it is widened, unless it was prepacked.
STAGING_OFFSET = 3 * LISTS_OFFSET


class ByteSettings(NamedTuple, Generic[Word]):
    """The arguments of `write_widening`, after the address of the zero points. Most are as in `Settings`."""

    # The number of columns, or 0 if there are no zero points.
    zero_count: Word
    depth: Word
    block_depth: Word
    packed_width: Word
    pack: Word
    depth_step: Word
    column_step: Word


class ByteReader:
    """Reads packed pairs of 8-bit weights as pairs of int16, less their columns' zero points."""

    def __init__(self, tile: Tile, arguments: Register, bases: Register) -> None:
        words = Words(arguments)
        self._tile, self._function, self._zeros = tile, bases.function, words.location(bases)
        self.at = ByteSettings(*words.take(len(ByteSettings._fields)))

    def zeros(self, column: Register) -> Register:
        """For one vector of columns, each zero point twice."""
        lanes = self._tile.lanes
        mask = self._function.first_lanes((self.at.zero_count - column).at_least(0), lanes)
        zeros = self._function.load(self._zeros + column * INT32.itemsize, INT32, lanes, mask)
        return (zeros & 0xFFFF | zeros << 16).reinterpret(INT16)

    def read(self, address: Register, zeros: Register) -> Register:
        pairs = self._function.load(address, self._tile.step.right, 2 * self._tile.lanes)
        return (pairs.astype(INT16) - zeros).reinterpret(INT32)


def write_widening(tile: Tile) -> Module:
    """kernel(arguments, bases, panels, right, start, length, column, width, next start, next column)

    It fills one block of panels: `length` steps from `start` on, of `width` columns from `column` on, which
    is a multiple of the tile's. For `pmaddubsw` it only splits the large pairs. `right` is the address of
    this member of the batch. It returns the address of the next block's stored form, to be prefetched.
    """
    function = Function(module := Module(), "kernel", 10)
    given, bases, panels, right, start, length, column, width, *following = function.parameters
    reader, size = ByteReader(tile, given, bases), tile.step.packed_word.itemsize
    at, row_bytes = reader.at, tile.columns * size

    def packed_block(start: Register, column: Register) -> Register:
        return right + (start * at.packed_width + column * (at.depth - start).at_most(at.block_depth)) * size

    staging = panels + STAGING_OFFSET
    with function.when(at.packed_width.equals(0)):
        corner = right + start * at.depth_step + column * at.column_step
        function.call(at.pack, [staging, corner, at.depth_step, at.column_step, length, width], INT64)
    packed = (at.packed_width > 0).select(packed_block(start, column), staging)

    def widen_panel(first: Register) -> None:
        lanes = range(0, tile.columns, tile.lanes)
        zeros, begin = [reader.zeros(column + first + each) for each in lanes], first * length * size
        with function.loop(begin, begin + length * row_bytes, row_bytes) as offset:
            vectors = [
                reader.read(packed + offset + each * size, own)
                for each, own in zip(lanes, zeros, strict=True)
            ]
            for each, vector in zip(lanes, vectors, strict=True):
                function.store(panels + (offset + each * size) * 2, vector)

    with function.loop(0, width, tile.columns) as first:
        if tile.step.may_saturate:
            split_panel(tile.step, packed, panels, first, length, tile.vectors, tile.lanes)
        else:
            widen_panel(first)
    function.finish(packed_block(*following))
    return module
