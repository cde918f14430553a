"""The sizes of a convolution, which its shape rules, lowerings and reference kernels share."""

from typing import Any

from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.ops.matmul import extended
from oarlock.graph.ops.windows.geometry import window_geometry
from oarlock.graph.ops.windows.patches import (
    padded,
    windows,
    windows_of,
)
from oarlock.graph.sizes import Shape, floor_divide, format_shape, same_size


class Convolution:
    """The checked sizes of one convolution, and views of its three tensors as a matrix for each group."""

    def __init__(self, image: Shape, filter: Shape, *, groups: int, **sliding: Any) -> None:
        if len(filter) != 4:
            raise ValueError(f"the filter must have 4 axes, but its shape is {format_shape(filter)}")
        self.geometry = window_geometry(image, filter[2:], **sliding)
        if groups < 1:
            raise ValueError(f"groups must be at least 1, but it is {groups}")
        self.batch, self.groups = image[0], groups
        # The numbers of input and output channels of one group.
        self.group_inputs, self.group_outputs = filter[1], floor_divide(filter[0], groups)
        if not same_size(self.group_inputs * groups, image[1]):
            raise ValueError(
                f"the input has {image[1]} channels, but a filter of shape {format_shape(filter)} "
                f"with groups={groups} reads {self.group_inputs * groups}"
            )
        if not same_size(self.group_outputs * groups, filter[0]):
            raise ValueError(f"the filter's {filter[0]} output channels do not divide into {groups} groups")
        rows, columns = self.geometry
        self.shape = (self.batch, filter[0], rows.output_size, columns.output_size)
        self.output_pixels, self.kernel_area = (
            rows.output_size * columns.output_size,
            rows.kernel_size * columns.kernel_size,
        )

    @property
    def is_depthwise(self) -> bool:
        return self.group_inputs == 1 and self.group_outputs == 1 and self.groups > 1

    def patches(self, loops: Loops, image: Strided) -> Strided:
        """The windows of an [N, H, W, C] image, as [groups, N, *output size, *kernel size, group inputs]."""
        return (
            windows(loops, image, self.geometry)
            .split_axis(5, self.groups, self.group_inputs)
            .take_axes([5, 0, 1, 2, 3, 4, 6])
        )

    def filter_matrices(self, loops: Loops, filter: Strided) -> Strided:
        """An [O, height, width, group inputs] filter as [groups, group outputs, the rest]."""
        return loops.reshape(filter, (self.groups, self.group_outputs, self.kernel_area * self.group_inputs))

    def in_whole_steps(
        self, loops: Loops, image: Strided, filter: Strided, fill: float | Strided = 0
    ) -> tuple[Strided, Strided]:
        """The two operands of the forward matmul. Channels of zeros fill the back end's steps of depth."""
        multiple = loops.backend.depth_multiple(image.dtype)
        by_group = extended(loops, image.split_axis(3, self.groups, self.group_inputs), -1, multiple)
        channels = by_group.shape[-1]
        if channels != self.group_inputs:
            image = loops.reshape(by_group, (*image.shape[:3], self.groups * channels))
        patches = windows_of(padded(loops, image, self.geometry, fill), self.geometry)
        shape = (self.groups, self.group_outputs, self.kernel_area * channels)
        return (
            patches.split_axis(5, self.groups, channels).take_axes([5, 0, 1, 2, 3, 4, 6]),
            loops.reshape(extended(loops, filter, -1, multiple), shape).take_axes([0, 2, 1]),
        )

    def result_matrices(self, loops: Loops, result: Strided) -> Strided:
        """An [N, H, W, O] result as [groups, N * H * W, group outputs]."""
        rows = loops.reshape(result, (self.batch * self.output_pixels, result.shape[3]))
        return rows.split_axis(1, self.groups, self.group_outputs).take_axes([1, 0, 2])
