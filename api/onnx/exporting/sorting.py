"""Sorting and searching. NaN is larger than any number, and equals keep their order."""

import math

from oarlock.graph.dtypes import BOOL, FLOATS, INT32, INT64, UINT64
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.indexing import gathered, taken
from oarlock.onnx.exporting.movement import cut
from oarlock.onnx.exporting.nodes import (
    Integer,
    OnnxTensor,
    append_node,
    as_value,
    checked_sizes,
    counted,
    filled,
    in_signed_order,
    isnan,
    node,
    reshaped,
    shape_of,
    smaller,
    where,
)
from oarlock.onnx.exporting.subgraphs import doubling, loop
from oarlock.onnx.exporting.table import translates


def _comparable(x: OnnxTensor) -> OnnxTensor:
    return in_signed_order(x) if x.dtype == UINT64 else x.astype(INT32) if x.dtype == BOOL else x


def _order(x: OnnxTensor, axis: int, length: Integer, descending: bool = False) -> OnnxTensor:
    """The sorting permutation. `TopK` is stable but leaves NaN undefined, so a second sort places NaN."""

    def by(keys: OnnxTensor) -> OnnxTensor:
        operands = [keys, as_value([length])]
        return append_node("TopK", operands, [keys.dtype, INT64], axis=axis, largest=int(descending))[1]

    if x.dtype not in FLOATS:
        return by(_comparable(x))
    first = by(where(isnan(x), math.inf, x))
    return taken(first, by(taken(isnan(x).astype(INT32), first, axis)), axis)


@translates("argsort")
def argsort(out: TensorMeta, x: OnnxTensor, *, axis: int, descending: bool) -> OnnxTensor:
    if x.shape[axis] == 0:  # The checker refuses a `TopK` of nothing.
        return filled(shape_of(x), 0, INT64)
    return _order(x, axis % x.rank, x.size(axis), descending)


@translates("partial_argsort")
def partial_argsort(
    out: TensorMeta, x: OnnxTensor, *, axis: int, descending: bool, start: Integer, length: Integer, rule: str
) -> OnnxTensor:
    part = cut(argsort(out, x, axis=axis, descending=descending), axis % x.rank, start, start + length)
    return checked_sizes(part, [start >= 0, length >= 0, start + length <= x.size(axis)])


@translates("argsort_rows")
def argsort_rows(out: TensorMeta, x: OnnxTensor) -> OnnxTensor:
    """Sorts rows lexicographically, by a stable sort on each column from the last to the first."""
    rows, columns = x.sizes

    def iterate(number: OnnxTensor, carried: list[OnnxTensor]) -> list[OnnxTensor]:
        keys = gathered(gathered(x, -1 - number, 1), carried[0], 0)
        return [gathered(carried[0], _order(keys, 0, rows), 0)]

    return loop(iterate, [counted(rows)], count=columns)[0]


@translates("searchsorted")
def searchsorted(out: TensorMeta, sequences: OnnxTensor, values: OnnxTensor, *, right: bool) -> OnnxTensor:
    """A binary search."""
    length, sequences, values = sequences.size(-1), _comparable(sequences), _comparable(values)

    def less(first: OnnxTensor, second: OnnxTensor) -> OnnxTensor:
        return (first < second) | (isnan(second) & ~isnan(first)) if first.dtype in FLOATS else first < second

    def halve(_: OnnxTensor, low: OnnxTensor, high: OnnxTensor) -> list[OnnxTensor]:
        middle = smaller((low + high) // 2, length - 1)
        found = gathered(sequences, middle, 0) if sequences.rank == 1 else taken(sequences, middle, -1)
        is_after = ~less(values, found) if right else less(found, values)
        return [where(is_after, middle + 1, low), where(is_after, high, middle)]

    return doubling(halve, length + 1, *(filled(shape_of(values), each, INT64) for each in (0, length)))[0]


@translates("nonzero")
def nonzero(out: TensorMeta, x: OnnxTensor) -> OnnxTensor:
    truths = x.astype(BOOL)
    found = node(
        "Transpose", node("NonZero", truths if x.rank else reshaped(truths, [1]), dtype=INT64), perm=[1, 0]
    )
    return found if x.rank else cut(found, 1, 0, 0)
