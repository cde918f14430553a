"""How a bad index found on the GPU reaches the thread that launched the kernel, without a copy or a wait."""

import contextlib
import weakref
from array import array
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.kernels.compiler import Check
from oarlock.kernels.context import HostArray


class _Context(Protocol):
    """What an error slot needs of the `GPUContext` that owns it."""

    xp: Any
    stream: Any

    @property
    def lock(self) -> contextlib.AbstractContextManager[Any]: ...

    @property
    def errors(self) -> "ErrorSlot": ...

    def activate(self) -> contextlib.AbstractContextManager[Any]: ...

    def allocate_pinned(self, shape: Sequence[int], dtype: DType) -> HostArray: ...

    def hold(self, memory: Any) -> None: ...

    def send_words(self, address: int, words: "array[int]") -> None: ...


class ErrorSlot:
    """One thread's failed check: a flag on the device, which stops state writes, and a record on the host.

    The flag stays up until the error is raised, so steps queued behind a failed one change nothing either.
    """

    def __init__(self, context: _Context) -> None:
        self._context = context
        self._record = context.allocate_pinned((3,), np.dtype(np.int64))
        self._record[:] = 0
        with context.activate():
            self._flag = context.xp.ndarray((2,), np.int64)
            context.send_words(self._flag.data.ptr, array("q", [0, self._record.ctypes.data]))
        self._address: int = self._flag.data.ptr
        # A kernel may still write the record after its thread has ended.
        weakref.finalize(self, context.hold, self._record).atexit = False
        # The checks launched since the last wait, by the first of their numbers.
        self.pending: dict[int, Sequence[Check]] = {}

    @property
    def has_failed(self) -> bool:
        """Whether a check is known to have failed. It does not wait."""
        return bool(self.pending and self._record[0])

    def address_for_launch(self, first_check: int, checks: Sequence[Check]) -> int:
        if self.has_failed:
            self.raise_pending()
        if checks:
            self.pending[first_check] = checks
        return self._address

    def raise_pending(self) -> None:
        """Waits for the checks that have been launched, if any, and raises for one that failed."""
        if not self.pending:
            return
        # Another thread takes the lock first, so that the slot's own cannot launch more meanwhile.
        context = self._context
        with context.activate(), contextlib.nullcontext() if context.errors is self else context.lock:
            context.stream.synchronize()
            self.raise_recorded()

    def raise_recorded(self) -> None:
        """Call this once the stream has been synchronised."""
        with self._context.lock:
            pending, self.pending = self.pending, {}
            number, index, limit = self._record.tolist()
            self._record[0] = 0
        if number:
            with self._context.activate():
                self._context.send_words(self._address, array("q", [0]))
            first = max(each for each in pending if each <= number)
            raise pending[first][number - first].error(index, limit)
