"""This rank's link to the others: MPI collectives that are checked, make progress, and cannot hang.

MPI trusts every rank to issue the same collectives, and to stay. So each of ours begins with a header, in
which the ranks compare what they are about to do, a rank that exits says how many it has joined, and the
user can set a timeout for every wait.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from oarlock.graph.support.caches import remember
from oarlock.kernels.collectives.watchdog import Transfer, Watchdog, timeout_seconds
from oarlock.kernels.context import HostArray

# How long a rank yields its core to others, but does not sleep, while it waits for them to arrive.
_SPIN_SECONDS = 0.02
_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.0005, 0.01
_PROGRESS_SECONDS = 0.001
# A launcher drops what it has not yet read from a rank that it kills.
_FLUSH_SECONDS = 0.1
_MOST_AGREED = 1024
# The columns of a header.
_DIGEST, _LENGTH, _COUNT = range(3)
_yield_core: Callable[[], None] = getattr(os, "sched_yield", functools.partial(time.sleep, 0))

# Given each rank's count, issues the MPI calls of a collective and returns their requests.
Post = Callable[[list[int]], list[Any]]


@dataclass(eq=False)
class Collective:
    number: int
    description: str
    headers: HostArray
    arrival: Any
    requests: list[Any] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.description.partition("\n")[0]

    @property
    def counts(self) -> list[int]:
        """Each rank's count. It is valid once every rank has arrived."""
        return list(self.headers[:, _COUNT].tolist())


class Job:
    """One thread at a time may issue collectives, since all ranks must issue them in one order."""

    def __init__(self, mpi: Any) -> None:
        self.mpi, self.process = mpi, os.getpid()
        self.rank: int = mpi.COMM_WORLD.rank
        self.size: int = mpi.COMM_WORLD.size
        # Private communicators, so that these kinds of message are ordered apart from each other and from the
        # script's own MPI calls.
        self.data, self._headers, self._failures = (mpi.COMM_WORLD.Dup() for _ in range(3))
        self._announced = self._joined = 0
        self._newest_title = ""
        self._unchecked: list[Collective] = []
        self._agreed: dict[str, None] = {}
        self._watchdog = Watchdog(mpi, lambda: self._joined, self.abort)
        self._peers = self._watchdog.peers
        # Each is called once, before a timeout is raised, to release what waits on a device.
        self.on_timeout: list[Callable[[], None]] = []
        self._failure: str | None = None
        # The collectives whose buffers MPI may still be using. The lock guards them and their requests.
        self._under_way: list[Collective] = []
        self._lock = threading.Lock()
        self._has_work = threading.Event()
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            threading.Thread(target=self._make_progress, name="oarlock-mpi", daemon=True).start()
            self._watchdog.start()

    def start(self, description: str, post: Post, count: int = 0, overlaps: bool = False) -> Collective:
        """The ranks must give the same `description`, whose first line is its title, and any `count`.

        One that `overlaps` other work has no counts, and waits for the other ranks only the first time.
        """
        self._raise_timeout()
        self._watchdog.seconds = timeout_seconds()
        if self._failure is None and self._announced != self._joined:
            self._failure = f"rank {self.rank} was interrupted in the middle of a collective"
        if self._failure is not None:
            raise RuntimeError(f"the job cannot go on: {self._failure}")
        own, headers = np.array([*_summary(description), count], np.int64), np.empty((self.size, 3), np.int64)
        self._announced += 1
        collective = Collective(self._announced, description, headers, self._headers.Iallgather(own, headers))
        self._unchecked.append(collective)
        self._newest_title = collective.title
        counts = []
        if not (overlaps and description in self._agreed):
            self._check_up_to(collective)
            counts = collective.counts
        if overlaps:
            remember(self._agreed, description, None, _MOST_AGREED)
        with self._lock:
            collective.requests = post(counts)
            self._under_way.append(collective)
            self._joined += 1
        if overlaps and collective.requests:
            self._has_work.set()
        return collective

    def finish(self, collective: Collective) -> None:
        self._raise_timeout()
        self._check_up_to(collective)
        # Every rank has arrived, and the data moves only while MPI is called.
        self._await(functools.partial(self._is_done, collective), collective, naps=False)

    def run(self, description: str, post: Post, count: int = 0) -> None:
        self.finish(self.start(description, post, count))

    def watch(self, has_begun: Callable[[], bool], is_done: Callable[[], bool]) -> None:
        """Puts work on a device under the timeout. Call it from a `Post`, before issuing that work."""
        self._watchdog.watch(Transfer(self._announced, self._newest_title, has_begun, is_done))

    @property
    def is_idle(self) -> bool:
        return not self._under_way

    def _is_done(self, collective: Collective) -> bool:
        with self._lock:
            if collective in self._under_way and self.mpi.Request.Testall(collective.requests):
                self._under_way.remove(collective)
            return collective not in self._under_way

    def _make_progress(self) -> None:
        """Calls MPI while the main thread computes. It naps, since the cores belong to the computation."""
        while self._has_work.wait():
            self._has_work.clear()
            while self._under_way:
                time.sleep(_PROGRESS_SECONDS)
                try:
                    for collective in self._under_way.copy():
                        self._is_done(collective)
                except self.mpi.Exception as error:
                    self._failure = f"MPI reported an error: {error}"
                    return

    def _await(
        self, is_ready: Callable[[], bool], collective: Collective, naps: bool = True, stay: bool = False
    ) -> None:
        """Polls until `is_ready`, because MPI's own waits would occupy a core, block Ctrl-C and never end."""
        began, watchdog = time.perf_counter(), self._watchdog
        watchdog.is_waiting = True
        try:
            while not is_ready():
                self._require_ranks(collective, stay)
                if (waited := time.perf_counter() - began) > watchdog.seconds:
                    verdict = watchdog.investigate(collective.number, collective.title)
                    # The late rank may have arrived during the roll call.
                    if self._peers.verdict is None and not is_ready():
                        self._peers.announce(verdict)
                    self._raise_timeout()
                elif naps and waited > _SPIN_SECONDS:
                    _nap(waited)
                else:
                    _yield_core()
        finally:
            watchdog.is_waiting = False

    def _raise_timeout(self) -> None:
        """Once one rank has timed out, all raise its error."""
        if (verdict := self._peers.verdict) is not None:
            while self.on_timeout:
                self.on_timeout.pop()()
            raise TimeoutError(verdict.reason)

    def _check_up_to(self, last: Collective) -> None:
        """Compares the ranks' headers in order, so that all ranks report the same first mismatch."""
        while self._unchecked and (collective := self._unchecked[0]).number <= last.number:
            self._await(collective.arrival.Test, collective)
            if len(set(collective.headers[:, _DIGEST].tolist())) > 1:
                self._fail(self._disagreement(collective))
            del self._unchecked[0]

    def _disagreement(self, collective: Collective) -> str:
        lengths = collective.headers[:, _LENGTH]
        texts = np.empty(lengths.sum(), np.uint8)
        request = self._failures.Iallgatherv(collective.description.encode(), [texts, lengths.tolist()])
        self._await(request.Test, collective, stay=True)
        first, *others = (
            each.tobytes().decode().split("\n") for each in np.split(texts, lengths.cumsum()[:-1])
        )
        rank, other = next((rank, lines) for rank, lines in enumerate(others, 1) if lines != first)
        pairs = itertools.zip_longest(first, other, fillvalue="nothing more")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        where = f"in {first[0]}" if first[0] == other[0] else "on what comes next"
        return (
            f"the ranks disagree {where}:\n  rank 0: {ours}\n  rank {rank}: {theirs}\nAll ranks must build "
            "the same programs, run those with collectives in one order, and take equally many steps"
        )

    def _require_ranks(self, collective: Collective, stay: bool) -> None:
        """Raises if a rank has exited without joining the collective, or with `stay` if any has exited."""
        if self._failure is not None:
            self._fail(self._failure)
        self._peers.receive()
        self._raise_timeout()
        for rank, joined in self._peers.departed.copy().items():
            if stay or joined < collective.number:
                self._fail(
                    f"rank {rank} has exited while rank {self.rank} waits for it in {collective.title}. If "
                    "it reported no error, it took fewer steps; io.DistributedBatchSampler gives all ranks "
                    "equally many"
                )

    def _fail(self, reason: str) -> NoReturn:
        self._failure = reason
        raise RuntimeError(reason)

    def leave(self) -> str | None:
        """Waits until all ranks have left. Returns why MPI cannot shut down in good order, if so."""
        if self._failure is not None:
            return self._failure
        self._failure, peers = f"rank {self.rank} is exiting", self._peers
        peers.say_farewell(self._joined)
        is_between_collectives = not (self._unchecked or self._under_way) and self._announced == self._joined
        # A rank may work alone after the last collective for as long as it likes. In a job that has failed,
        # those that are not stuck get the length of the timeout, in which they may save their state.
        began, deadline = time.monotonic(), math.inf
        while time.monotonic() < deadline and self._remaining():
            if peers.verdict is not None or not is_between_collectives:
                deadline = min(deadline, time.monotonic() + self._watchdog.seconds)
            _nap(time.monotonic() - began)
            peers.receive()
        if peers.verdict is not None:
            return peers.verdict.reason
        if not is_between_collectives or set(peers.departed.values()) - {self._joined}:
            return "the ranks have stopped in the middle of a collective"
        # The watchdog must outlive the transfers, since a device's library waits for them as it shuts down.
        while self._watchdog.oldest_transfer() is not None:
            time.sleep(_LONGEST_NAP_SECONDS)
        peers.close()
        return None

    def _remaining(self) -> frozenset[int]:
        """The other ranks that have not left, apart from those that are known to be stuck."""
        verdict = self._peers.verdict
        return self._peers.others.difference(self._peers.departed.copy(), verdict.stuck if verdict else ())

    def abort(self, reason: str, status: int = 1) -> NoReturn:
        """Ends every rank."""
        with contextlib.suppress(OSError, ValueError, KeyboardInterrupt):
            print(f"Rank {self.rank} of {self.size} ends the job: {reason}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(_FLUSH_SECONDS)
        self.mpi.COMM_WORLD.Abort(status)
        # MPICH only asks its launcher to kill the ranks, which cannot reach this one if the network is down.
        os._exit(status)


def _nap(waited: float) -> None:
    """Naps grow with the wait, so that a long one leaves the cores to the ranks that are still working."""
    time.sleep(min(max(waited / 50, _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))


@functools.lru_cache(_MOST_AGREED)
def _summary(description: str) -> tuple[int, int]:
    text = description.encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True), len(text)
