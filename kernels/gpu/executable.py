"""A bound segment on the GPU: launched kernel by kernel until its sizes recur, then replayed as a graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from oarlock.graph.sizes import SizeValues
from oarlock.graph.support.caches import remember
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.kernels.compiler import FusedKernel
from oarlock.kernels.context import Array
from oarlock.kernels.gpu.graphs import Recorder
from oarlock.kernels.gpu.routine import GPURoutine, Issue

# A graph is kept for each recent set of addresses of the arena and the state.
_MOST_GRAPHS = 4


class GPUExecutable:
    def __init__(self, routine: GPURoutine, size: SizeValues) -> None:
        self._routine, self._context, self._size = routine, routine.context, size
        self._no_words = [0] * (routine.arena_slot + 2)
        self._bind()

    def _bind(self) -> None:
        """A change of `allow_tf32` repeats this, since library calls depend on it."""
        allows_tf32 = self._context.allow_tf32
        self._binding = self._routine.bind(self._size)
        self._allows_tf32, self._arena_bytes = allows_tf32, self._binding.arena_bytes
        self._recorder: Recorder | None = None
        self._graphs: dict[tuple[int, ...], list[Issue] | None] = {}

    def _bases(self, arrays: list[Array]) -> list[int]:
        """Also brings the control block up to date. The caller holds the lock."""
        if self._context.allow_tf32 != self._allows_tf32:
            self._bind()
        return [
            *self._routine.control.update(arrays),
            self._context.arena.address(self._arena_bytes),
            *self._no_words,
        ]

    def _results(self) -> list[Array]:
        try:
            # The executor has activated the context, and this is a microsecond quicker than asking it.
            empty = self._context.xp.ndarray
            return [empty(shape, dtype) for shape, dtype in self._binding.results]
        except MemoryError:
            return [self._context.allocate(shape, dtype) for shape, dtype in self._binding.results]

    def run(self, inputs: list[Array]) -> list[Array]:
        context, routine, results = self._context, self._routine, self._results()
        with context.lock:
            bases = self._bases(inputs + results)
            frozen = (bases[routine.arena_slot], *[bases[slot] for slot in routine.control.state])
            if (pieces := self._graphs.get(frozen) or self._capture(frozen, bases)) is None:
                with uninterrupted():
                    for launch in self._binding.launches:
                        launch.issue(context.stream, bases)
                return results
            # All state writes are in the last piece, so an interrupt comes before or after them.
            for issue in pieces:
                issue(context.stream, bases)
        return results

    def _capture(self, frozen: tuple[int, ...], bases: list[int]) -> list[Issue] | None:
        """None if this run must launch kernel by kernel. Staging may move the arena, and change `bases`."""
        if frozen not in self._graphs:
            # What runs only once, as a startup program or a rare shape does, is not worth capturing.
            return remember(self._graphs, frozen, None, _MOST_GRAPHS)
        if self._recorder is None:
            self._recorder = Recorder(self._routine, self._binding, self._size)
            self._arena_bytes = self._recorder.arena_bytes
            bases[self._routine.arena_slot] = address = self._context.arena.address(self._arena_bytes)
            frozen = (address, *frozen[1:])
        return remember(self._graphs, frozen, self._recorder.capture(bases), _MOST_GRAPHS)

    def run_observed(
        self, inputs: list[Array], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> list[Array]:
        results = self._results()
        with self._context.lock:
            bases = self._bases(inputs + results)
            for launch in self._binding.launches:
                with observe(launch.kernel):
                    launch.issue(self._context.stream, bases)
        return results
