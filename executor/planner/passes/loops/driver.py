"""Moves work out of loops, and drops what they carry or record for nothing.

Work that is the same in every iteration needs no pass: lowering hoists it (`executor/compiler/lowering.py`).
"""

from dataclasses import replace
from typing import cast

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.loops.editing import Carried, Loop, append_loop, liveness, opened, prune
from oarlock.executor.planner.passes.loops.matmuls import multiply_slices_at_once, stack_terms_of_totals
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.executor.planner.passes.trace import drop_unread, has_side_effects
from oarlock.graph import builder
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import INT64
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.loops import LoopOp
from oarlock.kernels.backend import backend_of


def simplify_loops(flow: Dataflow) -> None:
    """Goes backwards, so that a loop no longer records what its gradient turns out not to read."""
    if not any(isinstance(node.definition, LoopOp) for node in flow.nodes):
        return
    read, nodes = {*flow.fetches, *flow.writes.values()}, list[Node]()
    like_slices = _shapes_of_tapes(flow)
    for node in reversed(flow.nodes):
        if read.isdisjoint(node.outputs) and not has_side_effects(node):
            continue
        made = [node]
        if isinstance(node.definition, LoopOp) and not has_side_effects(node):
            made = _simplified(flow, node, read, like_slices)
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


def _simplified(flow: Dataflow, node: Node, read: set[Value], like_slices: dict[Value, Value]) -> list[Node]:
    scratch = Scratch()
    loop = opened(node, scratch, read)
    with scratch.marked_as(node):
        if node.role == "backward":  # Its sequences all have the same length, so any of them may go.
            _drop_unused_slices(loop, scratch, like_slices)
        prune(loop)
        if loop.condition and loop.stacked and backend_of(flow.place).runs_blocks:
            _count_first(loop, scratch, flow)
        totals = []
        if not loop.condition:
            multiply_slices_at_once(loop, flow)
            totals = stack_terms_of_totals(loop, flow)
            prune(loop)
        outputs = append_loop(loop)
        for total, pairs in totals:
            result = total.first
            for pair in pairs:
                left, right = (outputs[each] if isinstance(each, Value) else each for each in pair)
                left, right = (apply("flatten", each, start=0, end=2) for each in (left, right))
                result = result + apply("matmul", left, right, transpose_x=True, transpose_y=False)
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


def _count_first(loop: Loop, scratch: Scratch, flow: Dataflow) -> None:
    """Turns a `while` that stacks values into a `scan`, whose outputs can be allocated before it starts.

    A loop that computes only the condition counts the iterations. That is worth it if it costs next to
    nothing, or if the loop fills a buffer with its results, which the host's driver would copy in every
    iteration.
    """
    counting = replace(loop, carried=[each._replace(output=None) for each in loop.carried], stacked={})
    uses = prune(counting)
    computed = [meta for op in uses.ops if op.type != "assign" for meta in op.output_metas]
    most_axes = max((sum(size != 1 for size in meta.shape) for meta in computed), default=0)
    is_free = all(meta.is_tiny for meta in computed) and not any(op.blocks for op in uses.ops)
    if not (is_free or any(each.first.ndim > most_axes for each in loop.carried)):
        return
    # Their names cannot be those of the body's own variables.
    old, one, new, index = (scratch.variable(Value("@iteration", TensorMeta((), INT64))) for _ in range(4))
    counting.ops = [
        builder.append_op("fill_constant", [None], {"shape": (), "value": 1, "dtype": INT64}, [one]),
        builder.append_op("add", [old, one], {}, [new]),
        *loop.ops,
    ]
    scratch.discard(counting.ops[:2])
    count = Value("count", old.meta)
    zero = apply("fill_constant", None, shape=(), value=0, dtype=INT64)
    counting.carried.append(Carried(old, new, zero, count))
    length = append_loop(counting)[count]
    loop.condition, loop.scanned = (
        None,
        {index: apply("fill_constant", None, shape=(length,), value=0, dtype=INT64)},
    )
    prune(loop)
    flow.rewrites["iterations counted first"] += 1
