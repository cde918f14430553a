"""The trigonometric functions and their inverses."""

import math

from oarlock.graph.dtypes import FLOAT32, FLOAT64
from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.vector_math.floats import (
    FORMATS,
    bits_of,
    from_bits,
    in_pieces,
    times_sign_of,
    with_rare_lanes,
)
from oarlock.kernels.cpu.codegen.vector_math.polynomials import Series

_HALF_PI = "1.570796326794896619231321691639751442098584699687552910487"
# A larger angle goes to the C library. Up to here, its quarter turns times a piece of 33 bits are exact.
_LARGEST_ANGLE = 2.0**20
# An angle can lie so close to a multiple of pi / 2 that the difference needs this many pieces.
_PIECES = {FLOAT32: in_pieces(_HALF_PI, 33, 2), FLOAT64: in_pieces(_HALF_PI, 33, 4)}

# In the square of the argument: (f(x) - x) / x^3, and for the cosine (cos(x) - 1) / x^2.
_SIN = Series(lambda n: (-1) ** (n + 1) / math.factorial(2 * n + 3), 0, (math.pi / 4) ** 2)
_COS = Series(lambda n: (-1) ** (n + 1) / math.factorial(2 * n + 2), 0, (math.pi / 4) ** 2)
_ASIN = Series(lambda n: math.comb(2 * n + 2, n + 1) / 4 ** (n + 1) / (2 * n + 3), 0, 0.25)
_ATAN = Series(lambda n: (-1) ** (n + 1) / (2 * n + 3), 0, 0.25)


def _odd(series: Series, x: Register, square: Register) -> Register:
    return (series.at(square) * square).fma(x, x)


def _reduced(x: Register) -> tuple[Register, Register, Register]:
    """(n, sin(r), cos(r)) such that |x| = n pi / 2 + r with the smallest r. Only n's low bits are valid."""
    rest, rounder = x.intrinsic("fabs").astype(FLOAT64), FORMATS[FLOAT64].rounder
    rounded = rest.fma(2 / math.pi, rounder)
    whole, (first, *middle, last) = rounded - rounder, _PIECES[x.dtype]
    rest, lost = whole.fma(-first, rest), whole * -last
    for piece in middle:
        before, rest = rest, whole.fma(-piece, rest)
        lost += whole.fma(-piece, before - rest)
    rest = (rest + lost).astype(x.dtype)
    square = rest * rest
    turns = bits_of(rounded).astype(FORMATS[x.dtype].integer)
    return turns, _odd(_SIN, rest, square), _COS.at(square).fma(square, 1.0)


def _as_sign(turns: Register, bit: int) -> Register:
    """A float that is negative where that bit is set."""
    return from_bits(turns << (8 * turns.dtype.itemsize - 1 - bit))


def _is_negative(x: Register) -> Register:
    """Unlike `x < 0`, it holds for -0."""
    return bits_of(x) < 0


def _sine(turns: Register, sine: Register, cosine: Register) -> Register:
    return times_sign_of(_as_sign(turns, 1), _is_negative(_as_sign(turns, 0)).select(cosine, sine))


def _unless_large(x: Register, name: str, result: Register) -> Register:
    return with_rare_lanes(result, x.intrinsic("fabs") > _LARGEST_ANGLE, name, x)


def sin(x: Register) -> Register:
    return _unless_large(x, "sin", times_sign_of(x, _sine(*_reduced(x))))


def cos(x: Register) -> Register:
    turns, sine, cosine = _reduced(x)
    return _unless_large(x, "cos", _sine(turns + 1, sine, cosine))


def tan(x: Register) -> Register:
    turns, sine, cosine = _reduced(x)
    is_odd = _is_negative(_as_sign(turns, 0))
    return _unless_large(
        x, "tan", times_sign_of(x, is_odd.select(-cosine, sine) / is_odd.select(sine, cosine))
    )


def _plus_eighth_turns(angle: Register, count: Register | int) -> Register:
    """angle + count * pi / 4, for a whole count from 0 to 4."""
    high, low = in_pieces(_HALF_PI, FORMATS[angle.dtype].fraction_bits - 2, 2)
    count = angle.function.unify(angle, count)[1]
    return count.fma(high / 2, count.fma(low / 2, angle))


def _folded_asin(x: Register) -> tuple[Register, Register]:
    """Whether |x| > 1/2, and then acos(|x|), which is 2 asin(sqrt((1 - |x|) / 2)). Otherwise asin(|x|)."""
    size = x.intrinsic("fabs")
    is_large = size > 0.5
    square = is_large.select(size.fma(-0.5, 0.5), size * size)
    return is_large, _odd(_ASIN, is_large.select(square.intrinsic("sqrt") * 2, size), square)


def asin(x: Register) -> Register:
    is_large, angle = _folded_asin(x)
    return times_sign_of(x, is_large.select(_plus_eighth_turns(-angle, 2), angle))


def acos(x: Register) -> Register:
    is_large, angle = _folded_asin(x)
    angle, two = times_sign_of(x, angle), x.function.constant(2, x.dtype)
    return _plus_eighth_turns(
        is_large.select(angle, -angle), is_large.select(two - times_sign_of(x, two), two)
    )


def _first_quadrant(rise: Register, run: Register) -> tuple[Register, Register]:
    """(a, n) such that atan(rise / run) = a + n pi / 4. Neither is negative, and their sum is above 0."""
    is_steep = rise > run
    small, large = is_steep.select(run, rise), is_steep.select(rise, run)
    # Near the diagonal, the angle is measured from there.
    is_near = small + small > large
    ratio = is_near.select(small - large, small) / is_near.select(small + large, large)
    angle, count = _odd(_ATAN, ratio, ratio * ratio), is_near.select(rise.function.constant(1, rise.dtype), 0)
    return is_steep.select(-angle, angle), is_steep.select(2 - count, count)


def atan(x: Register) -> Register:
    one = x.function.constant(1, x.dtype)
    return times_sign_of(x, _plus_eighth_turns(*_first_quadrant(x.intrinsic("fabs"), one)))


def atan2(y: Register, x: Register) -> Register:
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    total, is_behind = rise + run, _is_negative(x)
    angle, count = _first_quadrant(rise, total.equals(0).select(1, run))
    angle = _plus_eighth_turns(is_behind.select(-angle, angle), is_behind.select(4 - count, count))
    return with_rare_lanes(times_sign_of(y, angle), total > 2.0 ** FORMATS[x.dtype].bias, "atan2", y, x)
