"""Convolution and pooling, one tap of the window at a time. Inside, images are [N, H, W, C]."""

import math
from collections.abc import Callable
from typing import Any

from oarlock.graph.dtypes import FLOAT32, FLOAT64, HALVES, INDICES, WIDE_FLOATS
from oarlock.graph.meta import FROM_CHANNELS_LAST, NHWC, TO_CHANNELS_LAST, TensorMeta
from oarlock.graph.ops.windows.convolution import Convolution
from oarlock.graph.ops.windows.geometry import Sweep, Sweeps
from oarlock.graph.ops.windows.pooling import pool_sweeps
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import store
from oarlock.kernels.registry import Function, register_kernel


def _convolution_kernel(op_type: str) -> Callable[[Function], Function]:
    for_halves = register_kernel(op_type, "gpu", HALVES, NHWC)
    for_others = register_kernel(op_type, dtypes=(*INDICES, *WIDE_FLOATS), layout=NHWC)
    return lambda kernel: for_halves(for_others(kernel))


def _pooling_kernel(op_type: str) -> Callable[[Function], Function]:
    return register_kernel(op_type, dtypes=WIDE_FLOATS, layout=NHWC)


def _last(x: Array) -> Array:
    return (x.astype(FLOAT32) if x.dtype in HALVES else x).transpose(TO_CHANNELS_LAST)


def _stored(context: DeviceContext, out: TensorMeta, channels_last: Array) -> Array:
    return store(context, out, channels_last.transpose(FROM_CHANNELS_LAST))


def _canvas(context: DeviceContext, like: Array, sweeps: Sweeps, fill: float = 0, dtype: Any = None) -> Array:
    """Room for a padded image with the batch and channels of `like`."""
    shape = (like.shape[0], sweeps[0].extent, sweeps[1].extent, like.shape[3])
    return context.xp.full(shape, fill, like.dtype if dtype is None else dtype)


def _inside(canvas: Array, sweeps: Sweeps) -> Array:
    rows, columns = (slice(sweep.before, sweep.before + sweep.size) for sweep in sweeps)
    return canvas[:, rows, columns]


def _padded(context: DeviceContext, image: Array, sweeps: Sweeps, fill: float = 0) -> Array:
    canvas = _canvas(context, image, sweeps, fill)
    _inside(canvas, sweeps)[...] = image
    return canvas


def _taps(canvas: Array, sweeps: Sweeps) -> list[Array]:
    """For each tap, row by row: a view of the pixel that it lies on at each stop."""

    def along(sweep: Sweep) -> list[slice]:
        assert isinstance(sweep.taps, int)
        starts = (tap * sweep.dilation for tap in range(sweep.taps))
        return [slice(start, start + (sweep.stops - 1) * sweep.stride + 1, sweep.stride) for start in starts]

    return [canvas[:, rows, columns] for rows in along(sweeps[0]) for columns in along(sweeps[1])]


def _by_group(image: Array, groups: int) -> Array:
    """[groups, pixels, channels of the group]"""
    return image.reshape((math.prod(image.shape[:3]), groups, image.shape[3] // groups)).transpose((1, 0, 2))


def _from_groups(matrices: Array, shape: Any) -> Array:
    return matrices.transpose((1, 0, 2)).reshape(shape)


def _weights(filter: Array, sizes: Convolution) -> Array:
    """[taps, groups, writes, reads]"""
    return (
        _last(filter).reshape((sizes.groups, sizes.writes, sizes.taps, sizes.reads)).transpose((2, 0, 1, 3))
    )


@_convolution_kernel("conv2d")
def conv2d(context: DeviceContext, out: TensorMeta, x: Array, filter: Array, **attributes: Any) -> Array:
    if not x.size or not filter.size:
        return store(context, out, 0)
    sizes = Convolution(x.shape, filter.shape, **attributes)
    weights = _weights(filter, sizes).swapaxes(2, 3)
    total = sum(
        context.xp.matmul(_by_group(pixels, sizes.groups), weights[tap])
        for tap, pixels in enumerate(_taps(_padded(context, _last(x), sizes.sweeps), sizes.sweeps))
    )
    return _stored(context, out, _from_groups(total, [out.shape[axis] for axis in TO_CHANNELS_LAST]))


@_convolution_kernel("conv2d_input_grad")
def conv2d_input_grad(
    context: DeviceContext, out: TensorMeta, grad: Array, filter: Array, like: TensorMeta, **attributes: Any
) -> Array:
    if not grad.size or not filter.size:
        return store(context, out, 0)
    sizes = Convolution(like.shape, filter.shape, **attributes)
    weights, matrices = _weights(filter, sizes), _by_group(_last(grad), sizes.groups)
    rows, columns = sizes.sweeps
    canvas = context.xp.zeros((sizes.batch, rows.extent, columns.extent, like.shape[1]), weights.dtype)
    for tap, pixels in enumerate(_taps(canvas, sizes.sweeps)):
        pixels += _from_groups(context.xp.matmul(matrices, weights[tap]), pixels.shape)
    return _stored(context, out, _inside(canvas, sizes.sweeps))


@_convolution_kernel("conv2d_filter_grad")
def conv2d_filter_grad(
    context: DeviceContext, out: TensorMeta, x: Array, grad: Array, like: TensorMeta, **attributes: Any
) -> Array:
    if not x.size or not grad.size:
        return store(context, out, 0)
    sizes = Convolution(x.shape, like.shape, **attributes)
    matrices = _by_group(_last(grad), sizes.groups).swapaxes(1, 2)
    per_tap = [
        context.xp.matmul(matrices, _by_group(pixels, sizes.groups))
        for pixels in _taps(_padded(context, _last(x), sizes.sweeps), sizes.sweeps)
    ]
    return store(context, out, context.xp.stack(per_tap, -1).reshape(out.shape))


@_pooling_kernel("max_pool2d")
def max_pool2d(context: DeviceContext, out: TensorMeta, x: Array, **pooling: Any) -> Array:
    sweeps = pool_sweeps(x.shape, **pooling)
    best, *others = _taps(_padded(context, _last(x), sweeps, -math.inf), sweeps)
    for pixels in others:
        best = context.xp.where((pixels > best) | context.xp.isnan(pixels), pixels, best)
    return _stored(context, out, best)


def _ones(context: DeviceContext, sweeps: Sweeps) -> Array:
    """An image of ones in a padding of zeros."""
    return _padded(context, context.xp.ones((1, sweeps[0].size, sweeps[1].size, 1), FLOAT64), sweeps)


def _wins(context: DeviceContext, x: Array, maxima: Array, sweeps: Sweeps) -> list[Array]:
    """For each tap, the windows whose first maximum it is."""
    best, masks = _last(maxima), []
    is_open = context.xp.ones(best.shape, bool)
    taps = _taps(_padded(context, _last(x), sweeps), sweeps)
    for pixels, is_pixel in zip(taps, _taps(_ones(context, sweeps) > 0, sweeps), strict=True):
        masks.append(is_open & is_pixel & ((pixels == best) | context.xp.isnan(pixels)))
        is_open = is_open & ~masks[-1]
    return masks


@_pooling_kernel("max_pool2d_mask")
def max_pool2d_mask(
    context: DeviceContext, out: TensorMeta, x: Array, maxima: Array, **pooling: Any
) -> Array:
    sweeps, (height, width) = pool_sweeps(x.shape, **pooling), x.shape[2:]
    numbers = _padded(context, context.xp.arange(height * width).reshape((1, height, width, 1)), sweeps)
    pairs = zip(_taps(numbers, sweeps), _wins(context, x, maxima, sweeps), strict=True)
    return _stored(context, out, sum(context.xp.where(wins, pixels + 1, 0) for pixels, wins in pairs) - 1)


@_pooling_kernel("max_pool2d_grad")
def max_pool2d_grad(
    context: DeviceContext, out: TensorMeta, x: Array, maxima: Array, grad: Array, **pooling: Any
) -> Array:
    sweeps = pool_sweeps(x.shape, **pooling)
    canvas = _canvas(context, _last(x), sweeps, dtype=FLOAT64)
    for pixels, wins in zip(_taps(canvas, sweeps), _wins(context, x, maxima, sweeps), strict=True):
        pixels += context.xp.where(wins, _last(grad), 0)
    return _stored(context, out, _inside(canvas, sweeps))


@_pooling_kernel("max_pool2d_pick")
def max_pool2d_pick(
    context: DeviceContext, out: TensorMeta, x: Array, maxima: Array, values: Array, **pooling: Any
) -> Array:
    sweeps = pool_sweeps(x.shape, **pooling)
    taps = _taps(_padded(context, _last(values), sweeps), sweeps)
    pairs = zip(taps, _wins(context, x, maxima, sweeps), strict=True)
    return _stored(context, out, sum(context.xp.where(wins, pixels, 0) for pixels, wins in pairs))


def _divisors(context: DeviceContext, sweeps: Sweeps, exclusive: bool, divisor: float | None) -> Any:
    if divisor is not None:
        return divisor
    counted = _ones(context, sweeps)
    if not exclusive:
        rows, columns = (slice(sweep.before + sweep.size + sweep.after) for sweep in sweeps)
        counted[:, rows, columns] = 1
    return sum(_taps(counted, sweeps))


@_pooling_kernel("avg_pool2d")
def avg_pool2d(
    context: DeviceContext,
    out: TensorMeta,
    x: Array,
    *,
    exclusive: bool,
    divisor: float | None,
    **pooling: Any,
) -> Array:
    sweeps = pool_sweeps(x.shape, **pooling)
    totals = sum(_taps(_padded(context, _last(x).astype(FLOAT64), sweeps), sweeps))
    return _stored(context, out, totals / _divisors(context, sweeps, exclusive, divisor))


@_pooling_kernel("avg_pool2d_grad")
def avg_pool2d_grad(
    context: DeviceContext,
    out: TensorMeta,
    grad: Array,
    like: TensorMeta,
    *,
    exclusive: bool,
    divisor: float | None,
    **pooling: Any,
) -> Array:
    sweeps = pool_sweeps(like.shape, **pooling)
    shares = _last(grad) / _divisors(context, sweeps, exclusive, divisor)
    canvas = _canvas(context, shares, sweeps, dtype=FLOAT64)
    for pixels in _taps(canvas, sweeps):
        pixels += shares
    return _stored(context, out, _inside(canvas, sweeps))
