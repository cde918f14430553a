"""Attention with learned projections."""

from typing import Any, NamedTuple

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_variable
from oarlock.graph.builder import size_of
from oarlock.graph.dtypes import FLOAT16
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size
from oarlock.nn import functional
from oarlock.nn.functional.attention import masked, swap_heads
from oarlock.nn.layer import Layer
from oarlock.nn.layers.linear import Linear
from oarlock.nn.parameters import Attribute

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(Layer):
    """Takes [batch, length, width]. A float mask is added to the scores, and others hide keys by a 0."""

    class Cache(NamedTuple):
        """The keys and values so far, as [batch, heads, length, size]. Each call returns a longer one."""

        k: Variable
        v: Variable

    class StaticCache(NamedTuple):
        """Keys and values that are projected once, and replace those of every call."""

        k: Variable
        v: Variable

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        kdim: int | None = None,
        vdim: int | None = None,
        need_weights: bool = False,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
    ) -> None:
        super().__init__()
        embed_dim, num_heads = as_integer(embed_dim, "embed_dim"), as_integer(num_heads, "num_heads")
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"a width of {embed_dim} cannot be divided among {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if each is None else each for each in (kdim, vdim))
        self.dropout, self.need_weights = dropout, need_weights
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(width, embed_dim, weight_attr, bias_attr)
            for width in (embed_dim, self.kdim, self.vdim, embed_dim)
        )

    def _split(self, x: Variable) -> Variable:
        return swap_heads(tensor.reshape(x, [0, 0, self.num_heads, self.head_dim]))

    def compute_kv(self, key: Tensor, value: Tensor) -> tuple[Variable, Variable]:
        key, value = _sequence(key, "key", self.kdim), _sequence(value, "value", self.vdim)
        return self._split(self.k_proj(key)), self._split(self.v_proj(value))

    def gen_cache(self, key: Tensor, value: Tensor | None = None, type: Any = Cache) -> Cache | StaticCache:
        """A `StaticCache` of the projections, a `Cache` of the two as they are, or an empty one for `key`."""
        if type is self.StaticCache:
            return self.StaticCache(*self.compute_kv(key, key if value is None else value))
        if type is not self.Cache:
            raise TypeError(f"type must be MultiHeadAttention.Cache or StaticCache, not {type!r}")
        key = as_variable(key, "key")
        if value is not None:
            return self.Cache(key, as_variable(value, "value"))
        shape = [size_of(key, 0), self.num_heads, 0, self.head_dim]
        return self.Cache(tensor.zeros(shape, key.dtype), tensor.zeros(shape, key.dtype))

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: Cache | StaticCache | None = None,
    ) -> Any:
        """The result; then the weights if `need_weights`, and the next cache if one was given."""
        query = _sequence(query, "query", self.embed_dim)
        # The scale comes before the split into heads, so that it fuses into the projection's matmul.
        queries = self._split(self.q_proj(query) * self.head_dim**-0.5)
        if isinstance(cache, self.StaticCache):
            keys, values = cache
        else:
            keys, values = self.compute_kv(query if key is None else key, query if value is None else value)
            if isinstance(cache, self.Cache):
                keys, values = tensor.concat([cache.k, keys], 2), tensor.concat([cache.v, values], 2)
                cache = self.Cache(keys, values)
            elif cache is not None:
                raise TypeError(f"cache must come from gen_cache, but it is a {type(cache).__name__}")
        scores = tensor.matmul(queries, keys, transpose_y=True)
        if attn_mask is not None:
            # Finite, so that a query that may see nothing, such as padding, does not give NaN.
            scores = masked(scores, attn_mask, -3e4 if scores.dtype == FLOAT16 else -1e9)
        weights = functional.dropout(functional.softmax(scores), self.dropout, training=self.training)
        result = self.out_proj(tensor.flatten(swap_heads(weights @ values), 2))
        extras = [*([weights] if self.need_weights else []), *([] if cache is None else [cache])]
        return (result, *extras) if extras else result


def _sequence(x: Tensor, what: str, width: int) -> Variable:
    x = as_variable(x, what)
    if x.ndim != 3 or not same_size(x.meta.shape[2], width):
        raise ValueError(f"{what} must have shape [batch, length, {width}], but it is {x!r}")
    return x
