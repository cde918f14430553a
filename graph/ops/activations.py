"""Activations that are one formula."""

import math
from typing import Any

from oarlock.graph.builder import apply, elementwise
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES
from oarlock.graph.ir.formula import Expression, call, exp, log, one_plus_exp, where
from oarlock.graph.ops.elementwise import ElementwiseOp, choose
from oarlock.graph.program import Variable

# The approximate GELU is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def widened(x: Variable) -> Variable:
    """A 16-bit float as float32, for arithmetic whose steps would overflow or round too much."""
    return x.astype(FLOAT32) if x.dtype in HALVES else x


def _clipped(x: Expression, low: float, high: float) -> Expression:
    """In this form each side is one vector instruction, and NaN passes through both."""
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


@define_op
class Clip(ElementwiseOp):
    """`x`, but no less than `low` and no more than `high`. On a bound the gradient is 0."""

    name = "clip"
    accepts = FLOATS

    def formula(self, x: Expression, *, low: float, high: float) -> Expression:
        return _clipped(x, low, high)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, low: float, high: float) -> Variable:
        return choose((x <= low) | (x >= high), 0, grad)


@define_op
class HardSwish(ElementwiseOp):
    """`x * clip(x + 3, 0, 6) / 6`."""

    name = "hard_swish"
    accepts = FLOATS

    def formula(self, x: Expression) -> Expression:
        return x * (_clipped(x + 3, 0, 6) * (1 / 6))

    def gradient(self, grad: Variable, out: Variable, x: Variable) -> Variable:
        return grad * choose(x <= -3, 0, choose(x >= 3, 1, widened(x) * (1 / 3) + 0.5))


def _normal_cdf(x: Expression) -> Expression:
    return call("normcdf", x) if x.dtype == FLOAT32 else (call("erf", x * math.sqrt(0.5)) + 1) * 0.5


def _normal_density(x: Variable) -> Variable:
    return apply("exp", x * x * -0.5) * (1 / math.sqrt(math.tau))


@define_op
class NormalCdf(ElementwiseOp):
    name = "normal_cdf"
    accepts = FLOATS

    def formula(self, x: Expression) -> Expression:
        return _normal_cdf(x)

    def gradient(self, grad: Variable, out: Variable, x: Variable) -> Variable:
        return grad * _normal_density(x)


@define_op
class Gelu(ElementwiseOp):
    """`x` times the normal distribution function, or with `approximate` a sigmoid that is close to that."""

    name = "gelu"
    accepts = FLOATS

    def formula(self, x: Expression, *, approximate: bool) -> Expression:
        if approximate:
            return x / one_plus_exp(x * (x * x * -_CUBIC - _LINEAR))
        return x * _normal_cdf(x)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, approximate: bool) -> Variable:
        x = widened(x)
        if approximate:
            gate = apply("sigmoid", x * (x * x * _CUBIC + _LINEAR))
            # Multiplied in this order, a saturated sigmoid gives 0 before a power of x can overflow.
            slope = gate * (1 - gate) * x
            return grad * (gate + slope * _LINEAR + slope * x * x * (3 * _CUBIC))
        return grad * (apply("normal_cdf", x) + x * _normal_density(x))


@define_op
class Softplus(ElementwiseOp):
    """log(1 + exp(x)), accurate at both ends."""

    name = "softplus"
    accepts = FLOATS

    def formula(self, x: Expression) -> Expression:
        return where(x < 0, 0, x) + call("log1p", exp(-call("abs", x)))

    def gradient(self, grad: Variable, out: Variable, x: Variable) -> Variable:
        return grad * apply("sigmoid", x)


@define_op
class Elu(ElementwiseOp):
    """`x` where it is positive, and elsewhere `alpha * (exp(x) - 1)`."""

    name = "elu"
    accepts = FLOATS

    def formula(self, x: Expression, *, alpha: float) -> Expression:
        return where(x > 0, x, call("expm1", x) * alpha)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, alpha: float) -> Variable:
        return choose(x > 0, grad, grad * apply("exp", choose(x > 0, 0, x)) * alpha)


@define_op
class BinaryCrossEntropy(ElementwiseOp):
    """The loss of a probability against a label. Each logarithm is clamped at -100, and keeps a gradient."""

    name = "binary_cross_entropy"
    inputs = (Slot("X"), Slot("Label"))
    accepts = FLOATS

    def formula(self, x: Expression, label: Expression) -> Expression:
        hit, miss = log(x), where(x.equals(1), -100, call("log1p", -x))
        return (label - 1) * miss - label * where(hit < -100, -100, hit)

    def gradient(self, grad: Variable, out: Variable, x: Variable, label: Variable) -> Any:
        x = widened(x)
        for_x = grad * (x - label) / elementwise("maximum", x * (1 - x), 1e-12)
        return for_x, grad * (elementwise(self.name, x, 1) - elementwise(self.name, x, 0))
