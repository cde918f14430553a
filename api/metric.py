"""Measures of a model's quality: `accuracy` in a program, and classes that add up fetched batches."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from oarlock import tensor
from oarlock.arguments import Array, Tensor, as_integer, as_integers, as_variable, refuse
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, INT64
from oarlock.graph.program import Variable

__all__ = ["Accuracy", "Auc", "Metric", "Precision", "Recall", "accuracy"]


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


class Metric(abc.ABC):
    """`compute` may do part of the work in the program; `update` takes its results once they are fetched."""

    @abc.abstractmethod
    def reset(self) -> None: ...

    @abc.abstractmethod
    def update(self, *args: Any) -> Any: ...

    @abc.abstractmethod
    def accumulate(self) -> Any: ...

    @abc.abstractmethod
    def name(self) -> Any: ...

    def compute(self, *args: Any) -> Any:
        return args


def _fetched(value: Any, what: str) -> Array:
    if isinstance(value, Variable):
        raise TypeError(f"{what} must be an array, but it is the variable {value!r}; fetch it first")
    return np.asarray(value)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


class Accuracy(Metric):
    """For each of `topk`, the share of rows whose label is among that many highest scores."""

    total: list[int]
    count: list[int]

    def __init__(self, topk: Sequence[int] = (1,), name: str | None = None) -> None:
        self.topk = as_integers(topk, "each of topk")
        if min(self.topk, default=0) < 1:
            raise ValueError(f"topk must list numbers that are at least 1, but it is {topk!r}")
        self.maxk, stem = max(self.topk), name or "acc"
        self._names = [stem] if self.maxk == 1 else [f"{stem}_top{k}" for k in self.topk]
        self.reset()

    def compute(self, pred: Any, label: Any, *args: Any) -> Any:
        """float32 [..., maxk], with a 1 at each label's rank. Variables give a variable, and arrays an array.

        A label is a class or a one-hot row. Ties and NaN rank as in `accuracy`.
        """
        if isinstance(pred, Variable) or isinstance(label, Variable):
            return self._ranks_in_program(as_variable(pred, "pred"), as_variable(label, "the label"))
        scores, label = np.asarray(pred), np.asarray(label)
        classes = label[..., None] if label.ndim < scores.ndim else label
        if not scores.ndim or classes.shape not in (scores.shape, (*scores.shape[:-1], 1)):
            raise ValueError(f"scores of shape {scores.shape} need a label for each row, not {label.shape}")
        classes = classes if classes.shape[-1] == 1 else classes.argmax(-1, keepdims=True)
        positions = np.arange(scores.shape[-1])
        own = np.where(positions == classes, scores, 0).sum(-1, keepdims=True)
        ahead = (scores > own) | np.isnan(scores) | ((scores == own) & (positions < classes))
        can_hit = (positions == classes).any(-1, keepdims=True) & ~np.isnan(own)
        return ((ahead.sum(-1, keepdims=True) == positions[: self.maxk]) & can_hit).astype(FLOAT32)

    def _ranks_in_program(self, scores: Variable, label: Variable) -> Variable:
        if not scores.ndim:
            raise ValueError(f"Accuracy needs a score for each class on the last axis, but got {scores!r}")
        classes = tensor.unsqueeze(label, -1) if label.ndim < scores.ndim else label
        classes = classes.astype(INT64) if classes.shape[-1] == 1 else tensor.argmax(classes, -1, True)
        most = self.maxk if scores.shape[-1] < 0 else min(self.maxk, scores.shape[-1])
        # `in_top_k` is compiled on every back end, and a sort is not.
        hits = [apply("in_top_k", scores, classes, k=k) for k in range(1, most + 1)]
        firsts = [hits[0], *(wider - narrower for narrower, wider in itertools.pairwise(hits))]
        return tensor.concat(firsts, -1)

    def update(self, correct: Any, *args: Any) -> float | list[float]:
        """Adds what `compute` gave for a batch, and returns that batch's own accuracy."""
        ranks = _fetched(correct, "correct")
        if ranks.ndim < 2:
            raise ValueError(f"update takes the result of compute, [N, k], but got shape {ranks.shape}")
        hits, rows = [int(np.count_nonzero(ranks[..., :k])) for k in self.topk], math.prod(ranks.shape[:-1])
        self.total = [total + new for total, new in zip(self.total, hits, strict=True)]
        self.count = [count + rows for count in self.count]
        return self._shares(hits, rows)

    def _shares(self, hits: Sequence[int], rows: int) -> float | list[float]:
        shares = [_share(each, rows) for each in hits]
        return shares[0] if len(shares) == 1 else shares

    def reset(self) -> None:
        self.total = [0] * len(self.topk)
        self.count = [0] * len(self.topk)

    def accumulate(self) -> float | list[float]:
        return self._shares(self.total, self.count[0])

    def name(self) -> list[str]:
        return self._names


def _binary(chances: Array, labels: Any) -> tuple[Array, Array]:
    """Each sample's probability, and whether its label is 1."""
    chances, classes = chances.reshape(-1), _fetched(labels, "labels").reshape(-1)
    if chances.size != classes.size:
        raise ValueError(f"each prediction needs one label, not {classes.size} for {chances.size}")
    if (bad := chances[~((chances >= 0) & (chances <= 1))]).size:
        raise ValueError(f"predictions must be probabilities, from 0 to 1, but one is {bad[0]}")
    if (bad := classes[(classes != 0) & (classes != 1)]).size:
        raise ValueError(f"labels must be 0 or 1, but one is {bad[0]}")
    return chances, classes == 1


class _Decisions(Metric):
    """Counts true positives, false positives and false negatives. A probability from 0.5 up says yes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.reset()

    def update(self, preds: Any, labels: Any) -> None:
        chances, is_positive = _binary(_fetched(preds, "preds"), labels)
        says_yes = chances >= 0.5
        self.tp += int((says_yes & is_positive).sum())
        self.fp += int((says_yes & ~is_positive).sum())
        self.fn += int((~says_yes & is_positive).sum())

    def reset(self) -> None:
        self.tp: int = 0
        self.fp: int = 0
        self.fn: int = 0

    def name(self) -> str:
        return self._name


class Precision(_Decisions):
    def __init__(self, name: str = "precision") -> None:
        super().__init__(name)

    def accumulate(self) -> float:
        return _share(self.tp, self.tp + self.fp)


class Recall(_Decisions):
    def __init__(self, name: str = "recall") -> None:
        super().__init__(name)

    def accumulate(self) -> float:
        return _share(self.tp, self.tp + self.fn)


class Auc(Metric):
    """The area under the ROC curve, with probabilities rounded down to multiples of 1 / `num_thresholds`."""

    def __init__(self, curve: str = "ROC", num_thresholds: SupportsIndex = 4095, name: str = "auc") -> None:
        if curve != "ROC":
            raise NotImplementedError(f"Auc supports only curve='ROC', not {curve!r}")
        self._thresholds, self._name = as_integer(num_thresholds, "num_thresholds"), name
        if self._thresholds < 1:
            raise ValueError(f"num_thresholds must be at least 1, but it is {num_thresholds}")
        self.reset()

    def update(self, preds: Any, labels: Any) -> None:
        """The last column of `preds` is the probability of label 1."""
        scores = _fetched(preds, "preds")
        if scores.ndim != 2 or scores.shape[1] not in (1, 2):
            raise ValueError(f"preds must have shape [N, 2] or [N, 1], but it has {list(scores.shape)}")
        chances, is_positive = _binary(scores[:, -1], labels)
        buckets = (chances.astype(np.promote_types(chances.dtype, FLOAT32)) * self._thresholds).astype(INT64)
        self._stat_pos += np.bincount(buckets[is_positive], minlength=self._thresholds + 1)
        self._stat_neg += np.bincount(buckets[~is_positive], minlength=self._thresholds + 1)

    def reset(self) -> None:
        self._stat_pos: Array = np.zeros(self._thresholds + 1)
        self._stat_neg: Array = np.zeros(self._thresholds + 1)

    def accumulate(self) -> float:
        in_order = self._stat_pos @ (np.cumsum(self._stat_neg) - self._stat_neg / 2)
        return _share(float(in_order), float(self._stat_pos.sum() * self._stat_neg.sum()))

    def name(self) -> str:
        return self._name
