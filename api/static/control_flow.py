"""Branches and loops."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from oarlock import tensor
from oarlock.arguments import as_integer, as_variable
from oarlock.graph.builder import as_index
from oarlock.graph.dtypes import INTEGERS, promote_with_number
from oarlock.graph.ops.control_flow import BuildBranch, append_cond, append_switch, require_condition
from oarlock.graph.program import Variable
from oarlock.nests import arranged, leaves
from oarlock.static.effects import py_func
from oarlock.tensor.array import TensorArray, chosen_array
from oarlock.tensor.array_loops import LoopVariable, append_while_with_arrays

__all__ = ["case", "cond", "py_func", "switch_case", "while_loop"]

Branch: TypeAlias = Callable[[], Any]


def _arrangement(nest: Any) -> Any:
    """Lists and tuples count as the same."""
    if isinstance(nest, dict):
        return {key: _arrangement(member) for key, member in nest.items()}
    if isinstance(nest, list | tuple):
        return [_arrangement(member) for member in nest]
    return None if nest is None else "array" if isinstance(nest, TensorArray) else "tensor"


def _as_operand(leaf: Any) -> LoopVariable:
    return leaf if isinstance(leaf, Variable | TensorArray) else tensor.to_tensor(leaf)


def _require_function(function: object, what: str) -> None:
    if not callable(function):
        raise TypeError(f"{what} must be a function, as in lambda: x + 1, not {function!r}")


def cond(
    pred: Variable,
    true_fn: Branch | None = None,
    false_fn: Branch | None = None,
    name: str | None = None,
    return_names: object = None,
) -> Any:
    """Runs only the branch that `pred` chooses. Both must return tensors in the same arrangement."""
    for branch in (true_fn, false_fn):
        if branch is not None:
            _require_function(branch, "a branch of cond")
    predicate = as_variable(pred, "pred")
    return _choose(lambda bodies: append_cond(predicate, *bodies), [true_fn, false_fn])


def _choose(
    append: Callable[[list[BuildBranch]], Sequence[Variable]], branches: Sequence[Branch | None]
) -> Any:
    returned: list[Any] = []

    def build(branch: Branch | None) -> list[Variable]:
        returned.append(None if branch is None else branch())
        first, last = _arrangement(returned[0]), _arrangement(returned[-1])
        if first != last:
            raise ValueError(f"all branches must return the same arrangement, but two return {[first, last]}")
        operands = list(map(_as_operand, leaves(returned[-1])))
        tensors = [each for each in operands if isinstance(each, Variable)]
        # An array does not pass through the op. The branch's number tells afterwards which one is meant.
        return (
            tensors
            if len(tensors) == len(operands)
            else [*tensors, tensor.full([], len(returned) - 1, "int64")]
        )

    results = append([functools.partial(build, each) for each in branches])
    tensors, columns = iter(results), zip(*map(leaves, returned), strict=True)
    chosen = (
        chosen_array(each, results[-1]) if isinstance(each[0], TensorArray) else next(tensors)
        for each in columns
    )
    return arranged(chosen, returned[0])


def _switch(number: Variable, branches: Sequence[Branch]) -> Any:
    for branch in branches:
        _require_function(branch, "a branch")
    return _choose(functools.partial(append_switch, number), branches) if branches[1:] else branches[0]()


def _first_true(matches: Variable) -> Variable:
    """The position of the first true element of a vector, or its length."""
    count = matches.shape[0]
    return tensor.min(tensor.where(matches, tensor.arange(count), count))


def case(
    pred_fn_pairs: Sequence[tuple[Variable, Branch]], default: Branch | None = None, name: str | None = None
) -> Any:
    """Runs the branch of the first true predicate, else `default`, which is by default the last branch."""
    if not isinstance(pred_fn_pairs, list | tuple) or not all(
        isinstance(pair, tuple | list) and len(pair) == 2 for pair in pred_fn_pairs
    ):
        raise TypeError(f"case takes a list of (predicate, function) pairs, but got {pred_fn_pairs!r}")
    pairs = list(pred_fn_pairs)
    if default is None and not pairs:
        raise ValueError("there must be at least one branch")
    rest = pairs.pop()[1] if default is None else default
    _require_function(rest, "a branch")
    if len(pairs) < 2:
        return cond(pairs[0][0], pairs[0][1], rest) if pairs else rest()
    predicates = [as_variable(predicate, "a predicate") for predicate, _ in pairs]
    for predicate in predicates:
        require_condition(predicate.meta)
    matches = tensor.concat([tensor.reshape(each, [1]) for each in predicates])
    return _switch(_first_true(matches), [*(branch for _, branch in pairs), rest])


def switch_case(
    branch_index: Variable,
    branch_fns: Mapping[int, Branch] | Sequence[Branch] | Sequence[tuple[int, Branch]],
    default: Branch | None = None,
    name: str | None = None,
) -> Any:
    """Runs the branch with that number, else `default`, which is by default the one with the highest."""
    index = as_variable(branch_index, "branch_index")
    if index.dtype not in INTEGERS:
        raise TypeError(f"branch_index must be an integer tensor, but it is {index!r}")
    listed = branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns
    branches: dict[int, Branch] = {}
    for position, entry in enumerate(listed):
        number, branch = entry if isinstance(entry, tuple | list) else (position, entry)
        if as_integer(number, "a branch's number") in branches:
            raise ValueError(f"two branches have the number {number}")
        branches[int(number)] = branch
    numbers, wide = sorted(branches), as_index(index)
    if default is None and not numbers:
        raise ValueError("there must be at least one branch")
    rest = branches[numbers.pop()] if default is None else default
    if numbers != list(range(len(numbers))):
        wide = _first_true(tensor.to_tensor(numbers, "int64") == tensor.reshape(wide, [1]))
    return _switch(wide, [*(branches[number] for number in numbers), rest])


def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Replaces `loop_vars` by `body(*loop_vars)` as long as `cond(*loop_vars)` holds, and returns the last.

    A variable keeps its dtype and rank, but its sizes may change. If they do, or if it writes a tensor
    array, `body` is called more than once while the program is built.
    """
    _require_function(cond, "while_loop's cond")
    _require_function(body, "while_loop's body")
    if not isinstance(loop_vars, list | tuple):
        raise TypeError(f"loop_vars must be a list of variables, but it is {loop_vars!r}")
    nest = list(loop_vars)
    first = list(map(_as_operand, leaves(nest)))
    if not first:
        raise ValueError("loop_vars must hold at least one variable")

    def holds(values: list[LoopVariable]) -> Variable:
        return as_variable(cond(*arranged(values, nest)), "the result of while_loop's cond")

    def advance(values: list[LoopVariable]) -> list[LoopVariable]:
        returned, expected = body(*arranged(values, nest)), _arrangement(nest)
        if _arrangement(returned) != expected != _arrangement([returned]):
            raise ValueError(
                f"the body must return the arrangement of loop_vars, {expected}, not {_arrangement(returned)}"
            )
        return list(map(_next_value, leaves(returned), values))

    return arranged(append_while_with_arrays(holds, advance, first), nest)  # type: ignore[no-any-return]


def _next_value(leaf: Any, previous: LoopVariable) -> LoopVariable:
    """A Python number takes the shape and the dtype of the variable that it follows."""
    if isinstance(leaf, int | float) and isinstance(previous, Variable):
        return tensor.full_like(previous, leaf, promote_with_number(previous.dtype, leaf))
    return _as_operand(leaf)
