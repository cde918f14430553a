"""The note that Oarlock adds when it writes a file of Paddle's: a checksum, and what that format cannot hold.

A note is a small file in our own format. It lies near the start of the larger file, in a place that Paddle
skips, and has the SHA-256 of all that follows it.
"""

import hashlib
import io
import os
from collections.abc import Mapping
from typing import Any

from oarlock.arguments import Array
from oarlock.graph.files.container import Contents, read_contents, serialize
from oarlock.graph.files.replacing import Pieces

CHECKSUM = "rest_sha256"
# For a file that may end in a trailer (see `saving.file_sets`): the bytes between the note and the trailer.
SIZE = "rest_size"


def checksum_of(pieces: Pieces) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def note_for(rest: Pieces, document: Mapping[str, Any], tensors: Mapping[str, Array]) -> Contents:
    return Contents({CHECKSUM: checksum_of(rest), **document}, dict(tensors))


def note_bytes(note: Contents) -> bytes:
    return b"".join(serialize(*note))


def read_note(file: io.BufferedReader, size: int) -> Contents:
    """Checks the rest of the file, and leaves its position just after the note."""
    if file.tell() + size > os.fstat(file.fileno()).st_size:
        raise ValueError("it is truncated or damaged: it ends inside its header")
    note, end = read_contents(file, size), file.tell()
    digest, left = hashlib.sha256(), note.document.get(SIZE, os.fstat(file.fileno()).st_size)
    while left > 0 and (piece := file.read(min(left, 2**20))):
        digest.update(piece)
        left -= len(piece)
    if digest.hexdigest() != note.document.get(CHECKSUM):
        raise ValueError("it is truncated or damaged: its contents do not match its checksum")
    file.seek(end)
    return note
