"""NCCL over MPI, for ranks on emulated GPUs. As a script, it is such a rank.

A transfer is carried out as late as CUDA would allow: when another stream waits for an event behind it.
"""

import ctypes
import pickle
import sys
import time
from pathlib import Path

import numpy as np

import oarlock
from oarlock.distributed import fleet
from oarlock.kernels.collectives.membership import current_job
from oarlock.kernels.collectives.transport import transport_of
from oarlock.kernels.gpu import context, nccl
from oarlock.kernels.gpu.libraries import Library
from oarlock.kernels.simulated.arrays import SimulatedArray
from support.emulated_gpu import emulated_cupy, work_queue
from support.emulated_gpu.emulated_libraries import Emulation
from support.ranks import cases, faults, healthy

TRAINED = ["sparse_sgd", "sparse_lazy_adam_uneven", "momentum_with_decay_and_global_clip"]
DTYPES = {0: "int8", 1: "uint8", 2: "int32", 4: "int64", 7: "float32", 8: "float64"}
REDUCTIONS = ["SUM", "PROD", "MAX", "MIN"]
CONSTANTS = {
    **{f"NCCL_{name.upper()}": number for number, name in DTYPES.items()},
    **{f"NCCL_{name}": number for number, name in enumerate(REDUCTIONS)},
}


class Event(emulated_cupy.Event):
    @property
    def done(self):
        emulated_cupy.DEVICES.use()
        return not (self.is_stalled or any(each in self.stream.transfers for each in self.transfers))


class Stream(emulated_cupy.Stream):
    # A stalled stream is busy for good, so nothing that is queued on it from then on happens.
    is_stalled = False

    def __init__(self, non_blocking=False):
        super().__init__(non_blocking)
        self.transfers, self.is_ordered = [], False

    def record(self, event=None):
        event = super().record(event or Event())
        event.transfers, self.is_ordered = list(self.transfers), False
        event.stream, event.is_stalled = self, self.is_stalled
        return event

    def wait_event(self, event):
        super().wait_event(event)
        self.is_ordered = True
        self.is_stalled |= event.is_stalled
        for transfer in event.transfers:
            if transfer in event.stream.transfers:
                # The host would really block later, in its next call that waits for the device.
                while event.is_stalled:
                    time.sleep(1)
                transfer()
                event.stream.transfers.remove(transfer)


def at(address, count, dtype):
    size = count * np.dtype(DTYPES[dtype]).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), DTYPES[dtype])


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        from mpi4py import MPI

        self._mpi, self._ranks = MPI, MPI.COMM_WORLD.Dup()
        self._stream, self.is_aborted = None, False
        assert (ndev, commId, rank) == (self._ranks.size, b"from rank 0", self._ranks.rank)

    def _queue(self, stream, transfer):
        stream = self._stream = Stream.by_pointer[stream]
        assert not self.is_aborted
        assert stream is not oarlock.DeviceContextPool.instance().get("gpu").stream
        assert stream.is_ordered, "the transfer does not wait for the work that makes its input"
        assert NCCL.depth == 1
        stream.transfers.append(transfer)

    def abort(self):
        self.is_aborted = True
        self._stream.transfers.clear()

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
    # The transfers and the array functions here read memory at once.
    work_queue.MOST_QUEUED = 0
    Library.status = lambda *arguments: libraries.status(*arguments)
    found = {name: cases.trained(name, gpu) for name in TRAINED}
    found["collectives"] = healthy.collectives(gpu, "reference")
    (folder / f"rank-{fleet.worker_index()}").write_bytes(pickle.dumps(found))
    get_stuck(gpu)


def get_stuck(gpu):
    """First rank 1's script is stuck, which raises. Then its GPU is, which ends the job."""
    with cases.fresh():
        print(faults.stuck_in_training(faults.trainer_of(cases.linear(), gpu)), flush=True)
    gpu_context = oarlock.DeviceContextPool.instance().get("gpu")
    assert transport_of(gpu_context)._communicator.is_aborted
    assert current_job()._watchdog.oldest_transfer() is None
    faults.new_job()
    with cases.fresh():
        step = faults.trainer_of(cases.linear(), gpu)
        step()
        gpu_context.stream.is_stalled = fleet.worker_index() == 1
        # The timeout is short only once both ranks have issued the transfer, so that neither is merely late.
        finish = transport_of(gpu_context)._finish

        def finish_in_haste(started):
            if "all_reduce_start" in started.collective.title:
                current_job()._watchdog.seconds = 0.05
            finish(started)

        transport_of(gpu_context)._finish = finish_in_haste
        step()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
