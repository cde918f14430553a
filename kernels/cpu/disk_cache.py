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
import threading
from pathlib import Path

import llvmlite
import platformdirs

_MOST_ENTRIES = 20_000
_CHECKSUM_BYTES = 32


@functools.cache
def _generator() -> bytes:
    """Stands for the code that writes kernels: the version of LLVM, and this back end's own source."""
    here = Path(__file__).parent
    sources = [*sorted(here.rglob("*.py")), here.parent / "compiler.py"]
    return hashlib.sha256(
        b"".join([llvmlite.__version__.encode(), *(each.read_bytes() for each in sources)])
    ).digest()


@functools.cache
def _trusted(folder: str) -> Path | None:
    """Machine code is loaded from the folder, so other users must not be able to write there."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.stat(folder)
        _generator()
    except OSError:
        return None
    is_private = os.name != "posix" or (
        status.st_uid in (0, os.geteuid()) and not status.st_mode & stat.S_IWOTH
    )
    return Path(folder) if is_private else None


def entry_for(description: str) -> Path | None:
    """Where the code with this description is kept, or None if there is no cache."""
    setting = os.environ.get("OARLOCK_CACHE_DIR")
    folder = platformdirs.user_cache_dir("oarlock") if setting is None else setting
    if not folder or (trusted := _trusted(folder)) is None:
        return None
    return trusted / f"{hashlib.sha256(_generator() + description.encode()).hexdigest()[:40]}.kernel"


def _checksum(entry: Path, code: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + code).digest()


def read(entry: Path) -> bytes | None:
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    code = content[_CHECKSUM_BYTES:]
    return code if content[:_CHECKSUM_BYTES] == _checksum(entry, code) else None


def write(entry: Path, code: bytes) -> None:
    partial = entry.with_suffix(f".{os.getpid()}-{threading.get_ident()}.kernel")
    with contextlib.suppress(OSError):
        try:
            partial.write_bytes(_checksum(entry, code) + code)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)
        if entry.name.startswith("00"):  # One write in 256.
            _trim(entry.parent)


def _trim(folder: Path) -> None:
    entries = list(folder.glob("*.kernel"))
    if len(entries) > _MOST_ENTRIES:
        for oldest in sorted(entries, key=os.path.getmtime)[: len(entries) - _MOST_ENTRIES * 3 // 4]:
            oldest.unlink(missing_ok=True)
