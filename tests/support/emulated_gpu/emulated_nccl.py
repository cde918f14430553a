"""NCCL over MPI, for ranks on emulated GPUs. As a script, it is such a rank.

A transfer is carried out as late as CUDA would allow: when another stream waits for an event behind it.
"""

import ctypes
import pickle
import sys
from pathlib import Path

import numpy as np

import oarlock
from oarlock.distributed import fleet
from oarlock.kernels.gpu import context, nccl
from oarlock.kernels.gpu.libraries import Library
from oarlock.kernels.simulated.arrays import SimulatedArray
from support.emulated_gpu import emulated_cupy
from support.emulated_gpu.emulated_libraries import Emulation
from support.ranks import cases, healthy

TRAINED = ["sparse_sgd", "sparse_lazy_adam_uneven", "momentum_with_decay_and_global_clip"]
DTYPES = {0: "int8", 1: "uint8", 2: "int32", 4: "int64", 7: "float32", 8: "float64"}
REDUCTIONS = ["SUM", "PROD", "MAX", "MIN"]
CONSTANTS = {
    **{f"NCCL_{name.upper()}": number for number, name in DTYPES.items()},
    **{f"NCCL_{name}": number for number, name in enumerate(REDUCTIONS)},
}


class Stream(emulated_cupy.Stream):
    def __init__(self, non_blocking=False):
        super().__init__(non_blocking)
        self.transfers, self.is_ordered = [], False

    def record(self, event=None):
        event = super().record(event)
        event.transfers, self.is_ordered = list(self.transfers), False
        event.stream = self
        return event

    def wait_event(self, event):
        super().wait_event(event)
        self.is_ordered = True
        for transfer in event.transfers:
            if transfer in event.stream.transfers:
                event.stream.transfers.remove(transfer)
                transfer()


def at(address, count, dtype):
    size = count * np.dtype(DTYPES[dtype]).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), DTYPES[dtype])


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        from mpi4py import MPI

        self._mpi, self._ranks = MPI, MPI.COMM_WORLD.Dup()
        assert (ndev, commId, rank) == (self._ranks.size, b"from rank 0", self._ranks.rank)

    def _queue(self, stream, transfer):
        stream = Stream.by_pointer[stream]
        assert stream is not oarlock.DeviceContextPool.instance().get("gpu").stream
        assert stream.is_ordered, "the transfer does not wait for the work that makes its input"
        assert NCCL.depth == 1
        stream.transfers.append(transfer)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        given, result = at(sendbuf, count, datatype), at(recvbuf, count, datatype)
        self._queue(stream, lambda: self._ranks.Allreduce(given, result, getattr(self._mpi, REDUCTIONS[op])))

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        def transfer():
            result = at(recvbuff, count, datatype)
            if self._ranks.rank == root:
                result[:] = at(sendbuff, count, datatype)
            self._ranks.Bcast(result, root)

        self._queue(stream, transfer)


class NCCL(type("Constants", (), CONSTANTS)):
    NcclCommunicator, NcclError, depth = NcclCommunicator, RuntimeError, 0

    def get_unique_id():
        return f"from rank {fleet.worker_index()}".encode()

    def groupStart():
        NCCL.depth += 1

    def groupEnd():
        NCCL.depth -= 1


def main(folder):
    gpu, libraries = oarlock.CUDAPlace(0), Emulation(Stream.by_pointer)
    cupy = emulated_cupy.EmulatedCuPy(gpu)
    cupy.cuda.Stream, cupy.cuda.Module.is_mirrored = Stream, fleet.worker_index() == 1
    context.load_cupy, nccl.load_nccl = lambda device_id: cupy, lambda: NCCL
    SimulatedArray.data = property(emulated_cupy.pointer)
    Library.status = lambda *arguments: libraries.status(*arguments)
    found = {name: cases.trained(name, gpu) for name in TRAINED}
    found["collectives"] = healthy.collectives(gpu, "reference")
    (folder / f"rank-{fleet.worker_index()}").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
