"""NVIDIA GPUs."""

from oarlock.graph.places import CUDAPlace, Place, as_place
from oarlock.kernels.context import MemoryUse
from oarlock.kernels.gpu.devices import device_count
from oarlock.kernels.pool import DeviceContextPool

__all__ = [
    "device_count",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "synchronize",
]


def _place(device: Place | str | int | None) -> Place:
    return as_place(device) if isinstance(device, Place | str) else CUDAPlace(device or 0)


def synchronize(device: Place | str | int | None = None) -> None:
    """Waits for the work queued on a GPU, by default the first."""
    DeviceContextPool.instance().get(_place(device)).wait()


def _memory_use(device: Place | str | int | None) -> MemoryUse:
    """A device that nothing has used holds no memory, and asking does not open it."""
    place, pool = _place(device), DeviceContextPool.instance()
    return pool[place].memory_use() if place in pool else MemoryUse()


def memory_allocated(device: Place | str | int | None = None) -> int:
    """The bytes that live arrays take on a GPU, by default the first."""
    return _memory_use(device).allocated


def memory_reserved(device: Place | str | int | None = None) -> int:
    """The bytes that the memory pool holds on a GPU, in use or not."""
    return _memory_use(device).reserved


def max_memory_reserved(device: Place | str | int | None = None) -> int:
    """The pool's largest size, unless it has had to give memory back to meet an allocation."""
    return _memory_use(device).peak_reserved


def max_memory_allocated(device: Place | str | int | None = None) -> int:
    """The pool's largest size, which stands in for the peak of use, since the pool records none."""
    return max_memory_reserved(device)
