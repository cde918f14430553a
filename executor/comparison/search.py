"""Finding the first value that two executors compute differently.

An ordinary run on each side gives the results and the new state. Further runs *watch* the values in between:
the planner fetches them only after its rewrites, so the same rules fire as in the ordinary run. The values
are taken in rounds, each within a memory limit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from oarlock.executor.comparison.blocks import BlockCall, block_calls
from oarlock.executor.comparison.effects import is_repeatable
from oarlock.executor.comparison.measure import TOLERANCES, Distance, distance, distance_of_updates
from oarlock.executor.comparison.recheck import RUN_ERRORS, Excerpt, is_rounding
from oarlock.executor.comparison.records import Cause, Difference
from oarlock.executor.comparison.result import Comparison
from oarlock.executor.comparison.side import Results, Side
from oarlock.executor.comparison.subject import Subject, Version, ancestors, snapshot
from oarlock.executor.planner.names import fed_variable, fetched_variables, require_program
from oarlock.executor.runtime.defaults import with_fed_defaults
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.feeds import as_dictionary
from oarlock.executor.runtime.scope import Scope, global_scope
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.layer_paths import layer_path
from oarlock.graph.program import Program
from oarlock.kernels.context import HostArray

MEMORY_LIMIT = 1 << 30


def compare(
    program: Program,
    feed: Mapping[str, Any] | None,
    executor: Executor,
    other_executor: Executor,
    fetch_list: Any = None,
    *,
    tolerance: float | None = None,
    scope: Scope | None = None,
    memory_limit: int = MEMORY_LIMIT,
) -> Comparison:
    """Runs one step on both executors, from the same state, and finds the first variable that differs.

    No state changes. `fetch_list` is by default all that no op reads. `tolerance` by default follows each
    variable's precision. `memory_limit` is about how many bytes of intermediate values are held at once.
    """
    program, fed = require_program(program), as_dictionary(feed)
    for name, given in (("executor", executor), ("other_executor", other_executor)):
        if not isinstance(given, Executor):
            raise TypeError(f"{name} must be an Executor, but it is {type(given).__name__}")
    if scope is not None and not isinstance(scope, Scope):
        raise TypeError(f"scope must be a Scope, but it is {type(scope).__name__}")
    if tolerance is not None and not isinstance(tolerance, Real):
        raise TypeError(f"tolerance must be a number, but it is {tolerance!r}")
    if not isinstance(memory_limit, Real):
        raise TypeError(f"memory_limit must be a number, but it is {memory_limit!r}")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of at least 0, but it is {tolerance!r}")
    if not memory_limit > 0:
        raise ValueError(f"memory_limit must be a positive number of bytes, but it is {memory_limit!r}")
    if program.defaults is not None and (other := with_fed_defaults(program, fed, fetch_list)):
        program, fed, fetch_list = other[0], other[1], other[2] or None
    block = program.global_block()
    by_name = {fed_variable(block, key).name: value for key, value in fed.items()}
    if len(by_name) < len(fed):
        raise ValueError("a variable is fed twice, once by name and once as itself; keep one")
    fetches = None if fetch_list is None else fetched_variables(block, fetch_list)
    subject = Subject(block, by_name, fetches, snapshot(program, scope or global_scope()))
    if not (subject.fetches or subject.updates):
        raise ValueError("there is nothing to compare: the program has no results, and writes no state")
    return _Search(subject, (executor, other_executor), tolerance, memory_limit).comparison()


class _Search:
    def __init__(
        self, subject: Subject, executors: tuple[Executor, Executor], tolerance: float | None, limit: int
    ) -> None:
        self._subject, self._executors, self._tolerance, self._limit = subject, executors, tolerance, limit
        self._sides = [Side(executor, subject) for executor in executors]
        # Of the values that both sides compute.
        self._tolerances: dict[Version, float] = {}
        self._found: dict[Version, Difference] = {}
        # The results and updates that differ in an ordinary run, but not while other values are watched.
        self._masked: set[Version] = set()
        self._first: Version | None = None

    def comparison(self) -> Comparison:
        subject, ways = self._subject, (self._executors[0].description, self._executors[1].description)
        outcomes = [_attempt(side) for side in self._sides]
        errors = [each if isinstance(each, Exception) else None for each in outcomes]
        if errors[0] and errors[1]:
            raise errors[0]
        if any(errors):
            return Comparison(ways, failures=(errors[0], errors[1]))
        one, other = (side.tolerances() for side in self._sides)
        self._tolerances = {each: max(one[each], other[each]) for each in one if each in other}
        ends = [each for each in dict.fromkeys([*subject.fetches, *subject.updates]) if each.op]
        results = [each for each in outcomes if isinstance(each, Results)]
        ordinary = {each: self._difference(each, results) for each in ends}
        del outcomes, results
        differing = [each for each in ends if ordinary[each].exceeds]
        for excerpts in self._rounds():
            self._examine(excerpts, {each: ordinary[each] for each in differing})
        for each in ends:
            if each is not self._first:
                cause = self._found[each].cause if ordinary[each].exceeds else None
                self._found[each] = replace(ordinary[each], cause=cause)
        if self._first is None and self._masked:
            self._bisect(min(self._masked, key=_position))
        elif self._first is None:
            self._trace_back([each for each in differing if each in subject.fetches and _is_forward(each)])
        inside = None if self._first is None else self._follow_inside(self._first)
        return Comparison(
            ways,
            variables=[self._found[each] for each in subject.versions if each in self._found],
            outputs=[self._found[each] for each in subject.fetches if each in self._found],
            updates=[self._found[each] for each in subject.updates],
            first=None if self._first is None else self._found[self._first],
            inside=inside,
            hidden=sum(each in one or each in other for each in subject.versions if each not in self._found),
        )

    def _difference(self, version: Version, results: Sequence[Results]) -> Difference:
        (first, second), op = (each.arrays[version] for each in results), version.op
        assert op is not None
        is_alike = results[0].structures.get(version) == results[1].structures.get(version)
        start = self._subject.start_of(version)
        gap = distance_of_updates(first, second, start) if is_alike else Distance(math.inf)
        tolerance = self._tolerances[version] if self._tolerance is None else self._tolerance
        return Difference(
            variable=str(version.name),
            write=version.write,
            writes=self._subject.write_counts[version.name],
            op=op.type,
            role=op.role,
            layer=op.layer,
            layer_path=layer_path(op),
            source=op.source,
            dtype=first.dtype.name,
            shapes=(first.shape, second.shape),
            error=gap.error,
            tolerance=tolerance if first.dtype in FLOATS else 0.0,
            index=gap.element,
            values=gap.values,
        )

    def _rounds(self) -> Iterator[dict[Version, Excerpt]]:
        """Consecutive values, which with the inputs of their ops fit the memory limit on both sides."""
        sizes = self._subject.estimated_bytes()
        excerpts: dict[Version, Excerpt] = {}
        held: set[Version] = set()
        total = 0

        def size_of(versions: set[Version]) -> int:
            return 2 * sum(sizes.get(each.variable.name, 0) for each in versions if each.op)

        for version in filter(self._tolerances.__contains__, self._subject.versions):
            excerpt = Excerpt(version, self._tolerances)
            needed = {version, *excerpt.inputs}
            if excerpts and total + size_of(needed - held) > self._limit:
                yield excerpts
                excerpts, held, total = {}, set(), 0
            excerpts[version] = excerpt
            total += size_of(needed - held)
            held |= needed
        if excerpts:
            yield excerpts

    def _examine(self, excerpts: Mapping[Version, Excerpt], differing: Mapping[Version, Difference]) -> None:
        watched = {*excerpts, *(each for excerpt in excerpts.values() for each in excerpt.inputs if each.op)}
        results = [side.run(watched) for side in self._sides]
        for version, excerpt in excerpts.items():
            found = self._found[version] = self._difference(version, results)
            if found.exceeds and self._first is None:
                arrays = [each.arrays for each in results]
                if is_rounding(version, excerpt, self._subject, arrays, found.tolerance):
                    self._found[version] = replace(found, cause="rounding")
                else:
                    merged = tuple(op.type for op in excerpt.ops if op.inputs and op is not version.op)
                    self._blame(version, replace(found, computed_with=merged), "op")
        for version, ordinary in differing.items():
            # The margin is for a device whose sums come out in another order in each run.
            if not (found := self._difference(version, results)).exceeds and found.error < ordinary.error / 8:
                self._masked.add(version)

    def _blame(self, version: Version, found: Difference, cause: Cause) -> None:
        self._first, self._found[version] = version, replace(found, cause=cause)

    def _bisect(self, end: Version) -> None:
        """Watching a value changes what is fused with it. So this watches one at a time."""
        self._blame(end, self._found[end], "fusion")
        suspects = ancestors(end.reads) & self._found.keys()
        while ordered := sorted(suspects, key=_position):
            middle = ordered[len(ordered) // 2]
            found = self._difference(middle, [side.run([middle]) for side in self._sides])
            if found.exceeds and self._found[middle].cause != "rounding":
                assert self._first is not None
                self._found[self._first] = replace(self._found[self._first], cause=None)
                self._blame(middle, found, "fusion")
                suspects &= ancestors(middle.reads)
            else:
                suspects -= ancestors([middle])

    def _trace_back(self, results: Sequence[Version]) -> None:
        """No op is at fault, but if these results differ, the two ways still do not agree."""
        beyond = [each for each in ancestors(results) if each in self._found and self._found[each].exceeds]
        if beyond:
            first = min(beyond, key=_position)
            self._blame(first, self._found[first], "rounding")

    def _follow_inside(self, version: Version) -> Comparison | None:
        """If its op owns blocks: the comparison of the first call of one whose results differ."""
        op = version.op
        assert op is not None
        if not (
            op.blocks and is_repeatable(op) and all(each.variable.meta.is_dense for each in version.reads)
        ):
            return None
        excerpt = Excerpt(version, self._tolerances)
        arrays = self._sides[0].run([each for each in excerpt.inputs if each.op]).arrays
        subjects: dict[str, Subject] = {}

        def subject_for(call: BlockCall) -> Subject:
            if call.block not in subjects:
                block = op.blocks[call.block]
                subjects[call.block] = Subject(block, call.feed, block.results, {})
            return subjects[call.block].fed(call.feed)

        def results_of(call: BlockCall) -> list[HostArray]:
            names = [each.name for each in op.blocks[call.block].results]
            found = Side(self._executors[0], subject_for(call)).run().arrays
            by_name = {each.name: array for each, array in found.items()}
            return [by_name[name] for name in names]

        try:
            passed = iter(excerpt.reads_of_target(excerpt.given(self._subject, arrays)))
            inputs = {slot: [next(passed) for _ in read] for slot, read in version.inputs.items()}
            for call in block_calls(op, inputs, results_of):
                search = _Search(subject_for(call), self._executors, self._tolerance, self._limit)
                if search.may_differ() and (inner := search.comparison()).first:
                    where = call.block if call.iteration is None else f"iteration {call.iteration}"
                    return replace(inner, block=where)
        except RUN_ERRORS:
            pass  # A block need not be able to run as a program of its own. Its op has been reported.
        return None

    def may_differ(self) -> bool:
        """A test that needs no new plan, for each iteration of a loop."""
        first, second = (side.run().arrays for side in self._sides)
        return any(
            distance(array, second[each]).error
            > (TOLERANCES.get(array.dtype, 0.0) if self._tolerance is None else self._tolerance)
            for each, array in first.items()
        )


def _attempt(side: Side) -> Results | Exception:
    try:
        return side.run()
    except RUN_ERRORS as error:
        return error


def _position(version: Version) -> int:
    return version.position


def _is_forward(version: Version) -> bool:
    return version.op is not None and version.op.role == "forward"
