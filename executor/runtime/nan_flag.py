"""`FLAGS_check_nan_inf`, which turns `check_nan_inf` on for every executor.

Executors are told of a change, so a run never has to ask.
"""

import os
import weakref
from typing import Protocol

from oarlock.graph.support.locks import new_lock

NAME = "FLAGS_check_nan_inf"
_SPELLINGS = {
    **dict.fromkeys(("1", "t", "true", "y", "yes", "on"), True),
    **dict.fromkeys(("", "0", "f", "false", "n", "no", "off"), False),
}


class Follower(Protocol):
    def _follow_nan_flag(self, is_on: bool) -> None: ...


def as_switch(value: object, what: str) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in _SPELLINGS:
        raise ValueError(f"{what} must be true or false, or 1 or 0, but it is {value!r}")
    return _SPELLINGS[spelling]


class _NanFlag:
    def __init__(self) -> None:
        self._chosen: bool | None = None
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._lock = new_lock()

    def get(self) -> bool:
        """The environment is read each time, since a script may set it after Oarlock was imported."""
        if self._chosen is not None:
            return self._chosen
        return as_switch(os.environ.get(NAME, ""), f"the environment variable {NAME}")

    def set(self, is_on: bool | None) -> None:
        """None hands the choice back to the environment."""
        with self._lock:
            self._chosen = is_on
            for follower in self._followers:
                follower._follow_nan_flag(self.get())

    def enrol(self, follower: Follower) -> None:
        with self._lock:
            follower._follow_nan_flag(self.get())
            self._followers.add(follower)


NAN_FLAG = _NanFlag()
