"""The writes that a tensor array has had. Its element at a position is the last that was written there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from oarlock.graph import builder
from oarlock.graph.builder import apply, full
from oarlock.graph.dtypes import INT64, DType
from oarlock.graph.ops.control_flow import append_switch
from oarlock.graph.program import Block, Variable
from oarlock.tensor.creation import assign
from oarlock.tensor.lists import Integer, Packed, Part, Single, Sizes, Stack, TensorList
from oarlock.tensor.manipulation import concat, unsqueeze
from oarlock.tensor.positions import enclosing_blocks

# The position of a write that did not happen, as in a branch that was not taken.
NOWHERE = -1
UNWRITTEN = "a position that is read must have been written to the array"


def home_block() -> Block:
    """The innermost block that is not a branch. All writes are held in the variables of such blocks."""
    return next(block for block in enclosing_blocks() if block.is_loop_body or block.parent is None)


def hoisted(x: Variable, default: Callable[[], Variable]) -> Variable:
    """A variable of the home block that holds `x` if the current branch runs, and else the default."""
    if (home := home_block()) is builder.current_block():
        return x
    with builder.building(block=home):
        outer = default()
    return assign(x, outer)


def scalar(number: Integer) -> Variable:
    return full((), number, INT64) if isinstance(number, int) else number


def filler(dtype: DType, sizes: Sizes) -> Variable:
    return full([size or 0 for size in sizes], 0, dtype)


def _hoisted_tensor(x: Variable, leading: int = 0) -> Variable:
    """The default has no rows if `leading` is 1."""
    sizes = (*[0] * leading, *(max(size, 0) for size in x.shape[leading:]))
    return hoisted(x, lambda: filler(x.dtype, sizes))


@dataclass(frozen=True, eq=False)
class One:
    """One write."""

    position: Integer
    part: Single

    @property
    def positions(self) -> Variable:
        return unsqueeze(scalar(self.position), 0)

    def find(self, position: Variable) -> tuple[Variable, Integer]:
        return position == self.position, 0

    def only_if(self, holds: Variable) -> "One":
        return One(apply("where", holds, scalar(self.position), scalar(NOWHERE)), self.part)

    def hoisted(self) -> "One":
        if home_block() is builder.current_block():
            return self
        position = hoisted(scalar(self.position), lambda: scalar(NOWHERE))
        return One(position, Single(_hoisted_tensor(self.part.element)))


@dataclass(frozen=True, eq=False)
class Many:
    """Several writes. `keys` is NOWHERE and the positions, sorted, and `numbers` says whose each is."""

    positions: Variable
    part: Part
    keys: Variable
    numbers: Variable

    @staticmethod
    def of(positions: Variable, part: Part) -> "Many":
        keys = concat([full([1], NOWHERE, INT64), positions])
        order = apply("argsort", keys, axis=0, descending=False)
        return Many(positions, part, apply("gather", keys, order, axis=0), order - 1)

    def find(self, position: Variable) -> tuple[Variable, Integer]:
        """Whether each position was written, and the number of the last write there."""
        at = apply("searchsorted", self.keys, position, right=True) - 1
        return apply("gather", self.keys, at, axis=0) == position, apply("gather", self.numbers, at, axis=0)

    def only_if(self, holds: Variable) -> "Many":
        return Many.of(apply("where", holds, self.positions, scalar(NOWHERE)), self.part)

    def hoisted(self) -> "Many":
        if home_block() is builder.current_block():
            return self
        keys, numbers = (hoisted(x, lambda: full([1], NOWHERE, INT64)) for x in (self.keys, self.numbers))
        part: Part
        if isinstance(self.part, Stack) and None not in self.part.sizes:
            part = Stack(_hoisted_tensor(self.part.rows, 1))
        else:
            own = self.part.packed()
            values, shapes = _hoisted_tensor(own.values, 1), _hoisted_tensor(own.shapes, 1)
            part = Packed(values, shapes, own.sizes, hoisted(own.offsets, lambda: full([1], 0, INT64)))
        return Many(_hoisted_tensor(self.positions, 1), part, keys, numbers)


Writes: TypeAlias = One | Many


def known_position(writes: Writes) -> int | None:
    return writes.position if isinstance(writes, One) and isinstance(writes.position, int) else None


def elements_of(history: Sequence[Writes]) -> TensorList:
    return TensorList(tuple(each.part for each in history))


def merged(history: Sequence[Writes]) -> Many:
    if len(history) == 1 and isinstance(history[0], Many):
        return history[0]
    return Many.of(concat([each.positions for each in history]), elements_of(history).as_one_part())


def element_at(history: Sequence[Writes], position: Variable, length: Integer) -> Variable:
    """A run fails unless the 0-d position, which is not negative, has been written."""
    found = [each.find(position) for each in history]
    last = scalar(NOWHERE)
    for index, (is_there, _) in enumerate(found):
        last = apply("where", is_there, scalar(index), last)
    is_valid = (last >= 0) & (position < length)
    if len(history) == 1 and isinstance(history[0], Many):
        return history[0].part.at(apply("require_elements", found[0][1], is_valid, rule=UNWRITTEN))

    def read(index: int) -> list[Variable]:
        return [history[index].part.at(found[index][1])]

    # Even a single write is read in a branch, which makes the result depend on the check.
    branches = [functools.partial(read, index % len(history)) for index in range(max(len(history), 2))]
    return append_switch(apply("require_elements", last, is_valid, rule=UNWRITTEN), branches)[0]
