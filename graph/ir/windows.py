"""The geometry of a window that slides over an image, as in convolution and pooling."""

from typing import NamedTuple, TypeAlias

from oarlock.graph.sizes import Size


class WindowAxis(NamedTuple):
    """How a window slides along one axis of an image, which is padded `before` and `after` its `size` pixels.

    The window has `output_size` positions. At position `p`, its element at offset `k < kernel_size` lies on
    pixel `p * stride + k * dilation - before`. With `ceil_mode` the last position may reach `overhang` pixels
    beyond the padding.
    """

    size: Size
    kernel_size: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    output_size: Size
    overhang: Size = 0

    @property
    def extent(self) -> Size:
        """The size of the padded image."""
        return self.before + self.size + self.after + self.overhang

    @property
    def span(self) -> Size:
        """How many pixels lie between the two ends of one window, inclusive."""
        return (self.kernel_size - 1) * self.dilation + 1


# The vertical axis, then the horizontal one.
WindowGeometry: TypeAlias = tuple[WindowAxis, WindowAxis]
