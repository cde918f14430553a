"""Aligns rows of cells in columns, within a width that a terminal can show."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from oarlock.graph.errors import printable

WIDEST_LINE = 160
# A longer cell does not widen its column: the rest of its row goes on the next line. A table takes the
# first of these limits that gives it the fewest lines.
_WIDEST_COLUMNS = (48, 60, 40, 32)
_UNBROKEN = re.compile(r"(?:\b[0-9]{1,9} )?\b\w{0,12}\[[^][]{1,60}\]|\([^()]{1,40}\)")

# The cells of a row are aligned with those of the others. The last one may be of any length.
Row = Sequence[str]


def table(rows: Iterable[Row]) -> list[str]:
    """The lines of the table. A column in which all cells are empty takes no room."""
    rows = [[printable(cell) for cell in row] for row in rows]
    return min((_lines(rows, widest) for widest in _WIDEST_COLUMNS), key=len)


def _lines(rows: Sequence[Row], widest: int) -> list[str]:
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row[:-1]):
            if cell:
                widths[column] = max(widths.get(column, 0), len(cell) * (len(cell) <= widest))
    lines = []
    for row in rows:
        line, edge = "", 0
        for column, cell in enumerate(row):
            if cell:
                if len(line) > edge:
                    lines.append(line)
                    line = ""
                line = f"{line:{edge}}  {cell}"
            edge += 2 + widths[column] if column in widths else 0
        lines.append(line.rstrip())
    return [part for line in lines for part in _wrapped(line)]


def _wrapped(line: str) -> Iterator[str]:
    """Breaks a long line at spaces, but not inside a shape or a short remark."""
    if len(line) <= WIDEST_LINE:
        yield line
        return
    start = len(line) - len(line.rpartition("  ")[2])
    indent = " " * min(start + 2, WIDEST_LINE // 2)
    # No cell holds a NUL, and `wrap` does not break at one.
    joined = _UNBROKEN.sub(lambda match: match[0].replace(" ", "\0"), line)
    first = " " * min(len(line) - len(line.lstrip()), WIDEST_LINE // 2)
    wrapper = textwrap.TextWrapper(WIDEST_LINE, first, indent, break_on_hyphens=False)
    for part in wrapper.wrap(joined.lstrip()):
        yield part.replace("\0", " ")
