"""Convolution and pooling. Paddings are always spelled out, since runtimes differ over the automatic ones."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.graph.dtypes import BYTES, FLOAT32, FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.windows.geometry import Paddings, Pair, window_geometry
from oarlock.graph.sizes import is_static
from oarlock.onnx.exporting.indexing import scattered, taken
from oarlock.onnx.exporting.movement import LONGEST, cut, padded
from oarlock.onnx.exporting.nodes import (
    Integer,
    OnnxTensor,
    append_node,
    are_known,
    checked_sizes,
    counted,
    filled,
    isnan,
    larger,
    node,
    product,
    reshaped,
    where,
)
from oarlock.onnx.exporting.subgraphs import inner_nodes, subgraph
from oarlock.onnx.exporting.table import translates


class Sliding(NamedTuple):
    """A window's geometry on an image.

    With `ceil_mode`, `afters` is enlarged so that rounding down gives the same number of output positions.
    """

    sizes: list[Integer]
    window: Sequence[Any]
    strides: Pair
    dilations: Pair
    befores: list[Integer]
    afters: list[Integer]

    @property
    def pads(self) -> list[Integer]:
        return [*self.befores, *self.afters]

    def padded(self, image: OnnxTensor, fill: Any = 0) -> OnnxTensor:
        return padded(image, [0, 0, *self.befores], [0, 0, *self.afters], fill)

    def shifted_views(self, canvas: OnnxTensor) -> list[OnnxTensor]:
        """For each kernel offset, row by row, the padded image's pixels that it reads at every position."""

        def along(axis: int, part: OnnxTensor) -> list[OnnxTensor]:
            last = (self.window[axis] - 1) * self.dilations[axis]
            starts = range(0, last + 1, self.dilations[axis])
            return [cut(part, 2 + axis, each, each - last or LONGEST, self.strides[axis]) for each in starts]

        return [view for row in along(0, canvas) for view in along(1, row)]

    def options(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations}


def sliding_over(
    image: OnnxTensor,
    window: Sequence[Any],
    strides: Pair,
    paddings: Paddings,
    dilations: Pair = (1, 1),
    ceil_mode: bool = False,
) -> Sliding:
    befores: list[Integer] = []
    afters: list[Integer] = []
    for axis, stride in enumerate(strides):
        size, span = image.size(2 + axis), (window[axis] - 1) * dilations[axis] + 1
        if paddings == "SAME":
            total = span - 1 if stride == 1 else larger((size - 1) // stride * stride + span - size, 0)
            before, after = total // 2, total - total // 2
        else:
            before, after = paddings[2 * axis : 2 * axis + 2]
            after = min(after + stride - 1, span - 1) if ceil_mode else after
        befores.append(before)
        afters.append(after)
    return Sliding(image.sizes[2:], window, strides, dilations, befores, afters)


def _require_floats(x: OnnxTensor) -> None:
    if x.dtype not in FLOATS:
        raise NotImplementedError(f"ONNX has no convolution in {x.dtype}; compute it in float32")


@translates("conv2d")
def conv2d(
    out: TensorMeta, x: OnnxTensor, filter: OnnxTensor, *, groups: int, **attributes: Any
) -> OnnxTensor:
    _require_floats(x)
    sliding = sliding_over(x, filter.sizes[2:], **attributes)
    if are_known(sliding.pads):
        return node("Conv", x, filter, group=groups, pads=sliding.pads, **sliding.options())
    return node("Conv", sliding.padded(x), filter, group=groups, **sliding.options())


def _spread(grad: OnnxTensor, filter: OnnxTensor, sliding: Sliding, groups: int = 1) -> OnnxTensor:
    """The transposed convolution, cut to the image. Pixels that no window reaches are zeros."""
    canvas = node("ConvTranspose", grad, filter, group=groups, **sliding.options())
    canvas = padded(canvas, [0] * 4, [0, 0, *(stride - 1 for stride in sliding.strides)])
    for axis, (before, size) in enumerate(zip(sliding.befores, sliding.sizes, strict=True)):
        canvas = cut(canvas, 2 + axis, before, before + size)
    return canvas


@translates("conv2d_input_grad")
def conv2d_input_grad(
    out: TensorMeta, grad: OnnxTensor, filter: OnnxTensor, like: OnnxTensor, *, groups: int, **attributes: Any
) -> OnnxTensor:
    _require_floats(grad)
    sliding, found = (
        sliding_over(like, filter.sizes[2:], **attributes),
        window_geometry(like.shape, filter.shape[2:], **attributes),
    )
    befores = [each.before for each in found]
    # How far the last window reaches beyond the image, which is often a number even if the sizes are not.
    beyond: list[Any] = [
        (positions - 1) * each.stride + (each.kernel_size - 1) * each.dilation + 1 - each.before - each.size
        for positions, each in zip(grad.shape[2:], found, strict=True)
    ]
    if not is_static([*befores, *beyond]):
        return _spread(grad, filter, sliding, groups)
    pads, extras = [*befores, *(max(each, 0) for each in beyond)], [max(-each, 0) for each in beyond]
    return node(
        "ConvTranspose", grad, filter, group=groups, pads=pads, output_padding=extras, **sliding.options()
    )


@translates("conv2d_filter_grad")
def conv2d_filter_grad(
    out: TensorMeta, x: OnnxTensor, grad: OnnxTensor, like: OnnxTensor, *, groups: int, **attributes: Any
) -> OnnxTensor:
    """A convolution of the image with the gradient, in which the batch serves as channels."""
    _require_floats(x)
    sliding, (batch, reads) = sliding_over(x, like.sizes[2:], **attributes), (x.size(0), like.size(1))
    by_group = node("Transpose", reshaped(x, [batch, groups, reads, *sliding.sizes]), perm=[2, 1, 0, 3, 4])
    images = sliding.padded(reshaped(by_group, [reads, groups * batch, *sliding.sizes]))
    slopes = node("Transpose", grad, perm=[1, 0, 2, 3])
    result = node("Conv", images, slopes, group=groups, strides=sliding.dilations, dilations=sliding.strides)
    return node("Transpose", cut(cut(result, 2, 0, like.size(2)), 3, 0, like.size(3)), perm=[1, 0, 2, 3])


def _is_plain(x: OnnxTensor, sliding: Sliding) -> bool:
    """Whether ONNX's pooling ops, and its runtimes, support this geometry directly."""
    return x.dtype == FLOAT32 and tuple(sliding.dilations) == (1, 1)


def _pooled(op_type: str, x: OnnxTensor, sliding: Sliding, **attributes: Any) -> OnnxTensor:
    """ONNX Runtime accepts a window that is a little larger than the padded image, so that is checked."""
    result = node(op_type, x, kernel_shape=sliding.window, strides=sliding.strides, **attributes)
    sides = zip(sliding.sizes, sliding.window, sliding.befores, sliding.afters, strict=True)
    needs = ((size, kernel_size - before - after) for size, kernel_size, before, after in sides)
    return checked_sizes(
        result, (size >= least for size, least in needs if isinstance(least, int) and least > 1)
    )


@translates("max_pool2d")
def max_pool2d(out: TensorMeta, x: OnnxTensor, **pooling: Any) -> OnnxTensor:
    """`MaxPool` may skip a NaN, and may give the lowest finite float for a window of -inf.

    A second pooling finds both. It is slow, so it runs only if the sum of the input is not finite.
    """
    x, sliding = x.astype(FLOAT32) if out.dtype in BYTES else x, sliding_over(x, **pooling)
    if not _is_plain(x, sliding):
        return functools.reduce(larger, sliding.shifted_views(sliding.padded(x, -math.inf)))

    def pooled(op_type: str, image: OnnxTensor, fill: float) -> OnnxTensor:
        if are_known(sliding.pads):
            return _pooled(op_type, image, sliding, pads=sliding.pads)
        return _pooled(op_type, sliding.padded(image, fill), sliding)

    maxima = pooled("MaxPool", x, -math.inf)
    with inner_nodes() as mending:
        # This is positive for a number, 0 for -inf and NaN for NaN, and so is its mean over a window.
        means = pooled("AveragePool", node("Relu", x * 2.0**-100 + 2.0**29), 0)
        mended = where(means.equals(0), -math.inf, where(isnan(means), math.nan, maxima))
    is_finite = abs(node("ReduceSum", x, keepdims=0)) < math.inf
    branches = {
        "then_branch": subgraph([], [], [maxima.like(out)]),
        "else_branch": subgraph(mending, [], [mended.like(out)]),
    }
    return append_node("If", [is_finite], [x.dtype], **branches)[0]


def _winners(x: OnnxTensor, maxima: OnnxTensor, sliding: Sliding) -> OnnxTensor:
    """The pixel, counted row by row, on which each window has its first maximum; -1 if it has no pixel."""
    numbers = reshaped(counted(product(sliding.sizes)), [1, 1, *sliding.sizes])
    pairs = zip(
        sliding.shifted_views(sliding.padded(x)),
        sliding.shifted_views(sliding.padded(numbers, -1)),
        strict=True,
    )
    winners: Any = -1
    for pixel, number in reversed(list(pairs)):
        winners = where((pixel.equals(maxima) | isnan(pixel)) & (number >= 0), number, winners)
    return winners  # type: ignore[no-any-return]


def _as_rows(x: OnnxTensor, like: OnnxTensor) -> OnnxTensor:
    return reshaped(x, [*like.sizes[:2], product(like.sizes[2:])])


@translates("max_pool2d_mask")
def max_pool2d_mask(out: TensorMeta, x: OnnxTensor, maxima: OnnxTensor, **pooling: Any) -> OnnxTensor:
    return _winners(x, maxima, sliding_over(x, **pooling))


@translates("max_pool2d_grad")
def max_pool2d_grad(
    out: TensorMeta, x: OnnxTensor, maxima: OnnxTensor, grad: OnnxTensor, **pooling: Any
) -> OnnxTensor:
    winners = _winners(x, maxima, sliding_over(x, **pooling))
    index, shares = (_as_rows(each, grad) for each in (winners, where(winners < 0, 0, grad)))
    return reshaped(scattered(_as_rows(filled(x.sizes, 0, grad.dtype), x), index, shares, 2, "add"), x.sizes)


@translates("max_pool2d_pick")
def max_pool2d_pick(
    out: TensorMeta, x: OnnxTensor, maxima: OnnxTensor, values: OnnxTensor, **pooling: Any
) -> OnnxTensor:
    winners = _winners(x, maxima, sliding_over(x, **pooling))
    picked = reshaped(taken(_as_rows(values, x), _as_rows(winners, maxima), 2), maxima.sizes)
    return where(winners < 0, 0, picked)


def _totals(image: OnnxTensor, sliding: Sliding) -> OnnxTensor:
    canvas = sliding.padded(image)
    if _is_plain(image, sliding):
        return _pooled("AveragePool", canvas, sliding) * math.prod(sliding.window)
    return functools.reduce(operator.add, sliding.shifted_views(canvas))


def _divisors(
    x: OnnxTensor, exclusive: bool, divisor: float | None, ceil_mode: bool, **pooling: Any
) -> OnnxTensor | float:
    """What each window's sum is divided by. Elements beyond the padding, from `ceil_mode`, never count."""
    if divisor is not None:
        return divisor
    sliding, declared = sliding_over(x, **pooling, ceil_mode=ceil_mode), sliding_over(x, **pooling)
    ones = filled([1, 1, *sliding.sizes], 1, x.widened().dtype)
    overhangs = [after - given for after, given in zip(sliding.afters, declared.afters, strict=True)]
    return _totals(
        declared.padded(ones, int(not exclusive)), sliding._replace(befores=[0, 0], afters=overhangs)
    )


@translates("avg_pool2d")
def avg_pool2d(
    out: TensorMeta, x: OnnxTensor, *, exclusive: bool, divisor: float | None, **pooling: Any
) -> OnnxTensor:
    sliding = sliding_over(x, **pooling)
    counts_alike = divisor is None and (exclusive or not pooling["ceil_mode"])
    if counts_alike and _is_plain(x, sliding) and are_known(sliding.pads):
        return _pooled("AveragePool", x, sliding, pads=sliding.pads, count_include_pad=int(not exclusive))
    return _totals(x, sliding) / _divisors(x, exclusive, divisor, **pooling)


@translates("avg_pool2d_grad")
def avg_pool2d_grad(
    out: TensorMeta,
    grad: OnnxTensor,
    like: OnnxTensor,
    *,
    exclusive: bool,
    divisor: float | None,
    **pooling: Any,
) -> OnnxTensor:
    sliding, shares = sliding_over(like, **pooling), grad / _divisors(like, exclusive, divisor, **pooling)
    planes = reshaped(shares, [product(grad.sizes[:2]), 1, *grad.sizes[2:]])
    return reshaped(_spread(planes, filled([1, 1, *sliding.window], 1, grad.dtype), sliding), like.sizes)
