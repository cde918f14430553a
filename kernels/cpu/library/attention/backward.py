"""Attention's gradient, which computes the weights again for one row block of queries at a time.

A row block has its scores against all the keys at once. So the softmax and its gradient are those of the
small ops, and nothing need be kept of the forward pass. The block's gradient of the queries is then complete,
and it adds to its member's gradients of the keys and values.

If there are too few members for the threads, each is cut into *parts*, which take its row blocks in turn and
so have equal work under a causal mask. A *unit* is one part of one member. Each part has sums of its own,
and a second launch adds those up in order.
"""

import functools
import math
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from oarlock.graph.ir.calls import AttentionGrad
from oarlock.graph.sizes import Size, derive, floor_divide, product
from oarlock.kernels.cpu.codegen.accumulators import Accumulator
from oarlock.kernels.cpu.codegen.arguments import (
    SHARED,
    WORD,
    Address,
    Argument,
    Word,
    Words,
    address_of,
    byte_steps,
    load_fields,
    store_fields,
)
from oarlock.kernels.cpu.codegen.builder import Function, Module, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target
from oarlock.kernels.cpu.codegen.vector_math import exp_up_to_one
from oarlock.kernels.cpu.library.attention.scores import (
    SIZE,
    ScoreForm,
    Scores,
    score_form,
    score_words,
    source_steps,
)
from oarlock.kernels.cpu.library.matmul.binding import listed_axes
from oarlock.kernels.cpu.library.matmul.blocks import member_of
from oarlock.kernels.cpu.library.matmul.tiling import Tiling, TilingWords, multiply_row_block, read_tiling
from oarlock.kernels.cpu.runtime.tasks import (
    Axis,
    Header,
    Launch,
    LaunchWords,
    ceiling,
    divided_up,
    set_grid,
    task_count,
)

# A row block's queries are the depth of two of the matmuls, so more is faster while its scores stay in cache.
_LEAST_ROW_BLOCK, _MOST_ROW_BLOCK, _ROW_BLOCK_SCORES = 48, 144, 32 * 1024
# So much of a right operand stays in the first-level cache while the rows go by.
_PANEL_BYTES = 16 * 1024
# The number of parts reaches the kernels as the grid's columns, and so few of those are never cut.
_MOST_PARTS = 64


class _Settings(NamedTuple, Generic[Word]):
    queries: Word
    keys: Word
    members: Word
    row_block: Word
    # The bytes from one row of scores to the next.
    score_step: Word
    # The bytes of a unit's sums, and of a task's other memory.
    sums_bytes: Word
    workspace_bytes: Word


class _Hints(NamedTuple, Generic[Word]):
    members: Word
    row_blocks: Word
    keys: Word
    cycles: Word
    sums_bytes: Word
    workspace_bytes: Word


class _Matrix(NamedTuple):
    """An operand or a target. Steps are in bytes."""

    address: Register
    row_step: Register
    element_step: Register


class _Matrices(NamedTuple):
    query: _Matrix
    key: _Matrix
    value: _Matrix
    grad: _Matrix
    query_grad: _Matrix
    key_grad: _Matrix
    value_grad: _Matrix


class _Width(NamedTuple):
    """The tiles for results that are as wide as a head, its size, and that size in whole panels."""

    tiling: TilingWords[Register]
    size: Register
    padded: Register


class _Side(NamedTuple):
    """The keys with the queries, or the values with the result's gradient, which are treated alike.

    The two multiply to a row block's `scores`. Those become the left operand that is multiplied by the row
    block's `packed_rows`, and added to the side's sums.
    """

    size: Register
    tiling: TilingWords[Register]
    padded: Register
    # The transposed keys or values, in panels.
    packed_columns: Register
    packed_rows: Register
    scores: Register
    # Tables of offsets: the rows and the elements of the queries or the gradient, and the rows of the sums.
    rows: Register
    elements: Register
    sum_rows: Register


class AttentionGradKernel:
    """The `BuiltInKernel` for `AttentionGrad`. It takes any head size."""

    def __init__(self, call: AttentionGrad, target: Target) -> None:
        self._call, self._form = call, score_form(call, target)
        sizes = call.key.shape[-2], call.key.shape[-1], call.value.shape[-1]
        self._tilings = [Tiling(target, FLOAT32, columns) for columns in sizes]
        self._code = compile_once(
            ("attention_grad", self._form), target, functools.partial(_write, self._form)
        )
        self._splits = compile_once("split_attention_grad", target, _write_splits)

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call, lanes, (scoring, *tilings) = self._call, self._form.lanes, self._tilings
        *batch, queries, size = call.query.shape
        keys, width = call.value.shape[-2:]
        members, rows, columns = product(batch), derive(_row_block, queries, keys), scoring.padded(keys)
        padded = [tiling.padded(each) for tiling, each in zip(tilings, (size, width), strict=True)]
        # An odd number of cache lines keeps the rows in different sets of the cache.
        score_step = ceiling(columns * SIZE, 2 * CACHE_LINE) * 2 * CACHE_LINE + CACHE_LINE
        sums_bytes = _whole_lines(keys * sum(padded) * SIZE)
        # As `_Writer` takes them, each in whole cache lines.
        pieces = [keys * padded[0] * SIZE, rows * WORD, keys * WORD, rows * WORD, 2 * SIZE]
        for each, whole in zip((size, width), padded, strict=True):
            pieces += [columns * each * SIZE, rows * whole * SIZE, rows * score_step]
            pieces += [rows * WORD, each * WORD, keys * WORD]
        workspace_bytes = _whole_lines(sum(pieces) + len(pieces) * CACHE_LINE)

        matrices = [call.query, call.key, call.value, call.grad, *call.targets]
        steps, sources = list(map(byte_steps, matrices)), source_steps(call)
        words: list[Argument] = [Address(SHARED)]
        words += _Settings(queries, keys, members, rows, score_step, sums_bytes, workspace_bytes)
        for matrix, own in zip(matrices, steps, strict=True):
            words += [address_of(matrix), *own[-2:]]
        words += [*scoring.words, *tilings[0].words, size, padded[0], *tilings[1].words, width, padded[1]]
        words += score_words(call, sources)
        words += listed_axes(batch, *(each[:-2] for each in (*steps, *sources)))
        cycles = floor_divide(call.multiply_adds() + 32 * call.score_count(), lanes // 2)
        hints = _Hints(members, derive(_row_blocks, queries, keys), keys, cycles, sums_bytes, workspace_bytes)
        merge = Launch(self._code.address("merge"), words, self._splits.address("split_merge"), hints)
        return Launch(self._code.address(), words, self._splits.address(), hints, then=merge)


def _whole_lines(size: Size) -> Size:
    return ceiling(size, CACHE_LINE) * CACHE_LINE


def _row_block(queries: int, keys: int) -> int:
    """The queries in each of the fewest equal row blocks. It is a multiple of most tiles' rows."""
    most = min(max(_ROW_BLOCK_SCORES // max(keys, 1), _LEAST_ROW_BLOCK), _MOST_ROW_BLOCK)
    queries = max(queries, 1)
    return math.ceil(queries / math.ceil(queries / most) / 6) * 6


def _row_blocks(queries: int, keys: int) -> int:
    """With no queries there are still zeros to write."""
    return max(math.ceil(queries / _row_block(queries, keys)), 1)


def _write_splits() -> Module:
    """The grid's members are the units, and its rows count a task's row blocks, so a long task can be cut."""
    module = Module()
    for name in ("kernel", "split_merge"):
        function = Function(module, name, 3)
        given, launch, header = function.parameters
        hints, threads = load_fields(given, _Hints), load_fields(header, Header).threads
        tasks = task_count(hints.cycles.astype(FLOAT64), threads).at_most(threads)
        parts = _best_parts(hints, tasks)
        units, columns = hints.members * parts, Axis[Operand](parts, 1, 1)
        if name == "kernel":
            steps = divided_up(units, tasks) * divided_up(hints.row_blocks, parts)
            tasks = set_grid(launch, Axis(units, tasks, 1), Axis(steps, 1, 1), columns)[0].parts
            sums = (parts > 1).select(units, tasks) * hints.sums_bytes
            store_fields(launch, LaunchWords, shared_bytes=sums + tasks * hints.workspace_bytes)
        else:
            rows = (parts > 1).select(hints.members * hints.keys, 0)
            set_grid(launch, rows=Axis(rows, tasks, 1), columns=columns)
        function.finish()
    return module


def _best_parts(hints: _Hints[Register], tasks: Register) -> Register:
    """The number that gives the longest task the least work. Starting a unit counts as a row block."""
    function = tasks.function
    best, least = Variable(function.word(1)), Variable(function.word(2**62))
    most = (tasks * 2 / hints.members.at_least(1)).at_most(hints.row_blocks).at_most(_MOST_PARTS)
    with function.loop(1, most + 1) as parts:
        work = divided_up(hints.members * parts, tasks) * (divided_up(hints.row_blocks, parts) + 1)
        best.value = (work < least.value).select(parts, best.value)
        least.value = least.value.at_most(work)
    return best.value


def _write(form: ScoreForm) -> Module:
    module = Module()
    _Writer(Function(module, "kernel", 10), form).write()
    _Arguments(Function(module, "merge", 10), form).write_merge()
    return module


class _Arguments:
    """What both launches read."""

    def __init__(self, function: Function, form: ScoreForm) -> None:
        self._function, self._form = function, form
        given, bases, self._first, self._end, _, self._parts, *_ = function.parameters
        words = Words(given)
        self._shared = words.location(bases)
        self._at = _Settings(*words.take(len(_Settings._fields)))
        self._matrices = [_Matrix(words.location(bases), *words.take(2)) for _ in _Matrices._fields]
        self._scoring = read_tiling(words)
        self._widths = [_Width(read_tiling(words), *words.take(2)) for _ in range(2)]
        self._scores = Scores(form, words, bases)
        self._batch = words.rest()

    def _member(self, number: Register) -> tuple[_Matrices, list[Register]]:
        """Its matrices, and the sources of its scores."""
        found = member_of(
            self._batch, [*(each.address for each in self._matrices), *self._scores.sources], number
        )
        moved = (each._replace(address=address) for each, address in zip(self._matrices, found, strict=False))
        return _Matrices(*moved), found[len(self._matrices) :]

    def _both_sums(self, sums: Register) -> list[Register]:
        """Where a unit's gradients of the keys and of the values are summed."""
        return [sums, sums + self._at.keys * self._widths[0].padded * SIZE]

    def _put_sums(
        self, member: _Matrices, sums: Register, first: Operand, end: Register, parts: Register | None = None
    ) -> None:
        """Writes the gradients of those keys and values, adding up the sums of that many units."""
        function, lanes, step = self._function, self._form.lanes // 2, self._at.sums_bytes
        targets = member.key_grad, member.value_grad
        for target, own, (_, size, padded) in zip(targets, self._both_sums(sums), self._widths, strict=True):
            with function.loop(first, end) as key:
                source, row = own + key * padded * SIZE, target.address + key * target.row_step
                for count, start, stop in ((lanes, 0, size & -lanes), (1, size & -lanes, size)):
                    with function.loop(start * SIZE, stop * SIZE, count * SIZE) as offset:
                        total = Variable(function.load(source + offset, FLOAT32, count))
                        if parts is not None:
                            with function.loop(1, parts) as part:
                                total.value += function.load(source + offset + part * step, FLOAT32, count)
                        function.store(row + offset, total.value)

    def write_merge(self) -> None:
        """Its rows are the keys of all the members."""
        function, at, parts = self._function, self._at, self._parts
        with function.loop(self._first / at.keys, (self._end - 1) / at.keys + 1) as number:
            first, end = (each - number * at.keys for each in (self._first, self._end))
            sums = self._shared + number * parts * at.sums_bytes
            self._put_sums(self._member(number)[0], sums, first.at_least(0), end.at_most(at.keys), parts)
        function.finish()


class _Writer(_Arguments):
    def __init__(self, function: Function, form: ScoreForm) -> None:
        super().__init__(function, form)
        at, matrices, task = self._at, _Matrices(*self._matrices), function.parameters[-1]
        self._has_parts = self._parts > 1
        # The sums of all the units come first if they are to be merged. Otherwise each task has its own.
        self._own_sums = self._shared + task * (at.sums_bytes + at.workspace_bytes)
        after_all = self._shared + at.members * self._parts * at.sums_bytes + task * at.workspace_bytes
        self._free = self._has_parts.select(after_all, self._own_sums + at.sums_bytes)
        self._columns = divided_up(at.keys, self._scoring.columns) * self._scoring.columns
        self._packed_keys = self._take(at.keys * self._widths[0].padded * SIZE)
        self._score_rows = self._table(at.row_block, at.score_step)
        self._score_columns = self._table(at.keys, SIZE)
        self._query_grad_rows = self._table(at.row_block, matrices.query_grad.row_step)
        self._sides = [
            _Side(
                size,
                tiling,
                padded,
                self._take(self._columns * size * SIZE),
                self._take(at.row_block * padded * SIZE),
                self._take(at.row_block * at.score_step),
                self._table(at.row_block, left.row_step),
                self._table(size, left.element_step),
                self._table(at.keys, padded * SIZE),
            )
            for (tiling, size, padded), left in zip(
                self._widths, (matrices.query, matrices.grad), strict=True
            )
        ]
        # The largest elements of the unit's keys and values.
        self._largest = self._take(function.word(2 * SIZE))

    def _take(self, size: Register) -> Register:
        start, self._free = self._free, self._free + ((size + (CACHE_LINE - 1)) & -CACHE_LINE)
        return start

    def _table(self, count: Register, step: Operand) -> Register:
        table = self._take(count * WORD)
        with self._function.loop(0, count) as index:
            self._function.store(table + index * WORD, index * step)
        return table

    def write(self) -> None:
        function, at, parts = self._function, self._at, self._parts
        first_unit, end_unit = function.parameters[-3:-1]
        turns = divided_up(divided_up(at.queries, at.row_block).at_least(1), parts)
        with function.loop(self._first, self._end.at_most((end_unit - first_unit) * turns)) as step:
            unit, turn = first_unit + step / turns, step % turns
            member, sources = self._member(unit / parts)
            sums = self._has_parts.select(self._shared + unit * at.sums_bytes, self._own_sums)
            with function.when(turn.equals(0)):
                self._start_unit(member, sums)
            top = (turn * parts + unit % parts) * at.row_block
            with function.when(top < at.queries):
                self._add_row_block(member, sources, sums, top, (at.queries - top).at_most(at.row_block))
            with function.when(turn.equals(turns - 1) & ~self._has_parts):
                self._put_sums(member, sums, 0, at.keys)
        function.finish()

    def _start_unit(self, member: _Matrices, sums: Register) -> None:
        function, at, key, keys = self._function, self._at, member.key, self._sides[0]
        sizes = [key.row_step, key.element_step, at.keys, keys.size]
        function.call(keys.tiling.pack, [self._packed_keys, key.address, *sizes], INT64)
        for number, (side, right) in enumerate(zip(self._sides, (key, member.value), strict=True)):
            sizes = [right.element_step, right.row_step, side.size, at.keys]
            function.call(self._scoring.pack, [side.packed_columns, right.address, *sizes], INT64)
            if self._form.may_hide:
                largest = self._scores.largest_element(side.packed_columns, self._columns * side.size)
                function.store(self._largest + number * SIZE, largest)
        with function.loop(sums, sums + at.sums_bytes, CACHE_LINE) as address:
            function.store(address, function.constant(0, FLOAT32, CACHE_LINE // SIZE))

    def _add_row_block(
        self, member: _Matrices, sources: list[Register], sums: Register, top: Register, count: Register
    ) -> None:
        function, at, keys = self._function, self._at, self._sides[0]
        lefts = [each.address + top * each.row_step for each in (member.query, member.grad)]
        for side, left, matrix in zip(self._sides, lefts, (member.query, member.grad), strict=True):
            sizes = [matrix.row_step, matrix.element_step, count, side.size]
            function.call(side.tiling.pack, [side.packed_rows, left, *sizes], INT64)
        length, level = Variable(at.keys), function.constant(math.nan, FLOAT32)
        if self._form.may_hide:
            query, grad = (self._scores.largest_element(x.packed_rows, count * x.padded) for x in self._sides)
            key, value = (function.load(self._largest + number * SIZE, FLOAT32) for number in range(2))
            level = self._scores.hiding_level(keys.size, query, key, value, grad)
            length.value = self._scores.shown_keys(
                sources, (top, top + count), function.word(0), at.keys, level
            )
        # The hidden keys do count for a query that sees no other, or whose weights are NaN. That shows only
        # afterwards, and then the row block is done again.
        with function.forever() as leave:
            for side, left in zip(self._sides, lefts, strict=True):
                self._score(side, left, count, length.value)
            is_exact = Variable(function.constant(1, BOOL))
            with function.loop(0, count) as row:
                peak, total = self._differentiate_row(sources, top + row, row * at.score_step, length.value)
                is_exact.value &= (peak > level / 2) & (total > 0)
            leave.when(is_exact.value | length.value.equals(at.keys))
            length.value = at.keys
        self._write_query_grad(
            member.query_grad.address + top * member.query_grad.row_step, count, length.value
        )
        for side, own in zip(self._sides, self._both_sums(sums), strict=True):
            turned = [side.scores, self._score_columns, self._score_rows]
            sizes = [length.value, side.padded, count, function.word(1)]
            multiply_row_block(side.tiling, turned, side.packed_rows, [own, side.sum_rows], sizes)

    def _score(self, side: _Side, left: Register, count: Register, length: Register) -> None:
        """Whole panels of scores are quicker to store."""
        function, panel = self._function, self._scoring.columns
        step = (function.word(_PANEL_BYTES // SIZE) / (side.size.at_least(1) * panel)).at_least(1) * panel
        end = divided_up(length, panel) * panel
        with function.loop(0, end, step) as column:
            multiply_row_block(
                self._scoring,
                [left, side.rows, side.elements],
                side.packed_columns + column * side.size * SIZE,
                [side.scores + column * SIZE, self._score_rows],
                [count, (end - column).at_most(step), side.size, function.word(0)],
            )

    def _differentiate_row(
        self, sources: list[Register], query: Register, offset: Register, length: Register
    ) -> tuple[Register, Register]:
        """Returns the row's largest score, and the total of its weights before they are normalized.

        On the keys' side the dot products become their own gradient. On the values' side the gradient of the
        weights makes way for the weights, as they are after dropout.
        """
        function, form, scores, lanes = self._function, self._form, self._scores, self._form.lanes
        first, second = (side.scores + offset for side in self._sides)
        with function.when((rest := length & (lanes - 1)) > 0):
            last = second + (length - rest) * SIZE
            function.store(
                last, function.first_lanes(rest, lanes).select(function.load(last, FLOAT32, lanes), 0)
            )
        peak = scores.mask_row(first, sources, query, function.word(0), length)
        totals = [Accumulator(function, "sum", FLOAT32, FLOAT32, lanes, is_short=True) for _ in range(2)]
        if form.dropout is not None:
            # Drawing has a pass of its own, since it needs all the registers.
            with function.loop(0, length, lanes) as column:
                grads = function.load(second + column * SIZE, FLOAT32, lanes) * scores.dropout_scale
                grads = scores.is_kept(sources, query, column).select(grads + 0.0, -0.0)
                function.store(second + column * SIZE, grads)
        with function.loop(0, length * SIZE, lanes * SIZE) as place:
            weights = exp_up_to_one(function.load(first + place, FLOAT32, lanes) - peak)
            function.store(first + place, weights)
            totals[0].add(weights)
            totals[1].add(weights * function.load(second + place, FLOAT32, lanes))
        for each in totals:
            each.merge_lanes()
        total = totals[0].result()
        share, expected = function.constant(1, FLOAT32) / total, totals[1].result() / total
        with function.loop(0, length, lanes) as column:
            place = column * SIZE
            weights = function.load(first + place, FLOAT32, lanes) * share
            grads = function.load(second + place, FLOAT32, lanes)
            of_scores = scores.where_visible(weights * (grads - expected), sources, query, column, length)
            function.store(first + place, scores.scaled(of_scores))
            if form.zeroes_nan:
                weights = weights.equals(weights).select(weights, 0)
            if form.dropout is not None:
                # Only a dropped weight has the gradient -0, since adding 0 has made any other zero positive.
                weights = grads.view(INT32).equals(-(2**31)).select(0, weights * scores.dropout_scale)
            function.store(second + place, weights)
        return peak, total

    def _write_query_grad(self, target: Register, count: Register, length: Register) -> None:
        """It takes a piece of one panel at a time. With no keys there are still zeros to write."""
        function, side = self._function, self._sides[0]
        panel = side.tiling.columns
        depth = (function.word(_PANEL_BYTES // SIZE) / panel).at_least(128)
        with (
            function.loop(0, length.at_least(1), depth) as start,
            function.loop(0, side.size, panel) as column,
        ):
            multiply_row_block(
                side.tiling,
                [side.scores + start * SIZE, self._score_rows, self._score_columns],
                self._packed_keys + (column * self._at.keys + start * panel) * SIZE,
                [target + column * SIZE, self._query_grad_rows],
                [count, (side.size - column).at_most(panel), (length - start).at_most(depth), start],
            )
