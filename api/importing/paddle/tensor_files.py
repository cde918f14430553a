"""Files of tensors back to back, as fluid's `save_vars` writes them for one variable or for all.

A tensor is 16 bytes of zeros, the length of a protocol buffer with its dtype and shape, that buffer, and its
data. Our note is a field of the first buffer that Paddle does not know, and so skips. It has the names and
positions of the tensors, so our own files are read without the protobuf package.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.dtypes import BOOL
from oarlock.graph.files.container import Contents, is_container
from oarlock.graph.files.replacing import Pieces
from oarlock.graph.files.values import named_dtype
from oarlock.importing.paddle.nodes import DTYPE_NAMES
from oarlock.importing.paddle.notes import note_bytes, note_for, read_note
from oarlock.importing.paddle.pickled_arrays import checked_shape

_DTYPE_NUMBERS = {name: number for number, name in DTYPE_NAMES.items()}
_ZEROS = bytes(16)
# The tags of fields 1 and 2, which are integers, and of field 15, which is bytes.
_DTYPE_TAG, _SIZE_TAG, _NOTE_TAG = b"\x08", b"\x10", b"\x7a"
# The note's length is padded to this many bytes, so that the note always starts at the same place.
_LENGTH_BYTES = 4
_NOTE_START = len(_ZEROS) + 4 + len(_NOTE_TAG) + _LENGTH_BYTES


def _varint(number: int, least_bytes: int = 1) -> bytes:
    count = max(least_bytes, math.ceil(number.bit_length() / 7))
    return bytes((number >> 7 * index) & 0x7F | (0x80 if index < count - 1 else 0) for index in range(count))


def _description(array: Array) -> bytes:
    sizes = b"".join(_SIZE_TAG + _varint(size) for size in array.shape)
    return _DTYPE_TAG + _varint(_DTYPE_NUMBERS[array.dtype.name]) + sizes


def _start(description_size: int) -> bytes:
    return _ZEROS + description_size.to_bytes(4, "little")


def tensor_pieces(arrays: Mapping[str, Array], exact: Mapping[str, Array], **fields: Any) -> Pieces:
    """Paddle reads `arrays`, of which there is at least one. For us, `exact` replaces and adds to them."""
    rest: Pieces = []
    layout, offset = [], 0
    for name, array in sorted(arrays.items()):
        header = _description(array)
        if rest:
            header = _start(len(header)) + header
        rest += [header, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data]
        layout.append([name, array.dtype.name, array.shape, offset + len(header)])
        offset += len(header) + array.nbytes
    note = note_bytes(note_for(rest, {**fields, "layout": layout}, exact))
    field = _NOTE_TAG + _varint(len(note), _LENGTH_BYTES) + note
    return [_start(len(field) + len(rest[0])), field, *rest]


def is_tensor_file(path: Path) -> bool:
    """Whether the file starts with Paddle's version field, 0, and is not just zeros, as a blank file is."""
    with path.open("rb") as file:
        start = file.read(len(_start(0)))
    return start.startswith(bytes(4)) and start != _start(0)


def has_note(path: Path) -> bool:
    """Whether Oarlock wrote the file.

    Either the note's tag or its header is enough, so that damage to one is reported instead of making the
    file pass for one of Paddle's.
    """
    with path.open("rb") as file:
        start = file.read(len(_start(0)) + len(_NOTE_TAG))
    return is_tensor_file(path) and (start[len(_start(0)) :] == _NOTE_TAG or is_container(path, _NOTE_START))


def read_noted(path: Path) -> Contents:
    """The note's document, and all the arrays by name, of a file that `tensor_pieces` made."""
    with path.open("rb") as file:
        length = file.read(_NOTE_START)[-_LENGTH_BYTES:]
        note = read_note(file, sum((byte & 0x7F) << 7 * index for index, byte in enumerate(length)))
        data = memoryview(file.read())
    arrays, end = {}, 0
    for name, dtype_name, sizes, offset in note.document["layout"]:
        dtype, shape = named_dtype(dtype_name), checked_shape(sizes)
        if offset < end:
            raise ValueError("its tensors overlap")
        end = offset + math.prod(shape) * dtype.itemsize
        # Kernels rely on a boolean's byte being 0 or 1.
        stored = np.frombuffer(data[offset:end], np.uint8 if dtype == BOOL else dtype)
        arrays[name] = stored.reshape(shape).astype(dtype)
    return Contents(note.document, arrays | note.tensors)
