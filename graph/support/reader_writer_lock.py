"""A reader-writer lock that is fair, re-entrant, and never left held by Ctrl-C or by a fork.

The standard library has none, and those on PyPI are built on `Condition`, which a KeyboardInterrupt can
leave halfway. Here each request holds a plain lock of its own, its ticket, in a `with` statement. Others wait
by acquiring that ticket, so however the request ends, Python itself wakes them.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from threading import Lock, get_ident
from typing import Any, TypeAlias, TypeVar

from oarlock.graph.support.locks import at_fork, new_lock

Result = TypeVar("Result")
# The thread, whether it wants to write, and its ticket. This is a plain tuple since every run makes one.
_Request: TypeAlias = "tuple[int, bool, Lock]"

# A fork gives up waiting after this long, since the writer may be waiting for the thread that forks.
_MOST_SECONDS_BEFORE_A_FORK = 10


def wait_briefly_for(ticket: Lock) -> None:
    """Returns when the ticket is released, or after 0.1 s. The caller then looks again.

    Without the limit, a signal that came just before the wait would not be handled until its end.
    """
    if ticket.acquire(timeout=0.1):
        ticket.release()


class ReaderWriterLock:
    """Any number of readers hold it, or one writer. Requests are granted in order of arrival.

    A thread that holds it, or whose wait a signal handler has interrupted, may ask again. That request waits
    only for the holders, as the rest of the queue may be waiting for this thread. If two readers both ask to
    write, one writes while the other waits, although the other has not released its read lock.
    """

    def __init__(self) -> None:
        # In order of arrival, with whether each is granted. Entries are added and granted under the mutex.
        self._requests: dict[_Request, bool] = {}
        self._mutex = new_lock()
        with _registry_lock:
            _registry.add(self)

    def call(self, is_writer: bool, work: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `work(*arguments)`, which is called with the lock held."""
        if self._requests and self._is_held(is_writer):
            return work(*arguments)
        request = (get_ident(), is_writer, ticket := Lock())
        with ticket:
            try:
                with self._mutex:
                    self._requests[request] = is_granted = not self._requests
                if not is_granted:
                    self._wait(request)
                return work(*arguments)
            finally:
                self._requests.pop(request, None)

    @contextlib.contextmanager
    def reading(self, deadline: float = math.inf) -> Iterator[None]:
        """Holds it as a reader for a `with` block. After the `deadline` the block is entered without it."""
        if self._is_held(False):
            yield
            return
        request = (get_ident(), False, ticket := Lock())
        with ticket:
            try:
                with self._mutex:
                    self._requests[request] = False
                self._wait(request, deadline)
                yield
            finally:
                self._requests.pop(request, None)

    def _is_held(self, as_writer: bool) -> bool:
        """By this thread. It avoids the mutex, which a signal handler that waits for this thread may have."""
        thread, requests = get_ident(), self._requests.copy()
        return any([each[0] == thread and requests[each] and each[1] >= as_writer for each in requests])

    def _wait(self, request: _Request, deadline: float = math.inf) -> None:
        while (ticket := self._grant_or_find_blocker(request)) is not None and time.monotonic() < deadline:
            wait_briefly_for(ticket)

    def _grant_or_find_blocker(self, request: _Request) -> "Lock | None":
        """Grants the request, or returns the ticket of one that it must wait for."""
        thread, is_writer, _ = request
        with self._mutex:
            requests = self._requests.copy()
            order = list(requests)
            earlier = order[: order.index(request)]
            blockers = [other for other in order if requests[other]]
            if thread not in [other[0] for other in earlier]:
                blockers += earlier
            elif is_writer:
                upgrading = {other[0] for other in order if other[1] and not requests[other]}
                blockers = [other for other in blockers if other[1] or other[0] not in upgrading]
            for other_thread, other_is_writer, ticket in reversed(blockers):
                if other_thread != thread and (is_writer or other_is_writer):
                    return ticket
            self._requests[request] = True
            return None


_registry: "weakref.WeakSet[ReaderWriterLock]" = weakref.WeakSet()
_registry_lock = new_lock()
_forking = threading.local()


def _before_fork() -> None:
    """Waits for all writers, so that the child inherits no write that is half done."""
    deadline = time.monotonic() + _MOST_SECONDS_BEFORE_A_FORK
    _forking.held = held = contextlib.ExitStack()
    with _registry_lock:
        locks = list(_registry)
    for lock in locks:
        held.enter_context(lock.reading(deadline))


def _after_fork() -> None:
    vars(_forking).pop("held").close()


def _after_fork_in_child() -> None:
    """The child has only the thread that forked, so no other thread's request will ever end."""
    for lock in _registry:
        for request in [each for each in lock._requests if each[0] != get_ident()]:
            del lock._requests[request]
    _after_fork()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
