"""Ops whose results' sizes come from their arguments."""

from typing import Any

from oarlock.graph.dtypes import ALL, FLOAT64, FLOATS, INT64, NUMBERS, DType
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.sized import float_steps
from oarlock.kernels.context import Array, DeviceContext, HostArray
from oarlock.kernels.reference.arranging import split_like
from oarlock.kernels.reference.registration import array_kernel, store
from oarlock.kernels.registry import register_kernel


@array_kernel("split", ALL)
def split(context: DeviceContext, out: list[Any], x: Array, *, axis: int, sections: Any) -> list[Array]:
    return split_like(context, out, x, out, axis=axis)


@array_kernel("tile", ALL)
def tile(context: DeviceContext, out: TensorMeta, x: Array, *, repeats: tuple[int, ...]) -> Any:
    return context.xp.tile(x, repeats) if out.size else 0


@register_kernel("arange", dtypes=NUMBERS)
def arange(context: DeviceContext, out: TensorMeta, *, start: float, step: float, **_: Any) -> Array:
    indices = context.xp.arange(out.size, dtype=FLOAT64 if out.dtype in FLOATS else INT64)
    return store(context, out, indices * step + start)


@register_kernel("arange_of_floats", dtypes=FLOATS)
def arange_of_floats(context: DeviceContext, out: TensorMeta, *bounds: HostArray, dtype: DType) -> Array:
    start, end, step = (float(bound.item()) for bound in bounds)
    return arange(context, TensorMeta((float_steps(start, end, step, dtype),), dtype), start=start, step=step)
