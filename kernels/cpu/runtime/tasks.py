"""How a kernel's work is cut into tasks.

A launch is one kernel with a grid of tasks over three axes: members of a batch, rows and columns. A task is
one call of `kernel(arguments, bases, first row, end row, first column, end column, scratch, first member,
end member, number of that part of the members, partial sums)`. A kernel may leave out the last parameters.

The grid follows from the sizes and the thread count alone, and is chosen in native code at each bind, by the
launch's `split(hints, launch, header)`.
"""

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol

from oarlock.graph.dtypes import FLOAT64, INT64
from oarlock.graph.sizes import Size, floor_divide
from oarlock.kernels.cpu.codegen.arguments import WORD, Argument, Word, Words, load_fields, store_fields
from oarlock.kernels.cpu.codegen.builder import Function, Module, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.jit import Code, compile_once
from oarlock.kernels.cpu.codegen.target import Target, current_target

# Each thread has this much scratch memory of its own. Most of it is for the transposed rows of large matmuls,
# and is otherwise never touched.
SCRATCH_BYTES = 2560 * 1024
# A run can stop only between two calls of a kernel, so none should take much more than a tenth of a second.
MOST_CYCLES_FOR_A_CALL = 200_000_000
# A shorter task does not repay handing it to a spinning worker, and moving its data to another core.
_LEAST_CYCLES_FOR_A_TASK = 5_000
# Work this long is cut finer, so that a core that is slow or shared takes less of it.
_CYCLES_FOR_A_QUEUED_TASK = 1_200_000
MOST_TASKS_FOR_A_THREAD = 32
# A multiple of every tile's width and of every loop nest's lanes.
_WHOLE_COLUMNS = 768
# The negative slots of `bases`, after the arena's: the launch at which a call stopped, and those of
# `jumps.py`.
NEXT_LAUNCH_SLOT, FIRST_OWN_SLOT = -2, -3
# In place of a launch's number of tasks.
IS_JUMP = -1


class Launch(NamedTuple):
    """A launch for all sizes. `kernel` and `split` are the addresses of functions."""

    kernel: int
    arguments: Sequence[Argument]
    split: int
    hints: Sequence[Argument]
    # Whether a long task may be run in squares, which read the least memory, and not row by row.
    takes_any_order: bool = False
    # The number of the launch whose writes this one takes back.
    undoes: int | None = None
    # Each task gets so many bytes of `SHARED` for partial sums, in the tasks' order. They start as zeros.
    partial_bytes: int = 0
    # A short launch that follows it and sees its `SHARED` memory, as one that merges partial results does.
    then: "Launch | None" = None


class BuiltInKernel(Protocol):
    """The compiled code for one `Call`."""

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        """`epilogue` is a loop nest's kernel and its arguments, or two zeros.

        It must be called on columns that start at a multiple of `column_multiple`. If the back end says that
        the call `takes_column_sums`, the kernel passes its task's partial sums after the columns, calls the
        epilogue just once for each element, and has no other use for `SHARED`.
        """


class Header(NamedTuple, Generic[Word]):
    """The first words of a table. The first six are addresses of `LaunchWords`."""

    first: Word
    end: Word
    # No launch before this one writes state for good, so a signal may stop the run there. 0 for a short run.
    stoppable_end: Word
    # No launch before this one writes state at all.
    first_write: Word
    # The launches that run only after a failure.
    first_undo: Word
    undo_end: Word
    # How many words of `bases` lie before slot 0.
    negative_slots: Word
    # The address of slot 0 if `bases` must outlast the call, which then notes in it where it has stopped.
    kept_bases: Word
    mailboxes: Word
    threads: Word
    # The caller's scratch memory, as an offset from the arena.
    scratch: Word
    most_cycles_for_a_call: Word


class LaunchWords(NamedTuple, Generic[Word]):
    """A launch in a table. The fields from `tasks` on are written by each bind, and its grid follows them."""

    kernel: Word
    arguments: Word
    split: Word
    hints: Word
    takes_any_order: Word
    # An estimate that errs on the high side.
    cycles: Word
    partial_bytes: Word
    # The address of the launch that it undoes, if any.
    undoes: Word
    tasks: Word
    # In how many calls each task is made.
    pieces: Word
    shared_bytes: Word
    # The first task's partial sums, as an offset from the arena.
    partials: Word


class Axis(NamedTuple, Generic[Word]):
    """`extent` is cut into even `parts`, with every inner edge on a `multiple`."""

    extent: Word
    parts: Word
    multiple: Word


GRID_WORDS = 3 * len(Axis._fields)
LAUNCH_BYTES = (len(LaunchWords._fields) + GRID_WORDS) * WORD
_WHOLE = Axis[Operand](1, 1, 1)


def ceiling(dividend: Size, divisor: int) -> Size:
    return floor_divide(dividend + (divisor - 1), divisor)


def divided_up(dividend: Register, divisor: Operand) -> Register:
    """`ceiling` in generated code."""
    return (dividend + divisor - 1) / divisor


def greatest_common_divisor(first: Register, second: Register) -> Register:
    larger, smaller = Variable(first), Variable(second)
    with first.function.forever() as leave:
        leave.when(smaller.value.equals(0))
        larger.value, smaller.value = smaller.value, larger.value % smaller.value
    return larger.value


def task_count(cycles: Register, threads: Register) -> Register:
    """Fewer than the threads for short work, and a multiple of them for long work. `cycles` is a float64."""
    count = (cycles / _LEAST_CYCLES_FOR_A_TASK).at_most(threads.astype(FLOAT64)).astype(INT64).at_least(1)
    each = (cycles / count.astype(FLOAT64) / _CYCLES_FOR_A_QUEUED_TASK).at_most(MOST_TASKS_FOR_A_THREAD)
    return count.equals(1).select(1, count * each.astype(INT64).at_least(1))


def set_grid(
    launch: Register,
    members: Axis[Operand] = _WHOLE,
    rows: Axis[Operand] = _WHOLE,
    columns: Axis[Operand] = _WHOLE,
) -> list[Axis[Register]]:
    """Stores the axes, each with no more parts than it can fill, and returns them."""
    function, grid = launch.function, []
    for number, given in enumerate((members, rows, columns)):
        extent, parts, multiple = map(function.word, given)
        grid.append(axis := Axis(extent, parts.at_most(divided_up(extent, multiple)), multiple))
        store_fields(_axis_address(launch, number), Axis, **axis._asdict())
    store_fields(launch, LaunchWords, tasks=grid[0].parts * grid[1].parts * grid[2].parts)
    return grid


def load_grid(launch: Register) -> list[Axis[Register]]:
    return [load_fields(_axis_address(launch, number), Axis) for number in range(3)]


def _axis_address(launch: Register, number: int) -> Register:
    return launch + (len(LaunchWords._fields) + number * len(Axis._fields)) * WORD


def edge(axis: Axis[Register], number: Operand) -> Register:
    """Where that part of the axis begins."""
    return (divided_up(axis.extent, axis.multiple) * number / axis.parts * axis.multiple).at_most(axis.extent)


def longest_part(axis: Axis[Register]) -> Register:
    return (divided_up(divided_up(axis.extent, axis.multiple), axis.parts) * axis.multiple).at_most(
        axis.extent
    )


def task_bounds(launch: Register, number: Register) -> tuple[list[Register], list[Register]]:
    """The task's parameters before `scratch`, and those after it."""
    function, rest, found = launch.function, Variable(number), []
    for axis in reversed(load_grid(launch)):
        part, first, end = Variable(function.word(0)), Variable(function.word(0)), Variable(axis.extent)
        with function.when(axis.parts > 1):
            part.value, rest.value = rest.value % axis.parts, rest.value / axis.parts
            first.value, end.value = edge(axis, part.value), edge(axis, part.value + 1)
        found.append([first.value, end.value, part.value])
    columns, rows, members = found
    return [*rows[:2], *columns[:2]], members


def piece_grid(at: LaunchWords[Register], rows: Register, columns: Register) -> list[Axis[Register]]:
    """How to cut a long task of that many rows and columns into calls, which run one after the other."""
    word, in_squares = rows.function.word, at.takes_any_order > 0
    square = (at.pieces.astype(FLOAT64) * columns.astype(FLOAT64) / rows.astype(FLOAT64)).intrinsic("sqrt")
    across = divided_up(at.pieces, rows).at_least(in_squares.select((square + 0.5).astype(INT64), 1))
    across = across.at_most(at.pieces).at_most(divided_up(columns, _WHOLE_COLUMNS))
    # To keep the order of its elements, a task whose columns are cut must go one row at a time.
    down = (in_squares | across.equals(1)).select(divided_up(at.pieces, across), rows).at_most(rows)
    return [Axis(rows, down, word(1)), Axis(columns, across, word(_WHOLE_COLUMNS))]


def launch_by_rows(
    kernel: int, arguments: Sequence[Argument], rows: Size, cycles: Size, most_tasks: Sequence[Size] = ()
) -> Launch:
    """For a kernel that takes a range of independent rows.

    If it costs something to start a task, the largest of `most_tasks` limits their number, though never to
    fewer than the threads.
    """
    limits = most_tasks or [rows]
    return Launch(
        kernel, arguments, _split_rows_code(current_target()).address(), [rows, cycles, len(limits), *limits]
    )


@functools.cache
def _split_rows_code(target: Target) -> Code:
    return compile_once("split_rows", target, _write_split_rows)


def _write_split_rows() -> Module:
    function = Function(module := Module(), "kernel", 3)
    hints, launch, header = function.parameters
    words, threads = Words(hints), load_fields(header, Header).threads
    rows, cycles, limit_count = words.take(3)
    most = Variable(threads)
    with function.loop(0, limit_count) as number:
        most.value = most.value.at_least(function.load(words.rest() + number * WORD))
    count = task_count(cycles.astype(FLOAT64), threads).at_most(most.value / threads * threads)
    set_grid(launch, rows=Axis(rows, count, 1))
    function.finish()
    return module


def launch_with_workspaces(
    kernel: int, arguments: Sequence[Argument], rows: Size, cycles: Size, workspace_bytes: Size
) -> Launch:
    """For a kernel on independent rows that may need more memory than a thread's scratch.

    The rows are the grid's members, and each part of them has a workspace in `SHARED`, in the parts' order.
    The grid's rows count from the part's first member and may pass its last. They let a long task be cut.
    """
    split = _split_with_workspaces_code(current_target()).address()
    return Launch(kernel, arguments, split, [rows, cycles, workspace_bytes])


@functools.cache
def _split_with_workspaces_code(target: Target) -> Code:
    return compile_once("split_with_workspaces", target, _write_split_with_workspaces)


def _write_split_with_workspaces() -> Module:
    function = Function(module := Module(), "kernel", 3)
    hints, launch, header = function.parameters
    (rows, cycles, workspace_bytes), threads = Words(hints).take(3), load_fields(header, Header).threads
    count = task_count(cycles.astype(FLOAT64), threads).at_most(threads)
    members = set_grid(launch, Axis(rows, count, 1), Axis(divided_up(rows, count), 1, 1))[0]
    store_fields(launch, LaunchWords, shared_bytes=members.parts * workspace_bytes)
    function.finish()
    return module
