"""Joining the job, and ending all of it when this rank fails."""

import atexit
import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import numpy as np

from oarlock.kernels.collectives.job import Job
from oarlock.kernels.collectives.launcher import has_process_manager, launch
from oarlock.kernels.collectives.watchdog import timeout_seconds
from oarlock.kernels.cpu.runtime import threads

# Children inherit the launcher's variables, and tell by this one that they are not the rank.
_OWNER = "OARLOCK_RANK_PROCESS"
_STANDARD_ERROR = 2
_INTERRUPTED = 130
# MPI's own start-up takes a while, and a launcher overlooks a rank that exits early in it.
_SHORTEST_TIMER_SECONDS = 30
# On Windows a timer counts milliseconds in 32 bits.
_LONGEST_TIMER_SECONDS = 2**31 / 1000

_job: Job | None = None
_local_rank = 0


def world_size() -> int:
    return current_job().size if (known := launch()) is None else known.size


def rank() -> int:
    return current_job().rank if (known := launch()) is None else known.rank


def known_rank() -> int:
    """The rank if that can be told without starting MPI, and otherwise 0."""
    if _job is not None:
        return _job.rank
    with contextlib.suppress(RuntimeError):  # A launcher that we cannot work with.
        if (known := launch()) is not None:
            return known.rank
    return 0


def local_rank() -> int:
    """The rank among those on this host."""
    if (known := launch()) is not None and known.local_rank is not None:
        return known.local_rank
    if world_size() > 1:
        current_job()
    return _local_rank


def current_job() -> Job:
    """The first call starts MPI, and returns once all ranks have made theirs."""
    global _job
    if not (_is_the_rank() if _job is None else _job.process == os.getpid()):
        raise RuntimeError(
            "only the process that the launcher started can talk to other ranks, not its child"
        )
    if _job is None:
        _job = _wait_for_all_ranks_to_start()
        _abort_on_errors(_job)
        # From here on, whatever the script registers runs while it can still use collectives.
        atexit.unregister(_leave)
        atexit.register(_leave)
        _keep_freed_memory()
    return _job


def _wait_for_all_ranks_to_start() -> Job:
    """A timeout prints the stack, so this name is its message. Without MPI nobody can say who is late."""
    with _dying_after(max(timeout_seconds(), _SHORTEST_TIMER_SECONDS)):
        job = Job(_load_mpi())
        _share_host(job.mpi)
    return job


@contextlib.contextmanager
def _dying_after(seconds: float) -> Iterator[None]:
    """MPI starts with the GIL held, so only timers that need no Python can end it.

    The process dies of SIGALRM unless the script uses that, since MPICH's launcher ends the ranks on other
    hosts only for a rank that a signal has killed.
    """
    with contextlib.ExitStack() as timers:
        if seconds < _LONGEST_TIMER_SECONDS:
            has_alarm = _is_alarm_free()
            faulthandler.dump_traceback_later(seconds, exit=not has_alarm, file=_STANDARD_ERROR)
            timers.callback(faulthandler.cancel_dump_traceback_later)
            if has_alarm:
                signal.alarm(math.ceil(seconds) + 1)
                timers.callback(signal.alarm, 0)
        yield


def _is_alarm_free() -> bool:
    return (
        hasattr(signal, "alarm")
        and signal.getsignal(signal.SIGALRM) is signal.SIG_DFL
        and not signal.getitimer(signal.ITIMER_REAL)[0]
    )


def expect_job() -> None:
    """From now on this rank tells the others if it exits, even before it has joined them.

    They would otherwise wait for it in MPI's start-up, where launchers notice no exit.
    """
    if not has_process_manager() or ((known := launch()) is not None and known.size == 1):
        return
    if _job is None and _is_the_rank():
        atexit.register(_leave)


def _is_the_rank() -> bool:
    own = str(os.getpid())
    return multiprocessing.parent_process() is None and os.environ.setdefault(_OWNER, own) == own


def _load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError if it finds no MPI library.
        raise RuntimeError(
            "this process is one of several that a launcher has started, and they need mpi4py to train "
            f"together; install Oarlock with the extra [mpi], and an MPI library such as mpich ({error})"
        ) from None
    if (known := launch()) is not None and known.size != MPI.COMM_WORLD.size:
        raise RuntimeError(
            f"the launcher has started {known.size} ranks, but MPI sees {MPI.COMM_WORLD.size}; use the "
            f"mpiexec of the library that mpi4py has loaded, {MPI.get_vendor()[0]}"
        )
    return MPI


def _share_host(mpi: Any) -> None:
    global _local_rank
    host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    _local_rank, affinities = host.rank, host.allgather(own)
    host.Free()
    # Ranks that the launcher has bound to cores of their own still share the host's quota.
    by_quota = math.ceil(threads.usable_cores() * len(affinities) / threads.cpu_quota())
    threads.share_cores(max(sum(not own.isdisjoint(each) for each in affinities), by_quota))


def _keep_freed_memory() -> None:
    """Makes glibc keep freed memory. Paging each step's gradients in again would outlast their transfer.

    glibc keeps twice as much as the largest block that it has freed, counting those up to 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def _abort_on_errors(job: Job) -> None:
    report = sys.excepthook

    def report_and_abort(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            report(kind, error, trace)
        finally:
            if job.process == os.getpid() and not (sys.flags.inspect or job.mpi.Is_finalized()):
                job.abort(f"it raised {kind.__name__}", _INTERRUPTED if kind is KeyboardInterrupt else 1)

    sys.excepthook = report_and_abort


def _leave() -> None:
    try:
        job = current_job()
    except (RuntimeError, ValueError):  # This is a child, or could not start MPI; nobody waits for it.
        return
    if job.mpi.Is_finalized():
        return
    try:
        if (reason := job.leave()) is not None:
            job.abort(reason)
    except KeyboardInterrupt:
        job.abort("it was interrupted", _INTERRUPTED)
