"""Replacing a file so that, whatever happens meanwhile, its name holds the old contents or the new."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

# A file's contents, in parts that need not be copied into one.
Pieces: TypeAlias = list[bytes | memoryview]

_PARTIAL = ".oarlock-*.partial"


def replace_file(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Makes missing folders. A link is followed, and a file that exists keeps its permissions."""
    if path.exists() and not path.is_file():
        # A rename would put a plain file in the place of a pipe or a device.
        with path.open("wb") as stream:
            stream.writelines(pieces)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    partial = path.with_name(_PARTIAL.replace("*", os.urandom(8).hex()))
    try:
        with saving_to(path), contextlib.ExitStack() as stack:
            file = stack.enter_context(open(partial, "xb"))
            is_locked = lock(file)
            write_replacement(file, pieces, path)
            if not is_locked:  # Windows renames no open file. Elsewhere, closing would drop the lock.
                stack.close()
            os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    flush_folder(path.parent)


@contextlib.contextmanager
def saving_to(path: Path) -> Iterator[None]:
    """Makes an OSError inside the `with` block name `path`, and not a hidden file."""
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror or error} while saving; any earlier save is unchanged"
        raise OSError(error.errno, reason, str(path)) from None


def write_replacement(file: BinaryIO, pieces: Iterable[bytes | memoryview], replaced: Path) -> None:
    """Writes a new file through to the disk, with the permissions of the one that it is to replace."""
    with contextlib.suppress(OSError):  # There is no earlier file, or there are no permissions.
        shutil.copymode(replaced, file.name)
    file.writelines(pieces)
    file.flush()
    os.fsync(file.fileno())


def flush_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can open or flush a folder.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def lock(file: BinaryIO, wait: bool = False) -> bool:
    """Takes a lock that ends with the process, unless someone holds it or the system has none."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def unlock(file: BinaryIO) -> None:
    """Closing the file would leave it locked by any child that was forked meanwhile."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_UN)


def _remove_abandoned(folder: Path) -> None:
    """Deletes what killed saves left. A live save locks its file before it writes the first byte."""
    for partial in folder.glob(_PARTIAL):
        with contextlib.suppress(OSError):
            if partial.stat().st_size:
                with open(partial, "r+b") as file:
                    if lock(file):
                        partial.unlink()
