"""What a startup program remembers of each variable that it initializes.

With that it keeps the weights that were set before it ran, and a model that is built on it twice gets the
first values of one build.
"""

import itertools
import weakref

_moments = itertools.count()


def now() -> int:
    """A number that is larger at each call, for telling which of two events came first."""
    return next(_moments)


# By the variable's name: initializers that have yet to run in any scope.
awaited: "weakref.WeakValueDictionary[str, Initialization]" = weakref.WeakValueDictionary()


class Initialization:
    """The record of one variable's initializer."""

    def __init__(self, name: str) -> None:
        awaited[str(name)] = self
        # A value that was set before this moment was meant for an earlier variable of the same name.
        self.declared_at = now()
        # The scope tensors that it has initialized. If a tensor is erased, its successor counts as new.
        self.has_run_for: weakref.WeakSet[object] = weakref.WeakSet()
        # A digest for each call that has changed the first value, such as `w.set_value(w / 2)`.
        self._changes: list[bytes] = []
        # The builds of the model that have so far only repeated those changes, and how far each has got.
        # A build is known by the `identity` of the variable that it has created.
        self._repeating: dict[object, int] = {}

    def begin_build(self, build: object) -> None:
        self._repeating[build] = 0

    def end_builds(self) -> None:
        """Once the startup program has run, a call is no longer part of building the model."""
        self._repeating.clear()

    def is_repeating(self, build: object) -> bool:
        return build in self._repeating

    def skips(self, build: object, change: bytes) -> bool:
        """Whether `build` only repeats what another build did. Each change excuses one call of each build."""
        position = self._repeating.get(build)
        if position is None or change not in self._changes[position:]:
            return False
        self._repeating[build] = self._changes.index(change, position) + 1
        return True

    def record(self, build: object, change: bytes) -> None:
        """It replaces the changes that `build` has not repeated, since it may have undone them."""
        del self._changes[self._repeating.pop(build, len(self._changes)) :]
        self._changes.append(change)

    def supersede(self, build: object) -> None:
        """`build` has given the variable a value that none of the recorded changes has been applied to."""
        self._repeating.pop(build, None)
