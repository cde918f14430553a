"""Stable sorts and selections: a radix sort that starts at the highest digit.

Elements become integer keys in the same order. A range of keys is dealt into buckets by the highest bits in
which they differ, and each bucket is sorted in the same way, until it is short enough to rank by comparing
all pairs. Each level uses up some bits, so the time is linear in the length on any input. A bucket that holds
none of the wanted ranks is left unsorted.

If only the first few ranks are wanted, the row is not copied. A vector loop picks out the keys that beat the
last wanted one so far, and the list of those candidates is cut back whenever it is full.
"""

from typing import Generic, NamedTuple

import numpy as np

from oarlock.graph.dtypes import INT32, INT64, UINT8, UINT32, UINT64, WIDE_FLOATS, DType
from oarlock.graph.ir.calls import Argsort
from oarlock.graph.sizes import derive
from oarlock.kernels.cpu.codegen.arguments import SHARED, WORD, Address, Argument, Word, Words, address_of
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target
from oarlock.kernels.cpu.library.limits import SORT_CYCLES
from oarlock.kernels.cpu.runtime.tasks import Launch, launch_with_workspaces

# Keys are read in blocks of this many.
_BLOCK = 16
# A range of up to this many keys is a leaf, which is ranked by comparing all pairs. A byte counts its ties.
_LEAF = 128
# A leaf's keys are ranked in groups of this size, which are held in registers.
_GROUP_BYTES = 128
# A level makes about a quarter as many buckets as it has keys, but no more than the caches have lines for.
_MOST_DIGIT_BITS = 13
# The least room for candidates beyond the wanted ranks, so that the list is seldom cut back.
_SPARE_CANDIDATES = 48


class _Settings(NamedTuple, Generic[Word]):
    length: Word
    start: Word
    width: Word
    # All ones for a descending sort, and otherwise 0.
    flip: Word
    # How many candidates make the list full.
    capacity: Word
    # A workspace is two lists, each with the positions and then the keys. Both steps are in bytes.
    keys_step: Word
    list_step: Word


class SortKernel:
    """The `BuiltInKernel` for `Argsort`."""

    def __init__(self, call: Argsort, target: Target) -> None:
        self._call, dtype = call, call.rows.dtype
        self._code = compile_once(("argsort", dtype), target, lambda: _write_argsort(dtype))

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call = self._call
        (rows, length), count = call.rows.shape, call.result.shape[1]
        capacity = derive(min, length, 2 * (call.start + count) + _SPARE_CANDIDATES)
        # A whole block may be appended to a nearly full list, and a whole group be read from its last key on.
        room = capacity + _BLOCK + _GROUP_BYTES // INT32.itemsize
        list_step = room * (WORD + _key_dtype(call.rows.dtype).itemsize)
        settings = _Settings(length, call.start, count, -call.descending, capacity, room * WORD, list_step)
        # The gap keeps two threads off one cache line.
        workspace = 2 * list_step + CACHE_LINE
        words = [address_of(call.rows), Address(call.result), Address(SHARED), workspace, *settings]
        cycles = rows * (length + capacity * SORT_CYCLES)
        return launch_with_workspaces(self._code.address(), words, rows, cycles, workspace)


def _key_dtype(dtype: DType) -> DType:
    return INT64 if dtype.itemsize == 8 else INT32


def _key(element: Register) -> Register:
    """A signed integer in the elements' order. The two zeros are equal, and every NaN is the largest key."""
    dtype = _key_dtype(element.dtype)
    if element.dtype in (UINT32, UINT64):
        return element.astype(dtype) ^ np.iinfo(dtype).min
    if element.dtype not in WIDE_FLOATS:
        return element.astype(dtype)
    bits, largest = (element + 0.0).view(dtype), np.iinfo(dtype).max
    return element.equals(element).select(bits ^ ((bits >> (8 * dtype.itemsize - 1)) & largest), largest)


class _List(NamedTuple):
    """The addresses of some keys, and of the position in the row that each came from."""

    keys: Register
    positions: Register
    dtype: DType

    def key(self, index: Register, lanes: int = 1) -> Register:
        return index.function.load(self.keys + index * self.dtype.itemsize, self.dtype, lanes)

    def position(self, index: Register, lanes: int = 1) -> Register:
        return index.function.load(self.positions + index * WORD, INT64, lanes)

    def put(self, index: Register, key: Register, position: Register) -> None:
        index.function.store(self.keys + index * self.dtype.itemsize, key)
        index.function.store(self.positions + index * WORD, position)

    def moved(self, step: Register) -> "_List":
        return _List(self.keys + step, self.positions + step, self.dtype)


class _Job(NamedTuple, Generic[Word]):
    """What all levels of one sort share: the list that gets the result, and the ranks to put in order."""

    keys: Word
    positions: Word
    list_step: Word
    first_rank: Word
    end_rank: Word


def _write_argsort(dtype: DType) -> Module:
    function, key_dtype = Function(module := Module(), "kernel", 10), _key_dtype(dtype)
    given, bases, first, end, _, _, scratch, first_row, end_row, part = function.parameters
    words = Words(given)
    elements, result, shared = (words.location(bases) for _ in range(3))
    workspace = shared + part * words.take(1)[0]
    at = _Settings(*words.take(len(_Settings._fields)))
    candidates, end_rank = _List(workspace + at.keys_step, workspace, key_dtype), at.start + at.width
    flip, job = at.flip.astype(key_dtype), function.stack_memory(len(_Job._fields) * WORD)

    def sort(count: Register, first_rank: Register) -> None:
        for number, word in enumerate(_Job(candidates.keys, workspace, at.list_step, first_rank, end_rank)):
            function.store(job + number * WORD, word)
        function.call("sort", [job, function.word(0), count, function.word(0), scratch], INT64)

    rows = function.loop(first_row + first, (first_row + end).at_most(end_row))
    with function.when(at.width > 0), rows as row:
        source = elements + row * at.length * dtype.itemsize

        def key_at(position: Register, lanes: int = 1, mask: Register | None = None) -> Register:
            return _key(function.load(source + position * dtype.itemsize, dtype, lanes, mask)) ^ flip

        whole = at.capacity & -_BLOCK
        with function.loop(0, whole, _BLOCK) as position:
            candidates.put(position, key_at(position, _BLOCK), position + function.lane_numbers(_BLOCK))
        rest = key_at(whole, _BLOCK, function.first_lanes(at.capacity - whole, _BLOCK))
        candidates.put(whole, rest, whole + function.lane_numbers(_BLOCK))

        count, bound = Variable(at.capacity), Variable(flip)
        with function.loop(at.capacity, at.length, _BLOCK) as block:
            with function.when(count.value >= at.capacity):
                sort(count.value, end_rank - 1)
                count.value, bound.value = end_rank, candidates.key(end_rank - 1)
            # The last block overlaps the one before. A key that equals the bound comes later, and so loses.
            beats = key_at(block.at_most(at.length - _BLOCK), _BLOCK) < bound.value
            with (
                function.when(beats.any()),
                function.loop(block, (block + _BLOCK).at_most(at.length)) as position,
            ):
                candidates.put(count.value, key := key_at(position), position)
                count.value += (key < bound.value).astype(INT64)

        sort(count.value, at.start)
        _copy(result + row * at.width * WORD, workspace + at.start * WORD, at.width * WORD)
    function.finish()
    _write_sort(module, key_dtype)
    return module


def _copy(target: Register, source: Register, size: Register) -> None:
    target.function.call("memcpy", [target, source, size], INT64)


def _bit_length(number: Register) -> Register:
    bits = 8 * number.dtype.itemsize
    return (bits - number.function.call(f"llvm.ctlz.i{bits}", [number, "i1 false"], number.dtype)).astype(
        INT64
    )


def _write_sort(module: Module, dtype: DType) -> None:
    """sort(job, first, end, step from the job's list to the one that holds this range, memory for counts)

    The range ends up in the job's list. Each level deals it from one of the two lists into the other.
    """
    function = Function(module, "sort", 5)
    given, first, end, step, counts = function.parameters
    job = _Job(*Words(given).take(len(_Job._fields)))
    result, length = _List(job.keys, job.positions, dtype), end - first
    group = _GROUP_BYTES // dtype.itemsize
    source, other_step = result.moved(step), job.list_step - step

    def finish_as_it_is() -> None:
        with function.when(step > 0):
            offset = first * dtype.itemsize
            _copy(result.keys + offset, source.keys + offset, length * dtype.itemsize)
            _copy(result.positions + first * WORD, source.positions + first * WORD, length * WORD)
        function.finish()

    with function.when(length <= _LEAF):
        _rank_all_pairs(source, result, first, length)
        function.finish()
    with function.when((end <= job.first_rank) | (first >= job.end_rank)):
        finish_as_it_is()
    least, most = _extremes(source, first, end)
    with function.when(least.equals(most)):
        finish_as_it_is()

    width = _bit_length(most - least)
    shift = (width - (_bit_length(length) - 2).at_most(_MOST_DIGIT_BITS)).at_least(0).astype(dtype)

    def counter_of(key: Register) -> Register:
        return counts + (key - least).shift_zeros_in(shift).astype(INT64) * WORD

    counts_end = counter_of(most) + WORD
    with function.loop(counts, counts_end, 4 * WORD) as counter:
        function.store(counter, function.constant(0, INT64, 4))
    with function.loop(first, end) as index:
        counter = counter_of(source.key(index))
        function.store(counter, function.load(counter) + 1)
    total = Variable(first)
    with function.loop(counts, counts_end, WORD) as counter:
        size = function.load(counter)
        function.store(counter, total.value)
        total.value += size
    other = result.moved(other_step)
    with function.loop(first, end) as index:
        place = function.load(counter := counter_of(key := source.key(index)))
        function.store(counter, place + 1)
        other.put(place, key, source.position(index))

    # Each counter has become its bucket's end. Neighbours that fit one group are ranked together.
    pending, bucket = Variable(first), Variable(first)
    with function.loop(counts, counts_end, WORD) as counter:
        bucket_end = function.load(counter)
        with function.when((bucket_end - pending.value > group) & (bucket.value > pending.value)):
            function.call("sort", [given, pending.value, bucket.value, other_step, counts_end], INT64)
            pending.value = bucket.value
        bucket.value = bucket_end
    function.call("sort", [given, pending.value, end, other_step, counts_end], INT64)
    function.finish()


def _extremes(source: _List, first: Register, end: Register) -> tuple[Register, Register]:
    """The least and the greatest key of a range that is at least a block long."""
    function, last = first.function, source.key(end - _BLOCK, _BLOCK)
    least, most = Variable(last), Variable(last)
    with function.loop(first, end - _BLOCK, _BLOCK) as index:
        keys = source.key(index, _BLOCK)
        least.value, most.value = least.value.at_most(keys), most.value.at_least(keys)
    suffix = f"v{_BLOCK}i{8 * source.dtype.itemsize}"
    return (
        function.call(f"llvm.vector.reduce.smin.{suffix}", [least.value], source.dtype),
        function.call(f"llvm.vector.reduce.smax.{suffix}", [most.value], source.dtype),
    )


def _rank_all_pairs(source: _List, result: _List, first: Register, length: Register) -> None:
    """Sorts a leaf with no branch on the keys: each goes after as many others as come before it."""
    function, dtype = first.function, source.dtype
    lanes, leaf_bytes = _GROUP_BYTES // dtype.itemsize, _LEAF * dtype.itemsize
    # The two lists may be the same, so the range is set aside.
    aside = _List(function.stack_memory(leaf_bytes), function.stack_memory(_LEAF * WORD), dtype)
    # For each key, how many are less. For each such rank, how many equal keys have been put there already.
    ranks, ties = function.stack_memory(leaf_bytes), function.stack_memory(_LEAF)
    with function.loop(0, length, lanes) as group:
        aside.put(group, keys := source.key(first + group, lanes), source.position(first + group, lanes))
        less = Variable(function.constant(0, dtype, lanes))
        with function.loop(first, first + length) as other:
            less.value += (source.key(other) < keys).astype(dtype)
        function.store(ranks + group * dtype.itemsize, less.value)
        function.store(ties + group, function.constant(0, UINT8, lanes))
    with function.loop(0, length) as index:
        rank = function.load(ranks + index * dtype.itemsize, dtype).astype(INT64)
        earlier = function.load(ties + rank, UINT8)
        function.store(ties + rank, earlier + 1)
        result.put(first + rank + earlier.astype(INT64), aside.key(index), aside.position(index))
