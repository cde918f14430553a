"""Ops that read or give a LoD."""

import math
from typing import Any

from oarlock.graph.builder import apply, cast_to, full, shape_of, size_of
from oarlock.graph.definition import (
    OpDefinition,
    Slot,
    define_op,
    refuse_sparse,
    require_dtype,
    share_lod,
    size_slot,
)
from oarlock.graph.dtypes import FLOAT32, FLOATS, INT64, promote
from oarlock.graph.ir.formula import Expression, constant, isnan, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.kinds import Level, Parts, Sequences, WholeOp, values_of, with_lod_of
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Size, product, same_size, unknown_size

POOL_TYPES = ("sum", "average", "sqrt", "max", "first", "last")
_ENDS = ("first", "last")
_NO_ROW = 2**63 - 1


def _require_lod(x: TensorMeta) -> None:
    if not x.lod_level:
        raise TypeError(
            f"the input must be a LoD tensor, but it is {x}; declare it with static.data(..., lod_level=1), "
            "and keep its rows on the way here"
        )


def _sequence_count(x: TensorMeta) -> Size:
    return unknown_size(f"sequences({x.shape[0]})")


@define_op
class LoDLike(OpDefinition):
    """`X` with the LoD of `Like`. Decomposed, it only checks that the two have as many rows."""

    name = "lod_like"
    inputs = (Slot("X"), Slot("Like", "metadata"))
    infers_kinds = True

    def infer_meta(self, x: TensorMeta, like: TensorMeta) -> TensorMeta:
        refuse_sparse(x, like)
        if not same_size(x.shape[0], like.shape[0]):
            raise ValueError(
                f"a result of {x.shape[0]} rows cannot keep a LoD that covers {like.shape[0]}; the rows of a "
                "LoD tensor are not broadcast, but those of to_dense(x) are"
            )
        return share_lod(x, like)

    def take_apart(self, whole: WholeOp, x: Parts, like: Sequences) -> Sequences:
        return with_lod_of(values_of(x), like)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, like: Strided) -> Strided:
        return x

    def gradient(self, grad: Variable, out: Variable, x: Variable, like: Variable) -> Any:
        return grad, None


@define_op
class LoDPart(OpDefinition):
    """The innermost level of a LoD, in the form that `part` names: a field of `kinds.Level`."""

    name = "lod_part"
    inputs = (Slot("X", "metadata"),)
    infers_kinds = True

    def infer_meta(self, x: TensorMeta, *, part: str) -> TensorMeta:
        _require_lod(x)
        shape = () if part == "longest" else x.shape[:1] if part == "owners" else (_sequence_count(x),)
        return TensorMeta(shape, INT64)

    def take_apart(self, whole: WholeOp, x: Sequences, *, part: str) -> Any:
        return getattr(x.levels[-1], part)


def _column(per_sequence: Variable, rank: int) -> Variable:
    return apply("unsqueeze", per_sequence, axes=tuple(range(1, rank))) if rank > 1 else per_sequence


def _end_rows(level: Level, pool_type: str) -> Variable:
    """Each sequence's first or last row, which is -1 for an empty sequence."""
    row = level.starts if pool_type == "first" else level.starts + level.lengths - 1
    return choose(level.lengths > 0, row, -1)


def _pooled_shape(x: Variable, level: Level) -> tuple[Any, ...]:
    return size_of(level.lengths, 0), *(size_of(x, axis) for axis in range(1, x.ndim))


def _extremes(kind: str, x: Variable, level: Level, if_empty: float) -> Variable:
    """The max or min of each sequence's rows, in one pass over them."""
    owners = apply("expand", _column(level.owners, x.ndim), shape=shape_of(x))
    start = full(_pooled_shape(x, level), if_empty, x.dtype)
    return apply("combine_along_axis", start, owners, x, axis=0, kind=kind)


def _is_first_maximum(x: Variable, level: Level) -> Variable:
    def of_own_sequence(pooled: Variable) -> Variable:
        return apply("gather", pooled, level.owners, axis=0)

    rows = apply("positions", x, axis=0)
    is_maximum = (x == of_own_sequence(_extremes("max", x, level, -math.inf))) | (x != x)
    return rows == of_own_sequence(_extremes("min", choose(is_maximum, rows, _NO_ROW), level, _NO_ROW))


def _normalized(totals: Variable, level: Level, pool_type: str) -> Variable:
    if pool_type == "sum":
        return totals
    # float16 cannot count beyond 65,504.
    counts = choose(level.lengths > 0, level.lengths, 1).astype(promote(totals.dtype, FLOAT32))
    return totals / _column(apply("sqrt", counts) if pool_type == "sqrt" else counts, totals.ndim)


@define_op
class SequencePool(OpDefinition):
    """One row for each innermost sequence, and `pad_value` for an empty one. The outer levels remain."""

    name = "sequence_pool"
    infers_kinds = True

    def infer_meta(self, x: TensorMeta, *, pool_type: str, pad_value: float) -> TensorMeta:
        _require_lod(x)
        require_dtype(x, FLOATS)
        if pool_type not in POOL_TYPES:
            raise ValueError(f"pool_type must be one of {', '.join(POOL_TYPES)}, but it is {pool_type!r}")
        return TensorMeta((_sequence_count(x), *x.shape[1:]), x.dtype, lod_level=x.lod_level - 1)

    def take_apart(self, whole: WholeOp, x: Sequences, *, pool_type: str, pad_value: float) -> Parts:
        values, (*outer, level) = x
        if pool_type in _ENDS:
            pooled = apply("take_rows", values, _end_rows(level, pool_type))
        elif pool_type == "max":
            pooled = _extremes("max", values, level, -math.inf)
        else:
            wide = promote(values.dtype, FLOAT32)
            shape = _pooled_shape(values, level)
            terms = values if wide == values.dtype else values.astype(wide)
            totals = apply("index_add", full(shape, 0, wide), level.owners, terms, axis=0)
            pooled = _normalized(totals, level, pool_type)
            pooled = cast_to(pooled, values.dtype)
        if pad_value != 0 or pool_type == "max":
            pooled = choose(_column(level.lengths > 0, values.ndim), pooled, pad_value)
        return Sequences(pooled, tuple(outer)) if outer else pooled

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, pool_type: str, **_: Any) -> Variable:
        level = Level(*(apply("lod_part", x, part=part) for part in Level._fields))
        if pool_type in _ENDS:
            return apply("add_rows", full(shape_of(x), 0, x.dtype), _end_rows(level, pool_type), grad)
        if pool_type == "max":
            wins = _is_first_maximum(apply("to_dense", x), level)
            return choose(wins, apply("gather", grad, level.owners, axis=0), 0)
        return apply("gather", _normalized(grad, level, pool_type), level.owners, axis=0)


@define_op
class SequenceArgmax(OpDefinition):
    """For each sequence and column, the number among all of `X`'s elements of the first maximum.

    NaN wins, and an empty sequence gives -1. Every sequence is walked for `longest` steps. Only training
    programs that earlier releases saved have this op.
    """

    name = "sequence_argmax"
    inputs = (Slot("X"), Slot("Starts"), Slot("Lengths"), size_slot("longest", "Longest"))

    def infer_meta(
        self, x: TensorMeta, starts: TensorMeta, lengths: TensorMeta, *, longest: Size
    ) -> TensorMeta:
        if not same_size(starts.size, lengths.size):
            raise ValueError(f"there must be a start for each length, but they are {starts} and {lengths}")
        return TensorMeta((lengths.size, *x.shape[1:]), INT64)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, starts: Strided, lengths: Strided, *, longest: Size
    ) -> Strided:
        height, width = constant(x.shape[0], INT64), product(x.shape[1:])
        matrix = loops.reshape(x, (x.shape[0], width))

        def row_at(start: Expression, length: Expression, step: Expression) -> Expression:
            # Reading the last row again past a sequence's end changes neither its maximum nor where that is.
            row = start + where(step < length, step, length - 1)
            return where((length > 0) & (row < height), row, -1)

        # The axes are sequence, step and column. One step more keeps the reductions from being empty.
        rows = loops.map(
            row_at,
            starts.take_axes([0, None, None]),
            lengths.take_axes([0, None, None]),
            loops.map(position, shape=(longest + 1,)).take_axes([None, 0, None]),
        )

        def padded() -> Strided:
            """Each reduction gathers for itself, so that the padded tensor is never stored."""
            return loops.gather(matrix.take_axes([None, None, 1]), rows, matrix.strides[0])

        peaks = loops.reduce("max", padded(), [1])
        hits = loops.map(
            lambda each, peak, row: where(each.equals(peak) | isnan(each), row, height), padded(), peaks, rows
        )
        elements = loops.map(
            lambda row, column: where(row < 0, -1, row * constant(width, INT64) + column),
            loops.reduce("min", hits, [1]),
            loops.map(position, shape=(width,)),
        )
        return loops.reshape(elements, out.shape)
