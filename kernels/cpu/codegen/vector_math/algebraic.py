"""`hypot` and `fmod`. Both work in float64, where float32 operands neither overflow nor lose a bit."""

import math

from oarlock.graph.dtypes import FLOAT64
from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.vector_math.floats import leading_bits, times_sign_of, with_rare_lanes

# A whole number of this many bits, times either half of a float64, is exact.
_QUOTIENT_BITS = 26


def hypot(x: Register, y: Register) -> Register:
    first, second = x.astype(FLOAT64), y.astype(FLOAT64)
    total = first.fma(first, second * second)
    is_rare = ~(total < math.inf)
    if x.dtype == FLOAT64:
        is_rare |= (total < 2.0**-960) & ~(x.equals(0) & y.equals(0))
    return with_rare_lanes(total.intrinsic("sqrt"), is_rare, "hypot", first, second).astype(x.dtype)


def fmod(x: Register, y: Register) -> Register:
    """It is exact."""
    dividend, divisor = x.intrinsic("fabs").astype(FLOAT64), y.intrinsic("fabs").astype(FLOAT64)
    quotient = (dividend / divisor).intrinsic("floor")
    is_rare = quotient >= 2.0**_QUOTIENT_BITS
    if x.dtype == FLOAT64:
        high = leading_bits(divisor, _QUOTIENT_BITS)
        rest = quotient.fma(high - divisor, quotient.fma(-high, dividend))
        # The division may have rounded up to a whole number, whose product may in turn overflow.
        rest = (rest < 0).select(rest + divisor, rest)
        is_rare |= dividend > 2.0**1023
    else:
        rest = quotient.fma(-divisor, dividend)
    result = times_sign_of(x, (dividend < divisor).select(dividend, rest).astype(x.dtype))
    return with_rare_lanes(result, is_rare, "fmod", x, y)
