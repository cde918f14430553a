"""Reading and adding at positions that a tensor holds."""

from dataclasses import replace
from typing import Any

from oarlock.graph.builder import apply, full, shape_of
from oarlock.graph.definition import LayoutKeepingOp, OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import FLOATS, INT64, INTEGERS, NUMBERS
from oarlock.graph.ir.formula import Expression, as_index, checked, constant, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.narrow import Narrow
from oarlock.graph.ir.views import Strided, in_logical_order
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.narrow_forms import block_numbers, widened
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, format_shape, normalize_axis, same_shape

INDEX_ERROR = "index {index} is out of range for an axis of size {limit}"
ID_ERROR = "id {index} is out of range: the embedding has {limit} rows, numbered from 0"


def _gathered_shape(x: TensorMeta, index: TensorMeta, axis: int) -> Shape:
    require_dtype(index, INTEGERS, "the index")
    axis = normalize_axis(axis, x.rank)
    return (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def from_front(loops: Loops, index: Strided, size: Size, if_bad: int = -1) -> Strided:
    """Indices into an axis of `size`, checked, as int64 and counted from the front."""

    def formula(element: Expression) -> Expression:
        given, limit = as_index(element), constant(size, INT64)
        valid = checked((given >= -limit) & (given < limit), given, size, INDEX_ERROR)
        return where(valid, where(given < 0, given + limit, given), if_bad)

    return loops.map(formula, index)


def _checked_index(loops: Loops, index: Strided, x: Strided, axis: int) -> Strided:
    """The indices counted from the front, -1 for a bad one, with axes that broadcast to the result."""
    return _against_result(from_front(loops, index, x.shape[axis]), x, axis)


def _against_result(index: Strided, x: Strided, axis: int) -> Strided:
    return index.take_axes([*range(index.rank), *[None] * (x.rank - axis - 1)])


def _checked_rows(loops: Loops, rows: Strided, x: Strided) -> Strided:
    """Like `_checked_index` on axis 0, but a negative row stays negative, so that the loops skip it."""

    def formula(row: Expression) -> Expression:
        return where(checked(row < constant(x.shape[0], INT64), row, x.shape[0], INDEX_ERROR), row, -1)

    return _against_result(loops.map(formula, rows), x, 0)


def _first_rows(x: Strided, axis: int, index_rank: int) -> tuple[Strided, Size]:
    """`x` at index 0 of `axis`, with room for the index's axes, and the stride of `axis`."""
    return x.take_axes([*range(axis), *[None] * index_rank, *range(axis + 1, x.rank)]), x.strides[axis]


def _narrow_table(loops: Loops, x: Strided, axis: int) -> Narrow | None:
    """The narrow form of a weight, if a gather can pick rows from that and widen only those."""
    form = loops.narrow_form(x)
    if form is None or not loops.is_fixed(form.values):
        return None
    return form if axis != form.packed_axis and form.shape[axis] != 1 else None


def _narrow_rows(loops: Loops, form: Narrow, index: Strided, axis: int) -> Narrow:
    """The narrow form of a gather from a tensor that has `form`. The index is checked already."""

    def rows(view: Strided, positions: Strided) -> Strided:
        source, stride = _first_rows(view, axis, index.rank)
        if view.shape[axis] == 1:
            return source
        return loops.gather(source, _against_result(positions, view, axis), stride)

    def moved(other: int | None) -> int | None:
        return None if other is None or other == axis else other if other < axis else other + index.rank - 1

    blocks = block_numbers(loops, index, form.block_size) if axis == form.block_axis else index
    return replace(
        form,
        shape=(*form.shape[:axis], *index.shape, *form.shape[axis + 1 :]),
        values=rows(form.values, index),
        scales=form.scales and rows(form.scales, blocks),
        zeros=form.zeros and rows(form.zeros, blocks),
        sums=None,
        packed_axis=moved(form.packed_axis),
        block_axis=moved(form.block_axis),
    )


@define_op
class Gather(LayoutKeepingOp):
    """NumPy's `take`: the index's axes replace `axis`. A negative index counts from the end."""

    name = "gather"
    inputs = (Slot("X"), Slot("Index"))

    def infer_meta(self, x: TensorMeta, index: TensorMeta, *, axis: int) -> TensorMeta:
        return TensorMeta(_gathered_shape(x, index, axis), x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, index: Strided, *, axis: int) -> Strided:
        axis %= x.rank
        if not out.axis_order and (form := _narrow_table(loops, x, axis)):
            rows = _narrow_rows(loops, form, from_front(loops, index, x.shape[axis]), axis)
            return widened(loops, rows, x.dtype)
        if out.axis_order:
            x, axis = x.take_axes(out.memory_order), out.memory_order.index(axis)
        source, stride = _first_rows(x, axis, index.rank)
        return in_logical_order(loops.gather(source, _checked_index(loops, index, x, axis), stride), out)

    def gradient(self, grad: Variable, out: Variable, x: Variable, index: Variable, *, axis: int) -> Any:
        return apply("index_add", full(shape_of(x), 0, x.dtype), index, grad, axis=axis), None


@define_op
class IndexAdd(OpDefinition):
    """`X` with `Updates` added where `gather` would read. Repeated indices add up."""

    name = "index_add"
    inputs = (Slot("X"), Slot("Index"), Slot("Updates"))

    def infer_meta(self, x: TensorMeta, index: TensorMeta, updates: TensorMeta, *, axis: int) -> TensorMeta:
        require_dtype(x, [dtype for dtype in NUMBERS if dtype not in INTEGERS or dtype.itemsize >= 4])
        require_dtype(updates, [x.dtype], "the updates")
        shape = _gathered_shape(x, index, axis)
        if not same_shape(updates.shape, shape):
            raise ValueError(f"the updates must have shape {format_shape(shape)}, but they are {updates}")
        return x

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, index: Strided, updates: Strided, *, axis: int
    ) -> Strided:
        rows = _checked_index(loops, index, x, axis % x.rank)
        return loops.scatter(
            "sum", x, lambda result: _first_rows(result, axis % x.rank, index.rank), rows, updates
        )

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, index: Variable, _: Variable, *, axis: int
    ) -> Any:
        return grad, None, apply("gather", grad, index, axis=axis)


@define_op
class CheckedIndex(OpDefinition):
    """Indices into `axis` of `Like`, checked, as int64 and counted from the front."""

    name = "checked_index"
    inputs = (Slot("Index"), Slot("Like", "metadata"))

    def infer_meta(self, index: TensorMeta, like: TensorMeta, *, axis: int) -> TensorMeta:
        require_dtype(index, INTEGERS, "the index")
        normalize_axis(axis, like.rank)
        return TensorMeta(index.shape, INT64)

    def lower(self, loops: Loops, out: TensorMeta, index: Strided, like: Strided, *, axis: int) -> Strided:
        return from_front(loops, index, like.shape[axis], if_bad=0)


def range_error(what: str, limit: int | None) -> str:
    rule = "cannot be negative" if limit is None else "must be at least 0 and below {limit}"
    return f"{what.replace('{', '{{').replace('}', '}}')} {rule}, but one is {{index}}"


@define_op
class InRange(OpDefinition):
    """Integers as int64, checked to be at least 0, and below `limit` if there is one. `what` names them."""

    name = "in_range"

    def infer_meta(self, x: TensorMeta, *, limit: int | None, what: str) -> TensorMeta:
        require_dtype(x, INTEGERS, what)
        return TensorMeta(x.shape, INT64)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, limit: int | None, what: str) -> Strided:
        def formula(element: Expression) -> Expression:
            given = as_index(element)
            valid = given >= 0 if limit is None else (given >= 0) & (given < limit)
            return where(checked(valid, given, limit or 0, range_error(what, limit)), given, 0)

        return loops.map(formula, x)


@define_op
class TakeRows(OpDefinition):
    """`gather` on axis 0, except that a negative row number reads zeros."""

    name = "take_rows"
    inputs = (Slot("X"), Slot("Rows"))

    def infer_meta(self, x: TensorMeta, rows: TensorMeta) -> TensorMeta:
        require_dtype(rows, [INT64], "the rows")
        return TensorMeta(_gathered_shape(x, rows, 0), x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, rows: Strided) -> Strided:
        source, stride = _first_rows(x, 0, rows.rank)
        return loops.gather(source, _checked_rows(loops, rows, x), stride)

    def gradient(self, grad: Variable, out: Variable, x: Variable, rows: Variable) -> Any:
        return apply("add_rows", full(shape_of(x), 0, x.dtype), rows, grad), None


@define_op
class AddRows(OpDefinition):
    """`X` with `Updates` added where `take_rows` would read."""

    name = "add_rows"
    inputs = (Slot("X"), Slot("Rows"), Slot("Updates"))

    def infer_meta(self, x: TensorMeta, rows: TensorMeta, updates: TensorMeta) -> TensorMeta:
        require_dtype(rows, [INT64], "the rows")
        return IndexAdd().infer_meta(x, rows, updates, axis=0)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, rows: Strided, updates: Strided) -> Strided:
        return loops.scatter(
            "sum", x, lambda result: _first_rows(result, 0, rows.rank), _checked_rows(loops, rows, x), updates
        )

    def gradient(self, grad: Variable, out: Variable, x: Variable, rows: Variable, _: Variable) -> Any:
        return grad, None, apply("take_rows", grad, rows)


def _checked_id(element: Expression, height: Size) -> Expression:
    given = as_index(element)
    return where(
        checked((given >= 0) & (given < constant(height, INT64)), given, height, ID_ERROR), given, -1
    )


@define_op
class Embedding(OpDefinition):
    """The row of `W` for each id, and zeros for `padding_idx`. A `sparse` gradient is SelectedRows."""

    name = "embedding"
    inputs = (Slot("W"), Slot("Ids"))

    def infer_meta(
        self, table: TensorMeta, ids: TensorMeta, *, padding_idx: int | None, sparse: bool
    ) -> TensorMeta:
        require_dtype(table, FLOATS, "the weight")
        require_dtype(ids, INTEGERS, "the ids")
        if table.rank != 2:
            raise ValueError(f"the weight must be a matrix with a row for each id, but it is {table}")
        return TensorMeta((*ids.shape, table.shape[1]), table.dtype)

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        table: Strided,
        ids: Strided,
        *,
        padding_idx: int | None,
        **_: bool,
    ) -> Strided:
        def row(element: Expression) -> Expression:
            given = _checked_id(element, table.shape[0])
            return given if padding_idx is None else where(given.equals(padding_idx), -1, given)

        # The padding row is gathered as zeros, which only a form without scales widens to zeros.
        if (form := _narrow_table(loops, table, 0)) and (padding_idx is None or form.scales is None):
            return widened(loops, _narrow_rows(loops, form, loops.map(row, ids), 0), table.dtype)
        source, stride = _first_rows(table, 0, ids.rank)
        return loops.gather(source, _against_result(loops.map(row, ids), table, 0), stride)

    def gradient(
        self, grad: Variable, out: Variable, table: Variable, ids: Variable, *, padding_idx: Any, sparse: bool
    ) -> Any:
        # A step that needs only the gradient may never run the look-up, so the ids are checked again.
        rows = apply("embedding_rows", ids, table)
        if padding_idx is not None:
            grad = choose(apply("unsqueeze", rows == padding_idx, axes=(-1,)), 0, grad)
        if sparse:
            height, width = table.shape
            return apply("selected_rows", grad, rows, height=height, width=width), None
        return apply("index_add", full(shape_of(table), 0, table.dtype), rows, grad, axis=0), None


@define_op
class EmbeddingRows(OpDefinition):
    """The ids as int64, checked against the height of `W`."""

    name = "embedding_rows"
    inputs = (Slot("Ids"), Slot("W", "metadata"))

    def infer_meta(self, ids: TensorMeta, table: TensorMeta) -> TensorMeta:
        require_dtype(ids, INTEGERS, "the ids")
        return TensorMeta(ids.shape, INT64)

    def lower(self, loops: Loops, out: TensorMeta, ids: Strided, table: Strided) -> Strided:
        return loops.map(lambda element: _checked_id(element, table.shape[0]), ids)
