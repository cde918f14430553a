"""A `while` whose body writes tensor arrays.

Carrying an array would copy it in each iteration. So the loop stacks the writes, and carries only the
array's length and those latest writes that the body can read. If it cannot tell which, it carries all.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from oarlock.graph import builder, unique_name
from oarlock.graph.builder import apply, full
from oarlock.graph.dtypes import INT64
from oarlock.graph.ops.loops import Yield, append_while
from oarlock.graph.program import Variable
from oarlock.tensor.array import TensorArray, watchers
from oarlock.tensor.lists import (
    Integer,
    Packed,
    Single,
    Sizes,
    Stack,
    TensorList,
    common_sizes,
    from_loop_records,
    loop_record,
)
from oarlock.tensor.positions import Origin, origin
from oarlock.tensor.sized import arange
from oarlock.tensor.writes import NOWHERE, Many, One, Writes, elements_of, filler, merged, scalar

LoopVariable: TypeAlias = Variable | TensorArray
# How much an index with that origin grows from one iteration to the next, if that is a known constant.
StepOf: TypeAlias = Callable[[Origin | None], int | None]

# Each write that is carried makes the body larger.
_MOST_CARRIED_WRITES = 32


class _TraceAgainError(Exception):
    """The body has shown that an array must be carried in another way."""


class _Carried:
    """An array from outside that the body uses."""

    def __init__(self, array: TensorArray) -> None:
        self.array, self._history, self._length = array, array.history, array.length
        # What all its elements are known to have, or None if the body is not known to write it.
        self._sizes: Sizes | None = None
        # How many of the latest writes are carried, or None for the whole array.
        self._kept: int | None = 0
        self._record_counts = 0, 0
        self._written_sizes: Sizes = ()
        self._begin()

    def _begin(self) -> None:
        self.reads: list[Origin | None] = []
        self.writes: list[Origin | None] = []
        self.is_replaced = False
        self._first_new = len(self.array.history)

    def restore(self) -> None:
        self.array.history, self.array.length = self._history, self._length

    def start(self) -> list[Variable]:
        if self._sizes is None:
            return []
        if self._kept is None:
            return [scalar(self._length), *self._whole(self._sizes)]
        # Any element can fill the places of writes that are yet to come, and a real one has the right sizes.
        real = [each.part.element for each in self._history if isinstance(each, One)]
        element = real[-1] if real else filler(self.array.dtype, self._sizes)
        return [scalar(self._length), *[scalar(NOWHERE), element] * self._kept]

    def _whole(self, sizes: Sizes) -> list[Variable]:
        """The positions, values and shapes of the elements, without those that have been overwritten."""
        if not (history := self.array.contents()):
            empty = Packed.empty(self.array.dtype, sizes)
            return [full([0], 0, INT64), empty.values, empty.shapes]
        whole = merged(history)
        is_written, numbers = whole.find(arange(0, self.array.length, 1, INT64))
        positions = apply("nonzero", is_written)[:, 0]
        packed = TensorList((whole.part,)).taken(apply("gather", numbers, positions, axis=0)).packed()
        return [positions, packed.values, packed.shapes]

    def _carried_writes(self, variables: Iterator[Variable], sizes: Sizes) -> list[Writes]:
        if self._kept is None:
            return [Many.of(next(variables), Packed(next(variables), next(variables), sizes))]
        return [One(next(variables), Single(next(variables))) for _ in range(self._kept)]

    def enter(self, variables: Iterator[Variable]) -> None:
        self.restore()
        if self._sizes is not None:
            self.array.length = next(variables)
            before = () if self._kept is None else self._history
            self.array.history = (*before, *self._carried_writes(variables, self._sizes))
        self._begin()

    def _needed(self, step_of: StepOf) -> int | None:
        """How many of the writes of earlier iterations the body can read."""
        if self.is_replaced:
            return None
        if not self.reads:
            return 0
        steps = set(map(step_of, self.writes))
        if steps == {0}:
            return len(self.writes)
        if len({each and each.counter for each in (*self.reads, *self.writes)}) > 1 or not (
            step := steps.pop()
        ):
            return None
        gaps = (write.offset - read.offset for write in self.writes for read in self.reads if write and read)
        count = max([0, *(gap // step for gap in gaps if gap % step == 0)]) * len(self.writes)
        return count if count <= _MOST_CARRIED_WRITES else None

    def settle(self, step_of: StepOf) -> bool:
        """Chooses what to carry from the trace that has just ended, and says if that trace carried it."""
        before, sizes = (self._sizes, self._kept), [each.part.sizes for each in self.array.history]
        if not (self.writes or self.is_replaced):
            return True
        if self.is_replaced:
            sizes += [each.part.sizes for each in self._history]
        if not sizes:
            return True
        needed = self._needed(step_of)
        # In the first trace the length is not carried, so an index that comes from it seems to stand still.
        if self._sizes is not None or needed is not None:
            self._kept = None if needed is None or self._kept is None else max(needed, self._kept)
        self._sizes = common_sizes(sizes if self._sizes is None else [*sizes, self._sizes])
        return before == (self._sizes, self._kept)

    def following(self) -> tuple[list[Variable], list[Variable]]:
        """What the body yields for this array: the variables to be carried, and those to be stacked."""
        if self._sizes is None:
            return [], []
        length, history = scalar(self.array.length), self.array.history
        if self._kept is None:
            return [length, *self._whole(self._sizes)], []
        new = history[self._first_new :]
        indices = (
            Single(scalar(each.position)) if isinstance(each, One) else Stack(each.positions) for each in new
        )
        positions, elements = loop_record(TensorList(tuple(indices))), loop_record(elements_of(new))
        self._record_counts, self._written_sizes = (len(positions), len(elements)), elements_of(new).sizes
        latest = [each for each in history[len(history) - self._kept :] if isinstance(each, One)]
        pairs = ((scalar(each.position), each.part.element) for each in latest)
        return [length, *itertools.chain(*pairs)], [*positions, *elements]

    def leave(self, variables: Iterator[Variable], stacks: Iterator[Variable]) -> None:
        if self._sizes is None:
            return
        length = next(variables)
        if self._kept is None:
            self.array.extend(self._carried_writes(variables, self._sizes), length)
            return
        self._carried_writes(variables, self._sizes)
        indices, elements = ([*itertools.islice(stacks, count)] for count in self._record_counts)
        if elements:
            positions = from_loop_records(indices, ()).packed().values
            (part,) = from_loop_records(elements, self._written_sizes).parts
            self.array.extend([Many.of(positions, part)], length)


class _Loop:
    def __init__(
        self,
        holds: Callable[[list[LoopVariable]], Variable],
        advance: Callable[[list[LoopVariable]], list[LoopVariable]],
        first: Sequence[LoopVariable],
    ) -> None:
        self._holds, self._advance, self._first = holds, advance, first
        self._arrays = {each: _Carried(each) for each in first if isinstance(each, TensorArray)}
        self._body = builder.current_block()

    def note(self, array: TensorArray, position: Integer | None, is_write: bool) -> None:
        carried = self._arrays.setdefault(array, _Carried(array))
        found = None if position is None else origin(position, self._body)
        (carried.writes if is_write else carried.reads).append(found)

    def _with_tensors(self, tensors: Iterator[Variable]) -> list[LoopVariable]:
        return [each if isinstance(each, TensorArray) else next(tensors) for each in self._first]

    def _replace_arrays(self, returned: Sequence[LoopVariable]) -> None:
        """A loop variable for which the body returns another array takes that array's elements."""
        replaced = []
        for old, new in zip(self._first, returned, strict=True):
            if isinstance(old, TensorArray) and isinstance(new, TensorArray) and old is not new:
                if old.dtype != new.dtype:
                    raise TypeError(f"a loop variable must keep its dtype, but {old} becomes {new}")
                replaced.append((old, new.contents(), new.length))
        for array, history, length in replaced:
            array.history, array.length, self._arrays[array].is_replaced = history, length, True

    def _step(self, values: list[Variable]) -> Yield:
        self._body = body = builder.current_block()
        watchers[body], rest = self, iter(values)
        try:
            given = self._with_tensors(rest)
            for each in self._arrays.values():
                each.enter(rest)
            lengths = {array: origin(array.length, body) for array in self._arrays}
            counters = [origin(each, body) if isinstance(each, Variable) else None for each in given]
            returned = self._advance(given)
            self._replace_arrays(returned)
            condition = self._holds(self._with_tensors(iter(_tensors(returned))))
        finally:
            del watchers[body]
        ends: list[tuple[Origin | None, Integer]] = [*zip(counters, returned, strict=True)]
        ends += [(start, array.length) for array, start in lengths.items()]
        ends += [(Origin(each.name, 0), each) for each in body.overwritten]
        following = {start.counter: end for start, end in ends if start and start.counter}

        def step_of(index: Origin | None) -> int | None:
            if index is None or index.counter not in following:
                return None if index is None else 0
            end = origin(following[index.counter], body)
            return end.offset if end and end.counter == index.counter else None

        settled = [each.settle(step_of) for each in self._arrays.values()]
        if not all(settled):
            raise _TraceAgainError
        yielded = [each.following() for each in self._arrays.values()]
        carried = [*_tensors(returned), *(x for passed, _ in yielded for x in passed)]
        return Yield(carried, [x for _, record in yielded for x in record], condition)

    def append(self) -> list[LoopVariable]:
        condition = self._holds(list(self._first))
        while True:
            restore_names = unique_name.checkpoint()
            start = [*_tensors(self._first), *(x for each in self._arrays.values() for x in each.start())]
            try:
                last, stacked = append_while(condition, self._step, start)
                break
            except _TraceAgainError:
                restore_names()
            finally:
                for each in self._arrays.values():
                    each.restore()
        variables, stacks = iter(last), iter(stacked)
        results = self._with_tensors(variables)
        for each in self._arrays.values():
            each.leave(variables, stacks)
        return results


def _tensors(variables: Sequence[LoopVariable]) -> list[Variable]:
    return [each for each in variables if isinstance(each, Variable)]


def append_while_with_arrays(
    holds: Callable[[list[LoopVariable]], Variable],
    advance: Callable[[list[LoopVariable]], list[LoopVariable]],
    first: Sequence[LoopVariable],
) -> list[LoopVariable]:
    """Replaces `first` by `advance` of it while `holds`. Both may use any array, among `first` or not."""
    return _Loop(holds, advance, first).append()
