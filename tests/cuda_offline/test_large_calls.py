"""Matmuls and convolutions beyond the sizes that cuBLAS and cuDNN take."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.ir.calls import Conv, ConvDirection
from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.gpu import cudnn, fallbacks, libraries
from oarlock.kernels.gpu.loop_nest import NestKernel
from oarlock.nn import functional
from support.emulated_gpu.emulated_libraries import Emulation
from support.op_table import windows


@pytest.fixture
def limit(monkeypatch):
    """Makes a C int end at that number, for the back end and the emulated libraries. Lists their calls."""

    def lower(largest):
        monkeypatch.setattr(libraries, "LARGEST_INT", largest)
        monkeypatch.setattr(Emulation, "largest_int", largest)
        calls = []
        for name in ("cudnnConvolution", "cublasGemmStridedBatchedEx"):
            real = getattr(Emulation, name)
            monkeypatch.setattr(Emulation, name, lambda *given, real=real: calls.append(1) or real(*given))
        return calls

    return lower


def whole_numbers(shape, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype("float64")


def slopes(function, array):
    """The gradient of a linear function, one element at a time."""
    units = np.eye(array.size).reshape(-1, *array.shape)
    return np.reshape([function(unit) for unit in units], array.shape)


def check_convolution(executor, image_shape, filter_shape, dtype="float32", **options):
    """With both gradients, over enough runs to replay a graph. The sums are small, so they are exact."""
    image, weight = whole_numbers(image_shape, 0), whole_numbers(filter_shape, 1)
    expected = windows.conv2d(image, weight, **options)
    seed = whole_numbers(expected.shape, 2)
    wanted = [
        expected,
        slopes(lambda unit: (windows.conv2d(unit, weight, **options) * seed).sum(), image),
        slopes(lambda unit: (windows.conv2d(image, unit, **options) * seed).sum(), weight),
    ]
    arrays = {"x": image.astype(dtype), "w": weight.astype(dtype), "seed": seed.astype(dtype)}
    x, w, weights = (static.data(name, each.shape, dtype) for name, each in arrays.items())
    x.stop_gradient = w.stop_gradient = False
    result = functional.conv2d(x, w, **options)
    fetches = [result, *static.gradients([result], [x, w], [weights])]
    for _ in range(3):
        for value, each in zip(executor.run(feed=arrays, fetch_list=fetches), wanted, strict=True):
            np.testing.assert_array_equal(value, each.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_batch_with_too_many_elements_goes_to_cudnn_in_parts(executor, limit, dtype):
    calls = limit(2 * 4 * 5 * 4)
    check_convolution(executor, (5, 2, 5, 4), (4, 1, 3, 3), dtype, padding=1, groups=2)
    # Three convolutions of three parts each, issued once as they are and once into the graph.
    assert len(calls) == 3 * 3 * 2


@pytest.mark.parametrize(
    ("filter_shape", "dtype", "options"),
    [
        ((3, 4, 3, 2), "float32", {"padding": [1, 2]}),
        ((6, 2, 2, 3), "float32", {"stride": [2, 3], "dilation": [2, 1], "padding": [2, 1], "groups": 2}),
        ((36, 4, 1, 2), "float16", {"stride": 2, "padding": [0, 1, 2, 0]}),
        ((4, 1, 3, 3), "bfloat16", {"groups": 4}),
    ],
)
def test_an_image_with_too_many_elements_goes_to_a_generated_kernel(
    executor, limit, filter_shape, dtype, options
):
    calls = limit(100)
    check_convolution(executor, (2, 4, 6, 5), filter_shape, dtype, **options)
    assert not calls


def test_a_stride_beyond_a_c_int_does_not_wrap(executor):
    x, w = static.data("x", [1, 1, 3, 3]), static.data("w", [1, 1, 2, 2])
    feed = {"x": np.arange(9, dtype="float32").reshape(1, 1, 3, 3), "w": np.ones((1, 1, 2, 2), "float32")}
    (value,) = executor.run(feed=feed, fetch_list=[functional.conv2d(x, w, stride=[2**32 + 1, 1])])
    assert value.tolist() == [[[[8, 12]]]]


def test_a_convolution_that_cudnn_has_no_algorithm_for(executor, monkeypatch):
    monkeypatch.setattr(Emulation, "cudnnGetConvolutionAlgorithm_v7", lambda *arguments: None)
    check_convolution(executor, (1, 2, 3, 3), (2, 2, 2, 2))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_a_matmul_with_too_long_a_side_goes_to_a_generated_kernel(executor, limit, dtype):
    calls, feed, fetches, wanted = limit(100), {}, [], []
    shapes = [((101, 3), (3, 2)), ((2, 3), (3, 101)), ((5000,), (5000,)), ((101, 2, 3), (101, 3, 2))]
    for number, pair in enumerate(shapes):
        left, right = (whole_numbers(shape, number + side) for side, shape in enumerate(pair))
        feed |= {f"x{number}": left.astype(dtype), f"y{number}": right.T.astype(dtype)}
        x, y = static.data(f"x{number}", left.shape, dtype), static.data(f"y{number}", right.T.shape, dtype)
        fetches.append(x @ y.T)
        wanted.append((left @ right).astype(dtype))
    for _ in range(3):
        np.testing.assert_equal(executor.run(feed=feed, fetch_list=fetches), wanted)
    assert not calls


def same_convolution(images):
    image, filter = [Buffer(shape, FLOAT32).whole() for shape in (images, (64, 3, 3, 64))]
    attributes = {"strides": (1, 1), "paddings": (1, 1), "dilations": (1, 1), "groups": 1}
    return Conv(
        result=Buffer(images, FLOAT32),
        accumulator=FLOAT32,
        direction=ConvDirection.FORWARD,
        first=image,
        second=filter,
        **attributes,
    )


def test_the_real_cudnn_takes_the_parts_of_a_batch_of_two_to_the_31_elements(place, monkeypatch):
    gpu, parts = oarlock.DeviceContextPool.instance().get(place), []
    monkeypatch.setattr(cudnn, "_MOST_TIMED_BYTES", 0)
    monkeypatch.setattr(
        Emulation,
        "cudnnConvolution",
        lambda _, direction, handle, alpha, image, at, *rest: parts.append((at, image.shape[0], rest[-1])),
    )
    cudnn.CudnnConv(gpu, same_convolution((128, 512, 512, 64)), SizeValues({})).launch(gpu.stream, 0, 0, 0, 0)
    assert parts == [(0, 120, 0), (120 * 2**26, 8, 120 * 2**26)]


def test_the_kernel_for_an_image_of_two_to_the_33_elements_fits_cudas_grid(place):
    gpu, call = oarlock.DeviceContextPool.instance().get(place), same_convolution((1, 2**14, 2**13, 64))
    with pytest.raises(libraries.Unsupported):
        cudnn.CudnnConv(gpu, call, SizeValues({}))
    geometry = NestKernel(fallbacks.convolution_nest(call, SizeValues({})), False).geometry(SizeValues({}))
    blocks, across = geometry.grid[0], geometry.block[0]
    assert blocks < 2**31 and blocks * across * 4 == 2**33
