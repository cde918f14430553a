"""The value of a scope's tensor, held as a plain array, in a kernel's packed form, or as both.

A weight that is only multiplied or convolved gives up its plain array once it is packed, so that it is held
once. Packing only moves elements, so a reader gets the exact original back.

Runs that hold the scope's lock as readers pack and pin at the same time, and so do the scopes of predictor
clones, which share their weights. No lock is needed for that: each change is one assignment, and adds a form
before it drops another. So neither a signal handler nor a forked child can find the value missing.
"""

from collections.abc import Callable
from typing import TypeAlias

from oarlock.kernels.aligned_memory import aligned_array, note_freed
from oarlock.kernels.compiler import PackedLayout
from oarlock.kernels.context import Array
from oarlock.kernels.tensor import as_given, was_given

# The steps of a packing, in the order in which they are made.
Layouts: TypeAlias = tuple[PackedLayout, ...]


class StoredArray:
    """A tensor gets a new one with each new array, and keeps it through updates in place."""

    __slots__ = ("_packed", "_pinned", "_unpinned", "_was_given", "dtype", "is_lent", "shape")

    def __init__(self, array: Array) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        # Whether its memory was shared through DLPack, so that someone else may write it at any time.
        self.is_lent = False
        self._unpinned: Array | None = array
        # The first item is the pinned array. If threads race to add one, they all take that of the winner.
        self._pinned: list[Array] = []
        self._packed: dict[Layouts, Array] = {}
        self._was_given = False

    def pinned(self) -> Array:
        """The plain array, which is the same one from now on. So it may be kept, or updated in place."""
        if not self._pinned:
            self._pinned.append(self.read())
            del self._pinned[1:]
            self._unpinned = None
        return self._pinned[0]

    def read(self) -> Array:
        """The plain array or a temporary copy of it, which the caller must not write."""
        # In this order one form is always found, whatever other threads do in between.
        unpinned, packed, pinned = self._unpinned, list(self._packed.items()), self._pinned
        if pinned:
            return pinned[0]
        if unpinned is not None:
            return unpinned
        layouts, array = packed[0]
        for layout in reversed(layouts):
            count, source = layout.element_count, array
            array = aligned_array((count,), self.dtype, count * self.dtype.itemsize)
            layout.unpack(source, array)
        array = array.reshape(self.shape)
        return as_given(array) if self._was_given else array

    def packed(self, layouts: Layouts, pack: Callable[[Array], Array]) -> Array:
        """Its form after those steps. If it has none, `pack` makes one from the plain array."""
        # If the array is updated while it is being packed, the result goes into a table that was dropped.
        forms = self._packed
        if self.is_lent:
            return pack(self.read())
        if (found := forms.get(layouts)) is None:
            found = forms.setdefault(layouts, pack(self.read()))
        if (unpinned := self._unpinned) is not None:
            self._was_given, self._unpinned = was_given(unpinned), None
            size = unpinned.nbytes
            del unpinned
            note_freed(size)
        return found

    def forget_packed(self) -> None:
        """Leaves only the pinned array, for when that is written."""
        self.pinned()
        self._packed = {}
