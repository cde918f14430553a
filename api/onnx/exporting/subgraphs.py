"""Graphs: the outermost, and those that an `If` or a `Loop` owns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oarlock.graph.dtypes import BOOL, INT64, DType
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.nodes import (
    Integer,
    OnnxTensor,
    append_node,
    as_value,
    constant,
    element_type,
    onnx,
    writer,
)


def argument(dtype: DType, meta: TensorMeta | None = None) -> OnnxTensor:
    """A value that no node computes: a subgraph's input, or a stub."""
    return OnnxTensor(writer().fresh_name(f"{writer().stem}/argument"), dtype, meta)


@contextmanager
def inner_nodes() -> Iterator[list[onnx.NodeProto]]:
    """Collects the nodes of a subgraph, which may read whatever the enclosing graphs have computed."""
    target = writer()
    outer = target.nodes, target.made, target.stem
    target.nodes, target.made = [], target.made.new_child()
    try:
        yield target.nodes
    finally:
        target.nodes, target.made, target.stem = outer


def described(
    value: OnnxTensor, label: Callable[[Any], str | None] = lambda size: None
) -> onnx.ValueInfoProto:
    """`label` names a size that is not known."""
    sizes = None if value.meta is None else [s if isinstance(s, int) else label(s) for s in value.shape]
    return onnx.helper.make_tensor_value_info(value.name, element_type(value.dtype), sizes)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_read(inner)


def needed_nodes(nodes: Sequence[onnx.NodeProto], results: Sequence[OnnxTensor]) -> list[onnx.NodeProto]:
    needed, kept = {each.name for each in results}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(names_read(node))
    return kept[::-1]


def subgraph(
    nodes: list[onnx.NodeProto], arguments: Sequence[OnnxTensor], results: Sequence[OnnxTensor]
) -> onnx.GraphProto:
    """A graph attribute.

    Each result is copied, since a subgraph may return no outer value, and none twice.
    """
    target = writer()
    copies = [
        OnnxTensor(target.fresh_name(f"{target.stem}/result"), each.dtype, each.meta) for each in results
    ]
    nodes = nodes + [
        onnx.helper.make_node("Identity", [result.name], [copy.name], copy.name)
        for result, copy in zip(results, copies, strict=True)
    ]
    return onnx.helper.make_graph(
        needed_nodes(nodes, copies),
        target.fresh_name(f"{target.stem}/graph"),
        [described(each) for each in arguments],
        [described(each) for each in copies],
    )


def loop(
    body: Callable[[OnnxTensor, list[OnnxTensor]], Sequence[OnnxTensor]],
    carried: Sequence[OnnxTensor],
    count: Integer | None = None,
    condition: OnnxTensor | None = None,
) -> list[OnnxTensor]:
    """Appends a `Loop`, and returns the last carried values followed by the stacked outputs.

    `body(iteration, carried)` returns the next condition if there is one, the next carried values, and the
    values to stack. The shapes in `carried` must hold in every iteration.
    """
    iteration, goes_on = (argument(dtype, TensorMeta((), dtype)) for dtype in (INT64, BOOL))
    arguments = [argument(each.dtype, each.meta) for each in carried]
    with inner_nodes() as nodes:
        results = [*([goes_on] if condition is None else []), *body(iteration, arguments)]
    steering = [
        None if count is None else as_value(count),
        constant(True) if condition is None else condition,
    ]
    graph = subgraph(nodes, [iteration, goes_on, *arguments], results)
    outputs = append_node("Loop", [*steering, *carried], [each.dtype for each in results[1:]], body=graph)
    for number, (old, new) in enumerate(zip(arguments, results[1:], strict=False)):
        if old.name == new.name:
            outputs[number] = carried[number]
    return outputs


def doubling(
    body: Callable[..., Sequence[OnnxTensor]], limit: Integer, *carried: OnnxTensor
) -> list[OnnxTensor]:
    """Runs `body(shift, *carried)` for the shifts 1, 2, 4, ... that are below `limit`."""

    def iterate(_: OnnxTensor, values: list[OnnxTensor]) -> list[OnnxTensor]:
        return [values[0] * 2 < limit, values[0] * 2, *body(*values)]

    return loop(iterate, [as_value(1), *carried], condition=as_value(1) < limit)[1:]
