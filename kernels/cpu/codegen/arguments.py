"""A kernel's arguments, and how its code reads them.

They are int64 words that are listed once, in symbolic sizes, and filled in by each bind.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from oarlock.graph.dtypes import FLOAT64, UINT8
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.sizes import Size
from oarlock.kernels.cpu.codegen.builder import Operand, Register

WORD = 8
# A field of a kernel's arguments: an int at bind time, and a `Register` while code is generated.
Word = TypeVar("Word")


class Address(NamedTuple):
    """An element of a buffer. It takes two words, which `Words.location` reads."""

    buffer: Buffer
    offset: Size = 0


class Pointer(NamedTuple):
    """One word: the address of other arguments, which are put into the same table."""

    arguments: "Sequence[Argument]"


Argument: TypeAlias = Size | Address | Pointer

# Memory that the tasks of one kernel share. Its split function says how much it needs.
SHARED = Buffer((), UINT8)
# The same memory, where it holds the partial sums of a launch's tasks.
PARTIAL_SUMS = Buffer((), FLOAT64)


def address_of(view: Strided) -> Address:
    return Address(view.buffer, view.offset)


def byte_steps(view: Strided) -> list[Size]:
    return [stride * view.dtype.itemsize for stride in view.strides]


def float_words(numbers: Sequence[float]) -> tuple[int, ...]:
    """The bits of the numbers as argument words, which a kernel reads back with `view(FLOAT64)`."""
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


class Words:
    """Reads consecutive int64 words, as a kernel reads its arguments."""

    def __init__(self, address: Register) -> None:
        self._address, self._read = address, 0

    def take(self, count: int) -> list[Register]:
        first, self._read = self._read, self._read + count
        return [
            self._address.function.load(self._address + WORD * index) for index in range(first, self._read)
        ]

    def rest(self) -> Register:
        return self._address + WORD * self._read

    def location(self, bases: Register) -> Register:
        """Reads a slot and an offset, and returns its address."""
        slot, offset = self.take(2)
        return bases.function.load(bases + slot * WORD) + offset


def load_fields(address: Register, record: Any) -> Any:
    """Loads consecutive words as an instance of `record`, which is a `NamedTuple` class."""
    return record(*Words(address).take(len(record._fields)))


def store_fields(address: Register, record: Any, **fields: Operand) -> None:
    """Stores some fields of the `record` at that address."""
    for name, value in fields.items():
        address.function.store(address + record._fields.index(name) * WORD, value)
