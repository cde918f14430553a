"""Initializers, under fluid's names. A `seed` other than 0 always gives the same values."""

from typing import Any

from oarlock.arguments import refuse
from oarlock.fluid.layers.random import gaussian_random, uniform_random
from oarlock.graph.dtypes import DType
from oarlock.graph.program import Variable
from oarlock.nn import initializer
from oarlock.nn.initializer import Bilinear, Initializer, set_global_initializer

__all__ = [
    "MSRA",
    "Bilinear",
    "BilinearInitializer",
    "Constant",
    "ConstantInitializer",
    "Initializer",
    "MSRAInitializer",
    "Normal",
    "NormalInitializer",
    "NumpyArrayInitializer",
    "TruncatedNormal",
    "TruncatedNormalInitializer",
    "Uniform",
    "UniformInitializer",
    "Xavier",
    "XavierInitializer",
    "set_global_initializer",
]

_SEED_ADVICE = "set the startup program's random_seed"


class ConstantInitializer(initializer.Constant):
    """`force_cpu` is a hint: state moves to where it is read."""

    def __init__(self, value: float = 0.0, force_cpu: bool = False) -> None:
        super().__init__(value)


class UniformInitializer(Initializer):
    def __init__(self, low: float = -1.0, high: float = 1.0, seed: int = 0) -> None:
        self._settings = (low, high, seed)

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        return uniform_random(shape, dtype, *self._settings)


class NormalInitializer(Initializer):
    def __init__(self, loc: float = 0.0, scale: float = 1.0, seed: int = 0) -> None:
        self._settings = (loc, scale, seed)

    def values(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        return gaussian_random(shape, *self._settings, dtype)


class TruncatedNormalInitializer(initializer.TruncatedNormal):
    """Within two deviations of the mean."""

    def __init__(self, loc: float = 0.0, scale: float = 1.0, seed: int = 0) -> None:
        refuse("TruncatedNormal", _SEED_ADVICE, seed=seed or None)
        super().__init__(loc, scale, loc - 2 * scale, loc + 2 * scale)


class XavierInitializer(initializer.XavierNormal):
    def __init__(
        self, uniform: bool = True, fan_in: float | None = None, fan_out: float | None = None, seed: int = 0
    ) -> None:
        refuse("Xavier", _SEED_ADVICE, seed=seed or None)
        super().__init__(fan_in, fan_out)
        self._is_uniform = uniform


class MSRAInitializer(initializer.KaimingNormal):
    def __init__(self, uniform: bool = True, fan_in: float | None = None, seed: int = 0) -> None:
        refuse("MSRA", _SEED_ADVICE, seed=seed or None)
        super().__init__(fan_in)
        self._is_uniform = uniform


class NumpyArrayInitializer(initializer.Assign):
    def __init__(self, value: Any) -> None:
        super().__init__(value)


BilinearInitializer = Bilinear
Constant = ConstantInitializer
MSRA = MSRAInitializer
Normal = NormalInitializer
TruncatedNormal = TruncatedNormalInitializer
Uniform = UniformInitializer
Xavier = XavierInitializer
