"""A kernel's arguments: int64 words that are listed once, in symbolic sizes, and filled in by each bind."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.dtypes import UINT8
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.sizes import Size
from oarlock.kernels.cpu.codegen.builder import WORD, Operand, Register, Words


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


def address_of(view: Strided) -> Address:
    return Address(view.buffer, view.offset)


def byte_steps(view: Strided) -> list[Size]:
    return [stride * view.dtype.itemsize for stride in view.strides]


def load_fields(address: Register, record: Any) -> Any:
    """Loads consecutive words as an instance of `record`, which is a `NamedTuple` class."""
    return record(*Words(address).take(len(record._fields)))


def store_fields(address: Register, record: Any, **fields: Operand) -> None:
    """Stores some fields of the `record` at that address."""
    for name, value in fields.items():
        address.function.store(address + record._fields.index(name) * WORD, value)
