"""From an ONNX file to its messages, and from those to arrays and dtypes."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.graph import dtypes
from oarlock.graph.dtypes import DType
from oarlock.graph.files.container import refusing
from oarlock.importing.problems import MOST_RANK, ModelError
from oarlock.kernels.aligned_memory import aligned_bytes, read_aligned

try:
    import onnx as onnx
    from google.protobuf.message import DecodeError

    from oarlock.onnx.file_map import keep_map, read_by_map
except ImportError as error:
    raise ImportError("ONNX models need the onnx package; install Oarlock with its `onnx` extra") from error

TensorProto = onnx.TensorProto
DTYPES: dict[int, DType] = {
    TensorProto.BOOL: dtypes.BOOL,
    TensorProto.UINT8: dtypes.UINT8,
    TensorProto.UINT16: dtypes.UINT16,
    TensorProto.UINT32: dtypes.UINT32,
    TensorProto.UINT64: dtypes.UINT64,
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
# Whether each 4-bit integer type is signed. No dtype stands for them: two elements share a uint8.
FOUR_BIT_TYPES = {TensorProto.INT4: True, TensorProto.UINT4: False}
# The fewest axes that a weight of each type has. A vector of bytes is a zero point, not a weight.
_WEIGHT_RANKS = {ELEMENT_TYPES[dtype]: 1 for dtype in dtypes.FLOATS} | {
    ELEMENT_TYPES[dtype]: 2 for dtype in dtypes.BYTES
}
_WEIGHT_RANKS |= dict.fromkeys(FOUR_BIT_TYPES, 2)
# A protocol buffer cannot be longer.
_MOST_FILE_BYTES = 2**31 - 1
_LEAST_DETACHED_BYTES = 16 * 1024


class ModelFile(NamedTuple):
    """A parsed model. One that was passed in memory has no `path`, and cannot have external data."""

    proto: onnx.ModelProto
    path: Path | None = None
    # The `raw_data` of the main graph's large float initializers, by their positions. `proto` lacks it.
    detached: Mapping[int, Array] = MappingProxyType({})
    # `proto` as bytes, which the disk cache hashes.
    serialized: bytes | None = None

    @property
    def title(self) -> str:
        return _title(self.path)


def _title(path: Path | None) -> str:
    return path.name if path else "the ONNX model"


def read_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> ModelFile:
    """Parses the model, and moves its large weights out of the message into arrays that a scope can keep.

    The result shares nothing with `source`, which its owner may change afterwards.
    """
    if isinstance(source, onnx.ModelProto):
        return _parsed(source.SerializeToString, None)
    if isinstance(source, bytes | bytearray | memoryview):
        return _parsed(lambda: bytes(source), None)
    if (path := Path(source)).stat().st_size > _MOST_FILE_BYTES:
        raise ModelError(
            f"cannot load {path.name}: an ONNX file is under 2 GiB, with any more as external data"
        )
    # A later import reads external data again, perhaps from another working directory.
    path = path.absolute()
    if (found := read_by_map(path)) is not None:
        return ModelFile(found[0], path, found[1], found[0].SerializeToString())
    return _parsed(path.read_bytes, path)


def _parsed(read: Callable[[], bytes], path: Path | None) -> ModelFile:
    """It takes a function, so that it holds the only reference to the bytes."""
    serialized = read()
    try:
        proto = onnx.ModelProto.FromString(serialized)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(
            f"cannot load {_title(path)}: it is cut short, damaged, or not an ONNX model"
        ) from None
    if not (weights := _large_weights(proto.graph)):
        return ModelFile(proto, path, {}, serialized)
    # Dropping the file's bytes first keeps the peak at two copies of the weights.
    del serialized
    detached = {position: _detach(proto.graph.initializer[position]) for position in weights}
    # A message frees the memory of a cleared field only when it is itself freed, so a new one replaces it.
    serialized = proto.SerializeToString()
    proto = onnx.ModelProto.FromString(serialized)
    if path is not None:
        keep_map(path, proto, detached)
    return ModelFile(proto, path, detached, serialized)


def is_weight(tensor: onnx.TensorProto) -> bool:
    """Whether an initializer of the main graph becomes state.

    The others are constants, whose values may shape the program.
    """
    return len(tensor.dims) >= _WEIGHT_RANKS.get(tensor.data_type, math.inf)


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    count: int = math.prod(tensor.dims[:MOST_RANK])
    return (
        (count + 1) // 2 if tensor.data_type in FOUR_BIT_TYPES else count * DTYPES[tensor.data_type].itemsize
    )


def _large_weights(graph: onnx.GraphProto) -> list[int]:
    """Their positions, largest first, because `_detach` briefly needs an extra copy of its tensor."""
    sizes = {
        position: _stored_bytes(tensor)
        for position, tensor in enumerate(graph.initializer)
        if tensor.HasField("raw_data") and is_weight(tensor)
    }
    large = (position for position, size in sizes.items() if size >= _LEAST_DETACHED_BYTES)
    return sorted(large, key=sizes.__getitem__, reverse=True)


def _detach(tensor: onnx.TensorProto) -> Array:
    raw = np.frombuffer(tensor.raw_data, np.uint8)
    tensor.ClearField("raw_data")
    memory = aligned_bytes(len(raw))
    memory[:] = raw
    return memory


def read_weights(path: Path) -> dict[str, Array]:
    """The initializers and the values of `Constant` nodes, by name. The model's ops need not be supported."""
    file = read_model(path)
    graph = file.proto.graph
    tensors = [
        (each.name, each, file.detached.get(position)) for position, each in enumerate(graph.initializer)
    ]
    with refusing(path):
        if len({name for name, _, _ in tensors}) < len(tensors):
            raise ValueError("two of its initializers have the same name")
        tensors += [
            (node.output[0], attribute.t, None)
            for node in graph.node
            for attribute in node.attribute
            if (node.op_type, attribute.name) == ("Constant", "value")
        ]
        return {
            name: array_of(tensor, path, detached)
            for name, tensor, detached in tensors
            if tensor.data_type in DTYPES
        }


def dtype_of(number: int) -> DType:
    """The dtype for one of `TensorProto.DataType`."""
    if number not in DTYPES:
        if not number or number not in TensorProto.DataType.values():
            raise ValueError(f"{number} is not an element type")
        raise NotImplementedError(f"element type {TensorProto.DataType.Name(number).lower()}")
    return DTYPES[number]


def array_of(tensor: onnx.TensorProto, model_path: Path | None, detached: Array | None = None) -> Array:
    """A writable array. If the tensor's `raw_data` is `detached`, the array is a view of that."""
    dtype, shape = dtype_of(tensor.data_type), _shape_of(tensor)
    flat = _elements(tensor, dtype, math.prod(shape), model_path, detached)
    # Kernels rely on a boolean's byte being 0 or 1.
    return (flat.view(np.uint8) != 0 if dtype == dtypes.BOOL else flat).reshape(shape)


def stored_array_of(
    tensor: onnx.TensorProto, model_path: Path | None, detached: Array | None = None
) -> Array:
    """`array_of`, which also takes 4-bit integers. Each row of those becomes bytes that hold two each."""
    if tensor.data_type not in FOUR_BIT_TYPES:
        return array_of(tensor, model_path, detached)
    *outer, width = shape = _shape_of(tensor) or (1,)
    flat = _elements(tensor, dtypes.UINT8, _stored_bytes(tensor), model_path, detached)
    if width % 2 == 0:
        return flat.reshape(*outer, width // 2)
    numbers = np.zeros((*outer, width + 1), np.uint8)
    numbers[..., :width] = np.stack([flat & 15, flat >> 4], -1).ravel()[: math.prod(shape)].reshape(shape)
    return numbers[..., ::2] | numbers[..., 1::2] << 4


def _shape_of(tensor: onnx.TensorProto) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    if len(shape) > MOST_RANK or min(shape, default=0) < 0:
        raise ValueError(
            f"a tensor has at most {MOST_RANK} axes and no negative size, but this has {list(shape)}"
        )
    return shape


def _elements(
    tensor: onnx.TensorProto, dtype: DType, count: int, model_path: Path | None, detached: Array | None
) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        flat = _external(tensor, model_path, count * dtype.itemsize).view(dtype)
    elif detached is not None or tensor.HasField("raw_data"):
        raw = np.frombuffer(tensor.raw_data, np.uint8).copy() if detached is None else detached
        _require_size(len(raw), count * dtype.itemsize, "bytes")
        flat = raw.view(dtype)
    else:
        _require_size(
            len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))), count, "elements"
        )
        is_packed = tensor.data_type in FOUR_BIT_TYPES
        listed = np.array(tensor.int32_data) if is_packed else onnx.numpy_helper.to_array(tensor)
        flat = np.array(listed, dtype).reshape(-1)
    return flat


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
    if 0 <= offset <= file.stat().st_size - size:
        with file.open("rb") as opened, contextlib.suppress(EOFError):
            opened.seek(offset)
            return read_aligned(opened, size)
    raise ValueError(f"its external data {location!r} is cut short: it ends before byte {offset + size:,}")
