"""Pooling images over regions of interest."""

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_number, as_variable
from oarlock.graph.builder import apply, size_of
from oarlock.graph.definition import require_dtype
from oarlock.graph.dtypes import FLOATS, INDICES
from oarlock.graph.program import Variable
from oarlock.nn.functional.formats import Extent, as_batch, as_extent
from oarlock.nn.functional.resampling import numbers
from oarlock.nn.functional.sampling import aligned_regions
from oarlock.nn.layer import Layer

__all__ = ["RoIAlign", "roi_align"]


def images_of(boxes: Variable, boxes_num: Variable) -> Variable:
    """The image of each box, given how many boxes each image has."""
    require_dtype(boxes_num.meta, INDICES, "boxes_num")
    images = tensor.repeat_interleave(numbers(size_of(boxes_num, 0)), boxes_num)
    rule = "boxes_num must add up to the number of boxes"
    return apply("require_shape", images, shape=[size_of(boxes, 0)], rule=rule)


def roi_align(
    x: Tensor,
    boxes: Tensor,
    boxes_num: Tensor,
    output_size: Extent,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    name: str | None = None,
) -> Variable:
    """The means of bilinear samples in a grid of bins over each box, as [boxes, C, rows, columns].

    `boxes_num` says how many of the boxes each image has. Unless `sampling_ratio` is positive, a bin takes a
    sample for each pixel that it spans. The boxes get no gradient.
    """
    x, boxes, counts = as_batch(x, 2), as_variable(boxes, "boxes"), as_variable(boxes_num, "boxes_num")
    require_dtype(x.meta, FLOATS)
    require_dtype(boxes.meta, FLOATS, "the boxes")
    rule = "boxes_num must have a number for each image"
    images = images_of(boxes, apply("require_shape", counts, shape=[size_of(x, 0)], rule=rule))
    return aligned_regions(
        x,
        boxes.detach(),
        images,
        as_extent(output_size, 2, "output_size"),
        as_number(spatial_scale, "spatial_scale"),
        max(as_integer(sampling_ratio, "sampling_ratio"), 0),
        bool(aligned),
    )


class RoIAlign(Layer):
    def __init__(self, output_size: Extent, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self._output_size, self._spatial_scale = output_size, spatial_scale

    def forward(self, x: Tensor, boxes: Tensor, boxes_num: Tensor, aligned: bool = True) -> Variable:
        return roi_align(x, boxes, boxes_num, self._output_size, self._spatial_scale, aligned=aligned)
