"""Running a segment: one look-up by the inputs' sizes, then one call into the back end."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from oarlock.executor.compiler.routine import Routine
from oarlock.executor.compiler.segment import NeedsHostDriver, Segment
from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.dataflow import Value
from oarlock.executor.profiler.events import Recording
from oarlock.executor.profiler.observers import Observer, SegmentObservers
from oarlock.executor.runtime.packer import Packer
from oarlock.executor.runtime.steps import Frame, Step
from oarlock.executor.runtime.stored_array import StoredArray
from oarlock.graph.sizes import SizeValues
from oarlock.graph.support.caches import remember
from oarlock.graph.support.collector import collector_paused
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.kernels.compiler import Binder, Executable, FastPath, OffersFastPath, SegmentInput
from oarlock.kernels.context import Array
from oarlock.kernels.layouts import as_logical
from oarlock.kernels.pool import POOL

# Prepacked weights may be as large as the originals, and a segment seldom has more specializations in use.
_MOST_PREPACKED = 2

# Runs a segment's nodes step by step. It takes the versions of the weights and the segment's inputs, and
# returns its outputs followed by the new values of its updates.
HostDriver: TypeAlias = Callable[[object, list[Array]], list[Array]]


class _Bound(NamedTuple):
    """A segment, ready to run on inputs of certain sizes. `passed` are the numbers of the arrays it takes."""

    executable: Executable
    passed: list[int]
    specialization: Specialization
    size: SizeValues
    threads: int


class _Prepacked(NamedTuple):
    versions: object
    threads: int
    arrays: list[Array]


class SegmentStep(Step):
    """Compiles once for each specialization, binds once for each set of sizes, and prepacks once for each
    version of the weights. Two threads that miss the same cache both do the work, and get equal results.
    """

    def __init__(
        self,
        segment: Segment,
        numbers: Mapping[Value, int],
        make_driver: Callable[[Segment], HostDriver],
        threads: int | None,
    ) -> None:
        self.segment, self._numbers, self._make_driver = segment, numbers, make_driver
        self._driver: HostDriver | None = None
        self._context, self._threads = POOL.get(segment.place), threads
        self._open_sizes = [(numbers[value], axis) for value, axis in segment.open_sizes]
        self._read_as_sizes = [numbers[value] for value in segment.read_as_sizes]
        # A step's outputs are numbered consecutively.
        first = numbers[segment.outputs[0]] if segment.outputs else 0
        self._outputs = slice(first, first + len(segment.outputs))
        self._permuted = [(numbers[each], each.meta) for each in segment.outputs if each.meta.axis_order]
        self._compiled: weakref.WeakKeyDictionary[Routine, tuple[Binder, list[int]]] = (
            weakref.WeakKeyDictionary()
        )
        self._packers: weakref.WeakKeyDictionary[Specialization, Packer] = weakref.WeakKeyDictionary()
        self._observers = weakref.WeakKeyDictionary[Specialization, SegmentObservers]()
        self._bindings: dict[tuple[int, ...], _Bound] = {}
        self._prepacked: dict[Specialization, _Prepacked] = {}

    def run(self, frame: Frame) -> None:
        try:
            self._run_natively(frame)
            return
        except NeedsHostDriver:
            pass
        self._run_on_host_driver(frame)

    def _run_on_host_driver(self, frame: Frame) -> None:
        """Binds each block only if the run reaches it, so only then can its sizes fail."""
        segment, arrays = self.segment, frame.arrays
        self._driver = driver = self._driver or self._make_driver(segment)
        inputs = (arrays[self._numbers[value]] for value in segment.inputs)
        results = driver(
            frame.versions, [each.pinned() if type(each) is StoredArray else each for each in inputs]
        )
        arrays[self._outputs] = results[: len(segment.outputs)]
        if segment.updates:  # A device reports a bad index late, and these copies do not look at its flag.
            self._context.raise_pending()
        with uninterrupted():
            for (old, _), new in zip(segment.updates.values(), results[len(segment.outputs) :], strict=True):
                arrays[self._numbers[old]][...] = new

    def _out_of_memory(self, routine: Routine, size: SizeValues, error: Exception) -> Exception:
        """The memory may be for a block that does not run."""
        return NeedsHostDriver() if self.segment.has_blocks else routine.out_of_memory(size, error)

    def _run_natively(self, frame: Frame) -> None:
        (bound, inputs), arrays = self._prepare(frame), frame.arrays
        try:
            if frame.recording is None:
                arrays[self._outputs] = bound.executable.run(inputs)
            else:
                with uninterrupted():
                    arrays[self._outputs] = bound.executable.run_observed(
                        inputs, self._observer(bound, frame.recording)
                    )
        except MemoryError as error:
            raise self._out_of_memory(bound.specialization.main, bound.size, error) from None
        except IndexError:
            # The run has changed no state. If an index was really bad, the host's driver finds it again.
            if self.segment.speculates:
                raise NeedsHostDriver from None
            raise
        for number, meta in self._permuted:
            arrays[number] = as_logical(arrays[number], meta)

    def prepare(self, frame: Frame) -> tuple[_Bound, list[Array]] | None:
        """Does all but the native call, and returns what to call with the arrays to pass, if anything."""
        try:
            return self._prepare(frame)
        except NeedsHostDriver:
            return None

    def _prepare(self, frame: Frame) -> tuple[_Bound, list[Array]]:
        arrays = frame.arrays
        unknowns = [arrays[number].shape[axis] for number, axis in self._open_sizes]
        for number in self._read_as_sizes:
            unknowns += arrays[number].ravel().tolist()
        key = (threads := self._context.thread_count(self._threads), *unknowns)
        if (bound := self._bindings.get(key)) is None:
            with frame.event("compile and bind", "op"):
                bound = self._bind(unknowns, threads)
            remember(self._bindings, key, bound, self._context.compiler.executables_kept)
        inputs = [
            each.pinned() if type(each := arrays[number]) is StoredArray else each for number in bound.passed
        ]
        if bound.specialization.prepacking is not None or bound.specialization.packings:
            with frame.event("prepack weights", "op"):
                inputs += self._prepack(bound, frame)
        return bound, inputs

    def fast_path(self, frame: Frame, feed_count: int, fetches: Sequence[Value]) -> FastPath | None:
        """For runs like this frame's, whose first arrays are the feeds. None if the back end has none."""
        if (prepared := self.prepare(frame)) is None:
            return None
        bound, inputs = prepared
        if not isinstance(bound.executable, OffersFastPath):
            return None
        positions = {number: position for position, number in enumerate(bound.passed)}
        feeds = [(frame.arrays[number], positions.get(number)) for number in range(feed_count)]
        return bound.executable.fast_path(inputs, feeds, [*map(self.segment.outputs.index, fetches)])

    def _observer(self, bound: _Bound, recording: Recording) -> Observer:
        if (observers := self._observers.get(bound.specialization)) is None:
            name = self.segment.nodes[-1].outputs[0].variable
            observers = self._observers[bound.specialization] = SegmentObservers(bound.specialization, name)
        return observers.observer(recording, self._context, bound.size)

    def _prepack(self, bound: _Bound, frame: Frame) -> list[Array]:
        specialization, routine = bound.specialization, bound.specialization.prepacking
        kept = self._prepacked.get(specialization)
        if kept is not None and kept.versions == frame.versions and kept.threads == bound.threads:
            return kept.arrays
        # The old arrays are freed before the new ones are made.
        del kept
        self._prepacked.pop(specialization, None)
        arrays = [] if routine is None else self._run_prepacking(routine, bound, frame)
        if (packer := self._packers.get(specialization)) is None:
            packer = self._packers[specialization] = Packer(specialization.packings, self._numbers)
        arrays += packer.packed(frame.arrays, bound.threads)
        # Other threads, which have other streams, may read the results at once.
        self._context.wait()
        prepacked = _Prepacked(frame.versions, bound.threads, arrays)
        return remember(self._prepacked, specialization, prepacked, _MOST_PREPACKED).arrays

    def _run_prepacking(self, routine: Routine, bound: _Bound, frame: Frame) -> list[Array]:
        executable, passed = self._executable(bound.specialization, routine, bound.size, bound.threads)
        inputs = (frame.arrays[number] for number in passed)
        try:
            return executable.run([each.read() if type(each) is StoredArray else each for each in inputs])
        except MemoryError as error:
            raise routine.out_of_memory(bound.size, error) from None

    @collector_paused()
    def _bind(self, unknowns: list[int], threads: int) -> _Bound:
        specialization, size = self.segment.specialize(unknowns)
        executable, passed = self._executable(specialization, specialization.main, size, threads)
        return _Bound(executable, passed, specialization, size, threads)

    def _executable(
        self, specialization: Specialization, routine: Routine, size: SizeValues, threads: int
    ) -> tuple[Executable, list[int]]:
        """Also returns the numbers of the arrays that it is passed. Prepacked weights follow those."""
        try:
            if (compiled := self._compiled.get(routine)) is None:
                compiled = self._compiled[routine] = self._compile(specialization, routine)
            return compiled[0](size, threads), compiled[1]
        except (MemoryError, OverflowError) as error:
            raise self._out_of_memory(routine, size, error) from None

    def _compile(self, specialization: Specialization, routine: Routine) -> tuple[Binder, list[int]]:
        segment, values = self.segment, [specialization.values.get(buffer) for buffer in routine.passed]
        staying = {*segment.state, *segment.fixed}
        inputs = [
            SegmentInput(
                value is None or value in staying,
                value is not None and value.place is not segment.place,
            )
            for value in values
        ]
        bind = self._context.compiler.compile(routine.kernels, inputs, routine.memory)
        return bind, [self._numbers[value] for value in values if value is not None]
