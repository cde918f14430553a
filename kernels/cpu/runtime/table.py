"""A routine's launch table for all sizes, and the native code that binds a copy of it to the sizes of a run.

A table is a `Header`, the launches, and then their arguments. Binding evaluates each distinct size once, and
makes one native call. That stacks the arena's buffers, adds the sizes and offsets to the words that depend on
them, and has each launch choose its grid. So its cost does not depend on whether the sizes were seen before.
"""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import INT64
from oarlock.graph.size_function import SizeFunction
from oarlock.graph.sizes import Size, SizeValues
from oarlock.kernels import arena
from oarlock.kernels.arena import MOST_BYTES
from oarlock.kernels.compiler import ARENA, MemoryPlan
from oarlock.kernels.cpu.codegen.arguments import (
    PARTIAL_SUMS,
    SHARED,
    WORD,
    Address,
    Argument,
    Pointer,
    Word,
    Words,
    load_fields,
    store_fields,
)
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import Code, compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.runtime import tasks
from oarlock.kernels.cpu.runtime.tasks import (
    LAUNCH_BYTES,
    NEXT_LAUNCH_SLOT,
    Header,
    Launch,
    LaunchWords,
    divided_up,
)
from oarlock.kernels.cpu.runtime.workers import ARENA_HEADER, ERROR_BYTES, runtime

# A run that is estimated to be shorter does not check for signals. It ends soon enough even if the estimate
# is 500 times too low.
LEAST_CYCLES_TO_INTERRUPT = 1_000_000
_HEADER_WORDS = len(Header._fields)


class _Totals(NamedTuple, Generic[Word]):
    """The first of a bind's values. The buffers' offsets follow, and then the sizes."""

    table: Word
    arena_bytes: Word
    most_tasks: Word


class _Order(NamedTuple):
    """How the arena's buffers are stacked."""

    # The least offset of each, with the shared memory first.
    offsets: "array[int]"
    # Triples of positions among the values: a buffer's offset, its length, and the offset of one above it.
    edges: "array[int]"
    most_bytes: int


class BoundTable(NamedTuple):
    words: "array[int]"
    arena_bytes: int
    most_tasks: int
    result_shapes: list[tuple[int, ...]]


def _launch_position(number: int) -> int:
    return _HEADER_WORDS + number * LAUNCH_BYTES // WORD


class Table:
    def __init__(
        self, launches: Sequence[tuple[Launch, Size]], stoppable: int, memory: MemoryPlan, target: Target
    ) -> None:
        """Each launch comes with its cycles. A signal may stop a run before launch number `stoppable`."""
        self._memory, self._bind = memory, _native_bind(target)[0]
        buffers = [SHARED, *(buffer for born, _ in memory.lifetimes for buffer in born)]
        # The positions among the values of each buffer's offset, and of each distinct size.
        self._offsets = {buffer: number for number, buffer in enumerate(buffers, len(_Totals._fields))}
        self._owners = {**memory.owners, PARTIAL_SUMS: SHARED}
        self._sizes: dict[Size, int] = {}
        self._first_size = len(_Totals._fields) + len(buffers)
        # The words without their variable parts, and pairs of a word's position and a value to add to it.
        self._words: list[int] = [0] * _launch_position(len(launches))
        self._additions = array("q")

        undone = [launch.undoes for launch, _ in launches if launch.undoes is not None]
        end = len(launches) - len(undone)
        for position, number in enumerate((0, end, stoppable, min([stoppable, *undone]), end, len(launches))):
            self._point(position, _launch_position(number))
        self._words[Header._fields.index("negative_slots")] = -min([NEXT_LAUNCH_SLOT, *memory.slots.values()])
        for number, (launch, cycles) in enumerate(launches):
            pointers = Pointer(launch.arguments), Pointer(launch.hints)
            fields = (
                launch.kernel,
                pointers[0],
                launch.split,
                pointers[1],
                int(launch.takes_any_order),
                cycles,
                launch.partial_bytes,
            )
            self._put(_launch_position(number), fields)
            if launch.undoes is not None:
                self._point(_launch_position(number) + len(fields), _launch_position(launch.undoes))
        self._lengths = {buffer: self._value(arena.bytes_of(buffer)) for buffer in buffers[1:]}
        self._shapes = [[self._value(size) for size in shape] for shape, _ in memory.results]
        self._template, self._evaluate = array("q", self._words), SizeFunction(list(self._sizes))
        self._order: _Order | None = None

    def _value(self, size: Size) -> int:
        return self._sizes.setdefault(size, self._first_size + len(self._sizes))

    def _point(self, position: int, target: int) -> None:
        self._words[position] = target * WORD
        self._additions.extend((position, _Totals._fields.index("table")))

    def _put(self, position: int, arguments: Sequence[Argument]) -> None:
        words = self._words
        for each in arguments:
            if type(each) is Pointer:
                self._point(position, start := len(words))
                words += [0] * (len(each.arguments) + list(map(type, each.arguments)).count(Address))
                self._put(start, each.arguments)
            elif type(each) is Address:
                owner = self._owners.get(each.buffer, each.buffer)
                words[position] = self._memory.slots.get(owner, ARENA)
                position += 1
                self._put(position, [each.offset * each.buffer.dtype.itemsize])
                if owner not in self._memory.slots:
                    self._additions.extend((position, self._offsets[owner]))
            elif isinstance(each, int):
                words[position] = each
            else:
                self._additions.extend((position, self._value(each)))  # type: ignore[arg-type]
            position += 1

    def bind(self, size: SizeValues, threads: int) -> BoundTable:
        """Raises OverflowError for sizes that no machine has the memory for."""
        sizes, order = array("q", self._evaluate(size)), self._order or self._new_order(size)
        bound = self._bind_in_order(sizes, order, threads)
        if bound.arena_bytes > order.most_bytes:
            bound = self._bind_in_order(sizes, self._new_order(size), threads)
        return bound

    def _new_order(self, size: SizeValues) -> _Order:
        (pairs, most_bytes), offsets = arena.stacking_for(self._memory.lifetimes, size), self._offsets
        edges = array("q")
        for below, above in pairs:
            edges.extend((offsets[below], self._lengths[below], offsets[above or SHARED]))
        least = array("q", [ARENA_HEADER]) * len(offsets)
        self._order = _Order(least, edges, ARENA_HEADER + most_bytes)
        return self._order

    def _bind_in_order(self, sizes: "array[int]", order: _Order, threads: int) -> BoundTable:
        words = self._template[:]
        words[Header._fields.index("mailboxes") : _HEADER_WORDS] = array(
            "q", (runtime().mailboxes, threads, ERROR_BYTES, tasks.MOST_CYCLES_FOR_A_CALL)
        )
        values = array("q", _Totals(words.buffer_info()[0], 0, 0)) + order.offsets + sizes
        self._bind(values.buffer_info()[0], *order.edges.buffer_info(), *self._additions.buffer_info())
        _, arena_bytes, most_tasks = values[: len(_Totals._fields)]
        return BoundTable(
            words,
            arena_bytes,
            most_tasks,
            [tuple([values[each] for each in shape]) for shape in self._shapes],
        )


@functools.cache
def _native_bind(target: Target) -> "tuple[ctypes._CFunctionType, Code]":
    code = compile_once("bind", target, _write_bind)
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)(code.address()), code


def _write_bind() -> Module:
    """kernel(values, edges, their words, additions, their words)"""
    function = Function(module := Module(), "kernel", 5)
    values, edges, edge_words, additions, addition_words = function.parameters
    table = function.load(values)

    def value_at(position: Register) -> Register:
        return values + position * WORD

    with function.loop(edges, edges + edge_words * WORD, 3 * WORD) as address:
        below, length, above = map(value_at, Words(address).take(3))
        rounded = (
            divided_up(function.load(length).at_most(MOST_BYTES).at_least(1), arena.ALIGNMENT)
            * arena.ALIGNMENT
        )
        top = (function.load(below) + rounded).at_most(MOST_BYTES + 1)
        function.store(above, function.load(above).at_least(top))
    with function.loop(additions, additions + addition_words * WORD, 2 * WORD) as address:
        position, value = Words(address).take(2)
        word = table + position * WORD
        function.store(word, function.load(word) + function.load(value_at(value)))

    header = load_fields(table, Header)
    shared_bytes, most_tasks, cycles = (Variable(function.word(0)) for _ in range(3))
    top = function.load(values + len(_Totals._fields) * WORD)
    # Sizes that are about to be refused could overflow in a split function.
    with (
        function.when(top <= MOST_BYTES),
        function.loop(header.first, header.undo_end, LAUNCH_BYTES) as launch,
    ):
        at = load_fields(launch, LaunchWords)
        function.call(at.split, [at.hints, launch, table], INT64)
        at = load_fields(launch, LaunchWords)
        pieces = at.cycles / at.tasks.at_least(1) / header.most_cycles_for_a_call + 1
        store_fields(launch, LaunchWords, pieces=pieces, partials=top)
        shared_bytes.value = shared_bytes.value.at_least(at.shared_bytes + at.tasks * at.partial_bytes)
        most_tasks.value = most_tasks.value.at_least(at.tasks)
        cycles.value += at.cycles.at_most(LEAST_CYCLES_TO_INTERRUPT)
    with function.when(cycles.value < LEAST_CYCLES_TO_INTERRUPT):
        store_fields(table, Header, stoppable_end=0)
    store_fields(values, _Totals, arena_bytes=top + shared_bytes.value, most_tasks=most_tasks.value)
    function.finish()
    return module
