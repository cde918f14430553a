"""Non-maximum suppression. It is sequential, so it runs on the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oarlock.graph.dtypes import INT64, WIDE_FLOATS
from oarlock.graph.places import HOST
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.registry import register_kernel

# Candidates are judged this many at a time, against at most so many kept boxes, which stays in the cache.
_CANDIDATES, _KEPT = 128, 256
# A class often reaches its limit early, so only about this many of its best are sorted at first.
_SORTED_FIRST = 512


def _best_first(scores: Array, floor: Any) -> Iterator[Array]:
    """The positions of the candidates, in groups."""
    positions = np.flatnonzero(scores == scores if floor is None else scores > floor)
    keys = -scores[positions]
    is_early = keys <= (
        np.partition(keys, _SORTED_FIRST)[_SORTED_FIRST] if len(keys) > _SORTED_FIRST else np.inf
    )
    for chosen in (is_early, ~is_early):
        order = positions[chosen][np.argsort(keys[chosen], kind="stable")]
        for start in range(0, len(order), _CANDIDATES):
            yield order[start : start + _CANDIDATES]


def _overlaps(first: Array, second: Array, threshold: Any) -> Array:
    """Which pairs of boxes overlap too much. A box is a column: its corners, then its area."""
    width, height = (
        np.maximum(
            np.minimum(first[axis + 2, :, None], second[axis + 2])
            - np.maximum(first[axis, :, None], second[axis]),
            0,
        )
        for axis in (0, 1)
    )
    shared = width * height
    return shared / (first[4, :, None] + second[4] - shared) > threshold


def _kept(boxes: Array, scores: Array, limit: int, overlap: Any, floor: Any) -> list[int]:
    kept: list[int] = []
    kept_boxes = np.empty((5, min(limit, len(scores))), boxes.dtype)
    for group in _best_first(scores, floor):
        count = len(kept)
        for start in range(0, count, _KEPT):
            earlier = kept_boxes[:, start : min(start + _KEPT, count)]
            group = group[~_overlaps(boxes.take(group, 1), earlier, overlap).any(1)]
        candidates = boxes.take(group, 1)
        suppresses = np.triu(_overlaps(candidates, candidates, overlap), 1)
        is_dropped = np.zeros(len(group), bool)
        for number in np.flatnonzero(suppresses.any(1)).tolist():
            if not is_dropped[number]:
                is_dropped |= suppresses[number]
        kept += group[~is_dropped][: limit - count].tolist()
        if len(kept) == limit:
            break
        kept_boxes[:, count : len(kept)] = candidates[:, ~is_dropped]
    return kept


@register_kernel("non_max_suppression", HOST.backend, WIDE_FLOATS)
def non_max_suppression(
    context: DeviceContext,
    out: Any,
    boxes: Array,
    scores: Array,
    limit: Array,
    overlap: Array,
    floor: Array | None,
) -> Array:
    if not 0 <= overlap.item() <= 1:
        raise ValueError(f"the threshold of overlap must be from 0 to 1, but it is {overlap.item()}")
    found = [np.empty((0, 3), INT64)]
    for image, corners in enumerate(boxes if limit.item() > 0 else ()):
        columns = np.ascontiguousarray(np.vstack([corners.T, np.prod(corners[:, 2:] - corners[:, :2], 1)]))
        for label, row in enumerate(scores[image]):
            if kept := _kept(
                columns, row, limit.item(), overlap.item(), None if floor is None else floor.item()
            ):
                found.append(np.column_stack(np.broadcast_arrays(image, label, kept)))
    return np.concatenate(found, dtype=INT64)
