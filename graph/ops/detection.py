"""Ops on the boxes of object detectors."""

from collections.abc import Mapping
from typing import Any

from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import INT64, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import same_shape, same_size, unknown_size


@define_op
class NonMaxSuppression(OpDefinition):
    """A row (image, class, box) for each box that is kept, by image, then by class, then from the best score.

    `Boxes` is [images, boxes, 4], the low corner and then the high one, and `Scores` is [images, classes,
    boxes]. A box is dropped if its intersection over union with a kept box of its class exceeds `Overlap`, if
    its score is NaN or does not exceed `Floor`, or if its class has `Limit` boxes already. Of equal scores
    the earlier box comes first. A box whose corners are not in order overlaps nothing.
    """

    name = "non_max_suppression"
    inputs = (
        Slot("Boxes"),
        Slot("Scores"),
        Slot("Limit", "host"),
        Slot("Overlap", "host"),
        Slot("Floor", "host", optional=True),
    )

    def infer_meta(
        self,
        boxes: TensorMeta,
        scores: TensorMeta,
        limit: TensorMeta,
        overlap: TensorMeta,
        floor: TensorMeta | None,
    ) -> TensorMeta:
        require_dtype(boxes, WIDE_FLOATS, "the boxes")
        require_dtype(limit, [INT64], "the limit")
        thresholds = [overlap] if floor is None else [overlap, floor]
        for each in (scores, *thresholds):
            require_dtype(each, [boxes.dtype], "the scores and the thresholds")
        if scores.rank != 3 or not same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
            raise ValueError(
                "the boxes must be [images, boxes, 4] and the scores [images, classes, boxes], "
                f"but they are {boxes} and {scores}"
            )
        if not all(same_size(each.size, 1) for each in (limit, *thresholds)):
            raise ValueError("the limit and each threshold must have exactly one element")
        return TensorMeta((unknown_size("kept"), 3), INT64)

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "its size depends on data, and each box depends on those kept before it"
