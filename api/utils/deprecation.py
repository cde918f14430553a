"""The decorator with which a library marks its own old functions."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

__all__ = ["deprecated"]

Function = Callable[..., Any]


def deprecated(
    update_to: str = "", since: str = "", reason: str = "", level: int = 0
) -> Callable[[Function], Function]:
    """A call is silent at `level` 0, warns at 1, and raises at 2."""
    if level not in (0, 1, 2):
        raise ValueError(f"level must be 0, 1 or 2, but it is {level!r}")

    def decorate(function: Function) -> Function:
        message = f"{function.__module__}.{function.__name__} is deprecated"
        message += (
            (since and f" since {since}") + (update_to and f"; use {update_to}") + (reason and f". {reason}")
        )

        @functools.wraps(function)
        def marked(*arguments: Any, **options: Any) -> Any:
            if level == 2:
                raise RuntimeError(message)
            warnings.warn(message, FutureWarning, stacklevel=2)
            return function(*arguments, **options)

        return marked if level else function

    return decorate
