"""Reductions, and running sums, products and extremes. ONNX does not say what NaN does to an extreme."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from oarlock.graph.dtypes import BOOL, FLOAT64, FLOATS, INT32, INT64, UINT64
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.arithmetic import exp, log1p
from oarlock.onnx.exporting.movement import LONGEST, cut, padded
from oarlock.onnx.exporting.nodes import (
    Integer,
    OnnxTensor,
    as_value,
    checked,
    counted,
    expanded,
    isnan,
    larger,
    node,
    product,
    shape_of,
    where,
    writer,
)
from oarlock.onnx.exporting.subgraphs import doubling
from oarlock.onnx.exporting.table import translates


def reduced(kind: str, x: OnnxTensor, axes: Sequence[int], keepdim: bool = True) -> OnnxTensor:
    if not axes:
        return x
    if kind == "Sum" or writer().opset >= 18:
        return node(f"Reduce{kind}", x, axes, keepdims=int(keepdim))
    return node(f"Reduce{kind}", x, axes=list(axes), keepdims=int(keepdim))


def count_of(x: OnnxTensor, axes: Sequence[int]) -> OnnxTensor:
    return as_value(product(map(x.size, axes))).astype(x.dtype)


def _exactly(
    running: Callable[[OnnxTensor, int], OnnxTensor],
    neutral: int,
    x: OnnxTensor,
    axes: Sequence[int],
    keepdim: bool,
) -> OnnxTensor:
    """An exact integer reduction, as the last element of a scan.

    ONNX Runtime's own reductions round integers to float64.
    """
    result = x.astype(INT64)
    for axis in axes:
        longer = padded(result, [int(each == axis) for each in range(x.rank)], [0] * x.rank, neutral)
        result = cut(running(longer, axis), axis, -1)
    return result if keepdim or not axes else node("Squeeze", result, axes)


@translates("sum")
def sum_(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], keepdim: bool) -> OnnxTensor:
    if x.dtype in (INT64, UINT64):
        return _exactly(lambda each, axis: node("CumSum", each, as_value(axis)), 0, x, axes, keepdim)
    return reduced("Sum", x if x.dtype in FLOATS else x.astype(INT64), axes, keepdim)


@translates("prod")
def prod(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], keepdim: bool) -> OnnxTensor:
    """In float64, the product of narrower floats does not vanish or overflow on the way."""
    assert x.meta is not None
    # A product of sizes counts elements, so float64 holds it.
    if x.dtype in FLOATS or x.meta.contents is not None:
        return reduced("Prod", x.astype(FLOAT64 if x.dtype in FLOATS else INT64), axes, keepdim)
    return _exactly(lambda each, axis: _products(each, axis, x.size(axis) + 1), 1, x, axes, keepdim)


@translates("mean")
def mean(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], keepdim: bool) -> OnnxTensor:
    """Uses `ReduceMean` only for axes known not to be empty, since ONNX leaves that case undefined."""
    if all(isinstance(x.shape[axis], int) and x.shape[axis] for axis in axes):
        return reduced("Mean", x, axes, keepdim)
    return reduced("Sum", x, axes, keepdim) / count_of(x, axes)


@translates("sum_like")
def sum_like(out: TensorMeta, x: OnnxTensor, like: OnnxTensor) -> OnnxTensor:
    added = x.rank - like.rank
    differing = [axis for axis in range(like.rank) if like.shape[axis] != x.shape[added + axis]]
    total = reduced("Sum", x, range(added), keepdim=False)
    total = reduced("Sum", total, [axis for axis in differing if like.shape[axis] == 1])
    for axis in differing:
        if isinstance(size := like.size(axis), OnnxTensor):
            # Whether this axis was broadcast is known only at run time.
            both = node("Concat", total, reduced("Sum", total, [axis]), axis=axis)
            start = where(size.equals(1), x.size(added + axis), 0)
            total = cut(both, axis, start, start + size)
    return total


def any_of(x: OnnxTensor, axes: Sequence[int], keepdim: bool = True) -> OnnxTensor:
    return reduced("Max", x.astype(BOOL).astype(INT32), axes, keepdim) > 0


@translates("any")
def any_(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], keepdim: bool) -> OnnxTensor:
    return any_of(x, axes, keepdim)


@translates("all")
def all_(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], keepdim: bool) -> OnnxTensor:
    return ~any_of(~x.astype(BOOL), axes, keepdim)


def _extreme(
    kind: str,
    out: TensorMeta,
    x: OnnxTensor,
    *,
    axes: Sequence[int],
    keepdim: bool,
    allow_empty: bool = False,
) -> OnnxTensor:
    found = reduced(kind, x, axes, keepdim)
    if not allow_empty and isinstance(count := product(map(x.size, axes)), OnnxTensor):
        found = checked(found, count > 0)
    return where(any_of(isnan(x), axes, keepdim), math.nan, found) if x.dtype in FLOATS else found


def _position(
    kind: str, out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], keepdim: bool, **_: Any
) -> OnnxTensor:
    options = {"dtype": INT64, "axis": axes[0], "keepdims": int(keepdim)}
    found = node(f"Arg{kind}", x, **options)  # type: ignore[arg-type]
    if x.dtype not in FLOATS:
        return found
    return where(any_of(isnan(x), axes, keepdim), node("ArgMax", isnan(x).astype(INT32), **options), found)  # type: ignore[arg-type]


for _kind in ("Max", "Min"):
    translates(_kind.lower())(functools.partial(_extreme, _kind))
    translates(f"arg{_kind.lower()}")(functools.partial(_position, _kind))


@translates("finite_max")
def finite_max(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], keepdim: bool) -> OnnxTensor:
    largest = _extreme("Max", out, x, axes=axes, keepdim=keepdim, allow_empty=True)
    return where(abs(largest) < math.inf, largest, 0)


@translates("cumsum")
def cumsum(out: TensorMeta, x: OnnxTensor, *, axis: int, exclusive: bool, reverse: bool) -> OnnxTensor:
    return node("CumSum", x, as_value(axis % x.rank), exclusive=int(exclusive), reverse=int(reverse))


def _running(
    combine: Callable[..., Sequence[OnnxTensor]], axis: int, length: Integer, *operands: OnnxTensor
) -> list[OnnxTensor]:
    """An inclusive scan in log n rounds (Hillis and Steele). `combine(*earlier, *later)` joins two spans."""

    def iterate(shift: OnnxTensor, *values: OnnxTensor) -> list[OnnxTensor]:
        earlier, later = (
            [cut(each, axis, 0, -shift) for each in values],
            [cut(each, axis, shift) for each in values],
        )
        pairs = zip(values, combine(*earlier, *later), strict=True)
        return [node("Concat", cut(old, axis, 0, shift), new, axis=axis) for old, new in pairs]

    return doubling(iterate, length, *operands)


def _products(x: OnnxTensor, axis: int, length: Integer) -> OnnxTensor:
    return _running(lambda earlier, later: [earlier * later], axis, length, x)[0]


@translates("cumprod")
def cumprod(out: TensorMeta, x: OnnxTensor, *, axis: int) -> OnnxTensor:
    return _products(x.astype(FLOAT64 if x.dtype in FLOATS else INT64), axis % x.rank, x.size(axis))


@translates("logcumsumexp")
def logcumsumexp(out: TensorMeta, x: OnnxTensor, *, axis: int) -> OnnxTensor:
    def combine(first: OnnxTensor, second: OnnxTensor) -> list[OnnxTensor]:
        gap = where(first.equals(second), 0, abs(first - second))
        return [larger(first, second) + log1p(exp(-gap))]

    return _running(combine, axis % x.rank, x.size(axis), x)[0]


@translates("linear_scan")
def linear_scan(
    out: TensorMeta, x: OnnxTensor, factor: OnnxTensor, *, axis: int, reverse: bool
) -> OnnxTensor:
    def ordered(values: OnnxTensor) -> OnnxTensor:
        return cut(values, axis % x.rank, -1, -LONGEST, -1) if reverse else values

    def combine(
        total: OnnxTensor, gain: OnnxTensor, later_total: OnnxTensor, later_gain: OnnxTensor
    ) -> list[OnnxTensor]:
        return [later_total + later_gain * total, later_gain * gain]

    operands = (ordered(each.astype(FLOAT64)) for each in (x, factor))
    return ordered(_running(combine, axis % x.rank, x.size(axis), *operands)[0])


@translates("running_extreme")
def running_extreme(out: TensorMeta, x: OnnxTensor, *, axis: int, largest: bool) -> OnnxTensor:
    def combine(
        old: OnnxTensor, old_place: OnnxTensor, new: OnnxTensor, new_place: OnnxTensor
    ) -> list[OnnxTensor]:
        wins = (new >= old if largest else new <= old) | isnan(new)
        return [where(wins, new, old), where(wins, new_place, old_place)]

    axis %= x.rank
    places = expanded(counted(x.size(axis), x.rank - axis - 1), shape_of(x))
    return _running(combine, axis, x.size(axis), x.astype(INT32) if x.dtype == BOOL else x, places)[1]
