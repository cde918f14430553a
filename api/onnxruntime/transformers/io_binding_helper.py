"""From the name of an input's or an output's type to a dtype."""

import importlib
from typing import Any

from oarlock.onnx.reading import DTYPES
from oarlock.onnxruntime.descriptions import tensor_type_name

__all__ = ["TypeHelper"]

_DTYPES = {tensor_type_name(number): dtype for number, dtype in DTYPES.items()}


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        if ort_type not in _DTYPES:
            raise ValueError(f"the type must be one of {list(_DTYPES)}, but it is {ort_type!r}")
        return _DTYPES[ort_type].type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        """Only a caller that uses PyTorch asks, so Oarlock does not depend on it."""
        TypeHelper.ort_type_to_numpy_type(ort_type)
        return getattr(importlib.import_module("torch"), _DTYPES[ort_type].name)
