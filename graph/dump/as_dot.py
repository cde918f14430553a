"""A graph in Graphviz's DOT language. This module alone decides how an SVG dump looks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from oarlock.graph.dump.model import DumpGraph, DumpNode
from oarlock.graph.dump.untangle import Cluster, untangle
from oarlock.graph.errors import printable

_LONGEST_LINE = 56
# With more nodes than this, Graphviz is told to settle for its first good layout.
_MOST_NODES_TO_POLISH = 300
_FONT = "Helvetica,Arial,sans-serif"

# Each colour is its name in the legend, its fill and its border.
_HOST = ("blue", "#d6e6fa", "#3b6fb0")
_DEVICE = ("green", "#d7f0d9", "#3a8446")
_UNPLACED = ("grey", "#f1f3f5", "#6b7480")
_TRANSFORM = ("orange", "#ffb85c", "#b35900")
_WARNING = "#d11a2a"

_SHAPES = {
    "op": {"shape": "box", "style": "filled,rounded"},
    "transform": {"shape": "octagon", "penwidth": "2", "margin": "0.02,0"},
    "feed": {"shape": "invhouse", "margin": "0.02,0"},
    "fetch": {"shape": "house", "margin": "0.02,0"},
    "state": {"shape": "cylinder"},
    "constant": {"shape": "note"},
}
_CLUSTERS = {
    "role": {"style": "rounded", "color": "#b8bec6"},
    "scope": {"style": "rounded,dashed", "color": "#6b7480"},
    "block": {"style": "rounded,bold", "color": "#39424e"},
    "segment": {"style": "rounded,filled", "color": "#b8bec6", "fillcolor": "#fafbfc"},
    "kernel": {"style": "rounded,filled", "color": "#8a63c7", "fillcolor": "#f1eafb"},
}
_EDGES = {
    "data": {},
    "metadata": {"style": "dashed"},
    "avoided": {"style": "dashed", "color": "#0b7f86", "fontcolor": "#0b7f86", "xlabel": "no copy "},
}


def to_dot(graph: DumpGraph) -> str:
    return "\n".join(_statements(graph)) + "\n"


def _statements(graph: DumpGraph) -> Iterator[str]:
    nodes, groups = graph.node_ids(), graph.group_ids()
    members, cut = untangle(graph)
    far: dict[DumpNode, dict[str, None]] = defaultdict(dict)
    for edge in graph.edges:
        if edge in cut:
            far[edge.target][edge.tensor.name] = None

    slowest = max((node.milliseconds for node in graph.nodes), default=0)

    def contents(cluster: Cluster | None, indent: str) -> Iterator[str]:
        for member in members[cluster]:
            if isinstance(member, DumpNode):
                look = _look(member, list(far[member]), slowest)
                yield f"{indent}{nodes[member]} {_attributes(id=nodes[member], **look)}"
            else:
                name = f"{groups[member.group]}_{member.piece}"
                look = {
                    "label": _label([member.group.label]),
                    "labeljust": "l",
                    **_CLUSTERS[member.group.kind],
                }
                yield f"{indent}subgraph cluster_{name} {{"
                yield f"{indent}  graph {_attributes(id=name, fontsize='10', **look)}"
                yield from contents(member, indent + "  ")
                yield f"{indent}}}"

    # Only `newrank` ranks across clusters, where edges may leave a cluster and come back.
    layout = {"newrank": "true", "ranksep": "0.3", "nodesep": "0.2", "pad": "0.15"}
    if len(nodes) > _MOST_NODES_TO_POLISH:
        layout |= {"nslimit": "1", "mclimit": "0.2", "splines": "line"}
    yield "digraph oarlock {"
    yield f"  graph {_attributes(fontname=_FONT, fontsize='11', **layout)}"
    yield f"  node {_attributes(fontname=_FONT, fontsize='10', style='filled', margin='0.12,0.04')}"
    yield f"  edge {_attributes(fontname=_FONT, fontsize='9', color='#59636e', arrowsize='0.6')}"
    yield from contents(None, "  ")
    for number, edge in enumerate(graph.edges):
        if edge not in cut:
            look = _attributes(id=f"e{number}", **_EDGES[edge.kind])
            yield f"  {nodes[edge.source]} -> {nodes[edge.target]} {look}"
    # Set last, since clusters inherit what is set before them.
    sizes = (f"{name} = {meaning}" for name, meaning in graph.extras.get("sizes", {}).items())
    caption = "\\n".join(map(_text, [graph.title, *_legend(graph, bool(cut)), *sizes]))
    yield f"  graph {_attributes(label=caption, labelloc='t')}"
    yield "}"


def _colours(node: DumpNode) -> tuple[str, str, str]:
    if node.kind == "transform":
        return _TRANSFORM
    return _UNPLACED if node.place is None else _HOST if node.place == "cpu" else _DEVICE


def _look(node: DumpNode, far_inputs: list[str], slowest: float) -> dict[str, str]:
    _, fill, border = _colours(node)
    lines = [node.title, *node.lines, *(f"\N{UPWARDS ARROW} {name}" for name in far_inputs[:3])]
    if len(far_inputs) > 3:
        lines.append(f"\N{UPWARDS ARROW} and {len(far_inputs) - 3} more")
    if slowest and node.kind == "op":
        # As hue, saturation and value: from white, through orange, to red.
        heat = math.sqrt(node.milliseconds / slowest)
        fill = f"{0.11 * (1 - heat):.3f} {0.7 * heat:.3f} 1"
    if node.milliseconds:
        lines.append(f"{node.milliseconds:.3f} ms")
    look = {"fillcolor": fill, "color": border, **_SHAPES[node.kind]}
    if node.warning:
        lines.append(node.warning)
        look |= {"color": _WARNING, "penwidth": "2.5"}
    return {"label": _label(lines), **look}


def _legend(graph: DumpGraph, has_far_inputs: bool) -> list[str]:
    colours = {
        f"{_colours(node)[0]}: {'transform' if node.kind == 'transform' else node.place}"
        for node in graph.nodes
        if node.place
    }
    entries = sorted(colours)
    if any(group.kind == "kernel" for group in graph.group_ids()):
        entries.append("violet: one fused kernel")
    if any(node.milliseconds for node in graph.nodes):
        entries.append("ops are filled by time: red is the slowest")
    if has_far_inputs:
        entries.append("\N{UPWARDS ARROW}: an input from far above")
    return [" \N{MIDDLE DOT} ".join(entries)] if entries else []


def _attributes(**escaped: str) -> str:
    return "[" + ", ".join(f'{name}="{value}"' for name, value in escaped.items()) + "]"


def _label(lines: Iterable[str]) -> str:
    shortened = (
        line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 1] + "\N{HORIZONTAL ELLIPSIS}"
        for line in lines
    )
    return "\\n".join(map(_text, shortened))


def _text(line: str) -> str:
    """In quotes Graphviz still reads backslash escapes and HTML entities, and XML has no control codes."""
    return printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
