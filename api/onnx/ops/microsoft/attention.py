"""`Attention`, `QAttention` and `MultiHeadAttention`, in the form that the planner fuses."""

import math
from collections.abc import Sequence
from typing import Literal

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import INT64, DType
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional.attention import swap_heads
from oarlock.onnx.ops.microsoft.layers import plus
from oarlock.onnx.ops.microsoft.rotary import rotated
from oarlock.onnx.ops.quantized_layers import scaled_matmul
from oarlock.onnx.table import Ints, imports

_PENALTY = -10000.0
_ROTARY_BASE = 10000.0


def refuse_inputs(**inputs: Variable | None) -> None:
    if given := [name for name, each in inputs.items() if each is not None]:
        raise NotImplementedError(f"input {', '.join(given)}")


def in_heads(x: Variable, heads: int) -> Variable:
    """From [batch, length, heads * size] to [batch, length, heads, size]."""
    if x.ndim != 3 or heads < 1:
        raise ValueError(f"{x!r} must have 3 axes, and cannot have {heads} heads")
    return apply("unflatten", x, axis=2, shape=(heads, -1))


def scores_of(query: Variable, key: Variable, scale: float) -> Variable:
    """Both are [batch, heads, length, size]. A scale of 0 stands for the usual one."""
    query, key = widened(query), widened(key)
    if not scale and query.shape[3] < 1:
        query, scale = query * tensor.rsqrt(apply("count", query, axes=(3,), dtype=query.dtype)), 1.0
    factor: float = scale or query.shape[3] ** -0.5
    return tensor.multiply(tensor.matmul(query, key, transpose_y=True), factor)


def weighted(weights: Variable, value: Variable) -> Variable:
    """The result of attention, as [batch, length, heads * size]."""
    return tensor.flatten(swap_heads(cast_to(weights @ widened(value), value.dtype)), 2)


def _kept_by_bounds(bounds: Variable, batch: Variable, columns: Variable) -> Variable:
    """`bounds` has the end of each sequence. If it has two numbers for each, the starts follow."""
    count, rows = tensor.shape(bounds)[0], tensor.arange(batch, dtype="int64")
    has_starts = count == 2 * batch
    fits = has_starts | (count == batch) | (count == 3 * batch + 2)
    rule = "a mask with one axis must have batch, 2 * batch or 3 * batch + 2 elements"
    rows = apply("require_elements", rows, apply("expand", fits, shape=[batch]), rule=rule)
    ends, starts = (tensor.gather(bounds, each) for each in (rows, rows + tensor.where(has_starts, batch, 0)))
    starts = tensor.where(has_starts, starts, 0)
    return (columns < cast_to(ends, INT64)[:, None]) & (columns >= cast_to(starts, INT64)[:, None])


def _penalties(mask: Variable, query: Variable, key: Variable, penalty: float, dtype: DType) -> Variable:
    """What a mask in any of its forms adds to the scores."""
    keys = size_of(key, 2)
    if mask.ndim == 1:
        kept = _kept_by_bounds(mask, tensor.shape(query)[0], tensor.arange(keys, dtype="int64"))
    elif mask.ndim == 4:  # It covers the longest sequence that the model can take.
        kept = mask[:, :, keys - size_of(query, 2) : keys, :keys] > 0
    else:
        kept = mask > 0
    kept = kept if kept.ndim == 4 else kept.unsqueeze(list(range(1, 5 - kept.ndim)))
    return tensor.where(kept, tensor.zeros([], dtype), penalty)


def _attend(
    heads: Sequence[Variable],
    past: Sequence[Variable],
    mask: Variable | None,
    bias: Variable | None,
    penalty: float,
    scale: float,
    is_causal: bool,
) -> list[Variable]:
    """The result, and all the keys and values. The tensors are [batch, heads, length, size]."""
    query, key, value = heads
    positions = tensor.arange(size_of(query, 2), dtype="int64").unsqueeze(1)
    if is_causal and query.meta.shape[2] != key.meta.shape[2]:
        # In ONNX Runtime the last query sees every key, however many there are.
        positions = tensor.where(positions == size_of(query, 2) - 1, size_of(key, 2), positions)
    if past:
        positions = positions + size_of(past[0], 2)
        key, value = tensor.concat([past[0], key], 2), tensor.concat([past[1], value], 2)
    scores = scores_of(query, key, scale)
    bias = None if bias is None else cast_to(bias, scores.dtype)
    if mask is not None:
        bias = plus(_penalties(mask, query, key, penalty, scores.dtype), bias)
    scores = plus(scores, bias)
    if is_causal:
        scores = tensor.where(tensor.arange(size_of(key, 2), dtype="int64") <= positions, scores, -math.inf)
    return [weighted(functional.softmax(scores), value), key, value]


def _with_positions(heads: Sequence[Variable], past: Variable | None, width: int) -> list[Variable]:
    """Applies rotary embeddings to the first `width` elements of each head."""
    if (width := width or heads[0].shape[3]) < 0:
        raise NotImplementedError("do_rotary and a head size known only at run time")
    positions = tensor.arange(size_of(heads[0], 1), dtype="int64") + (0 if past is None else size_of(past, 3))
    rates = tensor.exp(tensor.arange(0, width, 2, dtype="float32") * (-math.log(_ROTARY_BASE) / width))
    angles = positions.astype("float32").unsqueeze(1) * rates
    cos, sin = tensor.cos(angles), tensor.sin(angles)
    return [rotated(each, cos, sin, interleaved=False) for each in heads]


def _attend_to_self(
    heads: Sequence[Variable],
    past: Variable | None,
    mask: Variable | None,
    bias: Variable | None,
    penalty: float,
    scale: float,
    is_causal: bool,
    outputs: int,
) -> list[Variable]:
    """The past and the present each hold the keys and the values, in one tensor."""
    earlier = [] if past is None else [past[0], past[1]]
    result, *present = _attend([*map(swap_heads, heads)], earlier, mask, bias, penalty, scale, is_causal)
    return [result] if outputs == 1 else [result, tensor.stack(present)]


@imports("com.microsoft.Attention")
def attention(
    x: Variable,
    weights: Variable,
    bias: Variable | None = None,
    mask_index: Variable | None = None,
    past: Variable | None = None,
    attention_bias: Variable | None = None,
    past_sequence_length: Variable | None = None,
    *,
    num_heads: int,
    do_rotary: bool = False,
    mask_filter_value: float = _PENALTY,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> list[Variable]:
    refuse_inputs(past_sequence_length=past_sequence_length)
    parts = tensor.split(plus(x @ weights, bias), list(qkv_hidden_sizes) or 3, 2)
    query, key, value = (in_heads(each, num_heads) for each in parts)
    if do_rotary:
        query, key = _with_positions([query, key], past, rotary_embedding_dim)
    settings = mask_filter_value, scale, unidirectional, outputs
    return _attend_to_self([query, key, value], past, mask_index, attention_bias, *settings)


@imports("com.microsoft.QAttention")
def quantized_attention(
    x: Variable,
    weights: Variable,
    bias: Variable,
    x_scale: Variable,
    weight_scale: Variable,
    mask_index: Variable | None = None,
    x_zero: Variable | None = None,
    weight_zero: Variable | None = None,
    past: Variable | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = _PENALTY,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> list[Variable]:
    """Only the projection is in 8 bits."""
    projected = scaled_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    heads = [in_heads(each, num_heads) for each in tensor.split(projected, 3, 2)]
    return _attend_to_self(heads, past, mask_index, None, mask_filter_value, scale, unidirectional, outputs)


def _unpacked(query: Variable, key: Variable | None, value: Variable | None) -> list[Variable]:
    """A tensor with 5 axes is [batch, length, heads, parts, size], and holds the inputs after it too."""
    parts = [
        part
        for each in (query, key, value)
        if each is not None
        for part in ([x.flatten(2) for x in tensor.unbind(each, 3)] if each.ndim == 5 else [each])
    ]
    if len(parts) != 3:
        raise ValueError("it needs one query, one key and one value, packed or apart")
    return parts


@imports("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Variable,
    key: Variable | None = None,
    value: Variable | None = None,
    bias: Variable | None = None,
    key_padding_mask: Variable | None = None,
    attention_bias: Variable | None = None,
    past_key: Variable | None = None,
    past_value: Variable | None = None,
    past_sequence_length: Variable | None = None,
    cache_indirection: Variable | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _PENALTY,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Variable]:
    """A key and a value with 4 axes come from a cache: they are split into heads, and have their bias."""
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if len(past := [each for each in (past_key, past_value) if each is not None]) == 1:
        raise ValueError("past_key and past_value go together")
    parts = _unpacked(query, key, value)
    width = size_of(parts[0], 2)
    biases = [None] * 3 if bias is None else tensor.split(bias, [width, width, -1])
    heads = [
        part if number and part.ndim == 4 else swap_heads(in_heads(plus(part, biases[number]), num_heads))
        for number, part in enumerate(parts)
    ]
    result, *present = _attend(
        heads, past, key_padding_mask, attention_bias, mask_filter_value, scale, unidirectional
    )
    return [result, *map(tensor.assign, present)]
