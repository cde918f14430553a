"""The kernel that multiplies rows by each panel as it reads it, and stores no wide weights."""

import functools
import operator
from collections.abc import Sequence

from oarlock.graph.dtypes import FLOAT32, INT32
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.narrow_matmul.instructions import DotProducts
from oarlock.kernels.cpu.library.narrow_matmul.layout import PANEL
from oarlock.kernels.cpu.library.narrow_matmul.panels import Encoding, Panel, Task

# So many rows share each vector of weights.
_ROWS = 4
# The results of a row block are still in the cache when the epilogue reads them.
_ROW_BLOCK = 6 * _ROWS
# Long sums are made in blocks, which keeps their rounding errors small.
_BLOCK_DEPTH = 4096


def _zeros(function: Function, count: int) -> list[Variable]:
    return [Variable(function.constant(0, FLOAT32, PANEL)) for _ in range(count)]


def _times_floats(task: Task, panel: Panel, rows: Sequence[Register]) -> list[Register]:
    function, depth = task.left.function, task.at.depth
    sources, totals = [task.left + row * task.at.left_step for row in rows], _zeros(function, len(rows))
    with function.loop(0, depth, _BLOCK_DEPTH) as start:
        # A lone row has several sums, to hide the latency of a multiply-add.
        sums = [_zeros(function, 1 if len(rows) > 1 else 2) for _ in rows]

        def add(first: Register, number: int, weights: Register) -> None:
            for source, own in zip(sources, sums, strict=True):
                factor = function.load(source + first * 4 + number * 4, FLOAT32)
                total = own[number % len(own)]
                total.value = weights.fma(factor, total.value)

        panel.widen(start, (start + _BLOCK_DEPTH).at_most(depth), add)
        for total, own in zip(totals, sums, strict=True):
            total.value += functools.reduce(operator.add, (each.value for each in own))
    return [each.value for each in totals]


def _times_integers(task: Task, panel: Panel, rows: Sequence[Register]) -> list[Register]:
    """An iteration takes one of the rows' blocks."""
    function, at, bits, size = task.left.function, task.at, panel.encoding.bits, panel.encoding.unrolled
    sources, totals = [task.left + row * at.depth for row in rows], _zeros(function, len(rows))
    firsts, mask = [row * (at.depth / size) * 4 for row in rows], (2**bits - 1) * 0x01010101
    with function.loop(0, at.depth, size) as depth:
        sums = [DotProducts(function, task.target, PANEL) for _ in rows]
        # If this loop is unrolled, LLVM finishes one row after the other, and spills all the weights.
        with function.loop(depth, depth + size, 32 // bits) as first:
            word = panel.word(first)
            for number, within in enumerate(range(0, 8, bits)):
                weights = word.shift_zeros_in(within) & mask
                for own, source in zip(sums, sources, strict=True):
                    own.add(weights, function.load(source + first + 4 * number, INT32))
        scale, zero = panel.scale(depth), panel.zero(depth)
        assert scale is not None
        shift = function.constant(-panel.offset, FLOAT32, PANEL) if zero is None else -panel.offset - zero
        block = depth.shift_zeros_in(size.bit_length() - 1) * 4
        for total, own, first in zip(totals, sums, firsts, strict=True):
            row_scale, row_sum = (
                function.load(each + first + block, FLOAT32) for each in (task.left_scales, task.left_sums)
            )
            centered = shift.fma(row_sum, own.total().astype(FLOAT32))
            total.value = centered.fma(scale * row_scale, total.value)
    return [each.value for each in totals]


def write_direct(encoding: Encoding, has_integer_rows: bool, target: Target) -> Module:
    function = Function(module := Module(), "kernel", 7)
    task = Task(function, target)
    multiply = _times_integers if has_integer_rows else _times_floats

    def put(panel: Panel, rows: Sequence[Register], column: Register) -> None:
        totals, width = multiply(task, panel, rows), task.end_column - column
        for is_whole in function.either(width >= PANEL):
            mask = None if is_whole else function.first_lanes(width, PANEL)
            for row, total in zip(rows, totals, strict=True):
                function.store(task.result + row * task.at.result_step + column * 4, total, mask)

    with (
        function.loop(task.first_column, task.end_column, task.at.block_width) as first,
        function.loop(task.first_row, task.end_row, _ROW_BLOCK) as top,
    ):
        end, bottom = (
            (first + task.at.block_width).at_most(task.end_column),
            (top + _ROW_BLOCK).at_most(task.end_row),
        )
        # The last three rows go as a group too, in which one is repeated.
        grouped = top + ((bottom - top + 1) & -_ROWS)
        with function.loop(first, end, PANEL) as column:
            panel = Panel(encoding, task, column)
            with function.loop(top, grouped, _ROWS) as row:
                put(panel, [(row + each).at_most(bottom - 1) for each in range(_ROWS)], column)
            with function.loop(grouped, bottom) as row:
                put(panel, [row], column)
        task.run_epilogue(top, bottom, first, end)
    function.finish()
    return module
