"""A fused loop nest as a function, vectorised along its last axis.

    for each point of the kept axes:          (the task's bounds cut these)
        for each pass:
            for each point of the reduced axes: accumulate, and store elements
        store the row's results

Sizes, strides and most constants are arguments, so that many kernels share their code. What is built
into it is whether a stride is 0, 1 or -1, and the `Form` that `nest_form.py` chooses.

A nest that transposes goes tile by tile instead of row by row. See `Tiling`.
"""

import ast
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeAlias

from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, UINT8, WIDE_FLOATS, DType
from oarlock.kernels.compiler import ARENA, REDUCTIONS, Instruction, LoopNest, Store
from oarlock.kernels.cpu.codegen.accumulators import Accumulator, combine
from oarlock.kernels.cpu.codegen.arguments import SHARED, WORD, Address, Argument, Word, Words, float_words
from oarlock.kernels.cpu.codegen.arithmetic import compute
from oarlock.kernels.cpu.codegen.builder import Function, Module, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.nest_form import MOST_NARROW_TERMS, MOST_SPLIT_COLUMNS, Form, stride_class
from oarlock.kernels.cpu.codegen.target import CACHE_LINE
from oarlock.kernels.cpu.codegen.transposing import Matrix, copy_transposed

# A tile's columns are a multiple of every nest's lanes.
_TILE_ROWS, _TILE_COLUMNS = 128, 128
# So is this, for a nest with reductions.
PARTIAL_COLUMN_MULTIPLE = 64
# The same for a row block. Each of its rows is a stream for the processor's prefetcher to follow.
_BLOCK_ROWS, _BLOCK_COLUMNS = 8, 4096
_ROWS_AHEAD = 4
_SAVED_BYTES = _BLOCK_COLUMNS * WORD


def _is_passed(instruction: Instruction) -> bool:
    """Whether it is a constant that is passed as an argument. The few that LLVM can exploit are inlined."""
    is_float = instruction.kind == "constant" and instruction.dtype in WIDE_FLOATS
    return is_float and instruction.detail not in ("0.0", "1.0", "2.0", "0.5", "inf")


def structure(nest: LoopNest, form: Form) -> Hashable:
    """All that the code depends on, so that equal kernels are compiled once."""
    accesses = tuple(
        (each.buffer and each.buffer.dtype, *map(stride_class, each.strides)) for each in nest.accesses
    )
    instructions = tuple(
        each._replace(detail=None) if _is_passed(each) else each for each in nest.instructions
    )
    return nest.reduced, len(nest.sizes), accesses, instructions, nest.stores, form


class Parts(NamedTuple, Generic[Word]):
    """A kernel's first arguments. They are 0 unless a bind cuts its first reduced axis into parts."""

    # Whether each task reduces only its range of that axis, and leaves its results in the shared memory.
    is_part: Word
    # How many such results it merges, instead of reducing anything itself.
    merged: Word


def part_bytes(nest: LoopNest) -> int:
    return sum(each.kind in REDUCTIONS for each in nest.instructions) * MOST_SPLIT_COLUMNS * WORD


# Where the nest's shape lies among its arguments, in bytes.
SHAPE_OFFSET = len(Parts._fields) * WORD


def arguments(nest: LoopNest, checks_before: int) -> list[Argument]:
    """In the order in which `_Writer` reads them."""
    words: list[Argument] = [*Parts(0, 0), *nest.shape, *nest.sizes, checks_before, Address(SHARED)]
    words += float_words([float(each.detail) for each in nest.instructions if _is_passed(each)])
    for buffer, strides, offset in nest.accesses:
        words += [offset if buffer is None else Address(buffer, offset), *strides]
    return words


def write_nest(nest: LoopNest, form: Form) -> Module:
    """A kernel with the parameters that `runtime/tasks.py` describes.

    Columns are the last axis if that is kept, and rows are the other kept axes, flattened. A tiled axis
    counts as the innermost of them. The members of a reduction that can be split are its first reduced axis.
    """
    module = Module()
    writer = _Writer(Function(module, "kernel", 10 if form.can_split else 7), nest, form)
    (writer.write_column_sums if form.adds_to_partials else writer.write)()
    return module


def _look_up(table: Register, index: Register, dtype: DType) -> Register:
    """Any byte is a valid index, so no lane needs a mask. Shifts extract bytes faster than shuffles do."""
    function = table.function
    if index.lanes < WORD:
        return function.load(table + index.astype(INT64) * dtype.itemsize, dtype)
    words = index.reinterpret(INT64)
    result = function.constant(0, dtype, index.lanes)
    for lane in range(index.lanes):
        byte = words.lane(lane // WORD).shift_zeros_in(8 * (lane % WORD)) & 255
        result = result.with_lane(function.word(lane), function.load(table + byte * dtype.itemsize, dtype))
    return result


_Range: TypeAlias = tuple[Register, Register]


class _RowBlock(NamedTuple):
    """A range of the reduced axis, and where one vector's accumulators wait for the next range."""

    top: Register
    bottom: Register
    is_last: Register
    saved: Register


@dataclass
class _Point:
    """An insertion point: inside the loops over `axes`, with the `known` instructions computed."""

    cursors: list[Register]
    axes: frozenset[int] = frozenset()
    known: dict[int, Register] = field(default_factory=dict)
    # Inside the vector loop: how many elements are left, the present vector's included.
    remaining: Register | None = None


class _Writer:
    def __init__(self, function: Function, nest: LoopNest, form: Form) -> None:
        self._function, self._nest, self._form = function, nest, form
        self._varies, _ = nest.dependence
        self._last = len(nest.shape) - 1
        self._lanes = form.lanes
        given, self._bases, *self._bounds = function.parameters[:6]
        words = Words(given)
        is_part, self._earlier_parts = words.take(len(Parts._fields))
        self._shape, self._sizes = words.take(len(nest.shape)), words.take(len(nest.sizes))
        (self._checks_before,) = words.take(1)
        self._scratch = words.location(self._bases)
        # A cursor is an address, or for a position the number itself. Steps are in the same unit.
        self._start = _Point([])
        for number, instruction in enumerate(nest.instructions):
            if _is_passed(instruction):
                self._start.known[number] = words.take(1)[0].view(FLOAT64).astype(instruction.dtype)
        self._steps: list[list[Register | int]] = []
        for buffer, strides, _ in nest.accesses:
            self._start.cursors.append(words.take(1)[0] if buffer is None else words.location(self._bases))
            unit = 1 if buffer is None else buffer.dtype.itemsize
            classes = zip(map(stride_class, strides), words.take(len(strides)), strict=True)
            self._steps.append([(stride if fixed is None else fixed) * unit for fixed, stride in classes])
        if form.can_split:
            (first, end, part), axis = function.parameters[7:], nest.reduced.index(True)
            self._part = (is_part > 0).select(part, -1)
            whole = (self._earlier_parts > 0).select(0, self._shape[axis])
            self._shape[axis] = (is_part > 0).select(end - first, whole)
            self._start.cursors = self._moved(self._start, axis, first).cursors

    def write(self) -> None:
        nest, (first_row, end_row, first_column, end_column) = self._nest, self._bounds
        roots = [number for store in nest.stores for number in store.inputs]
        roots += [each.operands[0] for each in nest.instructions if each.kind in REDUCTIONS]
        self._evaluate(self._start, roots)
        row_axes = [axis for axis in nest.axes(reduced=False) if axis != self._last]
        if tiling := self._form.tiling:
            row_axes.sort(key=lambda axis: axis == tiling.axis)
        with (
            self._outer_rows(row_axes, first_row, end_row, roots) as (outer, passed, all_rows),
            self._tiles(outer, all_rows, (first_column, end_column)) as (tile, rows, columns),
            self._function.loop(*rows) as row,
        ):
            point = self._moved(tile, row_axes[-1], row) if row_axes else replace(tile, known={**tile.known})
            self._evaluate(point, roots)
            if nest.reduced[-1]:
                self._write_row(point, passed + row)
            else:
                with self._vectors(*columns) as (column, block):
                    inner = replace(self._moved(point, self._last, column), remaining=end_column - column)
                    if self._form.prefetches_rows and row_axes:
                        self._prefetch_later_row(inner, row_axes[-1], _ROWS_AHEAD)
                    self._write_row(inner, (passed + row) * self._shape[-1] + column, block)
        self._function.finish()

    def write_column_sums(self) -> None:
        """For an epilogue. A vector's sums stay in registers down a block of rows, which is in cache."""
        nest, function = self._nest, self._function
        (first_row, end_row, first_column, end_column), axes = self._bounds, nest.axes(reduced=True)
        sums = [each for each in nest.instructions if each.kind in REDUCTIONS]
        roots = [*(store.value for store in nest.stores), *(each.operands[0] for each in sums)]
        padded_columns = (self._shape[-1] + (PARTIAL_COLUMN_MULTIPLE - 1)) & -PARTIAL_COLUMN_MULTIPLE
        self._evaluate(self._start, roots)
        with (
            self._outer_rows(axes, first_row, end_row, roots) as (outer, _, (first, end)),
            function.loop(first, end, MOST_NARROW_TERMS) as top,
            function.loop(first_column, end_column, self._lanes) as column,
        ):
            vector = replace(self._moved(outer, self._last, column), remaining=end_column - column)
            self._evaluate(vector, roots)
            totals = [
                Accumulator(function, each.kind, FLOAT32, each.dtype, self._lanes, True) for each in sums
            ]
            with function.loop(top, (top + MOST_NARROW_TERMS).at_most(end)) as row:
                point = self._moved(vector, axes[-1], row)
                self._prefetch_later_row(point, axes[-1], (end - first).at_most(MOST_NARROW_TERMS))
                self._evaluate(point, roots)
                for each, total in zip(sums, totals, strict=True):
                    total.add(point.known[each.operands[0]])
                for mask in self._full_or_tail(point) if nest.stores else ():
                    for store in nest.stores:
                        self._store(point, store, mask)
            # The lanes past the row's end go to padding that nothing reads.
            for number, total in enumerate(totals):
                address = function.parameters[6] + (number * padded_columns + column) * WORD
                earlier = function.load(address, FLOAT64, self._lanes)
                function.store(address, earlier + total.result().astype(FLOAT64))
        function.finish()

    def _prefetch_later_row(self, point: _Point, axis: int, ahead: Operand) -> None:
        for (buffer, strides, _), cursor, steps in zip(
            self._nest.accesses, point.cursors, self._steps, strict=True
        ):
            if buffer is not None and stride_class(strides[-1]) == 1 and stride_class(strides[axis]) is None:
                for offset in range(0, self._lanes * buffer.dtype.itemsize, CACHE_LINE):
                    self._function.prefetch(cursor + steps[axis] * ahead + offset)

    @contextmanager
    def _vectors(self, first: Register, end: Register) -> Iterator[tuple[Register, _RowBlock | None]]:
        """Loops over the vectors of these columns, once for each row block if the form has those."""
        function = self._function
        if not self._form.has_row_blocks:
            with function.loop(first, end, self._lanes) as column:
                yield column, None
            return
        rows, scratch = self._shape[self._nest.reduced.index(True)], function.parameters[6]
        # An empty reduction still has results, so there is always one block.
        with (
            function.loop(first, end, _BLOCK_COLUMNS) as left,
            function.loop(0, rows.at_least(1), _BLOCK_ROWS) as top,
        ):
            bottom = (top + _BLOCK_ROWS).at_most(rows)
            with function.loop(left, (left + _BLOCK_COLUMNS).at_most(end), self._lanes) as column:
                yield column, _RowBlock(top, bottom, bottom >= rows, scratch + (column - left) * WORD)

    @contextmanager
    def _outer_rows(
        self, axes: list[int], first: Register, end: Register, roots: list[int]
    ) -> Iterator[tuple[_Point, Register, _Range]]:
        """Loops over all the axes but the innermost, whose own loop spares a short row any divisions.

        Yields the point, how many rows come before it, and the task's range of the innermost axis.
        """
        function = self._function
        if len(axes) < 2:
            yield self._start, function.word(0), (first, end)
            return
        size, (slowest, *middle) = self._shape[axes[-1]], axes[:-1]
        # The outer axes are counted with carries, so only the first point takes divisions.
        rest, counters = first / size, {}
        for axis in reversed(middle):
            counters[axis], rest = Variable(rest % self._shape[axis]), rest / self._shape[axis]
        counters[slowest] = Variable(rest)
        with function.loop(first / size, (end + size - 1) / size) as outer:
            point, passed, carry = self._start, outer * size, function.word(1)
            for axis, counter in counters.items():
                point, following = self._moved(point, axis, counter.value), counter.value + carry
                wraps = following >= self._shape[axis]
                counter.value, carry = wraps.select(0, following), wraps.astype(INT64)
            self._evaluate(point, roots)
            yield point, passed, ((first - passed).at_least(0), (end - passed).at_most(size))

    @contextmanager
    def _tiles(self, point: _Point, rows: _Range, columns: _Range) -> Iterator[tuple[_Point, _Range, _Range]]:
        """Loops over the tiles, and yields the rows and columns of one. An untiled task is one tile."""
        if (tiling := self._form.tiling) is None:
            yield point, rows, columns
            return
        function, nest = self._function, self._nest
        with function.loop(*rows, _TILE_ROWS) as top, function.loop(*columns, _TILE_COLUMNS) as left:
            height, width = (rows[1] - top).at_most(_TILE_ROWS), (columns[1] - left).at_most(_TILE_COLUMNS)
            cursors, free = list(point.cursors), function.parameters[6]
            for access in tiling.accesses:
                buffer, steps = nest.accesses[access].buffer, self._steps[access]
                assert buffer is not None
                size, row_bytes = buffer.dtype.itemsize, _TILE_COLUMNS * buffer.dtype.itemsize
                original = Matrix(cursors[access] + top * size + left * steps[-1], steps[-1])
                copy_transposed(original, Matrix(free, row_bytes), width, height, buffer.dtype)
                # From here on the access reads the copy, with the same row and column numbers.
                cursors[access] = free - top * row_bytes - left * size
                steps[tiling.axis], steps[-1] = row_bytes, size
                free += _TILE_ROWS * row_bytes
            yield replace(point, cursors=cursors), (top, top + height), (left, left + width)

    def _moved(self, point: _Point, axis: int, index: Register) -> _Point:
        steps = (each[axis] for each in self._steps)
        cursors = [
            cursor if isinstance(step, int) and not step else cursor + index * step
            for cursor, step in zip(point.cursors, steps, strict=True)
        ]
        return _Point(cursors, point.axes | {axis}, dict(point.known), point.remaining)

    def _reduced_points(
        self, point: _Point, axes: Sequence[int], roots: list[int], block: _RowBlock | None = None
    ) -> Iterator[_Point]:
        """Emits the loops over `axes`. Yields once for their body, or once for each unrolled point."""
        self._evaluate(point, roots)
        if not axes:
            yield point
        elif (size := self._form.unrolled[axes[0]]) is not None:
            for number in range(size):
                yield from self._reduced_points(
                    self._moved(point, axes[0], self._function.word(number)), axes[1:], roots
                )
        else:
            axis = axes[0]
            start, stop = (block.top, block.bottom) if block else (0, self._shape[axis])
            with self._function.loop(start, stop, self._lanes if axis == self._last else 1) as index:
                inner = self._moved(point, axis, index)
                if axis == self._last:
                    inner.remaining = self._shape[axis] - index
                yield from self._reduced_points(inner, axes[1:], roots)

    def _write_row(self, point: _Point, row_number: Register, block: _RowBlock | None = None) -> None:
        nest, function = self._nest, self._function
        accumulators: dict[int, Accumulator] = {}
        for pass_number, (reductions, stores) in enumerate(nest.passes()):
            sources = {number: nest.instructions[number] for number in reductions}
            accumulators = {
                number: Accumulator(
                    function,
                    each.kind,
                    nest.instructions[each.operands[0]].dtype,
                    each.dtype,
                    self._lanes,
                    self._form.has_short_sums,
                )
                for number, each in sources.items()
            }
            roots = [each.operands[0] for each in sources.values()] + [
                number for store in stores for number in store.inputs
            ]
            if block:
                with function.when(block.top > 0):
                    for index, accumulator in enumerate(accumulators.values()):
                        accumulator.resume(block.saved + 2 * index * _SAVED_BYTES, _SAVED_BYTES)
            for inner in self._reduced_points(point, nest.axes(reduced=True), roots, block):
                if pass_number == 1 and nest.reduced[-1] and (kept := nest.axes(reduced=False)):
                    # This pass finds its row in cache, so memory is free to deliver the next row.
                    self._prefetch_later_row(inner, kept[-1], 1)
                for mask in self._full_or_tail(inner):
                    for number, accumulator in accumulators.items():
                        accumulator.add(inner.known[sources[number].operands[0]], mask)
                    for store in stores:
                        self._store(inner, store, mask)
            for number, accumulator in accumulators.items():
                if nest.reduced[-1]:
                    accumulator.merge_lanes()
                point.known[number] = accumulator.result()
        with ExitStack() as finishing:
            if block:
                for index, accumulator in enumerate(accumulators.values()):
                    accumulator.save(block.saved + 2 * index * _SAVED_BYTES, _SAVED_BYTES)
                finishing.enter_context(function.when(block.is_last))
            if self._form.can_split:
                self._exchange_parts(point, accumulators, row_number)
                finishing.enter_context(function.when(self._part < 0))
            stores = [store for store in nest.stores if not store.per_element]
            self._evaluate(point, [store.value for store in stores])
            for mask in self._full_or_tail(point) if stores else ():
                for store in stores:
                    self._store(point, store, mask)

    def _exchange_parts(
        self, point: _Point, accumulators: dict[int, Accumulator], row_number: Register
    ) -> None:
        function, mask = self._function, self._mask(point)
        for index, (number, accumulator) in enumerate(accumulators.items()):
            dtype, lanes = accumulator.wide_dtype, 1 if point.remaining is None else self._lanes
            first = self._scratch + index * MOST_SPLIT_COLUMNS * WORD + row_number * dtype.itemsize
            with function.when(self._part >= 0):
                function.store(first + self._part * part_bytes(self._nest), accumulator.wide_result(), mask)
            with function.loop(0, self._earlier_parts) as part:
                accumulator.merge(function.load(first + part * part_bytes(self._nest), dtype, lanes, mask))
            point.known[number] = accumulator.result()

    def _mask(self, point: _Point) -> Register | None:
        """The mask of the lanes that lie within the row, or None if every vector is whole."""
        if point.remaining is None or self._lanes == 1 or self._form.tail == 0:
            return None
        return self._function.first_lanes(point.remaining, self._lanes)

    def _full_or_tail(self, point: _Point) -> Iterator[Register | None]:
        """Writes the caller's loop body for a whole vector, and again, masked, for the last of a row."""
        if point.remaining is None or self._lanes == 1 or self._form.tail == 0:
            yield None
        else:
            tail = self._form.tail
            for is_full in self._function.either(point.remaining >= self._lanes):
                yield None if is_full else self._function.first_lanes(tail or point.remaining, self._lanes)

    def _lane_cursors(self, point: _Point, access: int, always: bool = False) -> Register:
        """One address if the lanes are adjacent or all the same, unless `always`; otherwise one for each."""
        cursor, step = point.cursors[access], self._steps[access][-1]
        if point.remaining is None or (isinstance(step, int) and step >= 0 and not (always and step)):
            return cursor
        return cursor + self._function.lane_numbers(self._lanes) * step

    def _load(self, point: _Point, load: Instruction, mask: Register | None) -> Register:
        lanes, step = self._lanes, self._steps[load.detail][-1]
        if mask is None and isinstance(step, int) and step < 0:
            backwards = self._function.load(
                point.cursors[load.detail] + (lanes - 1) * step, load.dtype, lanes
            )
            return backwards.shuffle(range(lanes)[::-1])
        return self._function.load(self._lane_cursors(point, load.detail), load.dtype, lanes, mask)

    def _store(self, point: _Point, store: Store, mask: Register | None) -> None:
        function = self._function
        value = point.known[store.value].splat(1 if point.remaining is None else self._lanes)
        address = self._lane_cursors(point, store.access)
        if store.offset is None or store.valid is None:
            function.store(address, value, mask)
            return
        with function.when(point.known[store.valid]):
            address += point.known[store.offset] * value.dtype.itemsize
            if address.lanes == 1 and value.lanes > 1:
                # This is a row of a table, which other cores may hold in their caches.
                function.prefetch_for_write(address)
                function.prefetch_for_write(address + (value.lanes * value.dtype.itemsize - 1))
            if store.combine != "assign":
                value = combine(store.combine, function.load(address, value.dtype, value.lanes, mask), value)
            function.store(address, value, mask)

    def _evaluate(self, point: _Point, roots: Sequence[int]) -> None:
        """Emits the instructions that `roots` need and that are invariant in the loops further in."""
        instructions, function = self._nest.instructions, self._function
        pending = [
            n for n in self._nest.needed_by(roots) if n not in point.known and self._varies[n] <= point.axes
        ]
        loads = [n for n in pending if instructions[n].kind == "load" and self._last in self._varies[n]]
        if loads:
            loaded = {n: Variable(function.constant(0, instructions[n].dtype, self._lanes)) for n in loads}
            for mask in self._full_or_tail(point):
                for number, variable in loaded.items():
                    variable.value = self._load(point, instructions[number], mask)
            point.known.update((number, variable.value) for number, variable in loaded.items())
        for number in pending:
            instruction = instructions[number]
            is_ready = instruction.kind not in REDUCTIONS and all(
                each in point.known for each in instruction.operands
            )
            if is_ready and number not in point.known:
                point.known[number] = self._compute(point, instruction)

    def _compute(self, point: _Point, instruction: Instruction) -> Register:
        kind, dtype, numbers, detail = instruction
        function, operands = self._function, [point.known[number] for number in numbers]
        if kind == "constant":
            return function.constant(float(detail) if dtype in FLOATS else ast.literal_eval(detail), dtype)
        if kind == "size":
            return self._sizes[int(detail)]
        if kind == "load":
            return function.load(point.cursors[detail], dtype)
        if kind == "position":
            return self._lane_cursors(point, detail, always=True)
        if kind == "gather" and operands[0].dtype == UINT8:
            return _look_up(point.cursors[detail], operands[0], dtype)
        if kind == "gather":
            offset, valid = operands
            address = self._lane_cursors(point, detail, always=offset.lanes > 1) + offset * dtype.itemsize
            is_vector = offset.lanes > 1 or (
                point.remaining is not None and self._nest.accesses[detail].strides[-1] != 0
            )
            mask = self._mask(point) if is_vector else None
            return function.load(
                address, dtype, self._lanes if is_vector else 1, valid if mask is None else mask & valid
            )
        if kind == "check":
            self._check(point, detail, *operands)
            return operands[0]
        return compute(kind, dtype, operands, self._form.converts_float16)

    def _check(self, point: _Point, number: int, valid: Register, index: Register, limit: Register) -> None:
        function, mask = self._function, self._mask(point) if valid.lanes > 1 else None
        failed = ~valid if mask is None else ~valid & mask
        with (
            function.when(failed.any()),
            function.loop(0, failed.lanes) as lane,
            function.when(failed.astype(INT64).lane(lane).equals(1)),
        ):
            slot = function.load(self._bases + ARENA * WORD)
            with function.when(function.compare_exchange(slot, 0, self._checks_before + number + 1)):
                function.store(slot + WORD, index.lane(lane))
                function.store(slot + 2 * WORD, limit)
