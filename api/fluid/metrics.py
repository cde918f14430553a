"""Measures that add up fetched batches. Fluid calls their result `eval`."""

from typing import Any, SupportsIndex

import numpy as np

from oarlock import metric
from oarlock.fluid.average import WeightedAverage

__all__ = ["Accuracy", "Auc", "CompositeMetric", "MetricBase", "Precision", "Recall"]


class MetricBase:
    """A subclass defines `update` and `eval`, and keeps its totals in public numbers and arrays."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name or type(self).__name__

    def reset(self) -> None:
        for name, total in vars(self).items():
            if not name.startswith("_"):
                is_total = isinstance(total, int | float | np.generic | np.ndarray)
                vars(self)[name] = np.zeros_like(total)[()] if is_total else None

    def update(self, preds: Any, labels: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def eval(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define eval")


class Accuracy(WeightedAverage, MetricBase):
    """The mean of the batches' accuracies, each weighted by its number of samples."""

    def __init__(self, name: str | None = None) -> None:
        MetricBase.__init__(self, name)
        self.reset()

    def update(self, value: Any, weight: Any) -> None:
        self.add(value, weight)


class Precision(metric.Precision, MetricBase):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name or "Precision")

    eval = metric.Precision.accumulate


class Recall(metric.Recall, MetricBase):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name or "Recall")

    eval = metric.Recall.accumulate


class Auc(metric.Auc, MetricBase):
    def __init__(self, name: str, curve: str = "ROC", num_thresholds: SupportsIndex = 4095) -> None:
        super().__init__(curve, num_thresholds, name)

    eval = metric.Auc.accumulate


class CompositeMetric(MetricBase):
    """Several measures of the same predictions."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._metrics: list[MetricBase] = []

    def add_metric(self, metric: MetricBase) -> None:
        if not isinstance(metric, MetricBase):
            raise TypeError(f"add_metric takes an instance from fluid.metrics, not {metric!r}")
        self._metrics.append(metric)

    def reset(self) -> None:
        for each in self._metrics:
            each.reset()

    def update(self, preds: Any, labels: Any) -> None:
        for each in self._metrics:
            each.update(preds, labels)

    def eval(self) -> list[Any]:
        return [each.eval() for each in self._metrics]
