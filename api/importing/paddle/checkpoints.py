"""A .pdparams or .pdopt file, or anything else that `paddle.save` pickles: reading one, and writing one.

A pickle of ours starts by pushing its note as bytes and popping it, so any unpickler skips the note.
"""

import io
import itertools
import math
import pickle
import reprlib
from collections.abc import Container, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.dtypes import BFLOAT16, DType
from oarlock.graph.files.container import Contents, is_container
from oarlock.graph.files.replacing import Pieces
from oarlock.graph.files.values import decode, encode, rebuilt
from oarlock.graph.loaded import without_suffixes
from oarlock.importing.paddle.notes import SIZE, note_bytes, note_for, read_note
from oarlock.importing.paddle.optimizer_state import Forms, as_paddle_holds
from oarlock.importing.paddle.pickled_arrays import checked_shape
from oarlock.importing.paddle.pickles import PICKLE_STARTS, read_pickle

# Protocols 2 and 3 cannot hold 4 GiB of bytes, so Paddle writes an array of over 1 GiB in flat slices.
_SLICED = "UnpackBigParamInfor@@"
_PROTOCOL = 4
_BEFORE_NOTE = pickle.PROTO + bytes([_PROTOCOL]) + pickle.BINBYTES
_NOTE_START = len(_BEFORE_NOTE) + 4


class Pickled(NamedTuple):
    note: Contents
    rest: Pieces

    def pieces(self) -> Pieces:
        note = note_bytes(self.note)
        return [_BEFORE_NOTE, len(note).to_bytes(4, "little"), note, *self.rest]


def pickled(value: Any, forms: Forms | None = None, suffixed: Container[str] = ()) -> Pickled:
    """The pickle of `value` for Paddle. Raises TypeError for a value that `read_pickled` would refuse.

    bfloat16 is written as uint16, as Paddle writes it, and so an array of uint16 is written as int32. An
    optimizer's state takes Paddle's form. If `value` is only part of a state dict, `forms` gives that form.
    The keys in `suffixed` lose the suffix, such as `@1`, of a loaded model's weight. The note records how to
    undo these changes.
    """
    tensors: dict[str, Array] = {}
    changed: dict[int, dict[str, Any]] = {}
    unsigned: list[int] = []
    widened: list[int] = []
    dict_numbers, leaf_numbers = itertools.count(), itertools.count()

    def paddles_dict(entries: dict[Any, Any]) -> dict[Any, Any]:
        number, found = next(dict_numbers), as_paddle_holds(entries) if forms is None else forms
        result: dict[Any, Any] = {}
        for key, member in entries.items():
            form = found.get(key, {key: member})
            if key in suffixed:
                form = {without_suffixes(name): each for name, each in form.items()}
            result.update(form)
            if key in found or key in suffixed:
                (counterpart, array), *others = form.items()
                own = [key] if array is member else [key, encode(member, tensors)]
                changed.setdefault(number, {}).update({counterpart: own, **{name: [] for name, _ in others}})
        return result

    def paddles_leaf(leaf: Any) -> Any:
        number, dtype = next(leaf_numbers), _dtype_of(leaf)
        if dtype is not None and dtype.kind == "u" and dtype.itemsize == 2:
            if isinstance(leaf, np.ndarray):
                widened.append(number)
                return np.asarray(leaf, np.int32)
            unsigned.append(number)
        return _as_uint16(leaf) if dtype is not None and dtype == BFLOAT16 else _plain(leaf)

    for_paddle = rebuilt(rebuilt(value, on_dict=paddles_dict), paddles_leaf)
    _require_readable(for_paddle)
    # Collecting what is written, unlike `dumps`, makes no second copy of the arrays' bytes.
    rest: Pieces = [pickle.POP]
    pickle.dump(for_paddle, SimpleNamespace(write=rest.append), _PROTOCOL)
    return Pickled(
        note_for(rest, {"changed": changed, "uint16": unsigned, "widened": widened}, tensors), rest
    )


def _require_readable(value: Any) -> None:
    """Tries the reader on `value`. It checks only an array's dtype, so empty arrays replace the data."""
    emptied = rebuilt(value, lambda leaf: np.empty(0, leaf.dtype) if isinstance(leaf, np.ndarray) else leaf)
    try:
        _joined(read_pickle(io.BytesIO(pickle.dumps(emptied, _PROTOCOL))))
    except ValueError as error:
        raise TypeError(f"cannot save a value that could not be loaded again: {error}") from None


def _as_saved(value: Any, note: Contents) -> Any:
    """The reverse of `pickled`. The reader has already taken every array of uint16 for bfloat16."""
    changed, unsigned = note.document["changed"], set(note.document["uint16"])
    widened = set(note.document.get("widened", ()))
    dict_numbers, leaf_numbers = itertools.count(), itertools.count()

    def own_dict(entries: dict[Any, Any]) -> dict[Any, Any]:
        changes, result = changed.get(str(next(dict_numbers)), {}), {}
        for key, member in entries.items():
            match changes.get(key, [key]):
                case [name]:
                    result[name] = member
                case [name, exact]:
                    result[name] = decode(exact, note.tensors).copy()
        return result

    def own_leaf(leaf: Any) -> Any:
        if (number := next(leaf_numbers)) in widened:
            return np.asarray(leaf).astype(np.uint16)
        if number in unsigned:
            return _as_uint16(leaf)
        return BFLOAT16 if isinstance(leaf, np.dtype) and leaf == np.uint16 else leaf

    return rebuilt(value, own_leaf, own_dict)


def _dtype_of(leaf: Any) -> DType | None:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype
    return leaf if isinstance(leaf, np.dtype) else None


def _as_uint16(leaf: Any) -> Any:
    if isinstance(leaf, np.dtype):
        return np.dtype(np.uint16)
    bits = np.asarray(leaf).view(np.uint16)
    return bits if isinstance(leaf, np.ndarray) else bits[()]


def _plain(leaf: Any) -> Any:
    """The leaf as plain data. No other object may reach `pickle`, which would call its methods."""
    if isinstance(leaf, np.ndarray):
        # A view, so that an array that is saved twice comes back as two, as it does from our own format.
        return np.asarray(leaf).view()
    if (
        leaf is None
        or type(leaf) in (bool, int, float, str, bytes)
        or isinstance(leaf, np.generic | np.dtype)
    ):
        return leaf
    raise TypeError(
        "a file holds numbers, strings, bytes, None, dtypes, arrays, and plain tuples, lists and "
        f"dictionaries of them, but not {reprlib.repr(leaf)} of type {type(leaf).__name__}"
    )


def is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in PICKLE_STARTS


def read_pickled(path: Path, offset: int = 0) -> tuple[Any, Contents | None]:
    """What was saved, and the note if Oarlock wrote the file. The pickle starts at `offset`."""
    with path.open("rb") as file:
        file.seek(offset)
        start = file.read(_NOTE_START)
        if not (start.startswith(_BEFORE_NOTE) and is_container(path, offset + _NOTE_START)):
            file.seek(offset)
            return _joined(read_pickle(file)), None
        note = read_note(file, _note_size(start))
        size = note.document.get(SIZE, math.inf) - len(file.read(len(pickle.POP)))
        return _joined(_as_saved(read_pickle(file, size), note)), note


def trailer_offset(path: Path, document: Mapping[str, Any]) -> int | None:
    """Where the trailer starts in the pickle whose note has this document, if it has one."""
    if SIZE not in document:
        return None
    with path.open("rb") as file:
        end: int = _NOTE_START + _note_size(file.read(_NOTE_START)) + document[SIZE]
    return end if end < path.stat().st_size else None


def _note_size(start: bytes) -> int:
    return int.from_bytes(start[len(_BEFORE_NOTE) :], "little")


def _joined(saved: Any) -> Any:
    if isinstance(saved, dict) and _SLICED in saved:
        _join_slices(saved, saved.pop(_SLICED))
    return saved


def _join_slices(saved: dict[Any, Any], sliced: Any) -> None:
    if not isinstance(sliced, dict):
        raise ValueError(f"its {_SLICED} is not a dict")
    # By identity, since a slice that is used twice would let a small file fill the memory.
    unused = {id(each) for each in saved.values() if isinstance(each, np.ndarray) and each.ndim == 1}
    for name, entry in sliced.items():
        damaged = ValueError(f"the slices of {reprlib.repr(name)} are missing or do not make up its shape")
        if not (isinstance(entry, dict) and isinstance(entry.get("slices"), list)):
            raise damaged
        shape, slices = checked_shape(entry.get("OriginShape")), []
        for key in entry["slices"]:
            if not isinstance(key, str) or id(saved.get(key)) not in unused:
                raise damaged
            slices.append(saved.pop(key))
            unused.remove(id(slices[-1]))
        if len({each.dtype for each in slices}) != 1 or sum(map(len, slices)) != math.prod(shape):
            raise damaged
        saved[name] = np.concatenate(slices).reshape(shape)
