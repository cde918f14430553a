"""The dense ops with which some rows of a table are updated, at a cost that does not grow with the table."""

import functools

from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import FLOATS, INT32, INT64
from oarlock.graph.ir.formula import Expression, checked, constant, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.gathering import INDEX_ERROR
from oarlock.graph.sizes import Size, format_shape, same_shape

# The bits of a row that the first round of `GroupRows` reads, and each later one. The first has one table of
# 16 KB, and the others have a cache line for each row given.
_FIRST_BITS, _LATER_BITS = 12, 4


def _require_rows(rows: TensorMeta) -> None:
    require_dtype(rows, [INT64], "the rows")
    if rows.rank != 1:
        raise ValueError(f"the rows must be a vector, but they are {rows}")


def _slot(row: Expression, group: Expression, *, done: int, bits: int) -> Expression:
    return group.astype(INT64) * (1 << bits) + ((row >> done) & ((1 << bits) - 1))


def _first_in_slot(loops: Loops, slots: Strided, positions: Strided, count: Size) -> Strided:
    """For each entry, the least position of those that have its slot."""
    empty = loops.map(lambda: constant(2**31 - 1, INT32), shape=(count,))
    table = loops.scatter("min", empty, lambda result: (result.take_axes([None]), 1), slots, positions)
    return loops.gather(table.take_axes([None]), slots, 1)


@define_op
class GroupRows(OpDefinition):
    """Rows below `height`, with -1 for each that has occurred before; and where each occurs first."""

    name = "group_rows"
    inputs = (Slot("Rows"),)
    outputs = (Slot("Out"), Slot("Positions"))

    def infer_meta(self, rows: TensorMeta, *, height: int) -> list[TensorMeta]:
        _require_rows(rows)
        return [TensorMeta(rows.shape, INT64)] * 2

    def lower(self, loops: Loops, out: list[TensorMeta], rows: Strided, *, height: int) -> list[Strided]:
        """Each round splits the groups by a few more bits of the row, and names each by its first position.

        Unlike a hash this has no bad case, and unlike a sort its number of kernels is known in advance.
        """
        positions = loops.map(lambda: position().astype(INT32), shape=rows.shape)
        first = loops.map(lambda: constant(0, INT32), shape=rows.shape)
        done, needed = 0, max((height - 1).bit_length(), 1)
        while done < needed:
            bits = min(_LATER_BITS if done else _FIRST_BITS, needed - done)
            slots = loops.map(functools.partial(_slot, done=done, bits=bits), rows, first)
            first = _first_in_slot(loops, slots, positions, (rows.shape[0] if done else 1) * 2**bits)
            done += bits
        return [
            loops.map(lambda row, leader, own: where(leader.equals(own), row, -1), rows, first, positions),
            loops.map(lambda leader: leader.astype(INT64), first),
        ]


@define_op
class PutRows(OpDefinition):
    """The matrix `X`, with `Value` where `take_rows` would read. No row may be listed twice."""

    name = "put_rows"
    inputs = (Slot("X"), Slot("Rows"), Slot("Value"))

    def infer_meta(self, x: TensorMeta, rows: TensorMeta, values: TensorMeta) -> TensorMeta:
        _require_rows(rows)
        require_dtype(x, FLOATS)
        require_dtype(values, [x.dtype], "the values")
        shape = (*rows.shape, *x.shape[1:])
        if x.rank != 2 or not same_shape(values.shape, shape):
            raise ValueError(f"it puts {format_shape(shape)} values into a matrix, but got {values} for {x}")
        return x

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, rows: Strided, values: Strided) -> Strided:
        def in_range(row: Expression) -> Expression:
            return where(checked(row < constant(x.shape[0], INT64), row, x.shape[0], INDEX_ERROR), row, -1)

        index = loops.map(in_range, rows).take_axes([0, None])
        return loops.scatter(
            "assign", x, lambda result: (result.take_axes([None, 1]), result.strides[0]), index, values
        )
