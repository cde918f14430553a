"""Kernels that make several passes over a few long rows, which a GPU shares out among its blocks."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.nn import functional


@pytest.mark.cuda_offline
def test_a_softmax_and_a_norm_of_rows_of_any_length(place):
    x = static.data("x", [None, None])
    centered = x - x.mean(-1, keepdim=True)
    variance = (centered * centered).mean(-1, keepdim=True)
    fetches = [functional.softmax(x * 2), centered / oarlock.sqrt(variance), variance]
    executor = static.Executor(place)
    # Each size comes three times, so that a GPU also replays it as a graph.
    for seed, shape in enumerate([(1, 50257)] * 3 + [(3, 17001), (2, 300)]):
        values = np.random.default_rng(seed).normal(3, 2, shape).astype("float32")
        wide = values.astype("float64")
        weights, spread = np.exp(2 * wide), wide.var(-1, keepdims=True)
        expected = (
            weights / weights.sum(-1, keepdims=True),
            (wide - wide.mean(-1, keepdims=True)) / spread**0.5,
        )
        softmax, norm, found = executor.run(feed={"x": values}, fetch_list=fetches)
        np.testing.assert_allclose(softmax, expected[0], rtol=1e-5)
        np.testing.assert_allclose(norm, expected[1], atol=1e-5)
        np.testing.assert_allclose(found, spread, rtol=1e-6)
