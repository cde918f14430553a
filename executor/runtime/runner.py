"""A plan made ready to run: its contexts looked up, its literals in place, its values numbered."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.blocks import passed_values
from oarlock.executor.planner.passes.schedule import is_copy
from oarlock.executor.planner.plan import Plan
from oarlock.executor.profiler.events import Recording
from oarlock.executor.runtime.calls import has_replayed_calls, in_iteration, recording_calls
from oarlock.executor.runtime.finite_check import FiniteCheck, unchecked_values
from oarlock.executor.runtime.profiled_run import Entry, ProfiledRun
from oarlock.executor.runtime.requests import check_shared_sizes, shared_sizes
from oarlock.executor.runtime.scope import Scope
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.executor.runtime.state import Snapshot, StateReader
from oarlock.executor.runtime.steps import CopyStep, KernelStep, Step
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.graph.support.locks import cached_property
from oarlock.kernels.context import Array
from oarlock.kernels.pool import POOL
from oarlock.kernels.reservations import Reservation
from oarlock.kernels.turns import Claim, in_turn, with_reservation


class Runner:
    """Holds nothing that belongs to one run, so threads can share it."""

    def __init__(
        self, plan: Plan, check_nan_inf: bool = False, unchecked: Collection[Value] | None = None
    ) -> None:
        """`unchecked` is given for an owned block: those of its arguments that no op has computed."""
        flow = plan.flow
        # A block may yield its arguments, since the step of its owner sees to who owns what.
        lent = set() if unchecked is None else set(flow.feeds.values())
        self.has_replayed_calls = has_replayed_calls(plan)
        self._starts_record = self.has_replayed_calls and unchecked is None
        if unchecked is None:
            unchecked = [*flow.feeds.values(), *flow.state.values()]
        self._unchecked = unchecked_values(flow, unchecked) if check_nan_inf else None
        self.plan = plan
        self._context = POOL.get(flow.place)
        updated = {name for segment in plan.segments for name in segment.updates}
        fixed = {value for segment in plan.segments for value in segment.fixed}
        self.state = (
            StateReader(flow.state, fixed, updated, flow.writes) if flow.state or flow.writes else None
        )
        self._shared_sizes = [] if lent else shared_sizes(flow.feeds)
        given = [*flow.feeds.values(), *flow.state.values(), *flow.constants]
        computed = [value for step in plan.steps for value in step.outputs]
        numbers = {value: number for number, value in enumerate([*given, *computed])}
        self.rest = [
            array if value.place.is_host else self._context.to_device(array)
            for value, array in flow.constants.items()
        ] + [None] * len(computed)
        # The last stands for the versions of the state, of which there may be none.
        self.rest.append([])

        writes = {name: value for name, value in flow.writes.items() if name not in updated}
        self._writes = [(name, value.place) for name, value in writes.items()]
        leaving = [*flow.fetches, *writes.values()]
        self._leaving = [numbers[value] for value in leaving]
        # What leaves a run must belong to its new owner alone.
        unclaimed = set(computed)
        self._shared = []
        for index, value in enumerate(leaving):
            if value not in unclaimed and value not in lent:
                self._shared.append(index)
            unclaimed.discard(value)

        alive = {*leaving, *given}
        self._steps: list[tuple[Step, list[int]]] = []
        for step in reversed(plan.steps):
            read = step.inputs if isinstance(step, Segment) else [value for _, value in step.reads()]
            dead = {numbers[value] for value in (*read, *step.outputs) if value not in alive}
            alive.update(read)
            self._steps.append((self._make_step(step, numbers), sorted(dead)))
        self._steps.reverse()
        # Only the last segment updates state in place, and only downloads follow it.
        cut = next(
            (number for number, step in enumerate(plan.steps) if isinstance(step, Segment) and step.updates),
            len(plan.steps),
        )
        self._reading = _Stretch(plan.steps[:cut], self._steps[:cut])
        self._updating = _Stretch(plan.steps[cut:], self._steps[cut:])
        self._updater = self._steps[cut][0] if updated else None
        self._calls_back = _calls_back(plan)

    @property
    def sole_segment(self) -> SegmentStep | None:
        step = self._steps[0][0] if len(self._steps) == 1 else None
        return step if isinstance(step, SegmentStep) else None

    def _make_step(self, step: Node | Segment, numbers: dict[Value, int]) -> Step:
        if isinstance(step, Segment):
            return SegmentStep(step, numbers)
        if is_copy(step):
            return CopyStep(step, numbers)
        blocks: dict[str, Callable[..., Any]] = {
            name: functools.partial(_run_block, self._block_runner(step, plan))
            for name, plan in step.blocks.items()
        }
        # What a block yields has been checked inside it.
        if self._unchecked is None or blocks:
            return KernelStep(step, numbers, blocks)
        return KernelStep(step, numbers, blocks, FiniteCheck(step, numbers, self._unchecked))

    def _block_runner(self, owner: Node, plan: Plan) -> "Runner":
        if self._unchecked is None:
            return Runner(plan, unchecked=())
        pairs = zip(plan.flow.feeds.values(), passed_values(owner), strict=True)
        return Runner(plan, True, [argument for argument, value in pairs if value in self._unchecked])

    def run(self, arrays: list[Array], scope: Scope) -> list[Array]:
        """Takes over the list of checked feeds, and returns the fetches."""
        if self._starts_record:
            with recording_calls():
                return self._run(arrays, scope)
        return self._run(arrays, scope)

    def _run(self, arrays: list[Array], scope: Scope) -> list[Array]:
        if self._shared_sizes:
            check_shared_sizes(self._shared_sizes, arrays)
        if (state := self.state) is None:
            arrays += self.rest
            self._reading.run(arrays)
            return self._results(arrays)
        claim = state.claim(scope)
        if not self._calls_back:
            return in_turn(claim, self._step, (arrays, scope))
        return with_reservation(
            claim.written, functools.partial(self._step_between_turns, (arrays, scope), claim)
        )

    def _step_between_turns(
        self, run: tuple[list[Array], Scope], claim: Claim, reservation: Reservation
    ) -> list[Array]:
        """The user's function may wait for a run in another thread, so it is called with no turn held."""

        def begin(_: None) -> Snapshot:
            snapshot = self._begin(run)
            reservation.before_write, reservation.is_computing = snapshot.keep_apart, True
            return snapshot

        def finish(snapshot: Snapshot) -> list[Array]:
            snapshot.put_back_updated()
            return self._finish(run, snapshot)

        snapshot = in_turn(claim, begin, None)
        self._reading.run(run[0])
        reservation.is_computing = False
        return in_turn(claim, finish, snapshot)

    def _step(self, run: tuple[list[Array], Scope]) -> list[Array]:
        snapshot = self._begin(run)
        if self._reading.entries:
            self._reading.run(run[0])
        return self._finish(run, snapshot)

    def _begin(self, run: tuple[list[Array], Scope]) -> Snapshot:
        arrays, scope = run
        assert self.state is not None
        snapshot = self.state.read(scope)
        arrays += snapshot.arrays
        arrays += self.rest
        arrays[-1] = snapshot.versions()
        return snapshot

    def _finish(self, run: tuple[list[Array], Scope], snapshot: Snapshot) -> list[Array]:
        arrays, scope = run
        if not self._writes:
            if snapshot.updated:
                snapshot.updating(self._updating.run, arrays)
            return self._results(arrays)
        # Updates in place and the other writes must not be parted. The native loop lets signals through
        # until it comes to the updates, and compiling is done beforehand.
        if not snapshot.updated:
            results = self._settled_results(arrays)
        elif Recording.active is None and isinstance(self._updater, SegmentStep):
            self._updater.make_ready(arrays)
        with uninterrupted():
            if snapshot.updated:
                snapshot.updating(self._updating.run, arrays)
                results = self._settled_results(arrays)
            for (name, place), array in zip(self._writes, results[-len(self._writes) :], strict=True):
                scope.tensor_for(name).hold(array, place)
        return results[: -len(self._writes)]

    def _results(self, arrays: list[Array]) -> list[Array]:
        results = [arrays[number] for number in self._leaving]
        for index in self._shared:
            results[index] = results[index].copy(order="C")
        return results

    def _settled_results(self, arrays: list[Array]) -> list[Array]:
        results = self._results(arrays)
        # A device reports a bad index only now, and a failed step must leave the scope as it was.
        self._context.raise_pending()
        return results


class _Stretch:
    """Some of a plan's steps in a row."""

    def __init__(self, planned: Sequence[Node | Segment], entries: Sequence[Entry]) -> None:
        self._planned, self.entries = planned, entries

    @cached_property
    def _profiled(self) -> ProfiledRun:
        return ProfiledRun(self._planned, self.entries)

    def run(self, arrays: list[Array]) -> None:
        if (recording := Recording.active) is not None:
            self._profiled.run(arrays, recording)
            return
        for step, dead in self.entries:
            step.run(arrays)
            for number in dead:
                arrays[number] = None


def _calls_back(plan: Plan) -> bool:
    """Whether an op has a function of the user's among its attributes."""
    return any(
        any(map(callable, step.attributes.values())) or any(map(_calls_back, step.blocks.values()))
        for step in plan.steps
        if isinstance(step, Node)
    )


_NO_STATE = Scope()


def _run_block(runner: Runner, arguments: list[Array], iteration: int | None = None) -> list[Array]:
    if iteration is not None and runner.has_replayed_calls:
        with in_iteration(iteration):
            return runner.run(list(arguments), _NO_STATE)
    return runner.run(list(arguments), _NO_STATE)
