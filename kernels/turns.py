"""Runs that share state take turns, in the order in which they arrive.

Runs that only read it, or that have none in common, go side by side. A run inside another one on the same
thread, from a kernel or a signal handler, shares its turn: a turn of its own could wait for ever.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from threading import get_ident
from typing import NamedTuple, TypeVar

from oarlock.graph.locks import at_fork

Given = TypeVar("Given")
Result = TypeVar("Result")

# A waiting thread looks again this often, in case an interrupt has kept another from waking it.
_PATIENCE = 0.1
_MOST_SECONDS_BEFORE_A_FORK = 10


class Claim(NamedTuple):
    """The state that a run reads or writes, and the part that it writes. None uses all there is."""

    used: frozenset[Hashable] | None
    written: frozenset[Hashable]

    def disturbs(self, other: "Claim") -> bool:
        return bool(self.written) and (other.used is None or not self.written.isdisjoint(other.used))


# By thread, in order of arrival: the runs that are under way or waiting. No lock guards these two, since each
# change and each copy is one step under the GIL. `cpu.shortcut` takes a turn in compiled code when
# the queue is empty.
queue: dict[int, Claim] = {}
sleepers: dict[int, threading.Lock] = {}


def in_turn(claim: Claim, work: Callable[[Given], Result], given: Given) -> Result:
    """`work(given)`, once every earlier run that it would disturb, or be disturbed by, is over."""
    if (thread := get_ident()) in queue:
        _wait(thread, queue[thread])  # A signal may have come while the outer run was waiting.
        return work(given)
    try:
        is_crowded = True if queue else False  # noqa: SIM210 (a call would let another thread in)
        queue[thread] = claim
        if is_crowded:
            _wait(thread, claim)
        return work(given)
    finally:
        del queue[thread]
        if sleepers:
            wake()


@contextlib.contextmanager
def turn(claim: Claim) -> Iterator[None]:
    """The same for a `with` block, where a microsecond does not matter."""
    if (thread := get_ident()) in queue:
        _wait(thread, queue[thread])
        yield
        return
    try:
        queue[thread] = claim
        _wait(thread, claim)
        yield
    finally:
        del queue[thread]
        wake()


def _must_wait(thread: int, claim: Claim) -> bool:
    for other, earlier in queue.copy().items():
        if other == thread:
            break
        if (earlier.written or claim.written) and (earlier.disturbs(claim) or claim.disturbs(earlier)):
            return True
    return False


def _wait(thread: int, claim: Claim, deadline: float = math.inf) -> None:
    if not _must_wait(thread, claim):
        return
    bell = threading.Lock()
    try:
        sleepers[thread] = bell
        while _must_wait(thread, claim) and time.monotonic() < deadline:
            bell.acquire(timeout=_PATIENCE)
    finally:
        sleepers.pop(thread, None)  # A signal handler's wait inside this one may have removed it.


def wake() -> None:
    for thread, bell in sleepers.copy().items():
        if (claim := queue.get(thread)) is not None and not _must_wait(thread, claim):
            with contextlib.suppress(RuntimeError):  # It is awake.
                bell.release()


_FORK = Claim(None, frozenset())


def _before_fork() -> None:
    """A child must get the state of whole steps. The deadline is for a step that waits for this thread."""
    if queue.setdefault(thread := get_ident(), _FORK) is _FORK:
        _wait(thread, _FORK, time.monotonic() + _MOST_SECONDS_BEFORE_A_FORK)


def _after_fork() -> None:
    if queue.get(thread := get_ident()) is _FORK:
        del queue[thread]
        wake()


def _after_fork_in_child() -> None:
    for table in (queue, sleepers):
        for thread in table.keys() - {get_ident()}:
            del table[thread]
    _after_fork()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
