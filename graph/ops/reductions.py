"""Ops that combine the elements along some axes."""

from collections.abc import Callable, Sequence
from typing import Any

from oarlock.graph.builder import apply, cast_to
from oarlock.graph.definition import LayoutKeepingOp, Slot, define_op, register, require_dtype
from oarlock.graph.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INDICES,
    INT32,
    INT64,
    NUMBERS,
    DType,
    accumulator_dtype,
    promote,
)
from oarlock.graph.ir.formula import constant, isnan, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided, in_logical_order
from oarlock.graph.layouts import ANY_LAYOUT, axis_order
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.views import expand_like
from oarlock.graph.program import Variable
from oarlock.graph.sizes import at_least, format_shape, normalize_axis, product, same_size


class Reduction(LayoutKeepingOp):
    """`axes` are distinct and not negative; with none, each element is reduced on its own."""

    needs_elements = False

    def result_dtype(self, x: TensorMeta, **attributes: Any) -> DType:
        require_dtype(x, NUMBERS)
        return x.dtype

    def reduce(self, loops: Loops, out: TensorMeta, x: Strided, axes: tuple[int, ...]) -> Strided:
        return loops.reduce(self.name, x, axes)

    def infer_meta(
        self,
        x: TensorMeta,
        *,
        axes: tuple[int, ...],
        keepdim: bool,
        allow_empty: bool = False,
        **attributes: Any,
    ) -> TensorMeta:
        if len({normalize_axis(axis, x.rank) for axis in axes}) < len(axes):
            raise ValueError(f"an axis can be reduced only once, but the axes are {list(axes)}")
        if self.needs_elements and not allow_empty and not all(at_least(x.shape[axis], 1) for axis in axes):
            raise ValueError(
                f"there is no {self.name} of nothing: {format_shape(x.shape)} is empty along {list(axes)}"
            )
        shape = (
            1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes
        )
        return TensorMeta(tuple(shape), self.result_dtype(x, **attributes))

    def infer_layout(self, kernel_layout: str, x: TensorMeta, *, axes: tuple[int, ...], **_: Any) -> str:
        """Keeps the layout, unless the axes that remain are in row-major order anyway."""
        kept = [axis for axis in axis_order(kernel_layout, x.rank) or () if axis not in axes]
        return ANY_LAYOUT if kept == sorted(kept) else kernel_layout

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, axes: tuple[int, ...], **_: Any) -> Strided:
        if order := out.axis_order:
            moved = tuple(order.index(axis % x.rank) for axis in axes)
            return in_logical_order(self.reduce(loops, out, x.take_axes(order), moved), out)
        return loops.reshape(self.reduce(loops, out, x, axes), out.shape)


def _with_axes(reduced: Variable, axes: tuple[int, ...], keepdim: bool) -> Variable:
    """`reduced`, in a shape that broadcasts against the input."""
    return reduced if keepdim or not reduced.ndim else apply("unsqueeze", reduced, axes=sorted(axes))


@define_op
class Sum(Reduction):
    """Booleans and integers are summed in int64, except that uint64 keeps its dtype."""

    name = "sum"

    def result_dtype(self, x: TensorMeta, **attributes: Any) -> DType:
        return x.dtype if x.dtype in FLOATS else accumulator_dtype(x.dtype)

    def reduce(self, loops: Loops, out: TensorMeta, x: Strided, axes: tuple[int, ...]) -> Strided:
        return loops.reduce(
            self.name, x if x.dtype == out.dtype else loops.map(lambda each: each.astype(INT64), x), axes
        )

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, *, axes: tuple[int, ...], keepdim: bool
    ) -> Variable:
        return expand_like(_with_axes(grad, axes, keepdim), x)


@define_op
class Prod(Sum):
    """Booleans and integers are multiplied in int64, except that uint64 keeps its dtype."""

    name = "prod"

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, *, axes: tuple[int, ...], keepdim: bool
    ) -> Variable:
        def over_group(kind: str, values: Variable) -> Variable:
            return apply(kind, values, axes=axes, keepdim=True)

        return _with_axes(grad, axes, keepdim) * product_of_others(x, over_group)


def product_of_others(x: Variable, over_group: Callable[[str, Variable], Variable]) -> Variable:
    """For each element, the product of the others in its group, with a correct gradient even at zeros.

    `over_group(kind, values)` gives each element the "sum" or "prod" of its group's values.
    """
    # In float64, the product of narrower floats does not vanish or overflow before the division.
    wide = x.astype(FLOAT64)
    is_zero = wide == 0
    factors, zeros, ones = choose(is_zero, 1, wide), choose(is_zero, wide, 0), is_zero.astype(INT64)
    others = over_group("sum", ones) - ones
    # If one other element is zero, the gradient flows through that factor. With two, the gradient is 0.
    other_zero = choose(others == 1, over_group("sum", zeros) - zeros, 0)
    return cast_to(over_group("prod", factors) / factors * choose(others == 0, 1, other_zero), x.dtype)


@define_op
class Mean(Reduction):
    """The mean of no elements is NaN."""

    name = "mean"

    def result_dtype(self, x: TensorMeta, **attributes: Any) -> DType:
        require_dtype(x, FLOATS)
        return x.dtype

    def reduce(self, loops: Loops, out: TensorMeta, x: Strided, axes: tuple[int, ...]) -> Strided:
        count = constant(product(x.shape[axis] for axis in axes), x.dtype)
        return loops.map(lambda total: total / count, loops.reduce("sum", x, axes))

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, *, axes: tuple[int, ...], keepdim: bool
    ) -> Variable:
        # float16 cannot count beyond 65,504.
        count = apply("count", x, axes=axes, dtype=promote(x.dtype, FLOAT32))
        wide = grad if grad.dtype == count.dtype else grad.astype(count.dtype)
        return expand_like(_with_axes(wide, axes, keepdim) / count, x)


class Extreme(Reduction):
    """max or min. NaN wins, and the elements that tie share the gradient equally, as in Paddle.

    With `allow_empty`, the max of no elements is the dtype's lowest value, and their min is its highest.
    """

    needs_elements = True

    def __init__(self, name: str) -> None:
        self.name = name

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, *, axes: tuple[int, ...], keepdim: bool, **_: Any
    ) -> Variable:
        ties = x == _with_axes(out, axes, keepdim)
        return choose(ties, _with_axes(grad, axes, keepdim) / apply("sum", ties, axes=axes, keepdim=True), 0)


class ArgExtreme(Reduction):
    """The first position of the max or min along one axis. NaN wins."""

    needs_elements = True

    def __init__(self, kind: str) -> None:
        self.name, self._kind = f"arg{kind}", kind

    def result_dtype(self, x: TensorMeta, **attributes: Any) -> DType:
        require_dtype(x, NUMBERS)
        result = TensorMeta((), attributes["dtype"])
        require_dtype(result, INDICES, "dtype")
        return result.dtype

    def reduce(self, loops: Loops, out: TensorMeta, x: Strided, axes: tuple[int, ...]) -> Strided:
        (axis,) = axes
        past_the_end = constant(x.shape[axis], INT64)
        candidates = loops.map(
            lambda each, best, index: where(each.equals(best) | isnan(each), index, past_the_end),
            x,
            loops.reduce(self._kind, x, axes),
            positions_along(loops, x, axis),
        )
        return loops.map(lambda index: index.astype(out.dtype), loops.reduce("min", candidates, axes))


class Quantifier(Reduction):
    """any or all."""

    def __init__(self, name: str, kind: str) -> None:
        self.name, self._kind = name, kind

    def result_dtype(self, x: TensorMeta, **attributes: Any) -> DType:
        return BOOL

    def reduce(self, loops: Loops, out: TensorMeta, x: Strided, axes: tuple[int, ...]) -> Strided:
        truths = loops.map(lambda each: each.astype(BOOL).astype(INT32), x)
        return loops.map(lambda extreme: extreme > 0, loops.reduce(self._kind, truths, axes))


for _kind, _quantifier in (("max", "any"), ("min", "all")):
    register(Extreme(_kind))
    register(ArgExtreme(_kind))
    register(Quantifier(_quantifier, _kind))


def positions_along(loops: Loops, x: Strided, axis: int) -> Strided:
    """0, 1, 2, ... along `axis`, in a shape that broadcasts against `x`."""
    return loops.map(position, shape=(x.shape[axis],)).take_axes([0, *[None] * (x.rank - axis % x.rank - 1)])


def broadcast_axes(shape: Sequence[Any], narrow: Sequence[Any]) -> tuple[int, ...]:
    """The axes of `shape` along which a tensor of shape `narrow` was stretched."""
    added = len(shape) - len(narrow)
    return tuple(axis for axis in range(len(shape)) if axis < added or narrow[axis - added] == 1)


@define_op
class SumLike(LayoutKeepingOp):
    """Sums `X` down to the shape of `Like`. Which axes that takes may be known only at run time."""

    name = "sum_like"
    inputs = (Slot("X"), Slot("Like", "metadata"))

    def infer_meta(self, x: TensorMeta, like: TensorMeta) -> TensorMeta:
        pairs = zip(reversed(like.shape), reversed(x.shape), strict=False)
        if like.rank > x.rank or not all(narrow == 1 or same_size(narrow, wide) for narrow, wide in pairs):
            raise ValueError(f"{format_shape(like.shape)} does not broadcast to {format_shape(x.shape)}")
        return TensorMeta(like.shape, x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, like: Strided) -> Strided:
        summed = loops.reduce("sum", x, broadcast_axes(x.shape, like.shape))
        return summed.take_axes(range(x.rank - like.rank, x.rank))

    def gradient(self, grad: Variable, out: Variable, x: Variable, like: Variable) -> Any:
        return expand_like(grad, x), None
