"""Where a large ONNX file has its weights, kept on disk so that later loads read them straight into arrays.

The protobuf library parses only what is all in memory, and copies it, so a file's first load takes twice its
size. Every usual writer puts fields in the order of their numbers, so the sizes that the library reports for
the parsed fields then say where each lies. That map is kept if following it gives the same model again.

A map holds no part of the model. It serves while all of the file but the weights' data has the same hash.
"""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from oarlock.arguments import Array
from oarlock.kernels import disk_cache
from oarlock.kernels.aligned_memory import read_aligned

# A smaller file is parsed in too little time and memory to be worth an entry.
_LEAST_FILE_BYTES = 2 * 2**20

# A run of whole fields of the model, of its graph or of an initializer; the tag and length that open a field,
# and those that open a new initializer; or the `raw_data` of a weight. Each comes with its size in bytes.
_Piece: TypeAlias = tuple[Literal["model", "graph", "tensor", "opening", "new tensor", "weight"], int]


def read_by_map(path: Path) -> tuple[onnx.ModelProto, dict[int, Array]] | None:
    """The model without its detached weights, and those by position. None if no map fits the file."""
    if (entry := _entry_for(path)) is None or (stored := disk_cache.read(entry)) is None:
        return None
    pieces, digest = json.loads(stored)
    with contextlib.suppress(DecodeError, UnicodeDecodeError, EOFError):
        proto, detached, found = _follow(pieces, path, read_aligned)
        if found == digest:
            return proto, detached
    return None


def keep_map(path: Path, proto: onnx.ModelProto, detached: Mapping[int, Array]) -> None:
    """`proto` was parsed from the whole file, and then lost the `detached` weights."""
    # The library raises a ValueError if it is asked to copy a name that is not UTF-8.
    with contextlib.suppress(DecodeError, ValueError, EOFError, OSError):
        if (entry := _entry_for(path)) is not None:
            pieces = _model_pieces(proto, detached)
            followed, _, digest = _follow(pieces, path, lambda file, size: file.seek(size, os.SEEK_CUR))
            if followed == proto:
                disk_cache.write(disk_cache.FILE_MAPS, entry, json.dumps([pieces, digest]).encode())


def _entry_for(path: Path) -> Path | None:
    if (size := path.stat().st_size) < _LEAST_FILE_BYTES:
        return None
    return disk_cache.entry_for(disk_cache.FILE_MAPS, b"%d %s" % (size, os.fsencode(path.resolve())))


def _follow(
    pieces: list[_Piece], path: Path, take_weight: Callable[[io.BufferedReader, int], Any]
) -> tuple[onnx.ModelProto, dict[int, Any], str]:
    """The model, what `take_weight` gave for each weight, and the hash of all the rest of the file."""
    proto, weights, digest = onnx.ModelProto(), {}, hashlib.sha256()
    tensors = proto.graph.initializer
    with path.open("rb") as file:
        for kind, size in pieces:
            if kind == "weight":
                weights[len(tensors) - 1] = take_weight(file, size)
                continue
            digest.update(content := file.read(size))
            if kind == "new tensor":
                tensors.add()
            elif kind != "opening":
                owner = proto if kind == "model" else proto.graph if kind == "graph" else tensors[-1]
                owner.MergeFromString(content)
        if not file.tell() == os.fstat(file.fileno()).st_size == _total(pieces):
            raise EOFError
    return proto, weights, digest.hexdigest()


def _model_pieces(proto: onnx.ModelProto, detached: Mapping[int, Array]) -> list[_Piece]:
    before, after = _sizes_around(proto.graph, "initializer")
    graph: list[_Piece] = [("graph", before)]
    for position, tensor in enumerate(proto.graph.initializer):
        inside = _tensor_pieces(tensor, detached.get(position))
        graph += [("new tensor", _opening_size(_total(inside))), *inside]
    graph.append(("graph", after))
    before, after = _sizes_around(proto, "graph")
    return [("model", before), ("opening", _opening_size(_total(graph))), *graph, ("model", after)]


def _tensor_pieces(tensor: onnx.TensorProto, raw: Array | None) -> list[_Piece]:
    if raw is None:
        return [("tensor", tensor.ByteSize())]
    before, after = _sizes_around(tensor, "raw_data")
    return [("tensor", before), ("opening", _opening_size(len(raw))), ("weight", len(raw)), ("tensor", after)]


def _sizes_around(message: Any, name: str) -> tuple[int, int]:
    """The bytes that the message's fields take before the named one, and after it."""
    number, fields = message.DESCRIPTOR.fields_by_name[name].number, message.ListFields()
    before = type(message)(**{field.name: value for field, value in fields if field.number < number})
    after = type(message)(**{field.name: value for field, value in fields if field.number > number})
    return before.ByteSize(), after.ByteSize()


def _opening_size(length: int) -> int:
    """A field's tag and length take as many bytes as an integer field whose value is that length."""
    size: int = onnx.ModelProto(ir_version=length).ByteSize()
    return size


def _total(pieces: list[_Piece]) -> int:
    return sum(size for _, size in pieces)
