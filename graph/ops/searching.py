"""Ops that find positions: in sorted order, or of what is not zero. Values are then gathered."""

from collections.abc import Mapping
from typing import Any

from oarlock.graph.definition import OpDefinition, Slot, define_op
from oarlock.graph.dtypes import ALL, INT64
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.sizes import format_shape, normalize_axis, same_shape, unknown_size


class _Sorting(OpDefinition):
    """NaN is larger than any number, and the sort is stable."""

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it is a sort, which the array module does"


@define_op
class Argsort(_Sorting):
    name = "argsort"

    def infer_meta(self, x: TensorMeta, *, axis: int, descending: bool) -> TensorMeta:
        normalize_axis(axis, x.rank)
        return TensorMeta(x.shape, INT64)


@define_op
class ArgsortRows(_Sorting):
    """The lexicographic order of a matrix's rows."""

    name = "argsort_rows"

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        if x.rank != 2:
            raise ValueError(f"the input must be a matrix, but it is {x}")
        return TensorMeta(x.shape[:1], INT64)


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

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it is a binary search, which the array module does"


@define_op
class Nonzero(OpDefinition):
    """A row of coordinates for each element that is not zero, in row-major order."""

    name = "nonzero"

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        return TensorMeta((unknown_size("nonzero"), x.rank), INT64)

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "its size depends on data, so the host waits for the count"
