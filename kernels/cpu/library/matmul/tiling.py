"""The kernels that serve one width of result, and calling them from other kernels."""

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import INT64, DType
from oarlock.graph.sizes import Size
from oarlock.kernels.cpu.codegen.arguments import WORD, Word, Words
from oarlock.kernels.cpu.codegen.builder import Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.matmul.packing import write_interleaving, write_packing
from oarlock.kernels.cpu.library.matmul.steps import Step
from oarlock.kernels.cpu.library.matmul.tiles import Ahead, tiles_for, write_tiles
from oarlock.kernels.cpu.runtime.tasks import ceiling


class TilingWords(NamedTuple, Generic[Word]):
    columns: Word
    rows: Word
    short_rows: Word
    # The addresses of functions.
    pack: Word
    tiles: Word
    short_tiles: Word


class Tiling:
    """A tile shape and its compiled kernels. Whatever keeps its `words` must keep it alive too."""

    def __init__(self, target: Target, step: Step | DType, columns: Size, interleaves: bool = False) -> None:
        """It `interleaves` if the elements of a step are not adjacent in the right operand."""
        tile, short = tiles_for(target, step, columns)
        panel = (tile.step.packed_word, tile.lanes, tile.columns)
        if interleaves:
            write = functools.partial(write_interleaving, *panel, tile.step.depth)
            self._codes = [compile_once(("interleaving", *panel, tile.step.depth), target, write)]
        else:
            self._codes = [
                compile_once(("packing", *panel), target, functools.partial(write_packing, *panel))
            ]
        self._codes += [
            compile_once(each, target, functools.partial(write_tiles, each)) for each in (tile, short)
        ]
        self.tile = tile
        self.words = TilingWords(
            tile.columns, tile.rows, short.rows, *(each.address() for each in self._codes)
        )

    def padded(self, columns: Size) -> Size:
        return ceiling(columns, self.tile.columns) * self.tile.columns


def read_tiling(words: Words) -> TilingWords[Register]:
    return TilingWords(*words.take(len(TilingWords._fields)))


def multiply_row_block(
    tiling: TilingWords[Register],
    left: Sequence[Register],
    panels: Register,
    result: Sequence[Register],
    sizes: Sequence[Register],
    ahead: Ahead | None = None,
    listed_rows: Register | None = None,
) -> None:
    """One row block across one block, with the arguments of `write_tiles`.

    `left` is an address and its two tables, and `result` an address and its table. `sizes` are the rows, the
    width, the length and whether it adds. `ahead` is what to prefetch. `listed_rows` is this row block's
    own count by default.
    """
    function, (count, *others) = panels.function, sizes
    (source, rows, depths), (target, targets) = left, result
    ahead = ahead or Ahead(Variable(panels))
    listed = count if listed_rows is None else listed_rows
    walk = [function.word(each) for each in (ahead.stride, ahead.skip, ahead.last)]
    # The last rows go in short tiles, if one or two of those waste less.
    rest = count % tiling.rows
    takes_two = (rest > 0) & (count > rest) & (rest + tiling.rows <= tiling.short_rows * 2)
    short = takes_two.select(rest + tiling.rows, (rest <= tiling.short_rows).select(rest, 0))
    long = count - short
    for tiles, first, height in ((tiling.tiles, function.word(0), long), (tiling.short_tiles, long, short)):
        with function.when(height > 0):
            arguments = [source, rows + first * WORD, depths, panels, target, targets + first * WORD]
            arguments += [height, *others, ahead.address.value, *walk, (listed - first).at_least(0)]
            ahead.address.value = function.call(tiles, arguments, INT64)
