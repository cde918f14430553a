"""`variable[...]`, read and written as in NumPy, and the gathers and scatters that it is made of."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph.builder import (
    append_op,
    apply,
    building,
    current_block,
    elementwise,
    full,
    literal,
    marked_as,
    resolve,
    shape_of,
    size_of,
)
from oarlock.graph.dtypes import (
    BOOL,
    FLOATS,
    INDICES,
    INT32,
    INT64,
    INTEGERS,
    UINT64,
    DType,
    array_for,
    exact_number,
)
from oarlock.graph.program import Variable


def as_value(value: Any, dtype: DType) -> Variable:
    """What is to be written into a tensor of `dtype`: a variable, an array, a list or a number."""
    if isinstance(value, Variable):
        return value if value.dtype == dtype else value.astype(dtype)
    if isinstance(value, bool | int | float):
        return full((), value, dtype)
    if not isinstance(value, np.ndarray | np.generic | list | tuple):
        raise TypeError(f"the value must be a variable, an array or a number, but it is {value!r}")
    array = array_for(value, dtype)
    # As in NumPy, an array is cast whatever it holds, but numbers must fit.
    if not isinstance(value, np.ndarray) and dtype in INTEGERS and array.dtype.kind in "iuf" and array.size:
        for extreme in (array.min(), array.max()):
            exact_number(extreme.item(), dtype)
    return as_value(literal(array), dtype)


def larger(first: Any, second: Any) -> Any:
    are_known = isinstance(first, int) and isinstance(second, int)
    return max(first, second) if are_known else elementwise("maximum", first, second)


def smaller(first: Any, second: Any) -> Any:
    are_known = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if are_known else elementwise("minimum", first, second)


def sizes_of(x: Variable, start: int = 0, end: int | None = None) -> list[Any]:
    return [size_of(x, axis) for axis in range(x.ndim)[start:end]]


def flat_positions(mask: Variable) -> Variable:
    """The row-major indices of the elements that are true."""
    return apply("squeeze", apply("nonzero", apply("flatten", mask, start=0, end=mask.ndim)), axes=(1,))


def combine_along_axis(x: Variable, index: Variable, updates: Variable, axis: int, kind: str) -> Variable:
    """Scatters updates of the index's shape, in any dtype. `kind` is assign, sum, prod, max or min."""
    if kind == "assign":
        return apply("put_along_axis", x, index, updates, axis=axis)
    if x.dtype in (*INDICES, *FLOATS):
        return apply("combine_along_axis", x, index, updates, axis=axis, kind=kind)
    if x.dtype == UINT64 and kind in ("max", "min"):
        # With 2**63 added, their bits have the same order as signed integers.
        signed = [(each + 2**63).astype(INT64) for each in (x, updates)]
        return combine_along_axis(signed[0], index, signed[1], axis, kind).astype(UINT64) + 2**63
    # The op takes int32 and int64 only, since a GPU has no atomic operations on narrower integers.
    wide = INT32 if x.dtype.itemsize < 4 else INT64
    return combine_along_axis(x.astype(wide), index, updates.astype(wide), axis, kind).astype(x.dtype)


def _as_one_axis(x: Variable, indices: Sequence[Variable], axis: int) -> tuple[Variable, Variable]:
    """`x` with the indexed axes merged, and a flat index into it. Each index is bounds-checked first."""
    if len(indices) == 1:
        return x, indices[0]
    merged = apply("checked_index", indices[0], x, axis=axis)
    for each, index in enumerate(indices[1:], axis + 1):
        merged = merged * size_of(x, each) + apply("checked_index", index, x, axis=each)
    return apply("flatten", x, start=axis, end=axis + len(indices)), merged


def gather_at(x: Variable, indices: Sequence[Variable], axis: int = 0) -> Variable:
    """Indexes neighbouring axes, from `axis` on, with arrays that are broadcast together."""
    return apply("gather", *_as_one_axis(x, indices, axis), axis=axis)


def scatter_at(
    x: Variable, indices: Sequence[Variable], values: Variable, axis: int = 0, kind: str = "assign"
) -> Variable:
    """`x` with `values`, broadcast, where `gather_at` would read. `kind` is as in `combine_along_axis`."""
    merged, index = _as_one_axis(x, indices, axis)
    values = _fitted(values, [*sizes_of(merged, 0, axis), *sizes_of(index), *sizes_of(merged, axis + 1)])
    updates = apply("flatten", values, start=axis, end=axis + index.ndim)
    rows = apply("flatten", index, start=0, end=index.ndim)
    rows = apply("unsqueeze", rows, axes=[-1] * (merged.ndim - axis - 1))
    result = combine_along_axis(merged, apply("expand", rows, shape=shape_of(updates)), updates, axis, kind)
    return result if merged is x else apply("reshape_like", result, x)


def _fitted(values: Variable, shape: Sequence[Any]) -> Variable:
    """Broadcasts `values` as NumPy's assignment does, which also drops extra leading axes of size 1."""
    if (extra := values.ndim - len(shape)) > 0:
        values = apply("squeeze", values, axes=tuple(range(extra)))
    return apply("expand", values, shape=shape)


class _Mask(NamedTuple):
    """A boolean index: a variable, or an array, in which case the size of the selection is known."""

    source: Any

    def positions(self, sizes: Sequence[Any]) -> Variable:
        if isinstance(self.source, Variable):
            return flat_positions(self.checked(sizes))
        # This count over no axes is 1. Multiplying by it keeps the shape check from being pruned.
        count = apply("count", self.checked(sizes), axes=(), dtype=INT64)
        return literal(np.flatnonzero(self.source)) * count

    def checked(self, sizes: Sequence[Any]) -> Variable:
        rule = "a mask must have the shape of the axes that it indexes"
        return apply("require_shape", self.source, shape=sizes, rule=rule)


class _Selection:
    """A decomposed index: the `view` that integers, slices and None select, and the `arrays` into it.

    `axis` is where the arrays' axes go in the result. Any axis from there to the last array that has no array
    follows them.
    """

    def __init__(self, variable: Variable, index: Any, is_written: bool = False) -> None:
        entries = [_entry(each) for each in (index if isinstance(index, tuple) else (index,))]
        self.view = variable
        # One for each view that was taken. Given the view's new contents, it returns those of its base.
        self.inverses: list[Callable[[Variable], Variable]] = []
        # An array is a variable, or a mask with the sizes of the axes that it stands for.
        self.arrays: dict[int, Variable | tuple[_Mask, list[Any]]] = {}
        axis = 0
        for entry in _expand_ellipsis(entries, variable):
            axis += self._add(entry, axis)
        # NumPy counts integers as arrays, and puts the indexed axes first if those are not adjacent.
        picks = [number for number, entry in enumerate(entries) if isinstance(entry, Variable | int | _Mask)]
        self.axis = min(self.arrays, default=0)
        if self.arrays and picks[-1] - picks[0] >= len(picks):
            self.axis = 0
            (axis, first), *others = self.arrays.items()
            # A transpose costs nothing unless axes are merged after it or a scatter writes through it.
            if not others and not (is_written and isinstance(first, Variable)):
                order = [axis, *(each for each in range(self.view.ndim) if each != axis)]
                self.view, self.arrays = apply("transpose", self.view, perm=order), {0: first}
                self.inverses.append(lambda new: apply("transpose", new, perm=np.argsort(order).tolist()))

    def _add(self, entry: Any, axis: int) -> int:
        """Applies one entry, and returns how many axes it leaves in the view."""
        x = self.view
        if entry is None:
            self._reshape(apply("unsqueeze", x, axes=(axis,)))
        elif isinstance(entry, _Mask):
            end = axis + entry.source.ndim
            self.arrays[axis] = (entry, sizes_of(x, axis, end))
            self._reshape(apply("flatten", x, start=axis, end=end))
        elif isinstance(entry, slice):
            start, stop, step = (
                None if each is None else _integer(each) for each in (entry.start, entry.stop, entry.step)
            )
            if any(bound is not None for bound in (start, stop, step)):
                self._window("slice", axis=axis, start=start, end=stop, step=1 if step is None else step)
        elif isinstance(entry, Variable) and entry.ndim:
            self.arrays[axis] = entry
        elif isinstance(entry, Variable) and current_block().parent is not None:
            # `select` reads its index as a size, so each value of a loop's counter would be bound anew.
            self.view = gather_at(x, [entry], axis)
            self.inverses.append(lambda new: scatter_at(x, [entry], new, axis))
            return 0
        else:
            self._window("select", axis=axis, index=entry)
            return 0
        return 1

    def _reshape(self, view: Variable) -> None:
        x, self.view = self.view, view
        self.inverses.append(lambda new: apply("reshape_like", new, x))

    def _window(self, op_type: str, **attributes: Any) -> None:
        x, self.view = self.view, apply(op_type, self.view, **attributes)
        self.inverses.append(lambda new: apply(f"put_{op_type}", x, new, **attributes))

    def _indices(self) -> list[Variable]:
        """An array for each axis from `axis` to the last that is indexed.

        Those in between get all their positions. Moving them away instead would take a copy of the tensor.
        """
        axes = range(self.axis, max(self.arrays) + 1)
        between = [axis for axis in axes if axis not in self.arrays]
        indices = []
        for axis in axes:
            if axis in between:
                index = apply("arange", start=0, end=size_of(self.view, axis), step=1, dtype=INT64)
                added = len(between) - between.index(axis) - 1
            else:
                array, added = self.arrays[axis], len(between)
                index = array if isinstance(array, Variable) else array[0].positions(array[1])
            indices.append(apply("unsqueeze", index, axes=[-1] * added) if added else index)
        return indices

    def read(self) -> Variable:
        return gather_at(self.view, self._indices(), self.axis) if self.arrays else self.view

    def write(self, value: Variable) -> Variable:
        first = next(iter(self.arrays.values()), None)
        behind = self.view.ndim - self.axis - 1
        if first is None:
            new = _fitted(value, sizes_of(self.view))
        elif (
            isinstance(first, tuple)
            and len(self.arrays) == 1
            and set(value.shape[: max(value.ndim - behind, 0)]) <= {1}
        ):
            # Every position gets the same value, so `where` does it without finding the positions.
            mask = apply("flatten", first[0].checked(first[1]), start=0, end=len(first[1]))
            expanded = apply("unsqueeze", mask, axes=[-1] * behind)
            new = apply("where", expanded, _fitted(value, sizes_of(self.view)), self.view)
        else:
            new = scatter_at(self.view, self._indices(), value, self.axis)
        for inverse in reversed(self.inverses):
            new = inverse(new)
        return new


def index_variable(variable: Variable, index: Any) -> Variable:
    result = _Selection(variable, index).read()
    return apply("assign", variable) if result is variable else result


def setitem(x: Variable, index: Any, value: Any) -> Variable:
    """A new variable: `x` with `value` at `x[index]`. Where an index repeats, the last value stays."""
    if not isinstance(x, Variable):
        raise TypeError(f"x must be a variable, not {type(x).__name__}")
    return _Selection(x, index, is_written=True).write(as_value(value, x.dtype))


def assign_item(variable: Variable, index: Any, value: Any) -> None:
    """`variable[index] = value`. Ops that were added earlier still read the old contents."""
    changed = setitem(variable, index, value)
    admit_gradient(variable, value)
    append_op("assign", [changed], {}, outputs=[variable])


def admit_gradient(variable: Variable, value: Any) -> None:
    """Lets a gradient reach a `value` that is about to be written, but still not what `variable` held.

    Each earlier write is redirected through a new variable that has `stop_gradient`, and the flag is cleared
    on `variable` itself. A persistable variable keeps its flag.
    """
    is_float = isinstance(value, Variable) and value.dtype in FLOATS and variable.dtype in FLOATS
    if not is_float or variable.persistable or not variable.stop_gradient:
        return
    variable = resolve(variable, current_block())
    block, last_meta, ops = variable.block, variable.meta, []
    for op in block.ops:
        ops.append(op)
        for position in [index for index, each in enumerate(op.outputs) if each is variable]:
            stopped = Variable(block, block.program.fresh_name(op.type), op.output_metas[position])
            stopped.stop_gradient, stopped.op, variable.meta = True, op, stopped.meta
            block.add_variable(stopped)
            op.outputs = (*op.outputs[:position], stopped, *op.outputs[position + 1 :])
            with building(block=block, role=op.role), marked_as(op):
                ops.append(append_op("assign", [stopped], {}, [variable]))
    block.set_ops(ops)
    variable.stop_gradient, variable.meta = False, last_meta


def _integer(value: Any) -> Any:
    if isinstance(value, Variable):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"an index must be an integer, a slice, None, ..., an integer array or a mask, not {value!r}"
        ) from None


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, list | tuple | range | np.ndarray | bool | np.bool_):
        array = np.asarray(entry)
        if array.dtype == BOOL:
            return _Mask(array)
        entry = literal(array if array.size else array.astype(np.int64))
    return _Mask(entry) if isinstance(entry, Variable) and entry.dtype == BOOL else _integer(entry)


def _expand_ellipsis(entries: list[Any], variable: Variable) -> list[Any]:
    used = sum(
        entry.source.ndim if isinstance(entry, _Mask) else entry is not None and entry is not ...
        for entry in entries
    )
    if used > variable.ndim:
        raise IndexError(f"{used} indices are too many for {variable!r}")
    if sum(entry is ... for entry in entries) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    skipped = [slice(None)] * (variable.ndim - used)
    return [each for entry in entries for each in (skipped if entry is ... else [entry])]
