"""Tensor arrays: lists of tensors that a program writes and reads by position.

An array is no kind of variable. It is a Python object that keeps the history of its writes (`writes.py`), so
a write copies nothing. `array_loops.py` takes that history through a loop.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from oarlock.arguments import Size, Tensor, as_size, as_variable
from oarlock.graph import builder
from oarlock.graph.builder import apply, as_index, elementwise, full
from oarlock.graph.dtypes import INT32, INT64, INTEGERS, as_dtype
from oarlock.graph.program import Block, Variable
from oarlock.graph.sizes import same_size
from oarlock.tensor.creation import assign
from oarlock.tensor.lists import Integer, Single, TensorList
from oarlock.tensor.manipulation import Joinable, reshape
from oarlock.tensor.positions import enclosing_blocks, known_integer, origin
from oarlock.tensor.sized import arange
from oarlock.tensor.writes import (
    UNWRITTEN,
    One,
    Writes,
    element_at,
    elements_of,
    hoisted,
    home_block,
    known_position,
    merged,
    scalar,
)

__all__ = ["array_length", "array_read", "array_write", "create_array"]


class Watcher(Protocol):
    def note(self, array: "TensorArray", position: Integer | None, is_write: bool) -> None:
        """Called before a loop's body uses an array from outside. None stands for any position."""


# By the body that is being traced.
watchers: "weakref.WeakKeyDictionary[Block, Watcher]" = weakref.WeakKeyDictionary()


class TensorArray(Joinable):
    """What `create_array` makes. Its elements have one dtype and one rank."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = as_dtype(dtype)
        self.history: tuple[Writes, ...] = ()
        self.length: Integer = 0
        self._home = home_block()
        self._lengths_of_branches: set[Variable] = set()
        self._merged: dict[tuple[Writes, ...], Writes] = {}

    def __repr__(self) -> str:
        return f"TensorArray({self.dtype})"

    def _announce(self, position: Integer | None, is_write: bool) -> None:
        if builder.current_block().program is not self._home.program:
            raise ValueError("the array belongs to another program")
        for body in (block for block in enclosing_blocks(self._home) if block.is_loop_body):
            if body in watchers:
                watchers[body].note(self, position, is_write)
            elif is_write:
                raise NotImplementedError("of all loops, only while_loop can write an array from outside")

    def contents(self) -> tuple[Writes, ...]:
        self._announce(None, is_write=False)
        return self.history

    def extend(self, history: Sequence[Writes], length: Integer, position: Integer | None = None) -> None:
        """Adds writes, which count only if the current branch runs. `position` is that of a single one."""
        is_certain = home_block() is builder.current_block()
        self._announce(position if is_certain else None, is_write=True)
        self.history += tuple(each.hoisted() for each in history)
        if is_certain:
            self.length = length
        elif self.length in self._lengths_of_branches and self.length.block is home_block():
            # A copy made before the branches would miss what another of them has written.
            assign(scalar(length), self.length)
        else:
            self.length = hoisted(scalar(length), lambda: scalar(self.length).clone())
            self._lengths_of_branches.add(self.length)

    def write(self, x: Variable, position: Integer) -> None:
        if x.dtype != self.dtype:
            raise TypeError(f"the array holds {self.dtype}, but is given {x!r}; cast it first")
        if not x.meta.is_dense:
            raise TypeError(f"an array holds only dense tensors, but is given {x!r}")
        if self.history and (rank := len(self.history[0].part.sizes)) != x.ndim:
            raise ValueError(f"the array's elements have {rank} axes, but it is given {x!r}")
        if isinstance(position, int) and isinstance(self.length, int):
            length: Integer = max(self.length, position + 1)
        elif self._is_the_end(position):
            length = self.length + 1
        else:
            length = elementwise("maximum", scalar(self.length), scalar(position + 1))
        self.extend([One(position, Single(x.clone()))], length, position)

    def _is_the_end(self, position: Integer) -> bool:
        """Knowing this makes the length a counter, which a loop can follow."""
        if not (home := home_block()).is_loop_body or (found := origin(position, home)) is None:
            return False
        return found == origin(self.length, home)

    def read(self, position: Integer) -> Variable:
        self._announce(position, is_write=False)
        if not self.history:
            raise IndexError(
                "nothing has been written to the array, so it cannot be read; if a loop reads what its "
                "earlier iterations write, write a first element before the loop"
            )
        if isinstance(position, int):
            possible = [each for each in self.history if known_position(each) in (position, None)]
            if possible and known_position(possible[-1]) == position and isinstance(self.length, int):
                return possible[-1].part.at(0).clone()
            if not possible and builder.current_block().parent is None:
                raise IndexError(f"{UNWRITTEN}, but {position} has not; its length is {self.length}")
        return element_at(self._searchable(), scalar(position), self.length)

    def _searchable(self) -> list[Writes]:
        """The history with the writes at known positions before any loop merged, so that a read is cheap."""
        first = tuple(itertools.takewhile(self._is_fixed, self.history))
        if len(first) < 2:
            return list(self.history)
        if first not in self._merged:
            with builder.building(block=self._home):
                self._merged = {first: merged(first)}
        return [self._merged[first], *self.history[len(first) :]]

    def _is_fixed(self, writes: Writes) -> bool:
        return known_position(writes) is not None and writes.part.at(0).block is self._home

    def as_list(self) -> TensorList:
        """The elements in the order of their positions, all of which must have been written."""
        history = self.contents()
        latest = {known_position(each): each for each in history}
        if not history or (None not in latest and isinstance(self.length, int)):
            if gaps := set(range(len(latest))) - latest.keys():
                raise IndexError(f"{UNWRITTEN}, but {min(gaps)} has not")
            return elements_of([latest[position] for position in range(len(latest))])
        whole = merged(history)
        is_written, numbers = whole.find(arange(0, self.length, 1, INT64))
        return TensorList((whole.part,)).taken(apply("require_elements", numbers, is_written, rule=UNWRITTEN))

    def joined(self, axis: int, is_new_axis: bool) -> Variable:
        return self.as_list().joined(axis, is_new_axis)

    def sizes_along(self, axis: int) -> Variable:
        elements = self.as_list()
        if axis == len(elements.sizes):
            return full([elements.length], 1, INT32)
        return elements.packed().shapes[:, axis].astype(INT32)


def chosen_array(arrays: Sequence[TensorArray], number: Variable) -> TensorArray:
    """What branches return as an array, if each gives one of `arrays` and the one with `number` has run."""
    if all(each is arrays[0] for each in arrays):
        return arrays[0]
    if len({each.dtype for each in arrays}) > 1:
        raise TypeError(f"all branches must return arrays of one dtype, but they return {list(arrays)}")
    history: list[Writes] = []
    length = scalar(0)
    for index, array in enumerate(arrays):
        history += [each.only_if(number == index) for each in array.contents()]
        length = apply("where", number == index, scalar(array.length), length)
    result = TensorArray(arrays[0].dtype)
    result.extend(history, length)
    return result


def _as_array(array: object) -> TensorArray:
    if not isinstance(array, TensorArray):
        raise TypeError(f"the array must come from create_array or array_write, but it is {array!r}")
    return array


def _as_position(i: Size) -> Integer:
    """An int if it is known. Otherwise a new 0-d tensor, since `i` may be incremented in place later."""
    given = as_size(i, "the position")
    if isinstance(given, int):
        if given < 0:
            raise IndexError(f"a position in an array cannot be negative, but it is {given}")
        return given
    if given.dtype not in INTEGERS or not same_size(given.meta.size, 1):
        raise TypeError(f"a position must be an integer tensor of one element, but it is {given!r}")
    if (value := known_integer(given.meta)) is not None and value >= 0:
        return value
    return apply("in_range", reshape(as_index(given), []), what="a position in an array", limit=None)


def create_array(dtype: Any, initialized_list: Sequence[Tensor] | None = None) -> TensorArray:
    """A tensor array, which `concat`, `stack`, branches and `while_loop` also take."""
    if not isinstance(initialized_list, list | tuple | None):
        raise TypeError(f"initialized_list must be a list of variables, but it is {initialized_list!r}")
    array = TensorArray(dtype)
    for position, each in enumerate(initialized_list or ()):
        array.write(as_variable(each, "an element"), position)
    return array


def array_write(x: Tensor, i: Size, array: TensorArray | None = None) -> TensorArray:
    """Puts `x` at position `i` of `array`, or of a new one, and returns the array, which grows as needed."""
    x = as_variable(x)
    array = TensorArray(x.dtype) if array is None else _as_array(array)
    array.write(x, _as_position(i))
    return array


def array_read(array: TensorArray, i: Size) -> Variable:
    """The element at position `i`, which must have been written."""
    return _as_array(array).read(_as_position(i))


def array_length(array: TensorArray) -> Variable:
    """int64 [1]: one more than the highest position that has been written."""
    return reshape(scalar(_as_array(array).length), [1])
