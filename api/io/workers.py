"""The processes that make batches while a step runs.

Each has a pipe of its own, so its death is an end of file and never a lock left held. Requests go to the
workers in turn and are answered in order, so a seed decides every batch.
"""

import contextlib
import itertools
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
from oarlock.kernels.collectives.membership import known_rank
from oarlock.kernels.generator import GENERATOR
from oarlock.shuffling import random_source

__all__ = ["get_worker_info"]

# Seconds in which a worker may finish its batch, and so let go of any file or lock, before it is killed.
_GRACE = 1.0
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


def _new_pipe() -> tuple[BufferedRWPair, BufferedRWPair]:
    one, other = socket.socketpair()
    with one, other:  # Each stays open as long as its file does.
        # A script may have set a default timeout for its downloads.
        one.settimeout(None)
        other.settimeout(None)
        return one.makefile("rwb"), other.makefile("rwb")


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


def _seed_worker(info: WorkerInfo) -> None:
    """Ranks often share a seed, so workers are numbered across them. Rank 0's get Paddle's seeds."""
    number = known_rank() * info.num_workers + info.id
    random.seed(info.seed + number)
    np.random.seed(np.random.SeedSequence([number, info.seed % 2**32, info.seed >> 32, 0]).generate_state(4))
    # If the script has called `oarlock.seed`, the fork has given this process a stream that follows from it.
    GENERATOR.manual_seed((info.seed if GENERATOR.seed is None else GENERATOR.next_key()) + number)


def _serve(
    pipe: BufferedRWPair, make: BatchMaker, info: WorkerInfo, start: Callable[[int], None] | None
) -> None:
    global _this_worker
    _this_worker = info
    # Ctrl-C reaches every process of the terminal. The parent reports it, and stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A handler that the script set is for its own process, and might keep this one from ending.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _seed_worker(info)
    while (message := pickle.load(pipe)) is not None:
        try:
            seed, request = _unpacked(message)
            _this_worker = info._replace(seed=seed)
            if start is not None:
                start(info.id)
                start = None
            reply = _packed(make(request))
        except BaseException as error:
            reply = _packed(_failure(error, info.id))
        _send(pipe, reply)


class _Worker:
    """A process, and the thread that talks to it, so that a batch has arrived before it is asked for."""

    def __init__(self, make: BatchMaker, info: WorkerInfo, start: Callable[[int], None] | None) -> None:
        # Forking lets a script use workers with no `__main__` guard, and with a data set of any class.
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = _new_pipe()
        self.process = context.Process(target=_serve, args=(theirs, make, info, start), daemon=True)
        with theirs:
            self.process.start()
        self.thread = threading.Thread(target=self._relay, daemon=True)
        self._number, self._is_stopping, self.unanswered = info.id, False, 0
        self._requests: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def _relay(self) -> None:
        try:
            with self._pipe as pipe:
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
        try:
            reply = self._replies.get(timeout=timeout or None)
        except queue.Empty:
            raise TimeoutError(
                f"DataLoader worker {self._number} made no batch within the timeout of {timeout} s"
            ) from None
        if isinstance(reply, MemoryError):
            raise reply
        if isinstance(reply, Exception):
            raise RuntimeError(f"DataLoader worker {self._number} (process {self.process.pid}) {self._end()}")
        self.unanswered -= 1
        return _unpacked(reply)

    def _end(self) -> str:
        self.process.join(_GRACE)
        code = self.process.exitcode
        if code is None or code >= 0:
            return "closed its pipe" if code is None else f"exited with status {code}"
        hint = "; the system may have run out of memory" if -code == signal.SIGKILL else ""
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

    def __init__(self, count: int, make: BatchMaker, start: Callable[[int], None] | None) -> None:
        # Paddle makes this draw before it shuffles, so the orders would differ without it.
        seed = self._next_seed = int(random_source().randint(sys.maxsize))
        self._epoch = GENERATOR.epoch
        self._workers: list[_Worker] = []
        self.stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)
            for number in range(count):
                self._workers.append(_Worker(make, WorkerInfo(number, count, make.dataset, seed), start))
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
