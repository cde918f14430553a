"""What the commands say. Results go to the standard output, and all else to the standard error."""

import sys
from collections.abc import Iterable, Sequence

from oarlock.graph.errors import printable
from oarlock.graph.program import Variable


def note(text: str) -> None:
    print(f"oarlock: note: {text}", file=sys.stderr)


def one_line(error: object) -> str:
    text = str(error) or ("there is not enough memory" if isinstance(error, MemoryError) else repr(error))
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return printable("; ".join(line.strip() for line in text.splitlines() if line.strip()))


def print_lines(shown: object) -> None:
    print("\n".join(map(printable, str(shown).split("\n"))))


def shape_text(shape: Iterable[int]) -> str:
    return f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"


def listed(variables: Iterable[Variable]) -> str:
    return ", ".join(f"{each.name!r} {each.dtype}{shape_text(each.shape)}" for each in variables) or "none"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
