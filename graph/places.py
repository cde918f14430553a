"""Where a tensor lives and a kernel runs."""

import operator
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Place:
    """A memory space. `backend` names the family of kernels that run on it."""

    backend: ClassVar[str]

    @property
    def is_host(self) -> bool:
        return self.backend == "cpu"


@dataclass(frozen=True, repr=False)
class CPUPlace(Place):
    backend = "cpu"

    def __repr__(self) -> str:
        return "CPUPlace()"

    def __str__(self) -> str:
        return "cpu"


@dataclass(frozen=True, repr=False)
class DevicePlace(Place):
    """One of several numbered devices, each with memory of its own."""

    device_id: int = 0

    def __post_init__(self) -> None:
        if operator.index(self.device_id) < 0:
            raise ValueError(f"devices are numbered from 0, but {type(self).__name__} got {self.device_id}")

    def get_device_id(self) -> int:
        return self.device_id

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device_id})"

    def __str__(self) -> str:
        return f"{self.backend}:{self.device_id}"


class CUDAPlace(DevicePlace):
    """An NVIDIA GPU."""

    backend = "gpu"


class SimulatedPlace(DevicePlace):
    """A device that any machine has: the CPU's arithmetic behind a memory space of its own."""

    backend = "simulated"


HOST = CPUPlace()
_DEVICES = {"gpu": CUDAPlace, "cuda": CUDAPlace, "simulated": SimulatedPlace}


def as_place(place: Place | str) -> Place:
    """The place that "cpu", "gpu", "gpu:1" or "simulated" names."""
    if isinstance(place, Place):
        return place
    if isinstance(place, str):
        kind, colon, number = place.lower().partition(":")
        if kind == "cpu" and not colon:
            return HOST
        if kind in _DEVICES and (number.isdecimal() or not colon):
            return _DEVICES[kind](int(number or 0))
    raise ValueError(f"{place!r} is not a place; use CPUPlace(), CUDAPlace(0), 'cpu', 'gpu' or 'gpu:0'")
