"""How many threads a compiled run on the CPU uses."""

import ctypes
import math
import operator
import os
from collections.abc import Iterator

from oarlock.graph.support.locks import at_fork

MOST_THREADS = 1024


class ThreadSetting:
    """`count` is 0 until it is first needed, so a process may still change its affinity after the import."""

    def __init__(self) -> None:
        self.count = 0
        self.is_set = False
        self.sharing_processes = 1


THREADS = ThreadSetting()
# Goes up when the count changes, and in a forked child, which has no workers yet. Either ends the fast paths
# that were made before, so compiled code reads it.
GENERATION = ctypes.c_int64()


def get_num_threads() -> int:
    """How many threads a compiled run on the CPU may use, counting the one that calls `run`.

    It is the first of these that is given: `set_num_threads`, OMP_NUM_THREADS, and the cores that the CPU
    affinity and the cgroup's quota allow.
    """
    if not THREADS.count:
        default = _from_environment() or max(1, usable_cores() // THREADS.sharing_processes)
        THREADS.count = THREADS.count or min(default, MOST_THREADS)
    return THREADS.count


def set_num_threads(count: int) -> None:
    """Applies to every later run, unless its executor has `num_threads`. Long sums may round differently."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"the number of threads must be an integer, but it is {type(count).__name__}")
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, but it is {count}")
    THREADS.is_set = True
    _change(operator.index(count))


def share_cores(processes: int) -> None:
    """Divides the default count among processes that use the same cores. A count that was set stays."""
    THREADS.sharing_processes = max(1, processes)
    forget_default()


def forget_default() -> None:
    """The next run works out the default again."""
    if not THREADS.is_set:
        _change(0)


# A pool's worker often narrows its affinity before it runs anything.
at_fork(after_in_child=forget_default)


def _change(count: int) -> None:
    if count != THREADS.count:
        THREADS.count = count
        GENERATION.value += 1


def _from_environment() -> int:
    # OpenMP takes a list, with a count for each level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(requested) if requested.isdecimal() else 0


def usable_cores(process_folder: str = "/proc/self") -> int:
    """A quota is rounded down: threads that use it up are all stopped for the rest of its period."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota(process_folder))))


def cpu_quota(process_folder: str = "/proc/self") -> float:
    """In cores: the least that the process's control group, or any group above it, allows."""
    return min((_quota(folder) for folder in _group_folders(process_folder)), default=math.inf)


def _group_folders(process_folder: str) -> Iterator[str]:
    groups = {}
    for line in _read(f"{process_folder}/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = path
    for line in _read(f"{process_folder}/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or not system or system[0] not in groups:
            continue
        if system[0] == "cgroup" and "cpu" not in system[-1].split(","):
            continue
        # A container sees only the part of the tree below `root`. Its own group may lie outside that.
        root, folder = (field.replace("\\040", " ") for field in mount[3:5])
        names = os.path.relpath(groups[system[0]] or "/", root).split("/")
        for depth in range(1 if names[0] in (".", "..") else len(names) + 1):
            yield os.path.join(folder, *names[:depth])


def _quota(folder: str) -> float:
    text = _read(f"{folder}/cpu.max") or " ".join(
        _read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")
    )
    try:
        quota, period = map(int, text.split())
    except ValueError:  # No such files, or "max".
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
