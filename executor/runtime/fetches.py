"""Turning the arrays that a plan returns into what the caller asked for."""

from collections.abc import Callable, Iterable

from oarlock.executor.dataflow import Dataflow
from oarlock.graph.program import Variable
from oarlock.kernels.context import Array, HostArray
from oarlock.kernels.selected_rows import SelectedRows
from oarlock.kernels.tensor import Tensor


def refuse_lod_fetches(fetched: Iterable[Variable]) -> None:
    for variable in fetched:
        if variable.lod_level:
            raise RuntimeError(
                f"cannot return {variable!r} as a NumPy array, which has no LoD; pass return_numpy=False, or "
                "fetch to_dense(x)"
            )


def as_dense_arrays(flow: Dataflow, results: list[Array]) -> list[HostArray]:
    """SelectedRows are made dense here on the host, so that only their stored rows leave a device."""
    return [each.array if isinstance(each, Tensor) else each.numpy() for each in as_tensors(flow, results)]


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
