"""Gives the gradient of each recomputed region its own copies of the forward nodes that it needs.

The originals' results then die with the forward pass. A node is a pure function of values, so a copy draws
the same random numbers from the same key, and writes no state. The pass comes after those that merge,
rewrite and round, so the copies stay apart from the originals and compute just what those do.
"""

from dataclasses import replace

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.schedule import is_copy
from oarlock.executor.planner.passes.trace import has_side_effects
from oarlock.executor.planner.passes.transforms import InsertedNode
from oarlock.graph.ops.elementwise import ElementwiseOp


def recompute(flow: Dataflow) -> None:
    """Each copy comes just before the first node that needs it."""
    producers = _repeatable_producers(flow)
    position = {node: index for index, node in enumerate(flow.nodes)}
    copies: dict[Value, Value] = {}

    def is_recomputed(value: Value, region: str) -> bool:
        return value in producers and producers[value].nesting.recomputed == region

    def inputs_of(node: Node, region: str) -> dict[str, list[Value]]:
        return {
            slot: [copies[each] if is_recomputed(each, region) else each for each in values]
            for slot, values in node.inputs.items()
        }

    nodes, flow.nodes = flow.nodes, []
    for node in nodes:
        if (region := node.nesting.recomputed) and _role(node) == "backward":
            missing, pending = set[Node](), [node]
            while pending:
                for _, value in pending.pop().reads():
                    if (
                        is_recomputed(value, region)
                        and value not in copies
                        and producers[value] not in missing
                    ):
                        missing.add(producers[value])
                        pending.append(producers[value])
            for original in sorted(missing, key=position.__getitem__):
                outputs = [each.changed("recomputed") for each in original.outputs]
                copy = replace(original, inputs=inputs_of(original, region), outputs=outputs, role="backward")
                if isinstance(copy, InsertedNode):
                    copy.serves = node.serves if isinstance(node, InsertedNode) else node
                copies.update(zip(original.outputs, outputs, strict=True))
                flow.nodes.append(copy)
                flow.rewrites["recompute"] += 1
            node.inputs = inputs_of(node, region)
        flow.nodes.append(node)


def _repeatable_producers(flow: Dataflow) -> dict[Value, Node]:
    """The values of the regions that are better computed again than kept, each with its node."""
    fixed, producers = flow.unwritten(), dict[Value, Node]()
    for node in flow.nodes:
        region, read = node.nesting.recomputed, [value for _, value in node.reads()]
        for slot, value in node.reads():
            # What another part of the model reads is kept for that. Only an elementwise result can stand in
            # for its copy, though: the gradient of a maximum looks for the result among the inputs.
            source = producers.get(value) if slot.use != "metadata" and _role(node) == "forward" else None
            if (
                source
                and source.nesting.recomputed != region
                and isinstance(source.definition, ElementwiseOp)
            ):
                del producers[value]
        if has_side_effects(node) or node.is_guard:
            continue
        if read and fixed.issuperset(read):  # Its results are prepacked.
            fixed.update(node.outputs)
        elif region and _role(node) == "forward" and not _makes_host_wait(node):
            producers.update(dict.fromkeys(node.outputs, node))
    return producers


def _makes_host_wait(node: Node) -> bool:
    """Whether it copies between places, or computes what may be read back as a size."""
    return is_copy(node) or (not node.at_bind and all(each.meta.can_hold_sizes for each in node.outputs))


def _role(node: Node) -> str:
    return node.serves.role if isinstance(node, InsertedNode) and isinstance(node.serves, Node) else node.role
