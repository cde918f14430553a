"""Functions for float32 alone: those of activations, trimmed to the fewest instructions.

The polynomials are minimax fits (Lawson's iteration on Chebyshev points), highest power first.
"""

import math

from oarlock.graph.dtypes import FLOAT32, INT32
from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.vector_math.exponential import (
    EXP_FLOAT32,
    reduce_by_ln2,
    split_exp,
)
from oarlock.kernels.cpu.codegen.vector_math.floats import FORMATS, times_sign_of, two_to
from oarlock.kernels.cpu.codegen.vector_math.polynomials import polynomial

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
_ROUNDER = FORMATS[FLOAT32].rounder


def tanh(x: Register) -> Register:
    """t / (t + 1) with t = (exp(2|x|) - 1) / 2, which loses nothing near 0.

    This is `split_exp` with the doubling folded into its constants. Where the exponent is large enough for
    the low part of ln(2) to matter, tanh is too flat to show it.
    """
    size = x.intrinsic("fabs").at_most(10.0)
    rounded = size.fma(2 / math.log(2), _ROUNDER + 127)
    rest = (rounded - (_ROUNDER + 127)).fma(-math.log(2) / 2, size)
    doubled = [coefficient * 2 ** (len(EXP_FLOAT32) - index) for index, coefficient in enumerate(EXP_FLOAT32)]
    fraction, scale = polynomial(rest, doubled).fma(rest * rest, rest), two_to(rounded.view(INT32))
    grown = fraction.fma(scale, two_to(rounded.view(INT32) - 1) - 0.5)
    return times_sign_of(x, grown / (grown + 1))


def erf(x: Register) -> Register:
    size = x.intrinsic("fabs").at_most(4.0)
    near = polynomial(size * size, _ERF_NEAR).fma(size, size)
    exponent, fraction = split_exp(polynomial(size, _ERF_FAR), 127)
    scale = two_to(exponent)
    return times_sign_of(x, (size < 1).select(near, 1 - fraction.fma(scale, scale)))


def _exp2_up_to_one(x: Register) -> Register:
    power = x.at_least(-127.0)
    rounded = power + (_ROUNDER + 127)
    rest = power - (rounded - (_ROUNDER + 127))
    return polynomial(rest, (*_EXP2, 1.0)) * two_to(rounded.view(INT32))


def normal_cdf(x: Register) -> Register:
    """Within 2e-7, at about half the cost of going through `erf`."""
    # Beyond this the tail is exactly 0, and the exponent would wrap.
    tail = _exp2_up_to_one(polynomial(x.intrinsic("fabs").at_most(11.0), _TAIL))
    return (x > 0).select(1 - tail, tail)


def _exp_in_factors(x: Register) -> tuple[Register, Register]:
    """exp(x) as a fraction and a power of two. That power is 0 from -88 to about -87.7, and wrong below."""
    exponent, rest = reduce_by_ln2(x, 127)
    return polynomial(rest, (*EXP_FLOAT32, 1.0, 1.0)), two_to(exponent)


def one_plus_exp(x: Register) -> Register:
    """The divisor of a sigmoid. What would underflow is lost in the sum, so one scaling is enough."""
    fraction, power = _exp_in_factors(x.at_most(88.7).at_least(-87.0))
    return fraction.fma(power, 1.0)


def exp_up_to_one(x: Register) -> Register:
    """For a softmax's x <= 0. Its error is that of rounding x, and 3 ULP more.

    It gives 0 for most subnormal results, which some processors multiply very slowly.
    """
    return _exp2_up_to_one(x * (1 / math.log(2)))
