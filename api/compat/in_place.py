"""Paddle's in-place spellings, such as `unsqueeze_`, which in a static program are the plain functions."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

# These fill a tensor with random numbers, which is not what their plain namesakes do.
FILLS = frozenset(["bernoulli_", "normal_", "uniform_"])


def spelled_in_place(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Like Paddle's, it warns, since a caller that drops the result has changed nothing."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        # Alone among them, Paddle's index_put_ writes its argument in a static program too.
        if name == "index_put_":
            x = arguments[0] if arguments else options["x"]
            x[...] = function(*arguments, **options)
            return x
        warnings.warn(
            f"in a static program {name} leaves its argument as it was, so use its result", stacklevel=2
        )
        return function(*arguments, **options)

    return call
