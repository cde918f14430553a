"""Spreading a segment's launches over a few streams, so that its graph runs independent kernels at once.

A small step's kernels each fill a fraction of the GPU, and most of its time is the gaps between them.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

BRANCHES = 4
# A launch is taken to depend on anything this far back in a branch, which keeps the search linear.
_LOOK_BACK = 32


class Span(NamedTuple):
    """Bytes of one piece of memory."""

    owner: Hashable
    start: int = 0
    end: int = 1


class Footprint(NamedTuple):
    reads: Sequence[Span]
    writes: Sequence[Span]
    has_checks: bool = False
    commits: bool = False

    def must_follow(self, earlier: "Footprint") -> bool:
        pairs = ((self.writes, earlier.writes), (self.writes, earlier.reads), (self.reads, earlier.writes))
        return (self.commits and earlier.has_checks) or any(
            one.owner == other.owner and one.start < other.end and other.start < one.end
            for mine, theirs in pairs
            for one in mine
            for other in theirs
        )


def assign_branches(footprints: Sequence[Footprint]) -> Iterator[tuple[int, list[int]]]:
    """For each launch: its branch, and the numbers of the launches on other branches that it waits for."""
    branches: list[list[int]] = [[] for _ in range(BRANCHES)]
    for number, footprint in enumerate(footprints):
        awaited = {}
        for branch, members in enumerate(branches):
            for age, earlier in enumerate(reversed(members)):
                if age == _LOOK_BACK or footprint.must_follow(footprints[earlier]):
                    awaited[branch] = earlier
                    break
        # Continuing a branch whose last launch must be awaited anyway costs nothing.
        ends = [members[-1] if members else -1 for members in branches]
        free = [branch for branch, earlier in awaited.items() if earlier == ends[branch]]
        chosen = max(free, key=ends.__getitem__) if free else ends.index(min(ends))
        branches[chosen].append(number)
        yield chosen, [earlier for branch, earlier in awaited.items() if branch != chosen]
