"""Capturing launches as CUDA graphs.

A graph freezes its pointers. The arena and the state rarely move, but feeds and results move with every run,
so generated kernels find those through the control block. The libraries need real addresses: what they touch
is staged in the arena if it is small, and otherwise the call stays outside the graph.
"""

import bisect
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.support.caches import remember
from oarlock.kernels.arena import aligned
from oarlock.kernels.gpu.branches import Footprint, Span
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.launches import (
    ARENA,
    NO_BASE,
    Argument,
    Bases,
    Launch,
    Load,
    Rows,
    SpanOf,
    copy_rows,
    move,
)

# A graph is kept for each recent set of the addresses that it freezes.
_MOST_GRAPHS = 4
# Copying this much takes about as long as launching a library call from Python.
_MOST_STAGED_BYTES = 4 * 2**20

Step: TypeAlias = tuple[Launch, Footprint]


class _Replay(NamedTuple):
    """A graph does not keep the code of its kernels loaded, so what launched them is kept with it."""

    graph: Any
    launchers: Collection[Callable[..., None]]

    def launch(self, stream: Any) -> None:
        self.graph.launch(stream)


class Graphs:
    """Gives the launches themselves until a set of addresses recurs, and from then on graphs in their place.

    What runs only once, as a startup program or a rare shape does, is not worth capturing. The first run also
    lets the libraries load their kernels, which they must not do during a capture.

    `steps` makes what is captured. `words` has the control block's word for each base that moves between
    runs. No graph reaches across one of the sorted `gaps`, which are the numbers of other launches.
    """

    def __init__(
        self,
        context: GPUContext,
        launches: Sequence[Launch],
        steps: Callable[[], list[Step]],
        words: Mapping[int, int],
        gaps: Sequence[int] = (),
    ) -> None:
        self._context, self._launches, self._steps = context, launches, steps
        self._words, self._gaps = words, gaps
        self._captured: dict[Hashable, list[Launch] | None] = {}

    def launches_at(self, frozen: Hashable, bases: Bases) -> Sequence[Launch]:
        """`frozen` stands for all the bases that have no word."""
        if (pieces := self._captured.get(frozen)) is None:
            pieces = self._capture(bases) if frozen in self._captured else None
            remember(self._captured, frozen, pieces, _MOST_GRAPHS)
        return self._launches if pieces is None else pieces

    def _capture(self, bases: Bases) -> list[Launch] | None:
        """None if a capture is invalidated."""
        through_words: dict[int, Argument] = {}
        for base, word in self._words.items():
            through_words |= {base: (NO_BASE, 0), -base: (NO_BASE, word)}
        pieces: list[Launch] = []
        for gap, grouped in itertools.groupby(self._steps(), self._next_gap):
            launches, footprints = zip(*grouped, strict=True)
            if gap is None:
                pieces += launches
                continue
            issues = [functools.partial(each.moved(through_words).issue, bases=bases) for each in launches]
            if (graph := self._context.capture(issues, footprints)) is None:
                return None
            replay = _Replay(graph, {each.run for each in launches})
            pieces.append(Launch(launches[0].number, None, replay.launch))
        return pieces

    def _next_gap(self, step: Step) -> int | None:
        """None for a launch that must stay outside the graphs."""
        launch = step[0]
        moves = launch.needs_addresses and any(base in self._words for base, _ in launch.arguments)
        return None if moves or not launch.can_be_captured else bisect.bisect(self._gaps, launch.number)


def steps_of(launches: Sequence[Launch], span_of: SpanOf) -> list[Step]:
    span_of = functools.cache(span_of)
    return [(each, each.footprint(span_of)) for each in launches]


class Moving(NamedTuple):
    """A feed or a result."""

    length: int
    is_result: bool


class Staging:
    """Places in the arena, from `start` to `end`, for the small feeds and results that libraries touch."""

    def __init__(
        self, launches: Sequence[Launch], moving: Callable[[int], Moving | None], start: int
    ) -> None:
        self._launches, self.end = launches, start
        self._staged: dict[int, tuple[Span, bool]] = {}
        for base in {base for each in launches if each.needs_addresses for base, _ in each.arguments}:
            if (slot := moving(base)) and 0 < slot.length <= _MOST_STAGED_BYTES:
                self._staged[base] = Span(ARENA, self.end, self.end + slot.length), slot.is_result
                self.end += aligned(slot.length)

    def steps(self, load: Load, span_of: SpanOf) -> list[Step]:
        """The launches on the staged places, between the copies to and from those."""
        moves: dict[int, Argument] = {}
        before: list[Step] = []
        after: list[Step] = []
        for base, (staged, is_result) in self._staged.items():
            moves |= move(base, ARENA, staged.start)
            length = staged.end - staged.start
            own, outer, inner = Span(base, 0, length), Rows(base, 0), Rows(ARENA, staged.start)
            if is_result:
                after.append((copy_rows(load, sys.maxsize, outer, inner, length), Footprint([staged], [own])))
            else:
                before.append((copy_rows(load, 0, inner, outer, length), Footprint([own], [staged])))
        return [*before, *steps_of([each.moved(moves) for each in self._launches], span_of), *after]
