"""The short way through a run, for a plan that is one segment on the host and for shapes that it has met.

A small step takes less time than the general way's bookkeeping.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from oarlock.executor.runner import Runner
from oarlock.executor.scope import Scope
from oarlock.executor.segments.step import Bound, SegmentStep
from oarlock.graph.dtypes import DType
from oarlock.kernels.caches import remember
from oarlock.kernels.context import HostArray

_MOST_SHAPES = 128


def _picker(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Unlike `itemgetter`'s, its result is a sequence for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class DirectRun:
    def __init__(self, runner: Runner, step: SegmentStep, order: list[int] | None) -> None:
        """`order` gives each fetch's place among the step's outputs, unless those are in order already."""
        self._state, self._rest, self._step, self._order = runner.state, runner.rest, step, order
        self._known: dict[tuple[Any, ...], tuple[Bound, Callable[[list[Any]], Sequence[Any]]]] = {}

    @staticmethod
    def of(runner: Runner) -> "DirectRun | None":
        step, flow = runner.sole_segment, runner.plan.flow
        if step is None or not flow.place.is_host or step.segment.read_as_sizes:
            return None
        outputs = step.segment.outputs
        if flow.writes.keys() != step.segment.updates.keys() or sorted(map(id, outputs)) != sorted(
            map(id, flow.fetches)
        ):
            return None
        return DirectRun(
            runner, step, None if outputs == flow.fetches else [outputs.index(each) for each in flow.fetches]
        )

    def learn(self, feeds: list[HostArray], scope: Scope) -> None:
        """Feeds like these have just passed every check."""
        bound = self._step.bound_for(
            [*feeds, *(self._state.read(scope).arrays if self._state else ()), *self._rest]
        )
        key: tuple[tuple[int, ...] | DType, ...] = tuple(
            each for array in feeds for each in (array.shape, array.dtype)
        )
        remember(self._known, key, (bound, _picker(bound.passed)), _MOST_SHAPES)

    def run(self, arrays: list[Any], scope: Scope) -> list[HostArray] | None:
        """The fetches, or None, with nothing done, if the feeds have to go the general way."""
        key: tuple[Any, ...] = ()
        for array in arrays:
            if type(array) is not np.ndarray or not ((flags := array.flags).c_contiguous and flags.aligned):
                return None
            key += (array.shape, array.dtype)
        if (known := self._known.get(key)) is None:
            return None
        bound, pick = known
        snapshot = self._state and self._state.read(scope)
        arrays += snapshot.arrays + self._rest if snapshot else self._rest
        inputs = [*pick(arrays)]
        if bound.variant.preparation is not None:
            inputs += self._step.prepare(bound, arrays, snapshot and snapshot.versions())
        try:
            results = bound.executable.run(inputs)
        except MemoryError as error:
            raise bound.variant.main.out_of_memory(bound.size, error) from None
        finally:
            if snapshot and snapshot.watched:
                snapshot.mark_updated()
        return results if self._order is None else [results[position] for position in self._order]
