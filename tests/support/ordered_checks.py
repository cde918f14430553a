"""Inputs and expected values for tests of sorts, scans and searches."""

import numpy as np

from oarlock import static


def compiled(place, function, *examples):
    """A function of arrays with the examples' ranks and dtypes. The plan must leave nothing uncompiled."""
    with static.program_guard(program := static.Program()):
        inputs = [
            static.data(f"x{number}", [None] * each.ndim, each.dtype) for number, each in enumerate(examples)
        ]
        fetches = function(*inputs)
    uncompiled = static.plan(program, fetch_list=fetches, place=place).uncompiled
    assert {node.type for node in uncompiled} <= {"memcpy"}
    executor = static.Executor(place)
    return lambda *arrays: executor.run(
        program, {x.name: each for x, each in zip(inputs, arrays, strict=True)}, fetches
    )


def awkward(dtype, *shape):
    """Random bits, a cluster, many ties and the dtype's special values, shuffled."""
    random, dtype = np.random.default_rng(sum(shape)), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    bits = np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    if dtype.kind == "f":
        specials = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal]
    else:
        specials = [0, np.iinfo(dtype).min, np.iinfo(dtype).max]
    kinds = [bits, random.uniform(1, 3, shape).astype(dtype), random.choice(np.array(specials, dtype), shape)]
    return np.choose(random.integers(0, 3, shape), kinds)


def stable_order(x, descending, axis=-1):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def assert_all_equal(results, expected):
    for result, each in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, each, strict=True)


def last_extremes(x, axis, extreme):
    is_extreme = (x == extreme.accumulate(x, axis)) | (x != x)
    return np.maximum.accumulate(np.where(is_extreme, np.indices(x.shape)[axis], 0), axis)
