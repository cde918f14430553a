"""Constants, and the ops that own graphs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from oarlock import tensor
from oarlock.arguments import Array
from oarlock.graph.builder import apply, full, size_of
from oarlock.graph.dtypes import BOOL, FLOAT32, INT64
from oarlock.graph.indexing import sizes_of, smaller
from oarlock.graph.ops.loops import Yield, append_scan, append_while
from oarlock.graph.program import Variable
from oarlock.importing.branches import append_branches, can_wait, failing_if
from oarlock.importing.model import constant, current_model
from oarlock.importing.problems import ModelError
from oarlock.importing.values import known
from oarlock.onnx.containers import (
    EarlierElements,
    Form,
    Operand,
    as_list,
    as_tensor,
    covering,
    flattened,
    form_of,
    rebuilt,
)
from oarlock.onnx.table import Declared, Floats, Ints, Subgraph, imports
from oarlock.tensor.lists import Part, Sizes, TensorList, from_loop_records, loop_record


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
def if_(condition: Variable, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Operand]:
    # Exporters often branch on a rank or a size, and the branches may then differ in rank.
    if (value := known(condition)) is not None:
        return (then_branch if value.item() else else_branch).operands([])
    found: list[list[Operand]] = []

    def traced(branch: Subgraph) -> list[Variable]:
        found.append(results := branch.operands([]))
        return [each for each in results if isinstance(each, Variable)]

    def has_containers() -> bool:
        return not all(isinstance(each, Variable) for results in found for each in results)

    try:
        tensors = append_branches(condition, lambda: traced(then_branch), lambda: traced(else_branch))
        if not has_containers():
            return tensors
    except NotImplementedError:
        if not found:  # The refusal should list what the other branch lacks too.
            else_branch.operands([])
        raise
    except ValueError:
        if len(found) < 2 or len(found[0]) != len(found[1]):
            raise
        pairs = zip(*found, strict=True)
        if any(isinstance(a, Variable) and isinstance(b, Variable) and a.ndim != b.ndim for a, b in pairs):
            return _assumed_branch(condition, then_branch, else_branch)
        if not has_containers():
            raise
    return _branches_with_containers(condition, then_branch, else_branch, found)


def _assumed_branch(condition: Variable, then_branch: Subgraph, else_branch: Subgraph) -> list[Operand]:
    """One of two branches that differ in rank. In PyTorch's `squeeze(dim)`, the first is the usual one."""
    assumption = current_model().assumptions.make(condition, likely=True)

    def checked(x: Variable) -> Variable:
        return x if known(x) is not None else assumption.checked_if_data(x)

    results = (then_branch if assumption.guess else else_branch).operands([], checked)
    return [checked(each) if isinstance(each, Variable) else each for each in results]


def _branches_with_containers(
    condition: Variable, then_branch: Subgraph, else_branch: Subgraph, found: Sequence[Sequence[Operand]]
) -> list[Operand]:
    """Traces the branches again, now that their results in `found` tell the forms that both must yield.

    What both branches leave at the front of a list stays outside them, so that appending copies nothing.
    """
    outer, assumptions = current_model().program.current_block(), current_model().assumptions
    fronts = [_shared_front(each) for each in zip(*found, strict=True)]

    def rests(results: Sequence[Operand]) -> list[Operand]:
        pairs = zip(results, fronts, strict=True)
        return [TensorList(as_list(each).parts[len(front) :]) if front else each for each, front in pairs]

    forms = [covering([*map(form_of, each)]) for each in zip(*map(rests, found), strict=True)]

    def traced(branch: Subgraph) -> list[Variable]:
        variables = _all_flattened(rests(branch.operands([])), forms)
        is_inside = current_model().program.current_block() is not outer
        return [*map(assumptions.checked, variables)] if is_inside else variables

    variables = iter(append_branches(condition, lambda: traced(then_branch), lambda: traced(else_branch)))
    pairs = [(front, rebuilt(form, variables)) for front, form in zip(fronts, forms, strict=True)]
    return [TensorList((*front, *as_list(rest).parts)) if front else rest for front, rest in pairs]


def _shared_front(results: Sequence[Operand]) -> tuple[Part, ...]:
    if len(results) != 2 or not (isinstance(results[0], TensorList) and isinstance(results[1], TensorList)):
        return ()
    pairs = zip(results[0].parts, results[1].parts, strict=False)
    return tuple(part for part, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))


def _all_flattened(operands: Sequence[Operand], forms: Sequence[Form]) -> list[Variable]:
    return [each for pair in zip(operands, forms, strict=True) for each in flattened(*pair)]


class _TraceAgainError(Exception):
    """A loop's body has shown that a value must be carried in another way."""


class _Carried:
    """One value that a loop carries, and the way in which it is held in the loop's variables.

    A list that the body only appends to has just its length carried: the loop stacks the new elements.
    """

    def __init__(self, first: Operand) -> None:
        self._first = first
        # None for a list that is taken to be only appended to.
        self._form = None if isinstance(first, TensorList) else form_of(first)
        self._earlier: EarlierElements | None = None
        self._record_count = 0
        self._appended_sizes: Sizes = ()

    def start(self) -> list[Variable]:
        if self._form is None:
            return [full((), as_list(self._first).length, INT64)]
        return flattened(self._first, self._form)

    def argument(self, variables: Iterator[Variable]) -> Operand:
        if self._form is not None:
            return rebuilt(self._form, variables)
        self._earlier = EarlierElements(next(variables))
        return TensorList((self._earlier,))

    def stop_stacking_if_read(self) -> bool:
        if self._form is not None or self._earlier is None or not self._earlier.is_needed:
            return False
        self._form = form_of(self._first)
        return True

    def following(self, result: Operand) -> tuple[list[Variable], list[Variable]]:
        """What the body yields for this value: the variables to be carried, and those to be stacked."""
        if self._form is None:
            if not (isinstance(result, TensorList) and result.parts[:1] == (self._earlier,)):
                self._form = form_of(self._first)
                raise _TraceAgainError
            record = loop_record(appended := TensorList(result.parts[1:]))
            self._record_count, self._appended_sizes = len(record), appended.sizes
            return [full((), result.length, INT64)], record
        if isinstance(self._first, Variable) and isinstance(result, Variable):
            if self._first.ndim != result.ndim:
                raise NotImplementedError("a carried value whose rank changes")
        elif (form := covering([self._form, form_of(result)])) != self._form:
            self._form = form
            raise _TraceAgainError
        return flattened(result, self._form), []

    def last(self, variables: Iterator[Variable], stacks: Iterator[Variable]) -> Operand:
        if self._form is not None:
            return rebuilt(self._form, variables)
        next(variables)
        appended = from_loop_records([*itertools.islice(stacks, self._record_count)], self._appended_sizes)
        return TensorList((*as_list(self._first).parts, *appended.parts))


def _goes_on(limit: Variable | None, has_condition: bool, iteration: Variable, holds: Variable) -> Variable:
    if limit is None:
        return holds
    is_below_limit = iteration < tensor.reshape(limit, [])
    return is_below_limit & holds if has_condition else is_below_limit


def _steering(condition: Variable | None) -> list[Variable]:
    """The first iteration's number and condition."""
    return [
        tensor.zeros([], "int64"),
        tensor.ones([], "bool") if condition is None else condition.reshape([]),
    ]


def append_loop(
    limit: Variable | None,
    condition: Variable | None,
    first: Sequence[Operand],
    body: Callable[..., Sequence[Operand]],
) -> tuple[list[Operand], list[Variable]]:
    """The last carried values and the stacked ones. `body` has the inputs and results of a `Loop`'s."""
    carried, goes_on = [*map(_Carried, first)], functools.partial(_goes_on, limit, condition is not None)

    def step(values: list[Variable]) -> Yield:
        rest = iter(values[2:])
        holds, *results = body(*values[:2], *(each.argument(rest) for each in carried))
        if len(results) < len(carried):
            raise ValueError(f"the loop carries {len(carried)} values, but its body returns {len(results)}")
        following, stacked = [values[0] + 1, as_tensor(holds).reshape([])], []
        for each, result in zip(carried, results, strict=False):
            passed, record = each.following(result)
            following += passed
            stacked += record
        return Yield(following, [*stacked, *map(as_tensor, results[len(carried) :])], goes_on(*following[:2]))

    start = _steering(condition)
    while True:
        try:
            last, stacks = append_while(
                goes_on(*start), step, [*start, *(x for each in carried for x in each.start())]
            )
        except _TraceAgainError:
            continue
        except ModelError:
            if not any(each.stop_stacking_if_read() for each in carried):
                raise
            continue
        variables, remaining = iter(last[2:]), iter(stacks)
        return [each.last(variables, remaining) for each in carried], [*remaining]


@imports("Loop")
def loop(
    limit: Operand | None = None, condition: Operand | None = None, *first: Operand, body: Subgraph
) -> list[Operand]:
    if limit is None and condition is None:
        raise ValueError("it has neither a trip count nor a condition, so it never ends")
    count, holds = (None if each is None else as_tensor(each) for each in (limit, condition))

    def step(number: Variable, holds: Variable, *carried: Operand) -> list[Operand]:
        # The iteration number and the condition are scalars, or vectors if the body declares them so.
        steering = [
            each.reshape([1]) if declared.shape and len(declared.shape) == 1 else each
            for each, declared in zip((number, holds), body.input_types, strict=False)
        ]
        return body.operands([*steering, *(number, holds)[len(steering) :], *carried])

    scan_types = body.output_types[1 + len(first) :]
    try:
        last, stacked = append_loop(count, holds, first, step)
    except ModelError as error:
        if not can_wait(error):
            raise
        forms, starts = [*map(form_of, first)], _goes_on(count, holds is not None, *_steering(holds))
        results = iter(
            failing_if(starts, error, [*_all_flattened(first, forms), *map(_empty_stack, scan_types)])
        )
        return [*(rebuilt(form, results) for form in forms), *results]
    return [*last, *map(_as_declared_if_empty, stacked, scan_types)]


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
