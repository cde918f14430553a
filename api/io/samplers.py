"""Samplers: the order in which a loader visits a data set, and how that is cut into batches.

Random orders come from NumPy's global generator, by the calls that give Paddle's order for a seed.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from oarlock.distributed import get_rank, get_world_size
from oarlock.io.datasets import IterableDataset, seeded_permutation
from oarlock.reader import at_least, grouped
from oarlock.shuffling import random_source

__all__ = [
    "BatchSampler",
    "DistributedBatchSampler",
    "RandomSampler",
    "Sampler",
    "SequenceSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

Index = TypeVar("Index")


class Sampler(Generic[Index]):
    """A subclass defines `__iter__`, and `__len__` if its loader is to have a length."""

    def __init__(self, data_source: Any = None) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class SequenceSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        super().__init__(data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """A new order for each pass. A `generator` is an iterator that gives the indices instead."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Iterator[int] | None = None,
    ) -> None:
        super().__init__(data_source)
        self.replacement, self.generator = replacement, generator
        self._count = None if num_samples is None else at_least(1, num_samples, "num_samples")
        if not replacement and self.num_samples > len(data_source):
            raise ValueError(f"cannot draw {num_samples} of {len(data_source)} samples without replacement")

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._count is None else self._count

    def __iter__(self) -> Iterator[int]:
        if self.generator is not None:
            yield from itertools.islice(self.generator, self.num_samples)
        else:
            order = random_source().choice(len(self.data_source), self.num_samples, self.replacement)
            yield from order.tolist()

    def __len__(self) -> int:
        return self.num_samples


class WeightedRandomSampler(Sampler[int]):
    """Draws index `i` with a chance in proportion to `weights[i]`."""

    def __init__(self, weights: Any, num_samples: int, replacement: bool = True) -> None:
        self.weights, self.replacement = weights, replacement
        self.num_samples = at_least(1, num_samples, "num_samples")
        self._chances()

    def _chances(self) -> Any:
        weights = np.asarray(self.weights)
        if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("weights must be one finite number for each sample, and none may be negative")
        if (positive := np.count_nonzero(weights)) < (needed := 1 if self.replacement else self.num_samples):
            raise ValueError(f"{positive} of the weights are positive, but the draw needs {needed}")
        return weights / weights.sum()

    def __iter__(self) -> Iterator[int]:
        chances = self._chances()
        yield from random_source().choice(len(chances), self.num_samples, self.replacement, chances).tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new order for each pass, which follows `oarlock.seed`."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices

    def __iter__(self) -> Iterator[int]:
        return (self.indices[position] for position in seeded_permutation(len(self)))

    def __len__(self) -> int:
        return len(self.indices)


class BatchSampler(Sampler[list[int]]):
    """Lists of indices, of a whole `dataset` or from a `sampler`."""

    def __init__(
        self,
        dataset: Sized | None = None,
        sampler: Iterable[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        if (dataset is None) == (sampler is None):
            raise ValueError("BatchSampler takes either dataset or sampler")
        if isinstance(dataset, IterableDataset):
            raise TypeError("an IterableDataset has no indices to sample; give the loader a batch_size")
        if dataset is not None:
            sampler = RandomSampler(dataset) if shuffle else SequenceSampler(dataset)
        elif shuffle:
            raise ValueError("shuffle cannot be set with a sampler, which decides the order")
        self.sampler: Any = sampler
        self.batch_size = at_least(1, batch_size, "batch_size")
        self.shuffle, self.drop_last = shuffle, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return grouped(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return self._batches_in(len(self.sampler))

    def _batches_in(self, samples: int) -> int:
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)


class DistributedBatchSampler(BatchSampler):
    """One process's share of each batch. The first samples are repeated to make the shares equal.

    A shuffled order depends only on `epoch`, which each pass advances, so that all processes agree on it.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
    ) -> None:
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.batch_size = at_least(1, batch_size, "batch_size")
        self.nranks = at_least(1, get_world_size() if num_replicas is None else num_replicas, "num_replicas")
        self.local_rank = at_least(0, get_rank() if rank is None else rank, "rank")
        if self.local_rank >= self.nranks:
            raise ValueError(f"rank must be below num_replicas, {self.nranks}, but it is {self.local_rank}")
        self.epoch = 0
        self.num_samples = -(-len(dataset) // self.nranks)
        self.total_size = self.num_samples * self.nranks

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        order = np.resize(np.arange(len(self.dataset)), self.total_size)
        if self.shuffle:
            np.random.RandomState(self.epoch).shuffle(order)
            self.epoch += 1
        step = self.batch_size * self.nranks
        for start in range(0, self.total_size, step):
            share = order[start : start + step].reshape(self.nranks, -1)[self.local_rank]
            if len(share) == self.batch_size or not self.drop_last:
                yield share.tolist()

    def __len__(self) -> int:
        return self._batches_in(self.num_samples)
