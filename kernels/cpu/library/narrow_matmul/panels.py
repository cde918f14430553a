"""The arguments of a narrow matmul's kernels, and how they read a panel of its right operand."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import FLOAT32, FLOATS, INT8, INT32, INT64, DType
from oarlock.kernels.cpu.codegen.arguments import Word, Words
from oarlock.kernels.cpu.codegen.builder import Function, Register
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target
from oarlock.kernels.cpu.library.narrow_matmul.instructions import as_float32
from oarlock.kernels.cpu.library.narrow_matmul.layout import PANEL, field_shifts

# The values are prefetched this far ahead, which hides the memory's latency at the borders of pages too.
_AHEAD_BYTES = 2048
# A float32 has this many bits of fraction, and this bias in its exponent.
_FRACTION_BITS, _BIAS = 23, 127


class Encoding(NamedTuple):
    """All about the right operand that decides a kernel's code. The first fields are the call's."""

    dtype: DType
    bits: int
    is_signed: bool
    offset: int
    block_axis: int
    block_size: int
    scales: DType | None
    zeros: DType | None
    # How much depth one iteration takes. If it `is_ragged`, the last iteration has less.
    unrolled: int
    is_ragged: bool


class Settings(NamedTuple, Generic[Word]):
    """The words that follow the operands' addresses. Steps count bytes."""

    depth: Word
    left_step: Word
    result_step: Word
    panel_step: Word
    blocks: Word
    # A task goes through its part of the matrix in blocks of this size.
    block_depth: Word
    block_width: Word
    # The addresses of a function and of its arguments.
    epilogue: Word
    epilogue_arguments: Word


class Task:
    """Reads a kernel's parameters and arguments. `words` is left at what follows the `Settings`."""

    def __init__(self, function: Function, target: Target) -> None:
        self.target = target
        given, self._bases, self.first_row, self.end_row, self.first_column, self.end_column, self.scratch = (
            function.parameters
        )
        self.words = Words(given)
        self.left, self.left_scales, self.left_sums, self.values, self.scales, self.zeros, self.result = (
            self.words.location(self._bases) for _ in range(7)
        )
        self.at = Settings(*self.words.take(len(Settings._fields)))

    def run_epilogue(self, top: Register, bottom: Register, column: Register, end: Register) -> None:
        at, function = self.at, top.function
        with function.when(at.epilogue > 0):
            function.call(at.epilogue, [at.epilogue_arguments, self._bases, top, bottom, column, end], INT64)


class Panel:
    """The `PANEL` columns from `column` on. Every vector here has a lane for each of them."""

    def __init__(self, encoding: Encoding, task: Task, column: Register) -> None:
        self.encoding, self._task, self._function = encoding, task, column.function
        self._values = task.values + column.shift_zeros_in(PANEL.bit_length() - 1) * task.at.panel_step
        self._column = column

    def _setting(self, origin: Register, dtype: DType, depth: Register) -> Register:
        size, blocks, function = self.encoding.block_size, self._task.at.blocks, self._function
        if self.encoding.block_axis == 0:
            number = self._column * blocks + (depth / size * PANEL if size else 0)
            stored = function.load(origin + number * dtype.itemsize, dtype, PANEL)
        else:
            number = depth * blocks + (self._column / size if size else 0)
            stored = function.load(origin + number * dtype.itemsize, dtype).splat(PANEL)
        return as_float32(stored, self._task.target)

    def scale(self, depth: Register) -> Register | None:
        dtype = self.encoding.scales
        return None if dtype is None else self._setting(self._task.scales, dtype, depth)

    def zero(self, depth: Register) -> Register | None:
        dtype = self.encoding.zeros
        return None if dtype is None else self._setting(self._task.zeros, dtype, depth)

    @property
    def offset(self) -> int:
        """The call's, and what `word` adds to signed integers."""
        encoding = self.encoding
        return encoding.offset + (2 ** (encoding.bits - 1) if encoding.is_signed and encoding.bits < 8 else 0)

    def _step(self, depth: Register, number: int, dtype: DType) -> Register:
        """The step that starts at row `depth + number`."""
        row_bytes = PANEL * self.encoding.bits // 8
        address = self._values + depth * row_bytes + number * row_bytes
        if number * row_bytes % CACHE_LINE == 0:
            self._function.prefetch(address + _AHEAD_BYTES)
        return self._function.load(address, dtype, PANEL)

    def word(self, depth: Register, number: int = 0) -> Register:
        """A step of integers that share bytes, made unsigned."""
        bits, word = self.encoding.bits, self._step(depth, number, INT32)
        signs = sum(1 << (shift + bits - 1) for shift in field_shifts(bits)) - 2**32
        return word ^ signs if self.encoding.is_signed else word

    def _rows(self, depth: Register) -> Iterator[tuple[Register, int]]:
        """An iteration's rows as floats, each with the number that has been added to it on the way."""
        dtype, bits, unrolled = self.encoding.dtype, self.encoding.bits, self.encoding.unrolled
        if bits >= 8:
            loaded = (
                self._step(depth, each, INT8 if self.encoding.is_signed else dtype)
                for each in range(unrolled)
            )
            yield from ((as_float32(each, self._task.target), 0) for each in loaded)
            return
        for word in (self.word(depth, each) for each in range(0, unrolled, 32 // bits)):
            # With ones above each half, one mask keeps an integer where it is and also picks the exponent at
            # which its lowest bit is worth 1. That saves a shift and a conversion.
            halves = [each | 0x7FFF0000 for each in (word, word.shift_zeros_in(16))]
            for half, shift in (divmod(each, 16) for each in field_shifts(bits)):
                power = _FRACTION_BITS - shift
                mask = (_BIAS + power) << _FRACTION_BITS | (2**bits - 1) << shift
                yield (halves[half] & mask).view(FLOAT32), 2**power

    def widen(self, start: Register, stop: Register, use: Callable[[Register, int, Register], None]) -> None:
        """Emits a loop that calls `use(depth, number, weights)` for each row, `depth + number`."""
        function, encoding = self._function, self.encoding
        with function.loop(start, stop, encoding.unrolled) as depth:
            for number, (row, added) in enumerate(self._rows(depth)):
                with function.when(depth + number < stop) if encoding.is_ragged and number else nullcontext():
                    crosses_blocks = encoding.block_axis == 1 or encoding.block_size % encoding.unrolled
                    if number == 0 or crosses_blocks:
                        scale, zero = self.scale(depth + number), self.zero(depth + number)
                    whole = added + self.offset
                    if zero is not None and encoding.zeros not in FLOATS:
                        row -= zero + whole  # Sums of these integers are exact.
                    else:
                        row = row - whole if whole else row
                        row = row if zero is None else row - zero
                    use(depth, number, row if scale is None else row * scale)
