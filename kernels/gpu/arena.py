"""The block of device memory that holds the temporaries of every run on a GPU."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

from oarlock.graph.dtypes import UINT8, DType
from oarlock.kernels import sweeper
from oarlock.kernels.context import Array

# Giving memory back waits for the device, and the next run must capture its graphs again.
MOST_KEPT_BYTES = 256 * 2**20


class _Context(Protocol):
    """What an arena needs of the `GPUContext` that owns it."""

    lock: Any
    stream: Any

    def on_device(self) -> contextlib.AbstractContextManager[Any]: ...

    def allocate(self, shape: Sequence[int], dtype: DType) -> Array: ...

    def free_cached_memory(self) -> None: ...


class Arena:
    """It grows with the runs. A large one goes back to the driver once none needs half of it."""

    def __init__(self, context: _Context) -> None:
        self._context = context
        self._memory: Array | None = None
        self.size, self._address, self._is_needed = 0, 0, False
        self._dropped_bytes = 0

    def address(self, size: int) -> int:
        """That of at least `size` bytes, valid for work queued under the context's lock."""
        if size > self.size:
            self.drop()
            # Sizes that creep up, as a decoder's do, must not move the arena in every run.
            step = 1 << max(size.bit_length() - 5, 0)
            self._memory = memory = self._context.allocate((-(-size // step) * step,), UINT8)
            self._address, self.size = memory.data.ptr, memory.size
            if self.size > MOST_KEPT_BYTES:
                sweeper.keep_calling(self.sweep)
        if 2 * size > self.size:
            self._is_needed = True
        return self._address

    def drop(self) -> None:
        """Call this under the context's lock. The memory is reused only after the work queued so far."""
        self._dropped_bytes += self.size
        self.size, self._memory = 0, None
        # The pool would otherwise keep every arena that has been outgrown.
        if self._dropped_bytes > MOST_KEPT_BYTES:
            self._dropped_bytes = 0
            self._context.free_cached_memory()

    def sweep(self) -> bool:
        """Drops a large arena that no run has needed since the last sweep, and says whether one is left."""
        context = self._context
        if self.size <= MOST_KEPT_BYTES:
            return False
        # After a fatal error of the device, there is nothing to give back.
        with contextlib.suppress(RuntimeError), context.lock, context.on_device():
            if self.size > MOST_KEPT_BYTES and not self._is_needed and context.stream.done:
                self.drop()
            self._is_needed = False
            return self.size > MOST_KEPT_BYTES
        return False
