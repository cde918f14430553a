"""The thread that frees large blocks of memory once they lie unused. It lives only while there are any."""

import _thread
import contextlib
import time
from collections.abc import Callable

from oarlock.graph.support.locks import at_fork, new_lock

_SECONDS_BETWEEN_SWEEPS = 5.0

_sweeps: set[Callable[[], bool]] = set()
_threads: list[int] = []
_lock = new_lock()


def keep_calling(sweep: Callable[[], bool]) -> None:
    """Calls `sweep` every few seconds, for as long as it says that something is left."""
    # Without a thread, as at shutdown, the memory merely stays.
    with contextlib.suppress(RuntimeError), _lock:
        _sweeps.add(sweep)
        if not _threads:
            _threads.append(_thread.start_new_thread(_run, ()))


def _run() -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_SWEEPS)
        # Outside the lock: a sweep can set off a finalizer, which may wait for a thread that is in a run.
        for sweep in list(_sweeps):
            _sweeps.discard(sweep)
            if sweep():
                _sweeps.add(sweep)
        with _lock:
            if not _sweeps:
                _threads.clear()
                return


at_fork(after_in_child=_threads.clear)
