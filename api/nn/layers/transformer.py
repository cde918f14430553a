"""The transformer, and the layers and stacks that it is made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from oarlock import tensor
from oarlock.arguments import Size, Tensor, as_integer, as_size, as_variable
from oarlock.graph.program import Variable
from oarlock.nn.layer import Layer
from oarlock.nn.layers.attention import MultiHeadAttention
from oarlock.nn.layers.containers import LayerList
from oarlock.nn.layers.dropout import Dropout
from oarlock.nn.layers.linear import Linear
from oarlock.nn.layers.norms import LayerNorm
from oarlock.nn.parameters import Attribute, ParamAttr
from oarlock.tensor.elementwise import ACTIVATIONS

__all__ = [
    "MultiHeadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

Attributes: TypeAlias = Attribute | Sequence[Attribute]


def _for_each_part(attr: Attributes, count: int) -> list[Attribute]:
    """An attribute for each attention, then one for the feed-forward part. A lone name is numbered."""
    if isinstance(attr, list | tuple):
        if len(attr) != count:
            raise ValueError(f"a list of attributes must have {count} entries here, but it has {len(attr)}")
        return list(attr)
    one: Any = ParamAttr(attr) if isinstance(attr, str) else attr
    if isinstance(one, ParamAttr) and one.name:
        return [replace(one, name=f"{one.name}_{part}") for part in range(count)]
    return [one] * count


class _TransformerLayer(Layer):
    """Attention and then a feed-forward network, each with dropout, a residual and a norm."""

    _attends_to_memory = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float = 0.1,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: Attributes = None,
        bias_attr: Attributes = None,
        layer_norm_eps: float = 1e-05,
    ) -> None:
        # A stack makes its further layers from these arguments.
        config = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation {activation!r} is unknown; use one of {', '.join(ACTIVATIONS)}")
        self._config, self.normalize_before = config, normalize_before
        self.activation = ACTIVATIONS[activation]
        parts = 3 if self._attends_to_memory else 2
        attrs = list(zip(_for_each_part(weight_attr, parts), _for_each_part(bias_attr, parts), strict=True))
        attn_dropout = dropout if attn_dropout is None else attn_dropout
        self.self_attn = MultiHeadAttention(d_model, nhead, attn_dropout, None, None, False, *attrs[0])
        if self._attends_to_memory:
            self.cross_attn = MultiHeadAttention(d_model, nhead, attn_dropout, None, None, False, *attrs[1])
        self.linear1 = Linear(d_model, dim_feedforward, *attrs[-1])
        self.dropout = Dropout(dropout if act_dropout is None else act_dropout)
        self.linear2 = Linear(dim_feedforward, d_model, *attrs[-1])
        for part in range(1, parts + 1):
            self.add_sublayer(f"norm{part}", LayerNorm(d_model, layer_norm_eps))
        for part in range(1, parts + 1):
            self.add_sublayer(f"dropout{part}", Dropout(dropout))

    def _residual(
        self, part: int, x: Tensor, branch: Callable[[Variable], Any]
    ) -> tuple[Variable, MultiHeadAttention.Cache | None]:
        """Also returns the cache, if `branch` gives one after its result."""
        x, norm, dropout = as_variable(x), getattr(self, f"norm{part}"), getattr(self, f"dropout{part}")
        made = branch(norm(x) if self.normalize_before else x)
        result, cache = (made[0], made[-1]) if isinstance(made, tuple) else (made, None)
        result = x + dropout(result)
        return result if self.normalize_before else norm(result), cache

    def _feed_forward(self, x: Variable) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_TransformerLayer):
    def forward(self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None) -> Any:
        result, following = self._residual(1, src, lambda x: self.self_attn(x, x, x, src_mask, cache))
        result, _ = self._residual(2, result, self._feed_forward)
        return result if cache is None else (result, following)

    def gen_cache(self, src: Tensor) -> Any:
        return self.self_attn.gen_cache(src)


class TransformerDecoderLayer(_TransformerLayer):
    _attends_to_memory = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Any = None,
    ) -> Any:
        """With a cache, which holds the memory's keys and values, `memory` is not read."""
        growing, fixed = (None, None) if cache is None else cache
        if fixed is None:
            memory = as_variable(memory, "memory")
        result, growing = self._residual(1, tgt, lambda x: self.self_attn(x, x, x, tgt_mask, growing))
        result, _ = self._residual(
            2, result, lambda x: self.cross_attn(x, memory, memory, memory_mask, fixed)
        )
        result, _ = self._residual(3, result, self._feed_forward)
        return result if cache is None else (result, (growing, fixed))

    def gen_cache(self, memory: Tensor) -> tuple[Any, Any]:
        growing = self.self_attn.gen_cache(memory)
        return growing, self.cross_attn.gen_cache(memory, memory, MultiHeadAttention.StaticCache)


class _Stack(Layer):
    """The given layer, and more that are made from its arguments and have parameters of their own."""

    def __init__(self, first: Layer, num_layers: int, norm: Layer | None) -> None:
        super().__init__()
        if as_integer(num_layers, "num_layers") < 0:
            raise ValueError(f"num_layers cannot be negative, but it is {num_layers}")
        config = getattr(first, "_config", None)
        if config is None and num_layers > 1:
            raise TypeError(
                f"further layers are made from the first one's arguments, so a {type(first).__name__} must "
                "keep those in a dictionary named _config"
            )
        self.layers = LayerList(type(first)(**config or {}) if each else first for each in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _run(self, x: Tensor, cache: Any, *inputs: Any, **masks: Any) -> Any:
        if cache is not None and len(cache) != len(self.layers):
            raise ValueError(f"there are {len(self.layers)} layers, but caches for {len(cache)}")
        caches = []
        for position, layer in enumerate(self.layers):
            if cache is None:
                x = layer(x, *inputs, **masks)
            else:
                x, following = layer(x, *inputs, **masks, cache=cache[position])
                caches.append(following)
        result = x if self.norm is None else self.norm(x)
        return result if cache is None else (result, caches)

    def _caches(self, x: Tensor) -> list[Any]:
        return [self.layers[position].gen_cache(x) for position in range(len(self.layers))]


class TransformerEncoder(_Stack):
    def __init__(self, encoder_layer: Layer, num_layers: int, norm: Layer | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None) -> Any:
        return self._run(src, cache, src_mask=src_mask)

    def gen_cache(self, src: Tensor) -> list[Any]:
        return self._caches(src)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Layer, num_layers: int, norm: Layer | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Any = None,
    ) -> Any:
        return self._run(tgt, cache, memory, tgt_mask=tgt_mask, memory_mask=memory_mask)

    def gen_cache(self, memory: Tensor, do_zip: bool = False) -> list[Any]:
        """A pair of caches for each layer, or with `do_zip` a pair of lists."""
        caches = self._caches(memory)
        return list(zip(*caches, strict=True)) if do_zip else caches


def _for_both_stacks(attr: Attributes) -> tuple[Attributes, Attributes]:
    """A list gives self-attention, cross-attention and feed-forward. A shorter one repeats its first."""
    if not isinstance(attr, list | tuple):
        return attr, attr
    if not 1 <= len(attr) <= 3:
        raise ValueError(f"a list of attributes must have 1 to 3 entries, but it has {len(attr)}")
    return [attr[0], attr[-1]], [attr[0]] * (3 - len(attr)) + list(attr)


class Transformer(Layer):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: Attributes = None,
        bias_attr: Attributes = None,
        custom_encoder: Layer | None = None,
        custom_decoder: Layer | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.nhead = d_model, nhead
        shared = d_model, nhead, dim_feedforward, dropout, activation, attn_dropout, act_dropout
        weights, biases = _for_both_stacks(weight_attr), _for_both_stacks(bias_attr)
        if custom_encoder is None:
            encoding = TransformerEncoderLayer(*shared, normalize_before, weights[0], biases[0])
            custom_encoder = TransformerEncoder(encoding, num_encoder_layers, LayerNorm(d_model))
        if custom_decoder is None:
            decoding = TransformerDecoderLayer(*shared, normalize_before, weights[1], biases[1])
            custom_decoder = TransformerDecoder(decoding, num_decoder_layers, LayerNorm(d_model))
        self.encoder, self.decoder = custom_encoder, custom_decoder

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Any:
        memory = self.encoder(src, src_mask=src_mask)
        return self.decoder(tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask)

    def generate_square_subsequent_mask(self, length: Size) -> Variable:
        """0 where a position may look, at itself and those before it, and -inf elsewhere."""
        positions = tensor.arange(as_size(length, "length"))
        return tensor.where(positions <= tensor.unsqueeze(positions, 1), tensor.zeros([]), -math.inf)
