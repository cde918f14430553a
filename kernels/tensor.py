"""The tensor that users see: an array with its place and its LoD. A scope holds a subclass of it."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from oarlock.graph.dtypes import DType, as_dtype
from oarlock.graph.places import HOST, Place, as_place
from oarlock.kernels.context import Array, HostArray
from oarlock.kernels.lod import Offsets, checked_offsets, covers, offsets_of_lengths
from oarlock.kernels.pool import POOL

# By `id`, the owners of the state's memory that was set or loaded, and not computed by a run.
_given: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def owner_of(array: Array) -> Any:
    """The same object for all views of an array on the host."""
    return array.base if isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray) else array


def was_given(array: Array) -> bool:
    return id(owner_of(array)) in _given


def as_given(array: Array) -> Array:
    """Returns the array, which `was_given` from now on."""
    owner = owner_of(array)
    _given[id(owner)] = owner
    return array


class Tensor:
    """An array, its place and its LoD, if it has one. `numpy.array(tensor)` gives a copy on the host."""

    # The LoD. Its levels are consistent and never modified. Whether it covers the rows is checked on feeding.
    offsets: Offsets = ()
    # Raises if the run that returned this tensor has failed on the device since.
    raise_pending: Callable[[], None] | None = None

    def __init__(self, array: Array | None = None, place: Place = HOST) -> None:
        # None until it has a value.
        self.array: Array = array
        self.place = place

    def reading(self) -> AbstractContextManager[None]:
        """Inside the `with` block, no other thread writes this tensor."""
        return nullcontext()

    def _described(self) -> Any:
        """Something with the array's `shape` and `dtype`, or None if it has no value."""
        return self.array

    def _read(self) -> Array:
        """The array, to be read inside `reading` and not kept."""
        return self.array

    def _replace(self, array: Array, place: Place) -> None:
        """The last step of `set`. Nobody else has the array."""
        self.array, self.place = array, place

    def set(self, array: Any, place: Place | str | None = None) -> None:
        """Holds a copy of `array`. Python numbers and lists take the dtype that the tensor has."""
        target = self.place if place is None else as_place(place)
        context = POOL.get(target)
        with context.activate(), array.reading() if isinstance(array, Tensor) else nullcontext():
            there = (
                None if target.is_host else context.adopt(array.array if isinstance(array, Tensor) else array)
            )
            typed = not self._is_initialized() or hasattr(array, "dtype") or isinstance(array, Tensor)
            copy = (
                np.array(array, None if typed else self.dtype, order="C")
                if there is None
                else there.copy(order="C")
            )
        as_dtype(copy.dtype)
        is_there = there is not None or target.is_host
        self._replace(context.aligned(copy) if is_there else context.to_device(copy), target)

    def _require_value(self) -> None:
        if not self._is_initialized():
            raise RuntimeError("the tensor holds nothing yet; run the startup program, or call set()")

    def _is_initialized(self) -> bool:
        return self._described() is not None

    def shape(self) -> list[int]:
        self._require_value()
        return list(self._described().shape)

    # Scripts use this private name of Paddle's to zero a metric's counts.
    _get_dims = shape

    @property
    def dtype(self) -> DType:
        self._require_value()
        dtype: DType = np.dtype(self._described().dtype)
        return dtype

    def lod(self) -> list[list[int]]:
        """For each level, the offsets at which its sequences begin, and then their end."""
        return [level.tolist() for level in self.offsets]

    def set_lod(self, lod: Any) -> None:
        self.offsets = checked_offsets(lod)

    def recursive_sequence_lengths(self) -> list[list[int]]:
        return [np.diff(level).tolist() for level in self.offsets]

    def set_recursive_sequence_lengths(self, recursive_sequence_lengths: Any) -> None:
        self.offsets = offsets_of_lengths(recursive_sequence_lengths)

    def has_valid_recursive_sequence_lengths(self) -> bool:
        return covers(self.offsets, self._described().shape if self._is_initialized() else ())

    def numpy(self) -> HostArray:
        if self.raise_pending is not None:
            self.raise_pending()
        with self.reading():
            self._require_value()
            return POOL.get(self.place).to_host(self._read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a Tensor is read by copying it, since a later run may update it in place")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.array, self.place), {"offsets": self.offsets}

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the memory. What a scope holds is updated in place by later runs."""
        self._require_value()
        # CuPy makes the consumer's stream wait for the current one, which must be the one that wrote this.
        with POOL.get(self.place).activate():
            return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        self._require_value()
        return self.array.__dlpack_device__()

    def __repr__(self) -> str:
        if not self._is_initialized():
            return "Tensor()"
        lod = f" LoD {len(self.offsets)}" if self.offsets else ""
        return f"Tensor({self.dtype}{self.shape()}{lod} on {self.place})"
