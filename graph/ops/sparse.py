"""SelectedRows: the ops that make, merge and read it, and the rules by which dense ops accept it."""

from collections.abc import Callable
from typing import Any

from oarlock.graph.builder import append_op, apply, full, shape_of, size_of
from oarlock.graph.definition import (
    DENSIFY,
    OpDefinition,
    Slot,
    SparseRule,
    define_op,
    find_definition,
    refuse_sparse,
    require_dtype,
)
from oarlock.graph.dtypes import BOOL, FLOATS, INT32, INT64, DType
from oarlock.graph.kinds import Parts, SparseRows, WholeOp, values_of
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops import elementwise, rows as _rows, views  # noqa: F401 (they define ops used below)
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, same_shape, unknown_size


def _summed(values: Variable, rows: Variable, height: Any) -> Variable:
    zeros = full((height, size_of(values, 1)), 0, values.dtype)
    return apply("index_add", zeros, rows, values, axis=0)


def densified(parts: Parts) -> Variable:
    if not isinstance(parts, SparseRows):
        return values_of(parts)
    if parts.values.dtype != BOOL:
        return _summed(parts.values, parts.rows, parts.height)
    dissenters = _summed((parts.values != parts.absent).astype(INT32), parts.rows, parts.height)
    return dissenters == 0 if parts.absent else dissenters > 0


def merged_in_place(x: SparseRows) -> tuple[Variable, Variable]:
    """Merges repeated rows: a repeat's number becomes -1, and its values are added to the first listing.

    Both keep their shapes, so no size depends on the data and a step needs no new bind.
    """
    rows, positions = append_op("group_rows", [x.rows], {"height": x.height}).outputs
    return rows, apply("add_rows", full(shape_of(x.values), 0, x.values.dtype), positions, x.values)


def _require_sparse(x: TensorMeta) -> None:
    if not x.is_sparse:
        raise TypeError(
            f"the input must be SelectedRows, such as a sparse embedding's gradient, but it is {x}"
        )


@define_op
class MakeSelectedRows(OpDefinition):
    """A matrix of `height` rows, with a row of `Value` for each element of `Rows`, which must be in range."""

    name = "selected_rows"
    inputs = (Slot("Value"), Slot("Rows"))
    infers_kinds = True

    def infer_meta(self, values: TensorMeta, rows: TensorMeta, *, height: int, width: int) -> TensorMeta:
        refuse_sparse(values, rows)
        require_dtype(values, FLOATS, "the values")
        require_dtype(rows, [INT64], "the rows")
        if not same_shape(values.shape, (*rows.shape, width)):
            raise ValueError(f"there must be {width} values for each row, but they are {values} and {rows}")
        return TensorMeta((height, width), values.dtype, is_sparse=True)

    def take_apart(
        self, whole: WholeOp, values: Parts, rows: Parts, *, height: int, width: int
    ) -> SparseRows:
        rank = values_of(rows).ndim
        matrix, listed = (apply("flatten", values_of(each), start=0, end=rank) for each in (values, rows))
        return SparseRows(matrix, listed, height)

    def gradient(self, grad: Variable, out: Variable, values: Variable, rows: Variable, **_: int) -> Any:
        return apply("gather", grad, rows, axis=0), None


@define_op
class ToDense(OpDefinition):
    """The dense tensor that SelectedRows stands for, or a LoD tensor without its LoD."""

    name = "to_dense"
    infers_kinds = True

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        if x.is_dense:
            raise TypeError(f"the input must be a LoD tensor or SelectedRows, but it is {x}")
        return TensorMeta(x.shape, x.dtype)

    def take_apart(self, whole: WholeOp, x: Parts) -> Variable:
        return densified(x)

    def gradient(self, grad: Variable, out: Variable, x: Variable) -> Variable:
        return grad


@define_op
class StoredValues(OpDefinition):
    """The values of SelectedRows, with a row for each that it lists."""

    name = "get_tensor_from_selected_rows"
    infers_kinds = True

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        _require_sparse(x)
        return TensorMeta((unknown_size("rows"), *x.shape[1:]), x.dtype)

    def take_apart(self, whole: WholeOp, x: SparseRows) -> Variable:
        return x.values


@define_op
class Merge(OpDefinition):
    """The same tensor, with each row listed once and in ascending order."""

    name = "merge_selected_rows"
    infers_kinds = True

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        _require_sparse(x)
        require_dtype(x, FLOATS)
        return x

    def take_apart(self, whole: WholeOp, x: SparseRows) -> SparseRows:
        rows, positions = append_op("unique_rows", [x.rows], {}).outputs
        return SparseRows(_summed(x.values, positions, size_of(rows, 0)), rows, x.height)

    def gradient(self, grad: Variable, out: Variable, x: Variable) -> Variable:
        return grad


@define_op
class MergedValues(StoredValues):
    """Like the stored values, but a row's first listing has the sum of all, and its repeats have zeros."""

    name = "merged_values"

    def take_apart(self, whole: WholeOp, x: SparseRows) -> Variable:
        return merged_in_place(x)[1]


@define_op
class WithValues(OpDefinition):
    """SelectedRows that lists the rows of `X`, with other values."""

    name = "with_values"
    inputs = (Slot("X"), Slot("Value"))
    infers_kinds = True

    def infer_meta(self, x: TensorMeta, values: TensorMeta) -> TensorMeta:
        _require_sparse(x)
        refuse_sparse(values)
        require_dtype(values, [x.dtype], "the values")
        return x

    def take_apart(self, whole: WholeOp, x: SparseRows, values: Variable) -> SparseRows:
        return x._replace(values=values)


@define_op
class DropRows(OpDefinition):
    """`X`, or where `Condition` is true SelectedRows whose rows are all -1, which an update passes over.

    Only an update that `moves_only_listed_rows` may read it.
    """

    name = "drop_rows"
    inputs = (Slot("X"), Slot("Condition"))
    infers_kinds = True

    def infer_meta(self, x: TensorMeta, condition: TensorMeta) -> TensorMeta:
        _require_sparse(x)
        require_dtype(condition, [BOOL], "the condition")
        return x

    def take_apart(self, whole: WholeOp, x: SparseRows, condition: Variable) -> SparseRows:
        return x._replace(rows=elementwise.choose(condition, -1, x.rows))


@define_op
class UniqueRows(OpDefinition):
    """Each row once, in ascending order. For each row given, `Positions` says where in `Out` it is."""

    name = "unique_rows"
    inputs = (Slot("Rows"),)
    outputs = (Slot("Out"), Slot("Positions"))

    def infer_meta(self, rows: TensorMeta) -> list[TensorMeta]:
        return [TensorMeta((unknown_size("unique_rows"),), INT64), rows]

    def why_not_compiled(self, attributes: Any) -> str:
        return "finding the rows that repeat takes a sort"


def _accept(op_types: str, stays_sparse: Callable[..., bool], take_apart: Callable[..., Parts]) -> None:
    for op_type in op_types.split():
        find_definition(op_type).sparse_rule = SparseRule(stays_sparse, take_apart)


def _on_values(whole: WholeOp, *operands: Parts, **_: Any) -> SparseRows:
    """For an op that is linear in its one sparse operand, so that absent and repeated rows stay right."""
    (sparse,) = (each for each in operands if isinstance(each, SparseRows))
    return sparse._replace(values=whole.dense(*operands)[0])


def _test_values(whole: WholeOp, x: SparseRows, *, absent: bool = False) -> SparseRows:
    return _on_values(whole, x)._replace(absent=absent)


def _of_floats(*operands: TensorMeta) -> bool:
    if any(each.is_sparse and each.dtype not in FLOATS for each in operands):
        raise TypeError(f"it takes SelectedRows only of floats; {DENSIFY}")
    return True


def _without_bias(x: TensorMeta, *, bias: float, **_: Any) -> bool:
    if bias:
        raise ValueError(f"a bias would change the rows that SelectedRows lacks; {DENSIFY}")
    return _of_floats(x)


def _between_floats(x: TensorMeta, *, dtype: DType, **_: bool) -> bool:
    if dtype not in FLOATS:
        raise TypeError(f"SelectedRows can be cast only to a float; {DENSIFY}")
    return _of_floats(x)


def _by_one_number(x: TensorMeta, factor: TensorMeta) -> bool:
    if factor.is_sparse or factor.size != 1 or factor.rank > x.rank:
        raise TypeError(f"SelectedRows can be multiplied or divided only by one number; {DENSIFY}")
    return _of_floats(x)


def _of_one_shape(x: TensorMeta, y: TensorMeta) -> bool:
    if not same_shape(x.shape, y.shape):
        raise ValueError(f"SelectedRows is not broadcast, so the two must have one shape; {DENSIFY}")
    return _of_floats(x, y) and x.is_sparse and y.is_sparse


def _mapped(function: Callable[[Variable], Variable], parts: Parts) -> Parts:
    values = function(values_of(parts))
    return parts._replace(values=values) if isinstance(parts, SparseRows) else values


def _sparse_shape(whole: WholeOp) -> Shape:
    return next(meta.shape for metas in whole.inputs.values() for meta in metas if meta.is_sparse)


def _add(whole: WholeOp, *terms: Parts) -> Parts:
    dtype = whole.outputs[0].dtype
    x, y = (_mapped(lambda each: each if each.dtype == dtype else each.astype(dtype), term) for term in terms)
    if isinstance(x, SparseRows) and isinstance(y, SparseRows):
        values, rows = (apply("concat", pair, axis=0) for pair in ([x.values, y.values], [x.rows, y.rows]))
        return SparseRows(values, rows, x.height)
    dense, sparse = (y, x) if isinstance(x, SparseRows) else (x, y)
    assert isinstance(sparse, SparseRows)
    # A dense term of unknown sizes must turn out to fit the whole height, not only the rows that are listed.
    if values_of(dense).meta.shape != (shape := _sparse_shape(whole)):
        dense = apply("expand", dense, shape=shape)
    return apply("index_add", dense, sparse.rows, sparse.values, axis=0)


_accept("assign", lambda x: True, lambda whole, x: x)
_accept("neg", _of_floats, _on_values)
_accept("scale", _without_bias, _on_values)
_accept("cast", _between_floats, _on_values)
_accept("multiply", lambda x, y: _by_one_number(x, y) if x.is_sparse else _by_one_number(y, x), _on_values)
_accept("divide", _by_one_number, _on_values)
_accept("add", _of_one_shape, _add)
_accept("subtract", _of_one_shape, lambda whole, x, y: _add(whole, x, _mapped(Variable.__neg__, y)))
_accept("isnan isinf", _of_floats, _test_values)
_accept("isfinite", _of_floats, lambda whole, x: _test_values(whole, x, absent=True))
