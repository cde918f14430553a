"""Tables of pixels and weights for the `resample` op. A size is an int or a 0-d tensor throughout.

Any rule for resizing is a choice of coordinates, on which pixel `i` has its centre at `i`, and of a filter.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.graph.builder import apply, cast_to, elementwise, full, size_of
from oarlock.graph.dtypes import BOOL, FLOAT64, INT64
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.norms import statistics_dtype
from oarlock.graph.program import Variable
from oarlock.nn.functional.formats import as_sizes


class Filter(NamedTuple):
    """The weight of a pixel by its distance. From `radius` on it is 0."""

    weight: Callable[[Variable], Variable]
    radius: int


LINEAR = Filter(lambda distance: elementwise("maximum", 1 - distance, 0), 1)


def cubic(slope: float) -> Filter:
    """Keys' cubic, with that slope at a distance of 1."""

    def weight(distance: Variable) -> Variable:
        near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
        far = slope * (distance - 1) * (distance - 2) ** 2
        return choose(distance < 1, near, choose(distance < 2, far, 0))

    return Filter(weight, 2)


def as_lengths(value: Any, dimensions: int, what: str) -> list[Any]:
    sizes = as_sizes(value, dimensions, what)
    if any(isinstance(size, int) and size < 1 for size in sizes):
        raise ValueError(f"each of {what} must be at least 1, but it is {value!r}")
    rule = f"each of {what} must be at least 1"
    return [size if isinstance(size, int) else at_least_one(cast_to(size, INT64), rule) for size in sizes]


def at_least_one(size: Variable, rule: str) -> Any:
    """The same size, read from an op whose shape rule refuses 0. The check costs no kernel."""
    return (
        size_of(apply("narrow", full([size], False, BOOL), axis=0, start=1, length=size - 1, rule=rule), 0)
        + 1
    )


def whole_factors(small: Sequence[Any], large: Sequence[Any]) -> list[int] | None:
    """Each of `large` over its `small`, if all are known to be whole numbers of at least 1."""
    pairs = list(zip(small, large, strict=True))
    if all(isinstance(size, int) and size > 0 for size in (*small, *large)):
        return (
            None if any(whole % part for part, whole in pairs) else [whole // part for part, whole in pairs]
        )
    return None


def in_cheapest_order(old: Sequence[Any], new: Sequence[Any]) -> list[int]:
    """The order in which to resize axes of these sizes, by their places in the lists.

    A pass along an outer axis copies whole rows, and one along the last gathers single pixels. So the last
    axis is resized when the tensor is smallest: after the axes that are known to shrink, and before the rest.
    """
    pairs = enumerate(zip(old, new, strict=True))
    shrinking = [
        at for at, pair in pairs if all(isinstance(size, int) for size in pair) and pair[1] < pair[0]
    ]
    return shrinking + [at for at in reversed(range(len(old))) if at not in shrinking]


def numbers(count: Any, dtype: Any = INT64) -> Variable:
    return apply("arange", start=0, end=count, step=1, dtype=dtype)


def column(values: Variable) -> Variable:
    return apply("unsqueeze", values, axes=(1,))


def as_real(size: Any) -> Any:
    return cast_to(size, FLOAT64) if isinstance(size, Variable) else float(size)


def picked(x: Variable, axis: int, coordinates: Variable) -> Variable:
    """The pixels at the coordinates, rounded down."""
    return apply("resample", x, column(apply("floor", coordinates).astype(INT64)), axis=axis)


def _weighted(x: Variable, axis: int, index: Variable, weights: Variable) -> Variable:
    return apply("resample", x, index, cast_to(weights, statistics_dtype(x.dtype)), axis=axis)


def filtered(
    x: Variable,
    axis: int,
    coordinates: Variable,
    filter: Filter,
    stretch: Any = None,
    exclude_outside: bool = False,
) -> Variable:
    """The values at float64 `coordinates`. Pixels beyond an edge repeat it, unless `exclude_outside`.

    Against aliasing, the filter is widened by `stretch` where that is above 1. It must not be above the
    input's size over the result's, rounded up.
    """
    size, reach = size_of(x, axis), filter.radius
    if stretch is not None:
        reach = reach * -(-size // size_of(coordinates, 0))
    centres = column(coordinates)
    pixels = apply("floor", centres) + (numbers(2 * reach) + (1 - reach)).astype(FLOAT64)
    distances, index = abs(pixels - centres), pixels.astype(INT64)
    if stretch is not None:
        distances = elementwise("minimum", distances, distances / stretch)
    weights = filter.weight(distances)
    if exclude_outside:
        weights = choose((index >= 0) & (index < size), weights, 0)
    if exclude_outside or stretch is not None:
        weights = weights / apply("sum", weights, axes=(1,), keepdim=True)
    return _weighted(x, axis, index, weights)


def spans(size: Any, count: Any) -> tuple[Variable, Variable]:
    """`count` evenly spaced windows over `size` pixels: their pixels, a row each, and where each one ends."""
    positions = column(numbers(count))
    width = (size + 2 * count - 2) // count
    return positions * size // count + numbers(width), ((positions + 1) * size + (count - 1)) // count


def averaged(x: Variable, axes: Sequence[int], sizes: Sequence[Any]) -> Variable:
    """The means of the `spans` along each axis."""
    if all(isinstance(size, int) and size == 1 for size in sizes):
        return apply("mean", x, axes=tuple(axes), keepdim=True)
    # One rounding, and no float16 sum that overflows.
    result = cast_to(x, statistics_dtype(x.dtype))
    if factors := whole_factors(sizes, [size_of(x, axis) for axis in axes]):
        totals = apply("sum_pixels", result, factors=for_every_axis(x, axes, factors))
        return cast_to(totals / math.prod(factors), x.dtype)
    for axis, count in zip(axes, sizes, strict=True):
        index, end = spans(size_of(x, axis), count)
        weights = choose(index < end, 1 / (end - index[:, :1]).astype(FLOAT64), 0)
        result = _weighted(result, axis, index, weights)
    return cast_to(result, x.dtype)


def for_every_axis(x: Variable, axes: Sequence[int], factors: Sequence[int]) -> tuple[int, ...]:
    given = dict(zip(axes, factors, strict=True))
    return tuple(given.get(axis, 1) for axis in range(x.ndim))
