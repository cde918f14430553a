"""What a startup program remembers, so that it does not overwrite weights that were set before it ran."""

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
        # The main programs that have computed the first value from itself, as in `w.set_value(w * 0.5)`.
        self.adjusted_by: weakref.WeakSet[object] = weakref.WeakSet()
