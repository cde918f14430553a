"""`pow`, as exp(y log|x|) with enough spare bits that a result which the dtype can hold comes out exactly."""

import math

from oarlock.graph.dtypes import FLOAT32, FLOAT64
from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.vector_math.exponential import (
    EXP_SERIES,
    LN2_PIECES,
    log_near_one,
    split_exp,
    split_normal,
    split_positive,
)
from oarlock.kernels.cpu.codegen.vector_math.floats import (
    FORMATS,
    bits_of,
    leading_bits,
    times_sign_of,
    two_to,
)
from oarlock.kernels.cpu.codegen.vector_math.polynomials import Series

# (2 atanh(s) - 2s - 2s^3 / 3) / s^5, in the square of s.
_ATANH_REST = Series(lambda n: 2 / (2 * n + 5), 0, (3 - 2 * math.sqrt(2)) ** 2)
# The product of two numbers with this many bits is exact in float64, and so is the cube of one with a third.
_HALF, _THIRD = 26, 17
# exp of this overflows float64, and exp of its negative rounds to 0.
_BEYOND_RANGE = 750.0


def power(x: Register, y: Register) -> Register:
    size = x.intrinsic("fabs")
    result = _float32_power(size, y) if x.dtype == FLOAT32 else _float64_power(size, y)
    # For a base of 0 or infinity, the sign of y log|x| decides between those two.
    sign = size.equals(0).select(-y, size * y)
    result = ((size > 0) & (size < math.inf)).select(result, (sign < 0).select(0, sign * math.inf))
    result = (y.equals(0) | x.equals(1) | (size.equals(1) & y.equals(y))).select(1, result)

    is_whole, half = y.intrinsic("rint").equals(y), y * 0.5
    is_odd = is_whole & ~half.intrinsic("rint").equals(half)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return is_complex.select(math.nan, is_odd.select(times_sign_of(x, result), result))


def _float32_power(x: Register, y: Register) -> Register:
    whole, fraction = split_normal(x.astype(FLOAT64))
    product = log_near_one(fraction, whole * math.log(2), bits=35) * y.astype(FLOAT64)
    exponent, fraction = split_exp(product.at_most(200.0).at_least(-200.0), FORMATS[FLOAT64].bias, bits=28)
    scale = two_to(exponent)
    return fraction.fma(scale, scale).astype(FLOAT32)


def _float64_power(x: Register, y: Register) -> Register:
    (log_high, log_low), y_high = _long_log(x), leading_bits(y, _HALF)
    high, low = y_high * log_high, (y - y_high).fma(log_high, y * log_low)
    is_beyond = (y * log_high).intrinsic("fabs") > _BEYOND_RANGE
    return _exp_of_sum(high.at_most(_BEYOND_RANGE).at_least(-_BEYOND_RANGE), is_beyond.select(0, low))


def _long_log(x: Register) -> tuple[Register, Register]:
    """Two floats that add up to log(x) within 2^-64 of it. The first has `_HALF` bits.

    With x = 2^n (1 + f), log(1 + f) is 2 atanh(f / (2 + f)). That is 2 atanh(s) + 2 atanh(d), for a short s
    near the ratio, whose first terms are exact, and a tiny d.
    """
    (whole, fraction), (ln2_high, ln2_low) = split_positive(x), LN2_PIECES[FLOAT64]
    short, leading = leading_bits(fraction / (fraction + 2), _THIRD), leading_bits(fraction, _HALF)
    residual = short.fma(leading - fraction, short.fma(-leading, short.fma(-2, fraction)))
    tiny = residual / short.fma(-fraction, fraction + 2)
    square = short * short
    cube = square * short
    cubic_term = leading_bits(cube * (2 / 3), _HALF)
    rest = tiny.fma((tiny * tiny).fma(2 / 3, 2), cubic_term.fma(-3, cube * 2).fma(1 / 3, whole * ln2_low))
    rest = (cube * square).fma(_ATANH_REST.at(square, bits=60), rest)
    first, second = whole * ln2_high, short * 2
    high = leading_bits(first + second + cubic_term + rest, _HALF)
    return high, first - high + second + cubic_term + rest


def _exp_of_sum(high: Register, low: Register) -> Register:
    """Everything but the last addition is either exact or small."""
    (ln2_high, ln2_low), offset = LN2_PIECES[FLOAT64], FORMATS[FLOAT64].rounder + 2 * FORMATS[FLOAT64].bias
    rounded = high.fma(1 / math.log(2), offset)
    high, low = (rounded - offset).fma(-ln2_high, high), (rounded - offset).fma(-ln2_low, low)
    rest = high + low
    head = rest + 1
    tail = EXP_SERIES.at(rest, bits=56).fma(rest * rest, (high - rest + low).fma(head, 1 - head + rest))
    half = bits_of(rounded).shift_zeros_in(1)
    return (head + tail) * two_to(half) * two_to(bits_of(rounded) - half)
