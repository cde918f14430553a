"""Which buffers share memory, and where in the arena the rest go."""

import bisect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

from oarlock.graph.ir.views import Buffer, row_major_strides
from oarlock.graph.sizes import product
from oarlock.kernels.compiler import FusedKernel

# A multiple of the cache line, and what cuBLAS asks for its fastest kernels.
ALIGNMENT = 256
_MOST_SORTED = 1000


def update_in_place(
    kernels: Sequence[FusedKernel],
    updates: Mapping[Buffer, Buffer],
    deferred: Collection[FusedKernel],
    owners: Mapping[Buffer, Buffer],
) -> dict[Buffer, str | None]:
    """For each of `updates`, from new state to old: why its kernels cannot write over the old state, or None.

    `owners` has the buffers that live in the memory of a new state.
    """
    last_read = {buffer: index for index, kernel in enumerate(kernels) for buffer in kernel.reads}
    first_write: dict[Buffer, tuple[int, Buffer]] = {}
    for index, kernel in enumerate(kernels):
        for buffer in kernel.writes:
            first_write.setdefault(owners.get(buffer, buffer), (index, buffer))

    def obstacle(new: Buffer, old: Buffer) -> str | None:
        index, written = first_write[new]
        if kernels[index] not in deferred:
            return "it is computed before the step is known to succeed"
        if last_read.get(old, -1) > index:
            return "the old value is read afterwards"
        if not _reads_only_where_it_writes(kernels[index], old, written):
            return "it is computed from other elements of the old value"
        return None

    return {new: obstacle(new, old) for new, old in updates.items()}


def _reads_only_where_it_writes(kernel: FusedKernel, old: Buffer, new: Buffer) -> bool:
    assert kernel.nest is not None
    accesses = kernel.nest.accesses
    (written,) = (access._replace(buffer=old) for access in accesses if access.buffer is new)
    reads = (each for each in kernel.nest.instructions if each.kind in ("load", "gather"))
    return all(
        each.kind == "load" and accesses[each.detail] == written
        for each in reads
        if accesses[each.detail].buffer is old
    )


def copies_onto_itself(kernel: FusedKernel, aliases: Mapping[Buffer, Buffer]) -> bool:
    nest = kernel.nest
    is_copy = (
        nest is not None and [each.kind for each in nest.instructions] == ["load"] and len(nest.stores) == 1
    )
    return is_copy and aliases.get(kernel.writes[0]) is kernel.reads[0]


def reuse_for_epilogues(kernels: Sequence[FusedKernel], results: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """Aliases a call's result to its epilogue's output, if nothing but the epilogue reads it."""
    last_reader = {buffer: kernel for kernel in kernels for buffer in kernel.reads}
    aliases = {}
    for kernel in kernels:
        if (
            kernel.call
            and kernel.nest
            and last_reader[kernel.call.result] is kernel
            and kernel.call.result not in results
        ):
            made = kernel.call.result
            written = (kernel.nest.accesses[store.access] for store in kernel.nest.stores)
            in_order = (row_major_strides(kernel.nest.shape), 0)
            same = (
                each.buffer
                for each in written
                if each.buffer
                and each.buffer.dtype == made.dtype
                and each[1:] == in_order
                and product(each.buffer.shape) == product(made.shape)
            )
            if output := next(same, None):
                aliases[made] = output
    return aliases


Lifetimes = list[tuple[list[Buffer], list[Buffer]]]


def lifetimes(
    kernels: Sequence[FusedKernel], aliases: Mapping[Buffer, Buffer], external: Collection[Buffer]
) -> Lifetimes:
    """For each kernel, the arena's buffers that begin with it and those that end with it."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, kernel in enumerate(kernels):
        for buffer in (*kernel.writes, *kernel.reads):
            if (owner := aliases.get(buffer, buffer)) not in external:
                first.setdefault(owner, index)
                last[owner] = index
    events: Lifetimes = [([], []) for _ in kernels]
    for buffer in first:
        events[first[buffer]][0].append(buffer)
        events[last[buffer]][1].append(buffer)
    return events


def lay_out(events: Lifetimes, bytes_of: Callable[[Buffer], int]) -> tuple[dict[Buffer, int], int]:
    """Returns each buffer's offset in one arena, and the arena's size."""
    lengths = {
        each: max(-(-bytes_of(each) // ALIGNMENT), 1) * ALIGNMENT for born, _ in events for each in born
    }
    changes = (
        sign * lengths[each]
        for born, dead in events
        for sign, some in ((1, born), (-1, dead))
        for each in some
    )
    peak, in_order = max(itertools.accumulate(changes), default=0), _in_running_order(events, lengths)
    if in_order[1] <= 1.1 * peak or len(lengths) > _MOST_SORTED:
        return in_order
    return min(in_order, _largest_first(events, lengths), key=lambda layout: layout[1])


def _largest_first(events: Lifetimes, lengths: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Puts each buffer, largest first, in the lowest free gap. It is tighter but takes quadratic time."""
    births, deaths = (
        {each: time for time, event in enumerate(events) for each in event[side]} for side in (0, 1)
    )
    offsets: dict[Buffer, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for buffer in sorted(lengths, key=lengths.__getitem__, reverse=True):
        offset, length, birth, death = 0, lengths[buffer], births[buffer], deaths[buffer]
        for start, end, other_birth, other_death in placed:
            if start >= offset + length:
                break
            if other_birth <= death and birth <= other_death:
                offset = max(offset, end)
        bisect.insort(placed, (offset, offset + length, birth, death))
        offsets[buffer] = offset
    return offsets, max(end for _, end, _, _ in placed)


def _in_running_order(events: Lifetimes, lengths: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Best fit: each buffer takes the smallest gap that dead buffers have left."""
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []
    top = 0
    for born, dead in events:
        for buffer in born:
            length = lengths[buffer]
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= length]
            if fitting:
                start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
                gaps[bisect.bisect_left(gaps, (start, end)) : bisect.bisect_right(gaps, (start, end))] = (
                    [(start + length, end)] if end > start + length else []
                )
            else:
                start = gaps.pop()[0] if gaps and gaps[-1][1] == top else top
                top = start + length
            offsets[buffer] = start
        for buffer in dead:
            _release(gaps, offsets[buffer], offsets[buffer] + lengths[buffer])
    return offsets, top


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect.bisect(gaps, (start, end))
    if index < len(gaps) and gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, end))
