"""The process's device contexts, one for each place."""

from collections.abc import Callable

from oarlock.graph.places import Place, as_place
from oarlock.graph.support.locks import FORK_LOCK
from oarlock.kernels.backend import backend_of
from oarlock.kernels.context import DeviceContext


class DeviceContextPool(dict[Place | str, DeviceContext]):
    """`DeviceContextPool.instance().get(place)` builds the place's context on first use, in any thread."""

    # The dictionary's own method: a warm look-up takes no lock and runs no Python code.
    get: Callable[[Place | str], DeviceContext] = dict.__getitem__  # type: ignore[assignment]

    def __missing__(self, key: Place | str) -> DeviceContext:
        place = as_place(key)
        with FORK_LOCK:
            if place not in self:
                self[place] = backend_of(place).create_context(place)
            return self[place]

    @staticmethod
    def instance() -> "DeviceContextPool":
        return POOL


POOL = DeviceContextPool()
