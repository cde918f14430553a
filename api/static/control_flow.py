"""Branches and loops."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from oarlock import tensor
from oarlock.arguments import as_integer, as_variable
from oarlock.graph.dtypes import INTEGERS, promote_with_number
from oarlock.graph.ops.control_flow import append_cond
from oarlock.graph.ops.loops import Yield, append_while
from oarlock.graph.program import Variable
from oarlock.nests import arranged, leaves
from oarlock.static.effects import py_func

__all__ = ["case", "cond", "py_func", "switch_case", "while_loop"]

Branch: TypeAlias = Callable[[], Any]


def _arrangement(nest: Any) -> Any:
    """Lists and tuples count as the same."""
    if isinstance(nest, dict):
        return {key: _arrangement(member) for key, member in nest.items()}
    if isinstance(nest, list | tuple):
        return [_arrangement(member) for member in nest]
    return None if nest is None else "tensor"


def _as_tensor(leaf: Any) -> Variable:
    return leaf if isinstance(leaf, Variable) else tensor.to_tensor(leaf)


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
    returned: list[Any] = []

    def build(branch: Branch | None) -> list[Variable]:
        returned.append(None if branch is None else branch())
        arrangements = list(map(_arrangement, returned))
        if arrangements[-1] != arrangements[0]:
            raise ValueError(f"all branches must return the same arrangement, but two return {arrangements}")
        return list(map(_as_tensor, leaves(returned[-1])))

    for branch in (true_fn, false_fn):
        if branch is not None:
            _require_function(branch, "a branch of cond")
    results = append_cond(as_variable(pred, "pred"), lambda: build(true_fn), lambda: build(false_fn))
    return arranged(results, returned[0])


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
    for predicate, branch in reversed(pairs):
        _require_function(branch, "a branch")
        rest = functools.partial(cond, predicate, branch, rest)
    return rest()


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
    wide = index.astype("int64")
    return case([(wide == number, branches[number]) for number in sorted(branches)], default)


def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Replaces `loop_vars` by `body(*loop_vars)` as long as `cond(*loop_vars)` holds, and returns the last.

    A variable keeps its dtype and rank, but its sizes may change. `body` is then called more than once
    while the program is built.
    """
    _require_function(cond, "while_loop's cond")
    _require_function(body, "while_loop's body")
    if not isinstance(loop_vars, list | tuple):
        raise TypeError(f"loop_vars must be a list of variables, but it is {loop_vars!r}")
    nest = list(loop_vars)
    first = list(map(_as_tensor, leaves(nest)))
    if not first:
        raise ValueError("loop_vars must hold at least one variable")

    def holds(values: list[Variable]) -> Variable:
        return as_variable(cond(*arranged(values, nest)), "the result of while_loop's cond")

    def step(values: list[Variable]) -> Yield:
        returned, expected = body(*arranged(values, nest)), _arrangement(nest)
        if _arrangement(returned) != expected != _arrangement([returned]):
            raise ValueError(
                f"the body must return the arrangement of loop_vars, {expected}, not {_arrangement(returned)}"
            )
        following = list(map(_next_value, leaves(returned), values))
        return Yield(following, condition=holds(following))

    return arranged(append_while(holds(first), step, first)[0], nest)  # type: ignore[no-any-return]


def _next_value(leaf: Any, previous: Variable) -> Variable:
    """A Python number takes the shape and the dtype of the variable that it follows."""
    if isinstance(leaf, int | float):
        return tensor.full_like(previous, leaf, promote_with_number(previous.dtype, leaf))
    return _as_tensor(leaf)
