"""What the vector functions share: the fields of a float, rounding to whole numbers, and C as a fallback."""

import math
from typing import NamedTuple

from oarlock.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from oarlock.kernels.cpu.codegen.builder import Register, Variable


class Format(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to a whole number, and leaves that number in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def sign_bit(self) -> int:
        return -(1 << (8 * self.integer.itemsize - 1))


FORMATS = {FLOAT32: Format(INT32, 23, 127), FLOAT64: Format(INT64, 52, 1023)}


def bits_of(x: Register) -> Register:
    return x.view(FORMATS[x.dtype].integer)


def from_bits(bits: Register) -> Register:
    return bits.view(FLOAT32 if bits.dtype == INT32 else FLOAT64)


def two_to(biased_exponent: Register) -> Register:
    """Only the low bits of the exponent count."""
    return from_bits(biased_exponent << FORMATS[from_bits(biased_exponent).dtype].fraction_bits)


def leading_bits(x: Register, count: int) -> Register:
    """x, cut off after that many significant bits."""
    return from_bits(bits_of(x) & -(1 << (FORMATS[x.dtype].fraction_bits + 1 - count)))


def times_sign_of(x: Register, value: Register) -> Register:
    return from_bits(bits_of(value) ^ (bits_of(x) & FORMATS[x.dtype].sign_bit))


def copysign(size: Register, sign: Register) -> Register:
    return size.intrinsic("copysign", sign)


def in_pieces(digits: str, bits: int, count: int) -> list[float]:
    """Floats that add up to a decimal number, the largest first.

    All but the last have only `bits` bits, so that their products with small whole numbers are exact.
    """
    scale, pieces = 256, []
    rest = (int(digits.replace(".", "")) << scale) // 10 ** len(digits.partition(".")[2])
    for _ in range(count - 1):
        dropped = rest.bit_length() - bits
        pieces.append(rest >> dropped << dropped)
        rest -= pieces[-1]
    return [math.ldexp(piece, -scale) for piece in (*pieces, rest)]


def from_c_library(name: str, *operands: Register) -> Register:
    """Calls the C function for each lane in turn. `name` is that of its float64 form."""
    first, function = operands[0], operands[0].function
    name += "f" * (first.dtype == FLOAT32)
    if first.lanes == 1:
        return function.call(name, operands, first.dtype)
    result = Variable(first)
    with function.loop(0, first.lanes) as lane:
        element = function.call(name, [each.lane(lane) for each in operands], first.dtype)
        result.value = result.value.with_lane(lane, element)
    return result.value


def with_rare_lanes(usual: Register, is_rare: Register, name: str, *operands: Register) -> Register:
    """`usual`, except in the lanes whose operands are out of its range. Those get the C function's result."""
    result = Variable(usual)
    for are_all_usual in usual.function.either(~is_rare.any()):
        if not are_all_usual:
            result.value = is_rare.select(from_c_library(name, *operands), usual)
    return result.value
