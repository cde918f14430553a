"""Branches and loops as calls, for a back end that `runs_blocks` inside a segment's native call.

A body's kernels use the buffers of the routine around it, and keep their own temporaries in the same arena.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oarlock.graph.ir.calls import Call
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.sizes import Size
from oarlock.kernels.arena import Lifetimes
from oarlock.kernels.compiler import FusedKernel


class Body(NamedTuple):
    """The kernels of a branch or of one iteration. `owners` and `lifetimes` are as in a `MemoryPlan`."""

    name: str
    kernels: Sequence[FusedKernel]
    owners: Mapping[Buffer, Buffer]
    lifetimes: Lifetimes


@dataclass(eq=False, kw_only=True)
class Control(Call):
    """It `reads` and `writes` whole buffers of the routine around it. `result` is the first of `writes`."""

    operand_fields = ()

    bodies: Sequence[Body]
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]

    @property
    def operands(self) -> list[Strided]:
        return [buffer.whole() for buffer in self.reads]

    @property
    def writes_whole_result(self) -> bool:
        return False

    def multiply_adds(self) -> Size:
        return 0


@dataclass(eq=False, kw_only=True)
class Branch(Control):
    """Runs the body whose number is the int64 `selector`. Any other number runs the last body."""

    selector: Strided


@dataclass(eq=False, kw_only=True)
class Repeat(Control):
    """Runs its body up to `count` times, and only while the boolean `condition`, if it has one, is true.

    Each of `slices` is a buffer with no memory of its own. In iteration i it lies at index i of the first
    axis of its tensor, which is counted from the end if the loop runs in `reverse`.
    """

    count: Size
    condition: Buffer | None
    reverse: bool
    slices: Mapping[Buffer, Strided]


def bodies_of(kernel: FusedKernel) -> Sequence[Body]:
    return kernel.call.bodies if isinstance(kernel.call, Control) else ()


def all_kernels(kernels: Sequence[FusedKernel]) -> Iterator[FusedKernel]:
    """Each kernel, followed by those inside it."""
    for kernel in kernels:
        yield kernel
        for body in bodies_of(kernel):
            yield from all_kernels(body.kernels)
