"""Spreading a segment's launches over a few streams, so that its graph runs independent kernels at once.

A small step's kernels each fill a fraction of the GPU, and most of its time is the gaps between them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

BRANCHES = 4


class Span(NamedTuple):
    """Bytes of the piece of memory that has the number `owner`. There is at least one."""

    owner: int
    start: int = 0
    end: int = 1


class Footprint(NamedTuple):
    """A launch that `commits` reads the error flag, and so follows every launch that `has_checks`."""

    reads: Sequence[Span]
    writes: Sequence[Span]
    has_checks: bool = False
    commits: bool = False


def assign_branches(footprints: Sequence[Footprint]) -> Iterator[tuple[int, list[int]]]:
    """For each launch: its branch, and the numbers of the launches on other branches that it waits for."""
    spans = {span for each in footprints for span in (*each.reads, *each.writes)}
    # The ends of the spans cut all memory into cells, and each span covers a run of those.
    edges = sorted({(owner, edge) for owner, start, end in spans for edge in (start, end)})
    numbers = {edge: number for number, edge in enumerate(edges)}
    cells = {each: slice(numbers[each.owner, each.start], numbers[each.owner, each.end]) for each in spans}
    # For each branch and cell, the last launch that has written it, and the last that has used it at all.
    written, used = np.full((2, BRANCHES, len(edges)), -1, np.int32)
    last_checks, ends = [-1] * BRANCHES, [-1] * BRANCHES
    # For each branch, the last launch of every branch that its next launch is sure to follow.
    follows = [[-1] * BRANCHES for _ in range(BRANCHES)]
    followed_by: list[list[int]] = []
    for number, (reads, writes, has_checks, commits) in enumerate(footprints):
        conflicts = [written[:, cells[each]].max(axis=1).tolist() for each in reads]
        conflicts += [used[:, cells[each]].max(axis=1).tolist() for each in writes]
        conflicts.append(last_checks if commits else [-1] * BRANCHES)
        needed = [max(column) for column in zip(*conflicts, strict=True)]
        # Continuing a branch whose last launch must be awaited anyway costs nothing.
        free = [branch for branch, end in enumerate(ends) if needed[branch] == end >= 0]
        chosen = max(free, key=ends.__getitem__) if free else ends.index(min(ends))
        known, awaited = follows[chosen], []
        for earlier, branch in sorted(zip(needed, range(BRANCHES), strict=True), reverse=True):
            if earlier > known[branch]:
                awaited.append(earlier)
                known = list(map(max, known, followed_by[earlier]))
        follows[chosen] = [number if branch == chosen else last for branch, last in enumerate(known)]
        followed_by.append(follows[chosen])
        ends[chosen] = number
        if has_checks:
            last_checks[chosen] = number
        for each in writes:
            written[chosen, cells[each]] = number
        for each in (*reads, *writes):
            used[chosen, cells[each]] = number
        yield chosen, awaited
