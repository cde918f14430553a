"""The input functions at fluid's top level. Unlike their namesakes in `layers`, they take shapes as given."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from oarlock import static, tensor
from oarlock.arguments import Size, Tensor, as_size, as_variable
from oarlock.graph.dtypes import FLOAT32, INT64, INTEGERS
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.static.sequences import embedding

__all__ = ["data", "embedding", "one_hot"]


def data(
    name: str, shape: Sequence[SupportsIndex | None], dtype: Any = "float32", lod_level: int = 0
) -> Variable:
    return static.data(name, shape, dtype, lod_level)


def one_hot(input: Tensor, depth: Size, allow_out_of_range: bool = False) -> Variable:
    """float32, with a new last axis. An id that is allowed to be out of range gives a row of zeros."""
    ids, classes = as_variable(input), as_size(depth, "depth")
    if isinstance(classes, int) and classes < 1:
        raise ValueError(f"depth must be at least 1, but it is {classes}")
    if allow_out_of_range and ids.dtype in INTEGERS:
        return (tensor.unsqueeze(ids, -1) == tensor.arange(classes, dtype=INT64)).astype(FLOAT32)
    return functional.one_hot(ids, classes)
