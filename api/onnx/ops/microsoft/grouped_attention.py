"""`GroupQueryAttention`: causal attention over a KV cache in which each sequence has a length of its own."""

import math
from typing import Any, Literal

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.indexing import larger
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.importing.shapes import only_entry
from oarlock.nn import functional
from oarlock.nn.functional.attention import swap_heads
from oarlock.onnx.ops.attention import for_each_head
from oarlock.onnx.ops.microsoft.attention import in_heads, refuse_inputs, scores_of, weighted
from oarlock.onnx.ops.microsoft.rotary import counted_from, rotated
from oarlock.onnx.table import imports

_LENGTHS_RULE = "seqlens_k + 1 must cover the new tokens, and fit both total_sequence_length and the past"


def _cached(past: Variable | None, new: Variable, positions: Variable, total: Any) -> Variable:
    """The cache with the new keys or values at `positions`. It grows only if it is shorter than `total`.

    What follows them is cleared, since a NaN in an unused part of a buffer would survive a weight of 0.
    """
    if past is None:
        return tensor.assign(swap_heads(new))
    batch, heads, length, size = (size_of(past, axis) for axis in range(4))
    is_kept = tensor.arange(length, dtype="int64") < positions[:, :1]
    room = tensor.zeros([batch, heads, larger(total, length) - length, size], past.dtype)
    cache = tensor.concat([tensor.where(is_kept[:, None, :, None], past, 0), room], 2)
    return tensor.put_along_axis(cache, positions[:, None, :, None], swap_heads(new), 2)


def _softmax_with_sink(scores: Variable, sinks: Variable) -> Variable:
    """Each head has one more score, whose weight goes to no value."""
    sinks = cast_to(sinks, scores.dtype).reshape([-1, 1, 1])
    peak = tensor.maximum(tensor.max(scores, -1, keepdim=True), sinks)
    terms = tensor.exp(scores - peak)
    return terms / (tensor.sum(terms, -1, keepdim=True) + tensor.exp(sinks - peak))


@imports("com.microsoft.GroupQueryAttention")
def grouped_attention(
    query: Variable,
    key: Variable | None = None,
    value: Variable | None = None,
    past_key: Variable | None = None,
    past_value: Variable | None = None,
    seqlens_k: Variable | None = None,
    total_sequence_length: Variable | None = None,
    cos_cache: Variable | None = None,
    sin_cache: Variable | None = None,
    position_ids: Variable | None = None,
    attention_bias: Variable | None = None,
    head_sink: Variable | None = None,
    k_scale: Variable | None = None,
    v_scale: Variable | None = None,
    q_norm_weight: Variable | None = None,
    k_norm_weight: Variable | None = None,
    query_seqlens: Variable | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0, 1] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Variable]:
    """`seqlens_k` is the position of each sequence's last token. Only a first prompt may end in padding."""
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    refuse_inputs(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if seqlens_k is None or total_sequence_length is None:
        raise ValueError("it needs seqlens_k and total_sequence_length")
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ValueError("keys and values go together")
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise ValueError(f"num_heads is {num_heads}, which is no multiple of kv_num_heads, {kv_num_heads}")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = tensor.split(in_heads(query, sum(counts)), counts, 2)
    else:
        query, key, value = (
            in_heads(query, num_heads),
            in_heads(key, kv_num_heads),
            in_heads(value, kv_num_heads),
        )

    total, count = only_entry(total_sequence_length, "total_sequence_length"), size_of(query, 1)
    total = cast_to(total, INT64) if isinstance(total, Variable) else total
    last = cast_to(seqlens_k, INT64).reshape([-1, 1])
    first = tensor.maximum(last + 1 - count, 0)
    is_valid = (last >= 0) & (last < total) & (first <= (0 if past_key is None else size_of(past_key, 2)))
    is_valid = is_valid & ((last + 1 >= count) | (total == count))
    positions = counted_from(apply("require_elements", first, is_valid, rule=_LENGTHS_RULE), query)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        ids = positions
        if position_ids is not None:
            # Of a first prompt's ids, only the very first counts.
            is_prompt = tensor.zeros([], INT64) + total == count
            ids = tensor.where(is_prompt, counted_from(position_ids[:1, :1], query), position_ids)
        cos, sin = (functional.embedding(ids, each) for each in (cos_cache, sin_cache))
        query, key = (rotated(each, cos, sin, rotary_interleaved) for each in (query, key))

    present = [_cached(past, new, positions, total) for past, new in ((past_key, key), (past_value, value))]
    query, dtype = swap_heads(query), query.dtype
    keys, values = (for_each_head(widened(each[:, :, :total]), query) for each in present)
    scores = scores_of(query, keys, scale)
    scores = tensor.tanh(scores / softcap) * softcap if softcap > 0 else scores
    if attention_bias is not None:
        scores = scores + cast_to(attention_bias[..., :total], scores.dtype)
    columns = tensor.arange(size_of(keys, 2), dtype="int64")
    is_visible = columns <= tensor.minimum(positions, last)[:, None, :, None]
    if local_window_size > 0:
        # Padding still sees the last token, since a row that sees nothing would be NaN.
        oldest = tensor.minimum(positions + 1 - local_window_size, last)
        is_visible = is_visible & (columns >= oldest[:, None, :, None])
    scores = tensor.where(is_visible, scores, -math.inf)
    if head_sink is None and smooth_softmax == 1:
        head_sink = tensor.zeros([1], scores.dtype)
    weights = functional.softmax(scores) if head_sink is None else _softmax_with_sink(scores, head_sink)
    return [cast_to(weighted(weights, values), dtype), *present]
