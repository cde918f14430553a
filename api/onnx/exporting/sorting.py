"""Sorting and searching. NaN is larger than any number, and equals keep their order."""

import math

from oarlock.graph.dtypes import BOOL, FLOATS, INT32, INT64
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.indexing import gathered, taken
from oarlock.onnx.exporting.movement import cut
from oarlock.onnx.exporting.nodes import (
    Integer,
    Value,
    append_node,
    as_value,
    counted,
    filled,
    isnan,
    node,
    reshaped,
    shape_of,
    smaller,
    where,
)
from oarlock.onnx.exporting.subgraphs import doubling, loop
from oarlock.onnx.exporting.table import translates


def _comparable(x: Value) -> Value:
    return x.astype(INT32) if x.dtype == BOOL else x


def _order(x: Value, axis: int, length: Integer, descending: bool = False) -> Value:
    """The sorting permutation. `TopK` is stable but leaves NaN undefined, so a second sort places NaN."""

    def by(keys: Value) -> Value:
        operands = [keys, as_value([length])]
        return append_node("TopK", operands, [keys.dtype, INT64], axis=axis, largest=int(descending))[1]

    if x.dtype not in FLOATS:
        return by(_comparable(x))
    first = by(where(isnan(x), math.inf, x))
    return taken(first, by(taken(isnan(x).astype(INT32), first, axis)), axis)


@translates("argsort")
def argsort(out: TensorMeta, x: Value, *, axis: int, descending: bool) -> Value:
    return _order(x, axis % x.rank, x.size(axis), descending)


@translates("argsort_rows")
def argsort_rows(out: TensorMeta, x: Value) -> Value:
    """Sorts rows lexicographically, by a stable sort on each column from the last to the first."""
    rows, columns = x.sizes

    def turn(number: Value, carried: list[Value]) -> list[Value]:
        keys = gathered(gathered(x, -1 - number, 1), carried[0], 0)
        return [gathered(carried[0], _order(keys, 0, rows), 0)]

    return loop(turn, [counted(rows)], count=columns)[0]


@translates("searchsorted")
def searchsorted(out: TensorMeta, sequences: Value, values: Value, *, right: bool) -> Value:
    """A binary search."""
    length, sequences, values = sequences.size(-1), _comparable(sequences), _comparable(values)

    def less(first: Value, second: Value) -> Value:
        return (first < second) | (isnan(second) & ~isnan(first)) if first.dtype in FLOATS else first < second

    def halve(_: Value, low: Value, high: Value) -> list[Value]:
        middle = smaller((low + high) // 2, length - 1)
        found = gathered(sequences, middle, 0) if sequences.rank == 1 else taken(sequences, middle, -1)
        is_after = ~less(values, found) if right else less(found, values)
        return [where(is_after, middle + 1, low), where(is_after, high, middle)]

    return doubling(halve, length + 1, *(filled(shape_of(values), each, INT64) for each in (0, length)))[0]


@translates("nonzero")
def nonzero(out: TensorMeta, x: Value) -> Value:
    truths = x.astype(BOOL)
    found = node(
        "Transpose", node("NonZero", truths if x.rank else reshaped(truths, [1]), dtype=INT64), perm=[1, 0]
    )
    return found if x.rank else cut(found, 1, 0, 0)
