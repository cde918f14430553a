"""A graph as one page that needs no network: the SVG, the JSON and the viewer in `page/`."""

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from oarlock.graph.dump.as_json import to_data
from oarlock.graph.dump.as_svg import to_svg
from oarlock.graph.dump.model import DumpGraph


def to_html(graph: DumpGraph) -> str:
    script = _part("viewer.js")
    return Template(_part("page.html")).substitute(
        title=html.escape(graph.title),
        style=_part("viewer.css"),
        svg=to_svg(graph),
        # Without a "<", nothing in the data can end the element that holds it.
        data=json.dumps({**to_data(graph), "text": graph.text}).replace("<", "\\u003c"),
        script=script,
        # The page's content security policy lets only this script run, and lets nothing be loaded.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _part(name: str) -> str:
    return (resources.files("oarlock.graph.dump") / "page" / name).read_text(encoding="utf-8")
