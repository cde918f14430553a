"""Max and average pooling, and their gradients.

All take `window`, `strides`, `paddings` and `ceil_mode`, and may take `dilations`.
"""

import math
import operator
from typing import Any

from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op, require_dtype
from oarlock.graph.dtypes import BOOL, FLOATS, INT32, INT64, DType
from oarlock.graph.ir.formula import Expression, call, constant, isnan, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.meta import FROM_CHANNELS_LAST, TO_CHANNELS_LAST, TensorMeta
from oarlock.graph.ops.reductions import positions_along
from oarlock.graph.ops.windows.geometry import Paddings, Pair, Sweep, Sweeps, WindowOp, require_shape, sweeps
from oarlock.graph.ops.windows.patches import WITHIN, Coverage, gathered, padded, windows
from oarlock.graph.sizes import Shape
from oarlock.graph.variable import Variable


def pool_sweeps(
    image: Shape,
    *,
    window: Pair,
    strides: Pair,
    paddings: Paddings,
    ceil_mode: bool,
    dilations: Pair = (1, 1),
) -> Sweeps:
    """Every window has a pixel of the image in it, unless it is dilated enough to straddle the image."""
    found = sweeps(image, window, strides, paddings, dilations, ceil_mode)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(window, dilations, strict=True)]
    if paddings != "SAME" and (max(paddings[:2]) >= spans[0] or max(paddings[2:]) >= spans[1]):
        raise ValueError(
            f"the paddings {list(paddings)} must be smaller than the window {spans}, "
            "or some windows would hold nothing else"
        )
    return found


def _pooled(x: TensorMeta, **pooling: Any) -> TensorMeta:
    require_dtype(x, FLOATS)
    rows, columns = pool_sweeps(x.shape, **pooling)
    return TensorMeta((*x.shape[:2], rows.stops, columns.stops), x.dtype)


def _require(meta: TensorMeta, expected: TensorMeta, what: str) -> None:
    require_dtype(meta, [expected.dtype], what)
    require_shape(meta, expected.shape, what)


def _windows(loops: Loops, x: Strided, sweeps: Sweeps, fill: float = 0) -> Strided:
    return windows(loops, x.take_axes(TO_CHANNELS_LAST), sweeps, fill)


def _beside_windows(pooled: Strided) -> Strided:
    return pooled.take_axes([0, 2, 3, None, None, 1])


def _per_window(reduced: Strided) -> Strided:
    return reduced.take_axes([0, 1, 2, 5])


def _as_image(reduced: Strided) -> Strided:
    return reduced.take_axes([0, 5, 1, 2])


def _in_image(loops: Loops, sweeps: Sweeps, dtype: DType) -> Strided:
    """Windows of ones, with zeros for the padding."""
    rows, columns = sweeps
    return windows(
        loops, loops.map(lambda: constant(1, dtype), shape=(1, rows.size, columns.size, 1)), sweeps
    )


def _tap_numbers(loops: Loops, sweeps: Sweeps) -> Strided:
    rows, columns = sweeps
    return loops.map(lambda: position().astype(INT32), shape=(rows.taps, columns.taps, 1))


def _winners(loops: Loops, x: Strided, maxima: Strided, sweeps: Sweeps) -> Strided:
    """The number of each window's first tap that holds its maximum. Padding cannot tie with -inf."""
    none = constant(sweeps[0].taps * sweeps[1].taps, INT32)

    def candidate(each: Expression, best: Expression, is_pixel: Expression, tap: Expression) -> Expression:
        return where((each.equals(best) | isnan(each)) & is_pixel, tap, none)

    operands = (_beside_windows(maxima), _in_image(loops, sweeps, BOOL), _tap_numbers(loops, sweeps))
    return loops.reduce("min", loops.map(candidate, _windows(loops, x, sweeps), *operands), WITHIN)


def _if_equal(winner: Expression, tap: Expression, value: Expression) -> Expression:
    return where(winner.equals(tap), value, 0)


def _scattered_to_tiles(loops: Loops, sweeps: Sweeps, winners: Strided, grad: Strided) -> Strided:
    """The gradient, [N, H, W, C], for windows that lie side by side: each pixel has at most one."""
    (rows, columns), by_pixel = sweeps, [0, 1, 3, 2, 4, 5]
    taps = _tap_numbers(loops, sweeps).take_axes([None, None, None, 0, 1, 2])
    shares = loops.map(_if_equal, *(each.take_axes(by_pixel) for each in (winners, taps, grad)))
    covered = loops.reshape(
        shares, (grad.shape[0], rows.stops * rows.taps, columns.stops * columns.taps, grad.shape[5])
    )
    # What no window covers is as if it were padding.
    left_over = [
        Sweep(size, 1, 1, 1, 0, sweep.size - size, sweep.size)
        for sweep, size in zip(sweeps, covered.shape[1:3], strict=True)
    ]
    return padded(loops, covered, (left_over[0], left_over[1]))


@define_op
class MaxPool2d(WindowOp):
    """NaN wins, and a window's gradient goes to its first maximum."""

    name = "max_pool2d"

    def infer_meta(self, x: TensorMeta, **pooling: Any) -> TensorMeta:
        return _pooled(x, **pooling)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, **pooling: Any) -> Strided:
        patches = _windows(loops, x, pool_sweeps(x.shape, **pooling), -math.inf)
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
        rows, columns = sweeps = pool_sweeps(x.shape, **pooling)

        def along(sweep: Sweep, stop: Expression, tap: Expression) -> Expression:
            return stop * sweep.stride + tap * sweep.dilation - constant(sweep.before, INT64)

        def pixel(winner: Expression, down: Expression, across: Expression) -> Expression:
            tap, width = winner.astype(INT64), constant(columns.taps, INT64)
            row = along(rows, down, call("quotient", tap, width))
            number = row * constant(columns.size, INT64) + along(columns, across, call("modulus", tap, width))
            return where(tap < constant(rows.taps, INT64) * width, number, -1).astype(INT32)

        winners = _winners(loops, x, maxima, sweeps)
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
        sweeps = pool_sweeps(x.shape, **pooling)
        winners = _winners(loops, x, maxima, sweeps)
        if all(
            each.dilation == 1 and each.taps == each.stride and each.extent == each.size for each in sweeps
        ):
            return _scattered_to_tiles(loops, sweeps, winners, _beside_windows(grad)).take_axes(
                FROM_CHANNELS_LAST
            )
        coverage = Coverage(loops, sweeps)
        stops, taps = (
            coverage.numbered(lambda stop, _: stop),
            coverage.numbered(lambda _, tap: tap.astype(INT32)),
        )
        shares = loops.map(
            _if_equal,
            gathered(loops, _per_window(winners), stops),
            taps,
            gathered(loops, grad.take_axes(TO_CHANNELS_LAST), stops),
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
        sweeps = pool_sweeps(x.shape, **pooling)
        winners, patches = _winners(loops, x, maxima, sweeps), _windows(loops, values, sweeps)
        picked = loops.map(_if_equal, winners, _tap_numbers(loops, sweeps), patches)
        return _as_image(loops.reduce("sum", picked, WITHIN))

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, maxima: Variable, values: Variable, **pooling: Any
    ) -> Any:
        return None, None, apply("max_pool2d_grad", x, maxima, grad, **pooling)


def _averaged(
    loops: Loops, totals: Strided, sweeps: Sweeps, exclusive: bool, divisor: float | None
) -> Strided:
    rows, columns = (
        sweep
        if exclusive
        else sweep._replace(size=sweep.before + sweep.size + sweep.after, before=0, after=0)
        for sweep in sweeps
    )
    if divisor is None and (rows.extent != rows.size or columns.extent != columns.size):
        counts = loops.reduce("sum", _in_image(loops, (rows, columns), totals.dtype), WITHIN)
        return loops.map(operator.truediv, totals, counts)
    count = constant(divisor or rows.taps * columns.taps, totals.dtype)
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
        sweeps = pool_sweeps(x.shape, **pooling)
        totals = loops.reduce("sum", _windows(loops, x, sweeps), WITHIN)
        return _as_image(_averaged(loops, totals, sweeps, exclusive, divisor))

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
        sweeps = pool_sweeps(like.shape, **pooling)
        shares = _averaged(loops, _beside_windows(grad), sweeps, exclusive, divisor)
        stops = Coverage(loops, sweeps).numbered(lambda stop, _: stop)
        return _as_image(loops.reduce("sum", gathered(loops, _per_window(shares), stops), WITHIN))

    def gradient(self, outer: Variable, out: Variable, grad: Variable, _: Variable, **attributes: Any) -> Any:
        return apply("avg_pool2d", outer, **attributes), None
