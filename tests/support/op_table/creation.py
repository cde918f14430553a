"""Tensors made from attributes and sizes."""

import math

import numpy as np

import oarlock
from oarlock.graph.builder import apply
from oarlock.graph.ops.random import next_key
from support.op_table.rows import FLOATS, Bad, Case, KnownCase, always, integers, row

row(
    "shape",
    oarlock.shape,
    lambda x: np.array(x.shape, np.int64),
    [Case((3, 0, 5)), Case(()), Case((7,))],
    dtypes=("float32", "bool"),
    result=always("int64"),
    order=0,
)
row(
    "constants_like",
    lambda x: [oarlock.zeros_like(x), oarlock.ones_like(x), oarlock.full_like(x, 3)],
    lambda x: [np.zeros_like(x), np.ones_like(x), np.full_like(x, 3)],
    [Case((3, 67)), Case(()), Case((0, 2))],
    exact=True,
    order=0,
)
row(
    "full",
    lambda x, shape: [
        oarlock.zeros(shape, x.dtype),
        oarlock.ones(shape, x.dtype),
        oarlock.full(shape, x, x.dtype),
    ],
    lambda x, shape: [np.zeros(shape), np.ones(shape), np.full(shape, x.item())],
    [KnownCase((1,), shape=[3, 17]), Case((), shape=[]), Case((), shape=[0, 2])],
    exact=True,
    order=0,
    bad=[Bad(Case((), shape=[2, -3]), ValueError, "negative")],
)
row(
    "full_of_tensor",
    lambda x, shape: oarlock.full(shape, x, x.dtype),
    lambda x, shape: np.full(shape, x.item()),
    [KnownCase((1,), integers(3, 5)), KnownCase((), integers(0, 2, dtype="int32"))],
    dtypes=FLOATS,
    fed_shape=True,
    bad=[
        Bad(KnownCase((2,), integers(3, 5)), ValueError, "exactly one element"),
        Bad(KnownCase((), integers(3, -5)), ValueError, "negative"),
    ],
)
row(
    "literal",
    lambda x: x + oarlock.assign(np.arange(5).astype(x.dtype)),
    lambda x: x + np.arange(5).astype(x.dtype),
    [Case((3, 5))],
)


def split_mix(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def random_fractions(seed, count, bits=53):
    """The leading bits of SplitMix64's outputs, in Python's own integers."""
    states = (split_mix(seed) + step * 0x9E3779B97F4A7C15 for step in range(1, count + 1))
    return np.array([(split_mix(state % 2**64) >> 64 - bits) / 2**bits for state in states])


def gaussian(x, seed, mean, std):
    first, second = random_fractions(seed, 2 * x.size).reshape(-1, 2).T
    return (np.sqrt(-2 * np.log(1 - first)) * np.cos(math.tau * second) * std + mean).reshape(x.shape)


for _dtype, _bits in (("float32", 24), ("float64", 53)):
    row(
        f"uniform_{_dtype}",
        lambda x, **options: oarlock.uniform(oarlock.shape(x), x.dtype, **options),
        lambda x, seed, min, max, bits=_bits: (
            random_fractions(seed, x.size, bits).reshape(x.shape) * (max - min) + min
        ),
        [Case(shape, seed=7, min=-2.0, max=3.0) for shape in ((3, 67), (0, 2))],
        dtypes=(_dtype,),
        order=0,
    )
row(
    "gaussian",
    # No public call gives this op a seed of its own.
    lambda x, seed, **options: apply(
        "gaussian", next_key(seed), shape=oarlock.shape(x), dtype=x.dtype, **options
    ),
    gaussian,
    [Case(shape, seed=7, mean=1.0, std=0.5) for shape in ((3, 67), (0, 2))],
    dtypes=FLOATS,
    order=0,
)
