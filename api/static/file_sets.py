"""Replacing several files in one step, and reading several files as they were at one moment.

A save writes its files into a hidden journal folder, as `new/0`, `new/1` and so on. Then it takes the
folder's lock and does this:

1. It makes a hard link `old/i` to each file that is to be replaced, and points the link `current` at `old`.
2. It lists the files in `targets`, and replaces each by a link to `current/i`, which has the same contents.
3. It points `current` at `new`. This one rename changes all the files, for every program that reads them.
4. It moves the files that the links lead to into the links' places, and deletes the journal.

Where links cannot be made, writing `targets` commits the save, and step 4 moves the new files in one by one.
If the process is killed, the next save or load in the folder does step 4.
"""

import contextlib
import errno
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from oarlock.graph.files.replacing import (
    Pieces,
    flush_folder,
    lock,
    replace_file,
    saving_to,
    unlock,
    write_replacement,
)
from oarlock.kernels.interrupts import uninterrupted

Result = TypeVar("Result")

_JOURNAL, _LOCK = ".oarlock-*.saving", ".oarlock-lock"
_MOST_ATTEMPTS = 100
_thread = threading.local()


def replace_files(folder: Path, files: Mapping[Path, Pieces]) -> None:
    """Whenever this stops, the paths hold all their old contents or all their new. They are in `folder`.

    Of two new files, the second appears last. As in `replace_file`, links and permissions are kept.
    """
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
            for index, (path, pieces) in enumerate(files.items()):
                with saving_to(path), open(journal / "new" / str(index), "xb") as file:
                    write_replacement(file, pieces, path)
            flush_folder(journal / "new")
            with _locked(folder) as is_exclusive:
                _finish_abandoned(folder, targets := _targets(files))
                try:
                    with saving_to(folder):
                        _commit(journal, targets, may_link=is_exclusive)
                finally:
                    _finish(journal, targets, is_own=True)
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
        return {path: (_identity(path), _identity(path, follow_links=False)) for path in listed}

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
    """Does nothing in a folder that cannot be written."""
    with contextlib.suppress(OSError):
        if (folder / _LOCK).is_file():
            with _locked(folder):
                _finish_abandoned(folder.resolve())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Keeps other threads and processes out of the folder's journals. Gives False if there are no locks."""
    if getattr(_thread, "is_holding", False):
        raise RuntimeError("a signal handler cannot save or load while the save that it interrupted renames")
    path = folder / _LOCK
    while True:
        with open(path, "ab") as file:
            is_exclusive = lock(file, wait=True)
            with uninterrupted():
                # Each holder deletes the file, so one that this has waited for no longer counts.
                if is_exclusive and _identity(path)[:1] != [os.fstat(file.fileno()).st_ino]:
                    unlock(file)
                    continue
                _thread.is_holding = True
                try:
                    yield is_exclusive
                finally:
                    _thread.is_holding = False
                    if not is_exclusive:  # Windows deletes no open file.
                        file.close()
                    # A file that stays tells loaders of an unfinished save, which spares them a search.
                    with contextlib.suppress(OSError):
                        if not any(folder.glob(f"{_JOURNAL}/targets")):
                            path.unlink()
                    if is_exclusive:
                        unlock(file)
                return


def _identity(path: Path, follow_links: bool = True) -> list[int]:
    """Changes whenever the file does. It is empty if there is no file."""
    try:
        status = path.stat(follow_symlinks=follow_links)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _version(path: Path) -> list[int]:
    """Its identity less the inode, which some file systems do not keep from one mount to the next."""
    return _identity(path)[1:]


def _destination(path: Path) -> Path | None:
    """Where a link leads, in one step. It is None for anything else."""
    try:
        return path.parent / path.readlink()
    except OSError:
        return None


def _is_entry(destination: Path) -> bool:
    """Whether a link that leads there was made by a save."""
    return destination.match(f"{_JOURNAL}/current/*")


def _targets(paths: Iterable[Path]) -> list[Path]:
    """The files to replace. The user's links are followed, but not those that a save has made."""
    targets: dict[Path, Path] = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # This raises for a loop of links.
        if path.exists() and not path.is_file():
            raise FileExistsError(f"cannot save {path}: a folder or a special file has that name")
        target = path.parent.resolve() / path.name
        while (destination := _destination(target)) is not None and not _is_entry(destination):
            target = destination.parent.resolve() / destination.name
        if targets.setdefault(target, path) != path:
            raise ValueError(f"cannot save both {targets[target]} and {path}, since they are one file")
    return list(targets)


def _commit(journal: Path, targets: Sequence[Path], may_link: bool) -> None:
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
    # A script that looks for its latest checkpoint must not find a link that leads nowhere yet.
    is_new_pair = len(targets) <= 2 and not any(target.exists() for target in targets)
    has_links = may_link and not is_new_pair and _keep_old_files(journal, targets)
    listed = [[os.path.relpath(target, journal.parent), _version(target)] for target in targets]
    replace_file(journal / "targets", [json.dumps(listed).encode()])
    if has_links:
        for index, target in enumerate(targets):
            _link(journal, target, os.path.relpath(journal / "current" / str(index), target.parent))
        _flush_folders(targets)
        _link(journal, journal / "current", "new")
        flush_folder(journal)


def _keep_old_files(journal: Path, targets: Sequence[Path]) -> bool:
    """Step 1. It is False if a file is on another disk than the journal, or links cannot be made."""
    try:
        if any(target.parent.stat().st_dev != journal.stat().st_dev for target in targets):
            return False
        (journal / "old").mkdir()
        for index, target in enumerate(targets):
            if target.exists():
                os.link(target.resolve(), journal / "old" / str(index))
        flush_folder(journal / "old")
        os.symlink("old", journal / "current", target_is_directory=True)
    except OSError:
        return False
    return True


def _link(journal: Path, path: Path, destination: str) -> None:
    os.symlink(destination, journal / "link")
    os.replace(journal / "link", path)


def _flush_folders(files: Iterable[Path]) -> None:
    for folder in {file.parent for file in files}:
        flush_folder(folder)


def _finish_abandoned(folder: Path, own_targets: Sequence[Path] = ()) -> None:
    """The caller holds the folder's lock, so a journal that lists its targets has lost its process."""
    for journal in folder.glob(_JOURNAL):
        with contextlib.suppress(OSError, ValueError, TypeError):
            if journal.is_symlink() or (journal / "owner").is_symlink():
                continue
            if (journal / "targets").exists():
                _finish(journal, own_targets)
                continue
            with open(journal / "owner", "ab") as owner:
                if lock(owner):
                    shutil.rmtree(journal)


def _finish(journal: Path, own_targets: Sequence[Path], is_own: bool = False) -> None:
    """Step 4. A journal may have come with a download, so it changes only its folder and `own_targets`."""
    try:
        listed = json.loads((journal / "targets").read_bytes())
    except FileNotFoundError:
        return
    folder, has_links = journal.parent, (journal / "current").is_symlink()
    targets = [Path(os.path.normpath(folder / name)) for name, _ in listed]
    sources = (journal / ("current" if has_links else "new")).resolve()
    is_safe = all(each.parent.resolve().is_relative_to(folder) or each in own_targets for each in targets)
    if not is_safe or sources.parent != journal:
        return
    if has_links:
        # The links are looked for, since a script may have renamed one after the kill.
        for path in [path for parent in {each.parent for each in targets} for path in parent.iterdir()]:
            entry = _destination(path)
            if entry is not None and _is_entry(entry) and entry.parent.parent.name == journal.name:
                if (sources / entry.name).exists():
                    os.replace(sources / entry.name, path)
                else:
                    path.unlink()
    else:
        for index, (target, (_, version)) in enumerate(zip(targets, listed, strict=True)):
            # A file that something else has written since the kill is newer than ours.
            if is_own or _version(target) == version:
                _move(sources / str(index), target)
    _flush_folders(targets)
    (journal / "targets").unlink(missing_ok=True)
    shutil.rmtree(journal, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except FileNotFoundError:
        pass  # Without locks, another process may have moved it.
    except OSError as error:
        if error.errno != errno.EXDEV or target.is_symlink():
            raise
        replace_file(target, [source.read_bytes()])
