"""From an ONNX file to its messages, and from those to arrays and dtypes."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.graph import dtypes
from oarlock.graph.dtypes import DType
from oarlock.importing.problems import MOST_RANK, ModelError
from oarlock.onnx.outline import Outline

try:
    import onnx as onnx
    from google.protobuf.message import DecodeError
except ImportError as error:
    raise ImportError("ONNX models need the onnx package; install Oarlock with its `onnx` extra") from error

TensorProto = onnx.TensorProto
DTYPES: dict[int, DType] = {
    TensorProto.BOOL: dtypes.BOOL,
    TensorProto.UINT8: dtypes.UINT8,
    TensorProto.INT8: dtypes.INT8,
    TensorProto.INT16: dtypes.INT16,
    TensorProto.INT32: dtypes.INT32,
    TensorProto.INT64: dtypes.INT64,
    TensorProto.FLOAT16: dtypes.FLOAT16,
    TensorProto.BFLOAT16: dtypes.BFLOAT16,
    TensorProto.FLOAT: dtypes.FLOAT32,
    TensorProto.DOUBLE: dtypes.FLOAT64,
}
ELEMENT_TYPES = {dtype: number for number, dtype in DTYPES.items()}


class ModelFile(NamedTuple):
    """`path` is None for a model that was passed in memory, which can have no external data."""

    proto: onnx.ModelProto
    path: Path | None = None
    # As in an `Outline`.
    weights: Mapping[int, Array] = MappingProxyType({})

    @property
    def title(self) -> str:
        return self.path.name if self.path else "the ONNX model"


def read_model(file: Path, outline: Outline) -> ModelFile:
    try:
        proto = onnx.ModelProto.FromString(outline.content)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"cannot load {file.name}: it is cut short, damaged, or not an ONNX model") from None
    return ModelFile(proto, file, outline.weights)


def dtype_of(number: int) -> DType:
    """The dtype for one of `TensorProto.DataType`."""
    if number not in DTYPES:
        if not number or number not in TensorProto.DataType.values():
            raise ValueError(f"{number} is not an element type")
        raise NotImplementedError(f"element type {TensorProto.DataType.Name(number).lower()}")
    return DTYPES[number]


def array_of(tensor: onnx.TensorProto, model_path: Path | None, lifted: Array | None = None) -> Array:
    """A new, writable array. It takes over `lifted`, which stands for the tensor's `raw_data`."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if len(shape) > MOST_RANK or min(shape, default=0) < 0:
        raise ValueError(
            f"a tensor has at most {MOST_RANK} axes and no negative size, but this has {list(shape)}"
        )
    count = math.prod(shape)
    if tensor.data_location == TensorProto.EXTERNAL:
        flat = _external(tensor, model_path, count * dtype.itemsize).view(dtype)
    elif lifted is not None or tensor.HasField("raw_data"):
        raw = np.frombuffer(tensor.raw_data, np.uint8).copy() if lifted is None else lifted
        _require_size(len(raw), count * dtype.itemsize, "bytes")
        flat = raw.view(dtype)
    else:
        _require_size(
            len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))), count, "elements"
        )
        flat = np.array(onnx.numpy_helper.to_array(tensor), dtype).reshape(-1)
    # Kernels rely on a boolean's byte being 0 or 1.
    return (flat.view(np.uint8) != 0 if dtype == dtypes.BOOL else flat).reshape(shape)


def _require_size(found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise ValueError(f"its shape needs {needed:,} {unit}, but it has {found:,}")


def _external(tensor: onnx.TensorProto, model_path: Path | None, size: int) -> Array:
    entries = {each.key: each.value for each in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        raise ValueError(f"its data is in {location!r}; load the model from its file")
    folder, file = model_path.parent.resolve(), (model_path.parent / location).resolve()
    # In a download cache the model and its data are both links into one folder of blobs.
    is_inside = file.is_relative_to(folder) or file.parent == model_path.resolve().parent
    if not is_inside or not Path(os.path.normpath(folder / location)).is_relative_to(folder):
        raise ValueError(f"its external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its external data {location!r} is missing; copy that file along with the model")
    offset = int(entries.get("offset", 0))
    _require_size(int(entries.get("length", size)), size, "bytes")
    if not 0 <= offset <= file.stat().st_size - size:
        raise ValueError(
            f"its external data {location!r} is cut short: it ends before byte {offset + size:,}"
        )
    return np.fromfile(file, np.uint8, size, offset=offset)
