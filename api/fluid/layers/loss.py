"""Losses, which are for each sample unless they say otherwise, and the two metrics."""

from typing import Any, SupportsIndex

from oarlock import metric, tensor
from oarlock.arguments import Tensor, as_variable
from oarlock.fluid.layers.conventions import as_matrix, into, ranked
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, INT32, as_dtype
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.nn.functional import log_loss, softmax_with_cross_entropy
from oarlock.nn.functional.losses import with_label
from oarlock.optimizer.settings import positive
from oarlock.static import metrics

__all__ = [
    "accuracy",
    "auc",
    "cross_entropy",
    "huber_loss",
    "kldiv_loss",
    "label_smooth",
    "log_loss",
    "margin_rank_loss",
    "mse_loss",
    "rank_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1",
    "softmax_with_cross_entropy",
    "square_error_cost",
]


def cross_entropy(
    input: Tensor, label: Tensor, soft_label: bool = False, ignore_index: SupportsIndex = -100
) -> Variable:
    """Of probabilities, such as a softmax gives, and not of scores. It has the shape of hard labels."""
    return functional.cross_entropy(input, label, None, ignore_index, "none", soft_label, use_softmax=False)


def sigmoid_cross_entropy_with_logits(
    x: Tensor, label: Tensor, ignore_index: int = -100, name: str | None = None, normalize: bool = False
) -> Variable:
    """`normalize` divides by the number of labels that are not ignored."""
    x, label = with_label(x, label)
    counts = label != ignore_index
    losses = tensor.where(counts, functional.binary_cross_entropy_with_logits(x, label, None, "none"), 0)
    return losses / tensor.maximum(tensor.sum(counts), 1) if normalize else losses


def square_error_cost(input: Tensor, label: Tensor) -> Variable:
    return functional.square_error_cost(input, label)


def mse_loss(input: Tensor, label: Tensor) -> Variable:
    """The mean over all elements."""
    return ranked(functional.mse_loss(input, label))


def huber_loss(input: Tensor, label: Tensor, delta: float) -> Variable:
    return functional.smooth_l1_loss(input, label, "none", delta)


def smooth_l1(
    x: Tensor,
    y: Tensor,
    inside_weight: Variable | None = None,
    outside_weight: Variable | None = None,
    sigma: float | None = None,
) -> Variable:
    """[N, 1]: each sample's sum of losses, which are quadratic for errors below 1 / sigma ** 2."""
    x, y = with_label(x, y)
    steepness = 1.0 if sigma is None else positive(sigma, "sigma") ** 2
    errors = x - y if inside_weight is None else (x - y) * inside_weight
    sizes = abs(errors)
    losses = tensor.where(sizes < 1 / steepness, errors * errors * (steepness / 2), sizes - 0.5 / steepness)
    return tensor.sum(
        as_matrix(losses if outside_weight is None else losses * outside_weight, 1), 1, None, True
    )


def kldiv_loss(x: Tensor, target: Tensor, reduction: str = "mean", name: str | None = None) -> Variable:
    return ranked(functional.kl_div(x, target, reduction))


def rank_loss(label: Tensor, left: Tensor, right: Tensor, name: str | None = None) -> Variable:
    return sigmoid_cross_entropy_with_logits(tensor.subtract(left, right), label)


def margin_rank_loss(
    label: Tensor, left: Tensor, right: Tensor, margin: float = 0.1, name: str | None = None
) -> Variable:
    return functional.margin_ranking_loss(left, right, label, margin, "none")


def label_smooth(
    label: Tensor,
    prior_dist: Tensor | None = None,
    epsilon: float = 0.1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    smoothed = functional.label_smooth(label, prior_dist, epsilon)
    return smoothed if smoothed.dtype == as_dtype(dtype) else smoothed.astype(dtype)


def accuracy(
    input: Tensor,
    label: Tensor,
    k: SupportsIndex = 1,
    correct: Variable | None = None,
    total: Variable | None = None,
) -> Variable:
    """`correct` and `total`, such as from `create_tensor`, are given the numbers of hits and of rows."""
    scores = as_variable(input)
    share = ranked(metric.accuracy(scores, label, k))
    if correct is not None or total is not None:
        rows = ranked(apply("count", scores, axes=tuple(range(scores.ndim - 1)), dtype=INT32))
        for out, count in ((correct, tensor.round(share * rows.astype(FLOAT32))), (total, rows)):
            into(out, count.astype(INT32 if out is None else out.dtype))
    return share


def auc(
    input: Tensor,
    label: Tensor,
    curve: str = "ROC",
    num_thresholds: SupportsIndex = 4095,
    topk: int = 1,
    slide_steps: SupportsIndex = 1,
) -> tuple[Variable, Variable, list[Variable]]:
    """As `static.auc`."""
    overall, recent, state = metrics.auc(input, label, curve, num_thresholds, topk, slide_steps)
    return ranked(overall), ranked(recent), state
