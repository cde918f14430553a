"""The pieces that error messages share. Errors are Python's own types."""

import difflib
import linecache
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple, Protocol

from oarlock.graph.layer_paths import Nested, Nesting

# What a shape rule or kernel raises for a user's mistake, most specific first.
RULE_ERRORS = (NotImplementedError, MemoryError, IndexError, TypeError, ValueError)


class SourceLine(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.line).strip()


def printable(text: str) -> str:
    """Names come from files and may hold anything, so whatever a terminal would act on is escaped."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def user_line() -> SourceLine:
    """The innermost caller outside this package."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "oarlock":
        frame = frame.f_back
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


class Added(Nested, Protocol):
    """An `Operator` of a program, or a `Node` of a plan."""

    @property
    def source(self) -> SourceLine: ...


def origin_of(op: Added) -> str:
    """Such as "model.py:7 in layer encoder.fc", for a message of one line."""
    return f"{op.source} {op.nesting.describe()}".rstrip()


def op_error(
    error: Exception, op_type: str, inputs: Iterable[str], source: SourceLine, nesting: Nesting
) -> Exception:
    """`error` with the op, its inputs, its layer and the line that made it."""
    lines = [f"{op_type}: {error}", *(f"  input {each}" for each in inputs)]
    if where := nesting.describe():
        lines.append(f"  {where}")
    lines.append(f"  op added at {source}")
    if source.text:
        lines.append(f"    {source.text}")
    kind = next((kind for kind in RULE_ERRORS if isinstance(error, kind)), RuntimeError)
    return kind("\n".join(lines))


def suggest(name: str, candidates: Iterable[str]) -> str:
    """The end of a sentence that offers the nearest spelling, or nothing."""
    # No typing mistake: `copy` and NumPy probe for special names all the time, and a search is slow.
    if name.startswith("__"):
        return ""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" (did you mean {by_lower_case[close[0]]!r}?)" if close else ""
