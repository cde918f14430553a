"""The handles through which a predictor's inputs are set and its outputs read."""

import enum
from typing import Any

import numpy as np

from oarlock.arguments import Array, as_integers
from oarlock.executor.planner.names import check_feed_shape
from oarlock.executor.runtime.feeds import host_feed
from oarlock.graph.program import Variable
from oarlock.kernels.lod import Offsets, checked_offsets
from oarlock.kernels.tensor import Tensor as LoDTensor

__all__ = ["DataType", "Tensor", "get_num_bytes_of_data_type"]


class DataType(enum.Enum):
    BFLOAT16 = "bfloat16"
    BOOL = "bool"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"


def get_num_bytes_of_data_type(dtype: DataType) -> int:
    return np.dtype(dtype.value).itemsize


class Tensor:
    """One input or output of a predictor. It stays valid from run to run."""

    def __init__(self, variable: Variable, is_input: bool) -> None:
        self._variable, self._is_input = variable, is_input
        self._array: Array | None = None
        self._offsets: Offsets = ()
        self._shape = list(variable.shape)

    def reshape(self, shape: Any) -> None:
        """Announces the next array's shape. It is not needed, as an array brings its own."""
        self._require_input("reshape")
        sizes = as_integers(shape, "each size")
        check_feed_shape(self._variable, sizes)
        if self._array is not None and self._array.shape != sizes:
            self._array = self._array.reshape(sizes) if self._array.size == np.prod(sizes) else None
        self._shape = list(sizes)

    def copy_from_cpu(self, data: Any) -> None:
        self._require_input("copy_from_cpu")
        self._hold(host_feed(self._variable, data).copy(), self._offsets)

    def share_external_data(self, data: Any) -> None:
        """Runs read a row-major array, or a tensor on the host, where it is. So they see later changes."""
        self._require_input("share_external_data")
        self._hold(host_feed(self._variable, data), data.offsets if isinstance(data, LoDTensor) else ())

    def copy_to_cpu(self) -> Array:
        return self._held().copy()

    def shape(self) -> list[int]:
        """Until it holds an array, a size that varies is -1."""
        return list(self._shape)

    def type(self) -> DataType:
        return DataType(self._variable.dtype.name)

    def lod(self) -> list[list[int]]:
        return [level.tolist() for level in self._offsets]

    def set_lod(self, lod: Any) -> None:
        self._require_input("set_lod")
        self._offsets = checked_offsets(lod)

    def _require_input(self, method: str) -> None:
        if not self._is_input:
            raise RuntimeError(f"{method} is for inputs, and {self._variable.name!r} is an output")

    def _hold(self, array: Array, offsets: Offsets) -> None:
        self._array, self._offsets, self._shape = array, offsets, list(array.shape)

    def _held(self) -> Array:
        if self._array is None:
            kind, way = ("input", "copy_from_cpu") if self._is_input else ("output", "the predictor's run")
            raise RuntimeError(f"{kind} {self._variable.name!r} holds nothing yet; call {way} first")
        return self._array

    def _as_feed(self) -> Array | LoDTensor:
        if not self._offsets:
            return self._held()
        tensor = LoDTensor(self._held())
        tensor.offsets = self._offsets
        return tensor
