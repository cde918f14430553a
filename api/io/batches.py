"""Making one batch: reading its samples, stacking them, and putting them in the form that a loader gives."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.graph.places import as_place
from oarlock.graph.program import Variable
from oarlock.io.datasets import IterableDataset, TensorDataset
from oarlock.kernels.tensor import Tensor
from oarlock.reader import grouped


def collate(samples: Sequence[Any]) -> Any:
    """Stacks each field of the samples along a new first axis. Strings stay a list."""
    first = samples[0]
    if isinstance(first, np.ndarray | np.number | np.bool_ | numbers.Number | Tensor):
        try:
            return np.array(samples)
        except ValueError:
            shapes = list(dict.fromkeys(np.asarray(each).shape for each in samples))
            raise ValueError(
                f"the samples of a batch have a field in several shapes, {shapes[:4]}; pad them, in the data "
                "set or in a collate_fn"
            ) from None
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Mapping):
        return {key: collate([each[key] for each in samples]) for key in first}
    if isinstance(first, Sequence):
        if len(counts := {len(each) for each in samples}) > 1:
            raise ValueError(f"the samples of a batch differ in their number of fields: {sorted(counts)}")
        return [collate(field) for field in zip(*samples, strict=True)]
    raise TypeError(
        f"a sample may hold NumPy arrays, numbers, strings, lists and dicts, but not {type(first).__name__}; "
        "return an array, or pass a collate_fn"
    )


def _unchanged(sample: Any) -> Any:
    return sample


class Exhausted:
    """The sentinel for the end of a stream.

    It is a class, because a class keeps its identity when pickled.
    """


class BatchMaker:
    """Runs in the loader's own process, or as a copy in each worker.

    A request is a batch's indices, or one index if `is_batched` is off. For a stream it is the number of
    the pass, and a new number starts the stream again.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any] | None,
        is_batched: bool,
        batch_size: int | None,
        drop_last: bool,
    ) -> None:
        self.dataset, self._is_batched = dataset, is_batched
        self._collate = collate_fn or (collate if is_batched else _unchanged)
        self._batch_size, self._drop_last = batch_size, drop_last
        self._pass: int | None = None
        self._stream: Iterator[Any] = iter(())
        # Otherwise an array may be the data set's own, or a buffer that is filled again.
        self.makes_new_arrays = self._collate is collate

    def __call__(self, request: Any) -> Any:
        dataset = self.dataset
        if isinstance(dataset, IterableDataset):
            return self._from_stream(request)
        if not self._is_batched:
            return self._collate(dataset[request])
        if type(dataset) is TensorDataset and self._collate is collate:
            return dataset[list(request)]
        return self._collate([dataset[index] for index in request])

    def _from_stream(self, number: int) -> Any:
        if number != self._pass:
            size, samples = self._batch_size, iter(self.dataset)
            self._pass = number
            self._stream = samples if size is None else grouped(samples, size, self._drop_last)
        found: Any = next(self._stream, Exhausted)
        return found if found is Exhausted else self._collate(found)


def with_tensors(batch: Any, is_own: bool) -> Any:
    """Arrays become tensors on the host, which are copies unless the arrays are our own, and tuples lists."""
    if isinstance(batch, np.ndarray) and batch.dtype.kind not in "OSU":
        return Tensor(np.array(batch, order="C", copy=None if is_own else True))
    if isinstance(batch, Mapping):
        return {key: with_tensors(field, is_own) for key, field in batch.items()}
    if isinstance(batch, list | tuple):
        return [with_tensors(field, is_own) for field in batch]
    return batch


def _tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, dict | list):
        for field in batch.values() if isinstance(batch, dict) else batch:
            yield from _tensors_in(field)


def as_feed(batch: Any, names: Sequence[str]) -> list[dict[str, Tensor]]:
    """One dictionary for each place. Tensors go by position, unless they are under the variables' names."""
    if isinstance(batch, dict) and all(name in batch for name in names):
        return [{name: batch[name] for name in names}]
    if len(tensors := list(_tensors_in(batch))) != len(names):
        raise ValueError(f"a batch has {len(tensors)} arrays, but feed_list has {len(names)}: {list(names)}")
    return [dict(zip(names, tensors, strict=True))]


def fed_variables(feed_list: Any) -> list[Variable]:
    if not isinstance(feed_list, list | tuple) or not all(isinstance(each, Variable) for each in feed_list):
        raise TypeError(f"feed_list must be a list of the variables to feed, but it is {feed_list!r}")
    return list(feed_list)


def require_one_place(places: Any) -> None:
    """Raises for several places.

    The one place is not used: a batch stays on the host until a run copies it.
    """
    given = [] if places is None else places if isinstance(places, list | tuple) else [places]
    if len([as_place(place) for place in given]) > 1:
        raise NotImplementedError(
            f"a loader feeds one executor, but places has {len(given)} entries; pass the executor's place"
        )
