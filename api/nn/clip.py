"""Gradient clipping, for an optimizer's `grad_clip`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from oarlock.arguments import as_number
from oarlock.graph import builder
from oarlock.graph.builder import apply, cast_to
from oarlock.graph.dtypes import FLOAT32, FLOAT64, HALVES
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.nn.parameters import update_devices, update_nestings
from oarlock.tensor import elementwise, reductions

__all__ = ["ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue"]

Pairs: TypeAlias = Sequence[tuple[Variable, Variable]]


class GradientClip:
    """Called with (parameter, gradient) pairs, it returns them with the gradients clipped.

    A parameter whose `need_clip` is off is left out, and counts towards no norm.
    """

    def __call__(self, params_grads: Pairs) -> list[tuple[Variable, Variable]]:
        pairs, devices, nestings = list(params_grads), update_devices(), update_nestings()
        chosen = [
            index
            for index, (parameter, gradient) in enumerate(pairs)
            if gradient is not None and getattr(parameter, "need_clip", True)
        ]
        if not chosen:
            return pairs
        with builder.building(role="optimize"):
            measures = []
            for parameter, gradient in (pairs[index] for index in chosen):
                with builder.building(device=devices[parameter.name], nesting=nestings[parameter.name]):
                    measures.append(self._measure(gradient))
            for index, measure in zip(chosen, self._pooled(measures), strict=True):
                parameter, gradient = pairs[index]
                with builder.building(device=devices[parameter.name], nesting=nestings[parameter.name]):
                    pairs[index] = (parameter, self._clipped(gradient, measure))
        return pairs

    def _measure(self, gradient: Variable) -> Any:
        """What there is to know of one gradient before any is clipped."""
        return None

    def _pooled(self, measures: list[Any]) -> list[Any]:
        return measures

    def _clipped(self, gradient: Variable, measure: Any) -> Variable:
        raise NotImplementedError


class ClipGradByValue(GradientClip):
    """Keeps each element between `min`, which is `-max` by default, and `max`."""

    def __init__(self, max: float, min: float | None = None) -> None:
        self.max = float(as_number(max, "max"))
        self.min = -self.max if min is None else float(as_number(min, "min"))
        if not self.min <= self.max:
            raise ValueError(f"ClipGradByValue needs min <= max, but they are {self.min} and {self.max}")

    def _clipped(self, gradient: Variable, measure: None) -> Variable:
        if not gradient.is_selected_rows():
            return elementwise.clip(gradient, self.min, self.max)
        if not self.min <= 0 <= self.max:  # The rows that are not listed change too.
            return elementwise.clip(apply("to_dense", gradient), self.min, self.max)
        values = elementwise.clip(apply("merged_values", gradient), self.min, self.max)
        return apply("with_values", gradient, values)


class ClipGradByNorm(GradientClip):
    """Scales each gradient whose L2 norm is above `clip_norm` down to that norm."""

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = float(as_number(clip_norm, "clip_norm"))
        if math.isnan(self.clip_norm) or self.clip_norm < 0:
            raise ValueError(f"clip_norm must be at least 0, but it is {clip_norm}")

    def _measure(self, gradient: Variable) -> Variable:
        """The sum of squares, in float64, since it is exploding gradients that most need clipping."""
        values = apply("merged_values", gradient) if gradient.is_selected_rows() else gradient
        wide = values.astype(FLOAT64)
        return reductions.sum(wide * wide)

    def _pooled(self, measures: list[Variable]) -> list[Variable]:
        return [*map(self._factor, measures)]

    def _factor(self, squares: Variable) -> Variable:
        norm = apply("sqrt", squares)
        return choose(norm <= self.clip_norm, 1.0, self.clip_norm / norm)

    def _clipped(self, gradient: Variable, measure: Variable) -> Variable:
        if gradient.dtype in HALVES:  # The factor may be too small for 16 bits.
            return cast_to(gradient.astype(FLOAT32) * measure.astype(FLOAT32), gradient.dtype)
        return gradient * measure.astype(gradient.dtype)


class ClipGradByGlobalNorm(ClipGradByNorm):
    """Scales all gradients by one factor, so that their L2 norm together is at most `clip_norm`."""

    def __init__(
        self, clip_norm: float, group_name: str = "default_group", auto_skip_clip: bool = False
    ) -> None:
        super().__init__(clip_norm)
        self.group_name = group_name

    def _pooled(self, measures: list[Variable]) -> list[Variable]:
        return [self._factor(functools.reduce(operator.add, measures))] * len(measures)
