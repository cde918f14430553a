"""Sorts and scans at the sizes where the GPU's kernels change their method, and at real sizes.

`cpu/test_ordered_calls.py` has the dtypes and the empty operands, and runs on a GPU too.
"""

import numpy as np
import pytest

from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, INT64
from oarlock.graph.ir.calls import Argsort, Scan, ScanKind
from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.gpu import scans, sorting
from support.ordered_checks import assert_all_equal, awkward, compiled, last_extremes, stable_order

on_a_real_gpu = pytest.mark.parametrize("place", ["gpu"], indirect=True)
# A block sorts this many elements.
TILE = 2304
# [batch, length, columns]: a thread, a tile, several tiles, parts, and several tiles of parts.
SCANNED = [(300, 4, 1), (70, 5, 1), (2, 1024, 1), (2, 1025, 1), (1, 4096, 1), (2, 4097, 1), (40, 3, 3)]
SCANNED += [(3, 1100, 3), (1, 33, 70), (1, 2500, 17)]


def ranked(place, dtype):
    """A function that checks windows of the descending order, each given as a start and a count."""

    def window(x, bounds):
        ranks = {"start": bounds[0], "length": bounds[1], "rule": ""}
        return [apply("partial_argsort", x, axis=1, descending=True, **ranks)]

    run = compiled(place, window, awkward(dtype, 1, 1), np.zeros(2, np.int64))

    def check(x, *windows):
        order = stable_order(x, True)
        for start, count in windows:
            assert_all_equal(run(x, np.array([start, count])), [order[:, start : start + count]])

    return check


def sums(place, dtype):
    """A function that checks running sums of a shape. The elements are whole, so that every sum is exact."""

    def both_ways(x):
        return [apply("cumsum", x, axis=1, exclusive=each, reverse=each) for each in (False, True)]

    run = compiled(place, both_ways, np.ones((1, 1, 1), dtype))

    def check(shape):
        x = np.random.default_rng(0).integers(0, 2**20, shape)
        expected = [x.cumsum(1), x.sum(1, keepdims=True) - x.cumsum(1)]
        assert_all_equal(run(x.astype(dtype)), [each.astype(dtype) for each in expected])

    return check


@pytest.mark.cuda_offline
def test_sorts_across_threads_tiles_and_merges(place):
    check = ranked(place, "float32")
    for rows, length in [(300, 9), (130, 10), (3, TILE // 2), (2, TILE), (2, TILE + 1), (2, 4 * TILE + 1)]:
        check(awkward("float32", rows, length), (0, length))
    x = awkward("float32", 3, 5 * TILE - 7)
    x[1], x[2] = np.sort(x[1]), np.sort(x[2])[::-1]
    # Up to a quarter of a tile is sorted again, and more is merged.
    check(x, (0, 2), (0, 50), (0, TILE // 4), (1, TILE // 4), (2 * TILE, 3))


@pytest.mark.cuda_offline
def test_a_sort_with_the_positions_of_a_huge_row(place, monkeypatch):
    monkeypatch.setattr(sorting, "LONGEST_NARROW_ROW", 0)
    ranked(place, "float32")(awkward("float32", 1, 2 * TILE + 1), (0, 2 * TILE + 1))


@pytest.mark.cuda_offline
def test_sums_across_threads_tiles_and_parts(place):
    check = sums(place, "float32")
    for shape in SCANNED:
        check(shape)


@pytest.mark.cuda_offline
def test_every_kind_of_scan_keeps_its_order_across_parts(place, monkeypatch):
    def results(x, factors):
        linear = apply("linear_scan", x, factors, axis=0, reverse=True)
        return [x.cummax(0)[1], (x > 1).nonzero(), factors.cumprod(0), x.logcumsumexp(0), linear]

    monkeypatch.setattr(scans, "ENOUGH_BLOCKS", 3)
    random = np.random.default_rng(0)
    x = (random.integers(-9, 9, 5200) + np.arange(5200) // 900).astype("float32")
    factors = random.uniform(0.96, 1.04, x.size).astype("float32")
    factors[-1], linear = np.nan, x.astype(float)
    for index in reversed(range(x.size - 1)):
        linear[index] += float(factors[index]) * linear[index + 1]
    found = compiled(place, results, x, factors)(x, factors)
    assert_all_equal(found[:2], [last_extremes(x, 0, np.maximum), np.argwhere(x > 1)])
    expected = [factors.cumprod(dtype=float), np.logaddexp.accumulate(x, dtype=float), linear]
    np.testing.assert_allclose(found[2:], expected, 2e-7)


@pytest.mark.cuda_offline
def test_a_product_that_overflows_after_a_zero_gives_no_nan(place):
    x = np.arange(1000, dtype="float32")

    def results(x, first):
        return [x.cumprod(0), apply("linear_scan", first, x, axis=0, reverse=True)]

    assert_all_equal(compiled(place, results, x, x)(x, 0 * x), [0 * x, 0 * x])


@on_a_real_gpu
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_sorts_of_real_sizes(place, dtype):
    check = ranked(place, dtype)
    check(awkward(dtype, 100_000, 8), (0, 2))
    for rows, length in [(1, 50_257), (64, 50_257), (1, 10**7 + 1)]:
        check(awkward(dtype, rows, length), (0, length), (0, 50), (length // 2, 1))


@on_a_real_gpu
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_sums_of_real_sizes(place, dtype):
    check = sums(place, dtype)
    rows = [(1, 50_257, 1), (64, 50_257, 1), (1, 10**7 + 1, 1), (10**6, 3, 1)]
    for shape in [*rows, (1, 9, 10**6), (1, 10**5, 70)]:
        check(shape)


@on_a_real_gpu
def test_a_long_sum_has_the_same_bits_in_every_run(place):
    x = np.random.default_rng(0).random(10**7)
    run = compiled(place, lambda x: [x.cumsum(0), (x < 0.3).nonzero()], x)
    first = run(x)
    np.testing.assert_allclose(first[0], x.cumsum(), 1e-11)
    for _ in range(3):
        assert_all_equal(run(x), [first[0], np.argwhere(x < 0.3)])


@on_a_real_gpu
def test_positions_beyond_32_bits(place):
    x = np.zeros(2**32 + 9, bool)
    x[wanted := [5, 2**31 + 1, 2**32 + 7]] = True
    found, best = compiled(place, lambda x: [x.nonzero(), x.topk(4)[1]], x)(x)
    assert (found[:, 0].tolist(), best.tolist()) == (wanted, [*wanted, 0])


@pytest.mark.parametrize(
    ("shape", "count", "blocks"),
    [
        ((1, 50_257), 50, [22, 1]),
        ((64, 50_257), 50, [64 * 22, 32]),
        ((100_000, 8), 2, [391]),
        ((1, 50_257), 50_257, [22, 22, 24, 24, 32, 22]),
    ],
)
def test_the_blocks_in_each_launch_of_a_sort(shape, count, blocks):
    call = Argsort(result=Buffer((shape[0], count), INT64), rows=Buffer(shape, FLOAT32).whole())
    assert [each.grid[0] for each in sorting.argsort_stages(None, call, SizeValues({})).stages] == blocks


@pytest.mark.parametrize(
    ("shape", "grids"),
    [
        ((1, 50, 1), [(1, 1)]),
        ((100_000, 8, 1), [(782, 1)]),
        ((1, 64, 100_000), [(3125, 1)]),
        ((1, 50_257, 1), [(1, 49), (1, 50)]),
        ((1, 10**7, 1), [(1, 976), (1, 977)]),
    ],
)
def test_the_blocks_in_each_launch_of_a_scan(shape, grids):
    call = Scan(result=Buffer(shape, FLOAT32), kind=ScanKind.SUM, elements=Buffer(shape, FLOAT32).whole())
    assert [each.grid for each in scans.scan_stages(None, call, SizeValues({})).stages] == grids
