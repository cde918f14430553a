"""A picture in Graphviz's DOT language. All that decides how it looks is here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from oarlock.graph.dump.picture import Box, Picture
from oarlock.graph.dump.untangle import Frame, untangle

_LONGEST_LINE = 56
# Beyond this, Graphviz is told to settle for its first good layout.
_MOST_BOXES_TO_POLISH = 300
_FONT = "Helvetica,Arial,sans-serif"

# A name for the caption, the fill and the outline.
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
_FRAMES = {
    "role": {"style": "rounded", "color": "#b8bec6"},
    "scope": {"style": "rounded,dashed", "color": "#6b7480"},
    "block": {"style": "rounded,bold", "color": "#39424e"},
    "segment": {"style": "rounded,filled", "color": "#b8bec6", "fillcolor": "#fafbfc"},
    "kernel": {"style": "rounded,filled", "color": "#8a63c7", "fillcolor": "#f1eafb"},
}
_ARROWS = {
    "data": {},
    "metadata": {"style": "dashed"},
    "avoided": {"style": "dashed", "color": "#0b7f86", "fontcolor": "#0b7f86", "xlabel": "no copy "},
}


def to_dot(picture: Picture) -> str:
    return "\n".join(_statements(picture)) + "\n"


def _statements(picture: Picture) -> Iterator[str]:
    boxes, groups = picture.box_ids(), picture.group_ids()
    members, cut = untangle(picture)
    far: dict[Box, dict[str, None]] = defaultdict(dict)
    for arrow in picture.arrows:
        if arrow in cut:
            far[arrow.target][arrow.variable] = None

    def contents(frame: Frame | None, indent: str) -> Iterator[str]:
        for member in members[frame]:
            if isinstance(member, Box):
                look = _look(member, list(far[member]))
                yield f"{indent}{boxes[member]} {_attributes(id=boxes[member], **look)}"
            else:
                name = f"{groups[member.group]}_{member.piece}"
                look = {"label": _label([member.group.label]), "labeljust": "l", **_FRAMES[member.group.kind]}
                yield f"{indent}subgraph cluster_{name} {{"
                yield f"{indent}  graph {_attributes(id=name, fontsize='10', **look)}"
                yield from contents(member, indent + "  ")
                yield f"{indent}}}"

    # Only `newrank` ranks across frames, where arrows may leave a frame and come back.
    layout = {"newrank": "true", "ranksep": "0.3", "nodesep": "0.2", "pad": "0.15"}
    if len(boxes) > _MOST_BOXES_TO_POLISH:
        layout |= {"nslimit": "1", "mclimit": "0.2", "splines": "line"}
    yield "digraph oarlock {"
    yield f"  graph {_attributes(fontname=_FONT, fontsize='11', **layout)}"
    yield f"  node {_attributes(fontname=_FONT, fontsize='10', style='filled', margin='0.12,0.04')}"
    yield f"  edge {_attributes(fontname=_FONT, fontsize='9', color='#59636e', arrowsize='0.6')}"
    yield from contents(None, "  ")
    for number, arrow in enumerate(picture.arrows):
        if arrow not in cut:
            look = _attributes(id=f"e{number}", **_ARROWS[arrow.kind])
            yield f"  {boxes[arrow.source]} -> {boxes[arrow.target]} {look}"
    # Set last, since frames inherit what is set before them.
    caption = "\\n".join(map(_text, [picture.title, *_legend(picture, bool(cut))]))
    yield f"  graph {_attributes(label=caption, labelloc='t')}"
    yield "}"


def _colours(box: Box) -> tuple[str, str, str]:
    if box.kind == "transform":
        return _TRANSFORM
    return _UNPLACED if box.place is None else _HOST if box.place == "cpu" else _DEVICE


def _look(box: Box, far_inputs: list[str]) -> dict[str, str]:
    _, fill, outline = _colours(box)
    lines = [box.title, *box.lines, *(f"\N{UPWARDS ARROW} {name}" for name in far_inputs[:3])]
    if len(far_inputs) > 3:
        lines.append(f"\N{UPWARDS ARROW} and {len(far_inputs) - 3} more")
    look = {"fillcolor": fill, "color": outline, **_SHAPES[box.kind]}
    if box.warning:
        lines.append(box.warning)
        look |= {"color": _WARNING, "penwidth": "2.5"}
    return {"label": _label(lines), **look}


def _legend(picture: Picture, has_far_inputs: bool) -> list[str]:
    colours = {
        f"{_colours(box)[0]}: {'transform' if box.kind == 'transform' else box.place}"
        for box in picture.boxes
        if box.place
    }
    entries = sorted(colours)
    if any(group.kind == "kernel" for group in picture.group_ids()):
        entries.append("violet: one fused kernel")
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
    visible = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
    return visible.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
