"""One of the two ways of running: an executor, on a scope of its own."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from oarlock.executor.comparison.measure import TOLERANCES
from oarlock.executor.comparison.subject import Subject, Version
from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.feeds import unwrapped
from oarlock.executor.runtime.fetches import as_tensors
from oarlock.executor.runtime.request import Request
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.kernels.context import HostArray
from oarlock.kernels.pool import POOL
from oarlock.kernels.selected_rows import SelectedRows
from oarlock.kernels.tensor import Tensor


class Results(NamedTuple):
    """What a run has computed, on the host. Of a LoD or sparse value, `arrays` has the stored rows."""

    arrays: dict[Version, HostArray]
    # For each fetch: its LoD, or the numbers of its rows.
    structures: dict[Version, object]


def stored_rows(fetched: Tensor | SelectedRows) -> HostArray:
    tensor = fetched.get_tensor() if isinstance(fetched, SelectedRows) else fetched
    return np.asarray(tensor.array) if tensor.place.is_host else tensor.numpy()


class Side:
    def __init__(self, executor: Executor, subject: Subject) -> None:
        self._executor, self._subject, self._context = executor, subject, POOL.get(executor.place)
        self._fetch_list = [each.variable for each in subject.fetches]
        self._scope = Scope()
        # State that no op writes is shared with the snapshot, and so with the other side.
        for name, array in subject.state.items():
            self._scope.tensor_for(name).hold(array, HOST)

    def run(self, watched: Collection[Version] = ()) -> Results:
        """The fetches, the new state and the `watched` values. With none of those it is an ordinary run."""
        subject, scope = self._subject, self._scope
        self._reset()
        arrays = {}
        with self._context.activate():
            if watched:
                feed, request = self._request(watched)
                results = request.run(feed, scope)
                fetched = as_tensors(request.flow, results, self._context.unsettled())
                for version in watched:
                    if (position := request.flow.watched.get(version.variable.name)) is not None:
                        place = request.flow.fetches[position].place
                        arrays[version] = stored_rows(Tensor(results[position], place))
                        results[position] = None
            else:
                fetched = self._executor.run(
                    subject.program, subject.feed, self._fetch_list, scope=scope, return_numpy=False
                )
            self._context.raise_pending()
            structures: dict[Version, object] = {}
            for version, each in zip(subject.fetches, fetched, strict=False):
                arrays[version] = stored_rows(each)
                structures[version] = each.rows() if isinstance(each, SelectedRows) else each.lod()
            arrays.update((each, stored_rows(scope.tensor_for(each.name))) for each in subject.updates)
        return Results(arrays, structures)

    def _reset(self) -> None:
        subject, scope = self._subject, self._scope
        subject.calls.rewind()
        for name in (each.name for each in subject.updates):
            scope.erase([name])
            if name in subject.state:
                scope.tensor_for(name).hold(POOL.get(HOST).aligned(subject.state[name].copy()), HOST)
        if RANDOM_STATE in subject.state:
            scope.set_random_counter(int(subject.state[RANDOM_STATE]))

    def _request(self, watched: Collection[Version]) -> tuple[dict[str, object], Request]:
        feed, on_device = unwrapped(self._subject.feed, self._context)
        names = {each.variable.name for each in watched}
        return feed, self._executor._watching(self._subject.program, feed, on_device, self._fetch_list, names)

    def tolerances(self) -> dict[Version, float]:
        """The default tolerance of each value that its plan computes. A rewrite leaves out the others."""
        subject = self._subject
        with self._context.activate():
            flow = self._request(subject.versions)[1].flow
        inherited = _inherited_tolerances(flow)
        watched = ((each, flow.watched.get(each.variable.name)) for each in subject.versions)
        values = {each: flow.fetches[position] for each, position in watched if position is not None}
        values.update(zip(subject.fetches, flow.fetches, strict=False))
        values.update((each, flow.writes[each.name]) for each in subject.updates)
        return {each: _tolerance(value, inherited) for each, value in values.items()}


def _tolerance(value: Value, inherited: Mapping[Value, float]) -> float:
    return max(TOLERANCES.get(value.meta.dtype, 0.0), inherited.get(value, 0.0))


def _inherited_tolerances(flow: Dataflow) -> dict[Value, float]:
    """For each computed value, the tolerance of the narrowest float on the way to it, casts included."""
    found: dict[Value, float] = {}
    for node in flow.nodes:
        read = (_tolerance(value, found) for slot, value in node.reads() if slot.use != "metadata")
        found.update(dict.fromkeys(node.outputs, max([*read, _inside_blocks(node)])))
    return found


def _inside_blocks(node: Node) -> float:
    found = (_inherited_tolerances(plan.flow).values() for plan in node.blocks.values())
    return max((each for values in found for each in values), default=0.0)
