"""The kernel that packs a narrow matrix, or its scales or zero points."""

import functools

from oarlock.graph.dtypes import INT32, DType
from oarlock.graph.ir.calls import PackNarrow
from oarlock.kernels.cpu.codegen.arguments import Address, Argument, Words, address_of, byte_steps
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.narrow_matmul.layout import PANEL, NarrowLayout, field_shifts
from oarlock.kernels.cpu.runtime.tasks import Launch, launch_by_rows


class PackNarrowKernel:
    """The `BuiltInKernel` for `PackNarrow`. Its tasks' rows are panels."""

    def __init__(self, call: PackNarrow, target: Target) -> None:
        self._call, kind = call, (call.matrix.dtype, call.fields)
        self._code = compile_once(("pack_narrow", *kind), target, functools.partial(_write, *kind))

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        matrix, layout = self._call.matrix, NarrowLayout.of(self._call)
        words: list[Argument] = [address_of(matrix), Address(self._call.result)]
        words += [*matrix.shape, *byte_steps(matrix), layout.steps]
        return launch_by_rows(self._code.address(), words, layout.panels, 2 * layout.packed_size)


def _write(dtype: DType, fields: tuple[int, int] | None) -> Module:
    function = Function(module := Module(), "kernel", 4)
    given, bases, first_panel, end_panel = function.parameters
    words = Words(given)
    source, packed = words.location(bases), words.location(bases)
    height, width, row_step, column_step, steps = words.take(5)
    axis, bits = fields or (None, 8)
    down, across = (8 // bits if axis == each else 1 for each in (0, 1))
    shifts, step_bytes = field_shifts(bits), PANEL * (4 if fields else dtype.itemsize)

    with function.loop(first_panel, end_panel) as panel:
        columns = function.lane_numbers(PANEL) + panel * PANEL
        tops = source + (columns / across).at_most(width - 1) * column_step
        within = (columns % across * bits).astype(INT32)

        def row(number: Register) -> Register:
            return function.load(tops + number.at_most(height - 1) * row_step, dtype)

        def word(step: Register) -> Register:
            count = len(shifts) // down
            rows = [row(step * count + each).astype(INT32) for each in range(count)]
            numbers = (each >> (within + part * bits) for each in rows for part in range(down))
            placed = ((each & (2**bits - 1)) << shift for each, shift in zip(numbers, shifts, strict=True))
            return sum(placed, function.constant(0, INT32))

        with function.loop(0, steps) as step:
            function.store(packed + (panel * steps + step) * step_bytes, word(step) if fields else row(step))
    function.finish()
    return module
