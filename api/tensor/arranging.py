"""Functions that pad, mask, reverse, rotate and repeat."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from oarlock.arguments import (
    Axes,
    Operand,
    Shape,
    Size,
    Tensor,
    as_integer,
    as_integers,
    as_size,
    as_variable,
)
from oarlock.graph.builder import apply, elementwise, full, size_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.indexing import as_value, gather_at
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.tensor.manipulation import as_sizes, flatten, moveaxis, swapaxes, unsqueeze

__all__ = ["crop", "diag_embed", "diagonal", "flip", "repeat_interleave", "roll", "rot90", "tril", "triu"]


def _range(start: Any, end: Any) -> Variable:
    return apply("arange", start=start, end=end, step=1, dtype=INT64)


def pad_axes(
    x: Tensor, pads: Sequence[tuple[Size, Size]], mode: str = "constant", value: Operand = 0
) -> Variable:
    """`pads` has a (before, after) for each axis. They may be tensors, and a negative one cuts.

    A pad longer than its axis goes on reflecting or wrapping, as in NumPy.
    """
    x = as_variable(x)
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise ValueError(f"mode must be 'constant', 'reflect', 'replicate' or 'circular', but it is {mode!r}")
    if len(pads) != x.ndim:
        raise ValueError(f"there must be a pair of pads for each axis of {x!r}, but there are {len(pads)}")
    sides = [(as_size(before, "a pad"), as_size(after, "a pad")) for before, after in pads]
    if mode == "constant":
        filling = apply("reshape", as_value(value, x.dtype), shape=())
        return apply("pad", x, filling, pads=[pad for pair in sides for pad in pair])
    result = x
    for axis, (before, after) in enumerate(sides):
        if not all(isinstance(pad, int) and pad == 0 for pad in (before, after)):
            result = _padded_from_inside(result, axis, before, after, mode)
    return x.clone() if result is x else result


def _gathers_slowly(x: Variable, axis: int) -> bool:
    """Along the last axis a gather goes element by element, so it pays to copy what can be copied."""
    return axis % x.ndim == x.ndim - 1 and not x.lod_level


def _padded_from_inside(x: Variable, axis: int, before: Any, after: Any, mode: str) -> Variable:
    size = size_of(x, axis)

    def gathered(start: Any, end: Any) -> Variable:
        return apply("gather", x, _folded(_range(start, end), size, mode), axis=axis)

    if _gathers_slowly(x, axis) and all(isinstance(pad, int) and pad >= 0 for pad in (before, after)):
        front = [gathered(-before, 0)] if before else []
        back = [gathered(size, size + after)] if after else []
        return apply("concat", [*front, x, *back], axis=axis)
    return gathered(-before, size + after)


def _folded(positions: Variable, size: Any, mode: str) -> Variable:
    """The position inside an axis of `size` that each one outside it reads."""
    if mode == "replicate":
        return elementwise("maximum", elementwise("minimum", positions, size - 1), 0)
    if mode == "circular":
        return elementwise("remainder", positions, size)
    period = 2 * (size - 1)
    return elementwise("minimum", positions % period, -positions % period)


def _above_diagonal(x: Variable, function: str) -> Variable:
    """How far each element of a matrix lies above the main diagonal."""
    if x.ndim < 2:
        raise ValueError(f"{function} needs at least two axes, but got {x!r}")
    return apply("positions", x, axis=-1) - apply("positions", x, axis=-2)


def _kept(x: Variable, mask: Variable) -> Variable:
    return apply("where", mask, x, full((), 0, x.dtype))


def tril(x: Tensor, diagonal: Size = 0, name: str | None = None) -> Variable:
    x = as_variable(x)
    return _kept(x, _above_diagonal(x, "tril") <= as_size(diagonal, "diagonal"))


def triu(x: Tensor, diagonal: Size = 0, name: str | None = None) -> Variable:
    x = as_variable(x)
    return _kept(x, _above_diagonal(x, "triu") >= as_size(diagonal, "diagonal"))


def diagonal(
    x: Tensor,
    offset: SupportsIndex = 0,
    axis1: SupportsIndex = 0,
    axis2: SupportsIndex = 1,
    name: str | None = None,
) -> Variable:
    """The diagonal becomes the last axis."""
    offset, matrices = as_integer(offset, "offset"), moveaxis(x, [axis1, axis2], [-2, -1])
    row, column = max(-offset, 0), max(offset, 0)
    rows, columns = size_of(matrices, -2) - row, size_of(matrices, -1) - column
    is_known = isinstance(rows, int) and isinstance(columns, int)
    steps = _range(0, min(rows, columns) if is_known else elementwise("minimum", rows, columns))
    return gather_at(matrices, [steps + row, steps + column], matrices.ndim - 2)


def diag_embed(
    input: Tensor, offset: SupportsIndex = 0, dim1: SupportsIndex = -2, dim2: SupportsIndex = -1
) -> Variable:
    """Matrices that have the last axis on a diagonal."""
    input, offset = as_variable(input), as_integer(offset, "offset")
    if not input.ndim:
        raise ValueError(f"diag_embed needs at least one axis, but got {input!r}")
    steps = apply("positions", input, axis=-1)
    square = _kept(unsqueeze(input, -1), unsqueeze(steps, -1) == steps)
    above, below = max(offset, 0), max(-offset, 0)
    if offset:
        square = pad_axes(square, [*[(0, 0)] * (input.ndim - 1), (below, above), (above, below)])
    return moveaxis(square, [-2, -1], [dim1, dim2])


def flip(x: Tensor, axis: Axes, name: str | None = None) -> Variable:
    x = as_variable(x)
    axes = [normalize_axis(each, x.ndim or 1) for each in as_integers(axis, "axis")]
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis can be flipped only once, but the axes are {axis}")
    return x[tuple(slice(None, None, -1 if each in axes else None) for each in range(x.ndim))]


def rot90(x: Tensor, k: SupportsIndex = 1, axes: Axes = [0, 1], name: str | None = None) -> Variable:  # noqa: B006
    """Turns `k` times, from the first of `axes` towards the second."""
    x, turns = as_variable(x), as_integer(k, "k") % 4
    plane = [normalize_axis(each, x.ndim) for each in as_integers(axes, "axes")]
    if len(plane) != 2 or plane[0] == plane[1]:
        raise ValueError(f"rot90 needs two different axes, but got {axes}")
    flipped = flip(x, [[], plane[1:], plane, plane[:1]][turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


def roll(x: Tensor, shifts: Shape, axis: Axes | None = None, name: str | None = None) -> Variable:
    """Without an axis, the elements are rolled in row-major order."""
    x = as_variable(x)
    if axis is None:
        return apply("reshape_like", roll(flatten(x), shifts, 0), x)
    axes, amounts = as_integers(axis, "axis"), as_sizes(shifts, "a shift")
    if len(axes) != len(amounts):
        raise ValueError(f"roll needs a shift for each axis, but got {len(amounts)} for {len(axes)}")
    for each, amount in zip(axes, amounts, strict=True):
        size = size_of(x, each)
        if isinstance(amount, int) and isinstance(size, int) and size and _gathers_slowly(x, each):
            cut = -amount % size
            x = apply("concat", [x[..., cut:], x[..., :cut]], axis=each)
        else:
            x = apply("gather", x, (flatten(apply("positions", x, axis=each)) - amount) % size, axis=each)
    return x


def crop(
    x: Tensor, shape: Shape | None = None, offsets: Shape | None = None, name: str | None = None
) -> Variable:
    """A size of -1 takes all from the offset on."""
    x = as_variable(x)
    sizes = [-1] * x.ndim if shape is None else as_sizes(shape, "each size in a shape")
    starts = [0] * x.ndim if offsets is None else as_sizes(offsets, "an offset")
    if not len(sizes) == len(starts) == x.ndim:
        raise ValueError(
            f"crop needs a size and an offset for each axis of {x!r}, but got {shape} and {offsets}"
        )
    for axis, (size, start) in enumerate(zip(sizes, starts, strict=True)):
        length = size
        if isinstance(size, Variable):
            length = size + (size == -1).astype(INT64) * (size_of(x, axis) - start + 1)
        elif size == -1:
            length = size_of(x, axis) - start
        x = apply("narrow", x, axis=axis, start=start, length=length, rule="a crop must lie inside the input")
    return x


def repeat_interleave(
    x: Tensor,
    repeats: SupportsIndex | Tensor,
    axis: SupportsIndex | None = None,
    name: str | None = None,
    *,
    output_size: SupportsIndex | None = None,
) -> Variable:
    """Repeats each element, as NumPy's `repeat`. `output_size`, if given, is checked."""
    x = flatten(x) if axis is None else as_variable(x)
    axis = normalize_axis(0 if axis is None else as_integer(axis, "axis"), x.ndim)
    if getattr(repeats, "ndim", 0):
        counts = apply("in_range", repeats, limit=None, what="the repeats")
        if counts.shape in ([1], [-1]):
            counts = apply("expand", counts, shape=[size_of(x, axis)])
        rule = "there must be one count of repeats, or one for each element along the axis"
        counts = apply("require_shape", counts, shape=[size_of(x, axis)], rule=rule)
        ends = apply("cumsum", counts, axis=0, exclusive=False, reverse=False)
        total = apply("sum", counts, axes=(0,), keepdim=False)
        result = apply("gather", x, apply("searchsorted", ends, _range(0, total), right=True), axis=axis)
    else:
        repeated = [*[1] * (axis + 1), as_size(repeats, "repeats"), *[1] * (x.ndim - axis - 1)]
        result = flatten(apply("tile", unsqueeze(x, axis + 1), repeats=repeated), axis, axis + 1)
    if output_size is None:
        return result
    shape = [
        as_integer(output_size, "output_size") if each == axis else size_of(x, each) for each in range(x.ndim)
    ]
    return apply("require_shape", result, shape=shape, rule="output_size must be the sum of the repeats")
