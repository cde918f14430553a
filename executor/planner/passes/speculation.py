"""Gives a slice in a block the length that it has when it is not cut short by the end of its axis.

The length of `x[i:i + 8]` depends on `i`, so a block that computes `i` cannot be bound before it runs. This
pass makes such a slice a gather of 8 positions, behind a guard. If the guard fails, the native call ends with
no state changed, and the host drives the exact plan instead.
"""

from collections.abc import Mapping
from typing import Any

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.blocks import owned_blocks
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.graph.builder import apply, cast_to, full, shape_of, size_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.indexing import scatter_at
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Operator, Variable
from oarlock.graph.sizes import Size

# For each op that has a window, the slot of the tensor that the window lies in.
_WHOLES = {"slice": "Input", "unslice": "Like", "put_slice": "X"}


def has_windows(op: Node | Operator) -> bool:
    """Whether it is a slice that this pass may change, or has one in its blocks."""
    if op.type in _WHOLES:
        step = op.attributes.get("step")
        return "EndsTensor" in op.inputs and isinstance(step, int) and step > 0
    return any(has_windows(each) for block in owned_blocks(op).values() for each in block.ops)


def assume_whole_windows(flow: Dataflow) -> None:
    """All shapes are inferred again, so that later passes see the assumed lengths."""
    scratch, nodes = Scratch(), list[Node]()
    # These metas also have symbols for integers that come from data, which shows that `end` is `start + 8`.
    symbolic = {value: value.meta.with_contents() for value in (*flow.feeds.values(), *flow.constants)}
    # The first value that holds each size.
    holders = {meta.number: value for value, meta in symbolic.items()}
    # The arguments and their parts. In a gradient these include the tapes and the sizes recorded with them.
    recorded = set(flow.feeds.values())
    for node in flow.nodes:
        made = [node]
        if node.type in _WHOLES and has_windows(node):
            with scratch.marked_as(node):
                if "StartsTensor" in node.inputs:
                    result = _at_positions(node, scratch, symbolic, holders)
                else:
                    result = _uncropped(node, scratch) if _crops_tape(node, recorded) else None
            if result is not None:
                made = scratch.collect({result: node.outputs[0]}, node.outputs[0].variable)
                next(each for each in made if each.type == "in_range").is_guard = True
        if node.type in ("assign", "slice", "select") and next(node.reads())[1] in recorded:
            recorded.update(node.outputs)
        for each in made:
            for value, meta, other in zip(
                each.outputs, each.infer()[0], each.infer(symbolic)[0], strict=True
            ):
                value.meta, symbolic[value] = meta, other.with_contents()
                holders.setdefault(symbolic[value].number, value)
        nodes += made
    flow.nodes = nodes


def _scalar(scratch: Scratch, value: Value) -> Variable:
    return cast_to(apply("reshape", scratch.variable(value), shape=()), INT64)


def _guarded(number: Variable, holds: Variable) -> Variable:
    """`number`, from an op that fails unless the condition holds and the number is at least 0."""
    checked = apply("where", holds, number, full((), -1, INT64))
    return apply("in_range", checked, limit=None, what="the start of a whole window")


def _at_positions(
    node: Node, scratch: Scratch, symbolic: Mapping[Value, TensorMeta], holders: Mapping[Size | None, Value]
) -> Variable | None:
    """The op in terms of its window's positions, if the distance between its bounds is a known number."""
    bounds = node.inputs["StartsTensor"][0], node.inputs["EndsTensor"][0]
    first, last = (symbolic[each].number for each in bounds)
    if first is None or last is None:
        return None
    span: Any = last - first
    if not isinstance(span, int):
        if span not in holders:
            return None
        span = _scalar(scratch, holders[span])
    start, end = (_scalar(scratch, each) for each in bounds)
    whole = scratch.variable(node.inputs[_WHOLES[node.type]][0])
    axis = node.attributes["axis"] % whole.ndim
    size = size_of(whole, axis)
    fits = (start <= end) & (end <= size) & (end - start == span)
    # A window that is longer than its axis fails here when it is bound, before it is given any memory.
    every = apply("arange", start=0, end=size, step=1, dtype=INT64)
    offsets = apply("narrow", every, axis=0, start=0, length=span, rule="a whole window must fit")
    if (step := node.attributes["step"]) != 1:
        offsets = offsets[::step]
    positions = _guarded(start, fits) + offsets
    if node.type == "slice":
        return apply("gather", whole, positions, axis=axis)
    if node.type == "unslice":
        zeros, part = full(shape_of(whole), 0, whole.dtype), scratch.variable(node.inputs["X"][0])
        return apply("index_add", zeros, positions, part, axis=axis)
    return scatter_at(whole, [positions], scratch.variable(node.inputs["Updates"][0]), axis)


def _crops_tape(node: Node, recorded: set[Value]) -> bool:
    """Whether it is how a loop's gradient undoes the padding of a carried value whose size might vary."""
    is_prefix = node.type == "slice" and node.attributes["start"] is None and node.attributes["step"] == 1
    return is_prefix and node.role == "backward" and recorded.issuperset(each for _, each in node.reads())


def _uncropped(node: Node, scratch: Scratch) -> Variable:
    whole = scratch.variable(node.inputs["Input"][0])
    end = _scalar(scratch, node.inputs["EndsTensor"][0])
    _guarded(end, end >= size_of(whole, node.attributes["axis"]))
    return apply("assign", whole)
