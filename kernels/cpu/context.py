"""The CPU's device context. Importing it does not load LLVM."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.places import HOST, Place
from oarlock.graph.support.locks import FORK_LOCK, cached_property
from oarlock.kernels.aligned_memory import on_cache_line
from oarlock.kernels.compiler import Compiler
from oarlock.kernels.context import DeviceContext, HostArray, raise_for_invalid
from oarlock.kernels.cpu.runtime.threads import MOST_THREADS, get_num_threads


class CPUContext(DeviceContext):
    xp = np

    def __init__(self, place: Place = HOST) -> None:
        super().__init__(place)

    def allocate(self, shape: Sequence[Any], dtype: DType) -> HostArray:
        return np.empty(shape, dtype)

    aligned = staticmethod(on_cache_line)

    def thread_count(self, requested: int | None = None) -> int:
        return get_num_threads() if requested is None else min(requested, MOST_THREADS)

    def adopt(self, value: Any) -> HostArray | None:
        return value if isinstance(value, np.ndarray) else None

    def to_device(self, array: HostArray) -> HostArray:
        return array.copy(order="K")

    def to_host(self, array: HostArray) -> HostArray:
        return array.copy(order="K")

    def check_indices(self, valid: HostArray, indices: HostArray, limit: int, message: str) -> None:
        raise_for_invalid(valid, indices, limit, message)

    def erf(self, array: HostArray) -> HostArray:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(array), array.dtype)

    @cached_property
    def compiler(self) -> Compiler:
        with FORK_LOCK:  # LLVM is loaded only when it is needed.
            from oarlock.kernels.cpu.compiler import CPUCompiler

        return CPUCompiler()
