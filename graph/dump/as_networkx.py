"""A graph as a `networkx.MultiDiGraph`. docs/graph-dump.md lists its attributes.

Every attribute is a string or an int, and is left out where it does not apply, so GraphML can hold them all.
"""

import json
from typing import Any

from oarlock.graph.dump.model import DumpGraph, DumpNode, Port, plain
from oarlock.graph.sizes import format_shape


def as_networkx(graph: DumpGraph) -> Any:
    import networkx  # It is slow to import, so only a caller of this function pays for it.

    result, ids = networkx.MultiDiGraph(name=graph.title), graph.node_ids()
    result.add_nodes_from((name, _node_attributes(node)) for node, name in ids.items())
    for source, target, tensor, kind in (*graph.edges, *graph.argument_edges):
        result.add_edge(ids[source], ids[target], kind=kind, slot=tensor.slot, **_tensor_attributes(tensor))
    return result


def _node_attributes(node: DumpNode) -> dict[str, Any]:
    tensors = node.inputs if node.kind == "fetch" else node.outputs
    blocks = [group.label for group in node.groups() if group.kind == "block"]
    op_attributes = {name: plain(value) for name, value in node.attributes.items()}
    attributes = {
        "kind": node.kind,
        "op_type": node.op_type,
        **(_tensor_attributes(tensors[0]) if tensors else {}),
        # A node's place is where it runs, which for a copy to the host is not where its result is.
        "place": node.place,
        "attributes": json.dumps(op_attributes) if op_attributes else None,
        "block": blocks[-1] if blocks else None,
        "source": node.source and str(node.source),
        **{name.lower().replace(" ", "_"): fact for name, fact in node.facts.items()},
    }
    return _present(attributes)


def _tensor_attributes(tensor: Port) -> dict[str, Any]:
    meta = tensor.meta
    attributes = {
        "variable": tensor.name,
        "shape": format_shape(meta.shape),
        "dtype": meta.dtype.name,
        "bytes": meta.size * meta.dtype.itemsize
        if isinstance(meta.size, int) and not meta.is_sparse
        else None,
        "place": meta.place and str(meta.place),
        "layout": meta.layout if meta.place and (meta.rank == 4 or meta.axis_order) else None,
        "tensor_kind": None if meta.is_dense else meta.kind,
    }
    return _present(attributes)


def _present(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
