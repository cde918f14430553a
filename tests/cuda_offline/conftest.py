"""Runs the real GPU context, compiler and executable over an emulated CuPy, cuBLAS and cuDNN."""

import pytest

import oarlock
from cuda_offline.emulated_cupy import EmulatedCuPy, Stream, pointer
from cuda_offline.emulated_libraries import Emulation
from oarlock.kernels.gpu import context
from oarlock.kernels.gpu.libraries import Library
from oarlock.kernels.simulated.arrays import SimulatedArray


@pytest.fixture(scope="package")
def place():
    gpu, pool, libraries = (
        oarlock.CUDAPlace(0),
        oarlock.DeviceContextPool.instance(),
        Emulation(Stream.by_pointer),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context, "load_cupy", lambda device_id: EmulatedCuPy(gpu))
        patch.setattr(SimulatedArray, "data", property(pointer), raising=False)
        patch.setattr(Library, "status", lambda *arguments: libraries.status(*arguments))
        real = pool.pop(gpu, None)
        pool.get(gpu)
        yield gpu
        del pool[gpu]
        pool.update({gpu: real} if real else {})


@pytest.fixture
def mode():
    return "compiled"
