"""The few words of device memory through which a routine's kernels learn what changes from run to run."""

import itertools
import operator
from array import array
from collections.abc import Sequence

from oarlock.kernels.compiler import Check, SegmentInput
from oarlock.kernels.context import Array
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.launches import ARENA, FIRST_SLOT
from oarlock.kernels.gpu.loop_nest import ENOUGH_BLOCKS

_WORD = 8
# Each routine numbers its checks from its own start, so that a number tells which one failed.
_check_numbers = itertools.count(2**24, 2**24)


class ControlBlock:
    """Holds the error slot's address, the moving addresses, the host scalars and the reductions' counters.

    Feeds and results are the *moving* slots, since they are other arrays in every run. One block serves all
    sizes and threads, since their runs are queued in turn on one stream.
    """

    def __init__(
        self, context: GPUContext, inputs: Sequence[SegmentInput], result_count: int, checks: Sequence[Check]
    ) -> None:
        self._context, self._checks, self.first_check = context, checks, next(_check_numbers)
        self._scalars = [slot for slot, each in enumerate(inputs) if each.is_host_scalar]
        state = [slot for slot, each in enumerate(inputs) if each.keeps_address and not each.is_host_scalar]
        moving = sorted(set(range(len(inputs) + result_count)).difference(self._scalars, state))
        # Gets the bases that a graph freezes.
        self.frozen = operator.itemgetter(ARENA, *(FIRST_SLOT + slot for slot in state))
        counters = (1 + len(moving) + len(self._scalars)) * _WORD
        self._memory = context.xp.zeros(counters + 4 * ENOUGH_BLOCKS, "uint8")
        self.address: int = self._memory.data.ptr
        self.counters = self.address + counters
        words = itertools.count(self.address + _WORD, _WORD)
        # The address of the word that holds each moving base, and of that which holds each scalar.
        self.words = {FIRST_SLOT + slot: next(words) for slot in moving}
        self._scalar_words = {slot: next(words) for slot in self._scalars}
        self._no_words = [0] * (FIRST_SLOT + len(inputs) + result_count)
        self._sent: list[int] = []

    def update(self, arrays: list[Array]) -> list[int]:
        """Brings the block up to date, and returns the bases, with 0 for the arena. Call under the lock."""
        context = self._context
        words = [context.errors.address_for_launch(self.first_check, self._checks)]
        scalars = [int.from_bytes(arrays[slot].tobytes(), "little", signed=True) for slot in self._scalars]
        for slot in self._scalars:
            arrays[slot] = self._memory
        bases = [0] * FIRST_SLOT + [each.data.ptr for each in arrays] + self._no_words
        for slot, word in self._scalar_words.items():
            bases[FIRST_SLOT + slot] = word
        words += [bases[base] for base in self.words]
        words += scalars
        if words != self._sent:
            self._sent = []  # If an interrupt comes before the last line, the next run sends its words.
            context.send_words(self.address, array("q", words))
            self._sent = words
        return bases
