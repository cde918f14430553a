"""Running sums, products and extremes. Elements are taken strictly in order, so threads change no bit.

Along the last axis the running state stays in registers. Along another, a strip of neighbouring columns runs
together in vectors, with their states in the thread's scratch memory.
"""

import math
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import INT64, DType
from oarlock.graph.ir.calls import Scan, ScanKind
from oarlock.graph.sizes import product
from oarlock.kernels.cpu.codegen.arguments import WORD, Address, Argument, Word, Words, address_of
from oarlock.kernels.cpu.codegen.arithmetic import compute
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.limits import scan_cycles
from oarlock.kernels.cpu.runtime.tasks import Launch, ceiling, divided_up, launch_by_rows

# The states of this many columns stay in the first-level cache.
_STRIP = 512


class _Variant(NamedTuple):
    """What the code depends on. `lanes` is 1 if there is a single column."""

    kind: ScanKind
    element: DType
    accumulator: DType
    result: DType
    lanes: int


class _Settings(NamedTuple, Generic[Word]):
    length: Word
    columns: Word
    # The first position along the axis, and 1 or -1 to get to the next.
    origin: Word
    direction: Word
    # 1 or 0.
    exclusive: Word


class ScanKernel:
    """The `BuiltInKernel` for `Scan`."""

    def __init__(self, call: Scan, target: Target) -> None:
        self._call, lanes = call, 1 if call.elements.shape[2] == 1 else target.vector_bytes // WORD
        variant = _Variant(call.kind, call.elements.dtype, call.accumulator, call.result.dtype, lanes)
        self._code = compile_once(("scan", variant), target, lambda: _write_scan(variant))

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call = self._call
        batch, length, columns = call.elements.shape
        walk = (length - 1, -1) if call.reverse else (0, 1)
        operands = address_of(call.elements), address_of(call.factors or call.elements)
        words = [*operands, Address(call.result), *_Settings(length, columns, *walk, int(call.exclusive))]
        cycles = product(call.elements.shape) * scan_cycles(call.kind)
        return launch_by_rows(self._code.address(), words, batch * ceiling(columns, _STRIP), cycles)


def _log_add_exp(first: Register, second: Register) -> Register:
    decay = compute("exp", first.dtype, [-(first - second).intrinsic("fabs")])
    total = first.at_least(second) + compute("log1p", first.dtype, [decay])
    # Equal infinities have no difference.
    return first.equals(second).select(first + math.log(2), total)


def _advanced(
    kind: ScanKind, state: list[Register], element: Register, factor: Register, position: Register
) -> list[Register]:
    """The state after one more element. Its last item is the result."""
    total = state[0]
    match kind:
        case ScanKind.SUM:
            return [total + element]
        case ScanKind.PRODUCT:
            return [total * element]
        case ScanKind.LOG_SUM_EXP:
            return [_log_add_exp(total, element)]
        case ScanKind.LINEAR:
            return [element + factor * total]
    wins = (element >= total if kind is ScanKind.ARGMAX else element <= total) | ~element.equals(element)
    return [wins.select(element, total), wins.select(position, state[1])]


def _write_scan(variant: _Variant) -> Module:
    function = Function(module := Module(), "kernel", 7)
    given, bases, first, end, _, _, scratch = function.parameters
    words = Words(given)
    elements, factors, result = (words.location(bases) for _ in range(3))
    at = _Settings(*words.take(len(_Settings._fields)))
    state_dtypes = [variant.accumulator, *[INT64] * variant.kind.finds_positions]
    stride = at.direction * at.columns

    def advance(
        state: list[Register] | None, index: Register, position: Register, lanes: int
    ) -> list[Register]:
        """Takes in the elements at a flat index. With no state, they are the first."""
        element, factor = (
            function.load(each + index * variant.element.itemsize, variant.element, lanes).astype(
                variant.accumulator
            )
            for each in (elements, factors)
        )
        if state is None:
            state = [element, position.splat(lanes)][: len(state_dtypes)]
        else:
            state = _advanced(variant.kind, state, element, factor, position)
        # An exclusive sum is an inclusive one that is written one place later.
        target = result + (index + at.exclusive * stride) * variant.result.itemsize
        function.store(target, state[-1].astype(variant.result))
        return state

    def advance_strip(index: Register, position: Register, width: Register, is_first: bool) -> None:
        whole = width & -variant.lanes
        for start, stop, lanes in ((function.word(0), whole, variant.lanes), (whole, width, 1)):
            with function.loop(start, stop, lanes) as column:
                cells = [scratch + (column + number * _STRIP) * WORD for number in range(len(state_dtypes))]
                state = [function.load(*each, lanes) for each in zip(cells, state_dtypes, strict=True)]
                state = advance(None if is_first else state, index + column, position, lanes)
                for cell, item in zip(cells, state, strict=True):
                    function.store(cell, item)

    strips, steps = divided_up(at.columns, _STRIP), at.length - at.exclusive
    with function.when(at.length > 0), function.loop(first, end) as number:
        member, left = (number, 0) if variant.lanes == 1 else (number / strips, number % strips * _STRIP)
        index = (member * at.length + at.origin) * at.columns + left
        width = (at.columns - left).at_most(_STRIP)
        with function.loop(0, width * at.exclusive) as column:
            zero = function.constant(0, variant.result)
            function.store(result + (index + column) * variant.result.itemsize, zero)
        with function.when(steps > 0):
            if variant.lanes == 1:
                registers = [Variable(each) for each in advance(None, index, at.origin, 1)]
                with function.loop(1, steps) as step:
                    distance, state = step * at.direction, [each.value for each in registers]
                    state = advance(state, index + distance, at.origin + distance, 1)
                    for register, item in zip(registers, state, strict=True):
                        register.value = item
            else:
                advance_strip(index, at.origin, width, is_first=True)
                with function.loop(1, steps) as step:
                    advance_strip(index + step * stride, at.origin + step * at.direction, width, False)
    function.finish()
    return module
