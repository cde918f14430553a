"""The short way through a run, for a plan that is one segment on the host and for feeds like the last.

A small step takes less time than the general way's bookkeeping.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from oarlock.executor.runtime.runner import Runner
from oarlock.executor.runtime.scope import Scope
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.executor.runtime.state import Snapshot
from oarlock.graph.support.caches import remember
from oarlock.graph.variable import Variable
from oarlock.kernels.context import HostArray
from oarlock.kernels.turns import Claim, in_turn
from oarlock.kernels.versions import CHANGES

Shortcut = Callable[[dict[str, Any]], list[HostArray] | None]
_MOST_SHAPES = 32
_NO_STATE = Snapshot([], [], [], Claim(frozenset(), frozenset()))


class Shortcuts:
    """Those of one plan in one scope. They hold the state's arrays, so they go when a snapshot would."""

    latest: Shortcut

    def __init__(self, versions: object) -> None:
        self.versions = versions
        self.made: dict[tuple[Any, ...], Shortcut] = {}


class DirectRun:
    """`CHANGES.snapshots[self, id(scope)].latest(feed)` gives the fetches, or None with nothing done."""

    def __init__(self, runner: Runner, step: SegmentStep) -> None:
        self._state, self._rest, self._step = runner.state, runner.rest, step
        self._order = [step.segment.outputs.index(each) for each in runner.plan.flow.fetches]
        self._runs = itertools.count()

    @staticmethod
    def of(runner: Runner) -> "DirectRun | None":
        step, flow = runner.sole_segment, runner.plan.flow
        if step is None or not flow.place.is_host or step.segment.read_as_sizes:
            return None
        is_fetched_once = sorted(map(id, step.segment.outputs)) == sorted(map(id, flow.fetches))
        return (
            DirectRun(runner, step)
            if is_fetched_once and flow.writes.keys() == step.segment.updates.keys()
            else None
        )

    def is_worth_it(self) -> bool:
        return next(self._runs) >= 2

    def recogniser(self, request: list[Any]) -> Callable[[list[Any]], object] | None:
        """A function that gives this plan's key in `snapshots` for such a [feed, fetch list, scope, ...]."""
        from oarlock.kernels.cpu.runtime.fast_path import recogniser  # The back end is imported on first use.

        feed, fetches, scope, *_ = request
        # A list inside the list could change and still be the same object.
        is_flat = type(fetches) is list and all(isinstance(each, str | Variable) for each in fetches)
        return recogniser(request, (self, id(scope))) if is_flat and type(feed) is dict else None

    def learn(self, feeds: list[HostArray], scope: Scope) -> None:
        """Feeds like these have just passed every check."""
        if self._state is None:
            self._learn(feeds, scope)
        else:  # Reading the state may move or seed it.
            in_turn(self._state.claim(scope), functools.partial(self._learn, feeds), scope)

    def _learn(self, feeds: list[HostArray], scope: Scope) -> None:
        before, key = CHANGES.last_rebinding, (self, id(scope))
        # Before the snapshot, so that old arrays never get among shortcuts that are newer.
        known = CHANGES.snapshots.get(key)
        snapshot = self._state.read(scope) if self._state else _NO_STATE
        versions, arrays = snapshot.versions(), [*feeds, *snapshot.arrays, *self._rest]
        shapes = tuple([feed.shape for feed in feeds])
        if known is None or known.versions != versions:
            known = Shortcuts(versions)
        if (shortcut := known.made.get(shapes)) is None:
            bound = self._step.bound_for(arrays)
            inputs = [None if number < len(feeds) else arrays[number] for number in bound.passed]
            prepared = self._step.prepared(bound, versions)
            if prepared is None:
                return
            places = {number: position for position, number in enumerate(bound.passed)}
            examples = [(feed, places.get(number, -1)) for number, feed in enumerate(feeds)]
            shortcut = bound.executable.shortcut([*inputs, *prepared], examples)  # type: ignore[attr-defined]
            if snapshot.watched:
                shortcut = functools.partial(snapshot.updating, shortcut)
            if prepared or self._order != sorted(self._order):
                shortcut = self._attended(shortcut, snapshot, versions)
            if self._state:
                taking_turns = bound.executable.taking_turns  # type: ignore[attr-defined]
                # A signal handler may run a program that begins to watch the weights in the middle of a step.
                shortcut = taking_turns(shortcut, snapshot.claim, before, snapshot.mark_updated)
            remember(known.made, shapes, shortcut, _MOST_SHAPES)
        known.latest = shortcut
        CHANGES.keep(key, known, before)

    def _attended(self, native: Shortcut, snapshot: Snapshot, versions: object) -> Shortcut:
        order = None if self._order == sorted(self._order) else self._order

        def run(feed: dict[str, Any]) -> list[HostArray] | None:
            if (latest := snapshot.versions()) is not versions and latest != versions:
                return None
            results = native(feed)
            return results if order is None else results and [results[position] for position in order]

        return run
