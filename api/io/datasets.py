"""Data sets: the two kinds to subclass, and those made of arrays or of other data sets."""

import bisect
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from oarlock.arguments import refuse
from oarlock.graph.program import Variable
from oarlock.kernels.generator import GENERATOR
from oarlock.reader import at_least

__all__ = [
    "ChainDataset",
    "ComposeDataset",
    "ConcatDataset",
    "Dataset",
    "IterableDataset",
    "Subset",
    "TensorDataset",
    "random_split",
]

Sample = TypeVar("Sample")


class Dataset(Generic[Sample]):
    """Samples by index. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, idx: int) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")


class IterableDataset(Dataset[Sample]):
    """A stream of samples. A subclass defines `__iter__`, which each worker of a loader runs in full."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __getitem__(self, idx: int) -> NoReturn:
        raise TypeError(f"{type(self).__name__} is an IterableDataset, which cannot be indexed")

    def __len__(self) -> int:
        # `list` asks for a length first, and goes on only after a TypeError.
        raise TypeError(f"{type(self).__name__} is an IterableDataset, which has no length")


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Sample `i` is row `i` of each array."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        if not isinstance(tensors, list | tuple) or any(isinstance(each, Variable) for each in tensors):
            raise TypeError("TensorDataset takes a list of NumPy arrays; a variable has no value to index")
        self.tensors = [np.asarray(each) for each in tensors]
        if len({each.shape[:1] for each in self.tensors}) != 1 or not self.tensors[0].ndim:
            shapes = [list(each.shape) for each in self.tensors]
            raise ValueError(f"TensorDataset needs arrays with equally many rows, but they are {shapes}")

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


def _members(owner: object, datasets: Iterable[Any], are_streams: bool = False) -> list[Any]:
    members = list(datasets)
    if not members:
        raise ValueError(f"{type(owner).__name__} needs at least one data set")
    for member in members:
        if isinstance(member, IterableDataset) != are_streams:
            kind = "IterableDatasets" if are_streams else "data sets that can be indexed"
            raise TypeError(f"{type(owner).__name__} takes {kind}, and {type(member).__name__} is not one")
    return members


class ComposeDataset(Dataset[tuple[Any, ...]]):
    """Sample `i` has the fields of sample `i` of each data set."""

    def __init__(self, datasets: Iterable[Dataset[Any]]) -> None:
        self.datasets = _members(self, datasets)
        if len(set(lengths := [len(each) for each in self.datasets])) > 1:
            raise ValueError(f"ComposeDataset needs data sets of one length, but they have {lengths}")

    def __getitem__(self, idx: int) -> tuple[Any, ...]:
        parts = (dataset[idx] for dataset in self.datasets)
        return tuple(
            field for part in parts for field in (part if isinstance(part, list | tuple) else [part])
        )

    def __len__(self) -> int:
        return len(self.datasets[0])


class ChainDataset(IterableDataset[Any]):
    """One stream after another."""

    def __init__(self, datasets: Iterable[IterableDataset[Any]]) -> None:
        self.datasets = _members(self, datasets, are_streams=True)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)


class ConcatDataset(Dataset[Any]):
    """One indexed data set after another."""

    def __init__(self, datasets: Iterable[Dataset[Any]]) -> None:
        self.datasets = _members(self, datasets)
        self.cumulative_sizes = list(itertools.accumulate(len(each) for each in self.datasets))

    def __getitem__(self, idx: int) -> Any:
        if not -len(self) <= idx < len(self):
            raise IndexError(f"there is no sample {idx} in a data set of {len(self)}")
        position = idx % len(self)
        member = bisect.bisect_right(self.cumulative_sizes, position)
        return self.datasets[member][position - (self.cumulative_sizes[member - 1] if member else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class Subset(Dataset[Sample]):
    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, idx: int) -> Sample:
        return self.dataset[self.indices[idx]]

    def __len__(self) -> int:
        return len(self.indices)


def seeded_permutation(count: int) -> list[int]:
    """It follows `oarlock.seed`, for the places where Paddle's order follows `paddle.seed`."""
    order: list[int] = np.random.default_rng(GENERATOR.next_key()).permutation(count).tolist()
    return order


def random_split(
    dataset: Dataset[Sample], lengths: Sequence[float], generator: None = None
) -> list[Subset[Sample]]:
    """Disjoint subsets. `lengths` are counts, or fractions that add up to 1."""
    refuse("random_split", "call oarlock.seed to repeat a split", generator=generator)
    total, counts = len(dataset), list(lengths)
    if math.isclose(sum(counts), 1) and all(0 <= each <= 1 for each in counts):
        counts = [math.floor(total * fraction) for fraction in counts]
        left_over = total - sum(counts)
        counts = [count + (index < left_over) for index, count in enumerate(counts)]
    if sum(counts) != total or not all(isinstance(each, numbers.Integral) for each in counts):
        raise ValueError(
            f"lengths must be counts that add up to the data set's {total} samples, or fractions that add "
            f"up to 1, but they are {list(lengths)}"
        )
    sizes = [at_least(0, count, "each length") for count in counts]
    order = iter(seeded_permutation(total))
    return [Subset(dataset, list(itertools.islice(order, size))) for size in sizes]
