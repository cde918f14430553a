"""Turns a `while` into a `scan`, whose outputs and launches are known before it starts."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.loops.editing import Carried, Loop, append_loop, liveness, prune
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.graph import builder
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.definition import find_definition
from oarlock.graph.dtypes import INT64
from oarlock.graph.errors import RULE_ERRORS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.loops import LoopOp
from oarlock.graph.ops.views import ReshapingOp
from oarlock.graph.program import Block, Operator, Variable
from oarlock.graph.sizes import Shape, Size, unknown_size
from oarlock.kernels.backend import backend_of

# For each comparison: the slots of its lower and its upper operand, and 1 if they may be equal.
_COMPARISONS = {
    "less_than": ("X", "Y", 0),
    "less_equal": ("X", "Y", 1),
    "greater_than": ("Y", "X", 0),
    "greater_equal": ("Y", "X", 1),
}
# With a larger step, a loop of a feasible length could cover a distance that overflows int64.
_LARGEST_STEP = 1 << 24
# The ops that read or write along `axis` of `X`, at the positions in `Index`.
_INDEXING = ("gather", "take_along_axis", "put_along_axis", "combine_along_axis", "index_add")
# Native code works through about this many elements in the time that the host needs to drive an iteration.
_FEW_ELEMENTS = 1 << 17
# What an open size, or the number of iterations of an inner loop, is taken to be in an estimate.
_TYPICAL_SIZE = 16
# The most indices that a counting loop checks, and the elements that it may compute for them.
_MOST_CHECKS, _NEXT_TO_NOTHING = 8, 256


def count_first(loop: Loop, scratch: Scratch, flow: Dataflow, producers: Mapping[Value, Node]) -> None:
    """Leaves the loop as it is if counting would cost more than it saves."""
    backend, scan = backend_of(flow.place), find_definition("scan")
    assert isinstance(scan, LoopOp) and isinstance(loop.node.definition, LoopOp)
    runs_while = backend.runs_blocks(loop.node.definition)
    if not backend.runs_blocks(scan) or (runs_while and not loop.stacked):
        return
    if (length := _trip_count(loop.node, scratch, producers)) is not None:
        flow.rewrites["iterations known beforehand"] += 1
    elif runs_while and (length := _counted_by_loop(loop, scratch)) is not None:
        flow.rewrites["iterations counted first"] += 1
    else:
        return
    # The slices are empty, so the sequence takes no memory however long it is.
    loop.condition, loop.scanned = None, {_new_variable(scratch, (0,)): builder.full((length, 0), 0, INT64)}
    prune(loop)


def _trip_count(node: Node, scratch: Scratch, producers: Mapping[Value, Node]) -> Variable | None:
    """The number of iterations, if a counter moves by a constant step towards a bound that stays the same.

    It is arithmetic on sizes, so a loop that is bounded by a shape or a literal needs no segment of its own.
    """
    test = producers.get(node.inputs["Cond"][0])
    while test and test.type == "assign":
        test = producers.get(test.inputs["X"][0])
    if test is None or test.type not in _COMPARISONS:
        return None
    *slots, inclusive = _COMPARISONS[test.type]
    low, high = (test.inputs[str(slot)][0] for slot in slots)
    given = {value: value.meta.with_contents() for value in (low, high, *(each for _, each in node.reads()))}
    if (gap := _gap(test.type, test.input_metas(given))) is None:
        return None
    with contextlib.suppress(*RULE_ERRORS):
        if (step := _step_that_closes(gap, node, given)) and step <= _LARGEST_STEP:
            if isinstance(gap, int):  # It may be a few steps from a start that is new in every run.
                return builder.full((), -(-max(gap, 0) // step), INT64)
            first, end = (
                cast_to(apply("reshape", scratch.variable(each), shape=()), INT64) for each in (low, high)
            )
            distance = apply("maximum", end + 1 if inclusive else end, first) - first
            return distance if step == 1 else (distance + (step - 1)) // step
    return None


def _gap(op_type: str, inputs: Mapping[str, list[TensorMeta]]) -> Size | None:
    """For a comparison of two integers, a size that is positive exactly if it holds."""
    lower, upper, inclusive = _COMPARISONS[op_type]
    low, high = inputs[lower][0].number, inputs[upper][0].number
    return None if low is None or high is None else high - low + inclusive


def _step_that_closes(gap: Size, node: Node, given: Mapping[Value, TensorMeta]) -> int | None:
    """By how much each iteration reduces the condition's `gap`, if one counter alone does that."""
    assert isinstance(node.definition, LoopOp)
    body: Block = node.attributes["body"]
    metas = node.definition.argument_metas(node.input_metas(given), node.attributes)
    # For each integer that is carried: its first value, and how far the earlier iterations have moved it.
    counters: dict[int, tuple[Size, Size]] = {}
    for position, value in enumerate(node.inputs["Carried"]):
        if (first := given[value].number) is not None and metas[position].size == 1:
            counters[position] = first, unknown_size()
            metas[position] = replace(metas[position], contents=(sum(counters[position]),))
    known = dict(zip((each.name for each in body.arguments), metas, strict=True))
    gaps: dict[str, Size | None] = {}
    for op in body.ops:
        inputs = {slot: [known[name] for name in op.input(slot)] for slot in op.inputs}
        found = gaps.get(op.input("X")[0]) if op.type == "assign" else None
        gaps |= dict.fromkeys(
            op.output_arg_names, _gap(op.type, inputs) if op.type in _COMPARISONS else found
        )
        known.update(zip(op.output_arg_names, op.definition.infer(inputs, op.attributes)[0], strict=True))
    if (left := gaps.get(body.results[0].name)) is None:
        return None
    for position, (first, moved) in counters.items():
        following = known[body.results[1 + position].name].number
        step = None if following is None else following - first - moved
        if isinstance(step, int) and step and gap - left == (moved + step) * (1 if step > 0 else -1):
            return abs(step)
    return None


def _counted_by_loop(loop: Loop, scratch: Scratch) -> Variable | None:
    """Appends a loop that computes only the condition, and returns the number of its iterations.

    That is worth it if it costs less than the host's driver would, or if the loop fills a buffer with its
    results, which that driver would copy in every iteration.
    """
    counting = replace(loop, carried=[each._replace(output=None) for each in loop.carried], stacked={})
    needed = liveness(counting)[1].ops
    computed = [meta for op in needed if op.type != "assign" for meta in op.output_metas]
    most_axes = max((sum(size != 1 for size in meta.shape) for meta in computed), default=0)
    if _work(needed) > _FEW_ELEMENTS and all(each.first.ndim <= most_axes for each in loop.carried):
        return None
    _check_indices(counting, liveness(loop)[1].ops, scratch)
    old, one, new = (_new_variable(scratch, ()) for _ in range(3))
    steps = [
        builder.append_op("fill_constant", [None], {"shape": (), "value": 1, "dtype": INT64}, [one]),
        builder.append_op("add", [old, one], {}, [new]),
    ]
    scratch.discard(steps)
    counting.ops = [*steps, *counting.ops]
    counting.carried.append(Carried(old, new, builder.full((), 0, INT64), count := Value("count", old.meta)))
    prune(counting)
    return append_loop(counting)[count]


def _new_variable(scratch: Scratch, shape: Shape) -> Variable:
    """An int64 variable for a body. Its name cannot be that of one of the body's own."""
    return scratch.variable(Value("@iteration", TensorMeta(shape, INT64)))


def _check_indices(counting: Loop, ops: Sequence[Operator], scratch: Scratch) -> None:
    """Lets the counting loop check those indices of `ops` that cost next to nothing.

    A loop that runs off the end of a tensor may never stop, so the error cannot wait for the count.
    """
    work = _work(liveness(counting)[1].ops)
    indexing = (op for op in ops if op.type in _INDEXING and op.inputs["Index"][0].meta.is_tiny)
    for op in itertools.islice(indexing, _MOST_CHECKS):
        (index,), at = op.inputs["Index"], counting.ops.index(op)
        old, new = (_new_variable(scratch, index.meta.shape) for _ in range(2))
        check = replace(
            op,
            definition=find_definition("checked_index"),
            inputs={"Index": [index], "Like": op.inputs["X"]},
            outputs=[new],
            output_metas=(),
            attributes={"axis": op.attributes["axis"]},
        )
        # The checked index is carried, and is an output, so that it is not pruned.
        kept = Carried(old, new, builder.full(index.meta.shape, 0, INT64), Value("checked", old.meta))
        trial = replace(
            counting, ops=[*counting.ops[:at], check, *counting.ops[at:]], carried=[*counting.carried, kept]
        )
        if _work(liveness(trial)[1].ops) <= work + _NEXT_TO_NOTHING:
            counting.ops, counting.carried = trial.ops, trial.carried


def _work(ops: Iterable[Operator]) -> int:
    """Roughly how many elements the ops read or write."""
    total = 0
    for op in ops:
        if op.blocks:
            inside = max(_work(block.ops) for block in op.blocks.values())
            total += inside * (_TYPICAL_SIZE if isinstance(op.definition, LoopOp) else 1)
        elif not isinstance(op.definition, ReshapingOp):
            # An op that indexes touches only a part of its first operand.
            slots = op.definition.inputs[op.type in (*_INDEXING, "embedding", "slice", "select") :]
            read = (
                each.meta for slot in slots if slot.use == "data" for each in op.inputs.get(slot.name, ())
            )
            shapes = [(), *(meta.shape for meta in (*read, *op.output_metas))]
            total += max(
                math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in shape)
                for shape in shapes
            )
    return total
