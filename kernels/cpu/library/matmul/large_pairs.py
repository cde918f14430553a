"""Making 8-bit weights safe for `pmaddubsw`, a block at a time.

That instruction multiplies uint8 by int8 and adds neighbouring products in 16 bits, with saturation. It
cannot saturate if the two weights' sum is within 128 of zero, whatever they are multiplied by. In a trained
model about 99% of pairs are like that, and more if the matrix has only one scale. So a block is copied to
scratch memory without the second weight of each larger pair, and each vector that lost any is listed as an
extra step. The tiles take those steps last. At worst every vector is listed, which doubles the time.

A list has an entry for each extra step: its offset in the table of depths, and then the vector of weights. An
offset of -1 ends it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from oarlock.graph.dtypes import INT16, INT32, INT64
from oarlock.kernels.cpu.codegen.arguments import WORD
from oarlock.kernels.cpu.codegen.builder import Register, Variable

# How far the lists lie behind the block's panels. That is past all else in a matmul's scratch memory, except
# for the transposed rows, which 8-bit operands never have.
LISTS_OFFSET = 512 * 1024
_MOST_SAFE_SUM = 128


def _list_of(panels: Register, column: Register, length: Register, lanes: int) -> Register:
    """The list for the vector that starts at that column of the block."""
    return panels + LISTS_OFFSET + column / lanes * (length + 1) * (WORD + lanes * INT32.itemsize)


def split_panel(
    source: Register, panels: Register, column: Register, length: Register, vectors: int, lanes: int
) -> None:
    """Copies the panel that starts at `column` from the packed block `source`, and writes its lists."""
    function, vector_bytes = source.function, lanes * INT32.itemsize
    ends = [Variable(_list_of(panels, column + each * lanes, length, lanes)) for each in range(vectors)]
    origin, target = (each + column * length * INT32.itemsize for each in (source, panels))

    def read(address: Register, step: Register, number: int) -> Register:
        return function.load(address + (step * vectors + number) * vector_bytes, INT16, 2 * lanes)

    # The steps are first noted as bits. A branch for each would often be mispredicted.
    with function.loop(0, length, 64) as first:
        end, notes = (first + 64).at_most(length), [Variable(function.word(0)) for _ in ends]
        with function.loop(first, end) as step:
            for number, bits in enumerate(notes):
                pairs = read(origin, step, number)
                total = (pairs << 8 >> 8) + (pairs >> 8)
                is_large = (
                    function.call(f"llvm.abs.v{2 * lanes}i16", [total, "i1 false"], INT16, 2 * lanes)
                    > _MOST_SAFE_SUM
                )
                kept = pairs & ~(is_large.select(function.constant(-1, INT16), 0) << 8)
                function.store(target + (step * vectors + number) * vector_bytes, kept)
                bits.value = bits.value + bits.value + is_large.any().astype(INT64)
        for number, (bits, entry) in enumerate(zip(notes, ends, strict=True)):
            with function.forever() as leave:
                leave.when(bits.value.equals(0))
                step = end - 1 - function.call("llvm.cttz.i64", [bits.value, "i1 true"], INT64)
                bits.value &= bits.value - 1
                function.store(entry.value, step * WORD)
                function.store(entry.value + WORD, read(origin, step, number) ^ read(target, step, number))
                entry.value += WORD + vector_bytes
    for entry in ends:
        function.store(entry.value, -1)


@contextmanager
def extra_steps(
    panels: Register, column: Register, length: Register, lanes: int
) -> Iterator[tuple[Register, Register]]:
    """Emits a loop over the list of the vector that starts at `column`, and yields the parts of its entry."""
    function, address = panels.function, Variable(_list_of(panels, column, length, lanes))
    with function.forever() as leave:
        leave.when((entry := function.load(address.value)) < 0)
        yield entry, function.load(address.value + WORD, INT32, lanes)
        address.value += WORD + lanes * INT32.itemsize
