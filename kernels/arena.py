"""Where in the arena a routine's temporary buffers go."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import Size, SizeValues, product

# A multiple of the cache line, and what cuBLAS asks for its fastest kernels.
ALIGNMENT = 256
# Beyond this, offsets would overflow the 64-bit arithmetic of the kernels long before memory is asked for.
MOST_BYTES = 2**56
_MOST_SORTED = 1000
# The order of the buffers is chosen for one set of sizes, and again once the arena has grown by this factor.
_GROWTH_FOR_A_NEW_ORDER = 4

# For each kernel, the buffers that begin with it and those that end with it.
Lifetimes: TypeAlias = list[tuple[list[Buffer], list[Buffer]]]


def bytes_of(buffer: Buffer) -> Size:
    return product(buffer.shape) * buffer.dtype.itemsize


def aligned(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


def stacking_for(events: Lifetimes, size: SizeValues) -> tuple[list[tuple[Buffer, Buffer | None]], int]:
    """The `stacking` that suits these sizes, and the size of arena above which a new one is worth making."""
    offsets, total = lay_out(events, lambda buffer: size(bytes_of(buffer)))
    if total > MOST_BYTES:
        raise OverflowError("no machine has that much")
    return stacking(events, offsets), _GROWTH_FOR_A_NEW_ORDER * max(total, 2**16)


def stacking(events: Lifetimes, offsets: Mapping[Buffer, int]) -> list[tuple[Buffer, Buffer | None]]:
    """Turns a layout into an order that holds for any sizes: pairs of a buffer and one that lies above it.

    None is the top of the arena. If each pair in turn lifts its second buffer clear of its first, no two
    buffers that are live together overlap, since a chain of pairs joins them.
    """
    pairs: list[tuple[Buffer, Buffer | None]] = []
    live: list[Buffer] = []
    for born, dead in events:
        for buffer in born:
            index = bisect.bisect(live, offsets[buffer], key=offsets.__getitem__)
            pairs.append((buffer, live[index] if index < len(live) else None))
            if index:
                pairs.append((live[index - 1], buffer))
            live.insert(index, buffer)
        for buffer in dead:
            del live[bisect.bisect_left(live, offsets[buffer], key=offsets.__getitem__)]
    return sorted(pairs, key=lambda pair: offsets[pair[0]])


def lay_out(events: Lifetimes, length_of: Callable[[Buffer], int]) -> tuple[dict[Buffer, int], int]:
    """Returns each buffer's offset in one arena, and the arena's size."""
    lengths = {each: aligned(length_of(each) or 1) for born, _ in events for each in born}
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
