"""Resizing, padding and shuffling, as layers."""

from collections.abc import Sequence
from typing import SupportsIndex

from oarlock.arguments import Shape, Tensor
from oarlock.graph.program import Variable
from oarlock.nn.functional.interpolation import channel_shuffle, interpolate, pixel_shuffle, pixel_unshuffle
from oarlock.nn.functional.padding import pad_pixels, zeropad2d
from oarlock.nn.layer import Layer

__all__ = [
    "ChannelShuffle",
    "Pad1D",
    "Pad2D",
    "Pad3D",
    "PixelShuffle",
    "PixelUnshuffle",
    "Upsample",
    "UpsamplingBilinear2D",
    "UpsamplingNearest2D",
    "ZeroPad2D",
]


class Upsample(Layer):
    def __init__(
        self,
        size: Shape | None = None,
        scale_factor: float | Sequence[float] | Variable | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
        align_mode: int = 0,
        data_format: str | None = None,
        recompute_scale_factor: bool | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._options = (
            size,
            scale_factor,
            mode,
            align_corners,
            align_mode,
            data_format,
            recompute_scale_factor,
        )

    def forward(self, x: Tensor) -> Variable:
        return interpolate(x, *self._options)


class UpsamplingNearest2D(Layer):
    def __init__(
        self,
        size: Shape | None = None,
        scale_factor: float | Sequence[float] | Variable | None = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__("upsampling_nearest2d")
        self._options = (size, scale_factor, "nearest", False, 0, data_format)

    def forward(self, x: Tensor) -> Variable:
        return interpolate(x, *self._options)


class UpsamplingBilinear2D(Layer):
    """The corners are aligned."""

    def __init__(
        self,
        size: Shape | None = None,
        scale_factor: float | Sequence[float] | Variable | None = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__("upsampling_bilinear2d")
        self._options = (size, scale_factor, "bilinear", True, 0, data_format)

    def forward(self, x: Tensor) -> Variable:
        return interpolate(x, *self._options)


class PixelShuffle(Layer):
    def __init__(
        self, upscale_factor: SupportsIndex, data_format: str = "NCHW", name: str | None = None
    ) -> None:
        super().__init__()
        self._options = (upscale_factor, data_format)

    def forward(self, x: Tensor) -> Variable:
        return pixel_shuffle(x, *self._options)


class PixelUnshuffle(Layer):
    def __init__(
        self, downscale_factor: SupportsIndex, data_format: str = "NCHW", name: str | None = None
    ) -> None:
        super().__init__()
        self._options = (downscale_factor, data_format)

    def forward(self, x: Tensor) -> Variable:
        return pixel_unshuffle(x, *self._options)


class ChannelShuffle(Layer):
    def __init__(self, groups: SupportsIndex, data_format: str = "NCHW", name: str | None = None) -> None:
        super().__init__()
        self._options = (groups, data_format)

    def forward(self, x: Tensor) -> Variable:
        return channel_shuffle(x, *self._options)


class Pad1D(Layer):
    def __init__(
        self,
        padding: Shape,
        mode: str = "constant",
        value: float = 0.0,
        data_format: str = "NCL",
        name: str | None = None,
    ) -> None:
        super().__init__("pad1d")
        self._options = (1, padding, mode, value, data_format)

    def forward(self, x: Tensor) -> Variable:
        return pad_pixels(x, *self._options)


class Pad2D(Layer):
    def __init__(
        self,
        padding: Shape,
        mode: str = "constant",
        value: float = 0.0,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__("pad2d")
        self._options = (2, padding, mode, value, data_format)

    def forward(self, x: Tensor) -> Variable:
        return pad_pixels(x, *self._options)


class Pad3D(Layer):
    def __init__(
        self,
        padding: Shape,
        mode: str = "constant",
        value: float = 0.0,
        data_format: str = "NCDHW",
        name: str | None = None,
    ) -> None:
        super().__init__("pad3d")
        self._options = (3, padding, mode, value, data_format)

    def forward(self, x: Tensor) -> Variable:
        return pad_pixels(x, *self._options)


class ZeroPad2D(Layer):
    def __init__(self, padding: Shape, data_format: str = "NCHW", name: str | None = None) -> None:
        super().__init__("zero_pad2d")
        self._options = (padding, data_format)

    def forward(self, x: Tensor) -> Variable:
        return zeropad2d(x, *self._options)
