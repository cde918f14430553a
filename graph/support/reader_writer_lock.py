"""A reader-writer lock that is fair, re-entrant, and never left held by Ctrl-C or by a fork.

The standard library has none, and those on PyPI are built on `Condition`, which a KeyboardInterrupt can
leave halfway. Here the whole state is one dictionary of requests, and releasing is one deletion from it. The
lock needs no mutex while only one thread wants it, which matters since every run with state takes it.
"""

import contextlib
import functools
import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from threading import Lock, get_ident
from types import CodeType
from typing import Any, TypeAlias, TypeVar

from oarlock.graph.support.locks import at_fork, new_lock

Result = TypeVar("Result")
Caller = TypeVar("Caller", bound=Callable[..., Any])
# The thread, whether it wants to write, and an object that makes the request unique. For a `with` block that
# object is its ticket: a plain lock that is held until the block ends. This is a plain tuple since every run
# makes one.
_Request: TypeAlias = tuple[int, bool, Any]
# A waiting thread looks again this often. Otherwise a signal that came just before its wait would not be
# handled until the end, and Ctrl-C could keep another thread from waking it.
PATIENCE = 0.1

# A fork gives up on a writer that has been in Python for this long, since it may be waiting for the thread
# that forks.
_MOST_SECONDS_BEFORE_A_FORK = 10


class ReaderWriterLock:
    """Any number of readers hold it, or one writer. Requests are granted in order of arrival.

    A thread that holds it, or whose wait a signal handler has interrupted, may ask again. That request waits
    only for the holders, as the rest of the queue may be waiting for this thread. If two readers both ask to
    write, one writes while the other waits, although the other has not released its read lock.
    """

    def __init__(self) -> None:
        # In order of arrival, with whether each is granted. None means that its thread has yet to look at the
        # others, and may find none, so they treat it as granted.
        self._requests: dict[_Request, bool | None] = {}
        self._mutex = new_lock()
        # Each waiting thread sleeps on one of these.
        self._bells: list[Lock] = []
        with _registry_lock:
            _registry.add(self)

    def call(self, is_writer: bool, work: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `work(*arguments)`, which is called with the lock held."""
        requests = self._requests
        if requests and self._is_held(is_writer):
            return work(*arguments)
        request = (get_ident(), is_writer, object())
        try:
            requests[request] = None
            if len(requests) == 1:
                requests[request] = True
            else:
                self._wait(request)
            return work(*arguments)
        finally:
            del requests[request]
            if self._bells:
                self._wake()

    def reading(self, gives_up: Callable[[], bool] | None = None) -> AbstractContextManager[None]:
        """Holds it as a reader for a `with` block. If the wait `gives_up`, the block runs without it."""
        return nullcontext() if self._is_held(False) else _Reading(self, gives_up)

    @property
    def is_wanted_by_this_thread(self) -> bool:
        """Whether this thread holds it or is waiting for it."""
        return get_ident() in [each[0] for each in self._live_requests()]

    def _live_requests(self) -> dict[_Request, bool | None]:
        for each in self._requests.copy():
            if _is_block(each) and not each[2].locked():
                self._requests.pop(each, None)
        return self._requests.copy()

    def _is_held(self, as_writer: bool) -> bool:
        """By this thread. It avoids the mutex, which a signal handler that waits for this thread may have."""
        thread, requests = get_ident(), self._live_requests()
        return any([each[0] == thread and requests[each] and each[1] >= as_writer for each in requests])

    def _wait(self, request: _Request, gives_up: Callable[[], bool] | None = None) -> None:
        self._requests[request] = False
        if self._grant_or_find_blocker(request) is None:
            return
        bell = Lock()
        while True:
            # The bell is listed before the look, so that a release between the two is not missed.
            if bell.acquire(blocking=False):
                self._bells.append(bell)
            if (blocker := self._grant_or_find_blocker(request)) is None or (gives_up and gives_up()):
                return
            # The end of a `with` block wakes nobody.
            if bell.acquire(timeout=0.0005 if _is_block(blocker) else PATIENCE):
                bell.release()

    def _wake(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._bells.pop().release()

    def _grant_or_find_blocker(self, request: _Request) -> "_Request | None":
        """Grants the request, or returns one that it must wait for."""
        thread, is_writer, *_ = request
        with self._mutex:
            requests = self._live_requests()
            order = list(requests)
            earlier = order[: order.index(request)]
            blockers = [other for other in order if requests[other] is not False]
            if thread not in [other[0] for other in earlier]:
                blockers += earlier
            elif is_writer:
                upgrading = {other[0] for other in order if other[1] and requests[other] is False}
                blockers = [other for other in blockers if other[1] or other[0] not in upgrading]
            for other in reversed(blockers):
                if other[0] != thread and (is_writer or other[1]):
                    return other
            self._requests[request] = True
            return None


def _is_block(request: _Request) -> bool:
    return type(request[2]) is not object


class _Reading:
    """Holds the lock as a reader for a `with` block.

    Ctrl-C can stop an `__exit__` that is written in Python before its first line. So leaving the block only
    releases the ticket, in C, and the request stays listed until another request finds its ticket released.
    """

    def __init__(self, lock: ReaderWriterLock, gives_up: Callable[[], bool] | None) -> None:
        self._lock, self._gives_up, self._ticket = lock, gives_up, Lock()
        self._ticket.acquire()

    def __enter__(self) -> None:
        request = (get_ident(), False, self._ticket)
        try:
            self._lock._wait(request, self._gives_up)
        except BaseException:
            self._ticket.release()
            raise

    __exit__: Any = property(operator.attrgetter("_ticket.__exit__"))


_registry: "weakref.WeakSet[ReaderWriterLock]" = weakref.WeakSet()
_registry_lock = new_lock()
_forking = threading.local()
_native_callers: set[CodeType] = set()


def runs_native_code(function: Caller) -> Caller:
    """Marks a function that calls compiled code, which may write state but never waits for another thread.

    A fork waits without a limit for a writer whose innermost Python frame is that function's. A signal
    handler that the compiled code calls has a frame of its own.
    """
    _native_callers.add(function.__code__)
    return function


def _has_native_writer(lock: ReaderWriterLock) -> bool:
    # Keeping the frames themselves would keep this one, and all that they hold, alive in a cycle.
    running = {thread: frame.f_code for thread, frame in sys._current_frames().items()}
    return any(
        is_writer and running.get(thread) in _native_callers for thread, is_writer, _ in lock._live_requests()
    )


def _before_fork() -> None:
    """Waits for all writers, so that the child inherits no write that is half done."""
    deadline = time.monotonic() + _MOST_SECONDS_BEFORE_A_FORK

    def gives_up(lock: ReaderWriterLock) -> bool:
        nonlocal deadline
        if _has_native_writer(lock):
            deadline = time.monotonic() + _MOST_SECONDS_BEFORE_A_FORK
        return time.monotonic() > deadline

    _forking.held = held = []
    with _registry_lock:
        locks = list(_registry)
    for lock in locks:
        (reading := lock.reading(functools.partial(gives_up, lock))).__enter__()
        held.append(reading)


def _after_fork() -> None:
    for reading in vars(_forking).pop("held", []):
        reading.__exit__(None, None, None)


def _after_fork_in_child() -> None:
    """The child has only the thread that forked, so no other thread's request will ever end."""
    for lock in _registry:
        for request in [each for each in lock._requests if each[0] != get_ident()]:
            del lock._requests[request]
    _after_fork()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
