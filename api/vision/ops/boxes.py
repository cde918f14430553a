"""Anchor boxes, and the boxes that a detector's outputs stand for."""

import math
from collections.abc import Sequence
from typing import Any

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_number, as_sequence, as_variable
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.indexing import sizes_of
from oarlock.graph.program import Variable
from oarlock.nn.functional.activations import sigmoid
from oarlock.nn.functional.formats import as_batch
from oarlock.nn.functional.resampling import column, numbers
from oarlock.tensor.elementwise import widened

__all__ = ["box_coder", "prior_box", "yolo_box"]


def _floats(values: Any, what: str) -> list[float]:
    return [float(as_number(each, what)) for each in as_sequence(values)]


def yolo_box(
    x: Tensor,
    img_size: Tensor,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    name: str | None = None,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Variable, Variable]:
    """A YOLOv3 head's boxes, [N, anchors * H * W, 4], and their scores, [N, anchors * H * W, classes].

    `anchors` lists widths and heights in turn, and `img_size` has the (height, width) of each image. Both
    results are 0 for a box whose confidence is below `conf_thresh`.
    """
    x, lengths, classes = as_batch(x, 2), _floats(anchors, "anchors"), as_integer(class_num, "class_num")
    require_dtype(x.meta, FLOATS)
    count, is_odd = divmod(len(lengths), 2)
    if is_odd or min(count, classes, downsample_ratio) < 1:
        raise ValueError("anchors must be one or more pairs, and class_num and downsample_ratio at least 1")
    batch, _, height, width = sizes_of(x, 0)
    leading = count if iou_aware else 0
    rule = "each anchor needs a channel for each class and 5 more, or 6 with iou_aware"
    shape = [batch, leading + count * (5 + classes), height, width]
    head = widened(apply("require_shape", x, shape=shape, rule=rule))
    rule = "img_size must have a height and a width for each image"
    extents = apply("require_shape", as_variable(img_size, "img_size"), shape=[batch, 2], rule=rule)
    # The axes are [image, anchor, row, column, field].
    fields = tensor.moveaxis(tensor.unflatten(head[:, leading:], 1, [count, 5 + classes]), 2, -1)
    confidence = sigmoid(fields[..., 4:5])
    if iou_aware:
        overlap = sigmoid(tensor.unsqueeze(head[:, :leading], -1))
        confidence = confidence ** (1 - iou_aware_factor) * overlap**iou_aware_factor

    def edges(axis: int, cells: Any) -> tuple[Variable, Variable]:
        extent = tensor.unsqueeze(extents[:, 1 - axis], [1, 2, 3]).astype(head.dtype)
        cell = extent / full((), cells, head.dtype)
        starts = tensor.unsqueeze(numbers(cells, head.dtype), 1 if axis else 0)
        centre = (starts + sigmoid(fields[..., axis]) * scale_x_y - (scale_x_y - 1) / 2) * cell
        anchor = tensor.to_tensor([[[each / downsample_ratio]] for each in lengths[axis::2]], head.dtype)
        half = tensor.exp(fields[..., 2 + axis]) * anchor * cell / 2
        if clip_bbox:
            return tensor.maximum(centre - half, 0), tensor.minimum(centre + half, extent - 1)
        return centre - half, centre + half

    def listed(values: Variable) -> Variable:
        return cast_to(tensor.flatten(tensor.where(confidence < conf_thresh, 0, values), 1, 3), x.dtype)

    (left, right), (top, bottom) = edges(0, width), edges(1, height)
    return listed(tensor.stack([left, top, right, bottom], -1)), listed(confidence * sigmoid(fields[..., 5:]))


def _prior_sizes(
    smallest: list[float], largest: list[float], aspect_ratios: list[float], flip: bool, squares_first: bool
) -> list[tuple[float, float]]:
    """The width and the height of each of a cell's boxes."""
    if not smallest or len(largest) not in (0, len(smallest)):
        raise ValueError("min_sizes cannot be empty, and max_sizes must be empty or as long")
    if min(*smallest, *largest, *aspect_ratios, 1) <= 0:
        raise ValueError("the sizes and the aspect ratios must be positive")
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes = []
    for number, size in enumerate(smallest):
        boxes = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
        if largest:
            side = math.sqrt(size * largest[number])
            boxes.insert(1 if squares_first else len(boxes), (side, side))
        sizes += boxes
    return sizes


def prior_box(
    input: Tensor,
    image: Tensor,
    min_sizes: Sequence[float] | float,
    max_sizes: Sequence[float] | float | None = None,
    aspect_ratios: Sequence[float] | float = (1.0,),
    variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    flip: bool = False,
    clip: bool = False,
    steps: Sequence[float] = (0.0, 0.0),
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """SSD's anchors for the cells of a feature map, in fractions of the image, and `variance` for each.

    Both are [H, W, anchors, 4]. `steps` is a cell's (width, height). With a 0, the cells tile the image.
    """
    features, image = as_batch(input, 2), as_batch(image, 2)
    require_dtype(features.meta, FLOATS)
    strides, variances, dtype = (
        _floats(steps, "steps"),
        _floats(variance, "variance"),
        widened(features).dtype,
    )
    if len(strides) != 2 or len(variances) != 4:
        raise ValueError(f"there must be 2 steps and 4 variances, but they are {strides} and {variances}")
    sizes = _prior_sizes(
        _floats(min_sizes, "min_sizes"),
        [] if max_sizes is None else _floats(max_sizes, "max_sizes"),
        _floats(aspect_ratios, "aspect_ratios"),
        flip,
        min_max_aspect_ratios_order,
    )
    shape = [*sizes_of(features, 2), len(sizes)]

    def edge(axis: int, sign: int) -> Variable:
        cells, extent = size_of(features, 3 - axis), full((), size_of(image, 3 - axis), dtype)
        step = strides[axis] if all(strides) else extent / full((), cells, dtype)
        centres = tensor.unsqueeze((numbers(cells, dtype) + offset) * step, [1] * (1 + axis))
        halves = tensor.to_tensor([sign * each[axis] / 2 for each in sizes], dtype)
        return tensor.expand((centres + halves) / extent, shape)

    boxes = tensor.stack([edge(axis, sign) for sign in (-1, 1) for axis in (0, 1)], -1)
    boxes = cast_to(tensor.clip(boxes, 0, 1) if clip else boxes, features.dtype)
    return boxes, tensor.expand(tensor.to_tensor(variances, features.dtype), [*shape, 4])


def box_coder(
    prior_box: Tensor,
    prior_box_var: Tensor | Sequence[float] | None,
    target_box: Tensor,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    name: str | None = None,
) -> Variable:
    """Turns boxes into offsets from anchors, in units of `prior_box_var`, or with "decode_center_size" back.

    Encoding [N, 4] against [M, 4] gives [N, M, 4]. Decoding takes [N, M, 4], and M anchors if `axis` is 0 or
    N if it is 1. Unless `box_normalized`, a box includes the pixels of its right and bottom edges.
    """
    priors, targets = as_variable(prior_box, "prior_box"), as_variable(target_box, "target_box")
    if code_type not in ("encode_center_size", "decode_center_size") or axis not in (0, 1):
        raise ValueError("code_type must be 'encode_center_size' or 'decode_center_size', and axis 0 or 1")
    decodes, edge = code_type == "decode_center_size", 0 if box_normalized else 1
    require_dtype(priors.meta, FLOATS, "prior_box")
    if priors.ndim != 2 or targets.ndim != 2 + decodes:
        raise ValueError(f"the boxes must have 2 and {2 + decodes} axes, but are {priors!r} and {targets!r}")
    if isinstance(prior_box_var, Variable):
        units = prior_box_var
    else:
        units = tensor.to_tensor([1] * 4 if prior_box_var is None else prior_box_var, priors.dtype)
    if decodes and axis:
        priors, units = column(priors), tensor.unsqueeze(units, -2)
    low, high = tensor.split(priors, [2, 2], -1)
    size = high - low + edge
    centre = low + size / 2
    if decodes:
        shift, growth = tensor.split(targets * units, [2, 2], -1)
        middle, half = centre + shift * size, tensor.exp(growth) * size / 2
        return tensor.concat([middle - half, middle + half - edge], -1)
    start, end = tensor.split(column(targets), [2, 2], -1)
    offsets = [((start + end) / 2 - centre) / size, tensor.log(abs((end - start + edge) / size))]
    return tensor.concat(offsets, -1) / units
