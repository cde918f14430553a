"""One step of a matmul's depth, for each pair of dtypes.

A step takes as many bytes of each operand as one sum has: one float32, two bfloat16 or int16, or four 8-bit
integers. So the tiles, their tables and their blocks are the same for all, and only the instruction differs.
Each instruction has a portable form with the same result, which runs where the target lacks it. The one
exception is that `vdpbf16ps` takes subnormal numbers for zero.
"""

from typing import NamedTuple

from oarlock.graph.dtypes import BFLOAT16, FLOAT32, INT16, INT32, UINT8, DType
from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.target import DotProduct, Target

# The names of LLVM's intrinsics, by the bytes of a vector.
PMADDUBSW = {32: "llvm.x86.avx2.pmadd.ub.sw", 64: "llvm.x86.avx512.pmaddubs.w.512"}
PMADDWD = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}


class Step(NamedTuple):
    """`right` is the dtype that packed panels hold. They are widened first if `left` is wider."""

    left: DType
    right: DType
    accumulator: DType
    # The name of a `DotProduct`, or "" for the portable form.
    instruction: str = ""
    # Whether `add` is exact only for weights that `large_pairs.py` has made safe.
    may_saturate: bool = False

    @property
    def depth(self) -> int:
        """How many elements of the depth it takes."""
        return self.accumulator.itemsize // self.left.itemsize

    @property
    def widens(self) -> bool:
        return self.right.itemsize < self.left.itemsize

    @property
    def word(self) -> DType:
        """The dtype in which a step's elements are loaded together."""
        return self.accumulator if self.depth == 1 else INT32

    @property
    def packed_word(self) -> DType:
        """The same for a packed panel."""
        return INT16 if self.widens else self.word

    def add(self, total: Register, left: Register, right: Register) -> Register:
        """`total` plus the dot product of each lane's words. `left` has the same word in every lane."""
        if self.depth == 1:
            return right.fma(left, total)
        if self.may_saturate:
            return self.add_pairs(total, self.pair_sums(left, right))
        if self.instruction:
            return self._with_instruction(total, left, right)
        if self.left == BFLOAT16:
            # The instruction also takes the second element first.
            total = (right & -0x10000).view(FLOAT32).fma((left & -0x10000).view(FLOAT32), total)
            return (right << 16).view(FLOAT32).fma((left << 16).view(FLOAT32), total)
        products = _products(*self._elements(left, right))
        while products.lanes > total.lanes:
            products = _neighbours_added(products)
        return _in_order(total + products)

    def add_several(self, total: Register, lefts: list[Register], rights: list[Register]) -> Register:
        """`add` for one step, or for two whose weights are small enough to be added in 16 bits."""
        if len(lefts) == 1:
            return self.add(total, lefts[0], rights[0])
        first, second = map(self.pair_sums, lefts, rights)
        return self.add_pairs(total, first + second)

    def pair_sums(self, left: Register, right: Register) -> Register:
        """What `pmaddubsw` gives: the int16 sums of neighbouring products, with saturation."""
        operands = self._elements(left, right)
        if not self.instruction:
            return _neighbours_added(_products(*operands)).at_most(2**15 - 1).at_least(-(2**15)).astype(INT16)
        return left.function.call(PMADDUBSW[left.lanes * INT32.itemsize], operands, INT16, 2 * left.lanes)

    def add_pairs(self, total: Register, pairs: Register) -> Register:
        """`total` plus the two int16 of each lane."""
        if not self.instruction:
            return _in_order(total + _neighbours_added(pairs.astype(INT32)))
        return _add_with_pmaddwd(total, [pairs, total.function.constant(1, INT16, pairs.lanes)])

    def _elements(self, left: Register, right: Register) -> list[Register]:
        return [left.reinterpret(self.left), right.reinterpret(self.left if self.widens else self.right)]

    def add_exactly(self, total: Register, left: Register, right: Register) -> Register:
        """`add` for any weights. One product on its own never saturates."""
        if not self.may_saturate:
            return self.add(total, left, right)
        first = right & 0x00FF00FF
        return self.add(self.add(total, left, first), left, right ^ first)

    def _with_instruction(self, total: Register, left: Register, right: Register) -> Register:
        call, lanes, bits = total.function.call, total.lanes, 32 * total.lanes
        operands = self._elements(left, right)
        match DotProduct[self.instruction]:
            case DotProduct.VPDPBUSD:  # The unsigned operand comes first.
                operands = operands if self.left == UINT8 else operands[::-1]
                return call(f"llvm.x86.avx512.vpdpbusd.{bits}", [total, *operands], INT32, lanes)
            case DotProduct.SDOT:  # Only the last operand can be one lane of a register.
                name = "udot" if self.left == UINT8 else "sdot"
                return call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", [total, *operands[::-1]], INT32, lanes)
            case DotProduct.SMLAL:
                for first in (0, 1):
                    column = (right >> 16 * first).astype(INT16)
                    elements = [column, operands[0].shuffle([first] * lanes)]
                    total = _in_order(total + call("llvm.aarch64.neon.smull.v4i32", elements, INT32, lanes))
                return total
            case DotProduct.VDPBF16PS:
                halves = [each.as_bfloat_argument() for each in operands]
                return call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", [total, *halves], FLOAT32, lanes)
            case _:
                return _add_with_pmaddwd(total, operands)


def _add_with_pmaddwd(total: Register, operands: list[Register]) -> Register:
    name = PMADDWD[total.lanes * INT32.itemsize]
    return _in_order(total + total.function.call(name, operands, INT32, total.lanes))


def _products(first: Register, second: Register) -> Register:
    return first.astype(INT32) * second.astype(INT32)


def _neighbours_added(vector: Register) -> Register:
    return vector.shuffle(range(0, vector.lanes, 2)) + vector.shuffle(range(1, vector.lanes, 2))


def _in_order(total: Register) -> Register:
    """Keeps LLVM from adding the products of several steps to each other first, which spills registers."""
    return total.view(FLOAT32).intrinsic("arithmetic.fence").view(INT32)


def plain_step(dtype: DType) -> Step:
    return Step(dtype, dtype, dtype)


def step_for(target: Target, left: DType, right: DType, accumulator: DType) -> Step:
    if left == accumulator:
        return plain_step(accumulator)
    found = target.dot_product(left, right)
    instruction = found.name if found and not target.is_portable else ""
    return Step(left, right, accumulator, instruction, found is DotProduct.PMADDUBSW)
