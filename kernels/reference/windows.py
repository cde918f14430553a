"""Convolution and pooling, one kernel offset at a time. Inside, images are [N, H, W, C]."""

import math
from collections.abc import Callable
from typing import Any

from oarlock.graph.dtypes import BYTES, FLOAT32, FLOAT64, FLOATS, HALVES, INDICES, WIDE_FLOATS
from oarlock.graph.ir.windows import WindowAxis, WindowGeometry
from oarlock.graph.layouts import FROM_CHANNELS_LAST, NHWC, TO_CHANNELS_LAST
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.windows.convolution_sizes import Convolution
from oarlock.graph.ops.windows.pooling import lowest, pool_geometry
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import store
from oarlock.kernels.registry import Function, register_kernel


def _convolution_kernel(op_type: str) -> Callable[[Function], Function]:
    return register_kernel(op_type, dtypes=(*INDICES, *FLOATS), layout=NHWC)


def _pooling_kernel(op_type: str) -> Callable[[Function], Function]:
    return register_kernel(op_type, dtypes=WIDE_FLOATS, layout=NHWC)


def _last(x: Array) -> Array:
    return (x.astype(FLOAT32) if x.dtype in HALVES else x).transpose(TO_CHANNELS_LAST)


def _stored(context: DeviceContext, out: TensorMeta, channels_last: Array) -> Array:
    return store(context, out, channels_last.transpose(FROM_CHANNELS_LAST))


def _canvas(
    context: DeviceContext, like: Array, geometry: WindowGeometry, fill: float = 0, dtype: Any = None
) -> Array:
    """An array for a padded image with the batch and channels of `like`."""
    shape = (like.shape[0], geometry[0].extent, geometry[1].extent, like.shape[3])
    return context.xp.full(shape, fill, like.dtype if dtype is None else dtype)


def _inside(canvas: Array, geometry: WindowGeometry) -> Array:
    rows, columns = (slice(side.before, side.before + side.size) for side in geometry)
    return canvas[:, rows, columns]


def _padded(context: DeviceContext, image: Array, geometry: WindowGeometry, fill: float = 0) -> Array:
    canvas = _canvas(context, image, geometry, fill)
    _inside(canvas, geometry)[...] = image
    return canvas


def _offset_views(canvas: Array, geometry: WindowGeometry) -> list[Array]:
    """For each kernel offset, in row-major order: a view of the pixel under it at each output position."""

    def along(side: WindowAxis) -> list[slice]:
        assert isinstance(side.kernel_size, int)
        starts = (offset * side.dilation for offset in range(side.kernel_size))
        return [
            slice(start, start + (side.output_size - 1) * side.stride + 1, side.stride) for start in starts
        ]

    return [canvas[:, rows, columns] for rows in along(geometry[0]) for columns in along(geometry[1])]


def _by_group(image: Array, groups: int) -> Array:
    """The image as [groups, pixels, channels of a group]."""
    return image.reshape((math.prod(image.shape[:3]), groups, image.shape[3] // groups)).transpose((1, 0, 2))


def _from_groups(matrices: Array, shape: Any) -> Array:
    return matrices.transpose((1, 0, 2)).reshape(shape)


def _weights(filter: Array, sizes: Convolution) -> Array:
    """The filter as [kernel offsets, groups, outputs of a group, inputs of a group]."""
    return (
        _last(filter)
        .reshape((sizes.groups, sizes.group_outputs, sizes.kernel_area, sizes.group_inputs))
        .transpose((2, 0, 1, 3))
    )


@_convolution_kernel("conv2d")
def conv2d(context: DeviceContext, out: TensorMeta, x: Array, filter: Array, **attributes: Any) -> Array:
    if not x.size or not filter.size:
        return store(context, out, 0)
    sizes = Convolution(x.shape, filter.shape, **attributes)
    weights = _weights(filter, sizes).swapaxes(2, 3)
    total = sum(
        context.xp.matmul(_by_group(pixels, sizes.groups), weights[offset])
        for offset, pixels in enumerate(
            _offset_views(_padded(context, _last(x), sizes.geometry), sizes.geometry)
        )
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
    rows, columns = sizes.geometry
    canvas = context.xp.zeros((sizes.batch, rows.extent, columns.extent, like.shape[1]), weights.dtype)
    for offset, pixels in enumerate(_offset_views(canvas, sizes.geometry)):
        pixels += _from_groups(context.xp.matmul(matrices, weights[offset]), pixels.shape)
    return _stored(context, out, _inside(canvas, sizes.geometry))


@_convolution_kernel("conv2d_filter_grad")
def conv2d_filter_grad(
    context: DeviceContext, out: TensorMeta, x: Array, grad: Array, like: TensorMeta, **attributes: Any
) -> Array:
    if not x.size or not grad.size:
        return store(context, out, 0)
    sizes = Convolution(x.shape, like.shape, **attributes)
    matrices = _by_group(_last(grad), sizes.groups).swapaxes(1, 2)
    per_offset = [
        context.xp.matmul(matrices, _by_group(pixels, sizes.groups))
        for pixels in _offset_views(_padded(context, _last(x), sizes.geometry), sizes.geometry)
    ]
    return store(context, out, context.xp.stack(per_offset, -1).reshape(out.shape))


@register_kernel("max_pool2d", dtypes=(*WIDE_FLOATS, *BYTES), layout=NHWC)
def max_pool2d(context: DeviceContext, out: TensorMeta, x: Array, **pooling: Any) -> Array:
    geometry = pool_geometry(x.shape, **pooling)
    best, *others = _offset_views(_padded(context, _last(x), geometry, lowest(x.dtype)), geometry)
    for pixels in others:
        best = context.xp.where((pixels > best) | context.xp.isnan(pixels), pixels, best)
    return _stored(context, out, best)


def _ones(context: DeviceContext, geometry: WindowGeometry) -> Array:
    """An image of ones in a padding of zeros."""
    return _padded(context, context.xp.ones((1, geometry[0].size, geometry[1].size, 1), FLOAT64), geometry)


def _wins(context: DeviceContext, x: Array, maxima: Array, geometry: WindowGeometry) -> list[Array]:
    """For each kernel offset, a mask of the windows that have their first maximum there."""
    best, masks = _last(maxima), []
    is_open = context.xp.ones(best.shape, bool)
    views = _offset_views(_padded(context, _last(x), geometry), geometry)
    for pixels, is_pixel in zip(views, _offset_views(_ones(context, geometry) > 0, geometry), strict=True):
        masks.append(is_open & is_pixel & ((pixels == best) | context.xp.isnan(pixels)))
        is_open = is_open & ~masks[-1]
    return masks


@_pooling_kernel("max_pool2d_mask")
def max_pool2d_mask(
    context: DeviceContext, out: TensorMeta, x: Array, maxima: Array, **pooling: Any
) -> Array:
    geometry, (height, width) = pool_geometry(x.shape, **pooling), x.shape[2:]
    numbers = _padded(context, context.xp.arange(height * width).reshape((1, height, width, 1)), geometry)
    pairs = zip(_offset_views(numbers, geometry), _wins(context, x, maxima, geometry), strict=True)
    return _stored(context, out, sum(context.xp.where(wins, pixels + 1, 0) for pixels, wins in pairs) - 1)


@_pooling_kernel("max_pool2d_grad")
def max_pool2d_grad(
    context: DeviceContext, out: TensorMeta, x: Array, maxima: Array, grad: Array, **pooling: Any
) -> Array:
    geometry = pool_geometry(x.shape, **pooling)
    canvas = _canvas(context, _last(x), geometry, dtype=FLOAT64)
    for pixels, wins in zip(
        _offset_views(canvas, geometry), _wins(context, x, maxima, geometry), strict=True
    ):
        pixels += context.xp.where(wins, _last(grad), 0)
    return _stored(context, out, _inside(canvas, geometry))


@_pooling_kernel("max_pool2d_pick")
def max_pool2d_pick(
    context: DeviceContext, out: TensorMeta, x: Array, maxima: Array, values: Array, **pooling: Any
) -> Array:
    geometry = pool_geometry(x.shape, **pooling)
    views = _offset_views(_padded(context, _last(values), geometry), geometry)
    pairs = zip(views, _wins(context, x, maxima, geometry), strict=True)
    return _stored(context, out, sum(context.xp.where(wins, pixels, 0) for pixels, wins in pairs))


def _divisors(
    context: DeviceContext, geometry: WindowGeometry, exclusive: bool, divisor: float | None
) -> Any:
    if divisor is not None:
        return divisor
    counted = _ones(context, geometry)
    if not exclusive:
        rows, columns = (slice(side.before + side.size + side.after) for side in geometry)
        counted[:, rows, columns] = 1
    return sum(_offset_views(counted, geometry))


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
    geometry = pool_geometry(x.shape, **pooling)
    totals = sum(_offset_views(_padded(context, _last(x).astype(FLOAT64), geometry), geometry))
    return _stored(context, out, totals / _divisors(context, geometry, exclusive, divisor))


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
    geometry = pool_geometry(like.shape, **pooling)
    shares = _last(grad) / _divisors(context, geometry, exclusive, divisor)
    canvas = _canvas(context, shares, geometry, dtype=FLOAT64)
    for pixels in _offset_views(canvas, geometry):
        pixels += shares
    return _stored(context, out, _inside(canvas, geometry))
