"""One safetensors file, whose metadata holds a versioned JSON document and the checksum of the whole."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from oarlock.graph import dtypes
from oarlock.graph.files.replacing import Pieces, replace_file

Array: TypeAlias = np.ndarray[Any, Any]

VERSION = 1
_KEY = "oarlock"
# The checksum is computed over the file with this placeholder in the checksum's own field.
_BLANK = "0" * 64
# The safetensors format's own limit.
_MOST_HEADER_BYTES = 100_000_000
_DTYPES = {
    "BOOL": dtypes.BOOL,
    "U8": dtypes.UINT8,
    "U16": dtypes.UINT16,
    "U32": dtypes.UINT32,
    "U64": dtypes.UINT64,
    "I8": dtypes.INT8,
    "I16": dtypes.INT16,
    "I32": dtypes.INT32,
    "I64": dtypes.INT64,
    "F16": dtypes.FLOAT16,
    "BF16": dtypes.BFLOAT16,
    "F32": dtypes.FLOAT32,
    "F64": dtypes.FLOAT64,
}


class Contents(NamedTuple):
    document: dict[str, Any]
    tensors: dict[str, Array]


def write_file(path: Path, document: Mapping[str, Any], tensors: Mapping[str, Array]) -> None:
    replace_file(path, serialize(document, tensors))


def serialize(document: Mapping[str, Any], tensors: Mapping[str, Array]) -> Pieces:
    import safetensors.numpy

    if "__metadata__" in tensors:
        raise ValueError("a variable named '__metadata__' cannot be saved, as safetensors reserves that name")
    text = json.dumps(
        {"sha256": _BLANK, "version": VERSION, **document}, allow_nan=False, separators=(",", ":")
    )
    row_major = {str(name): np.asarray(array, order="C") for name, array in tensors.items()}
    data = safetensors.numpy.save(row_major, {_KEY: text})
    return _with_checksum(data, _BLANK, hashlib.sha256(data).hexdigest())


def _with_checksum(data: bytes, old: str, new: str) -> Pieces:
    """The file with `new` in place of the checksum `old`. It is in pieces, so that nothing is copied."""
    start, whole = data.index(old.encode()), memoryview(data)
    return [whole[:start], new.encode(), whole[start + len(old) :]]


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """Turns any error inside the `with` block into a ValueError that names the file."""
    try:
        yield
    except Exception as error:
        reason = error if isinstance(error, ValueError) else f"it is malformed ({error!r})"
        raise ValueError(f"cannot load {path}: {reason}") from error


def is_container(path: Path, offset: int = 0) -> bool:
    """Whether the file starts as safetensors does: an eight-byte length below 4 GiB, then a JSON object."""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(9)[4:] == b"\0\0\0\0{"


def read_file(path: Path) -> Contents:
    with path.open("rb") as file, refusing(path):
        return read_contents(file)


def read_contents(file: BinaryIO, size: int = -1) -> Contents:
    """Reads `size` bytes, or the rest of the file. The arrays are new, and belong to the caller."""
    import safetensors

    data = file.read(size)
    document = _checked_document(data)
    deserialize: Any = safetensors.deserialize  # It has no annotations.
    entries = deserialize(data)
    del data
    tensors = {}
    while entries:
        name, entry = entries.pop()
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"tensor {name!r} has dtype {entry['dtype']}, which is not supported")
        dtype = _DTYPES[entry["dtype"]]
        # Kernels rely on a bool being 0 or 1.
        stored = np.frombuffer(entry["data"], dtypes.UINT8 if dtype == dtypes.BOOL else dtype)
        tensors[name] = stored.reshape(entry["shape"]).astype(dtype)
    return Contents(document, tensors)


def _checked_document(data: bytes) -> dict[str, Any]:
    length = int.from_bytes(data[:8], "little")
    unreadable = ValueError("its header is unreadable: the file is damaged, or Oarlock did not write it")
    if length > _MOST_HEADER_BYTES:
        raise unreadable
    if len(data) < 8 + length:
        raise ValueError(f"it is truncated or damaged: its {len(data)} bytes end inside the header")
    try:
        header = json.loads(data[8 : 8 + length])
        document: dict[str, Any] = json.loads(header.pop("__metadata__")[_KEY])
        checksum, version = document["sha256"], document["version"]
        size = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise unreadable from None
    if not (isinstance(checksum, str) and re.fullmatch("[0-9a-f]{64}", checksum)):
        raise unreadable
    if len(data) < size:
        raise ValueError(f"it is truncated or damaged: it has {len(data)} bytes of {size}")
    digest = hashlib.sha256()
    for piece in _with_checksum(data, checksum, _BLANK):
        digest.update(piece)
    if digest.hexdigest() != checksum:
        raise ValueError("it is damaged: its contents do not match its checksum")
    if type(version) is not int or version < 1:
        raise unreadable
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {VERSION}; upgrade Oarlock"
        )
    return document
