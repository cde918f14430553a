"""No operand, bound, weight or scale silently loses its fraction or its high bits."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.fluid import layers
from oarlock.nn import functional

LARGE = 2**32 + 3


class Feeds(dict):
    """Calling it declares an input, and keeps the value to feed."""

    def __call__(self, values, dtype):
        self[name := f"input_{len(self)}"] = array = np.array(values, dtype)
        return static.data(name, array.shape, dtype)


def evaluate(executor, build):
    result = build(feeds := Feeds())
    return executor.run(feed=dict(feeds), fetch_list=[result])[0]


def digits(t, dtype="int32"):
    return t([0, 5, 10], dtype)


def first(t):
    return t([0], "int64")


VALUES = {
    "clip by float tensors": (
        lambda t: oarlock.clip(digits(t), t(2.5, "float32"), t(8.5, "float32")),
        np.float32([2.5, 5, 8.5]),
    ),
    "clip by a number and a float64 of one element": (
        lambda t: oarlock.clip(digits(t, "int64"), 0.1, t([8.1], "float64")),
        np.float64([0.1, 5, 8.1]),
    ),
    "clip by an integer tensor and a fraction": (
        lambda t: oarlock.clip(digits(t, "uint8"), t(-1, "int32"), 8.5),
        np.float32([0, 5, 8.5]),
    ),
    "clip by arrays": (lambda t: oarlock.clip(digits(t), np.array(2.5), np.full(3, 8.5)), [2.5, 5, 8.5]),
    "clip by wider integers": (
        lambda t: oarlock.clip(digits(t), t(1, "int64"), t([LARGE], "int64")),
        np.int32([1, 5, 10]),
    ),
    "clip of bytes beyond their range": (
        lambda t: oarlock.clip(digits(t, "uint8"), t(-1, "int8"), t(260, "int32")),
        np.uint8([0, 5, 10]),
    ),
    "clip of floats keeps their dtype": (
        lambda t: oarlock.clip(digits(t, "float32"), t([2.5], "float64")),
        np.float32([2.5, 5, 10]),
    ),
    "fluid's clip": (lambda t: layers.clip(digits(t), t([2.5], "float32"), 8), np.float32([2.5, 5, 8])),
    "less than a wider integer": (lambda t: digits(t) < t(LARGE, "int64"), [True] * 3),
    "bytes above a negative integer": (lambda t: digits(t, "uint8") > t(-1, "int8"), [True] * 3),
    "equal to an array": (lambda t: digits(t) == np.array(2**32), [False] * 3),
    "floor division": (lambda t: digits(t) // t(LARGE, "int64"), np.int32([0, 0, 0])),
    "remainder": (lambda t: digits(t) % t(LARGE, "int64"), np.int32([0, 5, 10])),
    "remainder of a wider integer": (lambda t: t(LARGE, "int64") % t([10], "int32"), np.int32([9])),
    "logical and": (lambda t: oarlock.logical_and(digits(t), t(2**32, "int64")), [False, True, True]),
    "left shift": (lambda t: t([1], "int8") << t(257, "int64"), np.int8([0])),
    "an odd exponent": (lambda t: t([-1], "float32") ** t([2**24 + 1], "int64"), np.float32([-1])),
    "an odd Python exponent": (lambda t: t([-1], "float32") ** (2**24 + 1), np.float32([-1])),
    "a list with a float64": (lambda t: oarlock.to_tensor([t(1, "float64"), 0.1]), [1, 0.1]),
    "maximum": (lambda t: oarlock.maximum(digits(t), t(LARGE, "int64")), [LARGE] * 3),
    "minimum with an array": (lambda t: oarlock.minimum(digits(t), np.array(LARGE)), [0, 5, 10]),
    "fmin": (lambda t: oarlock.fmin(digits(t, "uint8"), t(-1, "int8")), np.int16([-1] * 3)),
    "heaviside": (lambda t: oarlock.heaviside(digits(t), t(LARGE, "int64")), [LARGE, 1, 1]),
    "einsum": (lambda t: oarlock.einsum("i,->i", digits(t), t(LARGE, "int64")), [0, 5 * LARGE, 10 * LARGE]),
    "copysign": (lambda t: oarlock.copysign(digits(t), t(2**31, "int64")), np.int32([0, 5, 10])),
    "where": (lambda t: oarlock.where(digits(t) > 0, digits(t), t(-7, "int64")), np.int32([-7, 5, 10])),
    "right shift": (lambda t: t([-8, 8], "int8") >> t(257, "int64"), np.int8([-1, 0])),
    "logical right shift": (
        lambda t: oarlock.bitwise_right_shift(t([-8], "int8"), t(1, "int64"), False),
        np.int8([124]),
    ),
    "scale by fractions": (lambda t: oarlock.scale(digits(t), 2.5, 0.25), np.float32([0.25, 12.75, 25.25])),
    "scale by whole floats": (lambda t: oarlock.scale(t([2**60], "int64"), 2.0, 1.0), [2**61 + 1]),
    "scale by a float tensor": (
        lambda t: oarlock.scale(digits(t), t([2.5], "float64"), 0.1, False),
        (np.float64([0, 5, 10]) + 0.1) * 2.5,
    ),
    "scale by an integer tensor": (
        lambda t: oarlock.scale(digits(t), t(2, "int64"), 1.0),
        np.int32([1, 11, 21]),
    ),
    "scale of float16 beyond its range": (
        lambda t: oarlock.scale(t([0.25], "float16"), t([2**17], "float32")),
        np.float16([2**15]),
    ),
    "lerp": (lambda t: oarlock.lerp(t([0], "float32"), t([1], "float32"), t([0.1], "float64")), [0.1]),
    "lerp of integers": (lambda t: oarlock.lerp(t([0], "int32"), t([1], "int32"), t(0.1, "float64")), [0.1]),
    "isclose": (lambda t: oarlock.isclose(t([2**24 + 1], "int64"), t([2**24], "float32"), 0, 0), [False]),
    "searchsorted of an integer": (lambda t: oarlock.searchsorted(digits(t), t(LARGE, "int64")), 3),
    "searchsorted of a float": (
        lambda t: oarlock.searchsorted(digits(t, "float32"), t(5 + 1e-9, "float64")),
        2,
    ),
    "bucketize": (lambda t: oarlock.bucketize(t([2**24 + 1], "int64"), t([2**24], "float32")), [1]),
    "a whole factor along an axis": (
        lambda t: oarlock.put_along_axis(t([4, 4], "int32"), first(t), 2.0, 0, "mul"),
        np.int32([8, 4]),
    ),
    "assigning drops a fraction": (
        lambda t: oarlock.masked_fill(digits(t), digits(t) > 5, 2.5),
        np.int32([0, 5, 2]),
    ),
    "layer_norm": (
        lambda t: functional.layer_norm(t([[1, 1]], "float32"), 2, np.full(2, 1e40), np.ones(2)),
        np.float32([[1, 1]]),
    ),
    "rms_norm": (
        lambda t: functional.rms_norm(t([[0, 0]], "float32"), 2, np.full(2, 1e40))[0],
        np.float32([[0, 0]]),
    ),
    "group_norm": (
        lambda t: functional.group_norm(t([[[1, 1]]], "float32"), 1, 1e-5, np.full(1, 1e40), np.ones(1)),
        np.float32([[[1, 1]]]),
    ),
    "batch_norm": (
        lambda t: functional.batch_norm(
            t([[2**24]], "float32"), t([2**24 + 0.5], "float64"), t([1], "float64"), epsilon=0
        ),
        np.float32([[-0.5]]),
    ),
    "a float64 attention mask": (
        lambda t: functional.scaled_dot_product_attention(
            *[t([[[[1]], [[3]]]], "float32")] * 3, np.array([[-1e300, -1e300], [0, -np.inf]])
        ),
        np.float32([[[[2]], [[1]]]]),
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_value_and_dtype(executor, name):
    build, expected = VALUES[name]
    np.testing.assert_array_equal(evaluate(executor, build), np.asarray(expected), strict=True)


REFUSALS = {
    "a bound that no result can meet": (lambda t: oarlock.clip(digits(t), t(LARGE, "int64")), IndexError),
    "a choice": (lambda t: oarlock.where(digits(t) > 0, digits(t), t(LARGE, "int64")), IndexError),
    "a minimum along an axis": (
        lambda t: oarlock.put_along_axis(digits(t), first(t), t([LARGE], "int64"), 0, "amin"),
        IndexError,
    ),
    "a factor along an axis": (
        lambda t: oarlock.put_along_axis(digits(t), first(t), 2.5, 0, "mul"),
        TypeError,
    ),
    "accumulated halves": (
        lambda t: oarlock.index_put(digits(t), (first(t),), t([0.5], "float32"), accumulate=True),
        TypeError,
    ),
    "a list": (lambda t: static.setitem(digits(t, "int8"), slice(2), [300, 1]), ValueError),
    "a NumPy number": (lambda t: oarlock.index_fill(digits(t), first(t), 0, np.int64(LARGE)), ValueError),
    "an ignored shard": (lambda t: oarlock.shard_index(t([[1]], "int32"), 4, 2, 1, LARGE), ValueError),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_the_results_dtype_cannot_hold_is_refused(executor, name):
    build, error = REFUSALS[name]
    with pytest.raises(error, match=r"fit in int|cannot be combined with a tensor of int32"):
        evaluate(executor, build)


def test_float_bounds_and_scales_of_integers_have_gradients(executor):
    feeds = Feeds()
    x, low, high, factor = digits(feeds), *(feeds([each], "float32") for each in (5.5, 8.5, 2.5))
    low.stop_gradient = high.stop_gradient = factor.stop_gradient = False
    slopes = static.gradients([oarlock.clip(x, low, high) + oarlock.scale(x, factor)], [low, high, factor])
    assert np.ravel(executor.run(feed=dict(feeds), fetch_list=slopes)).tolist() == [2, 1, 15]


def test_fluids_resize_scales_known_and_unknown_sizes_alike(executor):
    images = [static.data(name, [1, 1, size, 10]) for name, size in (("known", 720), ("unknown", None))]
    feed = dict.fromkeys(["known", "unknown"], np.ones((1, 1, 720, 10), "float32"))
    results = executor.run(feed=feed, fetch_list=[layers.resize_nearest(each, scale=0.7) for each in images])
    assert [each.shape for each in results] == [(1, 1, int(720 * 0.7), 7)] * 2
