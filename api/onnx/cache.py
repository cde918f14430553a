"""Imported programs kept on disk, so that a new process need not parse the file or build its ops again.

An entry does not hold the weights and large literals, but says where in the file their bytes lie. It is found
by the file's outline, so it also serves the same model with its large weights trained further.
"""

import hashlib
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.framework import get_default_dtype
from oarlock.graph import builder
from oarlock.graph.dtypes import DType
from oarlock.graph.support import pickling
from oarlock.importing.loading import ReadModel
from oarlock.kernels import disk_cache
from oarlock.onnx.outline import Outline

# Hashing a longer outline takes as long as parsing it and building its ops.
_MOST_OUTLINE_BYTES = 64 * 2**20
# Enough of an array to search for. One that is no longer is kept in the entry.
_SOUGHT_BYTES = 256


class _InContent(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    offset: int
    is_writeable: bool

    def read(self, outline: Outline) -> Array:
        array = np.ndarray(self.shape, self.dtype, outline.content, self.offset).copy()
        array.flags.writeable = self.is_writeable
        return array


class _Lifted(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    position: int

    def read(self, outline: Outline) -> Array:
        return outline.weights[self.position].view(self.dtype).reshape(self.shape)


def cached_import(
    file: Path,
    outline: Outline,
    shapes: Mapping[str, Sequence[int | None]],
    make: Callable[[], tuple[ReadModel, list[Array]]],
) -> ReadModel:
    """The model that `make` imports. It also returns the weights whose values are built into the program."""
    content = outline.content
    if len(content) > _MOST_OUTLINE_BYTES or (package := importlib.util.find_spec("onnx")) is None:
        return make()[0]
    # Some ops are built as the package defines them.
    circumstances = (
        int(os.stat(package.origin or "").st_mtime),
        get_default_dtype(),
        builder.stops_gradient(),
    )
    sizes = {position: len(raw) for position, raw in outline.weights.items()}
    key = pickling.fingerprint((hashlib.sha256(content).digest(), sizes, file.name, shapes, circumstances))
    if key is None or (entry := disk_cache.entry_for(disk_cache.MODELS, key)) is None:
        return make()[0]
    if (stored := disk_cache.read(entry)) is not None:
        located, rest = pickling.from_bytes(stored)
        found: ReadModel = pickling.from_bytes(rest, [each.read(outline) for each in located])
        return found
    model, built_in = make()
    if (
        len(model.program.global_block().ops) >= disk_cache.FEWEST_OPS
        # External data, which may change while this file does not, is named under the key "location".
        and b"\x08location" not in content
        and _positions(outline).keys().isdisjoint(each.ctypes.data for each in built_in)
    ):
        _store(entry, model, outline)
    return model


def _store(entry: Path, model: ReadModel, outline: Outline) -> None:
    operators = (operator for block in model.program.blocks for operator in block.ops)
    attributes = (each for operator in operators for each in operator.attributes.values())
    values = (*model.weights.values(), *attributes)
    arrays = [each for each in values if type(each) is np.ndarray and each.nbytes > _SOUGHT_BYTES]
    if (located := _located(arrays, outline)) is None:
        return
    rest = pickling.to_bytes(model, arrays)
    if stored := rest and pickling.to_bytes((located, rest)):
        disk_cache.write(disk_cache.MODELS, entry, stored)


def _positions(outline: Outline) -> dict[int, int]:
    """Of the lifted weights, by their addresses."""
    return {raw.ctypes.data: position for position, raw in outline.weights.items()}


def _located(arrays: Sequence[Array], outline: Outline) -> list[_InContent | _Lifted] | None:
    """None if one of them was computed, or the file has it in another encoding."""
    located: list[_InContent | _Lifted] = []
    content, positions, end = outline.content, _positions(outline), 0
    for array in arrays:
        if (position := positions.get(array.ctypes.data)) is not None:
            located.append(_Lifted(array.shape, array.dtype, position))
            continue
        sought = array.ravel().view(np.uint8).data
        # They mostly follow each other.
        offset = content.find(sought[:_SOUGHT_BYTES], end)
        if (offset < 0 or not content.startswith(sought, offset)) and (offset := content.find(sought)) < 0:
            return None
        located.append(_InContent(array.shape, array.dtype, offset, array.flags.writeable))
        end = offset + array.nbytes
    return located
