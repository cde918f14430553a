"""Reading and adding at positions that a tensor holds."""

from typing import Any

from oarlock.graph.builder import apply, full, shape_of
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import INT64, INTEGERS, NUMBERS
from oarlock.graph.formula import Expression, checked, constant, where
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Shape, Size, format_shape, normalize_axis, same_shape
from oarlock.graph.strided import Loops, Strided
from oarlock.graph.variable import Variable

INDEX_ERROR = "index {index} is out of range for an axis of size {limit}"


def _gathered_shape(x: TensorMeta, index: TensorMeta, axis: int) -> Shape:
    require_dtype(index, INTEGERS, "the index")
    axis = normalize_axis(axis, x.rank)
    return (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _checked_index(loops: Loops, index: Strided, x: Strided, axis: int) -> Strided:
    """The indices counted from the front, -1 for a bad one, with axes that broadcast to the result."""

    def formula(element: Expression) -> Expression:
        given, size = element.astype(INT64), constant(x.shape[axis], INT64)
        valid = checked((given >= -size) & (given < size), given, x.shape[axis], INDEX_ERROR)
        return where(valid, where(given < 0, given + size, given), -1)

    return loops.map(formula, index).take_axes([*range(index.rank), *[None] * (x.rank - axis - 1)])


def _first_rows(x: Strided, axis: int, index_rank: int) -> tuple[Strided, Size]:
    """`x` at index 0 of `axis`, with room for the index's axes, and the stride of `axis`."""
    return x.take_axes([*range(axis), *[None] * index_rank, *range(axis + 1, x.rank)]), x.strides[axis]


@define_op
class Gather(OpDefinition):
    """NumPy's `take`: the index's axes replace `axis`. A negative index counts from the end."""

    name = "gather"
    inputs = (Slot("X"), Slot("Index"))

    def infer_meta(self, x: TensorMeta, index: TensorMeta, *, axis: int) -> TensorMeta:
        return TensorMeta(_gathered_shape(x, index, axis), x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, index: Strided, *, axis: int) -> Strided:
        source, stride = _first_rows(x, axis % x.rank, index.rank)
        return loops.gather(source, _checked_index(loops, index, x, axis % x.rank), stride)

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
        return loops.scatter_add(
            x, lambda result: _first_rows(result, axis % x.rank, index.rank), rows, updates
        )

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, index: Variable, _: Variable, *, axis: int
    ) -> Any:
        return grad, None, apply("gather", grad, index, axis=axis)
