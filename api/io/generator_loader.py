"""`DataLoader.from_generator`: the loader of fluid scripts, which takes a reader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from oarlock.executor.runtime.feeds import host_feed
from oarlock.graph.program import Variable
from oarlock.io.batches import fed_variables, require_one_place, with_tensors
from oarlock.io.feeder import DataFeeder
from oarlock.kernels.tensor import Tensor
from oarlock.reader import Reader, batch, require_readers


class GeneratorLoader:
    """Gives a list with one entry for each place: a feed, or with `return_list` the list of its tensors.

    The reader runs in the caller's thread, so `capacity`, `use_double_buffer` and `use_multiprocess` change
    nothing. Nor does `drop_last`, which is about having too few batches for several places.
    """

    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
    ) -> None:
        if not iterable:
            raise NotImplementedError(
                "a loader does not support iterable=False; in place of start() and reset(), write "
                "`for data in loader(): executor.run(program, feed=data)`"
            )
        self.iterable, self._return_list = iterable, return_list
        self._variables = fed_variables(feed_list)
        self._source: tuple[Reader, Callable[[Any], dict[str, Tensor]]] | None = None

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> Self:
        """The reader gives one sample at a time."""
        return self.set_sample_list_generator(batch(reader, batch_size, drop_last), places)

    def set_sample_list_generator(self, reader: Reader, places: Any = None) -> Self:
        """The reader gives lists of samples."""
        require_readers(reader)
        self._source = (reader, DataFeeder(self._variables, places).feed)
        return self

    def set_batch_generator(self, reader: Reader, places: Any = None) -> Self:
        """The reader gives an array or a tensor for each variable."""
        require_readers(reader)
        require_one_place(places)
        self._source = (reader, self._named)
        return self

    def _named(self, fields: Iterable[Any]) -> dict[str, Tensor]:
        fields, names = list(fields), [each.name for each in self._variables]
        if len(fields) != len(names):
            raise ValueError(f"a batch has {len(fields)} arrays, but feed_list has {len(names)}: {names}")
        return {
            each.name: field if isinstance(field, Tensor) else with_tensors(host_feed(each, field), False)
            for each, field in zip(self._variables, fields, strict=True)
        }

    def __iter__(self) -> Iterator[list[Any]]:
        if self._source is None:
            raise RuntimeError(
                "the loader has no reader; call set_sample_generator, set_sample_list_generator or "
                "set_batch_generator first"
            )
        reader, as_feed = self._source
        return ([list(feed.values()) if self._return_list else feed] for feed in map(as_feed, reader()))

    def __call__(self) -> Iterator[list[Any]]:
        return iter(self)


class PyReader(GeneratorLoader):
    """The loader under its first name."""

    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
    ) -> None:
        super().__init__(feed_list, capacity, use_double_buffer, iterable, return_list)

    def decorate_sample_generator(
        self, sample_generator: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> Self:
        return self.set_sample_generator(sample_generator, batch_size, drop_last, places)

    decorate_sample_list_generator = GeneratorLoader.set_sample_list_generator
    decorate_batch_generator = GeneratorLoader.set_batch_generator
