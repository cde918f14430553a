"""The ops of object detectors."""

from oarlock import tensor
from oarlock.graph.builder import apply, full
from oarlock.graph.dtypes import INT64
from oarlock.graph.program import Variable
from oarlock.onnx.table import imports


@imports("NonMaxSuppression")
def non_max_suppression(
    boxes: Variable,
    scores: Variable,
    limit: Variable | None = None,
    overlap: Variable | None = None,
    floor: Variable | None = None,
    *,
    center_point_box: bool = False,
) -> Variable:
    """A box is two opposite corners in any order, or its centre and then its size."""
    first, second = tensor.split(boxes, [2, 2], -1)
    if center_point_box:
        corners = [first - second / 2, first + second / 2]
    else:
        corners = [tensor.minimum(first, second), tensor.maximum(first, second)]
    limit = full((), 0, INT64) if limit is None else limit
    overlap = full((), 0, boxes.dtype) if overlap is None else overlap
    return apply("non_max_suppression", tensor.concat(corners, -1), scores, limit, overlap, floor)
