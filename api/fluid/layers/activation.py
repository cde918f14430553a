"""The `act` argument, which names one of fluid's functions and takes that function's defaults."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from oarlock.fluid.layers import ops
from oarlock.graph.program import Variable
from oarlock.tensor.elementwise import activate

Arguments = ParamSpec("Arguments")


def activated(x: Variable, act: str | None) -> Variable:
    result: Variable = getattr(ops, act)(x) if act in ops.__all__ else activate(x, act)
    return result


def with_old_act(layer: Callable[Arguments, Variable]) -> Callable[Arguments, Variable]:
    """A layer of Paddle 3 whose arguments are fluid's, but for the meaning of `act`."""
    signature = inspect.signature(layer)

    @functools.wraps(layer)
    def call(*arguments: Any, **options: Any) -> Variable:
        given = signature.bind(*arguments, **options).arguments
        act = given.pop("act", None)
        return activated(layer(**given), act)  # type: ignore[call-arg]

    return call
