"""The area under the ROC curve, kept up to date inside a program."""

from typing import SupportsIndex

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_variable, refuse
from oarlock.graph import unique_name
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, promote
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.lod import to_dense
from oarlock.nn.parameters import create_global_var
from oarlock.tensor.arranging import pad_axes

_BLOCK = 32


def auc(
    input: Tensor,
    label: Tensor,
    curve: str = "ROC",
    num_thresholds: SupportsIndex = 4095,
    topk: int = 1,
    slide_steps: SupportsIndex = 1,
    ins_tag_weight: None = None,
) -> tuple[Variable, Variable, list[Variable]]:
    """The area over all runs, the area over the last `slide_steps`, and the counts behind them.

    The last column of `input` is the probability of a label above 0. A negative label is not counted. The
    counts are state: the window's positives and negatives, then those of all runs. Zero them to start again.
    """
    refuse("auc", "give the rows to leave out a label of -1", ins_tag_weight=ins_tag_weight)
    if curve != "ROC" or topk != 1:
        raise NotImplementedError(f"auc supports only curve='ROC' and topk=1, not {curve!r} and {topk!r}")
    thresholds, steps = as_integer(num_thresholds, "num_thresholds"), as_integer(slide_steps, "slide_steps")
    if not 0 < thresholds <= 2**24 or steps < 0:
        raise ValueError(
            f"num_thresholds must be from 1 to 2**24 and slide_steps at least 0, not {thresholds} and {steps}"
        )
    counts = _counts(as_variable(input), as_variable(label, "the label"), thresholds)
    buckets = thresholds + 1
    # Paddle's names and shapes, by which scripts reset the counts and checkpoints hold them.
    shapes = 2 * [[(steps + 1) * buckets + 1]] + 2 * [[1, buckets]]
    state = [
        create_global_var(shape, 0, INT64, True, name=unique_name.generate("_generated_var"))
        for shape in shapes
    ]
    recent = [_slide(window, new, steps) for window, new in zip(state[:2], counts, strict=True)]
    totals = [tensor.assign(total + new, total)[0] for total, new in zip(state[2:], counts, strict=True)]
    return _area(*totals), _area(*recent), state


def _counts(scores: Variable, label: Variable, thresholds: int) -> list[Variable]:
    """How many positives and how many negatives fall into each bucket."""
    if scores.dtype not in FLOATS or label.dtype in FLOATS:
        raise TypeError(f"auc takes probabilities and integer labels, but got {scores!r} and {label!r}")
    if scores.ndim != 2 or scores.shape[1] not in (1, 2, -1) or label.shape[1:] not in ([], [1]):
        raise ValueError(
            f"auc takes [N, 2] or [N, 1], and a label for each row, but got {scores!r} and {label!r}"
        )
    chances = to_dense(scores).detach()[:, -1].astype(promote(scores.dtype, FLOAT32))
    labels = with_shape_of(tensor.flatten(to_dense(label)), chances, "auc needs a label for each row")
    rounded = tensor.where((chances >= 0) & (chances <= 1), chances * thresholds, -1).astype(INT64)
    what = "the buckets of auc (-1 stands for a probability that is not from 0 to 1)"
    buckets, none = apply("in_range", rounded, limit=None, what=what), tensor.zeros([thresholds + 1], INT64)
    return [tensor.index_add(none, buckets, 0, chosen.astype(INT64)) for chosen in (labels > 0, labels == 0)]


def _slide(window: Variable, counts: Variable, steps: int) -> Variable:
    """The sum of the last `steps` counts, or of all. `window` is a ring of them, their sum and a counter."""
    (buckets,), counter = counts.shape, window[-1:]
    if not steps:
        total = window[:-1] + counts
        tensor.assign(tensor.concat([total, counter]), window)
        return total
    is_oldest = tensor.unsqueeze(tensor.arange(steps, dtype=INT64) == counter % steps, 1)
    ring = tensor.where(is_oldest, counts, tensor.reshape(window[: steps * buckets], [steps, buckets]))
    total = tensor.sum(ring, 0)
    tensor.assign(tensor.concat([tensor.flatten(ring), total, counter + 1]), window)
    return total


def _area(positives: Variable, negatives: Variable) -> Variable:
    """The share of (positive, negative) pairs that are in order, a tie counting half, or 0 with no pair."""
    positives, negatives = positives.astype(FLOAT64), negatives.astype(FLOAT64)
    in_order = tensor.sum(positives * (_sums_before(negatives) + negatives / 2))
    return in_order / tensor.maximum(tensor.sum(positives) * tensor.sum(negatives), 1)


def _sums_before(counts: Variable) -> Variable:
    """An exclusive prefix sum, by matmuls with a triangular matrix, since a GPU does not compile `cumsum`."""
    (length,), positions = counts.shape, tensor.arange(_BLOCK, dtype=INT64)
    blocks = tensor.reshape(pad_axes(counts, [(0, -length % _BLOCK)]), [-1, _BLOCK])
    sums = blocks @ (tensor.unsqueeze(positions, 1) < positions).astype(FLOAT64)
    if length > _BLOCK:
        sums = sums + tensor.unsqueeze(_sums_before(tensor.sum(blocks, 1)), 1)
    return tensor.flatten(sums)[:length]
