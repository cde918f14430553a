"""Graphs that serve many sizes, for a routine in which few kernels depend on the sizes that keep changing.

In a decoding step the cache grows by a row, but only attention and the appends notice. The other kernels are
*steady*: they are bound once, with their buffers at the bottom of the arena. A generated kernel that changes
joins their graph and reads its sizes from a table, so a new size only rewrites that. A library call or a loop
that changes is bound again, and is launched between two graphs.
"""

import operator
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from oarlock.graph.sizes import SizeValues
from oarlock.graph.support.caches import remember
from oarlock.kernels.arena import aligned
from oarlock.kernels.gpu.binding import Binding, KernelBinder
from oarlock.kernels.gpu.generated_call import Stages
from oarlock.kernels.gpu.graphs import Graphs, steps_of
from oarlock.kernels.gpu.launches import Launch
from oarlock.kernels.gpu.routine import GPURoutine, Kernel
from oarlock.kernels.gpu.size_table import SizeTable, numbers_of, signature

# A steady part takes a compile and a capture, which only a good many saved launches in every run repay.
_LEAST_STEADY_KERNELS = 16
_LEAST_STEADY_SHARE = 1 / 2
# Kernels that have had more signatures than this stay outside the graphs, since each one costs a capture.
_MOST_SIGNATURES = 12
_MOST_VARIANTS = 16
_LEAST_ARENA_STEP = 4 * 2**20

_NUMBER = operator.attrgetter("number")


class _Variant(NamedTuple):
    """The steady kernels and those in the `table`, while the latter keep their code and their blocks."""

    table: SizeTable
    launches: list[Launch]
    graphs: Graphs
    outside: list[Kernel]


class SharedBinding(NamedTuple):
    """What one set of sizes adds to a steady part. `own` has only the kernels outside the graphs."""

    own: Binding
    variant: _Variant
    numbers: list[int]
    values: list[int]

    def launches_at(self, frozen: Hashable, bases: list[int]) -> list[Launch]:
        """Brings the table up to date, and returns what a run must issue."""
        self.variant.table.update(self.numbers, self.values, bases)
        return sorted([*self.variant.graphs.launches_at(frozen, bases), *self.own.launches], key=_NUMBER)

    @property
    def launches(self) -> list[Launch]:
        return sorted([*self.variant.launches, *self.own.launches], key=_NUMBER)


class SteadyPart:
    """Serves all sizes whose values differ from `values` only at the `changing` positions."""

    def __init__(
        self, routine: GPURoutine, size: SizeValues, values: list[int], changing: frozenset[int]
    ) -> None:
        self._routine, self.changing, self._allows_tf32 = routine, changing, routine.context.allow_tf32
        # The first value is always 0. With it the getter has an item to get, even if every size changes.
        self._get_steady = operator.itemgetter(0, *set(range(routine.first_size, len(values))) - changing)
        self._values, self._steady_values = values.copy(), self._get_steady(values)
        routine.stack.of_those(lambda length: length not in changing).fill_in(self._values, size, 0)
        steady = [each for each in routine.kernels if changing.isdisjoint(each.sizes)]
        self._binding = KernelBinder(routine, size, self._values).bind(steady)
        # For the order of a graph's launches, all the changing buffers count as one piece of memory.
        self._stack = routine.stack.of_those(changing.__contains__)
        for position in self._stack.positions:
            self._values[position] = self._binding.arena_bytes
        groups: dict[Hashable, list[Kernel]] = {}
        for kernel in routine.kernels:
            if not changing.isdisjoint(kernel.sizes):
                groups.setdefault((kernel.form, *kernel.form_sizes), []).append(kernel)
        self._groups = [(kernels, set[Hashable]()) for kernels in groups.values()]
        self._variants: dict[Hashable, _Variant] = {}

    def serves(self, values: list[int]) -> bool:
        is_alike: bool = self._get_steady(values) == self._steady_values
        return is_alike and self._allows_tf32 == self._routine.context.allow_tf32

    def bind(self, size: SizeValues, values: list[int]) -> SharedBinding:
        routine = self._routine
        values = self._values[: routine.first_size] + values[routine.first_size :]
        self._stack.fill_in(values, size, self._binding.arena_bytes)
        binder = KernelBinder(routine, size, values)
        # For each group its stages and their signature, or None twice if it stays outside the graphs.
        bound: list[Stages | None] = []
        signatures: list[Hashable] = []
        for kernels, seen in self._groups:
            stages = binder.stages_of(kernels[0])
            if stages is not None and len(seen) <= _MOST_SIGNATURES:
                seen.add(found := signature(stages))
            else:
                stages = found = None
            bound.append(stages)
            signatures.append(found)
        if (variant := self._variants.get(key := tuple(signatures))) is None:
            variant = remember(self._variants, key, self._new_variant(bound, values), _MOST_VARIANTS)
        own, in_table = binder.bind(variant.outside), list(filter(None, bound))
        arena_bytes = own.arena_bytes + aligned(max([each.scratch_bytes for each in in_table], default=0))
        # The graphs are lost whenever the arena moves, so it grows in large steps.
        step = max(_LEAST_ARENA_STEP, 2 ** arena_bytes.bit_length() // 8)
        own = own._replace(arena_bytes=-(-arena_bytes // step) * step)
        return SharedBinding(own, variant, numbers_of(in_table), values)

    def _new_variant(self, bound: Sequence[Stages | None], values: list[int]) -> _Variant:
        routine, span_of = self._routine, self._binding.span_of
        groups = [(kernels, stages) for (kernels, _), stages in zip(self._groups, bound, strict=True)]
        outside = sorted([each for kernels, stages in groups if not stages for each in kernels], key=_NUMBER)
        in_table = [(kernels, stages) for kernels, stages in groups if stages]
        table = SizeTable(routine, in_table, values, self.changing.union(self._stack.positions))
        launches = sorted([*self._binding.launches, *table.launches], key=_NUMBER)
        gaps = [each.number for each in outside]
        graphs = Graphs(
            routine.context, launches, lambda: steps_of(launches, span_of), routine.control.words, gaps
        )
        return _Variant(table, launches, graphs, outside)


class SteadyPartFinder:
    """Watches the sizes that a routine is bound to. Use it under the context's lock."""

    def __init__(self, routine: GPURoutine) -> None:
        self._routine = routine
        self._recent: list[list[int]] = []
        self._part: SteadyPart | None = None

    def part_for(self, size: SizeValues, values: list[int]) -> SteadyPart | None:
        recent, self._recent = self._recent, [*self._recent[-1:], values.copy()]
        if self._part is not None and self._part.serves(values):
            return self._part
        # Two sizes are no trend: a last, smaller batch is the usual cause.
        if len(recent) < 2:
            return None
        triples = enumerate(zip(values, *recent, strict=True))
        changed = frozenset(position for position, (new, one, other) in triples if not new == one == other)
        # A size that changes only now and then joins those that have changed before.
        for changing in [changed | self._part.changing, changed] if self._part else [changed]:
            if changed and self._is_worthwhile(changing):
                self._part = SteadyPart(self._routine, size, values, changing)
                return self._part
        return None

    def _is_worthwhile(self, changing: Collection[int]) -> bool:
        kernels = self._routine.kernels
        steady = sum([each.sizes.isdisjoint(changing) for each in kernels])
        return steady >= max(_LEAST_STEADY_KERNELS, _LEAST_STEADY_SHARE * len(kernels))
