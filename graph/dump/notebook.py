"""What a notebook shows for a program or a plan."""

import contextlib

from oarlock.graph.dump.model import DumpGraph

# A cell cannot be zoomed or searched, so a larger drawing is less useful than the text.
_MOST_NODES = 300


def mime_bundle(graph: DumpGraph) -> dict[str, str]:
    """The text, and a drawing too if the graph is small and Graphviz is installed."""
    from oarlock.graph.dump.as_svg import GraphvizError, to_svg  # It is slow to import.

    bundle = {"text/plain": graph.text}
    if 0 < len(graph.nodes) <= _MOST_NODES:
        with contextlib.suppress(GraphvizError):
            bundle["image/svg+xml"] = to_svg(graph)
    return bundle
