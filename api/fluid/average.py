"""A running mean on the host."""

from typing import Any

import numpy as np

from oarlock.optimizer.settings import non_negative

__all__ = ["WeightedAverage"]


class WeightedAverage:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.numerator: Any = 0.0
        self.denominator = 0.0

    def add(self, value: Any, weight: Any) -> None:
        """`value` is a number or an array, whose shape the mean keeps."""
        share = non_negative(weight, "the weight")
        self.numerator = self.numerator + np.asarray(value, np.float64) * share
        self.denominator += share

    def eval(self) -> Any:
        if not self.denominator:
            raise ValueError("there is no mean yet, since no value has been added with a weight above 0")
        return self.numerator / self.denominator
