"""A picture as JSON, for other programs and for the HTML page."""

import json
from typing import Any

from oarlock.graph.dump.picture import Box, Picture, Port, plain


def to_json(picture: Picture) -> str:
    return json.dumps(to_data(picture), indent=1, allow_nan=False) + "\n"


def to_data(picture: Picture) -> dict[str, Any]:
    boxes, groups = picture.box_ids(), picture.group_ids()
    return {
        "title": picture.title,
        **picture.summary,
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
            {"id": name, "group": box.group and groups[box.group], **_box(box)} for box, name in boxes.items()
        ],
        "edges": [
            {**arrow._asdict(), "source": boxes[arrow.source], "target": boxes[arrow.target]}
            for arrow in picture.arrows
        ],
    }


def _box(box: Box) -> dict[str, Any]:
    source = box.source
    return {
        "kind": box.kind,
        "title": box.title,
        "place": box.place,
        "inputs": [_port(port) for port in box.inputs],
        "outputs": [_port(port) for port in box.outputs],
        "attributes": {name: plain(value) for name, value in box.attributes.items()},
        "facts": box.facts,
        "warning": box.warning,
        "source": source and {"file": source.filename, "line": source.line, "text": source.text},
    }


def _port(port: Port) -> dict[str, Any]:
    return {
        **({"slot": port.slot} if port.slot else {}),
        "name": port.name,
        "dtype": port.meta.dtype.name,
        "shape": [plain(size) for size in port.meta.shape],
        "layout": port.meta.layout,
        "kind": port.meta.kind,
    }
