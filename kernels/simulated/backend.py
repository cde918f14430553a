"""The simulated device's back end, which is the example for a new device to copy.

A device needs a `Place` class, a `Backend` like this one, and a `DeviceContext` with a `Compiler`. This one
runs the CPU's kernels, so it passes the questions about calls on to the CPU. A device that supports no call
at all still runs every op, since each has a lowering to plain loops.
"""

from collections.abc import Hashable

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import Call, Matmul, PackNarrow
from oarlock.graph.places import HOST, Place, SimulatedPlace
from oarlock.graph.sizes import Size
from oarlock.kernels.backend import Backend, backend_of, register_backend
from oarlock.kernels.collectives.job import Job
from oarlock.kernels.collectives.transport import Transport
from oarlock.kernels.context import Array, DeviceContext, HostArray
from oarlock.kernels.simulated.context import SimulatedContext


class SimulatedBackend(Backend):
    name = SimulatedPlace.backend
    can_undo = True
    reuses_dead_operands = True
    sums_squares = True

    def __init__(self) -> None:
        self._host = backend_of(HOST)
        self.most_channels_read_in_place = self._host.most_channels_read_in_place

    def supports(self, call: Call) -> bool:
        return self._host.supports(call)

    def why_not_reduced(self, call: Call, dtype: DType) -> None:
        """It rounds operands as a GPU does, on any processor. They are widened again if that one needs it."""

    def plan_key(self) -> Hashable:
        return self._host.plan_key()

    def most_depth_as_int16(self) -> int:
        return self._host.most_depth_as_int16()

    def depth_multiple(self, left: DType) -> int:
        return self._host.depth_multiple(left)

    def packed_size(self, call: Matmul | PackNarrow) -> Size | None:
        return self._host.packed_size(call)

    def takes_epilogue(self, call: Call) -> bool:
        return self._host.takes_epilogue(call)

    def takes_column_sums(self, call: Call) -> bool:
        return self._host.takes_column_sums(call)

    def cost(self, call: Call) -> Size:
        return self._host.cost(call)

    def create_context(self, place: Place) -> SimulatedContext:
        return SimulatedContext(place)

    def create_transport(self, job: Job, context: DeviceContext) -> Transport:
        return _SimulatedTransport(job, context)


class _SimulatedTransport(Transport):
    """Like GPUs, simulated devices reach each other's memory with no copy to the host."""

    def _memory(self, array: Array) -> HostArray:
        return super()._memory(array._memory)


register_backend(SimulatedBackend())
