"""Lists of tensors, branches and loops, as a .json has them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from oarlock.arguments import as_variable
from oarlock.graph.ops.loops import Yield, append_while
from oarlock.graph.program import Variable
from oarlock.importing.branches import append_branches, can_wait, failing_if
from oarlock.importing.paddle.table import imports
from oarlock.importing.problems import ModelError
from oarlock.importing.values import known
from oarlock.tensor.array import TensorArray
from oarlock.tensor.array_loops import append_while_with_arrays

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
def while_(condition: Variable, *first: Variable, blocks: Blocks, writes_arrays: bool) -> list[Any]:
    (body,) = blocks
    if writes_arrays or any(isinstance(each, TensorArray) for each in first):

        def advance(values: list[Any]) -> list[Any]:
            return body(values[1:])

        # The condition is carried as the first variable, since the body computes it.
        return append_while_with_arrays(lambda values: as_variable(values[0]), advance, [condition, *first])[
            1:
        ]

    def step(values: list[Variable]) -> Yield:
        goes_on, *following = body(values)
        return Yield(following, condition=goes_on)

    try:
        return append_while(condition, step, first)[0]
    except ModelError as error:
        if not can_wait(error):
            raise
        return failing_if(condition, error, first)
