"""Constants, and the ops that own graphs."""

from typing import Literal

import numpy as np

from oarlock import tensor
from oarlock.arguments import Array
from oarlock.graph.builder import apply, full, size_of
from oarlock.graph.dtypes import BOOL, FLOAT32
from oarlock.graph.indexing import sizes_of
from oarlock.graph.ops.loops import Yield, append_scan, append_while
from oarlock.graph.program import Variable
from oarlock.importing.branches import append_branches, can_wait, failing_if
from oarlock.importing.model import constant, current_model
from oarlock.importing.problems import ModelError
from oarlock.importing.shapes import smaller
from oarlock.importing.values import known
from oarlock.onnx.table import Declared, Floats, Ints, Subgraph, imports


@imports("Constant")
def constant_node(
    *,
    value: Array | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
) -> Variable:
    given = [
        (value, None),
        (value_int, "int64"),
        (value_ints, "int64"),
        (value_float, "float32"),
        (value_floats, "float32"),
    ]
    arrays = [np.asarray(each, dtype) for each, dtype in given if each is not None]
    if len(arrays) != 1:
        raise ValueError("it must have exactly one value")
    return constant(arrays[0])


@imports("If")
def if_(condition: Variable, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Variable]:
    # Exporters often branch on a rank or a size, and the branches may then differ in rank.
    if (value := known(condition)) is None:
        ranks: list[list[int]] = []

        def traced(branch: Subgraph) -> list[Variable]:
            results = branch([])
            ranks.append([each.ndim for each in results])
            return results

        try:
            return append_branches(condition, lambda: traced(then_branch), lambda: traced(else_branch))
        except NotImplementedError:
            if not ranks:  # The refusal should list what the other branch lacks too.
                else_branch([])
            raise
        except ValueError:
            if len(ranks) < 2 or ranks[0] == ranks[1] or len(ranks[0]) != len(ranks[1]):
                raise
        return _assumed_branch(condition, then_branch, else_branch)
    return (then_branch if value.item() else else_branch)([])


def _assumed_branch(condition: Variable, then_branch: Subgraph, else_branch: Subgraph) -> list[Variable]:
    """One of two branches that differ in rank. In PyTorch's `squeeze(dim)`, the first is the usual one."""
    assumption = current_model().assumptions.make(condition, likely=True)

    def checked(x: Variable) -> Variable:
        return x if known(x) is not None else assumption.checked_if_data(x)

    return [checked(each) for each in (then_branch if assumption.guess else else_branch)([], checked)]


@imports("Loop")
def loop(
    limit: Variable | None = None, condition: Variable | None = None, *first: Variable, body: Subgraph
) -> list[Variable]:
    if limit is None and condition is None:
        raise ValueError("it has neither a trip count nor a condition, so it never ends")

    def goes_on(iteration: Variable, holds: Variable) -> Variable:
        if limit is None:
            return holds
        is_below_limit = iteration < tensor.reshape(limit, [])
        return is_below_limit if condition is None else is_below_limit & holds

    def step(values: list[Variable]) -> Yield:
        # The iteration number and the condition are scalars, or vectors if the body declares them so.
        steering = [
            each.reshape([1]) if declared.shape and len(declared.shape) == 1 else each
            for each, declared in zip(values[:2], body.input_types, strict=False)
        ]
        holds, *results = body([*steering, *values[len(steering) :]])
        if any(old.ndim != new.ndim for old, new in zip(first, results, strict=False)):
            raise NotImplementedError("a carried value whose rank changes")
        following = [values[0] + 1, holds.reshape([]), *results[: len(first)]]
        return Yield(following, results[len(first) :], goes_on(*following[:2]))

    start = [
        tensor.zeros([], "int64"),
        tensor.ones([], "bool") if condition is None else condition.reshape([]),
    ]
    starts, scan_types = goes_on(*start), body.output_types[1 + len(first) :]
    try:
        last, stacked = append_while(starts, step, [*start, *first])
    except ModelError as error:
        if not can_wait(error):
            raise
        return failing_if(starts, error, [*first, *map(_empty_stack, scan_types)])
    return [*last[2:], *map(_as_declared_if_empty, stacked, scan_types)]


def _empty_stack(declared: Declared) -> Variable:
    shape = [0, *(size or 0 for size in declared.shape or ())]
    return full(shape, 0, FLOAT32 if declared.dtype is None else declared.dtype)


def _as_declared_if_empty(stack: Variable, declared: Declared) -> Variable:
    """After zero iterations, gives a stacked output the sizes that the body declares for it."""
    if declared.shape is None or len(declared.shape) != stack.ndim - 1:
        return stack
    pairs = list(zip(stack.shape[1:], declared.shape, strict=True))
    if not any(own < 0 and size for own, size in pairs):
        return stack
    has_run = smaller(size_of(stack, 0), 1)
    sizes = [
        found * has_run + size * (1 - has_run) if own < 0 and size else found
        for found, (own, size) in zip(sizes_of(stack, 1), pairs, strict=True)
    ]
    return apply("reshape_like", stack, full([size_of(stack, 0), *sizes], False, BOOL))


@imports("Scan", since=9)
def scan(
    *inputs: Variable,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: tuple[Literal[0, 1], ...] = (),
    scan_output_axes: Ints = (),
    scan_output_directions: tuple[Literal[0, 1], ...] = (),
) -> list[Variable]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs

    def settings(given: Ints, length: int) -> Ints:
        if given and len(given) != length:
            raise ValueError(f"{list(given)} must have one entry for each of {length} tensors")
        return given or (0,) * length

    def step(held: list[Variable], slices: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        results = body([*held, *slices])
        return results[:count], results[count:]

    axes, backwards = (settings(each, num_scan_inputs) for each in (scan_input_axes, scan_input_directions))
    scanned = [
        tensor.moveaxis(each, axis, 0)[:: -1 if is_backwards else 1]
        for each, axis, is_backwards in zip(inputs[count:], axes, backwards, strict=True)
    ]
    last, stacked = append_scan(step, inputs[:count], scanned)
    axes, backwards = (settings(each, len(stacked)) for each in (scan_output_axes, scan_output_directions))
    return last + [
        tensor.moveaxis(each[:: -1 if is_backwards else 1], 0, axis)
        for each, axis, is_backwards in zip(stacked, axes, backwards, strict=True)
    ]
