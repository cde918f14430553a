"""The arenas of compiled runs, which wait here for the next run. Large ones are freed once they lie unused.

A run pops an arena from its pool and appends it afterwards. Both are atomic.
"""

import _thread
import contextlib
import time
import weakref

import numpy as np

from oarlock.graph.locks import at_fork, new_lock
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu.memory import aligned_bytes

_MOST_KEPT_BYTES = 8 * 2**20
_SECONDS_BETWEEN_SWEEPS = 5.0
# A sweep leaves this in the error slot, which every run clears.
_UNUSED = -2

# Each pool is for sizes up to four times the last one's, so small runs keep no large arena alive.
_pools: list[list[HostArray]] = [[] for _ in range(32)]
# All large arenas, leased or idle. A thread sweeps for as long as there are any.
_large: "weakref.WeakValueDictionary[int, HostArray]" = weakref.WeakValueDictionary()
_sweepers: list[int] = []
_lock = new_lock()


def pool_for(size: int) -> list[HostArray]:
    return _pools[(((size - 1) // _MOST_KEPT_BYTES).bit_length() + 1) // 2]


def lease(pool: list[HostArray], size: int) -> HostArray:
    """At least `size` bytes, which are the caller's until it appends them to `pool`."""
    try:
        arena = pool.pop()
    except IndexError:
        return _new(size)
    if len(arena) >= size:
        return arena
    del arena
    return _new(size)


def _new(size: int) -> HostArray:
    arena = aligned_bytes(size)
    if size > _MOST_KEPT_BYTES:
        # Without a thread, as at shutdown, the arena merely stays.
        with _lock, contextlib.suppress(RuntimeError):
            _large[id(arena)] = arena
            if not _sweepers:
                _sweepers.append(_thread.start_new_thread(_keep_sweeping, ()))
    return arena


def free_idle() -> bool:
    """Says whether there was a large arena to free."""
    had_any = any(_pools[1:])
    for pool in _pools[1:]:
        pool.clear()
    return had_any


def sweep() -> None:
    """Frees the large arenas that no run has used since the last sweep."""
    for pool in _pools[1:]:
        used = []
        with contextlib.suppress(IndexError):
            while True:
                slot = (arena := pool.pop())[:8].view(np.int64)
                if slot[0] != _UNUSED:
                    slot[0] = _UNUSED
                    used.append(arena)
        pool[:0] = used[::-1]


def _keep_sweeping() -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_SWEEPS)
        sweep()
        with _lock:
            if not _large:
                _sweepers.clear()
                return


def _forget_in_child() -> None:
    _sweepers.clear()
    _large.clear()
    free_idle()


at_fork(after_in_child=_forget_in_child)
