"""float32 functions are within 4 ULP wherever the result is normal, and long sums are as good as NumPy's."""

import functools
import math

import numpy as np
import pytest

import oarlock
from oarlock import static
from support.op_table import erf, sigmoid

FUNCTIONS = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "sigmoid": sigmoid, "erf": erf}
LIMITS = np.finfo(np.float32)


def neighbours(value, count=300):
    bits = np.float32(value).view(np.int32) + np.arange(-count, count, dtype=np.int32)
    return bits.view(np.float32)


@functools.cache
def sweep(name):
    """Inputs with normal results, and those results in float64.

    They cover every exponent, the curved part densely, and each number near where a method may change.
    """
    edges = [math.log(LIMITS.max), -math.log(LIMITS.tiny), LIMITS.tiny, math.sqrt(0.5), math.sqrt(2)]
    edges += [0.5, 0.625, 1, 2, 4, 9, *(np.arange(1, 9) * math.log(2) / 2)]
    magnitudes = np.concatenate(
        [
            np.arange(1, LIMITS.max.view(np.int32), 16_411, dtype=np.int32).view(np.float32),
            np.linspace(0, 4, 100_003, dtype=np.float32),
            np.linspace(4, 104, 50_021, dtype=np.float32),
            [LIMITS.max],
            *map(neighbours, edges),
        ]
    )
    inputs = np.concatenate([magnitudes, -magnitudes])
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](inputs.astype(np.float64))
    is_normal = (np.abs(exact) >= LIMITS.tiny) & (np.abs(exact) <= LIMITS.max)
    return inputs[is_normal], exact[is_normal]


def check_function(executor, name):
    inputs, exact = sweep(name)
    if executor.place.backend == "gpu":  # It may flush a subnormal input to zero.
        is_kept = np.abs(inputs) >= LIMITS.tiny
        inputs, exact = inputs[is_kept], exact[is_kept]
    function = getattr(oarlock.nn.functional if name == "sigmoid" else oarlock, name)
    (result,) = executor.run(feed={"x": inputs}, fetch_list=[function(static.data("x", [None], "float32"))])
    errors = np.abs(result - exact) / np.ldexp(1.0, np.frexp(exact)[1] - 24)
    worst = np.argmax(errors)
    assert errors[worst] <= 4, f"{name}({inputs[worst]!r}) is {result[worst]!r}, {errors[worst]:.2f} ULP off"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(executor, name):
    check_function(executor, name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_on_each_cpu_target(cpu_target, name):
    check_function(static.Executor(oarlock.CPUPlace()), name)


SUMS = {
    "vector": ((2_000_003,), None),
    "all_axes": ((1201, 1003), None),
    "short_rows_all_axes": ((300_007, 3), None),
    "rows": ((3, 400_009), 1),
    "columns": ((50_021, 19), 0),
    "one_column": ((1_000_003, 1), 0),
}


@functools.cache
def long_sum(layout, dtype):
    """Positive terms, so that a running total outgrows them, and their correctly rounded sums."""
    shape, axis = SUMS[layout]
    terms = np.random.default_rng(0).uniform(0.1, 0.11, shape).astype(dtype)
    rows = terms.reshape(1, -1) if axis is None else np.moveaxis(terms, axis, -1)
    return terms, np.array([math.fsum(row.tolist()) for row in rows])


def check_sum(executor, layout, dtype):
    (terms, exact), (_, axis) = long_sum(layout, dtype), SUMS[layout]
    x = static.data("x", [None] * terms.ndim, dtype)
    total, mean = executor.run(feed={"x": terms}, fetch_list=[x.sum(axis=axis), x.mean(axis=axis)])

    def error(result):
        return np.abs(result / exact - 1).max() / np.finfo(dtype).eps

    # NumPy may be exact by luck, so a few roundings are always allowed.
    allowed = max(2 * error(terms.sum(axis=axis)), 4)
    assert error(total) <= allowed
    assert error(mean.astype(np.float64) * (terms.size // exact.size)) <= allowed + 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", SUMS)
def test_long_sum(executor, layout, dtype):
    check_sum(executor, layout, dtype)


@pytest.mark.parametrize("layout", SUMS)
def test_long_sum_on_each_cpu_target(cpu_target, layout):
    check_sum(static.Executor(oarlock.CPUPlace()), layout, "float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_sum_of_halves_keeps_counting(executor, dtype):
    """In its own precision, a running total of ones would stop at 2,048 or 256."""
    x = static.data("x", [None, None], dtype)
    fetches = [x.sum(), x.sum(axis=0), x.T.sum(axis=1), x.mean()]
    results = executor.run(feed={"x": np.ones((8192, 4), dtype)}, fetch_list=fetches)
    assert [each.astype(np.float64).tolist() for each in results] == [32768, [8192] * 4, [8192] * 4, 1]


def test_float16_casts_round_as_numpy_does_on_each_cpu_target(cpu_target):
    """Every float16, and each tie between two of them with its neighbours in float32."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        singles = (halves.astype(np.float32).view(np.int32)[:, None] + np.int32([4095, 4096, 4097])).view(
            "f4"
        )
        expected = [
            halves.astype("float64"),
            singles.astype("float16"),
            singles.astype("float16").astype("f4"),
        ]
    x, y = static.data("x", [None], "float16"), static.data("y", [None, 3], "float32")
    fetches = [x.astype("float64"), y.astype("float16"), y.astype("float16").astype("float32")]
    results = static.Executor(oarlock.CPUPlace()).run(feed={"x": halves, "y": singles}, fetch_list=fetches)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
