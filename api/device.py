"""Which devices there are, and which one an executor uses unless it is given a place."""

import os
from collections.abc import Sequence

from oarlock.arguments import as_integer, as_integers
from oarlock.executor.executor import default_place, set_default_place
from oarlock.graph.places import CPUPlace, CUDAPlace, Place, as_place
from oarlock.kernels.gpu import devices

__all__ = ["get_device", "is_compiled_with_cuda", "set_device"]


def is_compiled_with_cuda() -> bool:
    """Whether a GPU can be used: CuPy is installed and its driver finds one."""
    return devices.device_count() > 0


def set_device(device: Place | str) -> Place:
    place = as_place(device)
    if isinstance(place, CUDAPlace) and place.device_id >= (count := devices.device_count()):
        raise ValueError(
            f"there is no device {place}: {count} GPUs are usable (each needs CuPy and an NVIDIA driver); "
            "use set_device('cpu')"
        )
    set_default_place(place)
    return place


def get_device() -> str:
    return str(default_place())


def cpu_places(device_count: int | None = None) -> list[CPUPlace]:
    """That many places, by default as many as the environment variable CPU_NUM says, or one."""
    count = int(os.environ.get("CPU_NUM", 1)) if device_count is None else device_count
    return [CPUPlace()] * as_integer(count, "device_count")


def cuda_places(device_ids: Sequence[int] | None = None) -> list[CUDAPlace]:
    """The listed GPUs, by default all that are usable."""
    numbers = range(devices.device_count()) if device_ids is None else device_ids
    return [CUDAPlace(number) for number in as_integers(numbers, "a device id")]
