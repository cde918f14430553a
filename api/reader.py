"""Paddle 2's readers: functions that return a fresh iterator over samples."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

__all__: list[str] = []


def batch(
    reader: Callable[[], Iterable[Any]], batch_size: int, drop_last: bool = False
) -> Callable[[], Iterator[list[Any]]]:
    def batches() -> Iterator[list[Any]]:
        samples = []
        for sample in reader():
            samples.append(sample)
            if len(samples) == batch_size:
                yield samples
                samples = []
        if samples and not drop_last:
            yield samples

    return batches
