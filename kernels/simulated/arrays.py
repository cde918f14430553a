"""Arrays that compute with NumPy but, like a GPU's, mix with no host array and cannot be read."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from oarlock.graph.places import Place
from oarlock.kernels.context import HostArray

_METADATA = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags")
_ARRANGING = "astype copy reshape ravel transpose swapaxes squeeze view"
_METHODS = f"{_ARRANGING} sum prod mean max min argmax argmin any all cumsum clip".split()


def _on_device(place: Place, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls NumPy on the memory behind the device's arrays, and hides the arrays it returns."""

    def unwrap(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(unwrap, value))
        if isinstance(value, np.ndarray) or (isinstance(value, SimulatedArray) and value.place is not place):
            raise TypeError(
                f"a kernel on {place} was given an array that is not there; copy it with context.to_device"
            )
        return value._memory if isinstance(value, SimulatedArray) else value

    def wrap(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(wrap, value))
        return (
            SimulatedArray(np.asarray(value), place) if isinstance(value, np.ndarray | np.generic) else value
        )

    return wrap(function(*unwrap(arguments), **{name: unwrap(value) for name, value in options.items()}))


class SimulatedArray(NDArrayOperatorsMixin):
    def __init__(self, memory: HostArray, place: Place) -> None:
        self._memory, self.place = memory, place

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self._memory, name)
        if name in _METHODS:
            return functools.partial(_on_device, self.place, getattr(self._memory, name))
        if name in ("base", "T"):
            return _on_device(self.place, getattr, self, name)
        raise AttributeError(f"an array on {self.place} has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _on_device(self.place, getattr(ufunc, method), *inputs, **options)

    def __getitem__(self, index: Any) -> Any:
        return _on_device(self.place, self._memory.__getitem__, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        _on_device(self.place, self._memory.__setitem__, index, value)

    def __len__(self) -> int:
        return len(self._memory)

    def _unreadable(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"an array on {self.place} cannot be read on the host; copy it with context.to_host")

    __array__ = __bool__ = __int__ = __float__ = __index__ = __dlpack__ = item = tolist = _unreadable

    def __repr__(self) -> str:
        return f"SimulatedArray({self.dtype}{list(self.shape)} on {self.place})"


class _Function:
    """One of NumPy's functions, or a method of one, such as `add.at`."""

    def __init__(self, place: Place, function: Callable[..., Any]) -> None:
        self._place, self._function = place, function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _on_device(self._place, self._function, *arguments, **options)

    def __getattr__(self, name: str) -> "_Function":
        return _Function(self._place, getattr(self._function, name))


class ArrayModule:
    """NumPy's functions, for one simulated device."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def __getattr__(self, name: str) -> Any:
        member = getattr(np, name)
        return _Function(self._place, member) if callable(member) and not isinstance(member, type) else member
