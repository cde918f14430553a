"""The ops of object detectors, and those that sample images."""

from typing import Literal, TypeAlias

from oarlock.graph.program import Variable
from oarlock.importing.paddle.operands import Sizes, sizes
from oarlock.importing.paddle.table import Ints, imports
from oarlock.nn import functional
from oarlock.vision import ops
from oarlock.vision.ops.suppression import Detections, multiclass_nms

Floats: TypeAlias = tuple[float, ...]


@imports("affine_grid")
def affine_grid(theta: Variable, output_shape: Sizes, *, align_corners: bool = True) -> Variable:
    return functional.affine_grid(theta, sizes(output_shape, "the result's shape"), align_corners)


@imports("grid_sample")
def grid_sample(
    x: Variable,
    grid: Variable,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = True,
) -> Variable:
    return functional.grid_sample(x, grid, mode, padding_mode, align_corners)


@imports("roi_align")
def roi_align(
    x: Variable,
    boxes: Variable,
    boxes_num: Variable | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Variable:
    if boxes_num is None:
        raise NotImplementedError("boxes that are divided among images by a LoD")
    size = (pooled_height, pooled_width)
    return ops.roi_align(x, boxes, boxes_num, size, spatial_scale, sampling_ratio, aligned)


@imports("yolo_box")
def yolo_box(
    x: Variable,
    img_size: Variable,
    *,
    anchors: Ints,
    class_num: int,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Variable, Variable]:
    settings = (anchors, class_num, conf_thresh, downsample_ratio, clip_bbox)
    return ops.yolo_box(x, img_size, *settings, None, scale_x_y, iou_aware, iou_aware_factor)


@imports("prior_box")
def prior_box(
    features: Variable,
    image: Variable,
    *,
    min_sizes: Floats,
    max_sizes: Floats = (),
    aspect_ratios: Floats = (),
    variances: Floats,
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Variable, Variable]:
    shapes, steps = (min_sizes, max_sizes, aspect_ratios), (step_w, step_h)
    return ops.prior_box(
        features, image, *shapes, variances, flip, clip, steps, offset, min_max_aspect_ratios_order
    )


@imports("box_coder")
def box_coder(
    priors: Variable,
    variances: Variable | None = None,
    targets: Variable | None = None,
    *,
    code_type: Literal["encode_center_size", "decode_center_size"] = "encode_center_size",
    box_normalized: bool = True,
    axis: Literal[0, 1] = 0,
    variance: Floats = (),
) -> Variable:
    if targets is None:
        raise ValueError("its input 'targets' is missing")
    units = (variance or None) if variances is None else variances
    return ops.box_coder(priors, units, targets, code_type, box_normalized, axis)


@imports("nms")
def nms(boxes: Variable, *, threshold: float = 1.0) -> Variable:
    return ops.nms(boxes, threshold)


@imports("multiclass_nms3")
def multiclass_nms3(
    boxes: Variable,
    scores: Variable,
    boxes_num: Variable | None = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> Detections:
    if nms_eta < 1 and nms_threshold > 0.5:
        raise NotImplementedError("a threshold that shrinks by nms_eta")
    limits = (score_threshold, nms_top_k, keep_top_k, nms_threshold)
    return multiclass_nms(boxes, scores, boxes_num, *limits, normalized, background_label)


@imports("matrix_nms")
def matrix_nms(
    boxes: Variable,
    scores: Variable,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> list[Variable | None]:
    limits = (score_threshold, post_threshold, nms_top_k, keep_top_k)
    rows, counts, positions = ops.matrix_nms(
        boxes, scores, *limits, use_gaussian, gaussian_sigma, background_label, normalized, return_index=True
    )
    return [rows, positions, counts]
