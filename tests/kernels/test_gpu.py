"""What only a real GPU can show. Without one these tests skip."""

import sys
import threading

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.gpu.devices import device_count

pytestmark = pytest.mark.parametrize("place", ["gpu"], indirect=True)


@pytest.fixture
def cupy(place):
    return sys.modules["cupy"]


@pytest.fixture
def context(place):
    return oarlock.DeviceContextPool.instance().get(place)


def copies(context):
    return context.copies.to_device, context.copies.to_host


def test_cupy_arrays_come_and_go_without_a_copy(executor, cupy, context):
    result = static.data("x", [None, 5]) * 2
    values = cupy.arange(41, dtype="float32")
    before = copies(context)
    # The second is not aligned for wide loads, and the third is not contiguous.
    for fed in (values[:40].reshape(8, 5), values[1:].reshape(8, 5), values[:40].reshape(5, 8).T):
        (tensor,) = executor.run(feed={"x": fed}, fetch_list=[result], return_numpy=False)
        assert tensor.place == executor.place
        cupy.testing.assert_array_equal(cupy.from_dlpack(tensor), fed * 2)
    assert copies(context) == before


def test_a_dlpack_tensor_is_fed_without_a_copy(executor, cupy, context):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    result = static.data("x", [None]) + 1
    before = copies(context)
    (value,) = executor.run(feed={"x": Foreign(cupy.ones(3, "float32"))}, fetch_list=[result])
    assert value.tolist() == [2, 2, 2]
    assert copies(context) == (before[0], before[1] + 1)


def test_a_device_feed_is_checked_like_any_other(executor, cupy):
    result = static.data("x", [None, 2]) + 1
    for fed, message in ((cupy.ones((3, 2)), "dtype float64"), (cupy.ones(3, "float32"), r"shape \[3\]")):
        with pytest.raises(ValueError, match=message):
            executor.run(feed={"x": fed}, fetch_list=[result])


class Gate:
    """Holds up a stream until it is opened, so that a test can see what does not wait for the stream."""

    def __init__(self, stream):
        self._open = threading.Event()
        stream.launch_host_func(lambda _: self._open.wait(20), None)

    def open(self):
        self._open.set()


def test_a_training_step_does_not_wait_for_the_device(place, context):
    loss = oarlock.nn.functional.cross_entropy(
        static.nn.fc(static.data("x", [None, 8]), 4), static.data("label", [None], "int64")
    )
    oarlock.optimizer.Adam().minimize(loss)
    executor, feed = static.Executor(place), {"x": np.ones((5, 8), "float32"), "label": np.arange(5) % 4}
    executor.run(static.default_startup_program())
    # Growing a memory pool may wait, so this first fills them for three steps in flight.
    for waits in (True, False):
        for _ in range(3):
            executor.run(feed=feed, fetch_list=[loss], return_numpy=False)
        gate = Gate(context.stream)
        losses = [executor.run(feed=feed, fetch_list=[loss], return_numpy=False)[0] for _ in range(3)]
        assert waits or not context.stream.done
        gate.open()
        assert np.array(losses[0]) > np.array(losses[1]) > np.array(losses[2])
        del losses


def test_the_callers_own_stream_is_ordered_with_ours(place, cupy):
    result, executor = static.data("x", [None]) * 2, static.Executor(place)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        fed = cupy.zeros(1000, "float32")
        for value in range(1, 5):
            gate = Gate(stream) if value > 2 else None
            fed += 1
            (tensor,) = executor.run(feed={"x": fed}, fetch_list=[result], return_numpy=False)
            doubled = tensor.array + 0
            if gate:
                gate.open()
            assert doubled.get().tolist() == [2 * value] * 1000


def test_running_out_of_memory_names_the_op_and_the_size(executor):
    size = static.data("size", [], "int64")
    result = oarlock.tanh(oarlock.ones([size, 1024]))
    with pytest.raises(
        MemoryError, match=r"(?s)(tanh|fill_constant): .*4,398,046,511,104 bytes.*test_gpu.py"
    ):
        executor.run(feed={"size": 2**30}, fetch_list=[result])
    np.testing.assert_allclose(executor.run(feed={"size": 2}, fetch_list=[result])[0], np.tanh(1), rtol=1e-6)


@pytest.mark.parametrize("op", ["matmul", "conv2d"])
def test_float32_is_rounded_to_tf32_only_if_allowed(place, context, cupy, monkeypatch, op):
    if int(context.device.compute_capability) < 80:
        pytest.skip("this GPU has no TF32")
    left, right = np.random.default_rng(0).normal(size=(2, 512, 512)).astype("float32")
    x, y = static.data("x", [512, 512]), static.data("y", [512, 512])
    if op == "matmul":
        result = x @ y.T
    else:
        image = x.reshape([2, 16, 16, 512])
        result = oarlock.nn.functional.conv2d(image, y.reshape([512, 512, 1, 1]), data_format="NHWC").reshape(
            [512, 512]
        )
    exact, executor = left.astype("float64") @ right.T, static.Executor(place)
    for allowed in (False, False, True, True, False):
        monkeypatch.setattr(context, "allow_tf32", allowed)
        (value,) = executor.run(feed={"x": left, "y": right}, fetch_list=[result])
        assert (np.linalg.norm(value - exact) / np.linalg.norm(exact) > 1e-5) == allowed


def test_more_than_two_to_the_31_elements(place, cupy, context):
    count = 2**31 + 1029
    if context.device.mem_info[0] < 8 * count:
        pytest.skip("this GPU has too little memory")
    x = static.data("x", [None], "int8")
    fed = cupy.ones(count, "int8")
    fed[-2] = 7
    results = static.Executor(place).run(
        feed={"x": fed}, fetch_list=[x + 1, x.sum(), x.argmax()], return_numpy=False
    )
    assert results[0].array[-3:].tolist() == [2, 8, 2]
    assert [np.array(each).item() for each in results[1:]] == [count + 6, count - 2]


def test_a_device_that_does_not_exist(place):
    with pytest.raises(RuntimeError, match=f"there is no GPU 99: this machine has {device_count()}"):
        static.Executor(oarlock.CUDAPlace(99))
