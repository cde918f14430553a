"""Reading Python's lists and NumPy's arrays from compiled code, which saves a microsecond for each array."""

import ctypes
from collections.abc import Iterable

import llvmlite.binding as llvm
import numpy as np

from oarlock.graph.support.locks import FORK_LOCK
from oarlock.kernels.cpu.codegen.arguments import WORD
from oarlock.kernels.cpu.codegen.builder import Register

_HEAD = object.__basicsize__
TYPE = _HEAD - WORD
LIST_LENGTH, _LIST_ITEMS = _HEAD, _HEAD + WORD
# The rank and the flags are 32-bit.
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, _, _, ARRAY_DTYPE, ARRAY_FLAGS = (
    _HEAD + WORD * index for index in range(7)
)
CONTIGUOUS_AND_ALIGNED = 0x101


def item(items: Register, index: Register | int) -> Register:
    """Loads `items[index]` from a Python list, as a borrowed reference."""
    return items.function.load(items.function.load(items + _LIST_ITEMS) + WORD * index)


def link(names: Iterable[str]) -> None:
    """Lets compiled code call these functions of Python's C API by name."""
    with FORK_LOCK:
        for name in names:
            llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)


def check_layout() -> None:
    def word(address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    array = np.empty((2, 3))
    arrays = [array]
    expected = {TYPE: id(np.ndarray), ARRAY_DATA: array.ctypes.data, ARRAY_DTYPE: id(array.dtype)}
    narrow = {ARRAY_RANK: 2, ARRAY_FLAGS: array.flags.num}
    if not (
        ctypes.sizeof(ctypes.c_void_p) == WORD
        and word(id(arrays) + LIST_LENGTH) == 1
        and all(word(id(array) + offset) == value for offset, value in expected.items())
        and all(
            ctypes.c_int32.from_address(id(array) + offset).value == value for offset, value in narrow.items()
        )
    ):
        raise RuntimeError("compiled mode needs 64-bit CPython; use Executor(place, mode='reference')")
