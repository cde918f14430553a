"""Memory for the results of compiled runs. A large result's block is reused once its last view is freed.

The system clears fresh pages before a kernel can write them, which takes as long as a simple kernel does.
A thread takes blocks off the list to look at them, so no two are given the same one.
"""

import contextlib
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.support.locks import at_fork
from oarlock.kernels import sweeper
from oarlock.kernels.aligned_memory import aligned_array, aligned_bytes
from oarlock.kernels.context import HostArray

# Below this, aligning an array takes longer than it saves.
_LEAST_ALIGNED_BYTES = 256 * 1024
# For smaller results, `malloc` reuses pages by itself.
_LEAST_KEPT_BYTES, _MOST_KEPT_BYTES = 8 * 2**20, 256 * 2**20
# A block may be this much larger than the result, which keeps all of it alive.
_MOST_ROOM = 1.25


class _Loan:
    """The base object of a result, which all its views keep alive. A weak reference shows when none is left.

    It has no finalizer, since Python drops a KeyboardInterrupt that is raised in one.
    """

    def __init__(self, memory: HostArray) -> None:
        self.memory, self.__array_interface__ = memory, memory.__array_interface__


class _Block(NamedTuple):
    memory: HostArray
    loan: "weakref.ref[_Loan]"
    is_stale: bool = False


# The latest is last. A loop still holds one step's results during the next, so four serve two results.
_blocks: deque[_Block] = deque(maxlen=4)


def result_allocator(shape: tuple[int, ...], dtype: DType) -> Callable[[], HostArray]:
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_ALIGNED_BYTES:
        return functools.partial(np.empty, shape, dtype)
    is_kept = _LEAST_KEPT_BYTES <= size <= _MOST_KEPT_BYTES
    return functools.partial(_lend if is_kept else aligned_array, shape, dtype, size)


def _lend(shape: tuple[int, ...], dtype: DType, size: int) -> HostArray:
    memory = _used_memory(size)
    loan = _Loan(aligned_bytes(size) if memory is None else memory)
    _blocks.append(_Block(loan.memory, weakref.ref(loan)))
    sweeper.keep_calling(sweep)
    return np.ndarray(shape, dtype, np.asarray(loan))


def _used_memory(size: int) -> HostArray | None:
    """If no idle block fits, they are all freed, so that the new one does not come on top of them."""
    blocks = _take_all()
    idle = [each for each in blocks if each.loan() is None]
    found = next((each for each in reversed(idle) if size <= len(each.memory) <= size * _MOST_ROOM), None)
    _blocks.extend(each for each in blocks if (each is not found if found else each.loan() is not None))
    return found.memory if found else None


def _take_all() -> list[_Block]:
    blocks = []
    with contextlib.suppress(IndexError):
        while True:
            blocks.append(_blocks.popleft())
    return blocks


def free_idle() -> None:
    """Forgets all blocks. One that is in use is freed with its result."""
    _blocks.clear()


def sweep() -> bool:
    """Lets go of the blocks that no run has taken since the last sweep, and says whether any are left."""
    _blocks.extend(each._replace(is_stale=True) for each in _take_all() if not each.is_stale)
    return bool(_blocks)


at_fork(after_in_child=free_idle)
