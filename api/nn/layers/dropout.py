"""Dropout, as layers. Each reads `training` when it is called."""

from oarlock.arguments import Axes, Tensor
from oarlock.graph.program import Variable
from oarlock.nn.functional.dropping import alpha_dropout, dropout, dropout2d, dropout3d
from oarlock.nn.layer import Layer

__all__ = ["AlphaDropout", "Dropout", "Dropout2D", "Dropout3D"]


class Dropout(Layer):
    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        axis: Axes | None = None,
        mode: str = "upscale_in_train",
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.p, self.inplace, self.axis, self.mode = p, inplace, axis, mode

    def forward(self, input: Tensor) -> Variable:
        return dropout(input, self.p, self.axis, self.training, self.inplace, self.mode)


class Dropout2D(Layer):
    def __init__(self, p: float = 0.5, data_format: str = "NCHW", name: str | None = None) -> None:
        super().__init__("dropout2d")
        self.p, self.data_format = p, data_format

    def forward(self, input: Tensor) -> Variable:
        return dropout2d(input, self.p, self.training, self.data_format)


class Dropout3D(Layer):
    def __init__(self, p: float = 0.5, data_format: str = "NCDHW", name: str | None = None) -> None:
        super().__init__("dropout3d")
        self.p, self.data_format = p, data_format

    def forward(self, input: Tensor) -> Variable:
        return dropout3d(input, self.p, self.training, self.data_format)


class AlphaDropout(Layer):
    def __init__(self, p: float = 0.5, name: str | None = None) -> None:
        super().__init__()
        self.p = p

    def forward(self, input: Tensor) -> Variable:
        return alpha_dropout(input, self.p, self.training)
