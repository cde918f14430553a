"""Compiled kernels, plans and imported models kept on disk, so that a new process need not make them again.

An entry is a checksum and its content. It is named by a hash of what that was made from and for, and appears
by a rename, so processes can share the folder. The cache is only ever an aid: an entry that is damaged, or a
folder that cannot be used, costs the work again and nothing else.
"""

import contextlib
import functools
import hashlib
import os
import stat
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

_LOWER_LAYERS = ("graph", "kernels", "executor")
_CHECKSUM_BYTES = 32
_MOST_ENTRY_BYTES = 16 * 2**20
# Opening a pipe must not wait for a writer.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Shelf(NamedTuple):
    """The entries of one kind. Writing one whose name starts with `trimming` evicts those beyond `most`."""

    suffix: str
    most: int
    trimming: str
    mode: int


# Listing the folder takes as long as a compile, so only one kernel in 256 does it, and one other entry in 16.
KERNELS = Shelf(".kernel", 20_000, "00", 0o644)
# These have the user's names, paths and numbers in them, so nobody else may read them.
PLANS, MODELS = Shelf(".plan", 200, "0", 0o600), Shelf(".model", 200, "0", 0o600)
FILE_MAPS = Shelf(".map", 200, "0", 0o600)
# A program with fewer ops is built and planned in too little time to be worth an entry.
FEWEST_OPS = 100


class _Source:
    """A digest of Oarlock's source at import. Modules load lazily, so a later change to a file voids it."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, int]] = {}
        self._modules = 0
        self._digest: bytes | None = None
        with contextlib.suppress(OSError):
            self._digest = self._read()

    def _read(self) -> bytes:
        digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
        # In a checkout the layers lie beside the top package, and not inside it.
        top, beside = sys.modules["oarlock"].__path__[0], os.path.dirname(os.path.dirname(__file__))
        for root in (top, *(os.path.join(beside, layer) for layer in _LOWER_LAYERS)):
            os.stat(os.path.join(root, "__init__.py"))
            for folder, inner, names in os.walk(root):
                inner[:] = sorted(set(inner) - {"__pycache__", *(_LOWER_LAYERS if folder == top else ())})
                for name in sorted(name for name in names if name.endswith(".py")):
                    with open(path := os.path.join(folder, name), "rb", buffering=0) as file:
                        self._stamps[path] = _stamp(path)
                        digest.update(file.read())
        return digest.digest()

    def digest(self) -> bytes | None:
        """None for an install without source, or if an import may have met files that have changed."""
        if self._digest is not None and self._modules != (modules := len(sys.modules)):
            if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
                self._digest = None
            self._modules = modules
        return self._digest


def _stamp(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return -1, -1
    return status.st_mtime_ns, status.st_size


_SOURCE = _Source()


def _is_private(status: os.stat_result, forbidden: int) -> bool:
    return os.name != "posix" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & forbidden)


@functools.cache
def _trusted(folder: str) -> Path | None:
    """The folder, if it is safe to load code from. If a group can write to it, `read` checks each entry."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.stat(folder)
    except OSError:
        return None
    return Path(folder).absolute() if _is_private(status, stat.S_IWOTH) else None


def entry_for(shelf: Shelf, description: bytes) -> Path | None:
    """Where the content with this description is kept, or None if there is no cache."""
    setting = os.environ.get("OARLOCK_CACHE_DIR")
    folder = platformdirs.user_cache_dir("oarlock") if setting is None else setting
    if not folder or (source := _SOURCE.digest()) is None or (trusted := _trusted(folder)) is None:
        return None
    return trusted / (hashlib.sha256(source + description).hexdigest()[:40] + shelf.suffix)


def _checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + content).digest()


def read(entry: Path) -> bytes | None:
    try:
        with open(entry, "rb", opener=lambda path, _: os.open(path, _READING)) as file:
            status = os.fstat(file.fileno())
            is_sound = stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_ENTRY_BYTES
            if not (is_sound and _is_private(status, stat.S_IWGRP | stat.S_IWOTH)):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read(status.st_size)
    except OSError:
        return None
    return content if checksum == _checksum(entry, content) else None


def write(shelf: Shelf, entry: Path, content: bytes) -> None:
    if _CHECKSUM_BYTES + len(content) > _MOST_ENTRY_BYTES:
        return
    # The name is random because processes in two containers can have the same id.
    partial = entry.with_suffix(f".{os.urandom(8).hex()}{shelf.suffix}")
    with contextlib.suppress(OSError):
        os.makedirs(entry.parent, 0o700, exist_ok=True)  # It may have been deleted.
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, shelf.mode)) as file:
                file.write(_checksum(entry, content) + content)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)
        if entry.name.startswith(shelf.trimming):
            _trim(shelf, entry.parent)


def _trim(shelf: Shelf, folder: Path) -> None:
    entries = list(folder.glob(f"*{shelf.suffix}"))
    if len(entries) > shelf.most:
        for oldest in sorted(entries, key=_written_at)[: len(entries) - shelf.most * 3 // 4]:
            with contextlib.suppress(OSError):
                oldest.unlink()


def _written_at(entry: Path) -> float:
    try:
        return entry.lstat().st_mtime
    except OSError:  # Another process has removed it.
        return 0
