"""Exponentials and logarithms, and the hyperbolic functions and `erf`, which are made from them."""

import math

from oarlock.graph.dtypes import FLOAT32, FLOAT64
from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.vector_math.floats import (
    FORMATS,
    bits_of,
    from_bits,
    in_pieces,
    times_sign_of,
    two_to,
)
from oarlock.kernels.cpu.codegen.vector_math.polynomials import Series, polynomial

_LN2 = math.log(2)
# In two pieces. The first can be multiplied by any exponent exactly.
LN2_PIECES = {
    FLOAT32: [355 / 512, _LN2 - 355 / 512],
    FLOAT64: in_pieces("0.693147180559945309417232121458", 40, 2),
}
_LOG10_OF_2 = {
    dtype: in_pieces("0.301029995663981195213738894724", bits, 2)
    for dtype, bits in ((FLOAT32, 12), (FLOAT64, 40))
}

# (exp(r) - 1 - r) / r^2. The minimax fit for float32 has one term less than this series would.
EXP_SERIES = Series(lambda n: 1 / math.factorial(n + 2), -_LN2 / 2, _LN2 / 2)
EXP_FLOAT32 = (0.00138825181, 0.00836653829, 0.0416672004, 0.166665435, 0.499999982)
# In the square of the argument: (2 atanh(s) - 2s) / s^3, (sinh(x) - x) / x^3, and erf(x) / x - 1.
_ATANH = Series(lambda n: 2 / (2 * n + 3), 0, (3 - 2 * math.sqrt(2)) ** 2)
_SINH = Series(lambda n: 1 / math.factorial(2 * n + 3), 0, 1)
_ERF = Series(lambda n: 2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) - (n == 0), 0, 1)
# log(1 - erf(1 + u)) for u from 0 to 5. It is a minimax fit of the error that it causes in `erf`.
_ERF_FAR = (
    -3.333387049222385e-12,
    8.776892378656359e-11,
    -1.0278539306474608e-09,
    6.925550196395667e-09,
    -2.763054384316576e-08,
    4.347394349827078e-08,
    2.3117037593164856e-07,
    -2.1667662290764104e-06,
    9.705037226368941e-06,
    -2.722265728985983e-05,
    2.6308300114075223e-05,
    0.0002373121845285381,
    -0.0019779001932719344,
    0.010033825021157327,
    -0.04156109801068267,
    -0.8431072563600831,
    -2.6389675142347637,
    -1.8496055099332482,
)


def reduce_by_ln2(x: Register, bias: int) -> tuple[Register, Register]:
    """(n + bias, r) such that x = n ln(2) + r with the smallest r. Only the first's low bits are valid."""
    offset, (high, low) = FORMATS[x.dtype].rounder + bias, LN2_PIECES[x.dtype]
    rounded = x.fma(1 / _LN2, offset)
    whole = rounded - offset
    return bits_of(rounded), whole.fma(-low, whole.fma(-high, x))


def split_exp(x: Register, bias: int, bits: int | None = None) -> tuple[Register, Register]:
    """(n + bias, p) such that exp(x) = 2^n (1 + p)."""
    exponent, rest = reduce_by_ln2(x, bias)
    series = polynomial(rest, EXP_FLOAT32) if x.dtype == FLOAT32 else EXP_SERIES.at(rest, bits)
    return exponent, series.fma(rest * rest, rest)


def exp(x: Register, doublings: int = 0) -> Register:
    """exp(x) * 2^doublings."""
    _, fraction_bits, bias = FORMATS[x.dtype]
    x = x.at_most((bias + 3) * _LN2).at_least(-(bias + fraction_bits + 1) * _LN2)
    # Scaling in two halves, each with its bias, reaches both the subnormals and infinity.
    exponent, fraction = split_exp(x, 2 * bias + doublings)
    half = exponent.shift_zeros_in(1)
    scale = two_to(half)
    return fraction.fma(scale, scale) * two_to(exponent - half)


def expm1(x: Register) -> Register:
    _, fraction_bits, bias = FORMATS[x.dtype]
    # Half of the result is worked out first, since 2^n itself may overflow.
    exponent, fraction = split_exp(x.at_most((bias + 1.25) * _LN2).at_least(-50.0), bias - 1)
    scale = two_to(exponent)
    return (x.intrinsic("fabs") < 2.0 ** -(fraction_bits + 2)).select(x, fraction.fma(scale, scale - 0.5) * 2)


def sinh(x: Register) -> Register:
    size, square = x.intrinsic("fabs"), x * x
    half = exp(size, doublings=-1)
    near = (_SINH.at(square) * square).fma(size, size)
    return times_sign_of(x, (size < 1).select(near, half - 0.25 / half))


def cosh(x: Register) -> Register:
    half = exp(x.intrinsic("fabs"), doublings=-1)
    return half + 0.25 / half


def tanh(x: Register) -> Register:
    """t / (t + 2) with t = exp(2|x|) - 1, which loses nothing near 0."""
    exponent, fraction = split_exp(x.intrinsic("fabs").at_most(20.0) * 2, FORMATS[x.dtype].bias)
    scale = two_to(exponent)
    grown = fraction.fma(scale, scale - 1)
    return times_sign_of(x, grown / (grown + 2))


def erf(x: Register) -> Register:
    """For float64."""
    size = x.intrinsic("fabs").at_most(6.0)
    near = _ERF.at(size * size).fma(size, size)
    exponent, fraction = split_exp(polynomial(size - 1, _ERF_FAR), FORMATS[x.dtype].bias)
    scale = two_to(exponent)
    return times_sign_of(x, (size < 1).select(near, 1 - fraction.fma(scale, scale)))


def split_normal(x: Register) -> tuple[Register, Register]:
    """(n, f) such that x = 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2). x is positive and normal."""
    _, fraction_bits, bias = FORMATS[x.dtype]
    # With this added, the exponent's field goes up where the significand passes sqrt(2).
    carry = round((2 - math.sqrt(2)) * 2**fraction_bits)
    biased = (bits_of(x) + carry).shift_zeros_in(fraction_bits)
    fraction = from_bits(bits_of(x) - ((biased - bias) << fraction_bits)) - 1
    # Not every target converts an int64 vector, so the exponent becomes the low bits of a large float.
    large = from_bits(biased | ((bias + fraction_bits) << fraction_bits))
    return large - (2.0**fraction_bits + bias), fraction


def split_positive(x: Register) -> tuple[Register, Register]:
    """`split_normal` for any positive x."""
    _, fraction_bits, bias = FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - bias)
    whole, fraction = split_normal(is_subnormal.select(x * 2.0**fraction_bits, x))
    return is_subnormal.select(whole - fraction_bits, whole), fraction


def log_near_one(fraction: Register, extra: Register | float, bits: int | None = None) -> Register:
    """log(1 + f) + extra, where the latter is small. With s = f / (2 + f), the logarithm is 2 atanh(s)."""
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    return ratio.fma(square * _ATANH.at(square, bits) - fraction, extra) + fraction


def _with_log_limits(x: Register, result: Register) -> Register:
    """`result` where x is positive and finite, and elsewhere the logarithm of x."""
    limit = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, limit)


def log(x: Register) -> Register:
    (whole, fraction), (high, low) = split_positive(x), LN2_PIECES[x.dtype]
    return _with_log_limits(x, whole.fma(high, log_near_one(fraction, whole * low)))


def log2(x: Register) -> Register:
    whole, fraction = split_positive(x)
    return _with_log_limits(x, log_near_one(fraction, 0).fma(1 / _LN2, whole))


def log10(x: Register) -> Register:
    (whole, fraction), (high, low) = split_positive(x), _LOG10_OF_2[x.dtype]
    return _with_log_limits(
        x, whole.fma(high, log_near_one(fraction, 0).fma(math.log10(math.e), whole * low))
    )


def log1p(x: Register) -> Register:
    rounded = x + 1
    (whole, fraction), (high, low) = split_normal(rounded), LN2_PIECES[x.dtype]
    # This puts back what rounding 1 + x lost.
    correction = (x - (rounded - 1)) / rounded
    result = whole.fma(high, log_near_one(fraction, whole.fma(low, correction)))
    return rounded.equals(1).select(x, _with_log_limits(rounded, result))


# From here on, asinh(x) and acosh(x) are log(2x) to any precision, and further on x^2 would overflow.
_HUGE = 2.0**60


def _log1p_unless_huge(x: Register, argument: Register) -> Register:
    is_huge = x > _HUGE
    result = log1p(is_huge.select(x, argument))
    return is_huge.select(result + _LN2, result)


def asinh(x: Register) -> Register:
    size, square = x.intrinsic("fabs"), x * x
    return times_sign_of(x, _log1p_unless_huge(size, size + square / ((square + 1).intrinsic("sqrt") + 1)))


def acosh(x: Register) -> Register:
    excess = x - 1
    argument = excess + excess.fma(excess, excess + excess).intrinsic("sqrt")
    return (x < 1).select(math.nan, _log1p_unless_huge(x, argument))


def atanh(x: Register) -> Register:
    size = x.intrinsic("fabs")
    return times_sign_of(x, log1p((size + size) / (1 - size)) * 0.5)
