"""float32 attention whose scores never leave the cache, so that its memory does not grow with their number.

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

from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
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
    float_words,
)
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.codegen.vector_math import exp_up_to_one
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

_SIZE = FLOAT32.itemsize
_ROW_BLOCK, _MOST_KEYS = 24, 256
_REGISTERS = 2
# For up to this many queries, packing costs more than it saves.
_FEW_QUERIES = 4
# A hidden key still counts if its score or its value is not finite, so keys are left out only among moderate
# numbers. With elements and factors below these bounds, a score is below 2 ** 100.
_MODERATE_ELEMENT, _MODERATE_FACTOR = 2.0**32, 2.0**13
# Such a score with a mask this low, as the lowest float is, has no weight beside one above half of that.
_LOW_MASK = -(2.0**127)
# Up to this many queries share one packing of the keys and values.
_MOST_QUERIES = 20 * _ROW_BLOCK
# A row of scores has room for a last whole vector, which also keeps the rows in different sets of the cache.
_SCORE_ROW_BYTES = _MOST_KEYS * _SIZE + 192
# A table of offsets has a word for each element of a query, and for each key of a block.
assert max(MOST_HEAD_SIZE, _MOST_KEYS) <= MOST_DEPTH


class _Settings(NamedTuple, Generic[Word]):
    """The argument words after the addresses and the two tilings. Then come each mask's step per query and
    the batch's axes. Steps are in bytes.
    """

    queries: Word
    keys: Word
    size: Word
    block: Word
    scale: Word
    divisor: Word
    fill: Word
    weight_divisor: Word
    query_step: Word
    query_element_step: Word
    key_step: Word
    key_element_step: Word
    value_step: Word
    value_element_step: Word
    may_skip: Word
    # The addresses of the functions of `_write_few_queries`.
    score_few: Word
    mix_few: Word
    epilogue: Word
    epilogue_arguments: Word


class AttentionKernel:
    """The `BuiltInKernel` for `Attention`."""

    def __init__(self, call: Attention, target: Target) -> None:
        self._call, self._lanes = call, target.vector_bytes // _SIZE
        keys, width = call.value.shape[-2:]
        assert isinstance(width, int)
        self._tilings = [Tiling(target, FLOAT32, columns) for columns in (keys, width)]
        masks = tuple(each.dtype for each in (call.mask, call.visible) if each is not None)
        form = (self._lanes, width, masks, call.divisor != 1, call.zeroes_nan)
        self._few = compile_once("few_queries", target, functools.partial(_write_few_queries, self._lanes))
        self._code = compile_once(("attention", *form), target, functools.partial(_write_attention, *form))

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call, operands, (scoring, mixing) = self._call, self._call.operands, self._tilings
        *batch, queries, size = call.query.shape
        keys, width = call.value.shape[-2:]
        padded = mixing.padded(width)
        assert isinstance(size, int) and isinstance(padded, int)
        panel, rows = scoring.tile.columns, product(batch) * queries
        most_panels = min(_MOST_KEYS, BLOCK_BYTES // _SIZE // max(size, padded)) // panel
        assert most_panels, "a block holds a panel at the largest head size"
        steps = [byte_steps(each) for each in operands]
        if batch and batch[-1] != 1 and steps[1][-3] == steps[2][-3] == 0:
            # Heads that share their keys and have one query each run as one head's queries, so that the keys
            # are read once. The rows of the result keep their order.
            for own in (steps[0], *steps[3:]):
                own[-2] = derive(_if_single, queries, own[-3], own[-2])
            heads, batch[-1] = batch[-1], derive(_if_single, queries, 1, batch[-1])
            queries = derive(_if_single, queries, heads, queries)
        numbers = [*float_words([call.scale, call.divisor, call.fill]), derive(weight_divisor, keys)]
        matrix_steps = (step for each in steps[:3] for step in each[-2:])
        settings = [
            queries,
            keys,
            size,
            derive(_key_block, keys, panel, most_panels),
            *numbers,
            *matrix_steps,
            int(abs(call.scale) < _MODERATE_FACTOR and abs(call.divisor) > 1 / _MODERATE_FACTOR),
            *map(self._few.address, ("kernel", "mix")),
            *epilogue,
        ]
        words: list[Argument] = [address_of(each) for each in (call.result.whole(), *operands)]
        words += [*scoring.words, *mixing.words, *_Settings._make(settings)]
        words += [each[-2] for each in steps[3:]]
        words += listed_axes(batch, *(each[:-2] for each in steps))
        cycles = floor_divide(rows * keys * (size + width + 16), self._lanes)
        # Each task packs all the keys of its members, which is not worth it for a few queries.
        most_tasks = [product(batch), floor_divide(rows, _MOST_QUERIES // 2)]
        return launch_by_rows(self._code.address(), words, rows, cycles, most_tasks)


def _if_single(queries: int, for_one: int, otherwise: int) -> int:
    return for_one if queries == 1 else otherwise


def _key_block(keys: int, panel: int, most_panels: int) -> int:
    """The keys in each of the fewest equal blocks of whole panels."""
    panels = max(math.ceil(keys / panel), 1)
    return math.ceil(panels / math.ceil(panels / most_panels)) * panel


def _write_attention(
    lanes: int, width: int, masks: tuple[DType, ...], divides: bool, zeroes_nan: bool
) -> Module:
    module = Module()
    _Writer(Function(module, "kernel", 7), lanes, width, masks, divides, zeroes_nan).write()
    return module


def _write_few_queries(lanes: int) -> Module:
    """The two matmuls on operands that are not packed. Each row of an operand has adjacent elements."""
    function = Function(module := Module(), "kernel", 8)
    count, size, query, query_rows, key, key_step, length, scores = function.parameters
    queries = Vectors(FLOAT32, lanes, count, size, query, query_rows, _SIZE, scores, _SCORE_ROW_BYTES)
    times_columns(queries, key, key_step, length)
    function.finish()

    function = Function(module, "mix", 10)
    count, length, scores, score_rows, value, value_step, width, sums, result, adds = function.parameters
    sums_step = MOST_HEAD_SIZE * _SIZE
    weights = Vectors(FLOAT32, lanes, count, length, scores, score_rows, _SIZE, sums, sums_step)
    times_rows(weights, value, value_step, width)
    with function.loop(0, count) as row:
        put_sums(weights, row, result + row * width * _SIZE, width, adds > 0)
    function.finish()
    return module


def _single(word: Register) -> Register:
    """A number that was passed by `float_words`, as a float32."""
    return word.view(FLOAT64).astype(FLOAT32)


def _largest_lane(vector: Register) -> Register:
    while half := vector.lanes // 2:
        vector = vector.shuffle(range(half)).at_least(vector.shuffle(range(half, 2 * half)))
    return vector


class _Writer:
    def __init__(
        self,
        function: Function,
        lanes: int,
        width: int,
        masks: tuple[DType, ...],
        divides: bool,
        zeroes_nan: bool,
    ) -> None:
        self._zeroes_nan = zeroes_nan
        self._function, self._lanes, self._width, self._divides = function, lanes, width, divides
        given, self._bases, self._first, self._end, _, _, scratch = function.parameters
        words = Words(given)
        self._result, *self._operands = (words.location(self._bases) for _ in range(4 + len(masks)))
        self._scoring, self._mixing = (read_tiling(words) for _ in range(2))
        self._at = _Settings(*words.take(len(_Settings._fields)))
        self._mask_forms = list(zip(masks, words.take(len(masks)), strict=True))
        self._batch = words.rest()
        self._packed_keys, self._packed_values, self._scores = (scratch + n * BLOCK_BYTES for n in range(3))
        self._free = self._scores + _ROW_BLOCK * _SCORE_ROW_BYTES
        self._peaks, self._totals, self._block_peaks = (self._take(_MOST_QUERIES * _SIZE) for _ in range(3))
        at = self._at
        self._query_rows = self._table(_ROW_BLOCK, at.query_step)
        self._elements = self._table(at.size, at.query_element_step)
        self._score_rows = self._table(_ROW_BLOCK, _SCORE_ROW_BYTES)
        self._score_columns = self._table(at.block, _SIZE)
        self._result_rows = self._table(_ROW_BLOCK, width * _SIZE)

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
                self._attend_to_block(operands, passed, group, end.at_most(group + _MOST_QUERIES), start)
        function.finish()

    def _attend_to_block(
        self, operands: list[Register], passed: Register, group: Register, end: Register, start: Register
    ) -> None:
        """A member's queries from `group` to `end`, and its block of keys from `start` on.

        `passed` is the number of queries in the members before it.
        """
        function, at, (query, key, value, *masks) = self._function, self._at, operands
        length, width = (at.keys - start).at_most(at.block), function.word(self._width)
        keys, values = key + start * at.key_step, value + start * at.value_step
        # The choice does not depend on the task, so equal queries give equal results.
        packs = at.queries > _FEW_QUERIES
        for step in (at.query_element_step, at.key_element_step, at.value_element_step):
            packs |= ~step.equals(_SIZE)
        with function.when(packs):
            sizes = [at.key_element_step, at.key_step, at.size, length]
            function.call(self._scoring.pack, [self._packed_keys, keys, *sizes], INT64)
            sizes = [at.value_step, at.value_element_step, length, width]
            function.call(self._mixing.pack, [self._packed_values, values, *sizes], INT64)
        # Whether the packed block is moderate, or -1 until a row block needs to know.
        is_moderate = Variable(function.word(-1))
        with function.loop(group, end, _ROW_BLOCK) as top:
            count, number = (end - top).at_most(_ROW_BLOCK), passed + top
            result, state = self._result + number * (self._width * _SIZE), (top - group) * _SIZE
            queries, kept = query + top * at.query_step, Variable(length)
            if masks:
                with function.when(packs & (at.may_skip > 0) & at.query_element_step.equals(_SIZE)):
                    shown = self._shown_keys(masks, top, start, count, length, state)
                    with function.when(shown < length):
                        with function.when(is_moderate.value < 0):
                            is_moderate.value = self._block_is_moderate(length).astype(INT64)
                        may_skip = self._are_moderate(queries, count, at.query_step, at.size)
                        kept.value = (may_skip & (is_moderate.value > 0)).select(shown, length)
            # The first block always runs, since it initializes the results.
            with function.when((kept.value > 0) | start.equals(0)):
                self._score(packs, queries, keys, count, kept.value)
                self._mask_and_find_peaks(masks, top, start, count, kept.value)
                self._weigh(result, state, count, kept.value, start > 0)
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
                self._packed_values + column * packed_length * _SIZE,
                [result + column * _SIZE, self._result_rows],
                [count, (width - column).at_most(step), length, adds],
            )
        with function.when(~packs):
            arguments = [*weights, values, at.value_step, width, self._packed_values, result, adds]
            function.call(at.mix_few, [count, length, *arguments], INT64)

    def _masked(
        self,
        scores: Register,
        masks: list[Register],
        query: Register,
        key: Register,
        present: Register | None,
    ) -> Register:
        """A query's scores for the keys from `key` on, after the masks. Lanes not `present` become -inf."""
        for mask, (dtype, step) in zip(masks, self._mask_forms, strict=True):
            given = self._function.load(
                mask + query * step + key * dtype.itemsize, dtype, scores.lanes, present
            )
            scores = given.select(scores, _single(self._at.fill)) if dtype == BOOL else scores + given
        return scores if present is None else present.select(scores, -math.inf)

    def _shown_keys(
        self,
        masks: list[Register],
        top: Register,
        start: Register,
        count: Register,
        length: Register,
        state: Register,
    ) -> Register:
        """A number of the block's keys after which the masks hide all from every one of these queries."""
        function, lanes = self._function, self._lanes * _REGISTERS
        shown, zeros = Variable(function.word(0)), function.constant(0, FLOAT32, lanes)
        with function.loop(0, count) as number, function.when(shown.value < length):
            # Under a causal mask the last query sees the most, which shortens the search for the others.
            row = count - 1 - number
            peak = (start > 0).select(function.load(self._peaks + state + row * _SIZE, FLOAT32), -math.inf)
            hidden = (peak > _LOW_MASK / 2).select(function.constant(_LOW_MASK, FLOAT32), -math.inf)
            end = Variable(length)
            with function.forever() as leave:
                leave.when(end.value <= shown.value)
                column, is_shown = (end.value - 1) & -lanes, Variable(function.constant(0, BOOL))
                for is_whole in function.either(length - column >= lanes):
                    present = None if is_whole else function.first_lanes(length - column, lanes)
                    masked = self._masked(zeros, masks, top + row, start + column, present)
                    is_shown.value = (~(masked <= hidden)).any()
                leave.when(is_shown.value)
                end.value = column
            shown.value = shown.value.at_least(end.value)
        return shown.value

    def _block_is_moderate(self, length: Register) -> Register:
        word, scoring, mixing = self._function.word, self._scoring.columns, self._mixing.columns
        keys = divided_up(length, scoring) * scoring * self._at.size
        values = divided_up(word(self._width), mixing) * mixing * length
        keys_are = self._are_moderate(self._packed_keys, word(1), word(0), keys)
        return keys_are & self._are_moderate(self._packed_values, word(1), word(0), values)

    def _are_moderate(
        self, first: Register, rows: Register, row_step: Register, length: Register
    ) -> Register:
        function, lanes = self._function, self._lanes
        has_other = Variable(function.constant(0, INT32, lanes))
        with function.loop(0, rows) as row, function.loop(0, length, lanes) as column:
            present = function.first_lanes(length - column, lanes)
            elements = function.load(first + row * row_step + column * _SIZE, FLOAT32, lanes, present)
            has_other.value = (elements.intrinsic("fabs") < _MODERATE_ELEMENT).select(has_other.value, -1)
        return ~(has_other.value < 0).any()

    def _mask_and_find_peaks(
        self, masks: list[Register], top: Register, start: Register, count: Register, length: Register
    ) -> None:
        """Scales and masks the scores, and finds each row's maximum. Scores past the last key become -inf."""
        function, lanes = self._function, self._lanes * _REGISTERS
        scale, divisor = _single(self._at.scale), _single(self._at.divisor)
        with function.loop(0, count) as row:
            # The maximum ignores a NaN score, whose weight comes out as NaN anyway.
            peak = Variable(function.constant(-math.inf, FLOAT32, lanes))
            with function.loop(0, length, lanes) as column:
                address = self._scores + row * _SCORE_ROW_BYTES + column * _SIZE
                for is_whole in function.either(length - column >= lanes):
                    present = None if is_whole else function.first_lanes(length - column, lanes)
                    scores = function.load(address, FLOAT32, lanes) * scale
                    scores = scores / divisor if self._divides else scores
                    scores = self._masked(scores, masks, top + row, start + column, present)
                    function.store(address, scores)
                    peak.value = peak.value.at_least(scores)
            function.store(self._block_peaks + row * _SIZE, _largest_lane(peak.value))

    def _weigh(
        self, result: Register, state: Register, count: Register, length: Register, goes_on: Register
    ) -> None:
        """Turns scores into weights, and rescales the results of earlier blocks to the new maximum."""
        function, lanes = self._function, self._lanes * _REGISTERS
        weight_factor = function.constant(1, FLOAT32) / self._at.weight_divisor.astype(FLOAT32)
        with function.loop(0, count) as row:
            peak_at, total_at = (each + state + row * _SIZE for each in (self._peaks, self._totals))
            earlier = goes_on.select(function.load(peak_at, FLOAT32), -math.inf)
            peak = function.load(self._block_peaks + row * _SIZE, FLOAT32).at_least(earlier)
            function.store(peak_at, peak)
            # If all of a query's scores so far are -inf, shift by 0: a later block may have a visible key.
            shift = peak.equals(-math.inf).select(0, peak)
            total = Accumulator(function, "sum", FLOAT32, FLOAT32, lanes, is_short=True)
            scores = self._scores + row * _SCORE_ROW_BYTES
            with function.loop(scores, scores + length * _SIZE, lanes * _SIZE) as address:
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
            total = function.load(self._totals + state + row * _SIZE, FLOAT32)
            self._scale_row(result, row, function.constant(1, FLOAT32) / total)
            if self._zeroes_nan:
                with function.when(~(total > 0)):
                    self._mix_with_no_weight(result + row * (self._width * _SIZE), value)
        with function.when(at.epilogue > 0):
            bounds = [number, number + count, function.word(0), function.word(self._width)]
            function.call(at.epilogue, [at.epilogue_arguments, self._bases, *bounds], INT64)

    def _mix_with_no_weight(self, target: Register, value: Register) -> None:
        """Writes zeros, but NaN in a column whose values are not all finite."""
        function, at = self._function, self._at
        for is_adjacent in function.either(at.value_element_step.equals(_SIZE)):
            lanes = math.gcd(self._lanes, self._width) if is_adjacent else 1
            with function.loop(0, self._width, lanes) as column:
                total = Variable(function.constant(0, FLOAT32, lanes))
                with function.loop(0, at.keys) as key:
                    address = value + key * at.value_step + column * at.value_element_step
                    total.value += function.load(address, FLOAT32, lanes) * 0
                function.store(target + column * _SIZE, total.value)

    def _scale_row(self, result: Register, row: Register, factor: Register) -> None:
        function, lanes, first = self._function, self._lanes, result + row * (self._width * _SIZE)
        for column in range(0, self._width, lanes):
            address, rest = first + column * _SIZE, self._width - column
            present = None if rest >= lanes else function.first_lanes(rest, lanes)
            function.store(address, function.load(address, FLOAT32, lanes, present) * factor, present)
