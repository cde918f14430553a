"""How a kernel's work is cut into tasks, and what a built-in kernel offers to the compiler."""

import itertools
import math
from typing import NamedTuple, Protocol, TypeAlias

from oarlock.kernels.compiler import Binding

# Each thread has this much memory of its own, whose address is a kernel's last parameter. Most of it is
# for the transposed rows of large matmuls, and is otherwise never touched.
SCRATCH_BYTES = 2560 * 1024
# A shorter task does not repay handing it to a spinning worker, and moving its data to another core.
_LEAST_CYCLES_FOR_A_TASK = 5_000
# Work this long is cut finer, so that a core that is slow or shared takes less of it.
_CYCLES_FOR_A_QUEUED_TASK = 1_200_000
# A run can stop only between tasks, so none should take much more than a tenth of a second.
MOST_CYCLES_FOR_A_TASK = 200_000_000
# This bounds the table for a shape that is about to be refused as too large.
MOST_TASKS = 16_384
# A multiple of every tile's width and of every loop nest's lanes.
_WHOLE_COLUMNS = 768

# The tasks that run side by side, as `workers.py` describes them.
Launch: TypeAlias = list[tuple[int, ...]]


class Task(NamedTuple):
    """One call of `kernel(arguments, bases, *bounds, scratch)`. Tasks may share their `arguments`."""

    kernel: int
    arguments: list[int]
    bounds: tuple[int, int, int, int]


class BuiltInKernel(Protocol):
    """The compiled code for one `Call`.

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


def in_short_rounds(launch: Launch, cycles: float, is_matmul: bool) -> list[Launch]:
    """Splits a launch into several with short tasks, so that Ctrl-C can stop the run between them.

    The pieces of one task still run in order. A matmul is cut into squares, which read the least memory.
    Any other kernel keeps the order of its elements.
    """
    count = min(math.ceil(cycles / MOST_CYCLES_FOR_A_TASK / len(launch)), MOST_TASKS // len(launch))
    if count <= 1:
        return [launch]
    rounds = itertools.zip_longest(*(_pieces(task, count, is_matmul) for task in launch))
    return [[piece for piece in pieces if piece] for pieces in rounds]


def _pieces(task: tuple[int, ...], count: int, is_matmul: bool) -> Launch:
    kernel, arguments, top, bottom, left, right = task
    rows, columns = bottom - top, right - left
    across = ceiling(count, max(rows, 1))
    if is_matmul:
        across = max(across, round(math.sqrt(count * columns / rows)))
    # A kernel that has no rows, or no columns, is given an empty range of them.
    column_ranges = cut(columns, min(across, count), _WHOLE_COLUMNS) or [(0, 0)]
    down = ceiling(count, len(column_ranges)) if is_matmul or across == 1 else rows
    return [
        (kernel, arguments, top + first, top + end, left + start, left + stop)
        for first, end in cut(rows, max(down, 1)) or [(0, 0)]
        for start, stop in column_ranges
    ]
