"""Non-maximum suppression: of boxes that overlap, keeping the best."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_integers, as_variable
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOATS, INT32, INT64
from oarlock.graph.indexing import sizes_of
from oarlock.graph.program import Variable
from oarlock.nn.functional.resampling import column, numbers
from oarlock.tensor.elementwise import widened
from oarlock.vision.ops.regions import images_of

__all__ = ["matrix_nms", "nms"]


class Detections(NamedTuple):
    """A row (class, score, box) for each detection, its position among all boxes, and each image's count."""

    rows: Variable
    positions: Variable
    counts: Variable


def _survivors(boxes: Variable, scores: Variable, overlap: float) -> list[Variable]:
    """The three columns of `non_max_suppression`. A score of -inf takes no part."""
    limit = full((), size_of(boxes, 1), INT64)
    thresholds = (full((), each, boxes.dtype) for each in (overlap, -math.inf))
    return tensor.unbind(apply("non_max_suppression", boxes, scores, limit, *thresholds), 1)


def _true_positions(mask: Variable) -> Variable:
    return apply("nonzero", tensor.flatten(mask))[:, 0]


def _best_first(scores: Variable) -> Variable:
    return tensor.argsort(scores, descending=True, stable=True)


def _counts(groups: Variable, count: Any) -> Variable:
    return tensor.index_add(full([count], 0, INT64), groups, 0, tensor.ones_like(groups))


def _best_of_groups(scores: Variable, groups: Variable, count: Any, limit: int) -> Variable:
    """The positions of the best `limit` of each of `count` groups, or of all if that is negative.

    They are ordered by group and then from the best. Of equal scores the earlier comes first.
    """
    order = _best_first(scores)
    order = tensor.gather(order, tensor.argsort(tensor.gather(groups, order), stable=True))
    if limit < 0:
        return order
    sizes = _counts(groups, count)
    starts = tensor.gather(tensor.cumsum(sizes) - sizes, tensor.gather(groups, order))
    return tensor.gather(order, _true_positions(numbers(size_of(order, 0)) - starts < limit))


def _detections(
    labels: Variable, scores: Variable, boxes: Variable, positions: Variable, images: Variable, batch: Any
) -> Detections:
    corners = tensor.gather(tensor.flatten(boxes, 0, 1), positions)
    rows = tensor.concat(
        [column(labels.astype(boxes.dtype)), column(cast_to(scores, boxes.dtype)), corners], 1
    )
    return Detections(rows, column(positions.astype(INT32)), _counts(images, batch).astype(INT32))


def nms(
    boxes: Tensor,
    iou_threshold: float = 0.3,
    scores: Tensor | None = None,
    category_idxs: Tensor | None = None,
    categories: Sequence[int] | None = None,
    top_k: int | None = None,
) -> Variable:
    """The positions of the boxes that overlap no better kept box by more than the threshold, best first.

    Without `scores`, the earlier box is the better. With `category_idxs` too, each of `categories` is taken
    on its own and other boxes are dropped. As in Paddle, only then does `top_k` limit the result.
    """
    boxes = as_variable(boxes, "boxes").detach()
    require_dtype(boxes.meta, FLOATS, "the boxes")
    if boxes.ndim != 2 or boxes.shape[1] not in (4, -1):
        raise ValueError(f"the boxes must be [boxes, 4], but they are {boxes!r}")
    corners, count = tensor.unsqueeze(widened(boxes), 0), size_of(boxes, 0)

    def for_each_box(values: Tensor, what: str) -> Variable:
        rule = f"{what} must have one element for each box"
        return apply("require_shape", as_variable(values, what).detach(), shape=[count], rule=rule)

    # Taking the boxes from the best, all with one score, needs no common dtype for boxes and scores.
    order = numbers(count) if scores is None else _best_first(for_each_box(scores, "scores"))
    corners, takes_part = tensor.gather(corners, order, 1), full([1, 1, count], 0, corners.dtype)
    if scores is None or category_idxs is None:
        return tensor.gather(order, _survivors(corners, takes_part, iou_threshold)[2])
    if categories is None:
        raise ValueError("category_idxs needs categories, the list of those to keep")
    labels = tensor.gather(for_each_box(category_idxs, "category_idxs"), order)
    wanted = tensor.to_tensor(sorted(set(as_integers(categories, "categories"))), labels.dtype)
    takes_part = tensor.where(column(wanted) == labels, takes_part, -math.inf)
    kept = tensor.gather(order, tensor.sort(_survivors(corners, takes_part, iou_threshold)[2]))
    return kept if top_k is None else kept[: as_integer(top_k, "top_k")]


def _checked(boxes: Variable, scores: Variable) -> Variable:
    """`boxes`, once they are known to fit the scores."""
    require_dtype(boxes.meta, FLOATS, "the boxes")
    if scores.ndim != 3:
        raise ValueError(f"the scores must be [images, classes, boxes], but they are {scores!r}")
    rule = "there must be four coordinates for each box that has scores"
    return apply("require_shape", boxes, shape=[size_of(scores, 0), size_of(scores, 2), 4], rule=rule)


def _is_candidate(scores: Variable, threshold: float, background: int) -> Variable:
    return (scores > threshold) & (column(numbers(size_of(scores, 1))) != background)


def multiclass_nms(
    boxes: Variable,
    scores: Variable,
    boxes_num: Variable | None,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    normalized: bool,
    background_label: int,
) -> Detections:
    """Suppresses among each class's best `nms_top_k`, and keeps each image's best `keep_top_k`.

    Either the classes share boxes of [images, boxes, 4], with scores of [images, classes, boxes], or each has
    its own: [boxes, classes, 4] and [boxes, classes], with `boxes_num` in each image. Detections are ordered
    by image and class, and then from the best if boxes are shared, and otherwise as the boxes are.
    """
    boxes, scores = boxes.detach(), widened(scores.detach())
    if are_shared := scores.ndim != 2:
        corners = widened(_checked(boxes, scores))
    elif boxes_num is None:
        raise NotImplementedError("boxes for each class that are divided among images by a LoD")
    else:
        corners = tensor.transpose(widened(boxes), [1, 0, 2])
        is_own = images_of(boxes, boxes_num) == tensor.unsqueeze(numbers(size_of(boxes_num, 0)), [1, 2])
        scores = tensor.where(is_own, scores.T, -math.inf)
    if not normalized:
        corners = corners + tensor.to_tensor([0, 0, 1, 1], corners.dtype)
    (batch, classes, count), flat = sizes_of(scores, 0), tensor.flatten(scores)

    # Few scores pass the threshold, so only those are sorted.
    passed = _true_positions(_is_candidate(scores, score_threshold, background_label))
    if nms_top_k >= 0:
        best = _best_of_groups(tensor.gather(flat, passed), passed // count, batch * classes, nms_top_k)
        passed = tensor.gather(passed, best)
    candidates = tensor.scatter(tensor.full_like(flat, -math.inf), passed, tensor.gather(flat, passed))
    candidates = tensor.reshape(candidates, [batch, classes, count])
    if are_shared:
        images, labels, positions = _survivors(corners, candidates, nms_threshold)
    else:
        labels, images, positions = _survivors(
            corners, tensor.transpose(candidates, [1, 0, 2]), nms_threshold
        )
    kept = (images * classes + labels) * count + positions
    kept = kept if are_shared else tensor.sort(kept)
    if keep_top_k >= 0:
        best = _best_of_groups(tensor.gather(flat, kept), kept // count // classes, batch, keep_top_k)
        kept = tensor.gather(kept, tensor.sort(best))
    images, labels, positions = kept // count // classes, kept // count % classes, kept % count
    positions = images * count + positions if are_shared else positions * classes + labels
    return _detections(labels, tensor.gather(flat, kept), boxes, positions, images, batch)


def _overlaps(boxes: Variable, edge: int) -> Variable:
    """The intersection over union of each pair of [..., boxes, 4]. `edge` is added to every length."""
    first, second = (tensor.unbind(tensor.unsqueeze(boxes, axis), -1) for axis in (-2, -3))

    def area(left: Variable, top: Variable, right: Variable, bottom: Variable) -> Variable:
        return tensor.where((right < left) | (bottom < top), 0, (right - left + edge) * (bottom - top + edge))

    shared = area(*map(tensor.maximum, first[:2], second[:2]), *map(tensor.minimum, first[2:], second[2:]))
    return tensor.where(shared > 0, shared / (area(*first) + area(*second) - shared), 0)


def matrix_nms(
    bboxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    post_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
    return_index: bool = False,
    return_rois_num: bool = True,
    name: str | None = None,
) -> tuple[Variable, Variable | None, Variable | None]:
    """Lowers each score by its box's overlap with better ones of its class, and keeps each image's best.

    `bboxes` is [images, boxes, 4] and `scores` is [images, classes, boxes]. It returns a row (class, score,
    box) for each detection, each image's number of them, and their positions among all the boxes.
    """
    scores = widened(as_variable(scores, "scores").detach())
    boxes = _checked(as_variable(bboxes, "bboxes").detach(), scores)
    batch, classes, count = sizes_of(scores, 0)
    is_candidate = _is_candidate(scores, score_threshold, background_label)
    # Each class is given as many places as the fullest one needs.
    width = tensor.concat([tensor.flatten(tensor.sum(is_candidate, 2)), full([1], 1, INT64)]).max()
    width = width if nms_top_k < 0 else tensor.minimum(width, max(nms_top_k, 1))
    ranked, positions = tensor.topk(tensor.where(is_candidate, scores, -math.inf), width)
    positions = positions + apply("positions", positions, axis=0) * count
    corners = apply("gather", widened(tensor.flatten(boxes, 0, 1)), positions, axis=0)
    ranks = numbers(size_of(ranked, 2))
    is_better = ranks < column(ranks)

    overlaps = tensor.where(is_better, _overlaps(corners, 0 if normalized else 1), 0)
    worst = tensor.unsqueeze(tensor.max(overlaps, -1), -2)
    if use_gaussian:
        decays = tensor.exp((worst * worst - overlaps * overlaps) * gaussian_sigma)
    else:
        decays = (1 - overlaps) / (1 - worst)
    lowered = ranked * tensor.min(tensor.where(is_better & (decays < 1), decays, 1), -1)

    kept = _true_positions((lowered > post_threshold) & (nms_top_k != 0))
    lowered, groups = tensor.gather(tensor.flatten(lowered), kept), kept // size_of(ranked, 2)
    best = _best_of_groups(lowered, groups // classes, batch, keep_top_k)
    kept, lowered, groups = (tensor.gather(each, best) for each in (kept, lowered, groups))
    positions = tensor.gather(tensor.flatten(positions), kept)
    found = _detections(groups % classes, lowered, boxes, positions, groups // classes, batch)
    return found.rows, found.counts if return_rois_num else None, found.positions if return_index else None
