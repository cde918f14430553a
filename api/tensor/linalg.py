"""Products of vectors and matrices, and matrices with a diagonal."""

from typing import SupportsIndex

from oarlock.arguments import Tensor, as_integer, as_number, as_variable
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import FLOAT32, FLOAT64, HALVES
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.views import expand_like, with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis, same_shape, same_size
from oarlock.tensor.arranging import diagonal
from oarlock.tensor.contraction import sum_of_products, unflattened
from oarlock.tensor.indexing import index_put
from oarlock.tensor.manipulation import concat, expand, flatten, unsqueeze
from oarlock.tensor.reductions import sum
from oarlock.tensor.sized import arange, split
from oarlock.tensor.statistics import vector_norm

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "cdist",
    "cross",
    "diag",
    "diagflat",
    "dot",
    "inner",
    "kron",
    "matmul",
    "mm",
    "mv",
    "outer",
    "trace",
    "vecdot",
]

_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
# Paddle's limit for the first of those modes.
_MOST_SUBTRACTED_ROWS = 25


def matmul(
    x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Variable:
    return apply("matmul", x, y, transpose_x=bool(transpose_x), transpose_y=bool(transpose_y))


def mm(input: Tensor, mat2: Tensor, name: str | None = None) -> Variable:
    return matmul(input, mat2)


def bmm(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    x, y = as_variable(x), as_variable(y)
    if x.ndim != 3 or y.ndim != 3 or not same_size(x.meta.shape[0], y.meta.shape[0]):
        raise ValueError(f"bmm needs two batches of as many matrices, but got {x!r} and {y!r}; use matmul")
    return matmul(x, y)


def mv(x: Tensor, vec: Tensor, name: str | None = None) -> Variable:
    x, vec = as_variable(x), as_variable(vec)
    if (x.ndim, vec.ndim) != (2, 1):
        raise ValueError(f"mv needs a matrix and a vector, but got {x!r} and {vec!r}; use matmul")
    return matmul(x, vec)


def _added(input: Tensor, product: Variable, beta: float, alpha: float) -> Variable:
    """With a beta of 0 the input is not read, as in BLAS, so its NaNs do not spread."""
    beta, alpha = as_number(beta, "beta"), as_number(alpha, "alpha")
    term = expand_like(as_variable(input), product)
    result = product if alpha == 1 else product * alpha
    return result if beta == 0 else result + (term if beta == 1 else term * beta)


def addmm(
    input: Tensor, x: Tensor, y: Tensor, beta: float = 1.0, alpha: float = 1.0, name: str | None = None
) -> Variable:
    """beta * input + alpha * (x @ y)."""
    x, y = as_variable(x), as_variable(y)
    if (x.ndim, y.ndim) != (2, 2):
        raise ValueError(f"addmm multiplies two matrices, but got {x!r} and {y!r}; use matmul")
    return _added(input, matmul(x, y), beta, alpha)


def baddbmm(
    input: Tensor, x: Tensor, y: Tensor, beta: float = 1.0, alpha: float = 1.0, name: str | None = None
) -> Variable:
    return _added(input, bmm(x, y), beta, alpha)


def dot(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    """Of two vectors, or of the rows of two matrices."""
    x, y = as_variable(x), as_variable(y)
    rule = "dot needs two vectors or two matrices of the same shape"
    if x.ndim not in (1, 2) or not same_shape(x.meta.shape, y.meta.shape):
        raise ValueError(f"{rule}, but got {x!r} and {y!r}")
    return sum_of_products(x, with_shape_of(y, x, rule), [-1])


def vecdot(x: Tensor, y: Tensor, axis: SupportsIndex = -1, name: str | None = None) -> Variable:
    return sum_of_products(as_variable(x), as_variable(y), [as_integer(axis, "axis")])


def inner(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    """Sums products over the last axis of each. A 0-d operand just multiplies."""
    x, y = as_variable(x), as_variable(y)
    if not x.ndim or not y.ndim:
        return x * y
    if y.ndim <= 2:
        return matmul(x, y, transpose_y=True)
    sizes = [size_of(each, axis) for each in (x, y) for axis in range(each.ndim - 1)]
    return unflattened(matmul(x, flatten(y, 0, -2), transpose_y=True), sizes)


def outer(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    """Operands that are not vectors are flattened."""
    return unsqueeze(flatten(x), 1) * flatten(y)


def kron(x: Tensor, y: Tensor, name: str | None = None) -> Variable:
    x, y = as_variable(x), as_variable(y)
    rank = max(x.ndim, y.ndim)
    x, y = (unsqueeze(each, [0] * (rank - each.ndim)) for each in (x, y))
    result = unsqueeze(x, range(1, 2 * rank, 2)) * unsqueeze(y, range(0, 2 * rank, 2))
    for axis in range(rank):
        result = flatten(result, axis, axis + 1)
    return result


def cross(x: Tensor, y: Tensor, axis: SupportsIndex | None = 9, name: str | None = None) -> Variable:
    """Paddle's default axis, 9, stands for the first that is known to have size 3."""
    x, y = as_variable(x), as_variable(y)
    axis = 9 if axis is None else as_integer(axis, "axis")
    if axis == 9 and 3 not in x.shape:
        raise ValueError(f"cross needs an axis of size 3, but {x!r} is not known to have one; pass axis")
    axis = x.shape.index(3) if axis == 9 else normalize_axis(axis, x.ndim)
    if x.ndim != y.ndim or not all(same_size(each.meta.shape[axis], 3) for each in (x, y)):
        raise ValueError(f"cross needs one rank, and size 3 on axis {axis}, but got {x!r} and {y!r}")
    first, second = (split(each, [1, 1, 1], axis) for each in (x, y))
    return concat([first[i] * second[j] - first[j] * second[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def cdist(
    x: Tensor,
    y: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
    name: str | None = None,
) -> Variable:
    """The distance between each row of `x` and each of `y`.

    With p = 2, operands narrower than float64 go through a float64 matmul, unless `compute_mode` forbids it
    or, by default, neither has over 25 rows. The mode changes only the speed and the rounding.
    """
    x, y = as_variable(x), as_variable(y)
    if compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"compute_mode must be one of {', '.join(_COMPUTE_MODES)}, not {compute_mode!r}")
    if as_number(p, "p") < 0:
        raise ValueError(f"cdist needs p >= 0, but it is {p}")
    rule = "cdist needs matrices whose rows are equally long"
    if min(x.ndim, y.ndim) < 2 or not same_size(x.meta.shape[-1], y.meta.shape[-1]):
        raise ValueError(f"{rule}, but got {x!r} and {y!r}")
    if x.meta.shape[-1] != y.meta.shape[-1]:
        sizes = [*(size_of(y, axis) for axis in range(y.ndim - 1)), size_of(x, -1)]
        y = apply("require_shape", y, shape=sizes, rule=rule)
    has_few_rows = all(0 <= each.shape[-2] <= _MOST_SUBTRACTED_ROWS for each in (x, y))
    wants_matmul = compute_mode == _COMPUTE_MODES[1] or (
        compute_mode == _COMPUTE_MODES[0] and not has_few_rows
    )
    if p == 2 and wants_matmul and x.dtype == y.dtype and x.dtype in (FLOAT32, *HALVES):
        return _distances_by_matmul(x, y)
    return vector_norm(unsqueeze(x, -2) - unsqueeze(y, -3), p, -1)


def _distances_by_matmul(x: Variable, y: Variable) -> Variable:
    """The root of |x|^2 + |y|^2 - 2 x.y, in float64. At a distance of 0 the gradient is 0.

    Where that sum cancels to less than float32's precision, or is not finite, the two rows are subtracted.
    """
    wide_x, wide_y = x.astype(FLOAT64), y.astype(FLOAT64)
    lengths = unsqueeze(sum(wide_x * wide_x, -1), -1) + unsqueeze(sum(wide_y * wide_y, -1), -2)
    squares = lengths - 2 * matmul(wide_x, wide_y, transpose_y=True)
    is_accurate = squares > lengths * 2.0**-24
    found = apply("nonzero", ~is_accurate)
    *batch, rows, columns = pairs = [found[:, axis] for axis in range(squares.ndim)]
    first, second = (
        expand(each, [*(size_of(squares, axis) for axis in range(len(batch))), -1, -1])[(*batch, index)]
        for each, index in ((x, rows), (y, columns))
    )
    distances = apply("sqrt", choose(is_accurate, squares, 1)).astype(x.dtype)
    return index_put(distances, pairs, vector_norm(first - second, 2, -1))


def trace(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, name: str | None = None) -> Variable:
    elements = diagonal(x, offset, axis1, axis2)
    return cast_to(sum(elements, -1), elements.dtype)


def _around(vector: Variable, offset: int, padding: float) -> Variable:
    """The square matrix that holds `vector`, `offset` columns right of the main diagonal."""
    if offset:
        vector = concat([vector, full([abs(offset)], 0, vector.dtype)])
    counter = arange(size_of(vector, 0))
    is_on_it = unsqueeze(counter, 1) + offset == counter
    return choose(is_on_it, unsqueeze(vector, int(offset > 0)), full((), padding, vector.dtype))


def diag(x: Tensor, offset: SupportsIndex = 0, padding_value: float = 0, name: str | None = None) -> Variable:
    """The matrix with a vector on a diagonal, or a diagonal of a matrix."""
    x, offset = as_variable(x), as_integer(offset, "offset")
    if x.ndim > 2:
        raise ValueError(f"diag takes a vector or a matrix, but got {x!r}; use diagonal or diag_embed")
    if x.ndim == 2:
        return diagonal(x, offset)
    return _around(flatten(x), offset, as_number(padding_value, "padding_value"))


def diagflat(x: Tensor, offset: SupportsIndex = 0, name: str | None = None) -> Variable:
    return diag(flatten(x), offset)
