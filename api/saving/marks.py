"""Marks, by which a saved file records which older files it supersedes, without modifying them.

A mark is a line of text with the SHA-256 of the older file, so it holds through copies and renames, and ends
when that file is written again. It is found by searching a file's bytes, which works for every format.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

# This kind marks an older file that the path of the save could also mean.
SUPERSEDES = "oarlock supersedes sha256:"
# This kind marks an older file that a script's save would have overwritten under Paddle.
REPLACES = "oarlock replaces sha256:"
# Where a document lists its marks.
FIELD = "supersedes"


def marks_for(files: Iterable[Path], kind: str = SUPERSEDES) -> list[str]:
    marks = []
    for path in files:
        with path.open("rb") as file:
            marks.append(kind + hashlib.file_digest(file, "sha256").hexdigest())
    return marks


def marks_in(files: Iterable[Path], kind: str = SUPERSEDES) -> set[str]:
    pattern = re.compile(kind.encode() + b"[0-9a-f]{64}")
    return {each.decode() for path in files for each in pattern.findall(path.read_bytes())}


def are_marked(older: Iterable[Path], marks: set[str], kind: str = SUPERSEDES) -> bool:
    return bool(marks) and all(marks.issuperset(marks_for([path], kind)) for path in older)


def as_field(marks: Iterable[str]) -> dict[str, list[str]]:
    """What to add to the document of a file."""
    return {FIELD: listed} if (listed := sorted(set(marks))) else {}
