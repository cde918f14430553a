"""The choice among cuDNN's algorithms. The emulated library refuses those that are not exact."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.gpu import cudnn
from oarlock.nn import functional
from support.emulated_gpu import emulated_cupy
from support.emulated_gpu.emulated_libraries import Emulation
from support.op_table import windows


@pytest.mark.parametrize(("seconds", "chosen"), [({1: 1.0, 0: 0.5}, 0), ({1: 1.0, 0: 0.95}, 1)])
def test_the_quickest_algorithm_is_found_once_for_similar_sizes(place, monkeypatch, seconds, chosen):
    launched, convolve = [], Emulation.cudnnConvolution
    monkeypatch.setattr(cudnn, "_LEAST_TIMED", 2000)
    monkeypatch.setattr(Emulation, "cudnnConvolution", lambda *x: launched.append(x[9]) or convolve(*x))
    monkeypatch.setattr(emulated_cupy, "clock", lambda: sum(seconds[each] for each in launched))
    oarlock.DeviceContextPool.instance().get(place).resource(cudnn._no_choices).clear()
    weight = np.random.default_rng(0).integers(-2, 3, (4, 2, 3, 3)).astype("float32")
    result = functional.conv2d(static.data("x", [1, 2, 8, None]), static.data("w", weight.shape))
    executor = static.Executor(place)

    def launches(width):
        image, before = np.arange(16 * width, dtype="float32").reshape(1, 2, 8, width), len(launched)
        (value,) = executor.run(feed={"x": image, "w": weight}, fetch_list=[result])
        np.testing.assert_array_equal(value, windows.conv2d(image, weight))
        return launched[before:]

    assert launches(4) == [1], "it is too small to time"
    assert launches(12) == [1] * 4 + [0] * 4 + [chosen]
    assert launches(15) == [chosen]
