"""The error between two arrays."""

import math

import ml_dtypes
import numpy as np
import pytest

from oarlock.executor.comparison.measure import distance

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_an_error_is_relative_to_the_element_and_the_root_mean_square(dtype):
    found = distance(np.array([[3, 0], [0, 4]], dtype), np.array([[3, 0], [0, 3]], dtype))
    assert found == (pytest.approx(1 / (4 + 2.5)), (1, 1), (4, 3), 1)


@pytest.mark.parametrize(
    ("first", "second", "error", "index"),
    [
        ([NAN, INF, -INF, 0.0], [NAN, INF, -INF, -0.0], 0, None),
        ([1.0, NAN], [1.0, 1.0], INF, (1,)),
        ([INF, 1.0], [-INF, 1.0], INF, (0,)),
        ([INF, NAN, 2.0], [INF, NAN, 1.0], 0.25, (2,)),
        ([-1e9, 2.0], [-1e9, 1.0], 0.25, (1,)),  # A mask hides nothing.
        ([2e300], [1e300], 0.25, (0,)),
        ([2e-200], [1e-200], 0.25, (0,)),
        (2.0, 1.0, 0.25, ()),
        ([], [], 0, None),
        ([1.0], [1.0, 1.0], INF, None),
        ([1, 2**62, 3, 4], [1, 2**62 + 1, 3, 4], 0.25, (1,)),
        ([True, False], [True, True], 0.5, (1,)),
    ],
)
def test_special_values(first, second, error, index):
    assert distance(np.array(first), np.array(second))[:2] == (pytest.approx(error), index)


def test_one_element_of_a_large_array_is_found():
    first = np.ones((300, 1000), "float32")
    second = first.copy()
    second[250, 7] = 0.5
    assert distance(first, second)[:2] == (pytest.approx(0.25), (250, 7))


def test_a_denormal_number_may_be_flushed():
    assert distance(np.array([1e-40], "float32"), np.zeros(1, "float32")).error < 1e-3
