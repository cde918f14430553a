"""Max and average pooling, and their gradients.

All take `window`, `strides`, `paddings` and `ceil_mode`, and may take `dilations`.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op, require_dtype
from oarlock.graph.dtypes import BOOL, BYTES, FLOAT32, FLOATS, INT32, INT64, DType
from oarlock.graph.ir.calls import MaxPool
from oarlock.graph.ir.formula import Expression, call, constant, isnan, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowAxis, WindowGeometry
from oarlock.graph.layouts import FROM_CHANNELS_LAST, TO_CHANNELS_LAST
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.reductions import positions_along
from oarlock.graph.ops.windows.depthwise import depthwise_call
from oarlock.graph.ops.windows.geometry import Paddings, Pair, WindowOp, require_shape, window_geometry
from oarlock.graph.ops.windows.patches import WITHIN, Coverage, gathered, padded, windows
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape

# A convolution sums in float32, which is accurate enough for an average of up to this many pixels.
_MOST_CONVOLVED_TERMS = 32


def pool_geometry(
    image: Shape,
    *,
    window: Pair,
    strides: Pair,
    paddings: Paddings,
    ceil_mode: bool,
    dilations: Pair = (1, 1),
) -> WindowGeometry:
    """Every window has a pixel of the image in it, unless it is dilated enough to straddle the image."""
    found = window_geometry(image, window, strides, paddings, dilations, ceil_mode)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    if paddings != "SAME" and (max(paddings[:2]) >= spans[0] or max(paddings[2:]) >= spans[1]):
        raise ValueError(
            f"the paddings {list(paddings)} must be smaller than the window {spans}, "
            "or some windows would hold nothing else"
        )
    return found


def lowest(dtype: DType) -> float:
    """What max pooling pads with."""
    return -math.inf if dtype in FLOATS else np.iinfo(dtype).min


def _pooled(x: TensorMeta, accepts: Sequence[DType] = FLOATS, **pooling: Any) -> TensorMeta:
    require_dtype(x, accepts)
    rows, columns = pool_geometry(x.shape, **pooling)
    return TensorMeta((*x.shape[:2], rows.output_size, columns.output_size), x.dtype)


def _require(meta: TensorMeta, expected: TensorMeta, what: str) -> None:
    require_dtype(meta, [expected.dtype], what)
    require_shape(meta, expected.shape, what)


def _windows(loops: Loops, x: Strided, geometry: WindowGeometry, fill: float = 0) -> Strided:
    return windows(loops, x.take_axes(TO_CHANNELS_LAST), geometry, fill)


def _beside_windows(pooled: Strided) -> Strided:
    return pooled.take_axes([0, 2, 3, None, None, 1])


def _per_window(reduced: Strided) -> Strided:
    return reduced.take_axes([0, 1, 2, 5])


def _as_reduced(image: Strided) -> Strided:
    """Undoes `_per_window`."""
    return image.take_axes([0, 1, 2, None, None, 3])


def _as_image(reduced: Strided) -> Strided:
    return reduced.take_axes([0, 5, 1, 2])


def _in_image(loops: Loops, geometry: WindowGeometry, dtype: DType) -> Strided:
    """Windows of ones, with zeros for the padding."""
    rows, columns = geometry
    return windows(
        loops, loops.map(lambda: constant(1, dtype), shape=(1, rows.size, columns.size, 1)), geometry
    )


def _kernel_offsets(loops: Loops, geometry: WindowGeometry) -> Strided:
    rows, columns = geometry
    return loops.map(lambda: position().astype(INT32), shape=(rows.kernel_size, columns.kernel_size, 1))


def _suits_calls(image: Strided, geometry: WindowGeometry) -> bool:
    """Whether the windows of an [N, H, W, C] image are better left to a built-in kernel, if there is one.

    Loops need a padded copy, and load a pixel again for each window over it. They can fuse more, though.
    """
    is_tiled = all(side.extent == side.size and side.span == side.stride for side in geometry)
    is_whole = all(side.extent == side.size and side.output_size == 1 for side in geometry)
    return not (is_tiled or is_whole) and image.strides[3] == 1 and image.shape[3] != 1


def _max_pool_call(
    loops: Loops, geometry: WindowGeometry, image: Strided, dtype: DType, **others: Strided
) -> Strided | None:
    """`others` is one of the optional operands of `MaxPool`. All tensors are [N, H, W, C]."""
    is_transposed = "winners" in others
    sizes = (side.size if is_transposed else side.output_size for side in geometry)
    result = Buffer((image.shape[0], *sizes, image.shape[3]), dtype)
    pool = MaxPool(
        result=result, accumulator=image.dtype, image=image, geometry=geometry, is_transposed=is_transposed
    )
    if not (_suits_calls(image, geometry) and loops.backend.supports(pool)):
        return None
    others |= {"image": image} if is_transposed else {}
    operands: dict[str, Any] = {name: loops.contiguous(each) for name, each in others.items()}
    return loops.call(replace(pool, **operands))


def _sums_by_call(
    loops: Loops, geometry: WindowGeometry, image: Strided, is_transposed: bool = False
) -> Strided | None:
    """The sums of the windows of an [N, H, W, C] image, as a convolution with ones, or their gradient."""
    rows, columns = geometry
    area = rows.kernel_size * columns.kernel_size
    is_short = isinstance(area, int) and area <= _MOST_CONVOLVED_TERMS
    if not (is_short and image.dtype == FLOAT32 and _suits_calls(image, geometry)):
        return None
    shape = (rows.kernel_size, columns.kernel_size, image.shape[3])
    ones = loops.map(lambda: constant(1, image.dtype), shape=shape).take_axes([2, 0, 1, None])
    sums = depthwise_call(loops, geometry, image, ones, is_transposed)
    return sums and _as_reduced(sums)


def _winners(loops: Loops, x: Strided, maxima: Strided, geometry: WindowGeometry) -> Strided:
    """The kernel offset of each window's first maximum. Padding cannot tie with -inf."""
    image, best = (each.take_axes(TO_CHANNELS_LAST) for each in (x, maxima))
    if (winners := _max_pool_call(loops, geometry, image, INT32, maxima=best)) is not None:
        return _as_reduced(winners)
    none = constant(geometry[0].kernel_size * geometry[1].kernel_size, INT32)

    def candidate(each: Expression, best: Expression, is_pixel: Expression, offset: Expression) -> Expression:
        return where((each.equals(best) | isnan(each)) & is_pixel, offset, none)

    operands = (_beside_windows(maxima), _in_image(loops, geometry, BOOL), _kernel_offsets(loops, geometry))
    return loops.reduce("min", loops.map(candidate, _windows(loops, x, geometry), *operands), WITHIN)


def _if_equal(winner: Expression, offset: Expression, value: Expression) -> Expression:
    return where(winner.equals(offset), value, 0)


def _scattered_to_tiles(loops: Loops, geometry: WindowGeometry, winners: Strided, grad: Strided) -> Strided:
    """The gradient, [N, H, W, C], for windows that lie side by side: each pixel has at most one."""
    (rows, columns), by_pixel = geometry, [0, 1, 3, 2, 4, 5]
    offsets = _kernel_offsets(loops, geometry).take_axes([None, None, None, 0, 1, 2])
    shares = loops.map(_if_equal, *(each.take_axes(by_pixel) for each in (winners, offsets, grad)))
    covered = loops.reshape(
        shares,
        (
            grad.shape[0],
            rows.output_size * rows.kernel_size,
            columns.output_size * columns.kernel_size,
            grad.shape[5],
        ),
    )
    # Pixels that no window covers get zeros, as padding would.
    left_over = [
        WindowAxis(size, 1, 1, 1, 0, side.size - size, side.size)
        for side, size in zip(geometry, covered.shape[1:3], strict=True)
    ]
    return padded(loops, covered, (left_over[0], left_over[1]))


@define_op
class MaxPool2d(WindowOp):
    """NaN wins, and a window's gradient goes to its first maximum."""

    name = "max_pool2d"

    def infer_meta(self, x: TensorMeta, **pooling: Any) -> TensorMeta:
        return _pooled(x, (*FLOATS, *BYTES), **pooling)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, **pooling: Any) -> Strided:
        geometry = pool_geometry(x.shape, **pooling)
        if (maxima := _max_pool_call(loops, geometry, x.take_axes(TO_CHANNELS_LAST), x.dtype)) is not None:
            return maxima.take_axes(FROM_CHANNELS_LAST)
        patches = _windows(loops, x, geometry, lowest(x.dtype))
        return _as_image(loops.reduce("max", patches, WITHIN))

    def gradient(self, grad: Variable, out: Variable, x: Variable, **pooling: Any) -> Variable:
        return apply("max_pool2d_grad", x, out, grad, **pooling)


@define_op
class MaxPool2dMask(WindowOp):
    """The pixel, counted row by row, on which each window has its first maximum; -1 if it has no pixel."""

    name = "max_pool2d_mask"
    inputs = (Slot("X"), Slot("Maxima"))

    def infer_meta(self, x: TensorMeta, maxima: TensorMeta, **pooling: Any) -> TensorMeta:
        _require(maxima, _pooled(x, **pooling), "the maxima")
        return TensorMeta(maxima.shape, INT32)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, maxima: Strided, **pooling: Any) -> Strided:
        rows, columns = geometry = pool_geometry(x.shape, **pooling)

        def along(side: WindowAxis, window: Expression, offset: Expression) -> Expression:
            return window * side.stride + offset * side.dilation - constant(side.before, INT64)

        def pixel(winner: Expression, down: Expression, across: Expression) -> Expression:
            offset, width = winner.astype(INT64), constant(columns.kernel_size, INT64)
            row = along(rows, down, call("quotient", offset, width))
            number = row * constant(columns.size, INT64) + along(
                columns, across, call("modulus", offset, width)
            )
            return where(offset < constant(rows.kernel_size, INT64) * width, number, -1).astype(INT32)

        winners = _winners(loops, x, maxima, geometry)
        return _as_image(
            loops.map(pixel, winners, *(positions_along(loops, winners, axis) for axis in (1, 2)))
        )


@define_op
class MaxPool2dGrad(WindowOp):
    """Zeros in the shape of `X`, plus each of `Grad` where its window has its first maximum."""

    name = "max_pool2d_grad"
    inputs = (Slot("X"), Slot("Maxima"), Slot("Grad"))

    def infer_meta(self, x: TensorMeta, maxima: TensorMeta, grad: TensorMeta, **pooling: Any) -> TensorMeta:
        _require(maxima, _pooled(x, **pooling), "the maxima")
        _require(grad, maxima, "the gradient")
        return x

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, maxima: Strided, grad: Strided, **pooling: Any
    ) -> Strided:
        geometry = pool_geometry(x.shape, **pooling)
        winners = _winners(loops, x, maxima, geometry)
        if all(
            each.dilation == 1 and each.kernel_size == each.stride and each.extent == each.size
            for each in geometry
        ):
            return _scattered_to_tiles(loops, geometry, winners, _beside_windows(grad)).take_axes(
                FROM_CHANNELS_LAST
            )
        slopes = grad.take_axes(TO_CHANNELS_LAST)
        if (
            result := _max_pool_call(loops, geometry, slopes, x.dtype, winners=_per_window(winners))
        ) is not None:
            return result.take_axes(FROM_CHANNELS_LAST)
        coverage = Coverage(loops, geometry)
        covering, offsets = (
            coverage.numbered(lambda window, _: window),
            coverage.numbered(lambda _, offset: offset.astype(INT32)),
        )
        shares = loops.map(
            _if_equal,
            gathered(loops, _per_window(winners), covering),
            offsets,
            gathered(loops, slopes, covering),
        )
        return _as_image(loops.reduce("sum", shares, WITHIN))

    def gradient(
        self, outer: Variable, out: Variable, x: Variable, maxima: Variable, grad: Variable, **pooling: Any
    ) -> Any:
        return None, None, apply("max_pool2d_pick", x, maxima, outer, **pooling)


@define_op
class MaxPool2dPick(WindowOp):
    """For each window, the element of `Values` where `X` has its first maximum."""

    name = "max_pool2d_pick"
    inputs = (Slot("X"), Slot("Maxima"), Slot("Values"))

    def infer_meta(self, x: TensorMeta, maxima: TensorMeta, values: TensorMeta, **pooling: Any) -> TensorMeta:
        _require(maxima, _pooled(x, **pooling), "the maxima")
        _require(values, x, "the values")
        return maxima

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, maxima: Strided, values: Strided, **pooling: Any
    ) -> Strided:
        geometry = pool_geometry(x.shape, **pooling)
        winners, patches = _winners(loops, x, maxima, geometry), _windows(loops, values, geometry)
        picked = loops.map(_if_equal, winners, _kernel_offsets(loops, geometry), patches)
        return _as_image(loops.reduce("sum", picked, WITHIN))

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, maxima: Variable, values: Variable, **pooling: Any
    ) -> Any:
        return None, None, apply("max_pool2d_grad", x, maxima, grad, **pooling)


def _averaged(
    loops: Loops, totals: Strided, geometry: WindowGeometry, exclusive: bool, divisor: float | None
) -> Strided:
    rows, columns = (
        side if exclusive else side._replace(size=side.before + side.size + side.after, before=0, after=0)
        for side in geometry
    )
    if divisor is None and (rows.extent != rows.size or columns.extent != columns.size):
        counts = loops.reduce("sum", _in_image(loops, (rows, columns), totals.dtype), WITHIN)
        return loops.map(operator.truediv, totals, counts)
    count = constant(divisor or rows.kernel_size * columns.kernel_size, totals.dtype)
    return loops.map(lambda total: total / count, totals)


@define_op
class AvgPool2d(WindowOp):
    """Each window's sum over `divisor`, or else over its pixels, with its padding unless `exclusive`.

    What `ceil_mode` lets hang over the padding is never counted.
    """

    name = "avg_pool2d"

    def infer_meta(
        self, x: TensorMeta, *, exclusive: bool, divisor: float | None, **pooling: Any
    ) -> TensorMeta:
        if divisor is not None and not divisor > 0:
            raise ValueError(f"the divisor must be positive, but it is {divisor}")
        return _pooled(x, **pooling)

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        x: Strided,
        *,
        exclusive: bool,
        divisor: float | None,
        **pooling: Any,
    ) -> Strided:
        geometry = pool_geometry(x.shape, **pooling)
        totals = _sums_by_call(loops, geometry, x.take_axes(TO_CHANNELS_LAST))
        totals = totals or loops.reduce("sum", _windows(loops, x, geometry), WITHIN)
        return _as_image(_averaged(loops, totals, geometry, exclusive, divisor))

    def gradient(self, grad: Variable, out: Variable, x: Variable, **attributes: Any) -> Variable:
        return apply("avg_pool2d_grad", grad, x, **attributes)


@define_op
class AvgPool2dGrad(WindowOp):
    """The gradient for an input in the shape of `Like`."""

    name = "avg_pool2d_grad"
    inputs = (Slot("Grad"), Slot("Like", "metadata"))

    def infer_meta(
        self, grad: TensorMeta, like: TensorMeta, *, exclusive: bool, divisor: float | None, **pooling: Any
    ) -> TensorMeta:
        result = TensorMeta(like.shape, grad.dtype)
        require_shape(grad, _pooled(result, **pooling).shape, "the gradient")
        return result

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        grad: Strided,
        like: Strided,
        *,
        exclusive: bool,
        divisor: float | None,
        **pooling: Any,
    ) -> Strided:
        geometry = pool_geometry(like.shape, **pooling)
        shares = _averaged(loops, _beside_windows(grad), geometry, exclusive, divisor)
        if (sums := _sums_by_call(loops, geometry, _per_window(shares), is_transposed=True)) is not None:
            return _as_image(sums)
        covering = Coverage(loops, geometry).numbered(lambda window, _: window)
        return _as_image(loops.reduce("sum", gathered(loops, _per_window(shares), covering), WITHIN))

    def gradient(self, outer: Variable, out: Variable, grad: Variable, _: Variable, **attributes: Any) -> Any:
        return apply("avg_pool2d", outer, **attributes), None
