"""What each kind of kernel makes of the pixels that it reads. It loads a pixel once for all its terms."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator

from oarlock.graph.dtypes import INT32
from oarlock.kernels.cpu.codegen.accumulators import combine
from oarlock.kernels.cpu.codegen.builder import Register, Variable
from oarlock.kernels.cpu.library.depthwise.blocks import Block, Form, Kind, Term, Walk


def by_entry(form: Form) -> Iterator[tuple[int, Iterator[Term]]]:
    return itertools.groupby(form.terms, operator.attrgetter("entry"))


def _variables(form: Form, initial: Register) -> list[Variable]:
    return [Variable(initial.splat(form.lanes)) for _ in range(form.pixels)]


def _products(form: Form, walk: Walk, block: Block, channel: Register, weights: Register) -> list[Variable]:
    function = channel.function
    sums = _variables(form, function.constant(0, form.dtype))
    with walk.segments() as (number, table):
        first = weights + number * (walk.pixel_bytes * form.segment_width) + channel * form.dtype.itemsize
        factors: dict[int, Register] = {}
        for entry, terms in by_entry(form):
            elements = walk.read(table, entry, channel)
            for _, pixel, weight in terms:
                if weight not in factors:
                    factors[weight] = function.load(first + walk.pixel_bytes * weight, form.dtype, form.lanes)
                sums[pixel].value = elements.fma(factors[weight], sums[pixel].value)
    return sums


def _maxima(form: Form, walk: Walk, block: Block, channel: Register, _: Register) -> list[Variable]:
    maxima = _variables(form, channel.function.constant(-math.inf, form.dtype))
    with walk.segments() as (_, table):
        for entry, terms in by_entry(form):
            elements = walk.read(table, entry, channel)
            for term in terms:
                maxima[term.pixel].value = combine("max", elements, maxima[term.pixel].value)
    return maxima


def _winners(form: Form, walk: Walk, block: Block, channel: Register, maxima: Register) -> list[Variable]:
    function, first = (
        channel.function,
        maxima + block.first * walk.pixel_bytes + channel * form.dtype.itemsize,
    )
    best = [
        function.load(first + (block.length - 1).at_most(pixel) * walk.pixel_bytes, form.dtype, form.lanes)
        for pixel in range(form.pixels)
    ]
    area = walk.at.kernel_height * walk.at.segments_in_row * form.segment_width
    winners = _variables(form, none := area.astype(INT32))
    with walk.segments() as (number, table):
        for entry, terms in by_entry(form):
            elements = walk.read(table, entry, channel)
            start = walk.is_padding(table, entry).select(area, number * form.segment_width)
            offsets, is_nan = start.astype(INT32).splat(form.lanes), ~elements.equals(elements)
            for _, pixel, weight in terms:
                offset = (elements.equals(best[pixel]) | is_nan).select(offsets + weight, none)
                winners[pixel].value = winners[pixel].value.at_most(offset)
    return winners


def _shares(form: Form, walk: Walk, block: Block, channel: Register, winners: Register) -> list[Variable]:
    """The winners lie just as the gradient does. The padding is zeros for both."""
    function = channel.function
    sums = _variables(form, function.constant(0, form.dtype))
    with walk.segments() as (number, table):
        start = (number * form.segment_width).astype(INT32).splat(form.lanes)
        for entry, terms in by_entry(form):
            slopes = walk.read(table, entry, channel)
            shift = walk.is_padding(table, entry).select(0, winners - walk.image)
            found = function.load(walk.address(table, entry, channel) + shift, INT32, form.lanes)
            for _, pixel, weight in terms:
                sums[pixel].value += found.equals(start + weight).select(slopes, 0)
    return sums


# Each gives one vector of results for each pixel of the block. The last argument is the call's other operand.
COMBINERS: dict[Kind, Callable[[Form, Walk, Block, Register, Register], list[Variable]]] = {
    "products": _products,
    "maxima": _maxima,
    "winners": _winners,
    "shares": _shares,
}
