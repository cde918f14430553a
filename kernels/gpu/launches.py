"""A launch whose sizes are known, but not yet the addresses of its memory.

Each of its arguments is the sum of a *base*, which a run supplies, and a number. Base 0 is always 0, base 1
is the arena's address, and the addresses of the routine's inputs and results follow. Base `-n` is the address
of the control block's word that generated kernels add to base `n`, or else 0.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.ir.views import Buffer
from oarlock.kernels.compiler import FusedKernel
from oarlock.kernels.gpu.branches import Footprint, Span
from oarlock.kernels.gpu.loop_nest import NAME

NO_BASE, ARENA, FIRST_SLOT = 0, 1, 2

Argument: TypeAlias = tuple[int, int]
Bases: TypeAlias = Sequence[int] | Mapping[int, int]
# For some bases, the base and the number that take their place.
Moves: TypeAlias = Mapping[int, Argument]
# Gives the function that each source defines.
Load: TypeAlias = Callable[[Sequence[str]], list[Any]]
# Gives a buffer's base and bytes, before any moves.
SpanOf: TypeAlias = Callable[[Buffer], Span]

_COPY = f"""extern "C" __global__ void {NAME}(
    i64 to_word, i64 to, i64 to_step, i64 from_word, i64 from, i64 from_step, i64 size
) {{
    const i64 at = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * 16, row = blockIdx.y;
    if (at >= size) return;
    const int count = size - at < 16 ? size - at : 16;
    auto bytes = load<16>(locate<char>(from_word, from) + row * from_step + at, 1, count);
    store(locate<char>(to_word, to) + row * to_step + at, 1, count, bytes);
}}
"""
_COPY_THREADS = 256


class Launch(NamedTuple):
    """`run` takes a stream and the arguments. A copy or the replay of a graph has no `kernel`."""

    # Its kernel's position in the routine. The launches of a loop's body have the position of the loop.
    number: int
    kernel: FusedKernel | None
    run: Callable[..., None]
    arguments: Sequence[Argument] = ()
    scratch_bytes: int = 0
    # Only generated kernels can follow a word of the control block.
    needs_addresses: bool = False
    can_be_captured: bool = True
    # The moves that have been made in its arguments, in order.
    moves: tuple[Moves, ...] = ()

    def issue(self, stream: Any, bases: Bases) -> None:
        self.run(stream, *[bases[base] + number for base, number in self.arguments])

    def moved(self, moves: Moves) -> "Launch":
        arguments = [
            (new[0], new[1] + each[1]) if (new := moves.get(each[0])) else each for each in self.arguments
        ]
        return self._replace(arguments=arguments, moves=(*self.moves, moves))

    def footprint(self, span_of: SpanOf) -> Footprint:
        def span(buffer: Buffer) -> Span:
            base, start, end = span_of(buffer)
            for moves in self.moves:
                base, shift = moves.get(base, (base, 0))
                start, end = start + shift, end + shift
            return Span(base, start, end)

        kernel = self.kernel
        assert kernel is not None
        reads, writes = [*map(span, kernel.reads)], [*map(span, kernel.writes)]
        # The scratch memory has no base of its own, so it takes the one that no buffer has.
        writes += [Span(NO_BASE)] * bool(self.scratch_bytes)
        has_checks = bool(kernel.nest and kernel.nest.checks)
        return Footprint(reads, writes, has_checks, kernel.commits)


def move(base: int, to_base: int, offset: int) -> dict[int, Argument]:
    """The moves that make what lies at `base` lie at an offset from `to_base`."""
    return {base: (to_base, offset), -base: (-to_base, 0)}


class Rows(NamedTuple):
    """Rows of bytes that begin `start` bytes from a base, and are `step` bytes apart."""

    base: int
    start: int
    step: int = 0


def copy_rows(load: Load, number: int, to: Rows, source: Rows, length: int, rows: int = 1) -> Launch:
    """Neither `length` nor `rows` may be 0."""
    (function,), grid = load([_COPY]), (-(-length // (16 * _COPY_THREADS)), rows)

    def run(stream: Any, *arguments: int) -> None:
        function(grid, (_COPY_THREADS,), arguments, stream=stream)

    ends = [((-base, 0), (base, start), (NO_BASE, step)) for base, start, step in (to, source)]
    return Launch(number, None, run, [*ends[0], *ends[1], (NO_BASE, length)])
