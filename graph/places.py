"""Where a tensor lives and a kernel runs."""

import operator
from typing import Any, ClassVar, Self, cast

# Equal places are one object, so that hashing and comparing them runs no Python code.
_places: dict[tuple[type, int], "Place"] = {}


class Place:
    """A memory space. `backend` names the family of kernels that run on it."""

    backend: ClassVar[str]
    is_host: ClassVar[bool] = False
    device_id: int

    def __new__(cls, device_id: int = 0) -> Self:
        place = super().__new__(cls)
        place.device_id = operator.index(device_id)
        if place.device_id < 0:
            raise ValueError(f"devices are numbered from 0, but {cls.__name__} got {device_id}")
        return cast(Self, _places.setdefault((cls, place.device_id), place))

    def get_device_id(self) -> int:
        return self.device_id

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), () if self.is_host else (self.device_id,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.is_host else self.device_id})"

    def __str__(self) -> str:
        return self.backend if self.is_host else f"{self.backend}:{self.device_id}"


class CPUPlace(Place):
    """The host."""

    backend = "cpu"
    is_host = True

    def __new__(cls) -> Self:
        return super().__new__(cls)


class CUDAPlace(Place):
    """An NVIDIA GPU."""

    backend = "gpu"


class SimulatedPlace(Place):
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
