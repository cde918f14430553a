"""Replacing a file so that, whatever happens meanwhile, its name holds the old contents or the new."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

_PARTIAL = ".oarlock-*.partial"


def replace_file(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Makes missing folders. A link is followed, and a file that exists keeps its permissions."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    partial = path.with_name(_PARTIAL.replace("*", os.urandom(8).hex()))
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(partial, "xb"))
            is_locked = _lock(file)
            with contextlib.suppress(OSError):  # There is no earlier file, or there are no permissions.
                shutil.copymode(path, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            if not is_locked:  # Windows renames no open file. Elsewhere, closing would drop the lock.
                stack.close()
            os.replace(partial, path)
    except OSError as error:
        reason = f"{error.strerror or error} while saving; any earlier save is unchanged"
        raise OSError(error.errno, reason, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # Not every system can open or flush a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _lock(file: BinaryIO) -> bool:
    """Takes a lock that ends with the process, unless someone holds it or the system has none."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_abandoned(folder: Path) -> None:
    """Deletes what killed saves left. A live save locks its file before it writes the first byte."""
    for partial in folder.glob(_PARTIAL):
        with contextlib.suppress(OSError):
            if partial.stat().st_size:
                with open(partial, "r+b") as file:
                    if _lock(file):
                        partial.unlink()
