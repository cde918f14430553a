"""What lowerings do for a GPU's sake: they align matrices, and store no wide copy of a 16-bit result."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.ir.calls import Matmul
from oarlock.nn import functional


def kernels_of(fetches):
    """Those on the device. Before them, the host may round the feeds."""
    plan = static.plan(static.default_main_program(), "gpu", fetches, precision="bfloat16")
    (segment,) = (each for each in plan.segments if not each.place.is_host)
    return segment.general().main.kernels


@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_matrices_of_16_bits_get_rows_of_a_multiple_of_16_bytes(place, is_transposed):
    random = np.random.default_rng(0)
    # Such small integers are exact in bfloat16, and their sums in float32.
    x, weight, grad = (
        random.integers(-3, 4, shape).astype("float32") for shape in [(5, 257), (257, 259), (5, 259)]
    )
    feed = {"x": x, "weight": weight.T.copy() if is_transposed else weight, "grad": grad}
    inputs = [
        static.data(name, each.shape if name == "weight" else [None, each.shape[1]])
        for name, each in feed.items()
    ]
    inputs[0].stop_gradient = inputs[1].stop_gradient = False
    result = oarlock.matmul(*inputs[:2], transpose_y=is_transposed)
    fetches = [result, *static.gradients([result], inputs[:2], [inputs[2]])]

    kernels = kernels_of(fetches)
    calls = [each.call for each in kernels if isinstance(each.call, Matmul)]
    matrices = [matrix for call in calls for matrix in (*call.operands, call.result.whole())]
    assert len(calls) == 3 and all(max(each.strides) % 8 == 0 for each in matrices)
    # Each of the three tensors is extended once, though two matmuls read it.
    assert len({operand.buffer for call in calls for operand in call.operands}) == 3

    found = static.Executor(place, precision="bfloat16").run(feed=feed, fetch_list=fetches)
    expected = [x @ weight, grad @ weight.T, grad.T @ x if is_transposed else x.T @ grad]
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(each, wanted, strict=True)


def test_batch_norm_reads_a_16_bit_convolution_twice_and_keeps_a_large_mean_apart(place):
    random = np.random.default_rng(0)
    feed = {
        "x": (200 + random.integers(-3, 4, (2, 5, 6, 8))).astype("float32"),
        "filter": np.eye(8, dtype="float32")[:, :, None, None],
    }
    x, filter = (static.data(name, each.shape) for name, each in feed.items())
    convolved = functional.conv2d(x, filter, data_format="NHWC")
    result = oarlock.nn.BatchNorm2D(8, data_format="NHWC")(convolved)

    kernels = kernels_of([result])
    (sums,) = (each.call.result for each in kernels if each.call)
    assert sum(sums in each.reads for each in kernels) == 2
    assert (
        sum(
            buffer.dtype == "float32" and np.prod(buffer.shape) == 480
            for each in kernels
            for buffer in each.writes
        )
        == 1
    )

    executor = static.Executor(place, precision="bfloat16")
    executor.run(static.default_startup_program())
    (found,) = executor.run(feed=feed, fetch_list=[result])
    exact = feed["x"].astype("float64")
    expected = (exact - exact.mean((0, 1, 2))) / np.sqrt(exact.var((0, 1, 2)) + 1e-5)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_cast_to_16_bits_fuses_with_its_producer_across_a_reshape():
    x, weight = static.data("x", [8, 16]), static.data("weight", [16, 16])
    result = oarlock.tanh(x).reshape([-1, 4, 16]) @ weight
    assert ["tanh", "cast"] in [each.ops for each in kernels_of([result])]
