"""Graphs that serve many sizes, for a routine in which few kernels depend on the sizes that keep changing.

In a decoding step the cache grows by a row, but only attention and the appends notice. The other kernels are
*steady*: they are bound once, with their buffers at the bottom of the arena, and the runs of them between two
changing kernels are captured as graphs. A new size then binds and launches only the changing kernels.
"""

import operator
from collections.abc import Collection, Hashable, Sequence

from oarlock.graph.sizes import SizeValues
from oarlock.kernels.gpu.graphs import Graphs, steps_of
from oarlock.kernels.gpu.launches import Bases, Launch
from oarlock.kernels.gpu.routine import Binding, GPURoutine

# Each graph is itself a launch, and its capture is repaid only if it saves a good many in every run.
_LEAST_SAVED_LAUNCHES = 8
_LEAST_SAVED_SHARE = 1 / 3
_LEAST_ARENA_STEP = 4 * 2**20


class SteadyPart:
    """Serves all sizes whose values differ from `values` only at the `changing` positions."""

    def __init__(
        self, routine: GPURoutine, size: SizeValues, values: list[int], changing: frozenset[int]
    ) -> None:
        self._routine, self.changing, self._allows_tf32 = routine, changing, routine.context.allow_tf32
        self._values = values.copy()
        # The first value is always 0. With it the getter has an item to get, even if every size changes.
        self._get_steady = operator.itemgetter(0, *set(range(routine.first_size, len(values))) - changing)
        self._steady_values = self._get_steady(values)
        self._kernels = [each for each in routine.kernels if not changing.isdisjoint(each.sizes)]
        self._stack = routine.stack.of_those(changing.__contains__)
        steady = [each for each in routine.kernels if changing.isdisjoint(each.sizes)]
        stack = routine.stack.of_those(lambda position: position not in changing)
        self._binding = binding = routine.bind(size, self._values, steady, stack)
        self.launches = binding.launches
        self._graphs = Graphs(
            routine.context,
            binding.launches,
            lambda: steps_of(binding.launches, binding.span_of),
            routine.control.words,
            gaps=[each.number for each in self._kernels],
        )

    def serves(self, values: list[int]) -> bool:
        is_alike: bool = self._get_steady(values) == self._steady_values
        return is_alike and self._allows_tf32 == self._routine.context.allow_tf32

    def bind(self, size: SizeValues, values: list[int]) -> Binding:
        """The changing kernels alone, with their buffers above the steady ones."""
        routine = self._routine
        values = self._values[: routine.first_size] + values[routine.first_size :]
        binding = routine.bind(size, values, self._kernels, self._stack, self._binding.arena_bytes)
        # The graphs are lost whenever the arena moves, so it grows in large steps.
        step = max(_LEAST_ARENA_STEP, 2 ** binding.arena_bytes.bit_length() // 8)
        return binding._replace(arena_bytes=-(-binding.arena_bytes // step) * step)

    def launches_with(self, changing: Sequence[Launch], frozen: Hashable, bases: Bases) -> list[Launch]:
        """All the launches of a run, in order."""
        return sorted([*self._graphs.launches_at(frozen, bases), *changing], key=operator.itemgetter(0))


class SteadyPartFinder:
    """Watches the sizes that a routine is bound to. Use it under the context's lock."""

    def __init__(self, routine: GPURoutine) -> None:
        self._routine = routine
        self._last: list[int] | None = None
        self._part: SteadyPart | None = None

    def part_for(self, size: SizeValues, values: list[int]) -> SteadyPart | None:
        last, self._last = self._last, values.copy()
        if self._part is not None and self._part.serves(values):
            return self._part
        if last is None:
            return None
        changed = frozenset(position for position, value in enumerate(values) if value != last[position])
        # A size that changes only now and then joins those that have changed before.
        for changing in [changed | self._part.changing, changed] if self._part else [changed]:
            if changed and self._is_worthwhile(changing):
                self._part = SteadyPart(self._routine, size, values, changing)
                return self._part
        return None

    def _is_worthwhile(self, changing: Collection[int]) -> bool:
        are_steady = [each.sizes.isdisjoint(changing) for each in self._routine.kernels]
        saved = sum(map(operator.and_, are_steady, are_steady[1:]))
        return saved >= max(_LEAST_SAVED_LAUNCHES, _LEAST_SAVED_SHARE * len(are_steady))
