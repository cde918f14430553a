"""Keeping Python's cycle collector out of work that makes many objects and little garbage."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from oarlock.graph.support.locks import at_fork

# New objects between two collections. Python's own figure is 700 or 2,000.
_RELAXED = 200_003
# The thread that has relaxed the collector, if any, and the threshold to go back to.
_usual: dict[int, int] = {}


@contextmanager
def collector_paused() -> Iterator[None]:
    """Loading, planning and lowering would set off full collections, which find nothing to free.

    The collector becomes rare but is never off, since other threads may be making garbage. When pauses
    overlap, the first one restores the threshold as it ends, so they cannot keep the collector rare for good.
    """
    thread, threshold = threading.get_ident(), gc.get_threshold()[0]
    if _usual or not 0 < threshold < _RELAXED:
        yield
        return
    try:
        _usual[thread] = threshold
        gc.set_threshold(_RELAXED)
        yield
    finally:
        _resume()


def _resume() -> None:
    try:
        for threshold in _usual.values():
            if gc.get_threshold()[0] == _RELAXED:  # Otherwise the user has set one meanwhile.
                gc.set_threshold(threshold)
    finally:
        _usual.clear()


at_fork(after_in_child=_resume)
