"""Moves work out of loops, and drops what they carry or record for nothing.

Work that is the same in every iteration needs no pass: lowering hoists it (`executor/compiler/lowering.py`).
"""

from typing import cast

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.loops.counting import count_first
from oarlock.executor.planner.passes.loops.editing import Loop, append_loop, liveness, opened, prune
from oarlock.executor.planner.passes.loops.matmuls import multiply_slices_at_once, stack_terms_of_totals
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.executor.planner.passes.trace import drop_unread, has_side_effects
from oarlock.graph.builder import apply, building
from oarlock.graph.ops.loops import LoopOp


def simplify_loops(flow: Dataflow) -> None:
    """Goes backwards, so that a loop no longer records what its gradient turns out not to read."""
    if not any(isinstance(node.definition, LoopOp) for node in flow.nodes):
        return
    read, nodes = {*flow.fetches, *flow.writes.values()}, list[Node]()
    like_slices = _shapes_of_tapes(flow)
    producers = {value: node for node in flow.nodes for value in node.outputs}
    for node in reversed(flow.nodes):
        if read.isdisjoint(node.outputs) and not has_side_effects(node):
            continue
        made = [node]
        if isinstance(node.definition, LoopOp) and not has_side_effects(node):
            made = _simplified(flow, node, read, like_slices, producers)
        nodes += reversed(made)
        read.update(value for each in made for _, value in each.reads())
    flow.nodes = nodes[::-1]
    drop_unread(flow)


def _shapes_of_tapes(flow: Dataflow) -> dict[Value, Value]:
    """For the tape of each carried value that keeps its shape, that value before the loop."""
    found: dict[Value, Value] = {}
    for node in flow.nodes:
        if isinstance(node.definition, LoopOp):
            body, first = node.attributes["body"], node.inputs.get("Carried", [])
            pairs = enumerate(zip(body.arguments, first, strict=False))
            steady = {
                argument: value for n, (argument, value) in pairs if n not in node.attributes["varying"]
            }
            results = zip(node.outputs, body.results[node.definition.steering_results :], strict=True)
            found |= {output: steady[each] for output, each in [*results][len(first) :] if each in steady}
    return found


def _simplified(
    flow: Dataflow,
    node: Node,
    read: set[Value],
    like_slices: dict[Value, Value],
    producers: dict[Value, Node],
) -> list[Node]:
    scratch = Scratch()
    loop = opened(node, scratch, read)
    with scratch.marked_as(node):
        if node.role == "backward":  # Its sequences all have the same length, so any of them may go.
            _drop_unused_slices(loop, scratch, like_slices)
        prune(loop)
        if loop.condition:
            count_first(loop, scratch, flow, producers)
        totals = []
        if not loop.condition:
            multiply_slices_at_once(loop, flow)
            totals = stack_terms_of_totals(loop, flow)
            prune(loop)
        outputs = append_loop(loop)
        for total, terms in totals:
            result = total.first
            for op, pair in terms:
                left, right = (outputs[each] if isinstance(each, Value) else each for each in pair)
                left, right = (apply("flatten", each, start=0, end=2) for each in (left, right))
                with building(wanted_precision=op.wanted_precision):
                    term = apply("matmul", left, right, transpose_x=True, transpose_y=False)
                result = result + term
            outputs[cast(Value, total.output)] = result
    given = {variable: value for value, variable in outputs.items() if value in node.outputs}
    return scratch.collect(given, node.outputs[0].variable)


def _drop_unused_slices(loop: Loop, scratch: Scratch, like_slices: dict[Value, Value]) -> None:
    """The smallest sequence stays in any case, since it gives the number of iterations."""
    _, uses = liveness(loop)
    for argument, whole in sorted(loop.scanned.items(), key=lambda item: -item[1].ndim):
        like = like_slices.get(scratch.values[whole])
        if len(loop.scanned) == 1 or argument.name in uses.elements:
            continue
        if argument.name not in uses.shapes:
            del loop.scanned[argument]
        elif like is not None:
            del loop.scanned[argument]
            loop.captured[argument] = scratch.variable(like)
