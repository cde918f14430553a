"""Comparisons, which can write to a variable that exists, branches, loops, tensor arrays and decoders."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, Self

from oarlock import tensor
from oarlock.arguments import Tensor
from oarlock.fluid.layers.conventions import into, ranked
from oarlock.graph.ops.control_flow import only_if
from oarlock.graph.program import Variable
from oarlock.nn.decode import BeamSearchDecoder, Decoder, dynamic_decode
from oarlock.nn.functional import gather_tree
from oarlock.static.control_flow import case, cond, switch_case, while_loop
from oarlock.static.effects import Print, py_func
from oarlock.tensor.array import array_length, array_read, array_write, create_array
from oarlock.tensor.creation import on_host
from oarlock.tensor.manipulation import tensor_array_to_tensor

__all__ = [
    "BeamSearchDecoder",
    "Decoder",
    "Print",
    "Switch",
    "array_length",
    "array_read",
    "array_write",
    "case",
    "cond",
    "create_array",
    "dynamic_decode",
    "equal",
    "gather_tree",
    "greater_equal",
    "greater_than",
    "increment",
    "is_empty",
    "less_equal",
    "less_than",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "py_func",
    "switch_case",
    "tensor_array_to_tensor",
    "while_loop",
]


class _Comparison(Protocol):
    def __call__(
        self, x: Tensor, y: Tensor, cond: Variable | None = None, name: str | None = None
    ) -> Variable: ...


class _Logical(Protocol):
    def __call__(
        self, x: Tensor, y: Tensor, out: Variable | None = None, name: str | None = None
    ) -> Variable: ...


def _comparison(function: Callable[[Tensor, Tensor], Variable]) -> _Comparison:
    def compare(x: Tensor, y: Tensor, cond: Variable | None = None, name: str | None = None) -> Variable:
        return into(cond, function(x, y))

    return compare


def _logical(function: Callable[[Tensor, Tensor], Variable]) -> _Logical:
    def combine(x: Tensor, y: Tensor, out: Variable | None = None, name: str | None = None) -> Variable:
        return into(out, function(x, y))

    return combine


equal = _comparison(tensor.equal)
not_equal = _comparison(tensor.not_equal)
less_equal = _comparison(tensor.less_equal)
greater_than = _comparison(tensor.greater_than)
greater_equal = _comparison(tensor.greater_equal)
logical_and = _logical(tensor.logical_and)
logical_or = _logical(tensor.logical_or)
logical_xor = _logical(tensor.logical_xor)


def less_than(
    x: Tensor, y: Tensor, force_cpu: bool | None = None, cond: Variable | None = None, name: str | None = None
) -> Variable:
    with on_host(bool(force_cpu)):
        return into(cond, tensor.less_than(x, y))


def logical_not(x: Tensor, out: Variable | None = None, name: str | None = None) -> Variable:
    return into(out, tensor.logical_not(x))


def is_empty(x: Tensor, cond: Variable | None = None) -> Variable:
    return into(cond, ranked(tensor.is_empty(x)))


def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    return tensor.increment(x if in_place else tensor.assign(x), value)


class Switch:
    """Runs the first `with switch.case(condition)` block whose condition holds, else `switch.default()`."""

    def __init__(self, name: str | None = None) -> None:
        self._none_held: Variable | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def case(self, condition: Variable) -> AbstractContextManager[None]:
        before = self._none_held
        chosen = condition if before is None else tensor.logical_and(before, condition)
        self._none_held = tensor.logical_not(chosen) if before is None else tensor.logical_xor(before, chosen)
        return only_if(chosen)

    def default(self) -> AbstractContextManager[None]:
        if self._none_held is None:
            raise ValueError("a Switch needs a case before its default")
        return only_if(self._none_held)
