"""Collectives between GPUs, through CuPy's NCCL. MPI still carries the headers, and NCCL's id."""

import contextlib
import importlib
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
        nccl = self._nccl = load_nccl()
        self._stream = context.stream
        identity = gather_objects(nccl.get_unique_id() if job.rank == 0 else None, "NCCL's id")[0]
        with context.activate():
            self._side_stream = context.xp.cuda.Stream(non_blocking=True)
            try:
                self._communicator = nccl.NcclCommunicator(job.size, identity, job.rank)
            except nccl.NcclError as error:
                raise RuntimeError(
                    f"NCCL could not start on {context.place} ({error}). Each rank needs a GPU of its own, "
                    "as in CUDAPlace(distributed.ParallelEnv().device_id)"
                ) from None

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
            self._side_stream.wait_event(self._stream.record())
            self._nccl.groupStart()
            try:
                yield
            finally:
                self._nccl.groupEnd()

    def _mark(self) -> Callable[[], None]:
        done = self._side_stream.record()

        def rejoin() -> None:
            self._stream.wait_event(done)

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
