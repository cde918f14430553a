"""Splits `nonzero` in two, so that both halves compile: a count, and a search that is bound to that count."""

from oarlock.executor.dataflow import Dataflow, Node
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.dtypes import BOOL, INT64
from oarlock.graph.places import HOST
from oarlock.kernels.backend import backend_of


def count_nonzeros(flow: Dataflow) -> None:
    nodes: list[Node] = []
    scratch = Scratch()
    for node in flow.nodes:
        if node.type != "nonzero" or not _can_split(node, flow):
            nodes.append(node)
            continue
        (x,), (result,) = node.inputs["X"], node.outputs
        with scratch.marked_as(node):
            mask = cast_to(scratch.variable(x), BOOL)
            count = apply("sum", cast_to(mask, INT64), axes=tuple(range(mask.ndim)), keepdim=False)
            found = apply("nonzero", mask, count=count)
        nodes += scratch.collect({found: result}, result.variable)
    flow.nodes = nodes


def _can_split(node: Node, flow: Dataflow) -> bool:
    if "Count" in node.inputs or "count" in node.attributes:
        return False
    call = node.definition.required_call(BOOL)
    return call is not None and backend_of(HOST if node.device == "cpu" else flow.place).supports(call)
