"""A graph as one page that needs no network: its JSON, and the viewer in `page/` that lays it out."""

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from oarlock.graph.dump.as_json import to_data
from oarlock.graph.dump.model import DumpGraph

# They run as one script, in this order.
_SCRIPTS = ("tree", "labels", "rows", "layout", "drawing", "view", "details", "search", "controls")


def to_html(graph: DumpGraph) -> str:
    script = "\n".join(['"use strict";', *(_part(f"{name}.js") for name in _SCRIPTS)])
    data = json.dumps({**to_data(graph), "text": graph.text}, separators=(",", ":"))
    return Template(_part("page.html")).substitute(
        title=html.escape(graph.title),
        style=_part("viewer.css"),
        # Without a "<", nothing in the data can end the element that holds it.
        data=data.replace("<", "\\u003c"),
        script=script,
        # The page's content security policy lets only this script run, and lets nothing be loaded.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _part(name: str) -> str:
    return (resources.files("oarlock.graph.dump") / "page" / name).read_text(encoding="utf-8")
