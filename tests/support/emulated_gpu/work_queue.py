"""Work that the host has queued. It runs as late as CUDA allows, so that a missing wait shows."""

import collections
import ctypes
import gc
import threading
import weakref

# A driver's queue is about this long, and a launch waits once it is full.
MOST_QUEUED = 1024


class WorkQueue:
    """One queue serves all streams, since the back end's own work all goes to one."""

    def __init__(self):
        self._work, self._lock = collections.deque(), threading.RLock()
        self._recently_used, self._watched = [], set()
        self.queued = self.finished = 0

    def add(self, work):
        with self._lock:
            self._work.append(work)
            self.queued += 1
        if len(self._work) > MOST_QUEUED:
            self.finish()

    def finish(self):
        with self._lock:
            # A finalizer would start the next piece of work in the middle of this one.
            collects = gc.isenabled()
            gc.disable()
            done, self._recently_used = self._recently_used, []
            try:
                while self._work:
                    done.append(self._work.popleft())
                    done[-1]()
            except BaseException:
                self._work.clear()
                raise
            finally:
                self.finished = self.queued
                if collects:
                    gc.enable()

    def address_of(self, memory):
        """As in CuPy's pool, dropped memory stays valid for the work queued so far. Then it is spoilt."""
        owner = memory.base if hasattr(memory.base, "ctypes") else memory
        # Dropping it must finish the queue, so that is put off.
        self._recently_used.append(owner)
        if owner.flags.owndata and (address := owner.ctypes.data) not in self._watched:
            self._watched.add(address)
            weakref.finalize(owner, self._free, address, owner.nbytes).atexit = False
        return memory.ctypes.data

    def _free(self, address, size):
        self.finish()
        self._watched.discard(address)
        ctypes.memset(address, 0xFF, size)


QUEUE = WorkQueue()
