"""A plan made ready to run: values numbered, literals on their places, and nodes turned into steps."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.schedule import is_copy
from oarlock.executor.planner.passes.transforms import InsertedNode
from oarlock.executor.planner.pipeline import plan_for_host_driver
from oarlock.executor.planner.plan import Plan
from oarlock.executor.runtime.finite_check import FiniteCheck, unchecked_values
from oarlock.executor.runtime.segment_step import HostDriver, SegmentStep
from oarlock.executor.runtime.side_effects import has_replayed_calls, in_iteration, recording_calls
from oarlock.executor.runtime.steps import CopyStep, Frame, GroupStep, KernelStep, Step, TransformStep
from oarlock.graph.support.interrupts import allow_interrupts
from oarlock.kernels.context import Array
from oarlock.kernels.pool import POOL


class Runner:
    """It knows no scope, and holds nothing that belongs to one run, so threads can share it.

    A run calls `new_frame`, `compute`, `update` and `results`, in that order. Only `update` changes state.
    """

    def __init__(
        self, plan: Plan, check_nan_inf: bool, threads: int | None, unchecked: Collection[Value] | None = None
    ) -> None:
        """`unchecked` is given for an owned block: those of its arguments that no op has computed."""
        flow, is_block = plan.flow, unchecked is not None
        self._threads = threads
        self._has_replayed_calls = has_replayed_calls(plan)
        # For an owned block: picks its arguments from what its owner passes.
        self._taken: Callable[[list[Array]], Sequence[Array]] = list
        given = [*flow.feeds.values(), *flow.state.values()]
        from_outside = given if unchecked is None else unchecked
        self._unchecked = unchecked_values(flow, from_outside) if check_nan_inf else None

        computed = [value for step in plan.steps for value in step.outputs]
        numbers = {value: number for number, value in enumerate([*given, *flow.constants, *computed])}
        context = POOL.get(flow.place)
        # A frame's arrays after the feeds and the state.
        self._rest = [
            array if value.place.is_host else context.to_device(array)
            for value, array in flow.constants.items()
        ] + [None] * len(computed)

        updated = {name for segment in plan.segments for name in segment.updates}
        writes = {name: value for name, value in flow.writes.items() if name not in updated}
        # The state that is not updated in place. Its new arrays follow the fetches in `results`.
        self.written = [(name, value.place) for name, value in writes.items()]
        leaving = [*flow.fetches, *writes.values()]
        self._leaving = [numbers[value] for value in leaving]
        # A block may return its arguments uncopied, since its owner's step copies what is shared.
        self._copied = list(_shared(leaving, computed, flow.feeds.values() if is_block else ()))

        steps = self._make_steps(plan, numbers, kept={*leaving, *given, *flow.constants})
        # Only the last segment updates state in place, and only downloads follow it.
        updaters = (
            n for n, step in enumerate(steps) if isinstance(step, SegmentStep) and step.segment.updates
        )
        cut = next(updaters, len(steps))
        self._computing, self._updating = steps[:cut], steps[cut:]

        # The one step, if a single native call on the host does the whole run and yields the fetches.
        self.sole_segment: SegmentStep | None = None
        if len(steps) == 1 and isinstance(step := steps[0], SegmentStep) and flow.place.is_host:
            is_whole_run = not (self.written or self._copied or step.segment.read_as_sizes)
            self.sole_segment = step if is_whole_run else None

    def new_frame(self, feeds: list[Array], state: list[Array], versions: object) -> Frame:
        frame = Frame([*feeds, *state, *self._rest], versions)
        if frame.recording is not None:
            frame.recording.begin_run()
        return frame

    def compute(self, frame: Frame) -> None:
        """Runs the steps that come before any update."""
        if self._has_replayed_calls:
            with recording_calls():
                frame.run(self._computing)
        else:
            frame.run(self._computing)

    def prepare_update(self, frame: Frame) -> None:
        """Does the slow part of a first `update`, compiling and binding, ahead of it."""
        if self._updating and not frame.recording and isinstance(step := self._updating[0], SegmentStep):
            step.prepare(frame)

    def update(self, frame: Frame) -> None:
        frame.run(self._updating)

    def results(self, frame: Frame) -> list[Array]:
        """The fetches and then the `written` state, each in memory that nothing else has."""
        results = [frame.arrays[number] for number in self._leaving]
        for index in self._copied:
            results[index] = results[index].copy(order="C")
        return results

    def _run_as_block(
        self, versions: object, passed: list[Array], iteration: int | None = None
    ) -> list[Array]:
        """A block has no state: what it uses from outside is among its arguments."""
        allow_interrupts()  # No state has been written yet.
        frame = Frame([*self._taken(passed), *self._rest], versions)
        if iteration is not None and self._has_replayed_calls:
            with in_iteration(iteration):
                frame.run(self._computing)
        else:
            frame.run(self._computing)
        return self.results(frame)

    def _make_steps(self, plan: Plan, numbers: Mapping[Value, int], kept: set[Value]) -> list[Step]:
        """Each transform goes with the op that it serves, so that the profiler can show it beneath that."""
        made = {planned: self._make_step(planned, numbers) for planned in plan.steps}
        for planned, step in reversed(made.items()):
            read = planned.inputs if isinstance(planned, Segment) else [value for _, value in planned.reads()]
            step.dead = sorted({numbers[value] for value in (*read, *planned.outputs) if value not in kept})
            kept.update(read)
        steps: list[Step] = []
        for owner, members in itertools.groupby(made, _owner):
            group = [made[each] for each in members]
            if isinstance(owner, str):
                steps.append(GroupStep(owner, group))
            elif (own := made.get(owner)) is None or own not in group:
                assert isinstance(owner, Node)
                steps.append(GroupStep(f"prepare_data for {owner.type}", group))
            else:
                if isinstance(own, KernelStep):
                    own.before, own.after = group[: group.index(own)], group[group.index(own) + 1 :]
                steps.append(own)
        return steps

    def _make_step(self, planned: Node | Segment, numbers: Mapping[Value, int]) -> Step:
        if isinstance(planned, Segment):
            return SegmentStep(
                planned, numbers, functools.partial(_host_driver, self._threads), self._threads
            )
        if is_copy(planned):
            return CopyStep(planned, numbers)
        blocks = {name: self._block_runner(planned, name)._run_as_block for name in planned.blocks}
        # What a block returns has been checked inside it.
        check = None if self._unchecked is None or blocks else FiniteCheck(planned, numbers, self._unchecked)
        kind = TransformStep if isinstance(planned, InsertedNode) else KernelStep
        return kind(planned, numbers, blocks, check)

    def _block_runner(self, owner: Node, name: str) -> "Runner":
        plan = owner.blocks[name]
        pairs = zip(plan.flow.feeds.values(), owner.passed_to(name), strict=True)
        unchecked = [argument for argument, value in pairs if value in (self._unchecked or ())]
        runner = Runner(plan, self._unchecked is not None, self._threads, unchecked)
        runner._taken = owner.attributes[name].taken
        return runner


def _host_driver(threads: int | None, segment: Segment) -> HostDriver:
    return Runner(plan_for_host_driver(segment), False, threads, ())._run_as_block


def _owner(planned: Node | Segment) -> Node | Segment | str:
    return planned.serves if isinstance(planned, InsertedNode) else planned


def _shared(leaving: list[Value], computed: list[Value], exempt: Collection[Value]) -> Iterator[int]:
    """The positions of the values that this run has not computed, or that leave it for a second time."""
    fresh, exempt = set(computed), set(exempt)
    for position, value in enumerate(leaving):
        if value not in fresh and value not in exempt:
            yield position
        fresh.discard(value)
