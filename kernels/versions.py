"""Telling a run, at almost no cost, whether any state has changed since the last."""

import itertools
from typing import Any


class Changes:
    """No two changes, in any scopes, have the same number."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self.last_rebinding = self.last_update = -1
        # What runs have looked up in scopes. It goes at once when it may be stale, so it holds no old array.
        self.snapshots: dict[Any, Any] = {}

    def rebound(self) -> int:
        """A name may now mean another array, or none."""
        self.last_rebinding = number = next(self._numbers)
        self.snapshots.clear()
        return number

    def next_number(self) -> int:
        return next(self._numbers)


CHANGES = Changes()
