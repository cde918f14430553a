"""Paddle 2's readers: functions that return a fresh iterator over samples. Each call here wraps some."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from oarlock.arguments import as_integer
from oarlock.shuffling import shuffle_samples

__all__ = [
    "ComposeNotAligned",
    "buffered",
    "cache",
    "chain",
    "compose",
    "firstn",
    "map_readers",
    "shuffle",
    "xmap_readers",
]

Reader: TypeAlias = Callable[[], Iterable[Any]]
_END = object()


class ComposeNotAligned(ValueError):
    """One of the readers given to `compose` ended before another."""


def at_least(least: int, value: Any, what: str) -> int:
    if (number := as_integer(value, what)) < least:
        raise ValueError(f"{what} must be at least {least}, but it is {number}")
    return number


def require_readers(*readers: object) -> None:
    for reader in readers:
        if not callable(reader):
            raise TypeError(
                f"a reader is a function that returns the samples, but this is a {type(reader).__name__}; "
                "pass the function without calling it"
            )


def grouped(samples: Iterable[Any], size: int, drop_last: bool = False) -> Iterator[list[Any]]:
    remaining = iter(samples)
    while len(group := list(itertools.islice(remaining, size))) == size:
        yield group
    if group and not drop_last:
        yield group


def batch(reader: Reader, batch_size: int, drop_last: bool = False) -> Callable[[], Iterator[list[Any]]]:
    """Gives lists of samples, as `DataFeeder.feed` takes them."""
    require_readers(reader)
    size = at_least(1, batch_size, "batch_size")
    return lambda: grouped(reader(), size, drop_last)


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """Shuffles each run of `buf_size` samples, following `random.seed`."""
    require_readers(reader)
    size = max(as_integer(buf_size, "buf_size"), 1)

    def shuffled() -> Iterator[Any]:
        for group in grouped(reader(), size):
            shuffle_samples(group)
            yield from group

    return shuffled


def cache(reader: Reader) -> Reader:
    """Reads all the samples now, and repeats them from memory."""
    require_readers(reader)
    samples = list(reader())
    return lambda: iter(samples)


def chain(*readers: Reader) -> Reader:
    require_readers(*readers)
    return lambda: (sample for reader in readers for sample in reader())


def compose(*readers: Reader, check_alignment: bool = True) -> Reader:
    """Gives a flat tuple of one sample from each reader. Unchecked, it stops with the shortest."""
    require_readers(*readers)

    def composed() -> Iterator[tuple[Any, ...]]:
        for parts in itertools.zip_longest(*(reader() for reader in readers), fillvalue=_END):
            if ended := [index for index, part in enumerate(parts) if part is _END]:
                if check_alignment:
                    raise ComposeNotAligned(f"reader {ended[0]} has fewer samples than another")
                return
            yield tuple(field for part in parts for field in (part if isinstance(part, tuple) else [part]))

    return composed


def firstn(reader: Reader, n: int) -> Reader:
    require_readers(reader)
    count = at_least(0, n, "n")
    return lambda: itertools.islice(reader(), count)


def map_readers(func: Callable[..., Any], *readers: Reader) -> Reader:
    """Gives `func` of one sample from each reader."""
    require_readers(*readers)
    return lambda: map(func, *(reader() for reader in readers))


def buffered(reader: Reader, size: int) -> Reader:
    """A thread reads up to `size` samples ahead."""
    require_readers(reader)
    ahead = at_least(1, size, "size")

    def read_ahead() -> Iterator[Any]:
        samples = iter(reader())
        results = _in_threads(lambda _: next(samples, _END), itertools.count(), 1, ahead)
        return itertools.takewhile(lambda sample: sample is not _END, results)

    return read_ahead


def xmap_readers(
    mapper: Callable[[Any], Any], reader: Reader, process_num: int, buffer_size: int, order: bool = False
) -> Reader:
    """Gives `mapper` of each sample, worked out by `process_num` threads. The order is always kept."""
    require_readers(reader)
    threads = at_least(1, process_num, "process_num")
    ahead = max(threads, at_least(1, buffer_size, "buffer_size"))
    return lambda: _in_threads(mapper, reader(), threads, ahead)


def _in_threads(
    function: Callable[[Any], Any], arguments: Iterable[Any], threads: int, ahead: int
) -> Iterator[Any]:
    # Unlike those of concurrent.futures, these threads do not keep a finished script from exiting.
    from multiprocessing.pool import ThreadPool

    with ThreadPool(threads) as pool:
        started = (pool.apply_async(function, [argument]) for argument in arguments)
        pending = deque(itertools.islice(started, ahead))
        while pending:
            result = pending.popleft().get()
            pending.extend(itertools.islice(started, 1))
            yield result
