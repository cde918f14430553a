"""What a startup program remembers of each variable that it initializes.

With that it keeps the weights that were set before it ran, and a model that is built on it twice gets the
first values of one build.
"""

import itertools
import weakref
from typing import NamedTuple

from oarlock.graph.errors import SourceLine

_moments = itertools.count()


def now() -> int:
    """A number that is larger at each call, for telling which of two events came first."""
    return next(_moments)


# By the variable's name: initializers that have yet to run in any scope.
awaited: "weakref.WeakValueDictionary[str, Initialization]" = weakref.WeakValueDictionary()


class Change(NamedTuple):
    """A call that changes a first value, such as `w.set_value(w / 2)`."""

    # A digest of what it computes, which is the same in every program.
    digest: bytes
    source: SourceLine


class Initialization:
    """The record of one variable's initializer."""

    def __init__(self, name: str) -> None:
        awaited[str(name)] = self
        # A value that was set before this moment was meant for an earlier variable of the same name.
        self.declared_at = now()
        # The scope tensors that it has initialized. If a tensor is erased, its successor counts as new.
        self.has_run_for: weakref.WeakSet[object] = weakref.WeakSet()
        self._changes: list[Change] = []
        # For each build of the model, by its variable's `identity`: how many of the changes are behind it.
        self._passed: dict[object, int] = {}

    def begin_build(self, build: object) -> None:
        """The variable has been created again, so the calls that follow may repeat the recorded ones."""
        self._passed.pop(build, None)

    def skips(self, build: object, change: Change, is_awaited: bool) -> bool:
        """Whether `build` only repeats what another build did. Each change excuses one call of each build.

        While the first value is awaited, a call from the same line is a repeat too, since its constants may
        be random.
        """
        for position in range(self._passed.get(build, 0), len(self._changes)):
            earlier = self._changes[position]
            if earlier.digest == change.digest or (is_awaited and earlier.source == change.source):
                self._passed[build] = position + 1
                return True
        return False

    def record(self, build: object, change: Change) -> None:
        self._changes.append(change)
        self.supersede(build)

    def supersede(self, build: object) -> None:
        """`build` has given the variable a value that none of the recorded changes has been applied to."""
        self._passed[build] = len(self._changes)
