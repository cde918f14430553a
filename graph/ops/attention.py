"""Attention as one op and its gradient as another, which the planner makes of matmuls around a softmax."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.graph.autodiff import sum_like
from oarlock.graph.builder import apply, size_of
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import BOOL, FLOAT16, FLOATS, INT64, DType
from oarlock.graph.ir.calls import Attention, AttentionGrad, Call, WeightDropout, default_accumulator
from oarlock.graph.ir.formula import constant, exp, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided, row_major_strides
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.matmul import as_multiplied, converted, lower_matmul
from oarlock.graph.ops.norms import is_kept
from oarlock.graph.ops.reductions import broadcast_axes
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


class Options(NamedTuple):
    """The attributes of both ops."""

    scale: float
    divisor: float = 1.0
    fill: float = -math.inf
    is_causal: bool = False
    zeroes_nan: bool = False
    mask_rule: str = ""
    # They apply if there is a `Seed`, and are the `p` and the `scale` of the dropout op.
    dropout: float = 0.0
    dropout_scale: float = 1.0


_INPUTS = (
    Slot("Query"),
    Slot("Key"),
    Slot("Value"),
    Slot("Mask", optional=True),
    Slot("Visible", optional=True),
    Slot("Seed", optional=True),
)


def _result_meta(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    visible: TensorMeta | None,
    seed: TensorMeta | None,
    options: Options,
) -> TensorMeta:
    require_dtype(query, FLOATS, "the query")
    for what, meta in (("key", key), ("value", value)):
        require_dtype(meta, [query.dtype], f"the {what}")
    if mask is not None and mask.dtype != default_accumulator(query.dtype):
        require_dtype(mask, [query.dtype], "the mask")
    if min(query.rank, key.rank, value.rank) < 2:
        raise ValueError("the query, the key and the value must each be [..., length, size]")
    if seed is not None and (seed.dtype != INT64 or seed.rank):
        raise ValueError(f"the dropout's key must be a 0-d int64 tensor, but it is {seed}")
    scores = _matmul_shape(query.shape, (*key.shape[:-2], key.shape[-1], key.shape[-2]))
    masked = scores if mask is None else broadcast_shapes(scores, mask.shape)
    if options.mask_rule and not same_shape(masked, scores):
        raise ValueError(
            f"{options.mask_rule}, but the shapes are {format_shape(masked)} and {format_shape(scores)}"
        )
    if visible is not None:
        require_dtype(visible, [BOOL], "the mask of visible keys")
        masked = broadcast_shapes(masked, visible.shape)
    return TensorMeta(_matmul_shape(masked, value.shape), query.dtype)


def _call_fields(
    shape: Shape,
    copy: Callable[[Strided], Strided],
    query: Strided,
    key: Strided,
    value: Strided,
    mask: Strided | None,
    visible: Strided | None,
    seed: Strided | None,
    options: Options,
) -> dict[str, Any]:
    """What `Attention` and `AttentionGrad` have in common. `shape` is that of the attention's result."""
    *batch, queries, width = shape
    size, keys, dropout = query.shape[-1], value.shape[-2], None
    if seed is not None:
        # Weights are numbered in their own shape, which the values may broadcast further.
        own = broadcast_shapes(*(each.shape[:-2] for each in (query, key, mask, visible) if each is not None))
        weights = Buffer((*own, queries, keys), query.dtype).whole().broadcast_to((*batch, queries, keys))
        dropout = WeightDropout(options.dropout, options.dropout_scale, weights.strides[:-1])
    return {
        "accumulator": default_accumulator(query.dtype),
        "query": query.broadcast_to((*batch, queries, size)),
        "key": key.broadcast_to((*batch, keys, size)),
        "value": value.broadcast_to((*batch, keys, width)),
        "mask": _broadcast_mask(mask, (*batch, queries, keys), copy),
        "visible": _broadcast_mask(visible, (*batch, queries, keys), copy),
        "seed": seed,
        "scale": options.scale,
        "divisor": options.divisor,
        "fill": options.fill,
        "is_causal": options.is_causal,
        "zeroes_nan": options.zeroes_nan,
        "dropout": dropout,
    }


class _AttendingOp(OpDefinition):
    takes_reduced_precision = True

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        """The mask is added to float32 scores. It is not rounded, which could make a finite one -inf."""
        key = super().get_kernel_type_for_var(slot, meta, expected)
        return key._replace(dtype=meta.dtype) if slot in ("Grad", "Query", "Key", "Value") else key


@define_op
class AttentionOp(_AttendingOp):
    """`dropout(softmax(where(Visible, Query @ Key^T * scale / divisor + Mask, fill))) @ Value`.

    All three are [..., length, size]. Batch axes broadcast, and so do both masks with the scores. With a
    `mask_rule`, `Mask` must not broadcast the scores to a larger shape, and that text is the error's message.
    If it `is_causal`, the keys after number i are not visible to query i either. All of a query's weights are
    NaN if its scores are all -inf, or if one is NaN or +inf. With `zeroes_nan` they are 0 instead. Beside
    16-bit operands, `Mask` may be float32. Given a `Seed`, it drops what the dropout op would with that key.
    """

    name = "attention"
    inputs = _INPUTS

    def reduced_call(
        self, dtype: DType, query: TensorMeta, key: TensorMeta, value: TensorMeta, *_: Any, **attributes: Any
    ) -> Call:
        queries, values = (Buffer((1, 64, each.shape[-1]), dtype).whole() for each in (query, value))
        accumulator = default_accumulator(dtype)
        result = Buffer(values.shape, accumulator)
        return Attention(result=result, accumulator=accumulator, query=queries, key=queries, value=values)

    def infer_meta(self, *inputs: Any, **attributes: Any) -> TensorMeta:
        query, key, value, mask, visible, seed = inputs
        return _result_meta(query, key, value, mask, visible, seed, Options(**attributes))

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
        seed: Strided | None,
        **attributes: Any,
    ) -> Strided:
        options, accumulator = Options(**attributes), default_accumulator(query.dtype)
        mask = mask and converted(loops, mask, accumulator)

        def as_call(
            copy: Callable[[Strided], Strided], query: Strided, key: Strided, value: Strided
        ) -> Attention:
            fields = _call_fields(out.shape, copy, query, key, value, mask, visible, seed, options)
            dtype = out.dtype if query.dtype == out.dtype else accumulator
            return Attention(result=Buffer(out.shape, dtype), **fields)

        for dtype in dict.fromkeys([query.dtype, accumulator]):
            operands = query, key, value
            examples = (
                each if each.dtype == dtype else Buffer(each.shape, dtype).whole() for each in operands
            )
            if loops.backend.supports(as_call(Strided.as_if_copied, *examples)):
                call = as_call(loops.contiguous, *(converted(loops, each, dtype) for each in operands))
                return converted(loops, loops.call(call), out.dtype)
        scores = _stored_scores(loops, query, key, mask, visible, options)
        last = [scores.rank - 1]
        # Sums of float16 cannot overflow float32, and its small weights must not be made smaller still.
        power_of_two = 1 if value.dtype == FLOAT16 else derive(weight_divisor, scores.shape[-1])
        unit = loops.map(lambda: 1 / constant(power_of_two, accumulator), shape=())
        peaks = loops.reduce("max", scores, last)
        weights = loops.map(lambda each, peak, factor: exp(each - peak) * factor, scores, peaks, unit)
        totals = loops.reduce("sum", weights, last)
        if options.zeroes_nan:
            weights = loops.map(lambda each, total: where(total > 0, each, 0), weights, totals)
            totals = loops.map(lambda total: where(total > 0, total, 0), totals)
        if seed is not None:
            weights = loops.map(
                lambda each, drawn: where(is_kept(drawn, position(), options.dropout), each, 0), weights, seed
            )
        # Normalizing the result instead of the weights saves a third pass over the weights. A total is 0 only
        # if no key has a weight.
        factor = 1.0 if seed is None else options.dropout_scale
        shares = loops.map(lambda total: factor / where(total <= 0, 1, total), totals)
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
        seed: Variable | None,
        **attributes: Any,
    ) -> Any:
        options = Options(**attributes)

        def dropped(x: Variable) -> Variable:
            scales = {"scale": options.dropout_scale, "test_scale": 1.0, "is_test": False}
            axes = tuple(range(x.ndim))
            return x if seed is None else apply("dropout", x, seed, p=options.dropout, axes=axes, **scales)

        grad, query, key, value = map(widened, (grad, query, key, value))
        dots = _matmul(query, key, transpose_y=True)
        scores = dots * options.scale / options.divisor
        scores = scores if mask is None else scores + mask
        if options.is_causal:
            rows, columns = (
                apply("arange", start=0, end=size_of(each, each.ndim - 2), step=1, dtype=INT64)
                for each in (grad, value)
            )
            is_earlier = columns <= apply("unsqueeze", rows, axes=(1,))
            visible = is_earlier if visible is None else visible & is_earlier
        scores = scores if visible is None else choose(visible, scores, options.fill)
        weights = apply("softmax", scores, axis=-1)
        if options.zeroes_nan:
            weights = choose(apply("isnan", weights), 0, weights)
        of_weights = dropped(sum_like(_matmul(grad, value, transpose_y=True), weights))
        expected = apply("sum", of_weights * weights, axes=(weights.ndim - 1,), keepdim=True)
        of_scores = weights * (of_weights - expected)
        if visible is not None:
            of_scores = choose(visible, of_scores, 0)
        of_dots = sum_like(of_scores, dots) * options.scale / options.divisor
        return (
            sum_like(_matmul(of_dots, key), query),
            sum_like(_matmul(of_dots, query, transpose_x=True), key),
            sum_like(_matmul(dropped(weights), grad, transpose_x=True), value),
            None if mask is None else sum_like(of_scores, mask),
            None,
            None,
        )


def _stored_scores(
    loops: Loops,
    query: Strided,
    key: Strided,
    mask: Strided | None,
    visible: Strided | None,
    options: Options,
) -> Strided:
    scores = _broadcast_matmul(loops, query, key.take_axes([*range(key.rank - 2), -1, -2]))
    if options.scale != 1:
        scores = loops.map(lambda each: each * options.scale, scores)
    if options.divisor != 1:
        scores = loops.map(lambda each: each / options.divisor, scores)
    if mask is not None:
        scores = loops.map(operator.add, scores, mask)
    if visible is not None:
        scores = loops.map(lambda seen, each: where(seen, each, options.fill), visible, scores)
    if options.is_causal:
        rows, columns = (
            loops.map(position, shape=shape) for shape in ((scores.shape[-2], 1), scores.shape[-1:])
        )
        scores = loops.map(
            lambda row, column, each: where(column <= row, each, options.fill), rows, columns, scores
        )
    return scores


def example_attention_grad(dtype: DType) -> AttentionGrad:
    """A call with which to ask a back end whether it has the kernel, which must then take any sizes."""
    matrix = Buffer((64, 64), dtype).whole()
    result, targets = _gradient_targets([matrix] * 3)
    operands = dict.fromkeys(("query", "key", "value", "grad"), matrix)
    return AttentionGrad(result=result, accumulator=result.dtype, targets=targets, **operands)  # type: ignore[arg-type]


def _gradient_targets(operands: Sequence[Strided]) -> tuple[Buffer, tuple[Strided, ...]]:
    """One buffer, and a view of it for each operand's gradient.

    Where an operand's heads lie side by side, as they do after a projection, so do those of its gradient.
    Merging them again then copies nothing.
    """
    sizes = [product(each.shape) for each in operands]
    result, targets = Buffer((sum(sizes),), default_accumulator(operands[0].dtype)), []
    for number, operand in enumerate(operands):
        order = list(range(operand.rank))
        if operand.rank > 2 and operand.strides[-3] == operand.shape[-1]:
            order[-3:-1] = order[-2], order[-3]
        shape = operand.take_axes(order).shape
        targets.append(Strided(result, shape, row_major_strides(shape), sum(sizes[:number])).take_axes(order))
    return result, tuple(targets)


@define_op
class AttentionGradOp(_AttendingOp):
    """The gradients of the query, the key and the value, given `Grad`, that of the attention's result.

    The other inputs and the attributes are those of the attention. It stands for the gradients of the small
    ops, in which weights that are NaN reach the query and the key even with `zeroes_nan`. The planner makes
    it only where nothing differentiates further.
    """

    name = "attention_grad"
    inputs = (Slot("Grad"), *_INPUTS)
    outputs = (Slot("QueryGrad"), Slot("KeyGrad"), Slot("ValueGrad"))

    def required_call(self, dtype: DType) -> Call:
        return example_attention_grad(dtype)

    def reduced_call(self, dtype: DType, *inputs: Any, **attributes: Any) -> Call:
        return example_attention_grad(dtype)

    def infer_meta(self, grad: TensorMeta, *inputs: Any, **attributes: Any) -> list[TensorMeta]:
        query, key, value, mask, visible, seed = inputs
        result = _result_meta(query, key, value, mask, visible, seed, Options(**attributes))
        require_dtype(grad, [query.dtype], "the gradient")
        if not same_shape(grad.shape, result.shape):
            raise ValueError(f"the gradient must have shape {format_shape(result.shape)}, but it is {grad}")
        return [TensorMeta(each.shape, each.dtype) for each in (query, key, value)]

    def multiply_adds(
        self, out: Any, grad: TensorMeta, query: TensorMeta, key: TensorMeta, *_: Any, **attributes: Any
    ) -> Size:
        return product(grad.shape[:-1]) * key.shape[-2] * (3 * query.shape[-1] + 2 * grad.shape[-1])

    def lower(
        self, loops: Loops, out: Sequence[TensorMeta], grad: Strided, *inputs: Any, **attributes: Any
    ) -> list[Strided]:
        query, key, value, mask, visible, seed = inputs
        options, mask = (
            Options(**attributes),
            mask and converted(loops, mask, default_accumulator(grad.dtype)),
        )
        fields = _call_fields(grad.shape, loops.contiguous, query, key, value, mask, visible, seed, options)
        result, targets = _gradient_targets([fields[name] for name in ("query", "key", "value")])
        loops.call(AttentionGrad(result=result, grad=grad, targets=targets, **fields))
        sums = (
            loops.reduce("sum", target, broadcast_axes(target.shape, meta.shape)).take_axes(
                range(target.rank - meta.rank, target.rank)
            )
            for target, meta in zip(targets, out, strict=True)
        )
        return [converted(loops, each, out[0].dtype) for each in sums]
