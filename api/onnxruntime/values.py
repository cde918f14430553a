"""`OrtValue`: a tensor on the host or on a GPU, or a sequence of tensors."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.places import HOST, Place
from oarlock.kernels.context import HostArray
from oarlock.kernels.pool import POOL
from oarlock.kernels.tensor import Tensor
from oarlock.onnx.reading import onnx
from oarlock.onnxruntime import errors, providers
from oarlock.onnxruntime.descriptions import tensor_type_name

__all__ = ["OrtValue"]

_DLPACK_CUDA = 2


def _dtype_of(element_type: Any) -> DType:
    """It is given as NumPy's type, or by its number in ONNX."""
    is_number = isinstance(element_type, int)
    dtype: DType = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type) if is_number else element_type)
    if dtype.kind in "OSU":
        raise errors.NotImplemented(f"an OrtValue holds numbers, but the element type is {dtype}")
    return dtype


class OrtValue:
    """On the host it shares the memory of the array that it is made from."""

    def __init__(self, content: Tensor | list[Any] | None) -> None:
        """A list is a sequence, and None is an empty optional."""
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: HostArray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        _dtype_of(numpy_obj.dtype)
        return on_place(np.asarray(numpy_obj, order="C"), providers.place_of(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: HostArray, /, onnx_element_type: int) -> "OrtValue":
        """The array's bits are read as that type, which must have the same size."""
        if (dtype := _dtype_of(onnx_element_type)).itemsize != data.itemsize:
            raise errors.InvalidArgument(f"an array of {data.dtype} cannot hold the bits of {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype_of(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        kind, number = data.__dlpack_device__()
        if kind != _DLPACK_CUDA:
            return cls.ortvalue_from_numpy(np.from_dlpack(data))
        context = POOL.get(place := providers.place_of("cuda", number))
        with context.activate():
            return cls(Tensor(context.adopt(data), place))

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self._content, Tensor):
            raise RuntimeError("this OrtValue does not hold a tensor")
        return self._content

    def numpy(self) -> HostArray:
        array: HostArray = self._tensor.array if self._tensor.place.is_host else self._tensor.numpy()
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def update_inplace(self, data: "HostArray | OrtValue") -> None:
        target = self._tensor.array
        source = data._tensor if isinstance(data, OrtValue) else Tensor(np.asarray(data))
        if source.dtype != target.dtype or source.array.size != target.size:
            raise RuntimeError(
                f"the OrtValue holds {target.dtype} {list(target.shape)}, "
                f"but is given {source.dtype} {source.shape()}"
            )
        context = POOL.get(place := self._tensor.place)
        array = source.array if source.place is place else on_place(source.numpy(), place)._tensor.array
        with context.activate():
            target[...] = array.reshape(target.shape)
            context.wait()

    def data_ptr(self) -> int:
        array = self._tensor.array
        return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)

    def device_name(self) -> str:
        return "cpu" if self._tensor.place.is_host else "cuda"

    def shape(self) -> list[int]:
        return self._tensor.shape()

    def element_type(self) -> int:
        return int(onnx.helper.np_dtype_to_tensor_dtype(self._tensor.dtype))

    def data_type(self) -> str:
        return tensor_type_name(self.element_type())

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._tensor.dtype.itemsize

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, Tensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False


def on_place(array: HostArray, place: Place) -> OrtValue:
    if place.is_host:
        return OrtValue(Tensor(array))
    with (context := POOL.get(place)).activate():
        value = OrtValue(Tensor(context.to_device(array), place))
        # Other threads, which have other streams, may read it at once.
        context.wait()
    return value


def at_address(place: Place, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """A view of memory that the caller owns, and must keep alive."""
    if place is not HOST:
        raise errors.NotImplemented(
            "Oarlock does not bind an address on a GPU, since it cannot tell which stream writes there; "
            "bind OrtValue.from_dlpack(tensor)"
        )
    dtype, shape = _dtype_of(element_type), tuple(shape)
    if not (size := math.prod(shape) * dtype.itemsize):
        return OrtValue(Tensor(np.empty(shape, dtype)))
    if not address or min(shape, default=0) < 0:
        raise errors.InvalidArgument(f"cannot bind the shape {list(shape)} at the address {address}")
    memory = (ctypes.c_char * size).from_address(address)
    return OrtValue(Tensor(np.frombuffer(memoryview(memory), dtype).reshape(shape)))
