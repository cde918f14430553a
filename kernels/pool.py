"""The process's device contexts, one for each place."""

import importlib
import threading
from collections.abc import Callable

from oarlock.graph.places import Place, as_place
from oarlock.kernels.context import DeviceContext

# By name, so that a back end is imported only when its place is first used.
_CONTEXT_TYPES = {
    "cpu": ("oarlock.kernels.context", "CPUContext"),
    "gpu": ("oarlock.kernels.gpu.context", "GPUContext"),
    "simulated": ("oarlock.kernels.simulated.context", "SimulatedContext"),
}


class _Contexts(dict[Place | str, DeviceContext]):
    _lock = threading.RLock()

    def __missing__(self, key: Place | str) -> DeviceContext:
        place = as_place(key)
        with self._lock:
            if place not in self:
                module, name = _CONTEXT_TYPES[place.backend]
                self[place] = getattr(importlib.import_module(module), name)(place)
            return self[place]


class DeviceContextPool:
    """`DeviceContextPool.instance().get(place)` builds the place's context on first use, in any thread."""

    def __init__(self) -> None:
        # The dictionary's own method: a warm look-up takes no lock and runs no Python code.
        self.get: Callable[[Place | str], DeviceContext] = _Contexts().__getitem__

    @staticmethod
    def instance() -> "DeviceContextPool":
        return POOL


POOL = DeviceContextPool()
