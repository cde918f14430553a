"""The entries of a launch table that steer the launch loop, so that it can run branches and loops.

A jump is a launch whose kernel, `jump(arguments, bases)`, returns how many entries on the next one is. The
launches of the bodies lie between the jumps of their branch or loop. A loop keeps its counter, and the
address of each slice, in `bases`, so a bound table is never written and threads can share it.
"""

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import INT64, UINT8
from oarlock.graph.ir.views import Buffer
from oarlock.kernels.control import Branch, Repeat
from oarlock.kernels.cpu.codegen.arguments import (
    WORD,
    Address,
    Argument,
    Word,
    Words,
    address_of,
    store_fields,
)
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.codegen.jit import Code, compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.runtime.tasks import FIRST_OWN_SLOT, IS_JUMP, Launch, LaunchWords

# A slice's slot, the address of its tensor (two words), and the bytes from one slice to the next.
_SLICE_WORDS = 4


class _Iteration(NamedTuple, Generic[Word]):
    """The first arguments of `iterate`. The address of the condition follows, and then the slices."""

    counter_slot: Word
    is_first: Word
    to_body: Word
    to_end: Word
    most_iterations: Word
    reverse: Word
    has_condition: Word
    slice_count: Word


class Jumps:
    """Makes the jumps of one table, and gives out the slots of `bases` that its loops need."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.slots: dict[Buffer, int] = {}

    def _jump(self, name: str, arguments: Sequence[Argument]) -> Launch:
        code = _code(self._target)
        return Launch(code.address(name), arguments, code.address("split"), [])

    def _new_slot(self, buffer: Buffer) -> int:
        return self.slots.setdefault(buffer, FIRST_OWN_SLOT - len(self.slots))

    def of_branch(self, call: Branch, lengths: Sequence[int]) -> list[Launch]:
        """The jump before the first body, and one after each. `lengths` count the bodies' entries."""
        starts = [1]
        for length in lengths:
            starts.append(starts[-1] + length + 1)
        choice = self._jump("choose", [address_of(call.selector), len(lengths), *starts[:-1]])
        return [choice, *(self._jump("skip", [starts[-1] - start + 1]) for start in starts[1:])]

    def of_loop(self, call: Repeat, length: int) -> list[Launch]:
        """The jump before the body, and the one after it."""
        rest: list[Argument] = [Address(call.condition)] if call.condition else [0, 0]
        for buffer, whole in call.slices.items():
            rest += [self._new_slot(buffer), address_of(whole), whole.strides[0] * whole.dtype.itemsize]
        first = _Iteration[Argument](
            counter_slot=self._new_slot(Buffer((), INT64)),
            is_first=1,
            to_body=1,
            to_end=length + 2,
            most_iterations=call.count,
            reverse=int(call.reverse),
            has_condition=int(call.condition is not None),
            slice_count=len(call.slices),
        )
        later = first._replace(is_first=0, to_body=-length, to_end=1)
        return [self._jump("iterate", [*each, *rest]) for each in (first, later)]


@functools.cache
def _code(target: Target) -> Code:
    return compile_once("jumps", target, _write_module)


def _write_module() -> Module:
    module = Module()
    split = Function(module, "split", 3)
    store_fields(split.parameters[1], LaunchWords, tasks=IS_JUMP)
    split.finish()
    skip = Function(module, "skip", 2)
    skip.finish(skip.load(skip.parameters[0]))
    _write_choose(Function(module, "choose", 2))
    _write_iterate(Function(module, "iterate", 2))
    return module


def _write_choose(function: Function) -> None:
    words, bases = Words(function.parameters[0]), function.parameters[1]
    number, (count,) = function.load(words.location(bases)), words.take(1)
    chosen = (number < 0).select(count, number).at_most(count - 1)
    function.finish(function.load(words.rest() + chosen * WORD))


def _write_iterate(function: Function) -> None:
    words, bases = Words(function.parameters[0]), function.parameters[1]
    at, condition = _Iteration(*words.take(len(_Iteration._fields))), words.location(bases)
    counter = bases + at.counter_slot * WORD
    number = (at.is_first > 0).select(0, function.load(counter) + 1)
    function.store(counter, number)
    with function.when(number >= at.most_iterations):
        function.finish(at.to_end)
    with function.when(at.has_condition > 0), function.when(function.load(condition, UINT8).equals(0)):
        function.finish(at.to_end)
    index = (at.reverse > 0).select(at.most_iterations - 1 - number, number)
    with function.loop(0, at.slice_count) as position:
        own = Words(words.rest() + position * (_SLICE_WORDS * WORD))
        (slot,), whole, (step,) = own.take(1), own.location(bases), own.take(1)
        function.store(bases + slot * WORD, whole + index * step)
    function.finish(at.to_body)
