"""Keeping Ctrl-C, and the other signals whose handlers often raise, out of the middle of state writes."""

# `signal` wraps these functions to return enumerations, which takes ten times as long as they do.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from types import FrameType
from typing import Any

from oarlock.graph.support.locks import at_fork

_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, name)]
ALL_SIGNALS = _signal.valid_signals()


class uninterrupted(ContextDecorator):
    """A signal that arrives inside the `with` block is handled at its end, or at `allow_interrupts`."""

    def __init__(self, signals: Iterable[int] = _SIGNALS) -> None:
        self._signals = signals

    def __enter__(self) -> None:
        # The signals whose handlers have been called, and have returned.
        self._harmless: set[int] = set()
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._is_over, self._thread = False, threading.get_ident()
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            _holds.append(self)
            for number in self._signals:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)
        except BaseException:
            self.__exit__()
            raise

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._is_over:  # Another signal's handler has raised before this one's was put back.
            self._handlers[number](number, frame)
        else:
            self._arrived[number] = frame

    def deliver(self) -> None:
        while self._arrived:
            number, frame = self._arrived.popitem()
            self._handlers[number](number, frame)
            self._harmless.add(number)

    def __exit__(self, *_: object) -> None:
        if self not in _holds:
            return
        _holds.remove(self)
        self._is_over = True
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._hold:  # Otherwise a handler has installed another.
                _signal.signal(number, handler)
        self.deliver()


# The main thread's, outermost first.
_holds: list[uninterrupted] = []


def allow_interrupts() -> None:
    """Handles the signals that are being held. A long run calls this where stopping would change no state."""
    if _holds and threading.current_thread() is threading.main_thread():
        for hold in _holds[::-1]:
            hold.deliver()


def is_interrupt_waiting() -> bool:
    """Whether a run that must be undone before a handler is called should stop.

    If the handler returns, such a run starts again. So apart from Ctrl-C each signal stops it only once, or a
    periodic timer could keep it from ever ending.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    return any(
        each == _signal.SIGINT or each not in hold._harmless for hold in _holds for each in hold._arrived
    )


def _end_in_child() -> None:
    """If another thread has forked, the one that would have ended the holds is gone."""
    for hold in _holds[::-1]:
        hold._arrived.clear()
        if hold._thread != threading.get_ident():
            hold.__exit__()


at_fork(after_in_child=_end_in_child)
