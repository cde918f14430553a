"""Fork-safe locks. A child has only the thread that forked, so it must find none held by another."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Computed = TypeVar("Computed")

# No fork happens while another thread holds this. It is for work that a child could not take up halfway:
# compiling, and importing a back end.
FORK_LOCK = threading.RLock()

_held_over_forks = [FORK_LOCK]
_freed_in_children: "weakref.WeakSet[Any]" = weakref.WeakSet()
_forking = threading.local()


def new_lock() -> "threading.RLock":
    """A re-entrant lock that is free in a child. What it guards must be sound after every statement."""
    lock = threading.RLock()
    _freed_in_children.add(lock)
    return lock


def hold_over_forks(lock: "threading.RLock") -> None:
    """A fork will wait for this lock too, after `FORK_LOCK`."""
    _held_over_forks.append(lock)


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is one. Later `before` hooks run first, and the others last."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def _acquire() -> None:
    _forking.held = held = []
    # The list may grow while this waits for an import.
    for lock in _held_over_forks:
        lock.acquire()
        held.append(lock)


def _release() -> None:
    for lock in reversed(vars(_forking).pop("held", [])):
        lock.release()


def _release_in_child() -> None:
    _release()
    for lock in list(_freed_in_children):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release_in_child)


class cached_property(Generic[Computed]):
    """Like `functools.cached_property`, without the lock that a child may find held in Python 3.11."""

    def __init__(self, compute: Callable[[Any], Computed]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Computed:
        if instance is None:
            return self  # type: ignore[return-value]
        first: Computed = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return first
