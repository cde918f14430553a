"""float32 exp, log, tanh and erf without calls or branches, each within 4 ULP.

The polynomials are minimax fits (Lawson's iteration on Chebyshev points), highest power first.
"""

import math
from collections.abc import Sequence

from oarlock.graph.dtypes import FLOAT32, INT32
from oarlock.kernels.cpu.codegen.builder import Register

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
_EXP = (0.00138825181, 0.00836653829, 0.0416672004, 0.166665435, 0.499999982)
# erf(x) / x - 1 in x^2 for |x| <= 1, and log(1 - erf(x)) from there to 4, where erf rounds to 1.
_ERF_NEAR = (
    7.88870137e-05,
    -0.00080207057,
    0.00518951844,
    -0.0268544345,
    0.112835999,
    -0.376126271,
    0.128379166,
)
_ERF_FAR = (
    -1.94024229e-05,
    0.000413202531,
    -0.00406008249,
    0.0248066054,
    -0.107764871,
    -0.633843606,
    -1.12925498,
    0.000117626581,
)

# log2 of the normal distribution's tail beyond x >= 0, fitted for a GELU; and (2^r - 1) / r for |r| <= 1 / 2.
_TAIL = (
    -1.60828328e-06,
    2.55059076e-05,
    -0.00012467522,
    -0.000273331333,
    0.00722321035,
    -0.0525919251,
    -0.459182338,
    -1.15110744,
    -1.0,
)
_EXP2 = (0.0013264735, 0.00967151535, 0.0555073375, 0.24022242, 0.693146978)
# ln(2) in two parts. The first has few enough bits that multiplying it by an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a float32 to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_ROOT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.fma(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = result.fma(x, coefficient)
    return result


def _split_exp(x: Register, bias: int = 127) -> tuple[Register, Register]:
    """(n + bias, p) such that exp(x) = 2^n (1 + p). Only the low bits of the first are valid."""
    rounded = x.fma(1 / math.log(2), _ROUNDER + bias)
    whole = rounded - (_ROUNDER + bias)
    rest = whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))
    return rounded.view(INT32), _polynomial(rest, _EXP).fma(rest * rest, rest)


def _two_to(biased_exponent: Register) -> Register:
    return (biased_exponent << 23).view(FLOAT32)


def exp(x: Register) -> Register:
    # Scaling in two halves, each with its bias, reaches both the subnormals and infinity.
    exponent, fraction = _split_exp(x.at_most(89.0).at_least(-104.0), bias=2 * 127)
    half = exponent >> 1
    scale = _two_to(half)
    return fraction.fma(scale, scale) * _two_to(exponent - half)


def tanh(x: Register) -> Register:
    """t / (t + 1) with t = (exp(2|x|) - 1) / 2, which loses nothing near 0.

    This is `_split_exp` with the doubling folded into its constants. Where the exponent is large enough for
    the low part of ln(2) to matter, tanh is too flat to show it.
    """
    size = x.intrinsic("fabs").at_most(10.0)
    rounded = size.fma(2 / math.log(2), _ROUNDER + 127)
    rest = (rounded - (_ROUNDER + 127)).fma(-math.log(2) / 2, size)
    doubled = [coefficient * 2 ** (len(_EXP) - index) for index, coefficient in enumerate(_EXP)]
    fraction, scale = _polynomial(rest, doubled).fma(rest * rest, rest), _two_to(rounded.view(INT32))
    grown = fraction.fma(scale, _two_to(rounded.view(INT32) - 1) - 0.5)
    return _with_sign_of(x, grown / (grown + 1))


def _with_sign_of(x: Register, size: Register) -> Register:
    return (size.view(INT32) | (x.view(INT32) & -(2**31))).view(FLOAT32)


def log(x: Register) -> Register:
    """With x = 2^n (1 + f) and s = f / (2 + f), log(1 + f) is the series of 2 atanh(s)."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**23, x).view(INT32)
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    fraction = (bits - (exponent << 23)).view(FLOAT32) - 1
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    series = square * _polynomial(square, (2 / 9, 2 / 7, 2 / 5, 2 / 3))
    whole = is_subnormal.select(exponent - 23, exponent).astype(FLOAT32)
    result = whole.fma(_LN2_HIGH, ratio.fma(series - fraction, whole * _LN2_LOW) + fraction)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def erf(x: Register) -> Register:
    size = x.intrinsic("fabs").at_most(4.0)
    near = _polynomial(size * size, _ERF_NEAR).fma(size, size)
    exponent, fraction = _split_exp(_polynomial(size, _ERF_FAR))
    scale = _two_to(exponent)
    return _with_sign_of(x, (size < 1).select(near, 1 - fraction.fma(scale, scale)))


def normal_cdf(x: Register) -> Register:
    """Within 2e-7, at about half the cost of going through `erf`."""
    # Beyond this the tail is exactly 0, and the exponent would wrap.
    power = _polynomial(x.intrinsic("fabs").at_most(11.0), _TAIL).at_least(-127.0)
    rounded = power + (_ROUNDER + 127)
    rest = power - (rounded - (_ROUNDER + 127))
    tail = _polynomial(rest, (*_EXP2, 1.0)) * _two_to(rounded.view(INT32))
    return (x > 0).select(1 - tail, tail)


def _exp_in_factors(x: Register) -> tuple[Register, Register]:
    """exp(x) as a fraction and a power of two. That power is 0 from -88 to about -87.7, and wrong below."""
    rounded = x.fma(1 / math.log(2), _ROUNDER + 127)
    whole = rounded - (_ROUNDER + 127)
    rest = whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))
    return _polynomial(rest, (*_EXP, 1.0, 1.0)), _two_to(rounded.view(INT32))


def one_plus_exp(x: Register) -> Register:
    """The divisor of a sigmoid. What would underflow is lost in the sum, so one scaling is enough."""
    fraction, power = _exp_in_factors(x.at_most(88.7).at_least(-87.0))
    return fraction.fma(power, 1.0)


def exp_up_to_one(x: Register) -> Register:
    """For x <= 0. It gives 0 for most subnormal results, which some processors multiply very slowly."""
    fraction, power = _exp_in_factors(x.at_least(-88.0))
    return fraction * power
