"""How far apart two arrays are, as one number."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oarlock.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, DType
from oarlock.kernels.context import HostArray

# By the narrowest float that a value has been computed through.
TOLERANCES: dict[DType, float] = {FLOAT64: 1e-9, FLOAT32: 1e-3, FLOAT16: 2e-2, BFLOAT16: 1e-1}
# An element of this size that both sides agree on is taken for a mask, and says nothing of the others' size.
_SMALLEST_MASK = 1e4
# New values that are this many units in the last place apart may come from equal steps.
_LAST_PLACES = 4
# So many elements are widened at a time, which keeps the temporaries in cache.
_CHUNK = 1 << 15


class Distance(NamedTuple):
    """`element` is the index of the worst one, and `values` are the two sides' there, if any differs."""

    error: float = 0.0
    element: tuple[int, ...] | None = None
    values: tuple[float, float] | None = None
    # The largest absolute difference.
    absolute: float = 0.0


def distance(first: HostArray, second: HostArray) -> Distance:
    """For floats, the largest `|a - b| / (max(|a|, |b|) + rms)`; for others, the share that is unequal.

    The root mean square of the finite elements is what lets a result near 0 have its neighbours' rounding
    error. The error is infinite if the shapes differ, or where only one side has a NaN or a given infinity.
    """
    if first.shape != second.shape:
        return Distance(math.inf, absolute=math.inf)
    with np.errstate(all="ignore"):
        if np.array_equal(first, second):
            return Distance()
        if first.dtype in FLOATS:
            error, position, absolute = _of_floats(first.reshape(-1), second.reshape(-1))
        else:
            unequal = first != second
            error, position, absolute = float(unequal.mean()), int(unequal.argmax()), math.inf
    if not error:
        return Distance()
    index = tuple(map(int, np.unravel_index(position, first.shape)))
    return Distance(error, index, (first[index].item(), second[index].item()), absolute)


def distance_of_updates(first: HostArray, second: HostArray, start: HostArray | None) -> Distance:
    """The larger of the distances between two new values, and between the steps to them from `start`.

    An optimizer's step is so small beside its weight that even a step the wrong way would pass as rounding.
    """
    gap = distance(first, second)
    if start is None or start.shape != first.shape or first.dtype not in FLOATS or not 0 < gap.error < np.inf:
        return gap
    before, a, b = (each.astype(FLOAT64) for each in (start, first, second))
    # Storing a new value rounds its step, by up to half of the value's last place.
    epsilon = 2.0**-7 if first.dtype == BFLOAT16 else float(np.finfo(first.dtype).eps)
    with np.errstate(all="ignore"):
        is_rounding = np.abs(a - b) <= _LAST_PLACES * epsilon * np.maximum(np.abs(a), np.abs(before))
        steps = distance(a - before, np.where(is_rounding, a, b) - before)
    if steps.error <= gap.error or steps.element is None:
        return gap
    return steps._replace(values=(first[steps.element].item(), second[steps.element].item()))


def _of_floats(first: HostArray, second: HostArray) -> tuple[float, int, float]:
    def chunks() -> Iterator[tuple[int, HostArray, HostArray, HostArray]]:
        for start in range(0, first.size, _CHUNK):
            a, b = (each[start : start + _CHUNK].astype(FLOAT64) for each in (first, second))
            yield start, a, b, np.maximum(np.abs(a), np.abs(b))

    norm, count = 0.0, 0
    for start, a, b, size in chunks():
        if not (largest := size.max()) < _SMALLEST_MASK:
            is_equal, is_finite = (a == b) | (np.isnan(a) & np.isnan(b)), np.isfinite(size)
            if (is_one_sided := ~is_finite & ~is_equal).any():
                return math.inf, start + int(is_one_sided.argmax()), math.inf
            size = size[is_finite & ~(is_equal & (size >= _SMALLEST_MASK))]
            largest = size.max(initial=0)
        if largest:  # Dividing by it keeps the squares of float64 values in range.
            norm = math.hypot(norm, largest * math.sqrt(np.square(size / largest).sum()))
        count += size.size
    # Below the smallest normal number a float has no relative accuracy, and a device may flush it to 0.
    smallest = np.finfo(first.dtype if first.dtype != BFLOAT16 else FLOAT32).smallest_normal
    floor = max(norm / math.sqrt(count or 1), float(smallest) / TOLERANCES[first.dtype])
    error, position, absolute = 0.0, 0, 0.0
    for start, a, b, size in chunks():
        gaps = np.fmax(np.abs(a - b), 0)  # Equal infinities and NaNs give NaN, which this turns into 0.
        errors = np.fmax(gaps / (size + floor), 0)
        worst, absolute = int(errors.argmax()), max(absolute, float(gaps.max()))
        if errors[worst] > error:
            error, position = float(errors[worst]), start + worst
    return error, position, absolute
