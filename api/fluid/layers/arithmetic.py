"""Elementwise arithmetic, reductions and matmuls."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from oarlock import tensor
from oarlock.arguments import Axes, Tensor, as_integer, as_integers, as_number, as_variable
from oarlock.fluid.layers.activation import activated, with_old_act
from oarlock.fluid.layers.conventions import as_matrix, into, ranked
from oarlock.graph.builder import apply, size_of
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.program import Variable
from oarlock.optimizer.settings import positive
from oarlock.tensor import clip

__all__ = [
    "clip",
    "clip_by_norm",
    "cos_sim",
    "cumsum",
    "elementwise_add",
    "elementwise_div",
    "elementwise_floordiv",
    "elementwise_max",
    "elementwise_min",
    "elementwise_mod",
    "elementwise_mul",
    "elementwise_pow",
    "elementwise_sub",
    "has_inf",
    "has_nan",
    "isfinite",
    "l2_normalize",
    "matmul",
    "mean",
    "mul",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "scale",
    "sum",
    "sums",
]


class _Elementwise(Protocol):
    def __call__(
        self, x: Tensor, y: Tensor, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable: ...


class _Reduction(Protocol):
    def __call__(
        self, input: Tensor, dim: Axes | None = None, keep_dim: bool = False, name: str | None = None
    ) -> Variable: ...


def _from_axis(small: Variable, large: Variable, axis: int) -> Variable:
    """`small` with axes that broadcast it from `axis` of `large` on. Its last sizes of 1 may stick out."""
    spare = large.ndim - small.ndim - axis
    if axis < 0 or (spare < 0 and (axis > large.ndim or set(small.shape[spare:]) != {1})):
        raise ValueError(f"{small!r} does not fit into {large!r} from axis {axis} on")
    if spare < 0:
        return tensor.squeeze(small, range(spare, 0))
    return tensor.unsqueeze(small, [-1] * spare) if spare else small


def _elementwise(function: Callable[[Variable, Variable], Variable]) -> _Elementwise:
    def elementwise(
        x: Tensor, y: Tensor, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable:
        """The operand of lower rank lines up with the other from `axis` on, or with -1 at its end."""
        left, right, start = as_variable(x, "x"), as_variable(y, "y"), as_integer(axis, "axis")
        if start != -1 and left.ndim >= right.ndim:
            right = _from_axis(right, left, start)
        elif start != -1:
            left = _from_axis(left, right, start)
        return activated(function(left, right), act)

    return elementwise


def _divide(x: Variable, y: Variable) -> Variable:
    """Integers give an integer, rounded towards zero."""
    if x.dtype in FLOATS or y.dtype in FLOATS:
        return x / y
    floor = x // y
    return tensor.where((floor < 0) & (floor * y != x), floor + 1, floor)


scale = with_old_act(tensor.scale)
elementwise_add = _elementwise(tensor.add)
elementwise_sub = _elementwise(tensor.subtract)
elementwise_mul = _elementwise(tensor.multiply)
elementwise_div = _elementwise(_divide)
elementwise_max = _elementwise(tensor.maximum)
elementwise_min = _elementwise(tensor.minimum)
elementwise_pow = _elementwise(tensor.pow)
elementwise_mod = _elementwise(tensor.remainder)
elementwise_floordiv = _elementwise(tensor.floor_divide)


def _reduction(function: Callable[..., Variable]) -> _Reduction:
    def reduce(
        input: Tensor, dim: Axes | None = None, keep_dim: bool = False, name: str | None = None
    ) -> Variable:
        """Over all axes if `dim` is None or empty. The result has the input's dtype."""
        x, axes = as_variable(input), () if dim is None else as_integers(dim, "dim")
        result = function(x, axis=axes or None, keepdim=keep_dim)
        return ranked(result if result.dtype == x.dtype else result.astype(x.dtype))

    return reduce


reduce_sum = _reduction(tensor.sum)
reduce_mean = _reduction(tensor.mean)
reduce_prod = _reduction(tensor.prod)
reduce_max = _reduction(tensor.max)
reduce_min = _reduction(tensor.min)
reduce_all = _reduction(tensor.all)
reduce_any = _reduction(tensor.any)


def mean(x: Tensor, name: str | None = None) -> Variable:
    return reduce_mean(x)


def sum(x: Variable | Sequence[Variable]) -> Variable:
    """The elementwise sum of a list. `reduce_sum` adds up one tensor."""
    return tensor.add_n(x)


def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    return into(out, tensor.add_n(input))


def cumsum(x: Tensor, axis: int | None = None, exclusive: Any = None, reverse: Any = None) -> Variable:
    """Along the last axis by default."""
    along = -1 if axis is None else as_integer(axis, "axis")
    return apply("cumsum", x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


def isfinite(x: Tensor) -> Variable:
    """Whether all elements are."""
    return reduce_all(tensor.isfinite(x))


def has_inf(x: Tensor) -> Variable:
    return reduce_any(tensor.isinf(x))


def has_nan(x: Tensor) -> Variable:
    return reduce_any(tensor.isnan(x))


def matmul(
    x: Tensor,
    y: Tensor,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    """A vector is a row on the left and a column on the right, before it is transposed."""
    x, y = as_variable(x, "x"), as_variable(y, "y")
    x = tensor.unsqueeze(x, 0) if transpose_x and x.ndim == 1 else x
    y = tensor.unsqueeze(y, 1) if transpose_y and y.ndim == 1 else y
    product = ranked(tensor.matmul(x, y, transpose_x, transpose_y))
    return product if as_number(alpha, "alpha") == 1 else product * alpha


def mul(
    x: Tensor, y: Tensor, x_num_col_dims: int = 1, y_num_col_dims: int = 1, name: str | None = None
) -> Variable:
    """Contracts the axes of `x` from `x_num_col_dims` on with the first `y_num_col_dims` of `y`."""
    x, y = as_variable(x, "x"), as_variable(y, "y")
    kept, summed = as_integer(x_num_col_dims, "x_num_col_dims"), as_integer(y_num_col_dims, "y_num_col_dims")
    if not (0 < kept < x.ndim and 0 < summed < y.ndim):
        raise ValueError(f"mul cannot divide the axes of {x!r} at {kept}, and those of {y!r} at {summed}")
    product = (x if kept == x.ndim - 1 else tensor.flatten(x, kept)) @ as_matrix(y, summed)
    if summed == y.ndim - 1:
        return product
    return tensor.unflatten(product, -1, [size_of(y, axis) for axis in range(summed, y.ndim)])


def cos_sim(X: Tensor, Y: Tensor) -> Variable:
    """[N, 1]: the cosine between each sample of `X` and that of `Y`, which may have only one."""
    x, y = as_matrix(as_variable(X, "X"), 1), as_matrix(as_variable(Y, "Y"), 1)
    lengths = [tensor.sqrt(reduce_sum(each * each, 1, True)) for each in (x, y)]
    return reduce_sum(x * y, 1, True) / (lengths[0] * lengths[1])


def l2_normalize(x: Tensor, axis: int, epsilon: float = 1e-12, name: str | None = None) -> Variable:
    """`epsilon` is added to the sum of squares."""
    x = as_variable(x)
    return x / tensor.sqrt(reduce_sum(x * x, 0 if x.ndim == 1 else axis, True) + epsilon)


def clip_by_norm(x: Tensor, max_norm: float, name: str | None = None) -> Variable:
    """Scales `x` down to an L2 norm of `max_norm`, if it is longer."""
    x, limit = as_variable(x), positive(max_norm, "max_norm")
    # The root is never taken of 0, where it has no gradient.
    return x * (limit / tensor.sqrt(tensor.maximum(tensor.sum(x * x), limit**2)))
