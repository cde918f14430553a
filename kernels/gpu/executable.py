"""A bound segment on the GPU: launched kernel by kernel until its sizes recur, then replayed as a graph."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from oarlock.graph.sizes import SizeValues
from oarlock.graph.support.interrupts import allow_interrupts, uninterrupted
from oarlock.kernels.compiler import FusedKernel
from oarlock.kernels.context import Array
from oarlock.kernels.gpu.binding import KernelBinder
from oarlock.kernels.gpu.graphs import Graphs, Staging
from oarlock.kernels.gpu.launches import ARENA, Launch, Moves
from oarlock.kernels.gpu.loops import Bound, BoundLoop, Stopped, moves_in
from oarlock.kernels.gpu.routine import GPURoutine
from oarlock.kernels.gpu.steady import SharedBinding, SteadyPartFinder
from oarlock.kernels.gpu.undo import undoing_before

# Sizes that share a steady part get a graph of their own after this many runs. By then the launches
# between the shared graphs, if there are any, have cost about as much as a capture does.
_RUNS_FOR_OWN_GRAPH = 8

Observe = Callable[[FusedKernel], AbstractContextManager[Any]]


class GPUExecutable:
    def __init__(self, routine: GPURoutine, finder: SteadyPartFinder, size: SizeValues) -> None:
        self._routine, self._context, self._size = routine, routine.context, size
        self._shared: SharedBinding | None = None
        self._shared_runs = 0
        values = routine.evaluate(size)
        with self._context.lock:
            if (steady := finder.part_for(size, values)) is None:
                self._bind_whole(values)
            else:
                self._shared = steady.bind(size, values)
                self._binding = self._shared.own
                self._allows_tf32, self._arena_bytes = self._context.allow_tf32, self._binding.arena_bytes

    def _bind_whole(self, values: list[int]) -> None:
        routine, size, allows_tf32 = self._routine, self._size, self._context.allow_tf32
        routine.stack.fill_in(values, size, 0)
        binder = KernelBinder(routine, size, values)
        binding = binder.bind(routine.kernels)
        staging = Staging(binding.launches, binder.moving, binding.arena_bytes)
        steps = functools.partial(staging.steps, routine.load, binding.span_of)
        graphs = Graphs(self._context, binding.launches, steps, routine.control.words)
        self._binding, self._graphs, self._shared = binding, graphs, None
        self._allows_tf32, self._arena_bytes = allows_tf32, staging.end

    def _bases(self, arrays: list[Array], may_share: bool) -> list[int]:
        """Also brings the control block up to date. The caller holds the lock."""
        # Library calls depend on `allow_tf32`.
        if self._context.allow_tf32 != self._allows_tf32 or (self._shared and not may_share):
            self._bind_whole(self._routine.evaluate(self._size))
        bases = self._routine.control.update(arrays)
        bases[ARENA] = self._context.arena.address(self._arena_bytes)
        return bases

    def _launches(self, arrays: list[Array]) -> tuple[Sequence[Launch], list[int]]:
        bases = self._bases(arrays, may_share=self._shared_runs < _RUNS_FOR_OWN_GRAPH)
        frozen = self._routine.control.frozen(bases)
        if self._shared is None:
            return self._graphs.launches_at(frozen, bases), bases
        self._shared_runs += 1
        return self._shared.launches_at(frozen, bases), bases

    def _results(self) -> list[Array]:
        try:
            # The executor has activated the context, and this is a microsecond quicker than asking it.
            empty = self._context.xp.ndarray
            return [empty(shape, dtype) for shape, dtype in self._binding.results]
        except MemoryError:
            return [self._context.allocate(shape, dtype) for shape, dtype in self._binding.results]

    def run(self, inputs: list[Array]) -> list[Array]:
        context, results = self._context, self._results()
        with context.lock:
            launches, bases = self._launches(inputs + results)
            # An interrupt comes before or after a single launch, so it need not be held.
            if len(launches) == 1 and launches[0].can_be_captured:
                launches[0].issue(context.stream, bases)
                return results
            with uninterrupted():
                while not self._issue(launches, bases):
                    # Either this raises, or the next line does for a failed check, or the step starts again.
                    allow_interrupts()
                    launches, bases = self._launches(inputs + results)
        return results

    def _issue(self, launches: Sequence[Launch], bases: list[int]) -> bool:
        """False if a long loop has stopped. Then, as after an exception, the step has changed no state."""
        stream = self._context.stream
        try:
            for launch in launches:
                launch.issue(stream, bases)
        except BaseException as error:
            self._undo(launch.number, bases)
            if isinstance(error, Stopped):
                return False
            raise
        return True

    def _undo(self, stop: int, bases: list[int]) -> None:
        """Puts back the windows that the launches before number `stop` have written."""
        for launch in (self._shared or self._binding).launches:
            if launch.kernel and launch.kernel.undoes:
                undoing_before(launch, stop).issue(self._context.stream, bases)

    def run_observed(self, inputs: list[Array], observe: Observe) -> list[Array]:
        results = self._results()
        with self._context.lock:
            bases = self._bases(inputs + results, may_share=False)
            for item in self._binding.items:
                try:
                    self._issue_observed(item, (), bases, observe)
                except BaseException:
                    self._undo(item.number, bases)
                    raise
        return results

    def _issue_observed(
        self, item: Bound, moves: tuple[Moves, ...], bases: list[int], observe: Observe
    ) -> None:
        """`moves` are those of the loops around the item, from the innermost."""
        assert item.kernel is not None
        with nullcontext() if item.kernel.undoes else observe(item.kernel):
            if isinstance(item, BoundLoop):
                for iteration in range(item.iterations):
                    inner = (moves_in(item.slices, iteration), *moves)
                    for each in item.body:
                        self._issue_observed(each, inner, bases, observe)
            else:
                functools.reduce(Launch.moved, moves, item).issue(self._context.stream, bases)
