"""Replacing several files together, and reading several files as they were at one moment.

A save writes its files into a hidden journal folder, as `new/0`, `new/1` and so on. Then it takes the
folder's lock and does this:

1. It makes a hard link in `old` to each file that is to be replaced.
2. It lists the files in `targets`, each with its old and its new version.
3. It renames the new files into place, with nothing between one rename and the next.
4. It deletes the journal.

So each name always holds an ordinary, whole file. If the process is killed during step 3, the next save or
load in the folder does the remaining renames.
"""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from oarlock.graph.files.replacing import (
    Pieces,
    flush_folder,
    lock,
    replace_file,
    saving_to,
    unlock,
    write_replacement,
)
from oarlock.graph.support.interrupts import uninterrupted

Result = TypeVar("Result")

_JOURNAL, _LOCK = ".oarlock-*.saving", ".oarlock-lock"
_MOST_ATTEMPTS = 100
# Each of our files has its checksum within this many bytes of its start.
_HEAD_BYTES = 2**16
_thread = threading.local()


class _Target(NamedTuple):
    """An entry of a journal's list. `name` is the file's path from the folder that the journal is in."""

    name: str
    old_version: str
    new_version: str
    # The size to cut the new file to once all are in place, if it has a trailer.
    size: int | None


def replace_files(folder: Path, files: Mapping[Path, Pieces], trailer: Pieces | None = None) -> None:
    """Replaces the files, which are in `folder`, in their order. Links and permissions are kept.

    `trailer` is a copy of the later files. It is appended to the first file until all are in place, so that a
    save that is killed between two renames can be loaded wherever its files are then moved or copied to.
    """
    names = [os.path.relpath(path, folder) for path in files]
    homes = {target.parent for target in _targets(files)}
    # If the user's links all lead to one other folder, the journal goes there, to be on the same disk.
    is_elsewhere = len(homes) == 1 and not any(home.is_relative_to(folder.resolve()) for home in homes)
    folder = homes.pop() if is_elsewhere else folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    journal = folder / _JOURNAL.replace("*", os.urandom(8).hex())
    try:
        with contextlib.ExitStack() as stack:
            with saving_to(folder), _locked(folder):
                _finish_abandoned(folder, _targets(files))
                (journal / "new").mkdir(parents=True)
                # Others leave the journal alone while this is locked.
                lock(stack.enter_context(open(journal / "owner", "xb")))
            size = None
            for index, (path, pieces) in enumerate(files.items()):
                if trailer and not index:
                    size, pieces = sum(map(len, pieces)), pieces + trailer
                with saving_to(path), open(journal / "new" / str(index), "xb") as file:
                    write_replacement(file, pieces, path)
            flush_folder(journal / "new")
            with _locked(folder):
                _finish_abandoned(folder, targets := _targets(files))
                with saving_to(folder):
                    _keep_old_files(journal, dict(zip(names, targets, strict=True)))
                    listed = _list_targets(journal, targets, size)
                _rename_all(journal, listed)
    finally:
        if not (journal / "targets").exists():
            shutil.rmtree(journal, ignore_errors=True)


def read_together(folder: Path, paths: Callable[[], Iterable[Path]], read: Callable[[], Result]) -> Result:
    """Calls `read`, and calls it again if a save in `folder` replaced any of `paths()` meanwhile."""

    def versions() -> dict[Path, object]:
        finish_killed_saves(folder)
        listed = list(paths())
        for other in {Path(os.path.realpath(path)).parent for path in listed if path.is_symlink()}:
            finish_killed_saves(other)
        return {path: _identity(path) for path in listed}

    for _ in range(_MOST_ATTEMPTS):
        before = versions()
        try:
            result = read()
        except (OSError, ValueError):
            if versions() == before:
                raise
        else:
            if versions() == before:
                return result
            del result
    raise RuntimeError(f"cannot load from {folder}: its files were replaced during each of many attempts")


def finish_killed_saves(folder: Path) -> None:
    """Completes the renames of any killed save in the folder, if the folder can be written."""
    with contextlib.suppress(OSError):
        if (folder / _LOCK).is_file():
            with _locked(folder):
                _finish_abandoned(folder.resolve())


def is_half_replaced(folder: Path) -> bool:
    """Whether a killed save has put only some of its files in place."""
    return any(_is_half_done(listing.parent) for listing in folder.glob(f"{_JOURNAL}/targets"))


def _is_half_done(journal: Path) -> bool:
    return not (journal / "new" / "0").exists() and any(journal.glob("new/*"))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps other threads and processes out of the folder's journals, where the system has locks."""
    if getattr(_thread, "is_holding", False):
        raise RuntimeError("a signal handler cannot save or load while the save that it interrupted renames")
    path = folder / _LOCK
    while True:
        with open(path, "ab") as file:
            is_exclusive = lock(file, wait=True)
            with uninterrupted():
                # Each holder deletes the lock file, so the one that was waited for may be stale. Open it
                # again.
                if is_exclusive and _identity(path)[:1] != [os.fstat(file.fileno()).st_ino]:
                    unlock(file)
                    continue
                _thread.is_holding = True
                try:
                    yield
                finally:
                    _thread.is_holding = False
                    if not is_exclusive:  # Windows deletes no open file.
                        file.close()
                    # The lock file stays while a save is unfinished, so loaders search for journals only if
                    # it exists.
                    with contextlib.suppress(OSError):
                        if not any(folder.glob(f"{_JOURNAL}/targets")):
                            path.unlink()
                    if is_exclusive:
                        unlock(file)
                return


def _identity(path: Path) -> list[int]:
    """A value that changes whenever the file does. It is empty if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _version(path: Path) -> str:
    """A fingerprint of the file's size and first bytes, which survives copying. It is "" for no file."""
    if not path.is_file():
        return ""
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            return f"{size} {hashlib.sha256(file.read(_HEAD_BYTES)).hexdigest()}"
    except PermissionError:
        return str(size)


def _targets(paths: Iterable[Path]) -> list[Path]:
    """The files to replace, at the other end of any links."""
    targets: dict[Path, Path] = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # This raises for a loop of links.
        if path.exists() and not path.is_file():
            raise FileExistsError(f"cannot save {path}: a folder or a special file has that name")
        if targets.setdefault(target := path.resolve(), path) != path:
            raise ValueError(f"cannot save both {targets[target]} and {path}, since they are one file")
    return list(targets)


def _keep_old_files(journal: Path, targets: Mapping[str, Path]) -> None:
    """Step 1. It also makes step 3 quick, as no rename has to free a file's space."""
    for name, target in targets.items():
        with contextlib.suppress(OSError):  # There is no earlier file, or there are no hard links.
            (journal / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(target, journal / "old" / name)


def _list_targets(journal: Path, targets: Sequence[Path], first_size: int | None) -> list[_Target]:
    """Step 2."""
    listed = []
    for index, target in enumerate(targets):
        target.parent.mkdir(parents=True, exist_ok=True)
        versions = _version(target), _version(journal / "new" / str(index))
        listed.append(
            _Target(os.path.relpath(target, journal.parent), *versions, None if index else first_size)
        )
    replace_file(journal / "targets", [json.dumps(listed).encode()])
    return listed


def _moves(journal: Path, listed: Sequence[_Target]) -> list[tuple[Path, Path]]:
    return [
        (journal / "new" / str(index), Path(os.path.normpath(journal.parent / each.name)))
        for index, each in enumerate(listed)
    ]


def _rename_all(journal: Path, listed: Sequence[_Target]) -> None:
    """Steps 3 and 4."""
    for source, target in (moves := _moves(journal, listed)):
        _move(source, target)
    for folder in {target.parent for _, target in moves}:
        flush_folder(folder)
    for (_, target), each in zip(moves, listed, strict=True):
        # A trailer that stays does no harm. Without locks, another save may have replaced the file.
        with contextlib.suppress(OSError):
            if each.size is not None and _version(target) == each.new_version:
                os.truncate(target, each.size)
    _delete(journal)


def _move(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except FileNotFoundError:
        pass  # It was moved before a kill or, without locks, by another process.
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        replace_file(target, [source.read_bytes()])
        source.unlink()


def _delete(journal: Path) -> None:
    (journal / "targets").unlink(missing_ok=True)
    shutil.rmtree(journal, ignore_errors=True)


def _finish_abandoned(folder: Path, own_targets: Sequence[Path] = ()) -> None:
    """Completes or deletes the journals of saves whose process has died.

    The caller holds the folder's lock. A live save holds it from step 1 to step 4, so a journal that lists
    its targets is abandoned.
    """
    for journal in folder.glob(_JOURNAL):
        with contextlib.suppress(OSError, ValueError, TypeError):
            if any((journal / part).is_symlink() for part in ("", "owner", "old", "new")):
                continue
            if (journal / "targets").exists():
                _finish(journal, own_targets)
                continue
            with open(journal / "owner", "ab") as owner:
                if lock(owner):
                    shutil.rmtree(journal)


def _finish(journal: Path, own_targets: Sequence[Path]) -> None:
    """Does the remaining renames of an abandoned journal.

    A journal may have come with a download, so it may change only its own folder and `own_targets`.
    """
    listed = [_Target(*each) for each in json.loads((journal / "targets").read_bytes())]
    moves = _moves(journal, listed)
    if not all(each.resolve().is_relative_to(journal.parent) or each in own_targets for _, each in moves):
        return
    changed = []
    for (source, target), each in zip(moves, listed, strict=True):
        expected = (each.old_version, each.new_version) if source.exists() else (each.new_version,)
        if _version(target) not in expected:
            changed.append(target)
    if not changed:
        _rename_all(journal, listed)
        return
    # The user's changes since the kill are respected. If they leave a mix of two saves, the journal's `old`
    # folder has the only complete one, so it is kept.
    is_mix = _is_half_done(journal) and listed[0].size is None and any(each.old_version for each in listed)
    is_kept = is_mix and not all(each.exists() for each in changed) and any(journal.glob("old/*"))
    if is_kept:
        (journal / "old").rename(kept := journal.with_suffix(".earlier"))
    _delete(journal)
    if is_kept:
        warnings.warn(
            f"files were taken from {journal.parent} after a save was killed halfway, so they are from two "
            f"saves. Those that the killed save was to replace are kept in {kept}",
            stacklevel=1,
        )
