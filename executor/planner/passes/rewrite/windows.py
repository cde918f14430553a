"""The rule that adds the gradient of `x[i]` to the window that it belongs to, and to nothing else."""

from typing import Any

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.graph import Graph, Match, keeps_meta, operands
from oarlock.graph.builder import apply, given_attributes
from oarlock.graph.program import Variable

# For each op that puts its operand among zeros, the op that reads the same window.
_READERS = {"unselect": "select", "unslice": "slice"}
_SCATTERS = ("index_add", "add_rows", "combine_along_axis")
WINDOW_GRADIENTS = (*_READERS, *_SCATTERS)


def add_to_window(graph: Graph, node: Node) -> Match | None:
    """`total + unselect(grad, i)` -> `total[i] += grad`, and likewise for slices and index arrays.

    The write can then be made in place, so the gradients of n reads cost their windows and not n tensors.
    """
    addition = graph.reader(node.outputs[0], "add")
    total = addition and graph.other_operand(addition, node.outputs[0])
    if not addition or not total or not all(keeps_meta(addition, each) for each in operands(addition)):
        return None
    # `x[i, j]` leaves one window inside another. They are listed from the outermost.
    windows: list[Node] = []
    inner: Node | None = node
    while inner and _is_among_zeros(graph, inner):
        windows.append(inner)
        source = inner.inputs["X"][0]
        is_nested = inner.type in _READERS and graph.reader(source) is inner
        inner = graph.producer(source, *WINDOW_GRADIENTS) if is_nested else None
        if inner and inner.device != node.device:
            break
    if not windows:
        return None
    between = {each.inputs["X"][0] for each in windows[:-1]}
    inputs = [total, *(value for each in windows for value in operands(each) if value not in between)]

    def build(*variables: Variable) -> Variable:
        return _added(variables[0], windows, dict(zip(inputs, variables, strict=True)))

    return Match(addition.outputs[0], inputs, build)


def _is_among_zeros(graph: Graph, node: Node) -> bool:
    if node.type in _READERS:
        return True
    # Repeated indices would be added in another order, which only a sum of gradients leaves open.
    if node.role != "backward" or node.attributes.get("kind", "sum") != "sum":
        return False
    fill = graph.producer(node.inputs["X"][0], "fill_constant")
    return fill is not None and "ValueTensor" not in fill.inputs and fill.attributes["value"] == 0


def _added(total: Variable, windows: list[Node], variables: dict[Value, Variable]) -> Variable:
    node, *nested = windows
    given = {
        slot: [variables[each] for each in values if each in variables]
        for slot, values in node.inputs.items()
    }
    attributes: dict[str, Any] = given_attributes(node.definition, given, node.attributes)
    if node.type in _SCATTERS:
        return apply(node.type, total, *(variables[each] for each in operands(node)[1:]), **attributes)
    reader = _READERS[node.type]
    part = apply(reader, total, **attributes)
    part = _added(part, nested, variables) if nested else part + given["X"][0]
    return apply(f"put_{reader}", total, part, **attributes)
