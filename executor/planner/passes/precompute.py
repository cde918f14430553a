"""Constant folding, of those ops only that some back end cannot compile, which would split a segment."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.placement import place_state, select_kernels
from oarlock.executor.planner.passes.trace import drop_unread
from oarlock.executor.planner.passes.transforms import insert_transforms
from oarlock.executor.reference_call import ReferenceCall
from oarlock.graph.blocks import BlockOp
from oarlock.graph.definition import read_contents
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import HOST
from oarlock.kernels.context import HostArray

# Anything larger is left to the run: the plan would have to hold it, and planning would take long.
_MOST_ELEMENTS = 1 << 18


def precompute(flow: Dataflow) -> None:
    """A result keeps its planned meta, so a size that depends on data stays a symbol to its readers."""
    literal = set(flow.constants)
    candidates = []
    for node in flow.nodes:
        # Run one at a time, ops would round the 16-bit results that a plan keeps in float32.
        is_rounded = bool(node.inputs) and any(each.meta.dtype in HALVES for each in node.outputs)
        if all(map(literal.issuperset, node.inputs.values())) and _is_pure(node) and not is_rounded:
            literal.update(node.outputs)
            candidates.append(node)
    uncompiled = {node for node in candidates if _is_uncompiled(node)}
    if not uncompiled:
        return
    wanted = {value for node in uncompiled for value in node.outputs}
    for node in reversed(candidates):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(value for _, value in node.reads())
    arrays = dict(flow.constants)
    folded = set()
    for node in candidates:
        if not wanted.isdisjoint(node.outputs) and all(value in arrays for _, value in node.reads()):
            # An op that fails stays in the plan, and raises its error if a run reaches it.
            with contextlib.suppress(Exception):
                arrays.update(_evaluate(node, arrays))
        if node in uncompiled and node.outputs[0] in arrays:
            folded.add(node)
            flow.constants.update((value, arrays[value]) for value in node.outputs)
            flow.rewrites[f"precomputed {node.type}"] += 1
    flow.nodes = [node for node in flow.nodes if node not in folded]
    drop_unread(flow)


def _is_pure(node: Node) -> bool:
    return not (node.definition.has_side_effects or isinstance(node.definition, BlockOp))


def _is_uncompiled(node: Node) -> bool:
    filled = node.definition.fill_attributes(node.input_metas(), node.attributes, read_contents)
    return bool(node.definition.why_not_compiled(filled) or node.definition.required_call(FLOAT32))


def _is_small(meta: TensorMeta) -> bool:
    return isinstance(size := meta.size, int) and size <= _MOST_ELEMENTS


def _evaluate(node: Node, arrays: dict[Value, HostArray]) -> dict[Value, HostArray]:
    """The node's results, from a plan of its own on the host. There are none if they may be too large."""
    inputs = {}
    for _, value in node.reads():
        meta = TensorMeta(arrays[value].shape, arrays[value].dtype)
        contents = tuple(arrays[value].ravel().tolist()) if meta.can_hold_sizes else None
        inputs[value] = Value(value.variable, replace(meta, contents=contents))
    copied = replace(
        node, inputs={slot: [inputs[each] for each in node.inputs[slot]] for slot in node.inputs}
    )
    metas = copied.infer()[0]
    # A size that depends on data is assumed to be no larger than the inputs.
    has_data = any(slot.use == "data" for slot, _ in node.reads())
    sized = (meta for meta in metas if isinstance(meta.size, int) or not has_data)
    if not all(map(_is_small, [*sized, *(each.meta for each in inputs.values())])):
        return {}
    copied.outputs = [Value(value.variable, meta) for value, meta in zip(node.outputs, metas, strict=True)]
    constants = {inputs[value]: arrays[value] for value in inputs}
    flow = Dataflow(HOST, constants=constants, nodes=[copied], fetches=list(copied.outputs))
    select_kernels(flow)
    place_state(flow)
    insert_transforms(flow, HOST, is_owned=False)
    values = [*constants, *(value for each in flow.nodes for value in each.outputs)]
    numbers = {value: number for number, value in enumerate(values)}
    slots: list[Any] = [constants.get(value) for value in values]
    for each in flow.nodes:
        ReferenceCall(each, numbers, each.kernel, {}).run(slots)
    results = [np.array(slots[numbers[value]], order="C") for value in flow.fetches]
    for result in results:
        result.flags.writeable = False
    return dict(zip(node.outputs, results, strict=True))
