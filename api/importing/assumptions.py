"""Conditions that decide a rank, and that only a run can evaluate, such as whether an open size is 1.

An import guesses each one, and its program checks the guess. A run in which a guess is wrong fails with an
error that names it, and the model can then be imported with that guess reversed.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from oarlock import tensor
from oarlock.graph.builder import apply, size_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.program import Variable

_NAMED = re.compile(r"the ranks assumed at node ([\d/:, ]*\d)")


def naming(keys: Iterable[str]) -> str:
    """Words for an error that may come from these guesses."""
    return f"the ranks assumed at node {', '.join(keys)}"


def named_in(error: Exception) -> list[str]:
    return [key for listed in _NAMED.findall(str(error)) for key in listed.split(", ")]


class Assumption(NamedTuple):
    """`key` is the same in every import of a file. `status` is 0 in a run where the guess holds, else -1."""

    key: str
    guess: bool
    status: Variable

    def checked(self, x: Variable) -> Variable:
        """`x`, behind the check.

        The check is a shape rule, so it fails before a later op can refuse the sizes of a wrong guess.
        """
        if not x.ndim:
            return tensor.squeeze(self.checked(tensor.unsqueeze(x, 0)), 0)
        rule = f"{naming([self.key])} do not hold for this feed; load the model with shapes= that fit it"
        return apply("narrow", x, axis=0, start=self.status, length=size_of(x, 0), rule=rule)

    def checked_if_data(self, x: Variable) -> Variable:
        """Leaves weights and tensors of sizes as they are, since later ops may need their elements."""
        return x if x.persistable or x.meta.contents is not None else self.checked(x)


class Assumptions:
    """Those of one import. `reversed_keys` are the guesses to be made the other way."""

    def __init__(self, reversed_keys: frozenset[str] = frozenset()) -> None:
        self.reversed_keys = reversed_keys
        self.made: list[Assumption] = []
        # The numbers of the node that is being built, and of those whose graphs it is in.
        self._node_path: list[int] = []

    @contextmanager
    def at_node(self, number: int) -> Iterator[None]:
        self._node_path.append(number)
        try:
            yield
        finally:
            self._node_path.pop()

    def make(self, condition: Variable, likely: bool, number: int = 0) -> Assumption:
        """`number` tells the guesses of one node apart."""
        key = f"{'/'.join(map(str, self._node_path))}:{number}"
        guess, count = likely != (key in self.reversed_keys), condition.reshape([]).astype(INT64)
        self.made.append(Assumption(key, guess, count - 1 if guess else 0 - count))
        return self.made[-1]

    def keys(self, first: int = 0) -> list[str]:
        return [*dict.fromkeys(each.key for each in self.made[first:])]

    def checked(self, result: Variable, first: int = 0) -> Variable:
        """A result of the current block, behind the checks of all the guesses that the block has made.

        A result can depend on a guess without reading its node, as a rank that became a constant does.
        """
        block = result.block.program.current_block()
        for each in self.made[first:]:
            if each.status.block is block:
                result = each.checked(result)
        return result
