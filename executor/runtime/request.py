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
from oarlock.executor.runtime.feeds import FeedChecker
from oarlock.executor.runtime.reservations import Reservation, calls_python
from oarlock.executor.runtime.runner import Runner
from oarlock.executor.runtime.scope import Scope
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.executor.runtime.state import StateLookup, StateReader, write_rates
from oarlock.executor.runtime.steps import Frame
from oarlock.graph.program import Schedule
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.kernels.context import Array
from oarlock.kernels.generator import GENERATOR
from oarlock.kernels.pool import POOL

Result = TypeVar("Result")

# Making a fast path takes a compile, which shapes that come only once or twice would not repay.
_EQUAL_RUNS_FOR_A_FAST_PATH = 3


class Request:
    """A plan with its feed checker, state reader and runner. Threads and scopes can share it."""

    def __init__(
        self,
        plan: Plan,
        feeds: FeedChecker,
        schedules: Mapping[str, Schedule],
        check_nan_inf: bool,
        threads: int | None,
    ) -> None:
        self.flow = flow = plan.flow
        self._feeds, self._state, self._schedules = feeds, StateReader(plan), schedules
        self._runner = Runner(plan, check_nan_inf, threads)
        self._context = POOL.get(flow.place)
        self._written = [*flow.writes, *schedules]
        self._is_writer, self._calls_python = bool(self._written), calls_python(plan)
        # A plan without state takes no lock, and keeps its fast path here and not in a scope.
        self._no_state = None if flow.state or self._written else StateLookup([], [], [], ())

    def run(self, feed: dict[Any, Any], scope: Scope) -> list[Array]:
        """Returns an array for each of the plan's fetches."""
        lookup = self._no_state or scope.lookups.get(self._state)
        if lookup is not None and (fast_path := lookup.fast_path) is not None and Recording.active is None:
            try:
                if lookup is self._no_state:
                    results = fast_path(feed)
                else:
                    results = scope.lock.call(self._is_writer, self._run_fast, feed, scope, lookup)
                if results is not None:
                    return results
            except MemoryError:
                pass  # The general path says which op asked for the memory.
        arrays = self._feeds.checked(feed)
        if self._no_state is not None:
            return self._run_general(feed, arrays, scope)
        if self._calls_python:
            run = functools.partial(self._run_reserved, arrays, scope)
            return scope.reservations.call(scope.tensors(self._written), run)
        return self._locked(scope, self._run_general, feed, arrays, scope)

    def _locked(self, scope: Scope, work: Callable[..., Result], *arguments: Any) -> Result:
        if self._is_writer:
            return scope.write(self._written, work, *arguments)
        return scope.lock.call(False, work, *arguments)

    def _run_fast(self, feed: dict[Any, Any], scope: Scope, lookup: StateLookup) -> list[Array] | None:
        """None if the general path must do the run. No state has changed then."""
        if self._is_writer and scope.reservations:
            return None
        if self._schedules:
            write_rates(scope, self._schedules)
        # The look-up was found before the lock was held, and other plans may have written since its last run.
        root = scope if scope.parent is None else scope.root
        is_current = lookup.as_of is root.version and lookup.epoch == GENERATOR.epoch
        if not is_current and self._state.look_up(scope) is not lookup:
            return None
        if (fast_path := lookup.fast_path) is None:
            return None
        return lookup.update(root, fast_path, feed) if lookup.updated else fast_path(feed)

    def _begin(self, arrays: list[Array], scope: Scope) -> tuple[Frame, StateLookup]:
        if self._schedules:
            write_rates(scope, self._schedules)
        lookup = self._no_state or self._state.look_up(scope)
        if lookup.updates_lent_memory:  # A feed may be a view of it, and must not see the update.
            arrays[:] = [each.copy() for each in arrays]
        return self._runner.new_frame(arrays, lookup.arrays, lookup.versions), lookup

    def _run_general(self, feed: dict[Any, Any], arrays: list[Array], scope: Scope) -> list[Array]:
        frame, lookup = self._begin(arrays, scope)
        self._runner.compute(frame)
        results = self._commit(frame, lookup, scope)
        # A fast path takes only feeds that need no conversion.
        step = self._runner.sole_segment
        if step is not None and not frame.recording and all(map(operator.is_, feed.values(), arrays)):
            self._count_towards_fast_path(step, arrays, frame, lookup)
        return results

    def _count_towards_fast_path(
        self, step: SegmentStep, feeds: list[Array], frame: Frame, lookup: StateLookup
    ) -> None:
        (last, count), kind = lookup.streak, ([each.shape for each in feeds], frame.versions)
        count = count + 1 if kind == last else 1
        lookup.streak = kind, count % _EQUAL_RUNS_FOR_A_FAST_PATH
        if count == _EQUAL_RUNS_FOR_A_FAST_PATH:
            fast_path = step.fast_path(frame, len(feeds), self.flow.fetches)
            if frame.versions is lookup.versions:  # Otherwise a signal handler has changed the weights.
                lookup.fast_path = fast_path

    def _run_reserved(self, arrays: list[Array], scope: Scope, reservation: Reservation) -> list[Array]:
        """The same stages, with the lock released while a `py_func` may be called."""

        def begin() -> tuple[Frame, StateLookup]:
            frame, lookup = self._begin(arrays, scope)
            reservation.begin(scope.tensors(self._written), lookup.tensors)
            return frame, lookup

        def commit() -> list[Array]:
            # A tensor may have been moved, or copied for another such run. The updates go to its new array.
            for number, (tensor, value) in enumerate(
                zip(lookup.tensors, self.flow.state.values(), strict=True)
            ):
                if tensor in lookup.updated and tensor.array is not lookup.arrays[number]:
                    tensor.move_to(value.place)
                    frame.arrays[len(arrays) + number] = tensor.array
            return self._commit(frame, lookup, scope)

        frame, lookup = self._locked(scope, begin)
        self._runner.compute(frame)
        reservation.is_computing = False
        return self._locked(scope, commit)

    def _commit(self, frame: Frame, lookup: StateLookup, scope: Scope) -> list[Array]:
        """Runs the segment that updates state in place, writes the other state, and returns the fetches."""
        runner = self._runner
        if not runner.written:
            if lookup.updated:
                lookup.update(scope.root, runner.update, frame)
            return runner.results(frame)
        # Ctrl-C must not come between the two kinds of write. It is still obeyed while code is compiled, and
        # by the native loop until its first kernel that writes state.
        runner.prepare_update(frame)
        # A device reports a bad index late, and a failed step must leave the scope as it was.
        if not lookup.updated:
            self._context.raise_pending()
        with uninterrupted():
            if lookup.updated:
                lookup.update(scope.root, runner.update, frame)
                self._context.raise_pending()
            results = runner.results(frame)
            for (name, place), array in zip(runner.written, results[len(self.flow.fetches) :], strict=True):
                scope.tensor_for(name).hold(array, place)
        return results[: len(self.flow.fetches)]
