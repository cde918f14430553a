"""Layers that are functions, and control flow."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from oarlock import tensor
from oarlock.arguments import as_integer, as_sequence, as_variable
from oarlock.graph import unique_name
from oarlock.graph.builder import apply
from oarlock.graph.ops.control_flow import append_cond
from oarlock.graph.variable import Variable
from oarlock.nn.parameters import Attribute, new_parameter
from oarlock.static.convolution import conv2d
from oarlock.static.sequences import embedding, sequence_first_step, sequence_last_step, sequence_pool
from oarlock.tensor.elementwise import activate

__all__ = ["cond", "conv2d", "embedding", "fc", "sequence_first_step", "sequence_last_step", "sequence_pool"]


def _project(x: Variable, size: int, kept: int, owner: str, attr: Attribute) -> Variable:
    kept = x.ndim - 1 if kept == -1 else kept
    if not 0 < kept < x.ndim:
        raise ValueError(f"fc needs 0 < num_flatten_dims < the input's rank, but got {kept} for {x!r}")
    if -1 in x.shape[kept:]:
        raise ValueError(
            f"fc sizes its weight by the axes from {kept} on, so they must be known, but got {x!r}"
        )
    weight = new_parameter(owner, [math.prod(x.shape[kept:]), size], x.dtype, attr)
    return (x if kept == x.ndim - 1 else apply("flatten", x, start=kept, end=x.ndim)) @ weight


def fc(
    x: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: Attribute | Sequence[Attribute] = None,
    bias_attr: Attribute = None,
    activation: str | None = None,
    name: str | None = None,
) -> Variable:
    """A linear layer on all axes after the first `num_flatten_dims`. Each of several inputs has a weight."""
    inputs = [as_variable(each) for each in (x if isinstance(x, list | tuple) else [x])]
    attrs = as_sequence(weight_attr)
    if not inputs or len(attrs) not in (1, len(inputs)):
        raise ValueError(
            f"fc needs inputs, and a weight_attr for all or for each, but got {len(inputs)} and {len(attrs)}"
        )
    owner, kept = name or unique_name.generate("fc"), as_integer(num_flatten_dims, "num_flatten_dims")
    pairs = zip(inputs, attrs * len(inputs), strict=False)
    result: Variable = functools.reduce(
        operator.add, (_project(each, size, kept, owner, attr) for each, attr in pairs)
    )
    if bias_attr is not False:
        result = result + new_parameter(owner, [size], result.dtype, bias_attr, is_bias=True)
    return activate(result, activation)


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
