"""Polynomials, and the shortest one that a power series needs at a given precision."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.vector_math.floats import FORMATS

# On its interval, every series here has converged to float64's precision by then.
_TERMS = 32


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The highest power comes first."""
    result = x.fma(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = result.fma(x, coefficient)
    return result


class Series(NamedTuple):
    """The sum of `coefficient(n) * x^n` over all n >= 0, for x from `low` to `high`.

    Its user multiplies it by x, and adds that to a leading term of about 1.
    """

    coefficient: Callable[[int], float]
    low: float
    high: float

    def at(self, x: Register, bits: int | None = None) -> Register:
        """Good enough to give the user's sum that many bits, by default all those of the dtype."""
        bits = bits or FORMATS[x.dtype].fraction_bits + 1
        return polynomial(x, _economized(self, 2.0 ** -(bits + 1) / self.high))


@functools.cache
def _economized(series: Series, tolerance: float) -> list[float]:
    """Chebyshev economization, which comes close to the minimax polynomial.

    The highest power is removed by subtracting a multiple of the interval's Chebyshev polynomial, for as long
    as the errors of doing so add up to less than the tolerance.
    """
    middle, quarter = (series.low + series.high) / 2, (series.high - series.low) / 4
    # Each is scaled to a leading coefficient of 1, so that the nth stays within 2 * quarter^n.
    chebyshev = [[2.0], [1.0, -middle]]
    while len(chebyshev) < _TERMS:
        terms = zip([*chebyshev[-1], 0], [0, *chebyshev[-1]], [0, 0, *chebyshev[-2]], strict=True)
        chebyshev.append([raised - middle * last - quarter**2 * older for raised, last, older in terms])
    result = [series.coefficient(power) for power in reversed(range(_TERMS))]
    while (tolerance := tolerance - 2 * abs(result[0]) * quarter ** (len(result) - 1)) > 0:
        pairs = zip(result, chebyshev[len(result) - 1], strict=True)
        result = [own - result[0] * other for own, other in pairs][1:]
    return result
