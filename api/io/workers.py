"""The processes that make batches while a step runs.

Each has a pipe of its own, so its death is an end of file and never a lock left held. Requests go to the
workers in turn and are answered in order, so a seed decides every batch.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
import pickle
import queue
import random
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from io import BufferedRWPair
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oarlock.io.batches import BatchMaker, Exhausted
from oarlock.io.starting import Handover
from oarlock.kernels.collectives.membership import known_rank
from oarlock.kernels.generator import GENERATOR, Branch
from oarlock.shuffling import random_source

__all__ = ["get_worker_info"]

# Seconds in which a worker may finish its batch, and so let go of any file or lock, before it is killed.
_GRACE = 1.0
# A wait for a batch is made of waits of this many seconds, since on Windows Ctrl-C does not end one.
_WAIT = 0.1
# A pickle and its arrays' out-of-band buffers, which are sent without being copied into it.
_Message: TypeAlias = tuple[bytes, list[pickle.PickleBuffer]]


class WorkerInfo(NamedTuple):
    """`seed` is the same for all the workers of a pass, as in Paddle. `dataset` is this worker's copy."""

    id: int
    num_workers: int
    dataset: Any
    seed: int


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """None outside a loader's worker."""
    return _this_worker


def _packed(value: Any) -> _Message:
    buffers: list[pickle.PickleBuffer] = []
    return pickle.dumps(value, 5, buffer_callback=buffers.append), buffers


def _unpacked(message: _Message) -> Any:
    return pickle.loads(message[0], buffers=message[1])


def _send(pipe: BufferedRWPair, message: _Message | None) -> None:
    """None asks a worker to stop."""
    pickle.dump(message, pipe, 5)
    pipe.flush()


def _as_pipe(end: socket.socket) -> BufferedRWPair:
    with end:  # It stays open as long as its file does.
        # A script may have set a default timeout for its downloads.
        end.settimeout(None)
        if end.family in (socket.AF_INET, socket.AF_INET6):
            # On Windows a pair of sockets is a TCP connection, which would hold back the end of a message.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return end.makefile("rwb")


class _Failure(NamedTuple):
    error: BaseException


def _failure(error: BaseException, number: int) -> _Failure:
    """The error as one that can be sent, with a note of the traceback, which cannot."""
    lines = "".join(traceback.format_exception(error)).rstrip()
    try:
        sent = pickle.loads(
            pickle.dumps(error if isinstance(error, Exception) else RuntimeError(repr(error)))
        )
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    sent.add_note(f"Raised in DataLoader worker {number}:\n{lines}")
    return _Failure(sent)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class _Job(NamedTuple):
    """All that a worker has from its parent. A forked one needs no `branch`, since the fork gives it that."""

    make: BatchMaker
    info: WorkerInfo
    start: Callable[[int], None] | None
    rank: int
    branch: Branch | None


def _seed_worker(job: _Job) -> None:
    """Ranks often share a seed, so workers are numbered across them. Rank 0's get Paddle's seeds."""
    info = job.info
    number = job.rank * info.num_workers + info.id
    random.seed(info.seed + number)
    np.random.seed(np.random.SeedSequence([number, info.seed % 2**32, info.seed >> 32, 0]).generate_state(4))
    if job.branch is not None:
        GENERATOR.follow(job.branch)
    # If the script has called `oarlock.seed`, this process has a stream that follows from it.
    GENERATOR.manual_seed((info.seed if GENERATOR.seed is None else GENERATOR.next_key()) + number)


def _serve(end: socket.socket, handover: Handover[_Job], number: int) -> None:
    global _this_worker
    # Ctrl-C reaches every process of the terminal. The parent reports it, and stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A handler that the script set is for its own process, and might keep this one from ending.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe = _as_pipe(end)
    try:
        job = handover.receive(pipe)
    except Exception as error:
        failure = _packed(_failure(error, number))
        while pickle.load(pipe) is not None:
            _send(pipe, failure)
        return
    _seed_worker(job)
    start = job.start
    while (message := pickle.load(pipe)) is not None:
        try:
            seed, request = _unpacked(message)
            _this_worker = job.info._replace(seed=seed)
            if start is not None:
                start(number)
                start = None
            reply = _packed(job.make(request))
        except BaseException as error:
            reply = _packed(_failure(error, number))
        _send(pipe, reply)


class _Worker:
    """A process, and the thread that talks to it, so that a batch has arrived before it is asked for."""

    def __init__(self, job: _Job, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self._number, self._method, self._handover = job.info.id, method, Handover(job)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = context.Process(
                target=_serve, args=(theirs, self._handover, self._number), daemon=True
            )
            self.process.start()
            self._pipe = _as_pipe(ours)
        self.thread = threading.Thread(target=self._relay, daemon=True)
        self._is_stopping, self._has_answered, self.unanswered = False, False, 0
        self._requests: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def _relay(self) -> None:
        try:
            with self._pipe as pipe:
                self._handover.send(pipe)
                while (request := self._requests.get()) is not None and not self._is_stopping:
                    _send(pipe, request)
                    self._replies.put(pickle.load(pipe))
                _send(pipe, None)
        except Exception as error:
            self._replies.put(error)

    def ask(self, request: Any) -> None:
        # Whole, since a sampler may fill one array again and again.
        self._requests.put((pickle.dumps(request), []))
        self.unanswered += 1

    def answer(self, timeout: float) -> Any:
        """The reply to the oldest request."""
        reply = self._next_reply(timeout)
        if isinstance(reply, MemoryError):
            raise reply
        if isinstance(reply, Exception):
            raise RuntimeError(f"DataLoader worker {self._number} (process {self.process.pid}) {self._end()}")
        self.unanswered -= 1
        self._has_answered = True
        return _unpacked(reply)

    def _next_reply(self, timeout: float) -> Any:
        deadline = time.monotonic() + (timeout or math.inf)
        while (left := deadline - time.monotonic()) > 0 or not self._replies.empty():
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=max(min(left, _WAIT), 0))
            if not self.process.is_alive():
                # No end of file comes while another process has the worker's end of the pipe. That can be a
                # child of the worker or, on Windows, this process until the worker has started.
                self.thread.join(_GRACE)
                if self._replies.empty():
                    return EOFError()
        raise TimeoutError(
            f"DataLoader worker {self._number} made no batch within the timeout of {timeout} s"
        )

    def _end(self) -> str:
        self.process.join(_GRACE)
        code = self.process.exitcode
        if code is None:
            return "closed its pipe"
        if code == 1 and self._method != "fork" and not self._has_answered:
            return (
                f"exited with status 1 before its first batch. A worker that is started by {self._method} "
                "imports the script, so the script's own work must be under `if __name__ == '__main__':`"
            )
        if code >= 0:
            return f"exited with status {code}"
        hint = "; the system may have run out of memory" if -code == getattr(signal, "SIGKILL", 0) else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        self._requests.put(None)


def _stop(workers: list[_Worker], owner: int) -> None:
    # A process that was forked later has a copy of these objects, but the workers are not its own.
    if os.getpid() != owner:
        return
    deadline = time.monotonic() + _GRACE
    try:
        for worker in workers:
            worker.ask_to_stop()
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()


class Workers:
    """They run until `stop` is called, this object is dropped, or the process that made them ends."""

    def __init__(
        self, count: int, make: BatchMaker, start: Callable[[int], None] | None, method: str
    ) -> None:
        # Paddle makes this draw before it shuffles, so the orders would differ without it. The default
        # dtype is a C long, which has 32 bits on Windows.
        seed = self._next_seed = int(random_source().randint(sys.maxsize, dtype=np.int64))
        self._epoch = GENERATOR.epoch
        self._workers: list[_Worker] = []
        self.stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)
            for number in range(count):
                info = WorkerInfo(number, count, make.dataset, seed)
                branch = None if method == "fork" else GENERATOR.new_branch()
                self._workers.append(_Worker(_Job(make, info, start, known_rank(), branch), method))
            # Only now, as a fork copies the locks that other threads hold.
            for worker in self._workers:
                worker.thread.start()
            on_failure.pop_all()

    @property
    def are_current(self) -> bool:
        """False once the script has called `seed`, which they have not seen, and in a forked child."""
        return self._epoch == GENERATOR.epoch

    def batches(self, requests: Iterator[Any], ahead: int, timeout: float) -> Iterator[Any]:
        """Starts on `ahead` requests for each worker now, and gives the replies in the requests' order."""
        for worker in self._workers:
            while worker.unanswered:  # They are left from a pass that was broken off.
                worker.answer(timeout)
        asked: deque[_Worker] = deque()
        # Paddle draws nothing for persistent workers' later passes, so those seeds follow from the first.
        seed, self._next_seed = self._next_seed, random.Random(self._next_seed).randrange(sys.maxsize)

        def ask(worker: _Worker) -> None:
            for request in itertools.islice(requests, 1):
                worker.ask((seed, request))
                asked.append(worker)

        def replies() -> Iterator[Any]:
            while asked:
                reply = (worker := asked.popleft()).answer(timeout)
                if isinstance(reply, _Failure):
                    raise reply.error
                if reply is not Exhausted:
                    ask(worker)
                    yield reply

        for worker in self._workers * ahead:
            ask(worker)
        return replies()
