"""Looking ids up in a table."""

from typing import SupportsIndex

from oarlock.arguments import Tensor, as_integer, as_variable, refuse
from oarlock.graph.builder import apply
from oarlock.graph.variable import Variable

__all__ = ["embedding"]


def padding_row(padding_idx: SupportsIndex | None, height: int) -> int | None:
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
    padding = padding_row(padding_idx, weight.shape[0]) if weight.ndim else None
    return apply("embedding", weight, x, padding_idx=padding, sparse=bool(sparse))
