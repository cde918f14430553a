"""Runs that share state take turns, in the order in which they arrive.

Runs that only read it, or that have none in common, go side by side. A run inside another one on the same
thread, from a kernel or a signal handler, keeps the outer one's place: from the back it could wait for ever.

A run that calls a user's function has no turn while it does, since the function may wait for another thread's
run. It has a `Reservation` instead.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from threading import get_ident
from typing import NamedTuple, TypeVar

from oarlock.graph.support.locks import at_fork
from oarlock.kernels import reservations
from oarlock.kernels.reservations import Reservation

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

    def joined_with(self, other: "Claim") -> "Claim":
        used = None if self.used is None or other.used is None else self.used | other.used
        return Claim(used, self.written | other.written)


_NOTHING = Claim(frozenset(), frozenset())

# By thread, in order of arrival: the runs that are under way or waiting. No lock guards these two, since each
# change and each copy is one step under the GIL. `cpu.shortcut` takes a turn in compiled code when
# the queue is empty, so each reservation keeps an entry there too, under a negative number.
queue: dict[int, Claim] = {}
sleepers: dict[int, threading.Lock] = {}


def in_turn(claim: Claim, work: Callable[[Given], Result], given: Given) -> Result:
    """`work(given)`, once every earlier run that it would disturb, or be disturbed by, is over."""
    if (thread := get_ident()) not in queue:
        try:
            is_crowded = True if queue else False  # noqa: SIM210 (a call would let another thread in)
            queue[thread] = claim
            if is_crowded:
                _wait(thread, claim)
            if not reservations.listed or reservations.allow_write(claim.written):
                return work(given)
        finally:
            del queue[thread]
            if sleepers:
                wake()
        return with_reservation(claim.written, lambda _: in_turn(claim, work, given))
    with turn(claim):
        return work(given)


@contextlib.contextmanager
def turn(claim: Claim) -> Iterator[None]:
    """The same for a `with` block, where a microsecond does not matter."""
    with _queued(claim):
        if reservations.allow_write(claim.written):
            yield
            return
    # It waits outside the queue, where it would hold up the very run that it waits for.
    key = -id(reservation := Reservation(claim.written))
    try:
        queue[key], reservations.listed[key] = _NOTHING, reservation
        reservation.wait()
        with turn(claim):
            yield
    finally:
        del queue[key], reservations.listed[key]
        reservation.ended.release()


def with_reservation(written: frozenset[Hashable], work: Callable[[Reservation], Result]) -> Result:
    """`work(reservation)`, which takes turns to read and to write the state.

    Like `in_turn` it is no context manager, since Ctrl-C can come between a `with` block and its exit.
    """
    key = -id(reservation := Reservation(written))
    try:
        queue[key], reservations.listed[key] = _NOTHING, reservation
        reservation.wait()
        return work(reservation)
    finally:
        del queue[key], reservations.listed[key]
        reservation.ended.release()


@contextlib.contextmanager
def _queued(claim: Claim) -> Iterator[None]:
    if (outer := queue.get(thread := get_ident())) is not None:
        _wait(thread, outer)  # A signal may have come while the outer run was waiting.
        claim = outer.joined_with(claim)
    try:
        queue[thread] = claim
        _wait(thread, claim)
        # Runs that arrived later may have begun, when the outer claim did not stand in their way.
        while outer is not None and claim != outer and _meets_a_run(thread, claim):
            time.sleep(_PATIENCE / 100)
        yield
    finally:
        if outer is None:
            del queue[thread]
        else:
            queue[thread] = outer
        wake()


def _meets_a_run(thread: int, claim: Claim) -> bool:
    return any(
        other != thread and other not in sleepers and (each.disturbs(claim) or claim.disturbs(each))
        for other, each in queue.copy().items()
    )


def _must_wait(thread: int, claim: Claim) -> bool:
    for other, earlier in queue.copy().items():
        if other == thread:
            break
        if (earlier.written or claim.written) and (earlier.disturbs(claim) or claim.disturbs(earlier)):
            return True
    return False


def _wait(thread: int, claim: Claim, deadline: float = math.inf) -> None:
    # It looks again after leaving the sleepers, since an earlier claim may have grown while it was one.
    while _must_wait(thread, claim) and time.monotonic() < deadline:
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
    for key, reservation in list(reservations.listed.items()):
        if reservation.thread == get_ident():
            queue[key] = _NOTHING
        else:
            del reservations.listed[key]
    _after_fork()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
