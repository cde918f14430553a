"""Scaling, masking and dropping a query's scores, and finding the keys that can be left out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from oarlock.graph.ir.calls import Attention
from oarlock.graph.ir.formula import Expression
from oarlock.graph.ops.norms import is_kept
from oarlock.graph.sizes import Size
from oarlock.kernels.cpu.codegen.arguments import Argument, Words, address_of, byte_steps, float_words
from oarlock.kernels.cpu.codegen.arithmetic import compute
from oarlock.kernels.cpu.codegen.builder import Function, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.target import Target

SIZE = FLOAT32.itemsize
# The passes over a row take this many vectors at a time, which hides the latency of their long chains.
_VECTORS = 2
# No sum of products of elements below the first bound overflows, nor a mask plus a score below the second.
_MODERATE_ELEMENT, _MODERATE_SCORE = 2.0**32, 2.0**100
# A score this far below the largest of its row has a weight of exactly 0.
_UNDERFLOW = 128.0


class ScoreForm(NamedTuple):
    """What the code for a call's scores depends on."""

    # The scores that a pass takes at a time.
    lanes: int
    masks: tuple[DType, ...]
    scales: bool
    divides: bool
    is_causal: bool
    zeroes_nan: bool
    dropout: float | None

    @property
    def may_hide(self) -> bool:
        return self.is_causal or bool(self.masks)


def score_form(call: Attention, target: Target) -> ScoreForm:
    masks = tuple(each.dtype for each in (call.mask, call.visible) if each is not None)
    lanes, dropout = target.vector_bytes // SIZE * _VECTORS, call.dropout.p if call.dropout else None
    return ScoreForm(
        lanes, masks, call.scale != 1, call.divisor != 1, call.is_causal, call.zeroes_nan, dropout
    )


def source_steps(call: Attention) -> list[list[Size]]:
    """The steps along each axis of the scores, for each *source*: the masks, and the dropout's numbering."""
    steps = [byte_steps(each) for each in (call.mask, call.visible) if each is not None]
    return [*steps, [*call.dropout.strides, 1]] if call.dropout else steps


def score_words(call: Attention, steps: Sequence[Sequence[Size]]) -> list[Argument]:
    """The arguments that `Scores` reads, given the `source_steps`."""
    addresses = (address_of(each) for each in (call.mask, call.visible, call.seed) if each is not None)
    numbers = float_words([call.scale, call.divisor, call.fill, call.dropout.scale if call.dropout else 1])
    return [*addresses, *numbers, *(each[-2] for each in steps)]


def largest_lane(vector: Register) -> Register:
    while half := vector.lanes // 2:
        vector = vector.shuffle(range(half)).at_least(vector.shuffle(range(half, 2 * half)))
    return vector


def _evaluated(formula: Expression, function: Function, known: dict[int, Register]) -> Register:
    """`known` has the registers of the formula's leaves by their `id`, and gains those of its other parts."""
    if id(formula) not in known:
        operands = [_evaluated(each, function, known) for each in formula.operands]
        known[id(formula)] = (
            function.constant(formula.detail, formula.dtype)
            if formula.kind == "constant"
            else compute(formula.kind, formula.dtype, operands)
        )
    return known[id(formula)]


class Scores:
    """Writes the code for rows of scores. Its methods take the `sources` of one member of the batch."""

    def __init__(self, form: ScoreForm, words: Words, bases: Register) -> None:
        self._form, self._function = form, (function := bases.function)
        # Those of the first member.
        self.sources = [words.location(bases) for _ in form.masks]
        if form.dropout is not None:
            self._seed = function.load(words.location(bases))
            self.sources.append(function.word(0))
        self._scale, self._divisor, self._fill, self.dropout_scale = (
            each.view(FLOAT64).astype(FLOAT32) for each in words.take(4)
        )
        self._query_steps = words.take(len(self.sources))

    def scaled(self, dots: Register) -> Register:
        dots = dots * self._scale if self._form.scales else dots
        return dots / self._divisor if self._form.divides else dots

    def is_kept(self, sources: Sequence[Register], query: Register, key: Register) -> Register:
        """Whether dropout keeps a query's weights for the keys from `key` on."""
        assert self._form.dropout is not None
        function, seed, number = self._function, Expression("seed", INT64), Expression("number", INT64)
        numbers = sources[-1] + query * self._query_steps[-1] + key + function.lane_numbers(self._form.lanes)
        formula = is_kept(seed, number, self._form.dropout)
        return _evaluated(formula, function, {id(seed): self._seed, id(number): numbers})

    def _masks(
        self, sources: Sequence[Register], query: Register, key: Register, present: Register | None
    ) -> list[Register]:
        return [
            self._function.load(mask + query * step + key * dtype.itemsize, dtype, self._form.lanes, present)
            for dtype, mask, step in zip(self._form.masks, sources, self._query_steps, strict=False)
        ]

    def _is_earlier(self, query: Register, key: Register) -> Register:
        return self._function.first_lanes((query - key + 1).at_least(0), self._form.lanes)

    def _masked(
        self,
        scores: Register,
        sources: Sequence[Register],
        query: Register,
        key: Register,
        present: Register | None,
        is_causal: bool,
    ) -> Register:
        """A query's scores for the keys from `key` on, after the masks. Lanes not `present` become -inf."""
        for mask in self._masks(sources, query, key, present):
            scores = mask.select(scores, self._fill) if mask.dtype == BOOL else scores + mask
        if is_causal:
            scores = self._is_earlier(query, key).select(scores, self._fill)
        return scores if present is None else present.select(scores, -math.inf)

    def where_visible(
        self, x: Register, sources: Sequence[Register], query: Register, key: Register, end: Register
    ) -> Register:
        """`x`, with 0 for the keys whose scores are filled in. Lanes from key `end` on are undefined."""
        function, lanes, result = self._function, self._form.lanes, Variable(x)
        if BOOL in self._form.masks:
            for is_whole in function.either(end - key >= lanes):
                present = None if is_whole else function.first_lanes(end - key, lanes)
                result.value = self._masks(sources, query, key, present)[-1].select(x, 0)
        if self._form.is_causal:
            with function.when(key + lanes > query):
                result.value = self._is_earlier(query, key).select(result.value, 0)
        return result.value

    def mask_row(
        self, row: Register, sources: Sequence[Register], query: Register, start: Register, length: Register
    ) -> Register:
        """Scales and masks the scores at `row`, which are for the keys from `start` on. Returns the largest.

        The rest of the last vector becomes -inf. The maximum ignores a NaN, whose weight is NaN anyway.
        """
        function, form, lanes = self._function, self._form, self._form.lanes
        peak = Variable(function.constant(-math.inf, FLOAT32, lanes))

        def mask(column: Register, present: Register | None, is_causal: bool) -> None:
            dots = function.load(row + column * SIZE, FLOAT32, lanes)
            scores = self._masked(self.scaled(dots), sources, query, start + column, present, is_causal)
            if scores is not dots:
                function.store(row + column * SIZE, scores)
            peak.value = peak.value.at_least(scores)

        whole = length & -lanes
        plain = whole.at_most((query - start + 1).at_least(0) & -lanes) if form.is_causal else whole
        with function.loop(0, plain, lanes) as column:
            mask(column, None, is_causal=False)
        if form.is_causal:
            with function.loop(plain, whole, lanes) as column:
                mask(column, None, is_causal=True)
        with function.when(whole < length):
            mask(whole, function.first_lanes(length - whole, lanes), form.is_causal)
        return largest_lane(peak.value)

    def largest_element(
        self, first: Register, length: Operand, rows: Operand = 1, row_step: Operand = 0
    ) -> Register:
        """The largest absolute value, or NaN if there is one, whose bits are the largest integer."""
        function, lanes = self._function, self._form.lanes
        length, largest = function.word(length), Variable(function.constant(0, INT32, lanes))

        def include(address: Register, present: Register | None) -> None:
            bits = function.load(address, INT32, lanes, present)
            largest.value = largest.value.at_least(bits & 0x7FFFFFFF)

        with function.loop(0, rows) as row:
            start, whole = first + row * row_step, length & -lanes
            with function.loop(start, start + whole * SIZE, lanes * SIZE) as address:
                include(address, None)
            with function.when(whole < length):
                include(start + whole * SIZE, function.first_lanes(length - whole, lanes))
        return largest_lane(largest.value).view(FLOAT32)

    def hiding_level(self, size: Register, query: Register, key: Register, *others: Register) -> Register:
        """A key whose mask is this low has a weight of 0, if its row has a score above half of this.

        It follows from the `largest_element` of each operand. It is NaN unless they are all moderate, since a
        hidden key still counts if its score or its value is not finite.
        """
        bound = self.scaled(query * key * size.astype(FLOAT32)).intrinsic("fabs")
        is_moderate = bound < _MODERATE_SCORE
        for largest in (query, key, *others):
            is_moderate &= largest < _MODERATE_ELEMENT
        return is_moderate.select((bound + _UNDERFLOW) * -4, math.nan)

    def shown_keys(
        self,
        sources: Sequence[Register],
        queries: tuple[Register, Register],
        start: Register,
        length: Register,
        level: Register,
    ) -> Register:
        """Of `length` keys from `start` on, a number after which all are masked to `level` or below.

        `queries` are the first and the end of those for which that must hold.
        """
        function, lanes, (top, bottom) = self._function, self._form.lanes, queries
        if self._form.is_causal:
            length = (self._fill <= level).select((bottom - start).at_least(0).at_most(length), length)
        if not self._form.masks:
            return length
        shown, zeros = Variable(function.word(0)), function.constant(0, FLOAT32, lanes)
        with function.loop(0, bottom - top) as number, function.when(shown.value < length):
            # Under a causal mask the last query sees the most, which shortens the search for the others.
            query, end = bottom - 1 - number, Variable(length)
            with function.forever() as leave:
                leave.when(end.value <= shown.value)
                column, is_shown = (end.value - 1) & -lanes, Variable(function.constant(0, BOOL))
                for is_whole in function.either(length - column >= lanes):
                    present = None if is_whole else function.first_lanes(length - column, lanes)
                    masked = self._masked(
                        zeros, sources, query, start + column, present, self._form.is_causal
                    )
                    is_shown.value = (~(masked <= level)).any()
                leave.when(is_shown.value)
                end.value = column
            shown.value = shown.value.at_least(end.value)
        return shown.value
