"""The arenas of compiled runs, which wait here for the next run. Large ones are freed once they lie unused.

A run pops an arena from its pool and appends it afterwards. Both are atomic.
"""

import contextlib
import weakref

import numpy as np

from oarlock.graph.support.locks import at_fork
from oarlock.kernels import sweeper
from oarlock.kernels.aligned_memory import aligned_bytes
from oarlock.kernels.context import HostArray

_MOST_KEPT_BYTES = 8 * 2**20
# A sweep writes this to an idle arena's error slot. Every run clears the slot, so it marks an unused arena.
_UNUSED = -2

# Each pool is for sizes up to four times the last one's, so small runs keep no large arena alive.
_pools: list[list[HostArray]] = [[] for _ in range(32)]
# All large arenas, leased or idle.
_large: "weakref.WeakValueDictionary[int, HostArray]" = weakref.WeakValueDictionary()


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
        _large[id(arena)] = arena
        sweeper.keep_calling(sweep)
    return arena


def free_idle() -> None:
    for pool in _pools[1:]:
        pool.clear()


def sweep() -> bool:
    """Frees the large arenas that no run has used since the last sweep, and says whether any are left."""
    for pool in _pools[1:]:
        used = []
        with contextlib.suppress(IndexError):
            while True:
                slot = (arena := pool.pop())[:8].view(np.int64)
                if slot[0] != _UNUSED:
                    slot[0] = _UNUSED
                    used.append(arena)
        pool[:0] = used[::-1]
    return bool(_large)


def _forget_in_child() -> None:
    _large.clear()
    free_idle()


at_fork(after_in_child=_forget_in_child)
