"""The narrow form of a tensor: the 16-bit floats or small integers from which its elements follow.

An op that widens a tensor notes this form beside its result. A matmul or a gather may then read the form
instead, and if nothing else reads the wide result, that is never computed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from oarlock.graph.ir.views import Strided
from oarlock.graph.sizes import Shape


@dataclass(frozen=True)
class Narrow:
    """Each element is `(value - offset - zero) * scale`. All the views have the rank of `shape`."""

    shape: Shape
    values: Strided
    bits: int
    is_signed: bool
    # Along this axis the bytes of `values` hold integers of `bits`, from the lowest bits up, and may hold
    # more of them than `shape` says.
    packed_axis: int | None = None
    offset: int = 0
    # These have one element for each block along `block_axis`, and broadcast along the other axes.
    scales: Strided | None = None
    zeros: Strided | None = None
    block_axis: int | None = None
    block_size: int = 0
    # The sum of each block's values as a float32, if that is at hand.
    sums: Strided | None = None

    @staticmethod
    def of(values: Strided) -> "Narrow":
        return Narrow(values.shape, values, 8 * values.dtype.itemsize, values.dtype.kind == "i")

    @property
    def views(self) -> list[Strided]:
        return [each for each in (self.values, self.scales, self.zeros, self.sums) if each is not None]

    def map_views(self, change: Callable[[Strided], Strided]) -> "Narrow":
        scales, zeros, sums = (each and change(each) for each in (self.scales, self.zeros, self.sums))
        return replace(self, values=change(self.values), scales=scales, zeros=zeros, sums=sums)

    def take_axes(self, axes: Sequence[int | None]) -> "Narrow | None":
        """As `Strided.take_axes`, for leaving out only axes of size 1. The packed axis must stay."""
        if self.packed_axis is not None and self.packed_axis not in axes:
            return None
        packed_axis, block_axis = (
            axes.index(each) if each is not None and each in axes else None
            for each in (self.packed_axis, self.block_axis)
        )
        return replace(
            self.map_views(lambda view: view.take_axes(axes)),
            shape=tuple(1 if axis is None else self.shape[axis] for axis in axes),
            packed_axis=packed_axis,
            block_axis=block_axis,
            block_size=0 if block_axis is None else self.block_size,
        )

    def as_viewed(self, wide: Strided, view: Strided) -> "Narrow | None":
        """The form of `view`, if that only reorders the axes of `wide`, of which this is the form."""
        if view == wide:
            return self
        unmatched = {(size, wide.strides[axis]): axis for axis, size in enumerate(wide.shape) if size != 1}
        axes: list[int | None] = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            if size != 1 and (size, stride) not in unmatched:
                return None
            axes.append(None if size == 1 else unmatched.pop((size, stride)))
        return None if unmatched or view.offset != wide.offset else self.take_axes(axes)
