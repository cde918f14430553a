"""Weight decay: a term that an optimizer adds to a parameter's gradient, after clipping."""

import math

from oarlock.arguments import as_number
from oarlock.graph.builder import apply
from oarlock.graph.program import Variable

__all__ = ["L1Decay", "L2Decay", "WeightDecayRegularizer"]


class WeightDecayRegularizer:
    """A subclass returns the term from `__call__`, or None to add nothing."""

    def __call__(self, param: Variable, grad: Variable, block: object = None) -> Variable | None:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(param, grad, block)")


class _Penalty(WeightDecayRegularizer):
    def __init__(self, coeff: float = 0.0) -> None:
        self._coeff = float(as_number(coeff, "the weight decay"))
        if not 0 <= self._coeff < math.inf:
            raise ValueError(f"the weight decay must be finite and at least 0, but it is {coeff}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._coeff})"


class L1Decay(_Penalty):
    """The gradient of `coeff * sum(abs(parameter))`."""

    def __call__(self, param: Variable, grad: Variable, block: object = None) -> Variable | None:
        return apply("sign", param) * self._coeff if self._coeff else None


class L2Decay(_Penalty):
    """The gradient of `coeff * sum(parameter ** 2) / 2`."""

    def __call__(self, param: Variable, grad: Variable, block: object = None) -> Variable | None:
        return param * self._coeff if self._coeff else None
