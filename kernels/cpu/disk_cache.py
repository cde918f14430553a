"""Compiled kernels kept on disk, so that a new process need not compile them again.

An entry is a checksum and an object file. It is named by a hash of what the code was generated from and for,
and appears by a rename, so processes can share the folder. The cache is only ever an aid: an entry that is
damaged, or a folder that cannot be used, costs a compile and nothing else.
"""

import contextlib
import functools
import hashlib
import os
import stat
from pathlib import Path

import llvmlite
import platformdirs

_MOST_ENTRIES = 20_000
_CHECKSUM_BYTES = 32
_MOST_ENTRY_BYTES = 16 * 2**20
# Opening a pipe must not wait for a writer.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def _generator() -> bytes | None:
    """Stands for the code that writes kernels: the version of LLVM, and this back end's own source."""
    here = Path(__file__).parent
    try:
        sources = [each.read_bytes() for each in (*sorted(here.rglob("*.py")), here.parent / "compiler.py")]
    except OSError:
        return None
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *sources])).digest()


# Taken as the back end is imported, since an upgrade may replace the files under a process that goes on.
_GENERATOR = _generator()


def _is_private(status: os.stat_result, forbidden: int) -> bool:
    return os.name != "posix" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & forbidden)


@functools.cache
def _trusted(folder: str) -> Path | None:
    """Machine code is loaded from the folder, so it must be our own. `read` sees to a group's entries."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.stat(folder)
    except OSError:
        return None
    return Path(folder).absolute() if _is_private(status, stat.S_IWOTH) else None


def entry_for(description: str) -> Path | None:
    """Where the code with this description is kept, or None if there is no cache."""
    setting = os.environ.get("OARLOCK_CACHE_DIR")
    folder = platformdirs.user_cache_dir("oarlock") if setting is None else setting
    if not folder or _GENERATOR is None or (trusted := _trusted(folder)) is None:
        return None
    return trusted / f"{hashlib.sha256(_GENERATOR + description.encode()).hexdigest()[:40]}.kernel"


def _checksum(entry: Path, code: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + code).digest()


def read(entry: Path) -> bytes | None:
    try:
        with open(entry, "rb", opener=lambda path, _: os.open(path, _READING)) as file:
            status = os.fstat(file.fileno())
            is_sound = stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_ENTRY_BYTES
            if not (is_sound and _is_private(status, stat.S_IWGRP | stat.S_IWOTH)):
                return None
            content = file.read(status.st_size)
    except OSError:
        return None
    code = content[_CHECKSUM_BYTES:]
    return code if content[:_CHECKSUM_BYTES] == _checksum(entry, code) else None


def write(entry: Path, code: bytes) -> None:
    # Processes in two containers can have the same number.
    partial = entry.with_suffix(f".{os.urandom(8).hex()}.kernel")
    with contextlib.suppress(OSError):
        os.makedirs(entry.parent, 0o700, exist_ok=True)  # It may have been deleted.
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
                file.write(_checksum(entry, code) + code)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)
        if entry.name.startswith("00"):  # One write in 256.
            _trim(entry.parent)


def _trim(folder: Path) -> None:
    entries = list(folder.glob("*.kernel"))
    if len(entries) > _MOST_ENTRIES:
        for oldest in sorted(entries, key=_written_at)[: len(entries) - _MOST_ENTRIES * 3 // 4]:
            with contextlib.suppress(OSError):
                oldest.unlink()


def _written_at(entry: Path) -> float:
    try:
        return entry.lstat().st_mtime
    except OSError:  # Another process has removed it.
        return 0
