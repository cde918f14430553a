"""Compiles a segment's loop nests with NVRTC."""

import hashlib
from collections.abc import Sequence
from typing import Any

from oarlock.graph.support.caches import remember
from oarlock.kernels import disk_cache
from oarlock.kernels.compiler import Binder, FusedKernel, MemoryPlan, SegmentInput
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.executable import GPUExecutable
from oarlock.kernels.gpu.generated_call import header
from oarlock.kernels.gpu.loop_nest import NAME
from oarlock.kernels.gpu.routine import GPURoutine
from oarlock.kernels.gpu.steady import SteadyPartFinder

PRELUDE = header("prelude.cuh")
# A value that two passes of a reduction both compute must come out the same in both, so no contraction.
OPTIONS = ("--std=c++17", "--fmad=false")
_MOST_CACHED = 2048


class GPUCompiler:
    # A bind is cheap, but an executable also holds the CUDA graphs that it has captured.
    executables_kept = 128

    def __init__(self, context: GPUContext) -> None:
        self._context = context
        self._functions: dict[str, Any] = {}

    def load(self, sources: Sequence[str]) -> list[Any]:
        """The function that each source defines. New ones are compiled together, which is much quicker."""
        found = {source: self._functions.get(source) for source in sources}
        names = {
            source: f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
            for source, function in found.items()
            if function is None
        }
        if names:
            code = "\n".join([PRELUDE, *(source.replace(NAME, name) for source, name in names.items())])
            module = self._module(code)
            for source, name in names.items():
                found[source] = remember(self._functions, source, module.get_function(name), _MOST_CACHED)
        return [found[source] for source in sources]

    def _module(self, code: str) -> Any:
        """CuPy's `RawModule` makes these same calls, but adds an option that flushes subnormals to zero."""
        cuda = self._context.xp.cuda
        description = (code, OPTIONS, self._context.device.compute_capability, cuda.nvrtc.getVersion())
        entry = disk_cache.entry_for(disk_cache.KERNELS, repr(description).encode())
        if entry is None or (binary := disk_cache.read(entry)) is None:
            binary, _ = cuda.compiler.compile_using_nvrtc(code, OPTIONS)
            if entry is not None:
                disk_cache.write(disk_cache.KERNELS, entry, binary)
        module = cuda.Module()
        module.load(binary)
        return module

    def compile(
        self, kernels: Sequence[FusedKernel], inputs: Sequence[SegmentInput], memory: MemoryPlan
    ) -> Binder:
        routine = GPURoutine(self._context, self.load, kernels, inputs, memory)
        finder = SteadyPartFinder(routine)
        return lambda size, _: GPUExecutable(routine, finder, size)
