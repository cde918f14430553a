"""Imported programs kept on disk, so that a new process need not build their ops again.

An entry holds no weights or large literals. It records which tensor of the file each one is, and every load
reads them from the file. The key covers the whole file except the data of its detached weights, so a program
whose structure depends on such a weight is never stored.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.framework import get_default_dtype
from oarlock.graph import builder
from oarlock.graph.files import pickling
from oarlock.importing.loading import ReadModel
from oarlock.kernels import disk_cache
from oarlock.onnx.reading import ModelFile, onnx, stored_array_of

# Hashing more than this takes as long as building the ops.
_MOST_HASHED_BYTES = 64 * 2**20
# Arrays up to this size are stored in the entry itself.
_MOST_INLINE_BYTES = 256


class _Reference(NamedTuple):
    """An array of the program that has the elements of the tensor at `position` in `_tensors`."""

    position: int
    shape: tuple[int, ...]
    is_writeable: bool

    def read(self, file: ModelFile, tensors: Sequence[onnx.TensorProto]) -> Array:
        array = stored_array_of(tensors[self.position], file.path, file.detached.get(self.position))
        array = array.reshape(self.shape)
        array.flags.writeable = self.is_writeable
        return array


def cached_import(
    file: ModelFile,
    shapes: Mapping[str, Sequence[int | None]],
    make: Callable[[], tuple[ReadModel, list[Array]]],
) -> ReadModel:
    """The model that `make` imports. `make` also returns the weights whose values shaped the program."""
    if (entry := _entry_for(file, shapes)) is None:
        return make()[0]
    tensors = _tensors(file.proto)
    if (stored := disk_cache.read(entry)) is not None:
        references, pickled = pickling.from_bytes(stored)
        found: ReadModel = pickling.from_bytes(pickled, [each.read(file, tensors) for each in references])
        return found
    model, built_in = make()
    if (
        sum(len(block.ops) for block in model.program.blocks) >= disk_cache.FEWEST_OPS
        # The key covers neither external data nor detached weights, so both can change under it.
        and not any(each.data_location == onnx.TensorProto.EXTERNAL for each in tensors)
        and _detached_by_address(file).keys().isdisjoint(each.ctypes.data for each in built_in)
    ):
        _store(entry, model, file, tensors)
    return model


def _entry_for(file: ModelFile, shapes: Mapping[str, Sequence[int | None]]) -> Path | None:
    if file.serialized is None or len(file.serialized) > _MOST_HASHED_BYTES:
        return None
    # The version of onnx counts because some ops are built from the definitions in that package.
    settings = (onnx.__version__, get_default_dtype(), builder.stops_gradient())
    sizes = sorted((position, len(raw)) for position, raw in file.detached.items())
    key = pickling.fingerprint(
        (hashlib.sha256(file.serialized).digest(), sizes, file.title, shapes, settings)
    )
    return None if key is None else disk_cache.entry_for(disk_cache.MODELS, key)


def _tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Every tensor that an import can read. The main graph's initializers come first, in their order."""

    def in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
        yield from graph.initializer
        yield from in_attributes(each for node in graph.node for each in node.attribute)

    def in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in attributes:
            if attribute.type == onnx.AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == onnx.AttributeProto.GRAPH:
                yield from in_graph(attribute.g)

    tensors = list(in_graph(model.graph))
    for function in model.functions:
        tensors += in_attributes(function.attribute_proto)
        tensors += in_attributes(each for node in function.node for each in node.attribute)
    return tensors


def _store(entry: Path, model: ReadModel, file: ModelFile, tensors: Sequence[onnx.TensorProto]) -> None:
    operators = (operator for block in model.program.blocks for operator in block.ops)
    attributes = (each for operator in operators for each in operator.attributes.values())
    values = (*model.weights.values(), *attributes)
    arrays = [each for each in values if type(each) is np.ndarray and each.nbytes > _MOST_INLINE_BYTES]
    if (references := _references(arrays, file, tensors)) is None:
        return
    pickled = pickling.to_bytes(model, arrays)
    if stored := pickled and pickling.to_bytes((references, pickled)):
        disk_cache.write(disk_cache.MODELS, entry, stored)


def _references(
    arrays: Sequence[Array], file: ModelFile, tensors: Sequence[onnx.TensorProto]
) -> list[_Reference] | None:
    """None if one of the arrays is not a tensor of the file, because the import computed it.

    A detached weight is recognized by its address: two that are equal here may differ in another file with
    the same key. Other arrays may be copies, and are recognized by their content, which the key covers.
    """
    by_address, by_content = _detached_by_address(file), {}
    for position, tensor in enumerate(tensors):
        if position not in file.detached:
            # The model may hold an unreadable tensor that it never uses.
            with contextlib.suppress(ValueError, NotImplementedError):
                by_content[_content_key(stored_array_of(tensor, file.path))] = position
    references = []
    for array in arrays:
        address = array.ctypes.data
        found = by_address[address] if address in by_address else by_content.get(_content_key(array))
        if found is None:
            return None
        references.append(_Reference(found, array.shape, array.flags.writeable))
    return references


def _detached_by_address(file: ModelFile) -> dict[int, int]:
    return {raw.ctypes.data: position for position, raw in file.detached.items()}


def _content_key(array: Array) -> tuple[object, bytes]:
    return array.dtype, hashlib.sha256(array.ravel().view(np.uint8).data).digest()
