"""Runs compiled segments with every buffer against a forbidden page, so that a stray access crashes.

That is each feed, state tensor, prepacked weight and result, each buffer that would lie in the arena, and the
scratch memory. Every run is made twice: with the page before each buffer, and with the page after it.
"""

import contextlib
import ctypes
import math
import mmap
from array import array

import numpy as np
import pytest

from oarlock.kernels.arena import bytes_of
from oarlock.kernels.cpu import compiler
from oarlock.kernels.cpu.codegen import target
from oarlock.kernels.cpu.runtime.table import _Order
from oarlock.kernels.cpu.runtime.tasks import SCRATCH_BYTES, Header
from oarlock.kernels.cpu.runtime.workers import ARENA_HEADER, runtime

# The shapes of code for instruction sets that this processor may lack. LLVM splits and joins their vectors.
SHAPES = {
    "baseline": target._BASELINE,
    "neon": target._NEON,
    "avx2": target._AVX2,
    "avx512": target._AVX512._replace(tiles=(*target._FOR_32_REGISTERS, target._OF_HALVES)),
}
GUARDED_PLACES = [f"guarded:{name}" for name in SHAPES]


@contextlib.contextmanager
def vectors_like(name):
    """The real instruction set if this processor has it, and otherwise its vectors and tiles."""
    with pytest.MonkeyPatch.context() as patch:
        if name not in target.runnable_targets():
            shape = {field: getattr(SHAPES[name], field) for field in ("vector_bytes", "tiles", "has_masks")}
            like = target.current_target()._replace(name=name, is_portable=True, **shape)
            patch.setitem(target._runnable(), name, like)
        with target.using_target(name):
            yield


def guarded_bytes(size, at_end):
    """They end where a forbidden page begins, or begin where one ends. As floats they are NaN."""
    page = mmap.PAGESIZE
    length = -(-size // page) * page
    # Private pages that are mapped all at once cost far less than a fault for each shared one.
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page, flags), np.uint8)
    memory[:] = 255
    for offset in (0, page + length):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert _LIBC.mprotect(address, ctypes.c_size_t(page), 0) == 0
    return np.ndarray(size, np.uint8, memory, page + (length - size if at_end else 0))


_LIBC = ctypes.CDLL(None)


class _OneSide(compiler.CPUExecutable):
    """Its arena holds only the error slot. The offsets in its table lead to memory elsewhere."""

    def __init__(self, routine, size, threads, at_end):
        self._at_end, self._arena, self._guarded = at_end, np.zeros(ARENA_HEADER, np.uint8), []
        table = routine._table
        sizes = array("q", table._evaluate(size))
        offsets = array("q", [0, *(self._reserve(size(bytes_of(each))) for each in table._lengths)])
        # With no buffer stacked below it, the shared memory is all that the table asks for.
        offsets[0] = self._reserve(
            table._bind_in_order(sizes, _Order(offsets, array("q"), 0), threads).arena_bytes
        )
        bound = table._bind_in_order(sizes, _Order(offsets, array("q"), 0), threads)
        bound.words[Header._fields.index("scratch")] = self._reserve(SCRATCH_BYTES)
        results = list(zip(bound.result_shapes, routine._dtypes, strict=True))
        super().__init__(routine, bound._replace(arena_bytes=ARENA_HEADER), results, threads)
        self._arenas, self._workers = [self._arena], 0
        self._allocators = [lambda each=each: self._array(*each) for each in results]

    def _reserve(self, size):
        self._guarded.append(guarded_bytes(size, self._at_end))
        return self._guarded[-1].ctypes.data - self._arena.ctypes.data

    def _array(self, shape, dtype, strides=None):
        memory = guarded_bytes(math.prod(shape) * dtype.itemsize, self._at_end)
        return np.ndarray(shape, dtype, memory, strides=strides if memory.size else None)

    def run_on_copies(self, inputs):
        copies = [self._array(each.shape, each.dtype, each.strides) for each in inputs]
        for copy, original in zip(copies, inputs, strict=True):
            copy[...] = original
        # With the workers taken, the caller runs every task, on the scratch memory that is guarded.
        runtime()._mailboxes[0, 0] = 1
        try:
            return self.run(copies.copy()), copies
        finally:
            runtime()._mailboxes[0, 0] = 0


class GuardedExecutable:
    def __init__(self, routine, size, threads):
        self._sides = [_OneSide(routine, size, threads, at_end) for at_end in (False, True)]

    def run(self, inputs):
        self._sides[0].run_on_copies(inputs)
        results, copies = self._sides[1].run_on_copies(inputs)
        for original, copy in zip(inputs, copies, strict=True):
            if original.tobytes() != copy.tobytes():
                original[...] = copy
        return results


@contextlib.contextmanager
def guard_pages():
    """For programs that first run inside the `with` block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler.CompiledRoutine, "bind", lambda *given: GuardedExecutable(*given))
        yield
