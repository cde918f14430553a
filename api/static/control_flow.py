"""Branches and loops."""

from collections.abc import Callable
from typing import Any

from oarlock import tensor
from oarlock.arguments import as_variable
from oarlock.graph.ops.control_flow import append_cond
from oarlock.graph.variable import Variable

__all__ = ["cond"]


def _map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with `function` of everything in its lists, tuples and dictionaries that is not None."""
    if isinstance(nest, dict):
        return {key: _map_leaves(function, nest[key]) for key in sorted(nest)}
    if isinstance(nest, list | tuple):
        members = [_map_leaves(function, member) for member in nest]
        return members if isinstance(nest, list) else tuple(members)
    return None if nest is None else function(nest)


def cond(
    pred: Variable,
    true_fn: Callable[[], Any] | None = None,
    false_fn: Callable[[], Any] | None = None,
    name: str | None = None,
    return_names: object = None,
) -> Any:
    """Runs only the branch that `pred` chooses. Both must return tensors in the same arrangement."""
    arrangements: list[Any] = []

    def build(branch: Callable[[], Any] | None) -> list[Variable]:
        leaves: list[Variable] = []

        def collect(leaf: Any) -> str:
            leaves.append(leaf if isinstance(leaf, Variable) else tensor.to_tensor(leaf))
            return "tensor"

        arrangements.append(_map_leaves(collect, None if branch is None else branch()))
        if arrangements[-1] != arrangements[0]:
            raise ValueError(
                f"both branches of cond must return the same arrangement, but return {arrangements}"
            )
        return leaves

    for branch in (true_fn, false_fn):
        if branch is not None and not callable(branch):
            raise TypeError(f"a branch of cond must be a function, as in lambda: x + 1, not {branch!r}")
    results = iter(append_cond(as_variable(pred, "pred"), lambda: build(true_fn), lambda: build(false_fn)))
    return _map_leaves(lambda _: next(results), arrangements[0])
