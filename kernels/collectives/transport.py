"""Collectives on the arrays of one place. Arrays are row-major, and results are new ones."""

import functools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph.dtypes import UINT8, DType
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.collectives import Label
from oarlock.graph.places import HOST
from oarlock.kernels.backend import backend_of
from oarlock.kernels.collectives.job import Collective, Job
from oarlock.kernels.collectives.membership import current_job
from oarlock.kernels.context import Array, DeviceContext, HostArray
from oarlock.kernels.pool import POOL

# What is sent, and where its result goes.
Pairs = Sequence[tuple[Array, Array]]
# Up to MPI 3.1, as in Open MPI 5, counts and offsets are C ints. Anything larger goes in several messages.
_MOST_MESSAGE_BYTES = 2**30


class _Started(NamedTuple):
    collective: Collective
    pairs: Pairs
    # Orders later work on the place after the transfer.
    rejoin: Callable[[], None]


class Transport:
    """Over MPI, for the host's memory. The methods that take `Pairs` issue the calls."""

    def __init__(self, job: Job, context: DeviceContext) -> None:
        self.job, self.context = job, context
        self._started: dict[Label, _Started] = {}

    def all_reduce(self, array: Array, reduction: str, label: Label) -> Array:
        pairs = self._paired([array])
        self._run(f"all_reduce ({reduction})", label, pairs, lambda _: self._reduce(pairs, reduction))
        return pairs[0][1]

    def start_sums(self, arrays: Sequence[Array], label: Label) -> None:
        if (abandoned := self._started.pop(label, None)) is not None:  # Its step has failed.
            self._finish(abandoned)
        pairs = self._paired(arrays)
        description = self._described("all_reduce_start", label, pairs)
        collective = self.job.start(description, lambda _: self._reduce(pairs, "sum"), overlaps=True)
        self._started[label] = _Started(collective, pairs, self._mark())

    def wait_for_sums(self, label: Label) -> list[Array]:
        if label not in self._started:
            raise ValueError("no all_reduce_start with its label has run")
        self._finish(self._started[label])
        return [result for _, result in self._started.pop(label).pairs]

    def broadcast(self, arrays: Sequence[Array], source: int, label: Label) -> list[Array]:
        pairs = self._paired(arrays)
        self._run(f"broadcast from rank {source}", label, pairs, lambda _: self._broadcast(pairs, source))
        return [result for _, result in pairs]

    def gather_rows(self, arrays: Sequence[Array], label: Label) -> tuple[list[Array], list[int]]:
        """The ranks' rows, one rank after another, and how many each has given."""
        pairs: list[tuple[Array, Array]] = []

        def post(counts: list[int]) -> list[Any]:
            for each in arrays:
                pairs.append((each, self.context.allocate((sum(counts), *each.shape[1:]), each.dtype)))
            return self._gather(pairs, counts)

        metas = tuple((each.shape[1:], each.dtype) for each in arrays)
        description = describe("all_gather", self.context.place.backend, label, metas, "rows of ")
        collective = self.job.start(description, post, len(arrays[0]))
        self._finish(_Started(collective, pairs, self._mark()))
        return [result for _, result in pairs], collective.counts

    def gather_sparse(self, values_and_rows: Sequence[Array], label: Label) -> list[Array]:
        """The sum of the ranks' SelectedRows, in a form that adds up to the same bits on every rank."""
        return self.gather_rows(values_and_rows, label)[0]

    def _paired(self, arrays: Sequence[Array]) -> Pairs:
        return [(each, self.context.allocate(each.shape, each.dtype)) for each in arrays]

    def _described(self, name: str, label: Label, pairs: Pairs) -> str:
        metas = tuple([(each.shape, each.dtype) for each, _ in pairs])
        return describe(name, self.context.place.backend, label, metas)

    def _run(self, name: str, label: Label, pairs: Pairs, post: Callable[[list[int]], list[Any]]) -> None:
        collective = self.job.start(self._described(name, label, pairs), post)
        self._finish(_Started(collective, pairs, self._mark()))

    def _finish(self, started: _Started) -> None:
        self.job.finish(started.collective)
        started.rejoin()

    def _mark(self) -> Callable[[], None]:
        """The `rejoin` of what has just been issued."""
        return lambda: None

    def _memory(self, array: Array) -> HostArray:
        return np.asarray(array).reshape(-1)

    def _bytes(self, array: Array) -> HostArray:
        """MPI has no 16-bit floats, and need not know what it only moves."""
        return self._memory(array).view(UINT8)

    def _reduce(self, pairs: Pairs, reduction: str) -> list[Any]:
        operation = getattr(self.job.mpi, reduction.upper())
        return [
            self.job.data.Iallreduce(sent, received, operation)
            for pair in pairs
            for sent, received in zip(*(_messages(self._memory(each)) for each in pair), strict=True)
        ]

    def _broadcast(self, pairs: Pairs, source: int) -> list[Any]:
        for given, result in pairs if self.job.rank == source else ():
            result[...] = given
        return [each for _, result in pairs for each in self._spread(self._bytes(result), source)]

    def _spread(self, memory: HostArray, source: int) -> list[Any]:
        return [self.job.data.Ibcast(each, source) for each in _messages(memory)]

    def _gather(self, pairs: Pairs, counts: list[int]) -> list[Any]:
        requests = []
        for given, result in pairs:
            own, whole = self._bytes(given), self._bytes(result)
            sizes = [count * row_bytes(given) for count in counts]
            if whole.nbytes <= _MOST_MESSAGE_BYTES:
                requests.append(self.job.data.Iallgatherv(own, [whole, sizes]))
                continue
            parts = np.split(whole, np.cumsum(sizes)[:-1])
            parts[self.job.rank][...] = own
            requests += [each for source, part in enumerate(parts) for each in self._spread(part, source)]
        return requests


def _messages(memory: HostArray) -> Iterator[HostArray]:
    step = _MOST_MESSAGE_BYTES // memory.itemsize
    return (memory[start : start + step] for start in range(0, memory.size, step))


def row_bytes(array: Array) -> int:
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


@functools.lru_cache(1024)
def describe(
    name: str, backend: str, label: Label, metas: tuple[tuple[tuple[int, ...], DType], ...], kind: str = ""
) -> str:
    """A title, and a line for each tensor."""
    names = [*[""] * len(metas), *label][-len(metas) :]
    listed = (f"{each} ({kind}{TensorMeta(*meta)})" for each, meta in zip(names, metas, strict=False))
    others = " and others" * (1 < len(label) <= len(metas))
    return "\n".join([f"{name} of {', '.join(label[:1])}{others} on {backend}", *listed])


@functools.cache
def _transport(job: Job, context: DeviceContext) -> Transport:
    if context.place.is_host:
        return Transport(job, context)
    transport: Transport = backend_of(context.place).create_transport(job, context)
    return transport


def transport_of(context: DeviceContext) -> Transport:
    return _transport(current_job(), context)


def gather_objects(value: Any, what: str) -> list[Any]:
    """Every rank's `value`. The ranks of a job trust each other, so it travels as a pickle."""
    own = np.frombuffer(pickle.dumps(value), UINT8)
    (gathered,), counts = transport_of(POOL.get(HOST)).gather_rows([own], (what,))
    return [pickle.loads(each.data) for each in np.split(gathered, np.cumsum(counts)[:-1])]
