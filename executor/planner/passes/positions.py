"""Keeps a position that is fed or is state out of the sizes, on a device that replays runs of equal sizes.

`x[i]` reads `i` as a size, so it is a free view, but each new `i` costs a bind. As a gather or a scatter it
reads `i` on the device, and one graph serves all positions.
"""

from oarlock.executor.dataflow import Dataflow, Node
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.graph.builder import apply, cast_to, full, shape_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.indexing import gather_at, scatter_at
from oarlock.graph.program import Variable

# For each op that has a position, the slot of the tensor that the position lies in.
_WHOLES = {"select": "Input", "unselect": "Like", "put_select": "X"}


def read_positions_on_device(flow: Dataflow) -> None:
    scratch, nodes = Scratch(), list[Node]()
    # What follows from shapes and literals alone changes only when the sizes do.
    from_feeds, from_state = set(flow.feeds.values()), set(flow.state.values())
    for node in flow.nodes:
        for derived in (from_feeds, from_state):
            if any(value in derived for slot, value in node.reads() if slot.use != "metadata"):
                derived.update(node.outputs)
        (index,) = node.inputs.get("IndexTensor", [None]) if node.type in _WHOLES else [None]
        if (
            (index in from_feeds or index in from_state)
            and node.device != "cpu"
            and not node.inputs[_WHOLES[node.type]][0].meta.can_hold_sizes
        ):
            with scratch.marked_as(node):
                result = _indexed(node, scratch, by_value=index not in from_state)
            nodes += scratch.collect({result: node.outputs[0]}, node.outputs[0].variable)
            flow.rewrites["positions read on the device"] += 1
        else:
            nodes.append(node)
    flow.nodes = nodes


def _indexed(node: Node, scratch: Scratch, by_value: bool) -> Variable:
    """Passing a position by value spares its upload. State is better off on the device, with its update."""
    inputs = {slot: scratch.variable(value) for slot, (value,) in node.inputs.items()}
    whole, given = inputs[_WHOLES[node.type]], inputs["IndexTensor"]
    index = full((), given, INT64) if by_value else cast_to(apply("reshape", given, shape=()), INT64)
    axis = node.attributes["axis"] % whole.ndim
    if node.type == "select":
        return gather_at(whole, [index], axis)
    if node.type == "unselect":
        return scatter_at(full(shape_of(whole), 0, inputs["X"].dtype), [index], inputs["X"], axis)
    return scatter_at(whole, [index], inputs["Updates"], axis)
