"""Describing an input without declaring it."""

from collections.abc import Sequence
from typing import Any, Self, SupportsIndex

from oarlock.arguments import Array, as_integer, as_sequence
from oarlock.graph.dtypes import as_dtype
from oarlock.graph.program import Variable

__all__ = ["InputSpec"]


class InputSpec:
    """A shape with -1 for each open size, a dtype and a name, which a script passes on to `static.data`."""

    def __init__(
        self,
        shape: Sequence[SupportsIndex | None],
        dtype: Any = "float32",
        name: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        self.shape = tuple(-1 if size is None else as_integer(size, "a size") for size in as_sequence(shape))
        if any(size < -1 for size in self.shape):
            raise ValueError(f"a size must be 0 or more, or None or -1 if unknown, but the shape is {shape}")
        self.dtype, self.name, self.stop_gradient = as_dtype(dtype), name, stop_gradient

    @classmethod
    def from_tensor(cls, tensor: Variable, name: str | None = None) -> Self:
        return cls(tensor.shape, tensor.dtype, name or tensor.name)

    @classmethod
    def from_numpy(cls, ndarray: Array, name: str | None = None) -> Self:
        return cls(ndarray.shape, ndarray.dtype, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InputSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"InputSpec({', '.join(f'{key}={value}' for key, value in vars(self).items())})"
