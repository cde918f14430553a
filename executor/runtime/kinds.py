"""The ends of a run that is fed LoD tensors, or that returns them or SelectedRows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock.executor.dataflow import Dataflow
from oarlock.executor.planner.plan import Plan
from oarlock.executor.runtime.runner import Runner
from oarlock.executor.runtime.scope import Scope
from oarlock.kernels.context import Array
from oarlock.kernels.lod import Offsets, level_part
from oarlock.kernels.selected_rows import SelectedRows
from oarlock.kernels.tensor import Tensor


class FedSequences(NamedTuple):
    """A LoD feed that has passed its checks."""

    array: Array
    offsets: Offsets


class PartsRunner(Runner):
    """Feeds the parts of each LoD that the plan reads. With `return_numpy`, it makes SelectedRows dense."""

    def __init__(self, plan: Plan, check_nan_inf: bool, return_numpy: bool) -> None:
        super().__init__(plan, check_nan_inf)
        self._densifies = return_numpy and bool(plan.flow.fetched_parts)

    def run(self, arrays: list[Any], scope: Scope) -> list[Array]:
        flow = self.plan.flow
        levels = [
            level_part(arrays[feed].offsets[level], part) for feed, level, part in flow.level_feeds.values()
        ]
        values = [each.array if isinstance(each, FedSequences) else each for each in arrays]
        results = super().run(values + levels, scope)
        if not self._densifies:
            return results
        # Doing this on the host means that only the stored rows leave a device.
        return [
            each.array if isinstance(each, Tensor) else each.numpy() for each in as_tensors(flow, results)
        ]


def as_tensors(
    flow: Dataflow, results: list[Array], raise_pending: Callable[[], None] | None = None
) -> list[Tensor | SelectedRows]:
    """One object for each fetch, from the arrays of its parts."""
    tensors = [Tensor(array, value.place) for array, value in zip(results, flow.fetches, strict=True)]
    for tensor in tensors:
        tensor.raise_pending = raise_pending
    count = len(tensors) - sum(len(parts.positions) for parts in flow.fetched_parts.values())
    fetched: list[Tensor | SelectedRows] = [*tensors[:count]]
    for position, parts in flow.fetched_parts.items():
        others = [tensors[each] for each in parts.positions]
        if parts.height is None:
            tensors[position].set_recursive_sequence_lengths([each.numpy() for each in others])
        else:
            fetched[position] = SelectedRows(others[0], tensors[position], parts.height, parts.absent)
    return fetched
