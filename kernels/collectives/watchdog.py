"""The timeout of collectives, and finding out which ranks are to blame when it expires.

MPI and NCCL do not say whom a collective waits for. So the rank that times out calls the roll, and a thread
of each rank answers, whatever the script is doing. Until then the ranks send nothing extra.
"""

import collections
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from oarlock.kernels.collectives.peers import Peers, Status, Verdict

# The name and the unit are Paddle's.
_VARIABLE = "PADDLE_PG_TIMEOUT"
_POLL_SECONDS = 0.2
# A roll call lasts as long as the timeout, within these bounds, unless every rank answers sooner.
_SHORTEST_ROLL_CALL, _LONGEST_ROLL_CALL = 2.0, 10.0
_MOST_FINDINGS = 8
_SILENT = "no answer; the process is frozen, or the network to it is down"


def timeout_milliseconds() -> int:
    """0 stands for no timeout. That is the default, since any other would end some healthy jobs."""
    text = os.environ.get(_VARIABLE, "0")
    if not text.strip().isdecimal():
        raise ValueError(f"{_VARIABLE} must be a whole number of milliseconds, or 0 for none, not {text!r}")
    return int(text)


def timeout_seconds() -> float:
    return timeout_milliseconds() / 1000 or math.inf


class Transfer(NamedTuple):
    """The part of a collective that a device or its library carries out. Any thread may poll it."""

    number: int
    title: str
    has_begun: Callable[[], bool]
    is_done: Callable[[], bool]


class Watchdog:
    """Answers roll calls, and ends the job if a device's transfer is stuck.

    Such a transfer blocks the script in some later call to the device, where nothing can be raised. To cancel
    it would let the updates that are queued behind it run on half-summed gradients.
    """

    def __init__(self, mpi: Any, joined: Callable[[], int], end_job: Callable[[str], None]) -> None:
        self._mpi, self._joined, self._end_job = mpi, joined, end_job
        self._rank: int = mpi.COMM_WORLD.rank
        self.peers = Peers(mpi, self._status)
        self.seconds = timeout_seconds()
        # Whether the script waits in a collective, which then times out by itself.
        self.is_waiting = False
        self._transfers: collections.deque[Transfer] = collections.deque()
        self._is_running = False

    def start(self) -> None:
        """Without its thread, a rank answers only while it waits, and transfers have no timeout."""
        self._is_running = True
        threading.Thread(target=self._watch, name="oarlock-watchdog", daemon=True).start()

    def watch(self, transfer: Transfer) -> None:
        if self._is_running:
            self._transfers.append(transfer)

    def oldest_transfer(self) -> Transfer | None:
        """The first that is not done."""
        return next((each for each in self._transfers.copy() if not each.is_done()), None)

    def _watch(self) -> None:
        oldest, since = None, 0.0
        while True:
            time.sleep(_POLL_SECONDS)
            self.peers.receive()
            while self._transfers and self._transfers[0].is_done():
                self._transfers.popleft()
            transfer = self._transfers[0] if self._transfers else None
            if transfer is None or transfer is not oldest or self.is_waiting:
                oldest, since = transfer, time.monotonic()
            elif time.monotonic() - since > self.seconds:
                verdict = self.investigate(transfer.number, transfer.title)
                if not transfer.is_done():
                    self._end_job(verdict.reason)

    def _status(self) -> Status:
        transfer = self.oldest_transfer()
        if transfer is not None and not transfer.has_begun():
            return Status(transfer.number - 1, False, "the device is busy with earlier work")
        is_waiting = self.is_waiting or transfer is not None or self.peers.verdict is not None
        return Status(self._joined(), is_waiting, f"the script is at {_script_line()}")

    def investigate(self, number: int, title: str) -> Verdict:
        """Why the collective with that number and title has timed out."""
        answers = self.peers.call_roll(min(max(self.seconds, _SHORTEST_ROLL_CALL), _LONGEST_ROLL_CALL))
        if self.peers.verdict is not None:
            return self.peers.verdict
        findings: dict[str, list[int]] = {}
        for rank in sorted({self._rank, *self.peers.others}):
            if (status := answers.get(rank)) is None:
                findings.setdefault(_SILENT, []).append(rank)
            elif status.joined < number and not status.is_waiting:
                findings.setdefault(f"not there yet; {status.activity}", []).append(rank)
        stuck = frozenset(rank for ranks in findings.values() for rank in ranks)
        waited = f"rank {self._rank} has waited {self.seconds:g} s in {title}"
        if stuck:
            lines = [f"  {_listed(ranks)}: {finding}" for finding, ranks in findings.items()]
            more = ["  and so on"] if len(lines) > _MOST_FINDINGS else []
            cause = "\n".join([f"{waited} for {_listed(stuck)}:", *lines[:_MOST_FINDINGS], *more])
        else:
            cause = f"{waited}. Every rank has reached it, so the transfer itself is slow or stuck."
        return Verdict(
            f"{cause}\nIf that wait is expected, raise {_VARIABLE}, which is in milliseconds", stuck
        )


def _listed(ranks: Iterable[int]) -> str:
    *most, last = sorted(ranks)
    return f"ranks {', '.join(map(str, most))} and {last}" if most else f"rank {last}"


def _script_line() -> str:
    """The main thread's innermost line outside this package and the standard library."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "oarlock" and package not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "its end"
