"""Host arrays that start on a cache line, which vector loads and stores need to be fast.

Also the return of freed ones to the system.
"""

import io
import mmap
import sys
from ctypes import CDLL, addressof, c_char, c_size_t, c_void_p

import numpy as np

from oarlock.graph.dtypes import UINT8, DType
from oarlock.kernels.context import HostArray

_ALIGNMENT = 128
# Below this, aligning an array takes longer than it saves.
_LEAST_ALIGNED_STATE = 1024
# Pages that are returned must be cleared before their next use, so a little is left for malloc to reuse.
_MOST_UNRETURNED_BYTES = 16 * 2**20
_unreturned_bytes = 0
_LIBC = CDLL(None) if sys.platform == "linux" else None
# Linux before 5.14 refuses this advice, which does no harm.
_MADV_POPULATE_WRITE = 23


def aligned_bytes(size: int) -> HostArray:
    return aligned_array((size,), UINT8, size)


def aligned_array(shape: tuple[int, ...], dtype: DType, size: int) -> HostArray:
    memory = np.empty(size + _ALIGNMENT, UINT8)
    # NumPy's own ways to an array's address take longer than all the rest.
    return np.ndarray(shape, dtype, memory, -addressof(c_char.from_buffer(memory.data)) % _ALIGNMENT)


def read_aligned(file: io.BufferedReader, size: int) -> HostArray:
    """The file's next `size` bytes. Raises EOFError if it has fewer."""
    memory = aligned_bytes(size)
    if _LIBC is not None and size > mmap.PAGESIZE:
        # One call maps fresh pages much faster than a page fault for each does.
        within = (address := memory.ctypes.data) % mmap.PAGESIZE
        _LIBC.madvise(c_void_p(address - within), c_size_t(size + within), _MADV_POPULATE_WRITE)
    if file.readinto(memory.data) != size:
        raise EOFError
    return memory


def on_cache_line(array: HostArray) -> HostArray:
    """The array, or a copy if it is large and starts within a line: half its vectors would straddle two."""
    if array.nbytes < _LEAST_ALIGNED_STATE or not array.__array_interface__["data"][0] % 64:
        return array
    aligned = aligned_array(array.shape, array.dtype, array.nbytes)
    aligned[...] = array
    return aligned


def note_freed(size: int) -> None:
    """Says that a long-lived array was freed. glibc keeps the pages of such holes until it is asked."""
    global _unreturned_bytes
    _unreturned_bytes += size
    if _unreturned_bytes > _MOST_UNRETURNED_BYTES:
        _unreturned_bytes = 0
        if trim := getattr(_LIBC, "malloc_trim", None):
            trim(c_size_t(0))
