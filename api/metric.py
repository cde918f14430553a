"""Measures of a model's quality."""

from typing import SupportsIndex

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_variable, refuse
from oarlock.graph.builder import apply
from oarlock.graph.variable import Variable

__all__ = ["accuracy"]


def accuracy(
    input: Tensor,
    label: Tensor,
    k: SupportsIndex = 1,
    correct: None = None,
    total: None = None,
    name: str | None = None,
) -> Variable:
    """The share of rows whose label is among their `k` highest scores."""
    refuse("accuracy", "multiply the result by the batch size", correct=correct, total=total)
    scores, label = as_variable(input), as_variable(label, "the label")
    if not scores.ndim:
        raise ValueError(f"accuracy needs a score for each class on the last axis, but got {scores!r}")
    column = tensor.unsqueeze(label, -1) if label.ndim < scores.ndim else label
    return tensor.mean(apply("in_top_k", scores, column, k=as_integer(k, "k")))
