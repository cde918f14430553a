"""Rotary position embeddings."""

from typing import Literal

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional.attention import swap_heads
from oarlock.onnx.table import imports


def rotated(x: Variable, cos: Variable, sin: Variable, interleaved: bool) -> Variable:
    """Rotates pairs of the first elements of each head, as many pairs as there are angles.

    `x` is [batch, length, heads, size], and the others are [batch, length, angles] or lack the batch.
    """
    if (pairs := cos.shape[-1]) < 0:
        raise NotImplementedError("a cos_cache whose width is known only at run time")
    wide, is_whole = widened(x), x.shape[3] == 2 * pairs
    cos, sin = (cast_to(each, wide.dtype).unsqueeze(-2) for each in (cos, sin))
    axis, shape = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    paired = apply("unflatten", wide if is_whole else wide[..., : 2 * pairs], axis=3, shape=shape)
    first, second = tensor.unbind(paired, axis)
    result = tensor.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(3)
    return cast_to(result if is_whole else tensor.concat([result, wide[..., 2 * pairs :]], 3), x.dtype)


def counted_from(first: Variable, x: Variable) -> Variable:
    """The positions of the tokens on axis 1 of `x`."""
    return cast_to(first, INT64) + tensor.arange(size_of(x, 1), dtype="int64")


@imports("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Variable,
    position_ids: Variable,
    cos_cache: Variable,
    sin_cache: Variable,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Variable:
    """`position_ids` has every token's position, or only the first."""
    if x.ndim not in (3, 4) or cos_cache.ndim != 2:
        raise ValueError(f"{x!r} must have 3 or 4 axes, and {cos_cache!r} must have 2")
    if x.ndim == 4:
        heads = swap_heads(x)
    else:
        shape = (num_heads, -1) if num_heads else (-1, 2 * size_of(cos_cache, 1))
        heads = apply("unflatten", x, axis=2, shape=shape)
    positions = position_ids if position_ids.ndim == 2 else counted_from(position_ids.reshape([]), heads)
    cos, sin = (functional.embedding(positions, each) for each in (cos_cache, sin_cache))
    if rotary_embedding_dim:
        if 0 <= 2 * cos.shape[-1] < rotary_embedding_dim:
            raise ValueError(
                f"{cos_cache!r} is too narrow for a rotary_embedding_dim of {rotary_embedding_dim}"
            )
        cos, sin = (each[..., : rotary_embedding_dim // 2] for each in (cos, sin))
    result = rotated(heads, cos, sin, interleaved)
    return swap_heads(result) if x.ndim == 4 else result.flatten(2)
