"""Keeping Python's cycle collector out of work that makes many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Loading, planning and lowering would set off full collections, which find nothing to free.

    Only the outermost pause ends it, so threads that overlap cannot keep the collector off for good.
    """
    was_on = gc.isenabled()
    try:
        if was_on:
            gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
