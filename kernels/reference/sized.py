"""Ops whose results' sizes come from their arguments."""

from typing import Any

from oarlock.graph.dtypes import ALL, FLOAT64, FLOATS, INDICES, INT64, NUMBERS, DType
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


@array_kernel("narrow", ALL)
def narrow(
    context: DeviceContext, out: Any, x: Array, *, axis: int, start: int, length: int, rule: str
) -> Any:
    return x.swapaxes(0, axis)[start : start + length].swapaxes(0, axis)


@array_kernel("unflatten", ALL)
def unflatten(context: DeviceContext, out: TensorMeta, x: Array, **_: Any) -> Array:
    return x.reshape(out.shape)


@register_kernel("pad", dtypes=ALL)
def pad(context: DeviceContext, out: Any, x: Array, value: Array, *, pads: tuple[int, ...]) -> Array:
    def inner(shape: tuple[int, ...], sign: int) -> tuple[Any, ...]:
        sides = zip(shape, pads[::2], pads[1::2], strict=True)
        return (
            *(slice(max(sign * before, 0), size - max(sign * after, 0)) for size, before, after in sides),
            ...,
        )

    result = store(context, out, value)
    result[inner(out.shape, 1)] = x[inner(x.shape, -1)]
    return result


@array_kernel("positions", [INT64])
def positions(context: DeviceContext, out: TensorMeta, like: TensorMeta, *, axis: int) -> Array:
    return context.xp.arange(out.size).reshape(out.shape)


@register_kernel("arange", dtypes=NUMBERS)
def arange(context: DeviceContext, out: TensorMeta, *, start: float, step: float, **_: Any) -> Array:
    indices = context.xp.arange(out.size, dtype=FLOAT64 if out.dtype in FLOATS else INT64)
    return store(context, out, indices * step + start)


@register_kernel("arange_of_floats", dtypes=FLOATS)
def arange_of_floats(context: DeviceContext, out: TensorMeta, *bounds: HostArray, dtype: DType) -> Array:
    start, end, step = (float(bound.item()) for bound in bounds)
    return arange(context, TensorMeta((float_steps(start, end, step, dtype),), dtype), start=start, step=step)


@array_kernel("scale_size", INDICES)
def scale_size(context: DeviceContext, out: TensorMeta, x: Array, *, scale: float, precision: DType) -> Array:
    return (x.astype(precision) * scale).astype(INT64)
