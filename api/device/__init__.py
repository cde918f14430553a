"""Which devices there are, and which one an executor uses unless it is given a place."""

import os
from collections.abc import Sequence

from oarlock.arguments import as_integer, as_integers
from oarlock.device import cuda
from oarlock.executor.runtime.executor import default_place, set_default_place
from oarlock.graph.places import CPUPlace, CUDAPlace, Place, as_place
from oarlock.kernels.gpu import devices
from oarlock.kernels.pool import DeviceContextPool

__all__ = [
    "cuda",
    "get_all_custom_device_type",
    "get_device",
    "is_compiled_with_cinn",
    "is_compiled_with_cuda",
    "is_compiled_with_custom_device",
    "is_compiled_with_ipu",
    "is_compiled_with_rocm",
    "is_compiled_with_xpu",
    "set_device",
    "synchronize",
]


def is_compiled_with_cuda() -> bool:
    """Whether a GPU can be used: CuPy is installed and its driver finds one."""
    return devices.device_count() > 0


def is_compiled_with_xpu() -> bool:
    return False


is_compiled_with_cinn = is_compiled_with_ipu = is_compiled_with_rocm = is_compiled_with_xpu


def is_compiled_with_custom_device(device_type: str) -> bool:
    return False


def get_all_custom_device_type() -> list[str]:
    return []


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


def synchronize(device: Place | str | None = None) -> None:
    """Waits for the work queued on a device, by default the one that `set_device` chose."""
    DeviceContextPool.instance().get(default_place() if device is None else as_place(device)).wait()


def cpu_places(device_count: int | None = None) -> list[CPUPlace]:
    """That many places, by default as many as the environment variable CPU_NUM says, or one."""
    count = int(os.environ.get("CPU_NUM", 1)) if device_count is None else device_count
    return [CPUPlace()] * as_integer(count, "device_count")


def cuda_places(device_ids: Sequence[int] | None = None) -> list[CUDAPlace]:
    """The listed GPUs, by default those in FLAGS_selected_gpus, or else all that are usable."""
    if device_ids is None and (selected := os.environ.get("FLAGS_selected_gpus")):  # noqa: SIM112
        device_ids = [*map(int, selected.split(","))]
    numbers = range(devices.device_count()) if device_ids is None else device_ids
    return [CUDAPlace(number) for number in as_integers(numbers, "a device id")]
