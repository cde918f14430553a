"""Under a 16-bit precision, chooses which of the nodes that only move elements do so in 16 bits.

A node is free only if everything that it moves is rounded anyway before anything computes with it, fetches it
or stores it. Rounding earlier then gives the same bits, so the choice costs no accuracy.
"""

import functools

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.choices.costs import TransformCosts
from oarlock.executor.planner.passes.choices.cut import Hyperedge, choose_sides
from oarlock.executor.planner.passes.placement import select_kernel
from oarlock.executor.planner.passes.precision import precision_rule, rounds_input
from oarlock.graph.dtypes import FLOAT32, DType


def choose_dtypes(flow: Dataflow) -> None:
    # Mixed-precision ops may ask for another 16-bit float than the executor's.
    for dtype in dict.fromkeys(node.precision for node in flow.nodes):
        if dtype is not None:
            _choose(flow, dtype)


def _choose(flow: Dataflow, dtype: DType) -> None:
    # Who reads each float32 value: True rounds it to `dtype`, False does not, and a free node may do either.
    readers: dict[Value, list[Node | bool]] = {
        each: [False] for each in (*flow.fetches, *flow.writes.values())
    }
    producers: dict[Value, Node] = {}
    for node in reversed(flow.nodes):
        if is_free := _is_free(node, readers):
            producers.update(dict.fromkeys(node.outputs, node))
        for slot, value in node.reads():
            if value.meta.dtype == FLOAT32 and slot.use != "metadata":
                rounds = node.precision == dtype and rounds_input(node, slot, value)
                reader = node if is_free and slot.use == "data" else rounds
                readers.setdefault(value, []).append(reader)
        if node.type == "cast" and node.inputs["X"][0].meta.dtype == dtype:
            readers.pop(node.outputs[0], None)  # It exists in both dtypes, so no reader needs a cast.
    costs = TransformCosts(flow)
    edges = (
        Hyperedge([producers.get(value, False), *each], functools.partial(costs, value))
        for value, each in readers.items()
    )
    # A tie goes to 16 bits. Half the bytes are then moved, and the cast can fuse with what computed them.
    for node, is_reduced in choose_sides(dict.fromkeys(producers.values(), True), edges).items():
        if is_reduced:
            node.precision = dtype
            select_kernel(node)


def _is_free(node: Node, readers: dict[Value, list[Node | bool]]) -> bool:
    ends = [reader for output in node.outputs for reader in readers.get(output, ())]
    return bool(ends) and False not in ends and precision_rule(node) == "free"
