"""Collectives between GPUs, through CuPy's NCCL. MPI still carries the headers, and NCCL's id."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.ops.collectives import Label
from oarlock.kernels.collectives.job import Job
from oarlock.kernels.collectives.transport import Pairs, Transport, gather_objects, row_bytes
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.gpu.context import GPUContext


def load_nccl() -> Any:
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise RuntimeError(
            "training on several GPUs needs NCCL; install nvidia-nccl-cu13, or nvidia-nccl-cu12 for CUDA 12"
        )
    return nccl


class NCCLTransport(Transport):
    """Transfers go to a stream of their own, so the context's stream computes meanwhile.

    CuPy's pool knows only of the context's stream, so the arrays are held until that has rejoined.
    """

    def __init__(self, job: Job, context: DeviceContext) -> None:
        assert isinstance(context, GPUContext)
        super().__init__(job, context)
        self._nccl, self._gpu, self._stream = load_nccl(), context, context.stream
        # The number and the end event of the latest transfer, and of the latest that the stream waits for.
        self._latest: tuple[int, Any] = (0, None)
        self._awaited: tuple[int, Any] = (0, None)
        identity = gather_objects(self._nccl.get_unique_id() if job.rank == 0 else None, "NCCL's id")[0]
        job.run("NCCL's start-up", lambda _: self._connect(identity))
        job.on_timeout.append(self._cancel)

    def _connect(self, identity: Any) -> list[Any]:
        is_over = threading.Event()
        self.job.watch(lambda: True, is_over.is_set)
        try:
            with self.context.activate():
                self._side_stream = self.context.xp.cuda.Stream(non_blocking=True)
                self._communicator = self._nccl.NcclCommunicator(self.job.size, identity, self.job.rank)
        except self._nccl.NcclError as error:
            raise RuntimeError(
                f"NCCL could not start on {self.context.place} ({error}). Each rank needs a GPU of its own, "
                "as in CUDAPlace(distributed.ParallelEnv().device_id)"
            ) from None
        finally:
            is_over.set()
        return []

    def _cancel(self) -> None:
        """Stops the transfers under way, unless work that is already queued would then read their results."""
        if (end := self._awaited[1]) is None or self._has_happened(end):
            with self._gpu.on_device():
                self._communicator.abort()

    def _has_happened(self, event: Any) -> bool:
        with self._gpu.on_device():
            return bool(event.done)

    def gather_sparse(self, values_and_rows: Sequence[Array], label: Label) -> list[Array]:
        """A GPU adds repeated rows in no fixed order, so the ranks' tables would drift apart.

        Rank 0 therefore moves each row's sum to its first listing, leaves zeros in the others, and sends it.
        """
        values, rows = super().gather_sparse(values_and_rows, label)
        if self.job.rank == 0 and values.size:
            xp, dtype = self.context.xp, values.dtype
            with self.context.activate():
                _, first, inverse = xp.unique(rows, return_index=True, return_inverse=True)
                sums = xp.zeros(values.shape, FLOAT32 if dtype in HALVES else dtype)
                xp.add.at(sums, first[inverse], values.astype(sums.dtype, copy=False))
                values = sums.astype(dtype, copy=False)
        return [*self.broadcast([values], 0, label[:1]), rows]

    @contextlib.contextmanager
    def _group(self) -> Iterator[None]:
        """The calls inside become one launch, which follows the work that is queued so far."""
        with self.context.activate():
            start, ends = self._stream.record(), list[Any]()
            # NCCL may block in groupEnd while it connects to the other ranks, so the watch begins first.
            self.job.watch(lambda: self._has_happened(start), lambda: any(map(self._has_happened, ends)))
            try:
                self._side_stream.wait_event(start)
                self._nccl.groupStart()
                try:
                    yield
                finally:
                    self._nccl.groupEnd()
            finally:
                ends.append(self._side_stream.record())
            self._latest = (self._latest[0] + 1, ends[0])

    def _mark(self) -> Callable[[], None]:
        number, end = self._latest

        def rejoin() -> None:
            self._stream.wait_event(end)
            if number > self._awaited[0]:
                self._awaited = (number, end)

        return rejoin

    def _reduce(self, pairs: Pairs, reduction: str) -> list[Any]:
        operation, stream = getattr(self._nccl, f"NCCL_{reduction.upper()}"), self._side_stream.ptr
        with self._group():
            for given, result in pairs:
                dtype = getattr(self._nccl, f"NCCL_{given.dtype.name.upper()}")
                self._communicator.allReduce(
                    given.data.ptr, result.data.ptr, given.size, dtype, operation, stream
                )
        return []

    def _send_bytes(self, given: int, result: int, count: int, source: int) -> None:
        if count:
            self._communicator.broadcast(
                given, result, count, self._nccl.NCCL_UINT8, source, self._side_stream.ptr
            )

    def _broadcast(self, pairs: Pairs, source: int) -> list[Any]:
        with self._group():
            for given, result in pairs:
                self._send_bytes(given.data.ptr, result.data.ptr, given.nbytes, source)
        return []

    def _gather(self, pairs: Pairs, counts: list[int]) -> list[Any]:
        """NCCL's own gather takes only equal counts, so each rank broadcasts its part."""
        with self._group():
            for given, result in pairs:
                address = result.data.ptr
                for source, count in enumerate(counts):
                    self._send_bytes(given.data.ptr, address, count * row_bytes(given), source)
                    address += count * row_bytes(given)
        return []
