"""Looking ids up in a table."""

from typing import Any, SupportsIndex

from oarlock.arguments import Tensor, as_integer, as_variable, refuse
from oarlock.framework import dtype_or_default
from oarlock.graph.builder import apply
from oarlock.graph.variable import Variable
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute

__all__ = ["Embedding", "embedding"]


def _padding_row(padding_idx: SupportsIndex | None, height: int) -> int | None:
    if padding_idx is None:
        return None
    row = as_integer(padding_idx, "padding_idx")
    if not -height <= row < height:
        raise ValueError(f"padding_idx must be in [{-height}, {height}) for {height} rows, but it is {row}")
    return row % height


def embedding(
    x: Tensor,
    weight: Tensor,
    padding_idx: SupportsIndex | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    sparse: bool = False,
    scale_grad_by_freq: bool = False,
    name: str | None = None,
) -> Variable:
    """The row of `weight` for each id. `padding_idx` reads zeros and gets no gradient.

    With `sparse`, the weight's gradient is SelectedRows.
    """
    refuse("embedding", max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq)
    weight = as_variable(weight, "the weight")
    if (sparse or padding_idx is not None) and -1 in weight.shape:
        raise ValueError(f"with sparse or padding_idx the weight's sizes must be known, but it is {weight!r}")
    padding = _padding_row(padding_idx, weight.shape[0]) if weight.ndim else None
    return apply("embedding", weight, x, padding_idx=padding, sparse=bool(sparse))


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
        self._padding, self._sparse = _padding_row(padding_idx, shape[0]), sparse
        self.weight = self.create_parameter(shape, weight_attr)

    def forward(self, x: Tensor) -> Variable:
        return embedding(x, self.weight, self._padding, sparse=self._sparse)
