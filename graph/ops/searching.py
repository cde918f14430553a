"""Ops that find positions: in sorted order, or of what is not zero. Values are then gathered."""

from collections.abc import Mapping
from typing import Any

from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype, size_slot
from oarlock.graph.dtypes import ALL, BOOL, INT64, DType
from oarlock.graph.ir import calls
from oarlock.graph.ir.formula import call, constant, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.layouts import inverse
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.ops.sized import Narrow
from oarlock.graph.sizes import (
    Size,
    at_least,
    format_shape,
    normalize_axis,
    product,
    same_shape,
    unknown_size,
)


def _example(dtype: DType, rank: int = 2) -> Strided:
    return Buffer((1,) * rank, dtype).whole()


def _as_matrix(loops: Loops, x: Strided, rows: Size, columns: Size) -> Strided:
    return loops.reshape(loops.contiguous(x), (rows, columns))


@define_op
class Argsort(OpDefinition):
    """NaN is larger than any number, and the sort is stable."""

    name = "argsort"

    def infer_meta(self, x: TensorMeta, *, axis: int, descending: bool) -> TensorMeta:
        normalize_axis(axis, x.rank)
        return TensorMeta(x.shape, INT64)

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        x: Strided,
        *,
        axis: int,
        descending: bool,
        start: Size = 0,
        **_: Any,
    ) -> Strided:
        order = [*(each for each in range(x.rank) if each != axis % x.rank), axis % x.rank]
        moved, count = x.take_axes(order), out.shape[axis]
        rows = _as_matrix(loops, moved, product(moved.shape[:-1]), x.shape[axis])
        result = Buffer((rows.shape[0], count), INT64)
        found = loops.call(calls.Argsort(result=result, rows=rows, descending=bool(descending), start=start))
        return loops.reshape(found, (*moved.shape[:-1], count)).take_axes(inverse(tuple(order)))

    def required_call(self, dtype: DType) -> calls.Call:
        return calls.Argsort(result=_example(INT64).buffer, rows=_example(dtype))


@define_op
class PartialArgsort(Argsort):
    """`narrow` of `argsort`, which takes only a selection and not a whole sort."""

    name = "partial_argsort"
    inputs = Narrow.inputs

    def infer_meta(self, x: TensorMeta, *, axis: int, descending: bool, **window: Any) -> TensorMeta:
        return Narrow().infer_meta(TensorMeta(x.shape, INT64), axis=axis, **window)


@define_op
class ArgsortRows(OpDefinition):
    """The lexicographic order of a matrix's rows. Elements compare as in `argsort`."""

    name = "argsort_rows"

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        if x.rank != 2:
            raise ValueError(f"the input must be a matrix, but it is {x}")
        return TensorMeta(x.shape[:1], INT64)

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it is a sort of whole rows, which the array module does"


@define_op
class Searchsorted(PromotingOp):
    """How many elements of its ascending sequence are less than each value, or if `right`, not greater."""

    name = "searchsorted"
    inputs = (Slot("Sequences"), Slot("Values"))
    accepts = ALL

    def infer_meta(self, sequences: TensorMeta, values: TensorMeta, *, right: bool) -> TensorMeta:
        if sequences.rank != 1 and not (
            sequences.rank and same_shape(sequences.shape[:-1], values.shape[:-1])
        ):
            raise ValueError(
                "there must be one sorted sequence, or one for each row of the values, but the shapes are "
                f"{format_shape(sequences.shape)} and {format_shape(values.shape)}"
            )
        return TensorMeta(values.shape, INT64)

    def lower(
        self, loops: Loops, out: TensorMeta, sequences: Strided, values: Strided, *, right: bool
    ) -> Strided:
        rows = product(sequences.shape[:-1])
        count = product(values.shape[sequences.rank - 1 :])
        call = calls.SearchSorted(
            result=Buffer((rows, count), INT64),
            sequences=_as_matrix(loops, sequences, rows, sequences.shape[-1]),
            values=_as_matrix(loops, values, rows, count),
            right=bool(right),
        )
        return loops.reshape(loops.call(call), out.shape)

    def required_call(self, dtype: DType) -> calls.Call:
        return calls.SearchSorted(
            result=_example(INT64).buffer, sequences=_example(dtype), values=_example(dtype)
        )


@define_op
class Nonzero(OpDefinition):
    """A row of coordinates for each element that is not zero, in row-major order.

    The planner supplies the `count` of those elements, and a boolean input, where it can compile the op.
    """

    name = "nonzero"
    inputs = (Slot("X"), size_slot("count", "Count"))

    def infer_meta(self, x: TensorMeta, *, count: Size | None = None) -> TensorMeta:
        if count is not None:
            require_dtype(x, [BOOL], "an input with a count")
            if not at_least(count, 0):
                raise ValueError(f"the count cannot be negative, but it is {count}")
        return TensorMeta((unknown_size("nonzero") if count is None else count, x.rank), INT64)

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str | None:
        return None if "count" in attributes else "its size depends on data, so the host waits for the count"

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, count: Size) -> Strided:
        mask = loops.reshape(loops.contiguous(x), (product(x.shape),))
        rest = loops.call(calls.FindTrue(result=Buffer((count,), INT64), mask=mask)).take_axes([0, None])
        if x.rank <= 1:
            return rest.sliced(1, 0, x.rank)
        coordinates = []
        for size in reversed(x.shape[1:]):
            divisor = where(constant(size, INT64) > 0, constant(size, INT64), 1)
            quotient = loops.map(lambda flat, by=divisor: call("quotient", flat, by), rest)
            coordinates.append(loops.map(lambda flat, whole, by=divisor: flat - whole * by, rest, quotient))
            rest = quotient
        result = Buffer(out.shape, INT64)
        columns = enumerate([rest, *reversed(coordinates)])
        return loops.assemble(result, [(each, result.whole().sliced(1, axis, 1)) for axis, each in columns])

    def required_call(self, dtype: DType) -> calls.Call:
        return calls.FindTrue(result=_example(INT64, 1).buffer, mask=_example(BOOL, 1))
