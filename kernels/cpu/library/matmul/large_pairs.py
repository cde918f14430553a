"""Making 8-bit weights safe for `pmaddubsw`, a block at a time.

That instruction multiplies uint8 by int8 and adds neighbouring products in 16 bits, with saturation. It
cannot saturate if the two weights' sum is within 128 of zero, whatever they are multiplied by. In a trained
model about 99% of pairs are like that, and more if the matrix has only one scale. So a block is copied to
scratch memory without the second weight of each larger pair, and each vector that lost any is listed as an
extra step. The tiles take those steps last. At worst every vector is listed, which doubles the time.

A panel with hardly any large pairs is made safe for more: two steps at a time are added in 16 bits, which
saves a quarter of the multiplications. Where their four weights could overflow that, the second step's
are listed.

Each vector of a panel has a list. Its first word says whether the panel `takes_two_steps`. Then comes an
entry for each extra step: its offset in the table of depths, and its weights. An offset of -1 ends the list.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from oarlock.graph.dtypes import INT8, INT16, INT32, INT64
from oarlock.kernels.cpu.codegen.arguments import WORD
from oarlock.kernels.cpu.codegen.builder import Register, Variable
from oarlock.kernels.cpu.library.matmul.steps import Step

# How far the lists lie behind the block's panels. That is past all else in a matmul's scratch memory, except
# for the transposed rows, which 8-bit operands never have.
LISTS_OFFSET = 512 * 1024
_MOST_SAFE_SUM = 128
# How many steps are examined at a time. Each gets one bit of a 64-bit word.
_NOTED = 64
# Two steps at a time pay if at most one in this many vectors has a large pair.
_VECTORS_FOR_A_LARGE_PAIR = 64


def _list_of(panels: Register, column: Register, length: Register, lanes: int) -> Register:
    """The list for the vector that starts at that column of the block."""
    entries = length + (length >> 1) + 1  # The last is room for the first word and the end.
    return panels + LISTS_OFFSET + column / lanes * entries * (WORD + lanes * INT32.itemsize)


def _magnitude(vector: Register) -> Register:
    return vector.function.call(
        f"llvm.abs.v{vector.lanes}i{8 * vector.dtype.itemsize}",
        [vector, "i1 false"],
        vector.dtype,
        vector.lanes,
    )


def split_panel(
    step: Step,
    source: Register,
    panels: Register,
    column: Register,
    length: Register,
    vectors: int,
    lanes: int,
) -> None:
    """Copies the panel that starts at `column` from the packed block `source`, and writes its lists."""
    function, vector_bytes = source.function, lanes * INT32.itemsize
    lists = [_list_of(panels, column + each * lanes, length, lanes) for each in range(vectors)]
    ends, listed = [Variable(each + WORD) for each in lists], Variable(function.word(0))
    origin, target = (each + column * length * INT32.itemsize for each in (source, panels))
    ones = function.constant(0x01010101, INT32, lanes)

    def read(address: Register) -> Register:
        return function.load(address, INT16, 2 * lanes)

    def move_out(first_step: int, stride: int, find: Callable[[Register], tuple[Register, Register]]) -> None:
        """`find(offset)` gives the weights of a vector that stay and those that move to its list."""
        # The steps are first noted as bits. A branch for each would often be mispredicted.
        with function.loop(first_step, length, _NOTED * stride) as first:
            notes, count = [Variable(function.word(0)) for _ in ends], Variable(function.word(0))
            with function.loop(first, (first + _NOTED * stride).at_most(length), stride) as index:
                for number, bits in enumerate(notes):
                    kept, moved = find(offset := (index * vectors + number) * vector_bytes)
                    function.store(target + offset, kept)
                    function.store(aside + (count.value * vectors + number) * vector_bytes, moved)
                    bits.value += bits.value + (~moved.reinterpret(INT64).equals(0)).any().astype(INT64)
                count.value += 1
            for number, (bits, end) in enumerate(zip(notes, ends, strict=True)):
                with function.forever() as leave:
                    leave.when(bits.value.equals(0))
                    found = count.value - 1 - function.call("llvm.cttz.i64", [bits.value, "i1 true"], INT64)
                    bits.value &= bits.value - 1
                    function.store(end.value, (first + found * stride) * WORD)
                    function.store(end.value + WORD, read(aside + (found * vectors + number) * vector_bytes))
                    end.value += WORD + vector_bytes
                    listed.value += 1

    def in_pairs(offset: Register) -> tuple[Register, Register]:
        pairs = read(origin + offset)
        is_large = _magnitude(step.pair_sums(ones, pairs.reinterpret(INT32))) > _MOST_SAFE_SUM
        moved = is_large.select(pairs & -0x100, 0)
        return pairs ^ moved, moved

    def in_two_steps(offset: Register) -> tuple[Register, Register]:
        both = [read(target + offset - vectors * vector_bytes), read(target + offset)]
        one, other = (step.pair_sums(ones, each.reinterpret(INT32)) for each in both)
        sizes = [step.pair_sums(_magnitude(each.reinterpret(INT8)).reinterpret(INT32), ones) for each in both]
        # This is twice the total of the positive weights or of the negative ones, whichever is larger.
        is_large = sizes[0] + sizes[1] + _magnitude(one + other) > 2 * _MOST_SAFE_SUM
        moved = is_large.select(both[1], 0)
        return both[1] ^ moved, moved

    aside = function.stack_memory(_NOTED * vectors * vector_bytes)
    move_out(0, 1, in_pairs)
    has_small_weights = listed.value * _VECTORS_FOR_A_LARGE_PAIR <= length * vectors
    with function.when(has_small_weights):
        move_out(1, 2, in_two_steps)
    for start, end in zip(lists, ends, strict=True):
        function.store(start, has_small_weights.astype(INT64))
        function.store(end.value, -1)


def takes_two_steps(panels: Register, column: Register, length: Register, lanes: int) -> Register:
    """Whether each even step of the panel at `column` may be added to the next in 16 bits."""
    return panels.function.load(_list_of(panels, column, length, lanes)) > 0


@contextmanager
def extra_steps(
    panels: Register, column: Register, length: Register, lanes: int
) -> Iterator[tuple[Register, Register]]:
    """Emits a loop over the list of the vector that starts at `column`, and yields the parts of its entry."""
    function, address = panels.function, Variable(_list_of(panels, column, length, lanes) + WORD)
    with function.forever() as leave:
        leave.when((entry := function.load(address.value)) < 0)
        yield entry, function.load(address.value + WORD, INT32, lanes)
        address.value += WORD + lanes * INT32.itemsize
