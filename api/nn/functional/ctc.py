"""Connectionist temporal classification: the likelihood of a label, summed over its alignments."""

import math
from typing import SupportsIndex

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_variable
from oarlock.graph.builder import apply, as_index, cast_to, full, size_of
from oarlock.graph.dtypes import FLOATS, INTEGERS
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.loops import append_scan
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size
from oarlock.nn.functional.activations import log_softmax
from oarlock.nn.functional.losses import reduce_losses

__all__ = ["ctc_loss"]

# Stands for the logarithm of 0. It is finite, so that differences and gradients are never NaN.
_NEVER = -1e30


def _log_of_sum(x: Variable, y: Variable) -> Variable:
    """`logaddexp` of finite numbers."""
    is_first = x >= y
    larger, smaller = tensor.where(is_first, x, y), tensor.where(is_first, y, x)
    return larger + tensor.log1p(tensor.exp(smaller - larger))


def _per_sequence(given: Tensor, name: str, rank: int, logits: Variable) -> Variable:
    """Integers whose first axis is the batch, as int64."""
    x = as_variable(given, name)
    if x.dtype not in INTEGERS:
        raise TypeError(f"{name} must be integers, but it is {x!r}")
    x = tensor.squeeze(x, 1) if rank == 1 and x.shape[1:] == [1] else x
    rule = f"{name} must be {'[batch]' if rank == 1 else '[batch, longest label]'}"
    if x.ndim != rank or not same_size(x.meta.shape[0], logits.meta.shape[1]):
        raise ValueError(f"{rule} for the logits {logits!r}, but it is {x!r}")
    like = tensor.zeros([size_of(logits, 1), *(size_of(x, axis) for axis in range(1, rank))])
    return with_shape_of(as_index(x), like, rule)


def _up_to(x: Variable, limit: int | Variable, rule: str) -> Variable:
    return apply("require_elements", x, (x >= 0) & (x <= limit), rule=rule)


def _log_likelihoods(blanks: Variable, symbols: Variable, needs_blank: Variable) -> Variable:
    """[batch, longest label + 1]: for each prefix of the label, the log-probability of emitting just that.

    `blanks` is [time, batch, 1] and `symbols` is [time, batch, longest label]. `needs_blank` marks the
    symbols that cannot directly follow the one before.
    """
    batch, dtype = size_of(symbols, 1), symbols.dtype
    never = full([batch, size_of(symbols, 2)], _NEVER, dtype)

    # For each prefix, the paths that end in a blank are kept apart from those that end in its last symbol.
    def step(carried: list[Variable], slices: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        (in_blank, in_symbol), (blank, symbol) = carried, slices
        either = _log_of_sum(in_blank, in_symbol)
        entering = tensor.where(needs_blank, in_blank[:, :-1], either[:, :-1])
        following = _log_of_sum(in_symbol[:, 1:], entering) + symbol
        return [either + blank, tensor.concat([in_symbol[:, :1], following], 1)], []

    start = [tensor.concat([full([batch, 1], empty, dtype), never], 1) for empty in (0, _NEVER)]
    return _log_of_sum(*append_scan(step, start, [blanks, symbols])[0])


def ctc_loss(
    log_probs: Tensor,
    labels: Tensor,
    input_lengths: Tensor,
    label_lengths: Tensor,
    blank: SupportsIndex = 0,
    reduction: str = "mean",
    norm_by_times: bool = False,
    zero_infinity: bool = False,
) -> Variable:
    """`log_probs` are logits [time, batch, classes], since the softmax is applied here.

    A sequence that is too short for its label has a loss of 0. "mean" first divides each loss by its label's
    length, or by 1 for an empty label. `norm_by_times` divides only the gradient by the sequence's length.
    """
    logits, blank = as_variable(log_probs, "log_probs"), as_integer(blank, "blank")
    if logits.dtype not in FLOATS:
        raise TypeError(f"log_probs must be of a float dtype, but it is {logits!r}")
    if logits.ndim != 3:
        raise ValueError(f"log_probs must be [time, batch, classes], but it is {logits!r}")
    if blank < 0 or 0 <= logits.shape[2] <= blank:
        raise ValueError(f"blank must be one of the classes of {logits!r}, but it is {blank}")
    ids = _per_sequence(labels, "labels", 2, logits)
    steps, batch, classes, longest = *(size_of(logits, axis) for axis in range(3)), size_of(ids, 1)
    rule = "an input length must be from 0 to the number of time steps"
    durations = _up_to(_per_sequence(input_lengths, "input_lengths", 1, logits), steps, rule)
    rule = "a label length must be from 0 to the width of the labels"
    lengths = _up_to(_per_sequence(label_lengths, "label_lengths", 1, logits), longest, rule)

    in_label = tensor.arange(longest) < lengths[:, None]
    ids = _up_to(tensor.where(in_label, ids, blank), classes - 1, "a label must be one of the classes")
    is_repeat = ids == tensor.concat([full([batch, 1], -1, ids.dtype), ids], 1)[:, :-1]
    in_time = (tensor.arange(steps)[:, None] < durations)[:, :, None]
    wanted = tensor.concat([full([batch, 1], blank, ids.dtype), ids], 1)
    # Padding may hold anything, and a NaN there would reach the gradient.
    scores = log_softmax(tensor.where(in_time, widened(logits), 0))
    scores = apply("take_along_axis", scores, tensor.expand(wanted, [steps, batch, longest + 1]), axis=2)
    scores = tensor.where(scores < _NEVER, _NEVER, scores)
    # A step of padding is a certain blank, which changes no likelihood.
    blanks, symbols = (
        tensor.where(in_time, scores[..., :1], 0),
        tensor.where(in_time, scores[..., 1:], _NEVER),
    )
    likelihoods = _log_likelihoods(blanks, symbols, is_repeat | (ids == blank))
    losses = 0 - apply("take_along_axis", likelihoods, lengths[:, None], axis=1)[:, 0]

    if norm_by_times:
        fixed = losses.detach()
        losses = fixed + (losses - fixed) / cast_to(tensor.clip(durations, 1), losses.dtype)
    losses = tensor.where(losses > -_NEVER / 2, 0 if zero_infinity else math.inf, losses)
    losses = tensor.where(lengths + tensor.sum(is_repeat & in_label, 1) > durations, 0, losses)
    if reduction == "mean":
        losses = losses / cast_to(tensor.clip(lengths, 1), losses.dtype)
    return cast_to(reduce_losses(losses, reduction), logits.dtype)
