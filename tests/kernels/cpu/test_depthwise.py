"""The depthwise kernels, against sums over the windows in NumPy. Guard pages check the bounds."""

import contextlib
import itertools
import os

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.cpu.library.depthwise.binding import DepthwiseKernel
from oarlock.nn import functional
from support.guarded_memory import SHAPES, guard_pages, vectors_like

# Channels, the kernel's size, strides, paddings (top, bottom, left, right) and dilations.
CASES = [
    (40, (3, 3), (1, 1), (1, 1, 1, 1), (1, 1)),
    (19, (3, 3), (2, 2), (1, 1, 1, 1), (1, 1)),
    (300, (5, 5), (2, 2), (2, 1, 2, 3), (1, 1)),
    (3, (2, 3), (3, 2), (0, 4, 5, 0), (2, 2)),
    (2, (1, 2), (2, 5), (0, 0, 3, 0), (1, 3)),
    (17, (2, 34), (1, 1), (1, 0, 33, 2), (1, 1)),
]


def windows(x, filter, grad, strides, paddings, dilations):
    """The output and the two gradients. `grad` is a function of the output's shape."""
    (top, bottom, left, right), size = paddings, filter.shape[2:]
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), (top, bottom), (left, right)])
    sides = list(zip(padded.shape[2:], size, strides, dilations, strict=True))
    counts = [
        (extent - (length - 1) * dilation - 1) // stride + 1 for extent, length, stride, dilation in sides
    ]
    slopes = grad((*x.shape[:2], *counts))
    output, of_padded, of_filter = np.zeros(slopes.shape), np.zeros(padded.shape), np.zeros(filter.shape)
    for offsets in itertools.product(*map(range, size)):
        under = zip(offsets, counts, strides, dilations, strict=True)
        met = (..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in under))
        weights = filter[:, 0, *offsets, None, None]
        output += padded[met] * weights
        of_padded[met] += slopes * weights
        of_filter[:, 0, *offsets] = (padded[met] * slopes).sum((0, 2, 3))
    return slopes, [output, of_padded[..., top:, left:][..., : x.shape[2], : x.shape[3]], of_filter]


def integers(shape):
    """Every order of summing these gives the same bits."""
    return np.random.default_rng(sum(shape)).integers(1, 5, shape).astype("float32")


@pytest.fixture
def launched(thread_setting, monkeypatch):
    """It has an item for each call of a depthwise kernel that has been compiled."""
    oarlock.set_num_threads(3)
    launch, launched = DepthwiseKernel.launch, []
    monkeypatch.setattr(DepthwiseKernel, "launch", lambda *given: launched.append(1) or launch(*given))
    return launched


@pytest.fixture
def check(launched):
    def run(case, images, declared=(None, None), dtype="float32"):
        channels, size, strides, paddings, dilations = case
        x = static.data("x", [None, channels, *declared], dtype)
        filter, grad = (
            static.data("filter", [channels, 1, *size], dtype),
            static.data("grad", [None] * 4, dtype),
        )
        x.stop_gradient = filter.stop_gradient = False
        output = functional.conv2d(x, filter, None, strides, list(paddings), dilations, channels)
        fetches, executor = [output, *static.gradients(output, [x, filter], grad)], static.Executor("cpu")
        for image in images:
            weights = integers(tuple(filter.shape))
            slopes, expected = windows(image, weights, integers, strides, paddings, dilations)
            feed = {
                name: each.astype(dtype)
                for name, each in [("x", image), ("filter", weights), ("grad", slopes)]
            }
            with guard_pages() if os.name == "posix" else contextlib.nullcontext():
                values = executor.run(feed=feed, fetch_list=fetches)
            for value, each in zip(values, expected, strict=True):
                np.testing.assert_array_equal(value, each)
        assert len(launched) >= 3

    return run


@pytest.mark.parametrize(("case", "vectors"), list(zip(CASES, itertools.cycle(SHAPES))))
@pytest.mark.arm(cases=2)
def test_open_sizes(check, case, vectors):
    with vectors_like(vectors):
        check(case, [integers((n, case[0], *size)) for n, *size in [(2, 4, 3), (3, 21, 35), (0, 5, 8)]])


@pytest.mark.parametrize(("case", "width"), [(CASES[0], 4), (CASES[1], 13), (CASES[2], 10)])
def test_known_sizes_in_float64(check, case, width):
    check(case, [integers((2, case[0], 5, width))], (5, width), "float64")


def test_an_infinite_pixel_reaches_only_the_weights_that_meet_it(check):
    image = integers((1, 8, 3, 11))
    image[..., -1] = np.inf
    check((8, (3, 3), (1, 1), (0, 0, 0, 0), (1, 1)), [image])


def test_a_long_transposed_stride(check):
    check((5, (12, 20), (6, 10), (3, 3, 5, 5), (1, 1)), [integers((1, 5, 18, 31))])


@pytest.mark.parametrize(
    ("size", "stride", "padding", "vectors"), [(3, 2, 1, "avx2"), (3, 1, 1, "avx512"), (2, 3, 1, "neon")]
)
@pytest.mark.arm
def test_pooling_with_ties_infinities_and_nan(launched, size, stride, padding, vectors):
    x, grad = static.data("x", [None, 19, None, None]), static.data("grad", [None] * 4)
    x.stop_gradient = False
    maxima, mask = functional.max_pool2d(x, size, stride, padding, return_mask=True, ceil_mode=True)
    means = functional.avg_pool2d(x, size, stride, padding, ceil_mode=True, divisor_override=4)
    fetches = [maxima, mask, means, *(static.gradients(each, [x], grad)[0] for each in (maxima, means))]
    compiled, reference = (static.Executor("cpu", mode=mode) for mode in ("compiled", "reference"))
    for shape in [(2, 19, 4, 3), (2, 19, 10, 37)]:
        feed = {"x": integers(shape)}
        feed["x"][0, 0], feed["x"][1, 1, 1], feed["x"][1, 2, :, 2] = -np.inf, np.nan, np.inf
        feed["grad"] = integers(reference.run(feed=feed, fetch_list=[maxima])[0].shape)
        with vectors_like(vectors), guard_pages() if os.name == "posix" else contextlib.nullcontext():
            values = compiled.run(feed=feed, fetch_list=fetches)
        for value, expected in zip(values, reference.run(feed=feed, fetch_list=fetches), strict=True):
            np.testing.assert_array_equal(value, expected, strict=True)
    assert len(launched) == 6
