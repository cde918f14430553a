"""Binary search, and the positions of a mask's true elements. Neither branches on single elements."""

from oarlock.graph.dtypes import BOOL, INT64, DType
from oarlock.graph.ir.calls import FindTrue, SearchSorted
from oarlock.graph.sizes import product
from oarlock.kernels.cpu.codegen.arguments import WORD, Address, Argument, Words, address_of
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.limits import SEARCH_CYCLES
from oarlock.kernels.cpu.runtime.tasks import Launch, ceiling, divided_up, launch_by_rows

# This many searches run side by side, so that their cache misses overlap.
_GROUP = 8
# A mask is tested this many elements at a time, and a block with nothing true is skipped.
_BLOCK = 32


class SearchKernel:
    """The `BuiltInKernel` for `SearchSorted`."""

    def __init__(self, call: SearchSorted, target: Target) -> None:
        self._call, variant = call, (call.values.dtype, call.right)
        self._code = compile_once(("searchsorted", variant), target, lambda: _write_search(*variant))

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        sequences, values, result = self._call.sequences, self._call.values, self._call.result
        rows, count = values.shape
        words = [address_of(sequences), address_of(values), Address(result), sequences.shape[1], count]
        cycles = product(values.shape) * SEARCH_CYCLES
        return launch_by_rows(self._code.address(), words, rows * ceiling(count, _GROUP), cycles)


def _is_less(first: Register, second: Register) -> Register:
    """NaN is larger than any number."""
    return ~(first >= second) & first.equals(first)


def _write_search(dtype: DType, right: bool) -> Module:
    function = Function(module := Module(), "kernel", 4)
    given, bases, first, end = function.parameters
    words = Words(given)
    sequences, values, result = (words.location(bases) for _ in range(3))
    length, count = words.take(2)
    groups = divided_up(count, _GROUP)
    with function.loop(first, end) as number:
        row = number / groups
        sequence = sequences + row * length * dtype.itemsize
        # A row's last group repeats its last value.
        indices = [
            row * count + (number % groups * _GROUP + each).at_most(count - 1) for each in range(_GROUP)
        ]
        sought = [function.load(values + index * dtype.itemsize, dtype) for index in indices]
        # Each answer lies from its `low` to `low + span`.
        lows, span = [Variable(function.word(0)) for _ in indices], Variable(length)
        with function.forever() as leave:
            leave.when(span.value.equals(0))
            half = (span.value + 1) >> 1
            for low, value in zip(lows, sought, strict=True):
                element = function.load(sequence + (low.value + half - 1) * dtype.itemsize, dtype)
                is_after = ~_is_less(value, element) if right else _is_less(element, value)
                low.value += half & -is_after.astype(INT64)
            span.value -= half
        for low, index in zip(lows, indices, strict=True):
            function.store(result + index * WORD, low.value)
    function.finish()
    return module


class FindTrueKernel:
    """The `BuiltInKernel` for `FindTrue`. It is one task."""

    def __init__(self, call: FindTrue, target: Target) -> None:
        self._call, self._code = call, compile_once("find_true", target, _write_find_true)

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        mask, result = self._call.mask, self._call.result
        words = [address_of(mask), Address(result), *mask.shape, *result.shape]
        return launch_by_rows(self._code.address(), words, 1, 0)


def _write_find_true() -> Module:
    function = Function(module := Module(), "kernel", 2)
    given, bases = function.parameters
    words = Words(given)
    mask, result = (words.location(bases) for _ in range(2))
    length, count = words.take(2)
    found, position = Variable(function.word(0)), Variable(function.word(0))

    def take(candidate: Register) -> None:
        """The next position overwrites this one, unless this one is true."""
        function.store(result + found.value * WORD, candidate)
        found.value += function.load(mask + candidate, BOOL).astype(INT64)

    with function.forever() as leave:
        block = position.value
        leave.when(block + _BLOCK > length)
        with function.when(function.load(mask + block, BOOL, _BLOCK).any()):
            for has_room in function.either(found.value + _BLOCK <= count):
                if has_room:
                    for offset in range(_BLOCK):
                        take(block + offset)
                else:
                    with function.loop(block, block + _BLOCK) as each, function.when(found.value < count):
                        take(each)
        position.value = block + _BLOCK
    with function.loop(position.value, length) as each, function.when(found.value < count):
        take(each)
    with function.loop(found.value, count) as index:
        function.store(result + index * WORD, 0)
    function.finish()
    return module
