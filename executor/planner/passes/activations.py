"""Stores in 16 bits the results that the backward pass reads, where their ops ask for that precision.

Those are most of a training step's memory. A result that only the forward pass reads stays in float32: it
is short-lived, and often never leaves a register.
"""

from oarlock.executor.dataflow import Dataflow, Node, Transform, Value
from oarlock.executor.planner.passes.placement import select_kernel
from oarlock.executor.planner.passes.transforms import InsertedNode
from oarlock.graph.definition import find_definition
from oarlock.graph.dtypes import FLOAT32, HALVES, DType
from oarlock.graph.ops.elementwise import ElementwiseOp

_LAYERS = ("batch_norm", "layer_norm", "dropout", "softmax")


def narrow_activations(flow: Dataflow) -> None:
    """Both passes read the rounded value, so a gradient that compares it, as a maximum's does, is right."""
    wanted = {
        node.outputs[0]: node.wanted_precision.dtype
        for node in flow.nodes
        if node.wanted_precision and node.wanted_precision.dtype in HALVES and node.outputs
        if _makes_activation(node)
    }
    if not wanted:
        return
    kept = {value for node in flow.nodes if _is_backward(node) for value in _data(node)} - _divisors(flow)
    narrowed = {value: dtype for value, dtype in wanted.items() if value in kept}
    # A cast that is there for a matmul's sake serves as the stored value too.
    roundings = {
        node.inputs["X"][0]: node
        for node in flow.nodes
        if isinstance(node, InsertedNode) and node.type == "cast"
        if node.inputs["X"][0] in narrowed and node.attributes["dtype"] == narrowed[node.inputs["X"][0]]
    }
    moved = set(roundings.values())
    widened: dict[tuple[Value, bool], Value] = {}
    nodes, flow.nodes = flow.nodes, []
    for node in (each for each in nodes if each not in moved):
        for slot, value in list(node.reads()):
            if value in narrowed and slot.use != "metadata":
                # Each pass widens it for itself, or the float32 copy would be kept instead.
                if (key := (value, _is_backward(node))) not in widened:
                    (narrow,) = roundings[value].outputs
                    cast = _cast(
                        flow, narrow, FLOAT32, node, slot.name, f"it is stored in {narrow.meta.dtype}"
                    )
                    widened[key] = cast.outputs[0]
                    cast.outputs[0].suffix += "@backward" if key[1] else ""
                node.inputs[slot.name] = [widened[key] if x is value else x for x in node.inputs[slot.name]]
        flow.nodes.append(node)
        for result in (each for each in node.outputs if each in narrowed):
            if result in roundings:
                flow.nodes.append(roundings[result])
            else:
                assert node.wanted_precision is not None
                reason = f"the backward pass reads it, and {node.wanted_precision.reason}"
                roundings[result] = _cast(flow, result, narrowed[result], node, "Out", reason)


def _divisors(flow: Dataflow) -> set[Value]:
    """What the backward pass divides by, and its sources as far back as a matmul or one of the `_LAYERS`.

    The gradient of a logarithm divides by a probability, which must not have been rounded to 0 or to 1.
    """
    found: set[Value] = set()
    for node in reversed(flow.nodes):
        if node.type == "divide" and _is_backward(node):
            found.update(node.inputs["Y"])
        is_boundary = node.definition.takes_reduced_precision or node.type in _LAYERS
        if not is_boundary and not found.isdisjoint(node.outputs):
            found.update(_data(node))
    return found


def _data(node: Node) -> list[Value]:
    return [value for slot, value in node.reads() if slot.use == "data"]


def _owner(node: Node) -> Node | str:
    return node.serves if isinstance(node, InsertedNode) else node


def _is_backward(node: Node) -> bool:
    return isinstance(owner := _owner(node), Node) and owner.role == "backward"


def _makes_activation(node: Node) -> bool:
    """Whether its first result may be rounded.

    That of a maximum or a pool may not, since its gradient looks for it among the inputs. Nor may a cast's,
    which can hold positions. One number for each row, such as a variance, would save next to nothing.
    """
    definition, meta = node.definition, node.outputs[0].meta
    computes = (
        definition.takes_reduced_precision or isinstance(definition, ElementwiseOp) or node.type in _LAYERS
    )
    is_large = meta.rank > 1 and meta.shape[-1] != 1
    return node.role == "forward" and computes and node.type != "cast" and meta.dtype == FLOAT32 and is_large


def _cast(flow: Dataflow, value: Value, dtype: DType, reader: Node, slot: str, reason: str) -> InsertedNode:
    cast = InsertedNode(
        find_definition("cast"),
        {"X": [value]},
        [value.changed(dtype, dtype=dtype)],
        {"dtype": dtype, "is_repeated": True} if dtype == FLOAT32 else {"dtype": dtype},
        reader.source,
        nesting=reader.nesting,
        place=value.place,
        serves=_owner(reader),
    )
    select_kernel(cast)
    flow.nodes.append(cast)
    change = value.variable, "dtype", value.meta.dtype, dtype
    flow.transforms.append(Transform(*change, reader.type, slot, reason, value.meta, reader.nesting))
    return cast
