"""Resizing: weighted sums of pixels along one axis, and repetition by whole factors. All keep the layout."""

import functools
import operator
from typing import Any

from oarlock.graph.builder import apply
from oarlock.graph.definition import LayoutKeepingOp, Slot, define_op, require_dtype
from oarlock.graph.dtypes import FLOAT32, FLOATS, INT64, promote
from oarlock.graph.ir.formula import Expression, constant, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided, in_logical_order
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, at_least, floor_divide, format_shape, normalize_axis, same_shape

# Up to this many taps are added by one formula. More take a reduction, which is slower for so few.
_MOST_UNROLLED = 4


def _resampled(x: TensorMeta, index: TensorMeta, weight: TensorMeta | None, axis: int) -> Shape:
    axis = normalize_axis(axis, x.rank)
    require_dtype(index, [INT64], "the index")
    if index.rank != 2 or not same_shape(
        index.shape, (index.shape[0], 1) if weight is None else weight.shape
    ):
        raise ValueError("the index and the weights must both be [pixels, taps], with one tap if no weights")
    if weight is not None:
        require_dtype(x, FLOATS)
        require_dtype(weight, [promote(x.dtype, FLOAT32)], "the weights")
    if index.shape[0] != 0 and not (at_least(x.shape[axis], 1) and at_least(index.shape[0], 1)):
        raise ValueError(
            f"an axis needs at least one pixel to be resized to some, but axis {axis} of "
            f"{format_shape(x.shape)} is to have {index.shape[0]}"
        )
    return (*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :])


def _clamped(loops: Loops, index: Strided, size: Size) -> Strided:
    last = constant(size - 1, INT64)
    return loops.map(lambda each: where(each < 0, 0, where(each > last, last, each)), index)


def _tap_by_tap(loops: Loops, table: Strided) -> Strided:
    """The same [pixels, taps] table, with each tap's entries adjacent in memory."""
    return loops.contiguous(table.take_axes([1, 0])).take_axes([1, 0])


def _against(table: Strided, x: Strided, axis: int) -> Strided:
    """A [pixels, taps] table, to broadcast against `x` with an axis for the taps after `axis`."""
    return table.take_axes([0, 1, *[None] * (x.rank - axis - 1)])


def _first_pixels(x: Strided, axis: int) -> tuple[Strided, Size]:
    return x.take_axes([*range(axis), None, None, *range(axis + 1, x.rank)]), x.strides[axis]


def _weighted(pixel: Expression, weight: Expression) -> Expression:
    return where(weight.equals(0), 0, pixel * weight)


@define_op
class Resample(LayoutKeepingOp):
    """Along `axis`, pixel `i` is the sum over the taps `t` of `Weight[i, t] * X[Index[i, t]]`.

    An index beyond an edge reads the edge. A tap of weight 0 adds nothing, even of an infinity or a NaN.
    Without weights there is one tap, and `X` may have any dtype. No gradient flows to the weights.
    """

    name = "resample"
    inputs = (Slot("X"), Slot("Index"), Slot("Weight", optional=True))

    def infer_meta(
        self, x: TensorMeta, index: TensorMeta, weight: TensorMeta | None, *, axis: int
    ) -> TensorMeta:
        return TensorMeta(_resampled(x, index, weight, axis), x.dtype)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, index: Strided, weight: Strided | None, *, axis: int
    ) -> Strided:
        x, axis = x.take_axes(out.memory_order), out.memory_order.index(axis % x.rank)
        (source, stride), rows = _first_pixels(x, axis), _clamped(loops, index, x.shape[axis])

        # Along the last axis, a vector loop can then load the entries of adjacent pixels at once.
        rows, weight = _tap_by_tap(loops, rows), weight and _tap_by_tap(loops, weight)

        def terms(first: int, count: Size) -> Strided:
            pixels = loops.gather(source, _against(rows.sliced(1, first, count), x, axis), stride)
            if weight is None:
                return pixels
            return loops.map(_weighted, pixels, _against(weight.sliced(1, first, count), x, axis))

        taps = index.shape[1]
        if isinstance(taps, int) and 0 < taps <= _MOST_UNROLLED:
            each_tap = [terms(tap, 1) for tap in range(taps)]
            total = loops.map(lambda *each: functools.reduce(operator.add, each), *each_tap)
        else:
            total = loops.reduce("sum", terms(0, taps), [axis + 1])
        return in_logical_order(total.take_axes([*range(axis + 1), *range(axis + 2, total.rank)]), out)

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, index: Variable, weight: Any, *, axis: int
    ) -> Any:
        return apply("resample_grad", grad, x, index, weight, axis=axis), None, None


@define_op
class ResampleGrad(LayoutKeepingOp):
    """The gradient for an input in the shape of `Like`."""

    name = "resample_grad"
    inputs = (Slot("Grad"), Slot("Like", "metadata"), Slot("Index"), Slot("Weight", optional=True))

    def infer_meta(self, grad: TensorMeta, like: TensorMeta, *tables: Any, axis: int) -> TensorMeta:
        require_dtype(grad, FLOATS)
        result, (index, weight) = TensorMeta(like.shape, grad.dtype), tables
        if not same_shape(grad.shape, shape := _resampled(result, index, weight, axis)):
            raise ValueError(f"the gradient must have shape {format_shape(shape)}, but it is {grad}")
        return result

    def lower(
        self, loops: Loops, out: TensorMeta, grad: Strided, like: Strided, *tables: Any, axis: int
    ) -> Strided:
        index, weight = tables
        grad, axis = grad.take_axes(out.memory_order), out.memory_order.index(axis % out.rank)
        shares = grad.take_axes([*range(axis + 1), None, *range(axis + 1, grad.rank)])
        if weight is not None:
            shares = loops.map(_weighted, shares, _against(weight, grad, axis))
        zeros = loops.map(lambda: constant(0, out.dtype), shape=out.memory_shape)
        rows = _against(_clamped(loops, index, out.memory_shape[axis]), grad, axis)
        total = loops.scatter("sum", zeros, lambda result: _first_pixels(result, axis), rows, shares)
        return in_logical_order(total, out)

    def gradient(
        self, outer: Variable, out: Variable, grad: Variable, _: Variable, *tables: Any, axis: int
    ) -> Any:
        return apply("resample", outer, *tables, axis=axis), None, None, None


def _check_factors(x: TensorMeta, factors: tuple[int, ...]) -> None:
    if len(factors) != x.rank or min(factors, default=1) < 1:
        raise ValueError(f"there must be a factor of at least 1 for each axis, but they are {list(factors)}")


def _blocks(small: Shape, order: tuple[int, ...], factors: tuple[int, ...]) -> Shape:
    return tuple(size for axis in order for size in (small[axis], factors[axis]))


@define_op
class RepeatPixels(LayoutKeepingOp):
    """Each element becomes a block, with `factors` for its shape."""

    name = "repeat_pixels"

    def infer_meta(self, x: TensorMeta, *, factors: tuple[int, ...]) -> TensorMeta:
        _check_factors(x, factors)
        return TensorMeta(tuple(map(operator.mul, x.shape, factors)), x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, factors: tuple[int, ...]) -> Strided:
        spread = x.take_axes([each for axis in out.memory_order for each in (axis, None)])
        blocks = spread.broadcast_to(_blocks(x.shape, out.memory_order, factors))
        return in_logical_order(loops.reshape(blocks, out.memory_shape), out)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, factors: tuple[int, ...]) -> Variable:
        return apply("sum_pixels", grad, factors=factors)


@define_op
class SumPixels(LayoutKeepingOp):
    """Each block, with `factors` for its shape, becomes its sum."""

    name = "sum_pixels"

    def infer_meta(self, x: TensorMeta, *, factors: tuple[int, ...]) -> TensorMeta:
        require_dtype(x, FLOATS)
        _check_factors(x, factors)
        shape = tuple(map(floor_divide, x.shape, factors))
        if not same_shape(x.shape, tuple(map(operator.mul, shape, factors))):
            raise ValueError(f"{format_shape(x.shape)} does not divide into blocks of {list(factors)}")
        return TensorMeta(shape, x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, factors: tuple[int, ...]) -> Strided:
        blocks = x.take_axes(out.memory_order)
        for number, axis in enumerate(out.memory_order):
            blocks = blocks.split_axis(2 * number, out.shape[axis], factors[axis])
        total = loops.reduce("sum", blocks, range(1, blocks.rank, 2))
        return in_logical_order(total.take_axes(range(0, blocks.rank, 2)), out)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, factors: tuple[int, ...]) -> Variable:
        return apply("repeat_pixels", grad, factors=factors)
