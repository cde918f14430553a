"""One request, made ready: a plan for certain feed names and fetches, and what each run of it does.

A run checks the feeds, takes the scope's lock, looks the state up, runs the steps and writes the state back.
After a few runs with equal feed shapes, a plan of one segment gets a fast path, which checks the feeds and
runs the segment in one native call. It takes the same lock and the same look-up.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from oarlock.executor.planner.plan import Plan
from oarlock.executor.profiler.events import Recording
from oarlock.executor.runtime.calls import calls_python
from oarlock.executor.runtime.feeds import FeedChecker
from oarlock.executor.runtime.reservations import Reservation
from oarlock.executor.runtime.runner import Runner
from oarlock.executor.runtime.scope import Scope
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.executor.runtime.state import StateLookup, StateReader, write_rates
from oarlock.executor.runtime.steps import Frame
from oarlock.graph.program import Schedule
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.kernels.context import Array
from oarlock.kernels.pool import POOL

Given = TypeVar("Given")
Result = TypeVar("Result")

# Making a fast path takes a compile, which shapes that come only once or twice would not repay.
_EQUAL_RUNS_FOR_A_FAST_PATH = 3


class Request:
    """It holds nothing that belongs to one run or one scope, so threads can share it."""

    def __init__(
        self, plan: Plan, feeds: FeedChecker, schedules: Mapping[str, Schedule], check_nan_inf: bool
    ) -> None:
        self.flow = flow = plan.flow
        self._feeds, self._state, self._schedules = feeds, StateReader(plan), schedules
        self._runner = Runner(plan, check_nan_inf)
        self._written = [*flow.writes, *schedules]
        self._calls_python = calls_python(plan)
        # A plan without state takes no lock, and keeps its fast path here and not in a scope.
        self._no_state = None if flow.state or self._written else StateLookup([], [], [])
        # Whether it has had a fast path in any scope, so that it is worth looking for one.
        self._tries_fast_path = False

    def run(self, feed: dict[Any, Any], scope: Scope) -> list[Array]:
        """Returns an array for each of the plan's fetches."""
        if self._tries_fast_path and Recording.active is None:
            try:
                if (results := self._locked(self._run_fast, feed, scope)) is not None:
                    return results
            except MemoryError:
                pass  # The general path says which op asked for the memory.
        arrays = self._feeds.checked(feed)
        if self._calls_python and self._no_state is None:
            run = functools.partial(self._run_reserved, arrays, scope)
            return scope.reservations.call(scope.tensors(self._written), run)
        return self._locked(self._run_general, (feed, arrays), scope)

    def _locked(self, work: Callable[[Given, Scope], Result], given: Given, scope: Scope) -> Result:
        if self._no_state is not None:
            return work(given, scope)
        if self._written:
            return scope.write(self._written, work, given, scope)
        return scope.lock.call(False, work, given, scope)

    def _look_up(self, scope: Scope) -> tuple[StateLookup, object]:
        """The state, and the versions of the part of it that is fixed."""
        if self._no_state is not None:
            return self._no_state, None
        if self._schedules:
            write_rates(scope, self._schedules)
        lookup = self._state.look_up(scope)
        return lookup, lookup.versions(scope.root)

    def _run_fast(self, feed: dict[Any, Any], scope: Scope) -> list[Array] | None:
        """None if the general path must do the run. No state has changed then."""
        lookup, versions = self._look_up(scope)
        fast_path, made_for = lookup.fast_path or (None, None)
        if fast_path is None or made_for != versions:
            lookup.fast_path = None  # It may hold prepacked weights that are out of date.
            return None
        return lookup.update(scope.root, fast_path, feed) if lookup.updated else fast_path(feed)

    def _run_general(self, given: tuple[dict[Any, Any], list[Array]], scope: Scope) -> list[Array]:
        (feed, arrays), (lookup, versions) = given, self._look_up(scope)
        frame = self._runner.new_frame(arrays, lookup.arrays, versions)
        self._runner.compute(frame)
        results = self._commit(frame, lookup, scope)
        # A fast path takes only feeds that need no conversion.
        if (
            self._runner.sole_segment
            and not frame.recording
            and all(map(operator.is_, feed.values(), arrays))
        ):
            self._count_towards_fast_path(self._runner.sole_segment, arrays, frame, lookup)
        return results

    def _count_towards_fast_path(
        self, step: SegmentStep, feeds: list[Array], frame: Frame, lookup: StateLookup
    ) -> None:
        (last, count), kind = lookup.streak, ([each.shape for each in feeds], frame.versions)
        count = count + 1 if kind == last else 1
        lookup.streak = kind, count % _EQUAL_RUNS_FOR_A_FAST_PATH
        if count == _EQUAL_RUNS_FOR_A_FAST_PATH and (
            made := step.fast_path(frame, len(feeds), self.flow.fetches)
        ):
            lookup.fast_path, self._tries_fast_path = (made, frame.versions), True

    def _run_reserved(self, arrays: list[Array], scope: Scope, reservation: Reservation) -> list[Array]:
        """The same stages, with the lock released while a `py_func` may be called."""

        def begin(arrays: list[Array], scope: Scope) -> tuple[Frame, StateLookup]:
            lookup, versions = self._look_up(scope)
            reservation.begin(scope.tensors(self._written), lookup.tensors)
            return self._runner.new_frame(arrays, lookup.arrays, versions), lookup

        def commit(frame: Frame, scope: Scope) -> list[Array]:
            # A reader may have moved a tensor to another place, but the updates go to the arrays read here.
            for tensor, array, value in zip(
                lookup.tensors, lookup.arrays, self.flow.state.values(), strict=True
            ):
                if tensor.array is not array and tensor in lookup.updated:
                    tensor.hold(array, value.place)
            return self._commit(frame, lookup, scope)

        frame, lookup = self._locked(begin, arrays, scope)
        self._runner.compute(frame)
        reservation.is_computing = False
        return self._locked(commit, frame, scope)

    def _commit(self, frame: Frame, lookup: StateLookup, scope: Scope) -> list[Array]:
        """Runs the segment that updates state in place, writes the other state, and returns the fetches."""
        runner = self._runner
        if not runner.written:
            if lookup.updated:
                lookup.update(scope.root, runner.update, frame)
            return runner.results(frame)
        # Ctrl-C must not come between the two kinds of write. It is still obeyed while code is compiled, and
        # by the native loop until that comes to the updates.
        runner.prepare_update(frame)
        if not lookup.updated:
            self._raise_device_errors()
        with uninterrupted():
            if lookup.updated:
                lookup.update(scope.root, runner.update, frame)
                self._raise_device_errors()
            results = runner.results(frame)
            for (name, place), array in zip(runner.written, results[len(self.flow.fetches) :], strict=True):
                scope.tensor_for(name).hold(array, place)
        return results[: len(self.flow.fetches)]

    def _raise_device_errors(self) -> None:
        """A device reports a bad index late, and a failed step must leave the scope as it was."""
        POOL.get(self.flow.place).raise_pending()
