"""The tensor that a scope holds, and that a run returns with `return_numpy=False`."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from oarlock.graph.dtypes import DType, as_dtype
from oarlock.graph.initialization import now
from oarlock.graph.places import HOST, Place, as_place
from oarlock.kernels.context import Array, HostArray
from oarlock.kernels.cpu.runtime.memory import on_cache_line
from oarlock.kernels.lod import Offsets, checked_offsets, covers, offsets_of_lengths
from oarlock.kernels.pool import POOL
from oarlock.kernels.turns import Claim, turn
from oarlock.kernels.versions import CHANGES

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

    # Always sound in itself, and never written. Whether it covers the rows is checked when it is fed.
    offsets: Offsets = ()
    # Of a scope's tensor: what its readers and writers take turns for.
    state_key: Hashable = None
    # When the user last set or loaded it.
    given_at = -1
    # For state: the number of its last write. Updates in place count only once something `is_watched`.
    version = -1
    is_watched = False
    # Whether the plans that update it have been told so.
    is_known_to_be_watched = False
    # Raises if the run that returned this tensor has failed on the device since.
    raise_pending: Callable[[], None] | None = None

    def __init__(self, array: Array | None = None, place: Place = HOST) -> None:
        self.hold(array, place)

    @property
    def is_state(self) -> bool:
        """Runs update a scope's tensors in place, so one of those is copied when it is fed."""
        return self.state_key is not None

    def between_steps(self, writing: bool = False) -> AbstractContextManager[None]:
        """Inside the `with` block, no other thread's run is halfway through updating this tensor."""
        keys = frozenset([self.state_key])
        return turn(Claim(keys, keys if writing else frozenset())) if self.is_state else nullcontext()

    def hold(self, array: Array | None, place: Place) -> None:
        """Takes a row-major array that nobody else will write."""
        self.array = array
        self.place = place
        # All that a run checks, as one value to compare.
        self.signature = None if array is None else (array.shape, array.dtype, place)
        # Whoever has its memory may write it at any time.
        self.is_lent = False
        if self.is_state:
            # In this order, so that no snapshot outlives this call with the old version.
            self.version = CHANGES.next_number()
            CHANGES.rebound()

    def give(self, array: Array, place: Place) -> None:
        """`hold`, for a value that comes from the user and not from a run."""
        self.hold(as_given(array) if self.is_state else array, place)
        self.given_at = now()

    def set(self, array: Any, place: Place | str | None = None) -> None:
        """Holds a copy of `array`. Python numbers and lists take the dtype that the tensor has."""
        target = self.place if place is None else as_place(place)
        context = POOL.get(target)
        with context.activate(), array.between_steps() if isinstance(array, Tensor) else nullcontext():
            there = (
                None if target.is_host else context.adopt(array.array if isinstance(array, Tensor) else array)
            )
            typed = self.array is None or hasattr(array, "dtype") or isinstance(array, Tensor)
            copy = (
                np.array(array, None if typed else self.dtype, order="C")
                if there is None
                else there.copy(order="C")
            )
        as_dtype(copy.dtype)
        copy = on_cache_line(copy) if target.is_host else copy
        copy = context.to_device(copy) if there is None and not target.is_host else copy
        with self.between_steps(writing=True):
            self.give(copy, target)

    def move_to(self, place: Place) -> None:
        if place is not self.place:
            on_host = self.copy_to_host()
            moved = on_host if place.is_host else POOL.get(place).to_device(on_host)
            self.hold(as_given(moved) if was_given(self.array) else moved, place)

    def _held(self) -> Array:
        if self.array is None:
            raise RuntimeError("the tensor holds nothing yet; run the startup program, or call set()")
        return self.array

    def _is_initialized(self) -> bool:
        return self.array is not None

    def shape(self) -> list[int]:
        return list(self._held().shape)

    # Scripts use this private name of Paddle's to zero a metric's counts.
    _get_dims = shape

    @property
    def dtype(self) -> DType:
        dtype: DType = np.dtype(self._held().dtype)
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
        return covers(self.offsets, () if self.array is None else self.array.shape)

    def numpy(self) -> HostArray:
        with self.between_steps():
            return self.copy_to_host()

    def copy_to_host(self) -> HostArray:
        """`numpy`, for callers that have a turn already, or that hold a lock and so must not wait for one."""
        if self.raise_pending is not None:
            self.raise_pending()
        return POOL.get(self.place).to_host(self._held())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a Tensor is read by copying it, since a later run may update it in place")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy belongs to no scope."""
        if self.array is None or not self.is_state:
            return Tensor, (self.array, self.place), {"offsets": self.offsets}
        with self.between_steps(), POOL.get(self.place).activate():
            return Tensor, (self.array.copy(), self.place), {"offsets": self.offsets}

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the memory. What a scope holds is updated in place by later runs."""
        if self.is_state and not self.is_lent:
            self.is_lent = True
            CHANGES.rebound()
        # CuPy makes the consumer's stream wait for the current one, which must be the one that wrote this.
        with POOL.get(self.place).activate():
            return self._held().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._held().__dlpack_device__()

    def __repr__(self) -> str:
        if self.array is None:
            return "Tensor()"
        lod = f" LoD {len(self.offsets)}" if self.offsets else ""
        return f"Tensor({self.dtype}{self.shape()}{lod} on {self.place})"
