"""Turns literal ops into constants of the plan, and eliminates common subexpressions."""

from collections.abc import Hashable

import numpy as np

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.rewrite.windows import WINDOW_GRADIENTS


def fold(flow: Dataflow) -> None:
    first: dict[Hashable, Node] = {}
    replacements: dict[Value, Value] = {}
    kept = []
    for node in flow.nodes:
        node.inputs = {
            slot: [replacements.get(value, value) for value in values] for slot, values in node.inputs.items()
        }
        if not node.inputs and (array := node.definition.constant(**node.attributes)) is not None:
            flow.constants[node.outputs[0]] = array
        elif (earlier := first.setdefault(_identity(node), node)) is not node:
            replacements.update(zip(node.outputs, earlier.outputs, strict=True))
        else:
            kept.append(node)
    flow.nodes = kept
    flow.fetches = [replacements.get(value, value) for value in flow.fetches]
    flow.writes = {name: replacements.get(value, value) for name, value in flow.writes.items()}


def _identity(node: Node) -> Hashable:
    """A key that is equal for two nodes only if one can replace the other."""
    if node.definition.has_side_effects or not all(map(_is_plain, node.attributes.values())):
        return node
    if node.role == "backward" and node.type in WINDOW_GRADIENTS:
        return node  # With one reader each, these become writes to a window of their totals.
    inputs = tuple((slot, *values) for slot, values in node.inputs.items())
    # By repr, because 0.0 == -0.0 and 1 == True.
    return node.definition, inputs, repr(dict(node.attributes)), node.device, node.wanted_precision


def _is_plain(attribute: object) -> bool:
    """Whether two attributes with the same repr are certainly the same."""
    if isinstance(attribute, tuple):
        return all(map(_is_plain, attribute))
    return attribute is None or attribute is ... or isinstance(attribute, int | float | str | np.dtype)
