"""Attention as one op, which the planner makes of two matmuls with a softmax between them."""

import math
import operator
from collections.abc import Callable
from typing import Any

from oarlock.graph.autodiff import sum_like
from oarlock.graph.builder import apply
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import BOOL, FLOAT16, FLOATS, DType
from oarlock.graph.ir.calls import Attention, Call, default_accumulator
from oarlock.graph.ir.formula import constant, exp, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.matmul import as_multiplied, converted, lower_matmul
from oarlock.graph.program import Variable
from oarlock.graph.sizes import (
    Shape,
    Size,
    broadcast_shapes,
    derive,
    format_shape,
    product,
    same_shape,
    same_size,
)


def _matmul_shape(left: Shape, right: Shape) -> Shape:
    if not same_size(left[-1], right[-2]):
        raise ValueError(
            f"cannot multiply {format_shape(left)} by {format_shape(right)}: the first has "
            f"{left[-1]} columns, but the second has {right[-2]} rows"
        )
    return (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


def _broadcast_matmul(loops: Loops, left: Strided, right: Strided) -> Strided:
    left, right = as_multiplied(loops, left, right)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (left, right))
    return lower_matmul(loops, left, right)


def _broadcast_mask(
    mask: Strided | None, scores: Shape, copy: Callable[[Strided], Strided]
) -> Strided | None:
    """The mask in the shape of the scores. If its keys are not adjacent, it goes through `copy` first."""
    if mask is None:
        return None
    rows = mask.broadcast_to((*mask.shape[:-1], scores[-1]))
    return (rows if rows.strides[-1] == 1 else copy(rows)).broadcast_to(scores)


def _matmul(x: Variable, y: Variable, transpose_x: bool = False, transpose_y: bool = False) -> Variable:
    return apply("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y)


def weight_divisor(keys: int) -> int:
    """A power of two that brings the total of a row's weights, each at most 1, down to at most 1.

    The weighted sum of the values is taken before the division by that total, and so cannot overflow.
    """
    return 1 << max(keys - 1, 0).bit_length()


@define_op
class AttentionOp(OpDefinition):
    """`softmax(where(Visible, Query @ Key^T * scale / divisor + Mask, fill)) @ Value`.

    All three are [..., length, size]. Batch axes broadcast, and so do both masks with the scores. With a
    `mask_rule`, `Mask` must not broadcast the scores to a larger shape, and that text is the error's message.
    All of a query's weights are NaN if its scores are all -inf, or if one is NaN or +inf. With `zeroes_nan`
    they are 0 instead. Beside 16-bit operands, `Mask` may be float32.
    """

    name = "attention"
    inputs = (
        Slot("Query"),
        Slot("Key"),
        Slot("Value"),
        Slot("Mask", optional=True),
        Slot("Visible", optional=True),
    )
    takes_reduced_precision = True

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        """The mask is added to float32 scores. It is not rounded, which could make a finite one -inf."""
        key = super().get_kernel_type_for_var(slot, meta, expected)
        return key if slot in ("Mask", "Visible") else key._replace(dtype=meta.dtype)

    def reduced_call(
        self, dtype: DType, query: TensorMeta, key: TensorMeta, value: TensorMeta, *_: Any, **attributes: Any
    ) -> Call:
        queries, values = (Buffer((1, 64, each.shape[-1]), dtype).whole() for each in (query, value))
        accumulator = default_accumulator(dtype)
        return Attention(
            result=Buffer(values.shape, accumulator),
            accumulator=accumulator,
            query=queries,
            key=queries,
            value=values,
            mask=None,
            visible=None,
            scale=1.0,
            divisor=1.0,
            fill=-math.inf,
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
        zeroes_nan: bool = False,
        mask_rule: str = "",
    ) -> TensorMeta:
        require_dtype(query, FLOATS, "the query")
        for what, meta in (("key", key), ("value", value)):
            require_dtype(meta, [query.dtype], f"the {what}")
        if mask is not None and mask.dtype != default_accumulator(query.dtype):
            require_dtype(mask, [query.dtype], "the mask")
        if min(query.rank, key.rank, value.rank) < 2:
            raise ValueError("the query, the key and the value must each be [..., length, size]")
        scores = _matmul_shape(query.shape, (*key.shape[:-2], key.shape[-1], key.shape[-2]))
        masked = scores if mask is None else broadcast_shapes(scores, mask.shape)
        if mask_rule and not same_shape(masked, scores):
            raise ValueError(
                f"{mask_rule}, but the shapes are {format_shape(masked)} and {format_shape(scores)}"
            )
        if visible is not None:
            require_dtype(visible, [BOOL], "the mask of visible keys")
            masked = broadcast_shapes(masked, visible.shape)
        return TensorMeta(_matmul_shape(masked, value.shape), query.dtype)

    def multiply_adds(
        self, out: TensorMeta, query: TensorMeta, key: TensorMeta, *_: TensorMeta | None, **attributes: Any
    ) -> Size:
        return product(out.shape[:-1]) * key.shape[-2] * (query.shape[-1] + out.shape[-1])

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
        zeroes_nan: bool = False,
        **_: str,
    ) -> Strided:
        *batch, queries, width = out.shape
        size, keys = query.shape[-1], value.shape[-2]
        accumulator = default_accumulator(query.dtype)
        mask = mask and converted(loops, mask, accumulator)

        def as_call(
            copy: Callable[[Strided], Strided], query: Strided, key: Strided, value: Strided
        ) -> Attention:
            return Attention(
                result=Buffer(out.shape, accumulator),
                accumulator=accumulator,
                query=query.broadcast_to((*batch, queries, size)),
                key=key.broadcast_to((*batch, keys, size)),
                value=value.broadcast_to((*batch, keys, width)),
                mask=_broadcast_mask(mask, (*batch, queries, keys), copy),
                visible=_broadcast_mask(visible, (*batch, queries, keys), copy),
                scale=scale,
                divisor=divisor,
                fill=fill,
                zeroes_nan=zeroes_nan,
            )

        for dtype in dict.fromkeys([query.dtype, accumulator]):
            operands = query, key, value
            examples = (
                each if each.dtype == dtype else Buffer(each.shape, dtype).whole() for each in operands
            )
            if loops.backend.supports(as_call(Strided.as_if_copied, *examples)):
                call = as_call(loops.contiguous, *(converted(loops, each, dtype) for each in operands))
                return converted(loops, loops.call(call), out.dtype)
        scores = _broadcast_matmul(loops, query, key.take_axes([*range(key.rank - 2), -1, -2]))
        if scale != 1:
            scores = loops.map(lambda each: each * scale, scores)
        if divisor != 1:
            scores = loops.map(lambda each: each / divisor, scores)
        if mask is not None:
            scores = loops.map(operator.add, scores, mask)
        if visible is not None:
            scores = loops.map(lambda seen, each: where(seen, each, fill), visible, scores)
        last = [scores.rank - 1]
        # Sums of float16 cannot overflow float32, and its small weights must not be made smaller still.
        power_of_two = 1 if value.dtype == FLOAT16 else derive(weight_divisor, scores.shape[-1])
        unit = loops.map(lambda: 1 / constant(power_of_two, accumulator), shape=())
        peaks = loops.reduce("max", scores, last)
        weights = loops.map(lambda each, peak, factor: exp(each - peak) * factor, scores, peaks, unit)
        totals = loops.reduce("sum", weights, last)
        if zeroes_nan:
            weights = loops.map(lambda each, total: where(total > 0, each, 0), weights, totals)
            totals = loops.map(lambda total: where(total > 0, total, 0), totals)
        # Normalizing the result instead of the weights saves a third pass over the weights. A total is 0 only
        # if no key has a weight.
        shares = loops.map(lambda total: 1 / where(total <= 0, 1, total), totals)
        sums = _broadcast_matmul(loops, converted(loops, weights, value.dtype), value)
        return converted(loops, loops.map(operator.mul, sums, shares, shape=out.shape), out.dtype)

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
        zeroes_nan: bool = False,
        **_: str,
    ) -> Any:
        grad, query, key, value = map(widened, (grad, query, key, value))
        dots = _matmul(query, key, transpose_y=True)
        scores = dots * scale / divisor
        scores = scores if mask is None else scores + mask
        weights = apply("softmax", scores if visible is None else choose(visible, scores, fill), axis=-1)
        if zeroes_nan:
            weights = choose(apply("isnan", weights), 0, weights)
        of_weights = sum_like(_matmul(grad, value, transpose_y=True), weights)
        expected = apply("sum", of_weights * weights, axes=(weights.ndim - 1,), keepdim=True)
        of_scores = weights * (of_weights - expected)
        if visible is not None:
            of_scores = choose(visible, of_scores, 0)
        of_dots = sum_like(of_scores, dots) * scale / divisor
        return (
            sum_like(_matmul(of_dots, key), query),
            sum_like(_matmul(of_dots, query, transpose_x=True), key),
            sum_like(_matmul(weights, grad, transpose_x=True), value),
            None if mask is None else sum_like(of_scores, mask),
            None,
        )
