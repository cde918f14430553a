"""Steps for which some processors have an instruction. Each has a portable form with the same result."""

from collections.abc import Sequence

from oarlock.graph.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from oarlock.kernels.cpu.codegen.arithmetic import compute
from oarlock.kernels.cpu.codegen.builder import Function, Register, Variable
from oarlock.kernels.cpu.codegen.target import DotProduct, Target
from oarlock.kernels.cpu.library.matmul.steps import PMADDUBSW, PMADDWD, step_for


def _x86_vector_bytes(target: Target) -> int:
    """The size of the widest vectors of bytes that the target's processor has, or 0 if it lacks AVX2."""
    if target.cpu == "generic" or target.is_portable:
        return 0
    return 64 if target.cpu == "x86-64-v4" or "+avx512bw" in target.features else 32


def as_float32(vector: Register, target: Target) -> Register:
    return compute("cast", FLOAT32, [vector], target.converts_float16 and not target.is_portable)


def _joined(pieces: list[Register]) -> Register:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return pieces[0]


def _on_x86(name: str, vector_bytes: int, operands: Sequence[Register], dtype: DType) -> Register:
    """An intrinsic on operands of 64 bytes, which takes them in halves if its vectors are shorter."""
    function, count = operands[0].function, vector_bytes // operands[0].dtype.itemsize
    lanes = vector_bytes // dtype.itemsize
    return _joined(
        [
            function.call(
                name, [each.shuffle(range(first, first + count)) for each in operands], dtype, lanes
            )
            for first in range(0, operands[0].lanes, count)
        ]
    )


def _pair_products(unsigned: Register, signed: Register, target: Target) -> Register:
    """Multiplies the bytes of two vectors of words, and adds each pair into an int16. No sum may overflow."""
    if size := _x86_vector_bytes(target):
        return _on_x86(PMADDUBSW[size], size, [unsigned.reinterpret(INT8), signed.reinterpret(INT8)], INT16)
    first, second = unsigned.reinterpret(INT16), signed.reinterpret(INT16)
    return (first & 255) * (second << 8 >> 8) + first.shift_zeros_in(8) * (second >> 8)


def _pair_sums(shorts: Register, target: Target) -> Register:
    """Adds each pair of int16 into an int32."""
    if size := _x86_vector_bytes(target):
        ones = shorts.function.constant(1, INT16, shorts.lanes)
        return _on_x86(PMADDWD[size], size, [shorts, ones], INT32)
    words = shorts.reinterpret(INT32)
    return (words << 16 >> 16) + (words >> 16)


class DotProducts:
    """For each lane, the sum of up to eight dot products of four weights below 16 with four int8."""

    def __init__(self, function: Function, target: Target, lanes: int) -> None:
        # Such small weights are the same as either type of byte.
        kinds = {DotProduct.VPDPBUSD: UINT8, DotProduct.SDOT: INT8}
        found = next((kinds[each] for each in target.dot_products if each in kinds), None)
        self._target, self._step = target, None if found is None else step_for(target, INT8, found, INT32)
        if self._step is None:
            # An int16 sums at most 16 products of up to 15 * 128, so it cannot overflow.
            self._sums = [Variable(function.constant(0, INT16, 2 * lanes))]
        else:
            own = target.vector_bytes // INT32.itemsize
            self._sums = [Variable(function.constant(0, INT32, own)) for _ in range(lanes // own)]

    def add(self, weights: Register, word: Register) -> None:
        if self._step is None:
            self._sums[0].value += _pair_products(weights, word.splat(weights.lanes), self._target)
            return
        lanes = weights.lanes // len(self._sums)
        for total, first in zip(self._sums, range(0, weights.lanes, lanes), strict=True):
            piece = weights.shuffle(range(first, first + lanes))
            total.value = self._step.add(total.value, word.splat(lanes), piece)

    def total(self) -> Register:
        sums = _joined([each.value for each in self._sums])
        return _pair_sums(sums, self._target) if self._step is None else sums
