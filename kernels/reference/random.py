"""Random draws: SplitMix64 on unsigned arrays."""

import math
from typing import Any

import numpy as np

from oarlock.graph.dtypes import INT64, DType
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.random import significant_bits
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.elementwise import converted
from oarlock.kernels.reference.registration import array_kernel


def _scramble(state: Array) -> Array:
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state ^ (state >> np.uint64(31))


def random_fractions(xp: Any, key: Array, count: Any, bits: int = 53) -> Array:
    states = _scramble(key.astype(np.uint64)) + xp.arange(1, count + 1, dtype=np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    return (_scramble(states) >> np.uint64(64 - bits)).astype(np.float64) / 2.0**bits


@array_kernel("next_key", [INT64])
def next_key(context: DeviceContext, out: Any, state: Array) -> list[Array]:
    return [state + 1] * 2


@array_kernel("uniform", [INT64])
def uniform(
    context: DeviceContext, out: TensorMeta, key: Array, *, low: float, high: float, dtype: DType, shape: Any
) -> Array:
    values = low + (high - low) * random_fractions(context.xp, key, out.size, significant_bits(dtype))
    return converted(context.xp, values.reshape(shape), dtype)


@array_kernel("gaussian", [INT64])
def gaussian(
    context: DeviceContext, out: TensorMeta, key: Array, *, mean: float, std: float, dtype: DType, shape: Any
) -> Array:
    xp, fractions = context.xp, random_fractions(context.xp, key, 2 * out.size)
    values = mean + std * (xp.sqrt(-2 * xp.log(1 - fractions[::2])) * xp.cos(math.tau * fractions[1::2]))
    return converted(xp, values.reshape(shape), dtype)
