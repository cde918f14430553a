"""The usual shape of a reference kernel: an array expression, stored in an array from the context."""

from collections.abc import Callable, Iterable
from typing import Any

from oarlock.graph.definition import as_list
from oarlock.graph.dtypes import ARITHMETIC, INT64, LARGEST_INT64, UINT64, DType
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.layouts import as_logical
from oarlock.kernels.registry import Function, register_kernel


def as_index(context: DeviceContext, x: Array) -> Array:
    """Integers as int64. A uint64 saturates, since it would otherwise wrap round to a valid index."""
    return (context.xp.minimum(x, UINT64.type(LARGEST_INT64)) if x.dtype == UINT64 else x).astype(INT64)


def store(context: DeviceContext, out: TensorMeta, values: Any) -> Array:
    """A new array as `out` describes it, to which `values` are broadcast and cast."""
    result = as_logical(context.allocate(out.memory_shape, out.dtype), out)
    result[...] = values
    return result


def array_kernel(op_type: str, dtypes: Iterable[DType] = ARITHMETIC) -> Callable[[Function], Function]:
    """Registers, for every backend, a kernel that may return views, or values of another dtype."""

    def register(compute: Function) -> Function:
        @register_kernel(op_type, dtypes=dtypes)
        def kernel(context: DeviceContext, out: Any, *inputs: Any, **attributes: Any) -> list[Array]:
            results = as_list(compute(context, out, *inputs, **attributes))
            return [store(context, meta, values) for meta, values in zip(as_list(out), results, strict=True)]

        return compute

    return register
