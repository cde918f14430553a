"""What a run holds while it calls a user's function, which may wait for a run in another thread.

A turn would stop that other run. A reservation stops only writers of the state that its own run will write,
one of whose updates would otherwise be lost. `turns` makes and ends reservations.
"""

import threading
import time
from collections.abc import Callable, Collection, Hashable

from oarlock.graph.support.locks import new_lock

# A function that keeps a reservation for this long is taken to be waiting for the thread that waits for it.
_MOST_SECONDS = 60
# A waiting thread looks again this often, in case an interrupt has kept the holder from waking it.
_PATIENCE = 0.1

# In order of arrival, with those that are still waiting to be granted.
listed: dict[int, "Reservation"] = {}
_granting = new_lock()


class Reservation:
    def __init__(self, written: frozenset[Hashable]) -> None:
        self.thread, self.written, self.is_granted = threading.get_ident(), written, False
        # Called before other state is written, so that the run can keep the values that it began with.
        self.before_write: Callable[[Collection[Hashable]], None] | None = None
        # Whether the run has read its state, and has yet to come to its writes.
        self.is_computing = False
        # Released when the reservation ends.
        self.ended = threading.Lock()
        self.ended.acquire()

    def wait(self) -> None:
        """Returns once no other thread has reserved any of the same state, or has asked for it earlier."""
        last, since = None, 0.0
        while True:
            with _granting:
                if (holder := self._in_the_way()) is None:
                    self.is_granted = True
                    return
            if holder is not last or not holder.is_granted:
                last, since = holder, time.monotonic()
            elif time.monotonic() - since > _MOST_SECONDS:
                raise TimeoutError(
                    f"a py_func in another thread has not returned for {_MOST_SECONDS} s, and its program "
                    "writes state that is to be written here too. It cannot wait for such a write, since one "
                    "of the two would be lost; give each thread a scope of its own"
                )
            if holder.ended.acquire(timeout=_PATIENCE):
                holder.ended.release()

    def _in_the_way(self) -> "Reservation | None":
        others = list(listed.values())
        earlier = others[: others.index(self)]
        # Others may be waiting for this thread's outer reservation, so an inner one passes them.
        waiting = [] if any(each.thread == self.thread for each in earlier) else earlier
        for other in (*(each for each in others if each.is_granted), *waiting):
            if other.thread != self.thread and not other.written.isdisjoint(self.written):
                return other
        return None


def allow_write(written: frozenset[Hashable]) -> bool:
    """For a thread that has its turn: whether it may write now. If not, it must reserve the state first."""
    thread, reservations = threading.get_ident(), list(listed.values())
    meeting = [each for each in reservations if not written.isdisjoint(each.written)]
    own = [each for each in meeting if each.thread == thread]
    if any(each.is_computing for each in own):
        raise RuntimeError(
            "a py_func cannot write state, or draw from the random state, that its own program writes too, "
            "since one of the two writes would be lost; return the value and assign it, or use another scope"
        )
    if len(meeting) > len(own) and not any(each.is_granted and written <= each.written for each in own):
        return False
    for each in reservations:
        if each.before_write is not None and (keys := written - each.written):
            each.before_write(keys)
    return True
