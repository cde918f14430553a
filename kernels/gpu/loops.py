"""Loops of a known count as launches.

A short loop is unrolled into the launches around it, and so joins their graph. A long one replays one graph
of a few iterations, a *chunk*. That graph freezes its pointers, so it works on copies of the chunk's slices
in scratch memory, and one copy for each sequence comes between two replays.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.support.interrupts import is_interrupt_waiting
from oarlock.kernels.arena import aligned
from oarlock.kernels.compiler import FusedKernel
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.graphs import Graphs, steps_of
from oarlock.kernels.gpu.launches import ARENA, Argument, Launch, Load, Rows, SpanOf, copy_rows, move

# Unrolling costs some microseconds for each launch at every bind, and a node of the graph.
MOST_UNROLLED = 2048
# The GPU takes longer over this many launches than Python takes to queue a chunk and its copies.
CHUNK_LAUNCHES = 256
_MOST_CHUNK_BYTES = 16 * 2**20


class Stopped(Exception):
    """A long loop has stopped early, because a signal is waiting or a check has failed."""


class Slice(NamedTuple):
    """The body finds `length` bytes at `base`. In iteration i they are row i of `rows`."""

    base: int
    rows: Rows
    length: int
    is_written: bool


class BoundLoop(NamedTuple):
    number: int
    kernel: FusedKernel
    iterations: int
    slices: Sequence[Slice]
    body: Sequence["Bound"]


Bound: TypeAlias = Launch | BoundLoop


def moves_in(slices: Sequence[Slice], iteration: int) -> dict[int, Argument]:
    moves: dict[int, Argument] = {}
    for base, rows, _, _ in slices:
        moves |= move(base, rows.base, rows.start + iteration * rows.step)
    return moves


def _unrolled(body: Sequence[Launch], slices: Sequence[Slice], iterations: range) -> Iterator[Launch]:
    for iteration in iterations:
        moves = moves_in(slices, iteration)
        yield from (each.moved(moves) for each in body)


class Unroller(NamedTuple):
    """Replaces the loops of one binding by launches. `scratch` is its scratch memory's offset."""

    context: GPUContext
    load: Load
    span_of: SpanOf
    scratch: int

    def launches(self, items: Sequence[Bound]) -> list[Launch]:
        launches: list[Launch] = []
        for item in items:
            if isinstance(item, BoundLoop):
                launches += self._of_loop(item)
            else:
                launches.append(item)
        return launches

    def _of_loop(self, loop: BoundLoop) -> list[Launch]:
        if not loop.iterations or not (body := self.launches(loop.body)):
            return []
        if not all(each.can_be_captured for each in body):
            # An inner loop's graph serves every iteration only if the slices that it reads stay put.
            return [_Chunks(self, loop, body, 1).launch()]
        if loop.iterations == 1 or loop.iterations * len(body) <= MOST_UNROLLED:
            return list(_unrolled(body, loop.slices, range(loop.iterations)))
        row_bytes = sum(aligned(each.length) for each in loop.slices)
        length = max(1, min(CHUNK_LAUNCHES // len(body), _MOST_CHUNK_BYTES // max(row_bytes, 1)))
        rest = range(loop.iterations - loop.iterations % length, loop.iterations)
        return [_Chunks(self, loop, body, length).launch(), *_unrolled(body, loop.slices, rest)]


class _Chunks:
    """Runs as many whole chunks of `length` iterations as the loop has."""

    def __init__(self, unroller: Unroller, loop: BoundLoop, body: Sequence[Launch], length: int) -> None:
        self._context, self._loop, self._length = unroller.context, loop, length
        # The copies of the slices lie above the body's own scratch memory.
        self._scratch_bytes = aligned(max(each.scratch_bytes for each in body))
        staged, self._copies = [], list[tuple[Slice, Launch]]()
        for each in loop.slices:
            rows = Rows(ARENA, unroller.scratch + self._scratch_bytes, aligned(each.length))
            self._scratch_bytes += length * rows.step
            staged.append(each._replace(rows=rows))
            if each.length:
                # The slice's own base stands for the chunk's first row in the sequence.
                outer = Rows(each.base, 0, each.rows.step)
                ends = (outer, rows) if each.is_written else (rows, outer)
                self._copies.append((each, copy_rows(unroller.load, loop.number, *ends, each.length, length)))
        launches = list(_unrolled(body, staged, range(length)))
        self._graphs = Graphs(self._context, launches, lambda: steps_of(launches, unroller.span_of), {})
        self._frozen = sorted({ARENA, *(base for each in launches for base, _ in each.arguments if base > 0)})

    def launch(self) -> Launch:
        loop = self._loop
        arguments = [(base, 0) for base in self._frozen]
        arguments += [(each.rows.base, each.rows.start) for each, _ in self._copies]
        return Launch(
            loop.number,
            loop.kernel,
            self._run,
            arguments,
            self._scratch_bytes,
            needs_addresses=True,
            can_be_captured=False,
        )

    def _run(self, stream: Any, *addresses: int) -> None:
        frozen, starts = addresses[: len(self._frozen)], addresses[len(self._frozen) :]
        bases = collections.defaultdict(int, zip(self._frozen, frozen, strict=True))
        errors = self._context.errors
        for first in range(0, self._loop.iterations - self._length + 1, self._length):
            if is_interrupt_waiting() or errors.has_failed:
                raise Stopped
            for (each, copy), start in zip(self._copies, starts, strict=True):
                bases[each.base] = start + first * each.rows.step
                if not each.is_written:
                    copy.issue(stream, bases)
            for launch in self._graphs.launches_at(frozen, bases):
                launch.issue(stream, bases)
            for each, copy in self._copies:
                if each.is_written:
                    copy.issue(stream, bases)
