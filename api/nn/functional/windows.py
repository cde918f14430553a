"""Convolution and pooling over any number of axes, made of the two-dimensional ops.

Images are [N, C, ...]. A size is an int or a 0-d tensor throughout.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from oarlock import tensor
from oarlock.graph.builder import apply, full, size_of
from oarlock.graph.indexing import larger, sizes_of
from oarlock.graph.ops.windows.pooling import lowest
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size
from oarlock.nn.functional.resampling import at_least_one, column, numbers
from oarlock.tensor.arranging import pad_axes

_NO_PADDING = (0, 0, 0, 0)


class AxisGeometry(NamedTuple):
    """A window's geometry along one axis.

    `pads` is (before, after), or just enough for a window at every stride, with any odd one at the end
    ("SAME_UPPER") or in front ("SAME_LOWER").
    """

    kernel_size: Any
    stride: int = 1
    dilation: int = 1
    pads: tuple[Any, Any] | Literal["SAME_UPPER", "SAME_LOWER"] = (0, 0)

    @property
    def span(self) -> Any:
        return (self.kernel_size - 1) * self.dilation + 1

    def margins(self, size: Any) -> tuple[Any, Any]:
        if isinstance(self.pads, tuple):
            return self.pads
        overrun = 0 if self.stride == 1 else size - 1 - (size - 1) // self.stride * self.stride
        total = larger(self.span - 1 - overrun, 0)
        half = total // 2
        return (half, total - half) if self.pads == "SAME_UPPER" else (total - half, half)

    def output_size(self, size: Any) -> Any:
        before, after = self.margins(size)
        return (before + size + after - self.span) // self.stride + 1

    def pixels(self, positions: Any) -> Variable:
        """The pixels of the padded axis that the window reads, as [kernel size, output positions]."""
        return column(numbers(self.kernel_size) * self.dilation) + numbers(positions) * self.stride


def axis_geometries(
    window: Sequence[Any], strides: Sequence[int], paddings: Any, dilations: Sequence[int] | None = None
) -> list[AxisGeometry]:
    """From attributes like those of the two-dimensional ops: `paddings` is two for each axis, or "SAME"."""
    dilations = dilations or [1] * len(window)
    if any(isinstance(size, int) and size < 1 for size in (*window, *strides, *dilations)):
        raise ValueError("the window's sizes, the strides and the dilations must each be at least 1")
    if paddings != "SAME" and min(paddings) < 0:
        raise ValueError(f"no padding can be negative, but they are {list(paddings)}")
    return [
        AxisGeometry(*each, "SAME_UPPER" if paddings == "SAME" else tuple(paddings[2 * axis : 2 * axis + 2]))
        for axis, each in enumerate(zip(window, strides, dilations, strict=True))
    ]


def padded_on(x: Variable, margins: Sequence[tuple[Any, Any]], value: float | Variable = 0) -> Variable:
    """`x` padded with `value` on its first axes after the channels. A negative margin crops."""
    if all(isinstance(pad, int) and pad == 0 for pair in margins for pad in pair):
        return x
    return pad_axes(x, [(0, 0), (0, 0), *margins, *[(0, 0)] * (x.ndim - 2 - len(margins))], value=value)


def _margins(x: Variable, geometry: Sequence[AxisGeometry]) -> list[tuple[Any, Any]]:
    return [along.margins(size) for along, size in zip(geometry, sizes_of(x, 2), strict=True)]


def _paddings(x: Variable, geometry: Sequence[AxisGeometry]) -> Any:
    """The `paddings` attribute of a two-dimensional op, or None if they depend on run-time sizes."""
    if all(along.pads == "SAME_UPPER" for along in geometry):
        return "SAME"
    given = [along.pads for along in geometry if isinstance(along.pads, tuple)]
    pads = tuple(
        pad for pair in (given if len(given) == len(geometry) else _margins(x, geometry)) for pad in pair
    )
    return pads if all(isinstance(pad, int) for pad in pads) else None


def _steps(geometry: Sequence[AxisGeometry]) -> dict[str, Any]:
    return {"strides": [each.stride for each in geometry], "dilations": [each.dilation for each in geometry]}


def _with_one_row(geometry: Sequence[AxisGeometry]) -> list[AxisGeometry]:
    (only,) = geometry
    return [AxisGeometry(1, pads=only.pads if isinstance(only.pads, str) else (0, 0)), only]


def with_bias(x: Variable, bias: Variable | None) -> Variable:
    if bias is None:
        return x
    if bias.meta.shape != x.meta.shape[1:2]:
        rule = "the bias must have one element for each channel"
        bias = apply("require_shape", bias, shape=[size_of(x, 1)], rule=rule)
    return x + tensor.unsqueeze(bias, [-1] * (x.ndim - 2))


def _among_batch(x: Variable) -> Variable:
    """Makes each pixel of the first axis an image.

    A reshape works in row-major order, so this one has the channels last, where it moves no data.
    """
    return tensor.moveaxis(tensor.flatten(tensor.moveaxis(x, 1, -1), 0, 1), -1, 1)


def _out_of_batch(result: Variable, x: Variable, positions: Any) -> Variable:
    """The reverse of `_among_batch`, for a result with `positions` images for each of `x`."""
    return tensor.moveaxis(
        tensor.unflatten(tensor.moveaxis(result, 1, -1), 0, [size_of(x, 0), positions]), -1, 1
    )


def convolved(
    x: Variable, filter: Variable, geometry: Sequence[AxisGeometry], groups: int, *zeros: Variable | None
) -> Variable:
    """`filter` is [output channels, input channels / groups, ...].

    With the two `zeros`, the zero points of `x` and `filter`, it is the convolution of 8-bit integers.
    """
    op_type, fill = "integer_conv2d" if zeros else "conv2d", zeros[0] if zeros and zeros[0] is not None else 0
    if len(geometry) == 1:
        x, filter = tensor.unsqueeze(x, 2), tensor.unsqueeze(filter, 2)
        return tensor.squeeze(convolved(x, filter, _with_one_row(geometry), groups, *zeros), 2)
    if len(geometry) == 2:
        # The op refuses an image of no pixels, even if its padding has some.
        if (paddings := _paddings(x, geometry)) is None or 0 in x.shape[2:]:
            x, paddings = padded_on(x, _margins(x, geometry), fill), _NO_PADDING
        return apply(op_type, x, filter, *zeros, paddings=paddings, groups=groups, **_steps(geometry))
    # Along the first axis, output positions become images of the batch.
    first, size = geometry[0], size_of(x, 2)
    if isinstance(positions := first.output_size(size), int) and positions < 1:
        raise ValueError(f"the window spans {first.span} pixels, which is more than the padded image has")
    if not isinstance(positions, int):
        positions = at_least_one(positions, "the window must fit into the padded image at least once")
    canvas = padded_on(x, [first.margins(size)], fill)

    def of_slabs(slabs: Variable, weights: Variable) -> Variable:
        result = convolved(_among_batch(slabs), weights, geometry[1:], groups, *zeros)
        return _out_of_batch(result, x, positions)

    if not isinstance(first.kernel_size, int):
        slabs = tensor.flatten(apply("gather", canvas, first.pixels(positions), axis=2), 1, 2)
        return of_slabs(slabs, tensor.flatten(filter, 1, 2))
    reach = (positions - 1) * first.stride + 1
    starts = range(0, first.span, first.dilation)
    shifted = [canvas[:, :, start : start + reach : first.stride] for start in starts]
    if groups > 1:
        # A convolution for each kernel offset keeps a depthwise one depthwise.
        parts = [of_slabs(slabs, filter[:, :, offset]) for offset, slabs in enumerate(shifted)]
        return sum(parts[1:], parts[0])
    # Kernel offsets become the outer part of the channels, so channels-last pixels are copied whole.
    return of_slabs(tensor.concat(shifted, 1), tensor.flatten(tensor.moveaxis(filter, 2, 1), 1, 2))


def overlapped(patches: Variable, axis: int, along: AxisGeometry, size: Any) -> Variable:
    """Overlap-adds windows into an axis of `size`.

    Kernel offsets are on `axis`, and positions on the next.
    """
    (before, after), pixels = along.margins(size), along.pixels(size_of(patches, axis + 1))
    shape = [*sizes_of(patches, 0, axis), before + size + after, *sizes_of(patches, axis + 2)]
    canvas = apply("index_add", full(shape, 0, patches.dtype), pixels, patches, axis=axis)
    rule = "the padding must leave something of the result"
    return apply("narrow", canvas, axis=axis, start=before, length=size, rule=rule)


def _transposed_planes(
    x: Variable, filter: Variable, geometry: Sequence[AxisGeometry], groups: int
) -> Variable:
    if not same_size(x.meta.shape[1], filter.meta.shape[0]):
        raise ValueError(f"the input has {x.shape[1]} channels, but the filter reads {filter.shape[0]}")
    sizes = [
        (positions - 1) * along.stride + along.span - sum(pads)
        for along, positions, pads in zip(geometry, sizes_of(x, 2), _margins(x, geometry), strict=True)
    ]
    if groups < 1 or any(isinstance(size, int) and size < 1 for size in sizes):
        raise ValueError(f"groups and the result's sizes must be at least 1, but are {groups} and {sizes}")
    like = full([size_of(x, 0), size_of(filter, 1) * groups, *sizes], 0, x.dtype)
    options = {"paddings": _paddings(x, geometry), "groups": groups, **_steps(geometry)}
    return apply("conv2d_input_grad", x, filter, like, **options)


def transposed(x: Variable, filter: Variable, geometry: Sequence[AxisGeometry], groups: int) -> Variable:
    """Transposed convolution, with a filter of [input channels, output channels / groups, ...].

    The pads, which must be given as pairs, are cut from the result. A negative one adds zeros.
    """
    if len(geometry) == 1:
        row = transposed(tensor.unsqueeze(x, 2), tensor.unsqueeze(filter, 2), _with_one_row(geometry), groups)
        return tensor.squeeze(row, 2)
    margins = _margins(x, geometry)
    if len(geometry) == 2:
        if all(isinstance(pad, int) and pad >= 0 for pair in margins for pad in pair):
            return _transposed_planes(x, filter, geometry, groups)
        whole = _transposed_planes(x, filter, [along._replace(pads=(0, 0)) for along in geometry], groups)
        return padded_on(whole, [(-before, -after) for before, after in margins])
    # Along the first axis, each pixel is an image of the batch, and each kernel offset has its own channels.
    first, positions = geometry[0]._replace(pads=(0, 0)), size_of(x, 2)
    weights = tensor.flatten(tensor.moveaxis(filter, 2, 1), 1, 2)
    result = _out_of_batch(transposed(_among_batch(x), weights, geometry[1:], groups), x, positions)
    result = tensor.unflatten(
        tensor.moveaxis(result, 1, -1), -1, [groups, first.kernel_size, size_of(filter, 1)]
    )
    patches = tensor.flatten(tensor.moveaxis(result, -2, 1), -2)
    whole = overlapped(patches, 1, first, (positions - 1) * first.stride + first.span)
    return padded_on(tensor.moveaxis(whole, -1, 1), [(-margins[0][0], -margins[0][1])])


def _pooling(geometry: Sequence[AxisGeometry], paddings: Any, ceil_mode: bool) -> dict[str, Any]:
    window = [along.kernel_size for along in geometry]
    return {"window": window, "paddings": paddings, "ceil_mode": bool(ceil_mode), **_steps(geometry)}


def _pooled_planes(
    op_type: str, x: Variable, geometry: Sequence[AxisGeometry], ceil_mode: bool, **options: Any
) -> Variable:
    if (paddings := _paddings(x, geometry)) is not None:
        return apply(op_type, x, **_pooling(geometry, paddings, ceil_mode), **options)

    # The padding depends on sizes that only a run knows, so it cannot be an attribute.
    def padded_and_pooled(images: Variable) -> Variable:
        canvas = padded_on(images, _margins(x, geometry), lowest(x.dtype) if op_type == "max_pool2d" else 0)
        return apply(op_type, canvas, **_pooling(geometry, _NO_PADDING, False), **options)

    if not options.get("exclusive"):
        return padded_and_pooled(x)
    return padded_and_pooled(x) / padded_and_pooled(full([1, 1, *sizes_of(x, 2)], 1, x.dtype))


def _first_maxima_of_planes(x: Variable, geometry: Sequence[AxisGeometry], ceil_mode: bool) -> Variable:
    if (paddings := _paddings(x, geometry)) is not None:
        pooling = _pooling(geometry, paddings, ceil_mode)
        return apply("max_pool2d_mask", x, apply("max_pool2d", x, **pooling), **pooling).astype("int64")
    (top, _), (left, _) = margins = _margins(x, geometry)
    canvas = padded_on(x, margins, -math.inf)
    pixels = _first_maxima_of_planes(canvas, [along._replace(pads=(0, 0)) for along in geometry], False)
    # Where a window holds only -inf, its first maximum may lie in the padding.
    rows, columns = pixels // size_of(canvas, 3) - top, pixels % size_of(canvas, 3) - left
    return tensor.maximum(rows, 0) * size_of(x, 3) + tensor.maximum(columns, 0)  # type: ignore[no-any-return]


def _as_planes(x: Variable, inner: Variable) -> Variable:
    """[N, C, first axis, all others], from a result for `x` with its first axis among the batch."""
    return tensor.flatten(_out_of_batch(inner, x, size_of(x, 2)), 3)


def _with_one_column(along: AxisGeometry) -> list[AxisGeometry]:
    return _with_one_row([along])[::-1]


def pooled(
    op_type: str, x: Variable, geometry: Sequence[AxisGeometry], ceil_mode: bool, **options: Any
) -> Variable:
    """`op_type` is "max_pool2d" or "avg_pool2d", both of which can take one axis after another."""
    if len(geometry) == 1:
        row = pooled(op_type, tensor.unsqueeze(x, 2), _with_one_row(geometry), ceil_mode, **options)
        return tensor.squeeze(row, 2)
    if len(geometry) == 2:
        return _pooled_planes(op_type, x, geometry, ceil_mode, **options)
    inner = pooled(op_type, _among_batch(x), geometry[1:], ceil_mode, **options)
    if options.get("divisor") is not None:
        options["divisor"] = 1.0
    outer = pooled(op_type, _as_planes(x, inner), _with_one_column(geometry[0]), ceil_mode, **options)
    return tensor.unflatten(outer, 3, sizes_of(inner, 2))


def first_maxima(x: Variable, geometry: Sequence[AxisGeometry], ceil_mode: bool) -> Variable:
    """For each window, the pixel of its channel, counted in row-major order, that first has its maximum."""
    if len(geometry) == 1:
        return tensor.squeeze(first_maxima(tensor.unsqueeze(x, 2), _with_one_row(geometry), ceil_mode), 2)
    if len(geometry) == 2:
        return _first_maxima_of_planes(x, geometry, ceil_mode)
    slabs = _among_batch(x)
    inner = pooled("max_pool2d", slabs, geometry[1:], ceil_mode)
    planes = _as_planes(x, inner)
    depths = first_maxima(planes, _with_one_column(geometry[0]), ceil_mode) // size_of(planes, 3)
    within = apply(
        "take_along_axis", _as_planes(x, first_maxima(slabs, geometry[1:], ceil_mode)), depths, axis=2
    )
    return tensor.unflatten(depths * size_of(tensor.flatten(x, 3), 3) + within, 3, sizes_of(inner, 2))
