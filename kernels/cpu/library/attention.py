"""float32 attention whose scores never leave the cache, so that its memory does not grow with their number.

A block of keys and values is packed. For one row block of queries after another, the scores against that
block are made, turned into weights and added to the result. Each query carries its largest score and the
total of its weights from block to block, and its partial result is scaled down whenever the largest score
rises.
"""

import functools
import math
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from oarlock.graph.ir.calls import Attention
from oarlock.graph.ops.attention import weight_divisor
from oarlock.graph.sizes import derive, floor_divide, product
from oarlock.kernels.cpu.codegen.accumulators import Accumulator
from oarlock.kernels.cpu.codegen.arguments import Argument, address_of, byte_steps
from oarlock.kernels.cpu.codegen.builder import (
    WORD,
    Function,
    Module,
    Register,
    Variable,
    Word,
    Words,
    float_words,
)
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.codegen.vector_math import exp_up_to_one
from oarlock.kernels.cpu.library.limits import MOST_HEAD_SIZE
from oarlock.kernels.cpu.library.matmul.binding import listed_axes
from oarlock.kernels.cpu.library.matmul.blocks import BLOCK_BYTES, MOST_DEPTH, member_of
from oarlock.kernels.cpu.library.matmul.tiling import Tiling, multiply_row_block, read_tiling
from oarlock.kernels.cpu.runtime.tasks import Launch, launch_by_rows

_SIZE = FLOAT32.itemsize
_ROW_BLOCK, _MOST_KEYS = 24, 256
_REGISTERS = 2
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
        form = (self._lanes, width, masks, call.divisor != 1)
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
        numbers = [*float_words([call.scale, call.divisor, call.fill]), derive(weight_divisor, keys)]
        matrix_steps = (step for each in steps[:3] for step in each[-2:])
        settings = [
            queries,
            keys,
            size,
            derive(_key_block, keys, panel, most_panels),
            *numbers,
            *matrix_steps,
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


def _key_block(keys: int, panel: int, most_panels: int) -> int:
    """The keys in each of the fewest equal blocks of whole panels."""
    panels = max(math.ceil(keys / panel), 1)
    return math.ceil(panels / math.ceil(panels / most_panels)) * panel


def _write_attention(lanes: int, width: int, masks: tuple[DType, ...], divides: bool) -> Module:
    module = Module()
    _Writer(Function(module, "kernel", 7), lanes, width, masks, divides).write()
    return module


def _largest_lane(vector: Register) -> Register:
    while half := vector.lanes // 2:
        vector = vector.shuffle(range(half)).at_least(vector.shuffle(range(half, 2 * half)))
    return vector


class _Writer:
    def __init__(
        self, function: Function, lanes: int, width: int, masks: tuple[DType, ...], divides: bool
    ) -> None:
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

    def _take(self, size: int) -> Register:
        start, self._free = self._free, self._free + size
        return start

    def _table(self, count: Register | int, step: Register | int) -> Register:
        table = self._take(MOST_DEPTH * WORD)
        with self._function.loop(0, count) as index:
            self._function.store(table + index * WORD, index * step)
        return table

    def write(self) -> None:
        function, at, row_bytes = self._function, self._at, self._width * _SIZE
        query_rows, elements = (
            self._table(_ROW_BLOCK, at.query_step),
            self._table(at.size, at.query_element_step),
        )
        score_rows, score_columns = self._table(_ROW_BLOCK, _SCORE_ROW_BYTES), self._table(at.block, _SIZE)
        result_rows, zero, width = (
            self._table(_ROW_BLOCK, row_bytes),
            function.word(0),
            function.word(self._width),
        )
        with function.loop(self._first / at.queries, (self._end - 1) / at.queries + 1) as member:
            query, key, value, *masks = member_of(self._batch, self._operands, member)
            passed = member * at.queries
            end = (self._end - passed).at_most(at.queries)
            # With no keys there are still zeros to write.
            with (
                function.loop((self._first - passed).at_least(0), end, _MOST_QUERIES) as group,
                function.loop(0, at.keys.at_least(1), at.block) as start,
            ):
                length, group_end = (at.keys - start).at_most(at.block), end.at_most(group + _MOST_QUERIES)
                keys = [key + start * at.key_step, at.key_element_step, at.key_step, at.size, length]
                values = [value + start * at.value_step, at.value_step, at.value_element_step, length, width]
                function.call(self._scoring.pack, [self._packed_keys, *keys], INT64)
                function.call(self._mixing.pack, [self._packed_values, *values], INT64)
                # Whole panels of scores are quicker to store.
                padded = (length + self._scoring.columns - 1) / self._scoring.columns * self._scoring.columns
                with function.loop(group, group_end, _ROW_BLOCK) as top:
                    count, number = (group_end - top).at_most(_ROW_BLOCK), passed + top
                    result, state = self._result + number * row_bytes, (top - group) * _SIZE
                    left = [query + top * at.query_step, query_rows, elements]
                    sizes = [count, padded, at.size, zero]
                    multiply_row_block(
                        self._scoring, left, self._packed_keys, [self._scores, score_rows], sizes
                    )
                    self._mask_and_find_peaks(masks, top, start, count, length)
                    self._weigh(result, state, count, length, start > 0)
                    left, sizes = [self._scores, score_rows, score_columns], [count, width, length, start]
                    multiply_row_block(self._mixing, left, self._packed_values, [result, result_rows], sizes)
                    with function.when(start + at.block >= at.keys):
                        self._finish(result, state, number, count)
        function.finish()

    def _mask_and_find_peaks(
        self, masks: list[Register], top: Register, start: Register, count: Register, length: Register
    ) -> None:
        """Scales and masks the scores, and finds each row's maximum. Scores past the last key become -inf."""
        function, lanes = self._function, self._lanes * _REGISTERS
        numbers = (self._at.scale, self._at.divisor, self._at.fill)
        scale, divisor, fill = (each.view(FLOAT64).astype(FLOAT32) for each in numbers)
        with function.loop(0, count) as row:
            # The maximum ignores a NaN score, whose weight comes out as NaN anyway.
            peak = Variable(function.constant(-math.inf, FLOAT32, lanes))
            with function.loop(0, length, lanes) as column:
                address = self._scores + row * _SCORE_ROW_BYTES + column * _SIZE
                for is_whole in function.either(length - column >= lanes):
                    present = None if is_whole else function.first_lanes(length - column, lanes)
                    scores = function.load(address, FLOAT32, lanes) * scale
                    scores = scores / divisor if self._divides else scores
                    for mask, (dtype, step) in zip(masks, self._mask_forms, strict=True):
                        origin = mask + (top + row) * step + (start + column) * dtype.itemsize
                        given = function.load(origin, dtype, lanes, present)
                        scores = given.select(scores, fill) if dtype == BOOL else scores + given
                    scores = scores if present is None else present.select(scores, -math.inf)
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

    def _finish(self, result: Register, state: Register, number: Register, count: Register) -> None:
        function, at = self._function, self._at
        with function.when(at.keys > 0), function.loop(0, count) as row:
            total = function.load(self._totals + state + row * _SIZE, FLOAT32)
            self._scale_row(result, row, function.constant(1, FLOAT32) / total)
        with function.when(at.epilogue > 0):
            bounds = [number, number + count, function.word(0), function.word(self._width)]
            function.call(at.epilogue, [at.epilogue_arguments, self._bases, *bounds], INT64)

    def _scale_row(self, result: Register, row: Register, factor: Register) -> None:
        function, lanes, first = self._function, self._lanes, result + row * (self._width * _SIZE)
        for column in range(0, self._width, lanes):
            address, rest = first + column * _SIZE, self._width - column
            present = None if rest >= lanes else function.first_lanes(rest, lanes)
            function.store(address, function.load(address, FLOAT32, lanes, present) * factor, present)
