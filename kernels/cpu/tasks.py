"""How a kernel's work is cut into tasks, and what a library kernel offers to the compiler."""

import itertools
from typing import NamedTuple, Protocol

from oarlock.kernels.compiler import Binding

# Each thread has this much memory of its own, whose address is a kernel's last parameter.
SCRATCH_BYTES = 512 * 1024
# Handing a task to a spinning worker, and its data to another core, is worth it from here on.
_LEAST_CYCLES_FOR_A_TASK = 5_000
# Work this long is cut finer, so that a core that is slow or shared takes less of it.
_CYCLES_FOR_A_QUEUED_TASK = 1_200_000


class Task(NamedTuple):
    """One call of `kernel(arguments, bases, *bounds, scratch)`. Tasks may share their `arguments`."""

    kernel: int
    arguments: list[int]
    bounds: tuple[int, int, int, int]


class LibraryKernel(Protocol):
    """The compiled code for one `LibraryCall`.

    Its epilogue is the address of a loop nest's kernel and that of its arguments, or two zeros. That is
    called on columns that start at a multiple of `column_multiple`.
    """

    def tasks(
        self, binding: Binding, threads: int, epilogue: tuple[int, int], column_multiple: int
    ) -> list[Task]: ...


def task_count(cycles: float, threads: int) -> int:
    """Fewer than the threads for short work, and a multiple of them for long work."""
    count = max(1, min(threads, int(cycles / _LEAST_CYCLES_FOR_A_TASK)))
    return count if count == 1 else count * min(max(int(cycles / count / _CYCLES_FOR_A_QUEUED_TASK), 1), 32)


def ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def cut(total: int, parts: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Up to `parts` even ranges that cover `total`, with every inner edge on a multiple."""
    units = ceiling(total, multiple)
    edges = sorted({min(units * part // parts * multiple, total) for part in range(parts + 1)})
    return list(itertools.pairwise(edges))
