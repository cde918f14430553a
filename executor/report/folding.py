"""Finds what repeats in a report, and writes the names of the repeats as one: `layers.{0..11}.linear1`."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

_Item = TypeVar("_Item")

# A list of up to this many rows is never folded, since it is easier to read as it is.
FEW_ROWS = 16
# These two bound the work for each row, which keeps the search linear.
_LONGEST_PERIOD = 2000
_MOST_PERIODS = 16
# A repeat has a heading, so it must save more than one row to be worth it.
_FEWEST_ROWS_SAVED = 3
_NUMBER = re.compile(r"([0-9]{1,9})")


class Run(NamedTuple):
    """The `period` rows from `start` on occur `times` times in a row, and then the first `more` of them."""

    start: int
    period: int
    times: int
    more: int = 0

    @property
    def end(self) -> int:
        return self.start + self.period * self.times + self.more


def runs(identities: Sequence[Hashable], layers: Sequence[str]) -> Iterator[Run]:
    """Covers the rows from first to last. A row that is in no repeat is a run of its own.

    A repeat that could begin at several rows begins where the indices in `layers` change.
    """
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(each, len(numbers)) for each in identities]
    following, latest = [len(codes)] * len(codes), dict[int, int]()
    for index in reversed(range(len(codes))):
        following[index] = latest.get(codes[index], len(codes))
        latest[codes[index]] = index
    start = 0
    while start < len(codes):
        run = _best_run(codes, following, start)
        if run.times > 1:
            run = _continued(_aligned(run, codes, layers), codes)
        yield from (Run(index, 1, 1) for index in range(start, run.start))
        yield run
        start = run.end


def _best_run(codes: list[int], following: list[int], start: int) -> Run:
    best, most_saved, other = Run(start, 1, 1), _FEWEST_ROWS_SAVED - 1, start
    for _ in range(_MOST_PERIODS):
        other = following[other]
        period = other - start
        if period > _LONGEST_PERIOD or other + period > len(codes):
            break
        if best.times > 1 and period % best.period == 0 and period < best.period * best.times:
            continue
        if codes[other - 1] != codes[other + period - 1]:
            continue
        times, body = 1, codes[start:other]
        while codes[start + times * period : start + (times + 1) * period] == body:
            times += 1
        if (times - 1) * period > most_saved:
            best, most_saved = Run(start, period, times), (times - 1) * period
    return best


def _aligned(run: Run, codes: list[int], layers: Sequence[str]) -> Run:
    def indices(row: int) -> list[str]:
        """The numbers in the row's layer that differ in the next repeat."""
        pairs = zip(_NUMBER.findall(layers[row]), _NUMBER.findall(layers[row + run.period]), strict=False)
        return [own for own, following in pairs if own != following]

    start, end = run.start, run.end
    found = [indices(row) for row in range(start, start + run.period // 2 + 1)]
    first = next(filter(None, found), None)
    shift = next((row for row, each in enumerate(found) if each and each != first), 0)
    return (
        run._replace(start=start + shift) if codes[end : end + shift] == codes[start : start + shift] else run
    )


def _continued(run: Run, codes: list[int]) -> Run:
    """The last layer often differs only in its last rows, which are fused with what follows."""
    end = run.end
    while end < len(codes) and codes[end] == codes[end - run.period]:
        end += 1
    return run._replace(more=end - run.end) if end - run.end > _FEWEST_ROWS_SAVED else run


def grouped(items: Iterable[_Item], identity: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The items with one identity together, in order of first appearance."""
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(identity(item), []).append(item)
    return list(groups.values())


def without_numbers(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(name)[::2])


def merged(names: Iterable[str]) -> str:
    """One name for several that differ only in their numbers, with each number's values in braces."""
    first, *_ = split = [_NUMBER.split(name) for name in dict.fromkeys(names)]
    if any(each[::2] != first[::2] for each in split):
        return "".join(first) + ", ..."
    return "".join(_range([*dict.fromkeys(parts)]) for parts in zip(*split, strict=True))


def _range(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    strides = {int(second) - int(first) for first, second in itertools.pairwise(parts)}
    if len(parts) > 2 and strides in ({1}, {-1}):
        return f"{{{parts[0]}..{parts[-1]}}}"
    return f"{{{','.join(parts if len(parts) <= 4 else [*parts[:2], '...', parts[-1]])}}}"
