"""Ops that apply one scalar formula to each element of their broadcast operands."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oarlock.graph import builder, sizes
from oarlock.graph.builder import apply
from oarlock.graph.definition import OpDefinition, Slot, define_op, register, require_dtype
from oarlock.graph.dtypes import (
    ALL,
    BOOL,
    FLOAT32,
    FLOATS,
    INDICES,
    INT64,
    INTEGERS,
    NUMBERS,
    WIDE_FLOATS,
    DType,
    result_dtype,
)
from oarlock.graph.ir.formula import Expression, call, constant, isnan, one_plus_exp, sqrt, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided, in_logical_order
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.ops.narrow_forms import as_cast_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Size, broadcast_shapes


class PromotingOp(OpDefinition):
    """An op whose operands may differ in dtype: the planner casts each to the promoted dtype."""

    accepts: Sequence[DType] = NUMBERS
    # Slots that keep their own dtype.
    unpromoted: tuple[str, ...] = ()

    def common_dtype(self, *operands: TensorMeta) -> DType:
        dtype = operands[0].dtype
        if dtype in self.accepts and all(operand.dtype is dtype for operand in operands):
            return dtype
        dtype = result_dtype((operand.dtype, operand.rank) for operand in operands)
        if self.accepts is FLOATS and dtype not in FLOATS:
            return FLOAT32
        require_dtype(TensorMeta((), dtype), self.accepts, "the operands' dtype")
        return dtype

    def get_expected_kernel_type(
        self, backend: str, inputs: Mapping[str, Sequence[TensorMeta]], outputs: Sequence[TensorMeta]
    ) -> KernelKey:
        operands = [meta for slot, metas in inputs.items() if self._is_promoted(slot) for meta in metas]
        return KernelKey(backend, ANY_LAYOUT, self.common_dtype(*operands))

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        key = super().get_kernel_type_for_var(slot, meta, expected)
        return key._replace(dtype=meta.dtype) if self._is_promoted(slot) else key

    def _is_promoted(self, slot: str) -> bool:
        return slot not in self.unpromoted and self.slot(slot).use == "data"


class ElementwiseOp(PromotingOp):
    """Subclasses give `formula`. With `accepts = FLOATS`, integers are computed in float32."""

    broadcasts = True
    returns_bool = False

    def formula(self, *operands: Any, **attributes: Any) -> Expression:
        raise NotImplementedError

    def infer_meta(self, *operands: TensorMeta, **attributes: Any) -> TensorMeta:
        dtype = self.common_dtype(*operands)
        return TensorMeta(
            broadcast_shapes(*(each.shape for each in operands)), BOOL if self.returns_bool else dtype
        )

    def keeps_rows(self, out: TensorMeta, x: TensorMeta) -> bool:
        """The result's first size may be another operand's symbol. Broadcasting the rows is an error."""
        return out.rank == x.rank

    def lower(self, loops: Loops, out: TensorMeta, *operands: Strided, **attributes: Any) -> Strided:
        formula = functools.partial(self.formula, **attributes)
        if not out.axis_order:
            return loops.map(formula, *operands, shape=out.shape)
        in_memory_order = (each.broadcast_to(out.shape).take_axes(out.axis_order) for each in operands)
        return in_logical_order(loops.map(formula, *in_memory_order, shape=out.memory_shape), out)

    def shares_layout_with(self, slot: str) -> bool:
        return True


class TabledOp(ElementwiseOp):
    """An op without attributes, defined by one line of a table such as those below."""

    def __init__(
        self,
        name: str,
        arity: int,
        formula: Callable[..., Expression],
        gradient: Callable[..., Any] | None = None,
        accepts: Sequence[DType] = NUMBERS,
        returns_bool: bool = False,
        on_sizes: Callable[..., Size] | None = None,
        finds_overflow: bool = False,
    ) -> None:
        self.name, self.inputs = name, (Slot("X"), Slot("Y"))[:arity]
        self.accepts, self.returns_bool, self._finds_overflow = accepts, returns_bool, finds_overflow
        self._formula, self._gradient, self._on_sizes = formula, gradient, on_sizes

    def reads_rounded(self, are_unrounded: Sequence[bool]) -> bool:
        """If one side of a comparison is rounded, as a fed value is, the other side must be rounded too."""
        return self._finds_overflow or (self.returns_bool and not all(are_unrounded))

    def formula(self, *operands: Expression) -> Expression:
        return self._formula(*operands)

    def gradient(self, grad: Variable, out: Variable, *operands: Variable) -> Any:
        if self._gradient is None:  # The op is piecewise constant.
            zeros = builder.full(builder.shape_of(out), 0, out.dtype)
            return zeros if len(operands) == 1 else [zeros] * len(operands)
        # An integer or narrower operand takes part in the arithmetic as the kernel saw it.
        return self._gradient(grad, out, *(builder.cast_to(x, out.dtype) for x in operands))

    def infer_contents(self, *operands: TensorMeta) -> Sequence[Size] | None:
        contents = [operand.contents for operand in operands if operand.contents is not None]
        if self._on_sizes is None or len(contents) < len(operands):
            return None
        count = 0 if () in contents else max(map(len, contents))
        return [self._on_sizes(*(each[index % len(each)] for each in contents)) for index in range(count)]


def _unary(name: str, *arguments: Any, **options: Any) -> None:
    register(TabledOp(name, 1, *arguments, **options))


def _binary(name: str, *arguments: Any, **options: Any) -> None:
    register(TabledOp(name, 2, *arguments, **options))


def choose(condition: Variable, if_true: Any, if_false: Any) -> Variable:
    """Appends a `where` whose choices may be numbers."""
    return apply("where", condition, *builder.as_operands(if_true, if_false))


def _abs(x: Expression) -> Expression:
    return call("abs", x) if x.dtype in FLOATS else where(x < 0, -x, x)


def _sign(x: Expression) -> Expression:
    return where(isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def _rounding(function: str) -> Callable[[Expression], Expression]:
    return lambda x: call(function, x) if x.dtype in FLOATS else x


def _isinf(x: Expression) -> Expression:
    return call("abs", x).equals(math.inf) if x.dtype in FLOATS else constant(False, BOOL)


def _divmod(x: Expression, y: Expression) -> tuple[Expression, Expression]:
    """Python's `//` and `%`. For integers both are 0 where the divisor is 0."""
    if x.dtype in FLOATS:
        rest = call("fmod", x, y)
        wrong_side = ~rest.equals(0) & ((rest < 0) ^ (y < 0))
        # x - rest is a multiple of y, so this quotient is within rounding of a whole number.
        quotient = call("rint", (x - rest) / y - wrong_side.astype(x.dtype))
        # A zero quotient has the sign of x / y, and a zero remainder that of y.
        zero = where(y < 0, constant(-0.0, x.dtype), 0.0)
        quotient = where(y.equals(0), x / y, where(quotient.equals(0), x / y * 0, quotient))
        return quotient, where(wrong_side, rest + y, where(rest.equals(0), zero, rest))
    quotient, rest = _truncated_divmod(x, y)
    wrong_side = ~rest.equals(0) & ((rest < 0) ^ (y < 0))
    return quotient - wrong_side.astype(x.dtype), where(wrong_side, rest + y, rest)


def _truncated_divmod(x: Expression, y: Expression) -> tuple[Expression, Expression]:
    """C's `/` and `%` of integers. Both are 0 where the divisor is 0."""
    # The machine's division traps on 0, and on -1 when the dividend is the smallest integer.
    negates = y.equals(-1) if x.dtype.kind == "i" else constant(False, BOOL)
    divisor = where(y.equals(0) | negates, 1, y)
    return where(y.equals(0), 0, where(negates, -x, call("quotient", x, divisor))), call(
        "modulus", x, divisor
    )


def _pow_gradient(grad: Variable, out: Variable, x: Variable, y: Variable) -> Any:
    # The limits at y = 0 and x = 0 are 0, where the plain formulas give 0 * inf.
    return grad * y * x ** choose(y == 0, 1, y - 1), grad * out * apply("log", choose(x == 0, 1, x))


def _share(grad: Variable, wins: Variable, ties: Variable) -> Variable:
    return choose(wins, grad, choose(ties, grad * 0.5, 0))


def _function(name: str, gradient: Callable[..., Any]) -> None:
    _unary(name, functools.partial(call, name), gradient, FLOATS)


_function("exp", lambda grad, out, x: grad * out)
_function("expm1", lambda grad, out, x: grad * apply("exp", x))
_function("log", lambda grad, out, x: grad / x)
_function("log1p", lambda grad, out, x: grad / (x + 1))
_function("sqrt", lambda grad, out, x: grad * 0.5 / out)
_function("tanh", lambda grad, out, x: grad * (1 - out * out))
_function("erf", lambda grad, out, x: grad * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x)))
_function("sin", lambda grad, out, x: grad * apply("cos", x))
_function("cos", lambda grad, out, x: -grad * apply("sin", x))
_function("tan", lambda grad, out, x: grad * (1 + out * out))
_function("log2", lambda grad, out, x: grad / (x * math.log(2)))
_function("log10", lambda grad, out, x: grad / (x * math.log(10)))
_unary("rsqrt", lambda x: 1 / sqrt(x), lambda grad, out, x: grad * -0.5 * out / x, FLOATS)
_unary("reciprocal", lambda x: 1 / x, lambda grad, out, x: -grad * out * out, FLOATS)
_unary("sigmoid", lambda x: 1 / one_plus_exp(-x), lambda grad, out, x: grad * out * (1 - out), FLOATS)
_unary("relu", lambda x: where(x < 0, 0, x), lambda grad, out, x: choose(out > 0, grad, 0))
_unary("square", lambda x: x * x, lambda grad, out, x: grad * 2 * x)
_unary("neg", operator.neg, lambda grad, out, x: -grad, on_sizes=operator.neg)
_unary("abs", _abs, lambda grad, out, x: grad * apply("sign", x))
_unary("sign", _sign)
_unary("floor", _rounding("floor"))
_unary("ceil", _rounding("ceil"))
_unary("round", _rounding("rint"))
_unary("isnan", isnan, accepts=ALL, returns_bool=True)
# Programs use these two to detect overflow of a 16-bit dtype, so they must see the rounded value.
_unary("isinf", _isinf, accepts=ALL, returns_bool=True, finds_overflow=True)
_unary("isfinite", lambda x: ~(isnan(x) | _isinf(x)), accepts=ALL, returns_bool=True, finds_overflow=True)
_unary("logical_not", lambda x: ~x.astype(BOOL), accepts=ALL, returns_bool=True)
_unary("bitwise_not", operator.invert, accepts=(BOOL, *INTEGERS))

_binary(
    "add",
    lambda x, y: x | y if x.dtype == BOOL else x + y,
    lambda grad, out, x, y: (grad, grad),
    ALL,
    on_sizes=operator.add,
)
_binary("subtract", operator.sub, lambda grad, out, x, y: (grad, -grad), on_sizes=operator.sub)
_binary(
    "multiply",
    lambda x, y: x & y if x.dtype == BOOL else x * y,
    lambda grad, out, x, y: (grad * y, grad * x),
    ALL,
    on_sizes=operator.mul,
)
_binary("divide", operator.truediv, lambda grad, out, x, y: (grad / y, -grad * out / y), FLOATS)
_binary("floor_divide", lambda x, y: _divmod(x, y)[0], on_sizes=sizes.floor_divide)
_binary(
    "trunc_divide", lambda x, y: _truncated_divmod(x, y)[0], accepts=INTEGERS, on_sizes=sizes.trunc_divide
)
_binary(
    "remainder",
    lambda x, y: _divmod(x, y)[1],
    lambda grad, out, x, y: (grad, -grad * (x // y)),
    on_sizes=sizes.remainder,
)
_binary("pow", functools.partial(call, "pow"), _pow_gradient)
_binary(
    "maximum",
    lambda x, y: where((x > y) | isnan(x), x, y),
    lambda grad, out, x, y: (_share(grad, x > y, x == y), _share(grad, y > x, x == y)),
    on_sizes=functools.partial(sizes.derive, max),
)
_binary(
    "minimum",
    lambda x, y: where((x < y) | isnan(x), x, y),
    lambda grad, out, x, y: (_share(grad, x < y, x == y), _share(grad, y < x, x == y)),
    on_sizes=functools.partial(sizes.derive, min),
)

_PREDICATES: dict[str, Callable[[Expression, Expression], Expression]] = {
    "equal": Expression.equals,
    "not_equal": lambda x, y: ~x.equals(y),
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": lambda x, y: x.astype(BOOL) & y.astype(BOOL),
    "logical_or": lambda x, y: x.astype(BOOL) | y.astype(BOOL),
    "logical_xor": lambda x, y: x.astype(BOOL) ^ y.astype(BOOL),
}
for _name, _formula in _PREDICATES.items():
    _binary(_name, _formula, accepts=ALL, returns_bool=True)
_binary("bitwise_and", operator.and_, accepts=(BOOL, *INTEGERS))
_binary("bitwise_or", operator.or_, accepts=(BOOL, *INTEGERS))
_binary("bitwise_xor", operator.xor, accepts=(BOOL, *INTEGERS))


@define_op
class Where(ElementwiseOp):
    name = "where"
    inputs = (Slot("Condition"), Slot("X"), Slot("Y"))
    accepts = ALL
    unpromoted = ("Condition",)

    def infer_meta(self, condition: TensorMeta, x: TensorMeta, y: TensorMeta) -> TensorMeta:  # type: ignore[override]
        require_dtype(condition, [BOOL], "the condition")
        return TensorMeta(broadcast_shapes(condition.shape, x.shape, y.shape), self.common_dtype(x, y))

    def formula(self, condition: Expression, x: Expression, y: Expression) -> Expression:
        return where(condition, x, y)

    def gradient(self, grad: Variable, out: Variable, condition: Variable, x: Variable, y: Variable) -> Any:
        return None, choose(condition, grad, 0), choose(condition, 0, grad)


@define_op
class Cast(ElementwiseOp):
    """A float that does not fit the integer type saturates, and NaN becomes 0.

    If it `is_implicit`, a reader that computes in another dtype takes the value from before the cast.
    If it `is_repeated`, as a plan's may be, each reader casts for itself, so a wide copy is never stored.
    """

    name = "cast"
    accepts = ALL

    def infer_meta(self, x: TensorMeta, *, dtype: DType, **_: bool) -> TensorMeta:  # type: ignore[override]
        return TensorMeta(x.shape, dtype)

    def infer_contents(self, x: TensorMeta, *, dtype: DType, **_: bool) -> Sequence[Size] | None:
        return x.contents

    def formula(self, x: Expression, *, dtype: DType, **_: bool) -> Expression:
        return x.astype(dtype)

    def lower(self, loops: Loops, out: TensorMeta, *operands: Strided, **attributes: Any) -> Strided:
        if attributes.get("is_repeated"):
            return loops.widen(lambda x: x.astype(out.dtype), *operands)
        return as_cast_of(loops, operands[0], super().lower(loops, out, *operands, **attributes))

    def gradient(self, grad: Variable, out: Variable, x: Variable, **_: Any) -> Variable:
        return grad

    def only_rounds(self, attributes: Mapping[str, Any]) -> bool:
        return bool(attributes.get("is_implicit"))


@define_op
class BitCast(ElementwiseOp):
    """The bits of float32 or float64 as a signed integer of that width, or the reverse."""

    name = "bitcast"
    accepts = (*INDICES, *WIDE_FLOATS)

    def infer_meta(self, x: TensorMeta) -> TensorMeta:  # type: ignore[override]
        require_dtype(x, self.accepts)
        return TensorMeta(x.shape, _of_same_width(x.dtype))

    def formula(self, x: Expression) -> Expression:
        return Expression("bitcast", _of_same_width(x.dtype), x)


def _of_same_width(dtype: DType) -> DType:
    return next(each for each in BitCast.accepts if each != dtype and each.itemsize == dtype.itemsize)


@define_op
class Scale(ElementwiseOp):
    """`x * scale + bias`, or `(x + bias) * scale`, in the dtype of `x`."""

    name = "scale"

    def formula(self, x: Expression, *, scale: float, bias: float, bias_after_scale: bool) -> Expression:
        factor, shift = (
            constant(value, x.dtype) if x.dtype in FLOATS else constant(int(value), INT64).astype(x.dtype)
            for value in (scale, bias)
        )
        return x * factor + shift if bias_after_scale else (x + shift) * factor

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, scale: float, **_: Any) -> Variable:
        return grad * scale


@define_op
class Power(ElementwiseOp):
    """`x` to a constant exponent. Small whole exponents and square roots need no `pow`."""

    name = "power"

    def infer_meta(self, x: TensorMeta, *, exponent: float) -> TensorMeta:  # type: ignore[override]
        if x.dtype not in FLOATS and not float(exponent).is_integer():
            raise TypeError(f"an integer tensor cannot be raised to {exponent}; cast it to a float first")
        return TensorMeta(x.shape, self.common_dtype(x))

    def formula(self, x: Expression, *, exponent: float) -> Expression:
        if exponent in (1, 2, 3, 4):
            return functools.reduce(operator.mul, [x] * int(exponent))
        if x.dtype in FLOATS and exponent in (-1, -2):
            return 1 / x if exponent == -1 else 1 / x / x
        if abs(exponent) == 0.5:
            # Unlike a square root, a power of -0 or -inf is that of their size.
            root = sqrt(where(x.equals(-math.inf), math.inf, x + 0))
            return root if exponent > 0 else 1 / root
        return call("pow", x, exponent)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, exponent: float) -> Variable:
        return grad * exponent * x ** (exponent - 1 if exponent else 0)
