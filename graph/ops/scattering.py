"""Reading and writing one element for each index, and replacing a part of a tensor."""

from typing import Any

from oarlock.graph.builder import apply, full, shape_of, size_of
from oarlock.graph.definition import LayoutKeepingOp, OpDefinition, Slot, define_op, require_dtype, size_slot
from oarlock.graph.dtypes import FLOATS, INDICES, INT64, INTEGERS, DType
from oarlock.graph.ir.formula import constant, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided, in_logical_order
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.gathering import from_front
from oarlock.graph.ops.reductions import positions_along, product_of_others
from oarlock.graph.ops.views import BOUNDS, require_shape, selected, sliced, view_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, at_least, format_shape, normalize_axis, same_shape


def _check_index(x: TensorMeta, index: TensorMeta, axis: int) -> None:
    require_dtype(index, INTEGERS, "the index")
    axis = normalize_axis(axis, x.rank)
    if index.rank != x.rank or not all(
        at_least(x.shape[other], index.shape[other]) for other in range(x.rank) if other != axis
    ):
        raise ValueError(
            f"the index must have the input's rank, and be no larger except on axis {axis}, but their shapes "
            f"are {format_shape(index.shape)} and {format_shape(x.shape)}"
        )


def _checked_rows(loops: Loops, index: Strided, x: Strided, axis: int) -> Strided:
    """The checked index, with size 1 on the other axes that it is broadcast along, so rows move whole."""
    if 0 not in index.shape:
        kept = (None if stride == 0 and each != axis else each for each, stride in enumerate(index.strides))
        index = index.take_axes(list(kept))
    return from_front(loops, index, x.shape[axis])


def _at_front(x: Strided, axis: int, shape: Shape) -> tuple[Strided, Size]:
    """For each point of `shape`, the element of `x` at index 0 of `axis`; and the stride of `axis`."""
    strides = (*x.strides[:axis], 0, *x.strides[axis + 1 :])
    return Strided(x.buffer, shape, strides, x.offset), x.strides[axis]


def _scatter(loops: Loops, kind: str, x: Strided, rows: Strided, updates: Strided, axis: int) -> Strided:
    return loops.scatter(kind, x, lambda result: _at_front(result, axis, updates.shape), rows, updates)


def _take(loops: Loops, x: Strided, rows: Strided, axis: int, shape: Shape) -> Strided:
    source, stride = _at_front(x, axis, shape)
    return loops.gather(source, rows, stride)


def _filled_like(x: Variable, value: float, dtype: DType | None = None) -> Variable:
    return full(shape_of(x), value, x.dtype if dtype is None else dtype)


@define_op
class TakeAlongAxis(OpDefinition):
    """For each index, the element of `X` at the index's own position, but at its value on `axis`."""

    name = "take_along_axis"
    inputs = (Slot("X"), Slot("Index"))

    def infer_meta(self, x: TensorMeta, index: TensorMeta, *, axis: int) -> TensorMeta:
        _check_index(x, index, axis)
        return TensorMeta(index.shape, x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, index: Strided, *, axis: int) -> Strided:
        return _take(loops, x, _checked_rows(loops, index, x, axis % x.rank), axis % x.rank, out.shape)

    def gradient(self, grad: Variable, out: Variable, x: Variable, index: Variable, *, axis: int) -> Any:
        return apply("combine_along_axis", _filled_like(x, 0), index, grad, axis=axis, kind="sum"), None


@define_op
class PutAlongAxis(OpDefinition):
    """`X` with `Updates` where `take_along_axis` would read. Of updates to one element, the last wins."""

    name = "put_along_axis"
    inputs = (Slot("X"), Slot("Index"), Slot("Updates"))

    def infer_meta(self, x: TensorMeta, index: TensorMeta, updates: TensorMeta, *, axis: int) -> TensorMeta:
        _check_index(x, index, axis)
        require_dtype(updates, [x.dtype], "the updates")
        if not same_shape(updates.shape, index.shape):
            raise ValueError(
                f"the updates must have shape {format_shape(index.shape)}, but they are {updates}"
            )
        return x

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, index: Strided, updates: Strided, *, axis: int
    ) -> Strided:
        axis %= x.rank
        rows = _checked_rows(loops, index, x, axis)
        if rows.shape[axis] != 1:
            # Threads write in any order, so a first scatter finds the last update of each element.
            ordinals = positions_along(loops, rows, axis).broadcast_to(rows.shape)
            targets = (*rows.shape[:axis], x.shape[axis], *rows.shape[axis + 1 :])
            nobody = loops.map(lambda: constant(-1, INT64), shape=())
            # Only the entries that will be read are cleared, so a few updates do not cost a whole table.
            table = loops.assemble(Buffer(targets, INT64), [])
            table = _scatter(loops, "assign", table, rows, nobody.broadcast_to(rows.shape), axis)
            lasts = _take(loops, _scatter(loops, "max", table, rows, ordinals, axis), rows, axis, rows.shape)
            rows = loops.map(
                lambda row, ordinal, last: where(ordinal.equals(last), row, -1), rows, ordinals, lasts
            )
        return _scatter(loops, "assign", x, rows, updates, axis)

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, index: Variable, updates: Variable, *, axis: int
    ) -> Any:
        ordinals = apply("expand", apply("positions", index, axis=axis), shape=shape_of(index))
        # The gradient is read before it is written, which lets it be written in place.
        taken = apply("take_along_axis", grad, index, axis=axis)
        if index.shape[axis] != 1:
            table = [size_of(x if each == axis % x.ndim else index, each) for each in range(x.ndim)]
            nobody = apply("expand", full((), -1, INT64), shape=table)
            lasts = apply("combine_along_axis", nobody, index, ordinals, axis=axis, kind="max")
            taken = choose(apply("take_along_axis", lasts, index, axis=axis) == ordinals, taken, 0)
        return apply("put_along_axis", grad, index, _filled_like(updates, 0), axis=axis), None, taken


@define_op
class CombineAlongAxis(OpDefinition):
    """Each element of `X` combined with the `Updates` that index it. `kind` is sum, prod, max or min.

    NaN wins a max or min, and the elements that tie for it share the gradient equally.
    """

    name = "combine_along_axis"
    inputs = PutAlongAxis.inputs

    def infer_meta(
        self, x: TensorMeta, index: TensorMeta, updates: TensorMeta, *, axis: int, kind: str
    ) -> TensorMeta:
        if kind not in ("sum", "prod", "max", "min"):
            raise ValueError(f"kind must be sum, prod, max or min, but it is {kind!r}")
        require_dtype(x, (*INDICES, *FLOATS))
        return PutAlongAxis().infer_meta(x, index, updates, axis=axis)

    def lower(
        self, loops: Loops, out: Any, x: Strided, index: Strided, updates: Strided, *, axis: int, kind: str
    ) -> Strided:
        axis %= x.rank
        shape, rows = x.shape, _checked_rows(loops, index, x, axis)
        # Along an axis on which all three repeat one element, so does the result.
        repeats = [
            each != axis
            and x.shape[each] == updates.shape[each]
            and rows.shape[each] == 1
            and x.strides[each] == updates.strides[each] == 0
            and 0 not in (*x.shape, *updates.shape)
            for each in range(x.rank)
        ]
        kept = [None if flag else each for each, flag in enumerate(repeats)]
        return _scatter(loops, kind, x.take_axes(kept), rows, updates.take_axes(kept), axis).broadcast_to(
            shape
        )

    def gradient(
        self,
        grad: Variable,
        out: Variable,
        x: Variable,
        index: Variable,
        updates: Variable,
        **attributes: Any,
    ) -> Any:
        axis, kind = attributes["axis"], attributes["kind"]

        def take(values: Variable) -> Variable:
            return apply("take_along_axis", values, index, axis=axis)

        def combine(kind: str, base: Variable, values: Variable) -> Variable:
            return apply("combine_along_axis", base, index, values, axis=axis, kind=kind)

        def over_group(kind: str, values: Variable) -> Variable:
            return take(combine(kind, _filled_like(x, int(kind == "prod"), values.dtype), values))

        if kind == "sum":
            return grad, None, take(grad)
        if kind == "prod":
            return combine(kind, grad, updates), None, take(grad * x) * product_of_others(updates, over_group)
        stays, wins = (x == out) | (x != x), updates == take(out)
        ties = combine("sum", stays.astype(INT64), wins.astype(INT64))
        share = grad / choose(ties == 0, 1, ties)
        return choose(stays, share, 0), None, choose(wins, take(share), 0)


class _Replacing(OpDefinition):
    """`X` with `Updates` where the op named `reader` would read."""

    reader: str

    def window(self, x: Strided, **attributes: Any) -> Strided:
        raise NotImplementedError

    def infer_meta(self, x: TensorMeta, updates: TensorMeta, **attributes: Any) -> TensorMeta:
        require_dtype(updates, [x.dtype], "the updates")
        require_shape(updates, self.window(view_of(x), **attributes).shape)
        return TensorMeta(x.shape, x.dtype)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, updates: Strided, **attributes: Any
    ) -> Strided:
        return loops.overwrite(x, lambda target: self.window(target, **attributes), updates)

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, updates: Variable, **attributes: Any
    ) -> Any:
        part = apply(self.reader, grad, **attributes)
        return apply(self.name, grad, _filled_like(updates, 0), **attributes), apply(
            "reshape_like", part, updates
        )


@define_op
class PutSlice(LayoutKeepingOp, _Replacing):
    name, reader = "put_slice", "slice"
    inputs = (Slot("X"), Slot("Updates"), *BOUNDS)

    def window(self, x: Strided, **attributes: Any) -> Strided:
        return sliced(x, normalize_axis(attributes.pop("axis"), x.rank), **attributes)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, updates: Strided, **attributes: Any
    ) -> Strided:
        order = out.memory_order
        attributes["axis"] = order.index(attributes["axis"] % x.rank)
        return in_logical_order(
            super().lower(loops, out, x.take_axes(order), updates.take_axes(order), **attributes), out
        )


@define_op
class PutSelect(_Replacing):
    name, reader = "put_select", "select"
    inputs = (Slot("X"), Slot("Updates"), size_slot("index", "IndexTensor"))

    def window(self, x: Strided, **attributes: Any) -> Strided:
        return selected(x, **attributes)
