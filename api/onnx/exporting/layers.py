"""Matmuls, norms, softmax, losses and resizing."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock.graph.dtypes import FLOAT32, INT64
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.arithmetic import exp, log, sqrt
from oarlock.onnx.exporting.indexing import added_at, gathered, in_bounds, taken, zeros
from oarlock.onnx.exporting.nodes import (
    OnnxTensor,
    are_known,
    as_value,
    checked_sizes,
    constant,
    counted,
    filled,
    isnan,
    larger,
    node,
    reshaped,
    smaller,
    unsqueezed,
    where,
    writer,
)
from oarlock.onnx.exporting.reductions import count_of, reduced
from oarlock.onnx.exporting.table import REFUSALS, translates


def _swapped(x: OnnxTensor) -> OnnxTensor:
    return node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]) if x.rank > 1 else x


@translates("matmul")
def matmul(
    out: TensorMeta, x: OnnxTensor, y: OnnxTensor, *, transpose_x: bool, transpose_y: bool
) -> OnnxTensor:
    return node("MatMul", _swapped(x) if transpose_x else x, _swapped(y) if transpose_y else y)


@translates("attention")
def attention(
    out: TensorMeta,
    query: OnnxTensor,
    key: OnnxTensor,
    value: OnnxTensor,
    mask: OnnxTensor | None,
    visible: OnnxTensor | None,
    seed: OnnxTensor | None,
    *,
    scale: float,
    divisor: float = 1.0,
    fill: float = -math.inf,
    is_causal: bool = False,
    zeroes_nan: bool = False,
    **options: Any,
) -> OnnxTensor:
    if seed is not None:
        raise NotImplementedError(REFUSALS["uniform"])
    scores = node("MatMul", query, _swapped(key)) * scale / divisor
    if mask is not None and options.get("mask_rule"):
        # The mask may be broadcast to the scores, but the scores may not be broadcast to the mask.
        pairs = zip(reversed(mask.sizes), (key.size(-2), query.size(-2)), strict=False)
        fits = (
            as_value(size).equals(1) | as_value(size).equals(own)
            for size, own in pairs
            if not are_known((size, own))
        )
        mask = checked_sizes(mask, fits)
    scores = scores if mask is None else scores + mask
    scores = scores if visible is None else where(visible, scores, fill)
    if is_causal:
        scores = where(counted(key.size(-2)) <= counted(query.size(-2), 1), scores, fill)
    weights = node("Softmax", scores, axis=-1)
    return node("MatMul", where(weights.equals(weights), weights, 0) if zeroes_nan else weights, value)


def _moments(x: OnnxTensor, axes: Sequence[int], keepdim: bool = True) -> tuple[OnnxTensor, OnnxTensor]:
    """The mean and the variance, which are 0 for no elements."""
    count = larger(count_of(x, axes), 1)
    centred = x - reduced("Sum", x, axes) / count
    return reduced("Sum", x, axes, keepdim) / count, reduced("Sum", centred * centred, axes, keepdim) / count


def _normalized(
    x: OnnxTensor, scale: Any, bias: Any, mean: OnnxTensor, variance: OnnxTensor, epsilon: float
) -> OnnxTensor:
    y = (x - mean) / sqrt(variance + epsilon)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


@translates("layer_norm")
def layer_norm(
    out: Any, x: OnnxTensor, scale: OnnxTensor | None, bias: OnnxTensor | None, *, axis: int, epsilon: float
) -> list[OnnxTensor]:
    axis %= x.rank
    mean, variance = _moments(x, range(axis, x.rank))
    has_elements = all(isinstance(size, int) and size for size in x.shape[axis:])
    if writer().opset < 17 or x.dtype != FLOAT32 or not has_elements:
        return [_normalized(x, scale, bias, mean, variance, epsilon), mean, variance]
    gain = filled(x.sizes[axis:], 1, x.dtype) if scale is None else scale
    return [node("LayerNormalization", x, gain, bias, axis=axis, epsilon=float(epsilon)), mean, variance]


@translates("batch_norm")
def batch_norm(
    out: Any, x: OnnxTensor, *others: Any, axis: int, epsilon: float, is_test: bool
) -> list[OnnxTensor]:
    axis, (scale, bias, mean, variance) = axis % x.rank, others
    if not is_test or mean is None:
        mean, variance = _moments(x, [other for other in range(x.rank) if other != axis], keepdim=False)
    elif axis == 1 and x.dtype == FLOAT32:
        affine = (
            filled([x.size(1)], n, x.dtype) if each is None else each for each, n in ((scale, 1), (bias, 0))
        )
        return [
            node("BatchNormalization", x, *affine, mean, variance, epsilon=float(epsilon)),
            mean,
            variance,
        ]
    spread: list[Any] = [
        None if each is None else unsqueezed(each, range(1, x.rank - axis))
        for each in (scale, bias, mean, variance)
    ]
    return [_normalized(x, *spread, epsilon=epsilon), mean, variance]  # type: ignore[misc]


@translates("statistics_share")
def statistics_share(
    out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], is_test: bool = False
) -> OnnxTensor:
    return int(not is_test) / larger(count_of(x.widened(), axes), 1)


@translates("dropout")
def dropout(
    out: TensorMeta, x: OnnxTensor, key: Any, *, test_scale: float, is_test: bool, **_: Any
) -> OnnxTensor:
    if not is_test:
        raise NotImplementedError(REFUSALS["uniform"])
    return x if test_scale == 1 else x * test_scale


@translates("softmax")
def softmax(out: TensorMeta, x: OnnxTensor, *, axis: int) -> OnnxTensor:
    return node("Softmax", x, axis=axis % x.rank)


@translates("log_softmax")
def log_softmax(out: TensorMeta, x: OnnxTensor, *, axis: int) -> OnnxTensor:
    """Avoids `LogSoftmax` in float64, where ONNX Runtime turns a NaN into a number."""
    axis %= x.rank
    if x.dtype == FLOAT32:
        return node("LogSoftmax", x, axis=axis)
    shifted = x - reduced("Max", x, [axis])
    return shifted - log(reduced("Sum", exp(shifted), [axis]))


@translates("pick")
def pick(
    out: TensorMeta, scores: OnnxTensor, label: OnnxTensor, *, axis: int, ignore_index: int | None
) -> OnnxTensor:
    if ignore_index is None:
        return taken(scores, in_bounds(label, None), axis % scores.rank)
    is_ignored = label.astype(INT64).equals(ignore_index)
    return where(
        is_ignored, 0, taken(scores, in_bounds(where(is_ignored, 0, label), None), axis % scores.rank)
    )


@translates("cross_entropy")
def cross_entropy(
    out: Any, scores: OnnxTensor, label: OnnxTensor, *, axis: int, ignore_index: int
) -> list[OnnxTensor]:
    axis %= scores.rank
    peak, logarithms = reduced("Max", scores, [axis]), log_softmax(out, scores, axis=axis)
    loss = 0 - pick(out, replace(logarithms, meta=scores.meta), label, axis=axis, ignore_index=ignore_index)
    return [loss, peak, log(reduced("Sum", exp(scores - peak), [axis]))]


@translates("unpick")
def unpick(
    out: TensorMeta,
    x: OnnxTensor,
    label: OnnxTensor,
    like: OnnxTensor,
    *,
    axis: int,
    ignore_index: int | None,
) -> OnnxTensor:
    label = label.astype(INT64)
    in_use = label if ignore_index is None else where(label.equals(ignore_index), 0, label)
    is_hit = in_bounds(in_use, like.size(axis)).equals(
        counted(like.size(axis), like.rank - axis % like.rank - 1)
    )
    return where(is_hit if ignore_index is None else is_hit & ~label.equals(ignore_index), x, 0)


@translates("in_top_k")
def in_top_k(out: TensorMeta, scores: OnnxTensor, label: OnnxTensor, *, k: int) -> OnnxTensor:
    label = checked_sizes(in_bounds(label, None), [scores.size(-1) >= k])
    own, is_earlier = taken(scores, label, -1), counted(scores.size(-1)) < label
    outranks = (scores > own) | isnan(scores) | (scores.equals(own) & is_earlier)
    return (reduced("Sum", outranks.astype(INT64), [scores.rank - 1]) < k) & ~isnan(own)


def _clamped(index: OnnxTensor, x: OnnxTensor, axis: int) -> OnnxTensor:
    return smaller(larger(index, 0), x.size(axis) - 1).like(index.meta)


def _weighted(pixels: OnnxTensor, weight: OnnxTensor, leading: int, trailing: int) -> OnnxTensor:
    """The pixels times their weights, where a weight of 0 gives 0 even for an infinity or a NaN."""
    weight = unsqueezed(weight, range(leading, leading + trailing))
    return where(weight.equals(0), 0, pixels * weight)


@translates("resample")
def resample(
    out: TensorMeta, x: OnnxTensor, index: OnnxTensor, weight: OnnxTensor | None, *, axis: int
) -> OnnxTensor:
    """Gathers by the program's own tables, since ONNX's `Resize` lacks some of our coordinate rules."""
    axis %= x.rank
    rows, width, trailing = _clamped(index, x, axis), index.shape[1], x.rank - axis - 1
    if weight is None:
        return gathered(x, reshaped(rows, [-1]), axis)
    if isinstance(width, int) and 0 < width <= 4:
        columns = (
            [gathered(table, as_value(column), 1) for table in (rows, weight)] for column in range(width)
        )
        terms = (_weighted(gathered(x, row, axis), share, 1, trailing) for row, share in columns)
        return functools.reduce(operator.add, terms)
    return reduced("Sum", _weighted(gathered(x, rows, axis), weight, 2, trailing), [axis + 1], keepdim=False)


@translates("resample_grad")
def resample_grad(
    out: TensorMeta,
    grad: OnnxTensor,
    like: OnnxTensor,
    index: OnnxTensor,
    weight: OnnxTensor | None,
    *,
    axis: int,
) -> OnnxTensor:
    axis %= like.rank
    shares = unsqueezed(grad, [axis + 1])
    if weight is not None:
        shares = _weighted(shares, weight, 2, like.rank - axis - 1)
    return added_at(zeros(like, grad), _clamped(index, like, axis), shares, axis)


@translates("repeat_pixels", widens=False)
def repeat_pixels(out: TensorMeta, x: OnnxTensor, *, factors: Sequence[int]) -> OnnxTensor:
    if x.dtype == FLOAT32 and x.rank == 4 and tuple(factors[:2]) == (1, 1):
        # Half-pixel centres lie clear of every boundary, so no rounding picks a neighbour.
        return node("Resize", x, None, constant(factors, FLOAT32), mode="nearest")
    result = x
    for axis, factor in enumerate(factors):
        if factor > 1:
            result = gathered(result, counted(x.size(axis) * factor) // factor, axis)
    return result


@translates("sum_pixels")
def sum_pixels(out: TensorMeta, x: OnnxTensor, *, factors: Sequence[int]) -> OnnxTensor:
    blocks = [
        each for size, factor in zip(x.sizes, factors, strict=True) for each in (size // factor, factor)
    ]
    return reduced("Sum", reshaped(x, blocks), range(1, 2 * x.rank, 2), keepdim=False)
