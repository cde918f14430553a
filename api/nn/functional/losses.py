"""Loss functions."""

import math
from typing import SupportsIndex

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_number, as_variable
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOATS, INDICES, INT64
from oarlock.graph.sizes import normalize_axis, same_shape
from oarlock.graph.variable import Variable
from oarlock.nn.functional.activations import log_softmax, softmax

__all__ = ["cross_entropy", "mse_loss", "softmax_with_cross_entropy", "square_error_cost"]


def _reduce(losses: Variable, reduction: str) -> Variable:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return (
        losses if reduction == "none" else tensor.sum(losses) if reduction == "sum" else tensor.mean(losses)
    )


def square_error_cost(input: Tensor, label: Tensor) -> Variable:
    return tensor.square(tensor.subtract(input, label))


def mse_loss(input: Tensor, label: Tensor, reduction: str = "mean", name: str | None = None) -> Variable:
    return _reduce(square_error_cost(input, label), reduction)


class _HardLabels:
    """One class for each row, which keeps all but `smoothing` of the row's probability."""

    def __init__(
        self, label: Variable, scores: Variable, axis: int, ignore_index: int, smoothing: float
    ) -> None:
        if label.dtype in FLOATS:
            raise TypeError(f"labels must be integers, but are {label!r}; cast them, or pass soft_label=True")
        label = label if label.dtype in INDICES else label.astype(INT64)
        self._label = tensor.unsqueeze(label, axis) if label.ndim < scores.ndim else label
        self._axis, self._ignore_index, self._smoothing = axis, ignore_index, smoothing

    def expectation(self, values: Variable) -> Variable:
        picked = apply("pick", values, self._label, axis=self._axis, ignore_index=self._ignore_index)
        if not self._smoothing:
            return picked
        spread = tensor.where(self._label != self._ignore_index, tensor.mean(values, self._axis, True), 0)
        return picked * (1 - self._smoothing) + spread * self._smoothing

    def count(self) -> Variable:
        return tensor.sum(self._label != self._ignore_index)


class _SoftLabels:
    """A distribution over the classes for each row."""

    def __init__(self, label: Variable, scores: Variable, axis: int, smoothing: float) -> None:
        if not same_shape(label.meta.shape, scores.meta.shape):
            raise ValueError(f"soft labels must have the shape of the scores {scores!r}, but are {label!r}")
        self._label, self._axis = label.astype(scores.dtype), axis
        if smoothing:
            classes = apply("count", scores, axes=(axis,), dtype=scores.dtype)
            self._label = self._label * (1 - smoothing) + smoothing / classes

    def expectation(self, values: Variable) -> Variable:
        # A class that cannot happen adds nothing, even if its logarithm is -inf.
        finite = tensor.where((self._label == 0) & tensor.isinf(values), 0, values)
        return tensor.sum(self._label * finite, self._axis, keepdim=True)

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
    column = tensor.unsqueeze(weight.astype(scores.dtype), [-1] * (scores.ndim - axis - 1))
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

    losses = 0 - labels.expectation(
        log_softmax(scores, axis) if use_softmax else _log_of_probabilities(scores)
    )
    weights = None
    if weight is not None:
        weights = labels.expectation(_class_weights(as_variable(weight, "weight"), scores, axis))
        losses = losses * weights
    if reduction == "mean":
        total = labels.count() if weights is None else tensor.sum(weights)
        return tensor.sum(losses) / tensor.where(total == 0, 1, total)
    # Paddle keeps the class axis for smoothed labels, as it does for soft ones.
    return _reduce(
        tensor.squeeze(losses, axis) if label.ndim < scores.ndim and not smoothing else losses, reduction
    )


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
