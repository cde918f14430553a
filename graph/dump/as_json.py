"""A graph as JSON, for other programs and for the HTML page."""

import functools
import json
from collections.abc import Callable
from typing import Any

from oarlock.graph.dump.model import DumpGraph, DumpNode, Port, plain
from oarlock.graph.layouts import ANY_LAYOUT, ROW_MAJOR
from oarlock.graph.meta import TensorMeta

_Describe = Callable[[TensorMeta], dict[str, Any]]


def to_json(graph: DumpGraph) -> str:
    return json.dumps(to_data(graph), indent=1, allow_nan=False) + "\n"


def to_data(graph: DumpGraph) -> dict[str, Any]:
    nodes, groups = graph.node_ids(), graph.group_ids()
    describe = functools.cache(_tensor_type)  # Most tensors have the type of many others.
    return {
        "title": graph.title,
        **graph.extras,
        "groups": [
            {
                "id": name,
                "kind": group.kind,
                "label": group.label,
                "parent": group.parent and groups[group.parent],
                **_time("own_milliseconds", graph.own_milliseconds.get(group, 0)),
            }
            for group, name in groups.items()
        ],
        "nodes": [
            {"id": name, "group": node.group and groups[node.group], **_node(node, describe)}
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


def _node(node: DumpNode, describe: _Describe) -> dict[str, Any]:
    source = node.source
    return {
        "kind": node.kind,
        "title": node.title,
        "place": node.place,
        "inputs": [_port(port, describe) for port in node.inputs],
        "outputs": [_port(port, describe) for port in node.outputs],
        "attributes": {name: plain(value) for name, value in node.attributes.items()},
        "facts": node.facts,
        "warning": node.warning,
        "source": source and {"file": source.filename, "line": source.line, "text": source.text},
        **_time("milliseconds", node.milliseconds),
    }


def _time(key: str, milliseconds: float) -> dict[str, float]:
    return {key: milliseconds} if milliseconds else {}


def _port(port: Port, describe: _Describe) -> dict[str, Any]:
    return {**({"slot": port.slot} if port.slot else {}), "name": port.name, **describe(port.meta)}


def _tensor_type(meta: TensorMeta) -> dict[str, Any]:
    return {
        "dtype": meta.dtype.name,
        "shape": [plain(size) for size in meta.shape],
        "layout": ANY_LAYOUT if meta.layout == ROW_MAJOR else meta.layout,
        "kind": meta.kind,
    }
