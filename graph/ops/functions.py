"""Elementwise functions beyond basic arithmetic, and the small ops that composed functions rest on."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from oarlock.graph.builder import apply, cast_to, elementwise, full, shape_of
from oarlock.graph.definition import OpDefinition, Slot, define_op, register, require_dtype
from oarlock.graph.dtypes import BOOL, FLOAT64, FLOATS, INTEGERS, DType
from oarlock.graph.ir.formula import Expression, call, checked, constant, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import TabledOp, choose
from oarlock.graph.ops.reductions import Reduction
from oarlock.graph.program import Variable
from oarlock.graph.sizes import format_shape, same_shape

# B(2n) / 2n, from the Bernoulli numbers. From 10 on, the first term left out is below 1e-16.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_SERIES_START = 10


def digamma(x: Variable) -> Variable:
    """Appends the derivative of lgamma, worked out in float64. It is NaN at the negative integers."""
    wide = x.astype(FLOAT64)
    is_reflected = wide < 0
    positive = choose(is_reflected, 1 - wide, wide)
    large = positive + _SERIES_START
    inverse_square = (1 / large) ** 2
    series = inverse_square * _DIGAMMA_SERIES[-1]
    for coefficient in reversed(_DIGAMMA_SERIES[:-1]):
        series = (series + coefficient) * inverse_square
    result = apply("log", large) - 0.5 / large - series
    for step in reversed(range(_SERIES_START)):
        result = result - 1 / (positive + step)
    # The nearest integer is subtracted before multiplying by pi, which keeps the angle exact near the poles.
    fraction = choose(is_reflected, wide - apply("round", wide), 0.25)
    reflected = choose(fraction == 0, math.nan, result - math.pi / apply("tan", fraction * math.pi))
    return cast_to(choose(is_reflected, reflected, result), x.dtype)


def _from_c_library(name: str, gradient: Callable[..., Any], arity: int = 1) -> None:
    """Defines an op for a function that the C library and CUDA both have under this name."""
    register(TabledOp(name, arity, functools.partial(call, name), gradient, FLOATS))


def _or_one(length: Variable) -> Variable:
    """The length, or 1 where it is 0, so that dividing by it gives a gradient of 0 at the origin."""
    return choose(length == 0, 1, length)


def _atan2_gradient(grad: Variable, out: Variable, x: Variable, y: Variable) -> Any:
    length = _or_one(apply("hypot", x, y))
    return grad * (y / length / length), -grad * (x / length / length)


def _copysign_gradient(grad: Variable, out: Variable, x: Variable, y: Variable) -> Any:
    return grad * apply("sign", x) * apply("sign", out), full(shape_of(out), 0, out.dtype)


# The gradients are factored so that they neither cancel near 1 nor overflow for a large x.
_from_c_library("asin", lambda grad, out, x: grad / apply("sqrt", (1 - x) * (1 + x)))
_from_c_library("acos", lambda grad, out, x: -grad / apply("sqrt", (1 - x) * (1 + x)))
_from_c_library("atan", lambda grad, out, x: grad / (1 + x * x))
_from_c_library("sinh", lambda grad, out, x: grad * apply("cosh", x))
_from_c_library("cosh", lambda grad, out, x: grad * apply("sinh", x))
_from_c_library("asinh", lambda grad, out, x: grad / elementwise("hypot", x, 1))
_from_c_library("acosh", lambda grad, out, x: grad / (apply("sqrt", x - 1) * apply("sqrt", x + 1)))
_from_c_library("atanh", lambda grad, out, x: grad / ((1 - x) * (1 + x)))
_from_c_library("lgamma", lambda grad, out, x: grad * digamma(x))
_from_c_library("atan2", _atan2_gradient, arity=2)
_from_c_library(
    "hypot", lambda grad, out, x, y: (grad * (x / _or_one(out)), grad * (y / _or_one(out))), arity=2
)
_from_c_library("copysign", _copysign_gradient, arity=2)


def _shift_right(x: Expression, count: Expression) -> Expression:
    """A logical shift. A count that is negative, or at least the dtype's width, gives 0."""
    fits = (count >= 0) & (count < 8 * x.dtype.itemsize)
    return where(fits, call("shift_right", x, where(fits, count, 0)), 0)


def _shift_left(x: Expression, count: Expression) -> Expression:
    last = 8 * x.dtype.itemsize - 1
    top_bit = constant(2**last if x.dtype.kind == "u" else -(2**last), x.dtype)
    return x * _shift_right(top_bit, last - count)


register(TabledOp("shift_left", 2, _shift_left, accepts=INTEGERS))
register(TabledOp("shift_right", 2, _shift_right, accepts=INTEGERS))


@define_op
class FiniteMax(Reduction):
    """The max if it is finite, and otherwise 0, also for no elements.

    It is the offset or scale that keeps a sum in range. The result does not depend on that choice, so no
    gradient flows through it.
    """

    name = "finite_max"

    def result_dtype(self, x: TensorMeta, **attributes: Any) -> DType:
        require_dtype(x, FLOATS)
        return x.dtype

    def reduce(self, loops: Loops, out: TensorMeta, x: Strided, axes: tuple[int, ...]) -> Strided:
        largest = loops.reduce("max", x, axes)
        return loops.map(lambda each: where(call("abs", each) < math.inf, each, 0), largest)

    def gradient(self, *_: Any, **__: Any) -> None:
        return None


def breach_message(rule: str) -> str:
    """The text of a failed `require_elements`, as a template for the element's number."""
    return rule.replace("{", "{{").replace("}", "}}") + ", but number {index} of {limit} breaks that rule"


@define_op
class RequireElements(OpDefinition):
    """`X`, unless an element of `Valid`, which has its shape, is false. Then the run fails with `rule`."""

    name = "require_elements"
    inputs = (Slot("X"), Slot("Valid"))

    def infer_meta(self, x: TensorMeta, valid: TensorMeta, *, rule: str) -> TensorMeta:
        require_dtype(valid, [BOOL], "the condition")
        if not same_shape(x.shape, valid.shape):
            raise ValueError(f"the condition must have shape {format_shape(x.shape)}, but it is {valid}")
        return TensorMeta(x.shape, x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, valid: Strided, *, rule: str) -> Strided:
        def formula(element: Expression, holds: Expression) -> Expression:
            return where(checked(holds, position(), out.size, breach_message(rule)), element, 0)

        return loops.map(formula, x, valid, shape=out.shape)

    def gradient(self, grad: Variable, *_: Any, **__: Any) -> Sequence[Variable | None]:
        return grad, None
