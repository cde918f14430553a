"""A list of tensors in a program, whose length and element shapes may be known only to a run.

A list is no kind of variable. It is a Python object made of *parts*, each of which holds some consecutive
elements in dense variables. So it needs no op of its own, and has gradients. Appending adds a part and copies
nothing. To pass through a branch or a loop, a list is packed into two variables.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from oarlock.graph.builder import apply, full, size_of
from oarlock.graph.dtypes import BOOL, INT64, DType
from oarlock.graph.indexing import sizes_of
from oarlock.graph.ops.control_flow import append_switch
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.manipulation import concat, flatten, moveaxis, stack, unsqueeze
from oarlock.tensor.scans import cumsum
from oarlock.tensor.sized import arange

# The sizes that all elements are known to have, with None for the others.
Sizes: TypeAlias = tuple[int | None, ...]
# An int, or a 0-d int64 tensor.
Integer: TypeAlias = Any


def common_sizes(every: Sequence[Sizes]) -> Sizes:
    if len({len(each) for each in every}) > 1:
        raise NotImplementedError("a list whose elements differ in rank")
    return tuple(first if {first}.issuperset(rest) else None for first, *rest in zip(*every, strict=True))


def _known(shape: Sequence[int]) -> Sizes:
    return tuple(None if size < 0 else size for size in shape)


def _reshaped(x: Variable, sizes: Sequence[Integer]) -> Variable:
    """Unlike in `reshape`, a size of 0 means 0."""
    return apply("reshape_like", x, full(sizes, False, BOOL))


def _vector(numbers: Sequence[Integer]) -> Variable:
    return stack([full((), each, INT64) for each in numbers]) if numbers else full([0], 0, INT64)


def _offsets(counts: Variable) -> Variable:
    return concat([full([1], 0, INT64), cumsum(counts, 0)])


def _required(x: Variable, holds: Variable, rule: str) -> Variable:
    return apply("require_elements", x, holds, rule=rule)


def _entry(x: Variable, index: Integer) -> Variable:
    return apply("gather", x, full((), index, INT64), axis=0)


def _interleaving(lengths: Variable, rows: Integer, total: Integer) -> Variable:
    """Where the entries of matrices [rows, length] that stand side by side lie if each is stored whole."""
    offsets, columns = _offsets(lengths), arange(0, total, 1, INT64)
    owners = apply("searchsorted", offsets[1:], columns, right=True)
    starts, widths = (apply("gather", each, owners, axis=0) for each in (offsets, lengths))
    return flatten(starts * rows + columns - starts + unsqueeze(arange(0, rows, 1, INT64), 1) * widths)


class Part(Protocol):
    """Consecutive elements of a list, which have one dtype and one rank."""

    @property
    def length(self) -> Integer: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def sizes(self) -> Sizes: ...

    def at(self, index: Integer) -> Variable:
        """`index` must be in range, and not negative."""

    def packed(self) -> "Packed": ...


@dataclass(frozen=True, eq=False)
class Single:
    """One element."""

    element: Variable
    length = 1

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def sizes(self) -> Sizes:
        return _known(self.element.shape)

    def at(self, index: Integer) -> Variable:
        return self.element

    def packed(self) -> "Packed":
        return Stack(unsqueeze(self.element, 0)).packed()


@dataclass(frozen=True, eq=False)
class Stack:
    """Elements of one shape: the slices of `rows` along its first axis."""

    rows: Variable

    @property
    def length(self) -> Integer:
        return size_of(self.rows, 0)

    @property
    def dtype(self) -> DType:
        return self.rows.dtype

    @property
    def sizes(self) -> Sizes:
        return _known(self.rows.shape[1:])

    def at(self, index: Integer) -> Variable:
        return _entry(self.rows, index)

    def packed(self) -> "Packed":
        shapes = full([self.length, len(self.sizes)], 0, INT64) + _vector(sizes_of(self.rows, 1))
        return Packed(flatten(self.rows), shapes, self.sizes)


class Packed:
    """Elements of any shapes. `values` has them flattened, end to end, and `shapes` is [length, rank]."""

    def __init__(
        self, values: Variable, shapes: Variable, sizes: Sizes, offsets: Variable | None = None
    ) -> None:
        self.values, self.shapes, self.sizes = values, shapes, sizes
        self.length: Integer = size_of(shapes, 0)
        self.dtype: DType = values.dtype
        # Built here, so that a loop that reads the elements does not sum their sizes in each iteration.
        if offsets is None:
            columns = (shapes[:, axis] for axis in range(len(sizes)))
            offsets = _offsets(math.prod(columns, start=full([self.length], 1, INT64)))
        self.offsets: Variable = offsets

    @staticmethod
    def empty(dtype: DType, sizes: Sizes) -> "Packed":
        return Packed(full([0], 0, dtype), full([0, len(sizes)], 0, INT64), sizes)

    def _sizes_from(self, shape: Variable) -> list[Integer]:
        return [shape[axis] if size is None else size for axis, size in enumerate(self.sizes)]

    def _values_from(self, start: Integer, count: Integer) -> Variable:
        first, rule = _entry(self.offsets, start), "a list's values must fit its shapes"
        return apply("narrow", self.values, axis=0, start=first, length=count, rule=rule)

    def at(self, index: Integer) -> Variable:
        sizes = self._sizes_from(_entry(self.shapes, index))
        # A slice's start would be a size, and a loop over the elements would bind its body in each iteration.
        positions = arange(0, math.prod(sizes), 1, INT64) + _entry(self.offsets, index)
        return _reshaped(apply("gather", self.values, positions, axis=0), sizes)

    def packed(self) -> "Packed":
        return self

    def taken(self, numbers: Variable) -> "Packed":
        starts, ends = (apply("gather", self.offsets, each, axis=0) for each in (numbers, numbers + 1))
        offsets = _offsets(ends - starts)
        positions = arange(0, offsets[-1], 1, INT64)
        owners = apply("searchsorted", offsets[1:], positions, right=True)
        positions = positions + apply("gather", starts - offsets[:-1], owners, axis=0)
        values, shapes = (
            apply("gather", self.values, positions, axis=0),
            apply("gather", self.shapes, numbers, axis=0),
        )
        return Packed(values, shapes, self.sizes, offsets)

    def sliced(self, start: Integer, end: Integer) -> "Packed":
        count = _entry(self.offsets, end) - _entry(self.offsets, start)
        return Packed(self._values_from(start, count), self.shapes[start:end], self.sizes)

    def joined(self, axis: int, is_new_axis: bool) -> Variable:
        """The elements stacked along a new axis, or concatenated along one of theirs."""
        rank = len(self.sizes)
        axis, rule = normalize_axis(axis, rank + is_new_axis), "an empty list cannot be joined"
        first = apply("narrow", self.shapes, axis=0, start=0, length=1, rule=rule)
        is_free = arange(0, rank, 1, INT64) == (-1 if is_new_axis else axis)
        rule = "the shapes of a list's elements must fit together to be joined"
        fits = (self.shapes == first) | is_free
        shapes = _required(self.shapes, fits, rule)
        # The values depend on the check through their count, even if all their sizes are known.
        values = self._values_from(0, size_of(self.values, 0) + (shapes - self.shapes).sum())
        sizes = self._sizes_from(shapes[0])
        if is_new_axis:
            return moveaxis(_reshaped(values, [self.length, *sizes]), 0, axis)
        sizes[axis] = total = shapes[:, axis].sum()
        if axis:
            rows, width = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
            order = _interleaving(shapes[:, axis], rows, total)
            values = apply("gather", _reshaped(values, [rows * total, width]), order, axis=0)
        return _reshaped(values, sizes)


@dataclass(frozen=True, eq=False)
class TensorList:
    """It never changes: each operation gives a new list. A negative position counts from the end."""

    parts: tuple[Part, ...] = ()

    @staticmethod
    def of(elements: Sequence[Variable]) -> "TensorList":
        return TensorList(tuple(map(Single, elements)))

    @staticmethod
    def split(x: Variable, lengths: Variable, axis: int) -> "TensorList":
        """The pieces of `x` along an axis. `lengths` is an int64 vector, whose own length may be open."""
        axis, sizes = normalize_axis(axis, x.ndim), sizes_of(x)
        rule = "the lengths of the pieces must add up to the axis's size, and not be negative"
        lengths = _required(lengths, (lengths >= 0) & (lengths.sum() == sizes[axis]), rule)
        shapes = apply("where", arange(0, x.ndim, 1, INT64) == axis, unsqueeze(lengths, 1), _vector(sizes))
        known = tuple(None if at == axis else size for at, size in enumerate(_known(x.shape)))
        if axis:
            order = _interleaving(lengths, math.prod(sizes[:axis]), sizes[axis])
            rows = _reshaped(x, [math.prod(sizes[: axis + 1]), math.prod(sizes[axis + 1 :])])
            x = apply("gather", rows, apply("argsort", order, axis=0, descending=False), axis=0)
        return TensorList((Packed(flatten(x), shapes, known),))

    @property
    def length(self) -> Integer:
        lengths = [part.length for part in self.parts]
        known = sum(each for each in lengths if isinstance(each, int))
        return sum((each for each in lengths if not isinstance(each, int)), known)

    @property
    def sizes(self) -> Sizes:
        return common_sizes([part.sizes for part in self.parts])

    def _elements(self) -> list[Variable] | None:
        singles = [part.element for part in self.parts if isinstance(part, Single)]
        return singles if len(singles) == len(self.parts) else None

    def _position(self, position: Integer, beyond: int = 0) -> Integer:
        """The position from the front, checked to be below the length plus `beyond`."""
        length = self.length
        if isinstance(position, int) and isinstance(length, int):
            if not -length <= position < length + beyond:
                raise IndexError(f"position {position} is outside a list of {length} elements")
            return position + length if position < 0 else position
        if not self.parts and not beyond:
            raise IndexError("the list is empty")
        position = full((), position, INT64)
        position = apply("where", position < 0, position + length, position)
        is_inside = (position >= 0) & (position < length + beyond)
        return _required(position, is_inside, "a position must be inside its list")

    def at(self, position: Integer) -> Variable:
        if isinstance(position, int):
            # Elements at either end are found without knowing how many lie beyond them.
            near = self.parts[: position + 1] if position >= 0 else self.parts[position:][::-1]
            if len(near) == max(position + 1, -position) and all(isinstance(each, Single) for each in near):
                return near[-1].at(0)
        position = self._position(position)
        if len(self.parts) == 1 and not isinstance(self.parts[0], Single):
            return self.parts[0].at(position)
        common_sizes([part.sizes for part in self.parts])
        starts = list(itertools.accumulate((part.length for part in self.parts[:-1]), initial=0))
        number = (_vector(starts) <= position).astype(INT64).sum() - 1

        def read(part: Part, start: Integer) -> list[Variable]:
            return [part.at(position - start)]

        pairs = zip(self.parts, starts, strict=True)
        return append_switch(number, [functools.partial(read, *each) for each in pairs])[0]

    def inserted(self, element: Variable, position: Integer | None = None) -> "TensorList":
        """Without a position, the element is appended."""
        if position is None:
            return TensorList((*self.parts, Single(element)))
        return self._spliced(self._position(position, beyond=1), 0, [Single(element)])

    def erased(self, position: Integer = -1) -> "TensorList":
        return self._spliced(self._position(position), 1, [])

    def _spliced(self, start: Integer, removed: int, added: Sequence[Part]) -> "TensorList":
        if isinstance(start, int) and self._elements() is not None:
            return TensorList((*self.parts[:start], *added, *self.parts[start + removed :]))
        whole = self.packed() if self.parts else Packed.empty(added[0].dtype, added[0].sizes)
        return TensorList((whole.sliced(0, start), *added, whole.sliced(start + removed, whole.length)))

    def packed(self) -> Packed:
        """The list must have a part, which gives its dtype and rank."""
        sizes, parts = self.sizes, [part.packed() for part in self.parts]
        if len({part.dtype for part in parts}) > 1:
            raise TypeError("the elements of a list must have one dtype")
        if len(parts) == 1:
            return parts[0]
        return Packed(concat([each.values for each in parts]), concat([each.shapes for each in parts]), sizes)

    def as_one_part(self) -> Stack | Packed:
        """A stack if the elements are known to have one shape. The list must have a part."""
        parts = [each for each in self.parts if isinstance(each, Single | Stack)]
        if len(parts) < len(self.parts) or (parts[1:] and None in self.sizes):
            return self.packed()
        rows = [each.rows if isinstance(each, Stack) else unsqueeze(each.element, 0) for each in parts]
        return Stack(concat(rows) if rows[1:] else rows[0])

    def taken(self, numbers: Variable) -> "TensorList":
        """The elements at a vector of positions, which must be in range and not negative."""
        if isinstance(whole := self.as_one_part(), Packed):
            return TensorList((whole.taken(numbers),))
        return TensorList((Stack(apply("gather", whole.rows, numbers, axis=0)),))

    def joined(self, axis: int, is_new_axis: bool = False) -> Variable:
        """The elements concatenated along one of their axes, or stacked along a new one."""
        if not self.parts:
            raise ValueError("an empty list cannot be joined")
        if (elements := self._elements()) is not None:
            return stack(elements, axis) if is_new_axis else concat(elements, axis)
        if len(self.parts) > 1 or not isinstance(only := self.parts[0], Stack):
            return self.packed().joined(axis, is_new_axis)
        axis = normalize_axis(axis, len(only.sizes) + is_new_axis)
        moved = moveaxis(only.rows, 0, axis)
        return moved if is_new_axis else flatten(moved, axis, axis + 1)


def loop_record(appended: TensorList) -> list[Variable]:
    """What a loop's body yields to be stacked, for the elements that one iteration appends to a list.

    Carrying the list would copy it in each iteration. `from_loop_records` is given the stacks.
    """
    if not appended.parts:
        return []
    if len(appended.parts) == 1 and isinstance(only := appended.parts[0], Single) and None not in only.sizes:
        return [only.element]
    packed = appended.packed()
    # A 1 in front of each shape tells it from the zeros with which the loop pads.
    return [packed.values, concat([full([packed.length, 1], 1, INT64), packed.shapes], 1)]


def from_loop_records(stacks: Sequence[Variable], sizes: Sizes) -> TensorList:
    """The elements that all iterations have appended. A loop pads its stacks to the largest record."""
    if len(stacks) < 2:
        return TensorList(tuple(map(Stack, stacks)))

    def unpadded(padded: Variable, is_written: Variable) -> Variable:
        return apply("gather", flatten(padded, 0, 1), apply("nonzero", flatten(is_written))[:, 0], axis=0)

    values, marked = stacks
    counts = math.prod((marked[:, :, 1 + axis] for axis in range(len(sizes))), start=marked[:, :, 0])
    is_written = arange(0, size_of(values, 1), 1, INT64) < counts.sum(1, keepdim=True)
    shapes = unpadded(marked, marked[:, :, 0] == 1)[:, 1:]
    return TensorList((Packed(unpadded(values, is_written), shapes, sizes),))
