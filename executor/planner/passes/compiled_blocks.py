"""Decides which branches and loops run inside a segment, and says why the host must drive the others."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from oarlock.executor.compiler.block_shapes import (
    enter_block,
    has_known_contents,
    infer_all,
    shapes_that_must_agree,
)
from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.speculation import has_windows
from oarlock.executor.planner.passes.trace import has_side_effects
from oarlock.graph.blocks import BlockOp
from oarlock.graph.errors import RULE_ERRORS
from oarlock.graph.sizes import Size, recording_guards, same_size
from oarlock.kernels.backend import backend_of


def compile_blocks(flow: Dataflow, plan_speculatively: Callable[[Node], dict[str, Any]] | None) -> None:
    """Sets `uncompiled_reason` of each op that owns blocks, whose own plans must be complete.

    If they cannot be compiled, it tries plans that assume whole windows (see `speculation.py`).
    """
    for node in flow.nodes:
        if not node.blocks:
            continue
        node.uncompiled_reason = _obstacle(flow, node)
        # A device reports a failed check too late for the host to run the exact plan in its place.
        may_speculate = node.uncompiled_reason and flow.place.is_host and has_windows(node)
        if may_speculate and plan_speculatively:
            # A block that cannot take whole windows keeps its exact plan.
            with contextlib.suppress(*RULE_ERRORS):
                trial = replace(node, blocks=plan_speculatively(node))
                if _obstacle(flow, trial) is None:
                    node.exact_blocks, node.blocks, node.uncompiled_reason = node.blocks, trial.blocks, None
                    flow.rewrites["whole windows assumed"] += 1
        if node.uncompiled_reason is None:
            node.is_guard = any(each.is_guard for plan in node.blocks.values() for each in plan.flow.nodes)
            node.read_as_sizes = {each for each in _captured_sizes(node) if not has_known_contents(each)}
            flow.constants |= node.literals()


def _obstacle(flow: Dataflow, node: Node) -> str | None:
    definition, inner = node.definition, [each for plan in node.blocks.values() for each in plan.flow.nodes]
    assert isinstance(definition, BlockOp)
    if not backend_of(flow.place).runs_blocks(definition):
        return f"the {flow.place.backend} back end has no {node.type}"
    if has_side_effects(node):
        return "it has side effects"
    if uncompiled := next((each for each in inner if each.uncompiled_reason), None):
        return f"its {uncompiled.type} is not compiled"
    computed = (value for each in (node, *inner) if not each.at_bind for value in each.outputs)
    varying = (*node.inputs.get("Scanned", ()), *computed)
    if on_host := next((each for each in varying if each.place is not flow.place), None):
        return f"it keeps {on_host.variable} on the host"
    if not node.outputs:
        return "it yields nothing"
    if definition.steering_results and len(node.outputs) > definition.carried_count(node.inputs):
        return "it records an unknown number of iterations"
    for name, plan in node.blocks.items():
        at_bind = (value for each in plan.flow.nodes if each.at_bind for value in each.outputs)
        known = {*at_bind, *plan.flow.constants, *_captured(node, name)}
        if size := next((each for each in _sizes(plan.flow) if each not in known), None):
            return f"it computes {size.variable}, which it reads as a size"
    return None if _keeps_shapes(node) else "the sizes that it yields can vary"


def _captured(node: Node, name: str) -> dict[Value, Value]:
    """For each argument that is the same in every iteration, the value that is passed."""
    arguments = node.blocks[name].flow.feeds.values()
    return dict(zip(reversed(arguments), reversed(node.captured_by(name)), strict=False))


def _sizes(flow: Dataflow) -> Iterator[Value]:
    return (value for node in flow.nodes for slot, value in node.reads() if node.needs_at_bind(slot, value))


def _captured_sizes(node: Node) -> Iterator[Value]:
    for name, plan in node.blocks.items():
        passed = _captured(node, name)
        yield from (passed[value] for value in _sizes(plan.flow) if value in passed)


def _keeps_shapes(node: Node) -> bool:
    """Whether the shapes agree, given what the shape rules inside the blocks assume anyway."""
    metas = {value: value.meta for value in (*(value for _, value in node.reads()), *node.literals())}
    try:
        with recording_guards() as guards:
            for name, plan in node.blocks.items():
                enter_block(node, name, metas)
                infer_all(plan.flow.nodes, metas)
    except RULE_ERRORS:
        return False
    equal: dict[Size, set[Size]] = {}
    for guard in guards:
        if guard.exact:
            merged = equal.get(guard.left, {guard.left}) | equal.get(guard.right, {guard.right})
            equal |= dict.fromkeys(merged, merged)
    return all(
        one in equal.get(other, {other}) and same_size(one, other)
        for pair in shapes_that_must_agree(node, metas)
        for one, other in zip(*pair, strict=True)
    )
