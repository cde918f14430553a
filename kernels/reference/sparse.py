"""The ops that SelectedRows are decomposed into."""

from typing import Any

from oarlock.graph.dtypes import FLOATS, INT64
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.gathering import INDEX_ERROR
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


@array_kernel("group_rows", [INT64])
def group_rows(context: DeviceContext, out: Any, rows: Array, *, height: int) -> list[Array]:
    xp = context.xp
    order = xp.argsort(rows, kind="stable")
    first = order[xp.searchsorted(rows[order], rows)]
    return [xp.where(first == xp.arange(rows.size), rows, -1), first]


@array_kernel("put_rows", FLOATS)
def put_rows(context: DeviceContext, out: TensorMeta, x: Array, rows: Array, values: Array) -> Array:
    context.check_indices(rows < x.shape[0], rows, x.shape[0], INDEX_ERROR)
    # Updates with a negative row number go to a spare last row.
    padded = context.allocate((x.shape[0] + 1, x.shape[1]), x.dtype)
    padded[:-1] = x
    padded[context.xp.maximum(rows, -1)] = values
    return padded[:-1]
