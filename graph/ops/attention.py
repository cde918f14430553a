"""Attention as one op, which the planner makes of two products with a softmax between them."""

import math
import operator
from typing import Any

from oarlock.graph.autodiff import sum_like
from oarlock.graph.builder import apply
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import BOOL, FLOAT32, FLOATS
from oarlock.graph.ir.formula import constant, exp, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.matmul import multiply
from oarlock.graph.sizes import Shape, broadcast_shapes, derive, format_shape, same_shape, same_size
from oarlock.graph.variable import Variable

# The library kernel packs at least a panel of keys, and one of values, into a block.
MOST_HEAD_SIZE = 512


def _product_shape(left: Shape, right: Shape) -> Shape:
    if not same_size(left[-1], right[-2]):
        raise ValueError(
            f"cannot multiply {format_shape(left)} by {format_shape(right)}: the first has "
            f"{left[-1]} columns, but the second has {right[-2]} rows"
        )
    return (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


def _product(loops: Loops, left: Strided, right: Strided) -> Strided:
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (left, right))
    return multiply(loops, left, right)


def _in_one_kernel(
    loops: Loops,
    shape: Shape,
    query: Strided,
    key: Strided,
    value: Strided,
    masks: list[Strided],
    **attributes: float,
) -> Strided:
    """The library kernel takes operands with the whole batch's shape, and masks whose keys are adjacent."""
    *batch, queries, width = shape
    size, keys = query.shape[-1], value.shape[-2]
    operands = [
        each.broadcast_to((*batch, *matrix))
        for each, matrix in ((query, (queries, size)), (key, (keys, size)), (value, (keys, width)))
    ]
    for given in masks:
        mask = given.broadcast_to((*given.shape[:-1], keys))
        mask = mask if mask.strides[-1] == 1 else loops.contiguous(mask)
        operands.append(mask.broadcast_to((*batch, queries, keys)))
    return loops.library("attention", Buffer(shape, query.dtype), *operands, **attributes)


def _matmul(x: Variable, y: Variable, transpose_x: bool = False, transpose_y: bool = False) -> Variable:
    return apply("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y)


def weight_divisor(keys: int) -> int:
    """A power of two that brings the total of a row's weights, each at most 1, down to at most 1.

    The weighted sum of the values is taken before the division by that total, and so cannot overflow.
    """
    return 1 << max(keys - 1, 0).bit_length()


@define_op
class Attention(OpDefinition):
    """`softmax(where(Visible, Query @ Key^T * scale / divisor + Mask, fill)) @ Value`.

    All three are [..., length, size]. Batch axes broadcast, and so do both masks with the scores. With a
    `mask_rule`, `Mask` must not stretch the scores, and that text says why. A query whose scores are all -inf
    gives NaN.
    """

    name = "attention"
    inputs = (
        Slot("Query"),
        Slot("Key"),
        Slot("Value"),
        Slot("Mask", optional=True),
        Slot("Visible", optional=True),
    )

    def infer_meta(
        self,
        query: TensorMeta,
        key: TensorMeta,
        value: TensorMeta,
        mask: TensorMeta | None,
        visible: TensorMeta | None,
        *,
        scale: float,
        divisor: float = 1.0,
        fill: float = -math.inf,
        mask_rule: str = "",
    ) -> TensorMeta:
        require_dtype(query, FLOATS, "the query")
        for what, meta in (("key", key), ("value", value), ("mask", mask or query)):
            require_dtype(meta, [query.dtype], f"the {what}")
        if min(query.rank, key.rank, value.rank) < 2:
            raise ValueError("the query, the key and the value must each be [..., length, size]")
        scores = _product_shape(query.shape, (*key.shape[:-2], key.shape[-1], key.shape[-2]))
        masked = scores if mask is None else broadcast_shapes(scores, mask.shape)
        if mask_rule and not same_shape(masked, scores):
            raise ValueError(
                f"{mask_rule}, but the shapes are {format_shape(masked)} and {format_shape(scores)}"
            )
        if visible is not None:
            require_dtype(visible, [BOOL], "the mask of visible keys")
            masked = broadcast_shapes(masked, visible.shape)
        return TensorMeta(_product_shape(masked, value.shape), query.dtype)

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        query: Strided,
        key: Strided,
        value: Strided,
        mask: Strided | None,
        visible: Strided | None,
        *,
        scale: float,
        divisor: float = 1.0,
        fill: float = -math.inf,
        **_: str,
    ) -> Strided:
        head_sizes = (query.shape[-1], value.shape[-1])
        is_usual = all(isinstance(each, int) and 0 < each <= MOST_HEAD_SIZE for each in head_sizes)
        if loops.has_library("attention") and query.dtype == FLOAT32 and is_usual:
            masks = [each for each in (mask, visible) if each is not None]
            numbers = {"scale": scale, "divisor": divisor, "fill": fill}
            return _in_one_kernel(loops, out.shape, query, key, value, masks, **numbers)
        scores = _product(loops, query, key.take_axes([*range(key.rank - 2), -1, -2]))
        if scale != 1:
            scores = loops.map(lambda each: each * scale, scores)
        if divisor != 1:
            scores = loops.map(lambda each: each / divisor, scores)
        if mask is not None:
            scores = loops.map(operator.add, scores, mask)
        if visible is not None:
            scores = loops.map(lambda seen, each: where(seen, each, fill), visible, scores)
        last = [scores.rank - 1]
        power_of_two = derive(weight_divisor, scores.shape[-1])
        unit = loops.map(lambda: 1 / constant(power_of_two, out.dtype), shape=())
        peaks = loops.reduce("max", scores, last)
        weights = loops.map(lambda each, peak, factor: exp(each - peak) * factor, scores, peaks, unit)
        # Scaling the result spares the weights a third pass. A total is 0 only if there are no keys.
        shares = loops.map(lambda total: 1 / where(total <= 0, 1, total), loops.reduce("sum", weights, last))
        return loops.map(operator.mul, _product(loops, weights, value), shares, shape=out.shape)

    def gradient(
        self,
        grad: Variable,
        out: Variable,
        query: Variable,
        key: Variable,
        value: Variable,
        mask: Variable | None,
        visible: Variable | None,
        *,
        scale: float,
        divisor: float = 1.0,
        fill: float = -math.inf,
        **_: str,
    ) -> Any:
        grad, query, key, value = map(widened, (grad, query, key, value))
        products = _matmul(query, key, transpose_y=True)
        scores = products * scale / divisor
        scores = scores if mask is None else scores + mask
        weights = apply("softmax", scores if visible is None else choose(visible, scores, fill), axis=-1)
        of_weights = sum_like(_matmul(grad, value, transpose_y=True), weights)
        expected = apply("sum", of_weights * weights, axes=(weights.ndim - 1,), keepdim=True)
        of_scores = weights * (of_weights - expected)
        if visible is not None:
            of_scores = choose(visible, of_scores, 0)
        of_products = sum_like(of_scores, products) * scale / divisor
        return (
            sum_like(_matmul(of_products, key), query),
            sum_like(_matmul(of_products, query, transpose_x=True), key),
            sum_like(_matmul(weights, grad, transpose_x=True), value),
            None if mask is None else sum_like(of_scores, mask),
            None,
        )
