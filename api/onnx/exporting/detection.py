"""The ops of object detectors."""

from oarlock.graph.dtypes import FLOAT32, INT64
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.movement import cut
from oarlock.onnx.exporting.nodes import OnnxTensor, larger, node, reshaped
from oarlock.onnx.exporting.table import translates


@translates("non_max_suppression")
def non_max_suppression(
    out: TensorMeta, boxes: OnnxTensor, scores: OnnxTensor, *settings: OnnxTensor | None
) -> OnnxTensor:
    if boxes.dtype != FLOAT32:
        raise NotImplementedError("ONNX has no NonMaxSuppression in float64; compute it in float32")
    # ONNX would put a box's corners in order. A box with no area overlaps nothing there too.
    low = cut(boxes, 2, 0, 2)
    corners = node("Concat", low, larger(cut(boxes, 2, 2), low), axis=2)
    vectors = (None if each is None else reshaped(each, [1]) for each in settings)
    return node("NonMaxSuppression", corners, scores, *vectors, dtype=INT64)
