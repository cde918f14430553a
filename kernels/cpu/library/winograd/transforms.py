"""The transforms of Winograd's F(side x side, 3 x 3), as kernels that are vectorised along the channels.

Each is a transform of one axis, applied to a square's columns and then to its rows. The points of an axis are
0, pairs of opposite numbers, and infinity. The two of a pair share their even and their odd terms.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeAlias

import numpy as np

from oarlock.graph.dtypes import FLOAT32, INT64
from oarlock.kernels.cpu.codegen.arguments import WORD, Word
from oarlock.kernels.cpu.codegen.builder import Function, Module, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_together
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.winograd.choice import DIRECT, LARGEST_SIDE

# The positive point of each pair, by the side of a tile. The usual 1 and 2 would round more.
_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}

Line: TypeAlias = Sequence[Register]


def _dot(factors: Sequence[float], vectors: Line) -> Register:
    """A factor of 1 comes first, where it costs nothing."""
    (factor, total), *others = sorted(zip(factors, vectors, strict=False), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, vector in others:
        total = total + vector if factor == 1 else vector.fma(factor, total)
    return total


def _polynomial(pairs: Sequence[float], without: float = 0) -> list[float]:
    """The coefficients, lowest first, of the polynomial in x squared whose roots are the other pairs."""
    roots = [point**2 for point in pairs if point != without]
    return [float(each) for each in np.atleast_1d(np.poly(roots))[::-1]]


def _from_pixels(side: int, pixels: Line) -> Line:
    """Multiplies the `side + 2` pixels by the numerators of the points' Lagrange polynomials."""
    if side == DIRECT:
        return pixels
    pairs, middle = _PAIRS[side], []
    for point in pairs:
        even, odd = (_dot(_polynomial(pairs, point), pixels[first::2]) for first in (2, 1))
        middle += [odd.fma(point, even), odd.fma(-point, even)]
    return [_dot(_polynomial(pairs), pixels[::2]), *middle, _dot(_polynomial(pairs), pixels[1::2])]


def _evaluated(side: int, coefficients: Line) -> Line:
    """The values at the points of a polynomial whose coefficients are weights, or a tile's gradients."""
    if side == DIRECT:
        return [*coefficients] * (3 // len(coefficients))
    middle = []
    for point in _PAIRS[side]:
        even, odd = (_dot((1, point**2), coefficients[first::2]) for first in (0, 1))
        middle += [odd.fma(point, even), odd.fma(-point, even)]
    return [coefficients[0], *middle, coefficients[-1]]


def _to_results(side: int, count: int, products: Line) -> Line:
    """The transpose of `_evaluated` for `count` coefficients, with the Lagrange polynomials' denominators."""
    if side == DIRECT:
        return products if count == 3 else [products[0] + products[1] + products[2]]
    pairs, results = _PAIRS[side], []
    opposite = list(zip(products[1:-1:2], products[2::2], strict=True))
    by_parity = [plus + minus for plus, minus in opposite], [plus - minus for plus, minus in opposite]
    denominators = [
        2 * point**2 * math.prod(point**2 - other**2 for other in pairs if other != point) for point in pairs
    ]
    for power in range(count):
        factors = [point**power / each for point, each in zip(pairs, denominators, strict=True)]
        vectors = by_parity[power % 2]
        if power == 0:
            factors, vectors = [*factors, 1 / _polynomial(pairs)[0]], [*vectors, products[0]]
        if power == count - 1:
            factors, vectors = [*factors, 1], [*vectors, products[-1]]
        results.append(_dot(factors, vectors))
    return results


class Squares(NamedTuple):
    """Element i of square j begins at `table[i] + offset + j * step`. The table lists a square row by row."""

    table: Register
    offset: Operand
    step: Operand = 0


def transform(
    kernel: Register, sources: Squares, targets: Squares, count: Operand, width: Operand, adds: Operand = 0
) -> Register:
    """Transforms `count` squares whose elements are `width` bytes of channels. Neither number may be 0.

    The next square of an image is prefetched, so its step counts even where there is only one.
    A transform to results returns whether they may not all be finite. Only one to a filter takes `adds`.
    """
    function = kernel.function
    return function.call(kernel, [*map(function.word, (*sources, *targets, count, width, adds))], INT64)


def _write_transform(
    along_axis: Callable[[Line], Line], size: int, lanes: int, checks: bool = False, may_add: bool = False
) -> Module:
    """The kernel for `transform`, from squares of `size` by `size`."""
    function = Function(module := Module(), "kernel", 9)
    sources, source, source_step, targets, target, target_step, count, width, adds = function.parameters
    # Zero times a sum of the results stays zero for as long as they are finite.
    poison = Variable(function.constant(0, FLOAT32, lanes))
    with function.loop(0, count) as square, function.loop(0, width, lanes * FLOAT32.itemsize) as offset:
        origin, corner = source + square * source_step + offset, target + square * target_step + offset

        def read(number: int) -> Register:
            address = function.load(sources + number * WORD) + origin
            # The left columns of the next tile's pixels overlap these, and filters are prefetched already.
            if size >= LARGEST_SIDE and not checks and number % size >= size - LARGEST_SIDE:
                function.prefetch(address + source_step)
            return function.load(address, FLOAT32, lanes)

        columns = [along_axis([read(row * size + column) for row in range(size)]) for column in range(size)]
        for row, line in enumerate(zip(*columns, strict=True)):
            results = along_axis(line)
            numbers = range(row * len(results), (row + 1) * len(results))
            addresses = [function.load(targets + number * WORD) + corner for number in numbers]
            if may_add:
                totals = [Variable(each) for each in results]
                with function.when(adds > 0):
                    for total, address in zip(totals, addresses, strict=True):
                        total.value += function.load(address, FLOAT32, lanes)
                results = [each.value for each in totals]
            for address, result in zip(addresses, results, strict=True):
                function.store(address, result)
                if checks:
                    function.prefetch(address + target_step)
            if checks:
                poison.value += functools.reduce(operator.add, results) * 0
    function.finish((~poison.value.equals(0)).any().astype(INT64))
    return module


class AlgorithmWords(NamedTuple, Generic[Word]):
    side: Word
    # The addresses of the transforms for the left operand of the matmuls, the right one, and the result.
    image: Word
    other: Word
    result: Word


class Algorithm:
    """The compiled transforms for one side of tile. Whatever keeps its `words` must keep it alive too."""

    def __init__(self, target: Target, side: int, lanes: int, for_filter_grad: bool) -> None:
        given, made = (side, 3) if for_filter_grad else (3, side)
        to_results = functools.partial(_to_results, side, made)
        writers: dict[Hashable, Callable[[], Module]] = {
            ("winograd_image", side, lanes): functools.partial(
                _write_transform, functools.partial(_from_pixels, side), side + 2, lanes
            ),
            ("winograd_other", side, given, lanes): functools.partial(
                _write_transform, functools.partial(_evaluated, side), given, lanes
            ),
            ("winograd_result", side, made, lanes): functools.partial(
                _write_transform, to_results, side + 2, lanes, side != DIRECT, for_filter_grad
            ),
        }
        self._codes = compile_together(writers, target)
        self.words = AlgorithmWords(side, *(self._codes[key].address() for key in writers))
