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
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.align_mode, self.data_format = align_corners, align_mode, data_format
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, x: Tensor) -> Variable:
        return interpolate(
            x,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.align_mode,
            self.data_format,
            self.recompute_scale_factor,
        )


class UpsamplingNearest2D(Layer):
    def __init__(
        self,
        size: Shape | None = None,
        scale_factor: float | Sequence[float] | Variable | None = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__("upsampling_nearest2d")
        self.size, self.scale_factor, self.data_format = size, scale_factor, data_format

    def forward(self, x: Tensor) -> Variable:
        return interpolate(x, self.size, self.scale_factor, "nearest", False, 0, self.data_format)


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
        self.size, self.scale_factor, self.data_format = size, scale_factor, data_format

    def forward(self, x: Tensor) -> Variable:
        return interpolate(x, self.size, self.scale_factor, "bilinear", True, 0, self.data_format)


class PixelShuffle(Layer):
    def __init__(
        self, upscale_factor: SupportsIndex, data_format: str = "NCHW", name: str | None = None
    ) -> None:
        super().__init__()
        self._upscale_factor, self._data_format = upscale_factor, data_format

    def forward(self, x: Tensor) -> Variable:
        return pixel_shuffle(x, self._upscale_factor, self._data_format)


class PixelUnshuffle(Layer):
    def __init__(
        self, downscale_factor: SupportsIndex, data_format: str = "NCHW", name: str | None = None
    ) -> None:
        super().__init__()
        self._downscale_factor, self._data_format = downscale_factor, data_format

    def forward(self, x: Tensor) -> Variable:
        return pixel_unshuffle(x, self._downscale_factor, self._data_format)


class ChannelShuffle(Layer):
    def __init__(self, groups: SupportsIndex, data_format: str = "NCHW", name: str | None = None) -> None:
        super().__init__()
        self._groups, self._data_format = groups, data_format

    def forward(self, x: Tensor) -> Variable:
        return channel_shuffle(x, self._groups, self._data_format)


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
        self.padding, self._mode, self.value = padding, mode, value
        self._data_format = data_format

    def forward(self, x: Tensor) -> Variable:
        return pad_pixels(x, 1, self.padding, self._mode, self.value, self._data_format)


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
        self.padding, self._mode, self.value = padding, mode, value
        self._data_format = data_format

    def forward(self, x: Tensor) -> Variable:
        return pad_pixels(x, 2, self.padding, self._mode, self.value, self._data_format)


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
        self.padding, self._mode, self.value = padding, mode, value
        self._data_format = data_format

    def forward(self, x: Tensor) -> Variable:
        return pad_pixels(x, 3, self.padding, self._mode, self.value, self._data_format)


class ZeroPad2D(Layer):
    def __init__(self, padding: Shape, data_format: str = "NCHW", name: str | None = None) -> None:
        super().__init__("zero_pad2d")
        self.padding, self._data_format = padding, data_format

    def forward(self, x: Tensor) -> Variable:
        return zeropad2d(x, self.padding, self._data_format)
