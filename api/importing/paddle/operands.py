"""Axes, sizes and numbers, which an op may be given as an attribute, a tensor, or a list of tensors."""

from typing import Any, TypeAlias

from oarlock.arguments import as_number, as_size
from oarlock.graph.program import Variable
from oarlock.importing.shapes import entries, only_entry
from oarlock.importing.values import integers, known

Sizes: TypeAlias = Variable | list[Variable] | tuple[int, ...] | int
Number: TypeAlias = Variable | float | str


def sizes(given: Sizes, what: str) -> list[Any]:
    """An int for each that is known, and otherwise a 0-d tensor."""
    if isinstance(given, Variable):
        return entries(given, what)
    if isinstance(given, list):
        return [only_entry(each, what) for each in given]
    return [as_size(each, what) for each in (given if isinstance(given, tuple) else (given,))]


def known_sizes(given: Sizes, what: str) -> list[int]:
    return [size if isinstance(size, int) else integers(size, what)[0] for size in sizes(given, what)]


def known_integer(given: Sizes, what: str) -> int:
    if len(listed := known_sizes(given, what)) != 1:
        raise ValueError(f"{what} must be one number, not {len(listed)}")
    return listed[0]


def number(given: Number, what: str) -> Any:
    """A Python number if it is known, and otherwise a 0-d tensor. Text keeps a large integer exact."""
    if isinstance(given, str):
        return int(given) if given.removeprefix("-").isdecimal() else float(given)
    if not isinstance(given, Variable):
        return as_number(given, what)
    scalar = known(given)
    return given.reshape([]) if scalar is None else scalar.item()
