"""A table of vectors as a layer."""

from typing import Any, SupportsIndex

from oarlock.arguments import Tensor, as_integer, refuse
from oarlock.framework import dtype_or_default
from oarlock.graph.program import Variable
from oarlock.nn.functional.lookup import embedding, padding_row
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute

__all__ = ["Embedding"]


class Embedding(Layer):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: SupportsIndex | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        *,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: None = None,
        _freeze: bool = False,
        device: None = None,
        dtype: Any = None,
        weight_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        refuse("Embedding", max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq, device=device)
        refuse("Embedding", "use weight_attr", _weight=_weight, _freeze=_freeze)
        super().__init__(dtype=dtype_or_default(dtype))
        shape = [as_integer(num_embeddings, "num_embeddings"), as_integer(embedding_dim, "embedding_dim")]
        if min(shape) < 1:
            raise ValueError(f"num_embeddings and embedding_dim must be at least 1, but they are {shape}")
        padding_row(padding_idx, shape[0])
        self._num_embeddings, self._embedding_dim = shape
        self._padding_idx, self._sparse = padding_idx, sparse
        self._weight_attr = weight_attr
        self.weight = self.create_parameter(shape, weight_attr)

    def forward(self, x: Tensor) -> Variable:
        return embedding(x, self.weight, self._padding_idx, sparse=self._sparse)
