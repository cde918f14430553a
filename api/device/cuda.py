"""NVIDIA GPUs."""

from oarlock.graph.places import CUDAPlace, Place, as_place
from oarlock.kernels.gpu.devices import device_count
from oarlock.kernels.pool import DeviceContextPool

__all__ = ["device_count", "synchronize"]


def synchronize(device: Place | str | int | None = None) -> None:
    """Waits for the work queued on a GPU, by default the first."""
    place = as_place(device) if isinstance(device, Place | str) else CUDAPlace(device or 0)
    DeviceContextPool.instance().get(place).wait()
