"""Telling a run, at almost no cost, whether any state has changed since the last."""

import itertools
from typing import Any

_MOST_SNAPSHOTS = 64


class Changes:
    """No two changes, in any scopes, have the same number."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self.last_rebinding = self.last_update = -1
        # What runs have looked up in scopes. It goes at once when it may be stale, so it holds no old array.
        self.snapshots: dict[Any, Any] = {}

    def rebound(self) -> None:
        """A name may now mean another array, or none."""
        self.last_rebinding = next(self._numbers)
        self.snapshots.clear()

    def keep(self, key: Any, snapshot: Any, as_of: int) -> None:
        """Unless there has been a rebinding since number `as_of`."""
        if len(self.snapshots) >= _MOST_SNAPSHOTS and key not in self.snapshots:
            # Another thread may be clearing it.
            self.snapshots.pop(next(iter(list(self.snapshots)[:1]), key), None)
        # With no call between the test and the store, no other thread runs between them.
        if self.last_rebinding == as_of:
            self.snapshots[key] = snapshot

    def next_number(self) -> int:
        return next(self._numbers)


CHANGES = Changes()
