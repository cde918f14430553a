"""A model's file, kept for later imports without a second copy of its weights."""

from collections.abc import Iterable

import numpy as np

from oarlock.arguments import Array
from oarlock.kernels.tensor import Tensor
from oarlock.onnx.reading import ModelFile


class KeptFile:
    """A scope frees a weight's plain array once it is packed, which it cannot do while the file holds it."""

    def __init__(self, file: ModelFile, weights: Iterable[tuple[Array, Tensor]]) -> None:
        """`weights` are the arrays that the import gave to a scope, each with the tensor that took it."""
        tensors = {_extent(array): tensor for array, tensor in weights}
        self._tensors = {
            position: tensors[_extent(raw)]
            for position, raw in file.detached.items()
            if _extent(raw) in tensors
        }
        others = {position: raw for position, raw in file.detached.items() if position not in self._tensors}
        self._file, self.graph = file._replace(detached=others, serialized=None), file.proto.graph

    def restored(self) -> ModelFile:
        """The file, with temporary copies of the scope's weights."""
        copies = {position: each.numpy().ravel().view(np.uint8) for position, each in self._tensors.items()}
        return self._file._replace(detached={**self._file.detached, **copies})


def _extent(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes
