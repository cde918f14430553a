"""Running sums, products and extremes.

CuPy accumulates only sums and products. The other scans take log n rounds, each of which doubles the distance
(Hillis and Steele's scan).
"""

from collections.abc import Iterator
from typing import Any

from oarlock.graph.dtypes import INT64, WIDE_FLOATS, accumulator_dtype
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


def doubling_shifts(length: int) -> Iterator[int]:
    return (1 << power for power in range(max(length - 1, 0).bit_length()))


def _wide_copy(x: Array, axis: int, reverse: bool = False) -> Array:
    """A wide copy with `axis` first, and in the order of the scan."""
    return x.swapaxes(0, axis)[:: -1 if reverse else 1].astype(accumulator_dtype(x.dtype))


def _restored(x: Array, axis: int, reverse: bool = False) -> Array:
    return x[:: -1 if reverse else 1].swapaxes(0, axis)


@array_kernel("cumsum")
def cumsum(
    context: DeviceContext, out: TensorMeta, x: Array, *, axis: int, exclusive: bool, reverse: bool
) -> Any:
    if not x.size:
        return 0
    totals = _wide_copy(x, axis, reverse).cumsum(0)
    if exclusive:
        totals = context.xp.concatenate([context.xp.zeros_like(totals[:1]), totals[:-1]])
    return _restored(totals, axis, reverse)


@array_kernel("cumprod")
def cumprod(context: DeviceContext, out: TensorMeta, x: Array, *, axis: int) -> Any:
    return _restored(context.xp.cumprod(_wide_copy(x, axis), 0), axis) if x.size else 0


@array_kernel("logcumsumexp", WIDE_FLOATS)
def logcumsumexp(context: DeviceContext, out: TensorMeta, x: Array, *, axis: int) -> Array:
    totals = _wide_copy(x, axis)
    for shift in doubling_shifts(len(totals)):
        totals[shift:] = context.xp.logaddexp(totals[:-shift], totals[shift:])
    return _restored(totals, axis)


@array_kernel("linear_scan", WIDE_FLOATS)
def linear_scan(
    context: DeviceContext, out: TensorMeta, x: Array, factor: Array, *, axis: int, reverse: bool
) -> Array:
    totals, factors = _wide_copy(x, axis, reverse), _wide_copy(factor, axis, reverse)
    for shift in doubling_shifts(len(totals)):
        totals[shift:] = totals[shift:] + factors[shift:] * totals[:-shift]
        factors[shift:] = factors[shift:] * factors[:-shift]
    return _restored(totals, axis, reverse)


@array_kernel("running_extreme")
def running_extreme(context: DeviceContext, out: TensorMeta, x: Array, *, axis: int, largest: bool) -> Array:
    xp, best = context.xp, _wide_copy(x, axis)
    places = xp.zeros(best.shape, INT64) + xp.arange(len(best)).reshape((len(best), *[1] * (x.ndim - 1)))
    for shift in doubling_shifts(len(best)):
        old, new = best[:-shift], best[shift:]
        wins = (new >= old if largest else new <= old) | (new != new)
        places[shift:] = xp.where(wins, places[shift:], places[:-shift])
        best[shift:] = xp.where(wins, new, old)
    return _restored(places, axis)
