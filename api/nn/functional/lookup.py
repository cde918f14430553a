"""Looking ids up in a table, and turning ids and lengths into rows."""

from typing import Any, SupportsIndex

from oarlock import tensor
from oarlock.arguments import Size, Tensor, as_integer, as_number, as_size, as_variable, refuse
from oarlock.graph.builder import apply, as_index, cast_to, size_of
from oarlock.graph.dtypes import FLOAT32, FLOATS, INT64, INTEGERS, UINT64
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size

__all__ = ["embedding", "label_smooth", "one_hot", "sequence_mask"]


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


def one_hot(x: Tensor, num_classes: Size = -1, name: str | None = None) -> Variable:
    """float32, with a new last axis. With -1 there are as many classes as the largest id needs."""
    x, classes = as_variable(x), as_size(num_classes, "num_classes")
    if x.dtype not in INTEGERS:
        raise TypeError(f"one_hot takes integer ids, but got {x!r}; cast it first")
    if isinstance(classes, int) and classes < 1:
        if classes != -1:
            raise ValueError(f"num_classes must be at least 1, or -1, but it is {classes}")
        classes = tensor.max(x).astype(INT64) + 1
    column = tensor.unsqueeze(x, -1)
    like = tensor.zeros([*(size_of(x, axis) for axis in range(x.ndim)), classes], FLOAT32)
    return apply("unpick", tensor.ones_like(column, FLOAT32), column, like, axis=-1, ignore_index=None)


def sequence_mask(
    x: Tensor, maxlen: Size | None = None, dtype: Any = "int64", name: str | None = None
) -> Variable:
    """Along a new last axis, 1 at the positions below each length. `maxlen` defaults to the longest."""
    x = as_variable(x)
    x = as_index(x) if x.dtype == UINT64 else x
    width = tensor.max(x).astype(INT64) if maxlen is None else as_size(maxlen, "maxlen")
    if isinstance(width, int) and width < 0:
        raise ValueError(f"maxlen cannot be negative, but it is {width}; pass None for the longest length")
    return (tensor.arange(width, dtype=INT64) < tensor.unsqueeze(x, -1)).astype(dtype)


def label_smooth(
    label: Tensor, prior_dist: Tensor | None = None, epsilon: float = 0.1, name: str | None = None
) -> Variable:
    """Moves `epsilon` of each distribution on the last axis to `prior_dist`, which defaults to uniform."""
    label = as_variable(label, "the label")
    if not 0 <= as_number(epsilon, "epsilon") <= 1:
        raise ValueError(f"epsilon must be from 0 to 1, but it is {epsilon}")
    if label.dtype not in FLOATS or not label.ndim:
        raise TypeError(f"label_smooth takes distributions, but got {label!r}; make them with one_hot")
    if prior_dist is None:
        classes = cast_to(apply("count", label, axes=(-1,), dtype=INT64), label.dtype)
        return label * (1 - epsilon) + epsilon / classes
    prior = tensor.flatten(as_variable(prior_dist, "prior_dist"))
    if not same_size(prior.meta.shape[0], label.meta.shape[-1]):
        raise ValueError(f"prior_dist needs one entry for each class of {label!r}, but is {prior_dist!r}")
    return label * (1 - epsilon) + prior * epsilon
