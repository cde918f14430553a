"""The loader that turns a data set into batches for `Executor.run`."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from multiprocessing.context import BaseContext
from typing import Any

from oarlock.arguments import as_number
from oarlock.graph.program import Variable
from oarlock.io.batches import BatchMaker, Exhausted, as_feed, fed_variables, require_one_place, with_tensors
from oarlock.io.datasets import IterableDataset
from oarlock.io.generator_loader import GeneratorLoader
from oarlock.io.samplers import BatchSampler
from oarlock.io.starting import default_start_method, named_start_method
from oarlock.io.workers import Workers
from oarlock.reader import at_least

__all__ = ["DataLoader"]


class DataLoader:
    """Each `iter(loader)` or `loader()` is a new pass over the data set.

    A batch has the fields of a sample, as tensors. With `return_list=False` it is a feed for `feed_list`.
    `use_buffer_reader`, `reader_buffer_size` and `use_shared_memory` change nothing.
    `multiprocessing_context` says how workers start: "fork", "spawn" or "forkserver", or a context of one.
    """

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Variable] | None = None,
        places: Any = None,
        return_list: bool = True,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        reader_buffer_size: int = 2,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        persistent_workers: bool = False,
        *,
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"dataset must be an io.Dataset or have its methods, but it is {type(dataset).__name__}; "
                "for a reader, use DataLoader.from_generator"
            )
        if feed_list is None and not return_list:
            raise ValueError("return_list=False needs a feed_list, which names the arrays of a batch")
        require_one_place(places)
        self.dataset, self.return_list, self.drop_last = dataset, return_list, drop_last
        self.feed_list = None if feed_list is None else fed_variables(feed_list)
        self.collate_fn, self.worker_init_fn = collate_fn, worker_init_fn
        self.num_workers = at_least(0, num_workers, "num_workers")
        self.prefetch_factor = at_least(1, prefetch_factor, "prefetch_factor")
        self.timeout = as_number(timeout, "timeout")
        if not self.timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, or 0 for none, but it is {timeout}")
        self.batch_size = None if batch_size is None else at_least(1, batch_size, "batch_size")
        self.batch_sampler: Any = batch_sampler
        if isinstance(dataset, IterableDataset):
            if shuffle or batch_sampler is not None:
                raise ValueError(
                    "an IterableDataset decides its order, so leave out shuffle and batch_sampler"
                )
        elif batch_sampler is not None:
            if batch_size not in (1, None) or shuffle or drop_last:
                raise ValueError(
                    "with a batch_sampler, give batch_size, shuffle and drop_last to that instead"
                )
            self.batch_size = None
        elif self.batch_size is not None:
            self.batch_sampler = BatchSampler(dataset, None, shuffle, self.batch_size, drop_last)
        elif shuffle:
            raise ValueError("shuffle needs a batch_size")
        self._start_method = named_start_method(multiprocessing_context)
        self._keeps_workers = persistent_workers
        self._idle_workers: Workers | None = None
        self._passes = itertools.count()

    from_generator = GeneratorLoader

    def __len__(self) -> int:
        if isinstance(self.dataset, IterableDataset):
            raise TypeError("a loader of an IterableDataset has no length")
        return len(self.dataset if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches()
        next(batches)
        return _Pass(self, batches)

    def __call__(self) -> Iterator[Any]:
        return iter(self)

    def _requests(self) -> Iterator[Any]:
        if isinstance(self.dataset, IterableDataset):
            return itertools.repeat(next(self._passes))
        return iter(range(len(self.dataset)) if self.batch_sampler is None else self.batch_sampler)

    def _finished(self, batch: Any, is_own: bool) -> Any:
        fields = with_tensors(batch, is_own)
        return fields if self.return_list else as_feed(fields, [each.name for each in self.feed_list or ()])

    def _batches(self) -> Generator[Any, None, None]:
        """Yields None once the workers have started, and then the batches.

        Dropping it after that stops them.
        """
        is_batched = self.batch_sampler is not None or self.batch_size is not None
        make = BatchMaker(self.dataset, self.collate_fn, is_batched, self.batch_size, self.drop_last)
        if not self.num_workers:
            yield None
            for request in self._requests():
                if (batch := make(request)) is Exhausted:
                    return
                yield self._finished(batch, make.makes_new_arrays)
            return
        if self._idle_workers is not None and not self._idle_workers.are_current:
            self._idle_workers.stop()
            self._idle_workers = None
        # A pass has its workers to itself, so that two passes can be under way at once.
        workers = self._idle_workers or Workers(
            self.num_workers, make, self.worker_init_fn, self._start_method or default_start_method()
        )
        self._idle_workers, keeps = None, self._keeps_workers
        try:
            batches = workers.batches(self._requests(), self.prefetch_factor, self.timeout)
            yield None
            for batch in batches:
                yield self._finished(batch, is_own=True)
        except BaseException as error:
            keeps = keeps and isinstance(error, GeneratorExit)
            raise
        finally:
            if keeps:
                self._idle_workers = workers
            else:
                workers.stop()


class _Pass:
    """An iterator with a length, which progress bars show."""

    def __init__(self, loader: DataLoader, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)
