"""Device contexts, their pool and the kernel registry."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from oarlock import DeviceContextPool, static
from oarlock.graph.dtypes import FLOAT32, INT8
from oarlock.graph.meta import KernelKey
from oarlock.kernels.gpu.devices import load_cupy
from oarlock.kernels.registry import find_kernel, register_kernel


def test_equal_places_are_one_place():
    place = oarlock.CUDAPlace(1)
    assert (
        place is oarlock.CUDAPlace(np.int64(1)) is copy.deepcopy(place) is pickle.loads(pickle.dumps(place))
    )
    assert len({place, oarlock.CUDAPlace(0), oarlock.SimulatedPlace(1), oarlock.CPUPlace()}) == 4


def test_the_pool_has_one_context_for_each_place():
    context = DeviceContextPool.instance().get(oarlock.CPUPlace())
    assert isinstance(context, oarlock.CPUContext) and isinstance(context, oarlock.DeviceContext)
    assert context is DeviceContextPool.instance().get("cpu")
    assert context.place == oarlock.CPUPlace()


def test_threads_that_race_for_a_new_context_get_the_same_one():
    pool, start = DeviceContextPool(), threading.Barrier(8)
    assert not pool

    def get_all(_):
        start.wait()
        return [pool.get(oarlock.SimulatedPlace(number)) for number in range(50)]

    with ThreadPoolExecutor(8) as threads:
        first, *others = threads.map(get_all, range(8))
    assert all(contexts == first for contexts in others) and len(set(first)) == 50


def test_a_context_allocates_on_its_place_and_on_the_host(place):
    context = DeviceContextPool.instance().get(place)
    array, host = context.allocate((2, 3), FLOAT32), context.allocate_host((2, 3), FLOAT32)
    assert context.adopt(array) is array and (array.shape, array.dtype) == ((2, 3), FLOAT32)
    host[...] = [[1, 2, 3], [4, 5, 6]]
    uploaded = context.to_device(host)
    host[...] = 0
    context.wait()
    assert context.to_host(uploaded).tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_seed_restarts_the_contexts_generator(place):
    generator = DeviceContextPool.instance().get(place).generator
    draws = []
    for seed in (1, 1, 2):
        oarlock.seed(seed)
        draws.append((generator.next_key(), generator.next_key()))
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


def test_a_warm_step_does_not_use_the_pool(executor, monkeypatch):
    loss = static.nn.fc(static.data("x", [None, 3]), 2).mean()
    oarlock.optimizer.Adam().minimize(loss)
    executor.run(static.default_startup_program())
    feed = {"x": np.ones((4, 3), "float32")}
    (first,) = executor.run(feed=feed, fetch_list=[loss])
    monkeypatch.setattr(DeviceContextPool, "get", None)
    assert executor.run(feed=feed, fetch_list=[loss])[0] < first


def test_reference_kernels_allocate_through_their_context(monkeypatch):
    context, allocated = DeviceContextPool.instance().get("cpu"), []
    monkeypatch.setattr(context, "allocate", lambda *spec: allocated.append(np.empty(*spec)) or allocated[-1])
    result = oarlock.exp(static.data("x", [3]))
    (value,) = static.Executor("cpu", mode="reference").run(feed={"x": [0, 0, 0]}, fetch_list=[result])
    assert value is allocated[-1]


def test_kernels_are_found_by_op_backend_layout_and_dtype():
    key = find_kernel("matmul", KernelKey("gpu", "NCHW", FLOAT32))
    assert key == KernelKey("gpu", "any", FLOAT32)
    assert find_kernel("conv2d", KernelKey("cpu", "NCHW", FLOAT32)).layout == "NHWC"
    assert find_kernel("matmul", KernelKey("cpu", "any", INT8)) is None
    with pytest.raises(ValueError, match="already has a kernel for cpu float32"):
        register_kernel("matmul", "cpu", [FLOAT32])(print)


def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"needs CuPy.*\[cuda12\] or \[cuda13\]"):
        load_cupy(0)
