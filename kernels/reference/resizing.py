"""Resizing, one tap or one axis at a time."""

from typing import Any

from oarlock.graph.dtypes import FLOAT64, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


def _weighted(xp: Any, pixels: Array, weight: Any, tap: int) -> Array:
    """`pixels` has the resized axis last."""
    return pixels if weight is None else xp.where(weight[:, tap] == 0, 0, pixels * weight[:, tap])


@array_kernel("resample")
def resample(
    context: DeviceContext, out: TensorMeta, x: Array, index: Array, weight: Any, *, axis: int
) -> Array:
    xp, rows = context.xp, index.clip(0, x.shape[axis] - 1)
    pixels = x.swapaxes(axis, -1)
    if weight is None:
        return pixels[..., rows[:, 0]].swapaxes(axis, -1)
    total = xp.zeros((*pixels.shape[:-1], rows.shape[0]), FLOAT64)
    for tap in range(rows.shape[1]):
        total += _weighted(xp, pixels[..., rows[:, tap]], weight, tap)
    return total.swapaxes(axis, -1)


@array_kernel("resample_grad", WIDE_FLOATS)
def resample_grad(
    context: DeviceContext, out: TensorMeta, grad: Array, like: TensorMeta, *tables: Any, axis: int
) -> Array:
    xp, (index, weight) = context.xp, tables
    rows, slopes = index.clip(0, like.shape[axis] - 1), grad.swapaxes(axis, -1)
    total = xp.zeros((like.shape[axis], *slopes.shape[:-1]), FLOAT64)
    for tap in range(rows.shape[1]):
        shares = _weighted(xp, slopes, weight, tap).astype(FLOAT64)
        xp.add.at(total, rows[:, tap], xp.moveaxis(shares, -1, 0))
    return xp.moveaxis(total, 0, -1).swapaxes(axis, -1)


@array_kernel("repeat_pixels")
def repeat_pixels(context: DeviceContext, out: TensorMeta, x: Array, *, factors: tuple[int, ...]) -> Array:
    for axis, factor in enumerate(factors):
        x = context.xp.repeat(x, factor, axis)
    return x


@array_kernel("sum_pixels", WIDE_FLOATS)
def sum_pixels(context: DeviceContext, out: TensorMeta, x: Array, *, factors: tuple[int, ...]) -> Array:
    blocks = x.reshape([size for pair in zip(out.shape, factors, strict=True) for size in pair])
    return blocks.sum(tuple(range(1, blocks.ndim, 2)), FLOAT64)
