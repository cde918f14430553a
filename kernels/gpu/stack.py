"""The offsets of a routine's buffers in the arena, which are the first of a bind's values."""

from collections.abc import Callable

from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import SizeValues
from oarlock.kernels import arena

# The first values are a 0 and the offset of the scratch memory, which lies above the arena's buffers.
ZERO, SCRATCH = 0, 1


class Stack:
    """The order of some buffers in the arena, which gives their offsets for any sizes."""

    def __init__(
        self, lifetimes: arena.Lifetimes, offsets: dict[Buffer, int], lengths: dict[Buffer, int]
    ) -> None:
        self._lifetimes, self._offsets, self._lengths = lifetimes, offsets, lengths
        # Those of the values that it fills in.
        self.positions = (SCRATCH, *offsets.values())
        # Positions among the values: a buffer's offset, its length, and the offset of one above it.
        self._order: list[tuple[int, int, int]] = []
        self._most_bytes_in_order = -1

    def of_those(self, has_length: Callable[[int], bool]) -> "Stack":
        """A stack of the buffers whose lengths have the chosen positions."""
        offsets = {each: at for each, at in self._offsets.items() if has_length(self._lengths[each])}
        lifetimes = [
            ([each for each in born if each in offsets], [each for each in dead if each in offsets])
            for born, dead in self._lifetimes
        ]
        return Stack(lifetimes, offsets, self._lengths)

    def fill_in(self, values: list[int], size: SizeValues, bottom: int) -> None:
        """Stacks the buffers from the offset `bottom` up, and puts the scratch memory above them."""
        self._stack(values, bottom)
        if values[SCRATCH] - bottom > self._most_bytes_in_order:
            pairs, self._most_bytes_in_order = arena.stacking_for(self._lifetimes, size)
            self._order = [
                (self._offsets[below], self._lengths[below], self._offsets[above] if above else SCRATCH)
                for below, above in pairs
            ]
            self._stack(values, bottom)

    def _stack(self, values: list[int], bottom: int) -> None:
        for position in self.positions:
            values[position] = bottom
        for below, length, above in self._order:
            if (end := values[below] + arena.aligned(values[length] or 1)) > values[above]:
                values[above] = end
