"""CUDA does not survive a fork, so a child is refused before it calls CUDA at all."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.gpu import devices
from support.concurrency import in_child

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def is_refused(use):
    try:
        use()
    except RuntimeError as error:
        return "forked" in str(error) and "'spawn'" in str(error)
    return False


def test_a_child_is_refused_the_gpu_and_keeps_the_cpu(executor, place):
    y, feed = static.data("x", [2]) * 2, {"x": np.float32([1, 2])}
    (on_device,) = executor.run(feed=feed, fetch_list=[y], return_numpy=False)
    uses = [
        lambda: executor.run(feed=feed, fetch_list=[y]),
        lambda: static.Executor(place, "reference").run(feed=feed, fetch_list=[y]),
        lambda: on_device.set([3, 4]),
        on_device.numpy,
        oarlock.DeviceContextPool.instance().get(place).wait,
    ]

    def child():
        return [*map(is_refused, uses)], static.Executor("cpu").run(feed=feed, fetch_list=[y])[0].tolist()

    assert in_child(child) == ([True] * 5, [2, 4])
    assert uses[0]()[0].tolist() == on_device.numpy().tolist() == [2, 4]


def test_counting_the_devices_starts_cuda_too(monkeypatch):
    runtime = SimpleNamespace(getDeviceCount=lambda: 1)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setattr(devices, "_owner", [])
    assert in_child(devices.device_count) == 1
    assert devices.device_count() == 1
    assert in_child(lambda: is_refused(lambda: devices.load_cupy(0)))
