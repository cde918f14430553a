"""Spans of the user's own, beneath which the profiler shows the runs that they hold."""

import threading
from contextlib import AbstractContextManager, ContextDecorator
from typing import Self

from oarlock.executor.profiler.events import Recording

__all__ = ["RecordEvent"]


class _OpenSpans(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[RecordEvent, AbstractContextManager[None]]] = []


_open = _OpenSpans()


class RecordEvent(ContextDecorator):
    """Times a `with` block, a decorated function, or from `begin` to `end`, if a profiler is recording."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an event's name must be a string, but it is {name!r}")
        self.name, self.instance = name, ""

    def begin(self) -> None:
        if (recording := Recording.active) is not None:
            span = recording.event(self.name, "op", instance=self.instance)
            span.__enter__()
            _open.stack.append((self, span))

    def end(self) -> None:
        """Spans nest, so those that this thread began later end with it."""
        owner = None if any(event is self for event, _ in _open.stack) else self
        while owner is not self:
            owner, span = _open.stack.pop()
            span.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
