"""Imported programs kept on disk, so that a new process need not parse the file or build its ops again.

An entry does not hold the weights, but says where in the file their bytes lie.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.scope import Scope
from oarlock.framework import get_default_dtype
from oarlock.graph import builder, pickling
from oarlock.graph.dtypes import DType
from oarlock.graph.errors import user_line
from oarlock.graph.places import HOST
from oarlock.kernels import disk_cache

# The file stays in memory during its import. With more than this, copying weights is most of a load anyway.
_MOST_FILE_BYTES = 256 * 2**20
# Enough of a weight to search for. One that is no longer is kept in the entry.
_SOUGHT_BYTES = 256


class _InFile(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    offset: int

    def read(self, content: bytes) -> Array:
        return np.ndarray(self.shape, self.dtype, content, self.offset).copy()


def cached_import(
    file: Path,
    scope: Scope,
    shapes: Mapping[str, Sequence[int | None]],
    make: Callable[[bytes | None], list[Any]],
) -> list[Any]:
    """What `make` returns and puts in the scope. It is given the file's content, if that has been read."""
    if file.stat().st_size > _MOST_FILE_BYTES:
        return make(None)
    content = file.read_bytes()
    # Weights avoid the names in the scope, and ops that come from no node get the caller's line.
    circumstances = (_names_in(scope), user_line(), get_default_dtype(), builder.stops_gradient())
    key = pickling.fingerprint((hashlib.sha256(content).digest(), file.name, shapes, circumstances))
    if key is None or (entry := disk_cache.entry_for(disk_cache.MODELS, key)) is None:
        return make(content)
    if (stored := disk_cache.read(entry)) is not None:
        loaded, weights = pickling.from_bytes(stored)
        arrays = {name: each.read(content) if type(each) is _InFile else each for name, each in weights}
        for name, array in arrays.items():
            scope.root.var(name).tensor.hold(array, HOST)
        return list(loaded)
    program, *_ = loaded = make(content)
    # External data, which may change while this file does not, is named under the key "location".
    if len(program.global_block().ops) >= disk_cache.FEWEST_OPS and b"\x08location" not in content:
        arrays = {each.name: scope.root.var(each.name).tensor.array for each in program.all_parameters()}
        if (weights := _located(arrays, content)) is not None and (
            stored := pickling.to_bytes((loaded, weights))
        ):
            disk_cache.write(disk_cache.MODELS, entry, stored)
    return list(loaded)


def _names_in(scope: Scope | None) -> list[str]:
    return [] if scope is None else [*scope.local_var_names(), *_names_in(scope.parent)]


def _located(arrays: Mapping[str, Array], content: bytes) -> list[tuple[str, Array | _InFile]] | None:
    """None if the file has one of them in another encoding."""
    located: list[tuple[str, Array | _InFile]] = []
    end = 0
    for name, array in arrays.items():
        if array.nbytes <= _SOUGHT_BYTES:
            located.append((name, array))
            continue
        sought = array.ravel().view(np.uint8).data
        # They mostly follow each other.
        offset = content.find(sought[:_SOUGHT_BYTES], end)
        if (offset < 0 or not content.startswith(sought, offset)) and (offset := content.find(sought)) < 0:
            return None
        located.append((name, _InFile(array.shape, array.dtype, offset)))
        end = offset + array.nbytes
    return located
