"""The interface between the engine and a kind of device, and the registry of its implementations.

A back end has a `Place` class, whose `backend` attribute is its name. `kernels/simulated/` is a whole back
end to copy. The built-in ones are imported when a place first asks for them, and register themselves.
"""

import importlib
from collections.abc import Hashable
from typing import Any, Protocol

from oarlock.graph.blocks import BlockOp
from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import Call, Capabilities
from oarlock.graph.places import Place
from oarlock.graph.sizes import Size
from oarlock.graph.support.locks import FORK_LOCK
from oarlock.kernels.context import DeviceContext
from oarlock.kernels.registry import BUILT_IN_BACKENDS, add_portable_kernels


class Backend(Capabilities, Protocol):
    """A subclass inherits the defaults here and in `Capabilities`, which has `supports` and `packed_size`.

    Only the two `create_` methods may need the device or its software, so any machine can plan for any place.
    """

    name: str
    # Whether it runs the kernels that undo a write when a run fails. If not, state that a step writes and
    # then reads is copied.
    can_undo: bool = False
    # Whether a run with sizes that it has seen before is far cheaper than one with new sizes. If so, a fed
    # index is kept out of the sizes.
    replays_runs: bool = False
    # Whether an elementwise kernel is faster if it writes over an operand that nothing needs afterwards.
    reuses_dead_operands: bool = False
    # Whether a matmul with a quantized weight ignores a 16-bit precision, to stay a `NarrowMatmul`.
    keeps_weights_narrow: bool = False

    def cost(self, call: Call) -> Size:
        """An estimate of the cycles that one core of the device spends on a supported call."""

    def runs_blocks(self, owner: BlockOp) -> bool:
        """Whether it compiles this op, as a call of `kernels/control.py`. If not, the host drives it."""
        return False

    def plan_key(self) -> Hashable:
        """All that its answers depend on besides the call. It is part of the key of a cached plan."""
        return None

    def takes_epilogue(self, call: Call) -> bool:
        """Whether the call's kernel can also run an elementwise loop nest on its result."""
        return False

    def takes_column_sums(self, call: Call) -> bool:
        """Whether that loop nest may also sum float32 terms down the result's columns."""
        return False

    def why_not_reduced(self, call: Call, dtype: DType) -> str | None:
        """Why work like `call`, whose operands have that 16-bit dtype, is better done in float32, if it is.

        Without a reason the op gets 16-bit operands. Its lowering widens them if the call is not supported.
        """
        return None if self.supports(call) else f"the {self.name} back end has no {dtype} kernel for it"

    def create_context(self, place: Place) -> DeviceContext:
        """The pool calls this once for each place. The context's `compiler` must run every supported call."""

    def create_transport(self, job: Any, context: DeviceContext) -> Any:
        """The `collectives.transport.Transport` for a device's arrays in a `collectives.job.Job`."""
        raise RuntimeError(f"the {self.name} back end has no collectives")


_backends: dict[str, Backend] = {}


def register_backend(backend: Backend) -> None:
    """Makes places whose `backend` is its name usable, with every reference kernel that is portable."""
    is_built_in = type(backend).__module__ == _built_in_module(backend.name)
    if backend.name in _backends or (backend.name in BUILT_IN_BACKENDS and not is_built_in):
        raise ValueError(f"there is already a back end named {backend.name!r}")
    add_portable_kernels(backend.name)
    _backends[backend.name] = backend


def backend_of(place: Place) -> Backend:
    if place.backend not in _backends:
        if place.backend not in BUILT_IN_BACKENDS:
            raise ValueError(f"{place!r} needs a back end named {place.backend!r}, and none is registered")
        with FORK_LOCK:
            importlib.import_module(_built_in_module(place.backend))
    return _backends[place.backend]


def _built_in_module(name: str) -> str:
    return f"oarlock.kernels.{name}.backend"
