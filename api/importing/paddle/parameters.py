"""A .pdiparams file: tensors back to back, with no names, in the order of their sorted names."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.dtypes import BOOL, as_dtype
from oarlock.importing.paddle.messages import parse, tensor_type
from oarlock.importing.paddle.nodes import Declared, Source
from oarlock.importing.problems import ModelError, blaming


def read_parameters(path: Path, weights: Sequence[Source]) -> dict[str, Array]:
    """New, writable arrays. Nothing is allocated that the file does not hold."""
    if not path.is_file():
        if weights:
            raise ModelError(f"its parameters are missing: there is no file {path}")
        return {}
    types = {each.name: each.type for each in weights}
    if len(types) < len(weights):
        raise ModelError("two of its parameters have the same name")
    arrays = {}
    with path.open("rb") as file:
        reader = _Reader(file)
        for name in sorted(types):
            with blaming(f"parameter {name!r} in {path.name}"):
                arrays[name] = reader.tensor(types[name])
    if reader.left:
        raise ModelError(
            f"{path.name} has {reader.left:,} bytes left over after the model's {len(arrays)} parameters, "
            "so it is damaged or belongs to another model"
        )
    return arrays


def read_tensors(path: Path) -> list[Array]:
    """All the tensors of a file, whatever their types."""
    with path.open("rb") as file, blaming(path.name):
        reader, arrays = _Reader(file), []
        while reader.left:
            arrays.append(reader.tensor(None))
    return arrays


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.left = file, os.fstat(file.fileno()).st_size

    def _bytes(self, count: int) -> Array:
        if count > self.left or len(data := np.fromfile(self._file, np.uint8, count)) < count:
            raise ValueError(f"the file is cut short: {count:,} more bytes are due, and {self.left:,} left")
        self.left -= count
        return data

    def _number(self, width: int) -> int:
        return int.from_bytes(self._bytes(width).tobytes(), "little")

    def tensor(self, expected: Declared | None) -> Array:
        version, lod_levels, second_version = self._number(4), self._number(8), self._number(4)
        if version or lod_levels or second_version:
            raise ValueError(
                "it does not start as a plain tensor does, so the file is damaged or not Paddle's"
            )
        found = tensor_type(parse("Tensor", self._bytes(self._number(4)).tobytes()))
        expected = expected or found
        fits = len(found.shape) == len(expected.shape) and all(
            size >= 0 and wanted in (size, -1)
            for size, wanted in zip(found.shape, expected.shape, strict=True)
        )
        if not fits or found.dtype != expected.dtype:
            raise ValueError(
                f"it is {found.dtype}{list(found.shape)}, "
                f"but the model declares {expected.dtype}{list(expected.shape)}"
            )
        dtype = as_dtype(found.dtype)
        data = self._bytes(math.prod(found.shape) * dtype.itemsize)
        # Kernels rely on a boolean's byte being 0 or 1.
        return (data != 0 if dtype == BOOL else data.view(dtype)).reshape(found.shape)
