"""Device contexts: all that a kernel knows of the place it runs on."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.places import Place
from oarlock.graph.support.locks import new_lock
from oarlock.kernels.compiler import Compiler
from oarlock.kernels.generator import GENERATOR

# An array of a context's array module: NumPy's, CuPy's or the simulated device's.
Array: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, Any]


class MemoryUse(NamedTuple):
    """The bytes of a memory pool that are in use, all its bytes, and the most that it has had."""

    allocated: int = 0
    reserved: int = 0
    peak_reserved: int = 0


class DeviceTimer(Protocol):
    """The device's time for the work that it is given between this object's creation and `stop`."""

    def stop(self) -> None: ...

    def seconds(self) -> float:
        """Waits for that work if need be, so ask only when waiting disturbs nothing."""


CopyObserver = Callable[["DeviceContext", bool], AbstractContextManager[Any]]


class CopyCounts:
    """How many copies between the host and a device were really made."""

    _observer: ClassVar[CopyObserver | None] = None

    @staticmethod
    def set_observer(observer: CopyObserver | None) -> None:
        """The profiler's way to time copies: `observer(context, to_host)` is entered around each one."""
        CopyCounts._observer = observer

    def __init__(self, context: "DeviceContext") -> None:
        self.to_device = 0
        self.to_host = 0
        self._context = context
        self._lock = new_lock()

    def making(self, *, to_host: bool) -> AbstractContextManager[Any]:
        """A context makes each real copy inside this, so that it is counted, and timed in a profile."""
        with self._lock:
            self.to_host += to_host
            self.to_device += not to_host
        observer = CopyCounts._observer
        return contextlib.nullcontext() if observer is None else observer(self._context, to_host)

    def __repr__(self) -> str:
        return f"CopyCounts(to_device={self.to_device}, to_host={self.to_host})"


class DeviceContext(ABC):
    """Get one from `DeviceContextPool`. `xp` is its array module, which has NumPy's interface."""

    xp: Any

    def __init__(self, place: Place) -> None:
        self.place = place
        self.generator = GENERATOR
        self.copies = CopyCounts(self)

    @abstractmethod
    def allocate(self, shape: Sequence[Any], dtype: DType) -> Array:
        """An uninitialised row-major array on this place."""

    def allocate_host(self, shape: Sequence[Any], dtype: DType) -> HostArray:
        """An uninitialised row-major array on the host."""
        return np.empty(shape, dtype)

    def aligned(self, array: Array) -> Array:
        """The array, or a copy at an address that suits this place's kernels better."""
        return array

    def thread_count(self, requested: int | None = None) -> int:
        """How many of the host's threads a compiled run on this place is split among.

        `requested` is the count that the run's executor was given, if any.
        """
        return 1

    def memory_use(self) -> MemoryUse:
        """That of the device's memory pool. Zeros without one."""
        return MemoryUse()

    def wait(self) -> None:  # noqa: B027 (only an asynchronous device has anything to wait for)
        """Returns when the work given to this context is done, and raises what went wrong in it."""

    def raise_pending(self) -> None:  # noqa: B027
        """Like `wait`, but waits only if unfinished work contains a check that can fail."""

    def unsettled(self) -> Callable[[], None] | None:
        """If this thread's unfinished work can fail: `raise_pending` for it, which any thread may call."""
        return None

    def activate(self) -> AbstractContextManager[Any]:
        """Array-module calls are valid, and are ordered with this context's work, inside this."""
        return contextlib.nullcontext()

    def device_timer(self) -> DeviceTimer | None:
        """A timer that starts now, or None if this place has no clock apart from the host's."""
        return None

    @abstractmethod
    def adopt(self, value: Any) -> Array | None:
        """`value` as one of this context's arrays, without a copy, or None if it lives elsewhere."""

    @abstractmethod
    def to_device(self, array: HostArray) -> Array:
        """A new array on this place with the host array's elements."""

    @abstractmethod
    def to_host(self, array: Array) -> HostArray:
        """A new host array with the elements of one of this context's."""

    @abstractmethod
    def check_indices(self, valid: Array, indices: Array, limit: int, message: str) -> None:
        """Raises IndexError for the first of `indices` that is not `valid`."""

    @abstractmethod
    def erf(self, array: Array) -> Array:
        """The one elementwise function that the array modules lack."""

    @property
    @abstractmethod
    def compiler(self) -> Compiler:
        """What turns fused kernels into code for this place."""


def raise_for_invalid(valid: Any, indices: Any, limit: int, message: str) -> None:
    """`check_indices` for arrays that Python can read."""
    if not valid.all():
        raise IndexError(message.format(index=int(indices[~valid].ravel()[0]), limit=limit))
