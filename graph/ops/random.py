"""Counter-based random numbers: an element is a hash of a key and its position.

The key is a 64-bit counter in the scope, which goes up by one for each draw. So every mode and place
draws the same values, in any order and on any number of threads. The hash is SplitMix64's.
"""

import math
from typing import Any

import ml_dtypes

from oarlock.graph import builder
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype, sizes_slots
from oarlock.graph.dtypes import FLOAT64, FLOATS, INT64, DType
from oarlock.graph.ir.formula import Expression, call, log, position, sqrt
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.creation import checked_shape
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape

RANDOM_STATE = "@random_state"
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64


def next_key(seed: int = 0) -> Variable:
    """The key of a new draw. A seed other than 0 gives the same key in every run."""
    if seed:
        return builder.full((), seed, INT64)
    block = builder.default_main_program().global_block()
    if not block.has_var(RANDOM_STATE):
        block.add_variable(Variable(block, RANDOM_STATE, TensorMeta((), INT64), persistable=True))
    state = block.var(RANDOM_STATE)
    return builder.append_op("next_key", [state], {}, outputs=[None, state]).outputs[0]


@define_op
class NextKey(OpDefinition):
    """The counter plus one, as the key of a draw and as the new counter."""

    name = "next_key"
    inputs = (Slot("State"),)
    outputs = (Slot("Key"), Slot("StateOut"))

    def infer_meta(self, state: TensorMeta) -> list[TensorMeta]:
        require_dtype(state, [INT64], "the random state")
        return [state, state]

    def lower(self, loops: Loops, out: Any, state: Strided) -> list[Strided]:
        return [loops.map(lambda count: count + 1, state)] * 2


def _mix(bits: Expression) -> Expression:
    bits = (bits ^ (bits >> 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ (bits >> 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ (bits >> 31)


def _random_bits(key: Expression, counter: Expression, bits: int) -> Expression:
    return _mix(_mix(key) + _INCREMENT + counter * _INCREMENT) >> (64 - bits)


def random_fraction(key: Expression, counter: Expression, bits: int = 53) -> Expression:
    """A float64 in [0, 1) with that many random bits."""
    return _random_bits(key, counter, bits).astype(FLOAT64) * 2.0**-bits


def fraction_is_at_least(key: Expression, counter: Expression, bits: int, least: float) -> Expression:
    """`random_fraction(...) >= least`, in integers, since few processors convert int64 in vectors."""
    return _random_bits(key, counter, bits) >= math.ceil(least * 2.0**bits)


def significant_bits(dtype: DType) -> int:
    """More random bits than this could round a fraction up to 1."""
    finfo: Any = ml_dtypes.finfo  # Untyped, but unlike NumPy's it knows bfloat16.
    return int(finfo(dtype).nmant) + 1


class RandomOp(OpDefinition):
    """Values are worked out in float64 and rounded once, so that places agree."""

    inputs = (Slot("Key"), *sizes_slots("shape", "ShapeTensor"))

    def formula(self, *key: Any, **attributes: Any) -> Expression:
        raise NotImplementedError

    def infer_meta(self, key: TensorMeta, *, shape: Shape, dtype: DType, **_: Any) -> TensorMeta:
        result = TensorMeta(checked_shape(shape), dtype)
        require_dtype(result, FLOATS, "dtype")
        return result

    def lower(
        self, loops: Loops, out: TensorMeta, key: Strided, *, shape: Shape, **attributes: Any
    ) -> Strided:
        return loops.map(lambda each: self.formula(each, **attributes).astype(out.dtype), key, shape=shape)


@define_op
class Uniform(RandomOp):
    name = "uniform"

    def formula(self, key: Expression, *, low: float, high: float, dtype: DType) -> Expression:
        return random_fraction(key, position(), significant_bits(dtype)) * (high - low) + low


@define_op
class Gaussian(RandomOp):
    """The Box-Muller transform of two fractions."""

    name = "gaussian"

    def formula(self, key: Expression, *, mean: float, std: float, dtype: DType) -> Expression:
        radius = sqrt(log(1 - random_fraction(key, position() * 2)) * -2)
        return radius * call("cos", random_fraction(key, position() * 2 + 1) * math.tau) * std + mean
