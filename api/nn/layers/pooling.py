"""Pooling and unfolding, as layers."""

from typing import Any

from oarlock.arguments import Shape, Tensor
from oarlock.graph.program import Variable
from oarlock.nn.functional import pooling
from oarlock.nn.functional.formats import Extent, Padding
from oarlock.nn.layer import Layer

__all__ = [
    "AdaptiveAvgPool1D",
    "AdaptiveAvgPool2D",
    "AdaptiveAvgPool3D",
    "AdaptiveMaxPool1D",
    "AdaptiveMaxPool2D",
    "AdaptiveMaxPool3D",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "Unfold",
]


class MaxPool1D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__("max_pool1d")
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.return_mask, self.ceil_mode = return_mask, ceil_mode

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool1d(
            input, self.kernel_size, self.stride, self.padding, self.return_mask, self.ceil_mode
        )


class MaxPool2D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__("max_pool2d")
        self.ksize, self.stride, self.padding = kernel_size, stride, padding
        self.return_mask, self.ceil_mode, self.data_format = return_mask, ceil_mode, data_format

    def forward(self, x: Tensor) -> Any:
        return pooling.max_pool2d(
            x, self.ksize, self.stride, self.padding, self.return_mask, self.ceil_mode, self.data_format
        )


class MaxPool3D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NCDHW",
        name: str | None = None,
    ) -> None:
        super().__init__("max_pool3d")
        self.ksize, self.stride, self.padding = kernel_size, stride, padding
        self.return_mask, self.ceil_mode, self.data_format = return_mask, ceil_mode, data_format

    def forward(self, x: Tensor) -> Any:
        return pooling.max_pool3d(
            x, self.ksize, self.stride, self.padding, self.return_mask, self.ceil_mode, self.data_format
        )


class AvgPool1D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        exclusive: bool = True,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__("avg_pool1d")
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.exclusive, self.ceil_mode = exclusive, ceil_mode

    def forward(self, x: Tensor) -> Variable:
        return pooling.avg_pool1d(
            x, self.kernel_size, self.stride, self.padding, self.exclusive, self.ceil_mode
        )


class AvgPool2D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        divisor_override: float | None = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__("avg_pool2d")
        self.ksize, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.exclusive, self.divisor = ceil_mode, exclusive, divisor_override
        self.data_format = data_format

    def forward(self, x: Tensor) -> Variable:
        return pooling.avg_pool2d(
            x,
            self.ksize,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.exclusive,
            self.divisor,
            self.data_format,
        )


class AvgPool3D(Layer):
    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        divisor_override: float | None = None,
        data_format: str = "NCDHW",
        name: str | None = None,
    ) -> None:
        super().__init__("avg_pool3d")
        self.ksize, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.exclusive, self.divisor = ceil_mode, exclusive, divisor_override
        self.data_format = data_format

    def forward(self, x: Tensor) -> Variable:
        return pooling.avg_pool3d(
            x,
            self.ksize,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.exclusive,
            self.divisor,
            self.data_format,
        )


class AdaptiveAvgPool1D(Layer):
    def __init__(self, output_size: Shape, name: str | None = None) -> None:
        super().__init__("adaptive_avg_pool1d")
        self.output_size = output_size

    def forward(self, input: Tensor) -> Variable:
        return pooling.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2D(Layer):
    def __init__(self, output_size: Any, data_format: str = "NCHW", name: str | None = None) -> None:
        super().__init__("adaptive_avg_pool2d")
        self._output_size, self._data_format = output_size, data_format

    def forward(self, x: Tensor) -> Variable:
        return pooling.adaptive_avg_pool2d(x, self._output_size, self._data_format)


class AdaptiveAvgPool3D(Layer):
    def __init__(self, output_size: Any, data_format: str = "NCDHW", name: str | None = None) -> None:
        super().__init__("adaptive_avg_pool3d")
        self._output_size, self._data_format = output_size, data_format

    def forward(self, x: Tensor) -> Variable:
        return pooling.adaptive_avg_pool3d(x, self._output_size, self._data_format)


class AdaptiveMaxPool1D(Layer):
    def __init__(self, output_size: Shape, return_mask: bool = False, name: str | None = None) -> None:
        super().__init__("adaptive_max_pool1d")
        self.output_size, self.return_mask = output_size, return_mask

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool1d(input, self.output_size, self.return_mask)


class AdaptiveMaxPool2D(Layer):
    def __init__(self, output_size: Any, return_mask: bool = False, name: str | None = None) -> None:
        super().__init__("adaptive_max_pool2d")
        self._output_size, self._return_mask = output_size, return_mask

    def forward(self, x: Tensor) -> Any:
        return pooling.adaptive_max_pool2d(x, self._output_size, self._return_mask)


class AdaptiveMaxPool3D(Layer):
    def __init__(self, output_size: Any, return_mask: bool = False, name: str | None = None) -> None:
        super().__init__("adaptive_max_pool3d")
        self._output_size, self._return_mask = output_size, return_mask

    def forward(self, x: Tensor) -> Any:
        return pooling.adaptive_max_pool3d(x, self._output_size, self._return_mask)


class Unfold(Layer):
    def __init__(
        self,
        kernel_sizes: Extent,
        dilations: Extent = 1,
        paddings: Extent = 0,
        strides: Extent = 1,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.kernel_sizes, self.strides, self.paddings = kernel_sizes, strides, paddings
        self.dilations = dilations

    def forward(self, input: Tensor) -> Variable:
        return pooling.unfold(input, self.kernel_sizes, self.strides, self.paddings, self.dilations)
