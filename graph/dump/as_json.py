"""A graph as JSON, for other programs and for the HTML page."""

import json
from typing import Any

from oarlock.graph.dump.model import DumpGraph, DumpNode, Port, plain
from oarlock.graph.layouts import ANY_LAYOUT, ROW_MAJOR


def to_json(graph: DumpGraph) -> str:
    return json.dumps(to_data(graph), indent=1, allow_nan=False) + "\n"


def to_data(graph: DumpGraph) -> dict[str, Any]:
    nodes, groups = graph.node_ids(), graph.group_ids()
    return {
        "title": graph.title,
        **graph.extras,
        "groups": [
            {
                "id": name,
                "kind": group.kind,
                "label": group.label,
                "parent": group.parent and groups[group.parent],
            }
            for group, name in groups.items()
        ],
        "nodes": [
            {"id": name, "group": node.group and groups[node.group], **_node(node)}
            for node, name in nodes.items()
        ],
        "edges": [
            {
                "source": nodes[edge.source],
                "target": nodes[edge.target],
                "variable": edge.tensor.name,
                "slot": edge.tensor.slot,
                "kind": edge.kind,
            }
            for edge in graph.edges
        ],
    }


def _node(node: DumpNode) -> dict[str, Any]:
    source = node.source
    return {
        "kind": node.kind,
        "title": node.title,
        "place": node.place,
        "inputs": [_port(port) for port in node.inputs],
        "outputs": [_port(port) for port in node.outputs],
        "attributes": {name: plain(value) for name, value in node.attributes.items()},
        "facts": node.facts,
        "warning": node.warning,
        "source": source and {"file": source.filename, "line": source.line, "text": source.text},
    }


def _port(port: Port) -> dict[str, Any]:
    return {
        **({"slot": port.slot} if port.slot else {}),
        "name": port.name,
        "dtype": port.meta.dtype.name,
        "shape": [plain(size) for size in port.meta.shape],
        "layout": ANY_LAYOUT if port.meta.layout == ROW_MAJOR else port.meta.layout,
        "kind": port.meta.kind,
    }
