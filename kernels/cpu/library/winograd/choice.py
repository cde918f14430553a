"""The cost model that chooses the side of a tile. Importing this module does not load LLVM."""

import math

from oarlock.graph.ir.calls import WinogradCall
from oarlock.graph.sizes import Size, SizeValues, is_static

# The side of a tile in direct convolution, and the largest side.
DIRECT, LARGEST_SIDE = 1, 4
# The output is shared out in row blocks of this many rows, which hold whole tiles of every side.
ROW_BLOCK = LARGEST_SIDE
# Transforming a filter takes as long as multiplying it by this many tiles.
FILTER_PRICE = 6
# Transforming a tile's pixels, in either direction, takes as long as multiplying them by this many filters.
TILE_PRICE = 8
# The matmuls of a block are small, and so this much slower than a large one.
_SLOWDOWN = 1.15
# The channels must be whole vectors of this many lanes, and a few tiles of them must fit in scratch memory.
_CHANNEL_MULTIPLE, _MOST_CHANNELS = 8, 2048
# Narrower or smaller convolutions gain too little to repay compiling the transforms.
_FEWEST_CHANNELS, _FEWEST_CHANNEL_PAIRS, _FEWEST_MULTIPLY_ADDS = 16, 1024, 4_000_000
# The size that an open height or width is taken to have, and the same for an open batch.
_USUAL_SIDE, _USUAL_BATCH = 64, 8


def _cost(side: int, batch: int, rows: int, columns: int, inputs: int, outputs: int) -> float:
    """In multiply-adds for one pair of channels."""
    tiles = batch * -(-rows // side) * -(-columns // side)
    for_a_tile = _SLOWDOWN + TILE_PRICE / inputs + TILE_PRICE / outputs
    return (side + 2) ** 2 * (tiles * for_a_tile + FILTER_PRICE)


def direct_is_faster(side: int, *sizes: int) -> int:
    """1 or 0, for the sizes that `sizes_of` lists. Each bind asks this, so open sizes get the better way."""
    return int(_cost(DIRECT, *sizes) <= _cost(side, *sizes))


def sizes_of(call: WinogradCall) -> tuple[Size, ...]:
    rows, columns = call.geometry
    return call.image.shape[0], rows.output_size, columns.output_size, *call.channels


def tile_side(call: WinogradCall) -> int:
    """The side to compile the call for, or `DIRECT` if it is better left to the matmul."""
    if not is_static(call.channels):
        return DIRECT
    inputs, outputs = channels = SizeValues({}).of(call.channels)
    work = call.multiply_adds()
    if (
        any(each % _CHANNEL_MULTIPLE or not _FEWEST_CHANNELS <= each <= _MOST_CHANNELS for each in channels)
        or inputs * outputs < _FEWEST_CHANNEL_PAIRS
        or (isinstance(work, int) and work < _FEWEST_MULTIPLY_ADDS)
    ):
        return DIRECT
    usual = (_USUAL_BATCH, _USUAL_SIDE, _USUAL_SIDE, inputs, outputs)
    sizes = [
        size if isinstance(size, int) else guess for size, guess in zip(sizes_of(call), usual, strict=True)
    ]
    side = min((2, LARGEST_SIDE), key=lambda side: _cost(side, *sizes))
    as_matmul = 9 * (math.prod(sizes[:3]) + 1)
    return side if _cost(side, *sizes) < as_matmul else DIRECT
