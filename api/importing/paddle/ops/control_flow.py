"""Lists of tensors, branches and loops, as a .json has them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from oarlock.graph.ops.loops import Yield, append_while
from oarlock.graph.program import Variable
from oarlock.importing.branches import append_branches, can_wait, failing_if
from oarlock.importing.paddle.table import imports
from oarlock.importing.problems import ModelError
from oarlock.importing.values import known

Blocks: TypeAlias = Sequence[Callable[[Sequence[Variable]], list[Variable]]]


@imports("builtin.combine")
def combine(*members: Variable) -> list[list[Variable]]:
    return [list(members)]


@imports("builtin.split")
def split(members: list[Variable]) -> list[Variable]:
    return members


@imports("builtin.slice")
def slice_(members: list[Variable], *, index: int) -> Variable:
    return members[index]


@imports("if")
def if_(condition: Variable, *, blocks: Blocks) -> list[Variable]:
    if_true, if_false = blocks
    if (value := known(condition)) is not None:
        return (if_true if value.item() else if_false)([])
    return append_branches(condition, lambda: if_true([]), lambda: if_false([]))


@imports("while")
def while_(condition: Variable, *first: Variable, blocks: Blocks) -> list[Variable]:
    (body,) = blocks

    def step(values: list[Variable]) -> Yield:
        goes_on, *following = body(values)
        return Yield(following, condition=goes_on)

    try:
        return append_while(condition, step, first)[0]
    except ModelError as error:
        if not can_wait(error):
            raise
        return failing_if(condition, error, first)
