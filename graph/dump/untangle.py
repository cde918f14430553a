"""Leaves out of a drawing what would stretch across it.

Graphviz routes each arrow and each frame through every row that it crosses. In a training program every
layer is tied to its gradients, so the work grows with the square of the depth and yields a wall of lines.
"""

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

from oarlock.graph.dump.picture import Arrow, Box, Group, Picture

# Up to this many crossings of a row by an arrow, a picture is drawn as it is.
_MOST_CROSSINGS = 100
_MOST_ROWS_APART = 6


class Frame(NamedTuple):
    """One piece of a group. A group whose boxes lie far apart is drawn in several."""

    group: Group
    piece: int


class Drawing(NamedTuple):
    """`contents` lists what lies directly inside each frame, and under None what lies in no frame."""

    contents: dict[Frame | None, list[Box | Frame]]
    long_arrows: set[Arrow]


def untangle(picture: Picture) -> Drawing:
    rows = _rows(picture)
    lengths = {arrow: rows[arrow.target] - rows[arrow.source] for arrow in picture.arrows}
    if sum(lengths.values()) - len(lengths) <= _MOST_CROSSINGS:
        return Drawing(_framed(dict.fromkeys(rows, 0)), set())
    return Drawing(_framed(rows), {arrow for arrow, length in lengths.items() if length > _MOST_ROWS_APART})


def _rows(picture: Picture) -> dict[Box, int]:
    """Each box just above its first reader, so that it keeps at least that arrow."""
    readers: dict[Box, list[Box]] = {box: [] for box in picture.boxes}
    for arrow in picture.arrows:
        readers[arrow.source].append(arrow.target)
    rows = dict.fromkeys(picture.boxes, 0)
    for box in picture.boxes:
        for reader in readers[box]:
            rows[reader] = max(rows[reader], rows[box] + 1)
    for box in reversed(picture.boxes):
        if readers[box]:
            rows[box] = min(rows[reader] for reader in readers[box]) - 1
    return rows


def _framed(rows: dict[Box, int]) -> dict[Frame | None, list[Box | Frame]]:
    """A group is cut at each wide gap between its rows. Those inside it have that gap too, so pieces nest."""
    occupied: dict[Group, set[int]] = defaultdict(set)
    for box, row in rows.items():
        for group in box.groups():
            occupied[group].add(row)
    cuts = {
        group: [low for high, low in itertools.pairwise(sorted(each)) if low - high > _MOST_ROWS_APART]
        for group, each in occupied.items()
    }
    contents: dict[Frame | None, list[Box | Frame]] = {None: []}
    for box, row in rows.items():
        outer = None
        for group in box.groups():
            frame = Frame(group, bisect.bisect_right(cuts[group], row))
            if frame not in contents:
                contents[outer].append(frame)
                contents[frame] = []
            outer = frame
        contents[outer].append(box)
    return contents
