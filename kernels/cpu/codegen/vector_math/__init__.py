"""Elementary functions on float32 and float64 vectors, each within 4 ULP.

Infinities, NaN and the signs of zeros are as in C. A lane's result never depends on the other lanes. No
function relies on `fma` being fused, since the baseline target rounds its product.
"""

from collections.abc import Callable
from typing import NamedTuple

from oarlock.graph.dtypes import FLOAT32, FLOAT64, DType
from oarlock.kernels.cpu.codegen.builder import Register
from oarlock.kernels.cpu.codegen.vector_math import (
    algebraic,
    exponential,
    float32,
    floats,
    powers,
    trigonometric,
)
from oarlock.kernels.cpu.codegen.vector_math.float32 import exp_up_to_one

__all__ = ["exp_up_to_one", "vector_function"]


class VectorFunction(NamedTuple):
    write: Callable[..., Register]
    # Roughly, for eight float32 elements.
    cycles: int


_FOR_BOTH_DTYPES = {
    "exp": VectorFunction(exponential.exp, 8),
    "expm1": VectorFunction(exponential.expm1, 9),
    "log": VectorFunction(exponential.log, 10),
    "log2": VectorFunction(exponential.log2, 10),
    "log10": VectorFunction(exponential.log10, 10),
    "log1p": VectorFunction(exponential.log1p, 15),
    "sinh": VectorFunction(exponential.sinh, 14),
    "cosh": VectorFunction(exponential.cosh, 11),
    "tanh": VectorFunction(exponential.tanh, 14),
    "asinh": VectorFunction(exponential.asinh, 25),
    "acosh": VectorFunction(exponential.acosh, 22),
    "atanh": VectorFunction(exponential.atanh, 20),
    "erf": VectorFunction(exponential.erf, 30),
    "sin": VectorFunction(trigonometric.sin, 14),
    "cos": VectorFunction(trigonometric.cos, 14),
    "tan": VectorFunction(trigonometric.tan, 17),
    "asin": VectorFunction(trigonometric.asin, 11),
    "acos": VectorFunction(trigonometric.acos, 11),
    "atan": VectorFunction(trigonometric.atan, 14),
    "atan2": VectorFunction(trigonometric.atan2, 16),
    "pow": VectorFunction(powers.power, 45),
    "hypot": VectorFunction(algebraic.hypot, 14),
    "fmod": VectorFunction(algebraic.fmod, 16),
    "copysign": VectorFunction(floats.copysign, 1),
}
_FOR_FLOAT32 = _FOR_BOTH_DTYPES | {
    "one_plus_exp": VectorFunction(float32.one_plus_exp, 6),
    "tanh": VectorFunction(float32.tanh, 12),
    "erf": VectorFunction(float32.erf, 18),
    "normcdf": VectorFunction(float32.normal_cdf, 11),
}


def vector_function(name: str, dtype: DType) -> VectorFunction | None:
    """The function that has this name in C, if it is written here for that dtype."""
    return {FLOAT32: _FOR_FLOAT32, FLOAT64: _FOR_BOTH_DTYPES}.get(dtype, {}).get(name)
