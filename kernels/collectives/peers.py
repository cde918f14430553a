"""What the ranks tell each other outside collectives: that one exits, how far each is, and who is stuck."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

_NAP_SECONDS = 0.002


class Status(NamedTuple):
    """A rank's answer to a roll call."""

    # How many collectives it has joined.
    joined: int
    # Whether it is itself waiting for other ranks, and so is not to blame.
    is_waiting: bool
    # What it is doing instead, for the error message.
    activity: str


class Verdict(NamedTuple):
    """What the first rank to time out has found."""

    reason: str
    stuck: frozenset[int]


class _Farewell(NamedTuple):
    joined: int


class _RollCall(NamedTuple):
    pass


class Peers:
    """Any thread may call these methods. Only `close` waits for other ranks without a limit."""

    def __init__(self, mpi: Any, status: Callable[[], Status]) -> None:
        self._mpi, self._status = mpi, status
        self._communicator = mpi.COMM_WORLD.Dup()
        self._rank: int = mpi.COMM_WORLD.rank
        self.others = frozenset(range(mpi.COMM_WORLD.size)) - {self._rank}
        # For each rank that has exited, how many collectives it had joined.
        self.departed: dict[int, int] = {}
        self.verdict: Verdict | None = None
        self._answers: dict[int, Status] = {}
        self._sending: list[Any] = []
        self._is_listening = True
        self._lock = threading.Lock()
        # MPI_Finalize begins by deleting this attribute. A script may call it, and no MPI call may follow.
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: self._stop_listening())
        mpi.COMM_SELF.Set_attr(key, True)

    def receive(self) -> None:
        """Takes in the messages that have arrived, and answers any roll call."""
        with self._lock:
            while self._is_listening and self._communicator.Iprobe():
                sender, message = self._communicator.recv()
                match message:
                    case _Farewell(joined):
                        self.departed[sender] = joined
                    case _RollCall():
                        self._send(self._status(), sender)
                    case Status():
                        self._answers[sender] = message
                    case Verdict():
                        self.verdict = self.verdict or message

    def _send(self, message: object, rank: int) -> None:
        self._sending.append(self._communicator.isend((self._rank, message), rank))

    def _tell_all(self, message: object) -> None:
        with self._lock:
            for rank in self.others:
                self._send(message, rank)

    def call_roll(self, seconds: float) -> dict[int, Status]:
        """The status of this rank, and of each other one that answers in time and before any verdict."""
        with self._lock:
            self._answers = {self._rank: self._status()}
        self._tell_all(_RollCall())
        deadline = time.monotonic() + seconds
        while len(self._answers) <= len(self.others) and not self.verdict and time.monotonic() < deadline:
            time.sleep(_NAP_SECONDS)
            self.receive()
        return self._answers.copy()

    def announce(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self._tell_all(verdict)

    def say_farewell(self, joined: int) -> None:
        self._tell_all(_Farewell(joined))

    def close(self) -> None:
        """Call this once all ranks have said farewell."""
        self._stop_listening()
        self._mpi.Request.Waitall(self._sending)

    def _stop_listening(self) -> None:
        with self._lock:
            self._is_listening = False
