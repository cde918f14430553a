"""An emulated CuPy, cuBLAS, cuDNN and NCCL, over which the real GPU back end runs with no GPU."""

import contextlib

import pytest

import oarlock
from oarlock.kernels.gpu import context
from oarlock.kernels.gpu.libraries import Library
from oarlock.kernels.simulated import arrays
from support.emulated_gpu.emulated_cupy import EmulatedCuPy, Stream, pointer
from support.emulated_gpu.emulated_libraries import Emulation
from support.emulated_gpu.work_queue import QUEUE


@contextlib.contextmanager
def emulating_gpu_0():
    """Replaces the device context of `CUDAPlace(0)` with an emulated one, and yields that place."""
    gpu, pool = oarlock.CUDAPlace(0), oarlock.DeviceContextPool.instance()
    libraries = Emulation(Stream.by_pointer)
    on_device = arrays._on_device

    def in_stream_order(*arguments, **options):
        """The array functions are NumPy's, which run at once."""
        QUEUE.finish()
        return on_device(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context, "load_cupy", lambda device_id: EmulatedCuPy(gpu))
        patch.setattr(arrays, "_on_device", in_stream_order)
        patch.setattr(arrays.SimulatedArray, "data", property(pointer), raising=False)
        patch.setattr(Library, "status", lambda *arguments: libraries.status(*arguments))
        real = pool.pop(gpu, None)
        pool.get(gpu)
        yield gpu
        del pool[gpu]
        pool.update({gpu: real} if real else {})
