"""Losses of a classifier, and what all losses share."""

import math
from typing import SupportsIndex

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_number, as_variable
from oarlock.graph.builder import append_op, apply, as_index, cast_to, size_of
from oarlock.graph.dtypes import FLOAT64, FLOATS, INDICES, INT64
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis, same_shape
from oarlock.nn.functional.activations import log_softmax, softmax
from oarlock.nn.functional.lookup import one_hot

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dice_loss",
    "kl_div",
    "log_loss",
    "nll_loss",
    "sigmoid_focal_loss",
    "soft_margin_loss",
    "softmax_with_cross_entropy",
]


def reduce_losses(losses: Variable, reduction: str) -> Variable:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return (
        losses if reduction == "none" else tensor.sum(losses) if reduction == "sum" else tensor.mean(losses)
    )


def with_label(input: Tensor, label: Tensor) -> tuple[Variable, Variable]:
    """A float input, and a label for each element in its dtype. Broadcasting them would hide a mistake."""
    input, label = as_variable(input), as_variable(label, "the label")
    if input.dtype not in FLOATS:
        raise TypeError(f"the input of a loss must be of a float dtype, but it is {input!r}; cast it first")
    if not same_shape(input.meta.shape, label.meta.shape):
        raise ValueError(f"the label must have the shape of the input {input!r}, but is {label!r}")
    label = cast_to(label, input.dtype)
    if label.lod_level or input.lod_level:
        return input, label
    return input, with_shape_of(label, input, "the label must have the shape of the input")


class _HardLabels:
    """One class for each row, which keeps all but `smoothing` of the row's probability."""

    def __init__(
        self, label: Variable, scores: Variable, axis: int, ignore_index: int, smoothing: float
    ) -> None:
        if label.dtype in FLOATS:
            raise TypeError(f"labels must be integers, but are {label!r}; cast them, or pass soft_label=True")
        label = label if label.dtype in INDICES else as_index(label)
        self._label = tensor.unsqueeze(label, axis) if label.ndim < scores.ndim else label
        self._axis, self._ignore_index, self._smoothing = axis, ignore_index, smoothing

    def expectation(self, values: Variable) -> Variable:
        picked = apply("pick", values, self._label, axis=self._axis, ignore_index=self._ignore_index)
        return self._smoothed(picked, values) if self._smoothing else picked

    def losses_of_logits(self, scores: Variable) -> Variable:
        attributes = {"axis": self._axis, "ignore_index": self._ignore_index}
        losses, peak, log_total = append_op("cross_entropy", [scores, self._label], attributes).outputs
        return self._smoothed(losses, log_total - (scores - peak)) if self._smoothing else losses

    def _smoothed(self, picked: Variable, values: Variable) -> Variable:
        spread = tensor.where(self._label != self._ignore_index, tensor.mean(values, self._axis, True), 0)
        return picked * (1 - self._smoothing) + spread * self._smoothing

    def count(self) -> Variable:
        return tensor.sum(self._label != self._ignore_index)


class _SoftLabels:
    """A distribution over the classes for each row."""

    def __init__(self, label: Variable, scores: Variable, axis: int, smoothing: float) -> None:
        if not same_shape(label.meta.shape, scores.meta.shape):
            raise ValueError(f"soft labels must have the shape of the scores {scores!r}, but are {label!r}")
        self._label, self._axis = cast_to(label, scores.dtype), axis
        if smoothing:
            classes = cast_to(apply("count", scores, axes=(axis,), dtype=INT64), scores.dtype)
            self._label = self._label * (1 - smoothing) + smoothing / classes

    def expectation(self, values: Variable) -> Variable:
        # A class that cannot happen adds nothing, even if its logarithm is -inf.
        finite = tensor.where((self._label == 0) & tensor.isinf(values), 0, values)
        return tensor.sum(self._label * finite, self._axis, keepdim=True)

    def losses_of_logits(self, scores: Variable) -> Variable:
        return 0 - self.expectation(log_softmax(scores, self._axis))

    def count(self) -> Variable:
        others = tuple(axis for axis in range(self._label.ndim) if axis != self._axis)
        return apply("count", self._label, axes=others, dtype=INT64)


def _log_of_probabilities(probabilities: Variable) -> Variable:
    """`log`, but with a gradient of 0 and not 0 / 0 at the zeros that no label reads."""
    impossible = probabilities == 0
    return tensor.where(impossible, -math.inf, tensor.log(tensor.where(impossible, 1, probabilities)))


def _class_weights(weight: Variable, scores: Variable, axis: int) -> Variable:
    """Each score's weight."""
    if not same_shape(weight.meta.shape, [scores.meta.shape[axis]]):
        raise ValueError(
            f"weight needs one entry for each class on axis {axis} of {scores!r}, but is {weight!r}"
        )
    column = tensor.unsqueeze(cast_to(weight, scores.dtype), [-1] * (scores.ndim - axis - 1))
    return tensor.expand_as(column, scores)


def cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: SupportsIndex = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: SupportsIndex = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
) -> Variable:
    """The mean divides by the number, or total weight, of labels not ignored, and is 0 if there are none."""
    scores, label = as_variable(input), as_variable(label, "the label")
    axis = normalize_axis(as_integer(axis, "axis"), scores.ndim)
    ignore_index, smoothing = (
        as_integer(ignore_index, "ignore_index"),
        as_number(label_smoothing, "label_smoothing"),
    )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but it is {smoothing}")
    labels: _HardLabels | _SoftLabels
    if soft_label or (smoothing and label.dtype in FLOATS):
        if ignore_index != -100:
            raise ValueError("ignore_index needs integer labels; leave it out when labels are soft")
        labels = _SoftLabels(label, scores, axis, smoothing)
    else:
        labels = _HardLabels(label, scores, axis, ignore_index, smoothing)

    losses = (
        labels.losses_of_logits(scores)
        if use_softmax
        else 0 - labels.expectation(_log_of_probabilities(scores))
    )
    losses = _weighted_and_reduced(losses, scores, labels, weight, axis, reduction)
    # Paddle keeps the class axis for smoothed labels, as it does for soft ones.
    drops_axis = reduction == "none" and label.ndim < scores.ndim and not smoothing
    return tensor.squeeze(losses, axis) if drops_axis else losses


def _weighted_and_reduced(
    losses: Variable,
    scores: Variable,
    labels: _HardLabels | _SoftLabels,
    weight: Tensor | None,
    axis: int,
    reduction: str,
) -> Variable:
    weights = None
    if weight is not None:
        weights = labels.expectation(_class_weights(as_variable(weight, "weight"), scores, axis))
        losses = losses * weights
    if reduction != "mean":
        return reduce_losses(losses, reduction)
    total = labels.count() if weights is None else tensor.sum(weights)
    return tensor.sum(losses) / tensor.where(total == 0, 1, total)


def nll_loss(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: SupportsIndex = -100,
    reduction: str = "mean",
    name: str | None = None,
) -> Variable:
    """`cross_entropy` of log-probabilities, with the classes on axis 1."""
    logarithms, label = as_variable(input), as_variable(label, "the label")
    if logarithms.ndim < 2:
        raise ValueError(f"nll_loss needs an input of [batch, classes, ...], but got {logarithms!r}")
    if label.dtype in FLOATS:
        raise TypeError(f"labels must be integers, but are {label!r}; cast them first")
    labels = _HardLabels(label, logarithms, 1, as_integer(ignore_index, "ignore_index"), 0)
    losses = _weighted_and_reduced(
        0 - labels.expectation(logarithms), logarithms, labels, weight, 1, reduction
    )
    return tensor.squeeze(losses, 1) if reduction == "none" else losses


def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    ignore_index: SupportsIndex = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: SupportsIndex = -1,
) -> Variable | tuple[Variable, Variable]:
    """Each row's loss, with size 1 on `axis`. It is always computed in the stable way."""
    logits = as_variable(logits)
    losses = cross_entropy(logits, label, None, ignore_index, "none", soft_label, axis)
    losses = tensor.unsqueeze(losses, axis) if losses.ndim < logits.ndim else losses
    return (losses, softmax(logits, axis)) if return_softmax else losses


def binary_cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Variable:
    """Of probabilities. Each logarithm is at least -100, and an input outside [0, 1] gives NaN."""
    losses = apply("binary_cross_entropy", *with_label(input, label))
    return reduce_losses(losses if weight is None else losses * as_variable(weight, "weight"), reduction)


def binary_cross_entropy_with_logits(
    logit: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    name: str | None = None,
) -> Variable:
    """As in Paddle, a label of -100 has no loss, though the mean counts it."""
    logit, label = with_label(logit, label)
    # softplus(x) and softplus(-x) share a tail. Both parts take one side at 0, so their sums are smooth.
    above, below = tensor.where(logit > 0, logit, 0), tensor.where(logit > 0, 0, -logit)
    tail = apply("softplus", -(above + below))
    share = label if pos_weight is None else label * as_variable(pos_weight, "pos_weight")
    losses = tensor.where(label == -100, 0, (1 - label) * (above + tail) + share * (below + tail))
    return reduce_losses(losses if weight is None else losses * as_variable(weight, "weight"), reduction)


def sigmoid_focal_loss(
    logit: Tensor,
    label: Tensor,
    normalizer: Tensor | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
    name: str | None = None,
) -> Variable:
    """Binary cross-entropy, scaled by the probability of being wrong to the power `gamma`."""
    logit, label = with_label(logit, label)
    alpha, gamma = as_number(alpha, "alpha"), as_number(gamma, "gamma")
    wrong = tensor.sigmoid(-logit) * label + tensor.sigmoid(logit) * (1 - label)
    # A power below 1 has an infinite slope at 0, where the loss is flat.
    focus = tensor.where(wrong == 0, 0, tensor.where(wrong == 0, 1, wrong) ** gamma)
    balance = label * alpha + (1 - label) * (1 - alpha)
    losses = binary_cross_entropy_with_logits(logit, label, balance * focus, "none")
    if normalizer is not None:
        normalizer = as_variable(normalizer, "normalizer")
        if normalizer.ndim > 1:
            raise ValueError(f"normalizer must have shape [] or [1], but it is {normalizer!r}")
        losses = losses / normalizer
    return reduce_losses(losses, reduction)


def soft_margin_loss(
    input: Tensor, label: Tensor, reduction: str = "mean", name: str | None = None
) -> Variable:
    """log(1 + exp(-label * input)), for labels of 1 and -1."""
    input, label = with_label(input, label)
    return reduce_losses(apply("softplus", -label * input), reduction)


def log_loss(input: Tensor, label: Tensor, epsilon: float = 0.0001, name: str | None = None) -> Variable:
    """Binary cross-entropy for each element, with `epsilon` added to each probability."""
    (input, label), epsilon = with_label(input, label), as_number(epsilon, "epsilon")
    return (label - 1) * tensor.log(1 - input + epsilon) - label * tensor.log(input + epsilon)


def kl_div(
    input: Tensor, label: Tensor, reduction: str = "mean", log_target: bool = False, name: str | None = None
) -> Variable:
    """`input` holds log-probabilities. "batchmean" divides the sum by the size of the first axis."""
    if reduction not in ("mean", "batchmean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'batchmean', 'sum' or 'none', not {reduction!r}")
    input, label = as_variable(input), as_variable(label, "the label")
    input, label = with_label(input.astype(FLOAT64) if label.dtype == FLOAT64 else input, label)
    target = tensor.exp(label) if log_target else label
    impossible = target <= 0
    logarithms = label if log_target else tensor.log(tensor.where(impossible, 1, label))
    losses = target * tensor.where(impossible, 0, logarithms - input)
    if reduction != "batchmean":
        return reduce_losses(losses, reduction)
    return tensor.sum(losses) / size_of(losses, 0) if losses.ndim else losses


def dice_loss(input: Tensor, label: Tensor, epsilon: float = 1e-05, name: str | None = None) -> Variable:
    """1 less the overlap of probabilities [batch, ..., classes] and labels [batch, ..., 1], on average."""
    input, label = as_variable(input), as_variable(label, "the label")
    if input.ndim < 2 or not same_shape(label.meta.shape, (*input.meta.shape[:-1], 1)):
        raise ValueError(
            f"dice_loss needs [batch, ..., classes] and [batch, ..., 1], but got {input!r} and {label!r}"
        )
    found, wanted = with_label(widened(input), one_hot(tensor.squeeze(label, -1), size_of(input, -1)))
    axes = range(1, input.ndim)
    total = tensor.sum(found + wanted, axes) + as_number(epsilon, "epsilon")
    return cast_to(tensor.mean(1 - tensor.sum(found * wanted, axes) * 2 / total), input.dtype)
