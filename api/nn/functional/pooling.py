"""Max and average pooling, with fixed or adaptive windows, and `unfold` and `fold`."""

import math
from typing import Any

from oarlock.arguments import Shape, Tensor, as_integers, as_number, as_variable
from oarlock.graph.builder import apply, elementwise, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOATS, INT32, INT64
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.windows.geometry import window_geometry
from oarlock.graph.program import Variable
from oarlock.nn.functional.formats import (
    FORMATS,
    Extent,
    Padding,
    Windows,
    as_batch,
    as_extent,
    one_for_each,
    pixel_axes,
)
from oarlock.nn.functional.resampling import as_lengths, averaged, column, numbers, spans, whole_factors
from oarlock.nn.functional.windows import axis_geometries, first_maxima, pooled
from oarlock.tensor.arranging import pad_axes
from oarlock.tensor.creation import zeros
from oarlock.tensor.manipulation import unflatten

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fold",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "unfold",
]


def _attributes(
    windows: Windows, kernel_size: Extent, stride: Extent | None, padding: Padding, ceil_mode: bool
) -> dict[str, Any]:
    if ceil_mode and isinstance(padding, str) and padding.upper() == "VALID":
        raise ValueError("padding='VALID' keeps every window inside the image, so ceil_mode must be False")
    window = windows.pair(kernel_size, "kernel_size")
    return {
        "window": window,
        "strides": window if stride is None else windows.pair(stride, "stride"),
        "paddings": windows.paddings(padding),
        "ceil_mode": bool(ceil_mode),
    }


def pool(op_type: str, images: Variable, *, ceil_mode: bool, **attributes: Any) -> Variable:
    """Applies "max_pool2d" or "avg_pool2d" to images, or to volumes with attributes for three axes."""
    if images.ndim == 4:
        return apply(op_type, images, ceil_mode=ceil_mode, **attributes)
    geometry = axis_geometries(*(attributes.pop(name) for name in ("window", "strides", "paddings")))
    return pooled(op_type, images, geometry, ceil_mode, **attributes)


def _max_pool(windows: Windows, x: Tensor, return_mask: bool, *sliding: Any) -> Any:
    images, attributes = windows.as_images(x), _attributes(windows, *sliding)
    maxima = pool("max_pool2d", images, **attributes)
    if not return_mask:
        return windows.restored(maxima)
    if images.ndim == 4:
        mask = apply("max_pool2d_mask", images, maxima, **attributes)
    else:
        ceil_mode = attributes.pop("ceil_mode")
        mask = first_maxima(images, axis_geometries(**attributes), ceil_mode).astype(INT32)
    return windows.restored(maxima), windows.restored(mask)


def _avg_pool(windows: Windows, x: Tensor, exclusive: bool, divisor: float | None, *sliding: Any) -> Variable:
    attributes = {"exclusive": bool(exclusive), "divisor": divisor, **_attributes(windows, *sliding)}
    return windows.restored(pool("avg_pool2d", windows.as_images(x), **attributes))


def max_pool1d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Any:
    """As `max_pool2d`, for [N, C, L]."""
    return _max_pool(Windows(1, "NCL"), x, return_mask, kernel_size, stride, padding, ceil_mode)


def max_pool2d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Any:
    """NaN wins. `ceil_mode` keeps a last window that is partly inside, but none that is wholly outside.

    With `return_mask` it also returns the int32 number, counted row by row, of each first maximum's pixel.
    """
    return _max_pool(Windows(2, data_format), x, return_mask, kernel_size, stride, padding, ceil_mode)


def max_pool3d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Any:
    """As `max_pool2d`, for volumes."""
    return _max_pool(Windows(3, data_format), x, return_mask, kernel_size, stride, padding, ceil_mode)


def avg_pool1d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    exclusive: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Variable:
    """As `avg_pool2d`, for [N, C, L]."""
    return _avg_pool(Windows(1, "NCL"), x, exclusive, None, kernel_size, stride, padding, ceil_mode)


def avg_pool2d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Padding counts towards a mean unless `exclusive`. With `divisor_override`, sums are divided by that."""
    divisor = None if divisor_override is None else as_number(divisor_override, "divisor_override")
    return _avg_pool(Windows(2, data_format), x, exclusive, divisor, kernel_size, stride, padding, ceil_mode)


def avg_pool3d(
    x: Tensor,
    kernel_size: Extent,
    stride: Extent | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Variable:
    """As `avg_pool2d`, for volumes."""
    divisor = None if divisor_override is None else as_number(divisor_override, "divisor_override")
    return _avg_pool(Windows(3, data_format), x, exclusive, divisor, kernel_size, stride, padding, ceil_mode)


def _output_sizes(x: Variable, axes: range, output_size: Any) -> list[Any]:
    """None keeps the input's size."""
    require_dtype(x.meta, FLOATS)
    given = zip(axes, one_for_each(output_size, len(axes), "output_size"), strict=True)
    sizes = [size_of(x, axis) if size is None else size for axis, size in given]
    return as_lengths(sizes, len(axes), "output_size")


def _adaptive_avg_pool(x: Tensor, dimensions: int, output_size: Any, data_format: str) -> Variable:
    batch = as_batch(x, dimensions)
    axes = pixel_axes(batch, data_format)
    return averaged(batch, axes, _output_sizes(batch, axes, output_size))


def adaptive_avg_pool1d(x: Tensor, output_size: Shape, name: str | None = None) -> Variable:
    return _adaptive_avg_pool(x, 1, output_size, "NCL")


def adaptive_avg_pool2d(
    x: Tensor, output_size: Any, data_format: str = "NCHW", name: str | None = None
) -> Variable:
    """The means of evenly spaced windows, which overlap if the sizes do not divide. None keeps a size."""
    return _adaptive_avg_pool(x, 2, output_size, data_format)


def adaptive_avg_pool3d(
    x: Tensor, output_size: Any, data_format: str = "NCDHW", name: str | None = None
) -> Variable:
    return _adaptive_avg_pool(x, 3, output_size, data_format)


def _flat(x: Variable, start: int, end: int) -> Variable:
    return apply("flatten", x, start=start, end=end)


def _pixel_numbers(rows: Variable, columns: Variable, width: Any) -> Variable:
    """Flat pixel indices as [rows, columns, kernel elements], from `_covered` tables for the two axes."""
    grid = apply("unsqueeze", rows, axes=(1, 3)) * width + apply("unsqueeze", columns, axes=(1,))
    return _flat(grid, 2, 4)


def _adaptive_max_pool(x: Tensor, dimensions: int, output_size: Any, return_mask: bool) -> Any:
    batch, windows = as_batch(x, dimensions), Windows(dimensions, FORMATS[dimensions][0])
    axes = range(2, batch.ndim)
    sizes = _output_sizes(batch, axes, output_size)
    if factors := whole_factors(sizes, [size_of(batch, axis) for axis in axes]):
        return _max_pool(windows, batch, return_mask, factors, None, 0, False)
    images, tables = windows.as_images(batch), []
    for axis, size in enumerate([1, *sizes][2 - images.ndim :], 2):
        index, end = spans(size_of(images, axis), size)
        # A short window repeats its last pixel, which moves neither the maximum nor its first position.
        tables.append(apply("minimum", index, end - 1))
    pixels = _pixel_numbers(tables[0], tables[1], size_of(images, 3))
    if dimensions == 3:
        pixels = unflatten(_pixel_numbers(_flat(pixels, 0, 2), tables[2], size_of(images, 4)), 0, sizes[:2])
    last = (images.ndim,)
    candidates = apply("gather", _flat(images, 2, images.ndim), pixels, axis=2)
    first = apply("argmax", candidates, axes=last, keepdim=True, dtype=INT64)
    is_best = first == numbers(size_of(pixels, pixels.ndim - 1))

    def best(values: Variable) -> Variable:
        return windows.restored(apply("sum", choose(is_best, values, 0), axes=last, keepdim=False))

    return (best(candidates), best(pixels).astype(INT32)) if return_mask else best(candidates)


def adaptive_max_pool1d(
    x: Tensor, output_size: Shape, return_mask: bool = False, name: str | None = None
) -> Any:
    return _adaptive_max_pool(x, 1, output_size, return_mask)


def adaptive_max_pool2d(
    x: Tensor, output_size: Any, return_mask: bool = False, name: str | None = None
) -> Any:
    """The maxima of the windows of `adaptive_avg_pool2d`, with a mask as in `max_pool2d`."""
    return _adaptive_max_pool(x, 2, output_size, return_mask)


def adaptive_max_pool3d(
    x: Tensor, output_size: Any, return_mask: bool = False, name: str | None = None
) -> Any:
    """As `adaptive_max_pool2d`, for volumes."""
    return _adaptive_max_pool(x, 3, output_size, return_mask)


def _covered(size: Any, kernel_size: int, stride: int, dilation: int) -> Variable:
    """The pixels that a window reads along one axis, as [output positions, kernel size]."""
    count = (size - (kernel_size - 1) * dilation - 1) // stride + 1
    positions = numbers(count)
    if isinstance(count, Variable):
        rule = "the window must fit into the padded image at least once"
        positions = apply("require_shape", positions, shape=(elementwise("maximum", count, 1),), rule=rule)
    return column(positions) * stride + numbers(kernel_size) * dilation


def unfold(
    x: Tensor,
    kernel_sizes: Extent,
    strides: Extent = 1,
    paddings: Extent = 0,
    dilations: Extent = 1,
    name: str | None = None,
) -> Variable:
    """A column for each window: [N, C * kernel elements, windows].

    Four `paddings` are (top, left, bottom, right).
    """
    images, sides = as_batch(x, 2), _sides(paddings)
    canvas = pad_axes(images, [(0, 0), (0, 0), *sides], "constant", 0)
    pixels = _unfolded_pixels(images, canvas, sides, kernel_sizes, strides, dilations)
    return _flat(apply("gather", _flat(canvas, 2, 4), pixels, axis=2), 1, 3)


def fold(
    x: Tensor,
    output_sizes: Extent,
    kernel_sizes: Extent,
    strides: Extent = 1,
    paddings: Extent = 0,
    dilations: Extent = 1,
    name: str | None = None,
) -> Variable:
    """Adds each of `unfold`'s columns to its window of an image, which is [N, C, *output_sizes]."""
    columns, sides = as_variable(x), _sides(paddings)
    height, width = as_extent(output_sizes, 2, "output_sizes")
    elements = math.prod(as_extent(kernel_sizes, 2, "kernel_sizes"))
    if columns.ndim != 3 or elements < 1 or columns.shape[1] < 0 or columns.shape[1] % elements:
        raise ValueError(f"fold takes [N, C * {elements}, windows] with a known C, but got {columns!r}")
    leading = [size_of(columns, 0), columns.shape[1] // elements]
    images = zeros([*leading, height, width], columns.dtype)
    canvas = pad_axes(images, [(0, 0), (0, 0), *sides], "constant", 0)
    pixels = _unfolded_pixels(images, canvas, sides, kernel_sizes, strides, dilations)
    windows, rule = pixels.shape[1], "fold needs a column for each window"
    columns = apply("require_shape", columns, shape=(leading[0], columns.shape[1], windows), rule=rule)
    updates = apply("reshape", columns, shape=(*leading, elements * windows))
    sums = apply("index_add", _flat(canvas, 2, 4), _flat(pixels, 0, 2), updates, axis=2)
    (top, _), (left, _) = sides
    padded = apply("reshape", sums, shape=(*leading, *canvas.shape[2:]))
    return padded[:, :, top : top + height, left : left + width]


def _sides(paddings: Extent) -> list[tuple[int, int]]:
    margins = as_integers(paddings, "paddings")
    if len(margins) not in (1, 2, 4):
        raise ValueError(f"paddings must be 1, 2 or 4 integers, but it is {paddings!r}")
    top, left, bottom, right = margins * (4 // len(margins))
    return [(top, bottom), (left, right)]


def _unfolded_pixels(
    images: Variable,
    canvas: Variable,
    sides: list[tuple[int, int]],
    kernel_sizes: Extent,
    strides: Extent,
    dilations: Extent,
) -> Variable:
    """Flat indices into `canvas`, which is `images` with its padding, as [kernel elements, windows]."""
    window, steps, gaps = (
        as_extent(value, 2, what)
        for value, what in ((kernel_sizes, "kernel_sizes"), (strides, "strides"), (dilations, "dilations"))
    )
    # Raises for a window that does not fit.
    window_geometry(
        images.meta.shape, window, (steps[0], steps[1]), (*sides[0], *sides[1]), (gaps[0], gaps[1])
    )
    rows, columns = (
        _covered(size_of(canvas, axis), *sliding)
        for axis, *sliding in zip((2, 3), window, steps, gaps, strict=True)
    )
    return _flat(_pixel_numbers(rows, columns, size_of(canvas, 3)), 0, 2).T
