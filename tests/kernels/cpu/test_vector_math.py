"""The CPU's vector functions: their bounds in ULP, their special values, and the results that are exact."""

import functools
import itertools
import math

import numpy as np
import pytest

import oarlock
from oarlock import static

DTYPES = ["float32", "float64"]
# The most that a result may be off, in units of the exact result's last place. docs/precision.md lists them.
BOUNDS = {
    **dict.fromkeys(["copysign", "remainder"], 0),
    "pow": 1,
    **dict.fromkeys(["exp", "log", "log1p", "sin", "cos", "acos", "cosh", "erf", "hypot"], 2),
    **dict.fromkeys(["expm1", "log2", "log10", "asin", "atan", "atan2"], 3),
    **dict.fromkeys(["sinh", "tanh", "asinh", "acosh", "atanh"], 3),
    "tan": 4,
}
BINARY = ["atan2", "copysign", "remainder", "hypot", "pow"]


def wide_erf(x):
    """erf(x) = 2 / sqrt(pi) exp(-x^2) (x + 2 x^3 / 3 + 4 x^5 / 15 + ...), where no terms cancel."""
    x = np.clip(x, -7, 7)
    total = term = x
    for count in range(1, 150):
        total = total + (term := term * 2 * x * x / (2 * count + 1))
    return total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


def exact_result(name, operands):
    wider = np.float64 if operands[0].dtype == "float32" else np.longdouble
    if np.finfo(wider).nmant < np.finfo(operands[0].dtype).nmant + 10:
        pytest.skip("this platform's long double is too narrow to judge float64")
    numpy_name = {"pow": "power"}.get(name, "arc" + name[1:] if name[0] == "a" else name)
    with np.errstate(all="ignore"):
        if name == "remainder":  # It is rounded only when it is given the divisor's sign, as NumPy's is.
            return np.remainder(*operands).astype(wider)
        return (wide_erf if name == "erf" else getattr(np, numpy_name))(*(x.astype(wider) for x in operands))


def special_values(dtype):
    limits = np.finfo(dtype)
    sizes = [
        0,
        limits.smallest_subnormal,
        3 * limits.smallest_subnormal,
        limits.tiny,
        1e-20,
        0.5,
        1,
        2,
        2.5,
        3,
    ]
    sizes += [2**23 + 1, 2**30, 1e30, limits.max / 3, limits.max, math.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), math.nan], dtype)


@functools.cache
def arguments(dtype, count):
    """Every exponent, the curved part densely, and the neighbours of each number where a method changes."""
    random, limits, integer = np.random.default_rng(0), np.finfo(dtype), dtype.replace("float", "int")
    edges = [math.log(limits.max), math.log(limits.max) + math.log(2), -math.log(limits.tiny), limits.tiny]
    edges += [-math.log(limits.smallest_subnormal), 0.5, math.sqrt(0.5), 1, math.sqrt(2), 2, 2**20, 2**60]
    edges += [*(np.arange(1, 9) * math.log(2) / 2), *(np.arange(1, 9) * math.pi / 4)]
    near_edges = np.array(edges, dtype).view(integer)[:, None] + np.arange(-20, 21, dtype=integer)
    sizes = [
        random.integers(1, limits.max.view(integer), count, integer).view(dtype),
        near_edges.view(dtype).ravel(),
        *(random.uniform(0, end, count) for end in (1, 7, 1.1 * math.log(limits.max))),
        np.exp(random.uniform(-40, 20, count)),
        # The reduction of an angle cancels most at these.
        np.append(random.integers(1, 2**20, count), [29, 204_551, 409_102]) * (math.pi / 2),
    ]
    sizes = np.concatenate(sizes).astype(dtype)
    return np.concatenate([special_values(dtype), sizes, -sizes])


def operands_of(name, dtype, count=2000):
    x, random = arguments(dtype, count), np.random.default_rng(1)
    if name not in BINARY:
        return [x]
    with np.errstate(all="ignore"):
        wholes = np.rint(np.exp(random.uniform(0, 20, x.size)))
        # For each x: any number, one of its size, a near divisor, and an exponent whose power is in range.
        others = [random.permutation(x), x * random.uniform(-3, 3, x.size), x / wholes]
        others.append(random.uniform(-1.2, 1.1, x.size) * math.log(np.finfo(dtype).max) / np.log(np.abs(x)))
        pairs = [*((x, other) for other in [*others, np.rint(others[-1])])]
        pairs.append(np.array(list(itertools.product(special_values(dtype), repeat=2))).T)
        return list(np.concatenate(pairs, axis=1).astype(dtype))


def compute(name, operands):
    with static.program_guard(program := static.Program()):
        feed = dict(zip("xy", operands, strict=False))
        tensors = [static.data(key, [None], array.dtype) for key, array in feed.items()]
        result = getattr(oarlock, name)(*tensors)
    return static.Executor(oarlock.CPUPlace()).run(program, feed, [result])[0]


def errors_in_ulp(result, exact):
    """An infinity counts as the power of two after the largest float. A wrong NaN or sign counts as inf."""
    limits = np.finfo(result.dtype)
    beyond = np.ldexp(exact.dtype.type(1), limits.maxexp)
    ours, exact = (np.clip(each.astype(exact.dtype), -beyond, beyond) for each in (result, exact))
    exponents = np.frexp(np.maximum(np.abs(exact), limits.tiny))[1] - 1 - limits.nmant
    errors = np.where(
        np.signbit(ours) == np.signbit(exact), np.ldexp(np.abs(ours - exact), -exponents), np.inf
    )
    errors = np.where((exact == 0) | (np.abs(exact) == beyond), np.where(errors == 0, 0, np.inf), errors)
    return np.where(
        np.isnan(ours) | np.isnan(exact), np.where(np.isnan(ours) & np.isnan(exact), 0, np.inf), errors
    )


@functools.cache
def cases(name, dtype):
    operands = operands_of(name, dtype, 400 if name in BINARY else 2000)
    return operands, exact_result(name, operands)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.arm(cases=6)
def test_a_function_keeps_its_bound(cpu_target, name, dtype):
    operands, exact = cases(name, dtype)
    errors = errors_in_ulp(result := compute(name, operands), exact)
    worst = np.argmax(errors)
    assert errors[worst] <= BOUNDS[name], f"{[x[worst] for x in operands]} gives {result[worst]!r}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.arm
def test_whole_results_are_exact(cpu_target, dtype):
    """A `floor` or a cast may follow."""

    def check(name, expected, *operands):
        operands = [np.array(each, dtype) for each in operands]
        np.testing.assert_array_equal(compute(name, operands), np.array(expected, dtype), err_msg=name)

    limits = np.finfo(dtype)
    twos, tens = (
        range(limits.minexp - limits.nmant, limits.maxexp),
        range(int(math.log10(limits.tiny)), int(math.log10(limits.max)) + 1),
    )
    check("log2", twos, [2.0**each for each in twos])
    check("log10", tens, [float(f"1e{each}") for each in tens])
    powers = [
        (x**y, x, y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= 2 ** (limits.nmant + 1)
    ]
    check("pow", *zip(*powers, *((x, x * x, 0.5) for x in range(4096)), strict=True))
    check("hypot", [5, 13, 29], [3, 5, 20], [4, 12, 21])
    for name in ("exp", "cos", "cosh"):
        check(name, [1], [0])
    check("sin", [1, -1], [math.pi / 2, -math.pi / 2])
    check("acos", [0, math.pi / 2, math.pi], [1, 0, -1])
    check("atan2", [math.pi / 4, math.pi / 2, math.pi], [1, 1, 0], [1, 0, -1])
    for name in ("tanh", "erf"):
        check(name, [1, -1], [30, -math.inf])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_huge_angle_does_not_change_its_neighbours(dtype):
    angles = np.linspace(-9, 9, 1001, dtype=dtype)
    is_huge = np.arange(angles.size) % 3 == 0
    beside_huge = compute("sin", [np.where(is_huge, 1e30, angles).astype(dtype)])
    np.testing.assert_array_equal(beside_huge[~is_huge], compute("sin", [angles])[~is_huge])
