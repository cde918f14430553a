"""Replaces a small matmul in every iteration by one large matmul outside the loop."""

from dataclasses import replace
from typing import NamedTuple

from oarlock.executor.dataflow import Dataflow, Value
from oarlock.executor.planner.passes.loops.editing import Carried, Loop, liveness
from oarlock.graph import builder
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Operator, Variable
from oarlock.graph.sizes import is_static

# A matmul this deep is efficient on its own, so stacking its operands would only cost memory.
_DEEP_ENOUGH = 512
# Beyond this ratio of a weight's sides, as for a vocabulary, the stack of its wide side would be too large.
_MOST_LOPSIDED = 8


# An operand for all iterations: a sequence that the loop scans, or one that it stacks.
_Stack = Variable | Value


class StackedTerm(NamedTuple):
    """A matmul that each iteration added to a total, and its two operands for all iterations."""

    op: Operator
    operands: list[_Stack]


def _is_plain_matmul(op: Operator, loop: Loop, transposes_x: bool) -> bool:
    (x,), (y,) = op.inputs["X"], op.inputs["Y"]
    return (
        op.attributes["transpose_x"] == transposes_x
        and x.dtype == y.dtype in WIDE_FLOATS
        and y.ndim == 2
        and all(each.meta.is_dense and loop.has_one_value(each) for each in (x, y))
    )


def _is_balanced(weight: TensorMeta) -> bool:
    sides = [size for size in weight.shape if isinstance(size, int)]
    return len(sides) == 2 and max(sides) <= _MOST_LOPSIDED * min(sides)


def multiply_slices_at_once(loop: Loop, flow: Dataflow) -> None:
    """`slice @ weight` in each iteration becomes a slice of one tall `sequence @ weight`."""
    for op in liveness(loop)[1].ops:
        if not (
            op.outputs and loop.writer(op.outputs[0], "matmul") is op and _is_plain_matmul(op, loop, False)
        ):
            continue
        x, y = (loop.original(op.inputs[slot][0]) for slot in "XY")
        # With other sizes, it could fail in a loop that has no iterations.
        if x in loop.scanned and y in loop.captured:
            sequence, weight = loop.scanned[x], loop.captured[y]
            if is_static(sequence.meta.shape[-1:]) and _is_balanced(weight.meta):
                with builder.marked_as(op):
                    loop.scanned[op.outputs[0]] = apply("matmul", sequence, weight, **op.attributes)
                flow.rewrites["matmul of all slices"] += 1


def stack_terms_of_totals(loop: Loop, flow: Dataflow) -> list[tuple[Carried, list[StackedTerm]]]:
    """Removes each `total += a.T @ b`, such as a weight's gradient, and stacks its operands instead.

    Returns the totals, each with the pairs of operands for the matmuls that must follow the loop.
    """
    totals = []
    for total in list(loop.carried):
        terms = _terms(loop, total.following, total.argument.meta)
        matmuls = [loop.writer(each, "matmul") for each in terms if each is not total.argument]
        if not (total.output and matmuls and len(matmuls) == len(terms) - 1):
            continue
        if not all(op and _is_shallow_term(op, loop, total.argument.meta) for op in matmuls):
            continue
        trial = replace(
            loop, carried=[each for each in loop.carried if each is not total], stacked=dict(loop.stacked)
        )
        stacked = [
            StackedTerm(op, [_stack(trial, op.inputs[slot][0]) for slot in "XY"]) for op in matmuls if op
        ]
        uses = liveness(trial)[1]
        if total.argument.name not in uses.elements | uses.shapes:
            loop.carried, loop.stacked = trial.carried, trial.stacked
            totals.append((total, stacked))
            flow.rewrites["matmul over all iterations"] += len(stacked)
    return totals


def _terms(loop: Loop, total: Variable, meta: TensorMeta) -> list[Variable]:
    terms, pending = list[Variable](), [total]
    while pending and len(terms) <= len(loop.ops):
        term = loop.original(pending.pop())
        op = loop.writer(term, "add")
        if op and all(
            loop.has_one_value(each) and each.meta.shape == meta.shape for each in op.input_variables
        ):
            pending += op.input_variables
        else:
            terms.append(term)
    return [] if pending else terms


def _is_shallow_term(op: Operator, loop: Loop, total: TensorMeta) -> bool:
    (x,), made = op.inputs["X"], op.output_metas[0]
    return (
        _is_plain_matmul(op, loop, True)
        and not op.attributes["transpose_y"]
        and x.ndim == 2
        and not (isinstance(depth := x.meta.shape[0], int) and depth >= _DEEP_ENOUGH)
        and (made.shape, made.dtype) == (total.shape, total.dtype)
        and _is_balanced(made)
    )


def _stack(loop: Loop, variable: Variable) -> _Stack:
    source = loop.original(variable)
    if source in loop.scanned:
        return loop.scanned[source]
    for output, result in loop.stacked.items():
        if loop.original(result) is source:
            return output
    loop.stacked[output := Value(source.name, source.meta)] = source
    return output
