"""Capturing a bound routine's launches as CUDA graphs.

A graph freezes its pointers. The arena and the state rarely move, but feeds and results move with every run,
so generated kernels find those through the control block. The libraries need real addresses: what they touch
is staged in the arena if it is small, and otherwise the call stays outside the graph.
"""

import functools
import itertools
import math
from typing import Any

from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.arena import aligned, bytes_of
from oarlock.kernels.gpu.branches import Footprint, Span
from oarlock.kernels.gpu.loop_nest import NAME
from oarlock.kernels.gpu.routine import Binding, GPURoutine, Issue, Launch

# Copying this much takes about as long as launching a library call from Python.
_MOST_STAGED_BYTES = 4 * 2**20
_COPY = f"""extern "C" __global__ void {NAME}(i64 to_word, i64 to, i64 from_word, i64 from, i64 size) {{
    const i64 at = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * 16;
    const int count = size - at < 16 ? size - at : 16;
    if (count <= 0) return;
    auto bytes = load<16>(locate<char>(from_word, from) + at, 1, count);
    store(locate<char>(to_word, to) + at, 1, count, bytes);
}}
"""


class Recorder:
    """Decides what is staged. Its graphs need `arena_bytes` of the arena, which includes the staged slots."""

    def __init__(self, routine: GPURoutine, binding: Binding, size: SizeValues) -> None:
        self._routine, self._binding, self._size = routine, binding, size
        self.arena_bytes = binding.arena_bytes
        self._staged: dict[int, Span] = {}
        for kernel in (each.kernel for each in binding.launches if each.needs_addresses):
            for buffer in (*kernel.reads, *kernel.writes):
                slot, length = routine.locate(buffer, binding)[0], size(bytes_of(buffer))
                if slot not in routine.control.moving or slot in self._staged:
                    continue
                if slot >= routine.input_count:
                    # The buffer may be only the front of the result that it lives in.
                    shape, dtype = binding.results[slot - routine.input_count]
                    length = math.prod(shape) * dtype.itemsize
                if 0 < length <= _MOST_STAGED_BYTES:
                    self._staged[slot] = Span(routine.arena_slot, self.arena_bytes, self.arena_bytes + length)
                    self.arena_bytes += aligned(length)
        # Loading code is not allowed during a capture.
        self._copy: Any = routine.load([_COPY])[0] if self._staged else None

    def capture(self, bases: list[int]) -> list[Issue] | None:
        """What to issue in place of the launches, while the arena and the state stay where they are now.

        None if a capture is invalidated.
        """
        routine, frozen = self._routine, self._with_staged(bases)
        for slot, word in routine.control.moving.items():
            if slot not in self._staged:
                frozen[slot], frozen[routine.arena_slot + 1 + slot] = 0, word
        steps = [self._staging(slot) for slot in self._staged if slot < routine.input_count]
        steps += [(each.issue, self._footprint(each)) for each in self._binding.launches]
        steps += [self._staging(slot) for slot in self._staged if slot >= routine.input_count]
        pieces: list[Issue] = []
        for is_outside, grouped in itertools.groupby(steps, lambda step: step[1] is None):
            issues, footprints = zip(*grouped, strict=True)
            if is_outside:
                pieces += [functools.partial(self._issue_outside, each) for each in issues]
            elif graph := routine.context.capture([_given(each, frozen) for each in issues], footprints):
                pieces.append(functools.partial(_replay, graph))
            else:
                return None
        return pieces

    def _with_staged(self, bases: list[int]) -> list[int]:
        bases = bases.copy()
        for slot, span in self._staged.items():
            bases[slot] = bases[self._routine.arena_slot] + span.start
        return bases

    def _issue_outside(self, issue: Issue, stream: Any, bases: list[int]) -> None:
        issue(stream, self._with_staged(bases))

    def _staging(self, slot: int) -> tuple[Issue, Footprint | None]:
        """The copy of an input to the arena, or of a result from it."""
        staged, is_input = self._staged[slot], slot < self._routine.input_count
        length, moving = staged.end - staged.start, (self._routine.control.moving[slot], 0)

        def issue(stream: Any, bases: list[int]) -> None:
            ends = (0, bases[slot], *moving) if is_input else (*moving, 0, bases[slot])
            self._copy((-(-length // (16 * 256)),), (256,), (*ends, length), stream=stream)

        own = Span(slot, 0, length)
        return issue, Footprint([own], [staged]) if is_input else Footprint([staged], [own])

    def _footprint(self, launch: Launch) -> Footprint | None:
        """The memory that a launch reads and writes. None if it cannot be captured."""
        kernel = launch.kernel
        reads, writes = [*map(self._span, kernel.reads)], [*map(self._span, kernel.writes)]
        if launch.needs_addresses and any(
            each.owner in self._routine.control.moving for each in reads + writes
        ):
            return None
        writes += [Span("scratch")] * bool(launch.scratch_bytes)
        return Footprint(reads, writes, bool(kernel.nest and kernel.nest.checks), kernel.commits)

    def _span(self, buffer: Buffer) -> Span:
        slot, start = self._routine.locate(buffer, self._binding)
        if staged := self._staged.get(slot):
            slot, start = self._routine.arena_slot, staged.start + start
        return Span(slot, start, start + self._size(bytes_of(buffer)))


def _given(issue: Issue, bases: list[int]) -> Any:
    return lambda stream: issue(stream, bases)


def _replay(graph: Any, stream: Any, bases: list[int]) -> None:
    graph.launch(stream)
