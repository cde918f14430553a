"""The simulated device's context, and its compiler, which is the CPU's behind the device's arrays."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.places import HOST, Place
from oarlock.kernels.compiler import Binder, Compiler, Executable, FusedKernel, MemoryPlan, SegmentInput
from oarlock.kernels.context import Array, DeviceContext, DeviceTimer, HostArray, raise_for_invalid
from oarlock.kernels.pool import POOL
from oarlock.kernels.simulated.arrays import ArrayModule, SimulatedArray


class _WallClockTimer:
    """The simulated device works while the host waits, so the host's clock is its clock too."""

    def __init__(self) -> None:
        self._start = self._end = time.perf_counter()

    def stop(self) -> None:
        self._end = time.perf_counter()

    def seconds(self) -> float:
        return self._end - self._start


class SimulatedContext(DeviceContext):
    executables_kept = 4

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.xp, self._host = ArrayModule(place), POOL.get(HOST)

    def _memory(self, array: Array) -> HostArray:
        if self.adopt(array) is None:
            raise TypeError(f"expected an array on {self.place}, but got {type(array).__name__}")
        memory: HostArray = array._memory
        return memory

    def allocate(self, shape: Sequence[Any], dtype: DType) -> SimulatedArray:
        return SimulatedArray(np.empty(shape, dtype), self.place)

    def adopt(self, value: Any) -> SimulatedArray | None:
        return value if isinstance(value, SimulatedArray) and value.place is self.place else None

    def to_device(self, array: HostArray) -> SimulatedArray:
        with self.copies.making(to_host=False):
            return SimulatedArray(np.array(array), self.place)

    def to_host(self, array: Array) -> HostArray:
        memory = self._memory(array)
        with self.copies.making(to_host=True):
            return np.array(memory)

    def thread_count(self, requested: int | None = None) -> int:
        return self._host.thread_count(requested)

    def device_timer(self) -> DeviceTimer:
        return _WallClockTimer()

    def check_indices(self, valid: Array, indices: Array, limit: int, message: str) -> None:
        raise_for_invalid(self._memory(valid), self._memory(indices), limit, message)

    def erf(self, array: Array) -> SimulatedArray:
        return SimulatedArray(self._host.erf(self._memory(array)), self.place)

    @property
    def compiler(self) -> Compiler:
        return self

    def compile(
        self, kernels: Sequence[FusedKernel], inputs: Sequence[SegmentInput], memory: MemoryPlan
    ) -> Binder:
        bind = self._host.compiler.compile(kernels, inputs, memory)
        return lambda size, threads: _Executable(self, inputs, bind(size, threads))


class _Executable:
    def __init__(
        self, context: SimulatedContext, inputs: Sequence[SegmentInput], on_host: Executable
    ) -> None:
        self._context, self._inputs, self._on_host = context, inputs, on_host

    def _call(self, run: Callable[[list[HostArray]], list[HostArray]], inputs: list[Array]) -> list[Array]:
        memories = [
            array if kind.is_host_scalar and array.size == 1 else self._context._memory(array)
            for kind, array in zip(self._inputs, inputs, strict=True)
        ]
        return [SimulatedArray(result, self._context.place) for result in run(memories)]

    def run(self, inputs: list[Array]) -> list[Array]:
        return self._call(self._on_host.run, inputs)

    def run_observed(
        self, inputs: list[Array], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> list[Array]:
        return self._call(functools.partial(self._on_host.run_observed, observe=observe), inputs)
