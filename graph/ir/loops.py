"""The builder through which an op describes its computation to the compilers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from oarlock.graph.ir.calls import Call, Capabilities
from oarlock.graph.ir.formula import Expression
from oarlock.graph.ir.narrow import Narrow
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.sizes import Shape, Size


class Loops(Protocol):
    """What `OpDefinition.lower` builds with. The planner decides which of these loops share a kernel."""

    backend: Capabilities

    def map(
        self, formula: Callable[..., Expression], *operands: Strided, shape: Shape | None = None
    ) -> Strided:
        """`formula` of each element of the operands, broadcast together or to `shape`."""

    def widen(self, formula: Callable[..., Expression], narrow: Strided, *scalars: Strided) -> Strided:
        """Like `map`, for a cheap formula with a wider result. Each reader computes that for itself."""

    def reduce(self, kind: str, operand: Strided, axes: Sequence[int], wide: bool = False) -> Strided:
        """The sum, prod, max or min over `axes`, which stay in the result with size 1.

        Floats are summed and multiplied in float64, and a `wide` sum is not rounded back. One of 8-bit
        integers is int32. If the back end `sums_squares`, there is a `wide` "sum_of_squares" of float32 too.
        """

    def reshape(self, operand: Strided, shape: Shape) -> Strided:
        """A view in the new shape if strides can describe it, otherwise a copy."""

    def once(self, make: Callable[..., Strided], *arguments: Hashable) -> Strided:
        """`make(self, *arguments)`. All the ops that ask with equal arguments share one result."""

    def contiguous(self, operand: Strided) -> Strided:
        """The operand if its elements are adjacent and in row-major order, otherwise a copy."""

    def gather(self, source: Strided, index: Strided, stride: Size) -> Strided:
        """Reads `source` at an offset of `index * stride`, or zero where the int64 index is negative."""

    def look_up(self, table: Strided, index: Strided) -> Strided:
        """Reads a vector of 256 elements at the bits of each byte of `index`, which need no check."""

    def assemble(self, target: Buffer, pieces: Sequence[tuple[Strided, Strided]]) -> Strided:
        """`target` after copying, in order, each (source, view of target) pair. The rest is undefined."""

    def overwrite(self, base: Strided, window: Callable[[Strided], Strided], updates: Strided) -> Strided:
        """A copy of `base`, with `updates` written to `window(result)`.

        Here and in `scatter`, the compiler writes into `base` itself if that is not needed afterwards.
        """

    def scatter(
        self,
        kind: str,
        base: Strided,
        view: Callable[[Strided], tuple[Strided, Size]],
        index: Strided,
        updates: Strided,
    ) -> Strided:
        """The reverse of `gather`: a copy of `base`, with `updates` written at `index * stride`.

        `view(result)` returns what `gather` takes as `source` and `stride`. `kind` is a reduction, for
        elements of 4 or 8 bytes, or "assign" if no two different updates go to the same element.
        """

    def is_fixed(self, view: Strided) -> bool:
        """Whether it stays the same from run to run. Work that reads only such tensors is done just once."""

    def note_narrow_form(self, result: Strided, form: Narrow) -> Strided:
        """Records that `form` has the elements of `result`, which it returns."""

    def narrow_form(self, view: Strided) -> Narrow | None:
        """The form that was noted for it, or for a tensor of which it only reorders the axes."""

    def call(self, call: Call) -> Strided:
        """Runs a built-in kernel that `backend` supports, and returns its whole result."""
