"""Transposes matrices in registers, and in memory a few rows at a time."""

from typing import NamedTuple

from oarlock.graph.dtypes import BOOL, UINT8, DType
from oarlock.kernels.cpu.codegen.builder import Operand, Register

# How many rows are transposed at once. Rows that lie a power of two apart share one set of the first-level
# cache, which has at least this many lines.
ROWS_AT_ONCE = 8
# Shuffles are fastest within this many bytes of a vector.
_SHUFFLE_BYTES = 16


class Matrix(NamedTuple):
    """Memory in which the elements of a row are adjacent."""

    address: Register
    row_bytes: Operand


def transposed(rows: list[Register]) -> list[Register]:
    """The columns of a matrix that has a whole number of squares below each other."""
    side, lanes = rows[0].lanes, len(rows)
    squares = [rows[start : start + side] for start in range(0, lanes, side)]
    while len(squares) > 1:  # They go side by side, and then all are transposed at once.
        squares = [
            [first.shuffle(range(2 * first.lanes), second) for first, second in zip(*pair, strict=True)]
            for pair in zip(squares[::2], squares[1::2], strict=True)
        ]
    (rows,) = squares
    zips = [
        [lane // side * side + start + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
        for start in (0, side // 2)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [first.shuffle(order, second) for first, second in pairs for order in zips]
    return rows


def copy_transposed(source: Matrix, target: Matrix, rows: Register, columns: Register, dtype: DType) -> None:
    """Writes the `columns` of the source as the rows of the target, and reads nothing outside the source.

    It pads each row that it writes to a multiple of `ROWS_AT_ONCE` elements, by repeating the last one.
    """
    function, size = rows.function, dtype.itemsize
    dtype, width = UINT8 if dtype == BOOL else dtype, min(_SHUFFLE_BYTES // size, ROWS_AT_ONCE)
    for is_wide in function.either(columns >= width):
        with function.loop(0, rows, ROWS_AT_ONCE) as top:
            first = target.address + top * size
            if not is_wide:
                numbers = (top + function.lane_numbers(ROWS_AT_ONCE)).at_most(rows - 1)
                addresses = source.address + numbers * source.row_bytes
                with function.loop(0, columns) as left:
                    vector = function.load(addresses + left * size, dtype)
                    function.store(first + left * target.row_bytes, vector)
                continue
            starts = [
                source.address + (top + each).at_most(rows - 1) * source.row_bytes
                for each in range(ROWS_AT_ONCE)
            ]
            with function.loop(0, columns, width) as column:
                # The last block overlaps the one before it, so that every block is whole.
                left = column.at_most(columns - width)
                block = [function.load(start + left * size, dtype, width) for start in starts]
                for each, vector in enumerate(transposed(block)):
                    function.store(first + (left + each) * target.row_bytes, vector)
