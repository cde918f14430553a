"""A float power that is a whole number is exact on every place, since a cast would otherwise lose 1."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.simulated.arrays import ArrayModule

# Each is (base, exponent, result).
WHOLE = [
    *((2, exponent, 2**exponent) for exponent in range(63)),
    *((10, exponent, 10**exponent) for exponent in range(11)),
    (-3, 15, -(3**15)),
    (-7, 8, 7**8),
    (4, 5.5, 2048),
    (81, 0.75, 27),
    (0.5, -11, 2048),
    (0.0625, -0.25, 2),
    (-1, 1001, -1),
]


@pytest.mark.cuda_offline
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_powers_are_exact(executor, dtype):
    bases, exponents, powers = zip(*WHOLE, strict=True)
    x, y = (static.data(name, [None], dtype) for name in "xy")
    fetches = [
        (x**y).astype("int64"),
        (y[:20] ** 5).astype("int64"),
        oarlock.logspace(0, 18, 19, dtype="int64"),
    ]
    results = executor.run(
        feed={"x": np.array(bases, dtype), "y": np.array(exponents, dtype)}, fetch_list=fetches
    )
    assert [each.tolist() for each in results] == [
        list(powers),
        [base**5 for base in range(20)],
        [10**exponent for exponent in range(19)],
    ]


@pytest.mark.parametrize("place", ["simulated"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_reference_kernel_mends_the_inexact_power_of_a_device(place, dtype, monkeypatch):
    def short_power(xp, x, y):
        result = x**y
        return (
            xp.where(abs(result) >= 2, xp.nextafter(result, 0), result)
            if result.dtype.kind == "f"
            else result
        )

    monkeypatch.setattr(ArrayModule, "power", short_power, raising=False)
    test_whole_powers_are_exact(static.Executor(place, mode="reference"), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_reciprocals_and_roots_keep_the_special_values_of_pow(dtype):
    limits, exponents = np.finfo(dtype), [-2, -1, -0.5, 0.5]
    sizes = np.array([0, limits.tiny, 0.25, 3, 10, 2 * np.sqrt(limits.max), np.inf, np.nan], dtype)
    bases, x = np.concatenate([sizes, -sizes]), static.data("x", [None], dtype)
    results = static.Executor("cpu").run(feed={"x": bases}, fetch_list=[x**each for each in exponents])
    for exponent, result in zip(exponents, results, strict=True):
        with np.errstate(all="ignore"):
            # With a vector of exponents, NumPy takes no square root either.
            expected = np.power(bases, np.full_like(bases, exponent))
        np.testing.assert_allclose(result, expected, rtol=2 * limits.eps, atol=limits.smallest_subnormal)
        is_number = ~np.isnan(expected)
        assert np.array_equal(np.signbit(result[is_number]), np.signbit(expected[is_number]))
