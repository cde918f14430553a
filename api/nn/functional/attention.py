"""Attention, composed of two matmuls and a softmax. Heads are strided views, not copies."""

import math

from oarlock import tensor
from oarlock.arguments import Tensor, as_number, as_variable, refuse
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import FLOAT64, FLOATS
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import format_shape, same_size
from oarlock.nn.functional.activations import softmax
from oarlock.nn.functional.dropping import dropout

__all__ = ["scaled_dot_product_attention"]


def swap_heads(x: Variable) -> Variable:
    """Between [batch, length, heads, size] and [batch, heads, length, size]."""
    return tensor.transpose(x, [0, 2, 1, 3])


def masked(scores: Variable, mask: Tensor, penalty: float) -> Variable:
    """Adds a float mask to the scores. Any other kind adds `penalty` where it is false or 0."""
    mask = as_variable(mask, "the attention mask")
    sizes = zip(reversed(mask.meta.shape), reversed(scores.meta.shape), strict=False)
    if mask.ndim > scores.ndim or not all(own == 1 or same_size(own, wanted) for own, wanted in sizes):
        raise ValueError(
            "the attention mask must broadcast to [batch, heads, queries, keys], which is "
            f"{format_shape(scores.meta.shape)}, but it is {mask!r}"
        )
    if mask.dtype not in FLOATS:
        mask = tensor.where(mask.astype("bool"), tensor.zeros([], scores.dtype), penalty)
    elif mask.dtype == FLOAT64 != scores.dtype:
        # A finite penalty must stay finite, or a row that has it everywhere would give NaN.
        largest = tensor.finfo("float32").max
        mask = tensor.where(tensor.isinf(mask), mask, tensor.clip(mask, -largest, largest))
    rule = "the attention mask must broadcast to [batch, heads, queries, keys]"
    return with_shape_of(scores + cast_to(mask, scores.dtype), scores, rule)


def _for_each_query_head(x: Variable, heads: int) -> Variable:
    """Neighbouring heads of the query share one of `x`."""
    if x.shape[2] in (heads, 1, -1) or heads == -1:
        return x
    repeated = tensor.expand(tensor.unsqueeze(x, 3), [-1, -1, -1, heads // x.shape[2], -1])
    return tensor.flatten(repeated, 2, 3)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> Variable:
    """The inputs and the result are [batch, length, heads, size], or lack the batch.

    A float mask is added to the scores, and a boolean one is true where a query may look. With `is_causal`,
    query i sees keys 0 to i. With `enable_gqa`, the keys and values may have fewer heads than the queries.
    """
    refuse("scaled_dot_product_attention", backend=backend)
    query, key, value = inputs = [as_variable(each) for each in (query, key, value)]
    if {each.ndim for each in inputs} not in ({3}, {4}) or any(each.dtype not in FLOATS for each in inputs):
        raise ValueError(f"attention needs three floats of [batch, length, heads, size], but got {inputs}")
    if query.ndim == 3:
        options = attn_mask, dropout_p, is_causal, training, None, scale, enable_gqa
        return scaled_dot_product_attention(query[None], key[None], value[None], *options)[0]
    heads, groups = query.shape[2], key.shape[2]
    is_grouped = enable_gqa and groups > 0 and heads % groups == 0
    if not same_size(key.meta.shape[2], value.meta.shape[2]) or not (
        is_grouped or same_size(query.meta.shape[2], key.meta.shape[2])
    ):
        raise ValueError(
            f"keys and values need as many heads as the queries, or with enable_gqa a divisor of that, but "
            f"got {inputs}"
        )
    # The lengths come from the inputs, since another reader of the scores would prevent fusing the attention.
    lengths = [size_of(each, 1) for each in (query, key)] if is_causal else []
    if scale is not None:
        query = query * as_number(scale, "scale")
    elif query.shape[3] > 0:
        query = query * query.shape[3] ** -0.5
    else:
        query = query * tensor.rsqrt(apply("count", query, axes=(3,), dtype=query.dtype))
    key, value = (swap_heads(_for_each_query_head(each, heads)) for each in (key, value))
    scores = tensor.matmul(swap_heads(query), key, transpose_y=True)
    if attn_mask is not None:
        scores = masked(scores, attn_mask, -math.inf)
    if is_causal:
        rows, columns = (tensor.arange(length, dtype="int32") for length in lengths)
        scores = tensor.where(columns <= tensor.unsqueeze(rows, 1), scores, -math.inf)
    return swap_heads(dropout(softmax(scores), dropout_p, training=training) @ value)
