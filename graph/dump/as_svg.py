"""A graph as SVG, laid out by Graphviz's `dot` program."""

import shutil
import subprocess
from xml.etree import ElementTree

from oarlock.graph.dump.as_dot import to_dot
from oarlock.graph.dump.model import DumpGraph

_NAMESPACE = "http://www.w3.org/2000/svg"


class GraphvizError(RuntimeError):
    """Graphviz is missing, or it failed."""


def to_svg(graph: DumpGraph) -> str:
    """One `svg` element, which can stand alone as a file or be put into a page."""
    root = ElementTree.fromstring(_run_dot(to_dot(graph)))
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{_NAMESPACE}}}")
    root.set("xmlns", _NAMESPACE)
    nodes = {name: node for node, name in graph.node_ids().items()}
    for drawn in root.iter("g"):
        # Viewers show a title as a tooltip, and Graphviz's are the generated identifiers.
        if (title := drawn.find("title")) is not None:
            drawn.remove(title)
        if drawn.get("id") in nodes and (first_line := drawn.find("text")) is not None:
            first_line.set("font-weight", "bold")
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _run_dot(source: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise GraphvizError(
            "SVG dumps need Graphviz, but its `dot` program is not on PATH. Install it (apt install "
            "graphviz, brew install graphviz, winget install graphviz), or dump to .html, .txt, .json or .dot"
        )
    try:
        finished = subprocess.run([program, "-Tsvg"], input=source.encode(), capture_output=True)
    except OSError as error:
        raise GraphvizError(f"Graphviz's {program} could not be started: {error}") from error
    if finished.returncode:
        raise GraphvizError(
            f"Graphviz's {program} failed with status {finished.returncode}; a dump in any other format "
            f"does not need it. It said: {finished.stderr.decode(errors='replace').strip() or 'nothing'}"
        )
    return finished.stdout
