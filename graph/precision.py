"""The precision that a program asks for in one op. It changes no dtype; the planner inserts the casts."""

from typing import NamedTuple

from oarlock.graph.dtypes import DType


class WantedPrecision(NamedTuple):
    """It overrides the executor's precision, and the op's gradient inherits it.

    With a 16-bit `dtype`, an op that multiplies takes its operands in that dtype, and a result that the
    backward pass reads is stored in it. With float32, the op does neither. Plans show the `reason`.
    """

    dtype: DType
    reason: str
