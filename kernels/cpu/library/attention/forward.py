"""Attention whose scores never leave the cache.

A block of keys and values is packed. For one row block of queries after another, the scores against that
block are made, turned into weights and added to the result. Each query carries its largest score and the
total of its weights from block to block, and its partial result is scaled down whenever the largest score
rises.

The last keys of a block are left out if a mask hides them from the whole row block, which halves the work of
causal attention. A few queries, as in decoding, read the keys and values where they lie, with no packing.
"""

import functools
import math
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import FLOAT32, INT64
from oarlock.graph.ir.calls import Attention
from oarlock.graph.ops.attention import weight_divisor
from oarlock.graph.sizes import derive, floor_divide, product
from oarlock.kernels.cpu.codegen.accumulators import Accumulator
from oarlock.kernels.cpu.codegen.arguments import (
    WORD,
    Argument,
    Word,
    Words,
    address_of,
    byte_steps,
)
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.codegen.vector_math import exp_up_to_one
from oarlock.kernels.cpu.library.attention.scores import (
    SIZE,
    ScoreForm,
    Scores,
    score_form,
    score_words,
    source_steps,
)
from oarlock.kernels.cpu.library.limits import MOST_HEAD_SIZE
from oarlock.kernels.cpu.library.matmul.binding import listed_axes
from oarlock.kernels.cpu.library.matmul.blocks import BLOCK_BYTES, MOST_DEPTH, member_of
from oarlock.kernels.cpu.library.matmul.tiling import Tiling, multiply_row_block, read_tiling
from oarlock.kernels.cpu.library.matmul.vectors import (
    Vectors,
    put_sums,
    times_columns,
    times_rows,
)
from oarlock.kernels.cpu.runtime.tasks import Launch, divided_up, launch_by_rows

_ROW_BLOCK, _MOST_KEYS = 24, 256
# For up to this many queries, packing costs more than it saves.
_FEW_QUERIES = 4
# Up to this many queries share one packing of the keys and values.
_MOST_QUERIES = 64 * _ROW_BLOCK
# A number for each of those. They may lie in two ranges, and the first is padded to whole row blocks.
_STATE_BYTES = (_MOST_QUERIES + 2 * _ROW_BLOCK) * SIZE
# A row of scores has room for a last whole vector, which also keeps the rows in different sets of the cache.
_SCORE_ROW_BYTES = _MOST_KEYS * SIZE + 192
# A table of offsets has a word for each element of a query, and for each key of a block.
assert max(MOST_HEAD_SIZE, _MOST_KEYS) <= MOST_DEPTH


class _Settings(NamedTuple, Generic[Word]):
    """The argument words after the addresses and the two tilings. Then come the `score_words` and the
    batch's axes. Steps are in bytes.
    """

    queries: Word
    keys: Word
    size: Word
    block: Word
    weight_divisor: Word
    query_step: Word
    query_element_step: Word
    key_step: Word
    key_element_step: Word
    value_step: Word
    value_element_step: Word
    # The addresses of the functions of `_write_few_queries`.
    score_few: Word
    mix_few: Word
    epilogue: Word
    epilogue_arguments: Word


class AttentionKernel:
    """The `BuiltInKernel` for `Attention`."""

    def __init__(self, call: Attention, target: Target) -> None:
        self._call, self._lanes = call, target.vector_bytes // SIZE
        keys, width = call.value.shape[-2:]
        assert isinstance(width, int)
        self._tilings = [Tiling(target, FLOAT32, columns) for columns in (keys, width)]
        form = score_form(call, target), width
        self._few = compile_once("few_queries", target, functools.partial(_write_few_queries, self._lanes))
        self._code = compile_once(("attention", *form), target, functools.partial(_write_attention, *form))

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call, (scoring, mixing) = self._call, self._tilings
        operands = call.query, call.key, call.value
        *batch, queries, size = call.query.shape
        keys, width = call.value.shape[-2:]
        padded = mixing.padded(width)
        assert isinstance(size, int) and isinstance(padded, int)
        panel, rows = scoring.tile.columns, product(batch) * queries
        most_panels = min(_MOST_KEYS, BLOCK_BYTES // SIZE // max(size, padded)) // panel
        assert most_panels, "a block holds a panel at the largest head size"
        steps = [*map(byte_steps, operands), *source_steps(call)]
        if batch and batch[-1] != 1 and steps[1][-3] == steps[2][-3] == 0 and not call.is_causal:
            # Heads that share their keys and have one query each run as one head's queries, so that the keys
            # are read once. The rows of the result keep their order.
            for own in (steps[0], *steps[3:]):
                own[-2] = derive(_if_single, queries, own[-3], own[-2])
            heads, batch[-1] = batch[-1], derive(_if_single, queries, 1, batch[-1])
            queries = derive(_if_single, queries, heads, queries)
        matrix_steps = (step for each in steps[:3] for step in each[-2:])
        settings = [
            queries,
            keys,
            size,
            derive(_key_block, keys, panel, most_panels),
            derive(weight_divisor, keys),
            *matrix_steps,
            *map(self._few.address, ("kernel", "mix")),
            *epilogue,
        ]
        words: list[Argument] = [address_of(each) for each in (call.result.whole(), *operands)]
        words += [*scoring.words, *mixing.words, *_Settings._make(settings)]
        words += score_words(call, steps[3:])
        words += listed_axes(batch, *(each[:-2] for each in steps))
        cycles = floor_divide(rows * keys * (size + width + 16), self._lanes)
        # Each task packs all the keys of its members, which is not worth it for a few queries.
        most_tasks = [product(batch), floor_divide(rows, _MOST_QUERIES)]
        return launch_by_rows(self._code.address(), words, rows, cycles, most_tasks)


def _if_single(queries: int, for_one: int, otherwise: int) -> int:
    return for_one if queries == 1 else otherwise


def _key_block(keys: int, panel: int, most_panels: int) -> int:
    """The keys in each of the fewest equal blocks of whole panels."""
    panels = max(math.ceil(keys / panel), 1)
    return math.ceil(panels / math.ceil(panels / most_panels)) * panel


def _write_attention(form: ScoreForm, width: int) -> Module:
    module = Module()
    _Writer(Function(module, "kernel", 7), form, width).write()
    return module


def _write_few_queries(lanes: int) -> Module:
    """The two matmuls on operands that are not packed. Each row of an operand has adjacent elements."""
    function = Function(module := Module(), "kernel", 8)
    count, size, query, query_rows, key, key_step, length, scores = function.parameters
    queries = Vectors(FLOAT32, lanes, count, size, query, query_rows, SIZE, scores, _SCORE_ROW_BYTES)
    times_columns(queries, key, key_step, length)
    function.finish()

    function = Function(module, "mix", 10)
    count, length, scores, score_rows, value, value_step, width, sums, result, adds = function.parameters
    sums_step = MOST_HEAD_SIZE * SIZE
    weights = Vectors(FLOAT32, lanes, count, length, scores, score_rows, SIZE, sums, sums_step)
    times_rows(weights, value, value_step, width)
    with function.loop(0, count) as row:
        put_sums(weights, row, result + row * width * SIZE, width, adds > 0)
    function.finish()
    return module


class _Writer:
    def __init__(self, function: Function, form: ScoreForm, width: int) -> None:
        self._function, self._form, self._lanes, self._width = function, form, form.lanes // 2, width
        given, self._bases, self._first, self._end, _, _, scratch = function.parameters
        words = Words(given)
        self._result, *self._operands = (words.location(self._bases) for _ in range(4))
        self._scoring, self._mixing = (read_tiling(words) for _ in range(2))
        self._at = _Settings(*words.take(len(_Settings._fields)))
        self._rows = Scores(form, words, self._bases)
        self._operands += self._rows.sources
        self._batch = words.rest()
        self._packed_keys, self._packed_values, self._scores = (scratch + n * BLOCK_BYTES for n in range(3))
        self._free = self._scores + _ROW_BLOCK * _SCORE_ROW_BYTES
        self._peaks, self._totals, self._block_peaks = (self._take(_STATE_BYTES) for _ in range(3))
        at = self._at
        self._query_rows = self._table(_ROW_BLOCK, at.query_step)
        self._elements = self._table(at.size, at.query_element_step)
        self._score_rows = self._table(_ROW_BLOCK, _SCORE_ROW_BYTES)
        self._score_columns = self._table(at.block, SIZE)
        self._result_rows = self._table(_ROW_BLOCK, width * SIZE)

    def _take(self, size: int) -> Register:
        start, self._free = self._free, self._free + size
        return start

    def _table(self, count: Register | int, step: Register | int) -> Register:
        table = self._take(MOST_DEPTH * WORD)
        with self._function.loop(0, count) as index:
            self._function.store(table + index * WORD, index * step)
        return table

    def write(self) -> None:
        function, at = self._function, self._at
        with function.loop(self._first / at.queries, (self._end - 1) / at.queries + 1) as member:
            operands, passed = member_of(self._batch, self._operands, member), member * at.queries
            end = (self._end - passed).at_most(at.queries)
            # With no keys there are still zeros to write.
            with (
                function.loop((self._first - passed).at_least(0), end, _MOST_QUERIES) as group,
                function.loop(0, at.keys.at_least(1), at.block) as start,
            ):
                ranges = self._ranges(group, end.at_most(group + _MOST_QUERIES))
                self._attend_to_block(operands, passed, ranges, start)
        function.finish()

    def _ranges(self, first: Register, end: Register) -> list[Register]:
        """The bounds of the two ranges of a member's queries that its rows from `first` to `end` stand for.

        Under a causal mask the later queries have more work, so rows stand for those at both ends in turn.
        """
        if not self._form.may_hide:
            return [first, end, end, end]
        queries = self._at.queries
        last, meet = queries - first / 2, end.equals(queries)
        return [(first + 1) / 2, meet.select(last, (end + 1) / 2), meet.select(last, queries - end / 2), last]

    def _attend_to_block(
        self, operands: list[Register], passed: Register, ranges: list[Register], start: Register
    ) -> None:
        """A member's queries in the two `ranges`, and its block of keys from `start` on.

        `passed` is the number of queries in the members before it.
        """
        function, at, (query, key, value, *sources) = self._function, self._at, operands
        length, width = (at.keys - start).at_most(at.block), function.word(self._width)
        keys, values = key + start * at.key_step, value + start * at.value_step
        # The choice does not depend on the task, so equal queries give equal results.
        packs = at.queries > _FEW_QUERIES
        for step in (at.query_element_step, at.key_element_step, at.value_element_step):
            packs |= ~step.equals(SIZE)
        with function.when(packs):
            sizes = [at.key_element_step, at.key_step, at.size, length]
            function.call(self._scoring.pack, [self._packed_keys, keys, *sizes], INT64)
            sizes = [at.value_step, at.value_element_step, length, width]
            function.call(self._mixing.pack, [self._packed_values, values, *sizes], INT64)
        # The largest elements of the packed keys and values.
        largest = [Variable(function.constant(0, FLOAT32)) for _ in range(2)]
        may_skip = packs & at.query_element_step.equals(SIZE)
        if self._form.may_hide:
            with function.when(may_skip):
                for variable, element in zip(largest, self._largest_packed(length), strict=True):
                    variable.value = element
        first, end, later_first, later_end = ranges
        padded = divided_up(end - first, _ROW_BLOCK) * _ROW_BLOCK
        with function.loop(0, padded + later_end - later_first, _ROW_BLOCK) as place:
            top = (place < padded).select(first, later_first - padded) + place
            count, number = ((place < padded).select(end, later_end) - top).at_most(_ROW_BLOCK), passed + top
            result, state = self._result + number * (self._width * SIZE), place * SIZE
            queries, kept = query + top * at.query_step, Variable(length)
            if self._form.may_hide:
                with function.when(may_skip):
                    level = self._hiding_level(queries, count, state, start, [each.value for each in largest])
                    kept.value = self._rows.shown_keys(sources, (top, top + count), start, length, level)
            # The first block always runs, since it initializes the results.
            with function.when((kept.value > 0) | start.equals(0)):
                self._score(packs, queries, keys, count, kept.value)
                with function.loop(0, count) as row:
                    scores = self._scores + row * _SCORE_ROW_BYTES
                    peak = self._rows.mask_row(scores, sources, top + row, start, kept.value)
                    function.store(self._block_peaks + row * SIZE, peak)
                self._weigh(result, state, count, kept.value, start > 0)
                if self._form.dropout is not None:
                    self._drop(sources, top, start, count, kept.value)
                self._mix(packs, values, length, result, [count, kept.value, start])
            with function.when(start + at.block >= at.keys):
                self._finish(result, value, state, number, count)

    def _score(
        self, packs: Register, queries: Register, keys: Register, count: Register, length: Register
    ) -> None:
        function, at, scoring = self._function, self._at, self._scoring
        with function.when(packs):
            # Whole panels of scores are quicker to store.
            sizes = [count, divided_up(length, scoring.columns) * scoring.columns, at.size, function.word(0)]
            left, scores = [queries, self._query_rows, self._elements], [self._scores, self._score_rows]
            multiply_row_block(scoring, left, self._packed_keys, scores, sizes)
        with function.when(~packs):
            arguments = [count, at.size, queries, self._query_rows, keys, at.key_step, length, self._scores]
            function.call(at.score_few, arguments, INT64)

    def _mix(
        self,
        packs: Register,
        values: Register,
        packed_length: Register,
        result: Register,
        sizes: list[Register],
    ) -> None:
        """Multiplies the weights by the values. `sizes` are the queries, the keys, and whether it adds."""
        function, at, (count, length, adds) = self._function, self._at, sizes
        width, weights = function.word(self._width), [self._scores, self._score_rows]
        # The tiles take panels to be `length` long, so shortened ones go one at a time.
        step = length.equals(packed_length).select(width, self._mixing.columns)
        with function.when(packs), function.loop(0, width, step) as column:
            multiply_row_block(
                self._mixing,
                [*weights, self._score_columns],
                self._packed_values + column * packed_length * SIZE,
                [result + column * SIZE, self._result_rows],
                [count, (width - column).at_most(step), length, adds],
            )
        with function.when(~packs):
            arguments = [*weights, values, at.value_step, width, self._packed_values, result, adds]
            function.call(at.mix_few, [count, length, *arguments], INT64)

    def _largest_packed(self, length: Register) -> list[Register]:
        word, scoring, mixing = self._function.word, self._scoring.columns, self._mixing.columns
        keys = divided_up(length, scoring) * scoring * self._at.size
        values = divided_up(word(self._width), mixing) * mixing * length
        return list(map(self._rows.largest_element, (self._packed_keys, self._packed_values), (keys, values)))

    def _hiding_level(
        self, queries: Register, count: Register, state: Register, start: Register, largest: list[Register]
    ) -> Register:
        """A finite mask hides a key only if earlier blocks have given all these queries far higher scores."""
        function, at = self._function, self._at
        query = self._rows.largest_element(queries, at.size, count, at.query_step)
        level = self._rows.hiding_level(at.size, query, *largest)
        lowest = Variable((start > 0).select(function.constant(math.inf, FLOAT32), -math.inf))
        with function.when(start > 0), function.loop(0, count) as row:
            lowest.value = lowest.value.at_most(function.load(self._peaks + state + row * SIZE, FLOAT32))
        return (lowest.value <= level / 2).select(-math.inf, level)

    def _drop(
        self, sources: list[Register], top: Register, start: Register, count: Register, length: Register
    ) -> None:
        """The weights that are kept get their factor at the end, with the division by the total."""
        function, lanes = self._function, self._form.lanes
        with function.loop(0, count) as row, function.loop(0, length, lanes) as column:
            address = self._scores + row * _SCORE_ROW_BYTES + column * SIZE
            is_kept = self._rows.is_kept(sources, top + row, start + column)
            function.store(address, is_kept.select(function.load(address, FLOAT32, lanes), 0))

    def _weigh(
        self, result: Register, state: Register, count: Register, length: Register, goes_on: Register
    ) -> None:
        """Turns scores into weights, and rescales the results of earlier blocks to the new maximum."""
        function, lanes = self._function, self._form.lanes
        weight_factor = function.constant(1, FLOAT32) / self._at.weight_divisor.astype(FLOAT32)
        with function.loop(0, count) as row:
            peak_at, total_at = (each + state + row * SIZE for each in (self._peaks, self._totals))
            earlier = goes_on.select(function.load(peak_at, FLOAT32), -math.inf)
            peak = function.load(self._block_peaks + row * SIZE, FLOAT32).at_least(earlier)
            function.store(peak_at, peak)
            # If all of a query's scores so far are -inf, shift by 0: a later block may have a visible key.
            shift = peak.equals(-math.inf).select(0, peak)
            total = Accumulator(function, "sum", FLOAT32, FLOAT32, lanes, is_short=True)
            scores = self._scores + row * _SCORE_ROW_BYTES
            with function.loop(scores, scores + length * SIZE, lanes * SIZE) as address:
                weights = exp_up_to_one(function.load(address, FLOAT32, lanes) - shift) * weight_factor
                function.store(address, weights)
                total.add(weights)
            total.merge_lanes()
            with function.when(goes_on):
                self._scale_row(result, row, factor := exp_up_to_one(earlier - shift))
                total.add(function.load(total_at, FLOAT32) * factor)
            function.store(total_at, total.result())

    def _finish(
        self, result: Register, value: Register, state: Register, number: Register, count: Register
    ) -> None:
        function, at = self._function, self._at
        with function.when(at.keys > 0), function.loop(0, count) as row:
            total = function.load(self._totals + state + row * SIZE, FLOAT32)
            self._scale_row(result, row, self._rows.dropout_scale / total)
            if self._form.zeroes_nan:
                with function.when(~(total > 0)):
                    self._mix_with_no_weight(result + row * (self._width * SIZE), value)
        with function.when(at.epilogue > 0):
            bounds = [number, number + count, function.word(0), function.word(self._width)]
            function.call(at.epilogue, [at.epilogue_arguments, self._bases, *bounds], INT64)

    def _mix_with_no_weight(self, target: Register, value: Register) -> None:
        """Writes zeros, but NaN in a column whose values are not all finite."""
        function, at = self._function, self._at
        for is_adjacent in function.either(at.value_element_step.equals(SIZE)):
            lanes = math.gcd(self._lanes, self._width) if is_adjacent else 1
            with function.loop(0, self._width, lanes) as column:
                total = Variable(function.constant(0, FLOAT32, lanes))
                with function.loop(0, at.keys) as key:
                    address = value + key * at.value_step + column * at.value_element_step
                    total.value += function.load(address, FLOAT32, lanes) * 0
                function.store(target + column * SIZE, total.value)

    def _scale_row(self, result: Register, row: Register, factor: Register) -> None:
        function, lanes, first = self._function, self._lanes, result + row * (self._width * SIZE)
        for column in range(0, self._width, lanes):
            address, rest = first + column * SIZE, self._width - column
            present = None if rest >= lanes else function.first_lanes(rest, lanes)
            function.store(address, function.load(address, FLOAT32, lanes, present) * factor, present)
