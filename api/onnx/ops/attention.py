"""`Attention`, in the form that the planner turns into its attention op.

The standard's function body reshapes the keys to sizes of the queries, which hides that it only repeats them.
"""

import functools
import math
import operator
from typing import Literal

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import BOOL
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional.attention import swap_heads
from oarlock.onnx.reading import dtype_of
from oarlock.onnx.table import imports


@imports("Attention", since=23)
def attention(
    query: Variable,
    key: Variable,
    value: Variable,
    attn_mask: Variable | None = None,
    past_key: Variable | None = None,
    past_value: Variable | None = None,
    nonpad_kv_seqlen: Variable | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11, 16] | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> list[Variable]:
    if (ranks := {query.ndim, key.ndim, value.ndim}) not in ({3}, {4}):
        raise ValueError("the query, the key and the value must all have 3 axes, or all have 4")
    if (past_key is None) != (past_value is None) or not (past_key is None or nonpad_kv_seqlen is None):
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1:
        raise ValueError("a window's size must be -1 or more")
    if ranks == {3}:
        query = _split_heads(query, q_num_heads)
        key, value = (_split_heads(each, kv_num_heads) for each in (key, value))
    # Where each query stands among the keys.
    positions = tensor.arange(size_of(query, 2), dtype="int64").unsqueeze(1)
    if past_key is not None and past_value is not None:
        positions = positions + size_of(past_key, 2)
        key, value = tensor.concat([past_key, key], 2), tensor.concat([past_value, value], 2)
    columns, conditions = tensor.arange(size_of(key, 2), dtype="int64"), []
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape([-1, 1, 1, 1])
        positions = positions + (lengths - size_of(query, 2))
        conditions.append(columns < lengths)
    if is_causal or right_window_size >= 0:
        conditions.append(columns <= positions + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        conditions.append(columns >= positions - left_window_size)

    scaled = widened(query)
    if scale is None:
        scaled = scaled * tensor.rsqrt(apply("count", scaled, axes=(3,), dtype=scaled.dtype))
    else:
        scaled = scaled * scale
    keys, values = (for_each_head(cast_to(each, scaled.dtype), query) for each in (key, value))
    products = tensor.matmul(scaled, keys, transpose_y=True)
    capped = tensor.tanh(products / softcap) * softcap if softcap > 0 else products
    bias = _bias(attn_mask, conditions, keys)
    scores = capped if bias is None else capped + bias
    weights = scores if softmax_precision is None else cast_to(scores, dtype_of(softmax_precision))
    weights = cast_to(functional.softmax(weights), scores.dtype)
    if bias is not None:
        largest = apply("max", bias, axes=(bias.ndim - 1,), keepdim=True, allow_empty=True)
        weights = tensor.where(largest == -math.inf, 0, weights)
    result = cast_to(weights @ values, query.dtype)
    result = swap_heads(result).flatten(2) if ranks == {3} else result
    shown = cast_to((products, capped, scores, weights)[qk_matmul_output_mode], query.dtype)
    return [result, tensor.assign(key), tensor.assign(value), shown][:outputs]


def _split_heads(x: Variable, heads: int) -> Variable:
    if heads < 1:
        raise ValueError("inputs with 3 axes need q_num_heads and kv_num_heads")
    return swap_heads(apply("unflatten", x, axis=2, shape=(heads, -1)))


def for_each_head(x: Variable, query: Variable) -> Variable:
    """Neighbouring heads of the query share one of `x`."""
    if x.meta.shape[1] in (1, query.meta.shape[1]):
        return x
    repeats = size_of(query, 1) // size_of(x, 1)
    return tensor.flatten(tensor.expand(x.unsqueeze(2), [-1, -1, repeats, -1, -1]), 1, 2)


def _bias(mask: Variable | None, conditions: list[Variable], keys: Variable) -> Variable | None:
    """What is added to the scores. A mask that is shorter than the keys hides the rest of them."""

    def hiding(is_visible: Variable) -> Variable:
        return tensor.where(is_visible, tensor.zeros([], keys.dtype), -math.inf)

    terms = [hiding(functools.reduce(operator.and_, conditions))] if conditions else []
    if mask is not None:
        if not mask.ndim:
            raise ValueError("the mask needs an axis for the keys")
        given = hiding(mask) if mask.dtype == BOOL else cast_to(mask, keys.dtype)
        if mask.meta.shape[-1] != keys.meta.shape[2]:
            sizes = [size_of(mask, axis) for axis in range(mask.ndim)]
            rest = tensor.full([*sizes[:-1], size_of(keys, 2) - sizes[-1]], -math.inf, keys.dtype)
            given = tensor.concat([given, rest], -1)
        terms.append(given)
    return functools.reduce(operator.add, terms) if terms else None
