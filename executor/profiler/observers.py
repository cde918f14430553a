"""Turns the kernels that a back end runs one by one into events."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

from oarlock.executor.compiler.nests import PlannedKernel
from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.profiler.events import Recording
from oarlock.executor.profiler.work import KernelFormulas, KernelWork
from oarlock.executor.report.wording import counted
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.compiler import FusedKernel
from oarlock.kernels.context import DeviceContext
from oarlock.kernels.control import all_kernels, bodies_of

Observer: TypeAlias = Callable[[FusedKernel], AbstractContextManager[None]]


class _Described(NamedTuple):
    """A branch or a loop has no `formulas`, since its time is that of the kernels inside it."""

    name: str
    instance: str
    source: str
    formulas: KernelFormulas | None


class SegmentObservers:
    """Describes a specialization's kernels once, so that little comes between them in a profiled run."""

    def __init__(self, specialization: Specialization, segment_name: str) -> None:
        routine = specialization.main
        self._kernels: dict[FusedKernel, _Described] = {}
        for number, kernel in enumerate(all_kernels(routine.kernels)):
            assert isinstance(kernel, PlannedKernel)
            formulas = KernelFormulas(kernel, specialization.metas, routine.memory.owners)
            self._kernels[kernel] = _Described(
                counted(kernel.ops, " + "),
                f"{segment_name}#{number}",
                str(kernel.main.source),
                None if bodies_of(kernel) else formulas,
            )
        # Runs at the same sizes share their work, so that a report evaluates each cost once.
        self._latest: tuple[SizeValues | None, dict[FusedKernel, KernelWork]] = (None, {})

    def observer(self, recording: Recording, context: DeviceContext, size: SizeValues) -> Observer:
        latest_size, works = self._latest
        if latest_size is not size:
            described = self._kernels.items()
            works = {kernel: KernelWork(each.formulas, size) for kernel, each in described if each.formulas}
            self._latest = size, works

        def observe(kernel: FusedKernel) -> AbstractContextManager[None]:
            name, instance, source, formulas = self._kernels[kernel]
            if formulas is None:
                return recording.event(name, "op", None, instance, source)
            return recording.event(name, "fused", context, instance, source, works[kernel])

        return observe
