"""What the planner hands to a back end's compiler, and what it gets back."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import Call, Pack
from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import Shape, Size, SizeValues, product
from oarlock.graph.support.locks import cached_property
from oarlock.kernels.arena import MOST_BYTES, Lifetimes

SUMS = ("sum", "sum_of_squares")
REDUCTIONS = (*SUMS, "prod", "max", "min")


class Instruction(NamedTuple):
    """One step of a loop body. `operands` are the numbers of earlier instructions.

    `detail` is the number of an access (load, gather, position), a size or a check, or a constant's
    `repr`. Other kinds are those of `graph.ir.formula`, and the `REDUCTIONS`.
    """

    kind: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


class Store(NamedTuple):
    """Writes an instruction's value. With `offset`, that many elements further on, and only if `valid`.

    Such a store may `combine` the value with what is there, by one of the `REDUCTIONS`.
    """

    access: int
    value: int
    # A store that is not `per_element` happens once for each result of the reductions.
    per_element: bool = True
    offset: int | None = None
    valid: int | None = None
    combine: str = "assign"

    @property
    def inputs(self) -> list[int]:
        return [number for number in (self.value, self.offset, self.valid) if number is not None]


class Access(NamedTuple):
    """An element index in `buffer` for each point of the loop nest. Without a buffer, the index itself."""

    buffer: Buffer | None
    strides: Shape
    offset: Size


class Check(NamedTuple):
    """How to report an index that a kernel found out of range."""

    message: str
    explain: Callable[[Exception], Exception]

    def error(self, index: int, limit: int) -> Exception:
        return self.explain(IndexError(self.message.format(index=index, limit=limit)))


@dataclass(eq=False)
class LoopNest:
    """Fused loops over `shape`, which has at least one axis. Reductions run over the `reduced` ones.

    A load comes before any store to the same element, so a nest can update a buffer in place.
    """

    shape: Shape
    reduced: tuple[bool, ...]
    accesses: list[Access]
    sizes: list[Size]
    checks: list[Check]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]

    def axes(self, *, reduced: bool) -> list[int]:
        return [axis for axis, flag in enumerate(self.reduced) if flag == reduced]

    def extent(self, *, reduced: bool) -> Size:
        return product(self.shape[axis] for axis in self.axes(reduced=reduced))

    @cached_property
    def dependence(self) -> tuple[list[frozenset[int]], list[int]]:
        """For each instruction: the axes along which it varies, and how many reductions deep it lies."""
        varies: list[frozenset[int]] = []
        phases: list[int] = []
        for instruction in self.instructions:
            axes = frozenset[int]().union(*(varies[operand] for operand in instruction.operands))
            phase = max((phases[operand] for operand in instruction.operands), default=0)
            if instruction.kind in ("load", "gather", "position"):
                axes |= {
                    axis for axis, step in enumerate(self.accesses[instruction.detail].strides) if step != 0
                }
            elif instruction.kind in REDUCTIONS:
                axes, phase = frozenset(self.axes(reduced=False)), phase + 1
            varies.append(axes)
            phases.append(phase)
        return varies, phases

    def needed_by(self, roots: Sequence[int]) -> list[int]:
        """The instructions that `roots` are computed from, in order, as far back as a reduction."""
        needed = set(roots)
        for number in range(max(roots, default=-1), -1, -1):
            if number in needed and self.instructions[number].kind not in REDUCTIONS:
                needed.update(self.instructions[number].operands)
        return sorted(needed)

    def passes(self) -> list[tuple[list[int], list[Store]]]:
        """For each pass over the reduced axes: the reductions it accumulates and the elements it stores."""
        _, phases = self.dependence
        passes = [
            (
                [
                    n
                    for n, each in enumerate(self.instructions)
                    if each.kind in REDUCTIONS and phases[n] == phase + 1
                ],
                [store for store in self.stores if store.per_element and phases[store.value] == phase],
            )
            for phase in range(max(phases) + 1)
        ]
        return [(reductions, stores) for reductions, stores in passes if reductions or stores]


@dataclass(eq=False)
class FusedKernel:
    """A call, a loop nest, or a call with a nest as its epilogue, whose last axis is the call's columns.

    If the back end `takes_column_sums`, an epilogue may sum float32 terms over all its other axes.
    """

    ops: list[str]
    call: Call | None
    nest: LoopNest | None
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    # It updates state in place for good, and so must not run once a check has failed.
    commits: bool = False
    # It puts back the state that another kernel wrote, and runs only if the run fails after that has begun.
    # Such kernels come last, and only for a back end that `can_undo`.
    undoes: "FusedKernel | None" = None


ARENA = -1


@dataclass
class MemoryPlan:
    """Where a routine's buffers live, whatever its sizes."""

    # The buffers that are arrays of their own: first the inputs, then the results.
    slots: Mapping[Buffer, int]
    # The buffers that use the memory of another.
    owners: Mapping[Buffer, Buffer]
    # All other buffers are in the arena.
    lifetimes: Lifetimes
    results: list[tuple[Shape, DType]]


def refuse_too_large(arena_bytes: int, results: Sequence[tuple[tuple[int, ...], DType]]) -> None:
    if arena_bytes + sum([math.prod(shape) * dtype.itemsize for shape, dtype in results]) > MOST_BYTES:
        raise OverflowError("no machine has that much")


class SegmentInput(NamedTuple):
    """An input's kind. State and literals keep their addresses, and a host scalar is passed by value."""

    keeps_address: bool
    is_host_scalar: bool


class Executable(Protocol):
    """A bound segment, which takes and returns its context's arrays. Many threads may run it at once."""

    def run(self, inputs: list[Any]) -> list[Any]:
        """Returns new arrays for the results. It may append to `inputs`."""

    def run_observed(
        self, inputs: list[Any], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> list[Any]:
        """The same, but kernel by kernel, each inside `observe(kernel)`."""


# Takes a feed dictionary and returns the fetches. For anything unusual it returns None and changes no state.
FastPath: TypeAlias = Callable[[dict[Any, Any]], list[Any] | None]


@runtime_checkable
class OffersFastPath(Protocol):
    """An executable that can also check the feeds and allocate the results in native code."""

    def fast_path(
        self, inputs: Sequence[Any], feeds: Sequence[tuple[Any, int | None]], fetches: Sequence[int]
    ) -> FastPath | None:
        """For runs on the same `inputs`, but for feeds of the same dtypes and shapes as these.

        Each feed comes with its position among the inputs, if it is read. `fetches` are numbers of results.
        """


class PackedLayout(Protocol):
    """How a buffer's elements were moved, as by a `Pack`. Equal layouts make equal arrays of one buffer."""

    @property
    def element_count(self) -> int:
        """That of the original buffer."""

    def unpack(self, packed: Any, into: Any) -> None:
        """Writes what the original buffer held to `into`, a row-major array of as many elements."""


@runtime_checkable
class OffersUnpacking(Protocol):
    """A compiler whose packing can be undone, as the host's must be."""

    def packed_layout(self, call: Pack) -> PackedLayout:
        """That of the code which `compile` would generate for the call now."""


# Binds compiled code to the sizes of a run, and to a count of the host's threads.
Binder: TypeAlias = Callable[[SizeValues, int], Executable]


class Compiler(Protocol):
    # How many of a segment's latest executables are worth keeping. It is few if binding is cheap.
    executables_kept: int

    def compile(
        self, kernels: Sequence[FusedKernel], inputs: Sequence[SegmentInput], memory: MemoryPlan
    ) -> Binder:
        """Generates code, which serves all sizes."""
